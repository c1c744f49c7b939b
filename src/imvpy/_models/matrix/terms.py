"""A formula's term as the product of its factors, with imputation of missing and unseen values.

A missing or unseen factor takes its training mean, and the term's other factors keep their values.
So predictions depend neither on the reference level nor on the origin of a numeric variable.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import splu

from imvpy._models.frequencies import CountedRows
from imvpy._models.matrix.imputation import NestedFactors, count_codes, impute_mean
from imvpy._models.matrix.indicators import IndicatorBlock, make_csc_matrix
from imvpy._types import Array, Label, RowSelection
from imvpy._validation.labels import combine_codes

# Makes the normal equations of collinear indicators solvable.
_RIDGE_PENALTY = 1e-13
# Indicators with this many columns are always worth storing sparsely.
MIN_WIDE_COLUMNS = 16


def compute_row_kronecker(matrices: Sequence[Array], n_rows: int) -> Array:
    """Return the row-wise Kronecker product of (n_rows, k) matrices. The last varies fastest."""
    if not matrices:
        return np.ones((n_rows, 1))
    product = matrices[0]
    for matrix in matrices[1:]:
        n_columns = product.shape[1] * matrix.shape[1]
        product = (product[:, :, None] * matrix[:, None, :]).reshape(n_rows, n_columns)
    return product


def _is_indicator_coding(table: sparse.csr_array) -> bool:
    return bool(np.diff(table.indptr).max() <= 1)


class ImputedFactors(NamedTuple):
    """A term's imputed rows: the row-wise product of `numeric_product` and `codings[coding_index]`."""

    # (n_codings, n_coding_columns) the distinct codings of the categorical factors.
    codings: Array
    # (n_rows,)
    coding_index: Array
    # (n_rows, n_numeric_columns)
    numeric_product: Array


@dataclass(frozen=True)
class Term:
    """A term of a model matrix. A table's column lists no factors, unless it needs imputation."""

    name: Label
    categorical_factors: dict[str, pd.Categorical] = field(default_factory=dict)
    # Each has shape (n_rows, n_factor_columns), with NaN in the rows where it is missing.
    numeric_factors: Sequence[Array] = ()
    # (n_combinations, n_coding_columns) the contrast coding of each combination of levels, if any.
    coding_table: sparse.csr_array | None = None
    # All terms of a formula share these.
    nested_factors: NestedFactors = field(default_factory=NestedFactors)

    @property
    def is_interaction(self) -> bool:
        return len(self.categorical_factors) + len(self.numeric_factors) > 1

    @property
    def level_counts(self) -> list[int]:
        return [len(factor.categories) for factor in self.categorical_factors.values()]

    @property
    def n_combinations(self) -> int:
        return math.prod(self.level_counts)

    def get_combination_index(self, rows: RowSelection) -> Array:
        """Return each row's index into `coding_table`, or -1 if one of its levels is missing."""
        index = np.zeros(1, np.intp)
        is_complete = np.ones(1, bool)
        for factor in self.categorical_factors.values():
            codes = factor.codes[rows]
            index = index * len(factor.categories) + codes
            is_complete = is_complete & (codes >= 0)
        return np.where(is_complete, index, -1)

    def list_level_codes(self, rows: RowSelection) -> list[Array]:
        """Return the codes of `rows` that determine their coding, including any imputed levels."""
        codes = [factor.codes[rows] for factor in self.categorical_factors.values()]
        return codes + self.nested_factors.list_codes(self.categorical_factors, rows)

    def _count_combinations(self, train: CountedRows) -> Array:
        codes = self.get_combination_index(train.indices)
        return count_codes(codes, self.n_combinations, train.frequencies)

    def count_stored_columns(self) -> int:
        """Return the most entries that a model matrix stores for each row of this term."""
        n_numeric_columns = math.prod(factor.shape[1] for factor in self.numeric_factors)
        table = self.coding_table
        if table is None or (table.shape[1] >= MIN_WIDE_COLUMNS and _is_indicator_coding(table)):
            return n_numeric_columns
        return n_numeric_columns * int(table.shape[1])

    def encode_columns(self, n_rows: int) -> list[Array | IndicatorBlock]:
        """Return the term's columns: one array, or indicators for each of its numeric columns.

        A row with a missing factor is NaN.
        """
        numeric_product = compute_row_kronecker(self.numeric_factors, n_rows)
        table = self.coding_table
        if table is None:
            return [numeric_product]
        index = self.get_combination_index(slice(None))
        numeric_product = np.where(index[:, None] < 0, np.nan, numeric_product)
        min_columns = 2 if numeric_product.shape[1] == 1 else MIN_WIDE_COLUMNS
        if table.shape[1] < min_columns or not _is_indicator_coding(table):
            return [compute_row_kronecker([numeric_product, table.toarray()[index]], n_rows)]
        codes, values, n_columns = IndicatorBlock.from_sparse(table).take_rows(index)
        return [IndicatorBlock(codes, values * column, n_columns) for column in numeric_product.T]

    def mark_unseen_rows(self, train: CountedRows, rows: Array) -> Array:
        """Mark those of `rows` whose combination of levels occurs in no row of `train`."""
        if self.categorical_factors:
            counts = self._count_combinations(train)
            if not counts.all():
                # The appended entry is for the index -1: a missing level is not an unseen one.
                is_unseen = np.append(counts == 0, False)
                return np.asarray(is_unseen[self.get_combination_index(rows)])
        return np.zeros(len(rows), bool)

    def impute_factors(self, train: CountedRows, rows: Array) -> ImputedFactors:
        """Impute the missing and unseen factors of the row indices `rows`, from those in `train`."""
        imputed = [impute_mean(factor, train, rows) for factor in self.numeric_factors]
        numeric_product = compute_row_kronecker(imputed, len(rows))
        if self.coding_table is None:
            return ImputedFactors(np.ones((1, 1)), np.zeros(len(rows), np.intp), numeric_product)

        factors = self.categorical_factors
        level_counts = self.level_counts
        coding_index = combine_codes(self.list_level_codes(rows))
        n_codings = int(coding_index.max()) + 1
        example_rows = np.empty(n_codings, np.intp)
        example_rows[coding_index] = rows

        level_weights = [
            self.nested_factors.compute_level_weights(name, factor, train, example_rows)
            for name, factor in factors.items()
        ]
        weights = compute_row_kronecker(level_weights, n_codings)
        weights = _redistribute_unseen_weights(
            weights.reshape(n_codings, *level_counts),
            self._count_combinations(train).reshape(level_counts),
        )
        return ImputedFactors(weights @ self.coding_table, coding_index, numeric_product)

    def impute_known_levels(self, train: CountedRows, rows: Array) -> tuple[Array, Array]:
        """Impute the rows of an indicator term that lack only a number, and so stay indicators.

        Return their (n_rows,) mask, and their (n_marked, n_numeric_columns) entries.
        """
        assert self.coding_table is not None
        index = self.get_combination_index(rows)
        is_known = (index >= 0) & ~self.mark_unseen_rows(train, rows)
        imputed = [impute_mean(factor, train, rows[is_known]) for factor in self.numeric_factors]
        values = IndicatorBlock.from_sparse(self.coding_table).values[index[is_known], None]
        return is_known, values * compute_row_kronecker(imputed, len(values))

    def impute_columns(self, train: CountedRows, rows: Array) -> Array:
        """Return the (n_rows, n_columns) columns of rows with a missing or unseen factor."""
        codings, coding_index, numeric_product = self.impute_factors(train, rows)
        return compute_row_kronecker([numeric_product, codings[coding_index]], len(rows))


