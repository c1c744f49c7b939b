"""The covariance estimator of each sampling design, at each entry point."""

import io
import itertools

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from sample_data import N_ROWS, NEW, OLD, ROWS, SURVEY_FRAME, Y
from scipy import stats
from sklearn.model_selection import LeaveOneGroupOut
from support import (
    INTERVAL_COLUMNS,
    assert_same_comparison,
    compute_gradient,
    get_covariance,
    get_last_row,
    run_r,
)

from imvpy import Accumulator, attribute, compare, cross_compare

SCORES = np.column_stack([reference.compute_log_likelihoods(Y, p) for p in (OLD, NEW)])
DESIGNS = [
    {"groups": ["person", "item"]},
    {"strata": "stratum"},
    {"strata": "stratum", "groups": "psu", "sample_weight": "weight"},
    {"folds": "k", "groups": "person"},
    {"groups": ["person", "item"], "by": ["sex", "psu"]},
    {"strata": "stratum", "by": "sex", "folds": "k"},
]
CLI_OPTIONS = {
    "groups": "--group",
    "strata": "--strata",
    "folds": "--fold",
    "sample_weight": "--weight",
    "by": "--by",
}
SVYMEAN_SCRIPT = """
options(survey.lonely.psu = "adjust"); d <- read.csv("d.csv")
for (ids in c(~1, ~psu)) {
  design <- survey::svydesign(ids, strata = ~stratum, weights = ~weight, data = d, nest = TRUE)
  for (part in list(design, subset(design, sex == 1)))
    cat(format(c(vcov(survey::svymean(~l0 + l1, part)), survey::degf(part)), digits = 15), "\\n")
}
"""


def compare_models(frame=SURVEY_FRAME, **options):
    return compare("y", ["old", "new"], data=frame, baseline="old", **options)


def compute_cluster_jackknife(groups):
    """Return the delete-one-cluster covariance and the Bell-McCaffrey degrees of freedom."""
    labels, sizes = np.unique(groups, return_counts=True)
    deviations = np.array([SCORES[groups != label].mean(0) - SCORES.mean(0) for label in labels])
    leverages = sizes / N_ROWS
    matrix = np.diag(leverages) - np.outer(leverages, leverages)
    matrix /= np.outer(1 - leverages, 1 - leverages)
    # For independent rows, the expected sum of squares is the trace times the mean's variance.
    covariance = deviations.T @ deviations / np.trace(matrix)
    return covariance, np.trace(matrix) ** 2 / (matrix**2).sum()


def test_one_way_and_two_way_cluster_covariance_match_jackknife():
    person_covariance, person_dof = compute_cluster_jackknife(SURVEY_FRAME["person"].to_numpy())
    item_covariance, item_dof = compute_cluster_jackknife(SURVEY_FRAME["item"].to_numpy())
    covariance, dof = get_covariance(compare_models(groups="person"))
    assert covariance == approx(person_covariance)
    assert dof == approx(person_dof)
    covariance, dof = get_covariance(compare_models(groups=["person", "item"]))
    assert covariance == approx(person_covariance + item_covariance)
    gradient = compute_gradient(SCORES.mean(0))
    variances = [gradient @ part @ gradient for part in (person_covariance, item_covariance)]
    satterthwaite = sum(variances) ** 2 / sum(np.square(variances) / [person_dof, item_dof])
    assert dof == approx(satterthwaite, rel=1e-4)


@pytest.mark.parametrize("groups", [["person", "school"], ["school", "person"]])
def test_nested_groups_reduce_to_the_outer_grouping(groups):
    frame = SURVEY_FRAME.assign(school=[f"s{person // 3}" for person in SURVEY_FRAME["person"]])
    expected = compare_models(frame, groups="school")
    assert_same_comparison(compare_models(frame, groups=groups), expected)


@pytest.mark.parametrize("n_copies", [1, 2, 10])
@pytest.mark.parametrize("new", [NEW, np.where(NEW < 0.1, 0, NEW)], ids=["smooth", "clipped"])
def test_copies_of_a_row_grouped_by_row_give_the_ungrouped_interval(n_copies, new):
    y = Y * (new > 0)
    expected = get_last_row(compare(y, {"old": OLD, "new": new}, baseline="old"))
    models = {"old": np.tile(OLD, n_copies), "new": np.tile(new, n_copies)}
    result = compare(np.tile(y, n_copies), models, baseline="old", groups=np.tile(ROWS, n_copies))
    actual = get_last_row(result)
    assert actual[INTERVAL_COLUMNS].tolist() == approx(expected[INTERVAL_COLUMNS].tolist())


