"""Encode a formula's fixed terms as a model matrix."""

import math
from collections.abc import Collection, Sequence

import numpy as np
from formulaic.parser.types import Term as ParsedTerm
from scipy.sparse import csr_array

from imvpy._model_selection.model import FitOptions
from imvpy._models.formula.centering import PolynomialStructure
from imvpy._models.formula.coding import make_coding_tables
from imvpy._models.formula.factors import EvaluatedFactors, check_term_finite, evaluate_factors
from imvpy._models.formula.parser import Formula
from imvpy._models.formula.shared_factors import SharedFactors
from imvpy._models.matrix.imputation import FactorColumn, NestedFactors
from imvpy._models.matrix.model_matrix import ColumnBlock, ModelMatrix
from imvpy._models.matrix.size_limits import check_column_count, check_stored_entries
from imvpy._models.matrix.terms import Term, compute_row_kronecker
from imvpy._validation.dataset import Dataset
from imvpy._validation.features import FeatureGroups


def _detect_nested_factors(formula: Formula, factors: EvaluatedFactors) -> NestedFactors:
    if not factors.categorical:
        return NestedFactors()
    columns: dict[str, FactorColumn] = {}
    term_indices: dict[str, list[int]] = {}
    for term_index, term in enumerate(formula.fixed_terms):
        for factor in term.factors:
            name = formula.restore_column_names(factor)
            term_indices.setdefault(name, []).append(term_index)
            if factor.expr in factors.categorical:
                columns[name] = factors.categorical[factor.expr].levels
            elif factor.expr in factors.numeric and factors.numeric[factor.expr].size:
                columns[name] = factors.numeric[factor.expr]
    return NestedFactors.detect(columns, term_indices)


def _make_term(
    formula: Formula,
    term_index: int,
    factors: EvaluatedFactors,
    coding_table: csr_array | None,
    nested_factors: NestedFactors,
) -> Term:
    categorical_factors = {}
    numeric_factors = []
    for factor in formula.fixed_terms[term_index].factors:
        if factor.expr in factors.categorical:
            name = formula.restore_column_names(factor)
            categorical_factors[name] = factors.categorical[factor.expr].levels
        elif factor.expr in factors.numeric:
            numeric_factors.append(factors.numeric[factor.expr])
    term_name = formula.term_names[term_index]
    return Term(term_name, categorical_factors, numeric_factors, coding_table, nested_factors)


def _check_product_overflow(formula: Formula, term: Term, n_rows: int) -> None:
    if len(term.numeric_factors) > 1:
        with np.errstate(over="ignore"):
            product = compute_row_kronecker(term.numeric_factors, n_rows)
        check_term_finite(formula, term.name, np.asarray(np.isinf(product).any(axis=1)))


def encode_formula(
    formula: Formula,
    data: Dataset,
    feature_groups: FeatureGroups,
    options: FitOptions,
    shared: SharedFactors | None = None,
) -> ModelMatrix:
    """Encode all rows. The encoding does not use the outcome, so all folds can share it.

    With `options.fits_subsets`, no term relies on another to span its reference level or its origin.
    So any subset of `feature_groups` gives the same model as a formula with only its terms.
    """
    term_groups: Sequence[Collection[int]] = [set(feature_groups.get_columns())]
    if options.fits_subsets:
        term_groups = list(feature_groups.values())
    factors = EvaluatedFactors() if shared is None else shared.select(data)
    remaining = [factor for factor in formula.factors if factor.expr not in factors]
    factors = factors.merge(evaluate_factors(formula, data, options.impute, remaining))
    polynomials = PolynomialStructure(formula, data, factors)
    factors = polynomials.center_variables(term_groups)
    polynomials.check_precision(set(feature_groups.get_columns()))
    matrix = _encode_terms(formula, factors, len(data), options.fits_subsets)
    if polynomials.needs_dense_columns():
        return matrix.to_dense()
    return matrix


def _count_columns(term: ParsedTerm, factors: EvaluatedFactors) -> int:
    """Return the number of a term's columns, counting reference levels."""
    widths = []
    for factor in term.factors:
        if factor.expr in factors.categorical:
            widths.append(len(factors.categorical[factor.expr].levels.categories))
        elif factor.expr in factors.numeric:
            widths.append(factors.numeric[factor.expr].shape[1])
    return math.prod(widths)


def _encode_terms(
    formula: Formula, factors: EvaluatedFactors, n_rows: int, fits_subsets: bool
) -> ModelMatrix:
    n_columns = sum(_count_columns(term, factors) for term in formula.fixed_terms)
    check_column_count(formula.argument_name, n_columns)
    with formula.wrap_errors("Correct its terms."):
        coding_tables = make_coding_tables(formula, factors, fits_subsets)
    nested_factors = _detect_nested_factors(formula, factors)
    terms = {
        index: _make_term(formula, index, factors, coding_tables.get(index), nested_factors)
        for index in range(len(formula.fixed_terms))
    }
    n_stored_columns = sum(term.count_stored_columns() for term in terms.values())
    check_stored_entries(formula.argument_name, n_rows, n_stored_columns)
    blocks = []
    for index, term in terms.items():
        _check_product_overflow(formula, term, n_rows)
        blocks += [ColumnBlock(index, columns, True) for columns in term.encode_columns(n_rows)]
    return ModelMatrix.from_blocks(blocks, n_rows, terms, formula.has_intercept)
