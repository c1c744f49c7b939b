"""Multiple imputations and training seeds at the command line."""

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from scipy.special import expit
from support import assert_same_rows, run_r

from imvpy import compare, cross_compare

N_PEOPLE = 80
N_COPIES = 3
IMPUTATION_OPTIONS = ["--outcome", "y", "--imputation", ".imp"]
SEED_OPTIONS = ["--outcome", "y", "--seed-column", "seed", "--id", "id"]


def make_imputations():
    """Return the layout of mice's complete(imp, "long", include = TRUE), with predictions."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=N_PEOPLE)
    people = pd.DataFrame({".id": np.arange(N_PEOPLE) + 1, "y": rng.binomial(1, expit(2 * x))})
    is_missing = rng.random(N_PEOPLE) < 0.3
    fill_values = [np.nan, *rng.normal(size=(N_COPIES, N_PEOPLE))]
    copies = [
        people.assign(**{".imp": index, "x": np.where(is_missing, values, x)})
        for index, values in enumerate(fill_values)
    ]
    return pd.concat(copies, ignore_index=True).assign(p=lambda frame: expit(2 * frame["x"]))


def make_seeds():
    rng = np.random.default_rng(1)
    x = rng.normal(size=N_PEOPLE)
    people = pd.DataFrame({"id": np.arange(N_PEOPLE), "y": rng.binomial(1, expit(2 * x))})
    copies = [
        people.assign(seed=seed, a=expit(x * rng.uniform(1, 3)), b=expit(x * rng.uniform(1, 3)))
        for seed in (7, 11, 42)
    ]
    return pd.concat(copies, ignore_index=True)


def test_imputations_are_aligned_in_every_format(cli):
    frame = make_imputations()
    completed = frame[frame[".imp"] > 0]
    expected = compare("y", ["p"], data=completed, imputations=".imp").table
    assert expected["n"][0] == N_PEOPLE
    completed.sample(frac=1, random_state=0).to_csv("shuffled.csv", index=False)
    completed.drop(columns=".id").to_csv("no_ids.csv", index=False)
    # A model that accepts missing values also has predictions for the incomplete data.
    frame.fillna({"p": 0.5}).to_csv("predicted.csv", index=False)
    frame.to_csv("long.csv", index=False)
    script = """
    d <- read.csv("long.csv")
    saveRDS(d, "long.rds")
    names(d)[match(c(".imp", ".id"), names(d))] <- c("_mi_m", "_mi_id")
    d$`_mi_miss` <- ifelse(d$`_mi_m` == 0, is.na(d$x), NA)
    d$p[which(is.na(d$p))[1]] <- haven::tagged_na("a")
    haven::write_dta(d, "flong.dta")
    """
    run_r(script, "haven")
    for file in (
        "shuffled.csv",
        "no_ids.csv",
        "predicted.csv",
        "long.csv",
        "long.rds",
        "flong.dta",
    ):
        column = "_mi_m" if file == "flong.dta" else ".imp"
        for command in ("compare", "evaluate"):
            assert f"--imputation {column}" in cli.error(command, file, "--outcome", "y")
        options = ["--outcome", "y", "--imputation", column]
        assert_same_rows(
            cli.rows("compare", file, *options), expected, ["imv", "ci_low", "n", "fmi"]
        )
    assert "Features: 'x', 'p'." in cli("evaluate", "flong.dta", *options).err


def test_evaluate_pools_imputations_and_saves_predictions(cli):
    frame = make_imputations().drop(columns="p")
    frame.assign(name="person " + frame[".id"].astype(str)).to_csv("long.csv", index=False)
    expected = cross_compare({"m": "x"}, frame, "y", imputations=".imp").table
    arguments = ["long.csv", *IMPUTATION_OPTIONS, "--predictions", "p.csv"]
    assert "Features: 'x'." in cli("evaluate", *arguments).err
    assert_same_rows(cli.rows("evaluate", *arguments, "--formula", "m = x"), expected)
    assert_same_rows(cli.rows("compare", "p.csv", *IMPUTATION_OPTIONS), expected, ["log_loss", "n"])

    expected = cli.rows("evaluate", *arguments, "--repeats", 2)
    assert "--group row" in cli.error("compare", "p.csv", *IMPUTATION_OPTIONS)
    actual = cli.rows("compare", "p.csv", *IMPUTATION_OPTIONS, "--group", "row")
    assert_same_rows(actual, expected, ["log_loss"])
    assert "one completed copy" in cli.error("attribute", "long.csv", *IMPUTATION_OPTIONS)
    assert "one completed copy" in cli.error("attribute", "long.csv", "--outcome", "y")
    assert "--imputation .imp" in cli.error(
        "evaluate", "long.csv", "--outcome", "y", "--group", ".id"
    )


def test_imputed_outcomes_are_pooled_and_read_back(cli):
    frame = make_imputations()
    frame["y"] = frame["y"].mask(frame[".id"] <= 5, frame[".imp"] % 2)
    frame["y"] = frame["y"].mask((frame[".id"] <= 5) & (frame[".imp"] == 0))
    frame.to_csv("long.csv", index=False)
    expected = compare("y", ["p"], data=frame, imputations=".imp").table
    assert_same_rows(cli.rows("compare", "long.csv", *IMPUTATION_OPTIONS), expected)
    expected = cli.rows("evaluate", "long.csv", *IMPUTATION_OPTIONS, "--predictions", "p.csv")
    assert_same_rows(cli.rows("compare", "p.csv", *IMPUTATION_OPTIONS), expected, ["log_loss", "n"])


def test_copies_without_label_or_id_are_detected(cli):
    make_imputations()[N_PEOPLE:][["y", "p"]].to_csv("p.csv", index=False)
    assert "--imputation" in cli.error("compare", "p.csv", "--outcome", "y")
    (row,) = cli.rows("compare", "p.csv", "--outcome", "y", "--independent")
    assert row["n"] == N_COPIES * N_PEOPLE


def test_copy_with_missing_row_is_located(cli):
    make_imputations().drop(index=2 * N_PEOPLE + 3).to_csv("long.csv", index=False)
    message = cli.error("compare", "long.csv", *IMPUTATION_OPTIONS)
    assert "row 5, column '.id': unmatched ids, which .imp = 2 in long.csv lacks: 4" in message


def test_seeds_are_matched_by_id_across_files(cli):
    frame = make_seeds()
    y = frame["y"][:N_PEOPLE]
    models = {name: frame[name].to_numpy().reshape(N_COPIES, -1) for name in "ab"}
    expected = compare(y, models, seeds=True, baseline="a").table
    shuffled = frame.sample(frac=1, random_state=0)
    shuffled.to_csv("long.csv", index=False)
    shuffled[["id", "seed", "a"]].to_csv("a.csv", index=False)
    frame[["id", "seed", "b"]].to_csv("b.csv", index=False)
    frame[["id", "y"]][:N_PEOPLE].to_csv("labels.csv", index=False)
    for files in (["long.csv"], ["labels.csv", "a.csv", "b.csv"]):
        actual = cli.rows("compare", *files, *SEED_OPTIONS, "--baseline", "a")
        assert_same_rows(actual, expected, ["imv", "ci_low", "n", "seed_sd"])
    for options in ([], ["--id", "id"], ["--group", "id"], ["--model", "a"]):
        assert "--seed-column seed" in cli.error("compare", "long.csv", "--outcome", "y", *options)
    assert "--id" in cli.error("compare", "long.csv", *SEED_OPTIONS[:4])
    frame.rename(columns={"seed": "run"}).to_csv("runs.csv", index=False)
    assert "--seed-column" in cli.error("compare", "runs.csv", "--outcome", "y")


def test_multiclass_seeds_with_different_folds(cli):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([5, 5, 5], (N_COPIES, N_PEOPLE))
    y = rng.integers(0, 3, N_PEOPLE)
    folds = rng.integers(0, 5, (N_COPIES, N_PEOPLE))
    frame = make_seeds()[["id", "seed"]].assign(y=np.tile(y, N_COPIES), fold=folds.ravel())
    frame[["p_0", "p_1", "p_2"]] = probabilities.reshape(-1, 3)
    frame.to_csv("long.csv", index=False)
    expected = compare(y, {"p": probabilities}, seeds=True, folds=folds[0]).table
    assert_same_rows(cli.rows("compare", "long.csv", *SEED_OPTIONS), expected, ["log_loss", "n"])


@pytest.mark.parametrize(
    ("column", "value", "fragment"),
    [
        ("a", 1.5, "row 102, column 'a'"),
        ("y", 2, "row 102, column 'y': conflicting outcome values"),
        ("id", 0, "row 102, column 'id': duplicate ids"),
        ("seed", np.nan, "row 102, column 'seed': the value is missing"),
    ],
)
def test_invalid_seed_row_is_located(cli, column, value, fragment):
    frame = make_seeds()
    frame[column] = frame[column].mask(frame.index == 100, value)
    frame.to_csv("long.csv", index=False)
    assert fragment in cli.error("compare", "long.csv", *SEED_OPTIONS)


def test_one_seed_is_rejected(cli):
    make_seeds()[:N_PEOPLE].to_csv("long.csv", index=False)
    assert "omit --seed-column" in cli.error("compare", "long.csv", *SEED_OPTIONS)


def test_covariate_named_seed_is_not_a_copy_label(cli):
    frame = make_seeds()[:N_PEOPLE].assign(seed=lambda frame: frame["a"] > 0.5)
    frame.to_csv("p.csv", index=False)
    row, _ = cli.rows("compare", "p.csv", "--outcome", "y")
    assert row["imv"] == approx(reference.compute_imv(frame["y"], frame["y"].mean(), frame["a"]))
