"""Parse a column of time periods, whose values must be comparable across chunks."""

import re

import numpy as np
import pandas as pd

from imvpy._io.date_parsing import read_timestamps
from imvpy._io.number_parsing import parse_numbers, read_numbers
from imvpy._io.table import TEMPORAL_KINDS, Chunk, is_nested_column
from imvpy._types import Array

_MONTHS_PER_QUARTER = 3
_YEAR_MONTH = re.compile(r"(\d{4})(?:[-/]|[- ]?m)(\d\d?)", re.IGNORECASE)
_YEAR_QUARTER = re.compile(r"(\d{4})[- ]?q([1-4])", re.IGNORECASE)
_MONTH_NAME_YEAR = re.compile(r"([a-z]{3,9})[- ]?(\d{4})", re.IGNORECASE)
_YEAR_MONTH_NAME = re.compile(r"(\d{4})[- ]([a-z]{3,9})", re.IGNORECASE)
# As numbers, 2020.1 (January) and 2020.10 (October) would be one period.
_YEAR_DOT_DIGIT = r"\d{4}\.[1-9]"
_YEAR_DOT_TEN = r"\d{4}\.10"
_PERIOD_FIX = "Write each period as a number, or as a date such as 2024-01-31, 2024-01 or 2024Q1."


def _expand_period(text: str) -> str:
    """Rewrite a month or a quarter as its first day. Return other text unchanged."""
    if match := _YEAR_MONTH.fullmatch(text):
        return f"{match[1]}-{match[2]}-01"
    if match := _YEAR_QUARTER.fullmatch(text):
        return f"{match[1]}-{_MONTHS_PER_QUARTER * (int(match[2]) - 1) + 1}-01"
    if match := _MONTH_NAME_YEAR.fullmatch(text):
        return f"1 {match[1]} {match[2]}"
    if match := _YEAR_MONTH_NAME.fullmatch(text):
        return f"1 {match[2]} {match[1]}"
    return text


class PeriodReader:
    """Reads `column` as floats or as UTC timestamps, with the same type in every chunk."""

    def __init__(self, column: str) -> None:
        self._column = column
        self._dtype: np.dtype | None = None

    def __call__(self, chunk: Chunk) -> Array:
        """Return the periods, of shape (n_rows,), with NaN or NaT where they are missing."""
        periods = self._parse_periods(chunk)
        is_missing = pd.isna(periods)
        if is_missing.all():
            return periods
        if self._dtype is not None and self._dtype != periods.dtype:
            raise chunk.make_cell_error(
                self._column,
                int(is_missing.argmin()),
                "differs in type from the earlier periods. Use only numbers, or only dates.",
            )
        self._dtype = periods.dtype
        return periods

    def _parse_periods(self, chunk: Chunk) -> Array:
        column = self._column
        cells = chunk.frame[column]
        if is_nested_column(cells):
            return read_numbers(chunk, column)
        if cells.dtype.kind == "m":
            return np.asarray(cells.dt.total_seconds())
        if cells.dtype.kind in TEMPORAL_KINDS:
            return _convert_to_utc(cells)

        invalid_rows = parse_numbers(chunk, column).invalid_rows
        if not len(invalid_rows):
            self._check_no_dotted_months(chunk)
            return read_numbers(chunk, column)
        timestamps = read_timestamps(chunk, column, _PERIOD_FIX, _expand_period)
        if timestamps is None:
            problem = f"is not a number or a date, so its order is unknown. {_PERIOD_FIX}"
            raise chunk.make_cell_error(column, int(invalid_rows[0]), problem)
        return _convert_to_utc(timestamps)

    def _check_no_dotted_months(self, chunk: Chunk) -> None:
        cells = chunk.frame[self._column]
        if not pd.api.types.is_string_dtype(cells):
            return
        is_tenth_month = cells.str.fullmatch(_YEAR_DOT_TEN, na=False)
        if is_tenth_month.any() and cells.str.fullmatch(_YEAR_DOT_DIGIT, na=False).any():
            problem = f"may be a year and a month, which would not sort as a number. {_PERIOD_FIX}"
            raise chunk.make_cell_error(self._column, int(is_tenth_month.argmax()), problem)


def _convert_to_utc(timestamps: pd.Series) -> Array:
    utc_timestamps = pd.to_datetime(timestamps, utc=True).dt.tz_localize(None)
    return np.asarray(utc_timestamps, "datetime64[us]")
