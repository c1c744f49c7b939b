"""The contrast coding of each term of a formula, as a sparse table over its combinations of levels.

formulaic decides which factors lose their reference level, and computes any named contrasts. Its
own model matrices take time and memory that are quadratic in the number of levels.
"""

from functools import lru_cache, partial, reduce
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.parser.types import Factor as ParsedFactor
from formulaic.parser.types import Term as ParsedTerm
from formulaic.transforms import C
from scipy import sparse

from imvpy._models.formula.factors import CategoricalFactor, EvaluatedFactors, take_factor_rows
from imvpy._models.formula.parser import Formula


class _FactorKind(NamedTuple):
    """All that determines the rank of a factor's coding."""

    expression: str
    kind: Literal["numeric", "categorical"]
    spans_intercept: bool


# A block of a term's columns: its factors by expression, and whether each loses a level.
type _Scope = dict[str, bool]


def make_coding_tables(
    formula: Formula, factors: EvaluatedFactors, fits_subsets: bool
) -> dict[int, sparse.csr_array]:
    """Return the (n_combinations, n_coding_columns) coding of each categorical term, by index.

    The levels of a term's last categorical factor vary fastest.
    """
    if not factors.categorical:
        return {}
    terms = tuple(
        tuple(_describe_factor(factor.expr, factors) for factor in term.factors)
        for term in formula.fixed_terms
    )
    # In these cases, which levels a full-rank coding drops from a term depends on the other terms.
    has_interaction = any(term.degree > 1 for term in formula.fixed_terms)
    codings_interdepend = has_interaction or not formula.has_intercept
    is_full_rank = not (fits_subsets and codings_interdepend)
    scopes = _find_scopes(terms, formula.has_intercept, is_full_rank)
    tables = {}
    for index, term in enumerate(terms):
        categorical = {
            name: factors.categorical[name] for name, kind, _ in term if kind == "categorical"
        }
        if categorical:
            tables[index] = _encode_term(categorical, scopes[index])
    return tables


def _describe_factor(expression: str, factors: EvaluatedFactors) -> _FactorKind:
    if expression not in factors.categorical:
        return _FactorKind(expression, "numeric", False)
    custom_coding = factors.categorical[expression].custom_coding
    spans_intercept = custom_coding is None or custom_coding.__formulaic_metadata__.spans_intercept
    return _FactorKind(expression, "categorical", spans_intercept)


@lru_cache
def _find_scopes(
    terms: tuple[tuple[_FactorKind, ...], ...], has_intercept: bool, is_full_rank: bool
) -> list[list[_Scope]]:
    """Return each term's blocks of columns, from formulaic's encoding of two placeholder rows."""
    values = np.arange(2.0)
    context = {
        name: values if kind == "numeric" else C(values, spans_intercept=spans_intercept)
        for term in terms
        for name, kind, spans_intercept in term
    }
    lookup_terms = [
        ParsedTerm([ParsedFactor(factor.expression, eval_method="lookup") for factor in term])
        for term in terms
    ]
    intercept = [ParsedTerm([ParsedFactor("1", eval_method="literal")])] * has_intercept
    encoded = SimpleFormula(intercept + lookup_terms).get_model_matrix(
        pd.DataFrame(index=range(2)), context, output="numpy", ensure_full_rank=is_full_rank
    )
    scoped_terms = {part.term: part.scoped_terms for part in encoded.model_spec.structure}
    return [
        [{item.factor.expr: item.reduced for item in scope.factors} for scope in scoped_terms[term]]
        for term in lookup_terms
    ]


def _encode_term(factors: dict[str, CategoricalFactor], scopes: list[_Scope]) -> sparse.csr_array:
    blocks = []
    for scope in scopes:
        codings = [_encode_factor(factor, scope.get(name)) for name, factor in factors.items()]
        blocks.append(reduce(partial(sparse.kron, format="csr"), codings))
    if not blocks:
        n_combinations = np.prod([len(factor.levels.categories) for factor in factors.values()])
        return sparse.csr_array((n_combinations, 0))
    if len(blocks) == 1:
        return blocks[0]
    return sparse.hstack(blocks, format="csr")


def _encode_factor(factor: CategoricalFactor, is_reduced: bool | None) -> sparse.csr_array:
    """Return the (n_levels, n_columns) coding. It is a column of ones if `is_reduced` is None."""
    n_levels = len(factor.levels.categories)
    if is_reduced is None:
        return sparse.csr_array(np.ones((n_levels, 1)))
    if factor.custom_coding is None:
        return _make_treatment_coding(n_levels, is_reduced)
    # The extra entry receives the missing rows, whose code is -1.
    example_rows = np.zeros(n_levels + 1, np.intp)
    example_rows[factor.levels.codes] = np.arange(len(factor.levels))
    coding = factor.custom_coding.__formulaic_metadata__.encoder(
        take_factor_rows(factor.custom_coding, example_rows[:-1]),
        reduced_rank=is_reduced,
        drop_rows=[],
        encoder_state={},
        model_spec=ModelSpec(formula=[], output="numpy"),
    )
    return sparse.csr_array(np.asarray(coding, np.float64))


@lru_cache
def _make_treatment_coding(n_levels: int, is_reduced: bool) -> sparse.csr_array:
    """Return an indicator of each level, except the first if `is_reduced`."""
    return sparse.eye_array(n_levels, format="csr")[:, int(is_reduced) :]
