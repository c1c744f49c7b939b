"""Combine files that are read into memory: align their rows, and merge their role columns."""

from collections.abc import Sequence
from typing import NamedTuple

from imvpy._cli.column_roles import ColumnRole
from imvpy._cli.columns import ParsedColumns
from imvpy._cli.copies import align_copies, drop_original_copy, merge_seeds
from imvpy._cli.design_options import get_copy_key
from imvpy._cli.file_join import align_rows, merge_columns
from imvpy._cli.options import CommonOptions
from imvpy._cli.role_reader import RoleReader
from imvpy._io.table import Chunk


class RowBatch(NamedTuple):
    """The same rows of every file: one chunk per file, and their merged role columns.

    With --seed-column, the chunks stack every seed's rows, and `parsed` has one seed's.
    """

    chunks: list[Chunk]
    parsed: ParsedColumns


def combine_files(
    chunks: list[Chunk],
    readers: Sequence[RoleReader],
    outcome_reader: RoleReader,
    options: CommonOptions,
) -> RowBatch:
    """Match the rows of `chunks`, which each hold a whole file, across files and stacked copies."""
    copy_key = get_copy_key(options)
    ids = chunks[0].frame.index
    if copy_key is not None:
        chunks, ids = align_copies(chunks, readers, copy_key)
    elif len(chunks) > 1:
        chunks, ids = align_rows(chunks, readers)
    parsed_files = [
        reader.parse_chunk(chunk) for reader, chunk in zip(readers, chunks, strict=True)
    ]
    for reader in readers:
        reader.copy_detector.check_rows()
    parsed = merge_columns(parsed_files, ids, outcome_reader.outcome_resolver.value_labels)
    if parsed.get_keys(ColumnRole.SEED):
        parsed = merge_seeds(parsed, ids, outcome_reader)
    elif parsed.get_keys(ColumnRole.IMPUTATION):
        chunks, parsed = drop_original_copy(chunks, parsed, outcome_reader)
    return RowBatch(chunks, parsed)
