"""The fit cache: its keys, its file format and its tolerance of damage."""

import hashlib
import io
import os
import pickle
import shutil
import sys
import types
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from cached_runs import (
    FOLDS,
    N_ATTRIBUTION_FITS,
    X,
    Y,
    assert_matches_uncached_attribution,
    compute_reference_imv,
    list_cache_entries,
    start_attribution,
)
from pytest import approx
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support import ROOT, LoggingClassifier, make_converged_logistic, read_fit_log

from imvpy import attribute, cross_compare
from imvpy._model_selection.cache import FitCache

CHECKSUM_SIZE = 32


class CachedRun(NamedTuple):
    table: pd.DataFrame
    n_fits: int


def run_cached_comparison(directory, C=1.0, X=X, y=Y, **options):
    """Run `cross_compare` with a cache in `directory`, and count the fits that it makes."""
    n_previous_fits = len(read_fit_log(directory))
    models = {"m": LoggingClassifier(directory, C)}
    result = cross_compare(models, X, y, cache=directory / "cache", **options)
    return CachedRun(result.table, len(read_fit_log(directory)) - n_previous_fits)


def write_cache_entry(path, payload):
    checksum = hashlib.sha256(path.stem.encode() + payload).digest()
    path.write_bytes(checksum + payload)


@pytest.mark.parametrize(
    "change",
    [
        {"C": 0.5},
        {"X": np.vstack([X[:-1], X[-1] + 1e-9])},
        {"y": np.append(Y[:-1], 1 - Y[-1])},
        {"random_state": 1},
        {"sample_weight": 1 + np.arange(150) % 2},
    ],
    ids=lambda change: next(iter(change)),
)
def test_cache_is_reused_only_for_identical_inputs(tmp_path, change):
    first = run_cached_comparison(tmp_path)
    repeated = run_cached_comparison(tmp_path)
    changed = run_cached_comparison(tmp_path, **change)
    pd.testing.assert_frame_equal(first.table, repeated.table)
    # A model with user code is refitted once, to detect a change to that code.
    assert (first.n_fits, repeated.n_fits, changed.n_fits) == (5, 1, 5)


def test_edited_function_invalidates_cache(tmp_path):
    def compute_imv(source, cache):
        namespace = {"__name__": "analysis"}
        exec(source, namespace)
        transformer = FunctionTransformer(namespace["select_columns"])
        model = make_pipeline(transformer, LogisticRegression())
        return cross_compare({"m": model}, X, Y, cache=cache).table["imv"].item()

    sources = [
        "stop = 1\ndef select_columns(X): return X[:, :stop]",
        "stop = 2\ndef select_columns(X): return X[:, :stop]",
        "stop = 2\ndef select_columns(X): return X[:, 1:stop]",
    ]
    uncached = [compute_imv(source, None) for source in sources]
    assert len(set(uncached)) == 3
    assert [compute_imv(source, tmp_path) for source in sources] == uncached


# Each template defines get_width(), whose result depends indirectly on the formatted value.
WIDTH_TEMPLATES = {
    "cache": "@functools.cache\ndef get_width(): return {}",
    "class constant": "class Config: width = {}\ndef get_width(): return Config.width",
    "staticmethod": (
        "class Config:\n @staticmethod\n def get_width(): return {}\n"
        "def get_width(): return Config.get_width()"
    ),
    "environ": "os.environ['WIDTH'] = '{}'\ndef get_width(): return int(os.environ['WIDTH'])",
    "pattern": (
        "find_all = re.compile('x{{{}}}').findall\ndef get_width(): return len(find_all('xx'))"
    ),
    "file": "path.write_text('{}')\ndef get_width(): return int(path.read_text())",
    "transitive import": (
        "config.width = {}\ndef get_width():\n import helpers\n return helpers.config.width"
    ),
}


