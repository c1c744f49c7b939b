"""Priors of item parameters. docs/items.md describes them.

Parameters have shape (n_parameters, n_items), as in `response_curves`.
"""

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit, log_expit

from imvpy._models.irt.response_curves import SLOPE_INDEX
from imvpy._types import Array

# The scatter that is added to a pool's sum of squares, as by an inverse-Wishart hyperprior. It keeps
# the variances positive, so that a pool of few items is hardly shrunk.
_SLOPE_SCATTER = 0.1
_INTERCEPT_SCATTER = 1.0
_GUESSING_SCATTER = 1.0


class FixedPrior(NamedTuple):
    """A validated prior distribution of one kind of item parameter."""

    parameter: str
    distribution: str
    # The mean and standard deviation (of the logarithm, for lognormal), or beta's two shapes.
    first: float
    second: float


type PriorSpec = Literal["hierarchical"] | tuple[FixedPrior, ...]


class PriorTerms(NamedTuple):
    """A log prior density, and its quadratic approximation."""

    # Shape (n_items,), up to a constant.
    log_density: Array
    # Shape (n_items, n_parameters).
    gradient: Array
    # The positive semi-definite curvature, of shape (n_items, n_parameters, n_parameters).
    precision: Array


class FixedPriors:
    """Independent priors with known hyperparameters.

    `weights` has the parameters' shape, and multiplies their log densities. It is zero for a
    parameter that an item lacks, and counts a shared slope once.
    """

    def __init__(self, priors: tuple[FixedPrior, ...], weights: Array, n_categories: int) -> None:
        self._priors = priors
        self._weights = weights
        self._rows = {
            "slope": slice(SLOPE_INDEX, 1),
            "intercept": slice(1, n_categories),
            "guess": slice(n_categories, None),
        }
        self.initial_scale = np.zeros((0, 0))

    def compute_terms(self, parameters: Array, center: Array, scale: Array) -> PriorTerms:
        """Evaluate the priors. Only a hierarchical prior depends on `center` and `scale`."""
        terms = np.zeros((3, *parameters.shape))
        for prior in self._priors:
            rows = self._rows[prior.parameter]
            terms[:, rows] = _evaluate_fixed_prior(prior, parameters[rows])
        log_density, gradient, curvature = np.where(self._weights > 0, terms * self._weights, 0)
        precision = curvature.T[..., None] * np.eye(len(parameters))
        return PriorTerms(log_density.sum(axis=0), gradient.T, precision)

    def compute_center(self, values: Array) -> Array:
        """Return the part of `values` that moves with the prior's mean, which is none."""
        return np.zeros_like(values)


def _evaluate_fixed_prior(prior: FixedPrior, values: Array) -> tuple[Array, Array, Array]:
    """Return the log density of `values` up to a constant, its derivative and its curvature."""
    if prior.distribution == "beta":
        # `values` are log-odds. As in mirt, the density is that of the probability.
        successes = prior.first - 1
        failures = prior.second - 1
        probability = expit(values)
        return (
            successes * log_expit(values) + failures * log_expit(-values),
            successes - (successes + failures) * probability,
            (successes + failures) * probability * (1 - probability),
        )
    precision = prior.second**-2
    if prior.distribution == "normal":
        deviation = values - prior.first
        return (
            -precision * deviation**2 / 2,
            -precision * deviation,
            np.full_like(values, precision),
        )
    # The lognormal density is NaN at a negative value, which rejects the step.
    log_values = np.log(values)
    deviation = log_values - prior.first
    log_gradient = -precision * deviation - 1
    return (
        -precision * deviation**2 / 2 - log_values,
        log_gradient / values,
        (precision + log_gradient.clip(0)) / values**2,
    )


