"""Detect two columns that hold one model's probabilities of the event and of the nonevent."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from imvpy._io.number_parsing import parse_numbers
from imvpy._io.table import Chunk
from imvpy._types import Array, Label
from imvpy._validation.class_columns import match_columns
from imvpy._validation.labels import parse_truth_value

# Evenly spaced rows, up to about this many, rule out most pairs at little cost.
_SCREENED_ROWS = 100
# Two probabilities that are rounded to two decimals sum to 1 within this.
_MAX_SUM_ERROR = 0.0101
# Different models also sum to nearly 1 if both stay near 0.5, so the error must be small
# relative to the range of the probabilities.
_MAX_ERROR_TO_RANGE_RATIO = 0.1
# Names for the nonevent and the event of an outcome that is 0/1, yes/no or true/false.
_BINARY_CLASS_NAMES = (("negative", "positive"), ("no", "yes"), ("false", "true"))


def find_complementary_pairs(chunk: Chunk, columns: Sequence[str]) -> list[tuple[str, str]]:
    """Return disjoint pairs of `columns` that sum to 1 in every complete row of `chunk`."""
    row_step = 1 + len(chunk.frame) // _SCREENED_ROWS
    screened_chunk = replace(chunk, frame=chunk.frame.iloc[::row_step])
    screened_values = np.array([parse_numbers(screened_chunk, column).values for column in columns])

    pairs = []
    paired_columns = set[str]()
    for index, first in enumerate(columns):
        sum_errors = np.abs(screened_values[index] + screened_values[:index] - 1)
        for other_index in np.flatnonzero(~(sum_errors > _MAX_SUM_ERROR).any(axis=1)):
            pair = (columns[int(other_index)], first)
            if paired_columns.isdisjoint(pair) and _are_complementary(
                *(parse_numbers(chunk, column).values for column in pair)
            ):
                pairs.append(pair)
                paired_columns.update(pair)
    return pairs


def _are_complementary(first: Array, second: Array) -> bool:
    sum_errors = np.abs(first + second - 1)
    is_complete = np.isfinite(sum_errors)
    if not is_complete.any():
        return False
    tolerance = min(_MAX_SUM_ERROR, _MAX_ERROR_TO_RANGE_RATIO * np.ptp(first[is_complete]))
    return bool(sum_errors[is_complete].max() < tolerance)


def match_binary_columns(pair: Sequence[str], labels: Sequence[Label]) -> dict[str, Label] | None:
    """Map the nonevent's and then the event's column to its label, or return None if unknown."""
    label_by_truth_value = {parse_truth_value(label): label for label in labels}
    if label_by_truth_value.keys() != {0, 1}:
        return None
    for class_names in _BINARY_CLASS_NAMES:
        name_by_column = match_columns(pair, class_names)
        if name_by_column:
            column_by_name = {name: column for column, name in name_by_column.items()}
            return {
                column_by_name[name]: label_by_truth_value[truth_value]
                for truth_value, name in enumerate(class_names)
            }
    return None
