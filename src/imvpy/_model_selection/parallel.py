"""Run tasks in this process, on joblib's workers or on a Dask cluster."""

import os
import pickle
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from itertools import batched, groupby
from types import FrameType
from typing import Any

from joblib import effective_n_jobs, parallel_config
from joblib.parallel import ParallelBackendBase, get_active_backend
from threadpoolctl import ThreadpoolController
lazy import cloudpickle
lazy from distributed import Client
lazy from distributed import Future as DaskFuture
lazy from sklearn.utils.parallel import Parallel, delayed

from imvpy._core.grouped_sums import map_threads

# The number of tasks sent to threads at once, which bounds the results held in memory.
_THREAD_BATCH_SIZE = 20
# On tasks with fewer array entries, threads mostly wait for the global interpreter lock.
_MIN_THREADED_ENTRIES = 1_000_000
# The number of tasks sent to each worker at once, if the backend cannot stream its results.
_TASKS_PER_WORKER = 8
_PARENT_POLL_SECONDS = 0.2


class SharedData[Value = Any]:
    """The input common to all tasks. A cluster receives it once for all calls of `map_tasks`."""

    def __init__(self, value: Value) -> None:
        self.value = value
        self._future: DaskFuture | None = None

    def send_to_cluster(self, client: Client) -> DaskFuture:
        """Submit the value as a task, which unlike scattered data survives the loss of a worker."""
        if self._future is None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                payload = cloudpickle.dumps(self.value)
                self._future = client.submit(pickle.loads, payload, pure=False)
        return self._future


def map_tasks[Value, Task, Result](
    function: Callable[[Value, Task], Result],
    shared: SharedData[Value],
    tasks: Iterable[Task],
    n_jobs: int | None,
    ordered: bool = False,
    count_threaded_entries: Callable[[Task], int] = lambda task: 0,
) -> Generator[Result]:
    """Yield ``function(shared.value, task)`` for each task, in the order of `tasks` if `ordered`.

    `threadable` returns the number of array entries that a task processes, or 0 if the task is not
    thread-safe. Raises `BrokenExecutor` if workers are lost and cannot be replaced.
    """
    backend, _ = get_active_backend()
    return_as = "generator" if ordered else "generator_unordered"
    if hasattr(backend, "client"):
        yield from _map_on_cluster(function, shared, tasks, n_jobs, backend, return_as)
        return
    if effective_n_jobs(n_jobs) != 1:
        yield from _map_on_workers(function, shared.value, tasks, n_jobs, backend, return_as)
        return

    run_task = partial(function, shared.value)
    for is_thread_safe, consecutive_tasks in groupby(
        tasks, lambda task: count_threaded_entries(task) > 0
    ):
        if not is_thread_safe:
            yield from map(run_task, consecutive_tasks)
            continue
        for batch in batched(consecutive_tasks, _THREAD_BATCH_SIZE, strict=False):
            with limit_blas_threads():
                if count_threaded_entries(batch[0]) >= _MIN_THREADED_ENTRIES:
                    yield from map_threads(run_task, batch)
                else:
                    yield from map(run_task, batch)


def _map_on_workers[Value, Task, Result](
    function: Callable[[Value, Task], Result],
    shared_value: Value,
    tasks: Iterable[Task],
    n_jobs: int | None,
    backend: ParallelBackendBase,
    return_as: str,
) -> Iterator[Result]:
    calls = (delayed(function)(shared_value, task) for task in tasks)
    if backend.supports_return_generator:
        yield from Parallel(n_jobs, return_as=return_as, initializer=_start_parent_watchdog)(calls)
        return
    with Parallel(n_jobs, initializer=_start_parent_watchdog) as parallel:
        for batch in batched(calls, _TASKS_PER_WORKER * effective_n_jobs(n_jobs), strict=False):
            yield from parallel(batch)


def _start_parent_watchdog() -> None:
    """Make this worker exit with its parent. It would otherwise outlive a killed one by minutes."""

    def exit_when_orphaned(parent_pid: int) -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=exit_when_orphaned, args=(os.getppid(),), daemon=True).start()


def _map_on_cluster[Value, Task, Result](
    function: Callable[[Value, Task], Result],
    shared: SharedData[Value],
    tasks: Iterable[Task],
    n_jobs: int | None,
    backend: ParallelBackendBase,
    return_as: str,
) -> Iterator[Result]:
    shared_future = shared.send_to_cluster(backend.client)
    parallel = Parallel(n_jobs, return_as=return_as)
    calls = (delayed(_run_cluster_task)(function, shared_future, task) for task in tasks)
    with _report_lost_tasks(backend):
        yield from parallel(calls)


def _run_cluster_task(function: Callable[..., object], shared: object, task: object) -> object:
    """Run one task on a Dask worker, where the future `shared` has been resolved to its value.

    This is not generic, because `delayed` copies `__annotate__`, which would then be unpicklable.
    """
    if isinstance(shared, DaskFuture):
        # joblib runs tasks in the calling process if the cluster has only one thread.
        future = shared.client.submit(_run_cluster_task, function, shared, task, pure=False)
        return future.result()
    # Otherwise a forest would send each of its trees, with the data, back through the scheduler.
    with parallel_config(backend="threading"):
        return function(shared, task)


@contextmanager
def _report_lost_tasks(backend: ParallelBackendBase) -> Iterator[None]:
    """Pass Dask's task failures to joblib, which in version 1.6 would wait for them indefinitely."""
    original_submit = backend.submit

    def submit_batch(batch: object, callback: Callable[[object], None]) -> Future[object]:
        def report_failure(completed: Future[object]) -> None:
            error = completed.exception()
            if error:
                callback(BrokenExecutor(f"{type(error).__name__}: {error}"))

        future: Future[object] = original_submit(batch, callback)
        future.add_done_callback(report_failure)
        return future

    backend.submit = submit_batch
    try:
        yield
    finally:
        backend.submit = original_submit


@contextmanager
def propagate_interrupt() -> Iterator[None]:
    """Raise `KeyboardInterrupt` after SIGINT, even if the enclosed code catches it.

    Some estimators convert it to another error, and MLPClassifier treats it as early stopping.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    was_interrupted = False

    def record_interrupt(signal_number: int, frame: FrameType | None) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if was_interrupted:
            raise KeyboardInterrupt from None


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def limit_blas_threads() -> AbstractContextManager[object]:
    """Limit BLAS to one thread in a ``with`` block, to avoid oversubscription by nested threads."""
    limiter: AbstractContextManager[object] = _get_blas_controller().limit(limits=1)
    return limiter
