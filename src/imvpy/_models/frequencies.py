"""Fit on rows of counts as on the observations that they stand for."""

from typing import NamedTuple

import numpy as np

from imvpy._core.grouped_sums import apply_weights
from imvpy._types import Array, Label
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import check_limit, format_count, format_value

MAX_REPEATED_OBSERVATIONS = 10_000_000
# The limit on observations times columns, which is 4 GB of float64.
_MAX_REPEATED_ENTRIES = 500_000_000


class CountedRows(NamedTuple):
    """Row indices, in any order, and each one's number of observations. None means one each."""

    indices: Array
    frequencies: Array | None = None

    @classmethod
    def from_dataset(cls, data: Dataset, indices: Array) -> CountedRows:
        frequencies = data.metadata.frequencies
        return cls(indices, None if frequencies is None else frequencies[indices])

    def count_observations(self) -> int:
        if self.frequencies is None:
            return len(self.indices)
        return int(self.frequencies.sum())

    def repeat_indices(self) -> Array:
        """Return each index once for each of its observations."""
        if self.frequencies is None:
            return self.indices
        return self.indices.repeat(self.frequencies.astype(np.intp))

    def select_evenly(self, max_observations: int) -> CountedRows:
        """Return at most `max_observations` evenly spaced observations."""
        stride = -(-self.count_observations() // max_observations)
        if self.frequencies is None:
            return CountedRows(self.indices[::stride])
        frequencies = np.diff(np.ceil(self.frequencies.cumsum() / stride), prepend=0)
        return CountedRows(self.indices[frequencies > 0], frequencies[frequencies > 0])


def compute_column_means(X: Array, frequencies: Array | None) -> Array:
    """Average an (n_rows, n_columns) array over observations. It may have no columns."""
    if frequencies is None:
        return np.asarray(X.mean(axis=0))
    # Unlike a matrix product, this sums pairwise, which bounds a constant column's rounding error.
    return np.asarray((X * frequencies[:, None]).sum(axis=0) / frequencies.sum())


def normalize_sampling_weights(data: Dataset, rows: Array | None = None) -> Array | None:
    """Scale the sampling weights so that their unit cannot change a penalty's strength.

    The result has shape (n_rows,), and a mean of 1 over the observations in `rows`, or in all rows.
    """
    weights = data.metadata.weights
    if weights is None:
        return None
    if rows is None:
        return np.asarray(weights / np.average(weights, weights=data.metadata.frequencies))
    frequencies = CountedRows.from_dataset(data, rows).frequencies
    return np.asarray(weights / np.average(weights[rows], weights=frequencies))


def compute_likelihood_weights(weights: Array | None, rows: CountedRows) -> Array | None:
    """Multiply the frequencies of `rows` by their entries of the (n_rows,) sampling `weights`."""
    if weights is None:
        return rows.frequencies
    return apply_weights(rows.frequencies, weights[rows.indices])


def format_observation_count(data: Dataset, count: int) -> str:
    """Format a number of observations, which are the rows unless `data` has counts."""
    return format_count(count, "row" if data.metadata.frequencies is None else "observation")


def check_repeated_size(model_name: Label, data: Dataset, n_dense_columns: int) -> None:
    """Raise InputError if the counts are too large to give each observation its own row."""
    if data.metadata.frequencies is None:
        return
    n_observations = int(data.metadata.frequencies.sum())
    limit = min(MAX_REPEATED_OBSERVATIONS, _MAX_REPEATED_ENTRIES // max(1, n_dense_columns))
    limit = max(limit, len(data))
    # The margin covers the rounding of this fraction, and the sample's random size.
    fraction = 0.9 * limit / n_observations
    remedy = (
        "It is fitted on one row for each observation. Use a formula or a default logistic "
        "regression, which take any count. Or sample the observations: replace the counts, or the "
        "successes and the failures, by "
        f"numpy.random.default_rng(0).binomial(counts, {fraction:.2g})."
    )
    argument = f"the model {format_value(model_name)}"
    check_limit(argument, n_observations, limit, "observations", remedy)
