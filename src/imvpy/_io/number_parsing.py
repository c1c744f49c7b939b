"""Parse cells as numbers, allowing padding, decimal commas, digit grouping and percent signs."""

import re
import shlex
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from imvpy._io.table import (
    NUMERIC_OR_BOOLEAN_KINDS,
    TEMPORAL_KINDS,
    Chunk,
    FileTable,
    is_nested_column,
)
from imvpy._io.unsupported_types import make_nested_column_error
from imvpy._types import Array
from imvpy._validation.errors import InputError

# A zero-width character, with which the CSV reader tags an NA that was not quoted.
WORD_JOINER = "\u2060"
UNQUOTED_NA = f"NA{WORD_JOINER}"
NA_MARKERS = [
    "",
    ".",
    "NA",
    "na",
    "N/A",
    "n/a",
    "#N/A",
    "NaN",
    "nan",
    "NULL",
    "null",
    "None",
    UNQUOTED_NA,
]
# The spreadsheet reader's substitute for a formula that has no cached value.
UNEVALUATED_FORMULA = "#UNSAVED!"
# A number with a fractional part. The first group is its decimal mark.
DECIMAL_NUMBER = re.compile(r"[-+]?\d*([.,])\d+([eE][-+]?\d+)?\s*%?")

_SPREADSHEET_ERROR = re.compile(r"#([A-Z/0]+!|NAME\?)")
_MINUS_SIGN = "\u2212"
_LEADING_DIGITS = r"[-+]?[1-9]\d{0,2}"
# The separator in 1,234 or 1.234 is either a decimal mark or a thousands separator.
_AMBIGUOUS_NUMBER = rf"{_LEADING_DIGITS}[.,]\d{{3}}"
# Two different codes, as a multiple-choice question records them, or a number with a decimal comma.
CODE_PAIR = re.compile(r"([1-9]\d?),(?!\1$)[1-9]\d?")
# Spaces and apostrophes as thousands separators, as in 12 345,6.
_GROUPING_SPACE = "[ '\u00a0\u2009\u202f\u2019]"
_SPACE_GROUPED_NUMBER = rf"{_LEADING_DIGITS}({_GROUPING_SPACE}\d{{3}})+([.,]\d+)?"


class _NumberFormat(NamedTuple):
    thousands_separator: str
    decimal_mark: str
    # Matches numbers with at least two separators, such as 1,234.5, which are unambiguous.
    grouped_number: re.Pattern[str]


def _make_number_format(thousands_separator: str, decimal_mark: str) -> _NumberFormat:
    digit_group = rf"\{thousands_separator}\d{{3}}"
    pattern = rf"{_LEADING_DIGITS}({digit_group})+(\{decimal_mark}\d+|{digit_group})"
    return _NumberFormat(thousands_separator, decimal_mark, re.compile(pattern))


_NUMBER_FORMATS = (_make_number_format(",", "."), _make_number_format(".", ","))


class ParsedNumbers(NamedTuple):
    """The result of parsing a column as numbers."""

    # Shape (n_rows,), with NaN for each missing or invalid cell.
    values: Array
    # The positional indices of the cells that are neither numbers nor missing.
    invalid_rows: Array
    # The positional indices of cells such as 1,234 or 2,4, whose meaning depends on --decimal.
    ambiguous_rows: Array


def read_numbers(chunk: Chunk, column: str, additional_fix: str = "") -> Array:
    """Return `column` as floats of shape (n_rows,). Raise for an invalid or ambiguous cell.

    `additional_fix` is appended to the message for an invalid cell.
    """
    if is_nested_column(chunk.frame[column]):
        raise make_nested_column_error(chunk, column)
    parsed = parse_numbers(chunk, column)
    if len(parsed.invalid_rows):
        row_index = int(parsed.invalid_rows[0])
        check_no_spreadsheet_errors(chunk, column, [chunk.frame[column].iloc[row_index]])
        raise chunk.make_cell_error(
            column,
            row_index,
            "is not a number. Correct it or remove any unit; if it means a missing value, name it "
            f"with --na.{additional_fix}",
        )
    if len(parsed.ambiguous_rows):
        raise _make_ambiguous_number_error(chunk, column, int(parsed.ambiguous_rows[0]))
    return parsed.values


