"""Predictions as other tools export them: stacked rows, fold columns and complementary columns."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

ROW_COUNT = 400
Y, OLD, NEW = reference.make_binary_data(ROW_COUNT)
ROWS = np.arange(ROW_COUNT)
LABELS = np.where(Y, "yes", "no")
MODELS = [OLD, NEW, (OLD + NEW) / 2]
EXPECTED_IMVS = [reference.compute_imv(Y, Y.mean(), probabilities) for probabilities in MODELS]
COMMAND = ("compare", "p.csv", "--outcome", "y")


def assign_folds(repeat):
    return np.random.default_rng(repeat).permutation(ROWS % 5) + 1


def make_tidymodels_frame(probabilities, repeat, config):
    """Return one configuration's rows of `collect_predictions`, for one repeat of `vfold_cv`."""
    columns = {
        ".pred_class": np.where(probabilities > 0.5, "yes", "no"),
        ".pred_no": 1 - probabilities,
        ".pred_yes": probabilities,
        "id": f"Repeat{repeat + 1}",
        "id2": [f"Fold{fold}" for fold in assign_folds(repeat)],
        ".row": ROWS + 1,
        "penalty": 0.1 ** (config + 1),
        "y": LABELS,
        ".config": f"Preprocessor1_Model{config + 1}",
    }
    return pd.DataFrame(columns).sort_values("id2")


def make_caret_frame(probabilities, repeat, config):
    columns = {
        "pred": np.where(probabilities > 0.5, "yes", "no"),
        "y": LABELS,
        "no": 1 - probabilities,
        "yes": probabilities,
        "rowIndex": ROWS + 1,
        "mtry": config + 2,
        "Resample": [f"Fold{fold}.Rep{repeat + 1}" for fold in assign_folds(repeat)],
    }
    return pd.DataFrame(columns)


def make_mlr3_frame(probabilities, repeat, config):
    columns = {
        "learner_id": f"classif.{config}",
        "row_ids": ROWS + 1,
        "y": LABELS,
        "response": np.where(probabilities > 0.5, "yes", "no"),
        "prob.yes": probabilities,
        "prob.no": 1 - probabilities,
    }
    return pd.DataFrame(columns).sample(frac=1, random_state=repeat)


def make_kaggle_frame(probabilities, repeat, config):
    columns = {
        "image_name": [f"ISIC_{row:07}" for row in ROWS],
        "y": Y,
        "oof": probabilities,
        "kfold": assign_folds(repeat) - 1,
        "model": f"net{config}",
    }
    return pd.DataFrame(columns)


LAYOUTS = pytest.mark.parametrize(
    ("make_frame", "row_column", "config_column"),
    [
        (make_tidymodels_frame, ".row", ".config"),
        (make_caret_frame, "rowIndex", "mtry"),
        (make_mlr3_frame, "row_ids", "learner_id"),
        (make_kaggle_frame, "image_name", "model"),
    ],
)


def parse_first_advice(stderr):
    """Return the options that the error message recommends first."""
    error = stderr.partition("imvpy: error:")[2]
    return shlex.split(re.search(r"add (--.*?)\.(\s|$)", error)[1])


def get_limits(row):
    return row["ci_low"], row["ci_high"]


@LAYOUTS
def test_stacked_repeats_require_group_option(cli, make_frame, row_column, config_column):
    make_frame(NEW, 0, 0).to_csv("p.csv", index=False)
    (expected,) = cli.rows(*COMMAND)
    assert expected["imv"] == approx(EXPECTED_IMVS[1])

    pd.concat(make_frame(NEW, repeat, 0) for repeat in range(5)).to_csv("p.csv", index=False)
    advice = parse_first_advice(cli.error(*COMMAND))
    assert advice == ["--group", row_column]
    (actual,) = cli.rows(*COMMAND, *advice)
    assert actual["imv"] == approx(expected["imv"])
    assert get_limits(actual) == approx(get_limits(expected), abs=0.02)


