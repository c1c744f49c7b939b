"""Infer a column's type from all its cells, in the same way for every file format."""

import re
import shlex
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from imvpy._io.date_parsing import read_dates
from imvpy._io.label_parsing import LabelReader
from imvpy._io.number_parsing import ParsedNumbers, parse_numbers, read_numbers
from imvpy._io.table import NUMERIC_KINDS, Chunk, is_nested_column
from imvpy._io.unsupported_types import make_nested_column_error
from imvpy._types import Array
from imvpy._validation.arrays import has_large_integers
from imvpy._validation.errors import InputError, format_count, format_list, format_value

type ColumnKind = Literal["numbers", "dates", "categories"]

# A column with at most this many unique values may be an ordinal scale, such as 0, 1, 2, 3+.
_MAX_SCALE_LEVELS = 12
# A column is a measurement if more than this fraction of its cells are numbers with the same unit.
_MEASUREMENT_FRACTION_THRESHOLD = 0.8
# Other programs' markers for a missing value: ?, -, Stata's .a, SQL's \N.
_PROBABLE_NA_MARKER = re.compile(r"[\W_]+|\.[a-zA-Z_]|\\N")
# A column with at least this fraction of numbers among its cells is not read as text in silence.
_MIN_NUMERIC_FRACTION = 0.2
_UNSIGNED_NUMBER = r"(?:\d+(?:[.,\s]\d{3})*(?:[.,]\d+)?|[.,]\d+)(?:[eE][-+]?\d+)?"
# A number, optionally after signs, brackets or a currency symbol. The group captures its unit.
_NUMBER_WITH_UNIT = rf"^[-+\u2212\u2013(\s<>=≤≥~$€£¥]*{_UNSIGNED_NUMBER}(\D*)$"
# Notations for a negative number: (0.5), 0.5-, and an en dash for the minus sign.
_NONSTANDARD_NEGATIVE = re.compile(
    rf"\(\s*{_UNSIGNED_NUMBER}\s*%?\)|{_UNSIGNED_NUMBER}-|\u2013{_UNSIGNED_NUMBER}"
)
# The number of codes that must remain in a scale when its outlying codes are excluded.
_MIN_SCALE_LEVELS = 2


class TypedColumn(NamedTuple):
    """A column's type and values: floats, nullable booleans or integers, or a categorical."""

    kind: ColumnKind
    values: Array | pd.api.extensions.ExtensionArray


def read_column(chunk: Chunk, column: str, kind: ColumnKind | None = None) -> TypedColumn:
    """Convert `column` to `kind`, or infer its type if `kind` is None. `chunk` has all rows."""
    cells = chunk.frame[column]
    if is_nested_column(cells):
        raise make_nested_column_error(chunk, column)
    if _has_labelled_numeric_codes(chunk, column):
        return _read_labelled_codes(chunk, column, kind)
    if kind == "categories" or (kind is None and isinstance(cells.dtype, pd.CategoricalDtype)):
        return TypedColumn("categories", pd.Categorical(LabelReader(chunk.table, column)(chunk)))
    if cells.dtype.kind == "b":
        return TypedColumn("numbers", cells.astype("boolean").array)

    parsed = parse_numbers(chunk, column)
    if len(parsed.invalid_rows) == 0:
        numbers = read_numbers(chunk, column)
        if has_large_integers(cells):
            integers = cells.convert_dtypes().mask(np.isnan(numbers))
            return TypedColumn("numbers", integers.array)
        return TypedColumn("numbers", numbers)
    days = read_dates(chunk, column)
    if days is not None:
        return TypedColumn("dates", days)
    if kind == "numbers" or _is_measurement(cells.iloc[parsed.invalid_rows], parsed.values):
        # This raises the error for the first invalid cell.
        additional_fix = f" If these are codes, add --categorical {shlex.quote(column)}."
        return TypedColumn("numbers", read_numbers(chunk, column, additional_fix))
    _log_numbers_read_as_text(chunk, column, parsed)
    return _read_text_column(chunk, column)


def _log_numbers_read_as_text(chunk: Chunk, column: str, parsed: ParsedNumbers) -> None:
    """Log that a column with many numbers is categorical, and the first cell that makes it so."""
    number_count = int(np.count_nonzero(~np.isnan(parsed.values)))
    if number_count < _MIN_NUMERIC_FRACTION * (number_count + len(parsed.invalid_rows)):
        return
    row_index = int(parsed.invalid_rows[0])
    cell = chunk.frame[column].iloc[row_index]
    chunk.table.read_options.log_message(
        f"{chunk.format_location(column, row_index)}: {format_value(cell)} is not a number, so the "
        f"column is not numeric, although it has {format_count(number_count, 'number')}. If it "
        "should be, correct such cells or name them with --na."
    )


def _read_text_column(chunk: Chunk, column: str) -> TypedColumn:
    """Read text as booleans if every label is true or false, and otherwise as categories."""
    labels = pd.Categorical(LabelReader(chunk.table, column)(chunk))
    if set(labels.categories) <= {"true", "false"}:
        booleans = np.where(labels.isna(), None, labels == "true")
        return TypedColumn("numbers", pd.array(booleans, "boolean"))
    return TypedColumn("categories", labels)


