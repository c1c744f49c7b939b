"""Confidence intervals for Shapley values, from their influence functions. See docs/interval.md."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri, stdtrit

from imvpy._core.entropy import compute_inverse_entropy_derivative, compute_prevalence_weights
from imvpy._core.grouped_sums import apply_weights, sum_by_group
from imvpy._inference.designs import select_variance_estimator
from imvpy._inference.estimates import Estimates, compute_prevalence_errors
from imvpy._inference.intervals import compute_far_limit_inflation
from imvpy._inference.refit import RefitUnits, centre_training_scores
from imvpy._inference.statistics import ComparisonPlan, get_moment_keys
from imvpy._inference.units import (
    Units,
    UnitTotals,
    count_dropped_rows,
    include_dropped_units,
    sum_by_unit,
)
from imvpy._inference.variance import CovarianceEstimate, UnitInfluence
from imvpy._model_selection.cross_validation import make_subset_scoring_data
from imvpy._model_selection.out_of_fold import OutOfFoldPredictions
from imvpy._models.frequencies import CountedRows
from imvpy._types import Array
from imvpy._validation.dataset import DroppedUnits
from imvpy._validation.metadata import SampleMetadata


class ShapleyInfluence:
    """Accumulates each row's influence on each Shapley value, as the subsets' fits finish.

    The Shapley values are, exactly or nearly, `operator` (n_features, n_subsets) times the values
    of the coalitions at `subset_indices`. Memory grows with rows times features. The refit
    variance is estimated on `Dataset.refit_sample`.
    """

    def __init__(
        self,
        predictions: OutOfFoldPredictions,
        estimates: Estimates,
        subset_indices: Array,
        operator: Array,
    ) -> None:
        """`predictions` and `estimates` are those of the model with every feature."""
        data = predictions.data
        self.predictions = predictions
        self.subset_indices = subset_indices
        self.refit_rows = data.refit_sample if predictions.repeats else np.empty(0, np.intp)
        self._estimates = estimates
        self._operator = operator
        self._weights = np.ones(len(data)) if data.weights is None else data.weights
        test_weights = self._weights[predictions.test_rows]
        self._weight_shares = test_weights / test_weights.sum()
        shape = (data.target.contrast.n_contrasts, len(operator))
        # Influence on the coin weights: of the pooled test rows, and of the refit rows by fold.
        self._test_influence = np.zeros((*shape, len(predictions.test_rows)))
        self._refit_influence = np.zeros((len(predictions.folds), *shape, len(self.refit_rows)))

    def _compute_scores(self, test_rows: Array, probabilities: Array) -> Array:
        """Return the scores of the test and refit rows, as (n_contrasts, n_subsets, n_rows)."""
        rows = np.append(test_rows, self.refit_rows)
        data = make_subset_scoring_data(self.predictions.data, rows, probabilities)
        scores = data.compute_scores(slice(None))
        if probabilities.ndim == 2:
            return scores
        return scores.swapaxes(0, 1)

    def add_subsets(self, offsets: Array, fold_probabilities: list[Array]) -> Array:
        """Add the subsets `subset_indices[offsets]`, given each fold's predictions.

        Return their sums of scores on the test rows, as (n_folds, n_contrasts, n_subsets).
        """
        test_scores = []
        refit_scores = []
        score_sums = []
        for fold, probabilities in zip(self.predictions.folds, fold_probabilities, strict=True):
            scores = self._compute_scores(fold.test, probabilities)
            test_scores.append(scores[..., : len(fold.test)])
            refit_scores.append(scores[..., len(fold.test) :])
            score_sums.append(test_scores[-1] @ self._weights[fold.test])
        pooled = np.concatenate(test_scores, axis=-1)
        mean = pooled @ self._weight_shares
        variance = np.einsum("csr,csr,r->cs", pooled, pooled, self._weight_shares) - mean**2

        # The derivative is infinite at chance, so it is taken at least a standard error above.
        means = self._estimates.means
        standard_error = np.sqrt(variance.clip(0) * means.squared_weight_shares[0, 0])
        bounded_mean = np.maximum(mean, standard_error).clip(1 / means.counts[0, 0].sum())
        derivatives = compute_inverse_entropy_derivative(bounded_mean)
        gradient = self._operator[:, offsets] * derivatives[:, None, :]
        # The empty subset's test influence is the prevalence's, which `compute_limits` adds.
        test_gradient = gradient * (self.subset_indices[offsets] > 0)
        self._test_influence += test_gradient @ pooled - test_gradient @ mean[..., None]
        for influence, scores in zip(self._refit_influence, refit_scores, strict=True):
            influence += gradient @ scores
        return np.array(score_sums)

    def compute_limits(
        self, shapley: Array, sampling_errors: Array, confidence_level: float
    ) -> tuple[Array, Array]:
        """Return the confidence limits of the (n_contrasts, n_features) `shapley` values.

        `sampling_errors` are the standard errors from sampling subsets.
        """
        predictions = self.predictions
        data = predictions.data
        prevalence = self._estimates.means.prevalence[0][:, None]
        baseline_weights = compute_prevalence_weights(prevalence)
        baseline_gradient = self._operator[:, self.subset_indices == 0].T - shapley
        is_event = np.atleast_2d(
            data.target.contrast.mark_events(data.codes[predictions.test_rows])
        )
        baseline_influence = np.where(prevalence < 0.5, -1, 1) * (is_event - prevalence)
        values = self._test_influence + baseline_gradient[..., None] * baseline_influence[:, None]
        values = values / baseline_weights[..., None]

        repeat_counts = predictions.compute_repeat_counts()
        influence = _RowInfluence(
            values.reshape(shapley.size, -1).T,
            self._weight_shares,
            np.ones(len(predictions.test_rows)) if repeat_counts is None else repeat_counts,
            predictions.make_pooled_metadata(),
            self._compute_refit_variance(baseline_weights),
        )
        estimate = influence.estimate_covariance(self._estimates.plan, data.dropped_units)
        variances = estimate.covariance[0, 0, 0].clip(0) + sampling_errors.ravel() ** 2
        critical_values = stdtrit(estimate.degrees_of_freedom[0], 0.5 + confidence_level / 2)
        half_widths = (critical_values * np.sqrt(variances)).reshape(shapley.shape)
        shift = (
            -baseline_gradient
            * self._bound_cusp_bias(baseline_weights, confidence_level)
            / baseline_weights
        )
        # The limit further from zero is widened as much as the full model's is.
        inflation = compute_far_limit_inflation(self._estimates, 0, confidence_level)
        far_half_widths = half_widths * inflation[0][:, None]
        low = shapley - np.where(shapley < 0, far_half_widths, half_widths)
        high = shapley + np.where(shapley < 0, half_widths, far_half_widths)
        return low + shift.clip(None, 0), high + shift.clip(0)

    def _bound_cusp_bias(self, baseline_weights: Array, confidence_level: float) -> Array:
        """Bound the nonlinear error in the prevalence's coin weight, which near one half is upward."""
        excess = baseline_weights - 0.5
        critical_value = ndtri(0.5 + confidence_level / 2)
        half_width = critical_value * compute_prevalence_errors(self._estimates)[0][:, None]
        min_excess = np.sqrt((excess * (excess - 2 * half_width)).clip(0))
        return np.asarray(np.where(excess > half_width, excess - half_width - min_excess, excess))

    def _compute_refit_variance(self, baseline_weights: Array) -> Array | None:
        """Return the refit variance of each Shapley value, as (1, 1, 1, n_values)."""
        predictions = self.predictions
        if not predictions.repeats:
            return None
        rows = self.refit_rows
        influence = self._refit_influence / baseline_weights[..., None]
        influence = influence.reshape(len(predictions.folds), -1, len(rows))
        data = predictions.data
        metadata = data.metadata.take(rows)
        frequencies = metadata.frequencies
        if frequencies is None or data.groups is None:
            # Each entry of `rows` is one observation.
            frequencies = np.ones(len(rows))
        weight_shares = apply_weights(metadata.weights, frequencies) / self._weights.sum()
        units = RefitUnits.from_metadata(replace(metadata, frequencies=None), len(rows))
        variances = []
        for repeat in predictions.repeats:
            test_folds = predictions.find_test_folds(repeat)[rows]
            deviations = (
                centre_training_scores(influence[repeat], test_folds, len(repeat)) * weight_shares
            )
            variances.append(units.compute_covariance(deviations.swapaxes(1, 2)[:, None]))
        n_observations = CountedRows.from_dataset(data, np.arange(len(data))).count_observations()
        return np.asarray(np.mean(variances, axis=0) * (n_observations / frequencies.sum()))


