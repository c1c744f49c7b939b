"""The out-of-fold predictions of separate fits in each level of `fit_by`, as one scored sample."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from imvpy._inference.refit import RefitVariance, SeparateRefits
from imvpy._model_selection.out_of_fold import OutOfFoldPredictions, SubgroupNote
from imvpy._model_selection.split import Fold
from imvpy._types import Array, Label
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import Note
from imvpy._validation.features import Features
from imvpy._validation.labels import Factor, GroupKeys, make_label_index
from imvpy._validation.metadata import SampleMetadata
from imvpy._validation.parameters import Settings


@dataclass(frozen=True, kw_only=True)
class SeparateFits(OutOfFoldPredictions):
    """The rows and the folds are those of one level after another.

    A level that has no fit has one observation of zero weight, which gives it rows of NaN.
    """

    parts: list[OutOfFoldPredictions]
    # For each part, None if it was fitted.
    failures: list[Note | None]

    @classmethod
    def from_levels(
        cls, results: Mapping[Label, OutOfFoldPredictions | Note], all_rows: Dataset
    ) -> SeparateFits:
        fitted = next(result for result in results.values() if not isinstance(result, Note))
        parts = [
            _make_placeholder(fitted, label) if isinstance(result, Note) else result
            for label, result in results.items()
        ]
        data = _concatenate_rows([part.data for part in parts], all_rows)
        folds = []
        offset = 0
        for part in parts:
            folds += [Fold(fold.test + offset, len(data)) for fold in part.folds]
            offset += len(part.data)
        probabilities = [
            [
                part.get_test_probabilities(model_index, fold_index)
                for part in parts
                for fold_index in range(len(part.folds))
            ]
            for model_index in range(len(fitted.model_names))
        ]
        return cls(
            data,
            parts[0].row_labels.append([part.row_labels for part in parts[1:]]),
            folds,
            fitted.model_names,
            probabilities,
            model_notes=[],
            repeats=[],
            refit_folds=frozenset(),
            parts=parts,
            failures=[result if isinstance(result, Note) else None for result in results.values()],
        )

    @property
    def is_fitted_by_level(self) -> bool:
        return True

    @cached_property
    def training_prevalence(self) -> Array:
        # A placeholder has no training rows, and takes any valid probabilities.
        default = self._list_fitted()[0][0].training_prevalence[:1]
        parts = zip(self.parts, self.failures, strict=True)
        return np.concatenate(
            [default if failure else part.training_prevalence for part, failure in parts]
        )

    @property
    def fold_numbers(self) -> Array:
        return np.concatenate([part.fold_numbers for part in self.parts])

    @property
    def has_sequential_folds(self) -> bool:
        return all(part.has_sequential_folds for part, _ in self._list_fitted())

    @cached_property
    def _subgroup_indices(self) -> list[Array]:
        """The sorted indices of each part's subgroups."""
        factors = tuple(factor.sort_categories() for factor in self.data.metadata.subgroups)
        index, _ = GroupKeys(factors).factorize()
        if index is None:
            return [np.zeros(1, np.intp)] * len(self.parts)
        boundaries = np.cumsum([len(part.data) for part in self.parts])[:-1]
        return list(map(np.unique, np.split(index, boundaries)))

    @property
    def _n_subgroups(self) -> int:
        return int(np.concatenate(self._subgroup_indices).max()) + 1

    def _list_fitted(self) -> list[tuple[OutOfFoldPredictions, Array]]:
        parts = zip(self.parts, self._subgroup_indices, self.failures, strict=True)
        return [(part, indices) for part, indices, failure in parts if failure is None]

    def list_fitted_parts(self) -> list[OutOfFoldPredictions]:
        return [part for part, _ in self._list_fitted()]

    def pool_subgroups(self) -> SeparateFits:
        data = replace(self.data, metadata=replace(self.data.metadata, subgroups=()))
        return replace(self, data=data, parts=[part.pool_subgroups() for part in self.parts])

    def sort_pooled_rows(self) -> Array:
        assert self.data.kept_rows is not None
        original_rows = self.data.kept_rows[self.test_rows]
        order = np.argsort(original_rows, kind="stable")
        return np.asarray(order[original_rows[order] >= 0])

    def list_subgroup_notes(self) -> list[SubgroupNote]:
        if not self.data.metadata.subgroups:
            return []
        notes = []
        subgroups = np.arange(self._n_subgroups)[:, None]
        parts = zip(self.parts, self._subgroup_indices, self.failures, strict=True)
        for part, indices, failure in parts:
            mask = np.isin(subgroups, indices)
            if failure is not None:
                notes.append(SubgroupNote(failure, mask, None))
            for model_index, model_notes in enumerate(part.model_notes):
                notes += [SubgroupNote(note, mask, model_index) for note in model_notes]
        return notes

    def mark_untrained_contrasts(self) -> Array:
        contrast = self.data.target.contrast
        mask = np.zeros((self._n_subgroups, contrast.n_contrasts), bool)
        for part, indices in self._list_fitted():
            is_untrained = part.mark_untrained_contrasts()
            if not is_untrained.any():
                continue
            # A class that is absent from a whole level is rightly given probability zero there.
            class_weights = part.data.sum_class_weights(np.arange(len(part.data)))
            varies = np.minimum(*contrast.split_totals(class_weights)) > 0
            mask[indices] |= is_untrained & varies
        return mask

    def make_refit_sample(self, settings: Settings) -> RefitVariance | None:
        parts = []
        for part, indices in self._list_fitted():
            sample = part.make_refit_sample(settings)
            if sample is None:
                return None
            parts.append((sample, indices))
        return SeparateRefits(parts, self._n_subgroups)


def _make_placeholder(fitted: OutOfFoldPredictions, label: Label) -> OutOfFoldPredictions:
    """Return one observation of `fitted` under the level `label`, with no weight and no source row."""
    n_copies = fitted.data.metadata.n_imputations
    offsets = np.arange(n_copies) * (len(fitted.folds[0].test) // n_copies)
    rows = fitted.folds[0].test[offsets]
    data = fitted.data.take(rows)
    level, *subgroups = data.metadata.subgroups
    level = replace(level, categories=make_label_index([label]))
    metadata = replace(data.metadata, weights=np.zeros(n_copies), subgroups=(level, *subgroups))
    model_indices = range(len(fitted.model_names))
    return OutOfFoldPredictions(
        replace(data, metadata=metadata, kept_rows=np.full(n_copies, -1)),
        fitted.row_labels[rows],
        [Fold(np.arange(n_copies), n_copies)],
        fitted.model_names,
        [[fitted.get_test_probabilities(index, 0)[offsets]] for index in model_indices],
        model_notes=[],
        repeats=[],
        refit_folds=frozenset(),
    )


def _concatenate_rows(parts: list[Dataset], all_rows: Dataset) -> Dataset:
    """Stack the rows of `parts`. What was dropped, and the notes, are those of `all_rows`."""
    metadata = [part.metadata for part in parts]
    if any(part.weights is not None for part in metadata):
        metadata = [
            part.metadata
            if part.metadata.weights is not None
            else replace(part.metadata, weights=np.ones(len(part)))
            for part in parts
        ]
    outcomes = [part.outcome for part in parts if isinstance(part.outcome, Factor)]
    return replace(
        all_rows,
        outcome=Factor.concatenate(outcomes),
        metadata=SampleMetadata.concatenate(metadata),
        kept_rows=np.concatenate([part.kept_rows for part in parts if part.kept_rows is not None]),
        features=Features(None, []),
    )
