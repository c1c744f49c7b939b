"""Formulas with hundreds of levels or columns, against scikit-learn's fits to dense matrices."""

import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from support import make_converged_logistic

from imvpy import InputError, cross_compare

N_TRAIN = 6000
N_ROWS = N_TRAIN + 400
SPLITS = [(np.arange(N_TRAIN), np.arange(N_TRAIN, N_ROWS))]


def make_table(n_levels, n_rows=N_ROWS):
    """Return crossed factors c and e, a factor that c is nested in, and numbers x and z."""
    rng = np.random.default_rng(0)
    c = np.arange(n_rows) % n_levels
    x, z = rng.normal(size=(2, n_rows))
    factors = pd.DataFrame({"c": c, "e": rng.permutation(c), "outer": c // 2}).astype(str)
    y = (rng.logistic(size=n_rows) < 0.3 * x + 0.3 * np.sin(c)).astype(int)
    return factors.assign(x=x, z=z), y


def encode_imputed(column):
    """Return a number or all of a factor's indicators, with the training mean where missing."""
    values = column.to_frame()
    if column.dtype.kind != "f":
        values = pd.get_dummies(column, dtype=float).mask(column.isna())
    return values.fillna(values[:N_TRAIN].mean()).to_numpy()


def predict_held_out(formula, table, y):
    result = cross_compare({"m": formula}, table, y, cv=SPLITS, missing="impute")
    return result.predictions["m"].to_numpy()


def predict_with_sklearn(X, y):
    estimator = make_converged_logistic(C=1e8).fit(X[:N_TRAIN], y[:N_TRAIN])
    return estimator.predict_proba(X[N_TRAIN:])[:, 1]


@pytest.mark.parametrize("missing_share", [0, 0.1])
@pytest.mark.parametrize(
    "terms", [["x", "c"], ["x", "c", "x:c"], ["x", "c", "e"], ["c", "x:c", "z:c"]], ids="+".join
)
def test_many_levels_match_sklearn(terms, missing_share, monkeypatch):
    monkeypatch.setattr("imvpy._models.logistic.conjugate_gradient._MAX_DIRECT_ENTRIES", 1000)
    table, y = make_table(70)
    is_missing = np.random.default_rng(1).random((N_ROWS, 2)) < missing_share
    table[["x", "c"]] = table[["x", "c"]].mask(is_missing)
    blocks = []
    for term in terms:
        *numbers, last = [encode_imputed(table[name]) for name in term.split(":")]
        blocks.append(last * np.prod(numbers, axis=0))
    expected = predict_with_sklearn(np.hstack(blocks), y)
    assert predict_held_out(" + ".join(terms), table, y) == approx(expected, abs=2e-6)


@pytest.mark.parametrize("has_missing", [False, True])
def test_basis_by_level_matches_its_separate_columns(has_missing):
    table, y = make_table(20)
    powers = np.column_stack([table["x"], table["x"] ** 2])
    if has_missing:
        table["c"] = table["c"].mask(table.index % 11 == 0)
    levels = encode_imputed(table["c"])
    X = np.hstack([levels, levels * powers[:, :1], levels * powers[:, 1:]])
    actual = predict_held_out("poly(x, 2) * c", table, y)
    assert actual == approx(predict_with_sklearn(X, y), abs=2e-6)


@pytest.mark.parametrize("difference_scale", [1, 1e-2, 3e-4])
def test_many_columns_resolve_a_signal_between_near_duplicates(difference_scale):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N_ROWS, 260))
    y = (rng.logistic(size=N_ROWS) < X[:, 0] + 0.1 * X[:, 1]).astype(int)
    # The same span, in which each odd column differs little from the one before it.
    correlated = X.copy()
    scales = np.geomspace(difference_scale, 1, 130)
    correlated[:, 1::2] = X[:, ::2] + scales * X[:, 1::2]
    table = pd.DataFrame(correlated).add_prefix("x")
    actual = predict_held_out(" + ".join(table), table, y)
    assert actual == approx(predict_with_sklearn(X, y), abs=2e-6)


@pytest.mark.parametrize("formula", ["x * c", "x + c + e"])
def test_imputed_levels_stay_sparse(formula):
    table, y = make_table(1000, 20_000)
    table["c"] = table["c"].mask(table.index % 21 == 0)
    splits = [np.split(np.arange(20_000), [19_000])]
    fit_formula = partial(cross_compare, {"m": formula}, table, y, cv=splits, missing="impute")
    # The first call imports modules.
    fit_formula()
    tracemalloc.start()
    fit_formula()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # One dense term would take 160 MB, and its Hessian 32 MB.
    assert peak_bytes < 25e6


@pytest.mark.parametrize(
    "term",
    [
        "bs(x, df=6000)",
        "bs(x, 6000)",
        "bs(x, degree=6000)",
        "bs(x, knots=np.linspace(-1, 1, 6000))",
        "cr(x, df=6000)",
        "ns(x, 6000)",
        "ns(x, df=1e9)",
        "poly(x, 6000)",
        "hashed(c, levels=6000)",
        "bs(x, df=100) * c",
    ],
)
def test_basis_past_the_column_limit_is_refused(term):
    table, y = make_table(70)
    with pytest.raises(InputError, match=r"model columns"):
        cross_compare({"m": term}, table, y)


@pytest.mark.parametrize(
    ("formula", "advised_formula"),
    [("x + bs(z, df=5) + (1 | e)", "x + z + (1 | e)"), ("x + z + I(x + z + 1e-5 * z**2)", "x + z")],
)
def test_dense_factorization_past_its_limit_is_refused(formula, advised_formula, monkeypatch):
    table, y = make_table(20)
    expected = predict_held_out(advised_formula, table, y)
    monkeypatch.setattr("imvpy._models.matrix.size_limits._MAX_DENSE_PRODUCTS", 5 * N_ROWS)
    with pytest.raises(InputError, match="rows x columns squared"):
        predict_held_out(formula, table, y)
    assert predict_held_out(advised_formula, table, y) == approx(expected)


@pytest.mark.parametrize("formula", ["x + c", "x + c + (1 | e)"])
def test_sparse_term_counts_as_one_stored_column(formula, monkeypatch):
    table, y = make_table(70)
    expected = predict_held_out(formula, table, y)
    monkeypatch.setattr("imvpy._models.matrix.size_limits._MAX_MATRIX_ENTRIES", 3 * N_ROWS)
    assert predict_held_out(formula, table, y) == approx(expected)
    with pytest.raises(InputError, match="rows x stored columns"):
        predict_held_out(formula.replace("c", "C(c, contr.sum)"), table, y)


def test_expanding_a_sparse_term_is_refused_until_its_categories_are_merged(monkeypatch):
    table, y = make_table(70)
    # Nearly collinear slopes by level are expanded to dense columns.
    table["z"] = table["x"] + 1e-6 * table["z"]
    merged = table.assign(c=(table["c"].astype(int) % 20).astype(str))
    formula = "(x + z) * c"
    expected = predict_held_out(formula, merged, y)
    monkeypatch.setattr("imvpy._models.matrix.size_limits._MAX_MATRIX_ENTRIES", 100 * N_ROWS)
    with pytest.raises(InputError, match="Merge categories"):
        predict_held_out(formula, table, y)
    assert predict_held_out(formula, merged, y) == approx(expected)
