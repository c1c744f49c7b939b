"""Matrix products with a model matrix X, whose categorical columns are stored once a pattern.

A covariate pattern is a distinct combination of categories. Rows with the same pattern share its
columns. The Gram matrix X'WX is symmetric, so only its lower triangle is stored, packed in a vector.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from imvpy._models.matrix.indicators import (
    MAX_PRODUCT_ENTRIES,
    IndicatorOperator,
    SparseGram,
    make_csc_matrix,
)
from imvpy._types import Array, RowSelection

# A dense Gram matrix and its diagonal are computed in chunks that fit in the CPU cache.
_MIN_CHUNK_ROWS = 4096
_CHUNK_ENTRIES = 1 << 16
# With fewer fits than this, a table of pairwise column products costs more than it saves.
_MIN_FITS_FOR_PRODUCT_TABLE = 3


class PatternColumns(NamedTuple):
    """Columns that are constant within each covariate pattern."""

    # It has one row for each pattern.
    operator: MatrixOperator | IndicatorOperator
    # (n_rows,) each data row's pattern.
    pattern_index: Array


class MatrixOperator:
    """The dense columns, given as an (n_dense, n_rows) array, followed by any pattern columns.

    The columns after the first `n_leading_columns` form a diagonal block of the Gram matrix.
    """

    # Whether the Gram matrices are those of the products, or only approximate them.
    has_exact_gram = True

    def __init__(self, dense_columns: Array, patterns: PatternColumns | None = None) -> None:
        self.dense_columns = dense_columns
        self.patterns = patterns
        self._n_dense, self.n_rows = dense_columns.shape
        self.n_columns: int = self._n_dense
        self.n_leading_columns: int = self._n_dense
        # The packed Gram matrix has three sections: dense by dense, dense by pattern (the cross
        # section), and pattern by pattern.
        self._cross_offset = self._n_dense * (self._n_dense + 1) // 2
        self.n_gram_entries: int = self._cross_offset
        if patterns is not None:
            self.n_columns += patterns.operator.n_columns
            self.n_leading_columns += patterns.operator.n_leading_columns
            self._pattern_offset = self._cross_offset + self._n_dense * patterns.operator.n_columns
            self.n_gram_entries = self._pattern_offset + patterns.operator.n_gram_entries

    def take_rows(self, rows: RowSelection) -> MatrixOperator:
        patterns = self.patterns
        if patterns is not None:
            patterns = PatternColumns(patterns.operator, patterns.pattern_index[rows])
        return MatrixOperator(self.dense_columns[:, rows].copy(), patterns)

    @cached_property
    def float32(self) -> MatrixOperator:
        """A copy whose dense columns have single precision."""
        return MatrixOperator(self.dense_columns.astype(np.float32), self.patterns)

    @cached_property
    def _aggregator(self) -> csc_array:
        """The sparse (n_patterns, n_rows) matrix that sums rows within each pattern."""
        assert self.patterns is not None
        operator, pattern_index = self.patterns
        return make_csc_matrix([pattern_index], [np.ones(self.n_rows)], operator.n_rows)

    @cached_property
    def _dense_rows(self) -> Array:
        """The dense columns as a C-contiguous (n_rows, n_dense) array."""
        return np.ascontiguousarray(self.dense_columns.T)

    def matvec(self, coef: Array, out: Array | None = None) -> Array:
        """Map (n_fits, n_columns) coefficients to (n_fits, n_rows) linear predictors."""
        logits: Array = np.matmul(coef[:, : self._n_dense], self.dense_columns, out=out)
        if self.patterns is not None:
            pattern_logits = self._multiply_patterns(coef[:, self._n_dense :])
            logits += pattern_logits.take(self.patterns.pattern_index, axis=1)
        return logits

    def rmatvec(self, weights: Array) -> Array:
        """Map (n_fits, n_rows) weights to (n_fits, n_columns) weighted column sums."""
        # Unlike @, np.dot releases the GIL even when its result is small.
        dense_sums: Array = np.dot(weights, self.dense_columns.T)
        if self.patterns is None:
            return dense_sums
        pattern_weights = (self._aggregator @ weights.T).T
        return np.hstack([dense_sums, self._sum_patterns(pattern_weights)])

    def compute_gram_diagonal(self, weights: Array) -> Array:
        """Map (n_fits, n_rows) weights to the (n_fits, n_columns) diagonals of the Gram matrices."""
        columns = self.dense_columns
        row_weights = weights.astype(columns.dtype, copy=False)
        n_chunks = max(1, min(self._n_dense, columns.size // _CHUNK_ENTRIES))
        chunks = np.array_split(columns, n_chunks)
        dense_sums = np.hstack([np.dot(row_weights, np.square(chunk).T) for chunk in chunks])
        if self.patterns is None:
            return dense_sums
        pattern_weights = (self._aggregator @ weights.T).T
        return np.hstack([dense_sums, self._sum_squared_patterns(pattern_weights)])

    def _multiply_patterns(self, coef: Array) -> Array:
        assert self.patterns is not None
        return self.patterns.operator.matvec(coef)

    def _sum_patterns(self, weights: Array) -> Array:
        assert self.patterns is not None
        return self.patterns.operator.rmatvec(weights)

    def _sum_squared_patterns(self, weights: Array) -> Array:
        assert self.patterns is not None
        return self.patterns.operator.compute_gram_diagonal(weights)

    @cached_property
    def mean_squares(self) -> Array:
        """Each column's mean square."""
        return np.asarray(self.compute_gram_diagonal(np.ones((1, self.n_rows)))[0] / self.n_rows)

    @cached_property
    def max_abs(self) -> Array:
        """Each column's largest absolute value."""
        max_abs: Array = np.maximum(self.dense_columns.max(axis=1), -self.dense_columns.min(axis=1))
        if self.patterns is None:
            return max_abs
        return np.append(max_abs, self.patterns.operator.max_abs)

    def get_lower_gram_index(self, row: Array, column: Array) -> Array:
        """Return the packed index of the Gram entries (row, column), where row >= column."""
        dense_index: Array = row * (row + 1) // 2 + column
        if self.patterns is None:
            return dense_index
        n_dense = self._n_dense
        operator = self.patterns.operator
        cross_index = self._cross_offset + column * operator.n_columns + row - n_dense
        inner_index = operator.get_lower_gram_index(row - n_dense, column - n_dense)
        other_index = np.where(column < n_dense, cross_index, self._pattern_offset + inner_index)
        return np.where(row < n_dense, dense_index, other_index)

    def get_gram_index(self, row: Array, column: Array) -> Array:
        """Return the packed index of the Gram entries (row, column). The arguments broadcast."""
        return self.get_lower_gram_index(np.maximum(row, column), np.minimum(row, column))

    @cached_property
    def _triangle_indices(self) -> tuple[Array, Array]:
        return np.tril_indices(self._n_dense)

    @cached_property
    def _pair_products(self) -> Array:
        """The product of each pair of dense columns, of shape (n_rows, n_pairs)."""
        columns = self.dense_columns
        return np.vstack([columns[: index + 1] * column for index, column in enumerate(columns)]).T

    def _compute_dense_gram(self, weights: Array) -> Array:
        """Return the dense-by-dense section for (n_fits, n_rows) weights."""
        n_fits = len(weights)
        table_entries = self.n_rows * self._cross_offset
        if n_fits >= _MIN_FITS_FOR_PRODUCT_TABLE and table_entries <= MAX_PRODUCT_ENTRIES:
            weights = weights.astype(self._pair_products.dtype, copy=False)
            return np.asarray(np.dot(weights, self._pair_products))
        grams = np.zeros((n_fits, self._n_dense, self._n_dense))
        chunk_size = max(_MIN_CHUNK_ROWS, _CHUNK_ENTRIES // self._n_dense)
        for start in range(0, self.n_rows, chunk_size):
            rows = slice(start, start + chunk_size)
            chunk = self.dense_columns[:, rows]
            for gram, fit_weights in zip(grams, weights[:, rows], strict=True):
                gram += np.dot(chunk * fit_weights, chunk.T)
        row_indices, column_indices = self._triangle_indices
        return grams[:, row_indices, column_indices]

    def _compute_cross_sums(self, first: Array, second: Array) -> list[Array]:
        """Return the pattern columns' sums, weighted by each product of a `first` and a `second`.

        `first` has shape (n_first, n_rows), and `second` has shape (n_rows, n_second). The result
        has n_first arrays of shape (n_second, n_pattern_columns).
        """
        assert self.patterns is not None
        aggregator = self._aggregator
        sums = []
        for vector in first:
            weighted = csc_array((vector, aggregator.indices, aggregator.indptr), aggregator.shape)
            sums.append(self.patterns.operator.rmatvec((weighted @ second).T))
        return sums

    def compute_weighted_gram(self, weights: Array) -> Array:
        """Map (n_fits, n_rows) weights to packed Gram matrices, (n_fits, n_gram_entries)."""
        dense_gram = self._compute_dense_gram(weights)
        if self.patterns is None:
            return dense_gram
        n_fits = len(weights)
        row_weights = np.ascontiguousarray(weights.T)
        # The cross section is symmetric in weights and dense columns, so loop over the fewer.
        if n_fits < self._n_dense:
            cross_gram = np.stack(self._compute_cross_sums(weights, self._dense_rows), axis=0)
        else:
            cross_gram = np.stack(self._compute_cross_sums(self.dense_columns, row_weights), axis=1)
        pattern_weights = (self._aggregator @ row_weights).T
        pattern_gram = self.patterns.operator.compute_weighted_gram(pattern_weights)
        return np.hstack([dense_gram, cross_gram.reshape(n_fits, -1), pattern_gram])

    def compute_nested_gram(self, weights: Array) -> SparseGram | None:
        """Return the Gram matrix of blocks such as `g` and `x:g`, for (n_rows,) `weights`."""
        if self.patterns is None:
            return None
        gram = self.patterns.operator.compute_nested_gram(self._aggregator @ weights)
        if gram is None:
            return None
        return gram._replace(columns=gram.columns + self._n_dense)

    @cached_property
    def _square_index(self) -> tuple[Array, Array]:
        """The packed index of every Gram entry, and the mask of those that are stored."""
        columns = np.arange(self.n_columns)
        rows = columns[:, None]
        is_stored = (np.minimum(rows, columns) < self.n_leading_columns) | (rows == columns)
        return self.get_gram_index(rows, columns), is_stored

    def unpack_gram(self, packed: Array) -> Array:
        """Map (..., n_gram_entries) packed Gram matrices to (..., n_columns, n_columns)."""
        index, is_stored = self._square_index
        return np.asarray(packed[..., index] * is_stored)
