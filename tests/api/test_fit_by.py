"""`fit_by`: each level's result is that of its rows alone."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.special import expit
from sklearn.tree import DecisionTreeClassifier

from imvpy import InputError, attribute, combine, cross_compare

YEARS = [1990, 1994, 1998]
MODELS = {"a": "a", "b": "a + b", "tree": DecisionTreeClassifier(min_samples_leaf=40)}
DESIGNS = [
    {},
    {"groups": "site", "sample_weight": "weight"},
    {"strata": "stratum", "groups": "site"},
    {"strata": "stratum", "by": "sex"},
    {"frequency_weight": "count"},
    {"time": "day"},
]


def make_survey(seed=0, n_classes=2, n_rows=1200):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 2)), columns=["a", "b"])
    frame["year"] = rng.choice(YEARS, n_rows)
    logits = frame["a"] * (frame["year"] - 1990) / 4 + frame["b"] / 2 - 1
    return frame.assign(
        y=rng.binomial(n_classes - 1, expit(logits)),
        site=rng.integers(12, size=n_rows),
        stratum=rng.integers(4, size=n_rows),
        sex=rng.integers(2, size=n_rows),
        weight=rng.lognormal(0, 0.4, n_rows),
        count=rng.integers(1, 4, n_rows),
        day=rng.integers(60, size=n_rows),
    )


def select_level(table, year):
    levels = table["subgroup"].map(lambda label: label[0] if isinstance(label, tuple) else label)
    return (
        table[levels == year]
        .drop(columns=["subgroup", "note"], errors="ignore")
        .reset_index(drop=True)
    )


@pytest.mark.parametrize("design", DESIGNS, ids=str)
@settings(max_examples=2, deadline=None)
@given(seed=st.integers(0, 100), n_classes=st.sampled_from([2, 3]))
def test_each_level_equals_the_call_on_its_rows(design, seed, n_classes):
    frame = make_survey(seed, n_classes)
    frame.loc[:30, "b"] = np.nan
    options = design | {"baseline": "previous", "missing": "drop"}
    result = cross_compare(MODELS, frame, "y", fit_by="year", **options)
    for year in YEARS:
        rows = frame[frame["year"] == year].drop(columns="year")
        expected = cross_compare(MODELS, rows, "y", **options)
        for actual_table, expected_table in (
            (result.table, expected.table),
            (result.overall, expected.overall),
        ):
            expected_table = expected_table.drop(columns=["subgroup", "note"], errors="ignore")
            pd.testing.assert_frame_equal(
                select_level(actual_table, year), expected_table, atol=1e-7
            )
        is_level = result.predictions.index.isin(rows.index)
        pd.testing.assert_frame_equal(result.predictions[is_level], expected.predictions)
        pd.testing.assert_series_equal(result.folds[is_level], expected.folds)


@pytest.mark.parametrize("n_copies", [1, 2])
def test_level_that_cannot_be_fitted_gets_nan_and_a_note(n_copies):
    frame = make_survey()
    constant = frame[:50].assign(year=1992, y=0)
    unasked = frame[:50].assign(year=1996, b=np.nan)
    options = {"fit_by": "year", "missing": "drop"}

    def compare_levels(rows):
        stacked = pd.concat(
            [rows.assign(copy=index + 1) for index in range(n_copies)], ignore_index=True
        )
        return cross_compare(
            {"m": "a + b"}, stacked, "y", imputations="copy" if n_copies > 1 else None, **options
        )

    result = compare_levels(pd.concat([frame, constant, unasked]))
    expected = compare_levels(frame)
    table = result.table.set_index("subgroup")
    assert table.index.tolist() == [1990, 1992, 1994, 1996, 1998]
    assert table.loc[[1992, 1996], "imv"].isna().all()
    assert table.loc[1992, "note"].startswith(
        "The level 1992 could not be fitted. Fold 1 trains on one"
    )
    assert "no complete rows" in table.loc[1996, "note"]
    assert table.loc[YEARS, "ci_low"].tolist() == approx(expected.table["ci_low"].tolist())
    assert len(result.predictions) == len(frame) * n_copies
    pd.testing.assert_frame_equal(result.across_subgroups(), expected.across_subgroups())
    assert "could not be fitted" in result.to_html()


def test_differences_heterogeneity_and_trend():
    result = cross_compare({"m": "a"}, make_survey(), "y", fit_by="year")
    imv = result.table["imv"]
    assert result.differences()["difference"].tolist() == approx((imv - imv[0])[1:].tolist())
    assert result.across_subgroups()["p_heterogeneity"].item() < 0.001
    _, axes = result.plot()
    assert any(
        np.array_equal(line.get_xydata(), np.column_stack([YEARS, imv])) for line in axes.lines
    )


def test_error_that_is_not_about_one_level_is_raised():
    frame = make_survey()
    with pytest.raises(InputError, match="row 5"):
        cross_compare(
            {"m": "a"}, frame.assign(a=frame["a"].mask(frame.index == 5)), "y", fit_by="year"
        )
    with pytest.raises(InputError, match="5000 folds"):
        cross_compare({"m": "a"}, frame, "y", fit_by="year", cv=5000)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_attribution_by_level(n_classes):
    frame = make_survey(n_classes=n_classes)
    with_constant = pd.concat([frame, frame[:50].assign(year=2000, y=0)], ignore_index=True)
    result = attribute("a + b", with_constant, "y", fit_by="year", groups="site")
    for year in YEARS:
        expected = attribute("a + b", frame[frame["year"] == year], "y", groups="site")
        pd.testing.assert_frame_equal(select_level(result.table, year), expected.table)
        assert np.ravel(result.total[year]) == approx(np.ravel(expected.total))
    assert select_level(result.table, 2000)["imv"].isna().all()
    assert "The level 2000 could not be fitted" in result.notes[0]

    differences = result.differences().query("feature == 'a' and subgroup == 1998")
    values = result.table.query("feature == 'a'").groupby("subgroup")["imv"].sum()
    assert differences["difference"].sum() == approx(values[1998] - values[1990])
    assert result.across_subgroups().query("feature == 'a'")["p_heterogeneity"].min() < 0.01
    assert result.plot()[1].collections
    assert "differs by year" in result.to_html()
    with pytest.raises(InputError, match="no levels"):
        expected.differences()


def test_command_line_fits_each_level_of_each_outcome(cli):
    frame = make_survey().assign(other=make_survey(1)["y"])[["a", "b", "year", "y", "other"]]
    frame.to_csv("survey.csv", index=False)
    options = ["survey.csv", "--outcome", "y", "--outcome", "other", "--fit-by", "year"]
    rows = cli.rows(
        "evaluate", *options, "--formula", "a + b", "--plot", "f.png", "--report", "r.html"
    )
    expected = [
        cross_compare({"m": "a + b"}, frame, name, fit_by="year").table for name in ("y", "other")
    ]
    assert [row["imv"] for row in rows] == approx(pd.concat(expected)["imv"].tolist())
    assert [row["outcome"] for row in rows] == ["y"] * 3 + ["other"] * 3
    assert "fitted separately by year" in Path("r.html").read_text("utf-8")
    # No outcome is a feature for another, and the levels are constant within each fit.
    assert {row["feature"] for row in cli.rows("attribute", *options)} == {"a", "b"}
    assert "one --outcome" in cli.error("evaluate", *options, "--predictions", "p.csv")


def test_default_reference_skips_a_level_that_has_no_fit():
    frame = make_survey()
    frame = pd.concat([frame[:50].assign(year=1980, y=0), frame], ignore_index=True)
    combined = combine({"y": cross_compare({"m": "a"}, frame, "y", fit_by="year")})
    differences = combined.differences()
    assert differences["reference"].tolist() == [1990] * 3
    assert differences["difference"].isna().tolist() == [True, False, False]
    assert combined.across_subgroups()["outcome"].tolist() == ["y"]