def test_stratified_covariance_matches_r_svymean(tmp_path):
    SURVEY_FRAME.assign(l0=SCORES[:, 0], l1=SCORES[:, 1]).to_csv(tmp_path / "d.csv")
    expected_rows = np.loadtxt(io.StringIO(run_r(SVYMEAN_SCRIPT, "survey", cwd=tmp_path)))
    cases = itertools.product([None, "psu"], [(None, 0), ("sex", 1)])
    for (groups, (by, subgroup)), expected in zip(cases, expected_rows, strict=True):
        result = compare_models(strata="stratum", sample_weight="weight", groups=groups, by=by)
        covariance, dof = get_covariance(result, subgroup)
        assert covariance.ravel() == approx(expected[:-1], rel=1e-9)
        # R's degrees of freedom, clusters minus strata, are the upper bound on Satterthwaite's.
        assert dof == approx(expected[-1]) if groups is None else dof <= expected[-1]


def test_stratified_cluster_degrees_of_freedom_are_satterthwaites():
    weights = SURVEY_FRAME["weight"]
    means = np.average(SCORES, axis=0, weights=weights)
    influence = weights * ((SCORES - means) @ compute_gradient(means))
    totals = influence.groupby([SURVEY_FRAME["stratum"], SURVEY_FRAME["psu"]]).sum()
    # Each stratum has three clusters, so two degrees of freedom.
    variances = totals.groupby("stratum").var()
    expected = variances.sum() ** 2 / (variances**2 / (2 + 2)).sum() - 2
    assert expected < 10
    result = compare_models(strata="stratum", groups="psu", sample_weight="weight")
    _, dof = get_covariance(result)
    assert dof == approx(expected, rel=1e-4)


@pytest.mark.parametrize("groups", [None, "psu"])
@pytest.mark.parametrize("by", [None, "sex"])
def test_dropped_survey_rows_give_the_interval_of_zero_weights(groups, by):
    is_dropped = (SURVEY_FRAME["stratum"] < 3) & (SURVEY_FRAME["psu"] == 1)
    incomplete = SURVEY_FRAME.assign(new=SURVEY_FRAME["new"].mask(is_dropped))
    design = {"strata": "stratum", "groups": groups, "by": by}
    expected = compare_models(sample_weight=1.0 * ~is_dropped, **design).table[INTERVAL_COLUMNS]
    actual = compare_models(incomplete, missing="drop", **design)
    pd.testing.assert_frame_equal(actual.table[INTERVAL_COLUMNS], expected, rtol=1e-9)

    # One batch holds nothing but dropped rows.
    accumulator = Accumulator(baseline="old", missing="drop")
    for batch in (incomplete[is_dropped], incomplete[~is_dropped]):
        accumulator.update("y", ["old", "new"], data=batch, **design)
    assert_same_comparison(accumulator.result(), actual)


def test_cross_validation_counts_dropped_survey_clusters():
    is_dropped = (SURVEY_FRAME["stratum"] < 3) & (SURVEY_FRAME["psu"] == 1)
    incomplete = SURVEY_FRAME.assign(new=SURVEY_FRAME["new"].mask(is_dropped))
    design = {"strata": "stratum", "groups": "psu", "cv": LeaveOneGroupOut()}
    zero_weights = {"sample_weight": 1.0 * ~is_dropped, **design}
    actual = cross_compare({"m": "new"}, incomplete, "y", missing="drop", **design)
    ignored = cross_compare({"m": "new"}, SURVEY_FRAME[~is_dropped], "y", **design)
    expected = cross_compare({"m": "new"}, SURVEY_FRAME, "y", **zero_weights)
    # The refit variance differs slightly, since clusters with zero weight are folds too.
    widths = [
        get_last_row(result)["ci_high"] - get_last_row(result)["ci_low"]
        for result in (actual, expected, ignored)
    ]
    assert widths[0] == approx(widths[1], rel=1e-2)
    assert widths[0] > 1.03 * widths[2]


def test_single_cluster_stratum_is_centred_on_the_grand_mean():
    frame = SURVEY_FRAME.assign(psu=SURVEY_FRAME["psu"] * (SURVEY_FRAME["stratum"] > 0))
    influence = pd.DataFrame((SCORES - SCORES.mean(0)) / N_ROWS)
    totals = influence.groupby([frame["stratum"], frame["psu"]]).sum()
    expected = np.outer(totals.loc[0, 0], totals.loc[0, 0])
    for stratum in range(1, 5):
        expected += 3 * np.cov(totals.loc[stratum].T)
    result = compare_models(frame, strata="stratum", groups="psu")
    assert get_covariance(result)[0] == approx(expected)
    assert "1 of the strata has one cluster" in result.notes[-1]


def test_fold_labels_add_the_variance_of_the_fitted_prevalence():
    row = get_last_row(compare(Y, {"new": NEW}, folds=ROWS % 5))
    extra = np.diag([0, 1 / N_ROWS**2])
    low, high, _ = reference.compute_interval(
        Y, None, NEW, extra_covariance=extra, variance_factor=2
    )
    assert [row["ci_low"], row["ci_high"]] == approx([low, high], abs=1e-5)


