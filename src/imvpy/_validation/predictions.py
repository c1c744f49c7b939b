"""Saved predictions and their outcomes: the input of `compare` and `Accumulator.update`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from imvpy._types import Array, Column, Label, PredictionsLike, Table
from imvpy._validation.arrays import (
    describe_column,
    get_column,
    get_column_names,
    is_column_name,
    is_library_instance,
    is_table,
    to_numbers,
)
from imvpy._validation.dataset import Dataset, MissingInputs, read_dataset
from imvpy._validation.errors import InputError, format_value
from imvpy._validation.labels import Factor, check_class_count, factorize_labels
from imvpy._validation.metadata import Argument, MetadataArguments, resolve_column
from imvpy._validation.parameters import Settings, check_model_names
from imvpy._validation.probabilities import Probabilities, read_probabilities
from imvpy._validation.seeds import check_not_seeds, check_seed_counts, split_seeds
from imvpy._validation.target import (
    NumericBinaryOutcome,
    check_not_proportions,
    wrap_numeric_outcome,
)

_MAX_DISTINGUISHING_COLUMNS = 8


class PredictionBatch(NamedTuple):
    """Complete rows, and each model's probabilities, whose values are validated when read."""

    dataset: Dataset
    # One entry for each seed. Without seeds, there is one.
    models: dict[Label, list[Probabilities]]
    # As in MetadataArguments.
    declares_rows: bool

    def list_probabilities(self) -> list[Probabilities]:
        return [seed for seeds in self.models.values() for seed in seeds]

    def get_class_tables(self) -> list[Probabilities]:
        """Return the probabilities that have one column a class."""
        return [model for model in self.list_probabilities() if model.values.ndim == 2]

    def list_columns(self) -> list[Array]:
        """Return some (n_rows,) columns of the predictions, enough to tell the rows apart."""
        tables = [
            model.values.reshape(len(self.dataset), -1)[:, :_MAX_DISTINGUISHING_COLUMNS]
            for model in self.list_probabilities()
            if model.constant is None
        ]
        return [column for table in tables for column in table.T]


def name_predictions(predictions: Any, data: Table | None) -> dict[Label, object]:
    """Return `predictions` as a mapping from each model's name to its values or column names."""
    if isinstance(predictions, Mapping):
        names = list(predictions)
        values = list(predictions.values())
    elif (
        is_library_instance(predictions, "pandas", "DataFrame") and predictions.columns.nlevels == 2
    ):
        names = predictions.columns.unique(0).tolist()
        values = [predictions[name] for name in names]
    elif is_table(predictions):
        names = get_column_names(predictions)
        values = [get_column(predictions, name, "predictions") for name in names]
    elif names := get_referenced_columns(predictions, data):
        values = [name if isinstance(name, str) else [name] for name in names]
    else:
        raise InputError(
            "predictions",
            f"expected a mapping from each model's name to its probabilities, not "
            f'{type(predictions).__name__}. Pass {{"model": p}}, or column names with data=.',
        )
    check_model_names(names, "predictions")
    return dict(zip(names, values, strict=True))


def get_referenced_columns(value: Any, data: Table | None) -> list[Label]:
    """Return the column names that `value` holds, or an empty list if it holds values."""
    if data is None:
        return []
    if isinstance(value, str):
        return [value]
    is_list = isinstance(value, list | tuple) or is_library_instance(value, "pandas", "Index")
    if not is_list or not len(value):
        return []
    first = value[0]
    if isinstance(first, str) or (is_column_name(first) and first in get_column_names(data)):
        return list(value)
    return []


def _resolve_model(model: Argument, data: Table | None) -> tuple[Argument, list[Label]]:
    """Return one model's values, and the names of its class columns if they come from `data`."""
    argument_name, value = model
    column_names = get_referenced_columns(value, data)
    if data is None or not column_names:
        return Argument(argument_name, value), []
    columns = [
        Argument(describe_column(column_name), get_column(data, column_name, argument_name))
        for column_name in column_names
    ]
    if len(columns) == 1:
        return columns[0], []
    table = np.array([to_numbers(column.value, column.name) for column in columns]).T
    return Argument(argument_name, table), column_names


def _read_outcome(
    y: Argument, settings: Settings, arguments: MetadataArguments
) -> Factor | NumericBinaryOutcome:
    """Wrap a 0/1 outcome without a pass over it where the options allow, or else factorize it."""
    needs_labels = arguments.trials is not None or arguments.imputations is not None
    if settings.missing != "drop" and settings.classes is None and not needs_labels:
        outcome = wrap_numeric_outcome(y.value, y.name, settings.pos_label)
        if outcome is not None:
            return outcome
    return factorize_labels(y.value, y.name)


def read_predictions(
    y: Column,
    predictions: PredictionsLike,
    data: Table | None,
    metadata_arguments: MetadataArguments,
    settings: Settings,
) -> PredictionBatch:
    """Validate the arguments of `compare`."""
    if data is not None:
        get_column_names(data)  # Raises InputError unless `data` is a table.
    named_predictions = name_predictions(predictions, data)
    y_column = resolve_column("y", y, data)
    outcome = _read_outcome(y_column, settings, metadata_arguments)

    inputs = [y_column]
    models: dict[Label, list[Probabilities]] = {name: [] for name in named_predictions}
    for name, value in named_predictions.items():
        seeds = [Argument(f"predictions[{format_value(name)}]", value)]
        if settings.seeds:
            seeds = split_seeds(seeds[0], len(outcome))
        else:
            check_not_seeds(seeds[0], len(outcome))
        for seed in seeds:
            argument, column_names = _resolve_model(seed, data)
            model = read_probabilities(
                argument.value, argument.name, len(outcome), y_column.name, settings.logits
            )
            model.columns = column_names or model.columns
            models[name].append(model)
            inputs.append(argument)
    if settings.seeds:
        check_seed_counts(models, metadata_arguments)

    sources = [seed for seeds in models.values() for seed in seeds]
    class_tables = [model for model in sources if model.values.ndim == 2]
    if isinstance(outcome, NumericBinaryOutcome) and class_tables:
        outcome = factorize_labels(outcome.values, y_column.name)
    if isinstance(outcome, Factor) and metadata_arguments.trials is None:
        if not class_tables:
            check_not_proportions(outcome)
        check_class_count(y_column.name, len(outcome.categories))
    for model in class_tables:
        check_class_count(model.name, model.values.shape[1])

    def mark_missing() -> list[Array]:
        return [model.mark_missing_rows() for model in sources]

    missing = MissingInputs(settings.missing, mark_missing, mark_missing)
    dataset = read_dataset(outcome, metadata_arguments, data, inputs, missing)
    if (rows := dataset.kept_rows) is not None:
        models = {name: [seed.take(rows) for seed in seeds] for name, seeds in models.items()}
    return PredictionBatch(dataset, models, metadata_arguments.declares_rows)
