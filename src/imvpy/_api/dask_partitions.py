"""Scoring of a Dask table: each partition is summed on its worker, and the sums are merged."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import batched
from typing import Any

lazy import dask

from imvpy._api.batch_scoring import BatchScorer
from imvpy._types import Column, Label, PredictionsLike, Table
from imvpy._validation.arrays import get_column, is_column_name
from imvpy._validation.errors import InputError
from imvpy._validation.metadata import Argument, MetadataArguments
from imvpy._validation.predictions import get_referenced_columns, name_predictions

# The fan-in of the tree of merges.
_MERGE_WIDTH = 8

type _PartitionFunction = Callable[[Table], BatchScorer]


def score_partitions(
    scorer: BatchScorer,
    y: Column,
    predictions: PredictionsLike,
    data: Any,
    metadata_arguments: MetadataArguments,
) -> BatchScorer:
    """Add every partition of the Dask table `data` to the empty `scorer`."""
    if scorer.settings.seeds or metadata_arguments.imputations is not None:
        option = "seeds" if scorer.settings.seeds else "imputations"
        raise InputError(option, "it needs all the rows in memory. Call .compute() on the table.")
    header: Table = dict.fromkeys(data.columns, ())
    arguments = [Argument("y", y), *metadata_arguments.list_columns(header)]
    has_class_columns = False
    for name, value in name_predictions(predictions, header).items():
        columns = get_referenced_columns(value, header)
        if not columns and not isinstance(value, int | float):
            raise InputError("predictions", "with a Dask table, give column names or constants.")
        has_class_columns |= len(columns) > 1
        for index, column in enumerate(columns):
            arguments.append(Argument(f"predictions[{name!r}][{index}]", column))
    column_names = _check_column_names(arguments, header)
    if has_class_columns and scorer.settings.classes is None and metadata_arguments.trials is None:
        # With all labels known in advance, no partition has to be buffered.
        labels = data[y].dropna().drop_duplicates().compute().tolist()
        scorer = replace(scorer, labels=tuple(labels))

    add_partition = partial(scorer.add_batch, y, predictions, metadata_arguments=metadata_arguments)
    # Selecting first lets Dask read only these columns from storage.
    table = data[column_names]
    partitions = table.to_delayed()
    try:
        return _reduce_partitions(add_partition, partitions)
    except InputError:
        if len(partitions) == data.npartitions:
            raise
    # Dask has fused small partitions. Raise the error again with the caller's partition numbers.
    return _reduce_partitions(add_partition, table.to_delayed(optimize_graph=False))


def _check_column_names(arguments: Sequence[Argument], header: Table) -> list[Label]:
    """Return the distinct columns that `arguments` name."""
    for argument in arguments:
        if not is_column_name(argument.value):
            raise InputError(argument.name, "with a Dask table, give a column name.")
        get_column(header, argument.value, argument.name)
    return list(dict.fromkeys(argument.value for argument in arguments))


def _reduce_partitions(add_partition: _PartitionFunction, partitions: list[object]) -> BatchScorer:
    score = dask.delayed(_score_partition)
    merge = dask.delayed(_merge_scorers)
    tasks = [score(add_partition, partition, index) for index, partition in enumerate(partitions)]
    while len(tasks) > 1:
        tasks = [merge(*group) for group in batched(tasks, _MERGE_WIDTH, strict=False)]
    scorer: BatchScorer = tasks[0].compute()
    return scorer


def _score_partition(
    add_partition: _PartitionFunction, partition: Table, index: int
) -> BatchScorer:
    try:
        return add_partition(partition)
    except InputError as error:
        raise error.relocate(f"partition {index}, {error.argument}", error.row) from None


def _merge_scorers(*scorers: BatchScorer) -> BatchScorer:
    return reduce(BatchScorer.merge, scorers)
