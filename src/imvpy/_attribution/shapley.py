"""Exact Shapley values, from the value of every subset of the features."""

from math import comb

import numpy as np

from imvpy._types import Array


def enumerate_subsets(n_features: int) -> Array:
    """Return the boolean masks of all subsets, of shape (2**n_features, n_features).

    Subset `s` contains feature `j` if bit `j` of `s` is set.
    """
    subset_indices = np.arange(1 << n_features, dtype="<u4")
    index_bytes = subset_indices.view(np.uint8).reshape(-1, 4)
    bits = np.unpackbits(index_bytes, axis=1, count=n_features, bitorder="little")
    return bits.view(bool)


def _compute_shapley_weights(n_features: int) -> Array:
    """Return the weight of a marginal contribution to a subset of each size, (n_features,)."""
    return np.array([1 / (n_features * comb(n_features - 1, size)) for size in range(n_features)])


def compute_exact_shapley(values: Array) -> Array:
    """Return Shapley values of shape (n_features, ...).

    `values` has shape (2**n_features, ...), in the order of `enumerate_subsets`.
    """
    n_features = len(values).bit_length() - 1
    # The subsets that exclude any one feature have, in order, the sizes of all the subsets of
    # n_features - 1 features, so one weight vector serves every feature.
    subset_sizes = np.bitwise_count(np.arange(len(values) // 2))
    weights = _compute_shapley_weights(n_features)[subset_sizes]
    shapley = np.empty((n_features, *values.shape[1:]))
    for feature in range(n_features):
        # Axis 1 is the feature's bit: 0 for subsets without it, 1 for subsets with it.
        by_membership = values.reshape(-1, 2, 1 << feature, values[0].size)
        contributions = (by_membership[:, 1] - by_membership[:, 0]).reshape(len(weights), -1)
        shapley[feature] = (contributions.T * weights).sum(axis=-1).reshape(values.shape[1:])
    return shapley


def make_shapley_operator(n_features: int) -> Array:
    """Return the (n_features, 2**n_features) matrix that maps subset values to Shapley values."""
    subsets = enumerate_subsets(n_features)
    weights = _compute_shapley_weights(n_features)
    sizes = subsets.sum(axis=1)
    # The indices wrap for the empty and the full subset, whose wrapped weights are never selected.
    member_weights = weights[sizes - 1]
    nonmember_weights = -weights[sizes % n_features]
    operator: Array = np.where(subsets.T, member_weights, nonmember_weights)
    return operator
