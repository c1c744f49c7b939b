"""The logistic solver, against scikit-learn's converged fits to one-hot encoded columns."""

import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.special import expit, logit
from sklearn.model_selection import KFold
from support import make_converged_logistic

from imvpy import attribute, cross_compare
from imvpy._attribution.shapley import enumerate_subsets
from imvpy._models.builtin import BuiltinModel
from imvpy._models.logistic.loss import LogisticLoss
from imvpy._models.logistic.subset_fitter import SubsetFitter
from imvpy._models.matrix.linear_operator import MatrixOperator

FORMULAS = ["g + h + x", "g * k + x", "g * x + h", "g + h + k + x + z", "0 + g + z"]
LEVEL_COUNTS = {"g": 5, "h": 4, "k": 2}
UNPENALIZED_C = 1e10
# z is far from standardised, to test the solver's scaling.
Z_MEAN = 1000
Z_STD = 50
TRAIN = np.arange(1000)
TEST = np.arange(1000, 1500)


def make_dataset(seed, n_classes, n_rows=1500):
    """Return `(table, y, weights)`. The columns g, h and k are categorical; x and z are numeric."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {name: rng.integers(n_levels, size=n_rows) for name, n_levels in LEVEL_COUNTS.items()}
    )
    x, z = rng.normal(size=(2, n_rows))
    logits = np.outer(0.5 * x + 0.2 * table["g"], rng.normal(0, 0.3, n_classes))
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    weights = rng.uniform(0.5, 2, n_rows)
    return table.astype(str).assign(x=x, z=Z_MEAN + Z_STD * z), y, weights


def encode_one_hot(table, formula):
    """Encode a sum of columns and of two-way products, with no reference levels."""
    blocks = {name: pd.get_dummies(table[name], dtype=float).to_numpy() for name in LEVEL_COUNTS}
    blocks["x"] = table[["x"]].to_numpy()
    blocks["z"] = (table[["z"]].to_numpy() - Z_MEAN) / Z_STD
    main_effects = []
    interactions = []
    for term in formula.removeprefix("0 + ").split(" + "):
        factors = [blocks[name] for name in term.split(" * ")]
        main_effects += factors
        if len(factors) > 1:
            interactions.append(np.einsum("ri,rj->rij", *factors).reshape(len(table), -1))
    return np.hstack(main_effects + interactions)


def predict_with_sklearn(X, y, splits, weights, C=UNPENALIZED_C):
    """Return out-of-fold probabilities, with only the event's column for two classes."""
    n_classes = y.max() + 1
    probabilities = np.empty((len(y), n_classes))
    for train, test in splits:
        estimator = make_converged_logistic(C=C).fit(X[train], y[train], weights[train])
        probabilities[test] = estimator.predict_proba(X[test])
    if n_classes == 2:
        return probabilities[:, 1:]
    return probabilities


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from(FORMULAS), st.sampled_from([2, 3, 5]), st.booleans())
def test_formula_fit_matches_sklearn(seed, formula, n_classes, is_weighted):
    table, y, weights = make_dataset(seed, n_classes)
    sample_weight = weights
    if not is_weighted:
        sample_weight = None
        weights = np.ones(len(y))
    splits = list(KFold(2).split(table))
    result = cross_compare({"m": formula}, table, y, cv=splits, sample_weight=sample_weight)
    expected = predict_with_sklearn(encode_one_hot(table, formula), y, splits, weights)
    assert result.predictions.to_numpy() == approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "limits",
    [
        pytest.param({"logistic.newton._MAX_DIRECT_LOGITS": 1}, id="block_preconditioner"),
        pytest.param(
            {
                "logistic.newton._MAX_DIRECT_LOGITS": 1,
                "logistic.conjugate_gradient._MAX_PRECONDITIONER_ENTRIES": 1,
                "logistic.subset_fitter._MAX_BATCH_ENTRIES": 1,
            },
            id="jacobi_preconditioner",
        ),
        pytest.param({"logistic.subset_fitter._SUBSAMPLE_ROWS": 150}, id="subsample_start"),
        pytest.param({"matrix.indicators.MAX_PRODUCT_ENTRIES": 20}, id="chunked_gram"),
    ],
)
def test_large_problem_algorithms_match_sklearn(limits, monkeypatch):
    for name, value in limits.items():
        monkeypatch.setattr(f"imvpy._models.{name}", value)
    table, y, weights = make_dataset(1, 4)
    weights /= weights.mean()
    splits = list(KFold(2).split(table))
    models = {"formula": "g + h + x", "ridge": BuiltinModel("logistic", ["g", "h"])}
    predictions = cross_compare(models, table, y, cv=splits, sample_weight=weights).predictions
    for name, formula, C in (("formula", "g + h + x", UNPENALIZED_C), ("ridge", "g + h", 1)):
        expected = predict_with_sklearn(encode_one_hot(table, formula), y, splits, weights, C)
        assert predictions[name].to_numpy() == approx(expected, abs=1e-6)


