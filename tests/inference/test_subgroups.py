"""Subgroup estimates, their differences and the heterogeneity test."""

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from sample_data import N_ROWS, NEW, ROWS, Y
from scipy import optimize, stats

from imvpy import InputError, compare


@pytest.fixture
def site_result():
    return compare(Y, {"new": NEW}, by=pd.Series(np.resize(list("abc"), N_ROWS), name="site"))


def test_difference_interval_combines_subgroup_limits(site_result):
    imv, low, high = site_result.table[["imv", "ci_low", "ci_high"]].to_numpy().T
    actual = site_result.differences("b")
    assert actual[["subgroup", "reference"]].to_numpy().tolist() == [["a", "b"], ["c", "b"]]
    difference = imv[2] - imv[1]
    expected = [
        difference,
        difference - np.hypot(imv[2] - low[2], high[1] - imv[1]),
        difference + np.hypot(high[2] - imv[2], imv[1] - low[1]),
    ]
    assert actual.iloc[1][["difference", "ci_low", "ci_high"]].tolist() == approx(expected)
    assert "site = b" in str(site_result)


def test_heterogeneity_test_matches_minimum_chi_square(site_result):
    imv, low, high = site_result.table[["imv", "ci_low", "ci_high"]].to_numpy().T

    def compute_chi_square(common_imv):
        std_errors = np.where(common_imv > imv, high - imv, imv - low) / stats.norm.ppf(0.975)
        return np.sum(((common_imv - imv) / std_errors) ** 2)

    chi_square = optimize.minimize_scalar(compute_chi_square).fun
    (row,) = site_result.across_subgroups().to_dict("records")
    assert row["p_heterogeneity"] == approx(stats.chi2.sf(chi_square, 2), abs=1e-5)
    assert row["mean_imv"] == approx(imv.mean(), abs=1e-5)
    assert row["imv"] == approx(reference.compute_imv(Y, Y.mean(), NEW), abs=1e-5)
    assert row["ci_low"] == approx(reference.compute_interval(Y, None, NEW)[0], abs=1e-5)


def test_differences_require_subgroups():
    with pytest.raises(InputError, match="by="):
        compare(Y, {"new": NEW}).differences()


def test_groups_that_span_subgroups_narrow_the_difference_interval():
    def compute_upper_limit(groups):
        years = np.repeat([2019, 2020], N_ROWS)
        result = compare(np.tile(Y, 2), {"m": np.tile(NEW, 2)}, by=years, groups=groups)
        return result.differences()["ci_high"][0]

    assert 0 < compute_upper_limit(np.tile(ROWS, 2)) < compute_upper_limit(None) / 3


def test_multiple_by_columns_give_crossed_subgroups():
    frame = pd.DataFrame(
        {"y": Y, "p": NEW, "sex": np.resize(["m", "f"], N_ROWS), "old": ROWS < 200}
    )
    result = compare("y", ["p"], data=frame, by=["sex", "old"])
    expected_subgroups = [("f", False), ("f", True), ("m", False), ("m", True)]
    assert result.table["subgroup"].tolist() == expected_subgroups
    y = Y[:200:2]
    assert result.table["imv"][3] == approx(reference.compute_imv(y, y.mean(), NEW[:200:2]))
    assert result.table["events"][3] == y.sum()
    assert "sex = f, old = True" in result.to_markdown()
    assert result.differences(("m", True))["reference"][0] == ("m", True)


def test_continuous_by_column_adds_note():
    result = compare("y", ["p"], data=pd.DataFrame({"y": Y, "p": NEW}), by=NEW.round(2))
    assert "If it is continuous" in " ".join(result.notes)


@pytest.mark.parametrize("n_subgroups", [3, 400])
def test_prevalence_baseline_is_computed_within_each_subgroup(n_subgroups):
    y, _, p = reference.make_binary_data(140_000)
    by = np.random.default_rng(0).integers(n_subgroups, size=len(y))
    row = compare(y, {"m": p}, by=by).table.iloc[-1]
    y = y[by == n_subgroups - 1]
    p = p[by == n_subgroups - 1]
    expected = [reference.compute_imv(y, y.mean(), p), *reference.compute_interval(y, None, p)[:2]]
    assert row[["imv", "ci_low", "ci_high"]].tolist() == approx(expected, abs=1e-5)


def compare_panel(n_years, n_people):
    y, _, p = reference.make_binary_data(6 * n_people)
    years = np.repeat(np.arange(n_years), len(y))
    rows = np.random.default_rng(0).random(len(years)) < 0.8
    people = np.tile(np.arange(len(y)) // 6, n_years)
    predictions = {"m": np.tile(p, n_years)[rows]}
    return compare(np.tile(y, n_years)[rows], predictions, by=years[rows], groups=people[rows])


def test_differences_keep_the_correlation_of_hundreds_of_subgroups():
    result = compare_panel(510, 40)
    low, high = result.table[["ci_low", "ci_high"]].to_numpy().T
    independent_widths = np.hypot(high[1:] - low[1:], high[0] - low[0])
    differences = result.differences()
    assert np.median((differences["ci_high"] - differences["ci_low"]) / independent_widths) < 0.9


def test_heterogeneity_test_is_the_same_with_conjugate_gradients(monkeypatch):
    expected = compare_panel(8, 100).across_subgroups()
    monkeypatch.setattr("imvpy._inference.hypothesis_tests._MAX_INVERTED_SUBGROUPS", 0)
    pd.testing.assert_frame_equal(compare_panel(8, 100).across_subgroups(), expected, rtol=1e-8)
