"""Folds that are fitted together give the fits that they would give alone."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from sklearn.model_selection import KFold, TimeSeriesSplit

from imvpy import cross_compare
from imvpy._models.logistic.regression import LogisticModel

FORMULAS = [
    "x + g",
    "x * g + h",
    "g:h",
    "x + offset(z)",
    "x + I(2 * x)",
    "C(g, [[1], [2], [4], [8]]) + z",
]


def make_table(seed, n_rows, rare_share):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n_rows))
    g = np.where(rng.random(n_rows) < rare_share, "rare", rng.choice(list("abc"), n_rows))
    g[0] = "rare"
    table = pd.DataFrame({"x": x, "z": z, "g": g, "h": rng.choice(list("pq"), n_rows)})
    return table.assign(
        y=(rng.logistic(size=n_rows) < x).astype(int), w=rng.integers(4, size=n_rows)
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10**6),
    formula=st.sampled_from(FORMULAS),
    rare_share=st.sampled_from([0, 0.01, 0.25]),
    options=st.sampled_from(
        [{}, {"sample_weight": "w"}, {"frequency_weight": "w"}, {"cv": TimeSeriesSplit(3)}]
    ),
)
def test_batched_folds_match_separate_fits(seed, formula, rare_share, options):
    table = make_table(seed, 400, rare_share)
    actual = cross_compare({"m": formula}, table, "y", **options)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("imvpy._models.logistic.fold_batch._MAX_BATCH_ENTRIES", 0)
        expected = cross_compare({"m": formula}, table, "y", **options)
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions, rtol=0, atol=1e-6)
    assert actual.notes == expected.notes


@pytest.mark.parametrize("max_expanded_products", [0, 10**12])
def test_regular_folds_are_not_fitted_separately(max_expanded_products, monkeypatch):
    monkeypatch.setattr(
        "imvpy._models.matrix.model_matrix._MAX_EXPANDED_PRODUCTS", max_expanded_products
    )
    monkeypatch.setattr(LogisticModel, "fit_predict", None)
    table = make_table(0, 400, 0.25)
    predictions = cross_compare({"m": "g"}, table, "y", cv=KFold(4)).predictions["m"]
    # A saturated model predicts each level's frequency.
    frequencies = table[100:].groupby("g")["y"].mean()
    assert predictions[:100].tolist() == approx(frequencies[table["g"][:100]].tolist(), abs=1e-6)


def test_held_out_outcomes_do_not_affect_their_predictions():
    table = make_table(0, 400, 0.25)
    flipped = table.assign(y=table["y"].mask(table.index < 100, 1 - table["y"]))
    original, changed = (
        cross_compare({"m": "x * g"}, rows, "y", cv=KFold(4)).predictions["m"][:100].tolist()
        for rows in (table, flipped)
    )
    assert changed == approx(original, abs=1e-13)


@pytest.mark.parametrize(
    "formula", ["I(x**2) + C(g)", "I(x - x.mean()):h", "bs(x, df=4) + g", "I(x > np.median(x))"]
)
def test_each_level_of_fit_by_has_its_own_factors(formula):
    table = make_table(0, 900, 0.25).assign(site=np.arange(900) % 3)
    table["x"] += table["site"]
    table = table[(table["site"] != 1) | (table["g"] != "a")]
    predictions = cross_compare({"m": formula}, table, "y", fit_by="site").predictions["m"]
    for _, rows in table.groupby("site"):
        expected = cross_compare({"m": formula}, rows, "y").predictions["m"]
        assert predictions[rows.index].tolist() == approx(expected.tolist(), abs=1e-12)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10**6),
    formula=st.sampled_from([*FORMULAS, "x + I(x**2) + x:g", "x + level"]),
    rare_share=st.sampled_from([0, 0.01, 0.25]),
    x_offset=st.sampled_from([0, 1e6]),
    options=st.sampled_from([{}, {"sample_weight": "w"}, {"frequency_weight": "w"}]),
)
def test_shared_matrix_matches_separate_encodings(seed, formula, rare_share, x_offset, options):
    table = make_table(seed, 900, rare_share).assign(level=np.arange(900) % 3)
    table["x"] += x_offset * table["level"]
    actual = cross_compare({"m": formula}, table, "y", fit_by="level", **options)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("imvpy._models.logistic.formula_spec._MAX_SUBSET_ROWS", 0)
        expected = cross_compare({"m": formula}, table, "y", fit_by="level", **options)
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions, rtol=0, atol=1e-6)
    assert actual.notes == expected.notes


def test_regular_levels_are_not_encoded_separately(monkeypatch):
    monkeypatch.setattr(LogisticModel, "__init__", None)
    table = make_table(0, 800, 0.25).assign(level=np.arange(800) // 400)
    result = cross_compare({"m": "g"}, table, "y", cv=KFold(4), fit_by="level")
    frequencies = table[500:].groupby("g")["y"].mean()
    expected = frequencies[table["g"][400:500]].tolist()
    assert result.predictions["m"][400:500].tolist() == approx(expected, abs=1e-6)


def test_workers_fit_copies_of_which_only_one_is_separated():
    table = make_table(0, 300, 0.25)
    separated = table.assign(g=table["g"].mask(table["y"].eq(0) & table["g"].eq("rare"), "a"))
    copies = pd.concat([table.assign(copy=1), separated.assign(copy=2)], ignore_index=True)
    serial, parallel = (
        cross_compare({"m": "x + g"}, copies, "y", imputations="copy", n_jobs=n_jobs)
        for n_jobs in (None, 2)
    )
    pd.testing.assert_frame_equal(parallel.predictions, serial.predictions)
    assert "separation" in str(parallel)


@pytest.mark.parametrize("formula", ["x + g", "g + offset(z)", "x + large"])
@pytest.mark.parametrize("max_expanded_products", [0, 10**12])
def test_repeated_rows_match_separate_fits(formula, max_expanded_products, monkeypatch):
    table = make_table(0, 600, 0.25).round()
    # This column swamps x in a row's hash.
    table["large"] = 1e20 * (table["z"] + 10)
    monkeypatch.setattr(
        "imvpy._models.matrix.model_matrix._MAX_EXPANDED_PRODUCTS", max_expanded_products
    )
    actual = cross_compare({"m": formula}, table, "y", sample_weight="w")
    monkeypatch.setattr("imvpy._models.logistic.fold_batch._MAX_BATCH_ENTRIES", 0)
    expected = cross_compare({"m": formula}, table, "y", sample_weight="w")
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions, rtol=0, atol=1e-6)
