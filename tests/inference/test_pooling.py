"""Multiple imputations and training seeds."""

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from sample_data import CLASS_CODES, CLASS_MODELS, N_ROWS, NEW, OLD, ROWS, Y
from scipy.special import expit, logit, softmax
from support import (
    INTERVAL_COLUMNS,
    assert_same_comparison,
    compute_gradient,
    get_covariance,
    run_r,
)

from imvpy import InputError, compare, cross_compare

COPY_COUNT = 4
NOISE = np.random.default_rng(1).normal(size=(COPY_COUNT, N_ROWS))
# (COPY_COUNT, N_ROWS)
NEW_COPIES = expit(logit(NEW) * np.array([[0.5], [1], [1.2], [1.6]]) + 0.3 * NOISE)
# (COPY_COUNT, N_ROWS, 2)
SCORES = np.array(
    [
        np.column_stack([reference.compute_log_likelihoods(Y, p) for p in (OLD, new)])
        for new in NEW_COPIES
    ]
)
COPIES = [
    pd.DataFrame(
        {"y": Y, "old": OLD, "new": new, "copy": index + 1, "site": ROWS % 40, "day": ROWS // 2}
    ).assign(weight=1 + OLD, stratum=ROWS % 4, half=ROWS // 300)
    for index, new in enumerate(NEW_COPIES)
]
STACKED = pd.concat(COPIES, ignore_index=True)
DESIGNS = [
    {},
    {"groups": "site", "sample_weight": "weight"},
    {"strata": "stratum", "groups": "site", "by": "half"},
    {"strata": "stratum"},
    {"time": "day", "groups": "site"},
]


def compare_models(frame, **options):
    return compare("y", ["old", "new"], data=frame, baseline="old", **options)


def compute_imv_of_means(means):
    baseline, model = reference.compute_weight(means)
    return model / baseline - 1


def test_imputations_match_rubins_rules_in_r(tmp_path):
    means = SCORES.mean((0, 1))
    gradient = compute_gradient(means)
    np.savetxt(tmp_path / "scores.txt", SCORES @ gradient)
    script = """
    s <- as.matrix(read.table("scores.txt"))
    variances <- as.list(apply(s, 1, var) / ncol(s))
    pooled <- mitools::MIcombine(as.list(rowMeans(s)), variances, df.complete = ncol(s) - 1)
    cat(format(c(vcov(pooled), pooled$df, pooled$missinfo), digits = 12))
    """
    variance, dof, fmi = map(float, run_r(script, "mitools", cwd=tmp_path).split())
    result = compare_models(STACKED, imputations="copy")
    covariance, actual_dof = get_covariance(result)
    # Each copy's rows are centred on the pooled mean, which adds about B / n.
    assert gradient @ covariance @ gradient == approx(variance, rel=2 / N_ROWS)
    assert actual_dof == approx(dof, rel=0.01)
    row = result.table.iloc[0]
    assert row["fmi"] == approx(fmi, abs=0.005)
    assert row[["imv", "n", "events"]].tolist() == approx(
        [compute_imv_of_means(means), N_ROWS, Y.sum()]
    )
    assert "Imputations: 4" in repr(result)


@pytest.mark.parametrize("design", DESIGNS[:4], ids=str)
def test_within_imputation_variance_is_the_mean_of_each_copys(design):
    by_copy = [compare_models(copy, **design) for copy in COPIES]
    within = np.mean([get_covariance(result)[0] for result in by_copy], axis=0)
    losses = [result.table.loc[0, ["baseline_log_loss", "log_loss"]].tolist() for result in by_copy]
    expected = within + (1 + 1 / COPY_COUNT) * np.cov(np.array(losses).T)
    interleaved = STACKED.iloc[np.arange(len(STACKED)).reshape(COPY_COUNT, -1).T.ravel()]
    covariance, _ = get_covariance(compare_models(interleaved, imputations="copy", **design))
    assert covariance == approx(expected, rel=0.03)


@pytest.mark.parametrize("design", DESIGNS, ids=str)
@pytest.mark.parametrize("n_classes", [2, 3, 70])
def test_identical_replicates_give_the_result_of_one(design, n_classes):
    rng = np.random.default_rng(0)
    y = rng.permutation(ROWS % n_classes)
    models = {
        signal: softmax(
            signal * np.eye(n_classes)[y] + rng.normal(0, 0.5, (N_ROWS, n_classes)), axis=1
        )
        for signal in (0.3, 0.35, 0.4)
    }
    expected = compare(y, models, data=COPIES[0], **design)
    seeded = compare(
        y, {name: [p, p] for name, p in models.items()}, data=COPIES[0], seeds=True, **design
    )
    tiled = {name: np.tile(p, (COPY_COUNT, 1)) for name, p in models.items()}
    imputed = compare(np.tile(y, COPY_COUNT), tiled, data=STACKED, imputations="copy", **design)
    # Barnard and Rubin's degrees of freedom are about two below those of the complete data.
    for actual, tolerance in ((seeded, 1e-6), (imputed, 0.1)):
        half_widths = [
            result.overall["ci_high"] - result.overall["imv"] for result in (actual, expected)
        ]
        assert half_widths[0].tolist() == approx(half_widths[1].tolist(), rel=tolerance)
        assert actual.overall["imv"].tolist() == approx(expected.overall["imv"].tolist())
        assert actual.ranking()["model"].tolist() == expected.ranking()["model"].tolist()
        assert actual.table["n"].tolist() == expected.table["n"].tolist()


def test_incomplete_original_is_left_out_and_a_complete_copy_zero_is_kept():
    expected = compare_models(STACKED, imputations="copy")
    original = COPIES[0].assign(copy=0, new=np.where(ROWS % 5, NEW, np.nan))
    with_original = pd.concat([original, STACKED], ignore_index=True)
    assert_same_comparison(compare_models(with_original, imputations="copy"), expected)
    assert_same_comparison(compare_models(STACKED, imputations=STACKED["copy"] - 1), expected)
    # A model that accepts missing features has predictions for mice's original too.
    predicted = with_original.fillna(0.5).rename(columns={"copy": ".imp"})
    assert_same_comparison(compare_models(predicted, imputations=".imp"), expected)


def test_observation_that_is_incomplete_in_one_copy_is_dropped_from_all():
    incomplete = STACKED.assign(new=STACKED["new"].mask(STACKED.index == N_ROWS + 7))
    result = compare_models(incomplete, imputations="copy", missing="drop")
    expected = compare_models(STACKED[STACKED.index % N_ROWS != 7], imputations="copy")
    assert result.dropped == 1
    pd.testing.assert_frame_equal(result.table[INTERVAL_COLUMNS], expected.table[INTERVAL_COLUMNS])


def test_imputed_outcome_needs_the_original_and_gets_a_note():
    flipped = STACKED.assign(y=STACKED["y"] ^ (STACKED.index == N_ROWS + 3))
    with pytest.raises(InputError, match=r"row 603.*in the copy 2.*copy labelled 0"):
        compare_models(flipped, imputations="copy")
    original = COPIES[0].assign(copy=0, y=np.where(ROWS == 3, np.nan, Y))
    result = compare_models(pd.concat([original, flipped], ignore_index=True), imputations="copy")
    assert "outcomes are imputed" in result.notes[0]


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (STACKED[:-1], {}, "row 1800: the copy 4 has 599 rows, but 1 has 600"),
        (COPIES[0], {}, "fewer than two completed copies"),
        (pd.concat([COPIES[0], COPIES[1][::-1]]), {}, "Sort every copy into the same order"),
        (STACKED, {"groups": np.arange(len(STACKED)) % 7}, "groups, row 600"),
        (STACKED, {"by": np.arange(len(STACKED)) < 50}, "some imputed copies have no rows in True"),
    ],
)
def test_invalid_copies_are_refused(frame, options, message):
    with pytest.raises(InputError, match=message):
        compare_models(frame, imputations="copy", **options)


