"""Joint inference: rankings, subgroup differences, overall scores and Shapley values."""

from collections import defaultdict
from functools import cache
from itertools import product
from math import comb
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit, softmax

import imvpy
from benchmarks.coverage.generative import (
    NODE_WEIGHTS,
    U_NODES,
    V_NODES,
    Cell,
    Probabilities,
    RecordingLogistic,
    compute_binary_imv,
    compute_probabilities,
    draw_classes,
    draw_events,
    draw_predictors,
    draw_seed,
    select_predictions,
)
from benchmarks.coverage.population import (
    compute_expected_log_likelihood,
    compute_population_imv,
    compute_true_imv,
    list_contrast_sides,
)
from benchmarks.coverage.real_data import load_refit_population
from benchmarks.coverage.simulation import Case

BASELINES = ("old", "prevalence")
UNEQUAL_GROUPS = {"groups": 40, "unequal": True}
UNWEIGHTED_SAMPLING = ({}, UNEQUAL_GROUPS)
ALL_SAMPLING = ({}, {"weights": True}, UNEQUAL_GROUPS)


class FeaturePopulation(NamedTuple):
    """Points with features, (n_points, n_features), and each outcome's mass, (n_points,)."""

    X: np.ndarray
    event_mass: np.ndarray
    nonevent_mass: np.ndarray

    def score_predictions(self, predictions):
        return compute_expected_log_likelihood(self.event_mass, self.nonevent_mass, predictions)


def encode_test_as_interval(is_rejected):
    """Return an interval that covers the true value, 0, only if a true null was not rejected."""
    limit = float(is_rejected)
    return pd.DataFrame({"imv": [0.0], "ci_low": limit, "ci_high": limit}), [0]


def run_ranking_trial(rng, cell, n_models):
    """Use the least favourable case: equally good models with independent errors."""
    u, v, options = draw_predictors(rng, cell)
    true = compute_probabilities(cell, u, v).true
    y = draw_events(rng, true)
    noise = rng.normal(size=(n_models, cell.rows))
    if cell.cv:
        # The columns are exchangeable, so the fitting procedures are equally good.
        features = pd.DataFrame(v[:, None] + noise.T).add_prefix("x")
        formulas = {name: name for name in features}
        result = imvpy.cross_compare(formulas, features, y, verbose=False, **options)
    else:
        predictions = expit(logit(true) + 0.5 * noise)
        result = imvpy.compare(y, dict(enumerate(predictions)), **options)
    is_retained = result.ranking().sort_values("model")["among_best"].iloc[0]
    return encode_test_as_interval(not is_retained)


def compare_subgroups(rng, cell, effects):
    """Return a comparison with a subgroup for each effect, and the subgroups' true IMVs.

    Groups span the subgroups, as in a panel.
    """
    u, v, options = draw_predictors(rng, cell)
    subgroup = rng.integers(len(effects), size=cell.rows)
    stacked = np.empty((len(Probabilities._fields), cell.rows))
    true_imvs = []
    for index, effect in enumerate(effects):
        subgroup_cell = Cell("", cell.prevalence, 0, effect, cell.baseline)
        mask = subgroup == index
        stacked[:, mask] = compute_probabilities(subgroup_cell, u[mask], v[mask])
        true_imvs.append(compute_binary_imv(subgroup_cell))
    probabilities = Probabilities(*stacked)
    y = draw_events(rng, probabilities.true)
    predictions = select_predictions(cell, probabilities)
    return imvpy.compare(y, predictions, baseline=cell.baseline, by=subgroup, **options), true_imvs


def run_difference_trial(rng, cell, second_effect):
    result, (first_imv, second_imv) = compare_subgroups(rng, cell, [cell.effect, second_effect])
    return result.differences().rename(columns={"difference": "imv"}), [second_imv - first_imv]


def run_subgroup_mean_trial(rng, cell, n_subgroups):
    result, true_imvs = compare_subgroups(
        rng, cell, cell.effect * np.resize([0.5, 1, 1.5], n_subgroups)
    )
    means = result.across_subgroups().filter(like="mean_")
    return means.rename(columns=lambda name: name.removeprefix("mean_")), [np.mean(true_imvs)]