def test_fold_labels_double_the_sandwich_covariance():
    row = get_last_row(compare_models(folds="k"))
    expected = reference.compute_interval(Y, OLD, NEW, variance_factor=2)
    assert row[INTERVAL_COLUMNS].tolist() == approx(expected, abs=1e-5)
    fold_imvs = [reference.compute_imv(Y[k::5], OLD[k::5], NEW[k::5]) for k in range(5)]
    assert row["fold_mean"] == approx(np.mean(fold_imvs))


@pytest.mark.parametrize("design", DESIGNS, ids=str)
def test_accumulator_dask_and_cli_match_compare(design, cli):
    expected = compare_models(**design)
    accumulator = Accumulator(baseline="old")
    for rows in np.array_split(np.argsort(-NEW), 7):
        accumulator.update("y", ["old", "new"], data=SURVEY_FRAME.iloc[rows], **design)
    assert_same_comparison(accumulator.result(), expected)

    partitioned = dd.from_pandas(SURVEY_FRAME, npartitions=3)
    assert_same_comparison(compare_models(partitioned, **design), expected)

    SURVEY_FRAME.to_csv("p.csv")
    options = [
        f"{CLI_OPTIONS[parameter]}={column}"
        for parameter, columns in design.items()
        for column in np.atleast_1d(columns)
    ]
    rows = cli.rows(
        "compare", "p.csv", "--outcome", "y", "--baseline", "old", "--independent", *options
    )
    actual = pd.DataFrame(rows)[INTERVAL_COLUMNS].to_numpy()
    assert actual == approx(expected.table[INTERVAL_COLUMNS].to_numpy(), abs=1e-6)


def test_leave_one_group_out_subgroup_uses_independent_row_interval():
    result = cross_compare(
        {"m": "new"}, SURVEY_FRAME, "y", cv=LeaveOneGroupOut(), groups="psu", by="psu"
    )
    in_group = SURVEY_FRAME["psu"] == 1
    probabilities = result.predictions["m"][in_group].to_numpy()
    expected = reference.compute_interval(Y[in_group], None, probabilities)[:2]
    assert result.table.loc[1, ["ci_low", "ci_high"]].tolist() == approx(expected, abs=1e-5)
    assert "that group alone" in result.notes[0]


def test_n_groups_counts_only_scored_groups():
    weights = (SURVEY_FRAME["person"] > 19).astype(float)
    assert compare_models(groups="person", sample_weight=weights).n_groups == 20
    is_test = SURVEY_FRAME["item"] <= 3
    splits = [(np.flatnonzero(~is_test), np.flatnonzero(is_test))]
    assert cross_compare({"m": "new"}, SURVEY_FRAME, "y", groups="item", cv=splits).n_groups == 4


def test_cluster_labels_are_nested_within_strata():
    design = {"strata": "stratum", "groups": "psu"}
    assert cross_compare({"m": "new + stratum"}, SURVEY_FRAME, "y", **design).n_groups == 15
    expected = cross_compare({"m": "new"}, SURVEY_FRAME, "y", **design).table["imv"][0]
    assert attribute("new", SURVEY_FRAME, "y", **design).total == approx(expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_clustered_limits_match_reference_with_pseudo_clusters_and_skewness(sign):
    # Two clusters hold the rows with the highest gains, or with the lowest.
    rng = np.random.default_rng(0)
    ranks = np.argsort(np.argsort(SCORES @ [sign, -sign]))
    groups = np.argsort(np.argsort(np.where(ranks < 40, -1, rng.random(N_ROWS)))) // 20
    covariance, dof = compute_cluster_jackknife(groups)
    gradient = compute_gradient(SCORES.mean(0))
    independent = np.cov(SCORES.T, bias=True) / N_ROWS
    design_effect = (gradient @ covariance @ gradient) / (gradient @ independent @ gradient)
    assert 2 < design_effect < 20
    low, _ = reference.compute_cluster_limits(Y, OLD, NEW, covariance, dof, design_effect**2)
    cluster_gains = np.bincount(groups, SCORES @ gradient)
    skewness = stats.skew(cluster_gains) / np.sqrt(len(cluster_gains)) * (1 - design_effect / 20)
    assert sign * skewness > 0.1
    z = stats.norm.ppf(0.975)
    far_covariance = covariance * (1 + max(skewness, 0) * (2 * z**2 + 1) / (6 * z)) ** 2
    _, high = reference.compute_cluster_limits(Y, OLD, NEW, far_covariance, dof, design_effect * 20)
    row = get_last_row(compare_models(groups=groups))
    assert [row["ci_low"], row["ci_high"]] == approx([low, high], abs=1e-5)


def test_large_integer_labels_do_not_make_crossed_groups_look_nested():
    frame = SURVEY_FRAME.assign(code=10**18 + SURVEY_FRAME["item"])
    expected = compare_models(groups=["person", "item"])
    assert_same_comparison(compare_models(frame, groups=["person", "code"]), expected)
