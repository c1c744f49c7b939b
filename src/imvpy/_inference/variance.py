"""Variance estimators, one for each sampling design. docs/interval.md gives the formulas.

Each turns the influence functions of `k` estimators into their covariance, for every subgroup and
for a batch of such problems (contrasts, say). To add a design, write a class with
`estimate_covariance`, and select it in `designs.py`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from imvpy._core.grouped_sums import sum_by_group, sum_outer_products
from imvpy._inference.units import GroupedSums, Units
from imvpy._types import Array
from imvpy._validation.labels import GroupKeys


class UnitInfluence(NamedTuple):
    """Influence functions, summed within each sampling unit."""

    # (k, n_units, n_batch)
    totals: Array
    # Each unit's share of its subgroup's weight: (n_units, n_batch).
    weight_shares: Array


class Influence(Protocol):
    """The influence functions of `k` estimators, by subgroup, for a batch of problems."""

    # The row count, and the sum of the rows' squared weight shares: (n_subgroups, n_batch).
    n_rows: Array
    squared_weight_shares: Array
    # The combination of the estimators that is of interest, up to scale: (k, n_subgroups, n_batch).
    # Satterthwaite's degrees of freedom are those of its variance.
    direction: Array

    def sum_by_unit(self, units: Units) -> UnitInfluence: ...

    def sum_row_products(self) -> Array:
        """Return the sums of the rows' outer products, as (k, k, n_groups, n_batch).

        The groups are those of `get_moment_keys`.
        """

    def compute_refit_covariance(self) -> Array:
        """Return the refit variance, as (k, k, n_subgroups, n_batch)."""


class CovarianceEstimate(NamedTuple):
    """A covariance of shape (k, k, n_subgroups, n_batch). Other fields are (n_subgroups, n_batch)."""

    covariance: Array
    degrees_of_freedom: Array
    n_units: Array
    mean_cluster_size: Array
    # Rubin's fraction of missing information. It is zero without imputations.
    missing_information: Array | float = 0.0
    # That of the estimate along the influence's direction. It is estimated only from clusters.
    skewness: Array | float = 0.0


class VarianceEstimator(Protocol):
    def estimate_covariance(self, influence: Influence) -> CovarianceEstimate: ...


class IndependentRows:
    """The sandwich estimator."""

    def estimate_covariance(self, influence: Influence) -> CovarianceEstimate:
        n_rows = influence.n_rows
        covariance = influence.sum_row_products() * n_rows / (n_rows - 1)
        return CovarianceEstimate(covariance, n_rows - 1, n_rows, np.ones(n_rows.shape))


@dataclass(frozen=True)
class ClusterJackknife:
    """The delete-one-cluster jackknife, which for equal clusters is the cluster-robust sandwich."""

    clusters: Units

    def estimate_covariance(self, influence: Influence) -> CovarianceEstimate:
        clusters = self.clusters
        totals, shares = influence.sum_by_unit(clusters)
        remaining_shares = np.maximum(1 - shares, 1e-12)
        n_units = clusters.sum_by_subgroup((shares > 0) * 1.0)
        deviations = totals / remaining_shares
        covariance = sum_unit_products(clusters, deviations)
        share_odds = shares / remaining_shares
        # Unbiased for independent rows. For n equal clusters, the divisor is n / (n - 1).
        covariance = covariance / clusters.sum_by_subgroup(share_odds)
        degrees_of_freedom = self._compute_bell_mccaffrey(share_odds) * (n_units > 1)
        mean_size = influence.n_rows / n_units
        skewness = self._compute_skewness(_project_units(clusters, deviations, influence.direction))
        estimate = CovarianceEstimate(
            covariance, degrees_of_freedom, n_units, mean_size, skewness=skewness
        )
        return use_rows_of_single_units(estimate, clusters, influence)

    def _compute_skewness(self, deviations: Array) -> Array:
        """Return the skewness of the sum of each subgroup's (n_units, n_batch) `deviations`."""
        squares = deviations * deviations
        third_moment = self.clusters.sum_by_subgroup(squares * deviations)
        second_moment = self.clusters.sum_by_subgroup(squares)
        return np.asarray(np.nan_to_num(third_moment / second_moment**1.5, posinf=0, neginf=0))

    def _compute_bell_mccaffrey(self, share_odds: Array) -> Array:
        """Return Bell and McCaffrey's degrees of freedom: n_clusters - 1 if sizes are equal."""
        squares = share_odds * share_odds
        first_moment = self.clusters.sum_by_subgroup(share_odds)
        second_moment = self.clusters.sum_by_subgroup(squares)
        fourth_moment = self.clusters.sum_by_subgroup(np.square(squares))
        ratio = first_moment**2 / (second_moment + second_moment**2 - fourth_moment)
        return np.asarray(ratio.clip(1, None))


