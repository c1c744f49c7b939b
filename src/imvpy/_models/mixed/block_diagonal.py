"""Symmetric block-diagonal matrices, stored as a flat array of their blocks' entries."""

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dpotrf, dpotri

from imvpy._types import Array

# From this size, inverting one block at a time in LAPACK is faster than NumPy's batched routines.
_MIN_LAPACK_SIZE = 32

type Matrix = Array | sparse.csr_array


def invert_blocks(blocks: Array) -> tuple[Array, float]:
    """Invert (n_blocks, size, size) positive definite blocks. Also return the total log-determinant."""
    size = blocks.shape[1]
    if size == 1:
        return 1 / blocks, float(np.log(blocks).sum())
    if size < _MIN_LAPACK_SIZE:
        diagonals = np.linalg.cholesky(blocks).diagonal(axis1=1, axis2=2)
        return np.linalg.inv(blocks), 2 * float(np.log(diagonals).sum())
    inverses = np.empty_like(blocks)
    log_determinant = 0.0
    for block, inverse in zip(blocks, inverses, strict=True):
        factor, status = dpotrf(block.T, lower=True)
        if status:
            raise np.linalg.LinAlgError("A block is not positive definite.")
        log_determinant += 2 * float(np.log(factor.diagonal()).sum())
        triangle, _ = dpotri(factor, lower=True, overwrite_c=True)
        np.add(triangle, triangle.T, out=inverse)
        np.fill_diagonal(inverse, triangle.diagonal())
    return inverses, log_determinant


class BlockDiagonalLayout:
    """The storage of a matrix with these (n_blocks,) `block_sizes`, which are in ascending order."""

    def __init__(self, block_sizes: Array) -> None:
        self.block_sizes = block_sizes
        self.n_rows = int(block_sizes.sum())
        self.n_entries = int(block_sizes @ block_sizes)
        # As in CSR format, the index of each row's first entry, followed by n_entries.
        self._row_pointers = np.append(0, block_sizes.repeat(block_sizes).cumsum())
        first_columns = (block_sizes.cumsum() - block_sizes).repeat(block_sizes)
        self._row_offsets = self._row_pointers[:-1] - first_columns

    def get_entry_indices(self, rows: Array, columns: Array) -> Array:
        """Return the flat indices of these entries, which must be inside the blocks."""
        return np.asarray(self._row_offsets[rows] + columns)

    def flatten_matrix(self, matrix: Matrix) -> Array:
        """Return the (n_entries,) entries of a matrix that is zero outside the blocks."""
        if isinstance(matrix, np.ndarray):
            return matrix.ravel()
        triplets = matrix.tocoo()
        indices = self.get_entry_indices(triplets.row, triplets.col)
        return np.bincount(indices, triplets.data, self.n_entries)

    def make_matrix(self, entries: Array) -> Matrix:
        """Return a matrix of the (n_entries,) `entries`, which is dense if it has one block."""
        shape = (self.n_rows, self.n_rows)
        if len(self.block_sizes) == 1:
            return entries.reshape(shape)
        row_offsets = self._row_offsets.repeat(np.diff(self._row_pointers))
        columns = np.arange(self.n_entries) - row_offsets
        return sparse.csr_array((entries, columns, self._row_pointers), shape)

    def invert_matrix(self, entries: Array) -> tuple[Array, float]:
        """Return the inverse's (n_entries,) entries, and the log-determinant."""
        sizes, counts = np.unique_counts(self.block_sizes)
        batches = np.split(entries, (counts * sizes**2).cumsum()[:-1])
        inverses = []
        log_determinant = 0.0
        for size, batch in zip(sizes, batches, strict=True):
            inverse, batch_log_determinant = invert_blocks(batch.reshape(-1, size, size))
            inverses.append(inverse.ravel())
            log_determinant += batch_log_determinant
        return np.concatenate(inverses), log_determinant
