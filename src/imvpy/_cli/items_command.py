"""The ``items`` command: compare item-response models on a file in long or wide format."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from imvpy._api.compare_items import compare_items
from imvpy._api.item_tables import reshape_to_long
from imvpy._cli.column_roles import OUTCOME_KEY, ColumnRole
from imvpy._cli.columns import ColumnOrigin, ParsedColumns
from imvpy._cli.design_options import parse_baseline
from imvpy._cli.escaped_labels import unescape_labels
from imvpy._cli.input_tables import (
    UNIT_NAME_PATTERN,
    has_identifier_name,
    open_input_table,
    parse_column_names,
)
from imvpy._cli.item_options import match_item_labels, parse_factors, parse_prior
from imvpy._cli.messages import MessageLog
from imvpy._cli.options import ItemsOptions
from imvpy._cli.outcome_labels import list_distinct_labels
from imvpy._cli.role_reader import DASK_INDEX_COLUMN, MIN_REPEATED_UNITS, RoleReader
from imvpy._io.column_types import check_no_outlying_codes
from imvpy._io.header import ANY_HEADER
from imvpy._io.label_parsing import LabelReader
from imvpy._io.number_parsing import parse_numbers, read_numbers
from imvpy._io.table import Chunk, FileTable, is_nested_column
from imvpy._model_selection.split import RepeatedFolds
from imvpy._models.irt.item_response import ItemResponse
from imvpy._results.comparison import Comparison
from imvpy._types import Array, ItemModelName
from imvpy._validation.arrays import describe_column
from imvpy._validation.errors import InputError, format_list, format_value
from imvpy._validation.features import Features
from imvpy._validation.labels import parse_truth_value
from imvpy._validation.parameters import check_model_names

_DEFAULT_BINARY_MODELS: tuple[ItemModelName, ...] = ("Rasch", "2PL")
_DEFAULT_ORDINAL_MODELS: tuple[ItemModelName, ...] = ("Rasch", "graded")


@dataclass(frozen=True)
class _ResponseData:
    """Responses in long format. `parsed` holds only the origins of the columns of `frame`."""

    frame: pd.DataFrame
    parsed: ParsedColumns
    reader: RoleReader
    person_column: str
    item_column: str
    response_column: str


def compare_item_models(file: str, options: ItemsOptions, message_log: MessageLog) -> Comparison:
    """Cross-validate the item-response models in --model, and compare them."""
    header_names = [options.outcome, options.person, ANY_HEADER]
    table = open_input_table(file, header_names, options, message_log)
    if len(table.columns) == 1:
        raise InputError(
            table.name,
            f"it has only the column {format_value(table.columns[0])}. Check its delimiter.",
        )
    is_long = _is_long_format(table, options)
    data = _read_long_format(table, options) if is_long else _read_wide_format(table, options)
    if len(options.group) > 1:
        raise InputError(
            "--group",
            f"the rows are already clustered by {format_value(options.person)}. Give at most one "
            "--group.",
        )

    labels = list_distinct_labels(pd.Categorical(data.frame[data.response_column]))
    default_models = _DEFAULT_BINARY_MODELS if len(labels) <= 2 else _DEFAULT_ORDINAL_MODELS
    model_names = options.model or default_models
    check_model_names(model_names, "--model")
    prior = parse_prior(options.prior)
    models: dict[str, ItemResponse] = {
        name: ItemResponse(name, prior=prior, prediction=options.prediction) for name in model_names
    }
    item_labels = data.frame[data.item_column].dropna().unique().tolist()
    factors = {
        name: match_item_labels(items, item_labels)
        for name, items in parse_factors(options.factor).items()
    }
    items = None
    if is_long and options.feature:
        names = [name.strip() for text in options.feature for name in text.split(",")]
        items = match_item_labels(names, item_labels)
    # RepeatedFolds is accepted by the library but is not part of its public FoldsLike type.
    folds: Any = RepeatedFolds(options.folds, options.repeats)
    resolver = data.reader.outcome_resolver
    with data.parsed.locate_errors():
        classes = resolver.resolve_classes(options, labels)
        pos_label = None
        if is_long or options.positive is not None:
            pos_label = resolver.resolve_pos_label(labels, reject_ambiguous=False)
        return compare_items(
            data.frame,
            models,
            items=items,
            factors=factors or None,
            person=data.person_column,
            item=data.item_column,
            response=data.response_column,
            baseline=parse_baseline(options.baseline, options.model),
            cv=folds,
            random_state=options.seed,
            n_jobs=options.jobs,
            cache=options.cache,
            contrast=options.contrast or "threshold",
            classes=classes,
            pos_label=pos_label,
            sample_weight=data.reader.get_column(ColumnRole.WEIGHT),
            groups=_get_group_column(data, options),
            strata=data.reader.get_column(ColumnRole.STRATUM),
            by=_get_subgroup_columns(data, options) or None,
            confidence_level=options.confidence_level,
            epsilon=options.epsilon,
        )


def _is_long_format(table: FileTable, options: ItemsOptions) -> bool:
    """Return whether the table has a response or item column, or --response names one."""
    if table.find_column(options.outcome) or table.find_column(options.item):
        return True
    return options.outcome != ItemsOptions.outcome


def _get_group_column(data: _ResponseData, options: ItemsOptions) -> str | None:
    """Return the --group column. It can be the item column, which a wide file does not have."""
    if options.group == [data.item_column]:
        return data.item_column
    return data.reader.get_column(ColumnRole.GROUP)


def _get_subgroup_columns(data: _ResponseData, options: ItemsOptions) -> list[str]:
    """Return the --by columns. One can be the item column, which a wide file does not have."""
    columns = []
    for name in options.by:
        if name == data.item_column:
            columns.append(name)
        else:
            columns.append(data.reader.table.require_column(name, "--by"))
    return columns


def _read_long_format(table: FileTable, options: ItemsOptions) -> _ResponseData:
    """Read a table with one row per response."""
    person_column = table.require_column(options.person, "--person")
    item_column = table.require_column(options.item, "--item")
    response_column = table.require_column(options.outcome, "--response")
    # Intervals are always clustered by person, so repeated identifiers need no check.
    reader = RoleReader(table, [table], replace(options, independent=True))
    identifier_columns = [person_column, item_column]
    chunk = table.read_all_rows([*reader.label_columns, *identifier_columns])
    frame, parsed = _read_columns(reader, chunk, identifier_columns, responses={})
    return _ResponseData(frame, parsed, reader, person_column, item_column, response_column)


def _read_wide_format(table: FileTable, options: ItemsOptions) -> _ResponseData:
    """Read a table with one row per person and one column per item, and reshape it to long."""
    if options.person == ItemsOptions.person:
        person_column = table.find_column(options.person)
    else:
        person_column = table.require_column(options.person, "--person")
    # The response and item columns exist only after reshaping, so the reader must not look for them.
    wide_options = replace(
        options,
        outcome=None,  # type: ignore[arg-type]
        by=[name for name in options.by if name != options.item],
        group=[name for name in options.group if name != options.item],
        independent=True,
    )
    reader = RoleReader(table, [table], wide_options)
    identifier_columns = [person_column] if person_column else []
    item_columns = _select_item_columns(reader, options, identifier_columns)
    chunk = table.read_all_rows([*reader.label_columns, *identifier_columns])
    if not reader.get_columns(ColumnRole.GROUP):
        _check_person_identifiers(reader, chunk, person_column, item_columns)
    responses = {column: _read_responses(reader, chunk, column, options) for column in item_columns}
    wide_frame, parsed = _read_columns(reader, chunk, identifier_columns, responses)
    table.read_options.log_message(
        f"Read a wide table, whose items are {format_list(item_columns, 100)}. Choose others with "
        "--items."
    )

    person_column = person_column or options.person
    role_columns = list(reader.role_columns.values())
    with parsed.locate_errors():
        frame = reshape_to_long(
            Features.read(wide_frame), person_column, options.item, options.outcome, role_columns
        )
    # The long frame's index gives each response's row in the wide frame.
    row_numbers = parsed.get_origin(OUTCOME_KEY).row_numbers[frame.index]
    parsed.origins = {
        name: replace(origin, row_numbers=row_numbers) for name, origin in parsed.origins.items()
    }
    return _ResponseData(frame, parsed, reader, person_column, options.item, options.outcome)


def _select_item_columns(
    reader: RoleReader, options: ItemsOptions, identifier_columns: Sequence[str]
) -> list[str]:
    """Return the --items columns, or by default all that have no role and are not identifiers."""
    table = reader.table
    if options.feature:
        names = parse_column_names([table], options.feature, "--items")
        return [table.require_column(name, "--items") for name in names]
    if options.factor:
        factor_items = [name for items in parse_factors(options.factor).values() for name in items]
        return [table.require_column(name, "--factor") for name in dict.fromkeys(factor_items)]
    excluded_columns = {
        *identifier_columns,
        *reader.assigned_columns,
        *reader.ignored_columns,
        *table.index_columns,
    }
    return [
        column
        for column in table.columns
        if column not in excluded_columns and not has_identifier_name(column)
    ]


def _check_person_identifiers(
    reader: RoleReader, chunk: Chunk, person_column: str | None, item_columns: Sequence[str]
) -> None:
    """Raise `InputError` if an unused identifier shows that a wide table's persons repeat."""
    used_columns = {person_column, *item_columns, *reader.assigned_columns, *reader.ignored_columns}
    for column, cells in chunk.frame.items():
        if column in used_columns or column == DASK_INDEX_COLUMN or is_nested_column(cells):
            continue
        # Beside a person column, an identifier such as school_id is expected to repeat.
        if UNIT_NAME_PATTERN.fullmatch(column):
            min_repeated_count = MIN_REPEATED_UNITS if person_column else 1
        elif has_identifier_name(column) and person_column is None:
            min_repeated_count = MIN_REPEATED_UNITS
        else:
            continue
        is_duplicate = cells.duplicated() & cells.notna()
        if cells[is_duplicate].nunique() >= min_repeated_count:
            raise chunk.make_cell_error(
                column,
                int(is_duplicate.argmax()),
                "is repeated, but a wide table has one row for each person. If rows with the same "
                f"value are dependent, add --group {shlex.quote(column)}. If they are not, add "
                f"--ignore {shlex.quote(column)}.",
            )


