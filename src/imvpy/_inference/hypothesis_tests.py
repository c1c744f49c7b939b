"""Tests of which model is best, and of whether subgroups differ. See docs/interval.md."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, ndtr, ndtri, stdtr, stdtrit
lazy from scipy.sparse import csr_array, diags_array, eye_array
lazy from scipy.sparse.linalg import cg

from imvpy._inference.delta_method import (
    MAX_GRADIENT_ENTRIES,
    LinearInfluence,
    average_contrasts,
    compute_overall_gradient,
    compute_score_gradient,
    estimate_linear_covariance,
)
from imvpy._inference.designs import estimate_subgroup_covariance
from imvpy._inference.estimates import Estimates, compute_pair_imv, estimate_covariance
from imvpy._inference.intervals import Intervals, compute_intervals
from imvpy._inference.overall import compute_overall_intervals
from imvpy._inference.statistics import MAX_GRAM_ORDER
from imvpy._types import Array
from imvpy._validation.errors import InputError
from imvpy._validation.parameters import ModelPair

# Shrinkage that keeps the subgroups' correlation matrix invertible.
_MAX_CORRELATION = 0.95
# With more subgroups, conjugate gradients are quicker than inverting that matrix.
_MAX_INVERTED_SUBGROUPS = 2000
_GRID_POINTS = 17
_GRID_REFINEMENTS = 6


class Ranking(NamedTuple):
    # The model indices, best first.
    order: Array
    # By model index, the p-value of its being the best.
    p_values: Array


def rank_models(
    estimates: Estimates, overall: Intervals, confidence_level: float
) -> Ranking | None:
    """Rank the models of `estimates`, which has no subgroups. Return None past the limits.

    Each model is tested against the competitor whose lead is the most significant. A test against
    the winner alone would reject a truly best model too often. Two models that the table compares
    get the table's own test, which is in `overall`.
    """
    plan = estimates.plan
    n_models = len(plan.model_names)
    scores = _compute_ranking_scores(estimates)
    if n_models > 1 and not _has_joint_covariance(estimates):
        return None
    # Entry [i, j] is the one-sided p-value of model j's lead over model i.
    lead_p_values = np.full((n_models, n_models), np.nan)
    tests = list(zip(plan.pairs, overall.imv[:, 0], overall.p_value[:, 0], strict=True))
    direct_pair = plan.direct_pair
    if n_models > 2:
        lead_p_values = _test_all_pairs(estimates, scores)
    elif direct_pair is not None and direct_pair not in plan.pairs:
        tests.append((direct_pair, *_test_direct_pair(estimates, direct_pair, confidence_level)))
    for pair, imv, p_value in tests:
        if not plan.is_model(pair.baseline) or np.isnan(p_value):
            continue
        worse, better = pair if imv > 0 else pair[::-1]
        lead_p_values[worse, better] = p_value / 2
        lead_p_values[better, worse] = 1 - p_value / 2
    # Bonferroni's correction. With two models this is the two-sided test of their difference.
    p_values = max(2, n_models - 1) * np.nan_to_num(lead_p_values, nan=1).min(1)
    p_values = np.where(np.isnan(scores), np.nan, p_values.clip(None, 1))
    if n_models == 2 and not np.isnan(p_values).any():
        # Above two classes, the direct comparison may order two close models unlike their scores.
        return Ranking(np.lexsort((-scores, -p_values)), p_values)
    return Ranking(np.argsort(-scores, kind="stable"), p_values)


def make_ranking_limit_error() -> InputError:
    return InputError(
        "ranking",
        "it needs the covariance of all the scores, which is too large. Compare fewer models at a "
        f"time. Batches keep it only if classes + contrasts x models is at most {MAX_GRAM_ORDER:,}, "
        "so with many classes pass all the rows to compare() in one table in memory.",
    )


def _has_joint_covariance(estimates: Estimates) -> bool:
    plan = estimates.plan
    n_models = len(plan.model_names)
    if n_models == 2 and plan.target.contrast.is_binary:
        return True
    if n_models * estimates.means.scores.size > MAX_GRADIENT_ENTRIES:
        return False
    return estimates.statistics.supports_joint_inference


def _compute_ranking_scores(estimates: Estimates) -> Array:
    """Return each model's mean score or, above two classes, its overall IMV over prevalence."""
    plan = estimates.plan
    n_models = len(plan.model_names)
    if plan.target.contrast.is_binary:
        return estimates.means.scores[0, 0, :n_models]
    pairs = [ModelPair(None, index) for index in range(n_models)]
    with np.errstate(invalid="ignore"):
        imv = np.array([compute_pair_imv(estimates.means, plan, pair) for pair in pairs])
    return average_contrasts(estimates, imv)[:, 0]


