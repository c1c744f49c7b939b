"""The cross-validation loop, which every workflow that fits models uses, and its predictions."""

import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator

from imvpy._core.contrasts import Binary
from imvpy._core.log_likelihood import ScoringData, sum_scores
from imvpy._core.probability_sources import CheckedProbabilities, StackedProbabilities
from imvpy._model_selection.cache import FitCache
from imvpy._model_selection.fingerprint import compute_fingerprint
from imvpy._model_selection.model import FUNCTION_HINT, FoldResult, PreparedModel
from imvpy._model_selection.parallel import (
    SharedData,
    limit_blas_threads,
    map_tasks,
    propagate_interrupt,
)
from imvpy._model_selection.split import Fold
from imvpy._progress import show_progress_bar
from imvpy._types import Array, FilePath
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import format_list, format_value
from imvpy._validation.parameters import check_count

# Setting up a task costs about as much as fitting this many feature subsets.
_TASK_OVERHEAD_SUBSETS = 20


class FitError(ValueError):
    """A model failed. The message names it, the fold and the features; its own error is the cause."""


# What a task returns: the probabilities of its test rows, of those and `Dataset.refit_sample`, or
# of all rows; or each subset's one-vs-rest sums of scores on the test rows.
type TaskOutput = Literal["test_rows", "test_and_refit_rows", "all_rows", "score_sums"]


class Task(NamedTuple):
    """One model on one fold, for a batch of feature subsets."""

    model_index: int
    fold_index: int
    # The offset of this batch among all the subsets of the run.
    start: int
    # (n_subsets, n_feature_groups)
    subsets: Array
    output: TaskOutput


class ExecutionOptions(NamedTuple):
    """How to run the fits. None of these options changes a result."""

    n_jobs: int | None = None
    cache: FilePath | None = None
    verbose: bool | None = None


@contextmanager
def wrap_fit_errors(
    model: PreparedModel, fold_index: int, folds: list[Fold], subsets: Array
) -> Iterator[None]:
    """Raise any error as a FitError that names the model, the fold and the features."""
    try:
        with propagate_interrupt():
            yield
    except Exception as error:
        is_used = np.asarray(subsets.any(0))
        names = [name for name, used in zip(model.feature_groups, is_used, strict=True) if used]
        message = (
            f"The model {format_value(model.name)} failed in fold {fold_index + 1} of "
            f"{len(folds)}, on the features {format_list(names, 30)}. "
            f"{type(error).__name__}: {error}"
        )
        concerns_columns = isinstance(error, LookupError) or re.search("column|feature", str(error))
        if concerns_columns and not subsets.all() and FUNCTION_HINT not in message:
            message += f"\n{FUNCTION_HINT}"
        raise FitError(message) from error


def make_subset_scoring_data(data: Dataset, rows: Array, probabilities: Array) -> ScoringData:
    """Pair `rows` with (n_subsets, n_rows[, n_classes]) `probabilities`.

    With two classes the subsets are scored together, as the contrasts of one model.
    """
    if probabilities.ndim == 2:
        stacked = StackedProbabilities(probabilities)
        return data.make_scoring_data(rows, [stacked], Binary(len(probabilities)))
    return data.make_scoring_data(rows, list(map(CheckedProbabilities, probabilities)))


def _fit_each_copy(
    model: PreparedModel, data: Dataset, fold: Fold, subsets: Array, rows: Array
) -> FoldResult:
    """Call `fit_predict`. Each imputed copy's rows are predicted by a fit on that copy alone."""
    n_copies = data.metadata.n_imputations
    if n_copies == 1:
        return model.fit_predict(data, fold, subsets, rows)
    # These index arrays each list one copy after another.
    by_copy = (indices.reshape(n_copies, -1) for indices in (fold.test, fold.train, rows))
    results = [
        model.fit_predict(data, Fold(test, fold.n_rows, train), subsets, copy_rows)
        for test, train, copy_rows in zip(*by_copy, strict=True)
    ]
    return FoldResult(
        np.concatenate([result.values for result in results], axis=1),
        max(result.n_separated for result in results),
        max(result.n_unseen for result in results),
        tuple(sorted({term for result in results for term in result.separated_terms})),
    )


