"""The format-independent view of a file: named columns, read in chunks with their row numbers."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import pandas as pd

from imvpy._io.header import has_duplicate_name, make_column_names, normalize_name
from imvpy._progress import with_elapsed_time
from imvpy._types import RowSelection
from imvpy._validation.errors import InputError, format_count, format_value, make_unknown_name_error

# Values of NumPy's `dtype.kind`.
NUMERIC_KINDS = "iuf"
NUMERIC_OR_BOOLEAN_KINDS = "iufb"
TEMPORAL_KINDS = "mM"

_PREFETCHED_CHUNKS = 2
# The sets of `dtype.kind` whose concatenation equals a single parse of the entire column.
_COMPATIBLE_DTYPE_KINDS = ({"b"}, {"u"}, {"i"}, {"f"}, {"i", "f"})
_TOTALS_LABEL = re.compile(r"(grand |sub|column )?(totals?|sum|mean|average)\s*:?", re.IGNORECASE)
# The number of final rows that are searched for `_TOTALS_LABEL`.
_MAX_TOTALS_ROWS = 3

# The label of each code of one Stata, SPSS, SAS or haven column.
type ValueLabels = dict[float | str, str]


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading a file, and a callback that logs the reader's decisions."""

    # Column names that identify the header row, in order of priority.
    header_names: Sequence[str]
    log_message: Callable[[str], None]
    encoding: str | None = None
    sheet: str | None = None
    decimal: str | None = None
    # The arguments of --na, each VALUE or COLUMN=VALUE.
    na_values: Sequence[str] = ()


class RawChunk(NamedTuple):
    """Consecutive rows from a format's reader, including empty rows. `Chunk` has the same fields."""

    file: str
    frame: pd.DataFrame
    progress: float = 1.0


class ChunkReader(Protocol):
    """One pass over a file, which each format implements."""

    def __call__(
        self, text_columns: Collection[str], requested_columns: Collection[str] | None, /
    ) -> Iterable[RawChunk]:
        """Yield every row, without converting the text in `text_columns` to numbers.

        Columns outside `requested_columns` may be omitted. None requests all columns.
        """
        ...


@dataclass(frozen=True)
class Chunk:
    """Rows of a table. The index of `frame` holds the row numbers that a user sees in `file`."""

    table: FileTable
    file: str
    frame: pd.DataFrame
    # The fraction of the table that has been read, including this chunk.
    progress: float = 1.0

    def format_location(self, column: str, row_index: int | None = None) -> str:
        """Format the location of a column, or of its cell at the positional `row_index`."""
        if row_index is None:
            return f"{self.file}, column {format_value(column)}"
        return f"{self.file}, row {self.frame.index[row_index]}, column {format_value(column)}"

    def make_cell_error(self, column: str, row_index: int, problem: str) -> InputError:
        """Make an error that gives a cell's location and value, followed by `problem`."""
        cell = self.frame[column].iloc[row_index]
        return InputError(
            self.format_location(column, row_index), f"{format_value(cell)} {problem}"
        )

    def take_rows(self, rows: RowSelection) -> Chunk:
        """Select the positional indices `rows`, which keep their row numbers."""
        return replace(self, frame=self.frame.iloc[rows])

    def find_first_row(self, column: str, value: object) -> int:
        """Return the positional index of the first row in which `column` equals `value`."""
        return int((self.frame[column] == value).argmax())