def test_fit_with_many_classes_matches_sklearn():
    table, y, weights = make_dataset(6, 25, 3000)
    train, test = np.split(np.arange(3000), [2500])
    result = cross_compare({"m": "g + k + x"}, table, y, cv=[(train, test)], sample_weight=weights)
    expected = predict_with_sklearn(encode_one_hot(table, "g + k + x"), y, [(train, test)], weights)
    assert result.predictions.to_numpy() == approx(expected[test], abs=1e-6)


def test_classes_absent_from_category_get_zero_probability():
    table, y, _ = make_dataset(6, 25, 3000)
    train, test = np.split(np.arange(3000), [2500])
    y[(table["g"] == "1") & (y < 5)] = 5
    result = cross_compare({"m": "g"}, table, y, cv=[(train, test)])
    frequencies = pd.crosstab(table["g"][train], y[train], normalize="index")
    expected = frequencies.loc[table["g"][test]].to_numpy()
    assert result.predictions.to_numpy() == approx(expected, abs=1e-6)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_batched_subsets_match_separate_fits(n_classes):
    table, y, _ = make_dataset(2, n_classes, 600)
    terms = ["g", "h", "x"]
    splits = list(KFold(3).split(table))
    baseline = np.concatenate(
        [np.full(len(test), (y[train] == 1).mean()) for train, test in splits]
    )

    def compute_subset_imv(subset):
        if not subset:
            return 0
        X = encode_one_hot(table, " + ".join(terms[index] for index in subset))
        probabilities = predict_with_sklearn(X, y, splits, np.ones(len(y)))
        # Class 1 is the only column for two classes, and the second for three.
        return reference.compute_imv(y == 1, baseline, probabilities[:, n_classes - 2])

    actual = attribute("g + h + x", table, y, cv=splits).table
    if n_classes > 2:
        actual = actual[actual["contrast"] == 1]
    expected = reference.compute_shapley(compute_subset_imv, 3)
    assert actual.set_index("feature")["imv"][terms].tolist() == approx(expected, abs=1e-5)


def test_separated_patterns_leave_other_patterns_at_their_frequencies():
    table, y, _ = make_dataset(3, 2)
    y[(table["g"] == "0") & (table["h"] == "0")] = 0
    y[(table["g"] == "2") & (table["h"] == "1")] = 1
    result = cross_compare({"m": "g * h"}, table, y, cv=[(TRAIN, TEST)])
    frequencies = pd.Series(y[TRAIN]).groupby([table["g"][TRAIN], table["h"][TRAIN]]).mean()
    test_patterns = list(zip(table["g"][TEST], table["h"][TEST], strict=True))
    expected = frequencies[test_patterns].to_numpy()
    assert result.predictions["m"].to_numpy() == approx(expected, abs=1e-8)
    assert "('0', '0'), ('2', '1')" in " ".join(result.notes)


@pytest.mark.parametrize("level", ["0", "3"])
@pytest.mark.parametrize("n_missing", [0, 1])
def test_unseen_category_gets_mean_effect(level, n_missing):
    table, y, _ = make_dataset(4, 2)
    train = np.flatnonzero(table["g"] != level)
    test = np.flatnonzero(table["g"] == level)
    frequencies = pd.Series(y).groupby(table["g"]).transform("mean")[train]
    table.loc[test[:n_missing], "g"] = None
    result = cross_compare({"m": "g"}, table, y, cv=[(train, test)], missing="impute")
    expected = expit(logit(frequencies).mean())
    assert result.predictions["m"].to_numpy() == approx(expected, abs=1e-6)
    assert "unseen in training" in " ".join(result.notes)


