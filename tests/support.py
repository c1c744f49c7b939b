"""Test helpers, and estimators that worker processes must be able to import."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import time
from multiprocessing import parent_process
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

ROOT = Path(__file__).resolve().parent.parent
PENGUINS = ROOT / "examples" / "data" / "penguins.csv"
# For child processes, which must import this module and must not open a window.
CHILD_ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT / "src")]),
    "MPLBACKEND": "agg",
}
INTERVAL_COLUMNS = ["ci_low", "ci_high", "p_value"]

_KILL_SIGNAL = getattr(signal, "SIGKILL", signal.SIGTERM)
_FITS_BEFORE_KILL = 6
posix_only = pytest.mark.skipif(os.name != "posix", reason="requires POSIX signals or links")


def _skip_missing_tool(name):
    if os.environ.get("IMVPY_REQUIRE_TOOLS"):
        pytest.fail(f"requires {name}")
    pytest.skip(f"requires {name}")


def require_tool(name, program=False):
    """Return a module's spec, or an executable's path if `program` is true.

    If it is not installed, skip the test, or fail it if IMVPY_REQUIRE_TOOLS is set.
    """
    location = shutil.which(name) if program else importlib.util.find_spec(name)
    if not location:
        _skip_missing_tool(name)
    return location


def run_r(script, *packages, cwd=None):
    """Return the output of an R script. R and `packages` are required as in `require_tool`."""
    rscript = require_tool("Rscript", program=True)
    for package in packages:
        if subprocess.run([rscript, "-e", f"library({package})"], capture_output=True).returncode:
            _skip_missing_tool(f"the R package {package}")
    process = subprocess.run(
        [rscript, "-"], input=script, cwd=cwd, capture_output=True, encoding="utf-8"
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def assert_same_comparison(actual, expected):
    pd.testing.assert_frame_equal(actual.table, expected.table, rtol=0, atol=1e-6)
    pd.testing.assert_series_equal(actual.table["imv"], expected.table["imv"], rtol=0, atol=1e-10)


def get_covariance(result, subgroup=0):
    """Return the covariance of the two mean log-likelihoods, and its degrees of freedom."""
    (estimate,) = result.view.tables.estimates.covariances
    return estimate.covariance[:, :, subgroup, 0], estimate.degrees_of_freedom[subgroup, 0]


def compute_gradient(means):
    """Return the gradient of log(1 + IMV) with respect to the two mean log-likelihoods."""
    weights = reference.compute_weight(means)
    return [-1, 1] / (weights * np.log(weights / (1 - weights)))


def assert_same_rows(actual, expected, columns=("imv", "ci_low", "ci_high", "n")):
    """Compare `columns` of two result tables, each a DataFrame or a list of records."""
    actual, expected = (pd.DataFrame(rows)[list(columns)] for rows in (actual, expected))
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=0, atol=1e-8)


def get_last_row(result):
    return result.table.iloc[-1]


def index_by_feature(attribution):
    return attribution.table.set_index("feature").sort_index()


def make_logistic(C=1.0, **options):
    """Make a LogisticRegression with inverse penalty strength `C`."""
    return LogisticRegression(alpha=1 / C, **options)


def make_converged_logistic(**options):
    return make_logistic(tol=1e-12, max_iter=5000, solver="newton-cg", **options)


def make_unpenalized_logistic():
    return make_converged_logistic(C=1e12)


def make_scaled_logistic(**options):
    return make_pipeline(StandardScaler(), make_converged_logistic(**options))


class LoggingClassifier(ClassifierMixin, BaseEstimator):
    """Logistic regression that logs the process ID of each fit, and sleeps for `seconds`.

    Files in `log_directory` inject faults. With "fail", a fit on two features raises an error.
    With "die", one fit after the first `_FITS_BEFORE_KILL` kills its process.
    """

    def __init__(self, log_directory, C=1.0, seconds=0.0):
        self.log_directory = log_directory
        self.C = C
        self.seconds = seconds

    def fit(self, X, y, sample_weight=None):
        directory = Path(self.log_directory)
        if (directory / "fail").exists() and X.shape[1] == 2:
            raise ZeroDivisionError("the model's own complaint")
        if len(read_fit_log(directory)) >= _FITS_BEFORE_KILL:
            # Only the process that removes the file is killed.
            with contextlib.suppress(FileNotFoundError):
                (directory / "die").unlink()
                os.kill(os.getpid(), _KILL_SIGNAL)
        with (directory / "log").open("a") as log:
            print(os.getpid(), file=log)
        time.sleep(self.seconds)
        self.model_ = make_logistic(self.C).fit(X, y, sample_weight)
        self.classes_ = self.model_.classes_
        return self

    def predict_proba(self, X):
        return self.model_.predict_proba(X)


def crash_worker():
    """A model factory that kills a worker process, as the out-of-memory killer does."""
    if parent_process() is not None:
        os.kill(os.getpid(), _KILL_SIGNAL)
    return LogisticRegression()


def read_fit_log(log_directory):
    """Return the process ID of each fit that a `LoggingClassifier` has logged."""
    log_path = Path(log_directory, "log")
    if not log_path.exists():
        return []
    return [int(line) for line in log_path.read_text().split()]
