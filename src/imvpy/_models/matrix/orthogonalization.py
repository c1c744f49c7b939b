"""Detect and remove near-collinearity, whose condition number the normal equations would square."""

from typing import NamedTuple

import numpy as np

from imvpy._models.frequencies import CountedRows
from imvpy._models.matrix.model_matrix import ModelMatrix
from imvpy._models.matrix.standardization import StandardizedColumns, standardize_columns
from imvpy._types import Array

# A column is redundant if its residual is within this multiple of its rounding error.
_RANK_TOLERANCE = 50 * np.finfo(np.float64).eps
# Of the standardised columns. The normal equations resolve any direction with a larger variance.
_MIN_VARIANCE = 1e-8
# Conditioning is assessed on a sample of this many rows, and at least several for each column.
_SAMPLE_ROWS = 1000
_SAMPLE_ROWS_PER_COLUMN = 4


class Conditioning(NamedTuple):
    """How nearly collinear the dense columns of a model matrix are."""

    # Exact collinearity does not count, since the solver's damping handles it.
    is_ill_conditioned: bool = False
    # Of an ill-conditioned matrix, the numeric terms with a column that is lost in rounding error.
    redundant_terms: tuple[int, ...] = ()


def orthogonalize_columns(columns: StandardizedColumns, column_mask: Array) -> Array:
    """Make the columns in the (n_dense,) `column_mask` orthonormal on the training rows, in place.

    This is Gram-Schmidt with reorthogonalisation, so each column keeps its term. A redundant column
    gets an infinite scale. Return each one's (n_dense,) standardised residual variance, which is 0
    for columns that are redundant or not selected.
    """
    # (n_dense, n_rows) views, without the column of ones.
    train = columns.X_train.T[1:]
    test = columns.X_test.T[1:]
    n_train = train.shape[1]
    indices = np.flatnonzero(column_mask & np.isfinite(columns.scale))
    # Each standardised column's magnitude before centring, which determines its rounding error.
    magnitudes = np.hypot(1, columns.means[indices] / columns.scale[indices])
    # Row i holds the coefficients of the ith orthonormal column on the selected columns.
    transform = np.eye(len(indices))
    basis = train[indices]
    variances = np.zeros(len(column_mask))
    for offset, index in enumerate(indices):
        residual = basis[offset]
        coefficients = transform[offset]
        for _ in range(2):
            projections = basis[:offset] @ residual / n_train
            residual -= projections @ basis[:offset]
            coefficients -= projections @ transform[:offset]
        residual_std = np.sqrt(residual @ residual / n_train)
        if residual_std > _RANK_TOLERANCE * np.linalg.norm(coefficients * magnitudes):
            variances[index] = residual_std**2 / (coefficients @ coefficients)
        else:
            residual_std = np.inf
            columns.scale[index] = np.inf
        residual /= residual_std
        coefficients /= residual_std
    train[indices] = basis
    test[indices] = transform @ test[indices]
    return variances


def assess_conditioning(matrix: ModelMatrix) -> Conditioning:
    """Measure the collinearity of the dense columns, on a sample of the rows."""
    n_rows, n_dense = matrix.dense.shape
    if n_dense < 2:
        return Conditioning()
    n_sample_rows = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN * n_dense)
    if n_rows <= n_sample_rows:
        rows = np.arange(n_rows)
    else:
        # Evenly spaced rows of a panel could all come from one period.
        rows = np.random.default_rng(0).integers(n_rows, size=n_sample_rows)
    sample = matrix.dense[rows]
    if np.isnan(sample).any():
        sample = matrix.impute_dense_columns(CountedRows(rows), rows[:0]).X_train
    columns = standardize_columns(sample, center=matrix.has_intercept)
    is_varying = np.isfinite(columns.scale)
    X = columns.X_train[:, 1:][:, is_varying]
    if (np.linalg.eigvalsh(X.T @ X / len(X)) > _MIN_VARIANCE).all():
        return Conditioning()

    variances = orthogonalize_columns(columns, is_varying)
    if (variances[variances > 0] > _MIN_VARIANCE).all():
        return Conditioning()
    term_indices = np.unique(matrix.term_indices[:n_dense][is_varying & (variances == 0)])
    redundant_terms = [
        index for index in term_indices.tolist() if not matrix.terms[index].categorical_factors
    ]
    return Conditioning(True, tuple(redundant_terms))
