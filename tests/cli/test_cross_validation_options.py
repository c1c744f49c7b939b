"""Command-line options for folds, repeats, saved predictions and clipping."""

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from sample_data import FEATURE_FRAME, FEATURES, NEW, OUTCOME, ROWS, Y
from sklearn.model_selection import PredefinedSplit, RepeatedStratifiedKFold, cross_val_predict
from support import PENGUINS, make_unpenalized_logistic


@pytest.mark.parametrize("column", ["fold", "Resample"])
def test_compare_detects_fold_column_unless_ignored(cli, column):
    pd.DataFrame({"y": Y, "new": NEW, column: [f"Fold{k}" for k in ROWS % 5]}).to_csv("p.csv")
    command = ("compare", "p.csv", "--outcome", "y")
    assert f"Took '{column}' as --fold" in cli(*command).err
    out_of_fold = {"variance_factor": 2, "extra_covariance": np.diag([0, len(Y) ** -2])}
    for options, allowances in (([], out_of_fold), (["--ignore", column], {})):
        expected = reference.compute_interval(Y, None, NEW, **allowances)[0]
        assert cli.rows(*command, *options)[0]["ci_low"] == approx(expected, abs=1e-5)


def test_repeats_and_epsilon_options_match_reference(cli):
    one_certain_error = np.where(ROWS == 0, 1 - Y, NEW)
    pd.DataFrame({"y": Y, "new": NEW, "certain": one_certain_error}).to_csv("p.csv")

    (row,) = cli.rows("evaluate", "p.csv", "--outcome", "y", "--formula", "new", "--repeats", 3)
    splits = RepeatedStratifiedKFold(n_splits=5, n_repeats=3, random_state=0).split(Y, Y)
    expected = reference.compute_subset_imv(make_unpenalized_logistic, NEW[:, None], Y, splits, [0])
    assert row["imv"] == approx(expected, abs=1e-6)

    (row,) = cli.rows("compare", "p.csv", "--outcome", "y", "--model", "certain", "--epsilon", 1e-4)
    expected = -reference.compute_log_likelihoods(Y, one_certain_error, 1e-4).mean()
    assert row["log_loss"] == approx(expected)


def test_compare_reproduces_evaluate_from_saved_predictions(cli):
    common = ["--outcome", "species", "--baseline", "f"]
    design = ["--group", "year", "--folds", 3]
    models = ["--model", "logistic", "--formula", "f = body_mass_g"]
    expected = cli.rows("evaluate", PENGUINS, *common, *design, *models, "--predictions", "p.csv")
    actual = cli.rows("compare", "p.csv", *common)
    assert [row["imv"] for row in actual] == approx([row["imv"] for row in expected])


def test_saved_predictions_are_out_of_fold_and_never_overwrite_input(cli):
    FEATURE_FRAME.to_csv("raw.csv")
    command = ("evaluate", "raw.csv", "--outcome", "y")
    cli.rows(*command, "--formula", "a", "--predictions", "p.csv")
    saved = pd.read_csv("p.csv")
    assert set(saved["fold"]) == {1, 2, 3, 4, 5}
    expected = cross_val_predict(
        make_unpenalized_logistic(),
        FEATURES[:, :1],
        OUTCOME,
        cv=PredefinedSplit(saved["fold"]),
        method="predict_proba",
    )
    assert saved["a"].to_numpy() == approx(expected[:, 1], abs=1e-6)
    assert "never overwritten" in cli.error(*command, "--predictions", "raw.csv")