def _test_direct_pair(
    estimates: Estimates, pair: ModelPair, confidence_level: float
) -> tuple[float, float]:
    """Return the IMV and the p-value that the table would show for `pair`."""
    plan = estimates.plan
    if plan.target.contrast.is_binary:
        statistics = replace(estimates.statistics, plan=replace(plan, pairs=plan.summed_pairs))
        extended = estimate_covariance(statistics, estimates.refit_sample)
        intervals = compute_intervals(extended, confidence_level)
    else:
        intervals = compute_overall_intervals(estimates, [pair], confidence_level)
    return intervals.imv[-1].item(), intervals.p_value[-1].item()


def _test_all_pairs(estimates: Estimates, scores: Array) -> Array:
    """Return the one-sided p-values of the differences in `scores`, by the delta method."""
    indices = range(len(scores))
    if estimates.plan.target.contrast.is_binary:
        gradients = [compute_score_gradient(estimates, i, np.ones((1, 1))) for i in indices]
    else:
        gradients = [compute_overall_gradient(estimates, ModelPair(None, i)) for i in indices]
    # The degrees of freedom are those of the difference between the two best models.
    direction = np.zeros(len(scores))
    direction[np.argsort(-scores, kind="stable")[:2]] = (1, -1)
    estimate = estimate_linear_covariance(estimates, np.stack(gradients, axis=1), direction)
    covariance = estimate.covariance[:, :, 0, 0]
    variances = np.diag(covariance)
    difference_errors = np.sqrt((variances[:, None] + variances - 2 * covariance).clip(1e-24))
    t_statistics = (scores - scores[:, None]) / difference_errors
    return np.asarray(stdtr(estimate.degrees_of_freedom[0, 0], -t_statistics))


