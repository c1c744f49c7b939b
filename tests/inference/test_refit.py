"""The variance that refitting adds to cross-validated intervals."""

import numpy as np
import pandas as pd
import pytest
import reference
import sample_data
from pytest import approx
from sklearn.model_selection import KFold, ShuffleSplit, TimeSeriesSplit
from support import INTERVAL_COLUMNS, get_last_row, make_converged_logistic

from imvpy import cross_compare

ROWS = np.arange(240)
X, Y = reference.make_feature_data(len(ROWS), 3)
SPLITS = list(KFold(4, shuffle=True, random_state=0).split(X))


def compute_logistic_interval(y, **options):
    result = cross_compare({"m": make_converged_logistic()}, X, y, **options)
    return get_last_row(result)[INTERVAL_COLUMNS].tolist()


@pytest.mark.parametrize("sample_weight", [None, 1.0 + ROWS % 5])
@pytest.mark.parametrize("y", [Y, Y * (ROWS % 3 == 0), Y * (ROWS % 7 == 0)])
def test_interval_includes_refit_covariance(sample_weight, y):
    weights = np.ones(len(y)) if sample_weight is None else sample_weight
    # Every fold's model predicts every row.
    prevalence = np.empty((len(SPLITS), len(y)))
    probabilities = np.empty_like(prevalence)
    test_fold = np.empty(len(y), int)
    for fold, (train, test) in enumerate(SPLITS):
        model = make_converged_logistic().fit(X[train], y[train], weights[train])
        prevalence[fold] = np.average(y[train], weights=weights[train])
        probabilities[fold] = model.predict_proba(X)[:, 1]
        test_fold[test] = fold
    scores = np.stack(
        [reference.compute_log_likelihoods(y, p) for p in (prevalence, probabilities)], axis=-1
    )
    refit_covariance = np.zeros((2, 2))
    for row, fold in enumerate(test_fold):
        deviations = np.delete(scores[:, row], fold, axis=0)
        deviations -= deviations.mean(0)
        refit_covariance += 3 / 2 * (weights[row] / weights.sum()) ** 2 * deviations.T @ deviations
    expected = reference.compute_interval(
        y,
        prevalence[test_fold, ROWS],
        probabilities[test_fold, ROWS],
        weights,
        extra_covariance=refit_covariance,
    )

    options = {"cv": SPLITS, "sample_weight": sample_weight}
    assert compute_logistic_interval(y, **options) == approx(expected, abs=1e-5)
    # Groups of one row reach the same term through group totals.
    assert compute_logistic_interval(y, groups=ROWS, **options) == approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("cv", "variance_factor"),
    [(KFold(2), 2), (TimeSeriesSplit(3), 1), (ShuffleSplit(1, test_size=0.5, random_state=0), 1)],
)
def test_variance_without_refit_term_is_doubled_only_if_folds_train_on_each_other(
    cv, variance_factor
):
    rows, prevalence, probabilities = reference.predict_out_of_fold(
        make_converged_logistic, X, Y, cv.split(X)
    )
    expected = reference.compute_interval(
        Y[rows], prevalence, probabilities, variance_factor=variance_factor
    )
    assert compute_logistic_interval(Y, cv=cv) == approx(expected, abs=1e-5)


@pytest.mark.parametrize("groups", [None, ROWS])
def test_repeated_identical_folds_do_not_narrow_the_interval(groups):
    def compute_estimates(n_repeats):
        frame = pd.DataFrame(X, columns=list("abc"))
        result = cross_compare({"m": "a + b"}, frame, Y, cv=SPLITS * n_repeats, groups=groups)
        return get_last_row(result)[["imv", "n", *INTERVAL_COLUMNS]].tolist()

    assert compute_estimates(3) == approx(compute_estimates(1))


@pytest.mark.parametrize("groups", [None, sample_data.GROUPS])
def test_refit_term_in_ranking_is_independent_of_baseline(groups):
    result = cross_compare(
        {"a": "a", "ab": "a + c"},
        sample_data.FEATURE_FRAME,
        "y",
        groups=groups,
        sample_weight=sample_data.WEIGHTS,
    )
    pd.testing.assert_frame_equal(result.ranking(), result.against("a").ranking())


@pytest.mark.parametrize("groups", [None, ROWS // 2])
def test_interval_does_not_jump_where_the_refit_variance_samples_the_folds(groups):
    frame = pd.DataFrame(X, columns=list("abc"))
    widths = []
    for n_folds in (50, 51, 120):
        row = get_last_row(cross_compare({"m": "a + b + c"}, frame, Y, cv=n_folds, groups=groups))
        widths.append(row["ci_high"] - row["ci_low"])
    assert widths == approx([widths[0]] * 3, rel=0.03)
