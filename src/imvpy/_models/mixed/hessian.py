"""The Hessian of the penalised loss in the standardised random effects, H = A' W A + I.

Row i of A has the entries `loadings[:, i]`, and W holds the rows' `curvatures`. Split by primary and
secondary effects, H = [[P, C], [C', D]]. With the multipliers B = inv(P) C and the Schur complement
S = D - C' B, its inverse is [[inv(P) + B inv(S) B', -B inv(S)], [-inv(S) B', inv(S)]].
"""

import numpy as np
from scipy import sparse

from imvpy._models.mixed.block_diagonal import invert_blocks
from imvpy._models.mixed.structure import EffectStructure
from imvpy._types import Array

# A dense inv(S) is multiplied in chunks of this many columns, which stay in the processor's cache.
_CHUNK_COLUMNS = 64


def _sum_outer_products(left: Array, right: Array, index: Array, n_bins: int) -> Array:
    """Sum the outer products of the columns of two (size, n) arrays by the (n,) bin `index`.

    The sums must be symmetric, and have shape (size, size, n_bins).
    """
    size = len(left)
    sums = np.empty((size, size, n_bins))
    for row in range(size):
        for column in range(row + 1):
            sums[row, column] = np.bincount(index, left[row] * right[column], n_bins)
            sums[column, row] = sums[row, column]
    return sums


def _multiply_blocks(blocks: Array, index: Array, vectors: Array) -> Array:
    """Multiply each column of the (size, n) `vectors` by its block in (size, size, n_blocks)."""
    return np.array([(row.take(index, axis=1) * vectors).sum(axis=0) for row in blocks])


class EffectHessian:
    """H, factorised by block elimination."""

    def __init__(self, structure: EffectStructure, loadings: Array, curvatures: Array) -> None:
        self._structure = structure
        self._primary = loadings[: structure.n_primary_columns]
        self._secondary = loadings[structure.n_primary_columns :]
        weighted = self._primary * curvatures
        blocks = _sum_outer_products(
            weighted, self._primary, structure.primary_index, structure.n_primary_groups
        )
        inverses, self.log_determinant = invert_blocks(blocks.T + np.eye(len(blocks)))
        # inv(P), as (n_primary_columns, n_primary_columns, n_primary_groups).
        self._primary_inverse = np.ascontiguousarray(inverses.T)
        if structure.n_secondary_effects:
            self._eliminate_primary_effects(weighted, curvatures)

    def _eliminate_primary_effects(self, weighted_primary: Array, curvatures: Array) -> None:
        structure = self._structure
        layout = structure.schur_layout
        link_index = structure.link_index.ravel()
        link_values = np.array(
            [np.bincount(link_index, (row * self._secondary).ravel()) for row in weighted_primary]
        )
        self._link_multipliers = _multiply_blocks(
            self._primary_inverse, structure.link_groups, link_values
        )
        self._multipliers = structure.make_link_matrix(self._link_multipliers)
        self._transposed_multipliers = self._multipliers.T
        cross_block = structure.make_link_matrix(link_values)
        schur = -layout.flatten_matrix(cross_block.T @ self._multipliers)
        for index, loading in zip(structure.secondary_index, self._secondary, strict=True):
            entry_indices = layout.get_entry_indices(index, structure.secondary_index)
            products = curvatures * loading * self._secondary
            np.add.at(schur, entry_indices.ravel(), products.ravel())
        diagonal = np.arange(layout.n_rows)
        schur[layout.get_entry_indices(diagonal, diagonal)] += 1
        self._schur_inverse_entries, log_determinant = layout.invert_matrix(schur)
        self._schur_inverse = layout.make_matrix(self._schur_inverse_entries)
        self.log_determinant += log_determinant

    def solve_system(self, vector: Array) -> Array:
        """Return inv(H) times the (n_effects,) `vector`."""
        structure = self._structure
        primary = vector[: structure.n_primary_effects]
        by_group = primary.reshape(structure.n_primary_columns, -1)
        primary_solution: Array = (self._primary_inverse * by_group).sum(axis=1).ravel()
        if not structure.n_secondary_effects:
            return primary_solution
        secondary = vector[structure.n_primary_effects :] - self._transposed_multipliers @ primary
        secondary_solution = self._schur_inverse @ secondary
        primary_solution -= self._multipliers @ secondary_solution
        return np.concatenate([primary_solution, secondary_solution])

    def solve_loadings(self) -> Array:
        """Return the entries of A inv(H) where A is nonzero, as (n_columns, n_rows).

        This needs inv(H) only where H is nonzero.
        """
        structure = self._structure
        if not structure.n_secondary_effects:
            return _multiply_blocks(self._primary_inverse, structure.primary_index, self._primary)
        cross_inverse = self._compute_cross_inverse()
        primary_inverse = self._primary_inverse - _sum_outer_products(
            cross_inverse, self._link_multipliers, structure.link_groups, structure.n_primary_groups
        )
        primary = _multiply_blocks(primary_inverse, structure.primary_index, self._primary)
        secondary = np.empty_like(self._secondary)
        for column, index in enumerate(structure.secondary_index):
            row_cross_inverse = cross_inverse.take(structure.link_index[column], axis=1)
            primary += row_cross_inverse * self._secondary[column]
            entries = structure.schur_layout.get_entry_indices(index, structure.secondary_index)
            secondary[column] = (self._schur_inverse_entries[entries] * self._secondary).sum(axis=0)
            secondary[column] += (row_cross_inverse * self._primary).sum(axis=0)
        return np.vstack([primary, secondary])

    def _compute_cross_inverse(self) -> Array:
        """Return -B inv(S) at the links, as (n_primary_columns, n_links)."""
        structure = self._structure
        is_sparse = sparse.issparse(self._schur_inverse)
        chunk_size = structure.n_secondary_effects if is_sparse else _CHUNK_COLUMNS
        first_rows = np.arange(0, structure.n_primary_effects, structure.n_primary_groups)
        values = np.empty_like(self._link_multipliers)
        chunk_index = structure.link_effects // chunk_size
        for index, start in enumerate(range(0, structure.n_secondary_effects, chunk_size)):
            product = self._multipliers @ self._schur_inverse[:, start : start + chunk_size]
            links = np.flatnonzero(chunk_index == index)
            columns = structure.link_effects[links] - start
            for row_values, first_row in zip(values, first_rows, strict=True):
                row_values[links] = -product[first_row + structure.link_groups[links], columns]
        return values