def _make_ambiguous_number_error(chunk: Chunk, column: str, row_index: int) -> InputError:
    text = chunk.frame[column].iloc[row_index].strip().replace(_MINUS_SIGN, "-")
    if re.fullmatch(_AMBIGUOUS_NUMBER, text):
        problem = (
            "has a separator that could be a decimal mark or a thousands separator. Specify the "
            "file's decimal mark with --decimal, or remove the thousands separators."
        )
    else:
        problem = (
            "has a separator that may not be the file's decimal mark. Specify that mark with "
            f"--decimal. If these are codes, add --categorical {shlex.quote(column)} instead."
        )
    return chunk.make_cell_error(column, row_index, problem)


def parse_numbers(chunk: Chunk, column: str) -> ParsedNumbers:
    """Parse `column` as numbers, and report its invalid and ambiguous cells without raising."""
    cells = chunk.frame[column]
    no_rows = np.empty(0, np.intp)
    if is_nested_column(cells) or cells.dtype.kind in TEMPORAL_KINDS:
        return ParsedNumbers(np.full(len(cells), np.nan), np.flatnonzero(cells.notna()), no_rows)

    na_values = chunk.table.get_na_values(column)
    if cells.dtype.kind in NUMERIC_OR_BOOLEAN_KINDS:
        parsed = ParsedNumbers(cells.to_numpy(np.float64, na_value=np.nan), no_rows, no_rows)
    else:
        parsed = _parse_text_cells(cells, chunk.table, na_values)
    if not na_values:
        return parsed
    na_numbers = pd.to_numeric([text.replace(",", ".") for text in na_values], errors="coerce")
    values = np.where(np.isin(parsed.values, na_numbers), np.nan, parsed.values)
    return ParsedNumbers(values, parsed.invalid_rows, parsed.ambiguous_rows)


def find_decimal_marks(cells: Iterable[str], prefers_comma: bool = False) -> set[str]:
    """Return the decimal marks that the numbers in `cells` suggest.

    Values such as 2,4, which may be lists of codes, suggest both marks, unless another value has
    a decimal comma or the file's format `prefers_comma`.
    """
    decimal_marks = set()
    has_code_pair = False
    for cell in cells:
        if "." not in cell and "," not in cell:
            continue
        text = cell.strip()
        decimal_match = DECIMAL_NUMBER.fullmatch(text)
        if decimal_match is None:
            for number_format in _NUMBER_FORMATS:
                if number_format.grouped_number.fullmatch(text):
                    decimal_marks.add(number_format.decimal_mark)
        elif CODE_PAIR.fullmatch(text) and not prefers_comma:
            has_code_pair = True
        elif not re.fullmatch(_AMBIGUOUS_NUMBER, text):
            decimal_marks.add(decimal_match[1])
    if has_code_pair and "," not in decimal_marks:
        return {".", ","}
    return decimal_marks


def check_no_spreadsheet_errors(chunk: Chunk, column: str, values: Iterable[object]) -> None:
    """Raise if `values`, which come from `column`, include an error such as #DIV/0!."""
    for value in values:
        is_error = isinstance(value, str) and _SPREADSHEET_ERROR.fullmatch(value)
        if not is_error or value in chunk.table.get_na_values(column):
            continue
        if value == UNEVALUATED_FORMULA:
            problem = (
                "its formula has no saved value. Open the workbook in a spreadsheet application, "
                "and save it."
            )
        else:
            problem = f"{value!r} is a spreadsheet error. Correct it, or name it with --na."
        raise InputError(
            chunk.format_location(column, chunk.find_first_row(column, value)), problem
        )


