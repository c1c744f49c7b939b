"""Detect a predictions file that stacks several predictions of each observation.

Such a file has a column whose values repeat, each always with the same outcome.
"""

import shlex
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from imvpy._cli.column_roles import OUTCOME_KEY, ColumnRole
from imvpy._cli.columns import ParsedColumns
from imvpy._cli.fold_columns import has_resample_labels
from imvpy._cli.input_tables import format_column_location
from imvpy._cli.role_reader import MIN_REPEATED_UNITS, RoleReader
from imvpy._io.table import NUMERIC_KINDS, Chunk, is_nested_column
from imvpy._types import Array, Label
from imvpy._validation.errors import InputError, format_list

_MAX_SAMPLED_VALUES = 2048
# The first rows rule out most columns, at a fraction of the cost of a chunk.
_SCREENED_ROWS = 1024
# About this many rows of each chunk estimate the class frequencies.
_CLASS_COUNT_ROWS = 8192
# A column must be less likely than this to have constant outcomes by chance.
_MAX_CHANCE_PROBABILITY = 1e-6
_MIN_REPEATED_ROW_FRACTION = 0.5
# Random resampling gives binomial row counts, whose ratio of variance to mean is below 1.
_MAX_COUNT_DISPERSION = 1.0


def _may_identify_rows(cells: pd.Series, outcome_codes: Array) -> bool:
    """Return whether `cells` are complete text or integers, each with one of `outcome_codes`."""
    if is_nested_column(cells) or cells.dtype.kind not in NUMERIC_KINDS + "O" or cells.hasnans:
        return False
    if cells.dtype.kind == "f" and (cells.to_numpy() % 1).any():
        return False
    value_codes, values = cells.factorize()
    is_observed = outcome_codes >= 0
    value_codes, outcome_codes = value_codes[is_observed], outcome_codes[is_observed]
    outcome_by_value = np.empty(len(values), outcome_codes.dtype)
    outcome_by_value[value_codes] = outcome_codes
    return bool((outcome_by_value[value_codes] == outcome_codes).all())


def _mark_possible_numbers(cells: pd.Series, values: pd.Index) -> Array:
    """Return a mask that includes every cell in `values`. It is several times faster than `isin`."""
    if cells.dtype != np.int64 or values.dtype != np.int64:
        return np.asarray(cells.isin(values))
    has_low_bits = np.zeros(1 << 16, bool)
    has_low_bits[values.to_numpy().astype(np.uint16)] = True
    return np.asarray(has_low_bits.take(cells.to_numpy().astype(np.uint16)))


def _mark_strings(cells: pd.Series, values: pd.Index) -> Array:
    """Return a mask of the cells in `values`."""
    if isinstance(cells.array, pd.arrays.ArrowStringArray) and values.dtype == cells.dtype:
        # pandas' isin would convert each of `values` to Arrow in a Python loop, for every chunk.
        return np.asarray(pc.is_in(pa.array(cells), pa.array(values)))
    return np.asarray(cells.isin(values))


def _are_repeats_significant(row_counts: Array, class_counts: Counter[Label]) -> bool:
    """Return whether most rows repeat a value, too often for their outcomes to agree by chance."""
    repeated_counts = row_counts[row_counts > 1]
    if len(repeated_counts) < MIN_REPEATED_UNITS:
        return False
    if repeated_counts.sum() < _MIN_REPEATED_ROW_FRACTION * row_counts.sum():
        return False
    class_frequencies = np.array(list(class_counts.values())) / class_counts.total()
    chance_probabilities = (class_frequencies ** repeated_counts[:, None]).sum(axis=1)
    return bool(chance_probabilities.prod() < _MAX_CHANCE_PROBABILITY)


