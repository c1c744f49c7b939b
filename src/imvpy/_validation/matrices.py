"""Validation of the IMV matrices that users pass in for plotting or averaging."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from imvpy._types import Array, Label
from imvpy._validation.arrays import get_column_names, is_library_instance, is_table, to_numbers
from imvpy._validation.errors import InputError, format_list


class LabeledMatrix(NamedTuple):
    """Values of shape (n_rows, n_columns), with the input's row and column labels if it had any."""

    values: Array
    rows: list[Label] | None
    columns: list[Label] | None


def read_matrix(matrix: object, argument: str) -> LabeledMatrix:
    """Validate a two-dimensional table of scores. NaN is allowed, and infinity is not."""
    values = to_numbers(matrix, argument).astype(np.float64)
    if values.ndim != 2 or not values.size:
        raise InputError(
            argument, f"expected rows and columns of scores, not shape {values.shape}."
        )
    is_infinite = np.isinf(values)
    if is_infinite.any():
        row = int(is_infinite.any(axis=1).argmax())
        raise InputError(argument, "a score is infinite. Use NaN where there is no score.", row)

    row_labels = None
    if is_library_instance(matrix, "pandas", "DataFrame"):
        row_labels = matrix.index.tolist()
    column_labels = None
    if is_table(matrix):
        column_labels = get_column_names(matrix)
    return LabeledMatrix(values, row_labels, column_labels)


def resolve_axis_labels(
    labels: Iterable[Any] | None, default_labels: list[Label] | None, n_labels: int
) -> list[Label]:
    """Return `labels` if there are any, or else `default_labels`, or else ``0..n_labels-1``."""
    if labels is None:
        labels = default_labels or range(n_labels)
    label_list = list(labels)
    if len(label_list) != n_labels:
        raise InputError(
            "labels", f"there are {len(label_list)} for {n_labels} classes. Give one for each."
        )
    return label_list


def read_aligned_matrices(matrices: Sequence[object] | Array, argument: str) -> Array:
    """Stack matrices that have identical labels into shape (n_matrices, n_rows, n_columns)."""
    if not isinstance(matrices, list | tuple | np.ndarray) or not len(matrices):
        raise InputError(argument, "expected a list of at least one matrix.")
    arrays = [to_numbers(matrix, f"{argument}[{index}]") for index, matrix in enumerate(matrices)]
    for index, (matrix, array) in enumerate(zip(matrices, arrays, strict=True)):
        has_expected_shape = array.ndim == 2 and array.shape == arrays[0].shape
        if not has_expected_shape or not _have_same_labels(matrices[0], matrix):
            location = f"{argument}[{index}]"
            actual = _describe_matrix(read_matrix(matrix, location))
            expected = _describe_matrix(read_matrix(matrices[0], location))
            raise InputError(
                location,
                f"it is not aligned with the first: {actual} against {expected}. Give every matrix "
                "the same models in the same order, with .loc[order, order].",
            )
    return np.array(arrays, np.float64)


def _have_same_labels(first: object, second: object) -> bool:
    if is_library_instance(first, "pandas", "DataFrame") and isinstance(second, type(first)):
        return bool(first.index.equals(second.index) and first.columns.equals(second.columns))
    first_matrix = read_matrix(first, "")
    second_matrix = read_matrix(second, "")
    return first_matrix.rows == second_matrix.rows and first_matrix.columns == second_matrix.columns


def _describe_matrix(matrix: LabeledMatrix) -> str:
    if matrix.rows is None or matrix.columns is None:
        return f"shape {matrix.values.shape}"
    return f"rows {format_list(matrix.rows)} and columns {format_list(matrix.columns)}"
