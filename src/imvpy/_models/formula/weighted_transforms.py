"""Evaluate a formula's expressions on rows of counts, as on the observations that they stand for.

A function that reads other rows is replaced by its frequency-weighted form. Any call that is known
neither to be elementwise nor to have such a form is refused.
"""

import ast
from collections.abc import Callable, Collection

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.transforms import TRANSFORMS
from numpy.typing import ArrayLike

from imvpy._types import Array

_STATISTICS = frozenset({"mean", "median", "percentile", "quantile", "std", "sum", "var"})
# Repeating a row does not change the results of these NumPy functions and column methods.
_INVARIANT_METHODS = frozenset(
    """abs add all any array around asarray astype between clip column_stack digitize div eq float64
    ge gt interp isin isna isnull le linspace arange lt map mask max min mul nan_to_num ne notna
    notnull fillna pow ptp replace round select sub to_numpy where""".split()  # noqa: SIM905
)
# These are elementwise, or are replaced by their weighted forms.
_SUPPORTED_FUNCTIONS = frozenset(
    """C Diff Helmert I Poly Sum Treatment abs bs cc center cr cs exp exp10 exp2 float hashed int log
    log10 log2 logit max min ns offset poly qlogis range round scale sqrt standardize""".split()  # noqa: SIM905
)
_ROW_COUNT_ATTRIBUTES = frozenset({"index", "shape", "size"})


def compute_quantiles(values: Array, probabilities: ArrayLike, frequencies: Array | None) -> Array:
    """Return `np.quantile` of the (n_rows,) `values`, each repeated `frequencies` times."""
    probabilities = np.asarray(probabilities, np.float64)
    if frequencies is None:
        return np.asarray(np.quantile(values, probabilities))
    if not ((probabilities >= 0) & (probabilities <= 1)).all():
        raise ValueError(f"quantiles need probabilities from 0 to 1, got {probabilities}")
    order = np.argsort(values)
    boundaries = frequencies[order].cumsum()
    ranks = (boundaries[-1] - 1) * probabilities
    lower = values[order[np.searchsorted(boundaries, np.floor(ranks), side="right")]]
    upper = values[order[np.searchsorted(boundaries, np.ceil(ranks), side="right")]]
    return np.asarray(lower + (upper - lower) * (ranks % 1))


def _make_unsupported_error(operation: str) -> ValueError:
    return ValueError(
        f"{operation} may depend on other rows, and does not account for their counts. Write its "
        "result as a number, or make it a column of the table"
    )


class _FrequencyTransformer(ast.NodeTransformer):
    """Rewrites `x.mean()` and `np.mean(x)` as calls of `WeightedTransforms.compute_statistic`."""

    def __init__(self, elementwise_functions: Collection[str]) -> None:
        self._supported_functions = _SUPPORTED_FUNCTIONS.union(elementwise_functions)

    def visit_MatMult(self, node: ast.MatMult) -> ast.MatMult:
        raise _make_unsupported_error("@")

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr in _ROW_COUNT_ATTRIBUTES:
            raise _make_unsupported_error(ast.unparse(node))
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        match node.func:
            case ast.Name(name) if name in self._supported_functions:
                return node
            case ast.Attribute(receiver, name) if name in _STATISTICS:
                arguments = [ast.Constant(name), receiver, *node.args]
                return ast.Call(ast.Name("_compute_statistic"), arguments, node.keywords)
            case ast.Attribute(ast.Name("np"), name) if isinstance(getattr(np, name), np.ufunc):
                # A generalised ufunc, such as matmul, has a signature.
                if getattr(np, name).signature is None:
                    return node
            case ast.Attribute(_, name) if name in _INVARIANT_METHODS:
                return node
            case ast.Attribute(ast.Name("contr") | ast.Attribute(_, "str"), name) if name != "cat":
                return node
        raise _make_unsupported_error(f"{ast.unparse(node.func)}()")


def rewrite_for_frequencies(tree: ast.Expression, elementwise: Collection[str]) -> ast.Expression:
    """Rewrite `tree` for `WeightedTransforms`. `elementwise` names further functions to allow."""
    _FrequencyTransformer(elementwise).visit(tree)
    return tree


