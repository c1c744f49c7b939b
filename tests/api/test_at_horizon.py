"""Censored outcomes at a horizon, with inverse probability of censoring weights."""

import io

import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sample_data import N_ROWS, ROWS, SURVEY_FRAME, Y
from scipy import stats
from support import run_r

from imvpy import InputError, at_horizon, compare


@given(seed=st.integers(0, 10_000), decimals=st.sampled_from([9, 0]))
def test_weighted_outcome_mean_equals_kaplan_meier_risk(seed, decimals):
    # Rounding to zero decimals creates ties.
    rng = np.random.default_rng(seed)
    event_times, censoring_times = rng.exponential(6, (2, 80)).round(decimals)
    time = np.append(np.minimum(event_times, censoring_times), 9)
    event = np.append(event_times <= censoring_times, False)
    outcome, weights = at_horizon(time, event, 5)
    survival = stats.ecdf(stats.CensoredData.right_censored(time, ~event)).sf
    assert weights @ outcome / len(time) == approx(1 - survival.evaluate(5))
    assert weights.mean() == approx(1)


@pytest.mark.parametrize(
    ("time", "event", "message"),
    [
        ([1, -2], [1, 0], "row 1: -2.0 is neg"),
        ([1, 9], [1, 2], "row 1: 2 is not"),
        ([1, 2], [1, 0], "nobody"),
    ],
)
def test_at_horizon_rejects_invalid_follow_up(time, event, message):
    with pytest.raises(InputError, match=message):
        at_horizon(time, event, 5)


MGUS2_SCRIPT = """
library(survival)
d <- with(subset(mgus2, !is.na(mspike)), data.frame(
  time = ifelse(pstat == 1, ptime, futime), status = ifelse(pstat == 1, 1, 2 * death),
  weight = (id %% 4) * age / 70
))
get_incidence <- function(w) {
  fit <- survfit(Surv(time, factor(status)) ~ 1, d[w > 0, ], weights = w[w > 0])
  summary(fit, times = 240)$pstate[, 2]
}
d$unweighted <- get_incidence(rep(1, nrow(d)))
d$weighted <- get_incidence(d$weight)
write.csv(d, row.names = FALSE)
"""


def test_incidence_equals_aalen_johansen_estimate():
    frame = pd.read_csv(io.StringIO(run_r(MGUS2_SCRIPT, "survival")))
    assert frame["unweighted"][0] == approx(0.1003, abs=5e-5)
    names = frame["status"].map({0: "censor", 1: "pcm", 2: "death"})
    for status, cause in ((frame["status"], 1), (names, "pcm")):
        for column, weight in (("unweighted", None), ("weighted", frame["weight"])):
            y, weights = at_horizon(frame["time"], status, 240, cause=cause, sample_weight=weight)
            assert np.average(y, weights=weights) == approx(frame[column][0], abs=1e-12)


@given(seed=st.integers(0, 10_000))
def test_integer_weights_equal_repeated_rows(seed):
    rng = np.random.default_rng(seed)
    time = np.append(rng.integers(0, 8, 40), 9)
    status = np.append(rng.integers(0, 3, 39), [1, 0])
    counts = np.append(rng.integers(0, 4, 39), [1, 1])
    _, weights = at_horizon(time, status, 5, cause=1, sample_weight=counts)
    rows = np.repeat(np.arange(len(time)), counts)
    _, expanded_weights = at_horizon(time[rows], status[rows], 5, cause=1)
    assert weights == approx(np.bincount(rows, expanded_weights))
    assert weights.sum() == approx(counts.sum())


@pytest.mark.parametrize(
    ("status", "options", "message"),
    [
        ([0, 1, 2], {}, "row 2: 2 is not.*cause="),
        ([0, 1, 2], {"cause": 3}, "3 is not a status"),
        ([0, 1, 2], {"cause": 0}, "0 denotes censoring"),
        ([1, 2, 2], {"cause": 2}, "Recode censoring as 0"),
        (pd.Categorical(["alive", "dead", "ill"]), {"cause": "ill"}, "Recode censoring as 0"),
        (["no", "censored", "ill"], {"cause": "ill"}, "both 'no' and 'censored'"),
        ([0, 1, 1], {"sample_weight": [1, -1, 1]}, "sample_weight, row 1"),
        ([0, 1, 1], {"sample_weight": [1, 0, 0]}, "nobody"),
    ],
)
def test_at_horizon_rejects_invalid_statuses_and_weights(status, options, message):
    with pytest.raises(InputError, match=message):
        at_horizon([1, 2, 9], status, 5, **options)


@pytest.mark.parametrize("horizon", [2.3, 2.7])
@pytest.mark.parametrize("time_type", [np.float32, np.float64])
@pytest.mark.parametrize("horizon_type", [np.float32, float])
def test_float32_time_at_horizon_equals_decimal_time(horizon, time_type, horizon_type):
    time = np.array([horizon, horizon, 9], time_type)
    y, weights = at_horizon(time, [1, 0, 0], horizon_type(horizon))
    assert y.tolist() == [1, 0, 0]
    assert weights.tolist() == [1, 1, 1]


def test_cli_follow_up_matches_at_horizon(cli):
    time = 1 + np.random.default_rng(0).exponential(5, N_ROWS)
    time[3] = np.nan
    frame = SURVEY_FRAME[["y", "new", "sex"]].assign(t=time)
    frame.assign(y=np.where(Y, "dead", "alive")).to_csv("p.csv")
    follow_up = ["--follow-up", "t", "--horizon", 4, "--positive", "dead"]
    arguments = ["p.csv", "--outcome", "y", *follow_up, "--by", "sex"]
    assert "row 5, column 't'" in cli.error("compare", *arguments)

    frame = frame.dropna()
    y, weights = at_horizon(frame["t"], frame["y"], 4, by=frame["sex"])
    rows = frame["sex"].to_numpy() == 0
    prevalence = np.average(y[rows], weights=weights[rows])
    expected = reference.compute_imv(y[rows], prevalence, frame["new"][rows], weights[rows])
    assert cli.rows("compare", *arguments, "--drop-missing")[0]["imv"] == approx(expected)
    assert "Features: 'new', 'sex'." in cli("evaluate", *arguments, "--drop-missing").err


def test_missing_outcome_error_mentions_censoring(cli):
    with pytest.raises(InputError, match=r"censored.*at_horizon"):
        compare([1, None, 0], {"m": 0.5})
    SURVEY_FRAME.assign(y=SURVEY_FRAME["y"].mask(ROWS == 3)).to_csv("p.csv")
    arguments = "compare p.csv --outcome y --model new --independent"
    assert "--follow-up" in cli.error(*arguments.split())


def test_evaluate_drops_rows_with_missing_status_or_time(cli):
    frame = SURVEY_FRAME[["y", "new"]].assign(t=1.0 + ROWS % 7)
    frame.drop(index=[3, 5]).to_csv("complete.csv", index=False)
    incomplete = frame.assign(y=frame["y"].mask(ROWS == 3), t=frame["t"].mask(ROWS == 5))
    incomplete.to_csv("raw.csv", index=False)
    options = ["--outcome", "y", "--follow-up", "t", "--horizon", 4]
    (expected,) = cli.rows("evaluate", "complete.csv", *options)
    (actual,) = cli.rows("evaluate", "raw.csv", *options)
    assert actual["imv"] == approx(expected["imv"])
