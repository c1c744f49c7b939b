"""Basis expansions: R's natural spline, and the limit on the size of any basis."""

from collections.abc import Callable, Sized
from functools import wraps
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.transforms import TRANSFORMS

from imvpy._models.formula.weighted_transforms import (
    compute_quantiles,
)
from imvpy._models.matrix.size_limits import check_column_count, check_stored_entries
from imvpy._types import Array
from imvpy._validation.errors import (
    format_list,
)

BASIS_NAMES = ("bs", "cc", "cr", "cs", "hashed", "ns", "poly")
_NUMBER_TYPES = (int, float, np.integer, np.floating)


def make_natural_spline(
    values: pd.Series, df: int | None = None, knots: Any = None, *, frequencies: Array | None = None
) -> FactorValues:
    """Return a basis with the span of R's ns().

    formulaic's cr() counts the intercept in `df`, and ignores ties when it computes quantiles.
    """
    if (df is None) == (knots is None):
        raise ValueError("ns() takes either df or knots")
    x = np.asarray(values, np.float64)
    if df is not None:
        if df < 1 or df != int(df):
            raise ValueError(f"ns() needs a positive integer df, got {df}")
        knots = compute_quantiles(x, np.arange(1, df) / df, frequencies).tolist()
    inner_knots = sorted(np.ravel(knots).tolist())
    if (np.diff([x.min(), *inner_knots, x.max()]) <= 0).any():
        raise ValueError(
            f"ns() needs distinct knots strictly between {x.min():g} and {x.max():g}, got "
            f"{format_list(inner_knots)}. Use a smaller df, or other knots"
        )
    if not inner_knots:
        # cr() fails without an inner knot.
        return FactorValues({1: x - x.min()}, kind="numerical")
    basis = TRANSFORMS["cr"](x, knots=inner_knots, _state={})
    # Each column is 1 at one knot and 0 at the others. R's basis is 0 at the lower boundary.
    _, *columns = basis.values()
    return FactorValues(dict(enumerate(columns, 1)), kind="numerical")


def limit_basis_size[Result](name: str, make_basis: Callable[..., Result]) -> Callable[..., Result]:
    """Return `make_basis`, with the size of its result checked before it is computed."""

    @wraps(make_basis)
    def make_checked_basis(values: Sized, *args: Any, **options: Any) -> Result:
        sizes = [*args[:2], *(options.get(key, 0) for key in ("df", "degree", "levels", "knots"))]
        counts = [size if isinstance(size, _NUMBER_TYPES) else np.size(size) for size in sizes]
        n_columns = int(max(counts))
        remedy = "Use a smaller basis."
        check_column_count(f"{name}()", n_columns, remedy)
        check_stored_entries(f"{name}()", len(values), n_columns, remedy)
        return make_basis(values, *args, **options)

    return make_checked_basis
