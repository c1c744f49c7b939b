"""Binary entropy and its vectorized inverse, which converts a likelihood to a coin weight.

A geometric mean likelihood ``a`` is represented by its excess log-likelihood ``log(2a)``, in nats
above chance, called `score` for short. The inverse has infinite slope at chance, so that point must
be exactly zero and not a rounded ``-log 2``. For the same reason, the solvers represent a coin of
weight ``w`` by its `edge`, ``2w - 1``.

Array functions are elementwise unless they state shapes.
"""

import math
import os
import warnings
from types import ModuleType
from typing import Any, Final

import numpy as np

from imvpy._types import Array

LOG2: Final = math.log(2)
MAX_WEIGHT: Final = 1 - 1e-12
# A score up to this many nats below chance is given the weight 0.5. A lower one has no weight.
CHANCE_TOLERANCE: Final = 0.5

_MAX_EDGE: Final = 2 * MAX_WEIGHT - 1
# Positive, so that the derivative in Newton's method is nonzero.
_MIN_SCORE: Final = 1e-300
_NEWTON_STEPS: Final = 4
_PACKAGE_PATH_PREFIX: Final = os.path.dirname(os.path.dirname(__file__)) + os.sep


class BelowChanceLikelihoodWarning(UserWarning):
    """Predictions are so much worse than a fair coin that their IMV is NaN."""


def compute_entropy_deficit[T: (float, Array)](edge: T, math_module: ModuleType = np) -> T:
    """Return ``log 2 - H(w)``, the excess log-likelihood of a calibrated coin with this edge.

    For a float, pass `math` as `math_module`.
    """
    deficit: T = 0.5 * (
        (1 + edge) * math_module.log1p(edge) + (1 - edge) * math_module.log1p(-edge)
    )
    return deficit


def bound_edge[T: (float, Array)](score: T, math_module: ModuleType = np) -> T:
    """Bound the edge from above, by Topsoe's inequality ``H <= (4pq) ** (1 / log 4)`` bits."""
    log_entropy_bits = math_module.log1p(-score / LOG2)
    upper_bound: T = math_module.sqrt(-math_module.expm1(2 * LOG2 * log_entropy_bits))
    return upper_bound


_MAX_SCORE: Final = compute_entropy_deficit(_MAX_EDGE, math)


def invert_entropy(scores: Array) -> Array:
    """Return the coin weight of each excess log-likelihood, clipped to [0.5, MAX_WEIGHT]."""
    clipped_scores = scores.clip(_MIN_SCORE, _MAX_SCORE)
    edge: Array = bound_edge(clipped_scores).clip(0, _MAX_EDGE)
    # The entropy deficit is convex in the edge, so Newton's method converges monotonically from
    # an upper bound. The residual and the derivative are both doubled.
    for _ in range(_NEWTON_STEPS):
        log_one_plus_edge = np.log1p(edge)
        log_one_minus_edge = np.log1p(-edge)
        derivative = log_one_plus_edge - log_one_minus_edge
        residual = log_one_plus_edge + log_one_minus_edge + edge * derivative - 2 * clipped_scores
        edge = edge - residual / derivative
    return 0.5 + 0.5 * edge


def compute_inverse_entropy_derivative(scores: Array) -> Array:
    """Return the derivative of `invert_entropy` at `scores`, which must be positive."""
    derivative: Array = 0.5 / np.arctanh(2 * invert_entropy(scores) - 1)
    return derivative


def is_far_below_chance(scores: float | Array, tolerance: float = CHANCE_TOLERANCE) -> Any:
    """Return whether each score is too low for a coin weight, even the boundary value 0.5."""
    return scores < -tolerance


def compute_coin_weights(scores: Array) -> Array:
    """Return the coin weight of each score: 0.5 slightly below chance, and NaN far below it."""
    return np.where(is_far_below_chance(scores), np.nan, invert_entropy(scores))


def compute_prevalence_weights(prevalence: Array) -> Array:
    """Return the coin weight of a constant prediction equal to the scored rows' prevalence."""
    weights: Array = np.maximum(prevalence, 1 - prevalence).clip(0.5, MAX_WEIGHT)
    return weights


def compute_prevalence_scores(prevalence: Array) -> Array:
    """Return the excess log-likelihood of a constant prediction equal to the prevalence."""
    edge = 2 * compute_prevalence_weights(prevalence) - 1
    scores: Array = compute_entropy_deficit(edge)
    return scores


def compute_relative_gain[T: (float, Array)](baseline_weight: T, enhanced_weight: T) -> T:
    """Return the IMV of two coin weights."""
    imv: T = (enhanced_weight - baseline_weight) / baseline_weight
    return imv


def compute_imv(baseline_scores: Array, enhanced_scores: Array) -> Array:
    """Return the IMV of each pair of excess log-likelihoods, with broadcasting."""
    if baseline_scores.shape == enhanced_scores.shape:
        # On small arrays, one solver call costs little more than half as much as two.
        stacked_scores = np.array([baseline_scores, enhanced_scores])
        baseline_weights, enhanced_weights = compute_coin_weights(stacked_scores)
    else:
        baseline_weights = compute_coin_weights(baseline_scores)
        enhanced_weights = compute_coin_weights(enhanced_scores)
    imv: Array = compute_relative_gain(baseline_weights, enhanced_weights)
    return imv


def compute_imv_matrix(scores: Array) -> Array:
    """Return the IMV of every model over every other.

    `scores` has shape (..., n_models). The result has shape (..., n_models, n_models), with the
    enhanced model in rows and the baseline in columns.
    """
    weights = compute_coin_weights(scores)
    return compute_relative_gain(weights[..., None, :], weights[..., :, None])


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the first caller outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_PATH_PREFIX,))


def warn_below_chance(subject: str) -> None:
    """Warn that `subject` has no IMV, and give the remedy."""
    warn_caller(
        f"{subject}: too far below chance for an equivalent coin, so the result is NaN. Check that "
        "the probabilities are of the right event, and calibrate or regularise an overconfident "
        "model.",
        BelowChanceLikelihoodWarning,
    )
