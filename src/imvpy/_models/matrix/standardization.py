"""Standardise dense columns by a fold's training rows."""

from typing import NamedTuple

import numpy as np

from imvpy._core.grouped_sums import apply_weights
from imvpy._models.frequencies import compute_column_means
from imvpy._types import Array

# In units of rounding error. NumPy sums pairwise, so a mean's error does not grow beyond this.
_MAX_MEAN_ERROR = 1000


class StandardizedColumns(NamedTuple):
    """One fold's standardised columns, after a first column of ones."""

    X_train: Array
    X_test: Array
    # The divisor of each column after the first. It is infinite for a constant column.
    scale: Array
    # The value that was subtracted from each column after the first.
    means: Array


def allocate_with_intercept(n_rows: int, n_columns: int) -> Array:
    """Return an (n_rows, 1 + n_columns) array of contiguous columns. Only the first, of ones, is set."""
    X = np.empty((n_rows, 1 + n_columns), order="F")
    X[:, 0] = 1
    return X


def standardize_columns(X: Array, center: bool = True) -> StandardizedColumns:
    """Standardise a copy of the (n_rows, n_columns) `X`, as training rows with no test rows."""
    X_train = allocate_with_intercept(*X.shape)
    X_train[:, 1:] = X
    return standardize_in_place(X_train, X_train[:0], center)


def standardize_in_place(
    X_train: Array, X_test: Array, center: bool = True, frequencies: Array | None = None
) -> StandardizedColumns:
    """Standardise two arrays from `allocate_with_intercept` by the training rows.

    `frequencies` has shape (n_train,), and counts the observations in each training row.
    """
    train_columns = X_train.T[1:]
    test_columns = X_test.T[1:]
    means = np.zeros(len(train_columns))
    if center:
        means = compute_column_means(train_columns.T, frequencies)
        train_columns -= means[:, None]
        test_columns -= means[:, None]
    n_observations = len(X_train) if frequencies is None else frequencies.sum()
    weighted_columns = apply_weights(frequencies, train_columns)
    variance = np.vecdot(weighted_columns, train_columns) / n_observations
    # As in StandardScaler, a column is constant if it varies by only the mean's rounding error.
    mean_error = min(n_observations, _MAX_MEAN_ERROR) * means * np.finfo(float).eps
    is_constant = variance <= mean_error**2
    scale = np.where(is_constant, np.inf, np.sqrt(variance))
    train_columns *= 1 / scale[:, None]
    test_columns *= 1 / scale[:, None]
    return StandardizedColumns(X_train, X_test, scale, means)
