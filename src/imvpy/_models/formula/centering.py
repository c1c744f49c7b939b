"""Centre the variables of products and powers, wherever that leaves the model unchanged.

The powers of a variable that is far from zero are collinear to within rounding error, so it must be
centred before they are computed. A variable is any expression that is not itself a product.
"""

import ast
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from imvpy._models.formula.factors import EvaluatedFactors, evaluate_variable
from imvpy._models.formula.parser import Formula
from imvpy._types import Array
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import InputError

# Each variable's expression, with its exponent.
type Monomial = Counter[str]

# In standard deviations. A smaller mean does no harm, and a larger one shows a constant column.
_MIN_OFFSET = 5
_MAX_OFFSET = 1e12
# A term's magnitude, relative to the part of it that lower-order terms do not span. Beyond these,
# the normal equations lose that part, and then float64 itself does.
_MAX_SPARSE_CANCELLATION = 1e4
_MAX_CANCELLATION = 1e12


class _PolynomialTerm(NamedTuple):
    """A term as the product of categorical factors and a monomial."""

    categorical_factors: frozenset[str]
    monomial: Monomial
    # The variables whose imputed values would change with their origin.
    uncenterable_variables: set[str]


class _Offset(NamedTuple):
    """A variable's mean, and its magnitude in standard deviations."""

    mean: float
    ratio: float


def _parse_monomial(node: ast.expr) -> Monomial:
    """Return the variables that `node` multiplies. Constant multipliers do not change a model."""
    match node:
        case ast.Call(func=ast.Name("I"), args=[argument], keywords=[]):
            return _parse_monomial(argument)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))) if power > 0:
            exponents = _parse_monomial(base).items()
            return Counter({variable: exponent * power for variable, exponent in exponents})
        case ast.BinOp(left, ast.Mult(), right):
            return _parse_monomial(left) + _parse_monomial(right)
        case ast.BinOp(numerator, ast.Div(), ast.Constant()):
            return _parse_monomial(numerator)
        case ast.Constant(value) if value:
            return Counter()
    return Counter([ast.unparse(node)])


