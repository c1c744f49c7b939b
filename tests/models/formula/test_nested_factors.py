"""Predictions for new and missing levels of a factor that is nested in another."""

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from scipy.special import expit, logit

from imvpy import attribute, cross_compare

ROWS = np.arange(4800)
RNG = np.random.default_rng(0)
COUNTIES = RNG.integers(36, size=len(ROWS))
STATES = COUNTIES // 6
FRAME = pd.DataFrame(
    {
        "region": (STATES // 3).astype(str),
        "state": STATES.astype(str),
        "county": COUNTIES.astype(str),
        "urban": (COUNTIES % 2).astype(str),
        "income": RNG.normal(size=36)[COUNTIES],
        "x": RNG.normal(size=len(ROWS)),
        "y": (STATES / 3 - 1 + COUNTIES % 3 / 4 + RNG.logistic(size=len(ROWS)) > 0).astype(int),
    }
)
IS_NEW = COUNTIES % 5 == 0
TRAIN = ROWS[~IS_NEW]
TEST = ROWS[IS_NEW]


def rename_levels(frame, seed):
    rng = np.random.default_rng(seed)
    renamed = frame.copy()
    for column in ("region", "state", "county", "urban"):
        levels = frame[column].dropna().unique()
        renamed[column] = frame[column].map(dict(zip(levels, rng.permutation(levels), strict=True)))
    return renamed


def predict_formula(formula, frame=FRAME, train=TRAIN, test=TEST):
    result = cross_compare({"m": formula}, frame, "y", cv=[(train, test)], missing="impute")
    return result.predictions["m"].to_numpy()


def regress_county_logits(columns, train=TRAIN, test=TEST):
    """Predict `test` by least squares of the training counties' log-odds on `columns`."""
    logits = logit(FRAME.iloc[train].groupby("county")["y"].transform("mean"))
    design = pd.get_dummies(FRAME.assign(ones=1)[["ones", *columns]], dtype=float).to_numpy()
    return expit(design[test] @ np.linalg.lstsq(design[train], logits)[0])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("formula", "outer_columns"),
    [
        ("county", []),
        ("state + county", ["state"]),
        ("0 + county + C(state, contr.sum)", ["state"]),
        ("state / county", ["state"]),
        ("region + county", ["region"]),
        ("region + state + county", ["state"]),
        ("state + urban + income + county", ["state", "urban", "income"]),
    ],
)
def test_new_county_gets_the_mean_of_its_outer_levels(formula, outer_columns, seed):
    actual = predict_formula(formula, rename_levels(FRAME, seed))
    assert actual == approx(regress_county_logits(outer_columns), abs=1e-6)


def test_new_state_gets_the_mean_of_its_region():
    train = ROWS[STATES != 0]
    test = ROWS[STATES == 0]
    actual = predict_formula("region + state + county", FRAME, train, test)
    assert actual == approx(regress_county_logits(["region"], train, test), abs=1e-6)


@pytest.mark.parametrize(
    ("missing_column", "outer", "known_column"),
    [("county", "state", "state"), ("county", "region", "region"), ("state", "state", "county")],
)
def test_missing_level_is_imputed_from_the_other_factor(missing_column, outer, known_column):
    train, test = np.split(ROWS, [4000])
    frame = FRAME.assign(**{missing_column: FRAME[missing_column].mask(ROWS >= 4000)})
    actual = predict_formula(f"{outer} + county", frame, train, test)
    assert actual == approx(regress_county_logits([known_column], train, test), abs=1e-6)


@pytest.mark.parametrize(
    ("formula", "tolerance"),
    [("(state + county) * x", 1e-6), ("state + county + (0 + x | state)", 1e-3)],
)
def test_predictions_do_not_depend_on_labels(formula, tolerance):
    expected = predict_formula(formula)
    assert predict_formula(formula, rename_levels(FRAME, 0)) == approx(expected, abs=tolerance)


def test_attribute_uses_an_outer_factor_only_in_subsets_that_have_it():
    y = FRAME["y"].to_numpy()
    prevalence = y[TRAIN].mean()
    alone = reference.compute_imv(y[TEST], prevalence, regress_county_logits([]))
    total = reference.compute_imv(y[TEST], prevalence, regress_county_logits(["state"]))
    result = attribute("state + county", FRAME, "y", cv=[(TRAIN, TEST)])
    assert result.table.set_index("feature")["alone"]["county"] == approx(alone, abs=1e-6)
    assert result.total == approx(total, abs=1e-6)