@dataclass(frozen=True)
class FileTable:
    """An opened file, which can be read more than once."""

    name: str
    columns: list[str]
    read_options: ReadOptions
    read_raw_chunks: ChunkReader
    # The decimal mark, if the user gave it or the file's numbers determine it.
    decimal_mark: str | None = None
    # Whether 1.234 is a decimal fraction when no number determines the decimal mark.
    assumes_decimal_point: bool = True
    # Whether the file's numbers suggest both a decimal point and a decimal comma.
    has_conflicting_decimal_marks: bool = False
    value_labels: Mapping[str, ValueLabels] = field(default_factory=dict)
    # Columns that the file's metadata marks as a row index.
    index_columns: Collection[str] = ()
    # Whether the reader infers dtypes separately for each chunk, as the CSV parser does.
    infers_chunk_dtypes: bool = False
    # Reads, for a chunk's rows, the string columns that the reader omitted. They may label a row of
    # totals. It is None if the reader never omits one.
    read_omitted_strings: Callable[[Chunk], pd.DataFrame] | None = None

    @classmethod
    def from_frame(
        cls,
        name: str,
        frame: pd.DataFrame,
        options: ReadOptions,
        first_row_number: int = 1,
        index_columns: Collection[str] = (),
    ) -> FileTable:
        """Wrap a file that has been loaded into memory, as a table with one chunk."""
        columns = make_column_names(frame.columns)
        frame = number_rows(frame, first_row_number).set_axis(columns, axis=1)
        raw_chunks = [RawChunk(name, frame)]
        return cls(name, columns, options, lambda *_: raw_chunks, index_columns=index_columns)

    def iter_chunks(
        self, text_columns: Collection[str] = (), requested_columns: Collection[str] | None = None
    ) -> Iterator[Chunk]:
        """Yield the non-empty rows. Raise if there are none, or if there is a row of totals.

        The parameters are those of `ChunkReader`.
        """
        # Each chunk is yielded one iteration late, so that the last is validated before its use.
        pending_chunk = None
        empty_row_count = 0
        with translate_read_errors(self.name):
            for raw_chunk in _prefetch_chunks(
                self.read_raw_chunks(text_columns, requested_columns)
            ):
                frame = self._select_records(raw_chunk)
                empty_row_count += len(raw_chunk.frame) - len(frame)
                if len(frame) == 0:
                    continue
                if pending_chunk is not None:
                    yield pending_chunk
                pending_chunk = Chunk(self, raw_chunk.file, frame, raw_chunk.progress)
            if pending_chunk is None:
                raise InputError(self.name, "there are no rows under its header. Check the file.")
            self._check_no_totals_row(pending_chunk)
        if empty_row_count:
            self.read_options.log_message(
                f"Skipped {format_count(empty_row_count, 'empty row')} in {self.name}."
            )
        yield pending_chunk

    def _select_records(self, raw_chunk: RawChunk) -> pd.DataFrame:
        """Drop the rows that are empty in every column, including columns that were not read."""
        frame = raw_chunk.frame
        records = _drop_empty_rows(frame)
        if len(records) < len(frame) and frame.shape[1] < len(self.columns):
            return frame[~frame.index.isin(self._empty_row_numbers[raw_chunk.file])]
        return records

    @cached_property
    def _empty_row_numbers(self) -> dict[str, list[int]]:
        """The empty rows of each file, from an additional pass over all columns."""
        row_numbers = defaultdict[str, list[int]](list)
        for file, frame, _ in self.read_raw_chunks((), None):
            row_numbers[file] += frame.index.difference(_drop_empty_rows(frame).index).tolist()
        return row_numbers

    def _check_no_totals_row(self, last_chunk: Chunk) -> None:
        """Raise if a label such as "Total" is in the final rows and nowhere else in its column."""
        final_rows = replace(last_chunk, frame=last_chunk.frame.tail(_MAX_TOTALS_ROWS))
        if self.read_omitted_strings is not None:
            omitted_strings = self.read_omitted_strings(final_rows)
            final_rows = replace(final_rows, frame=final_rows.frame.join(omitted_strings))
        for column, cells in final_rows.frame.select_dtypes(exclude="number").items():
            for offset, cell in enumerate(reversed(cells.tolist()), 1):
                if not (isinstance(cell, str) and _TOTALS_LABEL.fullmatch(cell.strip())):
                    continue
                if sum(counts.get(cell, 0) for counts in self.iter_value_counts(column)) == 1:
                    problem = "marks a row of totals, which is not an observation. Delete the row."
                    raise final_rows.make_cell_error(column, -offset, problem)

    @with_elapsed_time("Reading")
    def read_all_rows(
        self, text_columns: Collection[str] = (), requested_columns: Collection[str] | None = None
    ) -> Chunk:
        """Read all rows of `requested_columns`, or of all columns if it is None, into one chunk."""
        chunks = []
        dtype_kinds = defaultdict[str, set[str]](set)
        non_numeric_columns = set[str]()
        for chunk in self.iter_chunks(text_columns, requested_columns):
            frame = _select_columns(chunk.frame, requested_columns)
            chunks.append(replace(chunk, frame=frame))
            if not self.infers_chunk_dtypes:
                continue
            for column, dtype in frame.dtypes.items():
                dtype_kinds[column].add(dtype.kind)
                is_numeric = dtype_kinds[column] in _COMPATIBLE_DTYPE_KINDS
                if not is_numeric and column not in text_columns:
                    non_numeric_columns.add(column)
            # Restarting after the first chunk is cheap. Later, finish the pass to find the others.
            if non_numeric_columns and len(chunks) == 1:
                break

        if non_numeric_columns:
            # NA is missing in a numeric column but may be a label in others, so reread them as text.
            return self.read_all_rows({*text_columns, *non_numeric_columns}, requested_columns)
        return self._concatenate_chunks(chunks)

    def _concatenate_chunks(self, chunks: Sequence[Chunk]) -> Chunk:
        """Concatenate `chunks`, renumbering the rows if they come from several files."""
        frame = pd.concat([chunk.frame for chunk in chunks])
        if all(chunk.file == chunks[0].file for chunk in chunks):
            return replace(chunks[-1], frame=frame)
        return Chunk(self, self.name, number_rows(frame))

    def iter_value_counts(self, column: str) -> Iterator[pd.Series]:
        """Yield the value counts of `column` in each chunk, from an additional pass."""
        for raw_chunk in self.read_raw_chunks([column], [column]):
            yield raw_chunk.frame[column].value_counts()

    def find_column(self, name: str) -> str | None:
        """Return the column that matches `name`, or None. Case is ignored if no match is exact."""
        if name in self.columns:
            matches = [name]
        else:
            normalized_name = normalize_name(name)
            matches = [
                column for column in self.columns if normalize_name(column) == normalized_name
            ]
        if not matches:
            return None
        if len(matches) > 1 or has_duplicate_name(matches[0], self.columns):
            raise InputError(
                self.name, f"several columns are named {format_value(name)}. Rename all but one."
            )
        return matches[0]

    def require_column(self, name: str, option: str) -> str:
        """Return the column that matches `name`, or raise an error that cites `option`."""
        column = self.find_column(name)
        if column is None:
            raise make_unknown_name_error(f"{self.name}, {option}", name, "column", self.columns)
        return column

    def get_na_values(self, column: str) -> list[str]:
        """Return the values that --na declares missing in `column`, as VALUE or COLUMN=VALUE."""
        na_values = []
        for argument in self.read_options.na_values:
            name, separator, value = argument.partition("=")
            if not (separator and self.find_column(name)):
                na_values.append(argument)
            elif self.find_column(name) == column:
                na_values.append(value)
        return na_values