@pytest.mark.parametrize("template", WIDTH_TEMPLATES.values(), ids=WIDTH_TEMPLATES)
def test_indirect_change_to_user_code_invalidates_cache(template, tmp_path, monkeypatch):
    monkeypatch.setenv("WIDTH", "")
    config = types.SimpleNamespace()
    monkeypatch.setitem(sys.modules, "helpers", types.SimpleNamespace(config=config))
    for value in (1, 2, 1):
        namespace = {"__name__": "analysis", "path": tmp_path / "width", "config": config}
        exec(f"import functools, os, re\n{template.format(value)}", namespace)
        transformer = FunctionTransformer(eval("lambda X: X[:, :get_width()]", namespace))
        model = make_pipeline(transformer, make_converged_logistic())
        expected = compute_reference_imv(make_converged_logistic, namespace["get_width"]())
        options = {"cv": FOLDS, "cache": tmp_path}
        assert cross_compare({"m": model}, X, Y, **options).table["imv"][0] == approx(expected)
        assert attribute(model, X, Y, **options).total == approx(expected)
    # Two distinct models, seven feature subsets and three folds.
    assert len(list_cache_entries(tmp_path)) == 2 * 7 * 3


def test_cached_library_estimator_is_not_refitted(tmp_path, monkeypatch):
    first = attribute(GaussianNB(), X, Y, cache=tmp_path)
    monkeypatch.setattr(GaussianNB, "fit", lambda *_: pytest.fail("refitted"))
    second = attribute(GaussianNB(), X, Y, cache=tmp_path)
    pd.testing.assert_frame_equal(second.table, first.table)


def test_concurrent_runs_share_cache_directory(tmp_path):
    processes = [start_attribution(tmp_path, fit_seconds=0.02) for _ in range(2)]
    for process in processes:
        assert_matches_uncached_attribution(process)
    assert len(list_cache_entries(tmp_path)) == N_ATTRIBUTION_FITS


def test_cache_from_version_0_1_0_is_readable_and_unmodified(tmp_path):
    shutil.copytree(ROOT / "tests" / "data" / "cache-0.1.0", tmp_path, dirs_exist_ok=True)
    contents = {path: path.read_bytes() for path in list_cache_entries(tmp_path)}
    assert [FitCache(tmp_path).load(path.stem).values.shape for path in contents] == [(1, 150)] * 3
    result = cross_compare({"m": GaussianNB()}, X, Y, cv=FOLDS, cache=tmp_path)
    assert result.table["imv"][0] == approx(compute_reference_imv(GaussianNB))
    assert {path: path.read_bytes() for path in contents} == contents


def test_run_survives_deletion_of_cache_directory(tmp_path):
    cache_directory = tmp_path / "cache"

    def delete_cache(X):
        shutil.rmtree(cache_directory, ignore_errors=True)
        return X

    model = make_pipeline(FunctionTransformer(delete_cache), make_converged_logistic())
    result = cross_compare({"m": model}, X, Y, cv=FOLDS, cache=cache_directory)
    assert result.table["imv"][0] == approx(compute_reference_imv(make_converged_logistic))


def test_corrupt_entries_are_recomputed(tmp_path):
    expected = run_cached_comparison(tmp_path)
    truncated, empty, misplaced, garbled, deleted = list_cache_entries(tmp_path)
    truncated.write_bytes(truncated.read_bytes()[:700])
    empty.write_bytes(b"")
    misplaced.write_bytes(garbled.read_bytes())
    garbled.write_bytes(deleted.read_bytes()[::-1])
    deleted.unlink()
    actual = run_cached_comparison(tmp_path)
    pd.testing.assert_frame_equal(actual.table, expected.table)
    assert actual.n_fits == 5


def test_entries_in_documented_format_are_read(tmp_path):
    cross_compare({"m": GaussianNB()}, X, Y, cache=tmp_path)
    for path in list_cache_entries(tmp_path):
        assert path.parts[-3:-1] == ("v1", path.name[:2])
        probabilities = np.load(io.BytesIO(path.read_bytes()[CHECKSUM_SIZE:]))
        payload = io.BytesIO()
        np.save(payload, np.full_like(probabilities, 0.5))
        np.save(payload, np.array([0, 0]))
        write_cache_entry(path, payload.getvalue())
    table = cross_compare({"m": GaussianNB()}, X, Y, cache=tmp_path).table
    assert table["log_loss"].item() == approx(np.log(2))


def test_pickled_entry_is_recomputed_without_unpickling(tmp_path):
    marker_directory = tmp_path / "unpickled"

    class CreatesDirectoryOnLoad:
        def __reduce__(self):
            return os.mkdir, (str(marker_directory),)

    run_cached_comparison(tmp_path)
    for path in list_cache_entries(tmp_path):
        write_cache_entry(path, pickle.dumps(CreatesDirectoryOnLoad()))
    assert run_cached_comparison(tmp_path).n_fits == 5
    assert not marker_directory.exists()
