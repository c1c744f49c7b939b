"""Detect a column that labels imputations or training seeds, although no option names it."""

import re
import shlex
from collections import Counter
from collections.abc import Collection

import numpy as np
import pandas as pd

from imvpy._cli.column_roles import OUTCOME_KEY
from imvpy._cli.columns import ParsedColumns
from imvpy._cli.input_tables import format_column_location
from imvpy._cli.options import AttributeOptions, CommonOptions, CompareOptions
from imvpy._io.table import Chunk, FileTable, is_nested_column
from imvpy._types import Label
from imvpy._validation.errors import MAX_REPLICATES, InputError
from imvpy._validation.imputations import is_imputation_column

ATTRIBUTE_IMPUTATION_REMEDY = (
    "imvpy attribute does not support --imputation, because Shapley values are not pooled. "
    "Run it on one completed copy at a time."
)
_IMPUTATION_NAME = re.compile(r"[._]?imp(utation)?([ _.-]?(id|no|num|number))?_?", re.IGNORECASE)
_SEED_NAME = re.compile(r"(.*[ _.-])?seed([ _.-]?id)?|random[ _.-]?state", re.IGNORECASE)
# Smaller sets of rows could have equal class counts by chance.
_MIN_COPY_ROWS = 20


class UndeclaredCopyDetector:
    """Checks the columns of `table` that are named like imputations or seeds.

    A name that imputation software writes is sufficient. Another, such as seed, could be a
    covariate's, so each of its values must also have the same class counts.
    """

    def __init__(
        self, table: FileTable, options: CommonOptions, assigned_columns: Collection[str]
    ) -> None:
        self._table = table
        self._options = options
        # By column, the row count of each pair of a value and an outcome.
        self.row_counts: dict[str, Counter[tuple[Label, Label]]] = {}
        if options.independent:
            return
        is_compare = isinstance(options, CompareOptions)
        for column in table.columns:
            is_imputation = is_imputation_column(column) or _IMPUTATION_NAME.fullmatch(column)
            is_seed = is_compare and _SEED_NAME.fullmatch(column)
            if (is_imputation or is_seed) and column not in assigned_columns:
                self.row_counts[column] = Counter()

    def scan_chunk(self, chunk: Chunk, parsed: ParsedColumns) -> None:
        """Add the rows of `chunk` to `row_counts`."""
        for column, counts in list(self.row_counts.items()):
            cells = chunk.frame[column]
            if is_nested_column(cells) or cells.nunique() > MAX_REPLICATES:
                del self.row_counts[column]
                continue
            # A joined file may lack the outcome.
            outcome = np.asarray(parsed.values.get(OUTCOME_KEY, np.zeros(len(cells))))
            pairs = pd.DataFrame({"value": np.asarray(cells), "outcome": outcome})
            counts.update(pairs.value_counts().to_dict())
            if len({value for value, _ in counts}) > MAX_REPLICATES:
                del self.row_counts[column]

    def check_rows(self) -> None:
        """Raise `InputError` if a column labels copies of the rows scanned."""
        for column, counts in self.row_counts.items():
            class_counts: dict[Label, Counter[Label]] = {}
            for (value, outcome), row_count in counts.items():
                class_counts.setdefault(value, Counter())[outcome] = row_count
            if len(class_counts) < 2:
                continue
            first, *others = class_counts.values()
            has_equal_counts = all(other == first for other in others)
            if is_imputation_column(column) or (
                has_equal_counts and first.total() >= _MIN_COPY_ROWS
            ):
                raise InputError(
                    format_column_location(self._table, column),
                    f"it labels {len(class_counts):,} copies of the rows. "
                    f"{self._format_remedy(column)} If the rows are distinct observations, add "
                    "--independent.",
                )

    def _format_remedy(self, column: str) -> str:
        name = shlex.quote(column)
        if _SEED_NAME.fullmatch(column):
            return (
                f"For training seeds, add --seed-column {name}, and name the rows' ids with --id."
            )
        if isinstance(self._options, AttributeOptions):
            return ATTRIBUTE_IMPUTATION_REMEDY
        return f"For multiple imputations, add --imputation {name}."
