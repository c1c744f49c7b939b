"""Paired sampling of feature subsets, and the Shapley regression (KernelSHAP) on those pairs.

A pair is a subset and its complement. It is stored as its smaller subset, called its half, and
pairs are stratified by the size of that half.
"""

from dataclasses import dataclass
from itertools import combinations, pairwise
from math import comb
from typing import NamedTuple

import numpy as np

from imvpy._types import Array, Seed

# The number of unfitted pairs in a sample. It is divided by 1 + n_features // _FEATURES_PER_STEP.
_MAX_UNFITTED_PAIRS = 16_384
_FEATURES_PER_STEP = 50
_MIN_RANDOM_PAIRS = 4
_MIN_PAIRS_PER_COEFFICIENT = 20
# A stratum is enumerated if it has at most this multiple of the number of pairs requested.
_MAX_ENUMERATION_RATIO = 4


def count_fixed_pairs(n_features: int) -> int:
    """Count the pairs in every sample: (empty, full), and (alone, omitted) for each feature."""
    return 1 + n_features


def get_minimum_budget(n_features: int) -> int:
    """Return the fewest subsets that sampling needs: the fixed pairs and a few random ones."""
    return 2 * (count_fixed_pairs(n_features) + _MIN_RANDOM_PAIRS)


def _count_same_size_subsets(sizes: Array, n_features: int) -> Array:
    """Count the subsets of each of `sizes` in one pair: 2 if both have that size, otherwise 1."""
    counts: Array = np.where(2 * sizes == n_features, 2, 1)
    return counts


def _allocate_counts(total: int, capacities: list[int], proportions: Array) -> Array:
    """Allocate `total` to strata by `proportions`, (n_strata,), without exceeding `capacities`.

    The excess of a full stratum is reallocated to the others.
    """
    # Capacities are binomial coefficients, which can overflow int64.
    limits = np.array([min(capacity, total) for capacity in capacities])
    target = min(total, int(limits.sum()))
    counts = np.zeros(len(limits), np.intp)
    while counts.sum() < target:
        remaining = target - counts.sum()
        open_proportions = proportions * (counts < limits)
        cumulative = remaining * open_proportions.cumsum() / open_proportions.sum()
        increments = np.diff(np.round(cumulative).astype(np.intp), prepend=0)
        counts = np.minimum(limits, counts + increments)
    return counts


def _sample_stratum(
    n_features: int, size: int, count: int, capacity: int, rng: np.random.Generator
) -> Array:
    """Sample up to `count` of the `capacity` pairs whose half has `size` features.

    Return the halves in random order, as masks of shape (count, n_features). They are distinct,
    and none is the complement of another.
    """
    if capacity <= _MAX_ENUMERATION_RATIO * count:
        # Subsets that contain feature 0 come first. When size is n_features / 2, they are exactly
        # one subset from each pair.
        members = np.array(list(combinations(range(n_features), size))[:capacity])
        masks = np.zeros((capacity, n_features), bool)
        np.put_along_axis(masks, members, True, axis=1)
    else:
        # Oversample, because duplicates are removed.
        masks = rng.random((2 * count + 20, n_features)).argsort(axis=1) < size
        if 2 * size == n_features:
            # Represent each pair by the subset that contains feature 0.
            masks ^= ~masks[:, :1]
        _, unique_indices = np.unique(np.packbits(masks, axis=1), axis=0, return_index=True)
        masks = masks[unique_indices]
    return np.asarray(rng.permutation(masks)[:count])


