"""Model matrices: features encoded as numbers once, and imputed within each fold."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from imvpy._models.frequencies import CountedRows
from imvpy._models.matrix.coded_columns import CodedColumns
from imvpy._models.matrix.imputation import NestedFactors
from imvpy._models.matrix.imputed_operator import ImputedOperator, impute_wide_block
from imvpy._models.matrix.indicators import IndicatorBlock, IndicatorOperator
from imvpy._models.matrix.linear_operator import MatrixOperator, PatternColumns
from imvpy._models.matrix.size_limits import check_stored_entries
from imvpy._models.matrix.standardization import (
    StandardizedColumns,
    allocate_with_intercept,
    standardize_columns,
    standardize_in_place,
)
from imvpy._models.matrix.terms import MIN_WIDE_COLUMNS, IndicatorColumns, Term
from imvpy._types import Array
from imvpy._validation.features import FeatureGroups
from imvpy._validation.labels import combine_codes

# Narrower blocks gain nothing from sparse storage.
_MIN_SPARSE_COLUMNS = 3
# A row's cost in the Gram matrix is quadratic in the number of sparse blocks. Wide ones are exempt.
_MAX_SPARSE_BLOCKS = 8
# A wider block's imputed rows are stored as a low-rank product, which needs conjugate gradients.
_MAX_DENSE_IMPUTED_COLUMNS = 64
# Rows times columns squared. Below this, sparse products cost more in overhead than they save.
_MAX_EXPANDED_PRODUCTS = 1 << 19


class ColumnBlock(NamedTuple):
    """Some columns of one term."""

    term_index: int
    # An array has shape (n_rows,) or (n_rows, n_columns).
    columns: Array | IndicatorBlock
    # Whether the penalty applies after scaling to unit variance.
    is_standardized: bool


class ImputedColumns(NamedTuple):
    """One fold's dense columns, of shape (n_train, n_dense) and (n_test, n_dense)."""

    X_train: Array
    X_test: Array
    # (n_test,) marks the rows with a category that is absent from the training rows.
    unseen_mask: Array


class _SparseBlock(NamedTuple):
    term_index: int
    indicators: IndicatorBlock


def _make_empty_index() -> Array:
    return np.empty(0, np.intp)


