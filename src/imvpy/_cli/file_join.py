"""Join several files on their --id column."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from imvpy._cli.column_roles import ColumnRole, ValueType
from imvpy._cli.columns import ColumnOrigin, ColumnValues, ParsedColumns
from imvpy._cli.role_reader import RoleReader
from imvpy._io.table import Chunk
from imvpy._types import Array, Label
from imvpy._validation.errors import InputError, format_list, format_value
from imvpy._validation.labels import parse_truth_value

# Stata's default float type stores seven significant digits.
_RELATIVE_TOLERANCE = 1e-6
_MAX_LISTED_IDS = 5


class RowIds(NamedTuple):
    """The unique ids of a set of rows, their origin, and the name that errors give the set."""

    ids: pd.Index
    origin: ColumnOrigin
    name: str


def check_same_ids(first: RowIds, second: RowIds, remedy: str) -> None:
    """Raise `InputError` at the first row whose id the other set lacks."""
    for source, target in ((first, second), (second, first)):
        is_unmatched = target.ids.get_indexer(source.ids) < 0
        if is_unmatched.any():
            unmatched_ids = format_list(source.ids[is_unmatched], _MAX_LISTED_IDS)
            raise InputError(
                source.origin.format_location(int(is_unmatched.argmax())),
                f"unmatched ids, which {target.name} lacks: {unmatched_ids}. {remedy}",
            )


def align_rows(
    chunks: Sequence[Chunk], readers: Sequence[RoleReader]
) -> tuple[list[Chunk], pd.Index]:
    """Reorder each file's rows to match the first file's. Return the chunks and their shared ids.

    `chunks` holds all rows of each file. Raise `InputError` unless every file has the same ids.
    """
    file_ids = [
        RowIds(reader.read_ids(chunk), ColumnOrigin.from_chunk(chunk, reader.id_column), chunk.file)
        for reader, chunk in zip(readers, chunks, strict=True)
    ]
    first = file_ids[0]
    for other in file_ids[1:]:
        check_same_ids(first, other, "Give every file the same rows.")
    aligned_chunks = [
        chunk.take_rows(other.ids.get_indexer(first.ids))
        for chunk, other in zip(chunks, file_ids, strict=True)
    ]
    return aligned_chunks, first.ids


def merge_columns(
    parsed_files: Sequence[ParsedColumns],
    ids: pd.Index,
    value_labels: Mapping[Label, Label],
    remedy: str = "Make the files agree.",
) -> ParsedColumns:
    """Take each role from the first file that has it. Raise `InputError` if another file differs.

    The files' rows are aligned with `ids`. `value_labels` are the outcome's, by code.
    """
    merged = ParsedColumns()
    for parsed in parsed_files:
        for key, values in parsed.values.items():
            if key not in merged.values:
                merged.add_column(key, values, parsed.get_origin(key))
                continue
            first_values = merged.values[key]
            is_conflict = _mark_conflicts(key.role, first_values, values, value_labels)
            if is_conflict.any():
                row_index = int(is_conflict.argmax())
                first_location = merged.get_origin(key).format_location(row_index)
                raise InputError(
                    parsed.get_origin(key).format_location(row_index),
                    f"conflicting {key.role.option_field} values: "
                    f"{format_value(values[row_index])} here, but "
                    f"{format_value(first_values[row_index])} in {first_location}. They differ for "
                    f"the ids {format_list(ids[is_conflict], _MAX_LISTED_IDS)}. {remedy}",
                )
    return merged


def _mark_conflicts(
    role: ColumnRole, first: ColumnValues, second: ColumnValues, value_labels: Mapping[Label, Label]
) -> Array:
    """Return a mask of the rows in which two files' columns, of shape ``(n_rows,)``, differ."""
    if role.value_type is ValueType.NUMBERS:
        return ~np.isclose(first, second, rtol=_RELATIVE_TOLERANCE, atol=0, equal_nan=True)
    is_conflict: Array = _normalize_labels(first, {}) != _normalize_labels(second, {})
    if role is ColumnRole.OUTCOME and is_conflict.any():
        # One file may hold the codes and the other their value labels.
        is_label_conflict: Array = _normalize_labels(first, value_labels) != _normalize_labels(
            second, value_labels
        )
        if np.count_nonzero(is_label_conflict) < np.count_nonzero(is_conflict):
            return is_label_conflict
    return is_conflict


def _normalize_labels(values: ColumnValues, value_labels: Mapping[Label, Label]) -> Array:
    """Replace codes by `value_labels`, words such as "yes" by 1 or 0, and missing values by None."""
    categorical = pd.Categorical(values)
    labels: list[Label] = []
    for category in categorical.categories.tolist():
        label = value_labels.get(category, category)
        truth_value = parse_truth_value(label)
        if truth_value is None:
            labels.append(label)
        else:
            labels.append(truth_value)
    # A missing value has the code -1, which selects the last element.
    normalized: Array = np.array([*labels, None], object)[categorical.codes]
    return normalized