@dataclass(frozen=True)
class SubsetSample:
    """A stratified sample of pairs, of which only the first `n_fitted` have models fitted.

    Attributes
    ----------
    halves : boolean array of shape (n_pairs, n_features)
        The smaller subset of each pair: the empty subset, each single feature, then the others.
    n_fitted : int
        The number of leading pairs whose values come from fitted models.
    sampling_fractions : array of shape (n_pairs,)
        For each pair, the fraction of its stratum that is in the sample.
    """

    halves: Array
    n_fitted: int
    sampling_fractions: Array

    @classmethod
    def draw_pairs(cls, n_features: int, budget: int, random_state: Seed) -> SubsetSample:
        """Sample pairs such that the fitted ones contain at most `budget` subsets."""
        rng = np.random.default_rng(random_state)
        sizes = np.arange(2, n_features // 2 + 1)
        multiplicities = _count_same_size_subsets(sizes, n_features)
        capacities = [
            comb(n_features, size) // multiplicity
            for size, multiplicity in zip(sizes.tolist(), multiplicities.tolist(), strict=True)
        ]
        shapley_kernel = 1 / (sizes * (n_features - sizes))

        n_fixed = count_fixed_pairs(n_features)
        fitted_counts = _allocate_counts(
            budget // 2 - n_fixed, capacities, np.sqrt(shapley_kernel) / multiplicities
        )
        remaining_capacities = [
            capacity - count
            for capacity, count in zip(capacities, fitted_counts.tolist(), strict=True)
        ]
        unfitted_counts = _allocate_counts(
            _MAX_UNFITTED_PAIRS // (1 + n_features // _FEATURES_PER_STEP),
            remaining_capacities,
            shapley_kernel / sizes / multiplicities,
        )

        fitted_halves = []
        unfitted_halves = []
        # The strata of sizes 0 and 1 are always complete.
        fraction_by_size = [1.0, 1.0]
        for size, capacity, n_fitted, n_unfitted in zip(
            sizes.tolist(),
            capacities,
            fitted_counts.tolist(),
            unfitted_counts.tolist(),
            strict=True,
        ):
            stratum = _sample_stratum(n_features, size, n_fitted + n_unfitted, capacity, rng)
            fitted_halves.append(stratum[:n_fitted])
            unfitted_halves.append(stratum[n_fitted:])
            fraction_by_size.append(len(stratum) / capacity)

        fixed_halves = np.eye(n_fixed, n_features, k=-1, dtype=bool)
        random_halves = rng.permutation(np.concatenate(fitted_halves))
        halves = np.concatenate([fixed_halves, random_halves, *unfitted_halves])
        sampling_fractions = np.array(fraction_by_size)[halves.sum(axis=1)]
        return cls(halves, n_fixed + len(random_halves), sampling_fractions)

    def get_subsets(self, n_pairs: int | None = None) -> Array:
        """Return the first `n_pairs` halves, each followed by its complement.

        The masks have shape (2 * n_pairs, n_features). By default, all pairs are returned.
        """
        halves = self.halves[:n_pairs]
        return np.stack([halves, ~halves], axis=1).reshape(-1, halves.shape[1])


def _make_design_matrix(halves: Array) -> Array:
    """Return the row-centred regressors of each pair's difference, (n_pairs, n_features)."""
    sizes = halves.sum(axis=1)
    design: Array = 2 * (halves - sizes[:, None] / halves.shape[1])
    return design


def _compute_pair_weights(sizes: Array, n_features: int) -> tuple[Array, Array]:
    """Return the size weights and Shapley kernel weights of pairs whose halves have `sizes`.

    All three arrays have shape (n_pairs,). Size weights give every subset size from 1 to
    n_features - 1 the same total. The first pair, (empty, full), has zero weight.
    """
    size_weights = np.zeros(len(sizes))
    kernel_weights = np.zeros(len(sizes))
    sizes = sizes[1:]
    sizes_per_pair = 2 / _count_same_size_subsets(sizes, n_features)
    size_weights[1:] = sizes_per_pair / (n_features - 1) / np.bincount(sizes)[sizes]
    kernel_weights[1:] = size_weights[1:] / (sizes * (n_features - sizes))
    return size_weights, kernel_weights


def _solve_least_squares(design: Array, weights: Array) -> Array:
    """Return the (n_features, n_pairs) matrix that maps responses to zero-sum coefficients.

    `design` has shape (n_pairs, n_features), with rows that sum to zero, and `weights` (n_pairs,).
    """
    weighted_design = design.T * (weights / weights.sum())
    # The Gram matrix is singular along the vector of ones. Adding 1 to every entry makes it
    # invertible and selects the solution that sums to zero.
    return np.linalg.solve(weighted_design @ design + 1, weighted_design)


def expand_pair_operator(pair_operator: Array) -> Array:
    """Convert weights on pair differences, (n_features, n_pairs), to weights on subset values.

    The result has shape (n_features, 2 * n_pairs), in the order of `SubsetSample.subsets`.
    """
    return np.stack([pair_operator, -pair_operator], axis=-1).reshape(len(pair_operator), -1)


def make_regression_operator(halves: Array) -> Array:
    """Return the (n_features, 2 * n_pairs) matrix that maps subset values to Shapley estimates.

    `halves` has shape (n_pairs, n_features), and its first row is the empty subset. Among the
    subsets, each half is followed by its complement. Unlike `StratifiedShapleyRegression`, this
    fits one regression to all sizes, so it needs few pairs.
    """
    n_features = halves.shape[1]
    sizes = halves.sum(axis=1)
    _, kernel_weights = _compute_pair_weights(sizes, n_features)
    coefficients = _solve_least_squares(_make_design_matrix(halves[1:]), kernel_weights[1:])
    # The efficiency constraint: the estimates sum to the total, which is minus the first pair's
    # difference. An equal split of the total explains part of every other difference.
    equal_split_differences = 2 * sizes[1:] / n_features - 1
    total_weights = 1 / n_features - coefficients @ equal_split_differences
    return expand_pair_operator(np.column_stack([-total_weights, coefficients]))


class _SizeBand(NamedTuple):
    """The pairs in a range of consecutive sizes, and their total size weight."""

    pair_indices: Array
    weight: float


class StratifiedShapleyRegression:
    """The Shapley weighted least squares regression, which is exact if every pair is sampled.

    Every subset size has equal weight in a Shapley value, but marginal contributions are much
    larger in small subsets than in large ones, so each band of sizes has separate coefficients.

    Attributes
    ----------
    operator : array of shape (n_features, n_pairs)
        Maps pair differences (the half's value minus its complement's) to Shapley values.
    """

    def __init__(self, sample: SubsetSample) -> None:
        n_pairs, n_features = sample.halves.shape
        self._sampling_fractions = sample.sampling_fractions
        self._sizes = sample.halves.sum(axis=1)
        self._design = _make_design_matrix(sample.halves)
        # An effect of size alone carries no information about any feature, so centre each
        # stratum. At size n_features / 2, both subsets of a pair have that effect and it cancels.
        for size in range(1, (n_features + 1) // 2):
            in_stratum = self._sizes == size
            self._design[in_stratum] -= self._design[in_stratum].mean(axis=0)

        size_weights, kernel_weights = _compute_pair_weights(self._sizes, n_features)
        self._bands = [
            _SizeBand(indices, size_weights[indices].sum())
            for indices in self._partition_by_size(n_features)
        ]
        self.operator = np.zeros((n_features, n_pairs))
        for indices, band_weight in self._bands:
            coefficients = _solve_least_squares(self._design[indices], kernel_weights[indices])
            self.operator[:, indices] = band_weight * (coefficients - coefficients.mean(axis=0))
        # The first pair's difference is minus the total, to which the Shapley values must sum.
        self.operator[:, 0] = -1 / n_features

    def _partition_by_size(self, n_features: int) -> list[Array]:
        """Return the pair indices of each band of consecutive sizes.

        A band ends after a complete stratum, or when it and the remainder both have enough pairs.
        """
        counts = np.bincount(self._sizes)
        min_pairs = _MIN_PAIRS_PER_COEFFICIENT * n_features
        edges = [1]
        for size in range(2, len(counts)):
            is_previous_complete = (self._sampling_fractions[self._sizes == size - 1] == 1).all()
            n_in_band = counts[edges[-1] : size].sum()
            n_remaining = counts[size:].sum()
            if is_previous_complete or min(n_in_band, n_remaining) >= min_pairs:
                edges.append(size)
        edges.append(len(counts))
        return [
            np.flatnonzero((self._sizes >= start) & (self._sizes < stop))
            for start, stop in pairwise(edges)
        ]

    def estimate_sampling_variance(self, differences: Array) -> Array:
        """Return the variance, (n_features,), due to the pairs that are not in the sample.

        `differences` has shape (n_pairs,).
        """
        residuals = differences.copy()
        for indices, band_weight in self._bands:
            weighted_coefficients = self.operator[:, indices] @ differences[indices]
            residuals[indices] -= self._design[indices] @ weighted_coefficients / band_weight
        stratum_means = np.bincount(self._sizes, residuals) / np.bincount(self._sizes)
        residuals -= stratum_means[self._sizes]
        finite_population_correction = 1 - self._sampling_fractions
        variance: Array = self.operator**2 @ (residuals**2 * finite_population_correction)
        return variance
