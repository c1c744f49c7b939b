"""Point estimates and their covariance, from sufficient statistics."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from imvpy._core.entropy import (
    compute_coin_weights,
    compute_imv,
    compute_inverse_entropy_derivative,
    compute_prevalence_scores,
    compute_prevalence_weights,
    compute_relative_gain,
    invert_entropy,
)
from imvpy._core.log_likelihood import compute_excess_log_likelihood, compute_mean_scores
from imvpy._inference.designs import select_variance_estimator
from imvpy._inference.moments import PairMoments, RowMoments
from imvpy._inference.refit import RefitVariance
from imvpy._inference.statistics import ComparisonPlan, ScoreStatistics
from imvpy._inference.units import GroupedSums, Units
from imvpy._inference.variance import (
    CovarianceEstimate,
    UnitInfluence,
    VarianceEstimator,
    project_covariance,
)
from imvpy._types import Array
from imvpy._validation.errors import InputError
from imvpy._validation.labels import GroupKeys
from imvpy._validation.parameters import ModelPair

# The derivative of a coin weight is infinite at chance, so it is taken at this score or above.
_MIN_DIRECTION_SCORE = 1e-3


class Means(NamedTuple):
    """Point estimates. Every field has shape (n_subgroups, n_contrasts, ...)."""

    event_weights: Array
    nonevent_weights: Array
    total_weights: Array
    # The numbers of events and of nonevents, on the last axis.
    counts: Array
    # The sum of the rows' squared weight shares: the reciprocal of Kish's effective sample size.
    squared_weight_shares: Array
    # NaN where the outcome is constant.
    prevalence: Array
    # Each model's mean score and equivalent coin, on the last axis.
    scores: Array
    coin_weights: Array

    def get_baseline_scores(self, pair: ModelPair) -> Array:
        if pair.baseline is None:
            return compute_prevalence_scores(self.prevalence)
        return self.scores[..., pair.baseline]


@dataclass(frozen=True)
class Estimates:
    """The means and, for each comparison, the covariance of its two coordinates."""

    means: Means
    # (n_pairs, n_subgroups, n_contrasts)
    imv: Array
    # One for each of `plan.pairs`, with k = 2 and the contrasts as the batch.
    covariances: list[CovarianceEstimate]
    # Each comparison's variance over that of independent rows: (n_pairs, n_subgroups, n_contrasts).
    design_effects: Array
    # What the estimates were made from, which joint inference reads again.
    statistics: ScoreStatistics
    subgroup_moments: GroupedSums[RowMoments]
    variance_estimator: VarianceEstimator
    refit_sample: RefitVariance | None

    @property
    def plan(self) -> ComparisonPlan:
        return self.statistics.plan

    @property
    def n_subgroups(self) -> int:
        return len(self.subgroup_moments)

    @property
    def has_subgroups(self) -> bool:
        return bool(self.subgroup_moments.keys.subgroups)


def estimate_covariance(
    statistics: ScoreStatistics, refit_sample: RefitVariance | None = None
) -> Estimates:
    """Estimate the mean scores, and their covariance under the sampling design."""
    statistics = statistics.sort_groups()
    plan = statistics.plan
    moments = statistics.moments.aggregate_by(GroupKeys(statistics.moments.keys.subgroups))
    if not moments.sums.squared_weights.any():
        raise InputError("sample_weight", "every weight is zero. Give some rows a positive weight.")
    estimator = select_variance_estimator(
        statistics.units, refit_sample is not None, plan.has_sequential_folds
    )
    # A contrast with no score carries NaN through to its row of the table.
    with np.errstate(divide="ignore", invalid="ignore"):
        means = _compute_means(moments.sums, plan)
        imv = np.array([compute_pair_imv(means, plan, pair) for pair in plan.pairs])
        covariances = []
        design_effects = np.ones(imv.shape)
        for index in range(len(plan.pairs)):
            influence = _PairInfluence(statistics, means, index, refit_sample)
            covariances.append(estimator.estimate_covariance(influence))
            if statistics.units.has_dependent_rows:
                design_effects[index] = _compute_design_effect(covariances[index], influence)
    return Estimates(
        means, imv, covariances, design_effects, statistics, moments, estimator, refit_sample
    )


def _compute_design_effect(estimate: CovarianceEstimate, influence: _PairInfluence) -> Array:
    """Return the design effect of the IMV, which is at most the mean cluster size.

    It has no lower bound of 1, so that it is exactly proportional to the copies of each row.
    """
    independent = influence.sum_row_products()
    # A variance that is only rounding error gives the upper bound.
    rounding_error = 1e-12 * np.einsum("k...,kk...->...", influence.direction**2, independent)
    variance = project_covariance(independent, influence.direction)
    variance = np.where(variance > rounding_error, variance, np.nan)
    ratio = project_covariance(estimate.covariance, influence.direction).clip(0) / variance
    return np.asarray(np.fmin(ratio, estimate.mean_cluster_size))


def _compute_means(moments: RowMoments, plan: ComparisonPlan) -> Means:
    event_weights = moments.weights[..., 0]
    nonevent_weights = moments.weights[..., 1]
    total_weights = event_weights + nonevent_weights
    scores = compute_mean_scores(moments.scores, event_weights, nonevent_weights)
    if plan.untrained_mask is not None:
        scores = np.where(plan.untrained_mask[..., None], np.nan, scores)
    outcome_varies = (event_weights > 0) & (nonevent_weights > 0)
    return Means(
        event_weights,
        nonevent_weights,
        total_weights,
        counts=moments.counts.round(),
        squared_weight_shares=moments.squared_weights.sum(-1) / total_weights / total_weights,
        prevalence=np.where(outcome_varies, event_weights / total_weights, np.nan),
        scores=scores,
        coin_weights=compute_coin_weights(scores),
    )


def compute_pair_imv(means: Means, plan: ComparisonPlan, pair: ModelPair) -> Array:
    """Return the IMV of any pair of the models, as (n_subgroups, n_contrasts)."""
    baseline_weights = compute_prevalence_weights(means.prevalence)
    if pair.baseline is not None:
        is_unscored = np.isnan(baseline_weights) & plan.is_prevalence(pair.baseline)
        baseline_weights = np.where(is_unscored, np.nan, means.coin_weights[..., pair.baseline])
    return np.asarray(compute_relative_gain(baseline_weights, means.coin_weights[..., pair.model]))


def get_pair_coordinates(means: Means, pair: ModelPair) -> tuple[Array, Array]:
    """Return the means of x and z, as PairMoments defines them."""
    if pair.baseline is None:
        return means.prevalence, means.scores[..., pair.model]
    return means.scores[..., pair.baseline], means.scores[..., pair.model]


def compute_imv_direction(means: Means, pair: ModelPair) -> Array:
    """Return the gradient of log(1 + IMV) in (x, z), as (2, n_subgroups, n_contrasts)."""

    def differentiate_log_weight(model_index: int) -> Array:
        scores = np.fmax(means.scores[..., model_index], _MIN_DIRECTION_SCORE)
        return np.asarray(compute_inverse_entropy_derivative(scores) / invert_entropy(scores))

    if pair.baseline is None:
        sign = np.where(means.prevalence < 0.5, -1, 1)
        baseline = sign / compute_prevalence_weights(means.prevalence)
    else:
        baseline = differentiate_log_weight(pair.baseline)
    return np.array([-baseline, differentiate_log_weight(pair.model)])


def compute_standard_errors(estimates: Estimates) -> dict[int | None, Array]:
    """Return the standard error of each compared model's mean score, by model index.

    Under None is that of the scored rows' prevalence, if it is a baseline.
    """
    return {
        model_index: np.sqrt(estimate.covariance[coordinate, coordinate].clip(0))
        for pair, estimate in zip(estimates.plan.pairs, estimates.covariances, strict=True)
        for coordinate, model_index in enumerate(pair)
    }


def compute_prevalence_errors(estimates: Estimates) -> Array:
    """Return the standard error of the prevalence, as (n_subgroups, n_contrasts)."""
    standard_errors = compute_standard_errors(estimates)
    if None in standard_errors:
        return standard_errors[None]
    # After cross-validation, the models' design effect approximates the prevalence's.
    means = estimates.means
    variance = means.prevalence * (1 - means.prevalence) * means.squared_weight_shares
    return np.asarray(np.sqrt(variance * estimates.design_effects[0]))


def compute_fold_imv(estimates: Estimates, folds: Units) -> tuple[Array, Array]:
    """Return the IMVs as (n_pairs, len(folds), n_contrasts), and the mask of those with a score."""
    plan = estimates.plan
    event_weights, nonevent_weights = plan.target.contrast.split_totals(folds.sums.class_weights)
    scores = compute_mean_scores(folds.sums.scores, event_weights, nonevent_weights)
    prevalence = estimates.means.prevalence[folds.subgroup_index]
    with np.errstate(invalid="ignore"):
        nonevent_sums = nonevent_weights * compute_excess_log_likelihood(1 - prevalence)
        event_sums = event_weights * compute_excess_log_likelihood(prevalence)
        prevalence_scores = (event_sums + nonevent_sums) / (event_weights + nonevent_weights)
    baseline_scores = [
        prevalence_scores if pair.baseline is None else scores[..., pair.baseline]
        for pair in plan.pairs
    ]
    model_scores = np.array([scores[..., pair.model] for pair in plan.pairs])
    is_scored = ~np.isnan(model_scores)
    if plan.untrained_mask is not None:
        is_scored &= ~np.broadcast_to(plan.untrained_mask, estimates.imv.shape[1:])[
            folds.subgroup_index
        ]
    return compute_imv(np.array(baseline_scores), model_scores), is_scored


class _PairInfluence:
    """The influence functions of one comparison's coordinates x and z, batched over contrasts."""

    def __init__(
        self,
        statistics: ScoreStatistics,
        means: Means,
        pair_index: int,
        refit_sample: RefitVariance | None,
    ) -> None:
        self._statistics = statistics
        self._pair_index = pair_index
        self._pair = statistics.plan.pairs[pair_index]
        self._refit_sample = refit_sample
        self._x, self._z = get_pair_coordinates(means, self._pair)
        self._total_weights = means.total_weights
        self.n_rows: Array = means.counts.sum(-1)
        self.squared_weight_shares = means.squared_weight_shares
        # The estimators for independent rows do not read the direction.
        self.direction = np.empty(0)
        if statistics.units.links_subgroups:
            self.direction = compute_imv_direction(means, self._pair)

    def sum_by_unit(self, units: Units) -> UnitInfluence:
        subgroup_index = units.subgroup_index
        contrast = self._statistics.plan.target.contrast
        event_weights, nonevent_weights = contrast.split_totals(units.sums.class_weights)
        unit_weights = event_weights + nonevent_weights
        x_sums = event_weights
        if self._pair.baseline is not None:
            x_sums = units.sums.scores[..., self._pair.baseline]
        x_totals = x_sums - unit_weights * self._x[subgroup_index]
        z_totals = units.sums.scores[..., self._pair.model] - unit_weights * self._z[subgroup_index]
        total_weights = self._total_weights[subgroup_index]
        totals = np.array([x_totals, z_totals]) / total_weights
        return UnitInfluence(totals, unit_weights / total_weights)

    def sum_row_products(self) -> Array:
        moments = self._statistics.moments
        subgroup_index = moments.subgroup_index
        pair_moments = PairMoments.select(moments.sums.observed, self._pair_index)
        scatter = pair_moments.compute_scatter(self._x[subgroup_index], self._z[subgroup_index])
        total_weights = self._total_weights[subgroup_index]
        return np.asarray(scatter / total_weights / total_weights)

    def compute_refit_covariance(self) -> Array:
        assert self._refit_sample is not None
        # The scored rows' prevalence does not depend on any fit.
        model_indices = [index for index in self._pair if index is not None]
        fitted = slice(-len(model_indices), None)
        covariance = np.zeros((2, 2, *self._total_weights.shape))
        covariance[fitted, fitted] = self._refit_sample.compute_model_covariance(model_indices)
        return np.asarray(covariance / self._total_weights / self._total_weights)