def _is_measurement(invalid_cells: pd.Series, numbers: Array) -> bool:
    """Return whether a column is numeric apart from NA markers, units, bounds or a few words.

    `invalid_cells` are the cells that are not numbers. `numbers` has shape (n_rows,), with NaN for
    those cells and for missing ones.
    """
    numbers = numbers[~np.isnan(numbers)]
    unique_number_count = len(np.unique(numbers))
    text_counts = invalid_cells.astype(str).str.strip().value_counts()
    unique_text_count = len(text_counts)
    if unique_number_count > 1 and all(map(_PROBABLE_NA_MARKER.fullmatch, text_counts.index)):
        return True
    if unique_number_count and all(map(_NONSTANDARD_NEGATIVE.fullmatch, text_counts.index)):
        return True
    if unique_number_count > _MAX_SCALE_LEVELS >= unique_text_count:
        return True
    if unique_number_count + unique_text_count <= _MAX_SCALE_LEVELS:
        return False
    # Integers among text may be codes, such as ticket numbers, but many fractions are measurements.
    cell_count = len(numbers) + text_counts.sum()
    unique_fraction_count = len(np.unique(numbers[numbers != np.floor(numbers)]))
    has_many_numbers = len(numbers) >= _MIN_NUMERIC_FRACTION * cell_count
    if has_many_numbers and unique_fraction_count > _MAX_SCALE_LEVELS:
        return True

    units = text_counts.index.str.extract(_NUMBER_WITH_UNIT, expand=False).str.strip().str.lower()
    count_by_unit = text_counts.groupby(units).sum()
    unitless_count = len(numbers) + count_by_unit.get("", 0)
    modal_unit_count = max(count_by_unit.drop("", errors="ignore"), default=0)
    return bool(unitless_count + modal_unit_count > _MEASUREMENT_FRACTION_THRESHOLD * cell_count)


def _has_labelled_numeric_codes(chunk: Chunk, column: str) -> bool:
    has_value_labels = bool(chunk.table.value_labels.get(column))
    return has_value_labels and chunk.frame[column].dtype.kind in NUMERIC_KINDS


def _read_labelled_codes(chunk: Chunk, column: str, kind: ColumnKind | None) -> TypedColumn:
    """Read a column with value labels, which by default is categorical if every code has a label.

    The values are the codes, not the labels, for either type.
    """
    value_labels = chunk.table.value_labels[column]
    codes = read_numbers(chunk, column)
    if kind is None and pd.Series(codes).dropna().isin(value_labels).all():
        kind = "categories"
    if kind == "categories":
        return TypedColumn("categories", pd.Categorical(codes, ordered=True))
    if kind is None:
        observed_labels = [label for code, label in value_labels.items() if code in codes]
        if observed_labels:
            check_no_outlying_codes(chunk, column)
            chunk.table.read_options.log_message(
                f"{chunk.format_location(column)}: read as numbers, including the values labelled "
                f"{format_list(observed_labels)}. Name any that mean a missing value with --na."
            )
    return TypedColumn("numbers", codes)


def check_no_outlying_codes(chunk: Chunk, column: str) -> None:
    """Raise for a labelled code outside the scale, such as 99 for "Don't know" on 0 to 20."""
    if not _has_labelled_numeric_codes(chunk, column):
        return
    value_labels = chunk.table.value_labels[column]
    cells = chunk.frame[column]
    observed_codes = np.unique(cells.dropna().to_numpy(np.float64))
    if len(observed_codes) == 0:
        return
    # A labelled code that is never observed is still part of the scale, so it does not widen a step.
    interior_codes = [
        code for code in value_labels if observed_codes[0] < code < observed_codes[-1]
    ]
    scale = np.union1d(observed_codes, interior_codes)

    for sorted_codes in (scale, scale[::-1]):
        is_labelled = np.isin(sorted_codes, list(value_labels))
        outlying_codes = _find_outlying_codes(sorted_codes, is_labelled)
        if len(outlying_codes):
            raise _make_outlying_code_error(chunk, column, int(cells.isin(outlying_codes).argmax()))


def _find_outlying_codes(sorted_codes: Array, is_labelled: Array) -> Array:
    """Return the shortest run of labelled codes at the end that is separated from the others.

    A run is separated if the step to it exceeds every earlier step, or if it is a negative sentinel.
    Both arguments have shape (n_codes,), in ascending or descending order of code. The result is
    empty if there is no such run.
    """
    steps = np.abs(np.diff(sorted_codes))
    for start in reversed(range(_MIN_SCALE_LEVELS, len(sorted_codes))):
        if not is_labelled[start]:
            break
        crosses_zero = sorted_codes[start] < 0 <= sorted_codes[start - 1]
        # This is false for a symmetric scale, such as -3 to 3, whose negative codes are valid.
        is_mostly_positive = sorted_codes[0] >= -2 * sorted_codes[-1]
        is_largest_step = steps[start - 1] > steps[: start - 1].max()
        if (crosses_zero and is_mostly_positive) or is_largest_step:
            return sorted_codes[start:]
    return sorted_codes[:0]


def _make_outlying_code_error(chunk: Chunk, column: str, row_index: int) -> InputError:
    code = chunk.frame[column].iloc[row_index]
    label = chunk.table.value_labels[column][code]
    na_argument = shlex.quote(f"{column}={code:.15g}")
    column_argument = shlex.quote(column)
    return InputError(
        chunk.format_location(column, row_index),
        f"the code {code:.15g}, {format_value(label)}, is outside the scale of the other codes. "
        f"If it means a missing value, add --na {na_argument}. "
        f"Otherwise add --numeric {column_argument} or --categorical {column_argument}.",
    )
