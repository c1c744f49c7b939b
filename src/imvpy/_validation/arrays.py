"""Conversion of lists, arrays, tensors and tables to NumPy, and checks of shape and alignment.

Third-party types are detected through `sys.modules`, so detection never imports their library.
Throughout, `argument` is the name by which error messages refer to the input.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Final, TypeGuard
lazy from decimal import Decimal

import numpy as np
lazy import narwhals as nw
lazy import pandas as pd

from imvpy._types import Array, Label
from imvpy._validation.errors import InputError, format_value, make_unknown_name_error

# NumPy's dtype kinds for booleans, integers and floats, and for fixed-width strings.
NUMERIC_KINDS: Final = "biuf"
_STRING_KINDS: Final = "US"

# Packages whose containers are converted without narwhals.
_NATIVE_PACKAGES: Final = frozenset({"builtins", "numpy", "pandas", "torch", "scipy"})
_FLOAT32_BYTES: Final = 4

_SECONDS_PER_DAY = 86_400
# From this magnitude, distinct integers can round to the same float64.
FLOAT_INTEGER_LIMIT: Final = 2**53


def is_library_instance(value: object, module_name: str, *class_names: str) -> TypeGuard[Any]:
    """Return whether `value` is an instance of one of the named classes of an imported module."""
    module = sys.modules.get(module_name)
    # A class may be undefined while another thread is still importing the module.
    return any(isinstance(value, getattr(module, name, ())) for name in class_names)


def wrap_narwhals(value: Any) -> nw.DataFrame[Any] | nw.Series[Any] | None:
    """Wrap a Polars, Arrow or similar table or column in narwhals. Return None for other types."""
    if type(value).__module__.partition(".")[0] in _NATIVE_PACKAGES:
        return None
    if is_library_instance(value, "pyarrow", "Array"):
        value = sys.modules["pyarrow"].chunked_array([value])
    if is_library_instance(value, "pyarrow", "RecordBatch"):
        value = sys.modules["pyarrow"].table(value)
    if is_library_instance(value, "pyarrow", "ChunkedArray") and hasattr(value.type, "ordered"):
        # Decode a dictionary array, since Arrow's conversion reads its nulls as its first value.
        value = value.cast(value.type.value_type)
    wrapped = nw.from_native(value, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.DataFrame | nw.Series):
        return wrapped
    return None


def is_table(value: object) -> bool:
    """Return whether `value` is an in-memory table."""
    if is_library_instance(value, "pandas", "DataFrame"):
        return True
    return hasattr(wrap_narwhals(value), "columns")


def is_column_name(value: object) -> bool:
    """Return whether `value` could be a column's name, as opposed to its values."""
    return isinstance(value, str | int | np.integer | tuple)


def describe_column(column_name: object) -> str:
    """Return the name by which error messages refer to a table's column."""
    return f"column {format_value(column_name)}"


def get_column_names(table: object, argument: str = "data") -> list[Any]:
    """Return the column names of a table, or the keys of a mapping of columns."""
    if isinstance(table, Mapping):
        return list(table)
    if is_library_instance(table, "pandas", "DataFrame"):
        return list(table.columns.tolist())
    wrapped = wrap_narwhals(table)
    if wrapped is not None and isinstance(wrapped, nw.DataFrame):
        return list(wrapped.columns)

    remedy = "Convert it to one."
    if hasattr(table, "collect"):
        remedy = "Call .collect() on it."
    raise InputError(
        argument, f"expected a pandas, Polars or Arrow table, not {type(table).__name__}. {remedy}"
    )


def get_column(table: Any, column_name: object, argument: str) -> Any:
    """Return the column `column_name`, which must occur exactly once in `table`."""
    column_names = get_column_names(table)
    if not is_column_name(column_name):
        raise InputError(argument, f"expected a column name, not {type(column_name).__name__}.")
    if column_name not in column_names:
        raise make_unknown_name_error(argument, column_name, "column", column_names)
    if column_names.count(column_name) > 1:
        raise InputError(
            argument, f"several columns are named {format_value(column_name)}. Rename all but one."
        )
    return table[column_name]


