"""Class probabilities in factored form, from which their logarithms cost one subtraction."""

from typing import NamedTuple

import numpy as np

from imvpy._types import Array

# While a row's total is in this range, float32 holds every probability above 1e-28.
_UNSHIFTED_RANGE = (2e-9, 1e26)
# NumPy copies a broadcast operand into its buffer if that holds several rows, which is slower.
_BUFFER_ENTRIES = 64


class Softmax(NamedTuple):
    """Probabilities of shape (n_rows, n_classes), as `numerators / totals`."""

    numerators: Array
    # Shape (n_rows, 1), in float64, so that the complement of a probability near 1 is accurate.
    totals: Array
    # The logarithms of `numerators`, if they are known.
    logits: Array | None = None

    def select_classes(self, columns: Array) -> Softmax:
        logits = None if self.logits is None else self.logits.take(columns, 1)
        return Softmax(self.numerators.take(columns, 1), self.totals, logits)

    def take_probabilities(self, rows: Array, classes: Array) -> Array:
        """Return the float64 probabilities of the entries (`rows`, `classes`)."""
        return np.asarray(self.numerators[rows, classes] / self.totals[rows, 0])

    def fill_probabilities(self, out: Array) -> None:
        _apply_by_row(np.multiply, self.numerators, 1 / self.totals, out)

    def fill_log_probabilities(self, out: Array) -> None:
        logits = self.logits
        if logits is None:
            with np.errstate(divide="ignore"):
                logits = np.log(self.numerators, out=out)
        _apply_by_row(np.subtract, logits, np.log(self.totals), out)


def _apply_by_row(operation: np.ufunc, values: Array, row_values: Array, out: Array) -> None:
    # `errstate` restores the buffer size.
    with np.errstate():
        if values.dtype == out.dtype:
            np.setbufsize(_BUFFER_ENTRIES)
        operation(values, row_values.astype(out.dtype), out=out)


def compute_softmax(logits: Array) -> Softmax:
    """Exponentiate (n_rows, n_classes) `logits` in their own type. An invalid row's total is NaN."""
    with np.errstate(over="ignore", invalid="ignore"):
        numerators = np.exp(logits)
        totals = _sum_rows(numerators)
        is_moderate = (totals >= _UNSHIFTED_RANGE[0]) & (totals <= _UNSHIFTED_RANGE[1])
        if not is_moderate.all():
            logits = logits - np.where(is_moderate, 0, logits.max(axis=1))[:, None]
            totals = _sum_rows(np.exp(logits, out=numerators))
    return Softmax(numerators, totals[:, None], logits)


def _sum_rows(values: Array) -> Array:
    """Return each row's sum, in float64."""
    if values.dtype == np.float64:
        return np.asarray(np.einsum("rc->r", values))
    # Adding the largest entry in float64 keeps its complement to float32's relative precision.
    largest_entries = (np.arange(len(values)), values.argmax(axis=1))
    maxima = values[largest_entries]
    values[largest_entries] = 0
    totals: Array = np.add(values.sum(axis=1), maxima, dtype=np.float64)
    values[largest_entries] = maxima
    return totals