class _ValueSample:
    """A column's first distinct values, and their outcomes and row counts in the rows scanned."""

    def __init__(self, first_cells: pd.Series) -> None:
        self.values = pd.Index(first_cells.unique()[:_MAX_SAMPLED_VALUES].tolist())
        # By the index in `values`.
        self.outcomes: dict[int, Label] = {}
        # By the index in `values`, followed by the --by labels.
        self.row_counts: Counter[tuple[Label, ...]] = Counter()

    def find_rows(self, cells: pd.Series) -> tuple[Array, Array]:
        """Return the indices of the cells that have a sampled value, and the values' indices."""
        if self.values.dtype.kind in NUMERIC_KINDS:
            # The CSV parser infers a column's type separately for each chunk.
            cells = pd.to_numeric(cells, errors="coerce")
            is_candidate = _mark_possible_numbers(cells, self.values)
        else:
            if cells.dtype.kind in NUMERIC_KINDS:
                cells = cells.astype(str)
            is_candidate = _mark_strings(cells, self.values)
        rows = np.flatnonzero(is_candidate)
        value_indices = self.values.get_indexer(cells.iloc[rows])
        return rows[value_indices >= 0], value_indices[value_indices >= 0]

    def add_rows(self, cells: pd.Series, parsed: ParsedColumns) -> bool:
        """Count one chunk's `cells`. Return whether each value still has a single outcome."""
        rows, value_indices = self.find_rows(cells)
        if len(rows) == 0:
            return True
        keys = [OUTCOME_KEY, *parsed.get_keys(ColumnRole.SUBGROUP)]
        columns = [parsed.values[key][rows] for key in keys]
        is_complete = ~np.any([pd.isna(column) for column in columns], axis=0)
        records = [column[is_complete].tolist() for column in (value_indices, *columns)]
        row_counts = Counter(zip(*records, strict=True))
        for (value_index, outcome, *subgroup), row_count in row_counts.items():
            if self.outcomes.setdefault(value_index, outcome) != outcome:
                return False
            self.row_counts[value_index, *subgroup] += row_count
        return True

    def count_rows_by_value(self) -> Array:
        """Return each sampled value's row count over all subgroups."""
        value_indices = [key[0] for key in self.row_counts]
        return np.bincount(np.array(value_indices), list(self.row_counts.values()))

    def may_be_covariate(self) -> bool:
        """Return whether the repeats could instead be those of a covariate that defines the outcome.

        Its values have unequal counts, and are either overdispersed or cut into ranges by class.
        """
        counts = np.array(list(self.row_counts.values()))
        if counts.min() == counts.max():
            return False
        if counts.var() > _MAX_COUNT_DISPERSION * counts.mean():
            return True
        if self.values.dtype.kind not in NUMERIC_KINDS:
            return False
        outcomes = pd.Series(list(self.outcomes.values()), self.values[list(self.outcomes)])
        outcome_codes, classes = outcomes.sort_index().factorize()
        return bool(np.count_nonzero(np.diff(outcome_codes)) < len(classes))


