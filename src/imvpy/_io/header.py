"""Find the header among the first rows of a sheet or a text file, and name the columns."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from imvpy._validation.errors import InputError, format_count, make_unknown_name_error

# The header must be among this many first rows.
MAX_HEADER_ROWS = 200
# The number of rows that are sampled to detect the layout, which includes rows below any header.
SAMPLE_ROWS = 2 * MAX_HEADER_ROWS
# A sentinel column name, which matches a header with any names.
ANY_HEADER = "\0"

_MAX_HEADER_CANDIDATES = 10
# The placeholders for a blank header cell in imvpy, pandas, readr, Arrow and Dask.
_PLACEHOLDER_NAME = re.compile(
    r"\(column \d+\)|Unnamed: \d+|\.\.\.\d+|__(index_level_\d+|null_dask_index)__"
)
_DUPLICATE_SUFFIX = " (again"
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?")
# Qualtrics' row of import identifiers, in its current and its legacy quoting.
_QUALTRICS_IMPORT_ID = re.compile(r"""\{["']ImportId["']:""")
# Columns of every Qualtrics export, with their cells in the row of question text.
_QUALTRICS_QUESTIONS = {
    ("StartDate", "Start Date"),
    ("EndDate", "End Date"),
    ("ResponseId", "Response ID"),
}

type Row = Sequence[object]


def normalize_name(name: object) -> str:
    """Normalize the Unicode form, whitespace and case of `name`, for matching."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def is_unnamed_column(column: str) -> bool:
    """Return whether `column` had a blank header cell, as R's and pandas' row indices do."""
    return _PLACEHOLDER_NAME.fullmatch(column) is not None


def make_column_names(header: Iterable[object]) -> list[str]:
    """Return a unique, stripped name for each cell of `header`."""
    # An ordered set.
    names: dict[str, None] = {}
    for column_number, cell in enumerate(header, 1):
        if isinstance(cell, float) and cell.is_integer():
            cell = int(cell)
        name = str(cell).strip() or f"(column {column_number})"
        if name in names:
            name = f"{name}{_DUPLICATE_SUFFIX}, column {column_number})"
        names[name] = None
    return list(names)


def has_duplicate_name(name: str, columns: Iterable[str]) -> bool:
    """Return whether `make_column_names` renamed one of `columns` for repeating `name`."""
    return any(column.startswith(name + _DUPLICATE_SUFFIX) for column in columns)


def get_row_width(row: Row) -> int:
    """Return the number of cells in `row`, excluding trailing blank cells."""
    for width in range(len(row), 0, -1):
        if str(row[width - 1]).strip():
            return width
    return 0


def count_non_blank_rows(rows: Iterable[Row]) -> int:
    """Count the rows that have at least one non-blank cell."""
    return sum(get_row_width(row) > 0 for row in rows)


def find_header_index(rows: Sequence[Row], header_names: Sequence[str]) -> int | None:
    """Return the index of the row that has one of `header_names` as a column name, not a value.

    The names are tried in order. Return None if no row qualifies.
    """
    first_wide_index = _find_first_wide_row(rows)
    for name in map(normalize_name, header_names):
        matches = [
            i for i, row in enumerate(rows[:MAX_HEADER_ROWS]) if name in map(normalize_name, row)
        ]
        # A title may be the name alone, or a line such as "Outcome, died", so try the widest first.
        candidates = sorted(matches[:_MAX_HEADER_CANDIDATES], key=lambda i: -get_row_width(rows[i]))
        for row_index in candidates:
            if row_index <= first_wide_index or not _is_data_row(rows, row_index):
                return row_index

    accepts_any_header = ANY_HEADER in header_names and count_non_blank_rows(rows) > 0
    if accepts_any_header and not _is_data_row(rows, first_wide_index):
        return first_wide_index
    return None


def make_missing_header_error(file_name: str, rows: Sequence[Row], column: str) -> InputError:
    """Make the error for a file in which no row has the column name `column`."""
    if count_non_blank_rows(rows) == 0:
        return InputError(file_name, "it is empty. Check the file.")
    probable_header = rows[_find_first_wide_row(rows)]
    names = [str(cell).strip() for cell in probable_header if normalize_name(cell)]
    return make_unknown_name_error(file_name, column, "column", names)


def skip_qualtrics_rows(
    rows: Sequence[Row], header_index: int, file_name: str, log_message: Callable[[str], None]
) -> int:
    """Return the index of the first row below the header and any of Qualtrics' descriptions."""
    row_count = _count_qualtrics_rows(rows, header_index)
    if row_count:
        log_message(
            f"Skipped {format_count(row_count, 'row')} of Qualtrics question text or import "
            f"identifiers under the header of {file_name}."
        )
    return header_index + 1 + row_count


def _count_qualtrics_rows(rows: Sequence[Row], header_index: int) -> int:
    """Count the rows of question text and import identifiers. A workbook has only the former."""
    next_rows = rows[header_index + 1 : header_index + 3]
    for row_count, row in enumerate(next_rows, 1):
        cells = [str(cell) for cell in row if cell != ""]
        if 2 * sum(_QUALTRICS_IMPORT_ID.match(cell) is not None for cell in cells) > len(cells):
            return row_count
    if not next_rows:
        return 0
    named_cells = zip(rows[header_index], next_rows[0], strict=False)
    return int(not _QUALTRICS_QUESTIONS.isdisjoint(named_cells))


def _find_first_wide_row(rows: Sequence[Row]) -> int:
    """Return the index of the first row that is too wide to be a title, or 0 if there is none."""
    widths = [get_row_width(row) for row in rows]
    max_width = max(widths, default=0)
    for row_index, width in enumerate(widths):
        exceeds_two_thirds = 3 * width > 2 * max_width
        # The header from R's write.table is one cell shorter than the data rows.
        if width and (exceeds_two_thirds or width == max_width - 1):
            return row_index
    return 0


def _is_data_row(rows: Sequence[Row], row_index: int) -> bool:
    """Return whether a row has a number, or a value that recurs later in the same column."""
    # Qualtrics' question text repeats some of the column names.
    if _count_qualtrics_rows(rows, row_index):
        return False
    later_cells = {
        (column_index, normalize_name(cell))
        for row in rows[row_index + 1 :]
        for column_index, cell in enumerate(row)
    }
    return any(
        _NUMBER.fullmatch(cell) or (column_index, cell) in later_cells
        for column_index, cell in enumerate(map(normalize_name, rows[row_index]))
        if cell
    )
