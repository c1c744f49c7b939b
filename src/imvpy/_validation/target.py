"""Outcome encoding: binary event indicators, and the `Target` that fixes classes and contrast."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Final
lazy from decimal import Decimal

import numpy as np

from imvpy._core.contrasts import BINARY, Contrast, Threshold, make_contrast
from imvpy._core.log_likelihood import ClassCodes
from imvpy._types import Array, Label, RowSelection
from imvpy._validation.arrays import NUMERIC_KINDS, to_array, to_vector
from imvpy._validation.class_columns import align_columns, infer_column_classes
from imvpy._validation.errors import InputError, format_list, format_value
from imvpy._validation.labels import (
    CategoryOrder,
    Factor,
    are_boolean_like,
    encode_classes,
    factorize_labels,
    parse_truth_value,
    sort_labels,
)
from imvpy._validation.parameters import Settings
from imvpy._validation.probabilities import Probabilities

# An outcome is taken to be continuous if its distinct values exceed both this count and half
# of its rows.
_MAX_UNCHECKED_CLASSES: Final = 20
# A scale with fractional steps, such as partial credit or half stars, has at most this many values.
_MAX_FRACTIONAL_CLASSES: Final = 12
# Between 0 and 1, only a few evenly spaced values are such a scale. Thirds may be rounded.
_MAX_PARTIAL_CREDIT_CLASSES: Final = 5
_STEP_TOLERANCE: Final = 0.02


def mark_event_labels(
    labels: Sequence[Label], pos_label: Label, argument: str, outcome: Factor | None = None
) -> Array:
    """Return a mask of the distinct `labels` that denote the event, shape (n_labels,).

    With `outcome`, an error can name the first invalid row.
    """
    truth_values = [parse_truth_value(label) for label in labels]
    if None not in truth_values:
        event_value = 1 if pos_label is None else parse_truth_value(pos_label)
        if event_value is not None:
            return np.array([value == event_value for value in truth_values], bool)

    if len(labels) > 2:
        raise _make_non_binary_error(labels, argument, outcome)
    if pos_label is None:
        raise InputError(
            argument,
            f"the labels are {format_list(labels)}, so the event is ambiguous.",
            remedy="Name the label that the probabilities refer to with {positive}.",
        )
    event_mask = np.array([label == pos_label for label in labels], bool)
    if len(labels) == 2 and not event_mask.any():
        raise InputError(
            "pos_label",
            f"{format_value(pos_label)} is not a label of the outcome. "
            f"Choose from {format_list(labels)}.",
        )
    return event_mask


def _make_non_binary_error(
    labels: Sequence[Label], argument: str, outcome: Factor | None
) -> InputError:
    """Make the error for over two labels, at the first row outside the two most frequent."""
    problem = (
        f"A binary outcome has two labels, but this has {len(labels):,}: {format_list(labels)}. "
        "Correct the outcome or, for more classes, give one probability column per class."
    )
    if outcome is None or len(outcome.categories) <= 2:
        return InputError(argument, problem)
    codes_by_frequency = np.argsort(-np.bincount(outcome.codes), kind="stable")
    row = outcome.find_first_row(codes_by_frequency[2:])
    return InputError(
        argument, f"{format_value(outcome.get_label(row))} is a third label. {problem}", row
    )


def check_not_proportions(outcome: Factor, allow_partial_credit: bool = False) -> None:
    """Raise if the outcome has several fractional values, and none outside 0 to 1."""
    if outcome.categories.dtype.kind != "f" or len(outcome.categories) <= 2:
        return
    values = outcome.categories.to_numpy()
    if values.min() < 0 or values.max() > 1 or outcome.ordered_categories:
        return
    if np.count_nonzero(values % 1) < 2:
        return
    remedy = "Pass the number of successes as the outcome, and the number of trials as {trials}."
    if allow_partial_credit:
        steps = np.diff(np.sort(values))
        if len(values) <= _MAX_PARTIAL_CREDIT_CLASSES and np.ptp(steps) < _STEP_TOLERANCE:
            return
        remedy += " If the values are classes, list them with {classes}."
    row = outcome.find_first_row(np.flatnonzero(values % 1))
    problem = f"{format_value(outcome.get_label(row))} is a proportion, not a class label."
    raise InputError(outcome.name, problem, row, remedy)


def encode_events(outcome: Factor, pos_label: Label) -> Array:
    """Return the int8 event indicator, shape (n_rows,). No value may be missing."""
    event_mask = mark_event_labels(outcome.categories.tolist(), pos_label, outcome.name, outcome)
    return event_mask.view(np.int8).take(outcome.codes)


def _factorize_events(y: object, argument: str, pos_label: Label) -> Array:
    """Validate a binary outcome of any label type, and return its event indicator."""
    outcome = factorize_labels(y, argument).require_complete(is_outcome=True)
    check_not_proportions(outcome)
    return encode_events(outcome, pos_label)


class NumericBinaryOutcome:
    """A numeric outcome, shape (n_rows,), that is validated as 0/1 when each block is read."""

    __slots__ = ("name", "values")

    def __init__(self, values: Array, name: str) -> None:
        self.values = values
        self.name = name

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: RowSelection) -> Array:
        """Return the int8 event indicator of `rows`."""
        block = self.values[rows]
        dtype_kind = block.dtype.kind
        if dtype_kind == "b":
            return block.view(np.int8)
        if dtype_kind == "f":
            is_event: Array = block == 1
            if np.count_nonzero(is_event) == np.count_nonzero(block != 0):
                return is_event.view(np.int8)
        else:
            # Viewed as unsigned, a negative integer is large, so one pass checks both bounds.
            unsigned_block = block.view(block.dtype.str.replace("i", "u"))
            if unsigned_block.max() <= 1:
                return block.astype(np.int8)
        # A value is neither 0 nor 1. The general path raises the error that describes it.
        return _factorize_events(self.values, self.name, None)[rows]


def wrap_numeric_outcome(y: Any, argument: str, pos_label: Label) -> NumericBinaryOutcome | None:
    """Wrap a numeric outcome whose event is 1. Return None if `y` must be factorized."""
    if pos_label is not None:
        return None
    if type(y) is not np.ndarray:
        # Inspect the NumPy, pandas or Polars dtype first, to avoid converting a column of strings.
        dtype = getattr(y, "dtype", None)
        if dtype is not None:
            if getattr(dtype, "kind", "") in ("O", "U"):
                return None
            if hasattr(dtype, "is_numeric") and not dtype.is_numeric():
                return None
        y = to_array(y, argument)
    if y.dtype.kind not in NUMERIC_KINDS:
        return None
    return NumericBinaryOutcome(to_vector(y, argument), argument)


def read_binary_outcome(y: object, argument: str, pos_label: Label = None) -> ClassCodes:
    """Return the event indicator of a binary outcome of any label type."""
    numeric_outcome = wrap_numeric_outcome(y, argument, pos_label)
    if numeric_outcome is not None:
        return numeric_outcome
    return _factorize_events(y, argument, pos_label)


def order_classes(
    labels: Sequence[Label], category_order: CategoryOrder, contrast: str | None, argument: str
) -> list[Label]:
    """Sort `labels` into classes. Raise if threshold contrasts would rely on alphabetical order."""
    classes = sort_labels(labels, category_order)
    needs_order = contrast == Threshold.name and len(classes) > 2 and category_order is None
    if needs_order and any(isinstance(label, str | bytes) for label in classes):
        raise InputError(
            argument,
            f"thresholds need the order of {format_list(classes)}.",
            remedy="List them from lowest to highest with {classes}, or use an ordered or "
            "numeric outcome.",
        )
    return classes


@dataclass(frozen=True)
class Target:
    """The classes of an outcome, in column order, and the contrast that scores them.

    If `class_labels` is empty, the outcome is binary and only `pos_label` defines its event.
    """

    class_labels: tuple[Label, ...] = ()
    contrast: Contrast = field(default=BINARY, compare=False)
    pos_label: Label = None
    # Whether the event was picked from two labels that imply none.
    is_event_arbitrary: bool = field(default=False, compare=False)

    @property
    def classes(self) -> list[Label]:
        return list(self.class_labels or (0, 1))

    @classmethod
    def from_classes(cls, classes: Sequence[Label], settings: Settings) -> Target:
        """Make the target for classes that are already in order."""
        if len(classes) > 2 and settings.pos_label is not None:
            raise InputError(
                "pos_label",
                f"it applies to two classes, and there are {len(classes)}. Omit it: each class "
                "is then scored against the rest.",
            )
        contrast = make_contrast(settings.contrast, len(classes))
        return cls(tuple(classes), contrast, settings.pos_label)

    @classmethod
    def from_predictions(
        cls,
        outcome: Factor | NumericBinaryOutcome,
        observed_labels: Sequence[Label],
        models: Sequence[Probabilities],
        settings: Settings,
    ) -> Target | None:
        """Infer the target of saved predictions.

        Return None if `observed_labels` do not yet determine the class of each column.
        """
        if settings.classes:
            return cls.from_classes(settings.classes, settings)
        matrix_models = [model for model in models if model.values.ndim == 2]
        if not matrix_models or isinstance(outcome, NumericBinaryOutcome):
            return cls(pos_label=settings.pos_label)
        category_order = outcome.ordered_categories
        labels = _infer_class_labels(matrix_models, observed_labels, category_order)
        if not labels:
            return None
        classes = order_classes(labels, category_order, settings.contrast, outcome.name)
        return cls.from_classes(classes, settings)

    @classmethod
    def from_outcome(cls, outcome: Factor, settings: Settings) -> Target:
        """Infer the target for model fitting. Of two classes, the event is the second."""
        labels = outcome.categories.tolist()
        classes = settings.classes or sort_labels(labels, outcome.ordered_categories)
        # Raises for a label that is not in `classes`.
        encode_classes(outcome, classes)
        _check_fittable_outcome(outcome)
        if settings.classes is None and outcome.ordered_categories is None:
            _check_fractional_labels(labels, outcome.name)

        is_boolean_like = are_boolean_like(classes)
        if len(classes) > 2 and not is_boolean_like:
            if settings.classes is None:
                classes = order_classes(
                    labels, outcome.ordered_categories, settings.contrast, outcome.name
                )
            return cls.from_classes(classes, settings)

        pos_label = settings.pos_label
        is_event_arbitrary = pos_label is None and not is_boolean_like
        if is_event_arbitrary:
            # A fitted model reports its classes, and the IMV is the same whichever is the event.
            pos_label = classes[1]
        event_mask = mark_event_labels(classes, pos_label, outcome.name)
        nonevent_label = classes[event_mask.argmin()]
        event_label = classes[event_mask.argmax()]
        return cls((nonevent_label, event_label), BINARY, event_label, is_event_arbitrary)

    def encode_outcome(self, outcome: Factor | NumericBinaryOutcome) -> ClassCodes:
        """Return each row's class index or, for a binary contrast, its event indicator."""
        if isinstance(outcome, NumericBinaryOutcome):
            return outcome
        if not self.contrast.is_binary:
            return encode_classes(outcome, self.class_labels)
        if not self.class_labels:
            return encode_events(outcome, self.pos_label)
        if are_boolean_like([*self.class_labels, *outcome.categories.tolist()]):
            return encode_events(outcome, self.pos_label)
        class_codes = encode_classes(outcome, self.class_labels)
        return np.asarray(class_codes == self._find_event_index(outcome.name), np.int8)

    def align_models(
        self, models: Sequence[Probabilities], outcome_name: str
    ) -> list[Probabilities]:
        """Order each model's columns by class or, for a binary contrast, select the event's."""
        if not self.class_labels:
            return list(models)
        event_index = None
        if self.contrast.is_binary:
            # Class columns score the same whichever class is the event, but a vector does not.
            depends_on_event = any(
                model.values.ndim == 1 and model.constant != 0.5 for model in models
            )
            event_index = self._find_event_index(outcome_name, allow_default=not depends_on_event)
        return [align_columns(model, self.class_labels, event_index) for model in models]

    def _find_event_index(self, outcome_name: str, allow_default: bool = True) -> int:
        """Return the event's index in `class_labels`. If it is ambiguous, the default is 1."""
        if allow_default and self.pos_label is None and not are_boolean_like(self.class_labels):
            return 1
        return int(mark_event_labels(self.class_labels, self.pos_label, outcome_name).argmax())


