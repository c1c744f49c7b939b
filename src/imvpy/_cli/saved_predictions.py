"""Write the out-of-fold probabilities of ``imvpy evaluate``, for ``imvpy compare`` to read."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from imvpy._atomic import write_atomic
from imvpy._cli.column_roles import OUTCOME_KEY, ColumnRole, RoleKey
from imvpy._cli.fold_columns import FORECAST_WINDOW_COLUMN
from imvpy._cli.messages import MessageLog, print_message
from imvpy._cli.option_names import format_option_name
from imvpy._cli.options import EvaluateOptions
from imvpy._cli.training_data import TrainingData
from imvpy._reporting.formatting import format_csv
from imvpy._results.comparison import Comparison
from imvpy._types import Array, Label
from imvpy._validation.errors import InputError, format_value

_FREQUENCY_KEY = RoleKey(ColumnRole.FREQUENCY)


@dataclass
class _InputColumns:
    """The columns that precede the predictions, by name, and the name of each role's column."""

    values: dict[str, Array] = field(default_factory=dict)
    role_names: dict[RoleKey, str] = field(default_factory=dict)


def check_predictions_option(options: EvaluateOptions) -> None:
    """Raise `InputError` if the saved predictions would not identify the repeated observations."""
    if options.predictions and options.repeats > 1 and (options.frequency or options.trials):
        raise InputError(
            "--predictions",
            "with --frequency or --trials, the file cannot identify an observation across "
            "--repeats, so it would count each several times. Omit --repeats.",
        )


def save_predictions(
    data: TrainingData, result: Comparison, options: EvaluateOptions, message_log: MessageLog
) -> None:
    """Write the file in --predictions, and print the options that read it back."""
    predictions = result.predictions
    folds = result.folds
    assert options.predictions is not None
    assert predictions is not None
    assert folds is not None
    if predictions.columns.nlevels == 1 and data.pos_label is not None:
        message_log.log_message(
            f"The saved predictions are probabilities of {format_value(data.pos_label)}."
        )

    inputs = _select_input_rows(data, np.asarray(predictions.index), result.held_out_counts)
    fold_name = "Resample" if "fold" in inputs.values else "fold"
    if options.time:
        # --fold would add the variance of shared training rows, which forecasts do not have.
        fold_name = FORECAST_WINDOW_COLUMN
    names = [_flatten_column_label(label) for label in predictions.columns]
    # A model can have the name of another column, as a formula with a single term does.
    reserved_names = {*inputs.values, "fold", fold_name}
    names = [f"{name} (model)" if name in reserved_names else name for name in names]
    output_table = predictions.set_axis(names, axis=1).reset_index(drop=True)
    output_table[fold_name] = folds.to_numpy()
    table = pd.concat([pd.DataFrame(inputs.values), output_table], axis=1)
    if options.imputation:
        table = _prepend_original_copy(table, inputs, names)
    write_atomic(options.predictions, format_csv(table).encode())

    arguments = []
    for key, name in inputs.role_names.items():
        role = ColumnRole.SUBGROUP if key.role is ColumnRole.LEVEL else key.role
        arguments += [format_option_name(role.option_field), name]
    print_message(f"Wrote {options.predictions}")
    print_message(f"To read its design with imvpy compare, use: {shlex.join(arguments)}")


def _select_input_rows(
    data: TrainingData, row_indices: Array, held_out_counts: pd.DataFrame | None
) -> _InputColumns:
    """Return the file's row number, --id and role columns at `row_indices`."""
    frame = data.chunk.frame
    reader = data.reader
    inputs = _InputColumns()
    # Every imputed copy of an observation has the same row number, so that it can be a --group.
    row_numbers = np.asarray(frame.index[: reader.copy_size])
    # A row of counts is split among the folds, so it must not be named like an identifier.
    row_name = "row" if held_out_counts is None else "source_row"
    inputs.values[row_name] = row_numbers[row_indices % len(row_numbers)]
    if (
        reader.id_column
        and reader.id_column not in reader.bookkeeping_columns
        and held_out_counts is None
    ):
        inputs.values[reader.id_column] = np.asarray(frame[reader.id_column])[row_indices]

    role_values = {
        key: np.asarray(values)[row_indices] for key, values in data.parsed.values.items()
    }
    if held_out_counts is not None:
        role_values.pop(RoleKey(ColumnRole.TRIALS), None)
        role_values[OUTCOME_KEY] = np.asarray(held_out_counts["outcome"])
        role_values[_FREQUENCY_KEY] = np.asarray(held_out_counts["count"])
    for key, values in role_values.items():
        name = reader.role_columns.get(key)
        if name is None:
            # Censoring weights and counts of trials have no column in the file.
            name = _make_unique_name(key.role.option_field, reader.assigned_columns)
        inputs.values[name] = values
        inputs.role_names[key] = name
    return inputs


def _prepend_original_copy(
    table: pd.DataFrame, inputs: _InputColumns, model_columns: Sequence[str]
) -> pd.DataFrame:
    """If outcomes were imputed, add a copy labelled 0 that lacks them, as `compare` requires."""
    copy_column = inputs.role_names[RoleKey(ColumnRole.IMPUTATION)]
    outcome_column = inputs.role_names[OUTCOME_KEY]
    # (n_imputations, n_rows_per_copy)
    outcomes = inputs.values[outcome_column].reshape(table[copy_column].nunique(), -1)
    is_imputed = (outcomes != outcomes[0]).any(axis=0)
    if not is_imputed.any():
        return table
    original = table.head(len(is_imputed)).drop(columns=list(model_columns))
    original[copy_column] = 0
    original[outcome_column] = original[outcome_column].astype(object).mask(is_imputed)
    return pd.concat([original, table], ignore_index=True).reindex(columns=table.columns)


def _make_unique_name(name: str, reserved_names: Collection[str]) -> str:
    while name in reserved_names:
        name += "_"
    return name


def _flatten_column_label(label: Label) -> str:
    """Return "model" for a model's column, and "model_class" for a ``(model, class)`` pair."""
    if isinstance(label, tuple):
        return "_".join(map(str, label))
    return str(label)
