"""Convert Arrow columns to pandas according to their types."""

import pandas as pd
lazy import pyarrow as pa

from imvpy._io.unsupported_types import make_placeholder_array

# The extension types whose storage has the same meaning as their values, and UUIDs.
_UUID_EXTENSION = "arrow.uuid"
_SUPPORTED_EXTENSIONS = {"arrow.bool8", "arrow.json", _UUID_EXTENSION}
# pyarrow gives an unregistered extension type its storage type, and puts its name under this key.
_EXTENSION_NAME_KEY = b"ARROW:extension:name"


def convert_to_frame(arrow_table: pa.Table | pa.RecordBatch) -> pd.DataFrame:
    """Convert `arrow_table`. Only the columns that are not supported scalars keep an Arrow dtype."""
    for index, field in enumerate(arrow_table.schema):
        column = arrow_table.column(index)
        extension_name = _get_extension_name(field)
        if extension_name == _UUID_EXTENSION:
            column = pa.array([value and str(value) for value in column.to_pylist()], pa.string())
        elif not _is_supported_field(field):
            missing_mask = column.is_null().to_numpy(zero_copy_only=False)
            column = make_placeholder_array(f"Arrow {extension_name or field.type}", missing_mask)
        else:
            continue
        arrow_table = arrow_table.set_column(index, field.name, column)
    return arrow_table.to_pandas(
        ignore_metadata=True, integer_object_nulls=True, types_mapper=_map_arrow_type
    )


def is_string_type(arrow_type: pa.DataType) -> bool:
    """Return whether `arrow_type` is text, which may be dictionary-encoded."""
    if pa.types.is_dictionary(arrow_type):
        return is_string_type(arrow_type.value_type)
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def _get_extension_name(field: pa.Field) -> str:
    """Return the name of the field's extension type, or "" if it has none."""
    if isinstance(field.type, pa.BaseExtensionType):
        return str(field.type.extension_name)
    return str((field.metadata or {}).get(_EXTENSION_NAME_KEY, b"").decode())


def _is_supported_field(field: pa.Field) -> bool:
    extension_name = _get_extension_name(field)
    if extension_name:
        return extension_name in _SUPPORTED_EXTENSIONS
    return _is_scalar_type(field.type) or _is_container_type(field.type)


def _is_scalar_type(arrow_type: pa.DataType) -> bool:
    if pa.types.is_dictionary(arrow_type):
        return _is_scalar_type(arrow_type.value_type)
    predicates = (
        pa.types.is_null,
        pa.types.is_boolean,
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_decimal,
        pa.types.is_date,
        pa.types.is_time,
        pa.types.is_timestamp,
        pa.types.is_duration,
        is_string_type,
    )
    return any(predicate(arrow_type) for predicate in predicates)


def _is_container_type(arrow_type: pa.DataType) -> bool:
    """Return whether the cells are lists or structs, which may be vectors, or else bytes."""
    predicates = (
        pa.types.is_list,
        pa.types.is_large_list,
        pa.types.is_fixed_size_list,
        pa.types.is_list_view,
        pa.types.is_large_list_view,
        pa.types.is_struct,
        pa.types.is_binary,
        pa.types.is_large_binary,
    )
    return any(predicate(arrow_type) for predicate in predicates)


def _map_arrow_type(arrow_type: pa.DataType) -> pd.ArrowDtype | None:
    return pd.ArrowDtype(arrow_type) if _is_container_type(arrow_type) else None
