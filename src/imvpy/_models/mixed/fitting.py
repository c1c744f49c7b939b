"""Minimise the Laplace approximation, and return the estimates by term."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import minimize

from imvpy._models.mixed.laplace import FixedDesign, LaplaceObjective
from imvpy._models.mixed.structure import EffectStructure, RandomDesign
from imvpy._types import Array

_MAX_SCORING_STEPS = 10
# L-BFGS restarts with a new preconditioner after this many iterations.
_ITERATIONS_PER_RUN = 60
_MAX_RUNS = 10
_N_CORRECTION_PAIRS = 30
# Preconditioned gradients approximate the distance to the optimum in standard errors. L-BFGS stops
# at the first tolerance. If rounding error stops it earlier, the second one applies.
_GRADIENT_TOLERANCE = 1e-4
_CONVERGENCE_TOLERANCE = 1e-2
# Separation makes the information singular.
_MIN_INFORMATION = 1e-3
_RELATIVE_DAMPING = 1e-12
_RELATIVE_OBJECTIVE_ERROR = 100 * np.finfo(np.float64).eps


class TermEstimates(NamedTuple):
    """The estimates for one random term."""

    # (n_groups, n_columns) the conditional modes of the groups' coefficients.
    modes: Array
    # (n_columns, n_columns) the Cholesky factor of their covariance.
    cholesky_factor: Array


class MixedFit(NamedTuple):
    coef: Array
    terms: list[TermEstimates]
    converged: bool


def fit_mixed_model(fixed: FixedDesign, designs: Sequence[RandomDesign]) -> MixedFit:
    """Fit by maximum likelihood. Each design's columns should be about orthonormal."""
    structure = EffectStructure(designs)
    objective = LaplaceObjective(fixed, structure)
    parameters = _take_scoring_steps(objective, objective.make_initial_parameters())
    converged = False
    for _ in range(_MAX_RUNS):
        parameters, converged = _run_lbfgs(objective, parameters)
        if converged:
            break

    objective.evaluate_parameters(parameters)
    coef, cholesky_factor = objective.split_parameters(parameters)
    row_modes = cholesky_factor @ objective.effects[structure.effect_index]
    terms = []
    for index, design in enumerate(designs):
        is_term = structure.column_terms == index
        modes = np.empty((design.n_groups, design.n_columns))
        modes[design.group_index] = row_modes[is_term].T
        terms.append(TermEstimates(modes, cholesky_factor[np.ix_(is_term, is_term)]))
    return MixedFit(coef, terms, converged and objective.has_reached_mode)


def _make_preconditioner(objective: LaplaceObjective, parameters: Array) -> Array:
    """Return a square root of the inverse information at `parameters`."""
    objective.evaluate_parameters(parameters)
    information = objective.estimate_information()
    damping = _MIN_INFORMATION + _RELATIVE_DAMPING * np.diag(information)
    factor = np.linalg.cholesky(information + np.diag(damping), upper=True)
    return np.asarray(solve_triangular(factor, np.eye(len(factor))))


def _take_scoring_steps(objective: LaplaceObjective, parameters: Array) -> Array:
    """Approach the optimum by Fisher scoring, until a step is small or does not descend."""
    value, gradient = objective.evaluate_parameters(parameters)
    for _ in range(_MAX_SCORING_STEPS):
        preconditioner = _make_preconditioner(objective, parameters)
        scaled_gradient = gradient @ preconditioner
        if np.abs(scaled_gradient).max() < 1:
            break
        candidate = parameters - preconditioner @ scaled_gradient
        candidate_value, gradient = objective.evaluate_parameters(candidate)
        if not candidate_value < value:
            break
        parameters = candidate
        value = candidate_value
    return parameters


def _run_lbfgs(objective: LaplaceObjective, start: Array) -> tuple[Array, bool]:
    """Run preconditioned L-BFGS from `start`. Return (parameters, converged)."""
    preconditioner = _make_preconditioner(objective, start)

    def evaluate_step(step: Array) -> tuple[float, Array]:
        value, gradient = objective.evaluate_parameters(start + preconditioner @ step)
        return value, gradient @ preconditioner

    options = {
        "maxiter": _ITERATIONS_PER_RUN,
        "maxcor": _N_CORRECTION_PAIRS,
        "gtol": _GRADIENT_TOLERANCE,
        "ftol": 0,
    }
    result = minimize(
        evaluate_step, np.zeros(len(start)), jac=True, method="L-BFGS-B", options=options
    )
    # Large counts make the objective so large that its rounding error hides a small descent.
    tolerance = max(_CONVERGENCE_TOLERANCE, np.sqrt(_RELATIVE_OBJECTIVE_ERROR * result.fun))
    converged = result.nit < _ITERATIONS_PER_RUN and np.abs(result.jac).max() < tolerance
    return start + preconditioner @ result.x, bool(converged)