def _read_responses(reader: RoleReader, chunk: Chunk, column: str, options: ItemsOptions) -> Array:
    """Parse an item's column as numbers, as yes/no, or as labels that an option puts in order."""
    if column not in reader.declared_kinds:
        check_no_outlying_codes(chunk, column)
    if len(parse_numbers(chunk, column).invalid_rows):
        labels = pd.Categorical(unescape_labels(LabelReader(reader.table, column)(chunk)))
        if options.classes or options.positive is not None:
            return np.asarray(labels.astype(object))
        truth_values = list(map(parse_truth_value, labels.categories.tolist()))
        if None not in truth_values:
            # A missing response has the code -1, which selects the appended element.
            responses: Array = np.array([*truth_values, np.nan], float)[labels.codes]
            return responses
    additional_fix = (
        " If the responses are labels, list them from lowest to highest with --classes. If the "
        f"column is not an item, add --ignore {shlex.quote(column)}."
    )
    return read_numbers(chunk, column, additional_fix)


def _read_columns(
    reader: RoleReader,
    chunk: Chunk,
    identifier_columns: Sequence[str],
    responses: Mapping[str, Array],
) -> tuple[pd.DataFrame, ParsedColumns]:
    """Return a table of the role columns, the identifiers and `responses`, and their origins."""
    role_values = reader.parse_chunk(chunk).values
    columns = {reader.role_columns[key]: values for key, values in role_values.items()}
    for column in identifier_columns:
        columns[column] = LabelReader(reader.table, column, is_identifier=True)(chunk)
    columns |= responses

    origins = {
        describe_column(column): ColumnOrigin.from_chunk(chunk, column) for column in columns
    }
    origins[OUTCOME_KEY.argument_name] = ColumnOrigin.from_chunk(chunk)
    return pd.DataFrame(columns), ParsedColumns(origins=origins)