def estimate_subgroup_correlation(
    estimates: Estimates, overall: Intervals, pair_index: int, confidence_level: float
) -> csr_array:
    """Return the correlation matrix of one comparison's subgroups, which share sampling units."""
    gradient = compute_overall_gradient(estimates, estimates.plan.pairs[pair_index])
    degrees_of_freedom = estimates.covariances[pair_index].degrees_of_freedom.max(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        influence = LinearInfluence(estimates, gradient[:, None])
        covariance = estimate_subgroup_covariance(
            estimates.statistics.units, estimates.variance_estimator, influence
        )
        # The intervals include pseudo-observations, which subgroups do not share.
        widths = (overall.ci_high - overall.ci_low)[pair_index]
        errors = widths / (2 * stdtrit(degrees_of_freedom, 0.5 + confidence_level / 2))
        errors = np.maximum(errors, np.sqrt(covariance.diagonal()))
        scaling = diags_array(np.nan_to_num(1 / errors, posinf=0))
    covariance.data = np.nan_to_num(covariance.data)
    matrix = _MAX_CORRELATION * (scaling @ covariance @ scaling)
    return csr_array(matrix + diags_array(1 - matrix.diagonal()))


def compute_subgroup_differences(
    estimates: Estimates | None, overall: Intervals, reference_index: int, confidence_level: float
) -> Intervals:
    """Return each subgroup's IMV minus the reference's, as arrays of (n_pairs, n_subgroups).

    The limits combine the two intervals' half-widths (the method of variance estimates recovery).
    Without `estimates`, the subgroups are taken to be independent.
    """
    correlations = np.zeros(overall.imv.shape)
    if estimates is not None and estimates.statistics.units.links_subgroups:
        for index in range(len(correlations)):
            matrix = estimate_subgroup_correlation(estimates, overall, index, confidence_level)
            correlations[index] = matrix[reference_index].toarray()

    def combine_half_widths(half_widths: Array, opposite_half_widths: Array) -> Array:
        reference = opposite_half_widths[:, [reference_index]]
        variance = half_widths**2 + reference**2 - 2 * correlations * half_widths * reference
        return np.asarray(np.sqrt(variance.clip(0)))

    lower_half_widths = overall.imv - overall.ci_low
    upper_half_widths = overall.ci_high - overall.imv
    difference = overall.imv - overall.imv[:, [reference_index]]
    low = difference - combine_half_widths(lower_half_widths, upper_half_widths)
    high = difference + combine_half_widths(upper_half_widths, lower_half_widths)
    # The p-value that agrees with the interval, from its half-width on the side of zero.
    half_width = np.where(difference < 0, high - difference, difference - low)
    with np.errstate(divide="ignore", invalid="ignore"):
        # Adding 0 * low propagates a missing interval's NaN.
        ratio = np.where(difference == 0, 0, np.abs(difference) / half_width) + 0 * low
    return Intervals(difference, low, high, 2 * ndtr(-ratio * ndtri(0.5 + confidence_level / 2)))


def compute_heterogeneity_p_value(
    estimates: Estimates | None, overall: Intervals, pair_index: int, confidence_level: float
) -> float:
    """Test that one comparison has the same IMV in every subgroup, by a Wald statistic."""
    usable = np.flatnonzero(overall.ci_high[pair_index] > overall.ci_low[pair_index])
    if len(usable) < 2:
        return np.nan
    imv = overall.imv[pair_index, usable]
    critical_value = ndtri(0.5 + confidence_level / 2)
    lower_errors = np.maximum(imv - overall.ci_low[pair_index, usable], 1e-12) / critical_value
    upper_errors = np.maximum(overall.ci_high[pair_index, usable] - imv, 1e-12) / critical_value

    apply_precision: Callable[[Array], Array] = np.asarray
    if estimates is not None and estimates.statistics.units.links_subgroups:
        # Few clusters cannot support many correlations, so those are shrunk towards zero.
        degrees_of_freedom = estimates.covariances[pair_index].degrees_of_freedom.max(1)
        weight = 1 - len(usable) / max(float(np.median(np.nan_to_num(degrees_of_freedom))), 1)
        if weight > 0:
            matrix = estimate_subgroup_correlation(estimates, overall, pair_index, confidence_level)
            matrix = weight * matrix[usable][:, usable] + (1 - weight) * eye_array(len(usable))
            apply_precision = _make_solver(matrix)

    # Minimise the statistic over the common IMV.
    start = 2 * imv.min() - imv.max()
    stop = 2 * imv.max() - imv.min()
    for _ in range(_GRID_REFINEMENTS):
        common_imv = np.linspace(start, stop, _GRID_POINTS)[:, None]
        residuals = (common_imv - imv) / np.where(common_imv > imv, upper_errors, lower_errors)
        statistics = np.vecdot(apply_precision(residuals), residuals)
        best = int(statistics.argmin())
        start = common_imv[max(best - 1, 0), 0]
        stop = common_imv[min(best + 1, _GRID_POINTS - 1), 0]
    return float(chdtrc(len(usable) - 1, statistics.min()))


def _make_solver(matrix: csr_array) -> Callable[[Array], Array]:
    """Return a function that multiplies (m, n) rows by the inverse of the symmetric `matrix`."""
    if matrix.shape[0] <= _MAX_INVERTED_SUBGROUPS:
        inverse = np.linalg.inv(matrix.toarray())
        return lambda rows: rows @ inverse
    return lambda rows: np.array([cg(matrix, row, rtol=1e-12)[0] for row in rows])
