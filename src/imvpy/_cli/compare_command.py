"""The ``compare`` command: stream files of predictions into an accumulator."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from imvpy._api.accumulator import Accumulator
from imvpy._api.compare import compare
from imvpy._cli.columns import ColumnOrigin, ParsedColumns
from imvpy._cli.design_options import get_copy_key, make_independence_arguments
from imvpy._cli.messages import MessageLog
from imvpy._cli.model_columns import ModelColumns
from imvpy._cli.option_names import get_option_name
from imvpy._cli.options import CompareOptions
from imvpy._cli.outcome_labels import check_outcome_proportions
from imvpy._cli.prediction_files import PredictionFiles
from imvpy._cli.scoring_plan import (
    ScoringPlan,
    log_scoring_plan,
    make_scoring_plan,
    resolve_baseline,
)
from imvpy._cli.whole_files import RowBatch
from imvpy._io.arrow import read_vectors
from imvpy._io.label_parsing import make_nested_column_error
from imvpy._io.number_parsing import read_numbers
from imvpy._io.table import Chunk, is_nested_column
from imvpy._progress import show_progress_bar
from imvpy._results.comparison import Comparison
from imvpy._types import Array, Label
from imvpy._validation.errors import InputError, format_value
from imvpy._validation.metadata import MetadataArguments
from imvpy._validation.parameters import Settings
from imvpy._validation.predictions import read_predictions
from imvpy._validation.undeclared_designs import check_stacked_copies
lazy from imvpy._model_selection.parallel import SharedData, map_tasks

type _Predictions = Array | pd.DataFrame


class _ScoringTask(NamedTuple):
    """One batch's arguments for `Accumulator.update`, and the fraction of the input read with it."""

    parsed: ParsedColumns
    # With --seed-column, each value is a list with one entry per seed.
    predictions: dict[str, _Predictions | list[_Predictions]]
    independence_arguments: dict[str, Any]
    fraction_read: float

    def make_keyword_arguments(self) -> dict[str, Any]:
        arguments = self.parsed.make_keyword_arguments() | self.independence_arguments
        return arguments | {"predictions": self.predictions}


class _BatchResult(NamedTuple):
    accumulator: Accumulator
    fraction_read: float


def compare_predictions(
    file_names: Sequence[str], options: CompareOptions, message_log: MessageLog
) -> Comparison:
    """Compare the models in one streamed file, or in several files joined in memory.

    The first batch gives a provisional plan, which is scored while the other rows are scanned.
    The files are read a second time only if the plan for all rows differs from it, or if the scan
    finds a grouping.
    """
    if len(file_names) > 1 and options.id is None:
        raise InputError("--id", "several files need a key column to join on. Name it with --id.")
    files = PredictionFiles(file_names, options, message_log)
    batches = files.scan_batches()
    first_batch = next(batches)

    provisional_plan = None
    result: Comparison | InputError
    try:
        provisional_plan = make_scoring_plan(files)
        result = _score_batches(files, provisional_plan, chain([first_batch], batches))
    except InputError as error:
        if files.has_read_error:
            raise
        # The error may be due to the provisional plan, so finish the scan before raising it.
        result = error
        for _ in batches:
            pass

    for reader in files.readers:
        reader.copy_detector.check_rows()
    plan = make_scoring_plan(files)
    log_scoring_plan(files, plan)
    model_columns = {column for source in plan.sources.values() for column in source.model.columns}
    has_new_groups = any(
        checker.assign_shared_identifier(model_columns) for checker in files.structure_checkers
    )
    if has_new_groups or plan != provisional_plan:
        result = _score_batches(files, plan, files.read_batches())
    if isinstance(result, InputError):
        raise result
    for reader, checker in zip(files.readers, files.structure_checkers, strict=True):
        reader.log_dropped_rows()
        checker.check_rows(model_columns)
    if files.batch_count == 1 and not has_new_groups and get_copy_key(options) is None:
        _check_unlabelled_copies(files, plan, first_batch)
    return result


def _check_unlabelled_copies(files: PredictionFiles, plan: ScoringPlan, batch: RowBatch) -> None:
    """Apply `compare`'s check for a recurring sequence of outcomes. `batch` must have all rows."""
    arguments = _make_task(files, plan, batch).make_keyword_arguments()
    y = arguments.pop("y")
    predictions = arguments.pop("predictions")
    metadata_arguments = MetadataArguments(**arguments)
    if metadata_arguments.declares_rows:
        return
    settings = Settings(**_make_settings(files, plan))
    with batch.parsed.locate_errors():
        rows = read_predictions(y, predictions, None, metadata_arguments, settings)
        check_stacked_copies(rows.dataset, rows.list_columns)


