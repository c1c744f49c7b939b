"""Evaluate a formula's row-wise factors once, for many subsets of the rows.

Each level of `fit_by` and each imputed copy has its own model matrix. Factors such as `site` and
`log(age)` are the same in all of them, unlike `bs(age, df=4)`, whose knots depend on the rows.
"""

import ast
from typing import NamedTuple

import numpy as np

from imvpy._models.formula.factors import CategoricalFactor, EvaluatedFactors, evaluate_factors
from imvpy._models.formula.parser import Formula
from imvpy._models.matrix.imputation import count_codes
from imvpy._types import Array
from imvpy._validation.dataset import Dataset

_ROWWISE_FUNCTIONS = frozenset({"C", "I", "log", "np.log", "sqrt", "np.sqrt"})


def _is_rowwise(node: ast.expr) -> bool:
    """Return whether each row's value is known to depend on that row alone."""
    match node:
        case ast.Name() | ast.Constant():
            return True
        case ast.BinOp(left, operator, right) if not isinstance(operator, ast.MatMult):
            return _is_rowwise(left) and _is_rowwise(right)
        case ast.Call(function, [argument], []):
            return ast.unparse(function) in _ROWWISE_FUNCTIONS and _is_rowwise(argument)
    return False


class SharedFactors(NamedTuple):
    factors: EvaluatedFactors
    # The row of `factors` for each row of the user's table.
    row_index: Array
    # Whether these are all of the formula's factors.
    is_complete: bool

    @classmethod
    def evaluate(cls, formula: Formula, data: Dataset, impute: bool) -> SharedFactors:
        rowwise = [
            factor
            for factor in formula.factors
            if _is_rowwise(ast.parse(factor.expr, mode="eval").body)
        ]
        row_index = np.arange(len(data))
        if data.kept_rows is not None:
            row_index = np.zeros(data.kept_rows.max() + 1, np.intp)
            row_index[data.kept_rows] = np.arange(len(data))
        return cls(
            evaluate_factors(formula, data, impute, rowwise),
            row_index,
            len(rowwise) == len(formula.factors),
        )

    def find_rows(self, subset: Dataset) -> Array:
        """Return the indices of the rows of `subset` in `factors`."""
        return self.row_index if subset.kept_rows is None else self.row_index[subset.kept_rows]

    def select(self, subset: Dataset) -> EvaluatedFactors:
        """Return the factors that have any observed value in `subset`, with its levels only."""
        rows = self.find_rows(subset)
        selected = EvaluatedFactors()
        for expression, factor in self.factors.categorical.items():
            levels = factor.levels[rows]
            counts = count_codes(levels.codes, len(levels.categories), None)
            if not counts.all():
                levels = levels.remove_unused_categories()
            if counts.any():
                selected.categorical[expression] = CategoricalFactor(levels)
        for expression, values in self.factors.numeric.items():
            values = values[rows]
            if not np.isnan(values).all():
                selected.numeric[expression] = values
        return selected