class StackedRowDetector:
    """Finds a column that identifies repeated observations among `columns` of the reader's file.

    Attributes
    ----------
    samples
        A sample of each column in which no value has had two outcomes so far.
    """

    def __init__(
        self, reader: RoleReader, first_chunk: Chunk, parsed: ParsedColumns, columns: Sequence[str]
    ) -> None:
        self._reader = reader
        self._class_counts: Counter[Label] = Counter()
        first_rows = first_chunk.frame.head(_SCREENED_ROWS)
        # A joined file may lack the outcome, which then rules out no column.
        outcome = parsed.values.get(OUTCOME_KEY, np.zeros(len(first_rows)))
        outcome_codes, _ = pd.factorize(outcome[:_SCREENED_ROWS])
        self.samples = {
            column: _ValueSample(first_chunk.frame[column])
            for column in columns
            if _may_identify_rows(first_rows[column], outcome_codes)
        }

    def scan_chunk(self, chunk: Chunk, parsed: ParsedColumns) -> None:
        """Add the rows of `chunk` to `samples`, and remove the columns that they rule out."""
        for column, sample in list(self.samples.items()):
            if not sample.add_rows(chunk.frame[column], parsed):
                del self.samples[column]
        if self.samples:
            self._count_classes(parsed)

    def _count_classes(self, parsed: ParsedColumns) -> None:
        """Count the outcomes of evenly spaced rows, which suffice to estimate their frequencies."""
        outcome = parsed.values[OUTCOME_KEY]
        step = 1 + len(outcome) // _CLASS_COUNT_ROWS
        for label, count in pd.Series(outcome[::step]).value_counts().items():
            self._class_counts[label] += step * count

    def check_rows(self, model_columns: Collection[str], fold_columns: Sequence[str]) -> None:
        """Raise `InputError` if the rows are stacked. With --group, only log any pooled models.

        `model_columns` hold predictions, and `fold_columns` hold fold labels but have no role.
        """
        for column in self._list_candidates(model_columns):
            row_counts = np.array(list(self.samples[column].row_counts.values()))
            if _are_repeats_significant(row_counts, self._class_counts):
                self._check_column(column, model_columns, fold_columns)

    def find_shared_identifier(self, model_columns: Collection[str]) -> str | None:
        """Return an unassigned column of observations that recur, once each, in several subgroups."""
        for column in self._list_candidates(model_columns):
            sample = self.samples[column]
            if column in self._reader.assigned_columns or max(sample.row_counts.values()) > 1:
                continue
            if _are_repeats_significant(sample.count_rows_by_value(), self._class_counts):
                return column
        return None

    def _list_candidates(self, model_columns: Collection[str]) -> list[str]:
        columns = [
            column
            for column, sample in self.samples.items()
            if sample.row_counts and column not in model_columns
        ]
        # Among nested identifiers, the one with the most values identifies the observations.
        return sorted(columns, key=lambda column: -len(self.samples[column].values))

    def _check_column(
        self, column: str, model_columns: Collection[str], fold_columns: Sequence[str]
    ) -> None:
        reader = self._reader
        is_group = column in reader.assigned_columns
        may_be_covariate = self.samples[column].may_be_covariate()
        fold_column = reader.get_column(ColumnRole.FOLD) or next(iter(fold_columns), None)
        if may_be_covariate and (is_group or fold_column is None):
            return

        rows = self._read_sampled_rows(column)
        key_columns = [column, *reader.get_columns(ColumnRole.SUBGROUP)]
        excluded_columns = {column, *model_columns, *reader.assigned_columns}
        other_columns = [name for name in rows if name not in excluded_columns]
        copy_columns = _find_copy_columns(rows, key_columns, other_columns)
        key_columns += copy_columns
        if may_be_covariate and rows.duplicated([*key_columns, fold_column]).any():
            return

        location = format_column_location(reader.table, column)
        by_options = " ".join(f"--by {shlex.quote(name)}" for name in copy_columns)
        if is_group:
            if copy_columns:
                reader.table.read_options.log_message(
                    f"{location}: each value has a row for every {format_list(copy_columns)}, and "
                    f"these rows are pooled. If they come from different models, add {by_options}. "
                    "For imputations or training seeds, use --imputation or --seed-column."
                )
            return

        group_option = f"--group {shlex.quote(column)}"
        if not copy_columns:
            remedy = (
                f"If they are repeats of a cross-validation, or clustered rows, add {group_option}. "
                "If the rows are distinct observations, add --independent."
            )
        elif rows.duplicated(key_columns).any():
            remedy = _format_copy_remedy(copy_columns, f"{by_options} {group_option}", group_option)
        else:
            remedy = _format_copy_remedy(copy_columns, by_options, group_option)
        raise InputError(
            location,
            "its values repeat, each with the same outcome, so the file stacks several predictions "
            f"of each observation. {remedy}",
        )

    def _read_sampled_rows(self, column: str) -> pd.DataFrame:
        """Return the scalar cells of the rows with a sampled value, from an additional pass."""
        frames = []
        for chunk in self._reader.table.iter_chunks(self._reader.label_columns):
            rows, value_indices = self.samples[column].find_rows(chunk.frame[column])
            names = [name for name, cells in chunk.frame.items() if not is_nested_column(cells)]
            frame = chunk.frame.iloc[rows][names]
            frame[column] = value_indices
            frames.append(frame)
        return pd.concat(frames, ignore_index=True)


def _format_copy_remedy(copy_columns: Sequence[str], by_options: str, group_option: str) -> str:
    return (
        f"If the values of {format_list(copy_columns)} are different models, add {by_options}. "
        "If they are imputations or training seeds, name the column with --imputation, or with "
        "--seed-column and --id. "
        f"If the predictions otherwise come from one model, add {group_option}."
    )


def _find_copy_columns(
    rows: pd.DataFrame, key_columns: Sequence[str], columns: Sequence[str]
) -> list[str]:
    """Return enough of `columns` to distinguish the copies of a key, other than by fold or repeat.

    Every key has a row for each value of such a column, as for each of several models.
    """
    value_counts = rows[list(columns)].nunique(dropna=False)
    counts_by_key = rows.groupby(list(key_columns), dropna=False, observed=True).nunique(
        dropna=False
    )
    crossed_columns = [
        column
        for column in columns
        if value_counts[column] > 1
        and (counts_by_key[column] == value_counts[column]).all()
        and not has_resample_labels(rows[column])
    ]
    # A column that names each configuration is preferred to the parameters that make it up.
    crossed_columns.sort(
        key=lambda column: (-value_counts[column], rows[column].dtype.kind in NUMERIC_KINDS)
    )
    selected: list[str] = []
    combination_count = 1
    for column in crossed_columns:
        new_count = len(rows[[*selected, column]].drop_duplicates())
        if new_count > combination_count:
            selected.append(column)
            combination_count = new_count
    return selected