@pytest.mark.parametrize("column", [".imp", "_mi_m", "copy"])
def test_undeclared_copies_stop_and_name_the_option(column):
    frame = STACKED.rename(columns={"copy": column})
    with pytest.raises(InputError, match="imputations="):
        compare_models(frame)
    with pytest.raises(InputError, match="imputations="):
        cross_compare({"m": "new"}, frame, "y")
    assert compare_models(frame, by=column).table["n"].tolist() == [N_ROWS] * COPY_COUNT


@pytest.mark.parametrize("y", [ROWS % 2, ROWS // 3 % 2, ROWS // 60 % 2])
def test_regular_outcome_is_not_taken_for_copies(y):
    assert compare(y, {"m": NEW}).table["n"].item() == N_ROWS


@pytest.mark.parametrize("design", [{}, {"groups": "site"}, {"time": "day"}], ids=str)
def test_cross_validation_fits_each_copy_on_the_same_folds(design):
    models = {"old": "old", "new": "old + new"}
    options = design | {"baseline": "old"}
    by_copy = [cross_compare(models, copy, "y", **options) for copy in COPIES]
    result = cross_compare(models, STACKED, "y", imputations="copy", **options)
    expected = np.vstack([copy.predictions for copy in by_copy])
    assert result.predictions.to_numpy() == approx(expected, abs=1e-7)
    losses = np.array(
        [copy.table.loc[0, ["baseline_log_loss", "log_loss"]].tolist() for copy in by_copy]
    )
    within = np.mean([get_covariance(copy)[0] for copy in by_copy], axis=0)
    assert get_covariance(result)[0] == approx(within + 1.25 * np.cov(losses.T), rel=0.01)
    assert result.table["n"].item() == by_copy[0].table["n"].item()


def test_seeds_average_scores_and_add_their_variance():
    result = compare(Y, {"old": OLD, "new": NEW_COPIES}, baseline="old", seeds=True)
    rows = np.cov(SCORES.mean(0).T) / N_ROWS
    between = np.cov(SCORES.mean(1).T) / COPY_COUNT
    covariance, dof = get_covariance(result)
    assert covariance == approx(rows + between)
    gradient = compute_gradient(SCORES.mean((0, 1)))
    share = gradient @ between @ gradient / (gradient @ covariance @ gradient)
    assert 1 / dof == approx(share / (COPY_COUNT - 1) + (1 - share) / (N_ROWS - 1), rel=1e-4)
    seed_imvs = [reference.compute_imv(Y, OLD, p) for p in NEW_COPIES]
    expected = [compute_imv_of_means(SCORES.mean((0, 1))), np.std(seed_imvs, ddof=1), N_ROWS]
    assert result.table.loc[0, ["imv", "seed_sd", "n"]].tolist() == approx(expected)

    frame = pd.DataFrame(NEW_COPIES.T, columns=list("abcd")).assign(y=Y, old=OLD)
    named = compare(
        "y", {"old": "old", "new": list("abcd")}, data=frame, baseline="old", seeds=True
    )
    assert_same_comparison(named, result)
    assert "seed SD" in result.to_html()


def test_seeds_of_class_columns_match_each_contrasts_reference():
    y = CLASS_CODES
    probabilities = CLASS_MODELS["true"]
    seeds = [softmax(power * np.log(probabilities), axis=1) for power in (0.6, 1, 1.5)]
    table = compare(y, {"m": seeds}, seeds=True, by=ROWS % 2).table
    for row in table.itertuples():
        rows = row.subgroup == ROWS % 2
        events = (y[rows] == row.contrast).astype(int)
        scores = [reference.compute_log_likelihoods(events, p[rows, row.contrast]) for p in seeds]
        assert row.log_loss == approx(-np.mean(scores))
        imvs = [reference.compute_imv(events, events.mean(), p[rows, row.contrast]) for p in seeds]
        assert row.seed_sd == approx(np.std(imvs, ddof=1))


def test_shared_seeds_narrow_the_difference_between_subgroups():
    y = np.tile(Y, 20)
    seeds = np.tile(expit(logit(NEW) * np.linspace(0.2, 1, 8)[:, None]), 20)
    result = compare(y, {"m": seeds}, seeds=True, by=np.arange(len(y)) // N_ROWS % 2)
    half_width = (result.table["ci_high"] - result.table["ci_low"]).mean() / 2
    assert result.differences()["ci_high"].item() < 1.2 * half_width


def test_one_seeds_certain_error_gets_a_note():
    seeds = [NEW, np.where(ROWS == 0, 1 - Y, NEW)]
    assert "certain and wrong" in compare(Y, {"m": seeds}, seeds=True).notes[0]


@pytest.mark.parametrize(
    ("predictions", "options", "message"),
    [
        ({"m": [NEW]}, {}, "it has one seed"),
        ({"m": NEW}, {}, "every model has one seed"),
        ({"m": NEW_COPIES.T}, {}, "first axis is the seed"),
        ({"a": NEW_COPIES, "b": NEW_COPIES[:2]}, {}, "'a' has 4 seeds, but 'b' has 2"),
        ({"m": [NEW, NEW[1:]]}, {}, r"predictions\['m'\]\[1\]: its length is 599"),
        ({"m": NEW_COPIES}, {"imputations": ROWS % 2}, "cannot be combined with imputations"),
    ],
)
def test_invalid_seeds_are_refused(predictions, options, message):
    with pytest.raises(InputError, match=message):
        compare(Y, predictions, seeds=True, **options)


def test_undeclared_seeds_name_the_option():
    with pytest.raises(InputError, match=r"4 sets of predictions.*seeds=True"):
        compare(Y, {"m": list(NEW_COPIES)})
