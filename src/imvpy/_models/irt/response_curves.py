"""Category response curves of item-response models, and their derivatives.

An item's parameters lie along the first axis: a slope, an intercept for each category after the
lowest and, for 3PL, the log-odds of guessing. An intercept of minus infinity gives probability zero
to a category that the item does not have.
"""

from typing import Literal

import numpy as np
from scipy.special import expit

from imvpy._types import Array

# With two categories, the graded response model is the 2PL model.
type CurveFamily = Literal["graded", "partial_credit", "3PL"]

SLOPE_INDEX = 0
# A 3PL item has one intercept, which this parameter follows.
_GUESSING_INDEX = 2


def compute_category_probabilities(family: CurveFamily, parameters: Array, ability: Array) -> Array:
    """Return (n_categories, ...) probabilities from (n_parameters, ...) parameters.

    `ability` broadcasts against the trailing axes of `parameters`.
    """
    scaled_ability = parameters[SLOPE_INDEX] * ability
    if family == "partial_credit":
        category_logits = [np.zeros_like(scaled_ability)]
        for category, intercept in enumerate(parameters[1:], 1):
            category_logits.append(category * scaled_ability + intercept)
        logits = np.stack(category_logits)
        odds = np.exp(logits - logits.max(axis=0))
        return np.asarray(odds / odds.sum(axis=0))

    # The cumulative probabilities are P(response >= k), for k = 1, ..., n_categories - 1.
    if family == "3PL":
        cumulative = expit(scaled_ability + parameters[1:_GUESSING_INDEX])
        cumulative += expit(parameters[_GUESSING_INDEX]) * (1 - cumulative)
    else:
        cumulative = expit(scaled_ability + parameters[1:])
    return np.concatenate([1 - cumulative[:1], cumulative[:-1] - cumulative[1:], cumulative[-1:]])


def compute_probability_jacobian(
    family: CurveFamily, parameters: Array, ability: Array, probabilities: Array
) -> Array:
    """Return the derivatives of `probabilities`, which are the curves at `parameters`.

    The shapes are (n_parameters, n_items, 1) for `parameters`, (n_nodes,) for `ability`,
    (n_categories, n_items, n_nodes) for `probabilities`, and
    (n_parameters, n_categories, n_items, n_nodes) for the result.
    """
    n_categories = len(probabilities)
    indicators = np.eye(n_categories)[..., None, None]
    if family == "partial_credit":
        intercept_derivatives = probabilities * (indicators[1:] - probabilities[1:, None])
    else:
        cumulative = expit(parameters[SLOPE_INDEX] * ability + parameters[1:n_categories])
        density = cumulative * (1 - cumulative)
        intercept_derivatives = (indicators[1:] - indicators[:-1]) * density[:, None]
    multipliers = get_slope_multipliers(family, n_categories - 1)
    slope_derivatives = np.tensordot(multipliers, intercept_derivatives, 1) * ability
    if family != "3PL":
        return np.concatenate([slope_derivatives[None], intercept_derivatives])

    guessing = expit(parameters[_GUESSING_INDEX])
    guessing_derivatives = (indicators[1] - indicators[0]) * guessing * (1 - cumulative)
    derivatives = np.stack([slope_derivatives, intercept_derivatives[0], guessing_derivatives])
    return np.asarray((1 - guessing) * derivatives)


def get_slope_multipliers(family: CurveFamily, n_intercepts: int) -> Array:
    """Return the (n_intercepts,) factors of ``slope * ability`` in each intercept's logit."""
    if family == "partial_credit":
        return np.arange(1.0, n_intercepts + 1)
    return np.ones(n_intercepts)
