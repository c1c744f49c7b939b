"""Saved predictions read back, and a failure to write names its path and cause."""

import errno
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx

X, Y = reference.make_feature_data(200, 2)
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": Y})
EVALUATE_COMMAND = ("evaluate", "raw.csv", "--outcome", "y", "--formula", "a")


def assert_predictions_read_back(cli, formulas, *options):
    """Assert that `compare` reproduces the IMV between two `formulas` from saved predictions."""
    first, second = formulas
    options = (*options, f"--baseline={first.partition(' = ')[0]}")
    models = (f"--formula={first}", f"--formula={second}")
    expected = cli.rows("evaluate", "raw.csv", *models, *options, "--predictions", "p.csv")
    actual = cli.rows("compare", "p.csv", *options)
    assert [row["imv"] for row in actual] == approx([row["imv"] for row in expected])
    assert [row.get("subgroup") for row in actual] == [row.get("subgroup") for row in expected]


@pytest.mark.parametrize("labels", [("-", "+"), ("-ve", "+ve"), ("=<50", "@home"), ("x", "'x")])
def test_binary_labels_read_back(cli, labels):
    FRAME.assign(y=np.array(labels)[Y]).to_csv("raw.csv", index=False)
    assert_predictions_read_back(cli, ("a", "a + b"), "--outcome=y", f"--positive={labels[1]}")


@pytest.mark.parametrize("labels", [("-", "+", "++"), ("-ve", "+ve", "+/-"), ("A+", "A-", "B")])
def test_multiclass_labels_and_formula_names_read_back(cli, labels):
    FRAME.assign(y=np.array(labels)[Y + (X[:, 1] > 0)]).to_csv("raw.csv", index=False)
    assert_predictions_read_back(cli, ("a + b", "a"), "--outcome=y")


def test_escaped_column_names_and_subgroups_read_back(cli):
    frame = FRAME.rename(columns={"y": "+ve"}).assign(arm=np.resize(["+drug", "-drug"], 200))
    frame.to_csv("raw.csv", index=False)
    assert_predictions_read_back(cli, ("-1 + a", "a + b"), "--outcome=+ve", "--by=arm")
    assert Path("p.csv").read_text().startswith("row,'+ve,arm,'-1 + a,")


def test_model_or_outcome_named_fold_reads_back(cli):
    FRAME.to_csv("raw.csv", index=False)
    assert_predictions_read_back(cli, ("a", "fold = a + b"), "--outcome=y")
    FRAME.rename(columns={"y": "fold"}).to_csv("raw.csv", index=False)
    assert_predictions_read_back(cli, ("a", "a + b"), "--outcome=fold")


@pytest.mark.parametrize(
    ("option", "path"),
    [("--predictions", "p.csv"), ("--plot", "p.png"), ("--report", "p.html"), ("--cache", "fits")],
)
def test_full_disk_error_names_path_and_cause(cli, monkeypatch, option, path):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    FRAME.to_csv("raw.csv")
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    error = cli.error(*EVALUATE_COMMAND, option, path).partition("imvpy: error:")[2]
    assert path in error
    assert os.strerror(errno.ENOSPC) in error
    assert "Errno" not in error


def test_unwritable_cache_error_names_path_and_cause(cli):
    FRAME.to_csv("raw.csv")
    stderr = cli.error(*EVALUATE_COMMAND, "--cache", "raw.csv")
    assert "--cache: 'raw.csv' is not a writable directory (" in stderr
    assert "Path(" not in stderr


def test_bare_memory_error_has_a_message(cli, monkeypatch):
    def raise_memory_error(*_, **__):
        raise MemoryError

    FRAME.to_csv("raw.csv")
    monkeypatch.setattr("imvpy._cli.evaluate_command.TrainingData", raise_memory_error)
    assert "imvpy: error: out of memory." in cli.error(*EVALUATE_COMMAND)
