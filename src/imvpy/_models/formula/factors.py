"""Evaluate a formula's factors, such as `age`, `C(site)` and `bs(age, df=4)`, on observed values."""

import ast
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from formulaic import SimpleFormula
from formulaic.materializers.types import FactorValues
from formulaic.parser.types import Factor as ParsedFactor
from formulaic.parser.types import Term as ParsedTerm
from formulaic.transforms import TRANSFORMS, C
from formulaic.utils.stateful_transforms import stateful_eval
from scipy.special import logit

from imvpy._models.formula.bases import BASIS_NAMES, limit_basis_size, make_natural_spline
from imvpy._models.formula.parser import Formula, find_column_indices, make_column_alias
from imvpy._models.formula.weighted_transforms import (
    WeightedTransforms,
    rewrite_for_frequencies,
)
from imvpy._models.matrix.imputation import count_codes
from imvpy._models.matrix.size_limits import check_category_count
from imvpy._models.matrix.table_encoding import convert_to_float
from imvpy._types import Array
from imvpy._validation.arrays import FLOAT_INTEGER_LIMIT, describe_column, has_large_integers
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import (
    MISSING_VALUE_REMEDY,
    InputError,
    format_list,
    make_missing_value_error,
)
from imvpy._validation.features import Features

# The value of a factor's expression, with one entry a row. A spline basis is a dict of columns.
type FactorData = FactorValues | pd.Series | pd.DataFrame | Array | dict[object, FactorData]


class _MaskedColumn(NamedTuple):
    """A column as floats, booleans or categories, with its (n_rows,) mask of missing values.

    Integers that float64 could merge are Python objects.
    """

    values: pd.Series
    missing_mask: Array


class CategoricalFactor(NamedTuple):
    """A categorical factor's value in each row."""

    # Missing rows have the code -1.
    levels: pd.Categorical
    # The result of a C() with contrasts or levels. Missing rows hold an arbitrary observed level.
    custom_coding: FactorValues | None = None


@dataclass(frozen=True)
class EvaluatedFactors:
    """A formula's factors, keyed by their expressions."""

    categorical: dict[str, CategoricalFactor] = field(default_factory=dict)
    # Each has shape (n_rows, n_factor_columns), with NaN in missing rows.
    numeric: dict[str, Array] = field(default_factory=dict)

    def __contains__(self, expression: str) -> bool:
        return expression in self.categorical or expression in self.numeric

    def merge(self, other: EvaluatedFactors) -> EvaluatedFactors:
        return EvaluatedFactors(self.categorical | other.categorical, self.numeric | other.numeric)


def _unwrap_values(values: FactorData) -> pd.Series:
    """Remove the proxy in which formulaic stores metadata."""
    return getattr(values, "__wrapped__", values)


def _is_categorical(values: FactorData) -> bool:
    return isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)


def _convert_to_categorical(values: FactorData) -> pd.Series:
    if not _is_categorical(values):
        return pd.Series(pd.Categorical(values))
    column = pd.Series(values)
    # Removing unused categories sorts the codes, even if there are none.
    if count_codes(column.array.codes, len(column.dtype.categories), None).all():
        return column
    return column.cat.remove_unused_categories()


def _make_checked_categorical(
    data: FactorData,
    contrasts: object = None,
    *,
    levels: Collection[object] | None = None,
    **options: object,
) -> FactorValues | pd.Series:
    """Replace formulaic's C(), which would encode a value outside `levels` as the first level."""
    column = _convert_to_categorical(_unwrap_values(data))
    categories = column.cat.categories
    if categories.dtype.kind == "f" and np.abs(categories).max() >= FLOAT_INTEGER_LIMIT:
        raise ValueError(
            f"it holds floats as large as {np.abs(categories).max():g}, at which distinct codes "
            "round to one value. Read the column as integers or text, or with --categorical at "
            "the command line"
        )
    if levels is not None:
        unlisted = [category for category in column.cat.categories if category not in levels]
        if unlisted:
            raise ValueError(
                f"it holds {format_list(unlisted)}, but its levels are {format_list(levels)}"
            )
    elif contrasts is None and not options:
        return column
    return C(column, contrasts, levels=levels, **options)


def _cast_bool_to_float(value: pd.Series) -> pd.Series:
    """Convert a boolean array or column to floats, and return any other operand unchanged."""
    dtype = getattr(value, "dtype", None)
    if getattr(dtype, "kind", None) == "b":
        return value.astype(float)
    return value


def _cast_integers_to_float(value: pd.Series) -> pd.Series:
    """Convert a column of Python numbers to floats, and return any other value unchanged."""
    if type(value) is pd.Series and value.dtype == object:
        is_numeric = pd.api.types.infer_dtype(value) in ("integer", "floating")
        if is_numeric:
            return value.astype(np.float64)
    return value


