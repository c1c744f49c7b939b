"""The sparsity structure of a mixed model's random effects.

The primary grouping is the one with the most effects. Its groups share no rows, so its part of the
Hessian is block diagonal. The effects of all other groupings are secondary.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from imvpy._models.mixed.block_diagonal import BlockDiagonalLayout, Matrix
from imvpy._types import Array

# Above this fraction of nonzero entries, dense matrix products are faster than sparse ones.
_MAX_SPARSE_DENSITY = 0.1


class RandomDesign(NamedTuple):
    """One random term, whose effects have an unstructured covariance matrix."""

    # (n_rows,) each row's group. The groups count from 0, and none is empty.
    group_index: Array
    # (n_rows, n_columns) the variables whose coefficients vary by group.
    columns: Array

    @property
    def n_groups(self) -> int:
        return int(self.group_index.max()) + 1

    @property
    def n_columns(self) -> int:
        return int(self.columns.shape[1])


class EffectStructure:
    """The numbering of the effects, and the nonzero entries of their Hessian.

    The terms' columns are reordered to put the primary ones first. The primary effects come first
    too, as a flattened (n_primary_columns, n_primary_groups) array. A link is a pair of a primary
    group and a secondary effect that share a row.
    """

    def __init__(self, designs: Sequence[RandomDesign]) -> None:
        is_primary = _mark_primary_terms(designs)
        column_terms = np.arange(len(designs)).repeat([design.n_columns for design in designs])
        column_order = np.argsort(~is_primary[column_terms], kind="stable")
        # (n_columns,) each column's index in `designs`.
        self.column_terms = column_terms[column_order]
        # (n_columns, n_rows)
        self.columns = np.vstack([design.columns.T for design in designs])[column_order]
        self.n_primary_columns = int(is_primary[column_terms].sum())

        group_indices = np.array([designs[term].group_index for term in self.column_terms])
        group_counts = group_indices.max(axis=1) + 1
        # (n_columns, n_rows) the effect that multiplies each entry of `columns`.
        self.effect_index = group_indices + (group_counts.cumsum() - group_counts)[:, None]
        self.n_effects = int(group_counts.sum())
        self.primary_index = self.effect_index[0]
        self.n_primary_groups = int(group_counts[0])
        self.n_primary_effects = self.n_primary_columns * self.n_primary_groups
        self.n_secondary_effects = self.n_effects - self.n_primary_effects

        # (n_secondary_columns, n_rows), counting from the first secondary effect.
        self.secondary_index = self.effect_index[self.n_primary_columns :] - self.n_primary_effects
        self.schur_layout = BlockDiagonalLayout(np.empty(0, np.intp))
        if self.n_secondary_effects:
            self._sort_secondary_effects()
            self._find_links()

    def _sort_secondary_effects(self) -> None:
        """Renumber the secondary effects so that their Schur complement is block diagonal."""
        n_nodes = self.n_primary_groups + self.n_secondary_effects
        sources = np.tile(self.primary_index, len(self.secondary_index))
        targets = self.n_primary_groups + self.secondary_index.ravel()
        graph = sparse.coo_array((np.ones(len(sources)), (sources, targets)), (n_nodes, n_nodes))
        _, node_components = connected_components(graph, directed=False)
        components = node_components[self.n_primary_groups :]
        sizes = np.bincount(components)
        new_index = np.argsort(np.lexsort((components, sizes[components])))
        self.secondary_index = new_index[self.secondary_index]
        self.effect_index[self.n_primary_columns :] = self.n_primary_effects + self.secondary_index
        if 2 * sizes.max() > self.n_secondary_effects:
            # One dense block is faster than a sparse matrix that is mostly one block.
            sizes = np.array([self.n_secondary_effects])
        self.schur_layout = BlockDiagonalLayout(np.sort(sizes))

    def _find_links(self) -> None:
        keys = self.primary_index * self.n_secondary_effects + self.secondary_index
        # `link_index` has shape (n_secondary_columns, n_rows).
        link_keys, self.link_index = np.unique_inverse(keys)
        self.link_groups, self.link_effects = np.divmod(link_keys, self.n_secondary_effects)
        # The CSR structure of the Hessian's (n_primary_effects, n_secondary_effects) block.
        row_lengths = np.tile(np.bincount(self.link_groups), self.n_primary_columns)
        self._link_pointers = np.append(0, row_lengths.cumsum())
        self._link_columns = np.tile(self.link_effects, self.n_primary_columns)

    def make_link_matrix(self, values: Array) -> Matrix:
        """Convert (n_primary_columns, n_links) values to (n_primary_effects, n_secondary_effects)."""
        shape = (self.n_primary_effects, self.n_secondary_effects)
        matrix = sparse.csr_array((values.ravel(), self._link_columns, self._link_pointers), shape)
        has_one_block = len(self.schur_layout.block_sizes) == 1
        if has_one_block and values.size > _MAX_SPARSE_DENSITY * shape[0] * shape[1]:
            return matrix.toarray()
        return matrix

    def compute_logits(self, loadings: Array, effects: Array) -> Array:
        """Multiply the (n_effects,) `effects` by the design with these (n_columns, n_rows) entries."""
        return np.asarray((loadings * effects[self.effect_index]).sum(axis=0))

    def sum_by_effect(self, loadings: Array, row_values: Array) -> Array:
        """Apply the transpose of `compute_logits` to the (n_rows,) `row_values`."""
        products = loadings * row_values
        return np.bincount(self.effect_index.ravel(), products.ravel(), self.n_effects)


def _mark_primary_terms(designs: Sequence[RandomDesign]) -> Array:
    """Return the (n_terms,) mask of the terms whose shared grouping has the most effects."""
    shares_grouping = np.array(
        [
            [np.array_equal(first.group_index, second.group_index) for second in designs]
            for first in designs
        ]
    )
    effect_counts = [design.n_groups * design.n_columns for design in designs]
    return np.asarray(shares_grouping[np.argmax(shares_grouping @ effect_counts)])
