"""Held-out item responses. The estimand is the IMV of the fitted items on new people."""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

import imvpy
from benchmarks.coverage.generative import draw_events, draw_seed
from benchmarks.coverage.population import EPSILON, compute_true_imv
from benchmarks.coverage.simulation import Case

ABILITY_GRID = np.linspace(-5, 5, 31)
FOLD_COUNT = 5


@cache
def make_item_parameters(n_items, log_slope_sd):
    """Return the true slopes and intercepts, each (n_items,)."""
    rng = np.random.default_rng(n_items)
    slopes = rng.lognormal(0, log_slope_sd, n_items)
    intercepts = 0.3 + rng.normal(size=n_items)
    return slopes, intercepts


def draw_responses(rng, n_people, n_items, log_slope_sd):
    """Return the true 2PL probabilities and 0/1 responses, each (n_people, n_items)."""
    slopes, intercepts = make_item_parameters(n_items, log_slope_sd)
    probabilities = expit(slopes * rng.normal(size=(n_people, 1)) + intercepts)
    return probabilities, draw_events(rng, probabilities).astype(float)


def predict_responses(model, train, responses, observed_mask):
    """Fit `model` to `train`, and predict new people by averaging over their posteriors.

    `responses`, `observed_mask` and the result have shape (n_people, n_items).
    """
    fitted = imvpy.ItemResponse(model).fit(train, train["resp"])
    slopes, intercepts = fitted.items_.sort_index().T.to_numpy()
    curves = expit(np.outer(ABILITY_GRID, slopes) + intercepts).T.clip(1e-12, 1 - 1e-12)
    correct = responses * observed_mask
    incorrect = (1 - responses) * observed_mask
    log_likelihood = correct @ np.log(curves) + incorrect @ np.log1p(-curves)
    posterior = softmax(log_likelihood - ABILITY_GRID**2 / 2, axis=1)
    return posterior @ curves.T


def score_on_new_people(rng, train, n_people, n_items, log_slope_sd):
    """Return the expected log-likelihoods of item means, Rasch and 2PL, fitted to `train`."""
    true, responses = draw_responses(rng, n_people, n_items, log_slope_sd)
    test_mask = rng.random(true.shape).argsort(axis=1) < n_items // FOLD_COUNT
    predictions = [np.broadcast_to(train.groupby("item")["resp"].mean(), true.shape)]
    for model in ("Rasch", "2PL"):
        predictions.append(predict_responses(model, train, responses, ~test_mask))
    scores = []
    for prediction in predictions:
        p = prediction[test_mask].clip(EPSILON, 1 - EPSILON)
        scores.append(np.mean(true[test_mask] * np.log(p) + (1 - true[test_mask]) * np.log1p(-p)))
    return scores


def run_item_response_trial(rng, n_people, n_items, log_slope_sd):
    person, item = np.indices((n_people, n_items)).reshape(2, -1)
    _, responses = draw_responses(rng, n_people, n_items, log_slope_sd)
    data = pd.DataFrame({"id": person, "item": item, "resp": responses.ravel()})
    result = imvpy.compare_items(data, random_state=draw_seed(rng), verbose=False)
    folds = result.folds.to_numpy()
    fold_scores = [
        score_on_new_people(rng, data[folds != fold], 4 * n_people, n_items, log_slope_sd)
        for fold in range(1, FOLD_COUNT + 1)
    ]
    item_means_score, rasch_score, two_parameter_score = np.mean(fold_scores, axis=0)
    true_imvs = [
        compute_true_imv(item_means_score, rasch_score),
        compute_true_imv(rasch_score, two_parameter_score),
    ]
    return result.table.tail(2), true_imvs


def generate_cases():
    for settings in product((200, 800), (10, 25), (0.0, 0.4)):
        yield Case("Item responses, held out", run_item_response_trial, settings, 300)
