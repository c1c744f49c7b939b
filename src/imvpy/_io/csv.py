"""Read CSV and other delimited text, optionally gzipped. Quoting follows RFC 4180."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

import pandas as pd

from imvpy._io.compression import open_decompressed
from imvpy._io.csv_layout import CsvLayout, detect_layout, translate_decode_errors
from imvpy._io.csv_records import check_records
from imvpy._io.number_parsing import NA_MARKERS, UNQUOTED_NA
from imvpy._io.table import FileTable, RawChunk, ReadOptions

_CELLS_PER_CHUNK = 1 << 20
_MIN_CHUNK_ROWS = 1000
# Bounds on the column count that determines the chunk size. Each column of a chunk has an overhead
# equal to parsing 2,000 cells, so wide files need more rows than the cell count alone would give.
_MIN_SIZING_COLUMNS = 8
_MAX_SIZING_COLUMNS = 256
# The largest C long on every platform.
_MAX_FIELD_SIZE = 2**31 - 1


def open_csv(path: Path, name: str, options: ReadOptions) -> FileTable:
    """Open a delimited text file, and detect its layout."""
    csv.field_size_limit(_MAX_FIELD_SIZE)
    layout = detect_layout(path, name, options)
    return FileTable(
        name,
        layout.columns,
        options,
        _CsvReader(path, name, layout).read_chunks,
        decimal_mark=layout.decimal_mark,
        assumes_decimal_point=layout.assumes_decimal_point,
        has_conflicting_decimal_marks=layout.has_conflicting_decimal_marks,
        infers_chunk_dtypes=True,
    )


class _LineCountingStream(io.TextIOBase):
    """Passes complete lines to the parser, counts them, and tags R's unquoted NA fields."""

    def __init__(self, stream: IO[str], layout: CsvLayout) -> None:
        self.line_count = 0
        self._stream = stream
        self._tags_unquoted_na = layout.quotes_all_strings
        field_character = f"[^{layout.dialect.delimiter}\n]"
        self._unquoted_na = re.compile(f"NA(?<!{field_character}NA)(?!{field_character})")

    def read(self, size: int | None = -1) -> str:
        block = self._stream.read(size or -1) + self._stream.readline()
        self.line_count += block.count("\n")
        if block and not block.endswith("\n"):
            self.line_count += 1
        # The substring test is much faster than the regular expression.
        if self._tags_unquoted_na and "N" in block:
            return self._unquoted_na.sub(UNQUOTED_NA, block)
        return block


@dataclass(frozen=True)
class _CsvReader:
    """Parses a file with pandas, and validates it strictly if any row may have been misread."""

    path: Path
    name: str
    layout: CsvLayout

    def read_chunks(
        self, text_columns: Collection[str], requested_columns: Collection[str] | None
    ) -> Iterator[RawChunk]:
        """Implement `ChunkReader`. Every column is read, whatever `requested_columns` is."""
        layout = self.layout
        file_size = self.path.stat().st_size
        column_count = len(layout.columns)
        extra_indices = range(column_count, column_count + layout.extra_field_count)
        row_count = 0
        has_merged_fields = False
        with self._open_after_header() as (text_stream, raw_file):
            counting_stream = _LineCountingStream(text_stream, layout)
            try:
                for frame in self._parse_frames(counting_stream, text_columns):
                    row_count += len(frame)
                    frame.index += layout.first_row_number
                    extra_fields = [frame.pop(index) for index in extra_indices]
                    if _contains_text(extra_fields):
                        self._check_records()
                    frame.columns = layout.columns
                    has_merged_fields = has_merged_fields or self._has_merged_fields(frame)
                    yield RawChunk(self.name, frame, raw_file.tell() / file_size)
            except pd.errors.ParserError:
                self._check_records()
                raise
        # The parser silently merges all the lines between two stray quotation marks into one row.
        if has_merged_fields or counting_stream.line_count != row_count:
            self._check_records()

    @contextmanager
    def _open_after_header(self) -> Iterator[tuple[IO[str], IO[bytes]]]:
        """Yield the decoded text, positioned after the header, and the underlying file."""
        layout = self.layout
        with (
            open_decompressed(self.path) as streams,
            translate_decode_errors(self.name, layout.encoding),
        ):
            text_stream = io.TextIOWrapper(streams.content, layout.encoding)
            for _ in islice(layout.dialect.parse_lines(text_stream), layout.first_row_number - 1):
                pass
            yield text_stream, streams.raw_file

    def _parse_frames(
        self, stream: _LineCountingStream, text_columns: Collection[str]
    ) -> Iterable[pd.DataFrame]:
        """Parse `stream` in chunks, whose columns are field indices and include the extra fields."""
        layout = self.layout
        column_count = len(layout.columns)
        field_indices = range(column_count + layout.extra_field_count)
        # Without a decimal mark the parser cannot convert numbers, so every column stays text.
        parses_numbers = bool(layout.decimal_mark) or layout.assumes_decimal_point

        dtypes = {}
        na_values = {index: ["", UNQUOTED_NA] for index in field_indices}
        for index, column in enumerate(layout.columns):
            if parses_numbers and column not in text_columns:
                na_values[index] = NA_MARKERS
            elif index not in layout.binary_column_indices:
                # With a categorical dtype, pandas reads 007 as 7 in a chunk that has only digits.
                dtypes[index] = object

        sizing_column_count = min(_MAX_SIZING_COLUMNS, max(_MIN_SIZING_COLUMNS, column_count))
        frames: Iterable[pd.DataFrame] = pd.read_csv(
            stream,
            delimiter=layout.dialect.delimiter,
            escapechar=layout.dialect.escape_character,
            skipinitialspace=True,
            header=None,
            names=field_indices,
            index_col=False,
            dtype=dtypes,
            keep_default_na=False,
            na_values=na_values,
            decimal=layout.decimal_mark or ".",
            skip_blank_lines=False,
            low_memory=False,
            chunksize=max(_MIN_CHUNK_ROWS, _CELLS_PER_CHUNK // sizing_column_count),
        )
        return frames

    def _has_merged_fields(self, frame: pd.DataFrame) -> bool:
        """Return whether a row lacks its last field and has a delimiter inside another field.

        Stray quotation marks within one line have this effect, and do not change the row count.
        """
        lacks_last_field = frame[self.layout.columns[-1]].isna().to_numpy()
        if not lacks_last_field.any():
            return False
        short_rows = frame.select_dtypes(exclude="number")[lacks_last_field]
        columns = [cells for _, cells in short_rows.items()]
        return _contains_text(columns, self.layout.dialect.delimiter)

    def _check_records(self) -> None:
        with self._open_after_header() as (text_stream, _):
            check_records(text_stream, self.layout, self.name)


def _contains_text(columns: Iterable[pd.Series], substring: str = "") -> bool:
    """Return whether any non-blank cell of `columns` contains `substring`."""
    for cells in columns:
        if cells.count() == 0:
            continue
        text = cells.dropna().astype(str).str.strip()
        if (text.str.contains(substring, regex=False) & (text != "")).any():
            return True
    return False
