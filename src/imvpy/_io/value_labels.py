"""Tables from statistical packages, whose columns store codes with a label for each code."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import lru_cache

import pandas as pd

from imvpy._io.header import make_column_names
from imvpy._io.label_parsing import normalize_label
from imvpy._io.table import FileTable, RawChunk, ReadOptions, ValueLabels, number_rows


def make_labelled_table(
    name: str,
    options: ReadOptions,
    *,
    is_string_by_variable: Mapping[str, bool],
    value_labels: Mapping[str, ValueLabels],
    load_variables: Callable[[list[str]], pd.DataFrame],
) -> FileTable:
    """Make a table in which the codes that --na names, by value or by label, are missing.

    A variable is a column under its name in the file. `is_string_by_variable` lists all of them,
    in order, and `load_variables` loads the given ones.
    """
    variables = list(is_string_by_variable)
    column_by_variable = dict(zip(variables, make_column_names(variables), strict=True))
    # Filled in below, because the table is needed to resolve --na COLUMN=VALUE.
    missing_codes: dict[str, list[float | str]] = {}

    @lru_cache(maxsize=1)
    def load_frame(selected_variables: tuple[str, ...]) -> pd.DataFrame:
        columns = {
            column_by_variable[variable]: _mask_missing_values(cells, missing_codes.get(variable))
            for variable, cells in load_variables(list(selected_variables)).items()
        }
        return number_rows(pd.DataFrame(columns))

    def read_chunks(
        text_columns: Collection[str], requested_columns: Collection[str] | None
    ) -> list[RawChunk]:
        # A survey can have thousands of variables, so load only those that are requested, and the
        # few string variables, which may label a row of totals.
        selected_variables = tuple(
            variable
            for variable, column in column_by_variable.items()
            if requested_columns is None
            or column in requested_columns
            or is_string_by_variable[variable]
        )
        return [RawChunk(name, load_frame(selected_variables))]

    table = FileTable(name, list(column_by_variable.values()), options, read_chunks)
    valid_labels = {}
    for variable, labels in value_labels.items():
        missing_codes[variable] = _find_missing_codes(labels, table.get_na_values(variable))
        # Stata's .a to .z are already missing, but can have labels. They are the string codes of a
        # numeric variable.
        valid_labels[variable] = {
            code: label
            for code, label in labels.items()
            if code not in missing_codes[variable]
            and isinstance(code, str) == is_string_by_variable[variable]
        }
    return replace(table, value_labels=valid_labels)


def _find_missing_codes(labels: ValueLabels, na_values: list[str]) -> list[float | str]:
    """Return the codes whose value or label is in `na_values`."""
    na_labels = set(map(normalize_label, na_values))
    return [
        code
        for code, label in labels.items()
        if normalize_label(code) in na_labels or normalize_label(label) in na_labels
    ]


def _mask_missing_values(cells: pd.Series, missing_codes: list[float | str] | None) -> pd.Series:
    # Integers with missing values are loaded as objects.
    cells = cells.infer_objects()
    if cells.dtype.kind == "f":
        # R's NA is a signalling NaN, which causes warnings in arithmetic. Use a quiet NaN.
        cells = cells.mask(cells.isna())
    if missing_codes is not None:
        cells = cells.mask(cells.isin(missing_codes))
    return cells
