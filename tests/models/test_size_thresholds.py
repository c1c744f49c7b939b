"""Both sides of each size threshold that selects an algorithm give the same result."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from sklearn.model_selection import KFold
from support import index_by_feature, make_unpenalized_logistic

from imvpy import attribute, compare_items, cross_compare
from imvpy._models.builtin import BuiltinModel

N_ROWS = 900
RNG = np.random.default_rng(0)
X, Y = reference.make_feature_data(N_ROWS, 4)
CLASSES = Y + Y * (X[:, 1] + RNG.logistic(size=N_ROWS) > 0)
WEIGHTS = RNG.uniform(0.5, 2, N_ROWS)
FOLDS = list(KFold(3).split(X))
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(
    g=RNG.choice(list("pqrst"), N_ROWS),
    h=pd.Series(RNG.choice(list("klmn"), N_ROWS)).mask(RNG.random(N_ROWS) < 0.1),
    year=RNG.integers(2010, 2021, N_ROWS),
)
FRAME.loc[:20, "g"] = "only in the first fold"
UNLIMITED = 10**12

# Each threshold under `imvpy`, with the values that force its two sides.
LOGISTIC_THRESHOLDS = {
    "_models.matrix.model_matrix._MIN_SPARSE_COLUMNS": (2, UNLIMITED),
    "_models.matrix.model_matrix._MAX_SPARSE_BLOCKS": (1, UNLIMITED),
    "_models.matrix.indicators.MAX_PRODUCT_ENTRIES": (600, UNLIMITED),
    "_models.matrix.linear_operator.MAX_PRODUCT_ENTRIES": (0, UNLIMITED),
    "_models.matrix.linear_operator._MIN_FITS_FOR_PRODUCT_TABLE": (1, UNLIMITED),
    "_models.matrix.orthogonalization._MIN_VARIANCE": (0, 1),
    "_models.matrix.model_matrix._MAX_DENSE_IMPUTED_COLUMNS": (0, UNLIMITED),
    "_models.logistic.conjugate_gradient._MAX_DIRECT_ENTRIES": (0, UNLIMITED),
    "_models.logistic.newton._MAX_DIRECT_UNKNOWNS": (0, UNLIMITED),
    "_models.logistic.mixed_precision._MAX_CONDITION_NUMBER": (0, 1e4),
    "_models.logistic.subset_fitter._MIN_SUBSETS_FOR_WARM_START": (1, UNLIMITED),
    "_models.logistic.subset_fitter._MAX_BATCH_ENTRIES": (1, UNLIMITED),
    "_models.logistic.subset_fitter._SUBSAMPLE_ROWS": (100, UNLIMITED),
    "_models.logistic.regression._MAX_TASK_SUBSETS": (3, UNLIMITED),
    "_models.logistic.regression._MAX_THREADED_ENTRIES": (0, UNLIMITED),
    "_model_selection.parallel._MIN_THREADED_ENTRIES": (1, UNLIMITED),
}
PROBLEMS = {
    "numeric": ("a + b + c", Y),
    "categorical": ("g * a + h", Y),
    "multinomial": ("g + h + a", CLASSES),
    "penalized": (BuiltinModel("logistic", ["g", "h", "a"]), CLASSES),
}


def compute_shapley_values(model, y):
    result = attribute(model, FRAME, y, cv=FOLDS, sample_weight=WEIGHTS, missing="impute")
    return index_by_feature(result)[["imv", "alone", "drop_one"]].to_numpy()


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("threshold", LOGISTIC_THRESHOLDS)
def test_logistic_fits_agree_across_threshold(threshold, problem, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    results = []
    for value in LOGISTIC_THRESHOLDS[threshold]:
        monkeypatch.setattr(f"imvpy.{threshold}", value)
        results.append(compute_shapley_values(*PROBLEMS[problem]))
    assert results[0] == approx(results[1], abs=1e-5)


def test_gram_matrix_in_chunks_matches_sklearn(monkeypatch):
    monkeypatch.setattr("imvpy._models.matrix.linear_operator._MIN_CHUNK_ROWS", 70)
    monkeypatch.setattr("imvpy._models.matrix.linear_operator._CHUNK_ENTRIES", 1)
    expected = reference.predict_out_of_fold(make_unpenalized_logistic, X, Y, FOLDS)[2]
    actual = cross_compare({"m": "a + b + c + d"}, FRAME, Y, cv=FOLDS).predictions["m"]
    assert actual.to_numpy() == approx(expected, abs=1e-6)


@pytest.mark.parametrize("max_preconditioner_entries", [1, UNLIMITED])
@pytest.mark.parametrize("formula", ["year + square + g", "g * year", "g * I(year + 1e4) + a"])
def test_conjugate_gradients_match_direct_solver_on_correlated_columns(
    formula, max_preconditioner_entries, monkeypatch
):
    frame = FRAME.assign(square=FRAME["year"] ** 2)
    expected = attribute(formula, frame, CLASSES, cv=FOLDS).table["drop_one"].to_numpy()
    monkeypatch.setattr("imvpy._models.logistic.newton._MAX_DIRECT_LOGITS", 1)
    monkeypatch.setattr(
        "imvpy._models.logistic.conjugate_gradient._MAX_PRECONDITIONER_ENTRIES",
        max_preconditioner_entries,
    )
    actual = attribute(formula, frame, CLASSES, cv=FOLDS).table["drop_one"].to_numpy()
    assert actual == approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("threshold", "values"),
    [("_MIN_OFFSET", (0, UNLIMITED)), ("_MAX_SPARSE_CANCELLATION", (1, UNLIMITED))],
)
def test_fits_agree_across_centering_threshold(threshold, values, monkeypatch):
    results = []
    for value in values:
        monkeypatch.setattr(f"imvpy._models.formula.centering.{threshold}", value)
        comparison = cross_compare({"m": "g * year"}, FRAME, Y, cv=FOLDS)
        attribution = attribute("g * year", FRAME, Y, cv=FOLDS)
        results.append([*comparison.predictions["m"], *attribution.table["alone"]])
    assert results[0] == approx(results[1], abs=1e-5)


@pytest.mark.parametrize(
    ("threshold", "values"),
    [("_MAX_SPARSE_DENSITY", (0, UNLIMITED)), ("_PREDICTION_BLOCK_ROWS", (70, UNLIMITED))],
)
def test_item_fits_agree_across_threshold(threshold, values, monkeypatch):
    rng = np.random.default_rng(0)
    responses = np.digitize(rng.logistic(size=(150, 6)) + rng.normal(size=(150, 1)), [-1, 1])
    results = []
    for value in values:
        monkeypatch.setattr(f"imvpy._models.irt.item_fit.{threshold}", value)
        result = compare_items(responses, models=["graded"], cv=2)
        results.append(result.predictions.to_numpy())
    assert results[0] == approx(results[1], abs=1e-6)


WIDE_X, WIDE_Y = reference.make_feature_data(400, 10)


@cache
def compute_exact_values():
    return index_by_feature(attribute(make_unpenalized_logistic(), WIDE_X, WIDE_Y))["imv"]


@pytest.mark.parametrize(
    ("threshold", "value"),
    [
        ("surrogates._MAX_COLUMNS", 0),
        ("surrogates._MAX_COLUMNS", UNLIMITED),
        ("surrogates._MAX_CLASSES", 0),
        ("surrogates._MAX_FOLDS", 1),
        ("surrogates._MAX_TEST_ROWS", 100),
        ("surrogates._MAX_TRAINING_ROWS", 100),
        ("gaussian_process._MAX_TRAINING_SUBSETS", 100),
        ("gaussian_process._TUNING_SUBSETS", 50),
        ("gaussian_process._BLOCK_ENTRIES", 5000),
        ("subset_sampling._MAX_UNFITTED_PAIRS", 200),
        ("subset_sampling._MAX_ENUMERATION_RATIO", 1),
    ],
)
def test_sampled_values_stay_within_their_standard_errors(threshold, value, monkeypatch):
    expected = compute_exact_values()
    monkeypatch.setattr(f"imvpy._attribution.{threshold}", value)
    table = index_by_feature(attribute(make_unpenalized_logistic(), WIDE_X, WIDE_Y, budget=300))
    errors = (table["imv"] - expected).abs()
    assert (errors < 4 * table["std_error"]).all()
    assert errors.max() < 0.02 * expected.sum()
