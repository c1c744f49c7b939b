"""Read the columns that have a role, and check the rows for undeclared clustering."""

import shlex
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from imvpy._cli.column_roles import OUTCOME_KEY, ColumnRole, RoleKey, ValueType
from imvpy._cli.columns import ColumnOrigin, ColumnValues, ParsedColumns
from imvpy._cli.design_options import get_copy_key
from imvpy._cli.escaped_labels import unescape_labels
from imvpy._cli.input_tables import (
    ID_NAME_PATTERN,
    format_column_location,
    has_identifier_name,
    parse_column_option,
)
from imvpy._cli.messages import format_row_counts
from imvpy._cli.options import CommonOptions, CompareOptions
from imvpy._cli.outcome_labels import OutcomeLabelResolver
from imvpy._cli.undeclared_copies import UndeclaredCopyDetector
from imvpy._io.column_types import ColumnKind, check_no_outlying_codes
from imvpy._io.label_parsing import LabelReader
from imvpy._io.number_parsing import read_numbers
from imvpy._io.periods import PeriodReader
from imvpy._io.repeat_counter import RepeatCounter
from imvpy._io.table import Chunk, FileTable, is_nested_column
from imvpy._types import Array
from imvpy._validation.errors import InputError, format_list, format_value

# The usual cross-validation recipes in Stata and R save each row's fold under these names.
_FOLD_COLUMN_NAMES = ("fold", "Resample")
# Dask numbers each partition's rows from 0, so this column repeats although rows are independent.
DASK_INDEX_COLUMN = "__null_dask_index__"
# An identifier column with this many repeated values requires --group or --independent.
MIN_REPEATED_UNITS = 20
_MAX_LISTED_COLUMNS = 30
# By their imputation column, the other columns that mice and Stata add. The first holds row ids.
_BOOKKEEPING_COLUMNS = {".imp": (".id",), "_mi_m": ("_mi_id", "_mi_miss")}


