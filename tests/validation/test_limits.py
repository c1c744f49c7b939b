"""Input size limits are checked before the computation, which would exceed the resource limits."""

import subprocess
import sys

import pytest
from support import CHILD_ENVIRONMENT

# Evaluates each argument under memory and CPU limits, and prints one line for each.
SCRIPT = """
import resource, sys
import numpy as np, pandas as pd
from sklearn.linear_model import LogisticRegression
from imvpy import *
from imvpy._cli.app import main

resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
rows = np.arange(50_000)
y = rows % 2
p = np.full(50_000, 0.4)
model = LogisticRegression()
X = pd.DataFrame({"a": rows % 900, "b": rows % 899, "c": rows % 1500, "id": rows, "y": y})
X_wide = np.random.default_rng(0).random((100, 201))
pairwise_options = {"classes": range(100), "contrast": "pairwise"}
X.to_csv("raw.csv", index=False)
for expression in sys.argv[1:]:
    try:
        eval(expression)
        print("accepted")
    except InputError as error:
        print(error)
    except SystemExit:
        pass
"""
LIMIT_BY_CALL = {
    "compare(rows, {'m': np.full((50_000, 4), 0.25)})": "2,000",
    "cross_compare({'m': model}, X[['a']], rows)": "2,000",
    "MulticlassIMV(X, 'id', model).k_fold_one_vs_all()": "2,000",
    "compare(y, dict.fromkeys(range(501), p))": "500",
    "compare(y, {'m': p}, by=rows)": "20,000",
    "compare(rows % 100, {'m': 0.01}, **pairwise_options, by=rows % 1011)": "2,000,000",
    "compare(rows % 100, {'m': 0.01}, **pairwise_options, groups=rows)": "200,000,000",
    "cross_compare({'m': 'C(c)'}, X, 'y')": "1,000",
    "cross_compare({'m': 'C(a):C(b)'}, X, 'y')": "5,000",
    "cross_compare({'m': 'C(a, Sum)'}, pd.concat([X] * 12, ignore_index=True), 'y')": "500,000,000",
    "attribute(model, X_wide[:, :21], y[:100], budget='exact')": "20",
    "attribute(model, X_wide, y[:100])": "200",
    "attribute(model, X_wide[:, :40], y[:100], budget=10**9)": "1,048,576",
    "main(['compare', 'raw.csv', '--outcome', 'id'])": "2,000",
    "main(['evaluate', 'raw.csv', '--outcome', 'a'])": "200",
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_oversized_input_is_rejected_within_resource_limits(tmp_path):
    process = subprocess.run(
        [sys.executable, "-u", "-c", SCRIPT, *LIMIT_BY_CALL],
        cwd=tmp_path,
        env=CHILD_ENVIRONMENT | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert process.returncode == 0, process.stdout
    for (call, limit), message in zip(
        LIMIT_BY_CALL.items(), process.stdout.splitlines(), strict=True
    ):
        assert f"past the limit of {limit}." in message, call