def to_array(value: object, argument: str) -> Array:
    """Convert `value` to an array, sharing memory if possible. Missing values are NaN or None."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray):
        return _convert_masked_array(value)
    if is_library_instance(value, "pandas", "Series", "Index"):
        return _convert_pandas_column(value)
    if is_library_instance(value, "torch", "Tensor"):
        return _convert_tensor(value)
    if is_table(value):
        return _convert_table(value, argument)
    if isinstance(value, list | tuple):
        return _convert_sequence(value, argument)
    column = wrap_narwhals(value)
    if column is None:
        return np.asarray(value)
    return np.asarray(column.to_numpy())


def _convert_masked_array(array: np.ma.MaskedArray) -> Array:
    if not np.ma.is_masked(array):
        return np.asarray(array)
    dtype = float if array.dtype.kind in NUMERIC_KINDS else object
    return np.asarray(np.ma.filled(array.astype(dtype), np.nan))


def _convert_pandas_column(column: pd.Series | pd.Index) -> Array:
    is_extension_dtype = not isinstance(column.dtype, np.dtype)
    if is_extension_dtype and column.dtype.kind in NUMERIC_KINDS and column.hasnans:
        return np.asarray(column.to_numpy(np.float64, na_value=np.nan))
    return np.asarray(column.to_numpy())


def _convert_tensor(tensor: Any) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.element_size() < _FLOAT32_BYTES:
        # NumPy has no bfloat16 or float8.
        tensor = tensor.float()
    return np.asarray(tensor.numpy())


def _convert_table(table: object, argument: str) -> Array:
    if is_library_instance(table, "pandas", "DataFrame"):
        array = table.to_numpy()
        if array.dtype != object:
            return np.asarray(array)
    columns = [
        to_array(get_column(table, column_name, argument), argument)
        for column_name in get_column_names(table)
    ]
    return np.array(columns).T


def _convert_sequence(values: Sequence[object], argument: str) -> Array:
    dtype = None
    if values and is_library_instance(values[0], "torch", "Tensor"):
        values = [to_array(tensor, argument) for tensor in values]
    elif values and isinstance(values[0], str):
        dtype = object
    try:
        array = np.asarray(values, dtype)
    except ValueError:
        raise InputError(
            argument, "its rows differ in length. Give every row the same shape."
        ) from None
    if array.dtype.kind in _STRING_KINDS:
        # In a list with strings, NumPy would also convert the numbers and NaNs to strings.
        return np.asarray(values, object)
    return array


def to_numbers(value: object, argument: str) -> Array:
    """Convert `value` to a numeric array in which missing values are NaN."""
    array = to_array(value, argument)
    if array.dtype.kind in NUMERIC_KINDS:
        return array
    return _convert_objects_to_float(array, argument)


def _convert_objects_to_float(array: Array, argument: str) -> Array:
    """Convert a non-numeric array to float64 of the same shape, or raise for a non-number."""
    entries = np.where(pd.isna(array), np.nan, array.astype(object)).ravel()
    numeric_types = (Real, Decimal, np.bool_)
    entry_types = set(map(type, entries))
    if all(issubclass(entry_type, numeric_types) for entry_type in entry_types):
        return entries.astype(np.float64).reshape(array.shape)

    flat_index = next(
        index for index, entry in enumerate(entries) if not isinstance(entry, numeric_types)
    )
    row = None
    if array.ndim:
        row = flat_index * len(array) // array.size
    raise InputError(
        argument,
        f"{format_value(entries[flat_index])} is not a number. Convert the values to numbers.",
        row,
    )


def has_large_integers(column: pd.Series | pd.Index) -> bool:
    """Return whether `column` holds integers that float64 could merge."""
    if pd.api.types.infer_dtype(column, skipna=True) not in ("integer", "integer-na"):
        return False
    integers = column.dropna()
    if integers.empty:
        return False
    return max(int(integers.max()), -int(integers.min())) >= FLOAT_INTEGER_LIMIT


def promote_scalar(outcome: object) -> Any:
    """Convert a scalar outcome to shape (1,). Return a string or a non-scalar unchanged."""
    is_scalar = isinstance(outcome, int | float) or getattr(outcome, "ndim", None) == 0
    if is_scalar and not isinstance(outcome, str):
        return to_array(outcome, "y").reshape(1)
    return outcome


def to_vector(array: Array, argument: str) -> Array:
    """Return an array of shape (n_rows,) or (n_rows, 1) with shape (n_rows,)."""
    if array.ndim == 1:
        return array
    if array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim == 0:
        problem = f"expected one value per row, not the scalar {format_value(array)}."
        if array.dtype.kind in _STRING_KINDS:
            problem += " To use column names, pass the table as data=."
        raise InputError(argument, problem)
    raise InputError(
        argument, f"expected one value per row, not shape {array.shape}. Pass one column."
    )


def check_length(argument: str, length: int, outcome_name: str, n_rows: int) -> None:
    """Raise if `length` differs from the outcome's row count, `n_rows`."""
    if length != n_rows:
        raise InputError(
            argument,
            f"its length is {length:,}, but {outcome_name} has {n_rows:,} rows. "
            "Pass the same rows.",
        )


