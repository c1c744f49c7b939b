"""Each sentence of the methods paragraph, against the design that it describes."""

import html
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_data import CLASS_CODES, CLASS_MODELS, FEATURE_FRAME, N_ROWS, NEW, OLD, ROWS, WEIGHTS, Y
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import ShuffleSplit, TimeSeriesSplit

from imvpy import (
    Accumulator,
    __version__,
    attribute,
    combine,
    compare,
    compare_items,
    cross_compare,
)

MODELS = {"old": OLD, "new": NEW}
INDEPENDENT = "The rows are assumed independent."


def describe_fit(frame=FEATURE_FRAME, **options):
    return cross_compare({"m": "a"}, frame, "y", **options).methods


def test_paragraph_of_saved_predictions_in_full():
    assert compare(Y, MODELS, baseline="old", confidence_level=0.9).methods == (
        "Predictive accuracy was measured by the InterModel Vigorish (IMV; Domingue et al., 2025, "
        f"PLOS ONE 20(3) e0316491), computed with imvpy {__version__}. The analysis scored 600 "
        f"observations with {Y.sum():.0f} events. Saved predictions were scored without refitting. "
        "The baseline was the model “old”. Each IMV's 90% confidence interval is the projection of "
        f"a confidence ellipse for the two mean log-likelihoods. {INDEPENDENT}"
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"groups": ROWS % 50}, "clustering in 50 groups (cluster jackknife)."),
        ({"groups": [ROWS % 50, ROWS // 50]}, "crossed clustering in 50 groups and 12 groups"),
        ({"groups": [ROWS % 50, ROWS % 10]}, "10 groups (cluster jackknife), in which 50 groups"),
        ({"groups": [ROWS % 10, ROWS % 50]}, "10 groups (cluster jackknife), in which 50 groups"),
        ({"groups": ROWS % 3, "strata": ROWS // 100}, "18 groups, sampled within 6 strata."),
        ({"strata": ROWS % 4, "by": ROWS % 3}, "rows are assumed independent within 4 strata."),
        ({"time": ROWS // 10}, "over 60 periods (equal-weighted cosine estimator)."),
        ({"time": ROWS // 10, "groups": ROWS % 10}, "estimator) and clustering in 10 groups"),
    ],
)
def test_declared_design_replaces_the_independence_assumption(options, expected):
    methods = compare(Y, MODELS, **options).methods
    assert expected in methods
    assert INDEPENDENT not in methods


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "was the prevalence in the scored observations."),
        ({"by": ROWS % 2}, "was the prevalence in each subgroup's scored observations."),
        ({"baseline": 0.25}, "was a constant probability of 0.25."),
        ({"baseline": "uniform"}, "was a uniform distribution over the classes."),
        ({"baseline": "previous"}, "previous model, and the first model's was the prevalence"),
        ({"folds": ROWS % 5}, "Saved predictions from 5 cross-validation folds"),
        ({"folds": ROWS % 5}, "The variance was doubled"),
        ({"sample_weight": WEIGHTS}, "weighted by the supplied weights."),
    ],
)
def test_options_of_saved_predictions(options, expected):
    assert expected in compare(Y, MODELS, **options).methods


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(2, 50), st.integers(2, 50), st.integers(100, 500))
def test_exclusions_add_across_batches(n_missing, n_zero_weight, split_index):
    predictions = np.where(n_missing > ROWS, np.nan, NEW)
    weights = np.where(N_ROWS - n_zero_weight > ROWS, WEIGHTS, 0)
    accumulator = Accumulator(missing="drop")
    for rows in np.split(ROWS, [split_index]):
        accumulator.update(Y[rows], {"m": predictions[rows]}, sample_weight=weights[rows])
    scored = Y[n_missing:-n_zero_weight]
    assert (
        f"scored {len(scored)} observations with {scored.sum():.0f} events, excluding {n_missing} "
        f"observations dropped as incomplete and {n_zero_weight} observations with zero weight."
    ) in pickle.loads(pickle.dumps(accumulator.result())).methods


def test_trials_are_counted_as_observations():
    methods = compare([3, 1, 8], {"m": [0.3, 0.2, 0.7]}, trials=[10, 5, 12]).methods
    assert "27 observations (aggregated in rows of counts or trials) with 12 events." in methods
    assert "observations, even those of one row, are assumed independent." in methods


def test_imputed_copies_are_counted_once():
    predictions = {"m": np.concatenate([OLD, NEW, (OLD + NEW) / 2])}
    methods = compare(np.tile(Y, 3), predictions, imputations=np.repeat([1, 2, 3], N_ROWS)).methods
    assert f"600 observations with {Y.sum():.0f} events per imputation." in methods
    assert "3 imputations were pooled by Rubin's rules." in methods


def test_seeds_are_counted():
    methods = compare(Y, {"m": [OLD, NEW, (OLD + NEW) / 2]}, seeds=True).methods
    assert "scored 600 observations" in methods
    assert "averaged over 3 training seeds" in methods


@pytest.mark.parametrize(
    ("contrast", "expected"),
    [("one_vs_rest", "against the rest"), ("pairwise", "Each pair"), ("threshold", "threshold")],
)
def test_classes_and_contrast(contrast, expected):
    methods = compare(CLASS_CODES, CLASS_MODELS, contrast=contrast).methods
    assert "600 observations in 3 classes (0, 1 and 2)." in methods
    assert expected in methods


def test_labels_are_literal_in_the_paragraph_and_escaped_in_the_report():
    result = compare(
        np.where(Y, "<b>", "z"), {"<i>": OLD, "m": NEW}, baseline="<i>", pos_label="<b>"
    )
    assert f"{Y.sum():.0f} events (“<b>”)" in result.methods
    page = result.to_html()
    assert "<b>" not in page
    assert "<i>" not in page
    assert result.methods in html.unescape(page)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"cv": 3}, "3-fold cross-validation, holding out observations."),
        ({"cv": 3}, "was the prevalence in each fold's training data."),
        ({"cv": 3}, "includes a refit term"),
        ({"cv": 2}, "The variance was doubled"),
        ({"groups": ROWS % 50}, "5-fold cross-validation, holding out whole groups."),
        ({"groups": ROWS % 50, "hold_out": "rows"}, "holding out observations within groups."),
        ({"cv": ShuffleSplit(1, random_state=0)}, "of 1 train-test split, holding out"),
        ({"cv": ShuffleSplit(1, random_state=0)}, "excluding 540 observations never held out."),
        ({"cv": TimeSeriesSplit(3)}, "3 expanding windows, each trained on all earlier rows."),
        ({"cv": TimeSeriesSplit(3, max_train_size=100)}, "of 3 train-test splits"),
        ({"frequency_weight": 3}, "scored 1,800 observations (aggregated"),
    ],
)
def test_cross_validation_scheme(options, expected):
    assert expected in describe_fit(**options)


