"""The on-disk cache of fold results. docs/scale.md describes the format."""

import hashlib
import io
from pathlib import Path

import numpy as np

from imvpy._atomic import write_atomic
from imvpy._model_selection.model import FoldResult
from imvpy._types import FilePath
from imvpy._validation.errors import InputError, format_value

FORMAT_VERSION = 1
_CHECKSUM_SIZE = 32
# An entry's subdirectory is named for this many leading characters of its key.
_KEY_PREFIX_LENGTH = 2


class FitCache:
    """A directory with one file for each task: a checksum, then two arrays in NumPy's format."""

    def __init__(self, cache_directory: FilePath) -> None:
        try:
            self._directory = Path(cache_directory).expanduser() / f"v{FORMAT_VERSION}"
        except TypeError:
            raise InputError(
                "cache", f"expected a directory path, got {format_value(cache_directory)}."
            ) from None
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._make_access_error(error) from None

    def load(self, key: str) -> FoldResult | None:
        """Return the entry for `key`, or None if it is absent or corrupt."""
        try:
            content = self._get_entry_path(key).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise self._make_access_error(error) from None
        checksum = content[:_CHECKSUM_SIZE]
        payload = content[_CHECKSUM_SIZE:]
        if checksum != _compute_checksum(key, payload):
            return None
        return _deserialize_result(payload)

    def store(self, key: str, result: FoldResult) -> None:
        """Write an entry atomically, so that concurrent runs can share the directory."""
        payload = _serialize_result(result)
        path = self._get_entry_path(key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomic(path, _compute_checksum(key, payload) + payload)
        except FileNotFoundError:
            # The directory may be deleted at any time, which loses only this entry.
            return
        except OSError as error:
            raise self._make_access_error(error) from None

    def _make_access_error(self, error: OSError) -> InputError:
        return InputError(
            "cache",
            f"{str(self._directory.parent)!r} is not a writable directory "
            f"({error.strerror or error}). Correct that, or choose another directory.",
        )

    def _get_entry_path(self, key: str) -> Path:
        return self._directory / key[:_KEY_PREFIX_LENGTH] / f"{key}.fit"


def _serialize_result(result: FoldResult) -> bytes:
    diagnostics = [result.n_separated, result.n_unseen, *result.separated_terms]
    buffer = io.BytesIO()
    np.save(buffer, result.values, allow_pickle=False)
    np.save(buffer, np.array(diagnostics, np.int64), allow_pickle=False)
    return buffer.getvalue()


def _deserialize_result(payload: bytes) -> FoldResult | None:
    """Return None if `payload` is not two pickle-free arrays."""
    buffer = io.BytesIO(payload)
    try:
        values = np.load(buffer, allow_pickle=False)
        diagnostics = np.load(buffer, allow_pickle=False)
    except ValueError:
        return None
    n_separated, n_unseen, *separated_terms = diagnostics.tolist()
    return FoldResult(values, n_separated, n_unseen, tuple(separated_terms))


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