def _make_settings(files: PredictionFiles, plan: ScoringPlan) -> dict[str, Any]:
    """Return the keyword arguments that `compare` and `Accumulator` have in common."""
    options = files.options
    return {
        "baseline": resolve_baseline(files, plan),
        "contrast": options.contrast,
        "classes": plan.classes,
        "pos_label": plan.pos_label,
        "logits": options.logits,
        "missing": "drop" if options.drop_missing else "raise",
        "confidence_level": options.confidence_level,
        "epsilon": options.epsilon,
    }


def _score_batches(
    files: PredictionFiles, plan: ScoringPlan, batches: Iterable[RowBatch]
) -> Comparison:
    """Score each batch according to `plan`, and merge the results in row order."""
    options = files.options
    settings = _make_settings(files, plan)
    tasks = (_make_task(files, plan, batch) for batch in batches)
    if get_copy_key(options) is not None or options.metrics:
        # Copies and metrics need all rows at once, which `Accumulator` does not support.
        (task,) = tasks
        with task.parsed.locate_errors():
            seeds = options.seed_column is not None
            return compare(seeds=seeds, **settings, **task.make_keyword_arguments())

    accumulator = Accumulator(**settings, calibration=options.report is not None)
    empty_accumulator = copy(accumulator)
    with show_progress_bar("Reading", 100, "%") as progress_bar:
        for batch_result in _run_tasks(empty_accumulator, tasks, options):
            accumulator.merge(batch_result.accumulator)
            percent_read = int(100 * batch_result.fraction_read)
            progress_bar.update(max(0, percent_read - progress_bar.n))
    try:
        return accumulator.result()
    except InputError as error:
        file_name = files.outcome_reader.table.name
        raise error.relocate(f"{file_name}, {get_option_name(error.argument)}") from None


def _make_task(files: PredictionFiles, plan: ScoringPlan, batch: RowBatch) -> _ScoringTask:
    """Read every model's predictions from `batch`, and record their origins for errors."""
    if all(source.model.classes is None for source in plan.sources.values()):
        check_outcome_proportions(batch.parsed, allow_partial_credit=False)
    predictions: dict[str, _Predictions | list[_Predictions]] = {}
    for name, (file_index, model) in plan.sources.items():
        chunk = batch.chunks[file_index]
        reader = files.readers[file_index]
        values = _read_predictions(chunk, model, plan.classes)
        reader.count_missing_rows(model.columns[0], np.asarray(values))
        single_column = model.columns[0] if len(model.columns) == 1 else None
        origin = ColumnOrigin.from_chunk(chunk, single_column)
        argument_name = f"predictions[{format_value(name)}]"
        batch.parsed.origins[argument_name] = origin
        predictions[name] = values
        if files.options.seed_column:
            assert reader.copy_size is not None
            seed_rows = np.arange(len(values)).reshape(-1, reader.copy_size)
            predictions[name] = [_take_predictions(values, rows) for rows in seed_rows]
            for index, rows in enumerate(seed_rows):
                batch.parsed.origins[f"{argument_name}[{index}]"] = origin.take_rows(rows)
    independence_arguments = make_independence_arguments(files.options)
    return _ScoringTask(batch.parsed, predictions, independence_arguments, batch.chunks[0].progress)


def _take_predictions(values: _Predictions, rows: Array) -> _Predictions:
    if isinstance(values, pd.DataFrame):
        return values.iloc[rows].reset_index(drop=True)
    return np.asarray(values[rows])


def _read_predictions(
    chunk: Chunk, model: ModelColumns, classes: list[Label] | None
) -> _Predictions:
    """Return event predictions of shape ``(n_rows,)``, or a table with `classes` as its columns."""
    first_column = model.columns[0]
    if model.is_vector:
        values = read_vectors(chunk, first_column)
        if values is None or values.shape[1] != len(model.classes or ()):
            raise InputError(
                chunk.format_location(first_column), "each vector must have one entry per class."
            )
    elif is_nested_column(chunk.frame[first_column]):
        raise make_nested_column_error(chunk, first_column)
    elif model.classes is None:
        return read_numbers(chunk, first_column)
    else:
        values = np.array([read_numbers(chunk, column) for column in model.columns]).T
    return pd.DataFrame(values, columns=model.classes, copy=False)[classes]


def _run_tasks(
    empty_accumulator: Accumulator, tasks: Iterable[_ScoringTask], options: CompareOptions
) -> Iterator[_BatchResult]:
    """Run `tasks` in this process, or on the workers of --jobs or --scheduler. Keep their order."""
    if options.scheduler is None and options.jobs in (None, 1):
        return (_run_task(empty_accumulator, task) for task in tasks)
    return map_tasks(_run_task, SharedData(empty_accumulator), tasks, options.jobs, ordered=True)


def _run_task(empty_accumulator: Accumulator, task: _ScoringTask) -> _BatchResult:
    """Add one batch to a copy of `empty_accumulator`."""
    accumulator = copy(empty_accumulator)
    with task.parsed.locate_errors():
        accumulator.update(**task.make_keyword_arguments())
    return _BatchResult(accumulator, task.fraction_read)