def run_heterogeneity_trial(rng, cell, n_subgroups):
    result, _ = compare_subgroups(rng, cell, [cell.effect] * n_subgroups)
    return encode_test_as_interval(result.across_subgroups()["p_heterogeneity"].item() < 0.05)


def compute_class_probabilities(class_priors, effect, u, v):
    """Return (n_rows, n_classes) probabilities. Each class has its own direction in (u, v)."""
    angles = np.linspace(0, 1.5 * np.pi, len(class_priors))
    projections = np.outer(u, np.cos(angles)) + np.outer(v, np.sin(angles))
    return softmax(np.log(class_priors) + effect * projections, axis=1)


@cache
def compute_overall_imv(class_priors, effect, contrast, baseline_name):
    """Return the mean of the contrasts' true IMVs, with the weights of docs/metric.md."""
    true = compute_class_probabilities(class_priors, effect, U_NODES, V_NODES)
    old = compute_class_probabilities(class_priors, effect / 2, U_NODES, V_NODES)
    imvs = []
    weights = []
    for event_classes, nonevent_classes in list_contrast_sides(contrast, len(class_priors)):
        event = true[:, event_classes].sum(axis=1)
        nonevent = true[:, nonevent_classes].sum(axis=1)
        baseline = None
        if baseline_name == "old":
            old_event = old[:, event_classes].sum(axis=1)
            baseline = old_event / (old_event + old[:, nonevent_classes].sum(axis=1))
        model = event / (event + nonevent)
        imvs.append(
            compute_population_imv(NODE_WEIGHTS * event, NODE_WEIGHTS * nonevent, baseline, model)
        )

        weight = NODE_WEIGHTS @ event
        if contrast != "one_vs_rest":
            weight *= NODE_WEIGHTS @ nonevent
        if contrast == "threshold":
            weight *= NODE_WEIGHTS @ (true[:, event_classes[-1]] + true[:, nonevent_classes[0]])
        weights.append(weight)
    return np.average(imvs, weights=weights)


def run_overall_trial(rng, cell, class_priors):
    u, v, options = draw_predictors(rng, cell)
    true = compute_class_probabilities(class_priors, cell.effect, u, v)
    y = draw_classes(rng, true)
    predictions = {}
    if cell.baseline == "old":
        predictions["old"] = compute_class_probabilities(class_priors, cell.effect / 2, u, v)
    predictions["new"] = true
    result = imvpy.compare(
        y,
        predictions,
        baseline=cell.baseline,
        contrast=cell.contrast,
        classes=range(len(class_priors)),
        **options,
    )
    true_imv = compute_overall_imv(class_priors, cell.effect, cell.contrast, cell.baseline)
    return result.overall, [true_imv]


def compute_shapley_value(subset_values, feature, n_features):
    """Return an exact Shapley value, from a mapping of each frozenset of features to its value."""
    shapley_value = 0
    for subset, value in subset_values.items():
        if feature not in subset:
            contribution = subset_values[subset | {feature}] - value
            shapley_value += contribution / n_features / comb(n_features - 1, len(subset))
    return shapley_value


def attribute_sample(rng, X, y, population, **options):
    """Return the table of `attribute`, and the fitted models' Shapley values on `population`."""
    n_features = X.shape[1]
    subset_scores = defaultdict(list)
    baseline_scores = []

    def make_model(columns):
        def record_fit(fit):
            logits = fit.coefficients[0] + population.X[:, columns] @ fit.coefficients[1:]
            subset_scores[frozenset(columns)].append(population.score_predictions(expit(logits)))
            if len(columns) == n_features:
                baseline_scores.append(population.score_predictions(fit.prevalence))

        return RecordingLogistic(list(range(len(columns))), record_fit)

    result = imvpy.attribute(
        make_model, X, y, random_state=draw_seed(rng), verbose=False, **options
    )
    subset_values = {frozenset(): 0}
    for subset, scores in subset_scores.items():
        subset_values[subset] = compute_true_imv(np.mean(baseline_scores), np.mean(scores))
    true_values = [
        compute_shapley_value(subset_values, feature, n_features) for feature in range(n_features)
    ]
    return result.table.sort_values("feature"), true_values