def test_expanding_windows_exclude_the_first_periods():
    methods = describe_fit(time=ROWS // 10)
    n_events = FEATURE_FRAME["y"][100:].sum()
    assert f"500 observations with {n_events} events, excluding 100 observations never" in methods
    assert "5 expanding windows, each trained on all earlier periods." in methods
    assert "between folds" not in methods


@pytest.mark.parametrize(
    "analyze",
    [
        lambda *data, **options: cross_compare({"m": "a"}, *data, **options),
        lambda *data, **options: attribute("a + b", *data, **options),
    ],
    ids=["cross_compare", "attribute"],
)
def test_unfitted_level_is_not_counted(analyze):
    frame = FEATURE_FRAME.assign(year=2000 + ROWS // 200).astype({"y": float})
    frame.loc[400:, "y"] = 0
    frame.loc[:6, "y"] = np.nan
    methods = analyze(frame, "y", fit_by="year", missing="drop", cv=3).methods
    assert (
        f"393 observations with {frame['y'].sum():.0f} events, excluding 7 observations dropped as "
        "incomplete. The models were fitted separately by year (3 levels); the counts omit 1 level"
    ) in methods
    assert "weight" not in methods


def test_attribution_states_its_subsets():
    methods = attribute("a + b + c", FEATURE_FRAME, "y").methods
    assert "among 3 features by Shapley values, computed exactly from all 8 feature" in methods
    assert "ellipse" not in methods


def test_item_responses_are_clustered_by_person():
    rng = np.random.default_rng(0)
    responses = rng.logistic(size=(80, 5)) < rng.normal(size=(80, 1))
    methods = compare_items(responses, models=["Rasch"], cv=3).methods
    assert f"400 responses to 5 items with {responses.sum()} events." in methods
    assert "3-fold cross-validation, holding out responses within persons." in methods
    assert "clustering in 80 persons" in methods


def test_combination_labels_only_the_sentences_that_differ():
    results = {"A": compare(Y, MODELS), "B": compare(Y, MODELS, groups=ROWS % 50)}
    methods = combine(results).methods
    assert methods.count("scored 600 observations") == 1
    assert "For A, the rows are assumed independent. For B, the variance allows for" in methods


def test_command_line_report_states_censoring_and_repeats(cli):
    times = 1 + ROWS % 10
    statuses = np.array(["censored", "relapse", "death"])[ROWS % 3]
    pd.DataFrame({"days": times, "status": statuses, "a": NEW}).to_csv("d.csv", index=False)
    options = (
        "--outcome status --positive relapse --follow-up days --horizon 5.5 --folds 3 --repeats 2"
    )
    cli("evaluate", "d.csv", *options.split(), "--independent", "--report", "out.html")
    page = html.unescape(Path("out.html").read_text(encoding="utf-8"))
    # Half of the times precede the horizon, and a third of those have each status.
    for expected in (
        "the event “relapse” by time 5.5 of follow-up (days)",
        "500 observations with 100 events, excluding 100 observations censored before the horizon",
        "weighted by the inverse of the Kaplan-Meier probability",
        "3-fold cross-validation, repeated 2 times, holding out observations.",
    ):
        assert expected in page


def test_sampled_attribution_states_both_sources_of_error():
    features, outcome = reference.make_feature_data(200, 8)
    methods = attribute(LogisticRegression(), features, outcome, budget=60).methods
    assert "8 features by Shapley values, estimated from 60 sampled feature subsets." in methods
    assert "the sampling of observations and of subsets." in methods


def test_attribution_by_level_states_the_range_of_group_counts():
    frame = FEATURE_FRAME.assign(year=ROWS // 400)
    methods = attribute("a + b", frame, "y", fit_by="year", groups=ROWS // 10, cv=3).methods
    assert "clustering in 20 to 40 groups per level" in methods