# These receive large integers exactly. All other functions compute with floats.
_EXACT_FUNCTIONS = frozenset({"C", "I", "hashed", "np.isin", "np.where"})
_FUNCTIONS = TRANSFORMS | {
    "C": _make_checked_categorical,
    # formulaic's exp10 computes x ** 10.
    "exp10": lambda exponent: 10**exponent,
    "logit": logit,
    "ns": make_natural_spline,
    "offset": lambda values: values,
    "qlogis": logit,
    "sqrt": np.sqrt,
    _cast_bool_to_float.__name__: _cast_bool_to_float,
    _cast_integers_to_float.__name__: _cast_integers_to_float,
}


class _BooleanArithmeticTransformer(ast.NodeTransformer):
    """Makes booleans count as 0 and 1 in arithmetic, as in R. In NumPy, True + True is True."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.BinOp:
        self.generic_visit(node)
        if isinstance(node.op, ast.BitXor):
            raise ValueError("^ is not a power in Python, which writes I(age**2)")
        if not isinstance(node.op, ast.BitAnd | ast.BitOr):
            cast_function = ast.Name(_cast_bool_to_float.__name__)
            node.left = ast.Call(cast_function, [node.left], [])
            node.right = ast.Call(cast_function, [node.right], [])
        return node


class _FloatArgumentTransformer(ast.NodeTransformer):
    """Converts large integers to floats where a numeric function, such as log, receives them."""

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if ast.unparse(node.func) not in _EXACT_FUNCTIONS:
            cast_function = ast.Name(_cast_integers_to_float.__name__)
            node.args = [ast.Call(cast_function, [argument], []) for argument in node.args]
        return node


def _read_column(features: Features, column_index: int, impute: bool) -> _MaskedColumn:
    """Read a column, which may have missing values only if `impute` is true."""
    column = features.get_column(column_index)
    is_boolean = pd.api.types.infer_dtype(column, skipna=True) == "boolean"
    if has_large_integers(column):
        column = column.astype(object).mask(column.isna(), np.nan)
    elif not is_boolean:
        # Integers become floats too, since their powers would overflow.
        values = convert_to_float(column)
        column = (
            _convert_to_categorical(column) if values is None else pd.Series(values, copy=False)
        )
    missing_mask = column.isna().to_numpy()
    if missing_mask.all() or (missing_mask.any() and not impute):
        argument_name = describe_column(features.names[column_index])
        error = make_missing_value_error(argument_name, int(missing_mask.argmax()))
        raise error.relocate(error.argument, error.row, MISSING_VALUE_REMEDY + "{impute}")
    if is_boolean:
        column = column.mask(missing_mask, False).astype(bool)
    return _MaskedColumn(column, missing_mask)


def _convert_labelled_codes(column: pd.Series) -> pd.Series:
    """Return a labelled column (an ordered categorical of float codes) as those floats."""
    if getattr(column.dtype, "ordered", False) and column.cat.categories.dtype.kind == "f":
        return column.astype(float)
    return column


def take_factor_rows(values: FactorData, rows: Array) -> FactorData:
    """Take the row indices `rows`, keeping formulaic's metadata."""
    if isinstance(values, FactorValues):
        inner_values = take_factor_rows(values.__wrapped__, rows)
        return FactorValues(inner_values, values.__formulaic_metadata__)
    if isinstance(values, dict):
        return {key: take_factor_rows(column, rows) for key, column in values.items()}
    if isinstance(values, pd.Series | pd.DataFrame):
        return values.take(rows).reset_index(drop=True)
    return values[rows]


def _evaluate_expression(
    factor: ParsedFactor, variables: dict[str, pd.Series], n_rows: int, frequencies: Array | None
) -> FactorData:
    """Evaluate a factor's expression on complete columns of length `n_rows`, keyed by alias."""
    if factor.eval_method is ParsedFactor.EvalMethod.PYTHON:
        # A labelled column is categorical as a term, but numeric inside an expression.
        variables = {alias: _convert_labelled_codes(column) for alias, column in variables.items()}
    tree = ast.parse(factor.expr, mode="eval")
    if any(column.dtype == object for column in variables.values()):
        tree = _FloatArgumentTransformer().visit(tree)
    functions = _FUNCTIONS
    if frequencies is not None:
        tree = rewrite_for_frequencies(tree, [_cast_integers_to_float.__name__])
        functions = functions | WeightedTransforms(frequencies).get_functions()
        functions["ns"] = partial(make_natural_spline, frequencies=frequencies)
    functions = functions | {name: limit_basis_size(name, functions[name]) for name in BASIS_NAMES}
    tree = _BooleanArithmeticTransformer().visit(tree)
    values = stateful_eval(ast.unparse(tree), functions | variables, None, None, None)
    if not isinstance(values, FactorValues):
        if np.shape(values)[:1] != (n_rows,):
            raise ValueError("it does not give one value a row")
        if np.ndim(values) == 1:
            values = pd.Series(values).reset_index(drop=True).infer_objects()
            if has_large_integers(values):
                values = values.astype(np.float64)
            if values.dtype.kind not in "biuf":
                values = _convert_to_categorical(values)
    unwrapped = _unwrap_values(values)
    if _is_categorical(unwrapped) and unwrapped.hasnans:
        raise ValueError("it gives some rows no category")
    return values


