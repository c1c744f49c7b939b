"""The feature table that models are fitted on, and the grouping of its columns into features."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress, islice
from typing import Any

import numpy as np
lazy import pandas as pd

from imvpy._types import Array, Label, RowSelection
from imvpy._validation.arrays import (
    get_column_names,
    has_large_integers,
    is_column_name,
    is_library_instance,
    is_table,
    to_array,
    wrap_narwhals,
)
from imvpy._validation.errors import InputError, format_value, make_unknown_name_error

# A pandas or Polars table, a pandas Series, a NumPy array or a sparse matrix. They share no typed
# interface.
type FeatureTable = Any
# One name, a list of names, or a mapping from each group's name to its members. None selects all.
type FeatureSelection = Iterable[Label] | Mapping[Any, Iterable[Label] | int] | None

# The number of leading rows compared with the outcome before a whole column is.
_LEAKAGE_SCREENING_ROWS = 16


@dataclass(frozen=True)
class Features:
    """A feature table and its column names. An array's columns are named by their indices."""

    table: FeatureTable
    names: list[Label]
    # The names of the columns that were removed from the table, by the argument that named them.
    reserved_columns: Mapping[str, Label] = field(default_factory=dict)
    # The outcome's name, if it has one.
    outcome_name: Label = None

    @classmethod
    def read(cls, X: Any, argument: str = "X") -> Features:
        """Validate a user's features. `argument` is their name in error messages."""
        if isinstance(X, Features):
            return X
        if is_library_instance(X, "pyarrow", "Table", "RecordBatch"):
            X = _convert_arrow_table(X)
        elif hasattr(X, "tocsr"):
            # A sparse DOK matrix is also a mapping.
            return cls(X.tocsr(), list(range(X.shape[1])))
        elif isinstance(X, Mapping):
            X = pd.DataFrame(X)
        elif _is_ragged(X):
            # Rows of different lengths, such as token lists, form a single feature.
            X = np.fromiter(X, object, len(X))
        elif hasattr(X, "compute") or hasattr(X, "collect"):
            raise InputError(
                argument, "fitting needs the rows in memory. Call .compute() or .collect()."
            )
        if is_table(X):
            return cls._from_table(X, argument)
        if not isinstance(X, pd.Series):
            X = to_array(X, argument)
        if X.ndim == 0:
            raise InputError(
                argument, f"expected a table or array of features, got {format_value(X)}."
            )
        if X.ndim == 1:
            return cls(X, [0])
        return cls(X, list(range(X.shape[1])))

    @classmethod
    def _from_table(cls, table: FeatureTable, argument: str) -> Features:
        names = get_column_names(table)
        if len(set(names)) < len(names):
            duplicate = next(name for name in names if names.count(name) > 1)
            raise InputError(
                argument,
                f"several columns are named {format_value(duplicate)}. Rename all but one.",
            )
        if len({isinstance(name, str) for name in names}) > 1:
            # scikit-learn rejects a mixture of string and non-string column names.
            table = table.rename(columns=str)
        return cls(table, names)

    def __len__(self) -> int:
        return int(self.table.shape[0])

    @property
    def is_named(self) -> bool:
        return is_table(self.table)

    def find_columns(self, names: Sequence[Label], argument: str) -> list[int]:
        """Return the indices of the columns `names`, which the user gave as `argument`."""
        return find_indices(names, self.names, argument, "column")

    def get_column(self, index: int) -> pd.Series:
        """Return one column as a pandas Series with a RangeIndex."""
        if isinstance(self.table, pd.DataFrame):
            return self.table.iloc[:, index].reset_index(drop=True)
        if hasattr(self.table, "toarray"):
            return pd.Series(self.table[:, [index]].toarray().ravel())
        column = self.table if len(self.table.shape) == 1 else self.table[:, index]
        integers = _read_large_nullable_integers(column)
        if integers is not None:
            return integers
        return pd.Series(to_array(column, "X")).infer_objects()

    def take(
        self, rows: RowSelection | None = None, columns: Sequence[int] | None = None
    ) -> FeatureTable:
        """Return the rows and columns at these indices, in the table's type. None selects all."""
        table = self.table
        if columns is not None and list(columns) != list(range(len(self.names))):
            table = _take_columns(table, columns)
        if rows is not None:
            table = take_rows(table, rows)
        return table

    def select(
        self, rows: RowSelection | None = None, columns: Sequence[int] | None = None
    ) -> Features:
        """Return the result of `take`, with its column names."""
        names = self.names
        if columns is not None:
            names = [names[index] for index in columns]
        return replace(self, table=self.take(rows, columns), names=names)

    def drop_reserved_columns(self, reserved: Mapping[str, Label], outcome: Label) -> Features:
        """Remove the columns that other arguments name, and record the outcome's name."""
        columns = [index for index, name in enumerate(self.names) if name not in reserved.values()]
        return replace(
            self.select(columns=columns), reserved_columns=reserved, outcome_name=outcome
        )

    def check_target_leakage(
        self, y: object, columns: Sequence[int], columns_are_named: bool
    ) -> None:
        """Raise if the outcome `y` is one of `columns`, which would be target leakage.

        If the user `named` the columns, as in a formula, one with another name may equal `y`.
        """
        if not self.is_named or "y" in self.reserved_columns:
            return
        outcome_names = get_column_names(y) if is_table(y) else [self.outcome_name]
        outcome = to_array(y, "y").ravel()
        if len(outcome) != len(self):
            return
        # Screening on the leading rows avoids a pass over every column.
        n_leading = min(len(outcome), _LEAKAGE_SCREENING_ROWS)
        leading_rows = to_array(self.take(np.arange(n_leading)), "X")
        for index in columns:
            is_outcome = False
            if self.names[index] in outcome_names:
                # A recoded outcome, such as y == "yes", keeps its name and its partition of the rows.
                is_outcome = _has_same_partition(self.get_column(index), outcome)
            elif not columns_are_named and _has_equal_values(
                leading_rows[:, index], outcome[:n_leading]
            ):
                values = to_array(self.get_column(index), "X")
                has_same_kind = values.dtype.kind == outcome.dtype.kind
                is_outcome = has_same_kind and _has_equal_values(values, outcome)
            if is_outcome:
                raise make_target_leakage_error("X", self.names[index])


