"""Selection of a design's variance estimator, and the covariance that it implies between subgroups."""

from dataclasses import replace

import numpy as np
import pandas as pd
lazy from scipy.sparse import csr_array

from imvpy._inference.pooling import AverageOverCopies, PooledReplicates, RubinsRules, SeedVariance
from imvpy._inference.serial import CosineSeries, Panel, choose_cosine_count, compute_midpoints
from imvpy._inference.units import SamplingUnits, Units
from imvpy._inference.variance import (
    ClusterJackknife,
    CrossValidated,
    IndependentRows,
    Influence,
    StratifiedClusters,
    StratifiedRows,
    TwoWayClusterJackknife,
    VarianceEstimator,
    compute_bessel_correction,
    compute_centring,
    count_clusters_by_stratum,
    get_stratum_index,
)
from imvpy._types import Array
from imvpy._validation.labels import Factor


def select_variance_estimator(
    units: SamplingUnits, has_refit_variance: bool, has_sequential_folds: bool
) -> VarianceEstimator:
    """Return the estimator for the design that `units` describes."""
    estimator = _select_sampling_estimator(units)
    # Given the earlier rows, a sequential fold's error has mean zero, so the folds are uncorrelated.
    if units.folds is not None and not has_sequential_folds:
        estimator = CrossValidated(estimator, units.folds, has_refit_variance)
    if units.imputations is not None:
        return RubinsRules(estimator, units.imputations)
    if units.seeds is not None:
        return SeedVariance(estimator, units.seeds)
    return estimator


def _select_sampling_estimator(units: SamplingUnits) -> VarianceEstimator:
    if units.copies:
        return AverageOverCopies(list(map(_select_sampling_estimator, units.copies)))
    match units.clusters:
        case (first, second):
            return TwoWayClusterJackknife(first, second)
        case (clusters,) if units.periods is not None:
            return Panel(units.periods, clusters)
        case (clusters,) if clusters.keys.stratum is not None:
            return StratifiedClusters(clusters)
        case (clusters,):
            return ClusterJackknife(clusters)
    if units.periods is not None:
        return CosineSeries(units.periods)
    if units.strata is not None:
        return StratifiedRows(units.strata)
    return IndependentRows()


def estimate_subgroup_covariance(
    units: SamplingUnits, estimator: VarianceEstimator, influence: Influence
) -> csr_array:
    """Return the (n_subgroups, n_subgroups) covariance of one estimate, from shared units."""
    clusterings = list(units.clusters)
    if units.periods is not None:
        clusterings.append(_merge_into_blocks(units.periods))
    covariances = [_estimate_between_subgroups(clusters, influence) for clusters in clusterings]
    # Of two clusterings the stronger one counts, since the other may be nested in it.
    covariance = max(
        covariances,
        key=lambda matrix: abs(matrix).sum() - matrix.trace(),
        default=csr_array((len(influence.n_rows),) * 2),
    )
    if isinstance(estimator, PooledReplicates):
        between = _estimate_between_subgroups(estimator.replicates, influence)
        covariance = covariance + between * estimator.get_totals_scale() ** 2
    return covariance


def _merge_into_blocks(periods: Units) -> Units:
    """Merge consecutive periods into blocks of equal weight, which all subgroups share."""
    assert periods.keys.unit is not None
    codes = periods.keys.unit.codes
    weights = np.bincount(codes, periods.sums.class_weights.sum(1))
    n_blocks = int(choose_cosine_count(np.array(np.count_nonzero(weights)))) + 1
    midpoints = compute_midpoints(weights / weights.sum(), np.zeros(len(weights), np.intp))
    block_index = np.minimum(midpoints * n_blocks, n_blocks - 1).astype(np.intp)
    blocks = Factor("time", block_index, pd.RangeIndex(n_blocks)).take(codes)
    return periods.aggregate_by(replace(periods.keys, unit=blocks))


def _estimate_between_subgroups(clusters: Units, influence: Influence) -> csr_array:
    totals = influence.sum_by_unit(clusters).totals.ravel()
    cluster_index, _ = clusters.factorize(replace(clusters.keys, subgroups=()))

    def compute_gram(values: Array, row_index: Array) -> csr_array:
        shape = (row_index.max() + 1, clusters.n_subgroups)
        matrix = csr_array((values, (row_index, clusters.subgroup_index)), shape)
        return csr_array(matrix.T @ matrix)

    if clusters.keys.stratum is None:
        return compute_gram(totals, cluster_index)
    stratum_index = get_stratum_index(clusters)
    sizes = count_clusters_by_stratum(clusters)[stratum_index]
    uncentred = compute_gram(totals * np.sqrt(compute_bessel_correction(sizes)), cluster_index)
    return uncentred - compute_gram(totals * compute_centring(sizes), stratum_index)
