"""Read JSON Lines, including the NaN that Python's json module writes."""

import io
import json
import re
from pathlib import Path

from imvpy._io.arrow_types import convert_to_frame
from imvpy._io.compression import open_decompressed
from imvpy._io.table import FileTable, ReadOptions
from imvpy._validation.errors import InputError, import_optional

_BLOCK_BYTES = 1 << 24
# Strings are matched so that a NaN inside one is skipped.
_STRING_OR_NAN = re.compile(rb'("(?:[^"\\]++|\\.)*+")|NaN')


def open_json_lines(path: Path, name: str, options: ReadOptions) -> FileTable:
    """Load a file that has one JSON object on each line."""
    arrow_json = import_optional("pyarrow.json", "files", name)
    content = io.BytesIO()
    with open_decompressed(path) as streams:
        content.writelines(map(_replace_nan, streams.content))
    content.seek(0)
    try:
        arrow_table = arrow_json.read_json(content, arrow_json.ReadOptions(block_size=_BLOCK_BYTES))
    except ValueError:
        # pyarrow does not locate a syntax error.
        _check_syntax(content.getvalue(), name)
        raise
    return FileTable.from_frame(name, convert_to_frame(arrow_table), options)


def _replace_nan(line: bytes) -> bytes:
    """Replace each NaN value with null. pandas writes NaN for missing text too."""
    if b"NaN" not in line:
        return line
    return _STRING_OR_NAN.sub(lambda match: match[1] or b"null", line)


def _check_syntax(content: bytes, name: str) -> None:
    """Raise for the first line that is neither blank nor valid JSON."""
    for line_number, line in enumerate(io.BytesIO(content), 1):
        if not line.strip():
            continue
        try:
            json.loads(line, parse_constant=_reject_constant)
        except ValueError as error:
            raise InputError(
                f"{name}, line {line_number}",
                f"it is not valid JSON ({getattr(error, 'msg', error)}). Write one object on each "
                "line, with null for a missing value.",
            ) from None


def _reject_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON number")
