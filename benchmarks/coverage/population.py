"""True IMVs of a population, computed without imvpy.

A population is a set of points, such as quadrature nodes or the rows of a table. `event_mass` and
`nonevent_mass`, each of shape (n_points,), give the mass of the two outcomes at each point.
"""

from itertools import combinations

import numpy as np
from scipy.optimize import brentq
from scipy.special import xlogy

EPSILON = 1e-9
ROUNDING_TOLERANCE = 1e-12


def invert_entropy(log_likelihood):
    """Return the weight w >= 0.5 of the coin with this mean log-likelihood."""
    if log_likelihood <= -np.log(2):
        return 0.5
    return brentq(lambda w: xlogy(w, w) + xlogy(1 - w, 1 - w) - log_likelihood, 0.5, 1, xtol=1e-14)


def compute_expected_log_likelihood(event_mass, nonevent_mass, probabilities):
    """Return the population's mean log-likelihood under a constant or (n_points,) prediction."""
    clipped = np.clip(probabilities, EPSILON, 1 - EPSILON)
    clipped = np.broadcast_to(clipped, np.shape(event_mass))
    total = event_mass @ np.log(clipped) + nonevent_mass @ np.log1p(-clipped)
    return total / (event_mass.sum() + nonevent_mass.sum())


def compute_true_imv(baseline_log_likelihood, model_log_likelihood):
    if abs(model_log_likelihood - baseline_log_likelihood) < ROUNDING_TOLERANCE:
        return 0.0
    return invert_entropy(model_log_likelihood) / invert_entropy(baseline_log_likelihood) - 1


def compute_population_imv(event_mass, nonevent_mass, baseline, model):
    """Return the IMV of `model` over `baseline`, which is the prevalence if None."""
    if baseline is None:
        baseline = event_mass.sum() / (event_mass.sum() + nonevent_mass.sum())
    return compute_true_imv(
        compute_expected_log_likelihood(event_mass, nonevent_mass, baseline),
        compute_expected_log_likelihood(event_mass, nonevent_mass, model),
    )


def list_contrast_sides(contrast, n_classes):
    """Return (event classes, nonevent classes) for each binary contrast, in imvpy's order."""
    classes = list(range(n_classes))
    if contrast == "one_vs_rest":
        return [([k], classes[:k] + classes[k + 1 :]) for k in classes]
    if contrast == "pairwise":
        return [([j], [k]) for j, k in combinations(classes, 2)]
    return [(classes[:k], classes[k:]) for k in classes[1:]]
