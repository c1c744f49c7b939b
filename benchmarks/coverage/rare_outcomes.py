"""Case-control samples, very rare outcomes, extreme predictions and many classes."""

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
from scipy.special import ndtri, softmax

import imvpy
from benchmarks.coverage.generative import (
    Cell,
    compute_probabilities,
    select_predictions,
)
from benchmarks.coverage.population import compute_population_imv, compute_true_imv
from benchmarks.coverage.simulation import Case

POPULATION_SIZE = 400_000
N_CLASS_POPULATION_DRAWS = 100_000


@cache
def make_population(cell):
    """Return the `Probabilities` of a large, fixed set of rows, and their true IMV.

    Quadrature is too coarse for the steep curves of these cells.
    """
    u, v = np.random.default_rng(0).normal(size=(2, POPULATION_SIZE))
    probabilities = compute_probabilities(cell, u, v)
    baseline = select_predictions(cell, probabilities).get("old")
    true = probabilities.true
    return probabilities, compute_population_imv(true, 1 - true, baseline, probabilities.new)


def compare_rows(cell, rows, y, **options):
    probabilities, true_imv = make_population(replace(cell, rows=0))
    predictions = {name: p[rows] for name, p in select_predictions(cell, probabilities).items()}
    return imvpy.compare(y, predictions, baseline=cell.baseline, **options).table, [true_imv]


def run_population_trial(rng, cell):
    rows = rng.integers(POPULATION_SIZE, size=cell.rows)
    true = make_population(replace(cell, rows=0))[0].true
    return compare_rows(cell, rows, rng.random(cell.rows) < true[rows])


@cache
def compute_outcome_distributions(cell):
    """Return the cumulative mass over the population of the events, and of the nonevents."""
    true = make_population(cell)[0].true
    return true.cumsum(), (1 - true).cumsum()


def run_case_control_trial(rng, cell, case_fraction):
    """Sample each row's outcome at `case_fraction`, and weight back to the population."""
    events, nonevents = compute_outcome_distributions(replace(cell, rows=0))
    y = rng.random(cell.rows) < case_fraction
    quantiles = rng.random(cell.rows)
    event_rows = np.searchsorted(events, quantiles * events[-1])
    nonevent_rows = np.searchsorted(nonevents, quantiles * nonevents[-1])
    weights = np.where(y, events[-1] / case_fraction, nonevents[-1] / (1 - case_fraction))
    return compare_rows(cell, np.where(y, event_rows, nonevent_rows), y, sample_weight=weights)


def predict_classes(rng, y, n_classes, signal):
    """Return the logits, (n_rows, n_classes), of a calibrated model of equally likely classes."""
    noise = rng.standard_normal((len(y), n_classes), np.float32)
    noise[np.arange(len(y)), y] += signal
    return signal * noise


@cache
def compute_class_score(n_classes, signal, contrast):
    """Return the mean log-likelihood in one contrast. By symmetry, all contrasts have the same."""
    rng = np.random.default_rng(0)
    n_rows = min(N_CLASS_POPULATION_DRAWS * 10, N_CLASS_POPULATION_DRAWS * 400 // n_classes)
    logits = predict_classes(rng, np.zeros(n_rows, int), n_classes, signal).astype(float)
    # The true class's logit causes nearly all of the Monte Carlo error, which would exceed the
    # standard error of the largest cell. So it is set to evenly spaced quantiles.
    logits[:, 0] = signal * (signal + ndtri((np.arange(n_rows) + 0.5) / n_rows))
    if contrast == "pairwise":
        return -np.logaddexp(0, logits[:, 1:] - logits[:, :1]).mean()
    probabilities = softmax(logits, axis=1)
    event_sum = np.log(probabilities[:, 0]).sum()
    return (event_sum + np.log1p(-probabilities[:, 1:]).sum()) / probabilities.size


def run_many_class_trial(rng, n_classes, rows_per_class, contrast, baseline):
    """The two models see independent signals, so neither is nested in the other."""
    y = rng.integers(n_classes, size=n_classes * rows_per_class)
    signals = {"new": 1.5}
    prevalence = 0.5 if contrast == "pairwise" else 1 / n_classes
    baseline_score = prevalence * np.log(prevalence) + (1 - prevalence) * np.log1p(-prevalence)
    if baseline == "old":
        signals["old"] = 1.0
        baseline_score = compute_class_score(n_classes, signals["old"], contrast)
    logits = {name: predict_classes(rng, y, n_classes, signal) for name, signal in signals.items()}
    result = imvpy.compare(
        y, logits, logits=True, baseline=baseline, contrast=contrast, classes=range(n_classes)
    )
    model_score = compute_class_score(n_classes, signals["new"], contrast)
    return result.overall, [compute_true_imv(baseline_score, model_score)]


def generate_many_class_cases():
    design = "Overall scores, 50 to 1,000 classes"
    for rows_per_class, baseline in product((10, 100), ("prevalence", "old")):
        for contrast in ("one_vs_rest", "pairwise"):
            yield Case(design, run_many_class_trial, (50, rows_per_class, contrast, baseline), 300)
    for baseline in ("prevalence", "old"):
        yield Case(design, run_many_class_trial, (100, 10, "pairwise", baseline), 200)
        yield Case(design, run_many_class_trial, (200, 10, "one_vs_rest", baseline), 200)
    yield Case(design, run_many_class_trial, (1000, 10, "one_vs_rest", "prevalence"), 100)
    yield Case(design, run_many_class_trial, (1000, 100, "one_vs_rest", "prevalence"), 25)


def generate_cases():
    baselines = ("old", "prevalence")
    for settings in product((0.026, 0.007), (200, 1000), (0.6, 1.3), baselines):
        yield Case("Case-control weights", run_case_control_trial, (Cell("", *settings), 0.5), 1000)
    for (prevalence, n_rows), effect in product([(0.002, 10_000), (0.0005, 40_000)], (1.0, 2.5)):
        cell = Cell("", prevalence, n_rows, effect)
        yield Case("Rare outcomes, against a model", run_population_trial, (cell,), 500)
    for settings in product((0.4, 0.08), (300, 3000), (4.0, 8.0), baselines):
        design = "Calibrated, extreme predictions"
        yield Case(design, run_population_trial, (Cell("", *settings),), 1000)
    yield from generate_many_class_cases()