@LAYOUTS
@pytest.mark.parametrize("repeat_count", [1, 2])
def test_stacked_models_require_by_option(cli, make_frame, row_column, config_column, repeat_count):
    frames = [
        make_frame(probabilities, repeat, config)
        for config, probabilities in enumerate(MODELS)
        for repeat in range(repeat_count)
    ]
    pd.concat(frames).to_csv("p.csv", index=False)
    advice = parse_first_advice(cli.error(*COMMAND))
    assert advice[:2] == ["--by", config_column]
    assert advice[2:] == ["--group", row_column] * (repeat_count > 1)
    assert [row["imv"] for row in cli.rows(*COMMAND, *advice)] == approx(EXPECTED_IMVS)
    assert f"add --by {config_column}" in cli(*COMMAND, "--group", row_column).err


@LAYOUTS
def test_observations_shared_by_subgroups_count_once_in_the_headline(
    cli, make_frame, row_column, config_column
):
    pd.concat(make_frame(NEW, 0, config) for config in range(3)).to_csv("p.csv", index=False)
    command = (*COMMAND, "--by", config_column)
    result = cli(*command)
    assert f"Took '{row_column}' as --group" in result.err
    assert result.out == cli(*command, "--group", row_column).out
    assert result.out != cli(*command, "--independent").out


def test_grid_of_two_parameters_requires_both_in_by_option(cli):
    frames = [
        make_caret_frame(NEW, 0, config).assign(splitrule=rule)
        for config in range(3)
        for rule in ("gini", "extratrees")
    ]
    pd.concat(frames).to_csv("p.csv", index=False)
    rows = cli.rows(*COMMAND, *parse_first_advice(cli.error(*COMMAND)))
    assert [row["imv"] for row in rows] == approx([EXPECTED_IMVS[1]] * 6)


@pytest.mark.parametrize("is_sorted_by_outcome", [False, True])
def test_bootstrap_resamples_require_group_option(cli, is_sorted_by_outcome):
    frame = pd.DataFrame({"y": Y, "p": NEW})
    if is_sorted_by_outcome:
        frame = frame.sort_values("y")
    frame[".row"] = ROWS
    frames = [
        frame.sample(frac=0.37, random_state=index).assign(id=f"Bootstrap{index:02}")
        for index in range(25)
    ]
    pd.concat(frames).to_csv("p.csv", index=False)
    assert parse_first_advice(cli.error(*COMMAND)) == ["--group", ".row"]


@pytest.mark.parametrize("file_name", ["p.csv", "p.parquet"])
@pytest.mark.parametrize("options", [[], ["--model", "oof"]])
@pytest.mark.parametrize("sort_column", ["y", "image_name", "kfold"])
def test_stacked_rows_are_detected_across_chunks(cli, monkeypatch, file_name, options, sort_column):
    monkeypatch.setattr("imvpy._io.csv._CELLS_PER_CHUNK", 1)
    monkeypatch.setattr("imvpy._io.arrow._PARQUET_BATCH_ROWS", 1)
    frame = pd.concat(make_kaggle_frame(NEW, repeat, 0) for repeat in range(8))
    frame = frame.sort_values(sort_column)
    {"p.csv": frame.to_csv, "p.parquet": frame.to_parquet}[file_name](file_name, index=False)
    command = ("compare", file_name, "--outcome", "y", *options)
    stderr = cli.error(*command)
    assert parse_first_advice(stderr) == ["--group", "image_name"]
    assert "--fold kfold" in stderr
    assert cli.rows(*command, "--independent")[0]["n"] == len(frame)


