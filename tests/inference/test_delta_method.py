"""Overall multiclass scores, against a numerical delta method."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from sample_data import CLASS_CODES, CLASS_MODELS, GROUPS, N_ROWS, ROWS, WEIGHTS
from scipy import stats

from benchmarks.coverage.rare_outcomes import predict_classes
from imvpy import Accumulator, InputError, compare, cross_compare


def compute_overall_imv(y, baseline, model, contrast, weights):
    """Return the weighted mean of the contrasts' IMVs. A `baseline` of None is the prevalence."""
    class_totals = np.bincount(y, weights)
    imvs = []
    contrast_weights = []
    for index, (rows, outcome, p) in enumerate(reference.iter_contrasts(y, model, contrast)):
        row_weights = weights[rows]
        if baseline is None:
            baseline_p = np.average(outcome, weights=row_weights)
        else:
            _, _, baseline_p = list(reference.iter_contrasts(y, baseline, contrast))[index]
        imvs.append(reference.compute_imv(outcome, baseline_p, p, row_weights))

        contrast_weight = row_weights @ outcome
        if contrast != "one_vs_rest":
            contrast_weight *= row_weights @ ~outcome
        if contrast == "threshold":
            contrast_weight *= class_totals[index : index + 2].sum()
        contrast_weights.append(contrast_weight)
    return np.average(imvs, weights=contrast_weights)


@pytest.mark.parametrize("contrast", ["one_vs_rest", "pairwise", "threshold"])
@pytest.mark.parametrize("baseline", ["weak", "prevalence"])
def test_overall_interval_matches_delta_method(contrast, baseline):
    statistic = partial(
        compute_overall_imv, CLASS_CODES, CLASS_MODELS.get(baseline), CLASS_MODELS["true"], contrast
    )
    std_error, dof = reference.estimate_standard_error(statistic, N_ROWS, groups=GROUPS)
    half_width = stats.t.ppf(0.975, dof) * std_error

    run_compare = partial(compare, CLASS_CODES, CLASS_MODELS, baseline=baseline, contrast=contrast)
    row = run_compare(groups=GROUPS).overall.iloc[-1]
    far_half_width = row["ci_high"] - row["ci_low"] - half_width
    # The clusters are nearly symmetric, so their skewness adds under 5%.
    assert 0.999 < far_half_width / (half_width * np.sqrt(1 + 4 / dof)) < 1.05
    # With 3 classes and 600 rows, the bias correction is a small part of the half-width.
    centre = row["ci_low"] + half_width
    assert centre == approx(row["imv"], abs=0.2 * half_width)
    assert row["p_value"] == approx(2 * stats.t.sf(centre / std_error, dof), rel=0.02)
    # Ungrouped rows use cross-products instead of group totals, with or without subgroups.
    for by in (None, ROWS % 2):
        ungrouped = run_compare(by=by).overall
        singleton_groups = run_compare(groups=ROWS, by=by).overall
        pd.testing.assert_frame_equal(ungrouped, singleton_groups, atol=2e-3)


def assert_same_joint_inference(actual, expected):
    pd.testing.assert_frame_equal(actual.overall, expected.overall, rtol=1e-8)
    pd.testing.assert_frame_equal(actual.ranking(), expected.ranking(), rtol=1e-7)
    assert actual.overall["ci_low"].notna().all()


