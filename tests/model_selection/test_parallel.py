"""Fits on joblib's workers, and the errors for failed fits and lost workers."""

import os
import traceback

import pandas as pd
import psutil
import pytest
from cached_runs import FOLDS, X, Y, compute_reference_imv
from joblib import parallel_config
from pytest import approx
from sklearn.naive_bayes import GaussianNB
from support import LoggingClassifier, crash_worker, read_fit_log

from imvpy import FitError, attribute, cross_compare


def test_multiprocessing_backend_matches_reference():
    with parallel_config(backend="multiprocessing", n_jobs=2):
        result = attribute(GaussianNB(), X, Y, cv=FOLDS)
    assert result.total == approx(compute_reference_imv(GaussianNB))


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_failed_fit_raises_with_context_and_stops_workers(tmp_path, n_jobs):
    (tmp_path / "fail").touch()
    frame = pd.DataFrame(X, columns=["age", "dose", "mass"])
    message = (
        r"'LoggingClassifier' failed in fold \d of 5, on the features '\w+', '\w+'\. "
        r"ZeroDivisionError"
    )
    with pytest.raises(FitError, match=message) as exc_info:
        attribute(LoggingClassifier(tmp_path), frame, Y, n_jobs=n_jobs)
    assert 'raise ZeroDivisionError("the' in "".join(traceback.format_exception(exc_info.value))
    worker_pids = set(read_fit_log(tmp_path)) - {os.getpid()}
    assert bool(worker_pids) == (n_jobs == 2)
    assert not any(map(psutil.pid_exists, worker_pids))


def test_crashed_worker_raises_fit_error():
    with pytest.raises(FitError, match=r"could not fit 'm'.*memory"):
        cross_compare({"m": crash_worker}, X, Y, n_jobs=2)
