"""Item-response models in the cross-validation loop."""

from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import numpy as np

from imvpy._core.contrasts import Threshold
from imvpy._model_selection.model import FitOptions, FoldResult, PreparedModel
from imvpy._model_selection.split import Fold
from imvpy._models.estimator import describe_model
from imvpy._models.frequencies import CountedRows, check_repeated_size
from imvpy._models.imputed_copies import PerCopySpec
from imvpy._models.irt.item_fit import ResponseLayout, fit_item_model
from imvpy._models.irt.item_response import ItemResponse
from imvpy._models.irt.options import ItemOptions, assign_item_factors, read_item_options
from imvpy._models.irt.response_checks import (
    MAX_RESPONSE_CATEGORIES,
    NONCONVERGENCE_REMEDY,
    check_response_classes,
    factorize_identifiers,
    format_nonconvergence_message,
    format_unseen_message,
)
from imvpy._types import Array, Label
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import InputError, Note, format_count, format_list, format_value
from imvpy._validation.features import FeatureGroups, Features
from imvpy._validation.labels import Factor, make_label_index

# Numeric classes are evenly spaced if their differences agree to within this.
_SPACING_TOLERANCE = 1e-9


@dataclass(frozen=True)
class ItemMeans:
    """A request for the baseline model that predicts each item's response frequencies."""

    person: Label
    item: Label
    model: ClassVar[None] = None
    factors: ClassVar[None] = None


class ItemModelSpec(PerCopySpec):
    """An item-response model, with its columns of persons and items."""

    def __init__(self, name: Label, source: ItemResponse | ItemMeans, features: Features) -> None:
        self._options = ItemOptions(None)
        if isinstance(source, ItemResponse):
            self._options = read_item_options(source.model, source.prior, source.prediction)
        if (
            "groups" in features.reserved_columns
            and features.reserved_columns["groups"] == source.person
        ):
            raise InputError(
                describe_model(name),
                "it estimates each person's ability from their other responses, so whole persons "
                "cannot be held out.",
                remedy="Use compare_items, or {hold_out}.",
            )
        self.name = name
        self.columns = features.find_columns([source.person, source.item], "X")
        self.required_columns = self.columns
        self._source = source

    def prepare_copy(self, data: Dataset, options: FitOptions) -> ItemModel:
        if options.fits_subsets:
            raise InputError(
                "model", "an item-response model has no features to leave out. Use compare_items."
            )
        check_repeated_size(self.name, data, len(self.columns))
        source = self._source
        classes = data.target.classes
        check_response_classes(source.model, classes, _has_explicit_order(data), data.outcome.name)
        persons, items = factorize_identifiers(data.features, source.person, source.item)
        feature_groups = FeatureGroups({"responses": self.columns})
        item_factors = assign_item_factors(source.factors, items.categories)
        layout = ResponseLayout(len(persons.categories), len(classes), item_factors)
        return ItemModel(self.name, feature_groups, self._options, persons, items, layout)


class ItemModel(PreparedModel):
    """An item-response model whose persons and items are encoded once for all folds."""

    def __init__(
        self,
        name: Label,
        feature_groups: FeatureGroups,
        options: ItemOptions,
        persons: Factor,
        items: Factor,
        layout: ResponseLayout,
    ) -> None:
        self.name = name
        self.feature_groups = feature_groups
        self._options = options
        self._persons = persons.codes.astype(np.int32)
        self._items = items.codes.astype(np.int32)
        self._layout = layout

    def fit_predict(self, data: Dataset, fold: Fold, subsets: Array, rows: Array) -> FoldResult:
        # A count repeats a response, whereas a sampling weight applies to a whole person.
        train = CountedRows.from_dataset(data, fold.train).repeat_indices()
        test = CountedRows.from_dataset(data, fold.test).repeat_indices()
        weights = None if data.metadata.weights is None else data.metadata.weights[train]
        fit = fit_item_model(
            self._options,
            self._persons[train],
            self._items[train],
            data.codes[train],
            weights,
            self._layout,
        )
        probabilities = fit.predict_probabilities(self._persons[rows], self._items[rows])
        if self._layout.n_classes == 2:
            values = probabilities[1].copy()
        else:
            values = np.ascontiguousarray(probabilities.T)
        n_unseen = fit.count_unseen_rows(self._persons[test], self._items[test])
        # n_separated counts the fits that reached no optimum.
        return FoldResult(values[None], n_separated=int(not fit.converged), n_unseen=n_unseen)

    def get_notes(self, data: Dataset, folds: list[Fold], fits: list[FoldResult]) -> list[Note]:
        notes = []
        name = format_value(self.name)
        classes = data.target.classes
        if _is_unevenly_spaced(classes):
            message = (
                f"The responses {format_list(classes, MAX_RESPONSE_CATEGORIES)} are unevenly "
                "spaced, and each is treated as a category."
            )
            notes.append(Note("codes", message, "If one stands for no answer, make it missing."))
        if any(fit.n_separated for fit in fits):
            message = format_nonconvergence_message(name)
            notes.append(Note("convergence", message, NONCONVERGENCE_REMEDY))
        n_unseen = sum(fit.n_unseen for fit in fits)
        if n_unseen:
            notes.append(Note("unseen", format_unseen_message(name, n_unseen)))
        if self._options.model is not None and (n_repeated := self._count_repeated_responses(data)):
            message = f"A person answers an item again in {format_count(n_repeated, 'row')}."
            remedy = "Each counts as a separate response. Keep one wave, or remove duplicates."
            notes.append(Note("repeated", message, remedy))
        return notes

    def _count_repeated_responses(self, data: Dataset) -> int:
        """Return the number of rows that repeat an earlier row's person and item."""
        pair_codes = self._persons.astype(np.int64) * len(self._layout.item_factors) + self._items
        if data.metadata.frequencies is not None:
            pair_codes = pair_codes.repeat(data.metadata.frequencies.astype(np.intp))
        pair_codes.sort()
        return int((pair_codes[1:] == pair_codes[:-1]).sum())


def _has_explicit_order(data: Dataset) -> bool:
    """Return whether the user's arguments or an ordered categorical give the order of the classes."""
    assert isinstance(data.outcome, Factor)
    return (
        isinstance(data.target.contrast, Threshold)
        or data.target.pos_label is not None
        or data.outcome.ordered_categories is not None
        or not make_label_index(data.target.classes).is_monotonic_increasing
    )


def _is_unevenly_spaced(classes: list[Label]) -> bool:
    if not all(isinstance(label, Real) for label in classes):
        return False
    return bool(np.ptp(np.diff(np.array(classes, float))) > _SPACING_TOLERANCE)