class WeightedTransforms:
    """formulaic's stateful transforms and some statistics, for (n_rows,) `frequencies`."""

    def __init__(self, frequencies: Array) -> None:
        self._frequencies = frequencies

    def get_functions(self) -> dict[str, Callable[..., object]]:
        """Return the replacements, by their names in a formula."""
        return {
            "_compute_statistic": self.compute_statistic,
            "bs": self._make_basis_spline,
            "cc": lambda *args, **options: self._make_cubic_spline("cc", *args, **options),
            "cr": lambda *args, **options: self._make_cubic_spline("cr", *args, **options),
            "cs": lambda *args, **options: self._make_cubic_spline("cs", *args, **options),
            "center": lambda data: self._scale_values(data, scale=False),
            "poly": self._make_polynomials,
            "scale": self._scale_values,
            "standardize": lambda x, center=True, rescale=True, ddof=0: self._scale_values(
                x, center, rescale, ddof
            ),
        }

    def compute_statistic(
        self, name: str, receiver: object, *args: ArrayLike, **options: ArrayLike
    ) -> Array | float:
        """Return `receiver.name(*args, **options)`, where `receiver` is NumPy or a column."""
        default_ddof = int(isinstance(receiver, pd.Series))
        if receiver is np:
            receiver, args = args[0], args[1:]
        values = np.asarray(receiver, np.float64)
        frequencies = self._frequencies
        if values.shape != frequencies.shape or np.isnan(values).any():
            raise _make_unsupported_error(f"{name}() of anything but one number a row")
        match name, args, list(options):
            case "sum", (), []:
                return float(frequencies @ values)
            case "mean", (), []:
                return float(np.average(values, weights=frequencies))
            case "median", (), []:
                return float(compute_quantiles(values, 0.5, frequencies))
            case ("quantile" | "percentile", [_], []) | ("quantile" | "percentile", (), ["q"]):
                (q,) = (*args, *options.values())
                probabilities = np.asarray(q) / (100 if name == "percentile" else 1)
                return compute_quantiles(values, probabilities, frequencies)[()]
            case "std" | "var", (), [] | ["ddof"]:
                deviations = values - np.average(values, weights=frequencies)
                ddof = np.asarray(options.get("ddof", default_ddof))
                variance = float(frequencies @ deviations**2 / (frequencies.sum() - ddof))
                return variance if name == "var" else float(np.sqrt(variance))
        raise _make_unsupported_error(f"{name}() with these arguments")

    def _scale_values(
        self,
        data: ArrayLike,
        center: bool | ArrayLike = True,
        scale: bool | ArrayLike = True,
        ddof: float = 1,
    ) -> Array:
        values = np.asarray(data, np.float64)
        if center is True:
            center = np.average(values, 0, self._frequencies)
        values = values - np.asarray(center)
        if scale is True:
            scale = np.sqrt(self._frequencies @ values**2 / (self._frequencies.sum() - ddof))
        return np.asarray(values if scale is False else values / np.asarray(scale))

    def _make_polynomials(self, x: ArrayLike, degree: int = 1, raw: bool = False) -> FactorValues:
        """Give poly() the coefficients of its three-term recurrence, from weighted sums."""
        x = np.asarray(x, np.float64)
        alphas = {}
        squared_norms = {-1: np.inf}
        previous = np.zeros(len(x))
        current = np.ones(len(x))
        for power in range(degree + 1):
            squared_norms[power] = self._frequencies @ current**2
            alphas[power] = self._frequencies @ (x * current**2) / squared_norms[power]
            beta = squared_norms[power] / squared_norms[power - 1]
            previous, current = current, (x - alphas[power]) * current - beta * previous
        state = {"alpha": alphas, "norms2": squared_norms}
        return TRANSFORMS["poly"](x, degree, raw, _state=state)

    def _make_basis_spline(
        self, x: ArrayLike, df: int | None = None, *args: object, **options: object
    ) -> FactorValues:
        """Move the inner knots that bs() derives from `df` to the weighted quantiles."""
        x = np.asarray(x, np.float64)
        names = ("knots", "degree", "include_intercept", "lower_bound", "upper_bound")
        options |= dict(zip((*names, "extrapolation"), args, strict=False))
        state: dict[str, Array] = {}
        basis = TRANSFORMS["bs"](x, df, **options, _state=state)
        if not df:
            return basis
        # Each boundary knot is repeated degree + 1 times.
        n_repeats = int(np.asarray(options.get("degree", 3))) + 1
        n_intervals = len(state["knots"]) - 2 * n_repeats + 1
        is_counted = (x >= state["lower_bound"]) & (x <= state["upper_bound"])
        is_counted |= options.get("extrapolation") == "extend"
        probabilities = np.linspace(0, 1, n_intervals + 1)[1:-1]
        knots = compute_quantiles(x[is_counted], probabilities, self._frequencies[is_counted])
        state["knots"][n_repeats:-n_repeats] = knots.tolist()
        return TRANSFORMS["bs"](x, df, **options, _state=state)

    def _make_cubic_spline(
        self, name: str, x: ArrayLike, *args: object, **options: object
    ) -> FactorValues:
        """Weight any centring constraint. The knots depend only on the distinct values."""
        state: dict[str, object] = {}
        basis = TRANSFORMS[name](x, *args, **options, _state=state)
        arguments = (*args, options.get("constraints"))
        if not any(isinstance(value, str) and value == "center" for value in arguments):
            return basis
        # The constraint is computed before any rows are set to zero.
        extrapolation = "clip" if options.get("extrapolation") == "clip" else "extend"
        free_state = state | {"constraints": None}
        free_basis = TRANSFORMS[name](x, extrapolation=extrapolation, _state=free_state)
        columns = np.column_stack(list(free_basis.values()))
        state["constraints"] = np.average(columns, 0, self._frequencies)[None]
        return TRANSFORMS[name](x, *args, **options, _state=state)
