"""Variance estimators for time series and panels."""

from dataclasses import dataclass

import numpy as np

from imvpy._inference.units import Units
from imvpy._inference.variance import (
    ClusterJackknife,
    CovarianceEstimate,
    Influence,
    combine_degrees_of_freedom,
    project_covariance,
    select_estimate,
    use_rows_of_single_units,
)
from imvpy._types import Array

# More cosines would reach frequencies at which persistent series have much less variance.
_MAX_COSINES = 12

_MIN_COSINES = 2


@dataclass(frozen=True)
class CosineSeries:
    """The equal-weighted cosine estimator, which allows for autocorrelation between periods.

    See Lazarus, Lewis, Stock and Watson (2018), Journal of Business & Economic Statistics 36, 541.
    """

    periods: Units

    def estimate_covariance(self, influence: Influence) -> CovarianceEstimate:
        periods = self.periods
        totals, shares = influence.sum_by_unit(periods)
        n_periods = periods.sum_by_subgroup((shares > 0) * 1.0)
        n_cosines = np.minimum(choose_cosine_count(n_periods), n_periods - 1)
        angles = np.pi * compute_midpoints(shares, periods.subgroup_index)
        products = np.zeros((len(totals), len(totals), periods.n_subgroups, totals.shape[-1]))
        # The expectation of `products` for independent rows, in units of the estimate's variance.
        scale = np.zeros(n_periods.shape)
        for frequency in range(1, int(n_cosines.max()) + 1):
            cosines = np.cos(frequency * angles) * (frequency <= n_cosines)[periods.subgroup_index]
            projections = periods.sum_by_subgroup(totals * cosines, axis=1)
            products += projections[:, None] * projections
            scale += periods.sum_by_subgroup(shares * cosines**2)
            scale -= periods.sum_by_subgroup(shares * cosines) ** 2
        # The estimate is as uncertain as one from this many independent blocks.
        block_size = influence.n_rows / (n_cosines + 1)
        estimate = CovarianceEstimate(products / scale, n_cosines, n_periods, block_size)
        return use_rows_of_single_units(estimate, periods, influence)


@dataclass(frozen=True)
class Panel:
    """Dependence over time, plus the part of that within clusters that independent rows lack."""

    periods: Units
    clusters: Units

    def estimate_covariance(self, influence: Influence) -> CovarianceEstimate:
        serial = CosineSeries(self.periods).estimate_covariance(influence)
        clustered = ClusterJackknife(self.clusters).estimate_covariance(influence)
        row_variance = project_covariance(influence.sum_row_products(), influence.direction)
        cluster_variance = project_covariance(clustered.covariance, influence.direction)
        excess_share = (1 - row_variance / np.maximum(cluster_variance, 1e-300)).clip(0, 1)
        serial_variance = project_covariance(serial.covariance, influence.direction)
        share = serial_variance / (serial_variance + excess_share * cluster_variance)
        share = np.nan_to_num(share, nan=1)
        estimate = CovarianceEstimate(
            serial.covariance + excess_share * clustered.covariance,
            combine_degrees_of_freedom(
                serial.degrees_of_freedom, clustered.degrees_of_freedom, share
            ),
            clustered.n_units,
            share * serial.mean_cluster_size + (1 - share) * clustered.mean_cluster_size,
        )
        estimate = select_estimate(clustered.n_units == 1, serial, estimate)
        return select_estimate(serial.n_units == 1, clustered, estimate)


def choose_cosine_count(n_periods: Array) -> Array:
    return np.asarray(np.floor(0.4 * n_periods ** (2 / 3)).clip(_MIN_COSINES, _MAX_COSINES))


def compute_midpoints(shares: Array, subgroup_index: Array) -> Array:
    """Return the midpoint of each period's interval of its subgroup's cumulative weight share."""
    shares = np.nan_to_num(shares)
    starts = shares.cumsum(0) - shares
    first_periods = np.searchsorted(subgroup_index, subgroup_index)
    return np.asarray(starts - starts[first_periods] + shares / 2)
