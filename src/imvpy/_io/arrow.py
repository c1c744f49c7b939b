"""Read Parquet and Feather with pyarrow, and convert Arrow's vector columns."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.compute as pc
lazy import pyarrow.dataset as ds
lazy import pyarrow.parquet as pq

from imvpy._io.arrow_types import convert_to_frame, is_string_type
from imvpy._io.header import make_column_names
from imvpy._io.table import Chunk, FileTable, RawChunk, ReadOptions, is_nested_column, number_rows
from imvpy._types import Array
from imvpy._validation.errors import (
    MAX_CLASSES,
    InputError,
    import_optional,
    make_unknown_name_error,
)

# The rows in a batch of up to `_MIN_SIZING_COLUMNS` columns. Wider batches have fewer rows.
_PARQUET_BATCH_ROWS = 1 << 18
_MIN_SIZING_COLUMNS = 8
_MIN_BATCH_ROWS = 1000
_PARQUET_BUFFER_BYTES = 1 << 20
# Glob patterns that identify table formats which keep superseded files beside the current ones.
_VERSIONED_FORMATS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "*.metadata.json": "Iceberg"}
_SPARK_VECTOR_FIELDS = {"size", "indices", "values"}


def open_feather(path: Path, name: str, options: ReadOptions) -> FileTable:
    """Load a Feather (Arrow IPC) file."""
    feather = import_optional("pyarrow.feather", "files", name)
    arrow_table = feather.read_table(path, memory_map=False)
    index_columns = _get_index_columns(arrow_table.schema)
    frame = convert_to_frame(arrow_table)
    return FileTable.from_frame(name, frame, options, index_columns=index_columns)


def open_parquet(path: Path, name: str, options: ReadOptions) -> FileTable:
    """Open a Parquet file, or a directory of them. The first file determines the columns."""
    import_optional("pyarrow.parquet", "files", name)
    if path.is_dir():
        fragments = _list_fragments(path, name)
    else:
        fragments = [_ParquetFragment(path, name, partition_values={})]
    with fragments[0].path.open("rb") as file:
        schema = pq.read_schema(file)

    partition_keys = [key for key in fragments[0].partition_values if key not in schema.names]
    field_names = [*schema.names, *partition_keys]
    column_by_field = dict(zip(field_names, make_column_names(field_names), strict=True))
    reader = _ParquetReader(fragments, column_by_field)
    return FileTable(
        name,
        list(column_by_field.values()),
        options,
        reader.read_chunks,
        index_columns=_get_index_columns(schema),
        read_omitted_strings=reader.read_omitted_strings,
    )


class _ParquetFragment(NamedTuple):
    """One file of a Parquet dataset."""

    path: Path
    # The path as it appears in messages.
    name: str
    # The key=value pairs in the names of its directories below the dataset's root.
    partition_values: Mapping[str, str | None]


@dataclass(frozen=True)
class _ParquetReader:
    """Streams the requested columns of each fragment, with partition keys as constant columns."""

    fragments: list[_ParquetFragment]
    # The table's column name for each stored field and partition key.
    column_by_field: dict[str, str]

    def read_chunks(
        self, text_columns: Collection[str], requested_columns: Collection[str] | None
    ) -> Iterator[RawChunk]:
        """Implement `ChunkReader`. Parquet stores types, so `text_columns` has no effect."""
        fields = [
            field
            for field, column in self.column_by_field.items()
            if requested_columns is None or column in requested_columns
        ]
        for fragment_index, fragment in enumerate(self.fragments):
            for frame, fragment_progress in _read_fragment(fragment, fields):
                progress = (fragment_index + fragment_progress) / len(self.fragments)
                yield RawChunk(fragment.name, frame.rename(columns=self.column_by_field), progress)

    def read_omitted_strings(self, chunk: Chunk) -> pd.DataFrame:
        """Read the string columns that `chunk` lacks, from only the row groups of its rows."""
        fragment = next(fragment for fragment in self.fragments if fragment.name == chunk.file)
        omitted_fields = {
            field for field, column in self.column_by_field.items() if column not in chunk.frame
        }
        with _open_fragment(fragment) as file:
            schema = file.schema_arrow
            string_fields = [
                field.name
                for field in schema
                if field.name in omitted_fields and is_string_type(field.type)
            ]
            frame = pd.DataFrame(index=chunk.frame.index)
            if string_fields:
                frame = _read_rows(file, string_fields, chunk.frame.index.to_numpy() - 1)
        for key, value in fragment.partition_values.items():
            if key in omitted_fields and key not in schema.names:
                frame[key] = value
        return frame.set_axis(chunk.frame.index).rename(columns=self.column_by_field)


def _open_fragment(fragment: _ParquetFragment) -> pq.ParquetFile:
    return pq.ParquetFile(
        fragment.path,
        # Without a buffer, pyarrow reads an entire row group at once.
        pre_buffer=False,
        buffer_size=_PARQUET_BUFFER_BYTES,
        # The default, nanoseconds, silently overflows outside the years 1677 to 2262.
        coerce_int96_timestamp_unit="us",
    )


def _compute_batch_size(field_count: int) -> int:
    batch_cells = _PARQUET_BATCH_ROWS * _MIN_SIZING_COLUMNS
    return max(_MIN_BATCH_ROWS, batch_cells // max(_MIN_SIZING_COLUMNS, field_count))


def _read_rows(file: pq.ParquetFile, fields: list[str], row_indices: Array) -> pd.DataFrame:
    """Read `fields` at the zero-based, ascending `row_indices`, of shape (n_selected_rows,)."""
    group_sizes = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
    group_starts = np.cumsum([0, *group_sizes])
    first_group, last_group = np.searchsorted(group_starts, row_indices[[0, -1]], "right") - 1
    row_groups = list(range(first_group, last_group + 1))

    frames = []
    offsets = row_indices - group_starts[first_group]
    for batch in file.iter_batches(_compute_batch_size(len(fields)), row_groups, fields):
        batch_offsets = offsets[(offsets >= 0) & (offsets < len(batch))]
        frames += [convert_to_frame(batch.slice(offset, 1)) for offset in batch_offsets]
        offsets = offsets - len(batch)
    return pd.concat(frames)


def _read_fragment(
    fragment: _ParquetFragment, fields: list[str]
) -> Iterator[tuple[pd.DataFrame, float]]:
    """Yield each batch of `fields`, with the fraction of the fragment's rows read so far."""
    batch_size = _compute_batch_size(len(fields))
    with _open_fragment(fragment) as file:
        schema_names = file.schema_arrow.names
        stored_fields = [field for field in fields if field in schema_names]
        partition_keys = [field for field in fields if field not in schema_names]
        for key in partition_keys:
            if key not in fragment.partition_values:
                raise make_unknown_name_error(fragment.name, key, "column", schema_names)

        row_count = 0
        for batch in file.iter_batches(batch_size, columns=stored_fields):
            frame = number_rows(convert_to_frame(batch), row_count + 1)
            row_count += len(batch)
            for key in partition_keys:
                frame[key] = pd.Series(fragment.partition_values[key], frame.index, dtype=object)
            yield frame, row_count / file.metadata.num_rows


