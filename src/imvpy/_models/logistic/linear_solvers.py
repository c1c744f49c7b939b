"""Direct solution of Newton's linear systems, for many subsets of a matrix's columns at once.

Coefficients have shape (n_fits, n_logits, n_columns), with one logit for each class after the first.
Packed Hessians have shape (n_fits, n_logit_pairs, n_gram_entries), where the pairs of logits are
those of the lower triangle.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from imvpy._models.matrix.linear_operator import MatrixOperator
from imvpy._types import Array


class _BlockIndices(NamedTuple):
    """Indices into a packed Hessian, each of shape (n_subsets, height, width)."""

    leading: Array
    cross: Array
    diagonal: Array


class SubsetIndexer:
    """The indices of each subset's linear system within a packed Hessian.

    `subsets` is an (n_subsets, n_columns) mask. `diagonal`, of shape (n_logit_pairs, n_columns), is
    added to every Hessian. Each system has a leading block, a diagonal block and a cross block.
    """

    def __init__(self, matrix: MatrixOperator, subsets: Array, diagonal: Array) -> None:
        self.subsets = subsets
        self.diagonal = diagonal
        self.n_leading_columns = matrix.n_leading_columns
        all_columns = np.arange(matrix.n_columns)
        self.diagonal_index = matrix.get_gram_index(all_columns, all_columns)

        # Each subset's leading columns come first, padded to one width with excluded columns.
        leading_mask = subsets[:, : matrix.n_leading_columns]
        width = max(1, leading_mask.sum(axis=1).max())
        self.leading_columns = np.argsort(~leading_mask, axis=1, kind="stable")[:, :width]
        self._matrix = matrix

        self.n_logits = math.isqrt(2 * len(diagonal))
        first_logits, second_logits = np.nonzero(np.tri(self.n_logits))
        self.is_same_logit = first_logits == second_logits
        pair_indices = np.arange(len(first_logits))
        self.logit_pair_index = np.empty((self.n_logits, self.n_logits), int)
        self.logit_pair_index[first_logits, second_logits] = pair_indices
        self.logit_pair_index[second_logits, first_logits] = pair_indices

    @cached_property
    def block_indices(self) -> _BlockIndices:
        """Computed on first use, since their size is quadratic in the number of columns."""
        matrix = self._matrix
        is_included = np.take_along_axis(self.subsets, self.leading_columns, axis=1)
        # Excluded columns get rows of the identity, from a zero and a one appended to the Hessian.
        zero_index = matrix.n_gram_entries
        one_index = zero_index + 1
        block_columns = self.leading_columns[:, None, :]
        leading = np.where(
            is_included[..., None] & is_included[:, None, :],
            matrix.get_gram_index(self.leading_columns[..., None], block_columns),
            zero_index + np.eye(is_included.shape[1], dtype=int),
        )
        trailing_columns = np.arange(matrix.n_leading_columns, matrix.n_columns)[:, None]
        trailing_mask = self.subsets[:, trailing_columns]
        cross = np.where(
            trailing_mask & is_included[:, None, :],
            matrix.get_gram_index(trailing_columns, block_columns),
            zero_index,
        )
        diagonal = np.where(trailing_mask, self.diagonal_index[trailing_columns], one_index)
        return _BlockIndices(leading, cross, diagonal)

    def extend_hessians(self, hessians: Array) -> Array:
        """Copy packed Hessians, adding the diagonal and appending the two padding entries."""
        n_hessians, n_logit_pairs, n_gram_entries = hessians.shape
        extended = np.zeros((n_hessians, n_logit_pairs, n_gram_entries + 2))
        extended[..., :n_gram_entries] = hessians
        extended[:, self.is_same_logit, -1] = 1
        extended[..., self.diagonal_index] += self.diagonal
        return extended

    def gather_block(self, extended: Array, block_index: Array) -> Array:
        """Unpack one block of each system from the result of `extend_hessians`.

        `block_index` has shape (n_fits, height, width), and the result has shape
        (n_fits, height * n_logits, width * n_logits).
        """
        n_fits, height, _ = block_index.shape
        hessian_offsets = np.arange(0, extended.size, extended[0].size)
        offsets = self.logit_pair_index * extended.shape[2] + hessian_offsets[:, None, None]
        block = extended.take(block_index[:, :, None, :, None] + offsets[:, None, :, None, :])
        return np.asarray(block.reshape(n_fits, height * self.n_logits, -1))


class SchurSolver:
    """Solves the systems of the subsets with indices `fits`, eliminating the diagonal block first.

    `hessians` holds one packed Hessian for each fit, or one for all. With `invert`, the Schur
    complement is inverted once, which is faster when `solve` is called many times.
    """

    def __init__(
        self, indexer: SubsetIndexer, hessians: Array, fits: Array, invert: bool = False
    ) -> None:
        n_logits = indexer.n_logits
        self._n_leading = indexer.n_leading_columns
        self._n_trailing = indexer.block_indices.diagonal.shape[1]
        self._column_mask = indexer.subsets[fits, :, None]
        self._leading_index = (np.arange(len(fits))[:, None], indexer.leading_columns[fits])

        extended = indexer.extend_hessians(hessians)
        self._complement = indexer.gather_block(extended, indexer.block_indices.leading[fits])
        if self._n_trailing:
            blocks = indexer.gather_block(extended, indexer.block_indices.diagonal[fits])
            blocks = blocks.reshape(len(fits), self._n_trailing, n_logits, n_logits)
            if n_logits == 1:
                self._block_inverses = 1 / blocks
            else:
                self._block_inverses = np.linalg.inv(blocks)
            self._cross = indexer.gather_block(extended, indexer.block_indices.cross[fits])
            self._solved_cross = self._solve_diagonal_block(self._cross)
            self._complement -= self._cross.mT @ self._solved_cross
        self._complement_inverse = None
        if invert:
            self._complement_inverse = np.linalg.inv(self._complement)

    def _solve_diagonal_block(self, rhs: Array) -> Array:
        """Solve for `rhs` of shape (n_fits, n_trailing * n_logits, n_rhs)."""
        n_fits, n_trailing, n_logits, _ = self._block_inverses.shape
        blocks = rhs.reshape(n_fits, n_trailing, n_logits, -1)
        if n_logits == 1:
            return np.asarray(self._block_inverses * blocks).reshape(rhs.shape)
        return np.asarray(self._block_inverses @ blocks).reshape(rhs.shape)

    def _solve_complement(self, rhs: Array) -> Array:
        """Solve for `rhs` of shape (n_fits, width * n_logits, 1)."""
        if self._complement_inverse is None:
            return np.linalg.solve(self._complement, rhs)
        return np.asarray(self._complement_inverse @ rhs)

    def solve(self, rhs: Array) -> Array:
        """Solve for `rhs` of shape (n_fits, n_logits, n_columns). Excluded columns get zero."""
        n_fits, n_logits, _ = rhs.shape
        rhs = rhs.mT * self._column_mask
        solution = np.zeros(rhs.shape)
        leading_rhs = rhs[self._leading_index].reshape(n_fits, -1, 1)
        if self._n_trailing:
            trailing_rhs = rhs[:, self._n_leading :].reshape(n_fits, -1, 1)
            trailing = self._solve_diagonal_block(trailing_rhs)
            leading = self._solve_complement(leading_rhs - self._cross.mT @ trailing)
            trailing = trailing - self._solved_cross @ leading
            solution[:, self._n_leading :] = trailing.reshape(n_fits, self._n_trailing, -1)
        else:
            leading = self._solve_complement(leading_rhs)
        solution[self._leading_index] = leading.reshape(n_fits, -1, n_logits)
        return np.ascontiguousarray(solution.mT)


class QuadraticLoss(NamedTuple):
    """The loss b'Hb / 2 - b'r, whose minimum on any subset of columns costs one small solve."""

    matrix: MatrixOperator
    # H is the packed `hessian`, (1, n_logit_pairs, n_gram_entries), plus `diagonal`.
    hessian: Array
    diagonal: Array
    # r, of shape (n_logits, n_columns).
    rhs: Array

    def minimize_subsets(self, subsets: Array, indexer: SubsetIndexer | None = None) -> Array:
        """Return the coefficients that minimise the loss on each (n_subsets, n_columns) mask."""
        if indexer is None:
            indexer = SubsetIndexer(self.matrix, subsets, self.diagonal)
        rhs = np.broadcast_to(self.rhs, (len(subsets), *self.rhs.shape))
        return SchurSolver(indexer, self.hessian, np.arange(len(subsets))).solve(rhs)
