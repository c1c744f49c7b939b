"""Represent a column whose type has no conversion, so that it is an error only if it is used."""

import numpy as np
import pandas as pd
lazy import pyarrow as pa

from imvpy._io.table import Chunk
from imvpy._types import Array
from imvpy._validation.errors import InputError

# A placeholder is a struct, which no parser accepts. Its field is named with this and the type.
_PLACEHOLDER_PREFIX = "unsupported type: "


def make_placeholder_array(type_name: str, missing_mask: Array) -> pa.Array:
    """Make the substitute for a column of `type_name`. `missing_mask` has shape (n_rows,)."""
    return pa.StructArray.from_arrays(
        [pa.nulls(len(missing_mask))],
        names=[_PLACEHOLDER_PREFIX + type_name],
        mask=pa.array(missing_mask),
    )


def make_placeholder_column(type_name: str, row_count: int) -> pd.Series:
    """Make a placeholder with no missing cells, as a pandas column."""
    placeholder = make_placeholder_array(type_name, np.zeros(row_count, bool))
    return pd.Series(pd.arrays.ArrowExtensionArray(placeholder))


def make_nested_column_error(chunk: Chunk, column: str) -> InputError:
    """Make the error for a column of lists, structs, bytes or placeholders."""
    arrow_type = chunk.frame[column].dtype.pyarrow_dtype
    field_name = arrow_type.field(0).name if arrow_type.num_fields else ""
    if field_name.startswith(_PLACEHOLDER_PREFIX):
        problem = (
            f"its type, {field_name.removeprefix(_PLACEHOLDER_PREFIX)}, is not supported. "
            "Convert it to columns of numbers, text or dates, and save the file again."
        )
    else:
        problem = (
            f"its cells are lists, records or bytes ({arrow_type}), not scalars. "
            "Split it into scalar columns."
        )
    return InputError(chunk.format_location(column), problem)
