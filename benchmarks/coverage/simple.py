"""Independent or grouped rows, with two or three classes, scored as given or cross-validated."""

from functools import cache
from itertools import product

import numpy as np
from scipy.special import expit, softmax
from sklearn.model_selection import RepeatedStratifiedKFold, TimeSeriesSplit

import imvpy
from benchmarks.coverage.generative import (
    NODE_WEIGHTS,
    U_NODES,
    V_NODES,
    Cell,
    compute_binary_imv,
    compute_probabilities,
    draw_classes,
    draw_events,
    draw_predictors,
    draw_seed,
    make_recording_logistic,
    score_on_nodes,
    select_predictions,
)
from benchmarks.coverage.population import (
    compute_population_imv,
    compute_true_imv,
    list_contrast_sides,
)
from benchmarks.coverage.simulation import Case

PREVALENCES = (0.5, 0.48, 0.45, 0.3, 0.1, 0.02)
EFFECTS = (0.0, 0.3, 1.5)


def run_binary_trial(rng, cell):
    u, v, options = draw_predictors(rng, cell)
    probabilities = compute_probabilities(cell, u, v)
    y = draw_events(rng, probabilities.true)
    predictions = select_predictions(cell, probabilities)
    result = imvpy.compare(y, predictions, baseline=cell.baseline, **options)
    return result.table, [compute_binary_imv(cell)]


def compute_class_probabilities(cell, u, v):
    """Return the true probabilities of three classes, with shape (n_rows, 3)."""
    remainder = 1 - cell.prevalence
    class_priors = np.array([cell.prevalence, remainder * 0.6, remainder * 0.4])
    return softmax(np.log(class_priors) + cell.effect * np.column_stack([u, v, 0 * u]), axis=1)


@cache
def compute_contrast_imvs(cell):
    """Return the true IMV over prevalence of each contrast of three classes."""
    probabilities = compute_class_probabilities(cell, U_NODES, V_NODES)
    imvs = []
    for event_classes, nonevent_classes in list_contrast_sides(cell.contrast, n_classes=3):
        event_mass = NODE_WEIGHTS * probabilities[:, event_classes].sum(axis=1)
        nonevent_mass = NODE_WEIGHTS * probabilities[:, nonevent_classes].sum(axis=1)
        predictions = event_mass / (event_mass + nonevent_mass)
        imvs.append(compute_population_imv(event_mass, nonevent_mass, None, predictions))
    return imvs


def run_multiclass_trial(rng, cell):
    u, v, options = draw_predictors(rng, cell)
    probabilities = compute_class_probabilities(cell, u, v)
    y = draw_classes(rng, probabilities)
    result = imvpy.compare(
        y, {"new": probabilities}, classes=[0, 1, 2], contrast=cell.contrast, **options
    )
    return result.table, compute_contrast_imvs(cell)


def make_splitter(name, seed):
    splitters = {
        "5": 5,
        "2": 2,
        "5x3": RepeatedStratifiedKFold(n_splits=5, n_repeats=3, random_state=seed),
        "time": TimeSeriesSplit(4),
    }
    return splitters[name]


def predict_on_nodes(fit):
    """Return the predictions, at the quadrature nodes, of a fit on u or on u and v."""
    slopes = fit.coefficients[1:]
    predictors = np.array([U_NODES, V_NODES])[: len(slopes)]
    return expit(fit.coefficients[0] + slopes @ predictors)


def run_cross_validation_trial(rng, cell):
    """Cross-validate. The estimand is the IMV, on new rows, of the fitted models."""
    u, v, options = draw_predictors(rng, cell)
    y = draw_events(rng, compute_probabilities(cell, u, v).true).astype(int)
    old_model, old_fits = make_recording_logistic([0])
    new_model, new_fits = make_recording_logistic([0, 1])
    models = {"old": old_model, "new": new_model}
    if cell.baseline != "old":
        del models["old"]
    seed = draw_seed(rng)
    result = imvpy.cross_compare(
        models,
        np.column_stack([u, v]),
        y,
        cv=make_splitter(cell.cv, seed),
        random_state=seed,
        baseline=cell.baseline,
        verbose=False,
        **options,
    )

    if cell.baseline == "old":
        baseline_predictions = [predict_on_nodes(fit) for fit in old_fits]
    else:
        baseline_predictions = [np.full(len(U_NODES), fit.prevalence) for fit in new_fits]
    true = compute_probabilities(cell, U_NODES, V_NODES).true
    baseline_score = np.mean([score_on_nodes(true, p) for p in baseline_predictions])
    model_score = np.mean([score_on_nodes(true, predict_on_nodes(fit)) for fit in new_fits])
    return result.table, [compute_true_imv(baseline_score, model_score)]


def make_case(cell):
    if cell.cv:
        return Case(cell.design, run_cross_validation_trial, (cell,), 400)
    if cell.contrast:
        return Case(cell.design, run_multiclass_trial, (cell,), 1000)
    return Case(cell.design, run_binary_trial, (cell,), 1000)


def generate_grid(
    design, row_counts, prevalences=PREVALENCES, baselines=("old", "prevalence"), **options
):
    for settings in product(prevalences, row_counts, EFFECTS, baselines):
        yield make_case(Cell(design, *settings, **options))


def generate_cases():
    row_counts = (200, 5000)
    four_prevalences = (0.5, 0.45, 0.1, 0.02)
    two_prevalences = (0.45, 0.1)
    yield from generate_grid("Against a model", row_counts, baselines=["old"])
    yield from generate_grid("Against prevalence", row_counts, baselines=["prevalence"])
    yield from generate_grid("Weights", row_counts, four_prevalences, weights=True)
    for groups in (10, 30, 100):
        yield from generate_grid(f"{groups} equal groups", (3000,), four_prevalences, groups=groups)
        yield from generate_grid(
            f"{groups} unequal groups", (1000,), four_prevalences, groups=groups, unequal=True
        )
    for contrast in ("one_vs_rest", "pairwise", "threshold"):
        yield from generate_grid(
            "Three classes", (300,), (0.5, 0.1), ["prevalence"], contrast=contrast
        )
    yield from generate_grid("5 folds", (200, 2000), four_prevalences, cv="5")
    yield from generate_grid("5 folds, weights", (1000,), two_prevalences, cv="5", weights=True)
    yield from generate_grid("5 folds, 30 groups", (1000,), four_prevalences, cv="5", groups=30)
    yield from generate_grid("5 folds, 3 repeats", (500,), two_prevalences, cv="5x3")
    yield from generate_grid("2 folds", (1000,), two_prevalences, cv="2")
    yield from generate_grid("Time-series splits", (1000,), two_prevalences, cv="time")
