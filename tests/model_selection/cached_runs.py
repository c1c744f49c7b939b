"""Data and helpers for the tests that run cached attributions, some in a subprocess."""

import subprocess
import sys
import time

import reference
from pytest import approx
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from support import CHILD_ENVIRONMENT

from imvpy import attribute

X, Y = reference.make_feature_data(150, 3)
FOLDS = list(KFold(3).split(X))
# The seven non-empty subsets of three features, in five folds.
N_ATTRIBUTION_FITS = 35

ATTRIBUTION_SCRIPT = """
import signal, sys, imvpy, reference, support
# A shell starts background jobs with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
directory, fit_seconds, n_jobs = sys.argv[1:]
X, y = reference.make_feature_data(150, 3)
model = support.LoggingClassifier(directory, 1.0, float(fit_seconds))
result = imvpy.attribute(model, X, y, cache=directory + "/cache", n_jobs=int(n_jobs))
print(*result.table["imv"])
"""


def start_attribution(directory, fit_seconds=0, n_jobs=1):
    """Start a subprocess that logs its fits to `directory` and caches them there."""
    return subprocess.Popen(
        [sys.executable, "-c", ATTRIBUTION_SCRIPT, directory, str(fit_seconds), str(n_jobs)],
        env=CHILD_ENVIRONMENT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )


def assert_matches_uncached_attribution(process):
    stdout, _ = process.communicate()
    actual = [float(value) for value in stdout.split()]
    expected = attribute(lambda _: make_pipeline(None, LogisticRegression()), X, Y).table["imv"]
    assert actual == approx(expected.tolist(), abs=1e-12)


def list_cache_entries(directory):
    return sorted(directory.rglob("*.fit"))


def wait_for_cache_entries(directory, n_entries, process):
    """Block until `directory` has `n_entries` cache entries or `process` has exited."""
    while len(list_cache_entries(directory)) < n_entries and process.poll() is None:
        time.sleep(0.01)


def compute_reference_imv(make_estimator, n_columns=3):
    """Return the IMV of an estimator on the first `n_columns` columns of X, over FOLDS."""
    return reference.compute_subset_imv(make_estimator, X, Y, FOLDS, range(n_columns))
