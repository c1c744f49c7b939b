"""Read the input files of ``imvpy compare``, in batches of rows."""

from collections.abc import Iterator, Sequence

import pandas as pd

from imvpy._cli.censoring import apply_horizon
from imvpy._cli.column_roles import OUTCOME_KEY
from imvpy._cli.columns import ParsedColumns
from imvpy._cli.input_tables import has_column, open_tables, parse_column_option
from imvpy._cli.messages import MessageLog
from imvpy._cli.model_columns import ModelColumnDetector
from imvpy._cli.options import CompareOptions
from imvpy._cli.outcome_labels import TRIAL_LABELS, check_outcome_proportions, list_distinct_labels
from imvpy._cli.role_reader import RoleReader
from imvpy._cli.row_structure import RowStructureChecker
from imvpy._cli.whole_files import RowBatch, combine_files
from imvpy._io.header import normalize_name
from imvpy._types import Label
from imvpy._validation.errors import MAX_CLASSES, InputError
from imvpy._validation.labels import check_class_count
from imvpy._validation.parameters import PREVALENCE, PREVIOUS


class PredictionFiles:
    """The opened files, and what has been observed of their outcome and columns so far.

    Attributes
    ----------
    tables, readers, detectors
        One for each file, in command-line order.
    structure_checkers
        One for each file, once its first rows have been read.
    outcome_reader
        The reader of the file that defines the outcome's labels.
    requested_names
        The names in --model, preceded by --baseline if that is a further column.
    observed_labels
        The outcome's labels in order of appearance, as the keys.
    category_orders
        Each distinct order of categories that a chunk declares for the outcome.
    batch_count
        The number of batches that `scan_batches` has yielded.
    has_read_error
        Whether `scan_batches` has raised `InputError`, so that later rows cannot be read.
    """

    def __init__(
        self, files: Sequence[str], options: CompareOptions, message_log: MessageLog
    ) -> None:
        self.options = options
        self.tables = open_tables(files, options, message_log)
        self.readers = [RoleReader(table, self.tables, options) for table in self.tables]
        self.outcome_reader = self._select_outcome_reader()

        baseline_name = None
        if options.baseline not in (PREVALENCE, PREVIOUS):
            baseline_name = options.baseline
        self.requested_names = self._parse_requested_names(baseline_name)
        self.detectors = [
            ModelColumnDetector(reader, self.requested_names, baseline_name, options)
            for reader in self.readers
        ]
        self.structure_checkers: list[RowStructureChecker] = []
        self.observed_labels: dict[Label, None] = {}
        self.category_orders: set[tuple[Label, ...]] = set()
        self.batch_count = 0
        self.has_read_error = False

    def _select_outcome_reader(self) -> RoleReader:
        """Return the first reader whose outcome has value labels, or else the first with an outcome."""
        readers = [reader for reader in self.readers if OUTCOME_KEY in reader.role_columns]
        for reader in readers:
            if reader.outcome_resolver.value_labels:
                return reader
        return readers[0]

    def _parse_requested_names(self, baseline_name: str | None) -> list[str]:
        names = parse_column_option(self.tables, self.options, "model")
        if baseline_name and has_column(self.tables, baseline_name):
            is_listed = normalize_name(baseline_name) in map(normalize_name, names)
            if names and not is_listed:
                names.insert(0, baseline_name)
        return names

    def read_batches(self) -> Iterator[RowBatch]:
        """Make one pass over the rows. A join, a horizon, copies or metrics need a single batch."""
        if self.requested_names and not self.structure_checkers:
            self.structure_checkers = list(map(self._make_structure_checker, self.readers))
        for reader in self.readers:
            reader.reset_counts()
        options = self.options
        if options.id or options.imputation or options.metrics or options.horizon is not None:
            yield self._read_all_rows()
            return
        (reader,) = self.readers
        for chunk in reader.table.iter_chunks(reader.label_columns, self._get_required_columns(0)):
            yield RowBatch([chunk], reader.parse_chunk(chunk))

    def _make_structure_checker(self, reader: RoleReader) -> RowStructureChecker:
        """Read every column of the first chunk, to select those that the full pass must include."""
        chunk = next(reader.table.iter_chunks(reader.label_columns))
        return RowStructureChecker(reader, self.options, chunk, reader.parse_chunk(chunk))

    def _get_required_columns(self, file_index: int) -> set[str] | None:
        """Return the columns to read from a file, or None if detection needs all of them."""
        if not self.requested_names:
            return None
        reader = self.readers[file_index]
        return {
            *reader.get_checked_columns(),
            *self.detectors[file_index].requested_columns,
            *self.structure_checkers[file_index].get_required_columns(),
        }

    def _read_all_rows(self) -> RowBatch:
        chunks = [
            reader.table.read_all_rows(reader.label_columns, self._get_required_columns(file_index))
            for file_index, reader in enumerate(self.readers)
        ]
        batch = combine_files(chunks, self.readers, self.outcome_reader, self.options)
        if self.options.id and len(chunks) == 1 and self.outcome_reader.copy_size is None:
            self.outcome_reader.read_ids(chunks[0])
        apply_horizon(batch.parsed, self.outcome_reader, self.options)
        return batch

    def scan_batches(self) -> Iterator[RowBatch]:
        """Like `read_batches`, but also record what the scoring plan depends on."""
        try:
            for batch in self.read_batches():
                self._record_outcome(batch.parsed)
                for detector, chunk in zip(self.detectors, batch.chunks, strict=True):
                    detector.scan_chunk(chunk)
                self._scan_row_structure(batch)
                self.batch_count += 1
                yield batch
        except InputError:
            self.has_read_error = True
            raise

    def _scan_row_structure(self, batch: RowBatch) -> None:
        if not self.structure_checkers:
            self.structure_checkers = [
                RowStructureChecker(reader, self.options, chunk, batch.parsed)
                for reader, chunk in zip(self.readers, batch.chunks, strict=True)
            ]
        for checker, chunk in zip(self.structure_checkers, batch.chunks, strict=True):
            checker.scan_chunk(chunk, batch.parsed)

    def _record_outcome(self, parsed: ParsedColumns) -> None:
        if self.options.trials:
            self.observed_labels = dict.fromkeys(TRIAL_LABELS)
            return
        outcome = parsed.values[OUTCOME_KEY]
        self.observed_labels |= dict.fromkeys(list_distinct_labels(outcome))
        if len(self.observed_labels) > MAX_CLASSES:
            check_outcome_proportions(parsed, allow_partial_credit=False)
        location = parsed.get_origin(OUTCOME_KEY).format_location()
        check_class_count(location, len(self.observed_labels))
        if isinstance(outcome, pd.Categorical) and outcome.ordered:
            self.category_orders.add(tuple(outcome.categories))
