"""The --metrics option."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import expit
from sklearn.metrics import roc_auc_score


@pytest.fixture
def frame(tmp_path):
    rng = np.random.default_rng(0)
    p = expit(rng.normal(size=200))
    outcomes = {name: (rng.random(200) < p).astype(int) for name in "abcd"}
    frame = pd.DataFrame({"p": p, **outcomes})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    return frame


@pytest.mark.parametrize("outcomes", ["a", "ab"])
def test_csv_and_json_parse(cli, frame, outcomes):
    arguments = ["compare", "rows.csv", "--model", "p", "--metrics"]
    arguments += [f"--outcome={name}" for name in outcomes]
    expected = approx([roc_auc_score(frame[name], frame["p"]) for name in outcomes])
    document = json.loads(cli(*arguments, "--format", "json").out)
    assert [row["auc"] for row in document["metrics"]] == expected
    assert len(document["result"]) == len(outcomes)
    table = pd.read_csv(io.StringIO(cli(*arguments, "--format", "csv").out))
    assert table.query("table == 'metrics'")["auc"].tolist() == expected
    assert table.query("table == 'result'")["n"].tolist() == [200] * len(outcomes)


@pytest.mark.parametrize(
    "arguments",
    [
        "compare rows.csv --outcome a --model p --format latex",
        "evaluate rows.csv --outcome a --outcome b --formula p --format markdown",
        "items rows.csv --ignore p --model Rasch",
    ],
)
def test_metrics_follow_the_result(cli, frame, arguments):
    expected_prefix = cli(*arguments.split()).out
    output = cli(*arguments.split(), "--metrics").out
    assert "recalibration IMV" in output.removeprefix(expected_prefix)
    assert output.startswith(expected_prefix)
