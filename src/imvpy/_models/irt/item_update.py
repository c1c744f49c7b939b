"""The M-step for item parameters: one Fisher scoring step, then a change of the ability scale."""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

from imvpy._models.irt.abilities import QUADRATURE_NODES, convert_to_correlations
from imvpy._models.irt.priors import FixedPriors, HierarchicalPrior, PriorSpec, PriorTerms
from imvpy._models.irt.response_curves import (
    SLOPE_INDEX,
    CurveFamily,
    compute_category_probabilities,
    compute_probability_jacobian,
    get_slope_multipliers,
)
from imvpy._types import Array

# Every parameter has a normal base prior. This one is so weak that it only keeps them finite.
_WEAK_PRIOR_SD = 20.0
_GUESSING_PRIOR_MEAN = -1.5
_GUESSING_PRIOR_SD = 0.5

_MAX_STEP_HALVINGS = 12
# The relative decrease of the objective that is attributed to rounding error.
_OBJECTIVE_RTOL = 1e-10
# Added to a probability before its logarithm is taken.
_LOG_OFFSET = 1e-200
# The least probability by which a derivative is divided.
_MIN_PROBABILITY = 1e-14


class ItemStructure(NamedTuple):
    """The parameters that each item has."""

    family: CurveFamily
    # Whether the items of a dimension have one slope.
    shares_slope: bool
    # Shape (n_categories, n_items). An item's absent categories are last, and have a count of 0.
    category_counts: Array
    # The (n_items,) index of each item's dimension.
    item_factors: Array


class Curves(NamedTuple):
    """Response probabilities and their logarithms, each (n_categories, n_items, n_nodes)."""

    probabilities: Array
    log_probabilities: Array


class _Candidate(NamedTuple):
    """Item parameters in a line search."""

    parameters: Array
    # The (n_items,) expected complete-data log-likelihoods, plus the base prior's log densities.
    base_objective: Array


