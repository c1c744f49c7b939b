"""The sample size at which the IMV's interval has a given width, or its test a given power.

A pilot's estimates are rescaled to each candidate size, and passed to the functions that make the
real interval. docs/planning.md gives the method.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, ndtr, stdtrit

from imvpy._core.entropy import (
    MAX_WEIGHT,
    compute_entropy_deficit,
    compute_prevalence_scores,
    compute_prevalence_weights,
    invert_entropy,
)
from imvpy._inference.estimates import Estimates, get_pair_coordinates
from imvpy._inference.intervals import (
    Ellipses,
    Intervals,
    compute_null_distance,
    find_limits,
    make_ellipses,
)
from imvpy._types import Array

# A larger number of sampling units is reported as infinity.
_MAX_UNITS = 1e12
# Enough halvings of log(_MAX_UNITS) to resolve one unit.
_BISECTION_STEPS = 48
# Scores have heavier tails than a normal variable, and their fourth moments are not kept. So their
# variance is given this many degrees of freedom for each row of the rarer outcome, or each cluster.
_VARIANCE_DEGREES_PER_UNIT = 0.5
_MIN_PREVALENCE_RATIO = 0.1
# A quadrature rule for the bivariate standard normal, as complex numbers: four angles on each of
# the two Gauss-Laguerre radii.
_LAGUERRE_NODES, _LAGUERRE_WEIGHTS = np.polynomial.laguerre.laggauss(2)
_NODES = np.tile(np.sqrt(2 * _LAGUERRE_NODES), 4) * np.exp(0.25j * np.pi * (np.arange(8) + 0.5))
_NODE_WEIGHTS = np.tile(_LAGUERRE_WEIGHTS, 4) / 4


class SampleSizeTarget(NamedTuple):
    """A `width`, or else a `power` at `imv`, which None means is the pilot's."""

    width: float | None
    power: float | None
    imv: float | None


class SampleSizes(NamedTuple):
    """Numbers of rows and of clusters, as floats, since they may be infinite or NaN."""

    n: Array
    n_low: Array
    n_high: Array
    n_groups: Array


def estimate_sample_sizes(
    estimates: Estimates, intervals: Intervals, target: SampleSizeTarget, confidence_level: float
) -> SampleSizes:
    """Return each comparison's sizes, as arrays of shape (n_pairs, n_subgroups, n_contrasts)."""
    by_pair = []
    with np.errstate(divide="ignore", invalid="ignore"):
        for index in range(len(estimates.plan.pairs)):
            pair_intervals = Intervals(*(values[index] for values in intervals))
            pilot = _Pilot(estimates, index, pair_intervals, confidence_level)
            by_pair.append(_estimate_pair_sizes(pilot, target))
    return SampleSizes(*np.stack(by_pair, axis=1))


def _estimate_pair_sizes(pilot: _Pilot, target: SampleSizeTarget) -> SampleSizes:
    imv, ci_low, ci_high, _ = pilot.intervals

    def search_scenario(scenario: _Scenario) -> Array:
        return _search_unit_count(partial(pilot.meets_target, target, scenario), imv.shape)

    base = _Scenario(None if target.imv is None else np.full(imv.shape, target.imv))
    n_units = search_scenario(base)
    if target.width is None and target.imv is None:
        low = search_scenario(_Scenario(np.where(imv < 0, ci_low, ci_high)))
        high = search_scenario(_Scenario(np.where(imv < 0, ci_high.clip(None, 0), ci_low.clip(0))))
    else:
        by_source = [list(map(search_scenario, group)) for group in pilot.list_scenarios(base)]
        low, high = _combine_ranges(n_units, by_source)
    unit_counts = np.array([n_units, np.minimum(low, n_units), np.maximum(high, n_units)])
    row_counts = np.ceil(unit_counts * pilot.n_rows / pilot.n_units)
    n_groups = np.where(pilot.is_single_cluster, 1, n_units)
    return SampleSizes(*np.where(np.isnan(ci_low), np.nan, [*row_counts, n_groups]))


def _combine_ranges(n_units: Array, by_source: list[list[Array]]) -> tuple[Array, Array]:
    """Add in quadrature the log ratios by which independent sources of error move `n_units`."""
    lows = np.array([np.min([n_units, *counts], axis=0) for counts in by_source])
    highs = np.array([np.max([n_units, *counts], axis=0) for counts in by_source])
    low = n_units / np.exp(np.linalg.norm(np.log(lows / n_units), axis=0))
    high = n_units * np.exp(np.linalg.norm(np.log(highs / n_units), axis=0))
    is_finite = np.isfinite(n_units)
    return np.where(is_finite, low.round().clip(2), lows.min(0)), np.where(
        is_finite, high.round(), np.inf
    )


