"""Conversion and validation of predicted probabilities and sampling weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

import numpy as np

from imvpy._core.softmax import Softmax, compute_softmax
from imvpy._types import Array, Label, RowSelection
from imvpy._validation.arrays import check_length, get_column_names, is_table, to_numbers, to_vector
from imvpy._validation.errors import (
    InputError,
    format_list,
    format_value,
    make_missing_value_error,
)

ROW_SUM_TOLERANCE: Final = 0.05
# The margin accepts a row that sums to exactly 0.95 in float32.
_MAX_ROW_SUM_ERROR: Final = ROW_SUM_TOLERANCE + 1e-6
_MAX_PADDED_SUM_ERROR: Final = 1e-3

# Bounds on the largest weight, so that squared sums of weights neither underflow nor overflow.
_MIN_WEIGHT_SCALE: Final = 1e-100
_MAX_WEIGHT_SCALE: Final = 1e100


@dataclass(slots=True)
class Probabilities:
    """One model's predictions, converted and validated when each block of rows is read."""

    # The name by which error messages refer to the model.
    name: str
    # Shape (n_rows,) or (n_rows, n_classes).
    values: Array
    logits: bool = False
    # The value of every entry, if the input was a scalar.
    constant: float | None = None
    # The column names, if the input had any.
    columns: list[Label] | None = None
    # The column indices in class order, or the index of a binary event's column.
    selection: Array | int | None = None

    def take(self, rows: Array) -> Probabilities:
        """Select `rows`."""
        return replace(self, values=self.values[rows])

    def mark_missing_rows(self) -> Array:
        """Return a mask of the rows that contain NaN, shape (n_rows,)."""
        missing_mask: Array = np.isnan(self.values)
        if missing_mask.ndim == 1:
            return missing_mask
        is_incomplete: Array = missing_mask.any(axis=1)
        self._check_not_padded(np.flatnonzero(is_incomplete))
        return is_incomplete

    def _check_not_padded(self, incomplete_rows: Array) -> None:
        """Raise if NaN stands for a class that a row does not allow, since that is not missing."""
        values = self.values[incomplete_rows]
        is_missing = np.isnan(values)
        is_padded = (~is_missing).sum(1) >= 2
        if self.logits:
            # Padding follows the allowed classes.
            is_padded &= (is_missing[:, 1:] >= is_missing[:, :-1]).all(1)
        else:
            is_padded &= np.abs(np.nansum(values, 1) - 1) < _MAX_PADDED_SUM_ERROR
        if is_padded.any():
            raise InputError(
                self.name,
                "only some classes are missing, as if the row had fewer options than others.",
                int(incomplete_rows[is_padded.argmax()]),
                "Give those classes probability 0, or a logit of -inf, and use {uniform}.",
            )

    def read(self, rows: RowSelection) -> tuple[Array, float]:
        """Return the float64 probabilities of `rows`, and their minimum distance from 0 or 1."""
        if self.constant is not None:
            return self.values[rows], min(self.constant, 1 - self.constant)
        block = self._convert_block(self._take_block(rows))
        minimum = block.min()
        maximum = block.max()
        # NaN fails both comparisons.
        is_in_range = minimum >= 0 and maximum <= 1
        if not is_in_range or (block.ndim == 2 and _mark_invalid_row_sums(block).any()):
            raise self._make_invalid_row_error()
        if self.selection is not None:
            block = block[:, self.selection]
        return block, min(minimum, 1 - maximum)

    def read_softmax(self, rows: RowSelection) -> Softmax:
        """Return the softmax of class logits, in float32 if they have no more precision."""
        is_single_precision = self.values.dtype in (np.float16, np.float32)
        dtype = np.float32 if is_single_precision else np.float64
        softmax = compute_softmax(np.ascontiguousarray(self._take_block(rows), dtype))
        if np.isnan(softmax.totals).any():
            raise self._make_invalid_row_error()
        if self.selection is None:
            return softmax
        return softmax.select_classes(np.asarray(self.selection))

    def _take_block(self, rows: RowSelection) -> Array:
        # `take` gathers rows several times faster than indexing, but it first copies the entire
        # array unless that is C-contiguous.
        if isinstance(rows, slice) or not self.values.flags.c_contiguous:
            return self.values[rows]
        return self.values.take(rows, 0)

    def _convert_block(self, block: Array) -> Array:
        """Convert rows of `values` to float64 probabilities of the same shape."""
        block = block.astype(np.float64, copy=False)
        if self.logits:
            return convert_logits(block)
        return block

    def _make_invalid_row_error(self) -> InputError:
        """Make the error for the first invalid row overall, whichever block failed first."""
        probabilities = self._convert_block(self.values).reshape(len(self.values), -1)
        is_out_of_range = ~((probabilities >= 0) & (probabilities <= 1))
        is_invalid_row = is_out_of_range.any(axis=1)
        if self.values.ndim == 2:
            with np.errstate(invalid="ignore"):
                is_invalid_row |= _mark_invalid_row_sums(probabilities)
        row = int(is_invalid_row.argmax())
        row_values = np.atleast_1d(self.values[row])

        is_missing = np.isnan(row_values)
        if is_missing.any():
            if self.values.ndim == 2:
                self._check_not_padded(np.array([row]))
            prefix = self._format_column_prefix(int(is_missing.argmax()))
            return make_missing_value_error(self.name, row, prefix)
        if self.logits:
            problem = f"the logits {format_value(row_values.tolist())} define no probabilities."
            return InputError(self.name, problem, row, "Make them finite.")
        if is_out_of_range[row].any():
            column_index = int(is_out_of_range[row].argmax())
            return InputError(
                self.name,
                f"{self._format_column_prefix(column_index)}{format_value(row_values[column_index])}"
                " is not a probability, which lies between 0 and 1.",
                row,
                "Correct it; divide percentages by 100, and convert logits or score them with "
                "{logits}.",
            )
        return InputError(
            self.name,
            f"the probabilities sum to {probabilities[row].sum():.4g}, not 1.",
            row,
            "Give one column for every class, with rows that sum to 1.",
        )

    def _format_column_prefix(self, column_index: int) -> str:
        """Return the start of a message that names a column. It is empty for a vector."""
        if self.values.ndim == 1:
            return ""
        if self.columns:
            return f"in column {format_value(self.columns[column_index])}, "
        return f"in column {column_index}, "


