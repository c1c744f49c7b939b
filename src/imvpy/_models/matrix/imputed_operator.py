"""A sparse model matrix, plus the imputed rows of its wide categorical terms as a low-rank product.

An imputed row holds the frequency of every level. Stored as it is, it would make the term dense.
"""

from functools import cached_property

import numpy as np
from scipy import sparse

from imvpy._models.frequencies import CountedRows
from imvpy._models.matrix.coded_columns import CodedColumns
from imvpy._models.matrix.indicators import IndicatorBlock
from imvpy._models.matrix.linear_operator import MatrixOperator
from imvpy._models.matrix.terms import IndicatorColumns
from imvpy._types import Array, RowSelection


def impute_wide_block(
    part: IndicatorColumns, train: CountedRows, pattern_rows: Array
) -> tuple[IndicatorBlock, CodedColumns | None]:
    """Return the block with no missing values, and any entries of its unknown levels, by pattern."""
    block, term, _, numeric_index = part
    patterns = np.flatnonzero(block.mark_missing_rows())
    is_known, known_values = term.impute_known_levels(train, pattern_rows[patterns])
    values = np.nan_to_num(block.values)
    values[patterns[is_known]] = known_values[:, numeric_index]
    block = block._replace(values=values)
    patterns = patterns[~is_known]
    if not len(patterns):
        return block, None
    codings, coding_index, numeric_product = term.impute_factors(train, pattern_rows[patterns])
    triplets = (numeric_product[:, numeric_index], (patterns, coding_index))
    entries = sparse.csr_array(triplets, (len(values), len(codings)))
    return block, CodedColumns(entries, sparse.csr_array(codings))


class ImputedOperator(MatrixOperator):
    """A matrix with `imputed` added to its pattern columns, whose entries it never overlaps.

    Its Gram matrices leave `imputed` out, so they serve only as preconditioners.
    """

    has_exact_gram = False

    def __init__(self, base: MatrixOperator, imputed: CodedColumns) -> None:
        super().__init__(base.dense_columns, base.patterns)
        self._base = base
        self._imputed = imputed

    def take_rows(self, rows: RowSelection) -> ImputedOperator:
        return ImputedOperator(self._base.take_rows(rows), self._imputed)

    def _multiply_patterns(self, coef: Array) -> Array:
        return np.asarray(super()._multiply_patterns(coef) + self._imputed.matvec(coef))

    def _sum_patterns(self, weights: Array) -> Array:
        return np.asarray(super()._sum_patterns(weights) + self._imputed.rmatvec(weights))

    def _sum_squared_patterns(self, weights: Array) -> Array:
        imputed_sums = self._imputed.squares.rmatvec(weights)
        return np.asarray(super()._sum_squared_patterns(weights) + imputed_sums)

    @cached_property
    def max_abs(self) -> Array:
        imputed_max_abs = np.pad(self._imputed.max_abs, (self._n_dense, 0))
        return np.asarray(np.maximum(self._base.max_abs, imputed_max_abs))