def _search_unit_count(meets_target: Callable[[Array], Array], shape: tuple[int, ...]) -> Array:
    """Return the least integers above 1 that meet the target, by bisection of their logarithms."""
    low = np.ones(shape)
    high = np.full(shape, _MAX_UNITS)
    for _ in range(_BISECTION_STEPS):
        is_open = high - low > 1
        if not is_open.any():
            break
        middle = np.sqrt(low * high).round().clip(low + 1, high - 1)
        # NaN skips the searches that have finished.
        is_met = meets_target(np.where(is_open, middle, np.nan))
        high = np.where(is_open & is_met, middle, high)
        low = np.where(is_open & ~is_met, middle, low)
    return np.where(high < _MAX_UNITS, high, np.inf)


class _Scenario(NamedTuple):
    """How a population differs from the pilot. An `imv` of None leaves the model's score as it is."""

    imv: Array | None = None
    variance_ratio: Array | float = 1.0
    # In the pilot's standard errors: of x, and of z given x.
    x_shift: Array | float = 0.0
    z_shift: Array | float = 0.0


@dataclass(frozen=True)
class _Pilot:
    """One comparison of the pilot. Its arrays have shape (n_subgroups, n_contrasts)."""

    estimates: Estimates
    pair_index: int
    intervals: Intervals
    confidence_level: float

    @property
    def n_rows(self) -> Array:
        return np.asarray(self.estimates.means.counts.sum(-1))

    @property
    def is_single_cluster(self) -> Array:
        """The subgroups that are one cluster, whose interval treats the rows as the units."""
        return np.asarray(self.estimates.covariances[self.pair_index].n_units == 1)

    @property
    def n_units(self) -> Array:
        n_units = self.estimates.covariances[self.pair_index].n_units
        return np.where(self.is_single_cluster, self.n_rows, n_units)

    @cached_property
    def against_prevalence(self) -> bool:
        return self.estimates.plan.pairs[self.pair_index].baseline is None

    @cached_property
    def ellipses(self) -> Ellipses:
        return _make_sampling_ellipses(self.estimates, self.pair_index)

    def list_scenarios(self, base: _Scenario) -> list[list[_Scenario]]:
        """Return the extreme scenarios of each source of error: the variance, x, and z given x."""
        radius = stdtrit(self.ellipses.degrees_of_freedom, 0.5 + self.confidence_level / 2)
        # The size is not monotonic in x, and may peak where the baseline is at chance.
        x_at_chance = 0.5 if self.against_prevalence else 0.0
        cusp_shift = ((x_at_chance - self.ellipses.x) / self.ellipses.x_error).clip(-radius, radius)
        return [
            [base._replace(variance_ratio=ratio) for ratio in self._bound_variance_ratio()],
            [base._replace(x_shift=shift) for shift in (-radius, cusp_shift, radius)],
            [base._replace(z_shift=shift) for shift in (-radius, radius)],
        ]

    def _bound_variance_ratio(self) -> tuple[Array, Array]:
        """Return chi-squared confidence limits for the true variance over the pilot's."""
        moments = self.estimates.subgroup_moments.sums
        # Kish's effective number of rows of the rarer outcome.
        n_rarer = np.nan_to_num(moments.weights**2 / moments.squared_weights).min(-1).clip(1)
        design_degrees = self.estimates.covariances[self.pair_index].degrees_of_freedom
        degrees = _VARIANCE_DEGREES_PER_UNIT / (1 / n_rarer + 1 / design_degrees)
        tail = (1 - self.confidence_level) / 2
        return degrees / chdtri(degrees, tail), degrees / chdtri(degrees, 1 - tail)

    def meets_target(self, target: SampleSizeTarget, scenario: _Scenario, n_units: Array) -> Array:
        """Return the mask of the studies of `n_units` that meet `target` under `scenario`."""
        study = self._rescale_estimates(n_units / self.n_units, scenario)
        sampling = _make_sampling_ellipses(study, self.pair_index)
        # (3 kinds, 6 fields, n_subgroups, n_contrasts)
        ellipses = np.array(
            [*make_ellipses(study, self.pair_index, self.confidence_level), sampling]
        )
        ellipses[:, :2] = self._locate_centre(scenario, is_imv_stated=target.imv is not None)
        is_usable = np.isfinite(ellipses).all((0, 1)) & (sampling.degrees_of_freedom >= 1)
        lower, upper, sampling = (Ellipses(*fields[:, is_usable]) for fields in ellipses)

        is_met = np.zeros(is_usable.shape, bool)
        if not is_usable.any():
            return is_met
        if target.width is not None:
            width = _compute_mean_width(
                lower, upper, sampling, self.against_prevalence, self.confidence_level
            )
            is_met[is_usable] = width <= target.width
            return is_met
        imv = study.imv[self.pair_index][is_usable]
        tested = Ellipses(*np.where(imv < 0, upper, lower))
        power = _compute_power(tested, sampling, self.against_prevalence, self.confidence_level)
        is_met[is_usable] = (imv != 0) & (power >= target.power)
        return is_met

    def _locate_centre(self, scenario: _Scenario, is_imv_stated: bool) -> tuple[Array, Array]:
        """Return the scenario's (x, z). z is NaN where a stated IMV is unattainable."""
        x, z = _shift_centre(self.ellipses, scenario.x_shift, scenario.z_shift)
        if self.against_prevalence:
            # A rare outcome's limit may be outside 0 to 1.
            pilot_x = self.ellipses.x
            x = x.clip(pilot_x * _MIN_PREVALENCE_RATIO, 1 - (1 - pilot_x) * _MIN_PREVALENCE_RATIO)
        if scenario.imv is None:
            return x, z
        compute_weights = compute_prevalence_weights if self.against_prevalence else invert_entropy
        weights = compute_weights(x) * (1 + scenario.imv)
        clipped_weights = weights.clip(0.5, MAX_WEIGHT)
        z = compute_entropy_deficit(2 * clipped_weights - 1)
        # A confidence limit also varies the baseline, so over this baseline it is clipped.
        return x, np.where(is_imv_stated & (weights != clipped_weights), np.nan, z)

    def _rescale_estimates(self, scale: Array, scenario: _Scenario) -> Estimates:
        """Return the estimates of `scale` times as many units, with the same total weight."""
        estimates = self.estimates
        estimate = estimates.covariances[self.pair_index]
        covariances = list(estimates.covariances)
        covariances[self.pair_index] = estimate._replace(
            covariance=estimate.covariance * scenario.variance_ratio / scale,
            degrees_of_freedom=(estimate.degrees_of_freedom + 1) * scale - 1,
            skewness=estimate.skewness / np.sqrt(scale),
        )
        moments = estimates.subgroup_moments
        sums = moments.sums._replace(
            counts=moments.sums.counts * scale[..., None],
            squared_weights=moments.sums.squared_weights / scale[..., None],
        )
        squared_weight_shares = estimates.means.squared_weight_shares / scale
        imv = estimates.imv
        if scenario.imv is not None:
            imv = np.broadcast_to(scenario.imv, imv.shape)
        return replace(
            estimates,
            means=estimates.means._replace(squared_weight_shares=squared_weight_shares),
            imv=imv,
            covariances=covariances,
            subgroup_moments=replace(moments, sums=sums),
        )