def _mark_invalid_row_sums(probabilities: Array) -> Array:
    """Return a mask of the rows of (n_rows, n_classes) `probabilities` that do not sum to 1."""
    # `einsum` is much faster than `sum` over short rows.
    is_invalid: Array = np.abs(np.einsum("ij->i", probabilities) - 1) > _MAX_ROW_SUM_ERROR
    return is_invalid


def convert_logits(logits: Array) -> Array:
    """Apply the logistic function to shape (n_rows,), or softmax to shape (n_rows, n_classes)."""
    if logits.ndim == 2:
        numerators, totals, _ = compute_softmax(logits)
        return np.divide(numerators, totals, out=numerators)
    with np.errstate(over="ignore"):
        # 1 / (1 + exp(-logits)) in one buffer. `scipy.special.expit` would import SciPy.
        buffer: Array = np.negative(logits)
        np.exp(buffer, out=buffer)
        np.add(buffer, 1, out=buffer)
        return np.reciprocal(buffer, out=buffer)


def read_probabilities(
    value: object, argument: str, n_rows: int, outcome_name: str, logits: bool = False
) -> Probabilities:
    """Wrap a constant, a vector or one column per class. `Probabilities.read` checks the range."""
    values = to_numbers(value, argument)
    if values.ndim == 0:
        constant = _check_constant(float(values), argument, logits)
        # A zero stride repeats the constant without allocating `n_rows` values.
        repeated: Array = np.ndarray(n_rows, np.float64, np.array(constant), strides=(0,))
        return Probabilities(argument, repeated, constant=constant)
    check_length(argument, len(values), outcome_name, n_rows)
    if values.ndim == 2 and values.shape[1] > 1:
        column_names = get_column_names(value) if is_table(value) else None
        return Probabilities(argument, values, logits, columns=column_names)
    return Probabilities(argument, to_vector(values, argument), logits)


def _check_constant(constant: float, argument: str, logits: bool) -> float:
    """Return a constant prediction as a probability. With `logits`, 0 is 0.5 and 1 is invalid."""
    if logits and constant == 0:
        return 0.5
    if not 0 <= constant <= 1 or (logits and constant == 1):
        problem = f"{constant!r} is invalid: a constant is a probability between 0 and 1"
        if logits:
            problem += ", even with logits=True"
        raise InputError(argument, f"{problem}.")
    return constant


def read_event_probabilities(
    value: object, argument: str, n_rows: int, outcome_name: str
) -> Probabilities:
    """Wrap the probabilities of a binary event: a constant or a vector."""
    probabilities = read_probabilities(value, argument, n_rows, outcome_name)
    if probabilities.values.ndim == 2:
        raise InputError(
            argument,
            f"expected one probability per row, not shape {probabilities.values.shape}. Pass the "
            "event's column, such as p[:, 1], or use compare() for one column per class.",
        )
    return probabilities


def expand_class_columns(
    probabilities: Array, model_classes: Sequence[Label], classes: Sequence[Label]
) -> Array:
    """Expand `predict_proba` output from (n_rows, n_model_classes) to (n_rows, n_classes).

    Columns are reordered as `classes`, and a class that the model was not trained on gets 0.
    """
    class_indices = {label: index for index, label in enumerate(classes)}
    has_expected_shape = probabilities.shape[1:] == (len(model_classes),)
    if not has_expected_shape or not set(model_classes) <= set(class_indices):
        raise InputError(
            "predict_proba",
            f"its shape is {probabilities.shape} and classes_ is {format_list(model_classes)}, but "
            f"the outcome's classes are {format_list(classes)}. It must give one column for each "
            "of classes_.",
        )
    expanded = np.zeros((len(probabilities), len(classes)))
    expanded[:, [class_indices[label] for label in model_classes]] = probabilities
    return expanded


def read_weights(value: object, argument: str, n_rows: int, outcome_name: str) -> Array:
    """Convert sampling weights to float64, shape (n_rows,). They may still contain NaN."""
    weights = to_vector(to_numbers(value, argument), argument).astype(np.float64, copy=False)
    check_length(argument, len(weights), outcome_name, n_rows)
    return weights


def check_weights(weights: Array, argument: str) -> None:
    """Raise if a weight is missing or negative, or if the largest is too small or too large."""
    max_weight = weights.max(initial=0)
    has_valid_scale = max_weight == 0 or _MIN_WEIGHT_SCALE <= max_weight <= _MAX_WEIGHT_SCALE
    if has_valid_scale and weights.min(initial=0) >= 0:
        return

    is_invalid = ~((weights >= 0) & (weights <= _MAX_WEIGHT_SCALE))
    row = int(is_invalid.argmax())
    if not is_invalid.any():
        # Every weight is too small, so report the largest.
        row = int(weights.argmax())
    if np.isnan(weights[row]):
        raise make_missing_value_error(argument, row)
    remedy = "Rescale the weights to be near 1."
    if weights[row] < 0:
        remedy = "Weights cannot be negative."
    raise InputError(argument, f"{format_value(weights[row])} is not a valid weight. {remedy}", row)
