"""Scoring and fitting on real Dask worker processes, on the loopback interface."""

import logging
import os
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import reference
from distributed import Client, LocalCluster
from joblib import parallel_config
from sklearn.ensemble import RandomForestClassifier
from support import LoggingClassifier, assert_same_comparison, crash_worker, read_fit_log

from imvpy import BinaryIMV, FitError, InputError, MulticlassIMV, attribute, compare, cross_compare

# Dask leaves sockets and log files for the garbage collector to close.
pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.xdist_group("cluster"),
]
X, Y = reference.make_feature_data(200, 3)
FRAME = pd.DataFrame(X, columns=list("abc")).assign(y=Y)


def start_cluster(n_workers):
    # The scheduler serves HTTP even with no dashboard, by default on a fixed port.
    scheduler_options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {
        "host": "127.0.0.1",
        "scheduler_kwargs": scheduler_options,
        "silence_logs": logging.CRITICAL,
    }
    return LocalCluster(n_workers=n_workers, threads_per_worker=1, **options)


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(2) as local_cluster:
        yield local_cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as connected_client:
        connected_client.wait_for_workers(2)
        yield connected_client


def make_predictions():
    y, old, new = reference.make_binary_data(600)
    rows = np.arange(600)
    return pd.DataFrame(
        {"y": y, "old": old, "new": new, "w": 1 + rows % 3, "g": rows % 40, "s": rows // 250}
    ).astype({"g": str})


def test_partitions_are_scored_on_workers(client, tmp_path):
    def record_process_id(partition):
        (tmp_path / str(os.getpid())).touch()
        return partition

    frame = make_predictions()
    table = dd.from_pandas(frame, npartitions=11)
    options = {"baseline": "old", "sample_weight": "w", "groups": "g", "by": "s"}
    recorded_table = table.map_partitions(record_process_id, meta=table.head(0))
    assert_same_comparison(
        compare("y", ["old", "new"], data=recorded_table, **options),
        compare("y", ["old", "new"], data=frame, **options),
    )
    process_ids = {int(path.name) for path in tmp_path.iterdir()}
    assert process_ids
    assert process_ids <= set(client.run(os.getpid).values())


def test_partitions_without_rows_or_a_class_match_in_memory_result(client):
    y, _, p = reference.make_multiclass_data(300, 3)
    frame = pd.DataFrame(p, columns=["u", "v", "w"]).assign(y=y).sort_values("y", ignore_index=True)
    table = dd.from_pandas(frame, npartitions=6)
    models = {"m": ["u", "v", "w"]}
    is_selected = (frame.index < 50) | (frame.index >= 100)
    assert_same_comparison(
        compare("y", models, data=table.partitions[[0, 2, 3, 4, 5]], contrast="pairwise"),
        compare("y", models, data=frame[is_selected], contrast="pairwise"),
    )
    assert_same_comparison(
        compare("y", models, data=table[table["u"] > 0.8], classes=[0, 1, 2]),
        compare("y", models, data=frame[frame["u"] > 0.8], classes=[0, 1, 2]),
    )


def test_invalid_row_error_names_partition(client, tmp_path):
    frame = make_predictions()
    frame.loc[205, "new"] = 1.2
    table = dd.from_pandas(frame, npartitions=6)
    table.to_parquet(tmp_path)
    for data in (table, dd.read_parquet(tmp_path)):
        with pytest.raises(InputError, match=r"partition 2, .*row 5: .*1\.2"):
            compare("y", ["new"], data=data)


FITTING_CALLS = {
    "cross_compare": lambda model: cross_compare({"m": model, "f": "a"}, FRAME, "y").table["imv"],
    "attribute": lambda model: attribute(model, FRAME, "y").table["imv"],
    "BinaryIMV": lambda model: BinaryIMV(FRAME, "y", ["a", "b"], model).run_evaluation()["a",][1],
    "MulticlassIMV": lambda model: MulticlassIMV(
        FRAME, "y", model, 4, random_state=0
    ).k_fold_one_vs_all()[1],
}


@pytest.mark.parametrize("call", FITTING_CALLS.values(), ids=FITTING_CALLS)
def test_fits_run_on_workers_and_match_local_result(call, client, tmp_path):
    with parallel_config(backend="dask"):
        distributed_result = call(LoggingClassifier(tmp_path))
    assert set(read_fit_log(tmp_path)) <= set(client.run(os.getpid).values())
    np.testing.assert_allclose(distributed_result, call(LoggingClassifier(tmp_path)), atol=1e-12)


def test_training_data_is_sent_to_cluster_once(client, tmp_path, monkeypatch):
    features, y = reference.make_feature_data(20_000, 3)
    payload_sizes = []
    original_submit = Client.submit

    def record_payload_size(self, function, *arguments, **options):
        payload_sizes.append(len(pickle.dumps((arguments, options.get("tasks")))))
        return original_submit(self, function, *arguments, **options)

    monkeypatch.setattr(Client, "submit", record_payload_size)
    with parallel_config(backend="dask"):
        attribute(LoggingClassifier(tmp_path), features, y)
    assert len(read_fit_log(tmp_path)) == 35
    largest_size = max(payload_sizes)
    assert features.nbytes < largest_size <= sum(payload_sizes) < largest_size + features.nbytes / 2


def test_random_forest_submits_no_nested_tasks(client):
    initial_task_count = client.cluster.scheduler.n_tasks
    with parallel_config(backend="dask"):
        cross_compare({"m": RandomForestClassifier(50, min_samples_leaf=20)}, X, Y)
    assert 0 < client.cluster.scheduler.n_tasks - initial_task_count <= 6


def test_result_is_unchanged_when_a_worker_is_killed(client, tmp_path):
    (tmp_path / "die").touch()
    with parallel_config(backend="dask"):
        recovered_table = attribute(LoggingClassifier(tmp_path, seconds=0.02), FRAME, "y").table
    assert not (tmp_path / "die").exists()
    pd.testing.assert_frame_equal(
        recovered_table, attribute(LoggingClassifier(tmp_path), FRAME, "y").table
    )


def test_failed_fit_on_worker_raises_fit_error(client, tmp_path):
    (tmp_path / "fail").touch()
    with parallel_config(backend="dask"), pytest.raises(FitError, match="own complaint"):
        attribute(LoggingClassifier(tmp_path), FRAME, "y")


def test_scheduler_option_matches_local_result(cluster, client, cli):
    make_predictions().to_csv("p.csv")
    FRAME.to_csv("raw.csv")
    for command in (["compare", "p.csv", "--group", "g"], ["attribute", "raw.csv"]):
        initial_task_count = cluster.scheduler.n_tasks
        distributed_result = cli.rows(
            *command, "--outcome", "y", "--scheduler", cluster.scheduler_address
        )
        assert cluster.scheduler.n_tasks > initial_task_count
        pd.testing.assert_frame_equal(
            pd.DataFrame(distributed_result),
            pd.DataFrame(cli.rows(*command, "--outcome", "y")),
            atol=1e-10,
        )


def test_cluster_is_rejected_without_workers_and_used_with_one(cli, tmp_path):
    with start_cluster(0) as empty_cluster, Client(empty_cluster) as client:
        FRAME.to_csv("raw.csv")
        command = (
            "evaluate",
            "raw.csv",
            "--outcome",
            "y",
            "--scheduler",
            empty_cluster.scheduler_address,
        )
        assert f"dask worker {empty_cluster.scheduler_address}" in cli.error(*command)
        empty_cluster.scale(1)
        client.wait_for_workers(1)
        with parallel_config(backend="dask"):
            cross_compare({"m": LoggingClassifier(tmp_path)}, X, Y)
        assert read_fit_log(tmp_path) == [*client.run(os.getpid).values()] * 5


def test_fit_that_kills_every_worker_raises_fit_error(client, monkeypatch):
    monkeypatch.setattr(client.cluster.scheduler, "allowed_failures", 0)
    with parallel_config(backend="dask"), pytest.raises(FitError, match=r"memory.*KilledWorker"):
        cross_compare({"m": crash_worker}, X, Y, cv=2)


def test_compare_exits_with_error_when_batch_kills_its_worker(cluster, client, cli, monkeypatch):
    monkeypatch.setattr(cluster.scheduler, "allowed_failures", 0)
    monkeypatch.setattr("imvpy._cli.compare_command._run_task", lambda *_: crash_worker())
    make_predictions().to_csv("p.csv")
    command = ("compare", "p.csv", "--outcome", "y", "--scheduler", cluster.scheduler_address)
    assert "could not complete a task" in cli.error(*command)
