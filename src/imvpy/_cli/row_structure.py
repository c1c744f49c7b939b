"""Check a predictions file's other columns for folds, stacked rows and clusters."""

from collections.abc import Collection

from imvpy._cli.column_roles import ColumnRole
from imvpy._cli.columns import ParsedColumns
from imvpy._cli.fold_columns import FORECAST_WINDOW_COLUMN, FoldColumnDetector, has_resample_labels
from imvpy._cli.options import CompareOptions
from imvpy._cli.role_reader import DASK_INDEX_COLUMN, RoleReader
from imvpy._cli.stacked_rows import StackedRowDetector
from imvpy._io.table import Chunk
from imvpy._validation.errors import format_value


class RowStructureChecker:
    """Scans the columns that may describe how the rows of the reader's file were produced.

    `first_chunk` has every column of the file, and `parsed` holds its role columns.
    """

    def __init__(
        self, reader: RoleReader, options: CompareOptions, first_chunk: Chunk, parsed: ParsedColumns
    ) -> None:
        self._reader = reader
        first_chunk, parsed = self._select_distinct_rows(first_chunk, parsed)
        unused_columns = [
            column for column in first_chunk.frame if column not in reader.assigned_columns
        ]
        self._resample_columns = [
            column for column in unused_columns if has_resample_labels(first_chunk.frame[column])
        ]
        fold_candidates = []
        if not parsed.get_keys(ColumnRole.FOLD):
            excluded_columns = {*reader.ignored_columns, FORECAST_WINDOW_COLUMN}
            fold_candidates = [name for name in unused_columns if name not in excluded_columns]
        self._fold_detector = FoldColumnDetector(first_chunk, fold_candidates)

        # Cross-validation divides each row of counts among the folds, with the same outcome.
        has_split_counts = options.frequency and parsed.get_keys(ColumnRole.FOLD)
        if options.independent or has_split_counts:
            identifier_candidates = []
        elif options.group:
            identifier_candidates = reader.get_columns(ColumnRole.GROUP)
        else:
            identifier_candidates = [name for name in unused_columns if name != DASK_INDEX_COLUMN]
        self._stack_detector = StackedRowDetector(
            reader, first_chunk, parsed, identifier_candidates
        )

    def _select_distinct_rows(
        self, chunk: Chunk, parsed: ParsedColumns
    ) -> tuple[Chunk, ParsedColumns]:
        """Select one copy of stacked imputations or seeds, whose repeats are already declared."""
        if self._reader.copy_size is None:
            return chunk, parsed
        rows = self._reader.distinct_rows
        return chunk.take_rows(rows), parsed.take_rows(rows)

    def get_required_columns(self) -> set[str]:
        """Return the columns that `scan_chunk` needs."""
        return {*self._fold_detector.row_counts, *self._stack_detector.samples}

    def scan_chunk(self, chunk: Chunk, parsed: ParsedColumns) -> None:
        chunk, parsed = self._select_distinct_rows(chunk, parsed)
        self._fold_detector.scan_chunk(chunk)
        self._stack_detector.scan_chunk(chunk, parsed)

    def assign_shared_identifier(self, model_columns: Collection[str]) -> bool:
        """Group the rows of an observation that is in several subgroups. Return whether any is.

        Otherwise the result for all rows would count each copy as independent.
        """
        column = self._stack_detector.find_shared_identifier(model_columns)
        if column is None:
            return False
        self._reader.assign_group_column(column)
        self._reader.table.read_options.log_message(
            f"Took {format_value(column)} as --group, because its values recur in several "
            "subgroups with the same outcome. If the rows are distinct observations, add "
            "--independent."
        )
        return True

    def check_rows(self, model_columns: Collection[str]) -> None:
        """Log any fold column, and raise `InputError` for stacked or clustered rows."""
        fold_advice = self._fold_detector.format_advice()
        if fold_advice is not None:
            self._reader.table.read_options.log_message(f"{self._reader.table.name}: {fold_advice}")
        fold_columns = self._fold_detector.labelled_columns
        self._stack_detector.check_rows(model_columns, fold_columns)
        self._reader.check_independence(self._resample_columns)
