"""Detect the encoding, dialect, header and decimal mark of a CSV file from its first bytes."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple
lazy from _csv import Reader

lazy import chardet

from imvpy._io.compression import open_decompressed
from imvpy._io.header import (
    MAX_HEADER_ROWS,
    SAMPLE_ROWS,
    count_non_blank_rows,
    find_header_index,
    get_row_width,
    make_column_names,
    make_missing_header_error,
    normalize_name,
    skip_qualtrics_rows,
)
from imvpy._io.number_parsing import find_decimal_marks
from imvpy._io.table import ReadOptions
from imvpy._validation.errors import InputError, format_count, format_value

_SAMPLE_BYTES = 1 << 20
# Unrestricted detection classifies a short Western European file as Hebrew or Baltic.
# Without "ascii", it classifies most short ASCII files as cp1252.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_MIN_ROWS_FOR_ROW_NAMES = 3
_QUOTED_FIELD = re.compile(r'"[^"]*"')
# The start of any word other than the constants that R writes without quotes.
_WORD_START = re.compile(r"\b(?!(NA|NaN|Inf|TRUE|FALSE)\b)[^\W\d]")


class CsvDialect(NamedTuple):
    """How a file separates and escapes fields. Spaces after a delimiter are always skipped."""

    delimiter: str
    escape_character: str | None = None

    def parse_lines(self, lines: Iterable[str], strict: bool = False) -> Reader:
        """Return an iterator over the records in `lines`."""
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            escapechar=self.escape_character,
            skipinitialspace=True,
            strict=strict,
        )


_STANDARD_DIALECTS = [CsvDialect(delimiter) for delimiter in "\t;,|"]
# R's write.table, which escapes a quotation mark inside a quoted field with a backslash.
_SPACE_DIALECT = CsvDialect(" ", escape_character="\\")


@dataclass(frozen=True)
class CsvLayout:
    """The settings that are needed to parse one CSV file."""

    encoding: str
    dialect: CsvDialect
    # The 1-based number of the first record that is data.
    first_row_number: int
    columns: list[str]
    # The number of fields that are parsed after the last column. They must be empty.
    extra_field_count: int
    # The decimal mark, if the user gave it or the file's numbers determine it.
    decimal_mark: str | None
    # Whether to use a point when no number determines the decimal mark.
    assumes_decimal_point: bool
    # Whether the file's numbers suggest both a decimal point and a decimal comma.
    has_conflicting_decimal_marks: bool
    # R quotes every string, so an unquoted NA is missing even in a column of strings.
    quotes_all_strings: bool
    # Outcome columns whose sample is all 0 and 1. They parse faster as numbers than as text.
    binary_column_indices: list[int]


class _HeaderMatch(NamedTuple):
    dialect: CsvDialect
    header_index: int
    header_width: int
    next_row_width: int


def detect_layout(path: Path, name: str, options: ReadOptions) -> CsvLayout:
    """Detect the layout of the CSV file at `path`, which messages call `name`."""
    with open_decompressed(path) as streams:
        sample_bytes = streams.content.read(_SAMPLE_BYTES)
    encoding = _select_encoding(sample_bytes, name, options)
    lines = _decode_lines(sample_bytes, encoding, name)
    dialect, header_index = _detect_dialect(lines, name, options.header_names)

    records = dialect.parse_lines(lines)
    *title_rows, header = islice(records, header_index + 1)
    header_line_index = records.line_num - 1
    title_count = count_non_blank_rows(title_rows)
    if title_count:
        options.log_message(
            f"Skipped {format_count(title_count, 'line')} above the header of {name}."
        )
    rows = [header, *islice(records, SAMPLE_ROWS)]
    data_offset = skip_qualtrics_rows(rows, 0, name, options.log_message)
    sample_rows = [row for row in rows[data_offset:] if get_row_width(row)]
    if _has_row_names(header, sample_rows):
        header = ["", *header]

    # Locales that delimit with semicolons use a decimal comma, and a point for thousands.
    prefers_comma = dialect.delimiter == ";"
    if options.decimal:
        decimal_marks = {options.decimal}
    else:
        decimal_marks = find_decimal_marks(chain.from_iterable(sample_rows), prefers_comma)
    if not decimal_marks:
        decimal_marks = find_decimal_marks(chain.from_iterable(records), prefers_comma)

    max_field_count = max(len(row) for row in (header, *sample_rows))
    return CsvLayout(
        encoding=encoding,
        dialect=dialect,
        first_row_number=header_index + data_offset + 1,
        columns=make_column_names(header),
        extra_field_count=max_field_count - len(header) + 1,
        decimal_mark=min(decimal_marks) if len(decimal_marks) == 1 else None,
        assumes_decimal_point=not decimal_marks and not prefers_comma,
        has_conflicting_decimal_marks=len(decimal_marks) > 1,
        quotes_all_strings=_has_only_quoted_strings(lines[header_line_index:][:MAX_HEADER_ROWS]),
        binary_column_indices=_find_binary_columns(header, sample_rows, options.header_names[0]),
    )


@contextmanager
def translate_decode_errors(file_name: str, encoding: str) -> Iterator[None]:
    """Convert a `UnicodeError` to an `InputError` that recommends --encoding."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            file_name,
            f"it cannot be decoded as {encoding} ({getattr(error, 'reason', error)}). Specify its "
            "encoding, such as --encoding cp1252, or save it as UTF-8.",
        ) from None