@cache
def make_trivariate_quadrature():
    """Return Gauss-Hermite nodes, (n_nodes, 3), and weights for three standard normal variables."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(12)
    grid = np.array(list(product(nodes, repeat=3)))
    grid_weights = np.prod(list(product(weights / weights.sum(), repeat=3)), axis=1)
    return grid, grid_weights


def run_simulated_shapley_trial(rng, cell):
    """Attribute to a weak feature, a strong feature and a noise feature."""
    u, v, options = draw_predictors(rng, cell)
    y = draw_events(rng, compute_probabilities(cell, u, v).true).astype(int)
    X = np.column_stack([u, v, rng.normal(size=cell.rows)])
    nodes, weights = make_trivariate_quadrature()
    true = compute_probabilities(cell, nodes[:, 0], nodes[:, 1]).true
    population = FeaturePopulation(nodes, weights * true, weights * (1 - true))
    return attribute_sample(rng, X, y, population, **options)


def run_real_shapley_trial(rng, dataset_name, n_rows):
    X, y = load_refit_population(dataset_name)
    rows = rng.integers(len(y), size=n_rows)
    return attribute_sample(rng, X[rows, :3], y[rows], FeaturePopulation(X[:, :3], y, 1 - y))


def generate_ranking_cases():
    design = "Ranking keeps a best model"
    for n_models, sampling in product((2, 5, 30), ALL_SAMPLING):
        cell = Cell("", 0.3, 800, 1.0, **sampling)
        yield Case(design, run_ranking_trial, (cell, n_models), 2000)
    for n_models, sampling in product((2, 8), UNWEIGHTED_SAMPLING):
        cell = Cell("", 0.3, 500, 1.0, cv="5", **sampling)
        yield Case(design, run_ranking_trial, (cell, n_models), 400)


def generate_subgroup_cases():
    for prevalence, baseline, sampling in product((0.5, 0.3, 0.1), BASELINES, ALL_SAMPLING):
        cell = Cell("", prevalence, 3000, 1.0, baseline, **sampling)
        for effect in (1.0, 0.5):
            yield Case("Differences between subgroups", run_difference_trial, (cell, effect), 500)
        for n_subgroups in (3, 12):
            yield Case("Test of heterogeneity", run_heterogeneity_trial, (cell, n_subgroups), 500)


def generate_subgroup_mean_cases():
    for prevalence, baseline, (n_subgroups, n_rows, n_groups) in product(
        (0.5, 0.35, 0.12), BASELINES, [(5, 2000, 0), (30, 9000, 300)]
    ):
        cell = Cell("", prevalence, n_rows, 1.1, baseline, groups=n_groups)
        yield Case("Mean over subgroups", run_subgroup_mean_trial, (cell, n_subgroups), 400)


def generate_overall_cases():
    for class_priors, effect, contrast, baseline, sampling in product(
        [(0.5, 0.3, 0.2), (0.1, 0.2, 0.4, 0.2, 0.1), (0.125,) * 8],
        (0.4, 1.2),
        ("one_vs_rest", "pairwise", "threshold"),
        BASELINES,
        UNWEIGHTED_SAMPLING,
    ):
        cell = Cell("", 0, 1000, effect, baseline, contrast=contrast, **sampling)
        yield Case("Overall scores", run_overall_trial, (cell, class_priors), 300)


def generate_shapley_cases():
    for prevalence, sampling in product((0.5, 0.45, 0.3, 0.1), UNWEIGHTED_SAMPLING):
        cell = Cell("", prevalence, 600, 1.0, **sampling)
        yield Case("Shapley values", run_simulated_shapley_trial, (cell,), 300)
    for dataset_name in ("credit", "votes"):
        yield Case("Shapley values", run_real_shapley_trial, (dataset_name, 600), 300)


def generate_cases():
    yield from generate_ranking_cases()
    yield from generate_subgroup_cases()
    yield from generate_subgroup_mean_cases()
    yield from generate_overall_cases()
    yield from generate_shapley_cases()