class PolynomialStructure:
    """A formula's fixed terms as polynomials in its numeric variables."""

    def __init__(self, formula: Formula, data: Dataset, factors: EvaluatedFactors) -> None:
        self._formula = formula
        self._factors = factors
        # Each variable's (n_rows, n_variable_columns) values, with NaN in missing rows.
        self._variables = dict(factors.numeric)
        self._monomials = {
            expression: self._read_monomial(expression, data) for expression in factors.numeric
        }
        self._terms = [
            self._make_term([factor.expr for factor in term.factors])
            for term in formula.fixed_terms
        ]
        self._offsets = self._measure_offsets()

    def _read_monomial(self, expression: str, data: Dataset) -> Monomial:
        """Return a numeric factor's monomial, and evaluate its variables."""
        monomial = _parse_monomial(ast.parse(expression, mode="eval").body)
        if self._factors.numeric[expression].shape[1] > 1 or not monomial:
            return Counter([expression])
        for variable in monomial:
            if variable in self._variables:
                continue
            values = evaluate_variable(variable, data)
            if values is None:
                return Counter([expression])
            self._variables[variable] = values
        return monomial

    def _make_term(self, expressions: Sequence[str]) -> _PolynomialTerm:
        numeric_factors = [factor for factor in expressions if factor in self._monomials]
        product = sum((self._monomials[factor] for factor in numeric_factors), Counter[str]())
        uncenterable_variables: set[str] = set()
        for factor in numeric_factors:
            monomial = self._monomials[factor]
            # A factor is imputed as a whole, so it must be the term's only power of one variable.
            is_separable = len(monomial) == 1 and monomial.items() <= product.items()
            if not is_separable and np.isnan(self._factors.numeric[factor]).any():
                uncenterable_variables.update(monomial)
        categorical_factors = frozenset(expressions).intersection(self._factors.categorical)
        return _PolynomialTerm(categorical_factors, product, uncenterable_variables)

    def _measure_offsets(self) -> dict[str, _Offset]:
        """Return the offset of each variable that is far from zero."""
        # The solver centres a term that is a single variable, if there is an intercept.
        variables = [
            variable
            for term in self._terms
            if term.categorical_factors
            or term.monomial.total() > 1
            or not self._formula.has_intercept
            for variable in term.monomial
        ]
        offsets = {}
        for variable in dict.fromkeys(variables):
            values = self._variables[variable]
            if values.shape[1] != 1:
                continue
            observed = values[~np.isnan(values)]
            with np.errstate(all="ignore"):
                mean = observed.mean()
                ratio = np.abs(mean) / observed.std()
            if _MIN_OFFSET < ratio < _MAX_OFFSET:
                offsets[variable] = _Offset(float(mean), float(ratio))
        return offsets

    def _is_shift_invariant(self, variable: str, term_group: Collection[int]) -> bool:
        """Return whether the span of these terms is the same for any origin of `variable`."""
        terms = [term for index, term in enumerate(self._terms) if index in term_group]
        spanning_terms = list(terms)
        if self._formula.has_intercept:
            spanning_terms.append(_PolynomialTerm(frozenset(), Counter(), set()))
        for term in terms:
            if variable not in term.monomial:
                continue
            lower_monomial = term.monomial - Counter([variable])
            has_lower_term = any(
                other.monomial == lower_monomial
                and other.categorical_factors >= term.categorical_factors
                for other in spanning_terms
            )
            if not has_lower_term or variable in term.uncenterable_variables:
                return False
        return True

    def center_variables(self, term_groups: Sequence[Collection[int]]) -> EvaluatedFactors:
        """Return factors for which any union of `term_groups`, of term indices, is the same model."""
        means = {}
        for variable in list(self._offsets):
            if all(self._is_shift_invariant(variable, group) for group in term_groups):
                means[variable] = self._offsets.pop(variable).mean
        numeric = dict(self._factors.numeric)
        for expression, monomial in self._monomials.items():
            if means.keys() & monomial.keys():
                numeric[expression] = self._evaluate_monomial(monomial, means)
        return EvaluatedFactors(self._factors.categorical, numeric)

    def _evaluate_monomial(self, monomial: Monomial, means: dict[str, float]) -> Array:
        product = np.ones((1, 1))
        for variable, exponent in monomial.items():
            product = product * (self._variables[variable] - means.get(variable, 0)) ** exponent
        return product

    def _estimate_log_cancellation(self, monomial: Monomial) -> float:
        """Return the log of the cancellation that the uncentred variables cause in `monomial`."""
        log_cancellation = 0.0
        for variable, offset in self._offsets.items():
            exponents = {term.monomial[variable] for term in self._terms}
            # The intercept and each lower power cancel one more order of the offset.
            n_orders = sum(0 < exponent <= monomial[variable] for exponent in exponents)
            log_cancellation += n_orders * math.log(offset.ratio)
        return log_cancellation

    def needs_dense_columns(self) -> bool:
        """Return whether an uncentred variable makes a categorical term nearly collinear."""
        return any(
            self._estimate_log_cancellation(term.monomial) > math.log(_MAX_SPARSE_CANCELLATION)
            for term in self._terms
            if term.categorical_factors
        )

    def check_precision(self, term_indices: Collection[int]) -> None:
        """Raise if uncentred variables make any of these terms collinear within rounding error."""
        monomials = {
            index: term.monomial
            for index, term in enumerate(self._terms)
            if index in term_indices and term.monomial
        }
        for index, monomial in monomials.items():
            if self._estimate_log_cancellation(monomial) <= math.log(_MAX_CANCELLATION):
                continue
            if any(other < monomial for other in monomials.values()):
                raise self._make_collinearity_error(index)

    def _make_collinearity_error(self, term_index: int) -> InputError:
        variables = self._offsets.keys() & self._terms[term_index].monomial.keys()
        variable = max(sorted(variables), key=lambda variable: self._offsets[variable].ratio)
        name = self._formula.restore_column_names(variable)
        return self._formula.make_error(
            f"{self._formula.term_names[term_index]} is collinear with its lower-order terms to "
            f"within rounding error, because the mean of {name} is "
            f"{self._offsets[variable].ratio:.2g} standard deviations from zero. Centre it: write "
            f"center({name}) in place of {name} in every term."
        )