def _parse_text_cells(cells: pd.Series, table: FileTable, na_values: list[str]) -> ParsedNumbers:
    """Parse a column of strings or mixed objects. Each unique value is parsed once."""
    codes, unique_values = cells.factorize()
    # `text` and the masks have shape (n_unique,).
    is_string = np.array([isinstance(value, str) for value in unique_values.tolist()], bool)
    text = pd.Series(unique_values.astype(str)).str.strip().str.replace(_MINUS_SIGN, "-")
    is_missing = text.isin([*NA_MARKERS, *na_values]).to_numpy()
    is_percentage = text.str.endswith("%").to_numpy(bool)
    text = text.str.removesuffix("%").str.strip()

    is_space_grouped = text.str.fullmatch(_SPACE_GROUPED_NUMBER)
    text = text.mask(is_space_grouped, text.str.replace(_GROUPING_SPACE, "", regex=True))
    decimal_marks = _get_decimal_marks(text[is_string], table)
    may_be_grouped = is_string & ~is_percentage
    text, is_ambiguous = _resolve_ambiguous_separators(text, may_be_grouped, decimal_marks, table)
    has_other_mark = is_string & _find_other_decimal_mark(text, decimal_marks, table)
    for number_format in _NUMBER_FORMATS:
        is_grouped = text.str.fullmatch(number_format.grouped_number.pattern)
        ungrouped_text = text.str.replace(number_format.thousands_separator, "", regex=False)
        text = text.mask(is_grouped, ungrouped_text)

    numbers = pd.to_numeric(text.str.replace(",", ".").mask(is_missing), errors="coerce")
    numbers = numbers.to_numpy(np.float64, na_value=np.nan)
    numbers = np.where(is_percentage, numbers / 100, numbers)
    if table.read_options.decimal:
        numbers = np.where(has_other_mark, np.nan, numbers)
    else:
        is_ambiguous = is_ambiguous | (has_other_mark & ~np.isnan(numbers))
    is_invalid = np.isnan(numbers) & ~is_missing
    # A missing cell has the code -1, which selects the appended element.
    return ParsedNumbers(
        np.append(numbers, np.nan)[codes],
        np.flatnonzero(np.append(is_invalid, False)[codes]),
        np.flatnonzero(np.append(is_ambiguous & ~is_missing, False)[codes]),
    )


def _get_decimal_marks(strings: pd.Series, table: FileTable) -> set[str]:
    """Return the file's decimal mark if it is known, or else the marks that `strings` suggest."""
    decimal_mark = table.read_options.decimal or table.decimal_mark
    if decimal_mark:
        return {decimal_mark}
    if strings.str.contains(",", regex=False).any():
        return find_decimal_marks(strings, prefers_comma=not table.assumes_decimal_point)
    # Without commas, one unambiguous number decides, which avoids a slow scan of all of them.
    return next(filter(None, (find_decimal_marks([text]) for text in strings)), set())


def _find_other_decimal_mark(text: pd.Series, decimal_marks: set[str], table: FileTable) -> Array:
    """Return a mask of the values in `text` that are numbers only with another decimal mark.

    If the file suggests both marks, it is the comma that is in doubt, since it also separates codes.
    """
    point_format, comma_format = _NUMBER_FORMATS
    file_format, other_format = point_format, comma_format
    if decimal_marks == {","} and not table.has_conflicting_decimal_marks:
        file_format, other_format = comma_format, point_format
    has_other_mark = text.str.contains(other_format.decimal_mark, regex=False)
    is_grouped = text.str.fullmatch(file_format.grouped_number.pattern)
    is_other_grouped = text.str.fullmatch(other_format.grouped_number.pattern)
    return np.asarray((has_other_mark & ~is_grouped) | is_other_grouped, bool)


def _resolve_ambiguous_separators(
    text: pd.Series, may_be_grouped: Array, decimal_marks: set[str], table: FileTable
) -> tuple[pd.Series, Array]:
    """Remove the separator from values such as 1,234 if it is not the decimal mark.

    Return the new text, and a mask of the values that remain ambiguous because the decimal mark is
    unknown. `text` and all masks have shape (n_unique,).
    """
    is_ambiguous = may_be_grouped & text.str.fullmatch(_AMBIGUOUS_NUMBER).to_numpy(bool)
    if not is_ambiguous.any():
        return text, is_ambiguous

    has_point = text.str.contains(".", regex=False).to_numpy(bool)

    if len(decimal_marks) == 1:
        has_thousands_separator = has_point if decimal_marks == {","} else ~has_point
        ungrouped_text = text.str.replace("[.,]", "", regex=True)
        text = text.mask(is_ambiguous & has_thousands_separator, ungrouped_text)
        return text, np.zeros(len(text), bool)
    if not decimal_marks and table.assumes_decimal_point:
        return text, is_ambiguous & ~has_point
    return text, is_ambiguous
