"""Parse dates and times, and convert them to a number of days."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from imvpy._io.number_parsing import NA_MARKERS
from imvpy._io.table import TEMPORAL_KINDS, Chunk
from imvpy._types import Array
from imvpy._validation.arrays import convert_to_days

_MAX_MONTH = 12
# The date that is given to times of day. Only differences are used, so its value has no effect.
_PLACEHOLDER_DATE = "2000-01-01"

_MONTH_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME_OF_DAY = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?"
_OPTIONAL_TIME = rf"(?:[ T]{_TIME_OF_DAY} ?(?:[ap]m|z|utc|[-+]\d\d:?\d*)?)?"
# Unambiguous formats.
_YEAR_FIRST = rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?{_OPTIONAL_TIME}"
_NAMED_MONTH = rf"(?:\d\d?[- ]?{_MONTH_NAME}[- ]?|{_MONTH_NAME} \d\d?,? )\d{{4}}{_OPTIONAL_TIME}"
# Formats in which the order of day and month, or the century, is ambiguous.
_YEAR_LAST_DATE = r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})"
_YEAR_LAST = _YEAR_LAST_DATE + _OPTIONAL_TIME
_TWO_DIGIT_YEAR = (
    rf"(?:\d\d?[-/]\d\d?[-/]|\d\d\.\d\d\.|\d\d?[- ]?{_MONTH_NAME}[- ]?)\d\d{_OPTIONAL_TIME}"
)
_DATE_OR_TIME = re.compile(
    "|".join([_YEAR_FIRST, _NAMED_MONTH, _YEAR_LAST, _TWO_DIGIT_YEAR, _TIME_OF_DAY]), re.IGNORECASE
)
_DATE_FIX = "Write dates as 2024-01-31, or name the column with --ignore or --categorical."


@dataclass(frozen=True)
class _UniqueValueChecker:
    """Reports a problem with a column's unique values at the first row that has such a value."""

    chunk: Chunk
    column: str
    # Shape (n_rows,): the code of each row's value.
    row_codes: Array
    # Shape (n_unique,): the code of each unique, non-missing value.
    unique_codes: pd.Index
    # The remedy for an invalid or ambiguous date.
    date_fix: str

    def reject_values(self, is_invalid: Array, problem: str) -> None:
        """Raise if any element of `is_invalid`, of shape (n_unique,), is true."""
        if is_invalid.any():
            row_index = int(np.isin(self.row_codes, self.unique_codes[is_invalid]).argmax())
            raise self.chunk.make_cell_error(self.column, row_index, problem)


def read_dates(chunk: Chunk, column: str) -> Array | None:
    """Return the days since the column's earliest value, with shape (n_rows,).

    Return None unless most of the unique values are dates or times.
    """
    cells = chunk.frame[column]
    if cells.dtype.kind in TEMPORAL_KINDS:
        return convert_to_days(cells)
    timestamps = read_timestamps(chunk, column, _DATE_FIX)
    return None if timestamps is None else convert_to_days(timestamps)


def read_timestamps(
    chunk: Chunk, column: str, date_fix: str, rewrite_text: Callable[[str], str] = str
) -> pd.Series | None:
    """Parse text cells as UTC timestamps, or return None unless most unique values are dates.

    `rewrite_text` is applied to each value first. `date_fix` ends the message for an invalid date.
    """
    codes, unique_values = chunk.frame[column].factorize()
    text = pd.Series(unique_values.astype(str), dtype=object).str.strip().map(rewrite_text)
    text = text[~text.isin([*NA_MARKERS, *chunk.table.get_na_values(column)])]
    is_date = np.array([_DATE_OR_TIME.fullmatch(value) is not None for value in text], bool)
    if 2 * is_date.sum() <= len(text):
        return None

    checker = _UniqueValueChecker(chunk, column, codes, text.index, date_fix)
    checker.reject_values(
        ~is_date, "is not a date. Correct it or, if it means a missing value, name it with --na."
    )
    # A missing cell's code is not in the index of `text`, so it becomes NaT.
    return _parse_timestamps(text, checker).reindex(codes)


def _parse_timestamps(text: pd.Series, checker: _UniqueValueChecker) -> pd.Series:
    """Parse strings that match `_DATE_OR_TIME`. Raise if one is ambiguous or invalid."""
    checker.reject_values(
        _match_pattern(text, _TWO_DIGIT_YEAR),
        f"is an ambiguous date, with no century. {checker.date_fix}",
    )
    is_time_of_day = _match_pattern(text, _TIME_OF_DAY)
    if is_time_of_day.all():
        text = f"{_PLACEHOLDER_DATE} " + text
    else:
        checker.reject_values(is_time_of_day, f"is a time in a column of dates. {checker.date_fix}")
    text = _move_year_first(text, checker)
    timestamps = pd.to_datetime(text, format="mixed", utc=True, errors="coerce")
    checker.reject_values(np.asarray(timestamps.isna()), f"is not a valid date. {checker.date_fix}")
    return timestamps


def _move_year_first(text: pd.Series, checker: _UniqueValueChecker) -> pd.Series:
    """Rewrite dates that end with the year as year-month-day. A field above 12 is the day."""
    fields = text.str.extract(f"^{_YEAR_LAST}$", flags=re.IGNORECASE)
    first_field = fields[0].astype(float)
    second_field = fields[1].astype(float)
    is_day_first = (first_field > _MAX_MONTH).any()
    is_month_first = (second_field > _MAX_MONTH).any()
    if is_day_first == is_month_first:
        is_ambiguous = np.asarray(first_field.notna() & (first_field != second_field))
        checker.reject_values(
            is_ambiguous,
            f"is ambiguous: either the day or the month may be first. {checker.date_fix}",
        )
    replacement = r"\3-\2-\1" if is_day_first else r"\3-\1-\2"
    return text.str.replace(f"^{_YEAR_LAST_DATE}", replacement, regex=True)


def _match_pattern(text: pd.Series, pattern: str) -> Array:
    return np.asarray(text.str.fullmatch(pattern, case=False), bool)