@contextmanager
def translate_read_errors(file_name: str) -> Iterator[None]:
    """Raise `InputError` for any exception, since each library has its own for a corrupt file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            file_name,
            f"it cannot be read ({reason}). Check that the file is complete, and that its "
            "extension matches its format.",
        ) from None


def number_rows(frame: pd.DataFrame, first_row_number: int = 1) -> pd.DataFrame:
    """Return `frame` indexed by consecutive row numbers."""
    return frame.set_axis(pd.RangeIndex(first_row_number, first_row_number + len(frame)))


def is_nested_column(cells: pd.Series) -> bool:
    """Return whether `cells` are lists, structs, bytes or placeholders, which have Arrow dtypes."""
    return isinstance(cells.dtype, pd.ArrowDtype)


def _prefetch_chunks(raw_chunks: Iterable[RawChunk]) -> Iterator[RawChunk]:
    """Yield `raw_chunks`, while a background thread parses the next few."""
    iterator = iter(raw_chunks)
    with ThreadPoolExecutor(1) as executor:
        futures = deque(executor.submit(next, iterator, None) for _ in range(_PREFETCHED_CHUNKS))
        while (raw_chunk := futures.popleft().result()) is not None:
            futures.append(executor.submit(next, iterator, None))
            yield raw_chunk


def _select_columns(frame: pd.DataFrame, columns: Collection[str] | None) -> pd.DataFrame:
    if columns is None:
        return frame
    # A view would keep the other columns in memory.
    return frame[[column for column in frame if column in columns]].copy()


def _drop_empty_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows in which every cell is missing or blank."""
    # Numeric columns go first: they are the fastest to test, and usually rule out every row.
    dtypes = sorted(
        frame.dtypes.items(), key=lambda item: item[1].kind not in NUMERIC_OR_BOOLEAN_KINDS
    )
    candidate_rows = frame
    for column, dtype in dtypes:
        cells = candidate_rows[column]
        is_blank = cells.isna()
        if dtype.kind not in NUMERIC_OR_BOOLEAN_KINDS and not is_nested_column(cells):
            is_blank |= cells.astype(str).str.strip() == ""
        if not is_blank.any():
            return frame
        candidate_rows = candidate_rows[is_blank]
    return frame.drop(candidate_rows.index)
