"""Confidence intervals and p-values for a single IMV."""

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from reference import COINS_P, COINS_Y
from sample_data import NEW, Y
from scipy.special import expit
from support import get_last_row

from benchmarks.coverage import rare_outcomes, simple
from benchmarks.coverage.simple import Cell
from benchmarks.coverage.simulation import Case, simulate_case
from imvpy import compare


def test_coin_example_interval_matches_recorded_values():
    row = get_last_row(compare(COINS_Y, {"b": 0.55, "e": COINS_P}, baseline="b"))
    expected = [0.237229, 0.069, 0.343, 0.017]
    assert row[["imv", "ci_low", "ci_high", "p_value"]].tolist() == approx(expected, abs=5e-4)


def test_weighted_coin_example_interval_matches_reference():
    weights = 1 + np.arange(40) % 3
    result = compare(COINS_Y, {"b": 0.55, "e": COINS_P}, baseline="b", sample_weight=weights)
    low, high, _ = reference.compute_interval(COINS_Y, 0.55, np.asarray(COINS_P), weights)
    actual = get_last_row(result)[["imv", "ci_low", "ci_high"]].tolist()
    assert actual == approx([0.253023, low, high], abs=1e-5)


@given(
    seed=st.integers(0, 10**6),
    n_rows=st.integers(20, 400),
    intercept=st.floats(-1, 1),
    slope=st.floats(0, 2),
    is_weighted=st.booleans(),
    baseline=st.sampled_from(["old", "prevalence"]),
)
def test_interval_matches_reference_and_agrees_with_p_value(
    seed, n_rows, intercept, slope, is_weighted, baseline
):
    rng = np.random.default_rng(seed)
    noise, signal = rng.normal(size=(2, n_rows))
    models = {"old": expit(intercept + 0.2 * noise), "new": expit(intercept + slope * signal + 0.1)}
    y = np.append([0, 1], rng.random(n_rows - 2) < models["new"][2:])
    weights = rng.lognormal(size=n_rows) if is_weighted else None

    def compare_at_level(level):
        result = compare(
            y, models, baseline=baseline, sample_weight=weights, confidence_level=level
        )
        return get_last_row(result)

    row = compare_at_level(0.95)
    baseline_p = models.get(baseline, np.average(y, weights=weights))
    if np.isnan(reference.compute_imv(y, baseline_p, models["new"], weights)):
        # Far below chance, the IMV is undefined and has no interval.
        assert row[["imv", "ci_low", "ci_high"]].isna().all()
        return
    low, high, p_value = reference.compute_interval(y, models.get(baseline), models["new"], weights)
    assert [row["ci_low"], row["ci_high"]] == approx([low, high], abs=1e-4)
    if baseline != "prevalence":
        assert row["p_value"] == approx(p_value, rel=1e-6)
    if 1e-6 < row["p_value"] < 0.9:
        # At a confidence level of 1 - p, one limit is zero.
        wider = compare_at_level(1 - row["p_value"] * 0.97)
        narrower = compare_at_level(1 - row["p_value"] * 1.03)
        assert wider["ci_low"] <= 0 <= wider["ci_high"]
        assert narrower["ci_low"] * narrower["ci_high"] > 0


@pytest.mark.parametrize(
    ("trial", "scenario"),
    [
        (simple.run_binary_trial, Cell("", 0.5, 300, 0.0)),
        (simple.run_binary_trial, Cell("", 0.02, 1000, 0.0, "prevalence")),
        (simple.run_binary_trial, Cell("", 0.48, 500, 0.3, "prevalence", weights=True)),
        (simple.run_binary_trial, Cell("", 0.02, 3000, 1.5, groups=30)),
        (simple.run_binary_trial, Cell("", 0.5, 3000, 0.3, "prevalence", groups=30)),
        (simple.run_multiclass_trial, Cell("", 0.3, 300, 1.5, "prevalence", contrast="pairwise")),
        (simple.run_cross_validation_trial, Cell("", 0.45, 300, 0.3, cv="5")),
    ],
)
def test_simulated_coverage_is_near_nominal(trial, scenario):
    # With 400 replicates, 90% is two Monte Carlo standard errors below 93%.
    for result in simulate_case(Case("", trial, (scenario,), 400)):
        assert result["coverage"] >= 0.90
        assert not result["rejected"] > 0.08


def test_extreme_probabilities_add_note_and_width_that_vanishes_with_sample_size():
    extreme = np.where((NEW < 0.15) & (Y == 0), 0, NEW)
    width_ratios = []
    for n_copies in (1, 3000):
        y = np.tile(Y, n_copies)
        p = np.tile(extreme, n_copies)
        row = get_last_row(compare(y, {"m": p}))
        clipped = get_last_row(compare(y, {"m": p.clip(1e-3)}))
        assert "gives a probability of 0 or 1" in row["note"]
        width_ratios.append((row["imv"] - row["ci_low"]) / (clipped["imv"] - clipped["ci_low"]))
    assert width_ratios[0] > 1.5
    assert width_ratios[1] < 1.05


def test_one_correct_extreme_prediction_barely_changes_the_p_value():
    rng = np.random.default_rng(3)
    u, v = rng.normal(size=(2, 2000))
    models = {"old": expit(u), "new": expit(u + 0.2 * v)}
    y = rng.random(2000) < models["new"]
    p_values = []
    for probability in (0.999, 0.99999999, 1):
        models["new"][y.argmax()] = probability
        p_values.append(get_last_row(compare(y, models, baseline="old"))["p_value"])
    assert p_values == approx([p_values[0]] * 3, rel=0.05)


def test_interval_is_continuous_in_the_probabilities():
    is_extreme = (NEW < 0.15) & (Y == 0)
    probabilities = np.geomspace(1e-3, 1e-10, 400)
    models = {p: np.where(is_extreme, p, NEW) for p in probabilities}
    lower_limits = compare(Y, models).table["ci_low"].to_numpy()
    assert np.abs(np.diff(lower_limits)).max() < 0.1 * np.ptp(lower_limits)


@pytest.mark.parametrize(
    ("trial", "settings"),
    [
        (rare_outcomes.run_case_control_trial, (Cell("", 0.01, 200, 1.0), 0.5)),
        (rare_outcomes.run_case_control_trial, (Cell("", 0.01, 200, 1.0, "prevalence"), 0.5)),
        (rare_outcomes.run_population_trial, (Cell("", 0.003, 8000, 2.5),)),
        (rare_outcomes.run_many_class_trial, (51, 10, "one_vs_rest", "prevalence")),
        (rare_outcomes.run_many_class_trial, (11, 100, "pairwise", "old")),
    ],
)
def test_rare_outcome_intervals_cover_at_close_to_the_true_spread(trial, settings):
    (result,) = simulate_case(Case("", trial, settings, 300))
    assert result["coverage"] >= 0.90
    assert result["width"] <= 1.3