@pytest.mark.parametrize("contrast", ["one_vs_rest", "pairwise", "threshold"])
@pytest.mark.parametrize(
    "design",
    [
        {},
        {"by": ROWS[::-1] % 2, "strata": (3 - ROWS // 150).astype(str), "sample_weight": WEIGHTS},
        {"by": ROWS < 100, "groups": np.maximum(ROWS // 10, 9)},
    ],
    ids=["rows", "strata", "single-cluster subgroup"],
)
@pytest.mark.parametrize(
    "limit", ["statistics.MAX_GRAM_ORDER_WITH_ROWS", "overall.MAX_GRADIENT_ENTRIES"]
)
def test_joint_inference_is_the_same_past_each_size_limit(contrast, design, limit, monkeypatch):
    models = {**CLASS_MODELS, "mean": sum(CLASS_MODELS.values()) / 2}
    features = pd.DataFrame(np.log(CLASS_MODELS["true"]), columns=list("abc"))
    formulas = {"a": "a", "ab": "a + b", "c": "c"}
    for run in (
        partial(compare, CLASS_CODES, models, contrast=contrast, **design),
        partial(cross_compare, formulas, features, CLASS_CODES, contrast=contrast, **design),
    ):
        expected = run()
        _ = expected.overall
        with monkeypatch.context() as patch:
            patch.setattr(f"imvpy._inference.{limit}", 0)
            assert_same_joint_inference(run(), expected)


def test_overall_interval_does_not_change_when_the_caller_edits_the_arrays():
    y, weak, p = reference.make_multiclass_data(1500, 80)
    expected = compare(y, {"a": weak.copy(), "b": p.copy()}, by=y * 0)
    actual = compare(y, {"a": weak, "b": p}, by=y * 0)
    p[:] = weak
    assert_same_joint_inference(actual, expected)
    # The result holds one copy of the predictions, for its metrics.
    assert len(pickle.dumps(actual)) < 1.125 * (weak.nbytes + p.nbytes)


@pytest.mark.parametrize(("n_classes", "contrast"), [(1000, "one_vs_rest"), (100, "pairwise")])
def test_many_classes_have_an_overall_interval_but_batches_say_that_they_do_not(
    n_classes, contrast
):
    rng = np.random.default_rng(0)
    y = np.arange(3000) % n_classes
    logits = {name: predict_classes(rng, y, n_classes, s) for name, s in {"a": 1, "b": 1.5}.items()}
    options = {"baseline": "a", "contrast": contrast, "logits": True}
    result = compare(y, logits, **options)
    assert 0 < result.overall["ci_low"].item() < result.overall["imv"].item() + 1e-12
    assert result.ranking()["among_best"].tolist() == [True, False]

    batched = Accumulator(**options).update(y, logits).result()
    assert batched.overall["imv"].item() == approx(result.overall["imv"].item())
    assert batched.overall["ci_low"].isna().all()
    assert any("compare() in one table" in note for note in batched.notes)
    with pytest.raises(InputError, match="in one table"):
        batched.ranking()


def test_batches_match_compare_where_only_they_keep_the_gram_matrix():
    y, weak, p = reference.make_multiclass_data(2000, 60)
    accumulator = Accumulator(classes=range(60))
    for rows in np.array_split(np.arange(2000), 3):
        accumulator.update(y[rows], {"a": weak[rows], "b": p[rows]})
    assert_same_joint_inference(accumulator.result(), compare(y, {"a": weak, "b": p}))


def test_ranking_with_hundreds_of_strata_matches_in_batches():
    y, old, new = reference.make_binary_data(3000)
    models = {"old": old, "new": new, "mean": (old + new) / 2}
    strata = np.arange(3000) % 600
    batched = Accumulator().update(y, models, strata=strata).result()
    assert_same_joint_inference(batched, compare(y, models, strata=strata))


def test_cusp_allowance_uses_the_requested_confidence_level():
    # Class 0's prevalence is 1.6 standard errors from one half: within 1.96, but not within 1.28.
    y = np.repeat([0, 1, 2], [4920, 3080, 2000])
    p = 0.8 * np.eye(3)[np.where(np.arange(10_000) % 4, y, (y + 1) % 3)] + 0.2 / 3
    widths = {}
    for level in (0.5, 0.8, 0.95):
        row = compare(y, {"m": p}, confidence_level=level).overall.iloc[0]
        widths[level] = (row["ci_high"] - row["ci_low"]) / stats.norm.ppf(0.5 + level / 2)
    assert widths[0.8] == approx(widths[0.5], rel=1e-3)
    assert widths[0.95] > 1.1 * widths[0.8]
