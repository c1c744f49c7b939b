"""The interval of the mean IMV over subgroups, such as items. See docs/interval.md."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtri

from imvpy._core.entropy import compute_prevalence_weights, invert_entropy
from imvpy._inference.delta_method import average_contrasts
from imvpy._inference.estimates import Estimates, get_pair_coordinates
from imvpy._inference.hypothesis_tests import estimate_subgroup_correlation
from imvpy._inference.intervals import Intervals
from imvpy._types import Array

# Equally probable normal errors. Gaussian quadrature would resolve a cusp badly.
_N_NODES = 16
# The true values at which the bias is evaluated, in standard errors from the estimate.
_SHIFTS = (-1.2, -0.6, 0.0, 0.6, 1.2)


def compute_mean_half_widths(
    estimates: Estimates, overall: Intervals, is_scored: Array, confidence_level: float
) -> Array:
    """Return the distances to the lower and upper limits of the mean, as (2, n_pairs).

    `is_scored` has shape (n_pairs, n_subgroups). Sampling errors average out over the subgroups,
    but their biases do not, so those are added in full.
    """
    half_widths = np.array([overall.imv - overall.ci_low, overall.ci_high - overall.imv])
    half_widths = np.where(is_scored, half_widths, 0)
    weighted = half_widths.copy()
    biases = np.zeros(half_widths.shape)
    with np.errstate(invalid="ignore", divide="ignore"):
        for index in range(len(is_scored)):
            biases[:, index] = average_contrasts(estimates, _bound_biases(estimates, index))
            if estimates.statistics.units.links_subgroups:
                matrix = estimate_subgroup_correlation(estimates, overall, index, confidence_level)
                weighted[:, index] = half_widths[:, index] @ matrix
        sampling = np.sqrt(np.vecdot(weighted, half_widths).clip(0))
        return np.asarray((sampling + np.where(is_scored, biases, 0).sum(2)) / is_scored.sum(1))


def _bound_biases(estimates: Estimates, pair_index: int) -> Array:
    """Return each IMV's plausible upward and downward bias, as (2, n_subgroups, n_contrasts)."""
    pair = estimates.plan.pairs[pair_index]
    x, z = get_pair_coordinates(estimates.means, pair)
    covariance = estimates.covariances[pair_index].covariance
    x_error, z_error = np.sqrt(np.maximum([covariance[0, 0], covariance[1, 1]], 1e-200))
    correlation = (covariance[0, 1] / x_error / z_error).clip(-1, 1)
    compute_baseline_weights: Callable[[Array], Array] = invert_entropy
    if pair.baseline is None:
        compute_baseline_weights = compute_prevalence_weights
    # Correlated coordinates move together, so the biases of two similar models cancel.
    biases = [
        _compute_log_bias(invert_entropy, z + shift * z_slope * z_error, z_error)
        - _compute_log_bias(compute_baseline_weights, x + shift * x_slope * x_error, x_error)
        for x_slope, z_slope in ((1, correlation), (correlation, 1))
        for shift in _SHIFTS
    ]
    bounds = np.array([np.max(biases, axis=0), -np.min(biases, axis=0)]).clip(0)
    return np.asarray(bounds * (1 + estimates.imv[pair_index]))


def _compute_log_bias(
    compute_weights: Callable[[Array], Array], true_values: Array, errors: Array
) -> Array:
    """Return the bias in the logarithm of a coin weight, if its argument has normal `errors`."""
    nodes = ndtri((np.arange(_N_NODES) + 0.5) / _N_NODES)
    total = np.zeros(true_values.shape)
    for node in nodes / nodes.std():
        total += np.log(compute_weights(true_values + node * errors))
    return np.asarray(total / _N_NODES - np.log(compute_weights(true_values)))