def check_not_empty(argument: str, n_rows: int) -> None:
    """Raise if the input has no rows."""
    if not n_rows:
        raise InputError(
            argument, "it is empty, so there are no rows to score. Pass at least one row."
        )


def check_alignment(inputs: Iterable[tuple[str, object]]) -> None:
    """Raise if two pandas objects among the (argument, value) pairs have conflicting indexes."""
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return
    distinct_indexes: list[tuple[str, pd.Index]] = []
    for argument, value in inputs:
        if type(value) is np.ndarray or not isinstance(value, (pandas.Series, pandas.DataFrame)):
            continue
        index = value.index
        if any(index.equals(other_index) for _, other_index in distinct_indexes):
            continue
        for other_argument, other_index in distinct_indexes:
            _check_index_pair(argument, index, other_argument, other_index)
        distinct_indexes.append((argument, index))


def _check_index_pair(
    argument: str, index: pd.Index, other_argument: str, other_index: pd.Index
) -> None:
    """Raise for two unequal indexes of one length, unless one is a reset of the other."""
    if len(index) != len(other_index):
        return
    if _is_reset_index(other_index, index) or _is_reset_index(index, other_index):
        return
    row = _find_first_mismatch(index, other_index)
    raise InputError(
        argument,
        f"its index has {format_value(index[row])} where that of {other_argument} has "
        f"{format_value(other_index[row])}, so the rows are not aligned. Put them in one order "
        "with .reindex(), or pass .to_numpy() to pair them by position.",
        row,
    )


def _is_reset_index(index: pd.Index, original_index: pd.Index) -> bool:
    """Return whether `index` is 0..n-1 and `original_index` is not a permutation of it."""
    default_index = pd.RangeIndex(len(index))
    if not index.equals(default_index):
        return False
    return not (original_index.is_unique and original_index.isin(default_index).all())


def _find_first_mismatch(labels: Iterable[Label], other_labels: Iterable[Label]) -> int:
    """Return the first row whose two labels are formatted differently, or 0 if there is none."""
    for row, (label, other_label) in enumerate(zip(labels, other_labels, strict=True)):
        if format_value(label) != format_value(other_label):
            return row
    return 0


def convert_to_days(timestamps: pd.Series) -> Array:
    """Return the days since the minimum of `timestamps`, with NaN for missing values."""
    elapsed = timestamps - timestamps.min()
    return np.asarray(elapsed.dt.total_seconds() / _SECONDS_PER_DAY, np.float64)
