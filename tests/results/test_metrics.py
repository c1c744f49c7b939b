"""`Comparison.metrics` and `plot_calibration`, and the rows that `compare` keeps for them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from pytest import approx
from scipy.special import expit, logit, softmax
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score
from sklearn.model_selection import RepeatedKFold, ShuffleSplit
from support import run_r

from benchmarks.coverage.population import compute_population_imv
from imvpy import Accumulator, InputError, compare, compare_items, cross_compare

RNG = np.random.default_rng(7)
ROW_COUNT = 300
X = RNG.normal(size=ROW_COUNT)
Y = (RNG.random(ROW_COUNT) < expit(X - 0.5)).astype(int)
P = expit(1.7 * X).round(2).clip(0.01, 0.99)
OTHER_P = expit(0.5 * X + RNG.normal(size=ROW_COUNT))
WEIGHTS = RNG.integers(0, 4, ROW_COUNT) * 0.7
ROWS = np.arange(ROW_COUNT)
FRAME = pd.DataFrame({"x": X, "y": Y, "level": ROWS % 2})
SCORES = ["log_loss", "brier", "auc"]
COEFFICIENTS = ["calibration_intercept", "calibration_slope"]
RECALIBRATION = ["recalibration_imv", "recalibration_ci_low", "recalibration_ci_high"]


def compute_expected_scores(y, p, weights=None):
    functions = (log_loss, brier_score_loss, roc_auc_score)
    return [function(y, p, sample_weight=weights) for function in functions]


def get_values(result, columns=(*SCORES, *COEFFICIENTS, *RECALIBRATION)):
    return result.metrics()[list(columns)].to_numpy()


def test_weighted_scores_match_scikit_learn_for_every_model():
    result = compare(Y, {"a": P, "b": OTHER_P}, baseline="a", sample_weight=WEIGHTS)
    assert list(result.metrics()) == ["model", *SCORES, *COEFFICIENTS, *RECALIBRATION]
    expected = [compute_expected_scores(Y, p, WEIGHTS) for p in (P, OTHER_P)]
    assert get_values(result, SCORES) == approx(np.array(expected))


def test_weighted_coefficients_match_r_glm(tmp_path):
    pd.DataFrame({"y": Y, "x": logit(P), "w": WEIGHTS}).to_csv(tmp_path / "rows.csv")
    script = """
        rows <- read.csv("rows.csv")
        fit <- function(formula) coef(glm(formula, quasibinomial, rows, weights = w))
        cat(fit(y ~ offset(x))[1], fit(y ~ x)[2])
    """
    expected = list(map(float, run_r(script, cwd=tmp_path).split()))
    result = compare(Y, {"a": P}, sample_weight=WEIGHTS)
    assert get_values(result, COEFFICIENTS)[0] == approx(expected, abs=1e-5)


def test_recalibration_imv_converges_to_the_population_value():
    rng = np.random.default_rng(1)
    logits = rng.normal(size=50_000)
    true, model = expit(logits), expit(1.5 * logits + 0.3)
    result = compare(rng.random(len(true)) < true, {"a": model})
    imv, ci_low, ci_high = get_values(result, RECALIBRATION)[0]
    assert ci_low < compute_population_imv(true, 1 - true, model, true) < ci_high
    assert ci_high - ci_low < imv


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.sampled_from([None, "groups", "strata", "time", "by"]))
def test_counts_equal_expanded_rows_in_any_order(seed, design):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 5, ROW_COUNT)
    columns = {"sample_weight": WEIGHTS}
    if design:
        columns[design] = ROWS % (2 if design == "by" else 20)
    rows = rng.permutation(ROWS.repeat(counts))
    expanded_columns = {name: column[rows] for name, column in columns.items()}
    expanded = compare(Y[rows], {"a": P[rows]}, **expanded_columns)
    counted = compare(Y, {"a": P}, frequency_weight=counts, **columns)
    assert get_values(counted) == approx(get_values(expanded), abs=1e-6)


def test_trials_equal_expanded_rows():
    successes = np.random.default_rng(0).binomial(3, P)
    events = (np.arange(3) < successes[:, None]).ravel()
    expected = get_values(compare(events, {"a": P.repeat(3)}))
    assert get_values(compare(successes, {"a": P}, trials=3)) == approx(expected, abs=1e-6)


def test_rows_of_zero_weight_have_no_effect():
    is_kept = WEIGHTS > 0
    kept = compare(Y[is_kept], {"a": P[is_kept]}, sample_weight=WEIGHTS[is_kept] * 10)
    result = compare(Y, {"a": np.where(is_kept, P, 0)}, sample_weight=WEIGHTS)
    assert get_values(result) == approx(get_values(kept))


def test_each_subgroup_equals_its_rows_alone():
    labels = np.array(["z", "a", "m"])[ROWS % 3]
    result = compare(Y, {"a": P}, by=labels, groups=labels)
    assert result.metrics()["subgroup"].tolist() == ["a", "m", "z"]
    expected = [
        get_values(compare(Y[labels == name], {"a": P[labels == name]}))[0] for name in "amz"
    ]
    assert get_values(result) == approx(np.array(expected))
    figure, _ = result.plot_calibration()
    assert [axes.get_title() for axes in figure.axes] == ["a", "m", "z"]
    _, expected_axes = compare(Y[labels == "z"], {"a": P[labels == "z"]}).plot_calibration()
    assert figure.axes[2].lines[1].get_xydata() == approx(expected_axes.lines[1].get_xydata())


def test_too_many_calibration_panels_are_pooled_as_advised():
    result = compare(Y, {"a": P}, by=ROWS % 50)
    with pytest.raises(InputError, match="Pass ax to pool the subgroups"):
        result.plot_calibration()
    _, axes = pyplot.subplots()
    result.plot_calibration(axes)
    _, expected_axes = compare(Y, {"a": P}).plot_calibration()
    assert axes.lines[1].get_xydata() == approx(expected_axes.lines[1].get_xydata())


@pytest.mark.parametrize("groups", [None, ROWS // 5])
def test_survey_domain_equals_zero_weights_outside_it(groups):
    design = {"strata": ROWS // 50, "groups": groups}
    is_first = ROWS % 50 < 20
    by_domain = compare(Y, {"a": P}, by=~is_first, **design)
    weighted = compare(Y, {"a": P}, sample_weight=is_first * 1.0, **design)
    assert get_values(by_domain)[0] == approx(get_values(weighted)[0])


@pytest.mark.parametrize("groups", [None, ROWS // 10])
def test_replicates_average_their_metrics(groups):
    columns = SCORES + COEFFICIENTS
    expected = get_values(compare(Y, {"a": P, "b": OTHER_P}), columns).mean(0)
    seeded = compare(Y, {"a": [P, OTHER_P]}, seeds=True, groups=groups)
    assert get_values(seeded, columns)[0] == approx(expected)
    imputed = compare(
        np.tile(Y, 2),
        {"a": np.append(P, OTHER_P)},
        imputations=np.repeat([1, 2], ROW_COUNT),
        groups=None if groups is None else np.tile(groups, 2),
    )
    assert get_values(imputed, columns)[0] == approx(expected)
    assert np.isfinite([get_values(seeded), get_values(imputed)]).all()


def test_identical_imputations_do_not_narrow_the_interval():
    def compute_width(copy_count):
        copies = np.arange(1, copy_count + 1).repeat(ROW_COUNT)
        result = compare(np.tile(Y, copy_count), {"a": np.tile(P, copy_count)}, imputations=copies)
        return np.ptp(get_values(result, RECALIBRATION))

    assert compute_width(6) == approx(compute_width(2))


def test_repeated_folds_average_each_repeat():
    cv = RepeatedKFold(n_splits=3, n_repeats=2, random_state=0)
    result = cross_compare({"a": "x"}, FRAME, "y", cv=cv)
    by_repeat = result.predictions["a"].to_numpy().reshape(ROW_COUNT, 2).T
    expected = np.mean([compute_expected_scores(Y, p) for p in by_repeat], axis=0)
    assert get_values(result, SCORES)[0] == approx(expected)
    assert np.isfinite(get_values(result)).all()


def test_overlapping_test_sets_are_pooled():
    result = cross_compare({"a": "x"}, FRAME, "y", cv=ShuffleSplit(4, test_size=0.3))
    p = result.predictions["a"]
    assert get_values(result, SCORES)[0] == approx(compute_expected_scores(Y[p.index], p))


def test_unfitted_level_is_nan():
    frame = FRAME.assign(level=np.where((Y == 0) & (ROWS < 30), 2, ROWS % 2))
    result = cross_compare({"a": "x"}, frame, "y", fit_by="level")
    expected = cross_compare({"a": "x"}, frame[frame["level"] == 1], "y")
    assert get_values(result)[1] == approx(get_values(expected)[0])
    assert np.isnan(get_values(result)[2]).all()
    figure, _ = result.plot_calibration()
    assert figure.axes[2].texts[0].get_text() == "No scored rows"


@pytest.mark.parametrize("contrast", ["one_vs_rest", "pairwise", "threshold"])
def test_each_contrast_is_scored_as_a_binary_outcome(contrast):
    p = softmax(np.outer(X.round(), [-1, 0, 1]), axis=1)
    y = np.random.default_rng(0).multinomial(1, p).argmax(1)
    is_paired = y != 1
    events, probabilities = {
        "one_vs_rest": (y == 1, p[:, 1]),
        "pairwise": (y[is_paired] == 0, (p[:, 0] / (p[:, 0] + p[:, 2]))[is_paired]),
        "threshold": (y <= 1, p[:, :2].sum(1)),
    }[contrast]
    result = compare(y, {"a": p}, contrast=contrast)
    assert result.metrics()["contrast"].tolist() == result.table["contrast"].tolist()
    assert get_values(result, SCORES)[1] == approx(compute_expected_scores(events, probabilities))


def test_mixed_format_items_are_scored_within_each_scale():
    noisy = X[:, None] + np.random.default_rng(0).normal(size=(ROW_COUNT, 6))
    responses = pd.DataFrame((noisy > 0).astype(int) + (noisy > 1) * (np.arange(6) < 3))
    result = compare_items(responses.rename(columns=str), models=["graded"])
    metrics = result.metrics().query("model == 'graded'")
    assert len(metrics) == 3
    assert metrics["calibration_intercept"].abs().max() < 0.2
    assert metrics["auc"].min() > 0.65
    result.plot_calibration()


@pytest.mark.parametrize(
    ("y", "p", "undefined"),
    [
        (Y, 0.3, ["calibration_slope"]),
        (Y, 0.3 + 0.4 * Y, ["calibration_slope", *RECALIBRATION]),
        (Y, Y * 1.0, COEFFICIENTS + RECALIBRATION),
        (Y, np.where(Y.argmax() == ROWS, 0, expit(X - 0.5)), COEFFICIENTS),
        (np.ones(ROW_COUNT), P, ["auc", *COEFFICIENTS, *RECALIBRATION]),
        ([1], [0.7], ["auc", *COEFFICIENTS, *RECALIBRATION]),
    ],
    ids=["constant", "separated", "hard labels", "certain and wrong", "one class", "one row"],
)
def test_undefined_metrics_are_nan(y, p, undefined):
    result = compare(y, {"a": p}, baseline=0.5)
    row = result.metrics().iloc[0]
    assert row.index[row.isna()].tolist() == undefined
    result.plot_calibration()


def test_result_is_unchanged_by_edits_and_by_pickling():
    arrays = [Y == 1, P.copy(), WEIGHTS.copy(), ROWS // 10]

    def make_result():
        y, p, weights, groups = arrays
        return compare(y, {"a": p}, sample_weight=weights, groups=groups)

    expected = get_values(make_result())
    result = make_result()
    for array in arrays:
        array[:] = 1
    assert get_values(pickle.loads(pickle.dumps(result))) == approx(expected)
    assert get_values(result) == approx(expected)


@pytest.mark.parametrize("order", ["C", "F"])
def test_modified_predictions_above_the_copy_limit_raise(monkeypatch, order):
    monkeypatch.setattr("imvpy._inference.snapshot.MAX_COPIED_BYTES", 0)
    p = np.array(np.column_stack([1 - P, P, P]), order=order)[:, :2]
    result = compare(Y, {"a": p})
    restored = pickle.loads(pickle.dumps(result))
    p[[0, 1]] = p[[1, 0]]
    for method in (result.metrics, result.plot_calibration, result.to_html):
        with pytest.raises(InputError, match="modified after compare"):
            method()
    assert get_values(restored, SCORES)[0] == approx(compute_expected_scores(Y, P))
    assert get_values(compare(Y, {"a": p}), SCORES)[0] == approx(
        compute_expected_scores(Y, p[:, 1])
    )


def test_accumulator_errors_name_the_fix():
    result = Accumulator().update(Y, {"a": P}).result()
    with pytest.raises(InputError, match=r"compare\(\) on a table in memory"):
        result.metrics()
    with pytest.raises(InputError, match="calibration=True"):
        result.plot_calibration()
    result = Accumulator(calibration=True).update(Y, {"a": P}, by=ROWS % 2).result()
    _, axes = pyplot.subplots()
    assert result.plot_calibration(axes) is axes
    assert axes.get_title() == "All subgroups pooled"
