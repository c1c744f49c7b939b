"""Surrogate models, at one linear solve a subset, whose scores guide sampled Shapley values.

They only reduce the sampling error: the fitted subsets determine how much weight each one gets.
"""

from typing import NamedTuple

import numpy as np

from imvpy._core.contrasts import Binary
from imvpy._core.entropy import invert_entropy
from imvpy._core.grouped_sums import apply_weights, map_threads
from imvpy._core.log_likelihood import ScoringData, sum_scores
from imvpy._core.probability_sources import StackedProbabilities
from imvpy._model_selection.model import PreparedModel
from imvpy._model_selection.parallel import limit_blas_threads
from imvpy._model_selection.split import Fold
from imvpy._models.frequencies import CountedRows, normalize_sampling_weights
from imvpy._models.logistic.linear_solvers import QuadraticLoss
from imvpy._models.logistic.loss import LogisticLoss
from imvpy._models.logistic.regression import MatrixModel
from imvpy._models.logistic.subset_fitter import SubsetFitter, split_into_batches
from imvpy._models.matrix.linear_operator import MatrixOperator
from imvpy._models.matrix.model_matrix import ModelMatrix
from imvpy._models.matrix.table_encoding import encode_table
from imvpy._types import Array
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import InputError
from imvpy._validation.probabilities import convert_logits

# Linear discriminant analysis, approximate logistic regression and least squares.
_N_SURROGATES = 3
_MAX_COLUMNS = 120
_MAX_CLASSES = 12
# More folds than the first number are merged into the second number.
_MAX_FOLDS = 10
_N_MERGED_FOLDS = 5
_MAX_TEST_ROWS = 5_000
_MAX_TRAINING_ROWS = 50_000
# A loose clip, so that an overconfident surrogate's few worst rows do not dominate its score.
_EPSILON = 1e-4
_LOGISTIC_PENALTY = 1.0
# The logistic Hessian is at most X'WX / 4, so this penalty is comparable to the logistic one.
_LEAST_SQUARES_PENALTY = 4.0
# Keeps the discriminant's within-class variance positive.
_MAX_R_SQUARED = 0.999


class _Sample(NamedTuple):
    """A fold's training or test rows: `X` is (n_rows, n_columns), and the others are (n_rows,)."""

    X: Array
    event_indicator: Array
    weights: Array


def make_surrogate_matrix(data: Dataset, model: PreparedModel) -> ModelMatrix | None:
    """Return the features as a dense model matrix, or None if surrogates would not be cheap."""
    if isinstance(model, MatrixModel):
        matrix = model.model_matrix
    else:
        try:
            matrix = encode_table(data.features, model.feature_groups.get_columns())
        except InputError:
            # Some columns, such as free text, can be encoded only by the user's pipeline.
            return None
    if matrix.n_columns > _MAX_COLUMNS or len(data.estimator_labels) > _MAX_CLASSES:
        return None
    return matrix.to_dense()


