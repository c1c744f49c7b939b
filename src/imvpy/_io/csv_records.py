"""Strict, slow validation of CSV records, which locates stray quotation marks and extra fields."""

import csv
from collections.abc import Iterable, Iterator

from imvpy._io.csv_layout import CsvDialect, CsvLayout
from imvpy._io.header import get_row_width
from imvpy._validation.errors import InputError

_STRAY_QUOTE_FIX = "Remove the mark, or double it and enclose its cell in quotes."
# A multiline cell may contain this many lines with a row's number of delimiters by chance.
_MAX_COINCIDENTAL_ROWS = 2


def check_records(lines: Iterable[str], layout: CsvLayout, file_name: str) -> None:
    """Raise for the first record that has a stray quotation mark or too many fields.

    `lines` starts after the header.
    """
    column_count = len(layout.columns)
    record_lines: list[str] = []

    def capture_lines() -> Iterator[str]:
        for line in lines:
            record_lines.append(line)
            yield line

    records = layout.dialect.parse_lines(capture_lines())
    for row_number, cells in enumerate(records, layout.first_row_number):
        location = f"{file_name}, row {row_number}"
        is_multiline = "\n" in "".join(cells)
        if is_multiline or len(cells) < column_count:
            _check_strict_quoting(record_lines, layout.dialect, location, is_multiline)
        if is_multiline and any(
            _contains_rows(cell, column_index, column_count, layout.dialect.delimiter)
            for column_index, cell in enumerate(cells)
        ):
            raise InputError(
                location,
                f"a quotation mark opens a cell that spans {len(record_lines):,} lines, which "
                f"have the format of separate rows. {_STRAY_QUOTE_FIX}",
            )
        if len(cells) < column_count and _are_complete_rows(record_lines, layout):
            raise InputError(
                location,
                f"a quotation mark opens a cell that includes other columns, leaving {len(cells)} "
                f"of {column_count} fields. {_STRAY_QUOTE_FIX} If the quoting is intended, add the "
                "missing fields.",
            )
        if len(cells) > column_count and get_row_width(cells) > column_count:
            raise InputError(
                location,
                "it has more fields than the header has columns. Quote the values that contain "
                "the delimiter, such as numbers with a decimal comma.",
            )
        record_lines.clear()


def _check_strict_quoting(
    record_lines: list[str], dialect: CsvDialect, location: str, is_multiline: bool
) -> None:
    """Raise if the lines of one record violate RFC 4180's quoting rules."""
    try:
        list(dialect.parse_lines(record_lines, strict=True))
    except csv.Error as error:
        if "end of data" in str(error):
            problem = "is never closed"
        elif is_multiline:
            problem = f"closes inside a cell, {len(record_lines) - 1:,} lines later"
        else:
            problem = "closes inside a cell"
        raise InputError(location, f"a quotation mark {problem}. {_STRAY_QUOTE_FIX}") from None


def _are_complete_rows(record_lines: list[str], layout: CsvLayout) -> bool:
    """Return whether every non-blank line has one field per column if quoting is ignored."""
    column_count = len(layout.columns)
    rows = [line.split(layout.dialect.delimiter) for line in record_lines if line.strip()]
    # The width excludes the blank field after a trailing delimiter.
    return bool(rows) and all(get_row_width(row) <= column_count <= len(row) for row in rows)


def _contains_rows(cell: str, column_index: int, column_count: int, delimiter: str) -> bool:
    """Return whether the lines of `cell` have as many delimiters as the table's rows.

    Two stray quotation marks can form a valid quoted cell that contains the rows between them.
    """
    if column_count <= 1 or "\n" not in cell:
        return False
    delimiter_counts = [line.count(delimiter) for line in cell.split("\n")]
    inner_counts = delimiter_counts[1:-1]
    full_row_count = inner_counts.count(column_count - 1)
    # If both marks are in this column, the first and last lines are the two parts of a row.
    is_exact_match = (
        delimiter_counts[0] == column_count - 1 - column_index
        and delimiter_counts[-1] == column_index
        and full_row_count == len(inner_counts)
    )
    return is_exact_match or full_row_count > max(_MAX_COINCIDENTAL_ROWS, len(inner_counts) / 2)
