"""The data-generating process that the simulated designs share.

The true log-odds are `intercept + BASELINE_SLOPE * u + effect * v`, for independent standard normal
predictors u and v. The baseline model, "old", uses u alone. Against prevalence, u has no effect.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin

from benchmarks.coverage.population import compute_expected_log_likelihood, compute_true_imv

BASELINE_SLOPE = 0.5
# The slope on v of two equally misspecified models, where v has no effect.
SPURIOUS_SLOPE = 0.3
# The fraction of the variance of u and v that the rows of a group have in common.
INTRACLASS_CORRELATION = 0.5
NEWTON_ITERATIONS = 8

# Gauss-Hermite quadrature over (u, v), flattened to shape (n_nodes,).
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(40)
U_NODES = np.tile(_NODES, len(_NODES))
V_NODES = np.repeat(_NODES, len(_NODES))
NODE_WEIGHTS = np.outer(_WEIGHTS, _WEIGHTS).ravel() / _WEIGHTS.sum() ** 2


@dataclass(frozen=True)
class Cell:
    """Simulation settings. The repr seeds the cell, so renaming a field changes the results."""

    design: str
    prevalence: float
    rows: int
    effect: float
    baseline: str = "old"
    weights: bool = False
    groups: int = 0
    unequal: bool = False
    contrast: str | None = None
    cv: str | None = None


class Probabilities(NamedTuple):
    """The event's true probability, and its predictions by the two models, each (n_rows,)."""

    true: np.ndarray
    old: np.ndarray
    new: np.ndarray


class RecordedFit(NamedTuple):
    """A fit's coefficients, with the intercept first, and the prevalence in its training rows."""

    coefficients: np.ndarray
    prevalence: float


@cache
def solve_intercept(prevalence, u_slope, v_slope):
    """Return the intercept that gives this marginal prevalence."""

    def compute_residual(intercept):
        return NODE_WEIGHTS @ expit(intercept + u_slope * U_NODES + v_slope * V_NODES) - prevalence

    return brentq(compute_residual, -20, 20)


def compute_probabilities(cell, u, v):
    u_slope = 0.0
    if cell.baseline == "old":
        u_slope = BASELINE_SLOPE
    logits_without_v = solve_intercept(cell.prevalence, u_slope, cell.effect) + u_slope * u
    true = expit(logits_without_v + cell.effect * v)
    if cell.effect:
        old = expit(solve_intercept(cell.prevalence, u_slope, 0.0) + u_slope * u)
        return Probabilities(true, old, true)
    if u_slope:
        # A true IMV of zero between different models, which have opposite spurious slopes.
        old = expit(logits_without_v + SPURIOUS_SLOPE * v)
        new = expit(logits_without_v - SPURIOUS_SLOPE * v)
        return Probabilities(true, old, new)
    return Probabilities(true, true, true)


def select_predictions(cell, probabilities):
    """Return the models to pass to `compare`. "old" is included only if it is the baseline."""
    if cell.baseline == "old":
        return {"old": probabilities.old, "new": probabilities.new}
    return {"new": probabilities.new}


def score_on_nodes(true_probabilities, predictions):
    """Return the expected log-likelihood of predictions at the quadrature nodes."""
    return compute_expected_log_likelihood(
        NODE_WEIGHTS * true_probabilities, NODE_WEIGHTS * (1 - true_probabilities), predictions
    )


@cache
def compute_binary_imv(cell):
    """Return the true IMV of the cell's "new" model over its baseline."""
    true, old, new = compute_probabilities(cell, U_NODES, V_NODES)
    return compute_true_imv(score_on_nodes(true, old), score_on_nodes(true, new))


def draw_unequal_groups(rng, n_groups, n_rows):
    """Return (n_rows,) group labels. Group sizes are lognormal, and no group is empty."""
    sizes = rng.lognormal(0, 0.8, n_groups)
    remaining = rng.choice(n_groups, n_rows - n_groups, p=sizes / sizes.sum())
    return np.append(np.arange(n_groups), remaining)


def draw_predictors(rng, cell):
    """Return u and v, each (n_rows,), and the options that describe the sampling design."""
    predictors = rng.normal(size=(2, cell.rows))
    options = {}
    if cell.groups:
        if cell.unequal:
            groups = draw_unequal_groups(rng, cell.groups, cell.rows)
        else:
            groups = np.arange(cell.rows) % cell.groups
        group_effects = rng.normal(size=(2, cell.groups))[:, groups]
        predictors = (
            np.sqrt(INTRACLASS_CORRELATION) * group_effects
            + np.sqrt(1 - INTRACLASS_CORRELATION) * predictors
        )
        options["groups"] = groups
    if cell.weights:
        options["sample_weight"] = rng.lognormal(0, 0.7, cell.rows)
    u, v = predictors
    return u, v, options


def draw_events(rng, probabilities):
    """Return a Bernoulli outcome, as booleans, for each probability."""
    return rng.random(probabilities.shape) < probabilities


def draw_classes(rng, probabilities):
    """Return a class index for each row of (n_rows, n_classes) probabilities."""
    thresholds = probabilities.cumsum(axis=1)[:, :-1]
    return (thresholds < rng.random((len(probabilities), 1))).sum(axis=1)


def draw_seed(rng):
    return int(rng.integers(2**31))


class RecordingLogistic(ClassifierMixin, BaseEstimator):
    """A fast ridge logistic regression on `columns`, which calls `on_fit` with a `RecordedFit`."""

    def __init__(self, columns, on_fit):
        self.columns = columns
        self.on_fit = on_fit

    def fit(self, X, y, sample_weight=None):
        weights = np.ones(len(y))
        if sample_weight is not None:
            weights = sample_weight / sample_weight.mean()
        model_matrix = np.column_stack([np.ones(len(y)), X[:, self.columns]])
        penalty = np.diag([0.0] + [1.0] * len(self.columns))
        coefficients = np.zeros(model_matrix.shape[1])
        for _ in range(NEWTON_ITERATIONS):
            p = expit(model_matrix @ coefficients)
            hessian = (model_matrix.T * (weights * p * (1 - p))) @ model_matrix + penalty
            gradient = model_matrix.T @ (weights * (y - p)) - penalty @ coefficients
            coefficients += np.linalg.solve(hessian, gradient)
        self.coefficients_ = coefficients
        self.classes_ = np.array([0, 1])
        self.on_fit(RecordedFit(coefficients, weights @ y / weights.sum()))
        return self

    def predict_proba(self, X):
        p = expit(self.coefficients_[0] + X[:, self.columns] @ self.coefficients_[1:])
        return np.column_stack([1 - p, p])


def make_recording_logistic(columns):
    """Return an estimator, and the list to which it and its clones append their fits."""
    fits = []
    return RecordingLogistic(columns, lambda fit: fits.append(fit)), fits