class FeatureGroups(dict[Label, list[int]]):
    """Each feature's name, with the indices of the columns or terms that enter a model together."""

    @property
    def full_subset(self) -> Array:
        """The mask that selects every feature, of shape (1, n_features)."""
        return np.ones((1, len(self)), bool)

    def get_columns(self, subset: Array | None = None) -> list[int]:
        """Return the indices that the (n_features,) mask `subset` selects; by default, all."""
        groups: Iterable[list[int]] = self.values()
        if subset is not None:
            groups = compress(groups, subset.tolist())
        return list(chain.from_iterable(groups))


def _read_large_nullable_integers(column: Any) -> pd.Series | None:
    """Return a Polars or Arrow column as Python integers, if its nulls would make NumPy round it."""
    wrapped: Any = wrap_narwhals(column)
    if wrapped is None or not (wrapped.dtype.is_integer() and wrapped.null_count()):
        return None
    extremes = pd.Series([wrapped.min(), wrapped.max()], dtype=object)
    if not has_large_integers(extremes):
        return None
    return pd.Series(wrapped.to_list(), dtype=object)


def _convert_arrow_table(table: Any) -> pd.DataFrame:
    frame: pd.DataFrame = table.to_pandas()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not column.null_count or name not in frame:
            continue
        integers = _read_large_nullable_integers(column)
        if integers is not None:
            frame[name] = integers.to_numpy()
    return frame


def take_rows(table: FeatureTable, rows: RowSelection) -> FeatureTable:
    """Return the rows at the indices `rows`, in the table's type."""
    if hasattr(table, "iloc"):
        return table.iloc[rows] if isinstance(rows, slice) else table.take(rows)
    return table[rows]


def _take_columns(table: FeatureTable, columns: Sequence[int]) -> FeatureTable:
    if hasattr(table, "iloc"):
        return table.take(columns, axis=1)
    return table[:, list(columns)]


def _is_ragged(X: object) -> bool:
    if not isinstance(X, list | tuple):
        return False
    row_lengths = {len(row) for row in X if isinstance(row, list | tuple)}
    return len(row_lengths) > 1


def _has_same_partition(column: pd.Series, outcome: Array) -> bool:
    """Return whether two (n_rows,) vectors are equal up to a renaming of their values."""
    column_codes, _ = column.factorize()
    outcome_codes, _ = pd.Series(outcome).factorize()
    return np.array_equal(column_codes, outcome_codes)


def _has_equal_values(first: Array, second: Array) -> bool:
    try:
        return bool(first.tolist() == second.tolist())
    except TypeError:
        # pd.NA has no truth value.
        return False


def make_target_leakage_error(argument: str, name: Label) -> InputError:
    """Make the error for a model whose features include the outcome column `name`."""
    return InputError(
        argument,
        f"the outcome {format_value(name)} is among the features, so it would predict itself. "
        "Remove it from the features.",
    )


def find_indices(
    requested_names: Sequence[Label], available_names: Sequence[Label], argument: str, noun: str
) -> list[int]:
    """Return the index of each requested name, and raise for an unknown or repeated one.

    `argument` and `noun`, such as "column" or "term", describe the names in error messages.
    """
    index_by_name = {name: index for index, name in enumerate(available_names)}
    indices = []
    used_indices = set()
    for name in requested_names:
        is_valid_name = is_column_name(name) or np.isscalar(name)
        if not is_valid_name or name not in index_by_name:
            raise make_unknown_name_error(argument, name, noun, available_names)
        index = index_by_name[name]
        if index in used_indices:
            raise InputError(
                argument, f"{format_value(name)} is listed twice. List each {noun} once."
            )
        indices.append(index)
        used_indices.add(index)
    return indices


def read_feature_groups(
    selection: FeatureSelection,
    available_names: Sequence[Label],
    noun: str,
    normalize_name: Callable[[Label], Label] = lambda name: name,
) -> FeatureGroups:
    """Resolve the `features` argument to groups of indices into `available_names`.

    `noun` is "column" or "term". `normalize_name` maps a name as typed to its canonical spelling.
    """
    if selection is None:
        selection = available_names
    if isinstance(selection, Mapping):
        group_names = list(selection)
        group_members = [_list_members(members) for members in selection.values()]
    else:
        group_names = [selection] if isinstance(selection, str) else list(selection)
        group_members = [[name] for name in group_names]

    member_names = [normalize_name(name) for name in chain.from_iterable(group_members)]
    indices = iter(find_indices(member_names, available_names, "features", noun))
    if not group_members or not all(group_members):
        raise InputError(
            "features", f"a feature with no {noun}s cannot be scored. Give at least one."
        )
    feature_groups = FeatureGroups()
    for name, members in zip(group_names, group_members, strict=True):
        feature_groups[name] = list(islice(indices, len(members)))
    return feature_groups


def _list_members(members: Iterable[Label] | int) -> list[Label]:
    if isinstance(members, str | int):
        return [members]
    return list(members)
