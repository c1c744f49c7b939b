"""Fit all folds of a small binary problem at once, as weightings of the same rows.

On a few thousand rows, a fold's time is the overhead of NumPy's calls, which the folds can share.
Only a fit with a unique, finite optimum is accepted. That optimum depends neither on how the columns
are standardised nor on the solver, so the held-out rows cannot affect it.
"""

from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np
import pandas as pd
from scipy.special import logit

from imvpy._core.grouped_sums import apply_weights
from imvpy._model_selection.split import Fold
from imvpy._models.frequencies import (
    CountedRows,
    compute_likelihood_weights,
    normalize_sampling_weights,
)
from imvpy._models.logistic.loss import measure_steps
from imvpy._models.logistic.subset_fitter import STEP_TOLERANCE
from imvpy._models.matrix.linear_operator import MatrixOperator
from imvpy._models.matrix.model_matrix import ModelMatrix
from imvpy._types import Array
from imvpy._validation.dataset import Dataset
from imvpy._validation.features import FeatureGroups
from imvpy._validation.probabilities import convert_logits

# Folds are fitted together if enough of them fit in the CPU cache.
_MAX_BATCH_ENTRIES = 1 << 18
_MIN_BATCH_FOLDS = 5
_MAX_BATCH_COLUMNS = 100
# Projecting a row on these hashes it. They are linearly independent over the integers.
_HASH_WEIGHTS = np.sin(np.arange(1, _MAX_BATCH_COLUMNS + 3))
_MAX_ITERATIONS = 10
# In log-odds. There is no line search, so a fit with a longer step is rejected.
_MAX_STEP_LENGTH = 30
# Of the Hessian, with a unit diagonal.
_MIN_EIGENVALUE = 1e-6
# Per unit of weight. It keeps a singular Hessian solvable until the fit is rejected.
_DAMPING = 1e-13


def _compute_batch_size(matrix: ModelMatrix) -> int:
    return _MAX_BATCH_ENTRIES // (len(matrix.dense) + matrix.n_columns**2)


def can_batch_folds(matrix: ModelMatrix, feature_groups: FeatureGroups, data: Dataset) -> bool:
    """Return whether `fit_fold_batches` applies to the unpenalised model of all `feature_groups`."""
    return (
        len(data.estimator_labels) == 2
        and matrix.has_intercept
        and set(matrix.term_indices.tolist()) <= set(feature_groups.get_columns())
        and matrix.n_columns <= _MAX_BATCH_COLUMNS
        and _compute_batch_size(matrix) >= _MIN_BATCH_FOLDS
        and not matrix.mark_incomplete_rows().any()
    )


def _find_distinct_rows(matrix: ModelMatrix, offset: Array | None) -> tuple[Array, Array]:
    """Return each row's index among the distinct rows, and one row for each of those.

    Survey data have few distinct rows. Equal rows that are not recognised only cost time.
    """
    extra_columns = [matrix.pattern_index] if matrix.indicators else []
    if offset is not None:
        extra_columns.append(offset)
    columns = np.vstack([matrix.dense.T, *extra_columns])
    row_index, keys = pd.factorize(_HASH_WEIGHTS[: len(columns)] @ columns, use_na_sentinel=False)
    all_rows = np.arange(len(row_index))
    distinct_rows = np.empty(len(keys), np.intp)
    distinct_rows[row_index] = all_rows
    if np.array_equal(columns.take(distinct_rows[row_index], axis=1), columns):
        return row_index, distinct_rows
    return all_rows, all_rows


def fit_fold_batches(
    matrix: ModelMatrix, data: Dataset, folds: Sequence[Fold], offset: Array | None = None
) -> Iterator[Array | None]:
    """Yield each fold's probabilities for all rows, or None if its fit is not accepted."""
    row_index, distinct_rows = _find_distinct_rows(matrix, offset)
    operator = matrix.take_rows(distinct_rows).make_complete_operator()
    offset = None if offset is None else offset[distinct_rows]
    bins = row_index + operator.n_rows * data.codes.astype(np.intp)
    row_weights = compute_likelihood_weights(
        normalize_sampling_weights(data), CountedRows.from_dataset(data, np.arange(len(data)))
    )
    for batch in batched(folds, _compute_batch_size(matrix), strict=False):
        weights = np.array([fold.count_training_rows() for fold in batch])
        weights = apply_weights(row_weights, weights)
        # (n_folds, 2, n_distinct_rows) the weights of the nonevents and the events.
        totals = np.array([np.bincount(bins, row, 2 * operator.n_rows) for row in weights])
        totals = totals.reshape(len(batch), 2, -1)
        probabilities, is_fitted = _fit_weightings(
            operator, totals[:, 1], totals.sum(axis=1), offset
        )
        is_fitted &= matrix.mark_all_levels_seen(weights)
        for values, is_usable in zip(probabilities, is_fitted, strict=True):
            yield values[row_index] if is_usable else None


def _fit_weightings(
    matrix: MatrixOperator, event_weights: Array, weights: Array, offset: Array | None
) -> tuple[Array, Array]:
    """Fit an unpenalised logistic regression for each row of the (n_fits, n_rows) `weights`.

    `event_weights` is the part of those on events, and the first column is the intercept. Return
    the (n_fits, n_rows) probabilities, and the mask of the fits that converged.
    """
    total_weights = weights.sum(axis=1)
    damping = _DAMPING * total_weights[:, None, None] * np.eye(matrix.n_columns)
    event_sums = matrix.rmatvec(event_weights)
    prevalence = event_sums[:, :1] / total_weights[:, None]
    coef = np.zeros((len(weights), matrix.n_columns))
    coef[:, :1] = logit(prevalence)

    def predict_probabilities() -> Array:
        logits = matrix.matvec(coef)
        if offset is not None:
            logits += offset
        return convert_logits(logits.ravel()).reshape(logits.shape)

    probabilities = prevalence
    if offset is not None:
        coef[:, 0] -= weights @ offset / total_weights
        probabilities = predict_probabilities()
    is_active = np.ones(len(weights), bool)
    has_converged = np.zeros(len(weights), bool)
    for _ in range(_MAX_ITERATIONS):
        weighted = probabilities * weights
        scores = event_sums - matrix.rmatvec(weighted)
        weighted *= np.subtract(1, probabilities, out=probabilities)
        hessians = matrix.unpack_gram(matrix.compute_weighted_gram(weighted))
        steps = np.linalg.solve(hessians + damping, scores[..., None])[..., 0]
        logit_changes = np.abs(steps) * matrix.max_abs
        is_active &= logit_changes.max(axis=1) < _MAX_STEP_LENGTH
        coef[is_active] += steps[is_active]
        probabilities = predict_probabilities()
        has_converged |= is_active & (measure_steps(logit_changes) < STEP_TOLERANCE)
        is_active &= ~has_converged
        if not is_active.any():
            break
    return probabilities, has_converged & _mark_well_conditioned(hessians, total_weights)


def _mark_well_conditioned(hessians: Array, total_weights: Array) -> Array:
    """Mark the (n_fits, n_columns, n_columns) Hessians with no redundant or constant column."""
    diagonals = np.diagonal(hessians, axis1=1, axis2=2)
    scales = np.maximum(diagonals, _MIN_EIGENVALUE * total_weights[:, None]) ** -0.5
    correlations = hessians * scales[:, None] * scales[..., None]
    return np.asarray(np.linalg.eigvalsh(correlations)[:, 0] > _MIN_EIGENVALUE)
