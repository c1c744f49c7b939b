"""Dummy-coded terms, stored as one column index a row instead of as dense columns."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array, csr_array

from imvpy._types import Array, RowSelection
from imvpy._validation.labels import is_nested

# The largest table of pairwise column products that is kept in memory.
MAX_PRODUCT_ENTRIES = 20_000_000


def make_csc_matrix(
    row_indices: Sequence[Array], values: Sequence[Array], n_rows: int
) -> csc_array:
    """Build a sparse (n_rows, n_columns) matrix with the same number of entries in every column.

    `row_indices` and `values` have shape (entries_per_column, n_columns). This layout is already
    CSC, so the entries need no sorting.
    """
    entries_per_column = len(row_indices)
    n_columns = len(row_indices[0])
    indptr = np.arange(0, n_columns * entries_per_column + 1, entries_per_column, dtype=np.int32)
    indices = np.array(row_indices, np.int32).T.ravel()
    data = np.asarray(values).T.ravel()
    return csc_array((data, indices, indptr), (n_rows, n_columns))


class IndicatorBlock(NamedTuple):
    """The columns of a term that has at most one nonzero entry in each row."""

    # (n_rows,) the column of each row's entry.
    codes: Array
    # (n_rows,) the value of that entry. NaN means that the whole term is missing in the row.
    values: Array
    n_columns: int

    @classmethod
    def from_sparse(cls, matrix: csr_array) -> IndicatorBlock:
        has_entry = np.diff(matrix.indptr) > 0
        codes = np.zeros(len(has_entry), np.intp)
        values = np.zeros(len(has_entry))
        codes[has_entry] = matrix.indices
        values[has_entry] = matrix.data
        return cls(codes, values, matrix.shape[1])

    def take_rows(self, rows: RowSelection) -> IndicatorBlock:
        return IndicatorBlock(self.codes[rows], self.values[rows], self.n_columns)

    def mark_missing_rows(self) -> Array:
        return np.asarray(np.isnan(self.values))

    def to_dense(self) -> Array:
        """Return the (n_rows, n_columns) matrix."""
        one_hot = self.codes[:, None] == np.arange(self.n_columns)
        return np.asarray(one_hot * self.values[:, None])


class SparseGram(NamedTuple):
    """The Gram matrix of some columns, in an order whose factorisation stays sparse."""

    columns: Array
    matrix: csr_array


class IndicatorOperator:
    """Indicator blocks with no missing values, side by side, and preferably with the widest last.

    It implements the same operations as `MatrixOperator`.
    """

    def __init__(self, blocks: Sequence[IndicatorBlock]) -> None:
        self.blocks = blocks
        self.n_rows = len(blocks[0].codes)
        boundaries = np.cumsum([0, *(block.n_columns for block in blocks)])
        self._offsets = boundaries[:-1]
        self.n_columns = int(boundaries[-1])
        # The last block's columns are orthogonal, so its block of the Gram matrix is diagonal,
        # and a Newton step need not solve for them jointly.
        self.n_leading_columns = self.n_columns - blocks[-1].n_columns
        last_column = np.asarray(self.n_columns - 1)
        self.n_gram_entries = int(self.get_lower_gram_index(last_column, last_column)) + 1
        column_indices = [
            block.codes + offset for block, offset in zip(blocks, self._offsets, strict=True)
        ]
        values = [block.values for block in blocks]
        self._transpose = make_csc_matrix(column_indices, values, self.n_columns)
        self._matrix = self._transpose.T

    def __reduce__(self) -> tuple[type[IndicatorOperator], tuple[Sequence[IndicatorBlock]]]:
        # Derived and cached arrays must reach neither a worker process nor a cache key.
        return IndicatorOperator, (self.blocks,)

    def matvec(self, coef: Array) -> Array:
        """Map (n_fits, n_columns) coefficients to (n_fits, n_rows) linear predictors."""
        return np.asarray(self._matrix @ coef.T).T

    def rmatvec(self, weights: Array) -> Array:
        """Map (n_fits, n_rows) weights to (n_fits, n_columns) weighted column sums."""
        return np.asarray(self._transpose @ weights.T).T

    @cached_property
    def _squared_transpose(self) -> csc_array:
        return self._transpose.power(2)

    def compute_gram_diagonal(self, weights: Array) -> Array:
        """Map (n_fits, n_rows) weights to the (n_fits, n_columns) diagonals of the Gram matrices."""
        return np.asarray(self._squared_transpose @ weights.T).T

    @cached_property
    def max_abs(self) -> Array:
        """Each column's largest absolute value."""
        max_abs = np.zeros(self.n_columns)
        np.maximum.at(max_abs, self._transpose.indices, np.abs(self._transpose.data))
        return max_abs

    def get_lower_gram_index(self, row: Array, column: Array) -> Array:
        """Return the packed index of the Gram entries (row, column), where row >= column.

        The lower triangle is packed by rows. A row of the diagonal block stores only its leading
        columns and its diagonal entry.
        """
        n_leading = self.n_leading_columns
        n_triangle_rows = np.minimum(row, n_leading)
        triangle_size = n_triangle_rows * (n_triangle_rows + 1) // 2
        row_start = triangle_size + (row - n_triangle_rows) * (n_leading + 1)
        return np.asarray(row_start + np.minimum(column, n_leading))

    def _compute_pair_products(self, rows: slice) -> csc_array:
        """Multiply each block by itself and each earlier block, as (n_gram_entries, n_rows)."""
        row_starts = self.get_lower_gram_index(np.arange(self.n_columns), np.asarray(0))
        row_starts = row_starts.astype(np.int32)
        earlier_columns = []
        earlier_values = []
        gram_indices = []
        products = []
        for block, offset in zip(self.blocks, self._offsets, strict=True):
            columns = block.codes[rows] + offset
            values = block.values[rows]
            earlier_columns.append(np.minimum(columns, self.n_leading_columns).astype(np.int32))
            earlier_values.append(values)
            gram_indices += [row_starts[columns] + other for other in earlier_columns]
            products += [values * other for other in earlier_values]
        return make_csc_matrix(gram_indices, products, self.n_gram_entries)

    @cached_property
    def _all_pair_products(self) -> csc_array:
        return self._compute_pair_products(slice(None))

    def _iter_pair_products(self) -> Iterator[tuple[slice, csc_array]]:
        """Yield chunks of rows with their pair products, which are cached if one chunk suffices."""
        n_pairs = len(self.blocks) * (len(self.blocks) + 1) // 2
        chunk_size = MAX_PRODUCT_ENTRIES // n_pairs
        if chunk_size >= self.n_rows:
            yield slice(None), self._all_pair_products
            return
        for start in range(0, self.n_rows, chunk_size):
            rows = slice(start, start + chunk_size)
            yield rows, self._compute_pair_products(rows)

    def compute_weighted_gram(self, weights: Array) -> Array:
        """Map (n_fits, n_rows) weights to packed Gram matrices, (n_fits, n_gram_entries)."""
        gram = sum(products @ weights[:, rows].T for rows, products in self._iter_pair_products())
        return np.asarray(gram).T

    @cached_property
    def _nested_columns(self) -> tuple[Array, csr_array] | None:
        """The columns of the widest block and of all that it is nested in, widest first."""
        by_width = sorted(
            zip(self.blocks, self._offsets, strict=True), key=lambda item: -item[0].n_columns
        )
        widest, _ = by_width[0]
        ranges = []
        for block, offset in by_width:
            rows = np.flatnonzero(widest.values * block.values)
            if is_nested(widest.codes[rows], block.codes[rows]):
                ranges.append(np.arange(offset, offset + block.n_columns))
        if len(ranges) == 1:
            return None
        columns = np.concatenate(ranges)
        return columns, self._matrix[:, columns]

    def compute_nested_gram(self, weights: Array) -> SparseGram | None:
        """Return the Gram matrix of blocks such as `g` and `x:g`, for (n_rows,) `weights`."""
        if self._nested_columns is None:
            return None
        columns, matrix = self._nested_columns
        data = matrix.data * weights.repeat(np.diff(matrix.indptr))
        weighted = csr_array((data, matrix.indices, matrix.indptr), matrix.shape)
        return SparseGram(columns, matrix.T @ weighted)