@dataclass(frozen=True)
class TwoWayClusterJackknife:
    """The sum of two crossed clusterings' jackknives, or the outer one's if they are nested."""

    first: Units
    second: Units

    def estimate_covariance(self, influence: Influence) -> CovarianceEstimate:
        first = ClusterJackknife(self.first).estimate_covariance(influence)
        second = ClusterJackknife(self.second).estimate_covariance(influence)
        first_variance = project_covariance(first.covariance, influence.direction)
        second_variance = project_covariance(second.covariance, influence.direction)
        satterthwaite = (first_variance + second_variance) ** 2 / (
            first_variance**2 / first.degrees_of_freedom
            + second_variance**2 / second.degrees_of_freedom
        )
        # A missed cluster matters in proportion to its clustering's share of the variance.
        first_share = np.nan_to_num(first_variance / (first_variance + second_variance), nan=0.5)
        size_difference = first.mean_cluster_size - second.mean_cluster_size
        estimate = CovarianceEstimate(
            first.covariance + second.covariance,
            np.fmax(satterthwaite, np.minimum(first.degrees_of_freedom, second.degrees_of_freedom)),
            np.minimum(first.n_units, second.n_units),
            second.mean_cluster_size + first_share * size_difference,
        )
        estimate = select_estimate(mark_nested_subgroups(self.first), second, estimate)
        estimate = select_estimate(mark_nested_subgroups(self.second), first, estimate)
        estimate = select_estimate(first.n_units == 1, second, estimate)
        return select_estimate(second.n_units == 1, first, estimate)


@dataclass(frozen=True)
class StratifiedRows:
    """Rows that are sampled independently within each stratum."""

    strata: Units

    def estimate_covariance(self, influence: Influence) -> CovarianceEstimate:
        strata = self.strata
        stratum_index = get_stratum_index(strata)
        sizes = np.bincount(stratum_index, strata.sums.row_counts)[stratum_index, None]
        stratum_influence = influence.sum_by_unit(strata)
        products = influence.sum_row_products() * compute_bessel_correction(sizes)
        correction, n_centred = _compute_stratum_centring(strata, stratum_influence, sizes)
        covariance = strata.sum_by_subgroup(products, axis=2) - correction
        degrees_of_freedom = influence.n_rows - n_centred
        ones = np.ones(degrees_of_freedom.shape)
        return CovarianceEstimate(covariance, degrees_of_freedom, influence.n_rows, ones)


@dataclass(frozen=True)
class StratifiedClusters:
    """Clusters that are sampled within strata. One with no rows in a subgroup still counts."""

    clusters: Units

    def estimate_covariance(self, influence: Influence) -> CovarianceEstimate:
        clusters = self.clusters
        totals, shares = influence.sum_by_unit(clusters)
        stratum_sizes = count_clusters_by_stratum(clusters)
        bessel = compute_bessel_correction(stratum_sizes[get_stratum_index(clusters), None])
        covariance = sum_unit_products(clusters, totals * np.sqrt(bessel))

        index, keys = clusters.factorize(replace(clusters.keys, unit=None))
        stratum_influence = UnitInfluence(
            sum_by_group(totals, index, len(keys), axis=1), sum_by_group(shares, index, len(keys))
        )
        strata = GroupedSums(keys, ())
        sizes = stratum_sizes[get_stratum_index(strata), None]
        correction, n_centred = _compute_stratum_centring(strata, stratum_influence, sizes)
        n_units = clusters.sum_by_subgroup((shares > 0) * 1.0)
        mean_size = clusters.sum_by_subgroup(shares * shares) / influence.squared_weight_shares

        # Each stratum's variance of the estimate of interest.
        projected = _project_units(clusters, totals, influence.direction)
        variances = sum_by_group(projected**2 * bessel, index, len(keys))
        variances -= (sum_by_group(projected, index, len(keys)) * compute_centring(sizes)) ** 2
        degrees_of_freedom = self._compute_satterthwaite(strata, variances, sizes)
        degrees_of_freedom = np.fmin(degrees_of_freedom, n_units - n_centred)
        return CovarianceEstimate(covariance - correction, degrees_of_freedom, n_units, mean_size)

    @staticmethod
    def _compute_satterthwaite(
        strata: GroupedSums[tuple[()]], variances: Array, sizes: Array
    ) -> Array:
        """Return the degrees of freedom of the sum of the (n_strata, n_batch) `variances`.

        A variance with f degrees of freedom has expected square (f + 2) / f times that of its mean.
        Without that correction, the result would be far too small with two clusters a stratum.
        """
        stratum_degrees = np.maximum(sizes - 1, 1)
        total = strata.sum_by_subgroup(variances)
        return np.asarray(
            total**2 / strata.sum_by_subgroup(variances**2 / (stratum_degrees + 2)) - 2
        )