@pytest.mark.parametrize("incomplete_columns", ["g", "gh", "hx"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_missing_values_in_indicator_terms_get_training_means(incomplete_columns, n_classes):
    table, y, _ = make_dataset(5, n_classes)
    rng = np.random.default_rng(0)
    blocks = {name: encode_one_hot(table, name) for name in "ghx"}
    for name in incomplete_columns:
        missing_mask = rng.random(len(y)) < 0.2
        table[name] = table[name].mask(missing_mask)
        blocks[name] = np.where(missing_mask[:, None], np.nan, blocks[name])
    X = np.hstack(list(blocks.values()))
    X = np.where(np.isnan(X), np.nanmean(X[TRAIN], axis=0), X)
    result = cross_compare({"m": "g + h + x"}, table, y, cv=[(TRAIN, TEST)], missing="impute")
    expected = predict_with_sklearn(X, y, [(TRAIN, TEST)], np.ones(len(y)))
    assert result.predictions.to_numpy() == approx(expected[TEST], abs=1e-6)
    n_incomplete = table.isna().any(axis=1).sum()
    assert f"missing values in {n_incomplete} rows" in " ".join(result.notes)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([-4.5, 0]), st.sampled_from([0.5, 2]), st.booleans())
def test_float32_solver_matches_float64_optimum(seed, intercept, slope_std, is_weighted):
    n_rows = 800
    rng = np.random.default_rng(seed)
    X = rng.standard_t(4, (n_rows, 3)) + rng.normal(size=(n_rows, 1))
    latent = intercept + X @ rng.normal(0, slope_std, 3) + rng.logistic(size=n_rows)
    y = (latent > 0).astype(int)
    weights = rng.uniform(0.1, 5, n_rows) if is_weighted else None
    subsets = enumerate_subsets(3)[1:]
    matrix = MatrixOperator(np.vstack([np.ones(n_rows), X.T]))
    loss = LogisticLoss(matrix, y, weights, l2_penalty=np.array([0, 1, 1, 1.0]))
    fits = SubsetFitter(loss).fit_subsets(np.insert(subsets, 0, True, axis=1))
    for subset, logits in zip(subsets, matrix.matvec(fits.coef[:, 0]), strict=True):
        estimator = make_converged_logistic(C=1).fit(X[:, subset], y, weights)
        assert expit(logits) == approx(estimator.predict_proba(X[:, subset])[:, 1], abs=1e-6)


def test_zero_numeric_factor_is_not_treated_as_unseen_category():
    table, y, _ = make_dataset(4, 2)
    train = np.flatnonzero(table["g"] != "3")[:-10]
    test = np.setdiff1d(np.arange(len(y)), train)
    table.loc[test[table["g"][test] != "3"], "x"] = 0
    predictions = cross_compare({"m": "0 + g:x"}, table, y, cv=[(train, test)]).predictions["m"]
    assert predictions[table["x"] == 0].tolist() == [0.5] * 10


@pytest.mark.parametrize(("n_columns", "penalty"), [(200, 100), (1500, 1)])
@pytest.mark.parametrize("seed", range(3))
def test_copies_of_one_column_converge_to_its_fit(n_columns, penalty, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1.7, 1.7, 2000)
    y = (rng.logistic(size=len(x)) < 3 * x).astype(int)
    columns = np.vstack([np.ones(len(x)), np.tile(x, (n_columns, 1))])
    loss = LogisticLoss(MatrixOperator(columns), y, None, np.append(0, np.full(n_columns, penalty)))
    coef, _ = SubsetFitter(loss).fit_subsets(np.ones((1, 1 + n_columns), bool))
    # The copies share the coefficient equally, which divides its penalty by their number.
    model = make_converged_logistic(C=n_columns / penalty).fit(x[:, None], y)
    expected = model.predict_proba(x[:, None])[:, 1]
    assert expit(coef[0, 0] @ columns) == approx(expected, abs=5e-6)


@pytest.mark.parametrize("n_rare_rows", [2, 5, 20])
def test_rare_separated_indicator_converges_in_few_iterations(n_rare_rows, monkeypatch):
    monkeypatch.setattr("imvpy._models.logistic.newton._MAX_ITERATIONS", 25)
    table, y, _ = make_dataset(0, 2)
    table["rare"] = (table.index % 1000 < n_rare_rows).astype(int)
    is_rare = table["rare"].to_numpy() == 1
    y = np.where(is_rare, 1, y)
    actual = cross_compare({"m": "x + rare"}, table, y, cv=[(TRAIN, TEST)]).predictions["m"]
    # In the limit, the other rows get the fit that leaves the separated rows out.
    train = TRAIN[~is_rare[TRAIN]]
    model = make_converged_logistic(C=UNPENALIZED_C).fit(table[["x"]].iloc[train], y[train])
    expected = np.where(is_rare, 1, model.predict_proba(table[["x"]])[:, 1])[TEST]
    assert actual.to_numpy() == approx(expected, abs=1e-6)
    assert (1 - actual[is_rare[TEST]]).max() < 1e-9