@dataclass(frozen=True)
class ModelMatrix:
    """The columns of `dense`, followed by those of `indicators`. It has no column of ones."""

    # (n_rows, n_dense), with NaN for the values to impute.
    dense: Array
    # (n_columns,) each column's key in `terms`.
    term_indices: Array
    # (n_dense,) marks the columns whose penalty applies after scaling to unit variance.
    is_standardized: Array
    terms: dict[int, Term]
    has_intercept: bool = True
    # These have one row for each covariate pattern. Blocks with missing values come first.
    indicators: Sequence[IndicatorBlock] = ()
    # (n_rows,) each row's covariate pattern, and (n_patterns,) one row that has each pattern.
    pattern_index: Array = field(default_factory=_make_empty_index)
    pattern_rows: Array = field(default_factory=_make_empty_index)
    # The indicator blocks with no missing values, which all folds share.
    complete_operator: IndicatorOperator | None = None

    @classmethod
    def from_blocks(
        cls,
        blocks: Sequence[ColumnBlock],
        n_rows: int,
        terms: dict[int, Term],
        has_intercept: bool = True,
    ) -> ModelMatrix:
        """Concatenate blocks of columns, keeping the widest indicator blocks sparse."""
        sparse_blocks = _select_sparse_blocks(blocks)
        sparse_terms = {block.term_index for block in sparse_blocks}
        dense_parts = [np.empty((0, n_rows))]
        term_indices: list[int] = []
        is_standardized: list[bool] = []
        for block in blocks:
            if block.term_index in sparse_terms:
                continue
            if isinstance(block.columns, IndicatorBlock):
                columns = block.columns.to_dense().T
            else:
                columns = block.columns.reshape(n_rows, -1).T
            dense_parts.append(columns)
            term_indices += [block.term_index] * len(columns)
            is_standardized += [block.is_standardized] * len(columns)
        # The solver needs each column to be contiguous.
        dense_columns = np.empty((len(term_indices), n_rows))
        np.concatenate(dense_parts, out=dense_columns)
        for term_index, indicators in sparse_blocks:
            term_indices += [term_index] * indicators.n_columns
        matrix = cls(
            dense_columns.T,
            np.array(term_indices, int),
            np.array(is_standardized, bool),
            terms,
            has_intercept,
        )
        if not sparse_blocks:
            return matrix
        return _attach_sparse_blocks(matrix, sparse_blocks)

    @property
    def n_columns(self) -> int:
        return len(self.term_indices)

    @property
    def n_dense_columns(self) -> int:
        return int(self.dense.shape[1])

    @property
    def n_indicator_columns(self) -> int:
        return self.n_columns - self.n_dense_columns

    @property
    def nested_factors(self) -> NestedFactors:
        return next((term.nested_factors for term in self.terms.values()), NestedFactors())

    def restrict_nestings(self, term_indices: Collection[int]) -> ModelMatrix:
        """Return the matrix of a model with only these terms, whose imputation ignores all others."""
        if not self.nested_factors.nestings:
            return self
        nested_factors = self.nested_factors.restrict_to_terms(term_indices)
        terms = {
            index: replace(term, nested_factors=nested_factors)
            for index, term in self.terms.items()
        }
        return replace(self, terms=terms)

    def to_dense(self) -> ModelMatrix:
        """Return the matrix with only dense columns, sorted by term."""
        remedy = "This model needs a column for each category. Merge categories, or use fewer rows."
        check_stored_entries("the model", len(self.dense), self.n_columns, remedy)
        order = np.argsort(self.term_indices, kind="stable")
        dense = self._expand_indicators()[:, order]
        is_standardized = np.append(self.is_standardized, np.zeros(self.n_indicator_columns, bool))
        return ModelMatrix(
            dense, self.term_indices[order], is_standardized[order], self.terms, self.has_intercept
        )

    def take_rows(self, rows: Array) -> ModelMatrix:
        """Return `rows`. The result has no `terms`, so it cannot be imputed."""
        pattern_index = self.pattern_index[rows] if self.indicators else self.pattern_index
        dense = self.dense.T.take(rows, axis=1).T
        return replace(self, dense=dense, terms={}, pattern_index=pattern_index)

    def _expand_indicators(self) -> Array:
        """Return all columns, as (n_rows, n_columns)."""
        expanded = [block.take_rows(self.pattern_index).to_dense().T for block in self.indicators]
        return np.vstack([self.dense.T, *expanded]).T

    def impute_dense_columns(self, train: CountedRows, test: Array) -> ImputedColumns:
        """Take the rows `train` and `test`, imputing missing values and unseen categories."""
        X_train = self.dense.T.take(train.indices, axis=1).T
        X_test = self.dense.T.take(test, axis=1).T
        return ImputedColumns(X_train, X_test, self._impute_in_place(X_train, X_test, train, test))

    def standardize_fold(
        self, train: CountedRows, test: Array, center: bool
    ) -> tuple[StandardizedColumns, Array]:
        """Return the standardised `impute_dense_columns`, with its mask, in one copy of the rows."""
        X_train, X_test = (
            allocate_with_intercept(len(rows), self.n_dense_columns)
            for rows in (train.indices, test)
        )
        for X, rows in ((X_train, train.indices), (X_test, test)):
            # In the default mode, `take` writes to a temporary array first.
            self.dense.T.take(rows, axis=1, out=X.T[1:], mode="clip")
        unseen_mask = self._impute_in_place(X_train[:, 1:], X_test[:, 1:], train, test)
        return standardize_in_place(X_train, X_test, center, train.frequencies), unseen_mask

    def _impute_in_place(
        self, X_train: Array, X_test: Array, train: CountedRows, test: Array
    ) -> Array:
        """Impute the dense columns of `train` and `test`, and return `ImputedColumns.unseen_mask`."""
        unseen_mask = np.zeros(len(test), bool)
        has_missing = np.isnan(self.dense.min(axis=0))
        dense_terms = self.term_indices[: self.n_dense_columns]
        is_categorical = np.array(
            [bool(self.terms[index].categorical_factors) for index in dense_terms.tolist()], bool
        )
        for term_index in np.unique(dense_terms[has_missing | is_categorical]):
            term = self.terms[term_index]
            first_column = int(np.flatnonzero(dense_terms == term_index)[0])
            is_unseen = term.mark_unseen_rows(train, test)
            unseen_mask |= is_unseen
            if not (has_missing[first_column] or is_unseen.any()):
                continue
            train_mask = np.isnan(X_train[:, first_column])
            test_mask = np.isnan(X_test[:, first_column]) | is_unseen
            for X, rows, mask in ((X_train, train.indices, train_mask), (X_test, test, test_mask)):
                if mask.any():
                    imputed = term.impute_columns(train, rows[mask])
                    # A missing-value indicator, which may follow these columns, is left as it is.
                    X[mask, first_column : first_column + imputed.shape[1]] = imputed
        return unseen_mask

    def mark_incomplete_rows(self) -> Array:
        """Return the (n_rows,) mask of the rows with a value to impute."""
        is_incomplete = np.asarray(np.isnan(self.dense).any(axis=1))
        for block in self.indicators:
            is_incomplete |= np.isnan(block.values[self.pattern_index])
        return is_incomplete

    def iter_indicator_terms(self) -> Iterator[IndicatorColumns]:
        start = self.n_dense_columns
        block_counts = Counter[int]()
        for block in self.indicators:
            stop = start + block.n_columns
            index = int(self.term_indices[start])
            yield IndicatorColumns(
                block, self.terms[index], slice(start, stop), block_counts[index]
            )
            block_counts[index] += 1
            start = stop

    def _make_pattern_operator(
        self, train: CountedRows
    ) -> tuple[MatrixOperator | IndicatorOperator | None, list[CodedColumns]]:
        """Return the indicator columns by pattern, with missing values imputed from `train`."""
        dense_blocks = []
        wide_blocks = []
        imputed_parts = []
        for part in self.iter_indicator_terms():
            block, term, block_columns, numeric_index = part
            missing_mask = block.mark_missing_rows()
            if not missing_mask.any():
                continue
            if block.n_columns > _MAX_DENSE_IMPUTED_COLUMNS:
                block, imputed_part = impute_wide_block(part, train, self.pattern_rows)
                wide_blocks.append(block)
                if imputed_part is not None:
                    first_column = block_columns.start - self.n_dense_columns
                    imputed_parts.append(imputed_part.embed(first_column, self.n_indicator_columns))
                continue
            imputed = term.impute_columns(train, self.pattern_rows[missing_mask])
            by_numeric_column = imputed.reshape(len(imputed), -1, block.n_columns)
            columns = block.to_dense().T
            columns[:, missing_mask] = by_numeric_column[:, numeric_index].T
            dense_blocks.append(columns)
        operator = self.complete_operator
        if wide_blocks:
            complete_blocks = () if operator is None else operator.blocks
            operator = IndicatorOperator([*wide_blocks, *complete_blocks])
        if not dense_blocks:
            return operator, imputed_parts
        patterns = None
        if operator is not None:
            patterns = PatternColumns(operator, np.arange(len(self.pattern_rows)))
        return MatrixOperator(np.vstack(dense_blocks), patterns), imputed_parts

    def make_operators(
        self, dense: StandardizedColumns, train: CountedRows, test: Array
    ) -> list[MatrixOperator]:
        """Append the indicator columns to a fold's `dense` columns, for `train` and for `test`."""
        pattern_operator, imputed_parts = self._make_pattern_operator(train)
        if pattern_operator is None:
            return [MatrixOperator(dense.X_train.T), MatrixOperator(dense.X_test.T)]
        imputed = CodedColumns.sum_disjoint_parts(imputed_parts) if imputed_parts else None
        operators = []
        for X, rows in ((dense.X_train, train.indices), (dense.X_test, test)):
            patterns = self.pattern_index[rows]
            operator = MatrixOperator(X.T, PatternColumns(pattern_operator, patterns))
            if imputed is not None:
                operator = ImputedOperator(operator, imputed)
            operators.append(operator)
        return operators

    def make_complete_operator(self) -> MatrixOperator:
        """Return all rows of a matrix with no missing values, standardised and with an intercept."""
        n_rows = len(self.dense)
        # After `take_rows`, the patterns may far outnumber the rows.
        if self.indicators and (
            n_rows * self.n_columns**2 <= _MAX_EXPANDED_PRODUCTS or len(self.pattern_rows) > n_rows
        ):
            return MatrixOperator(standardize_columns(self._expand_indicators()).X_train.T)
        columns = standardize_columns(self.dense).X_train.T
        if self.complete_operator is None:
            return MatrixOperator(columns)
        return MatrixOperator(columns, PatternColumns(self.complete_operator, self.pattern_index))

    def mark_all_levels_seen(self, weights: Array) -> Array:
        """Mark the rows of (n_fits, n_rows) `weights` that give weight to every categorical level."""
        is_seen = np.ones(len(weights), bool)
        for term in self.terms.values():
            # With fewer columns than contrasts, a fit can be unique although a level is unseen.
            if (
                term.coding_table is not None
                and term.coding_table.shape[1] < term.n_combinations - 1
            ):
                index = term.get_combination_index(slice(None))
                is_seen &= [np.bincount(index, row, term.n_combinations).all() for row in weights]
        return is_seen

    def iter_unseen_corrections(
        self, slopes: Array, train: CountedRows, test: Array
    ) -> Iterator[tuple[Array, Array]]:
        """Yield, for each indicator block, the test rows with an unseen category and their offsets.

        `slopes` has shape (n_fits, n_columns). The rows are an (n_test,) mask. The offsets, of shape
        (n_fits, n_unseen), replace the unseen category's log-odds by the imputed ones.
        """
        for block, term, columns, numeric_index in self.iter_indicator_terms():
            is_unseen = term.mark_unseen_rows(train, test)
            if is_unseen.any():
                # Rows with a missing value are already imputed.
                is_unseen &= ~block.mark_missing_rows()[self.pattern_index[test]]
            if not is_unseen.any():
                continue
            rows = test[is_unseen]
            imputed = term.impute_factors(train, rows)
            observed = block.take_rows(self.pattern_index[rows])
            term_slopes = slopes[:, columns]
            coding_effects = term_slopes @ imputed.codings.T
            numeric_values = imputed.numeric_product[:, numeric_index]
            imputed_logits = coding_effects[:, imputed.coding_index] * numeric_values
            yield is_unseen, imputed_logits - term_slopes[:, observed.codes] * observed.values

    def make_column_masks(self, feature_groups: FeatureGroups, subsets: Array) -> Array:
        """Convert an (n_subsets, n_feature_groups) mask to an (n_subsets, n_columns) mask."""
        n_terms = max([-1, *self.terms, *feature_groups.get_columns()]) + 1
        term_masks = np.zeros((len(subsets), n_terms), bool)
        for is_included, term_indices in zip(subsets.T, feature_groups.values(), strict=True):
            term_masks[:, term_indices] |= is_included[:, None]
        return term_masks[:, self.term_indices]