def _select_encoding(sample_bytes: bytes, name: str, options: ReadOptions) -> str:
    """Return the codec for the encoding that the user gave, or else for the detected one."""
    encoding = options.encoding or _detect_encoding(sample_bytes, name)
    try:
        codec_name = codecs.lookup(encoding).name
    except LookupError:
        raise InputError(
            "--encoding", f"{format_value(encoding)} is not an encoding. Try utf-8 or cp1252."
        ) from None
    if not options.encoding and codec_name == "cp1252":
        options.log_message(
            f"Read {name} as {codec_name}. If its labels look wrong, use --encoding."
        )
    # An ASCII sample may be followed by UTF-8, and --encoding utf-8 may be given for a file with a
    # byte-order mark. utf-8-sig decodes all of these.
    if codec_name in ("ascii", "utf-8"):
        return "utf-8-sig"
    return codec_name


def _detect_encoding(sample_bytes: bytes, name: str) -> str:
    max_bytes = max(1, len(sample_bytes))
    detection = chardet.detect(sample_bytes, max_bytes=max_bytes, include_encodings=_ENCODINGS)
    if detection["encoding"] is None:
        raise InputError(
            name, "it is not a text table. Save it as CSV, or give it its format's extension."
        )
    return detection["encoding"]


def _decode_lines(sample_bytes: bytes, encoding: str, name: str) -> list[str]:
    """Decode the complete lines in `sample_bytes`, with universal newlines."""
    with translate_decode_errors(name, encoding):
        # An incremental decoder accepts a sample that ends inside a multibyte character.
        text = codecs.getincrementaldecoder(encoding)().decode(sample_bytes)
    lines = io.StringIO(text, newline=None).readlines()
    if len(sample_bytes) == _SAMPLE_BYTES and len(lines) > 1:
        # The last line may be truncated.
        lines.pop()
    return lines


def _detect_dialect(
    lines: list[str], name: str, header_names: Sequence[str]
) -> tuple[CsvDialect, int]:
    """Return the dialect that gives the widest header, and the index of that header."""
    candidates = [_match_header(lines, dialect, header_names) for dialect in _STANDARD_DIALECTS]
    matches = [match for match in candidates if match is not None]
    widest = max(matches, key=lambda match: match.header_width, default=None)
    # With ANY_HEADER, every dialect matches a space-delimited header as a single column.
    if widest is not None and widest.header_width > 1:
        return widest.dialect, widest.header_index

    # A title contains spaces too, so the next row must also have about the header's width.
    match = _match_header(lines, _SPACE_DIALECT, header_names)
    if match is not None and abs(match.next_row_width - match.header_width) <= 1:
        return match.dialect, match.header_index
    if widest is not None:
        return widest.dialect, widest.header_index
    raise make_missing_header_error(name, _parse_without_header(lines), header_names[0])


def _match_header(
    lines: list[str], dialect: CsvDialect, header_names: Sequence[str]
) -> _HeaderMatch | None:
    rows = list(dialect.parse_lines(lines[:SAMPLE_ROWS]))
    header_index = find_header_index(rows, header_names)
    if header_index is None:
        return None
    next_row = rows[min(header_index + 1, len(rows) - 1)]
    header_width = get_row_width(rows[header_index])
    return _HeaderMatch(dialect, header_index, header_width, get_row_width(next_row))


def _parse_without_header(lines: list[str]) -> list[list[str]]:
    """Parse the first lines with the dialect that gives the most fields, for an error message."""
    lines = lines[:MAX_HEADER_ROWS]
    parses = [list(dialect.parse_lines(lines)) for dialect in _STANDARD_DIALECTS]
    if not any(len(rows[-1]) > 1 for rows in parses if rows):
        parses.append(list(_SPACE_DIALECT.parse_lines(lines)))
    return max(parses, key=lambda rows: sum(map(len, rows)))


def _has_row_names(header: list[str], rows: list[list[str]]) -> bool:
    """Recognize R's write.table, whose header has no field for the row names."""
    return (
        len(rows) >= _MIN_ROWS_FOR_ROW_NAMES
        and all(len(row) == len(header) + 1 for row in rows)
        # An extra field that is always blank comes from a trailing delimiter.
        and any(normalize_name(row[-1]) for row in rows)
        and len({row[0] for row in rows}) == len(rows)
    )


def _has_only_quoted_strings(lines: list[str]) -> bool:
    """Return whether `lines`, which start at the header, quote every string."""
    text = "".join(lines)
    return text.startswith('"') and not _WORD_START.search(_QUOTED_FIELD.sub("", text))


def _find_binary_columns(header: list[str], rows: list[list[str]], name: str) -> list[int]:
    """Return the indices of the columns called `name` whose value in every row is 0 or 1."""
    return [
        index
        for index, cell in enumerate(header)
        if normalize_name(cell) == normalize_name(name)
        and all(index < len(row) and row[index] in ("0", "1") for row in rows)
    ]