def _make_sampling_ellipses(estimates: Estimates, pair_index: int) -> Ellipses:
    """Return the ellipses of the sampling covariance, without pseudo-observations."""
    estimate = estimates.covariances[pair_index]
    x, z = get_pair_coordinates(estimates.means, estimates.plan.pairs[pair_index])
    return Ellipses.from_covariance(x, z, estimate.covariance, estimate.degrees_of_freedom)


def _shift_centre(
    ellipses: Ellipses, x_shift: Array | float, z_shift: Array | float
) -> tuple[Array, Array]:
    """Return (x, z) after shifts in standard errors of x, and of z given x."""
    correlation = ellipses.correlation
    total_z_shift = correlation * x_shift + np.sqrt(1 - correlation**2) * z_shift
    return ellipses.x + ellipses.x_error * x_shift, ellipses.z + ellipses.z_error * total_z_shift


def _compute_mean_width(
    lower: Ellipses,
    upper: Ellipses,
    sampling: Ellipses,
    against_prevalence: bool,
    confidence_level: float,
) -> Array:
    """Average n widths over the distribution of their centres, on which they depend near a cusp."""
    # (n_nodes, n)
    x, z = _shift_centre(sampling, _NODES.real[:, None], _NODES.imag[:, None])
    lower, upper = (
        Ellipses(*np.tile(ellipses, len(_NODES)))._replace(x=x.ravel(), z=z.ravel())
        for ellipses in (lower, upper)
    )
    low, high = find_limits(lower, upper, against_prevalence, confidence_level)
    return np.asarray(_NODE_WEIGHTS @ (high - low).reshape(x.shape))


def _compute_power(
    tested: Ellipses, sampling: Ellipses, against_prevalence: bool, confidence_level: float
) -> Array:
    """Return the probability that the interval excludes zero on the side of the true IMV.

    The estimate varies as `sampling` does, but the test divides by the wider errors of `tested`.
    """
    if against_prevalence:
        # The prevalence is fitted in sample, which raises its expected score by this much.
        optimism = sampling.x_error**2 / (2 * sampling.x * (1 - sampling.x))
        score_gain = sampling.z - compute_prevalence_scores(sampling.x)
        z = sampling.z - np.where(score_gain > 0, np.minimum(optimism, score_gain), optimism)
        tested = tested._replace(z=z)
        sampling = sampling._replace(z=z)
    noncentrality = compute_null_distance(sampling, against_prevalence)
    inflation = noncentrality / compute_null_distance(tested, against_prevalence)
    degrees = tested.degrees_of_freedom
    critical_value = inflation * stdtrit(degrees, 0.5 + confidence_level / 2)
    # The normal approximation to the noncentral t. Only the sampling part of the error is random.
    variance = 1 + (critical_value / inflation**2) ** 2 / (2 * degrees)
    return np.asarray(ndtr((noncentrality - critical_value) / np.sqrt(variance)))
