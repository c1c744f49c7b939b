"""The posterior distribution of each person's abilities, on fixed quadrature nodes.

Each item has one dimension, so a person's likelihood is a product of univariate factors.
Expectation propagation (EP) approximates each factor by a Gaussian site. A dimension's marginal
posterior is then its exact factor times its cavity: the normal distribution that the correlations
and the other dimensions' sites imply. With one dimension, the cavity is the prior and EP is exact.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import softmax

from imvpy._types import Array

# A discrete approximation to the standard normal distribution of abilities.
QUADRATURE_NODES = np.linspace(-6, 6, 41)
QUADRATURE_WEIGHTS = softmax(-(QUADRATURE_NODES**2) / 2)

# Shape (3, n_nodes): the nodes to the powers 0, 1 and 2.
_NODE_POWERS = QUADRATURE_NODES ** np.arange(3)[:, None]
# Shape (n_nodes, 2): the coefficients of a precision and a shift in a normal log density.
_NORMAL_BASIS = np.column_stack([-(QUADRATURE_NODES**2) / 2, QUADRATURE_NODES])
# The variance of rounding to the nearest node. A smaller posterior variance is not resolved.
_MIN_VARIANCE = (QUADRATURE_NODES[1] - QUADRATURE_NODES[0]) ** 2 / 12
# Much smaller posterior densities would be subnormal numbers, whose arithmetic is slow.
_MIN_LOG_DENSITY = -200


class DimensionResponses(NamedTuple):
    """The responses to the items of one dimension."""

    # The (n_dimension_items,) indices of those items.
    items: Array
    # Dense or sparse counts, of shape (n_persons, n_categories * n_dimension_items).
    counts: Array | sparse.csr_array


class AbilityPosterior(NamedTuple):
    """The persons' posterior distributions after one parallel EP update."""

    # Each dimension's (n_nodes, n_persons) unnormalised marginal densities.
    densities: list[Array]
    # These have shape (n_dimensions, n_persons). `normalizers` holds the sums of `densities`.
    normalizers: Array
    means: Array
    # Shape (n_dimensions, n_dimensions, n_persons).
    covariances: Array
    # The updated sites, of shape (2, n_dimensions, n_persons): precisions, and precisions * means.
    sites: Array
    # The (n_persons,) marginal log-likelihoods, up to a constant.
    log_likelihoods: Array


def compute_ability_posterior(
    responses: Sequence[DimensionResponses],
    log_probabilities: Array,
    correlations: Array,
    sites: Array,
) -> AbilityPosterior:
    """Update `sites`, given (n_categories, n_items, n_nodes) `log_probabilities`."""
    # An extrapolated precision may be negative.
    site_precisions = sites[0].clip(0)
    site_shifts = sites[1]
    covariances, log_determinants = _condition_on_sites(correlations, site_precisions)
    joint_means = (covariances * site_shifts).sum(axis=1)
    joint_variances = np.einsum("ddn->dn", covariances)
    joint_shifts = joint_means / joint_variances
    cavities = np.stack([1 / joint_variances - site_precisions, joint_shifts - site_shifts])

    densities = []
    log_scales = np.zeros(sites.shape[-1])
    for dimension, (items, counts) in enumerate(responses):
        log_curves = log_probabilities[:, items].reshape(-1, len(QUADRATURE_NODES))
        log_density = _NORMAL_BASIS @ cavities[:, dimension]
        log_density += log_curves.T @ counts.T
        log_scale = log_density.max(axis=0)
        log_scales += log_scale
        log_density -= log_scale
        log_density.clip(_MIN_LOG_DENSITY, out=log_density)
        densities.append(np.exp(log_density, out=log_density))
    normalizers, sums, sums_of_squares = np.stack([_NODE_POWERS @ each for each in densities], 1)
    means = sums / normalizers
    variances = sums_of_squares / normalizers - means**2

    # A 3PL likelihood is not log-concave, so matching the variance may need a negative precision.
    precisions = (1 / variances.clip(_MIN_VARIANCE) - cavities[0]).clip(0)
    shifts = means * (precisions + cavities[0]) - cavities[1]
    # EP's estimate of the marginal likelihood. These terms sum to zero for one dimension.
    site_terms = joint_means * (site_shifts - joint_shifts) - np.log(joint_variances)
    corrections = (site_terms.sum(axis=0) - log_determinants) / 2
    log_likelihoods = log_scales + np.log(normalizers).sum(axis=0) + corrections

    sd_ratios = np.sqrt(variances.clip(0) / joint_variances)
    covariances = covariances * sd_ratios * sd_ratios[:, None]
    return AbilityPosterior(
        densities, normalizers, means, covariances, np.stack([precisions, shifts]), log_likelihoods
    )


def convert_to_correlations(covariance: Array) -> Array:
    """Scale a covariance matrix to unit variances."""
    variances = covariance.diagonal()
    return np.asarray(covariance / np.sqrt(np.outer(variances, variances)))


def _condition_on_sites(correlations: Array, site_precisions: Array) -> tuple[Array, Array]:
    """Return each person's inv(inv(R) + T) and log det(I + R T), where T holds the precisions.

    The shapes are (n_dimensions, n_dimensions, n_persons) and (n_persons,). Rank-one updates are
    faster than a batch of small inverses, and allow R to be nearly singular.
    """
    n_persons = site_precisions.shape[1]
    covariances = np.repeat(correlations[..., None], n_persons, axis=2)
    log_determinants = np.zeros(n_persons)
    for dimension, precision in enumerate(site_precisions):
        column = covariances[dimension]
        denominator = 1 + precision * column[dimension]
        covariances -= column[:, None] * (column * (precision / denominator))
        log_determinants += np.log(denominator)
    return covariances, log_determinants
