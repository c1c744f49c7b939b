"""Runs that receive a signal: their workers exit, and they resume from the cache."""

import signal
import subprocess
import sys

import pandas as pd
import psutil
import pytest
import reference
from cached_runs import (
    N_ATTRIBUTION_FITS,
    X,
    Y,
    assert_matches_uncached_attribution,
    list_cache_entries,
    start_attribution,
    wait_for_cache_entries,
)
from joblib.externals.loky import ProcessPoolExecutor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support import make_converged_logistic, posix_only, read_fit_log

from imvpy import cross_compare


def start_attribute_command(directory):
    """Start ``imvpy attribute`` on two workers, with its cache in `directory`."""
    features, y = reference.make_feature_data(3000, 8)
    pd.DataFrame(features).assign(y=y).to_csv(directory / "raw.csv")
    arguments = "attribute raw.csv --outcome y --model forest --jobs 2 --cache cache"
    command = [sys.executable, "-m", "imvpy", *arguments.split()]
    return subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE, text=True)


@posix_only
def test_run_resumes_after_sigkill(tmp_path):
    (tmp_path / "die").touch()
    with start_attribution(tmp_path) as process:
        assert process.wait() == -signal.SIGKILL
    assert len(list_cache_entries(tmp_path)) == 6
    assert_matches_uncached_attribution(start_attribution(tmp_path))
    # A model with user code is refitted once, to detect a change to that code.
    assert len(read_fit_log(tmp_path)) == N_ATTRIBUTION_FITS + 1


@posix_only
def test_sigint_stops_workers_and_run_resumes(tmp_path):
    with start_attribution(tmp_path, fit_seconds=0.1, n_jobs=2) as process:
        wait_for_cache_entries(tmp_path, 4, process)
        process.send_signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT
    assert not any(map(psutil.pid_exists, read_fit_log(tmp_path)))
    n_previous_fits = len(read_fit_log(tmp_path))
    n_cached = len(list_cache_entries(tmp_path))
    assert_matches_uncached_attribution(start_attribution(tmp_path, fit_seconds=0.1, n_jobs=2))
    assert len(read_fit_log(tmp_path)) - n_previous_fits == N_ATTRIBUTION_FITS - n_cached + 1


@pytest.mark.parametrize("replacement_error", [None, RuntimeError("training failed")])
def test_sigint_caught_by_estimator_still_interrupts_run(replacement_error, tmp_path):
    def catch_interrupt(X):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            if replacement_error:
                raise replacement_error from None
        return X

    def run_comparison():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = make_pipeline(FunctionTransformer(catch_interrupt), make_converged_logistic())
        with pytest.raises(KeyboardInterrupt):
            cross_compare({"m": model}, X, Y, cache=tmp_path)
        return "interrupted"

    # Only the main thread receives signals, and pytest-xdist may run tests on another.
    with ProcessPoolExecutor(1) as executor:
        assert executor.submit(run_comparison).result() == "interrupted"
    assert not list_cache_entries(tmp_path)


@posix_only
@pytest.mark.parametrize("interface", ["library", "command line"])
def test_workers_exit_after_sigterm_to_parent(interface, tmp_path):
    if interface == "library":
        process = start_attribution(tmp_path, fit_seconds=0.3, n_jobs=2)
    else:
        process = start_attribute_command(tmp_path)
    with process:
        wait_for_cache_entries(tmp_path, 3, process)
        workers = psutil.Process(process.pid).children()
        process.terminate()
        _, stderr = process.communicate(timeout=60)
    assert len(workers) >= 2
    if interface == "command line":
        assert "imvpy: interrupted." in stderr
    _, remaining_workers = psutil.wait_procs(workers, timeout=20)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in remaining_workers)