@settings(max_examples=15)
@given(seed=st.integers(0, 1000), prevalence=st.sampled_from([0.01, 0.1, 0.5]))
def test_panels_and_covariates_are_not_refused_as_stacked(cli, seed, prevalence):
    rng = np.random.default_rng(seed)
    score = rng.integers(0, 300, 2000)
    y = (score < 300 * prevalence).astype(int)
    columns = {
        "y": y,
        "p": np.where(y, 0.6, 0.1),
        "firm": np.arange(2000) // 2,
        "income": rng.integers(0, 20_000, 2000),
        "postcode": [f"N{code}" for code in rng.integers(0, 900, 2000)],
        "score": score,
        "days_in_care": y * rng.integers(1, 60, 2000),
    }
    pd.DataFrame(columns).to_csv("p.csv", index=False)
    assert cli.rows(*COMMAND)[0]["n"] == 2000


@pytest.mark.parametrize(
    ("column", "folds"),
    [
        ("id", [f"Fold{row % 5 + 1}" for row in ROWS]),
        ("id", [f"Fold{row % 25 + 1:02}" for row in ROWS]),
        ("kfold", assign_folds(0) - 1),
        ("iteration", np.sort(assign_folds(0))),
    ],
)
def test_fold_column_is_recommended_as_fold_option(cli, column, folds):
    pd.DataFrame({"y": Y, "p": NEW, column: folds}).to_csv("p.csv", index=False)
    result = cli(*COMMAND)
    assert result.status == 0
    assert f"add --fold {column}," in result.err
    assert "--group" not in result.err
    assert "--fold" not in cli(*COMMAND, "--ignore", column).err
    (row,) = cli.rows(*COMMAND, "--fold", column)
    pd.DataFrame({"y": Y, "p": NEW, "fold": folds}).to_csv("p.csv", index=False)
    assert [row] == cli.rows(*COMMAND)
    assert row["ci_low"] < cli.rows(*COMMAND, "--ignore", "fold")[0]["ci_low"]


def test_unbalanced_covariate_is_not_recommended_as_fold_option(cli):
    grade = np.random.default_rng(0).integers(1, 6, ROW_COUNT)
    pd.DataFrame({"y": Y, "p": NEW, "grade": grade}).to_csv("p.csv", index=False)
    assert "--fold" not in cli(*COMMAND).err


@pytest.mark.parametrize(
    "names", [("Negative Probability", "Positive Probability"), ("prob_No", "prob_Yes")]
)
@pytest.mark.parametrize("column_step", [1, -1])
def test_complementary_columns_with_binary_class_names_are_one_model(cli, names, column_step):
    nonevent_column, event_column = names
    frame = pd.DataFrame({"y": Y, nonevent_column: 1 - NEW, event_column: NEW, "old": OLD})
    frame.iloc[:, ::column_step].to_csv("p.csv", index=False)
    actual = {row["model"]: row["imv"] for row in cli.rows(*COMMAND)}
    assert actual == approx({"old": EXPECTED_IMVS[0], event_column: EXPECTED_IMVS[1]})


def test_complementary_columns_with_other_names_require_model_option(cli):
    pd.DataFrame({"y": Y, "survives": (1 - NEW).round(2), "dies": NEW}).to_csv("p.csv")
    assert "--model survives or --model dies" in cli.error(*COMMAND)
    assert cli.rows(*COMMAND, "--model", "dies")[0]["imv"] == approx(EXPECTED_IMVS[1])


def test_distinct_models_near_one_half_are_not_complementary(cli):
    frame = pd.DataFrame({"y": Y, "flat": 0.5, "copy": 0.5, "weak": 0.5 + (NEW - 0.5) / 100})
    frame.to_csv("p.csv")
    assert len(cli.rows(*COMMAND)) == 3


def test_stacked_rows_are_detected_in_a_joined_file_without_the_outcome(cli):
    frame = pd.concat([make_kaggle_frame(NEW, repeat, 0) for repeat in range(3)], ignore_index=True)
    frame[["y"]].to_csv("p.csv", index_label="key")
    frame.drop(columns="y").to_csv("oof.csv", index_label="key")
    stderr = cli.error(
        "compare", "p.csv", "oof.csv", "--outcome", "y", "--id", "key", "--model", "oof"
    )
    assert parse_first_advice(stderr) == ["--group", "image_name"]
