"""Content hashes of data and parameters, which are identical in every process.

Code is hashed only by its name and its library's version. A change to a user's code is detected
by refitting the model.
"""

import hashlib
import sys
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType

import numpy as np
lazy import pandas as pd

from imvpy._model_selection.introspection import (
    get_library_name,
    is_estimator,
    is_splitter,
    iter_nested_params,
)
from imvpy._types import Array
from imvpy._validation.arrays import get_column_names, is_library_instance, is_table, to_array

# Types whose repr determines their value.
_PRIMITIVE_TYPES = (
    str,
    bytes,
    int,
    float,
    complex,
    bool,
    type(None),
    type(Ellipsis),
    range,
    np.generic,
)
# The behaviour of these libraries' estimators is determined by their parameters and versions.
_TRUSTED_LIBRARIES = ("sklearn", "imblearn", "lightgbm", "xgboost", "catboost", "imvpy")
_PICKLE_PROTOCOL = 4


def contains_user_code(model: object) -> bool:
    """Return whether `model` depends on code or files that can change without its fingerprint."""
    return not all(map(_is_determined_by_fingerprint, iter_nested_params(model)))


def _is_determined_by_fingerprint(component: object) -> bool:
    """Check one component of a model, without the components that it contains."""
    if is_estimator(component) or is_splitter(component):
        params: dict[str, object] = getattr(component, "get_params", dict)()
        reads_files = any("file" in name for name in params)
        is_frozen = "Frozen" in type(component).__name__
        is_trusted = get_library_name(component) in _TRUSTED_LIBRARIES
        return is_trusted and not reads_files and not is_frozen
    if isinstance(component, np.ndarray):
        return not component.dtype.hasobject
    if isinstance(component, type):
        return issubclass(component, _PRIMITIVE_TYPES)
    if isinstance(component, str):
        # A text vectorizer with input="filename" reads files.
        return component != "filename"
    return isinstance(component, (*_PRIMITIVE_TYPES, list, tuple, dict, slice, np.ufunc))


def compute_fingerprint(value: object) -> str:
    """Return the hexadecimal SHA-256 digest of the content of `value`."""
    hasher = _ContentHasher()
    hasher.add_value(value)
    return hasher.digest.hexdigest()


class _ContentHasher:
    """Hashes an object graph, which may have cycles, in depth-first order."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self._ancestor_ids: list[int] = []

    def add_value(self, value: object) -> None:
        self._add_text(f"<{type(value).__name__}>")
        if isinstance(value, _PRIMITIVE_TYPES):
            self._add_text(ascii(value))
        elif type(value) is np.ndarray:
            self._add_array(value)
        elif id(value) in self._ancestor_ids:
            # A cycle is hashed as the depth of the ancestor to which it returns.
            self._add_text(f"again {self._ancestor_ids.index(id(value))}")
        else:
            self._ancestor_ids.append(id(value))
            for child in _get_children(value):
                self.add_value(child)
            self._ancestor_ids.pop()
            self._add_text("</>")

    def _add_array(self, array: Array) -> None:
        self._add_text(f"{array.dtype}{array.shape}")
        if not array.dtype.hasobject:
            self.digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            return
        element_types = set(map(type, array.flat))
        if all(issubclass(element_type, _PRIMITIVE_TYPES) for element_type in element_types):
            self._add_text(ascii(array.tolist()))
        else:
            self.add_value(array.tolist())

    def _add_text(self, text: str) -> None:
        self.digest.update(text.encode())


def _get_children(value: object) -> Sequence[object]:
    if isinstance(value, list | tuple):
        return value
    return [_reduce_object(value)]


def _reduce_object(value: object) -> object:
    """Return simpler objects that determine the content of `value`."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(compute_fingerprint, value))
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        library = sys.modules.get((value.__module__ or "").partition(".")[0])
        return value.__module__, value.__qualname__, str(getattr(library, "__version__", ""))
    if is_table(value):
        return _reduce_table(value)
    if any(is_library_instance(value, library, "Series") for library in ("pandas", "polars")):
        return _reduce_series(value)
    return _reduce_by_pickle_protocol(value)


def _reduce_table(table: pd.DataFrame) -> object:
    """Reduce a pandas, Polars or Arrow table to its type and its named columns."""
    return type(table), [(name, table[name]) for name in get_column_names(table)]


def _reduce_series(series: pd.Series) -> object:
    """Reduce a pandas or Polars series to its dtype, categories, index and values."""
    categories = getattr(series.dtype, "categories", None)
    if categories is not None:
        categories = to_array(categories, "X")
    index = getattr(series, "index", None)
    if index is not None:
        index = to_array(index, "X")
    is_ordered = getattr(series.dtype, "ordered", None)
    return str(series.dtype), is_ordered, [categories, index], to_array(series, "X")


def _reduce_by_pickle_protocol(value: object) -> object:
    try:
        reduced = value.__reduce_ex__(_PICKLE_PROTOCOL)
    except TypeError:
        # Unpicklable objects, such as locks and open files, occur only in a user's code.
        return type(value)
    if isinstance(reduced, str):
        return reduced
    # The constructor, its arguments and the state; then iterators of list items and dict items.
    item_lists = [list(items or ()) for items in reduced[3:5]]
    return [*reduced[:3], *item_lists]
