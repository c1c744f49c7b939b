"""Detect columns of cross-validation fold labels that no option names."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from imvpy._io.table import NUMERIC_KINDS, Chunk, is_nested_column
from imvpy._validation.errors import format_value

# The labels that rsample and caret write, such as Fold01, Fold2.Rep3 and Bootstrap07.
_FOLD_LABEL = re.compile(r"(fold|resample|bootstrap|split)[ _.-]?\d.*", re.IGNORECASE)
_REPEAT_LABEL = re.compile(r"rep(eat)?[ _.-]?\d+", re.IGNORECASE)
# The column in which --predictions numbers the expanding windows of --time. They are not folds.
FORECAST_WINDOW_COLUMN = "forecast_window"
_MIN_NUMBERED_FOLDS = 3
_MAX_NUMBERED_FOLDS = 20
# Stratified and grouped folds differ in size by a few rows, far less than random categories do.
_MAX_SIZE_DIFFERENCE = 3
# Part of a file has random fold sizes, so only a larger ratio between them rules a column out.
_MAX_PARTIAL_SIZE_RATIO = 2


def has_resample_labels(cells: pd.Series) -> bool:
    """Return whether every cell is the label of a fold or of a repeat."""
    return _match_all_cells(cells, _FOLD_LABEL) or _match_all_cells(cells, _REPEAT_LABEL)


def _match_all_cells(cells: pd.Series, pattern: re.Pattern[str]) -> bool:
    def is_match(cell: object) -> bool:
        return isinstance(cell, str) and pattern.fullmatch(cell.strip()) is not None

    if is_nested_column(cells):
        return False
    return is_match(cells.iloc[0]) and all(map(is_match, cells.unique()))


def _count_fold_numbers(cells: pd.Series) -> Counter[int] | None:
    """Return the row count of each number, or None if `cells` cannot be fold numbers."""
    if cells.dtype.kind not in NUMERIC_KINDS:
        return None
    numbers = cells.to_numpy()
    if cells.hasnans or not 0 <= numbers.min() <= numbers.max() <= _MAX_NUMBERED_FOLDS:
        return None
    integers = numbers.astype(np.intp, copy=False)
    if cells.dtype.kind == "f" and (integers != numbers).any():
        return None
    return +Counter(dict(enumerate(np.bincount(integers).tolist())))


class FoldColumnDetector:
    """Finds fold labels among `columns`, starting from the file's `first_chunk`.

    Attributes
    ----------
    labelled_columns
        The columns of labels such as Fold1.
    row_counts
        The row count of each value, for each column that may still hold fold numbers.
    """

    def __init__(self, first_chunk: Chunk, columns: Sequence[str]) -> None:
        frame = first_chunk.frame
        self.labelled_columns = [
            column for column in columns if _match_all_cells(frame[column], _FOLD_LABEL)
        ]
        self.row_counts = {
            column: Counter[int]() for column in columns if _may_have_fold_numbers(frame[column])
        }

    def scan_chunk(self, chunk: Chunk) -> None:
        """Add the rows of `chunk` to `row_counts`."""
        for column in list(self.row_counts):
            chunk_counts = _count_fold_numbers(chunk.frame[column])
            if chunk_counts is None:
                del self.row_counts[column]
            else:
                self.row_counts[column] += chunk_counts

    def format_advice(self) -> str | None:
        """Return a message that recommends --fold, or None if no column can hold fold labels."""
        numbered_columns = [
            column for column, counts in self.row_counts.items() if _is_equal_partition(counts)
        ]
        if self.labelled_columns:
            columns = self.labelled_columns
            evidence = "The labels of {} name folds. If they come from cross-validation"
        elif numbered_columns:
            columns = numbered_columns
            evidence = (
                "The numbers in {} divide the rows equally. If they are cross-validation folds"
            )
        else:
            return None
        names = " and ".join(map(format_value, columns))
        options = " or ".join(f"--fold {shlex.quote(column)}" for column in columns)
        return f"{evidence.format(names)}, add {options}, or the interval is too narrow."


def _may_have_fold_numbers(cells: pd.Series) -> bool:
    """Return whether a first chunk is sorted by its fold numbers, or has similar counts of them."""
    counts = _count_fold_numbers(cells)
    if counts is None:
        return False
    if cells.is_monotonic_increasing:
        return True
    has_similar_sizes = max(counts.values()) <= _MAX_PARTIAL_SIZE_RATIO * min(counts.values())
    return has_similar_sizes and len(counts) >= _MIN_NUMBERED_FOLDS


def _is_equal_partition(row_counts: Counter[int]) -> bool:
    """Return whether the keys count up from 0 or 1, and have nearly equal `row_counts`."""
    if len(row_counts) < _MIN_NUMBERED_FOLDS:
        return False
    is_consecutive = max(row_counts) - min(row_counts) + 1 == len(row_counts)
    size_difference = max(row_counts.values()) - min(row_counts.values())
    return is_consecutive and min(row_counts) <= 1 and size_difference <= _MAX_SIZE_DIFFERENCE
