"""The IMV's confidence interval and p-value, by projecting a confidence ellipse for (x, z).

PairMoments defines the coordinates, and docs/interval.md gives the method.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import logit, ndtri, stdtr, stdtrit

from imvpy._core.entropy import (
    compute_prevalence_scores,
    compute_prevalence_weights,
    compute_relative_gain,
    invert_entropy,
)
from imvpy._core.grouped_sums import map_threads
from imvpy._inference.estimates import Estimates, compute_imv_direction, get_pair_coordinates
from imvpy._inference.moments import ClippedMass, PairMoments, RowMoments
from imvpy._inference.pooling import PooledReplicates
from imvpy._inference.variance import CrossValidated, project_covariance
from imvpy._types import Array

PSEUDO_OBSERVATIONS = 2
# With this many rows of an outcome, their weights and those of all rows count equally.
_SHRINKAGE_ROWS = 10
# About how many errors at the clip the next sample could hold, when this one has none.
_MAX_UNSEEN_ERRORS = 4
# Chosen by simulation. A model that is clipped in more than this share of the rows got there by
# counting or rounding, and can be wrong. In fewer, they are the tail of continuous predictions.
_CLIPPED_SHARE_SCALE = 0.02

_COARSE_GRID = np.linspace(0, 1, 25)
_REFINEMENT_GRID = np.array([-0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 0])
_LIMIT_REFINEMENTS = 3
_DISTANCE_REFINEMENTS = 9
_BISECTION_STEPS = 24
_ELLIPSES_PER_TASK = 512
_CUSP_ROUNDING_ERROR = 1e-14
# Sums of products cannot resolve a correlation nearer to 1 than this.
_MAX_CORRELATION = 1 - 1e-13


class Intervals(NamedTuple):
    """Estimates with their confidence limits, and the p-values of the hypothesis of zero."""

    imv: Array
    ci_low: Array
    ci_high: Array
    p_value: Array


class Ellipses(NamedTuple):
    """Centres, standard errors and correlations. All fields have the same shape."""

    x: Array
    z: Array
    x_error: Array
    z_error: Array
    correlation: Array
    degrees_of_freedom: Array

    @classmethod
    def from_covariance(
        cls, x: Array, z: Array, covariance: Array, degrees_of_freedom: Array
    ) -> Ellipses:
        x_error, z_error = np.sqrt(np.maximum([covariance[0, 0], covariance[1, 1]], 1e-200))
        correlation = covariance[0, 1] / x_error / z_error
        correlation = correlation.clip(-_MAX_CORRELATION, _MAX_CORRELATION)
        return cls(x, z, x_error, z_error, correlation, degrees_of_freedom)


def compute_intervals(estimates: Estimates, confidence_level: float) -> Intervals:
    """Return each comparison's interval, as arrays of shape (n_pairs, n_subgroups, n_contrasts)."""
    pairs = estimates.plan.pairs
    imv = estimates.imv
    results = np.full((3, *imv.shape), np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        by_pair = [make_ellipses(estimates, index, confidence_level) for index in range(len(pairs))]
        # (2 limits, 6 fields, n_pairs, n_subgroups, n_contrasts)
        ellipses: Array = np.moveaxis(np.array(by_pair), 0, 2)
        is_usable = np.isfinite(imv) & np.isfinite(ellipses).all((0, 1))
        is_usable &= Ellipses(*ellipses[0]).degrees_of_freedom > 0
        has_prevalence_baseline = np.array([pair.baseline is None for pair in pairs])[:, None, None]
        for against_prevalence in (False, True):
            selected = is_usable & (has_prevalence_baseline == against_prevalence)
            if not selected.any():
                continue
            project = partial(
                _project_ellipses,
                ellipses[:, :, selected],
                imv[selected],
                against_prevalence,
                confidence_level,
            )
            starts = range(0, np.count_nonzero(selected), _ELLIPSES_PER_TASK)
            results[:, selected] = np.concatenate(list(map_threads(project, starts)), axis=1)
    return Intervals(imv, *results)


def make_ellipses(estimates: Estimates, pair_index: int, confidence_level: float) -> list[Ellipses]:
    """Return the ellipses of the lower and the upper limit, with their pseudo-observations."""
    estimate = estimates.covariances[pair_index]
    imv = estimates.imv[pair_index]
    x, z = get_pair_coordinates(estimates.means, estimates.plan.pairs[pair_index])
    # A pseudo-observation stands for as many rows as make one independent observation.
    design_effect = estimates.design_effects[pair_index]
    weight_shares = _compute_pseudo_weight_shares(estimates, pair_index)
    pseudo_covariance = _compute_pseudo_covariance(estimates, pair_index, weight_shares)
    base_covariance = estimate.covariance + _compute_prevalence_fit_covariance(
        estimates, pair_index
    )
    skewness_factor = _compute_pair_skewness_factor(estimates, pair_index, confidence_level)
    ellipses = []
    # An error of the model moves the lower limit, and an error of the baseline the upper.
    for coordinate, is_far_limit in ((1, imv < 0), (0, imv >= 0)):
        # A sample that misses an unusual cluster understates the magnitude of the IMV. So at the
        # far limit, its size is the geometric mean of that and of a whole cluster's.
        squared_size = design_effect * np.where(
            is_far_limit, estimate.mean_cluster_size, design_effect
        )
        covariance = base_covariance * np.where(is_far_limit, skewness_factor**2, 1)
        covariance += squared_size * pseudo_covariance
        covariance[coordinate, coordinate] += _compute_clipping_variance(
            estimates, pair_index, coordinate, design_effect * weight_shares
        )
        ellipses.append(Ellipses.from_covariance(x, z, covariance, estimate.degrees_of_freedom))
    return ellipses


def compute_within_cluster_share(estimates: Estimates, pair_index: int) -> Array:
    """Return the share of the rows' variance that is within clusters: zero for single rows."""
    mean_size = estimates.covariances[pair_index].mean_cluster_size
    return np.asarray(np.nan_to_num(1 - estimates.design_effects[pair_index] / mean_size))


def compute_skewness_factor(skewness: Array, imv: Array, confidence_level: float) -> Array:
    """Return the factor on the standard error at the limit further from zero. It is at least 1.

    A sample with few clusters from the long tail has both a low estimate and a low variance. This
    is the Cornish-Fisher term of a studentised mean.
    """
    quantile = ndtri(0.5 + confidence_level / 2)
    outward_skewness = np.where(imv < 0, -skewness, skewness).clip(0)
    return np.asarray(1 + outward_skewness * (2 * quantile**2 + 1) / (6 * quantile))


def _compute_pair_skewness_factor(
    estimates: Estimates, pair_index: int, confidence_level: float
) -> Array:
    # Pseudo-observations already allow for the skewness of clusters whose rows are identical.
    share = compute_within_cluster_share(estimates, pair_index)
    skewness = estimates.covariances[pair_index].skewness * share
    return compute_skewness_factor(skewness, estimates.imv[pair_index], confidence_level)


def compute_far_limit_inflation(
    estimates: Estimates, pair_index: int, confidence_level: float
) -> Array:
    """Return the factor by which skewness and pseudo-observations widen the far half-interval."""
    estimate = estimates.covariances[pair_index]
    direction = compute_imv_direction(estimates.means, estimates.plan.pairs[pair_index])
    squared_size = estimates.design_effects[pair_index] * estimate.mean_cluster_size
    with np.errstate(divide="ignore", invalid="ignore"):
        weight_shares = _compute_pseudo_weight_shares(estimates, pair_index)
        pseudo_covariance = _compute_pseudo_covariance(estimates, pair_index, weight_shares)
        ratio = project_covariance(squared_size * pseudo_covariance, direction)
        ratio /= project_covariance(estimate.covariance, direction)
    skewness_factor = _compute_pair_skewness_factor(estimates, pair_index, confidence_level)
    return np.asarray(np.sqrt(skewness_factor**2 + np.nan_to_num(ratio, posinf=0)))


def _compute_prevalence_fit_covariance(estimates: Estimates, pair_index: int) -> Array | float:
    """Return the refit variance of one parameter, for out-of-fold predictions over prevalence.

    The scored rows' prevalence is fitted in sample. Doubling the sampling variance does not allow
    for that, since it vanishes for a model that predicts nearly the prevalence.
    """
    estimator = estimates.variance_estimator
    if isinstance(estimator, PooledReplicates):
        estimator = estimator.within
    if not isinstance(estimator, CrossValidated) or estimator.has_refit_variance:
        return 0.0
    if estimates.plan.pairs[pair_index].baseline is not None:
        return 0.0
    effective_share = estimates.design_effects[pair_index] * estimates.means.squared_weight_shares
    covariance = np.zeros((2, 2, *effective_share.shape))
    covariance[1, 1] = estimator.mark_multi_fold_subgroups() * effective_share**2
    return covariance


def _compute_clipping_variance(
    estimates: Estimates, pair_index: int, coordinate: int, weight_shares: Array
) -> Array | float:
    """Return the variance of the errors that a model's probabilities of 0 or 1 may yet make.

    Their number is what the pair's other model expects, up to _MAX_UNSEEN_ERRORS of each outcome.
    """
    sums = ClippedMass.select(estimates.subgroup_moments.sums.clipped_mass, pair_index, coordinate)
    if not sums.weight.any():
        return 0.0
    means = estimates.means
    error_rates = np.array([sums.expected_events, sums.expected_nonevents]) / means.total_weights
    if estimates.plan.pairs[pair_index].baseline is None:
        error_rates *= [means.prevalence, 1 - means.prevalence]
    n_errors = np.fmin(error_rates / weight_shares, _MAX_UNSEEN_ERRORS)
    clipped_share = sums.weight / means.total_weights
    discount = (clipped_share / (clipped_share + _CLIPPED_SHARE_SCALE)) ** 2
    squared_loss = np.log(2 * estimates.plan.epsilon) ** 2
    return np.asarray(discount * squared_loss * (n_errors * weight_shares**2).sum(0))


def _compute_pseudo_covariance(
    estimates: Estimates, pair_index: int, weight_shares: Array
) -> Array:
    """Return the covariance that pseudo-observations of both outcomes add to independent rows.

    They allow for rows that the sample missed, and are drawn as the pair's two models expect.
    """
    pair = estimates.plan.pairs[pair_index]
    x, z = get_pair_coordinates(estimates.means, pair)
    counterfactuals = _get_counterfactual_moments(estimates.subgroup_moments.sums, pair_index)
    if pair.baseline is None:
        counterfactuals = _apply_prevalence(counterfactuals, x)
    covariance = np.zeros((2, 2, *x.shape))
    for weight_share, outcome in zip(weight_shares, counterfactuals, strict=True):
        covariance += weight_share**2 * outcome.compute_scatter(x, z) / outcome.weight
    return PSEUDO_OBSERVATIONS * covariance


def _compute_pseudo_weight_shares(estimates: Estimates, pair_index: int) -> Array:
    """Return the weight share of a pseudo-event and a pseudo-nonevent: (2, n_subgroups, n_contrasts).

    It is typical of its own outcome's rows, which matters under case-control sampling. If that is
    less than is typical of all rows, it is shrunk towards the latter the fewer those rows are.
    """
    means = estimates.means
    moments = estimates.subgroup_moments.sums
    overall_share = means.squared_weight_shares[..., None]
    outcome_share = moments.squared_weights / moments.weights / means.total_weights[..., None]
    outcome_share = np.where(moments.weights > 0, outcome_share, overall_share)
    n_effective = moments.counts / estimates.design_effects[pair_index, ..., None]
    shrinkage = np.nan_to_num(_SHRINKAGE_ROWS / (_SHRINKAGE_ROWS + n_effective), nan=1)
    shrunk_share = outcome_share * (overall_share / outcome_share) ** shrinkage
    shares: Array = np.maximum(outcome_share, shrunk_share)
    return np.moveaxis(shares, -1, 0)


def _get_counterfactual_moments(moments: RowMoments, pair_index: int) -> list[PairMoments]:
    """Return a comparison's moments had every row been an event, and a nonevent."""
    return [
        PairMoments.select(moments.if_event, pair_index),
        PairMoments.select(moments.if_nonevent, pair_index),
    ]


def _apply_prevalence(counterfactuals: list[PairMoments], prevalence: Array) -> list[PairMoments]:
    """Complete the counterfactual moments of a comparison against the scored rows' prevalence.

    Their first three fields hold the weight, z and zz under the model's probabilities, and their
    last three hold the same under unit probabilities, which the prevalence now scales.
    """
    completed = []
    outcomes = zip((1, 0), (prevalence, 1 - prevalence), counterfactuals, strict=True)
    for x, probability, sums in outcomes:
        weight = sums[0] + probability * sums[3]
        z = sums[1] + probability * sums[4]
        zz = sums[2] + probability * sums[5]
        completed.append(PairMoments(weight, x * weight, z, x * weight, x * z, zz))
    return completed


def _project_ellipses(
    ellipses: Array, imv: Array, against_prevalence: bool, confidence_level: float, start: int
) -> Array:
    """Return (ci_low, ci_high, p_value) for one task's slice of finite (2, 6, n) `ellipses`."""
    task = slice(start, start + _ELLIPSES_PER_TASK)
    lower, upper = ellipses[..., task]
    low, high = find_limits(
        Ellipses(*lower), Ellipses(*upper), against_prevalence, confidence_level
    )
    # The test uses the ellipse of the limit that is nearer to zero.
    tested = Ellipses(*np.where(imv[task] < 0, upper, lower))
    distance = compute_null_distance(tested, against_prevalence)
    p_value = 2 * stdtr(tested.degrees_of_freedom, -distance)
    # Where the ellipse only touches zero, the grid can step over the point of contact.
    includes_zero = p_value >= 1 - confidence_level
    low = np.where(includes_zero, np.minimum(low, 0), low)
    high = np.where(includes_zero, np.maximum(high, 0), high)
    if not against_prevalence:
        is_identical = (tested.x == tested.z) & (tested.x_error == tested.z_error)
        is_identical &= tested.correlation == _MAX_CORRELATION
        low[is_identical] = high[is_identical] = 0
    # Adding zero turns -0.0 into 0.0.
    return np.array([low + 0.0, high + 0.0, p_value])


def _minimize_on_grid(
    function: Callable[[Array], Array],
    upper_bounds: Array,
    n_refinements: int,
    extra_points: Array | None = None,
) -> Array:
    """Return the minima of n functions between 0 and (n, 1) `upper_bounds`, by grid refinement."""
    points = upper_bounds * _COARSE_GRID
    if extra_points is not None:
        points = np.concatenate([points, extra_points], axis=-1)
    step = upper_bounds * _COARSE_GRID[1]
    values = function(points)
    for _ in range(n_refinements):
        best_points = points[np.arange(len(points)), values.argmin(-1)]
        points = best_points[:, None] + step * _REFINEMENT_GRID
        step = step / 4
        values = function(points)
    return np.asarray(values.min(-1))


def _compute_cusp_radius(ellipses: Ellipses, radius: Array, confidence_level: float) -> Array:
    """Return the upper limit's radius at a prevalence of one half, where any error lowers the IMV.

    The IMV is then the minimum of two planes, and the angle between them sets the probability
    that both are too low.
    """
    coin_weight = invert_entropy(np.maximum(ellipses.z, ellipses.z_error))
    x = 2 * ellipses.x_error
    z = ellipses.z_error / (coin_weight * logit(coin_weight))
    norm_product = np.sqrt((x * x + z * z) ** 2 - (2 * x * z * ellipses.correlation) ** 2)
    angle = np.arccos(((z * z - x * x) / norm_product).clip(-1, 1))
    degrees_of_freedom = ellipses.degrees_of_freedom
    exponent = -np.maximum(degrees_of_freedom - 1, 1) / 2
    low = radius
    high = 3 * radius
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        corner_probability = angle / (2 * np.pi) * (1 + middle**2 / degrees_of_freedom) ** exponent
        tail_probability = stdtr(degrees_of_freedom, -middle) + corner_probability
        is_too_small = tail_probability > (1 - confidence_level) / 2
        low = np.where(is_too_small, middle, low)
        high = np.where(is_too_small, high, middle)
    return high


def _invert_entropy_at_cusp(scores: Array) -> Array:
    """Invert `scores` that may be zero but for rounding, which the cusp would magnify to 1e-8."""
    return invert_entropy(scores * (scores > _CUSP_ROUNDING_ERROR))


def find_limits(
    lower: Ellipses, upper: Ellipses, against_prevalence: bool, confidence_level: float
) -> Array:
    """Return the minimum IMV on each of n `lower` ellipses and the maximum on `upper`, as (2, n)."""
    n = len(lower.x)
    radius = stdtrit(lower.degrees_of_freedom, 0.5 + confidence_level / 2)
    radii = np.concatenate([radius, radius])[:, None]
    reaches_cusp = np.abs(upper.x - 0.5) <= radius * upper.x_error
    if against_prevalence and reaches_cusp.any():
        at_cusp = Ellipses(*(values[reaches_cusp] for values in upper))
        cusp_radius = _compute_cusp_radius(at_cusp, radius[reaches_cusp], confidence_level)
        radii[n:, 0][reaches_cusp] = cusp_radius

    # The minimum is on the lower half of an ellipse and the maximum on the upper half. Both are
    # searched at once, over angles from 0 to pi, and `sign` selects the half.
    sign = np.repeat([-1.0, 1.0], n)[:, None]
    x, z, x_error, z_error, correlation = np.concatenate([lower[:5], upper[:5]], axis=1)[..., None]
    x_half_width = radii * x_error
    z_half_width = radii * z_error
    phase = sign * np.arccos(correlation)
    compute_baseline_weights: Callable[[Array], Array] = _invert_entropy_at_cusp
    x_at_chance = 0.0
    if against_prevalence:
        compute_baseline_weights = compute_prevalence_weights
        x_at_chance = 0.5

    def compute_objective(angles: Array) -> Array:
        baseline_weights = compute_baseline_weights(x + x_half_width * np.cos(angles))
        model_weights = _invert_entropy_at_cusp(z + z_half_width * np.cos(angles - phase))
        return np.asarray(-sign * compute_relative_gain(baseline_weights, model_weights))

    # The coin weight has a cusp where either coordinate crosses chance.
    x_cusp = np.arccos(((x_at_chance - x) / x_half_width).clip(-1, 1))
    z_cusp = np.arccos((-z / z_half_width).clip(-1, 1))
    cusps = np.concatenate([x_cusp, phase + z_cusp, phase - z_cusp], axis=-1)
    minima = _minimize_on_grid(compute_objective, np.full_like(x, np.pi), _LIMIT_REFINEMENTS, cusps)
    return np.asarray(-sign[:, 0] * minima).reshape(2, n)


def compute_null_distance(ellipses: Ellipses, against_prevalence: bool) -> Array:
    """Return the Mahalanobis distance from the centre of each of n ellipses to an IMV of zero."""
    if against_prevalence:
        return _compute_distance_from_prevalence(ellipses)
    return _compute_distance_between_models(ellipses)


def _compute_distance_between_models(ellipses: Ellipses) -> Array:
    """Return the Mahalanobis distance to an IMV of zero: equal scores, or both at chance."""
    x, z, x_error, z_error, correlation = ellipses[:5]
    difference_variance = (x_error - z_error) ** 2 + 2 * x_error * z_error * (1 - correlation)
    distance_to_chance = np.where(z > x, z / z_error, x / x_error).clip(0)
    return np.asarray(np.minimum(np.abs(z - x) / np.sqrt(difference_variance), distance_to_chance))


def _compute_distance_from_prevalence(ellipses: Ellipses) -> Array:
    """Return the Mahalanobis distance to an IMV of zero, which is a curve in the prevalence x."""
    # Lower and higher prevalences are searched separately, since each side has a local minimum.
    n = len(ellipses.x)
    x, z, x_error, z_error, correlation = np.tile(ellipses[:5], 2)[..., None]
    residual_error = z_error * np.sqrt(1 - correlation**2)
    score_gain = z - compute_prevalence_scores(x)

    def compute_squared_distance(x_shift: Array) -> Array:
        x_shift = x_shift.clip(-x / x_error, (1 - x) / x_error)
        conditional_z = z + correlation * z_error * x_shift
        remaining_gain = conditional_z - compute_prevalence_scores(x + x_error * x_shift)
        residual = (remaining_gain * np.sign(score_gain)).clip(0) / residual_error
        return np.asarray(x_shift**2 + residual**2)

    max_shift = np.abs(score_gain) / residual_error
    bounds = (np.concatenate([-x[:n], 1 - x[n:]]) / x_error).clip(-max_shift, max_shift)
    minima = _minimize_on_grid(compute_squared_distance, bounds, _DISTANCE_REFINEMENTS)
    distance = np.sqrt(minima.reshape(2, n).min(0))
    # A prevalence of one half also gives an IMV of zero, to any model below chance.
    distance_to_half = np.abs(ellipses.x - 0.5) / ellipses.x_error
    is_worse = score_gain[:n, 0] < 0
    return np.asarray(np.where(is_worse, np.minimum(distance, distance_to_half), distance))
