"""Scalar entropy inversion with SciPy: the ``brentq`` and ``lbfgsb`` backends.

`score` and `edge` are defined in `imvpy._core.entropy`.
"""

import math
from typing import Final

lazy from scipy import optimize

from imvpy._core.entropy import (
    CHANCE_TOLERANCE,
    LOG2,
    MAX_WEIGHT,
    bound_edge,
    compute_entropy_deficit,
    is_far_below_chance,
    warn_below_chance,
)
from imvpy._types import Array

# Widens the bracket by more than the rounding error of its endpoints.
_BRACKET_MARGIN: Final = 1e-14
_BRENTQ_TOLERANCE: Final = 1e-15
# Below this edge, the square root of the entropy deficit is replaced by its first-order expansion.
_MAX_LINEARIZED_EDGE: Final = 1e-6


def solve_weight(
    score: float,
    subject: str,
    method: str,
    tolerance: float,
    initial_weight: float = 0.5,
    lower: float = 0.5,
    upper: float = MAX_WEIGHT,
    chance_tolerance: float = CHANCE_TOLERANCE,
) -> float:
    """Return the coin weight of one excess log-likelihood, clipped to [lower, upper].

    If `score` is more than `chance_tolerance` below chance, warn about `subject` and return NaN.
    Only ``method="lbfgsb"`` uses `tolerance` and `initial_weight`.
    """
    if score <= 0:
        if is_far_below_chance(score, chance_tolerance):
            warn_below_chance(f"{subject} is {-score:.3g} nats under the floor of 0.5")
            return math.nan
        return lower
    max_edge = 2 * upper - 1
    if score >= compute_entropy_deficit(max_edge, math):
        return upper
    if method == "brentq":
        edge = _solve_edge_brentq(score, max_edge)
    else:
        edge = _solve_edge_lbfgsb(score, max_edge, 2 * initial_weight - 1, tolerance)
    return max(lower, 0.5 + 0.5 * edge)


def _solve_edge_brentq(score: float, max_edge: float) -> float:
    """Find the edge by Brent's method, between analytic lower and upper bounds."""
    lower_edge = max(0.0, math.sqrt(score / LOG2) - _BRACKET_MARGIN)
    upper_edge = min(max_edge, bound_edge(score, math) + _BRACKET_MARGIN)
    root: float = optimize.brentq(
        lambda edge: compute_entropy_deficit(edge, math) - score,
        lower_edge,
        upper_edge,
        xtol=_BRENTQ_TOLERANCE,
    )
    return root


def _solve_edge_lbfgsb(
    score: float, max_edge: float, initial_edge: float, tolerance: float
) -> float:
    """Find the edge by minimizing a squared residual with L-BFGS-B."""
    # The square root of the entropy deficit is nearly linear in the edge. The deficit itself is
    # flat at chance, where a gradient method would stall.
    sqrt_score = math.sqrt(score)

    def compute_loss_and_gradient(parameters: Array) -> tuple[float, list[float]]:
        edge = float(parameters[0])
        if edge < _MAX_LINEARIZED_EDGE:
            sqrt_deficit = edge / math.sqrt(2)
            derivative = 1 / math.sqrt(2)
        else:
            sqrt_deficit = math.sqrt(compute_entropy_deficit(edge, math))
            derivative = math.atanh(edge) / (2 * sqrt_deficit)
        residual = sqrt_deficit - sqrt_score
        return residual**2, [2 * residual * derivative]

    result = optimize.minimize(
        compute_loss_and_gradient,
        [min(max(initial_edge, 0.0), max_edge)],
        jac=True,
        method="L-BFGS-B",
        bounds=[(0.0, max_edge)],
        options={"ftol": 0.0, "gtol": tolerance},
    )
    return float(result.x[0])