def _evaluate_factor(
    factor: ParsedFactor, columns: dict[int, _MaskedColumn], data: Dataset
) -> tuple[FactorData, Array]:
    """Return a factor's values and its missing mask. Medians and knots use only observed rows."""
    n_rows = len(data)
    frequencies = data.metadata.frequencies
    variables = {}
    missing_mask = np.zeros(n_rows, bool)
    for index in find_column_indices(factor):
        variables[make_column_alias(index)] = columns[index].values
        missing_mask |= columns[index].missing_mask
    if missing_mask.all():
        raise ValueError("every row has a missing value in one of its columns")
    if not missing_mask.any():
        if factor.expr in variables:
            return variables[factor.expr], missing_mask
        return _evaluate_expression(factor, variables, n_rows, frequencies), missing_mask
    observed_rows = np.flatnonzero(~missing_mask)
    observed = {
        alias: take_factor_rows(column, observed_rows) for alias, column in variables.items()
    }
    if frequencies is not None:
        frequencies = frequencies[observed_rows]
    values = _evaluate_expression(factor, observed, len(observed_rows), frequencies)
    # Missing rows copy an observed row's value during encoding, and are masked afterwards.
    source_rows = ((~missing_mask).cumsum() - 1).clip(0)
    return take_factor_rows(values, source_rows), missing_mask


def _convert_to_columns(values: FactorData, n_rows: int) -> Array:
    """Return a numeric factor, such as a spline basis, as an (n_rows, n_factor_columns) array."""
    if isinstance(values, pd.Series):
        return np.asarray(values.to_numpy(np.float64)[:, None])
    formula = SimpleFormula([ParsedTerm([ParsedFactor("factor", eval_method="lookup")])])
    columns = formula.get_model_matrix(
        pd.DataFrame(index=range(n_rows)), {"factor": values}, output="numpy", na_action="ignore"
    )
    return np.asarray(columns, np.float64)


def evaluate_variable(expression: str, data: Dataset) -> Array | None:
    """Return part of a valid factor as (n_rows, 1), or None unless it is one number a row."""
    factor = ParsedFactor(expression, eval_method="python")
    n_rows = len(data)
    columns = {
        index: _read_column(data.features, index, impute=True)
        for index in find_column_indices(factor)
    }
    try:
        with np.errstate(all="ignore"):
            values, missing_mask = _evaluate_factor(factor, columns, data)
        numbers = np.asarray(_unwrap_values(values), np.float64).reshape(n_rows, 1)
    except TypeError, ValueError:
        return None
    return np.where(missing_mask[:, None], np.nan, numbers)


def check_term_finite(formula: Formula, term_name: object, nonfinite_mask: Array) -> None:
    """Raise InputError at the first row in the (n_rows,) `nonfinite_mask`, if there is one."""
    if nonfinite_mask.any():
        problem = f"the term {term_name} is not finite. Correct the value or the term."
        raise InputError(formula.argument_name, problem, int(nonfinite_mask.argmax()))


def evaluate_factors(
    formula: Formula, data: Dataset, impute: bool, selection: Sequence[ParsedFactor]
) -> EvaluatedFactors:
    """Evaluate a `selection` of the formula's factors. Missing values are an error unless `impute`."""
    n_rows = len(data)
    indices = sorted({index for factor in selection for index in find_column_indices(factor)})
    columns = {index: _read_column(data.features, index, impute) for index in indices}
    factors = EvaluatedFactors()
    for factor in selection:
        if factor.eval_method is ParsedFactor.EvalMethod.LITERAL:
            continue
        name = formula.restore_column_names(factor)
        with formula.wrap_errors(f"Correct the term {name}."), np.errstate(all="ignore"):
            values, missing_mask = _evaluate_factor(factor, columns, data)
            unwrapped = _unwrap_values(values)
            if _is_categorical(unwrapped):
                check_category_count(name, len(unwrapped.cat.categories))
                codes = np.where(missing_mask, -1, unwrapped.array.codes)
                levels = pd.Categorical.from_codes(codes, dtype=unwrapped.dtype, validate=False)
                custom_coding = values if isinstance(values, FactorValues) else None
                factors.categorical[factor.expr] = CategoricalFactor(levels, custom_coding)
                continue
            numeric = _convert_to_columns(values, n_rows)
        check_term_finite(formula, name, ~(np.isfinite(numeric).all(axis=1) | missing_mask))
        if missing_mask.any():
            numeric = np.where(missing_mask[:, None], np.nan, numeric)
        factors.numeric[factor.expr] = numeric
    return factors