class IndicatorColumns(NamedTuple):
    """One block of indicators in a model matrix."""

    block: IndicatorBlock
    term: Term
    columns: slice
    # The column of the term's numeric factors that multiplies its levels.
    numeric_index: int


def _make_margin_indicators(shape: tuple[int, ...]) -> sparse.csc_array:
    """Return (n_margins, n_combinations) indicators of each combination of all factors but one."""
    grid = np.arange(np.prod(shape)).reshape(shape)
    margin_indices = []
    n_margins = 0
    for axis in range(len(shape)):
        margin_keys = np.broadcast_to(grid.min(axis, keepdims=True), shape).ravel()
        distinct_keys, margin_index = np.unique(margin_keys, return_inverse=True)
        margin_indices.append(n_margins + margin_index)
        n_margins += len(distinct_keys)
    return make_csc_matrix(margin_indices, [np.ones(grid.size)] * len(shape), n_margins)


def _redistribute_unseen_weights(weights: Array, counts: Array) -> Array:
    """Move the weight of unseen combinations of levels onto those that occur in training.

    An unseen combination gets the prediction of weighted least squares without the highest-order
    interaction. `counts` holds the training counts, with one axis a factor. `weights` has shape
    (n_rows, *counts.shape), and the result has shape (n_rows, counts.size).
    """
    unseen_weights = weights * (counts == 0)
    weights = weights.reshape(len(weights), counts.size)
    if not (unseen_weights.any() and counts.any()):
        return weights
    # A margin may be unseen too. The recursion imputes it as the lower-order term does.
    margin_weights = [
        _redistribute_unseen_weights(unseen_weights.sum(axis + 1), counts.sum(axis))
        for axis in range(counts.ndim)
    ]
    margins = _make_margin_indicators(counts.shape)
    unseen_weights = unseen_weights.reshape(weights.shape)
    frequencies = counts.ravel() / counts.sum()
    mean_weights = unseen_weights.sum(axis=1)[:, None] * frequencies
    gram = (margins * frequencies) @ margins.T + _RIDGE_PENALTY * sparse.eye_array(margins.shape[0])
    rhs = np.hstack(margin_weights).T - margins @ mean_weights.T
    margin_effects = splu(sparse.csc_array(gram)).solve(rhs)
    adjustment = (margins.T @ margin_effects).T * frequencies
    return np.asarray(weights - unseen_weights + mean_weights + adjustment)
