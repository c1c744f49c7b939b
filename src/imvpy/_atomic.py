"""Atomic file writes."""

import os
from contextlib import suppress
from pathlib import Path


def write_atomic(path: Path, content: bytes) -> None:
    """Write to a temporary file beside `path` and rename it, so no reader sees a partial file.

    An `OSError` has `path` as its file name.
    """
    temporary_path = path.with_name(f".{os.urandom(8).hex()}.part")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        # A failure to clean up must not replace the error from the write.
        with suppress(OSError):
            temporary_path.unlink()
