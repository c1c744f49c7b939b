"""Encode a table's columns as a model matrix."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from imvpy._models.matrix.indicators import IndicatorBlock
from imvpy._models.matrix.model_matrix import ColumnBlock, ModelMatrix
from imvpy._models.matrix.size_limits import (
    check_category_count,
    check_column_count,
    check_stored_entries,
)
from imvpy._models.matrix.terms import MIN_WIDE_COLUMNS, Term
from imvpy._types import Array, Label
from imvpy._validation.arrays import convert_to_days, describe_column, to_numbers
from imvpy._validation.errors import (
    InputError,
    format_value,
)
from imvpy._validation.features import Features
from imvpy._validation.labels import factorize_labels


def is_numeric(column: pd.Series) -> bool:
    """Return whether `column` has a numeric or boolean dtype."""
    return bool(pd.api.types.is_numeric_dtype(column.dtype))


def convert_to_float(column: pd.Series) -> Array | None:
    """Return numbers of any type as floats, and dates as days. Return None for categories."""
    if column.dtype == object:
        inferred_type = pd.api.types.infer_dtype(column, skipna=True)
        if inferred_type in ("date", "datetime"):
            column = pd.to_datetime(column)
        elif inferred_type in ("integer", "floating", "mixed-integer-float", "decimal"):
            return to_numbers(column, "X").astype(np.float64)
    if column.dtype.kind in "mM":
        return convert_to_days(column)
    if not is_numeric(column):
        return None
    return np.asarray(column.to_numpy(np.float64, na_value=np.nan))


def _check_no_infinity(name: Label, values: Array) -> None:
    is_infinite = np.isinf(values)
    if is_infinite.any():
        row = int(is_infinite.argmax())
        problem = (
            f"{format_value(values[row])} is not a usable value. Correct it or leave it empty."
        )
        raise InputError(describe_column(name), problem, row)


def _encode_categories(name: Label, column: pd.Series) -> IndicatorBlock:
    """Return one indicator for each category, and one for missing values if there are any."""
    factor = factorize_labels(column, describe_column(name))
    check_category_count(name, len(factor.categories))
    distinct_codes, codes = np.unique(factor.codes, return_inverse=True)
    return IndicatorBlock(codes, np.ones(len(codes)), len(distinct_codes))


def encode_table(features: Features, column_indices: Sequence[int]) -> ModelMatrix:
    """Encode each column as one term: one-hot, or numeric with an indicator of missing values."""
    blocks = []
    terms = {}
    n_columns = n_sparse_zeros = 0
    for index in column_indices:
        name = features.names[index]
        column = features.get_column(index)
        values = convert_to_float(column)
        terms[index] = Term(name)
        if values is None:
            indicators = _encode_categories(name, column)
            blocks.append(ColumnBlock(index, indicators, is_standardized=False))
            n_columns += indicators.n_columns
            if indicators.n_columns >= MIN_WIDE_COLUMNS:
                n_sparse_zeros += indicators.n_columns - 1
        else:
            _check_no_infinity(name, values)
            blocks.append(ColumnBlock(index, values, is_standardized=True))
            n_columns += 1
            missing_mask = np.isnan(values)
            if missing_mask.any():
                blocks.append(ColumnBlock(index, missing_mask, is_standardized=False))
                n_columns += 1
                terms[index] = Term(name, numeric_factors=[values[:, None]])
        check_column_count("features", n_columns)
        check_stored_entries("features", len(features), n_columns - n_sparse_zeros)
    return ModelMatrix.from_blocks(blocks, len(features), terms)
