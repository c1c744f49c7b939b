"""offset() in formulas, against the definition and R's glm."""

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from scipy.special import expit
from support import run_r

from imvpy import InputError, attribute, cross_compare

SPLIT = [(np.arange(200), np.arange(200, 300))]


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    score, marker = rng.normal(size=(2, 300))
    site = rng.integers(10, size=300)
    y = rng.binomial(1, expit(score + marker + site / 4 - 2))
    columns = {"score": score, "marker": marker, "site": site, "y": y}
    return pd.DataFrame(columns).assign(p=expit(score), w=rng.integers(1, 4, 300))


def predict_formula(formula, table, cv=SPLIT, **options):
    return cross_compare({"m": formula}, table, "y", cv=cv, **options).predictions["m"].to_numpy()


@pytest.mark.parametrize(
    "formula",
    [
        "0 + offset(score)",
        "offset(log(p / (1 - p))) - 1",
        "0 + offset(logit(p))",
        "0 + offset(score - marker) + offset(marker)",
    ],
)
def test_offset_alone_predicts_expit(table, formula):
    np.testing.assert_allclose(predict_formula(formula, table, cv=5), table["p"], atol=1e-12)


def test_fits_match_r_glm(table, tmp_path):
    formulas = [
        "1 + offset(score)",
        "marker + factor(site) + offset(qlogis(p))",
        "0 + marker + offset(score) + offset(site / 4)",
        "marker + offset(3 * score)",
    ]
    table.to_csv(tmp_path / "table.csv", index=False)
    script = "d <- read.csv('table.csv')\n" + "".join(
        f"fit <- glm(y ~ {formula}, binomial, d[1:200, ], weights = {weights})\n"
        "cat(predict(fit, d[201:300, ], type = 'response'), '')\n"
        for formula in formulas
        for weights in ("NULL", "w")
    )
    expected = np.array(run_r(script, cwd=tmp_path).split(), float).reshape(-1, 2, 100)
    for formula, (unweighted, weighted) in zip(formulas, expected, strict=True):
        np.testing.assert_allclose(predict_formula(formula, table), unweighted, atol=2e-6)
        actual = predict_formula(formula, table, sample_weight="w")
        np.testing.assert_allclose(actual, weighted, atol=2e-6)


@pytest.mark.parametrize("counts", ["frequency_weight", "trials"])
def test_offset_follows_rows_of_counts(table, counts):
    models = {"fixed": "0 + offset(score)", "free": "score", "absorbed": "score + offset(score)"}
    predictions = cross_compare(models, table, "y", **{counts: "w"}).predictions
    np.testing.assert_allclose(predictions["fixed"], table["p"][predictions.index], atol=1e-12)
    np.testing.assert_allclose(predictions["absorbed"], predictions["free"], atol=2e-6)


@pytest.mark.parametrize("terms", ["marker", "marker + (1 | site)"])
def test_coefficients_absorb_an_offset_in_their_span(table, terms):
    actual = predict_formula(f"{terms} + offset(2 * marker + 500)", table)
    np.testing.assert_allclose(actual, predict_formula(terms, table), atol=1e-4)


def test_each_imputation_and_level_uses_its_offset(table):
    copies = pd.concat([table.assign(copy=1), table.assign(copy=2, score=table["score"] / 2)])
    copies = copies.reset_index(drop=True)
    result = cross_compare({"m": "0 + offset(score)"}, copies, "y", imputations="copy")
    expected = -np.log(expit((2 * copies["y"] - 1) * copies["score"])).mean()
    assert result.table["log_loss"][0] == pytest.approx(expected)
    actual = predict_formula("0 + offset(score)", table, cv=3, fit_by=table["site"] % 2)
    np.testing.assert_allclose(actual, table["p"], atol=1e-12)


@pytest.mark.parametrize("terms", ["1", "(1 | site)"])
def test_cache_key_includes_the_offset(table, terms, tmp_path):
    first = predict_formula(f"{terms} + offset(score)", table, cache=tmp_path)
    second = predict_formula(f"{terms} + offset(-score)", table, cache=tmp_path)
    assert np.abs(first - second).max() > 0.1


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("marker * offset(score)", "inside an interaction"),
        ("2:offset(score)", "inside an interaction"),
        ("I(2 * offset(score))", "inside an interaction or an expression"),
        ("marker - offset(score)", "cannot be subtracted"),
        ("(offset(score) | site)", "no coefficient"),
        ("offset(C(site))", "not one number a row"),
        ("offset(log(site))", "not finite"),
    ],
)
def test_invalid_offsets_raise(table, formula, message):
    with pytest.raises(InputError, match=message):
        predict_formula(formula, table)


@pytest.mark.parametrize("missing", ["raise", "impute"])
def test_missing_offset_raises_unless_dropped(table, missing):
    table.loc[7, "score"] = np.nan
    with pytest.raises(InputError, match="not imputed") as error:
        predict_formula("0 + offset(score)", table, missing=missing)
    assert error.value.row == 7
    actual = predict_formula("0 + offset(score)", table, cv=5, missing="drop")
    np.testing.assert_allclose(actual, table["p"].drop(7), atol=1e-12)


def test_unsupported_outcomes_and_attribution_raise(table):
    with pytest.raises(InputError, match="two classes"):
        predict_formula("offset(score)", table.assign(y=table["site"] % 3))
    with pytest.raises(InputError, match="ambiguous"):
        predict_formula("offset(score)", table.assign(y=np.where(table["y"], "dead", "living")))
    with pytest.raises(InputError, match="no Shapley value"):
        attribute("marker + offset(score)", table, "y")


def test_offset_refers_to_pos_label(table, cli):
    table["y"] = np.where(table["y"], "dead", "living")
    expected = -np.log(np.where(table["y"] == "dead", table["p"], 1 - table["p"])).mean()
    result = cross_compare({"m": "0 + offset(score)"}, table, "y", pos_label="dead")
    assert result.table["log_loss"].item() == pytest.approx(expected)
    table.to_csv("table.csv", index=False)
    command = ["evaluate", "table.csv", "--outcome", "y", "--formula", "0 + offset(logit(p))"]
    assert "--positive" in cli.error(*command)
    (row,) = cli.rows(*command, "--positive", "dead")
    assert row["log_loss"] == pytest.approx(expected)


def test_probabilities_as_an_offset_are_refused_and_both_remedies_work():
    y, _, p = reference.make_binary_data(200)
    frame = pd.DataFrame({"y": y, "p": p})
    with pytest.raises(InputError, match=r"offset\(logit\(p\)\).*offset\(1 \* p\)"):
        cross_compare({"m": "0 + offset(p)"}, frame, "y")
    models = {"probability": "0 + offset(logit(p))", "log-odds": "0 + offset(1 * p)"}
    predictions = cross_compare(models, frame, "y").predictions
    assert predictions.to_numpy() == approx(np.column_stack([p, 1 / (1 + np.exp(-p))]))
