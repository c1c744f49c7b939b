"""Align the stacked copies that --imputation or --seed-column labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from imvpy._cli.column_roles import OUTCOME_KEY, ColumnRole, RoleKey
from imvpy._cli.columns import ColumnOrigin, ParsedColumns
from imvpy._cli.file_join import RowIds, check_same_ids, merge_columns
from imvpy._cli.option_names import format_option_name
from imvpy._cli.role_reader import RoleReader
from imvpy._io.table import Chunk
from imvpy._types import Array, Label
from imvpy._validation.errors import MAX_REPLICATES, InputError, check_limit, format_value
from imvpy._validation.imputations import is_imputation_column
from imvpy._validation.labels import factorize_labels

_IMPUTATION_KEY = RoleKey(ColumnRole.IMPUTATION)
_SEED_KEY = RoleKey(ColumnRole.SEED)
_FOLD_KEY = RoleKey(ColumnRole.FOLD)
_SAME_ROWS_REMEDY = "Give every copy the same rows."
_STATA_REMEDY = " In Stata, run: mi convert flong"


class _Copy(NamedTuple):
    """One copy's row indices in its file's chunk, and their ids if the file has any."""

    rows: Array
    ids: pd.Index | None


def align_copies(
    chunks: Sequence[Chunk], readers: Sequence[RoleReader], key: RoleKey
) -> tuple[list[Chunk], pd.Index]:
    """Sort each file by the copy column `key`, and each copy by the ids of the first.

    A file without that column is repeated for every copy. Return the chunks and each row's id,
    which without an id column is its row number.
    """
    stacked_indices = [index for index, reader in enumerate(readers) if key in reader.role_columns]
    copies_by_file = {
        index: _split_copies(chunks[index], readers[index], key) for index in stacked_indices
    }
    first_index = stacked_indices[0]
    first_chunk = chunks[first_index]
    first_reader = readers[first_index]
    first_copies = copies_by_file[first_index]
    first_label, first_copy = next(iter(first_copies.items()))
    if first_copy.ids is None:
        # The library checks the lengths and the outcomes of copies that are matched by position.
        rows = np.concatenate([copy.rows for copy in first_copies.values()])
        first_reader.copy_size = len([*first_copies.values()][-1].rows)
        chunk = first_chunk.take_rows(rows)
        return [chunk], chunk.frame.index

    remedy = _SAME_ROWS_REMEDY
    if first_reader.role_columns[key] == "_mi_m":
        remedy += _STATA_REMEDY
    aligned_chunks = []
    for index, (chunk, reader) in enumerate(zip(chunks, readers, strict=True)):
        copies = copies_by_file.get(index)
        if copies is None:
            only_copy = _Copy(np.arange(len(chunk.frame)), reader.read_ids(chunk))
            copies = dict.fromkeys(first_copies, only_copy)
        elif list(copies) != list(first_copies):
            raise InputError(
                chunk.format_location(reader.role_columns[key]),
                f"its values differ from those in {first_chunk.file}. Use the same in every file.",
            )
        row_orders = []
        for label, copy in copies.items():
            assert copy.ids is not None
            check_same_ids(
                _describe_ids(first_chunk, first_reader, key, first_label, first_copy),
                _describe_ids(chunk, reader, key, label, copy),
                remedy,
            )
            row_orders.append(copy.rows[copy.ids.get_indexer(first_copy.ids)])
        reader.copy_size = len(first_copy.ids)
        aligned_chunks.append(chunk.take_rows(np.concatenate(row_orders)))
    return aligned_chunks, pd.Index(np.tile(first_copy.ids, len(first_copies)))


def _describe_ids(
    chunk: Chunk, reader: RoleReader, key: RoleKey, label: Label, copy: _Copy
) -> RowIds:
    assert copy.ids is not None
    assert reader.id_column is not None
    name = chunk.file
    if key in reader.role_columns:
        name = f"{reader.role_columns[key]} = {format_value(label)} in {name}"
    origin = ColumnOrigin.from_chunk(chunk, reader.id_column).take_rows(copy.rows)
    return RowIds(copy.ids, origin, name)


def _split_copies(chunk: Chunk, reader: RoleReader, key: RoleKey) -> dict[Label, _Copy]:
    """Return each copy by its label, in ascending order."""
    column = reader.role_columns[key]
    location = chunk.format_location(column)
    factor = factorize_labels(reader.parse_column(chunk, key), column)
    if (factor.codes < 0).any():
        raise InputError(
            chunk.format_location(column, int(factor.codes.argmin())),
            "the value is missing. Fill it in or delete the row.",
        )
    factor = factor.sort_categories()
    labels = factor.categories.tolist()
    option_name = format_option_name(key.role.option_field)
    remedy = f"Give {option_name} the column that labels the copies, not the rows."
    check_limit(location, len(labels), MAX_REPLICATES, "values", remedy)
    if len(labels) == 1:
        raise InputError(
            location,
            f"its only value is {format_value(labels[0])}, so the variance among copies is "
            f"unknown. Stack at least two, or omit {option_name}.",
        )
    copies = {}
    for code, label in enumerate(labels):
        rows = np.flatnonzero(factor.codes == code)
        ids = reader.read_ids(chunk.take_rows(rows)) if reader.id_column else None
        copies[label] = _Copy(rows, ids)
    return copies


def drop_original_copy(
    chunks: list[Chunk], parsed: ParsedColumns, reader: RoleReader
) -> tuple[list[Chunk], ParsedColumns]:
    """Drop the incomplete data, which mice, Stata and SPSS label 0, from aligned copies.

    It is kept if the outcome was imputed. The library then needs it to tell imputed outcomes from
    misordered rows, and excludes it itself.
    """
    is_original = mark_original_rows(parsed)
    column = parsed.get_origin(_IMPUTATION_KEY).column
    if not is_imputation_column(column) or not is_original.any():
        return chunks, parsed
    reader.table.read_options.log_message(
        f"Left out the rows with {column} = 0, which are the data before imputation."
    )
    keys = [OUTCOME_KEY, *parsed.get_keys(ColumnRole.FOLLOW_UP)]
    is_missing = np.any([pd.isna(parsed.values[key]) for key in keys], axis=0)
    if is_missing[is_original].sum() > is_missing[reader.distinct_rows].sum():
        return chunks, parsed
    rows = np.flatnonzero(~is_original)
    return [chunk.take_rows(rows) for chunk in chunks], parsed.take_rows(rows)


def mark_original_rows(parsed: ParsedColumns) -> Array:
    """Return a mask of the rows whose --imputation label is 0, of shape ``(n_rows,)``."""
    if _IMPUTATION_KEY not in parsed.values:
        return np.zeros(len(parsed.values[OUTCOME_KEY]), bool)
    return np.asarray(np.asarray(parsed.values[_IMPUTATION_KEY]) == 0)


def merge_seeds(parsed: ParsedColumns, ids: pd.Index, reader: RoleReader) -> ParsedColumns:
    """Return one seed's role columns from aligned copies. Raise if another seed's differ."""
    n_rows = reader.copy_size
    assert n_rows is not None
    del parsed.values[_SEED_KEY]
    copies = [
        parsed.take_rows(slice(start, start + n_rows)) for start in range(0, len(ids), n_rows)
    ]
    # A seed may also determine the split into folds.
    for copy in copies[1:]:
        folds = copy.values.pop(_FOLD_KEY, None)
        if folds is not None and not pd.Index(folds).equals(pd.Index(copies[0].values[_FOLD_KEY])):
            reader.table.read_options.log_message(
                "The folds differ among the seeds. Results by fold use those of the first seed."
            )
    return merge_columns(copies, ids[:n_rows], {}, "Make the seeds agree.")
