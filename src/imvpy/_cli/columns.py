"""Parsed columns for the library, with the file, rows and column that each came from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pandas as pd

from imvpy._cli.column_roles import OUTCOME_KEY, ColumnRole, RoleKey
from imvpy._cli.option_names import get_option_name
from imvpy._io.table import Chunk
from imvpy._types import Array, RowSelection
from imvpy._validation.errors import InputError, format_value

# One value per row: numbers, integer labels, or categorical labels.
type ColumnValues = Array | pd.Categorical


@dataclass(frozen=True)
class ColumnOrigin:
    """The source of an array. `row_numbers` holds the row in `file` of each of its elements."""

    file: str
    row_numbers: pd.Index
    column: str | None = None

    @classmethod
    def from_chunk(cls, chunk: Chunk, column: str | None = None) -> Self:
        return cls(chunk.file, chunk.frame.index, column)

    def take_rows(self, rows: RowSelection) -> Self:
        return replace(self, row_numbers=self.row_numbers[rows])

    def format_location(self, row_index: int | None = None) -> str:
        """Describe the array, or its element at `row_index`, as in "p.csv, row 7, column 'y'"."""
        parts = [self.file]
        if row_index is not None:
            parts.append(f"row {self.row_numbers[row_index]}")
        if self.column is not None:
            parts.append(f"column {format_value(self.column)}")
        return ", ".join(parts)


@dataclass
class ParsedColumns:
    """The columns that have a role, for one batch of rows.

    Attributes
    ----------
    values
        Each role's values, of shape ``(n_rows,)``.
    origins
        The origin of every array that the library receives, including features and predictions,
        by its name in `InputError.argument`.
    """

    values: dict[RoleKey, ColumnValues] = field(default_factory=dict)
    origins: dict[str, ColumnOrigin] = field(default_factory=dict)

    def add_column(self, key: RoleKey, values: ColumnValues, origin: ColumnOrigin) -> None:
        self.values[key] = values
        self.origins[key.argument_name] = origin

    def take_rows(self, rows: RowSelection) -> ParsedColumns:
        """Select the positional indices `rows` of the role columns."""
        selected = ParsedColumns()
        for key, values in self.values.items():
            selected.add_column(key, values[rows], self.get_origin(key).take_rows(rows))
        return selected

    def get_origin(self, key: RoleKey) -> ColumnOrigin:
        return self.origins[key.argument_name]

    def get_keys(self, role: ColumnRole) -> list[RoleKey]:
        """Return the keys of the columns that have `role`, in command-line order."""
        keys = [key for key in self.values if key.role is role]
        return sorted(keys, key=lambda key: key.index)

    def make_keyword_arguments(self) -> dict[str, Any]:
        """Return the columns as keyword arguments for the library."""
        arguments: dict[str, Any] = {}
        for role in ColumnRole:
            columns = [self._make_argument(key) for key in self.get_keys(role)]
            if len(columns) > 1:
                arguments[role.argument] = columns
            elif columns:
                # A list that holds a single one-row column would be read as a list of rows.
                arguments[role.argument] = columns[0]
        return arguments

    def _make_argument(self, key: RoleKey) -> ColumnValues | pd.Series:
        """Return a column's values. Those that the output names also carry the column's name."""
        if key.role.is_repeatable or key.role is ColumnRole.LEVEL:
            return pd.Series(self.values[key], name=self.get_origin(key).column, copy=False)
        return self.values[key]

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Replace the argument and row index of an `InputError` by a location in a file."""
        try:
            yield
        except InputError as error:
            raise error.relocate(self._format_error_location(error)) from None

    def _format_error_location(self, error: InputError) -> str:
        if error.argument in self.origins:
            return self.origins[error.argument].format_location(error.row)
        # The error is about an option, so name it after the outcome's file and row.
        file_origin = replace(self.get_origin(OUTCOME_KEY), column=None)
        return f"{file_origin.format_location(error.row)}, {get_option_name(error.argument)}"