def _get_predicted_rows(data: Dataset, fold: Fold, output: TaskOutput) -> Array:
    if output == "all_rows":
        return np.arange(fold.n_rows)
    if output == "test_and_refit_rows":
        return np.append(fold.test, data.refit_sample)
    return fold.test


def _run_task(
    shared: tuple[Dataset, list[Fold], list[PreparedModel]], task: Task
) -> tuple[Task, FoldResult]:
    data, folds, models = shared
    fold = folds[task.fold_index]
    model = models[task.model_index]
    rows = _get_predicted_rows(data, fold, task.output)
    with wrap_fit_errors(model, task.fold_index, folds, task.subsets):
        result = _fit_each_copy(model, data, fold, task.subsets, rows)
    if task.output != "score_sums":
        return task, result
    sums = sum_scores(make_subset_scoring_data(data, rows, result.values))[0]
    if result.values.ndim == 3:
        sums = sums.T
    # (n_subsets, n_contrasts)
    return task, result._replace(values=sums)


class CrossValidationRunner:
    """Fits some models on the folds of one dataset."""

    def __init__(
        self,
        data: Dataset,
        folds: list[Fold],
        models: list[PreparedModel],
        options: ExecutionOptions,
    ) -> None:
        if options.n_jobs is not None and not (
            isinstance(options.n_jobs, int) and options.n_jobs < 0
        ):
            check_count(options.n_jobs, "n_jobs", 1)
        self.data = data
        self.folds = folds
        self.models = models
        self._options = options
        self._shared = SharedData((data, folds, models))
        self._cache = None if options.cache is None else FitCache(options.cache)

    def iter_results(
        self, output: TaskOutput, subsets: Array | None = None, fold_indices: Sequence[int] = ()
    ) -> Iterator[tuple[Task, FoldResult]]:
        """Fit each model on each fold, on all its features or on each of `subsets`, in any order.

        `fold_indices`, if there are any, selects the folds.
        """
        fold_indices = fold_indices or range(len(self.folds))
        n_subsets = 1 if subsets is None else len(subsets)
        tasks: Iterable[Task] = self._iter_tasks(output, subsets, fold_indices)
        n_fits = len(fold_indices) * len(self.models) * n_subsets
        with show_progress_bar("Fitting", n_fits, "fit", self._options.verbose) as progress:
            task_cache = self._open_cache(output, stores_probes=subsets is None)
            if task_cache is not None:
                uncached = []
                for task in tasks:
                    cached = task_cache.load(task)
                    if cached is None:
                        uncached.append(task)
                    else:
                        progress.total = (progress.total or 0) - len(task.subsets)
                        yield task, cached
                tasks = uncached
            run_tasks = self._fit_whole_models if subsets is None else self._map_tasks
            with self._report_lost_workers(), closing(run_tasks(tasks)) as results:
                for task, result in results:
                    if task_cache is not None:
                        task_cache.store(task, result)
                    progress.update(len(task.subsets))
                    yield task, result

    def _iter_tasks(
        self, output: TaskOutput, subsets: Array | None, fold_indices: Sequence[int]
    ) -> Iterator[Task]:
        for model_index, model in enumerate(self.models):
            model_subsets = model.feature_groups.full_subset if subsets is None else subsets
            for start in range(0, len(model_subsets), model.batch_size):
                batch = model_subsets[start : start + model.batch_size]
                for fold_index in fold_indices:
                    yield Task(model_index, fold_index, start, batch, output)

    def _count_threadable_entries(self, task: Task) -> int:
        """Return the size of a task in array entries, or 0 if it must not run on a thread."""
        if not self.models[task.model_index].is_thread_safe:
            return 0
        n_logits = len(self.data) * (len(self.data.estimator_labels) - 1)
        return n_logits * (len(task.subsets) + _TASK_OVERHEAD_SUBSETS)

    def _fit_whole_models(self, tasks: Iterable[Task]) -> Generator[tuple[Task, FoldResult]]:
        """Run tasks that each use all of a model's features, in batches of folds where possible."""
        remaining_tasks = []
        for model_index, group in groupby(tasks, attrgetter("model_index")):
            model_tasks = list(group)
            folds = [self.folds[task.fold_index] for task in model_tasks]
            with limit_blas_threads():
                fits = self.models[model_index].fit_folds(self.data, folds)
                for task, fold, probabilities in zip(model_tasks, folds, fits, strict=True):
                    if probabilities is None:
                        remaining_tasks.append(task)
                        continue
                    rows = _get_predicted_rows(self.data, fold, task.output)
                    yield task, FoldResult(probabilities[rows][None])
        if remaining_tasks:
            yield from self._map_tasks(remaining_tasks)

    def _map_tasks(self, tasks: Iterable[Task]) -> Generator[tuple[Task, FoldResult]]:
        return map_tasks(
            _run_task,
            self._shared,
            tasks,
            self._options.n_jobs,
            count_threaded_entries=self._count_threadable_entries,
        )

    @contextmanager
    def _report_lost_workers(self) -> Iterator[None]:
        try:
            yield
        except BrokenExecutor as error:
            names = format_list([model.name for model in self.models])
            raise FitError(
                f"The workers could not fit {names}. Check that they have the memory and the "
                f"libraries for it. {str(error).splitlines()[0]}"
            ) from error

    @cached_property
    def _probe_results(self) -> list[tuple[Task, FoldResult]]:
        """One fit of each model that holds user code, which only running it can fingerprint."""
        tasks = [
            Task(index, 0, 0, model.feature_groups.full_subset, "all_rows")
            for index, model in enumerate(self.models)
            if model.has_user_code()
        ]
        with self._report_lost_workers():
            return list(self._map_tasks(tasks))

    def _open_cache(self, output: TaskOutput, stores_probes: bool) -> _TaskCache | None:
        """Return the cache of this run. With `stores_probes`, a probe fit is not fitted again."""
        if self._cache is None:
            return None
        task_cache = _TaskCache(self._cache, self, output)
        for task, result in self._probe_results:
            task_cache.add_probe(task, result)
            if stores_probes:
                rows = slice(None) if output == "all_rows" else self.folds[0].test
                task_cache.store(task, result._replace(values=result.values[:, rows]))
        return task_cache