def _list_fragments(directory: Path, name: str) -> list[_ParquetFragment]:
    """List the data files under `directory` in sorted order, with their partition values."""
    _check_not_versioned(directory, name)
    # pyarrow's file discovery follows links to directories, and would read their rows twice.
    relative_paths = []
    for path in sorted(directory.rglob("*")):
        relative_path = path.relative_to(directory)
        is_metadata = any(segment.startswith(("_", ".")) for segment in relative_path.parts)
        if path.is_file() and not is_metadata:
            relative_paths.append(relative_path)
    if not relative_paths:
        raise InputError(name, "the directory contains no Parquet files. Pass a file instead.")

    partitioning = _make_hive_partitioning(relative_paths[0])
    fragments = []
    for relative_path in relative_paths:
        partition_values = ds.get_partition_keys(partitioning.parse(relative_path.as_posix()))
        # Keep the order of the directories, which becomes the order of the columns.
        keys = [key for key in partitioning.schema.names if key in partition_values]
        fragments.append(
            _ParquetFragment(
                path=directory / relative_path,
                name=str(Path(name, relative_path)),
                partition_values={key: partition_values[key] for key in keys},
            )
        )
    return fragments


def _check_not_versioned(directory: Path, name: str) -> None:
    for pattern, format_name in _VERSIONED_FORMATS.items():
        if any(directory.rglob(pattern)):
            raise InputError(
                name,
                f"it is a {format_name} table, whose directory also contains superseded rows. "
                "Export its current version as Parquet.",
            )