class _RowInfluence:
    """An Influence from explicit (n_rows, n_estimators) values, with the estimators as the batch."""

    def __init__(
        self,
        values: Array,
        weight_shares: Array,
        repeat_counts: Array,
        metadata: SampleMetadata,
        refit_variance: Array | None,
    ) -> None:
        self._weighted_values = values * weight_shares[:, None]
        self._weight_shares = weight_shares
        self._repeat_counts = repeat_counts
        self._metadata = metadata
        self._refit_variance = refit_variance
        self.n_rows = np.array([[((weight_shares > 0) / repeat_counts).sum()]])
        self.squared_weight_shares = np.array([[weight_shares**2 @ repeat_counts]])
        self.direction = np.ones((1, 1, 1))

    def _sum_totals(self, argument_name: str, unit_index: Array, n_units: int) -> UnitTotals:
        """Store the weight shares as the weights of one class, and the values as the scores."""
        shares = sum_by_group(self._weight_shares[:, None], unit_index, n_units)
        return UnitTotals(shares, sum_by_group(self._weighted_values, unit_index, n_units))

    def sum_by_unit(self, units: Units) -> UnitInfluence:
        return UnitInfluence(units.sums.scores[None], units.sums.class_weights)

    def sum_row_products(self) -> Array:
        group_index, keys = get_moment_keys(self._metadata).factorize()
        if group_index is None:
            group_index = np.zeros(len(self._weight_shares), np.intp)
        squares = self._weighted_values**2 * self._repeat_counts[:, None]
        return sum_by_group(squares, group_index, len(keys))[None, None]

    def compute_refit_covariance(self) -> Array:
        assert self._refit_variance is not None
        return self._refit_variance

    def estimate_covariance(
        self, plan: ComparisonPlan, dropped_units: DroppedUnits | None
    ) -> CovarianceEstimate:
        units = sum_by_unit(self._metadata, self._repeat_counts, self._sum_totals)
        units = include_dropped_units(units, count_dropped_rows(dropped_units))
        estimator = select_variance_estimator(
            units, self._refit_variance is not None, plan.has_sequential_folds
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            return estimator.estimate_covariance(self)