def _select_sparse_blocks(blocks: Sequence[ColumnBlock]) -> list[_SparseBlock]:
    """Return the widest indicator blocks: those with missing values first, and then by width."""
    candidates = [
        _SparseBlock(term_index, columns)
        for term_index, columns, _ in blocks
        if isinstance(columns, IndicatorBlock) and columns.n_columns >= _MIN_SPARSE_COLUMNS
    ]
    candidates.sort(key=lambda block: block.indicators.n_columns)
    n_wide = sum(block.indicators.n_columns >= MIN_WIDE_COLUMNS for block in candidates)
    selected = candidates[-max(_MAX_SPARSE_BLOCKS, n_wide) :]
    selected.sort(key=lambda block: not block.indicators.mark_missing_rows().any())
    return selected


def _attach_sparse_blocks(matrix: ModelMatrix, blocks: Sequence[_SparseBlock]) -> ModelMatrix:
    """Find the blocks' covariate patterns, and store the blocks with one row a pattern."""
    factor_codes: list[Array] = []
    for term_index, block in dict(blocks).items():
        term = matrix.terms[term_index]
        term_codes = term.list_level_codes(slice(None))
        term_codes += [
            pd.factorize(column)[0] for factor in term.numeric_factors for column in factor.T
        ]
        # A table's categorical column is a term with no factors.
        factor_codes += term_codes or [block.codes]
    pattern_index = combine_codes(factor_codes)
    pattern_rows = np.empty(pattern_index.max() + 1, np.intp)
    pattern_rows[pattern_index] = np.arange(len(pattern_index))
    indicators = [block.indicators.take_rows(pattern_rows) for block in blocks]
    complete = [block for block in indicators if not block.mark_missing_rows().any()]
    return replace(
        matrix,
        indicators=indicators,
        pattern_index=pattern_index,
        pattern_rows=pattern_rows,
        complete_operator=IndicatorOperator(complete) if complete else None,
    )