class ItemUpdater:
    """Updates item parameters, of shape (n_parameters, n_items), given the expected counts."""

    def __init__(self, structure: ItemStructure, prior: PriorSpec) -> None:
        self._family, self._shares_slope, category_counts, self._item_factors = structure
        self.initial_parameters = _make_initial_parameters(self._family, category_counts)
        n_categories, n_items = category_counts.shape
        self._intercept_rows = slice(1, n_categories)
        # Adding this excludes the absent categories, while the parameters themselves stay finite.
        self.absent_offset = np.zeros(self.initial_parameters.shape)
        self.absent_offset[self._intercept_rows][category_counts[1:] == 0] = -np.inf
        # A 3PL item with one category cannot be guessed into a second.
        self.absent_offset[n_categories:, category_counts[1] == 0] = -np.inf

        # An item with fewer than two categories has no parameters.
        has_parameter = (self.absent_offset == 0) & (category_counts[1] > 0)
        self._prior: FixedPriors | HierarchicalPrior
        if prior == "hierarchical":
            has_parameter[SLOPE_INDEX] &= not self._shares_slope
            self._prior = HierarchicalPrior(has_parameter, n_categories)
            # The product of these priors gives the mean log-odds a standard deviation of 1.
            guessing_sd = np.sqrt(n_items)
        else:
            weights = has_parameter.astype(float)
            if self._shares_slope:
                weights[SLOPE_INDEX] /= self._share_totals(weights[SLOPE_INDEX]).clip(1)
            self._prior = FixedPriors(prior, weights, n_categories)
            has_guessing_prior = any(each.parameter == "guess" for each in prior)
            guessing_sd = _WEAK_PRIOR_SD if has_guessing_prior else _GUESSING_PRIOR_SD
        self.initial_prior_scale = self._prior.initial_scale

        is_guessing = np.arange(len(self.initial_parameters)) == n_categories
        self._base_mean = np.where(is_guessing, _GUESSING_PRIOR_MEAN, 0)[:, None]
        self._base_precision = np.where(is_guessing, guessing_sd, _WEAK_PRIOR_SD) ** -2

    def compute_curves(self, parameters: Array) -> Curves:
        """Evaluate the response curves at the quadrature nodes."""
        item_parameters = (parameters + self.absent_offset)[..., None]
        probabilities = compute_category_probabilities(
            self._family, item_parameters, QUADRATURE_NODES
        )
        # Unordered intercepts give a negative probability, and so NaN, which rejects the step.
        return Curves(probabilities, np.log(probabilities + _LOG_OFFSET))

    def compute_log_prior(self, parameters: Array, prior_scale: Array) -> float:
        """Return the log prior density of all items, up to a function of `prior_scale`."""
        log_density = self._compute_centered_terms(parameters, prior_scale).log_density
        return float((log_density + self._compute_base_log_prior(parameters)).sum())

    def update(
        self, parameters: Array, prior_scale: Array, curves: Curves, expected_counts: Array
    ) -> tuple[Array, Array]:
        """Return the next parameters and prior scale. `expected_counts` has the shape of `curves`."""
        prior_terms = self._compute_centered_terms(parameters, prior_scale)
        gradient, information = self._compute_derivatives(parameters, curves, expected_counts)
        covariance = np.linalg.inv(information + prior_terms.precision)
        step = np.matvec(covariance, gradient + prior_terms.gradient)
        step = self._constrain_step(step, covariance)
        center = self._prior.compute_center(parameters)
        start = _Candidate(
            parameters, self._compute_base_objective(parameters, curves, expected_counts)
        )
        if isinstance(self._prior, FixedPriors):
            updated = self._search_line(start, step, center, prior_scale, expected_counts)
            return updated.parameters, prior_scale

        # The prior's means move with the items. Their step is halved while the total decreases.
        center_step = self._prior.compute_center_step(step, covariance, prior_terms.precision)
        min_total = _subtract_rounding_error(
            start.base_objective.sum() + prior_terms.log_density.sum()
        )
        for _ in range(_MAX_STEP_HALVINGS):
            induced_step = np.matvec(covariance @ prior_terms.precision, center_step)
            joint_step = step + self._constrain_step(induced_step, covariance)
            updated = self._search_line(
                start, joint_step, center + center_step.T, prior_scale, expected_counts
            )
            log_prior = self._compute_centered_terms(updated.parameters, prior_scale).log_density
            if updated.base_objective.sum() + log_prior.sum() >= min_total:
                break
            center_step /= 2
        return updated.parameters, self._prior.estimate_scale(updated.parameters, covariance)

    def _search_line(
        self, start: _Candidate, step: Array, center: Array, prior_scale: Array, counts: Array
    ) -> _Candidate:
        """Add ``step.T``, halving an item's step while its expected log posterior decreases.

        An item keeps its parameters if no halving succeeds. `step` is modified in place.
        """
        objective = self._compute_objective(start, center, prior_scale)
        min_objective = _subtract_rounding_error(objective)
        for _ in range(_MAX_STEP_HALVINGS):
            parameters = start.parameters + step.T
            base_objective = self._compute_base_objective(
                parameters, self.compute_curves(parameters), counts
            )
            objective = self._compute_objective(
                _Candidate(parameters, base_objective), center, prior_scale
            )
            # The negation also rejects NaN.
            is_rejected = ~(objective >= min_objective)
            if not is_rejected.any():
                break
            step[is_rejected] /= 2
        return _Candidate(
            np.where(is_rejected, start.parameters, parameters),
            np.where(is_rejected, start.base_objective, base_objective),
        )

    def _compute_base_objective(
        self, parameters: Array, curves: Curves, expected_counts: Array
    ) -> Array:
        log_likelihood: Array = np.einsum("kjq,kjq->j", expected_counts, curves.log_probabilities)
        return np.asarray(log_likelihood + self._compute_base_log_prior(parameters))

    def _compute_objective(self, candidate: _Candidate, center: Array, prior_scale: Array) -> Array:
        """Return the (n_items,) expected complete-data log posteriors.

        Items that share a slope must accept or reject a step together, so each gets their total.
        """
        prior_terms = self._prior.compute_terms(candidate.parameters, center, prior_scale)
        objective: Array = candidate.base_objective + prior_terms.log_density
        return self._share_totals(objective) if self._shares_slope else objective

    def standardize_scale(
        self, parameters: Array, prior_scale: Array, means: Array, covariance: Array, weight: float
    ) -> Array:
        """Return `parameters` for abilities of mean 0 and variance 1 (parameter expansion).

        EM converges most slowly in the location and scale of the abilities, so they are set
        directly. `means` and `covariance` describe the average posterior of persons of total
        `weight`. The prior's derivatives keep the posterior mode a fixed point.
        """
        slopes = parameters[SLOPE_INDEX]
        # The derivatives of the parameters with respect to the abilities' location and log scale.
        directions = np.zeros((2, *parameters.shape))
        multipliers = get_slope_multipliers(self._family, self._intercept_rows.stop - 1)
        directions[0, self._intercept_rows] = np.outer(multipliers, slopes)
        directions[1, SLOPE_INDEX] = slopes

        _, gradient, precision = self._compute_centered_terms(parameters, prior_scale)
        derivatives = []
        for direction in directions:
            deviations = (direction - self._prior.compute_center(direction)).T
            first = np.vecdot(gradient, deviations)
            second = np.vecdot(np.matvec(precision, deviations), deviations)
            derivatives += [np.bincount(self._item_factors, each) for each in (first, second)]
        shift_gradient, shift_curvature, scale_gradient, scale_curvature = (
            np.array(derivatives) / weight
        )
        correlations = convert_to_correlations(covariance)
        shifts = (means + correlations @ shift_gradient) / (1 + len(means) * shift_curvature)
        variances = covariance.diagonal() + (means - shifts) ** 2
        variance_changes = variances - 1 + correlations**2 @ scale_gradient
        damping = 1 + len(means) * scale_curvature / 2 + np.abs(scale_gradient).sum()
        scales = np.sqrt(1 + variance_changes / damping)

        updated = parameters + directions[0] * shifts[self._item_factors]
        updated[SLOPE_INDEX] *= scales[self._item_factors]
        return np.asarray(np.where(self.absent_offset < 0, 0, updated))

    def _compute_centered_terms(self, parameters: Array, prior_scale: Array) -> PriorTerms:
        center = self._prior.compute_center(parameters)
        return self._prior.compute_terms(parameters, center, prior_scale)

    def _compute_base_log_prior(self, parameters: Array) -> Array:
        return np.asarray(-0.5 * self._base_precision @ (parameters - self._base_mean) ** 2)

    def _compute_derivatives(
        self, parameters: Array, curves: Curves, expected_counts: Array
    ) -> tuple[Array, Array]:
        """Return each item's gradient and Fisher information, with the base prior's terms.

        The shapes are (n_items, n_parameters) and (n_items, n_parameters, n_parameters).
        """
        item_parameters = (parameters + self.absent_offset)[..., None]
        jacobian = compute_probability_jacobian(
            self._family, item_parameters, QUADRATURE_NODES, curves.probabilities
        )
        scores = jacobian / curves.probabilities.clip(_MIN_PROBABILITY)
        # The subscripts are p for parameters, k for categories, j for items and q for nodes.
        gradient = np.einsum("pkjq,kjq->jp", scores, expected_counts)
        weighted_scores = _reshape_by_item(scores * expected_counts.sum(axis=0))
        information = weighted_scores @ _reshape_by_item(jacobian).mT
        if self._family == "3PL":
            # Fisher information omits the logistic link's curvature, which dominates as guessing
            # tends to 0. Without it, the steps overshoot and oscillate.
            link_curvature = gradient[:, -1] * np.tanh(parameters[-1] / 2)
            information[:, -1, -1] += link_curvature.clip(0)
        gradient -= self._base_precision * (parameters - self._base_mean).T
        return gradient, information + np.diag(self._base_precision)

    def _constrain_step(self, step: Array, covariance: Array) -> Array:
        """Project `step`, in the information metric, onto those that keep shared slopes equal."""
        if not self._shares_slope:
            return step
        slope_steps = step[:, SLOPE_INDEX]
        weights = 1 / covariance[:, SLOPE_INDEX, SLOPE_INDEX]
        shared_steps = self._share_totals(weights * slope_steps) / self._share_totals(weights)
        lagrange_multipliers = (shared_steps - slope_steps) * weights
        return np.asarray(step + covariance[:, SLOPE_INDEX] * lagrange_multipliers[:, None])

    def _share_totals(self, values: Array) -> Array:
        """Replace each of the (n_items,) `values` by the total of its dimension."""
        return np.asarray(np.bincount(self._item_factors, values)[self._item_factors])


def _make_initial_parameters(family: CurveFamily, category_counts: Array) -> Array:
    """Return unit slopes, and intercepts that reproduce `category_counts` at ability 0."""
    if family == "partial_credit":
        intercepts = np.log(category_counts[1:] / category_counts[0])
    else:
        intercepts = logit(1 - category_counts.cumsum(axis=0)[:-1] / category_counts.sum(axis=0))
    n_items = category_counts.shape[1]
    blocks = [np.ones(n_items), np.where(category_counts[1:] > 0, intercepts, 0)]
    if family == "3PL":
        blocks.append(np.full(n_items, _GUESSING_PRIOR_MEAN))
    return np.vstack(blocks)


def _subtract_rounding_error(objective: Array) -> Array:
    return np.asarray(objective - _OBJECTIVE_RTOL * np.abs(objective))


def _reshape_by_item(values: Array) -> Array:
    """Convert (n_parameters, n_categories, n_items, n_nodes) to (n_items, n_parameters, -1)."""
    n_parameters, _, n_items, _ = values.shape
    return values.transpose(2, 0, 1, 3).reshape(n_items, n_parameters, -1)
