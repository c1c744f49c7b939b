"""Crossed, stratified, censored, aggregated and cross-validated designs."""

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
from scipy.special import expit, logit
from scipy.stats import binom
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import LeaveOneGroupOut

import imvpy
from benchmarks.coverage.generative import (
    NODE_WEIGHTS,
    U_NODES,
    V_NODES,
    Cell,
    compute_binary_imv,
    compute_probabilities,
    draw_events,
    draw_unequal_groups,
    make_recording_logistic,
    score_on_nodes,
    select_predictions,
)
from benchmarks.coverage.population import (
    compute_expected_log_likelihood,
    compute_population_imv,
    compute_true_imv,
)
from benchmarks.coverage.simulation import Case

CENTRE_MEANS = np.array([-0.6, 0, 0.3, 0.8])
WAVE_COUNT = 10
FORECAST_WAVES = (7, 8, 9)
# The number of pseudo-observations that shrink a person's rate towards the overall rate.
PRIOR_ROW_COUNT = 2


def simulate_comparison(rng, cell, u, v, **options):
    """Draw outcomes for the predictors u and v, and return the table of `compare`."""
    probabilities = compute_probabilities(cell, u, v)
    y = draw_events(rng, probabilities.true)
    predictions = select_predictions(cell, probabilities)
    return imvpy.compare(y, predictions, baseline=cell.baseline, **options).table


def compute_weighted_imv(cell, weights, probabilities):
    """Return the true IMV on points that have these weights and `Probabilities`."""
    baseline = select_predictions(cell, probabilities).get("old")
    event_mass = weights * probabilities.true
    nonevent_mass = weights * (1 - probabilities.true)
    return compute_population_imv(event_mass, nonevent_mass, baseline, probabilities.new)


def run_crossed_trial(rng, cell, n_people, n_items):
    """u varies by item and v by person. Against prevalence, v has half its variance from each."""
    person, item = np.indices((n_people, n_items)).reshape(2, -1)
    u = rng.normal(size=n_items)[item]
    v = rng.normal(size=n_people)[person]
    if cell.baseline != "old":
        v = (u + v) / np.sqrt(2)
    return simulate_comparison(rng, cell, u, v, groups=[person, item]), [compute_binary_imv(cell)]


def make_strata(n_strata):
    """Return each stratum's mean of v and its sampling weight."""
    return np.linspace(-1.5, 1.5, n_strata), 1.0 + np.arange(n_strata) % 3


@cache
def compute_survey_imv(cell, n_strata):
    means, weights = make_strata(n_strata)
    u = np.tile(U_NODES, n_strata)
    v = (means[:, None] + 0.5 * V_NODES).ravel()
    point_weights = np.outer(weights, NODE_WEIGHTS).ravel()
    return compute_weighted_imv(cell, point_weights, compute_probabilities(cell, u, v))


def run_survey_trial(rng, cell, n_strata, n_clusters):
    """Strata differ in v and in weight. Clusters explain a fifth of v's residual variance."""
    means, weights = make_strata(n_strata)
    stratum = np.arange(cell.rows) % n_strata
    u, residual = rng.normal(size=(2, cell.rows))
    options = {"strata": stratum, "sample_weight": weights[stratum]}
    if n_clusters:
        cluster = np.arange(cell.rows) // n_strata % n_clusters
        options["groups"] = cluster
        cluster_effect = rng.normal(size=(n_strata, n_clusters))[stratum, cluster]
        residual = np.sqrt(0.2) * cluster_effect + np.sqrt(0.8) * residual
    table = simulate_comparison(rng, cell, u, means[stratum] + 0.5 * residual, **options)
    return table, [compute_survey_imv(cell, n_strata)]


@cache
def compute_random_intercept_imv(cell, intercept_sd):
    conditional = compute_probabilities(cell, U_NODES, V_NODES)
    marginal = expit(logit(conditional.true)[:, None] + intercept_sd * V_NODES) @ NODE_WEIGHTS
    return compute_weighted_imv(cell, NODE_WEIGHTS, conditional._replace(true=marginal))


def run_random_intercept_trial(rng, cell, n_sites, intercept_sd):
    """Each site has a random intercept that both models omit."""
    site = draw_unequal_groups(rng, n_sites, cell.rows)
    true, old, new = compute_probabilities(cell, *rng.normal(size=(2, cell.rows)))
    uniform_draws = rng.random(cell.rows)
    intercepts = intercept_sd * rng.normal(size=n_sites)
    y = uniform_draws < expit(logit(true) + intercepts[site])
    result = imvpy.compare(y, {"old": old, "new": new}, baseline=cell.baseline, groups=site)
    return result.table.tail(1), [compute_random_intercept_imv(cell, intercept_sd)]