class _TaskCache:
    """Keys each task on its data, fold, model parameters and library versions."""

    def __init__(self, cache: FitCache, runner: CrossValidationRunner, output: TaskOutput) -> None:
        self._cache = cache
        self._runner = runner
        data = runner.data
        # A class's fingerprint includes the version of its library.
        versions = (CrossValidationRunner, np.ndarray, BaseEstimator, get_config())
        fit_params = data.get_fit_params(slice(None))
        row_meaning = (data.metadata.frequencies, data.metadata.n_imputations)
        inputs = (data.features.table, data.codes, data.estimator_labels, fit_params, row_meaning)
        self._data_key = compute_fingerprint([versions, output, inputs])
        self._fold_keys = [compute_fingerprint(fold) for fold in runner.folds]
        self._model_keys = [
            compute_fingerprint(model.get_model_cache_key()) for model in runner.models
        ]
        self._batch_keys: dict[tuple[int, int], str] = {}

    def add_probe(self, task: Task, result: FoldResult) -> None:
        """Make the predictions of a probe fit part of all its model's keys."""
        # Threads may add in any order, which changes the last digits.
        self._model_keys[task.model_index] += compute_fingerprint(result.values.round(10))

    def _compute_key(self, task: Task) -> str:
        batch = (task.model_index, task.start)
        if batch not in self._batch_keys:
            model = self._runner.models[task.model_index]
            state = model.get_subset_cache_key(self._runner.data, task.subsets)
            self._batch_keys[batch] = compute_fingerprint(state)
        return compute_fingerprint(
            [
                self._data_key,
                self._fold_keys[task.fold_index],
                self._model_keys[task.model_index],
                self._batch_keys[batch],
            ]
        )

    def load(self, task: Task) -> FoldResult | None:
        return self._cache.load(self._compute_key(task))

    def store(self, task: Task, result: FoldResult) -> None:
        self._cache.store(self._compute_key(task), result)