def _merge_folds(folds: list[Fold], n_rows: int) -> list[Fold]:
    """Merge the test sets into `_N_MERGED_FOLDS` folds, each with at most half of the rows."""
    merged = []
    for start in range(_N_MERGED_FOLDS):
        test = np.unique(np.concatenate([fold.test for fold in folds[start::_N_MERGED_FOLDS]]))
        merged.append(Fold(test[: n_rows // 2], n_rows))
    return merged


def compute_surrogate_values(
    data: Dataset,
    folds: list[Fold],
    model: PreparedModel,
    model_matrix: ModelMatrix | None,
    subsets: Array,
    event_class: int,
) -> Array:
    """Return (n_surrogates, n_subsets) held-out scores for one class against the rest.

    `subsets` is an (n_subsets, n_feature_groups) mask. The scores are two classifiers' coin weights,
    and the mean squared error of least squares. Without a `model_matrix` there are no surrogates.
    """
    if model_matrix is None:
        return np.empty((0, len(subsets)))
    n_rows = len(data.codes)
    if len(folds) > _MAX_FOLDS:
        folds = _merge_folds(folds, n_rows)
    column_masks = model_matrix.make_column_masks(model.feature_groups, subsets)
    event_indicator = data.codes == event_class
    weights = normalize_sampling_weights(data)
    if weights is None:
        weights = np.ones(n_rows)

    score_sums = np.zeros((_N_SURROGATES, len(subsets)))
    total_weight = 0.0
    max_test_rows = _MAX_TEST_ROWS // len(folds)
    with limit_blas_threads():
        for fold in folds:
            train = CountedRows.from_dataset(data, fold.train).select_evenly(_MAX_TRAINING_ROWS)
            test = CountedRows.from_dataset(data, fold.test).select_evenly(max_test_rows)
            train_weights = apply_weights(train.frequencies, weights[train.indices])
            test_weights = apply_weights(test.frequencies, weights[test.indices])
            event_weight = train_weights @ event_indicator[train.indices]
            nonevent_weight = train_weights @ ~event_indicator[train.indices]
            if not (event_weight and nonevent_weight):
                continue
            (X_train, X_test, *_), _ = model_matrix.standardize_fold(
                train, test.indices, center=True
            )
            surrogates = SurrogateModels(
                _Sample(X_train[:, 1:], event_indicator[train.indices], train_weights),
                _Sample(X_test[:, 1:], event_indicator[test.indices], test_weights),
            )
            batches = split_into_batches(column_masks, len(test.indices))
            batch_masks = [column_masks[batch] for batch in batches]
            batch_scores = map_threads(surrogates.score_subsets, batch_masks)
            for batch, scores in zip(batches, batch_scores, strict=True):
                score_sums[:, batch] += scores
            total_weight += test_weights.sum()
    mean_scores = score_sums / (total_weight or 1)
    return np.vstack([invert_entropy(mean_scores[:-1]), mean_scores[-1:]])


class SurrogateModels:
    """One fold's surrogates, each of which is a quadratic problem on any subset of columns."""

    def __init__(self, train: _Sample, test: _Sample) -> None:
        n_train, n_columns = train.X.shape
        self._total_weight = train.weights.sum()
        self._prevalence = train.weights @ train.event_indicator / self._total_weight
        means = train.weights @ train.X / self._total_weight
        X_train = train.X - means
        self._test = test._replace(X=test.X - means)

        # X'Wy, with X and y centred.
        weighted_outcome = train.weights * (train.event_indicator - self._prevalence)
        self._cross_products = weighted_outcome @ X_train
        matrix = MatrixOperator(X_train.T)
        self._least_squares = QuadraticLoss(
            matrix,
            hessian=matrix.compute_weighted_gram(train.weights[None])[None],
            diagonal=np.full((1, n_columns), _LEAST_SQUARES_PENALTY),
            rhs=self._cross_products[None],
        )

        logistic_loss = LogisticLoss(
            MatrixOperator(np.vstack([np.ones(n_train), X_train.T])),
            train.event_indicator.astype(int),
            train.weights,
            l2_penalty=np.append(0, np.full(n_columns, _LOGISTIC_PENALTY)),
        )
        fitter = SubsetFitter(logistic_loss)
        fitter.prepare_warm_start()
        self._logistic_approximation = fitter.warm_start

    def score_subsets(self, column_masks: Array) -> Array:
        """Return (n_surrogates, n_subsets) sums over test rows, for (n_subsets, n_columns) masks."""
        test = self._test
        slopes = self._least_squares.minimize_subsets(column_masks)[:, 0]
        centered_predictions = slopes @ test.X.T
        residuals = centered_predictions + (self._prevalence - test.event_indicator)
        squared_errors = residuals**2 @ test.weights

        discriminant_logits = self._compute_discriminant_logits(slopes, centered_predictions)
        discriminant_scores = self._sum_log_likelihood(discriminant_logits)
        logistic_scores = discriminant_scores
        if self._logistic_approximation is not None:
            with_intercept = np.column_stack([np.ones(len(column_masks), bool), column_masks])
            coef = self._logistic_approximation.minimize_subsets(with_intercept)[:, 0]
            logistic_scores = self._sum_log_likelihood(coef[:, :1] + coef[:, 1:] @ test.X.T)
        return np.array([discriminant_scores, logistic_scores, squared_errors])

    def _compute_discriminant_logits(self, slopes: Array, centered_predictions: Array) -> Array:
        """Convert (n_subsets, n_test) least-squares predictions to linear discriminant logits.

        The (n_subsets, n_columns) `slopes` give the discriminant's direction, and their R-squared
        gives its scale and midpoint.
        """
        prevalence = self._prevalence
        variance = prevalence * (1 - prevalence)
        r_squared = slopes @ self._cross_products / self._total_weight / variance
        r_squared = r_squared.clip(0, _MAX_R_SQUARED)[:, None]
        midpoint = r_squared * (0.5 - prevalence)
        residual_variance = variance * (1 - r_squared)
        prior_logit = np.log(prevalence / (1 - prevalence))
        return np.asarray((centered_predictions - midpoint) / residual_variance + prior_logit)

    def _sum_log_likelihood(self, logits: Array) -> Array:
        """Sum the excess log-likelihood of (n_subsets, n_test) logits over the test rows."""
        probabilities = StackedProbabilities(convert_logits(logits.ravel()).reshape(logits.shape))
        test = self._test
        scoring_data = ScoringData(
            test.event_indicator, [probabilities], Binary(len(logits)), _EPSILON, test.weights
        )
        return sum_scores(scoring_data)[0, :, 0]