def run_censored_trial(rng, cell, censoring_rate):
    """Event and censoring times are exponential. The cell's probability is the risk by time 1."""
    risk, old, new = compute_probabilities(cell, *rng.normal(size=(2, cell.rows)))
    event_time = rng.exponential(-1 / np.log1p(-risk))
    censoring_time = rng.exponential(1 / censoring_rate, cell.rows)
    follow_up = np.minimum(event_time, censoring_time)
    y, weights = imvpy.at_horizon(follow_up, event_time <= censoring_time, 1)
    result = imvpy.compare(
        y, {"old": old, "new": new}, baseline=cell.baseline, sample_weight=weights
    )
    return result.table.tail(1), [compute_binary_imv(cell)]


def run_competing_risk_trial(rng, cell, is_weighted):
    """By time 1, half of those without the event die. An oversampled stratum is censored more."""
    risk, old, new = compute_probabilities(cell, *rng.normal(size=(2, cell.rows)))
    cause = np.where(draw_events(rng, risk), 1, 2)
    event_time = rng.random(cell.rows) * cause
    is_oversampled = (rng.random(cell.rows) < 0.5) & is_weighted
    censoring_time = rng.exponential(np.where(is_oversampled, 1, 2))
    y, weights = imvpy.at_horizon(
        np.minimum(event_time, censoring_time),
        cause * (event_time <= censoring_time),
        1,
        cause=1,
        sample_weight=np.where(is_oversampled, 0.3, 1),
    )
    result = imvpy.compare(
        y, {"old": old, "new": new}, baseline=cell.baseline, sample_weight=weights
    )
    return result.table.tail(1), [compute_binary_imv(cell)]


def run_binomial_trial(rng, cell, is_sampled):
    """Either the rows are sampled, or single trials are, and then are tabulated by row."""
    u, v = rng.normal(size=(2, cell.rows))
    probabilities = compute_probabilities(cell, u, v)
    if is_sampled:
        trials = rng.integers(5, 60, cell.rows)
        options = {"groups": np.arange(cell.rows)}
        true_imv = compute_binary_imv(cell)
    else:
        trials = rng.multinomial(30 * cell.rows, np.full(cell.rows, 1 / cell.rows))
        options = {}
        true_imv = compute_weighted_imv(cell, np.ones(cell.rows), probabilities)
    result = imvpy.compare(
        rng.binomial(trials, probabilities.true),
        select_predictions(cell, probabilities),
        baseline=cell.baseline,
        trials=trials,
        **options,
    )
    return result.table, [true_imv]


def cross_validate_with_noise(rng, cell, n_noise, v_mean=0, **options):
    """Cross-validate on v and `n_noise` noise features. Return y, the result and the fits."""
    X = rng.normal(size=(cell.rows, 1 + n_noise))
    X[:, 0] += v_mean
    y = draw_events(rng, compute_probabilities(cell, 0, X[:, 0]).true).astype(int)
    model, fits = make_recording_logistic(list(range(1 + n_noise)))
    return y, imvpy.cross_compare({"m": model}, X, y, verbose=False, **options), fits


def score_coefficients(cell, coefficients, v_mean=0.0):
    """Return a fit's expected log-likelihood on new rows.

    `coefficients` is (intercept, slope on v, *slopes on noise). The noise terms sum to one normal
    variable, which is integrated over the nodes of u.
    """
    v = V_NODES + v_mean
    noise_sd = np.linalg.norm(coefficients[2:])
    predictions = expit(coefficients[0] + coefficients[1] * v + noise_sd * U_NODES)
    return score_on_nodes(compute_probabilities(cell, 0, v).true, predictions)


def score_constant(cell, probability, v_mean=0.0):
    return score_coefficients(cell, [logit(probability), 0], v_mean)


def run_noise_feature_trial(rng, cell, n_noise):
    _, result, fits = cross_validate_with_noise(rng, cell, n_noise)
    baseline_score = np.mean([score_constant(cell, fit.prevalence) for fit in fits])
    model_score = np.mean([score_coefficients(cell, fit.coefficients) for fit in fits])
    return result.table, [compute_true_imv(baseline_score, model_score)]


def run_out_of_fold_trial(rng, cell, n_noise):
    """Pass out-of-fold predictions to `compare`, which cannot compute the refit variance."""
    fold = np.arange(cell.rows) % 5
    splits = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(5)]
    y, result, fits = cross_validate_with_noise(rng, cell, n_noise, cv=splits)
    baseline_score = score_constant(cell, cell.prevalence)
    model_score = np.mean([score_coefficients(cell, fit.coefficients) for fit in fits])
    table = imvpy.compare(y, result.predictions, folds=fold).table
    return table, [compute_true_imv(baseline_score, model_score)]