@dataclass(frozen=True)
class CrossValidated:
    """Adds the dependence between folds that share training rows to the sampling variance."""

    sampling: VarianceEstimator
    folds: Units
    # Without the fits' predictions of their training rows, the sampling variance is doubled.
    has_refit_variance: bool

    def estimate_covariance(self, influence: Influence) -> CovarianceEstimate:
        estimate = self.sampling.estimate_covariance(influence)
        extra = estimate.covariance
        if self.has_refit_variance:
            extra = influence.compute_refit_covariance()
        extra = self.mark_multi_fold_subgroups() * extra
        return estimate._replace(covariance=estimate.covariance + extra)

    def mark_multi_fold_subgroups(self) -> Array:
        """Return a mask of shape (n_subgroups, 1). One fold's rows are independent of its fit."""
        return np.bincount(self.folds.subgroup_index)[:, None] > 1


def use_rows_of_single_units(
    estimate: CovarianceEstimate, units: Units, influence: Influence
) -> CovarianceEstimate:
    """Treat a subgroup that is one cluster or period as inference about that unit, from its rows."""
    is_single = estimate.n_units == 1
    if units.n_subgroups == 1 or not is_single.any():
        return estimate
    within = IndependentRows().estimate_covariance(influence)._replace(n_units=estimate.n_units)
    return select_estimate(is_single, within, estimate)


def count_clusters_by_stratum(clusters: Units) -> Array:
    """Count each stratum's clusters, including those with zero weight."""
    _, keys = GroupKeys((), clusters.keys.stratum, clusters.keys.unit).factorize()
    assert keys.stratum is not None
    return np.bincount(keys.stratum.codes)


def get_stratum_index[Sums: tuple[Array | None, ...]](groups: GroupedSums[Sums]) -> Array:
    assert groups.keys.stratum is not None
    return groups.keys.stratum.codes


def sum_unit_products[Sums: tuple[Array | None, ...]](
    units: GroupedSums[Sums], totals: Array
) -> Array:
    """Sum the outer products of (k, n_units, n_batch) `totals` within each subgroup."""
    return sum_outer_products(totals, units.subgroup_index, units.n_subgroups)


def compute_bessel_correction(sizes: Array) -> Array:
    return np.asarray(np.where(sizes > 1, sizes / np.maximum(sizes - 1, 1), 1))


def compute_centring(sizes: Array) -> Array:
    """Return the factor on a stratum's total whose square centres its units on their mean.

    A stratum with one unit stays centred on the whole sample, which is conservative.
    """
    return np.asarray((sizes > 1) / np.sqrt(np.maximum(sizes - 1, 1)))


def _compute_stratum_centring[Sums: tuple[Array | None, ...]](
    strata: GroupedSums[Sums], influence: UnitInfluence, sizes: Array
) -> tuple[Array, Array]:
    """Return the covariance that centring within strata removes, and the number of means it uses.

    `sizes` has shape (n_strata, 1), and counts each stratum's units across all subgroups.
    """
    correction = sum_unit_products(strata, influence.totals * compute_centring(sizes))
    is_centred = (influence.weight_shares > 0) & (sizes > 1)
    return correction, strata.sum_by_subgroup(is_centred * 1.0).clip(1)


def combine_degrees_of_freedom(first: Array, second: Array | int, first_share: Array) -> Array:
    """Return the degrees of freedom of a sum of two variances, one of which has very few.

    It is the harmonic mean, weighted by their shares. Satterthwaite's value, which squares the
    shares, is too high whenever the less certain variance is underestimated.
    """
    return np.asarray(1 / (first_share / first + (1 - first_share) / second))


def project_covariance(covariance: Array, direction: Array) -> Array:
    """Return the variance along a (k, ...) `direction`, from a (k, k, ...) `covariance`."""
    return np.asarray(np.einsum("j...,jk...,k...->...", direction, covariance, direction))


def _project_units(units: Units, totals: Array, direction: Array) -> Array:
    """Project (k, n_units, n_batch) `totals` on their subgroups' `direction`."""
    if units.n_subgroups > 1:
        direction = direction[:, units.subgroup_index]
    return np.asarray(np.einsum("k...,k...->...", totals, direction))


def select_estimate(
    condition: Array, if_true: CovarianceEstimate, if_false: CovarianceEstimate
) -> CovarianceEstimate:
    fields = zip(if_true, if_false, strict=True)
    return CovarianceEstimate(*(np.where(condition, first, second) for first, second in fields))


def mark_nested_subgroups(clusters: Units) -> Array:
    """Return the (n_subgroups, 1) mask of where each cluster lies in one of the other clustering."""
    assert clusters.sums.other_cluster_moments is not None
    n_rows, total, squares = clusters.sums.other_cluster_moments.T
    varies = squares - total * total / np.maximum(n_rows, 1) > 1e-9 * n_rows
    return np.asarray(clusters.sum_by_subgroup(varies * 1.0)[:, None] == 0)