class HierarchicalPrior:
    """Normal priors whose means and covariances are estimated from the items (empirical Bayes).

    Parameters with a common mean form a pool: all slopes, all log-odds of guessing, and each
    intercept of the items with the same number of categories. An item's intercepts are correlated.
    `is_pooled` has the parameters' shape. A `scale` is the Cholesky factor of the pools' covariance.
    """

    def __init__(self, is_pooled: Array, n_categories: int) -> None:
        n_parameters = len(is_pooled)
        rows = np.broadcast_to(np.arange(n_parameters)[:, None], is_pooled.shape)
        n_intercepts = is_pooled[1:n_categories].sum(axis=0)
        # Pools in different blocks are independent. Block 0 holds the unpooled parameters.
        blocks = np.where(rows < n_categories, 2 + n_intercepts, 2)
        blocks[SLOPE_INDEX] = 1
        keys = np.where(is_pooled, blocks * n_parameters + rows, 0)
        pool_keys, pools = np.unique(keys.T, return_inverse=True)
        pool_blocks = pool_keys // n_parameters

        self._n_pools = len(pool_keys)
        # Shape (n_items, n_parameters).
        self._pools = pools
        self._pool_sizes = np.bincount(pools.ravel())
        # Shape (n_items, n_parameters, n_parameters): flat indices into (n_pools, n_pools).
        self._pool_pairs = pools[:, :, None] * self._n_pools + pools[:, None, :]
        self._is_estimated = (pool_blocks[:, None] == pool_blocks) & (pool_blocks > 0)
        scatter = np.select(
            [pool_blocks == 1, pool_blocks == 2],
            [_SLOPE_SCATTER, _GUESSING_SCATTER],
            _INTERCEPT_SCATTER,
        )
        self._scatter = np.diag(scatter)
        # A wide initial prior lets reverse-keyed items reach their negative slopes.
        self.initial_scale = 2 * np.eye(self._n_pools)

    def compute_terms(self, parameters: Array, center: Array, scale: Array) -> PriorTerms:
        """Evaluate the prior whose means are `center`, which has the shape of `parameters`."""
        inverse_scale = np.linalg.inv(scale)
        pool_precision = inverse_scale.T @ inverse_scale * self._is_estimated
        precision = pool_precision.take(self._pool_pairs)
        deviations = (parameters - center).T
        gradient = -np.matvec(precision, deviations)
        return PriorTerms(np.vecdot(gradient, deviations) / 2, gradient, precision)

    def compute_center(self, values: Array) -> Array:
        """Replace each of `values`, which have the parameters' shape, by the mean of its pool."""
        means = self._sum_by_pool(values.T) / self._pool_sizes
        return np.asarray(means[self._pools].T)

    def compute_center_step(self, step: Array, covariance: Array, precision: Array) -> Array:
        """Return the means' part of a joint Newton step, as (n_items, n_parameters).

        `step` is the items' step at fixed means, and `covariance` their posterior covariance.
        Alternating between items and means would converge slowly when the prior dominates.
        """
        schur_complement = self._sum_by_pool_pair(precision - precision @ covariance @ precision)
        schur_complement += np.diag(~self._is_estimated.diagonal())
        gradient = self._sum_by_pool(np.matvec(precision, step))
        return np.asarray(np.linalg.solve(schur_complement, gradient)[self._pools])

    def estimate_scale(self, parameters: Array, covariance: Array) -> Array:
        """Return the EM update of the scale: the estimates' scatter plus their `covariance`."""
        deviations = (parameters - self.compute_center(parameters)).T
        products = deviations[:, :, None] * deviations[:, None, :] + covariance
        scatter = self._sum_by_pool_pair(products) * self._is_estimated + self._scatter
        return np.asarray(np.linalg.cholesky(scatter / self._pool_sizes))

    def _sum_by_pool(self, values: Array) -> Array:
        return np.bincount(self._pools.ravel(), values.ravel())

    def _sum_by_pool_pair(self, values: Array) -> Array:
        sums = np.bincount(self._pool_pairs.ravel(), values.ravel(), self._n_pools**2)
        return sums.reshape(self._n_pools, self._n_pools)