def run_leave_one_centre_out_trial(rng, cell):
    centre = np.arange(cell.rows) % len(CENTRE_MEANS)
    _, result, fits = cross_validate_with_noise(
        rng, cell, 2, CENTRE_MEANS[centre], cv=LeaveOneGroupOut(), groups=centre, by=centre
    )
    true_imvs = []
    for fit, v_mean in zip(fits, CENTRE_MEANS, strict=True):
        prevalence = NODE_WEIGHTS @ compute_probabilities(cell, 0, V_NODES + v_mean).true
        baseline_score = score_constant(cell, prevalence, v_mean)
        model_score = score_coefficients(cell, fit.coefficients, v_mean)
        true_imvs.append(compute_true_imv(baseline_score, model_score))
    return result.table, true_imvs


class PersonRateClassifier(ClassifierMixin, BaseEstimator):
    """Predict each person's training event rate, shrunk towards the overall rate."""

    def fit(self, X, y):
        person = X[:, 0]
        event_counts = np.bincount(person, y) + PRIOR_ROW_COUNT * y.mean()
        self.rates_ = event_counts / (np.bincount(person) + PRIOR_ROW_COUNT)
        self.classes_ = np.array([0, 1])
        return self

    def predict_proba(self, X):
        rates = self.rates_[X[:, 0]]
        return np.column_stack([1 - rates, rates])


@cache
def compute_panel_imv(cell, history_lengths):
    """Return the true IMV, averaging over the number of events in a history of each length."""
    true = compute_probabilities(cell, 0, V_NODES).true
    scores = []
    for length in history_lengths:
        event_counts = np.arange(length + 1)
        mass = NODE_WEIGHTS[:, None] * binom.pmf(event_counts, length, true[:, None])
        rates = (event_counts + PRIOR_ROW_COUNT * cell.prevalence) / (length + PRIOR_ROW_COUNT)
        scores.append(compute_expected_log_likelihood(true @ mass, (1 - true) @ mass, rates))
    return compute_true_imv(score_constant(cell, cell.prevalence), np.mean(scores))


def run_panel_trial(rng, cell, n_people, is_forecast):
    """Forecast each of the last three waves, or hold out two waves in each of five folds."""
    person, wave = np.indices((n_people, WAVE_COUNT)).reshape(2, -1)
    uniform_draws = rng.random(len(wave))
    v = rng.normal(size=n_people)[person]
    y = (uniform_draws < compute_probabilities(cell, 0, v).true).astype(int)
    if is_forecast:
        cv = [(np.flatnonzero(wave < t), np.flatnonzero(wave == t)) for t in FORECAST_WAVES]
        history_lengths = FORECAST_WAVES
    else:
        cv = 5
        history_lengths = (8,)
    result = imvpy.cross_compare(
        {"m": PersonRateClassifier()},
        person[:, None],
        y,
        cv=cv,
        groups=person,
        hold_out="rows",
        verbose=False,
    )
    return result.table, [compute_panel_imv(cell, history_lengths)]


def list_cells(n_rows, baselines=("old", "prevalence"), effects=(0.4, 1.2)):
    return [
        Cell("", prevalence, n_rows, effect, baseline)
        for prevalence, effect, baseline in product((0.5, 0.35, 0.12), effects, baselines)
    ]


def generate_cases():
    for cell, n_sites in product(list_cells(3000), (10, 30)):
        design = f"{n_sites} sites with their own intercepts"
        yield Case(design, run_random_intercept_trial, (cell, n_sites, 0.5), 500)
    for cell, n_items in product(list_cells(0), (20, 50)):
        yield Case("People crossed with items", run_crossed_trial, (cell, 150, n_items), 400)
    for cell, (n_strata, n_clusters) in product(list_cells(3600), [(15, 2), (40, 3), (12, 0)]):
        yield Case("Stratified survey", run_survey_trial, (cell, n_strata, n_clusters), 400)
    for cell, censoring_rate in product(list_cells(1000), (0.4, 1.2)):
        yield Case("Censored follow-up", run_censored_trial, (cell, censoring_rate), 500)
    for cell, is_weighted in product(list_cells(1000), (False, True)):
        yield Case("Competing risks", run_competing_risk_trial, (cell, is_weighted), 1000)
    for cell, is_sampled in product(list_cells(60), (False, True)):
        yield Case("Successes out of trials", run_binomial_trial, (cell, is_sampled), 500)

    fitted_cells = list_cells(400, ["prevalence"])
    null_cells = list_cells(400, ["prevalence"], [0.0])
    for settings in product(fitted_cells + null_cells, (0, 10)):
        yield Case("Out-of-fold predictions, with folds=", run_out_of_fold_trial, settings, 400)
    for settings in product(fitted_cells, (20, 50)):
        yield Case("5 folds, 20 or 50 noise features", run_noise_feature_trial, settings, 400)
    for cell in fitted_cells:
        settings = (replace(cell, rows=1200),)
        yield Case("Each centre left out, by centre", run_leave_one_centre_out_trial, settings, 400)
    for settings in product(fitted_cells, (60, 300), (False, True)):
        yield Case('Later waves or other rows, hold_out="rows"', run_panel_trial, settings, 400)