def _make_hive_partitioning(relative_path: Path) -> ds.Partitioning:
    """Make a partitioning with a string field for each key=value directory in `relative_path`.

    pyarrow's schema inference would read 007 as 7, and fails for a key that is always null.
    """
    segments = [segment for segment in relative_path.parent.parts if "=" in segment]
    key_types = {unquote(segment.partition("=")[0]): pa.string() for segment in segments}
    return ds.HivePartitioning(pa.schema(key_types))


def _get_index_columns(schema: pa.Schema) -> list[str]:
    """Return the columns that store a pandas index. A RangeIndex is metadata, not a column."""
    descriptors = (schema.pandas_metadata or {}).get("index_columns", ())
    return [descriptor for descriptor in descriptors if isinstance(descriptor, str)]


def read_vectors(chunk: Chunk, column: str) -> Array | None:
    """Convert lists of floats, or Spark ML vectors, to an array of shape (n_rows, vector_size).

    A null vector becomes a row of NaN. Return None for a column of any other type, or if the
    sizes differ or exceed `MAX_CLASSES`.
    """
    cells = chunk.frame[column]
    if not is_nested_column(cells):
        return None
    arrow_array = cells.array.__arrow_array__().combine_chunks()
    is_spark_vector = _is_spark_vector_type(arrow_array.type)
    value_lists = arrow_array
    if is_spark_vector:
        value_lists = pc.struct_field(arrow_array, "values")
    if not pa.types.is_floating(getattr(value_lists.type, "value_type", pa.null())):
        return None

    # A sparse vector declares its size, and the index of each stored value.
    stored_counts = value_lists.value_lengths().fill_null(0).to_numpy()
    declared_sizes = np.zeros_like(stored_counts)
    if is_spark_vector:
        declared_sizes = pc.struct_field(arrow_array, "size").fill_null(0).to_numpy()
    sizes = np.where(declared_sizes, declared_sizes, stored_counts)
    is_present = np.asarray(cells.notna())
    vector_size = int(sizes.max())
    if vector_size > MAX_CLASSES or (sizes[is_present] != vector_size).any():
        return None

    # The coordinates of each stored value, both of shape (n_stored_values,).
    row_indices = np.repeat(np.arange(len(cells)), stored_counts)
    row_offsets = stored_counts.cumsum() - stored_counts
    entry_indices = np.arange(len(row_indices)) - np.repeat(row_offsets, stored_counts)
    if is_spark_vector:
        sparse_indices = pc.struct_field(arrow_array, "indices").flatten().to_numpy()
        entry_indices[declared_sizes[row_indices] > 0] = sparse_indices

    vectors = np.where(is_present[:, None], np.zeros(vector_size), np.nan)
    vectors[row_indices, entry_indices] = value_lists.flatten().to_numpy(zero_copy_only=False)
    return vectors


def _is_spark_vector_type(arrow_type: pa.DataType) -> bool:
    if not pa.types.is_struct(arrow_type):
        return False
    return _SPARK_VECTOR_FIELDS.issubset(field.name for field in arrow_type)
