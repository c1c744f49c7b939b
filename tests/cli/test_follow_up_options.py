"""Competing risks, weights and stacked copies with --follow-up."""

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from support import assert_same_rows, run_r

from imvpy import at_horizon

OPTIONS = ["--outcome", "status", "--follow-up", "t", "--horizon", 2.3, "--positive", 1]


def make_cohort(n_rows=200):
    rng = np.random.default_rng(0)
    risk = rng.uniform(0.1, 0.9, n_rows)
    weight = rng.choice([1.5, 6.5], n_rows)
    # Censoring is faster in the oversampled stratum.
    times = rng.exponential([2 * weight, 2 / risk, np.full(n_rows, 8)]).round(1)
    columns = {"t": times.min(0), "status": times.argmin(0), "p": risk, "w": weight}
    return pd.DataFrame(columns).assign(count=rng.integers(0, 4, n_rows))


def test_fine_gray_model_beats_naive_cox_model(cli):
    script = """
    library(survival)
    d <- subset(mgus2, !is.na(mspike))
    d$t <- ifelse(d$pstat == 1, d$ptime, d$futime)
    d$status <- factor(ifelse(d$pstat == 1, 1, 2 * d$death), 0:2, c("censor", "pcm", "death"))
    get_risk <- function(fit) 1 - c(summary(survfit(fit, d, se.fit = FALSE), times = 240)$surv)
    expanded <- finegray(Surv(t, status) ~ age + mspike, d)
    d$fine_gray <- get_risk(
      coxph(Surv(fgstart, fgstop, fgstatus) ~ age + mspike, expanded, weights = fgwt)
    )
    d$cox <- get_risk(coxph(Surv(t, status == "pcm") ~ age + mspike, d))
    d <- d[c("t", "status", "cox", "fine_gray")]
    write.csv(d, "p.csv", row.names = FALSE)
    d$status <- haven::labelled(as.integer(d$status) - 1L, c(alive = 0L, pcm = 1L, death = 2L))
    haven::write_dta(d, "p.dta")
    """
    run_r(script, "survival", "haven")
    options = ["--outcome", "status", "--follow-up", "t", "--horizon", 240, "--baseline", "cox"]
    assert "--positive" in cli.error("compare", "p.csv", *options)
    expected = cli.rows("compare", "p.csv", *options, "--positive", "pcm")
    assert expected[0]["imv"] > 0
    assert_same_rows(cli.rows("compare", "p.dta", *options, "--positive", 1), expected)


def test_censoring_curve_uses_weights_and_frequencies(cli):
    frame = make_cohort()
    frame.to_csv("counts.csv", index=False)
    rows = frame.loc[frame.index.repeat(frame["count"])]
    rows.to_csv("rows.csv", index=False)
    y, weights = at_horizon(rows["t"], rows["status"], 2.3, cause=1, sample_weight=rows["w"])
    expected = cli.rows("compare", "rows.csv", *OPTIONS, "--weight", "w", "--independent")
    prevalence = np.average(y, weights=weights)
    assert expected[0]["imv"] == approx(reference.compute_imv(y, prevalence, rows["p"], weights))
    actual = cli.rows("compare", "counts.csv", *OPTIONS, "--weight", "w", "--frequency", "count")
    assert_same_rows(actual, expected)


def test_float32_times_equal_text_times(cli):
    frame = make_cohort()
    frame.loc[:20, "t"] = 2.3
    frame.to_csv("p.csv", index=False)
    frame.astype({"t": np.float32}).to_parquet("p.parquet")
    frame.astype({"t": np.float32}).to_stata("p.dta", write_index=False)
    expected = cli.rows("compare", "p.csv", *OPTIONS)
    for file in ("p.parquet", "p.dta"):
        assert_same_rows(cli.rows("compare", file, *OPTIONS), expected)


@pytest.mark.parametrize("option", ["--imputation", "--seed-column"])
def test_identical_copies_equal_one_copy(cli, option):
    frame = make_cohort().rename_axis("id")
    frame.to_csv("single.csv")
    pd.concat([frame.assign(copy=index) for index in (1, 2, 3)]).to_csv("stacked.csv")
    actual = cli.rows("compare", "stacked.csv", *OPTIONS, option, "copy", "--id", "id")
    assert_same_rows(actual, cli.rows("compare", "single.csv", *OPTIONS), ["imv", "n"])


def test_imputed_times_have_one_censoring_curve_per_copy(cli):
    frame = make_cohort()
    copies = [frame.assign(t=frame["t"].mask(frame.index < 40, t)) for t in (np.nan, 1.0, 3.0)]
    pd.concat(dict(enumerate(copies)), names=[".imp", ".id"]).to_csv("long.csv")
    losses = []
    for copy in copies[1:]:
        y, weights = at_horizon(copy["t"], copy["status"], 2.3, cause=1)
        losses.append(-np.average(np.log(np.where(y, copy["p"], 1 - copy["p"])), weights=weights))
    (row,) = cli.rows("compare", "long.csv", *OPTIONS, "--imputation", ".imp")
    assert row["log_loss"] == approx(np.mean(losses))


@pytest.mark.parametrize(
    ("changes", "fragment"),
    [
        ({"status": lambda frame: frame["status"] + 1}, "Recode censoring as 0"),
        ({"status": lambda frame: frame["status"] * 2}, "--positive: 1 is not a status"),
        ({"t": lambda frame: frame["t"].mask(frame.index == 3, -1)}, "row 5, column 't'"),
        ({"w": lambda frame: frame["w"].mask(frame.index == 3)}, "row 5, column 'w'"),
    ],
)
def test_invalid_follow_up_is_located(cli, changes, fragment):
    make_cohort().assign(**changes).to_csv("p.csv", index=False)
    assert fragment in cli.error("compare", "p.csv", *OPTIONS, "--weight", "w")
