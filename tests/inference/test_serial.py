"""Time series and panels."""

import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from sample_data import CLASS_CODES, CLASS_MODELS, N_ROWS, NEW, OLD, ROWS, Y
from scipy.fft import dct
from sklearn.model_selection import TimeSeriesSplit
from support import assert_same_comparison, compute_gradient, get_covariance

from imvpy import Accumulator, InputError, attribute, compare, cross_compare

SCORES = np.column_stack([reference.compute_log_likelihoods(Y, p) for p in (OLD, NEW)])
FRAME = pd.DataFrame({"y": Y, "old": OLD, "new": NEW, "day": ROWS // 3, "site": ROWS * 7 % 20})


def compare_models(frame=FRAME, **options):
    return compare("y", ["old", "new"], data=frame, baseline="old", **options)


def compute_cosine_covariance(n_periods, n_cosines):
    """Return the equal-weighted cosine estimator, from SciPy's discrete cosine transform."""
    period_means = SCORES.reshape(n_periods, -1, 2).mean(1)
    projections = dct(period_means, norm="ortho", axis=0)[1 : 1 + n_cosines]
    return projections.T @ projections / n_cosines / n_periods


@pytest.mark.parametrize(("n_periods", "n_cosines"), [(200, 12), (50, 5), (4, 2), (2, 1)])
def test_covariance_matches_discrete_cosine_transform(n_periods, n_cosines):
    covariance, dof = get_covariance(compare_models(time=ROWS * n_periods // N_ROWS))
    assert covariance == approx(compute_cosine_covariance(n_periods, n_cosines))
    assert dof == n_cosines


def test_panel_adds_the_clusters_excess_variance():
    groups = np.argsort(np.argsort(SCORES @ [-1, 1])) // 20
    totals = pd.DataFrame(SCORES - SCORES.mean(0)).groupby(groups).sum().to_numpy() / N_ROWS
    clustered = totals.T @ totals * len(totals) / (len(totals) - 1)
    independent = np.cov(SCORES.T, bias=True) / N_ROWS
    expected = compute_cosine_covariance(200, 12) + clustered - independent
    covariance, _ = get_covariance(compare_models(time="day", groups=groups))
    gradient = compute_gradient(SCORES.mean(0))
    assert gradient @ covariance @ gradient == approx(gradient @ expected @ gradient, rel=1e-5)


@settings(max_examples=10, deadline=None)
@given(
    seed=st.integers(0, 1000),
    design=st.sampled_from([{}, {"groups": "site"}, {"by": "half", "sample_weight": "weight"}]),
)
def test_result_ignores_row_order_batches_and_period_type(seed, design):
    frame = FRAME.assign(half=ROWS % 2, weight=1 + NEW)
    expected = compare_models(frame, time="day", **design)
    shuffled = frame.sample(frac=1, random_state=seed)
    shuffled["day"] = pd.Timestamp("2001-01-01") + pd.to_timedelta(shuffled["day"], "D")
    accumulator = Accumulator(baseline="old")
    for start in range(0, N_ROWS, 250):
        accumulator.update("y", ["old", "new"], data=shuffled[start:][:250], time="day", **design)
    assert_same_comparison(accumulator.result(), expected)
    assert_same_comparison(compare_models(shuffled, time="day", **design), expected)


def test_each_subgroup_is_its_own_series_and_one_period_uses_its_rows():
    by = np.minimum(ROWS // 3, 150) % 150 > 0
    table = compare_models(time="day", by=np.where(ROWS < 3, 2, by)).table
    alone = compare_models(FRAME[by], time="day").table
    assert table.loc[1, ["ci_low", "ci_high"]].tolist() == approx(
        alone.loc[0, ["ci_low", "ci_high"]].tolist()
    )
    years = ROWS // 150
    by_year = compare_models(time=years, by=years).table
    pd.testing.assert_series_equal(by_year["ci_low"], compare_models(by=years).table["ci_low"])
    assert by_year["note"].str.contains("single period").all()


def test_shared_periods_narrow_the_difference_between_subgroups():
    copies = pd.concat([FRAME.assign(arm="a"), FRAME.assign(arm="b")], ignore_index=True)
    later = copies.assign(day=copies["day"] + 200 * (copies["arm"] == "b"))
    widths = [
        compare_models(frame, time="day", by="arm").differences()["ci_high"].item()
        for frame in (copies, later)
    ]
    assert widths[0] < 0.85 * widths[1]


@pytest.mark.parametrize("design", [{}, {"groups": ROWS % 30}])
def test_overall_score_and_ranking_have_intervals(design):
    y = CLASS_CODES
    probabilities = CLASS_MODELS["true"]
    models = {
        power: probabilities**power / (probabilities**power).sum(1, keepdims=True)
        for power in (0.2, 0.5, 1)
    }
    result = compare(y, models, time=ROWS // 3, **design)
    # The rows are independent, so the interval is like theirs.
    widths = [
        table["ci_high"] - table["ci_low"] for table in (result.overall, compare(y, models).overall)
    ]
    assert (widths[0] / widths[1]).between(0.5, 2).all()
    assert result.ranking()["among_best"].tolist()[::2] == [True, False]


def test_fold_count_trains_only_on_earlier_periods():
    X, y = reference.make_feature_data(N_ROWS, 2)
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(y=y, day=ROWS // 3, site=ROWS % 20)
    options = {"time": "day", "groups": "site"}
    expected = cross_compare(
        {"m": "a + b"}, frame, "y", cv=TimeSeriesSplit(4, test_size=120), **options
    )
    shuffled = frame.sample(frac=1, random_state=0)
    result = cross_compare({"m": "a + b"}, shuffled, "y", cv=4, **options)
    assert_same_comparison(result, expected)
    assert attribute("a + b", shuffled, "y", cv=4, **options).total == approx(
        expected.table["imv"].item()
    )

    shuffled.loc[shuffled["day"] >= 160, "y"] ^= 1
    changed = cross_compare({"m": "a + b"}, shuffled, "y", cv=4, **options)
    pd.testing.assert_frame_equal(changed.predictions, result.predictions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": np.where(ROWS % 2, "May", "June")}, "row 0: 'June' is not a number or a date"),
        ({"time": "day", "strata": "site"}, "time: it cannot be combined with strata"),
        ({"time": "day", "groups": ["site", "y"]}, "one column with time"),
    ],
)
def test_invalid_time_is_refused_by_name(options, message):
    with pytest.raises(InputError, match=message):
        compare_models(**options)
