"""Select the reader for a file's format."""

import sys
from collections.abc import Callable
from pathlib import Path

from imvpy._io.arrow import open_feather, open_parquet
from imvpy._io.compression import copy_to_temporary_file, extract_table_from_zip, get_format_suffix
from imvpy._io.csv import open_csv
from imvpy._io.json_lines import open_json_lines
from imvpy._io.rds import open_rds
from imvpy._io.readstat import READSTAT_FUNCTION_NAMES, open_readstat
from imvpy._io.spreadsheet import open_spreadsheet
from imvpy._io.table import FileTable, ReadOptions, translate_read_errors
from imvpy._progress import with_elapsed_time
from imvpy._validation.errors import InputError

# Each function takes the path, the name to use in messages, and the user's options.
_OPENERS_BY_SUFFIX: dict[str, Callable[[Path, str, ReadOptions], FileTable]] = {
    **dict.fromkeys([".csv", ".tsv", ".txt", ".tab", ".dat"], open_csv),
    **dict.fromkeys([".parquet", ".pq"], open_parquet),
    **dict.fromkeys([".feather", ".arrow"], open_feather),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], open_json_lines),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], open_spreadsheet),
    **dict.fromkeys(READSTAT_FUNCTION_NAMES, open_readstat),
    ".rds": open_rds,
}
# In an archive that has another table, a .txt file is documentation.
_ARCHIVED_TABLE_SUFFIXES = _OPENERS_BY_SUFFIX.keys() - {".txt"}


@with_elapsed_time("Reading")
def open_table(name: str, options: ReadOptions) -> FileTable:
    """Open a file by its extension, a directory as Parquet, or "-" as CSV on standard input."""
    if name == "-":
        path = copy_to_temporary_file(sys.stdin.buffer)
        name = "standard input"
    else:
        path = Path(name)
    if not path.exists():
        raise InputError(name, "there is no such file. Check the path.")

    with translate_read_errors(name):
        if path.is_dir():
            return open_parquet(path, name, options)
        if not path.is_file():
            with path.open("rb") as pipe:
                path = copy_to_temporary_file(pipe)
        elif get_format_suffix(path.name) == ".zip":
            path = extract_table_from_zip(path, name, options, _ARCHIVED_TABLE_SUFFIXES)
        open_format = _OPENERS_BY_SUFFIX.get(get_format_suffix(path.name), open_csv)
        return open_format(path, name, options)
