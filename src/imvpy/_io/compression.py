"""Read gzip files and zip archives, and copy streams to seekable files."""

import atexit
import gzip
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, cast

from imvpy._io.table import ReadOptions
from imvpy._validation.errors import InputError, format_list

_GZIP_MAGIC = b"\x1f\x8b"


class ByteStreams(NamedTuple):
    """A file's decompressed `content`, and the `raw_file`, whose position measures progress."""

    content: IO[bytes]
    raw_file: IO[bytes]


def get_format_suffix(file_name: str) -> str:
    """Return the lower-case extension of `file_name`, ignoring a final .gz."""
    return PurePosixPath(file_name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_decompressed(path: Path) -> Iterator[ByteStreams]:
    """Open a file, and decompress it if it starts with gzip's magic number."""
    with path.open("rb") as raw_file:
        if raw_file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC):
            with gzip.open(raw_file) as content:
                yield ByteStreams(cast(IO[bytes], content), raw_file)
        else:
            yield ByteStreams(raw_file, raw_file)


def extract_table_from_zip(
    path: Path, name: str, options: ReadOptions, table_suffixes: Collection[str]
) -> Path:
    """Extract an archive's only table to a temporary file.

    If any member has one of `table_suffixes`, the members that do not are ignored.
    """
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.namelist() if _is_visible_file(member)]
        tables = [member for member in members if get_format_suffix(member) in table_suffixes]
        tables = tables or members
        if len(tables) != 1:
            contents = format_list(tables) or "no files"
            raise InputError(
                name, f"it contains {contents}, not one table. Unzip it, and pass one file."
            )
        (table_member,) = tables
        if len(members) > 1:
            options.log_message(f"Read {table_member} from {name}.")
        with archive.open(table_member) as stream:
            return copy_to_temporary_file(stream, get_format_suffix(table_member))


def _is_visible_file(member: str) -> bool:
    return not PurePosixPath(member).name.startswith(".") and not member.endswith("/")


def copy_to_temporary_file(stream: IO[bytes], suffix: str = "") -> Path:
    """Copy `stream` to a file, which can be read more than once and is deleted at exit."""
    directory = tempfile.mkdtemp(prefix="imvpy-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    path = Path(directory, f"input{suffix}")
    with path.open("wb") as destination:
        shutil.copyfileobj(stream, destination)
    return path
