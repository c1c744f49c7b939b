"""Undo the escaping of spreadsheet formulas, so that the CSV files that imvpy writes read back."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from imvpy._cli.columns import ColumnValues
from imvpy._io.table import FileTable, RawChunk
from imvpy._reporting.formatting import unescape_formula
from imvpy._validation.labels import make_label_index


def unescape_labels(values: ColumnValues) -> ColumnValues:
    """Return `values` with each label unescaped. Labels that become equal are merged."""
    if not isinstance(values, pd.Categorical) or values.categories.dtype.kind != "O":
        return values
    escaped_labels = values.categories.tolist()
    labels = list(map(unescape_formula, escaped_labels))
    if labels == escaped_labels:
        return values
    new_codes, categories = make_label_index(labels).factorize()
    # A missing value has the code -1, which selects the appended element.
    codes = np.append(new_codes, -1)[values.codes]
    return pd.Categorical.from_codes(codes, categories, ordered=values.ordered)


def unescape_header(table: FileTable) -> FileTable:
    """Return `table` with each column name unescaped, unless another column has that name."""
    new_names = {
        column: unescape_formula(column)
        for column in table.columns
        if unescape_formula(column) not in table.columns
    }
    if not new_names:
        return table
    old_names = {new_name: column for column, new_name in new_names.items()}

    def restore_names(columns: Collection[str]) -> list[str]:
        return [old_names.get(column, column) for column in columns]

    def read_raw_chunks(
        text_columns: Collection[str], requested_columns: Collection[str] | None
    ) -> Iterator[RawChunk]:
        if requested_columns is not None:
            requested_columns = restore_names(requested_columns)
        for raw_chunk in table.read_raw_chunks(restore_names(text_columns), requested_columns):
            yield raw_chunk._replace(frame=raw_chunk.frame.rename(columns=new_names))

    columns = [new_names.get(column, column) for column in table.columns]
    return replace(table, columns=columns, read_raw_chunks=read_raw_chunks)
