"""Marginal posterior modes of item-response models, by EM with SQUAREM acceleration.

docs/items.md describes the models and their priors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from imvpy._models.irt.abilities import (
    AbilityPosterior,
    DimensionResponses,
    compute_ability_posterior,
    convert_to_correlations,
)
from imvpy._models.irt.item_update import Curves, ItemStructure, ItemUpdater
from imvpy._models.irt.priors import PriorSpec
from imvpy._types import Array

# EM has converged when a step changes no item parameter or correlation by this much.
_TOLERANCE = 1e-4
_MAX_ITERATIONS = 200
_INITIAL_MAX_STEP_LENGTH = 2.0
# An extrapolation is accepted unless it lowers the log posterior by this much.
_MAX_LOG_POSTERIOR_DECREASE = 0.1
# The weight, in persons, of the identity matrix in the correlations. It keeps them nonsingular.
_CORRELATION_PSEUDOCOUNT = 0.5


class EMSolution(NamedTuple):
    """The posterior mode of the item parameters, and the abilities that it implies."""

    # Shape (n_parameters, n_items). The intercept of an absent category is minus infinity.
    parameters: Array
    # Shape (n_dimensions, n_dimensions).
    correlations: Array
    # The marginal posterior probabilities, of shape (n_dimensions, n_persons, n_nodes).
    posteriors: Array
    converged: bool


class _State(NamedTuple):
    """The iterate of EM. Matrices are stored as factors, so that extrapolations are valid."""

    # Shape (n_parameters, n_items).
    parameters: Array
    # The square root of the correlations. Unlike a Cholesky factor, it ignores the dimensions' order.
    correlation_factor: Array
    # See `HierarchicalPrior` and `AbilityPosterior`.
    prior_scale: Array
    sites: Array

    def compute_correlations(self) -> Array:
        """Return the correlation matrix, whose diagonal an extrapolation may have changed."""
        return convert_to_correlations(self.correlation_factor @ self.correlation_factor.T)

    def flatten_estimates(self) -> Array:
        """Return the item parameters and the correlation factor as one vector."""
        return np.concatenate([self.parameters.ravel(), self.correlation_factor.ravel()])


class EMSolver:
    """Estimates item parameters and correlations. `person_weights` has shape (n_persons,)."""

    def __init__(
        self,
        structure: ItemStructure,
        prior: PriorSpec,
        responses: Sequence[DimensionResponses],
        person_weights: Array,
    ) -> None:
        self._items = ItemUpdater(structure, prior)
        self._responses = responses
        self._person_weights = person_weights

    def solve(self) -> EMSolution:
        """Estimate the parameters, and then each person's posterior."""
        state, converged = self._run_squarem()
        posterior = self._compute_posterior(state, self._items.compute_curves(state.parameters))
        posteriors = np.stack([density.T for density in posterior.densities])
        posteriors = np.divide(posteriors, posterior.normalizers[..., None], order="C")
        parameters = state.parameters + self._items.absent_offset
        return EMSolution(parameters, state.compute_correlations(), posteriors, converged)

    def _run_squarem(self) -> tuple[_State, bool]:
        """Iterate EM, extrapolating from each two steps by SQUAREM. Return (state, converged)."""
        n_dimensions = len(self._responses)
        initial_state = _State(
            self._items.initial_parameters,
            np.eye(n_dimensions),
            self._items.initial_prior_scale,
            np.zeros((2, n_dimensions, len(self._person_weights))),
        )
        state, _ = self._take_em_step(initial_state)
        max_step_length = _INITIAL_MAX_STEP_LENGTH
        for _ in range(_MAX_ITERATIONS):
            first_iterate, log_likelihood = self._take_em_step(state)
            first_difference = first_iterate.flatten_estimates() - state.flatten_estimates()
            if np.abs(first_difference).max() < _TOLERANCE:
                return first_iterate, bool(np.isfinite(log_likelihood))
            second_iterate, _ = self._take_em_step(first_iterate)
            next_difference = second_iterate.flatten_estimates() - first_iterate.flatten_estimates()
            second_difference = next_difference - first_difference

            norm_ratio = np.linalg.norm(first_difference) / np.linalg.norm(second_difference)
            step_length = float(np.clip(norm_ratio, 1, max_step_length))
            extrapolated = _extrapolate(state, first_iterate, second_iterate, step_length)
            candidate, gain = self._take_em_step(extrapolated)
            # Densities are comparable only under the same prior, so both use the newer one.
            gain += self._items.compute_log_prior(extrapolated.parameters, extrapolated.prior_scale)
            gain -= self._items.compute_log_prior(state.parameters, extrapolated.prior_scale)
            if gain - log_likelihood > -_MAX_LOG_POSTERIOR_DECREASE:
                state = candidate
                if step_length == max_step_length:
                    max_step_length *= 2
            else:
                state = second_iterate
                max_step_length = max(1.0, max_step_length / 2)
        return state, False

    def _take_em_step(self, state: _State) -> tuple[_State, float]:
        """Return the next state, and the log-likelihood of `state`."""
        curves = self._items.compute_curves(state.parameters)
        posterior = self._compute_posterior(state, curves)
        log_likelihood = float(self._person_weights @ posterior.log_likelihoods)
        log_prior = self._items.compute_log_prior(state.parameters, state.prior_scale)
        if not np.isfinite(log_likelihood + log_prior):
            return state, -np.inf

        expected_counts = self._compute_expected_counts(posterior, curves.probabilities.shape)
        parameters, prior_scale = self._items.update(
            state.parameters, state.prior_scale, curves, expected_counts
        )
        total_weight = self._person_weights.sum()
        weights = self._person_weights / total_weight
        means = posterior.means @ weights
        deviations = posterior.means - means[:, None]
        covariance = (deviations * weights) @ deviations.T + posterior.covariances @ weights
        parameters = self._items.standardize_scale(
            parameters, prior_scale, means, covariance, total_weight
        )
        ridge = np.eye(len(means)) * _CORRELATION_PSEUDOCOUNT / total_weight
        eigenvalues, eigenvectors = np.linalg.eigh(convert_to_correlations(covariance + ridge))
        correlation_factor = (eigenvectors * np.sqrt(eigenvalues)) @ eigenvectors.T
        return _State(parameters, correlation_factor, prior_scale, posterior.sites), log_likelihood

    def _compute_posterior(self, state: _State, curves: Curves) -> AbilityPosterior:
        return compute_ability_posterior(
            self._responses, curves.log_probabilities, state.compute_correlations(), state.sites
        )

    def _compute_expected_counts(
        self, posterior: AbilityPosterior, shape: tuple[int, ...]
    ) -> Array:
        """Return the (n_categories, n_items, n_nodes) counts. This rescales the densities in place."""
        expected_counts = np.empty(shape)
        for (items, counts), density, normalizers in zip(
            self._responses, posterior.densities, posterior.normalizers, strict=True
        ):
            density *= self._person_weights / normalizers
            expected_counts[:, items] = (density @ counts).T.reshape(shape[0], len(items), -1)
        return expected_counts


def _extrapolate(start: _State, first: _State, second: _State, step_length: float) -> _State:
    """Return SQUAREM's extrapolation from `start` and its `first` and `second` iterates."""
    return _State._make(
        x0 + 2 * step_length * (x1 - x0) + step_length**2 * (x2 - 2 * x1 + x0)
        for x0, x1, x2 in zip(start, first, second, strict=True)
    )