def _infer_class_labels(
    matrix_models: Sequence[Probabilities],
    observed_labels: Sequence[Label],
    category_order: CategoryOrder,
) -> Sequence[Label] | None:
    """Return one label per probability column, in any order, or None if they are undetermined."""
    n_columns = matrix_models[0].values.shape[1]
    if len(observed_labels) == n_columns:
        return observed_labels
    for model in matrix_models:
        column_classes = infer_column_classes(model, observed_labels)
        if column_classes:
            return column_classes
    if category_order and len(category_order) == n_columns:
        return category_order
    return None


def _check_fittable_outcome(outcome: Factor) -> None:
    """Raise if `outcome` has fewer than two classes or appears to be continuous."""
    n_labels = len(outcome.categories)
    if n_labels < 2:
        reason = "no row is complete"
        if n_labels == 1:
            reason = f"every row is {format_list(outcome.categories.tolist())}"
        raise InputError(
            outcome.name, f"{reason}, so nothing can be fitted. At least two classes are needed."
        )
    if n_labels > max(_MAX_UNCHECKED_CLASSES, len(outcome) / 2):
        raise InputError(
            outcome.name,
            f"it has {n_labels:,} distinct values in {len(outcome):,} rows, which is too many "
            "classes to fit. Check the column, or bin a continuous outcome.",
        )


def _check_fractional_labels(labels: Sequence[Label], argument: str) -> None:
    """Raise if the distinct `labels` include a fraction, and are too many for a rating scale."""
    if len(labels) <= _MAX_FRACTIONAL_CLASSES:
        return
    for label in labels:
        if isinstance(label, Real | Decimal) and float(label) % 1:
            raise InputError(
                argument,
                f"it has {len(labels):,} distinct values, including {format_value(label)}, so it "
                "appears to be continuous.",
                remedy="Bin it. If the values are classes, recode them as integers or list them "
                "with {classes}.",
            )