class RoleReader:
    """Reads the columns of `table` that have a role. Other roles may be elsewhere in `all_tables`.

    Attributes
    ----------
    role_columns
        The column of each role that this table has.
    id_column
        The --id column, or else the imputation software's id column, or None.
    bookkeeping_columns
        The columns that imputation software added, other than the --imputation column.
    copy_size
        The row count of the last stacked copy, once the copies are aligned. Otherwise None.
    ignored_columns
        The --ignore columns.
    declared_kinds
        The type of each --numeric and --categorical column.
    label_columns
        The columns to read as text, because they hold labels or identifiers.
    assigned_columns
        The role columns, the id column and, with --imputation, the bookkeeping columns.
    possible_unit_columns
        Unassigned columns whose names suggest that they identify sampling units.
    """

    def __init__(
        self, table: FileTable, all_tables: Sequence[FileTable], options: CommonOptions
    ) -> None:
        self.table = table
        self._all_tables = all_tables
        self._options = options

        self.role_columns = self._find_role_columns()
        self.ignored_columns = set(self._find_option_columns("ignore"))
        if isinstance(options, CompareOptions) and options.fold is None:
            self._detect_fold_column()
        self.declared_kinds = self._find_declared_kinds()
        outcome_column = self.role_columns.get(OUTCOME_KEY, "")
        self.outcome_resolver = OutcomeLabelResolver(table, outcome_column, options)

        self._label_readers = self._make_label_readers()
        self.label_columns = [self.role_columns[key] for key in self._label_readers]
        time_column = self.get_column(ColumnRole.TIME)
        self._period_reader = None
        if time_column:
            self._period_reader = PeriodReader(time_column)
            self.label_columns.append(time_column)
        self.bookkeeping_columns = [
            column
            for copy_column, columns in _BOOKKEEPING_COLUMNS.items()
            for column in columns
            if copy_column in table.columns and column in table.columns
        ]
        self.id_column = self._find_id_column()
        if self.id_column:
            self.label_columns.append(self.id_column)
        self.assigned_columns = {*self.role_columns.values(), *self.label_columns}
        if options.imputation:
            self.assigned_columns.update(self.bookkeeping_columns)
        self.possible_unit_columns = self._find_possible_unit_columns()
        self.copy_size: int | None = None
        self.reset_counts()

    @property
    def distinct_rows(self) -> slice:
        """The rows that hold each observation once: the last stacked copy, or else all rows."""
        return slice(None if self.copy_size is None else -self.copy_size, None)

    def get_checked_columns(self) -> set[str]:
        """Return the columns that `parse_chunk` needs."""
        return {*self.assigned_columns, *self.possible_unit_columns, *self.copy_detector.row_counts}

    def _find_id_column(self) -> str | None:
        if self._options.id:
            return self.table.require_column(self._options.id, "--id")
        copy_column = self.get_column(ColumnRole.IMPUTATION)
        if copy_column in _BOOKKEEPING_COLUMNS:
            return self.table.find_column(_BOOKKEEPING_COLUMNS[copy_column][0])
        return None

    def _find_role_columns(self) -> dict[RoleKey, str]:
        role_columns = {}
        for role in ColumnRole:
            names = parse_column_option(self._all_tables, self._options, role.option_field)
            for index, name in enumerate(names):
                column = self.table.find_column(name)
                if column:
                    role_columns[RoleKey(role, index)] = column
        return role_columns

    def _find_option_columns(self, field_name: str) -> list[str]:
        """Return the columns of this table that a field of the options names."""
        names = parse_column_option(self._all_tables, self._options, field_name)
        return [column for column in map(self.table.find_column, names) if column]

    def _find_declared_kinds(self) -> dict[str, ColumnKind]:
        kinds: dict[str, ColumnKind] = {}
        for column in self._find_option_columns("numeric"):
            kinds[column] = "numbers"
        for column in self._find_option_columns("categorical"):
            kinds[column] = "categories"
        return kinds

    def _detect_fold_column(self) -> None:
        """Assign the fold role to the first column with a conventional name for it."""
        fold_key = RoleKey(ColumnRole.FOLD)
        excluded_columns = {*self.ignored_columns, self.get_column(ColumnRole.OUTCOME)}
        for column in map(self.table.find_column, _FOLD_COLUMN_NAMES):
            if column and column not in excluded_columns and fold_key not in self.role_columns:
                self.role_columns[fold_key] = column
                condition = "If it does not hold fold labels"
                if self._options.time:
                    condition = "If each fold was predicted only from earlier periods"
                self.table.read_options.log_message(
                    f"Took {format_value(column)} as --fold, so the interval accounts for "
                    f"cross-validation. {condition}, add "
                    f"--ignore {shlex.quote(column)}."
                )

    def _make_label_readers(self) -> dict[RoleKey, LabelReader]:
        readers = {}
        for key, column in self.role_columns.items():
            value_type = self._get_value_type(key)
            if value_type in (ValueType.CLASSES, ValueType.IDENTIFIERS):
                is_identifier = value_type is ValueType.IDENTIFIERS
                readers[key] = LabelReader(self.table, column, is_identifier=is_identifier)
        return readers

    def _get_value_type(self, key: RoleKey) -> ValueType:
        if key == OUTCOME_KEY and self._options.trials:
            return ValueType.NUMBERS
        return key.role.value_type

    def _find_possible_unit_columns(self) -> list[str]:
        if self._options.group or self._options.independent:
            return []
        excluded_columns = {*self.assigned_columns, DASK_INDEX_COLUMN}
        return [
            column
            for column in self.table.columns
            if column not in excluded_columns and has_identifier_name(column)
        ]

    def assign_group_column(self, column: str) -> None:
        """Read `column` as --group from the next pass on."""
        key = RoleKey(ColumnRole.GROUP)
        self.role_columns[key] = column
        self._label_readers[key] = LabelReader(self.table, column, is_identifier=True)
        self.label_columns.append(column)
        self.assigned_columns.add(column)
        self.possible_unit_columns = []

    def get_column(self, role: ColumnRole) -> str | None:
        """Return the first column that has `role`, or None."""
        return self.role_columns.get(RoleKey(role))

    def get_columns(self, role: ColumnRole) -> list[str]:
        """Return every column that has `role`."""
        return [column for key, column in self.role_columns.items() if key.role is role]

    def reset_counts(self) -> None:
        """Reset the counts of repeated and missing values, before a pass over the rows."""
        self._repeat_counters = {column: RepeatCounter() for column in self.possible_unit_columns}
        self._missing_counts: Counter[str] = Counter()
        # Clustering by the copy's label does not pool the copies.
        declared_columns = self.assigned_columns - set(self.get_columns(ColumnRole.GROUP))
        self.copy_detector = UndeclaredCopyDetector(self.table, self._options, declared_columns)

    def parse_chunk(self, chunk: Chunk) -> ParsedColumns:
        """Parse the role columns of `chunk`, and count its repeated and missing values."""
        parsed = ParsedColumns()
        for key, column in self.role_columns.items():
            values = self.parse_column(chunk, key)
            parsed.add_column(key, values, ColumnOrigin.from_chunk(chunk, column))
            self.count_missing_rows(column, values)
        for column, counter in self._repeat_counters.items():
            if not is_nested_column(chunk.frame[column]):
                counter.add_values(chunk.frame[column].iloc[self.distinct_rows])
        self.copy_detector.scan_chunk(chunk, parsed)
        return parsed

    def parse_column(self, chunk: Chunk, key: RoleKey) -> ColumnValues:
        """Parse the column of `chunk` that has the role `key`."""
        column = self.role_columns[key]
        value_type = self._get_value_type(key)
        if value_type is ValueType.PERIODS:
            assert self._period_reader is not None
            return self._period_reader(chunk)
        is_numeric = value_type is ValueType.NUMBERS
        if (is_numeric or key == OUTCOME_KEY) and column not in self.declared_kinds:
            check_no_outlying_codes(chunk, column)
        if is_numeric:
            return read_numbers(chunk, column)
        return unescape_labels(self._label_readers[key](chunk))

    def read_ids(self, chunk: Chunk) -> pd.Index:
        """Return the --id column. Raise `InputError` if an id is missing or duplicated."""
        assert self.id_column is not None
        id_reader = LabelReader(self.table, self.id_column, is_identifier=True)
        ids = pd.Index(np.asarray(unescape_labels(id_reader(chunk))))
        if ids.hasnans:
            raise InputError(
                chunk.format_location(self.id_column, ids.isna().argmax()),
                "the id is missing. Fill it in or delete the row.",
            )
        if not ids.is_unique:
            is_duplicate = ids.duplicated()
            copy_remedy = ""
            if get_copy_key(self._options) is None:
                copy_remedy = " If the rows are stacked copies, label them with --imputation"
                is_compare = isinstance(self._options, CompareOptions)
                copy_remedy += " or --seed-column." if is_compare else "."
            raise InputError(
                chunk.format_location(self.id_column, is_duplicate.argmax()),
                f"duplicate ids: {format_list(ids[is_duplicate].unique(), 5)}. Give each row a "
                "unique id. If the column identifies clusters of rows, pass it as --group."
                + copy_remedy,
            )
        return ids

    def count_missing_rows(self, column: str, values: ColumnValues) -> None:
        """Count the rows that --drop-missing drops because of `column`.

        `values` has shape ``(n_rows,)`` or ``(n_rows, n_classes)``.
        """
        if self._options.drop_missing:
            missing_mask: Array = pd.isna(values).reshape(len(values), -1)
            self._missing_counts[column] += int(missing_mask[self.distinct_rows].any(axis=1).sum())

    def log_dropped_rows(self) -> None:
        """Log how many of the rows read had a missing value in each column."""
        row_counts = format_row_counts(self._missing_counts)[:_MAX_LISTED_COLUMNS]
        if row_counts:
            self.table.read_options.log_message(
                f"Dropped rows of {self.table.name} that lack {', '.join(row_counts)}."
            )

    def check_independence(self, excluded_columns: Collection[str] = ()) -> None:
        """Raise `InputError` or log a message if an identifier repeats among the rows read."""
        for column, counter in self._repeat_counters.items():
            if column in excluded_columns:
                continue
            location = format_column_location(self.table, column)
            group_option = f"--group {shlex.quote(column)}"
            if counter.repeated_value_count >= MIN_REPEATED_UNITS and not counter.has_fractions:
                raise InputError(
                    location,
                    "its values repeat, so several rows may come from the same unit. If they do, "
                    f"add {group_option}. If they do not, add --independent.",
                )
            if counter.repeated_value_count and ID_NAME_PATTERN.fullmatch(column):
                self.table.read_options.log_message(
                    f"{location}: its values repeat. If rows with the same value are dependent, "
                    f"add {group_option}, or the IMV may be too high."
                )
