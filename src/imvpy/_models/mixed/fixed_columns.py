"""One fold's columns of a mixed model, in the basis that its optimiser expects."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from imvpy._models.frequencies import CountedRows
from imvpy._models.matrix.coded_columns import CodedColumns
from imvpy._models.matrix.model_matrix import ModelMatrix
from imvpy._models.matrix.orthogonalization import orthogonalize_columns
from imvpy._models.matrix.terms import IndicatorColumns
from imvpy._types import Array

# Fewer indicator columns are faster to orthogonalise than to keep sparse.
_MIN_SPARSE_COLUMNS = 50


class FoldColumns(NamedTuple):
    """The columns of a fold's training rows or test rows."""

    # Any intercept, and a basis of the other dense columns that is orthonormal in training.
    X: Array
    # Any sparse columns, each with a mean square of 1 in training.
    indicators: CodedColumns | None = None

    @property
    def n_columns(self) -> int:
        n_indicators = 0 if self.indicators is None else self.indicators.codings.shape[1]
        return int(n_indicators + self.X.shape[1])

    def matvec(self, coef: Array) -> Array:
        """Multiply by `coef`, in which any indicators' coefficients come first."""
        if self.indicators is None:
            return np.asarray(self.X @ coef)
        indicator_coef, dense_coef = np.split(coef, [self.indicators.codings.shape[1]])
        return np.asarray(self.indicators.matvec(indicator_coef) + self.X @ dense_coef)

    def rmatvec(self, weights: Array) -> Array:
        """Apply the transpose of `matvec` to (n_rows,) `weights`."""
        dense_sums: Array = weights @ self.X
        if self.indicators is None:
            return dense_sums
        return np.append(self.indicators.rmatvec(weights), dense_sums)


def expand_few_indicators(matrix: ModelMatrix) -> ModelMatrix:
    """Return `matrix` with dense columns only, unless it has many indicators."""
    if matrix.n_indicator_columns < _MIN_SPARSE_COLUMNS:
        return matrix.to_dense()
    return matrix


def make_fold_columns(
    matrix: ModelMatrix, term_indices: list[int], train: CountedRows, test: Array
) -> list[FoldColumns]:
    """Return these terms' imputed columns, for `train` and for `test`."""
    matrix = matrix.restrict_nestings(term_indices)
    is_included = np.isin(matrix.term_indices, term_indices)
    standardized, _ = matrix.standardize_fold(train, test, matrix.has_intercept)
    is_independent = orthogonalize_columns(standardized, is_included[: matrix.n_dense_columns]) > 0
    is_retained = np.append(matrix.has_intercept, is_independent)
    bases = [standardized.X_train[:, is_retained], standardized.X_test[:, is_retained]]
    parts = [part for part in matrix.iter_indicator_terms() if is_included[part.columns.start]]
    if not parts:
        return [FoldColumns(X) for X in bases]

    indicators = [
        CodedColumns.sum_disjoint_parts(
            [_impute_indicators(matrix, part, train, rows) for part in parts]
        )
        for rows in (train.indices, test)
    ]
    squares = indicators[0].squares
    mean_squares = squares.entries.mean(axis=0) @ squares.codings
    # This drops the unseen levels, and the columns of other terms.
    columns = np.flatnonzero(mean_squares)
    scale = sparse.diags_array(mean_squares[columns] ** -0.5)
    return [
        FoldColumns(X, CodedColumns(part.entries, part.codings[:, columns] @ scale))
        for X, part in zip(bases, indicators, strict=True)
    ]


def _impute_indicators(
    matrix: ModelMatrix, part: IndicatorColumns, train: CountedRows, rows: Array
) -> CodedColumns:
    """Return `rows` of one block, with missing values and unseen categories imputed from `train`."""
    block = part.block.take_rows(matrix.pattern_index[rows])
    codes, values, n_columns = block
    codings = sparse.eye_array(n_columns, format="csr")
    is_imputed = block.mark_missing_rows() | part.term.mark_unseen_rows(train, rows)
    if is_imputed.any():
        imputed = part.term.impute_factors(train, rows[is_imputed])
        codes[is_imputed] = n_columns + imputed.coding_index
        values[is_imputed] = imputed.numeric_product[:, part.numeric_index]
        codings = sparse.vstack([codings, sparse.csr_array(imputed.codings)], "csr")
    entries = sparse.csr_array(
        (values, codes, np.arange(len(rows) + 1)), (len(rows), codings.shape[0])
    )
    return CodedColumns(entries, codings).embed(part.columns.start, matrix.n_columns)
