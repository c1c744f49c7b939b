"""Impute one factor of a formula from its training rows, and from the factors that it is nested in.

In `state + county` only the sum of the two effects is identified. A new county must therefore get
the mean of its own state's counties: any other mean would depend on the reference levels.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import pinv

from imvpy._models.frequencies import CountedRows, compute_column_means
from imvpy._types import Array, RowSelection
from imvpy._validation.labels import is_nested

# A numeric factor has shape (n_rows, n_factor_columns), with NaN in the rows where it is missing.
type FactorColumn = pd.Categorical | Array

# Most pairs of factors are shown not to be nested by this many leading rows.
_SCREENING_ROWS = 256
# A smaller singular value of the outer factors, each scaled to a range of 1, is collinearity.
_MIN_SINGULAR_VALUE = 1e-8


def count_codes(codes: Array, n_levels: int, frequencies: Array | None) -> Array:
    """Count the observations of each code from 0 to `n_levels - 1`, ignoring -1 (missing)."""
    return np.bincount(codes + 1, frequencies, minlength=n_levels + 1)[1:]


def impute_mean(factor: Array, train: CountedRows, rows: Array) -> Array:
    """Take `rows` of an (n_rows, n_columns) factor, with its training mean in place of NaN."""
    is_observed = ~np.isnan(factor[train.indices, 0])
    mean = np.zeros(factor.shape[1])
    if is_observed.any():
        frequencies = None if train.frequencies is None else train.frequencies[is_observed]
        mean = compute_column_means(factor[train.indices[is_observed]], frequencies)
    values = factor[rows]
    return np.where(np.isnan(values), mean, values)


class Nesting(NamedTuple):
    """The names of a categorical factor and of a factor that is constant within its levels."""

    inner: str
    outer: str
    # (n_inner_levels,) a row of each level, in which `outer` is observed if it ever is.
    example_rows: Array


@dataclass(frozen=True)
class NestedFactors:
    """The nestings among a formula's factors."""

    nestings: tuple[Nesting, ...] = ()
    # Each factor of `nestings`, and the indices of the terms that it occurs in, by name.
    factors: Mapping[str, FactorColumn] = field(default_factory=dict)
    term_indices: Mapping[str, list[int]] = field(default_factory=dict)

    @classmethod
    def detect(
        cls, factors: Mapping[str, FactorColumn], term_indices: Mapping[str, list[int]]
    ) -> NestedFactors:
        """Find every nesting among `factors`. Each is known without the outcome."""
        nestings = []
        for inner_name, outer_name in _screen_pairs(factors):
            example_rows = _find_example_rows(factors[inner_name], factors[outer_name])
            if example_rows is not None:
                nestings.append(Nesting(inner_name, outer_name, example_rows))
        names = dict.fromkeys(name for inner, outer, _ in nestings for name in (inner, outer))
        return cls(
            tuple(nestings),
            {name: factors[name] for name in names},
            {name: term_indices[name] for name in names},
        )

    def restrict_to_terms(self, term_indices: Collection[int]) -> NestedFactors:
        """Keep only the nestings between factors of these terms."""
        names = {
            name
            for name, indices in self.term_indices.items()
            if any(index in term_indices for index in indices)
        }
        nestings = [nesting for nesting in self.nestings if {nesting.inner, nesting.outer} <= names]
        return replace(self, nestings=tuple(nestings))

    def has_unknown_levels(self, train: CountedRows) -> bool:
        """Return whether any of the factors has a missing level, or one that `train` lacks."""
        for factor in self.factors.values():
            if not isinstance(factor, pd.Categorical):
                continue
            counts = count_codes(
                factor.codes[train.indices], len(factor.categories), train.frequencies
            )
            if factor.codes.min() < 0 or not counts.all():
                return True
        return False

    def list_codes(self, names: Collection[str], rows: RowSelection) -> list[Array]:
        """Return the codes of the other values on which imputing the factors `names` may depend."""
        if not any(name in self.factors for name in names):
            return []
        codes = []
        for factor in self.factors.values():
            if isinstance(factor, pd.Categorical):
                codes.append(factor.codes[rows])
            else:
                codes += [pd.factorize(column)[0] for column in factor[rows].T]
        return codes

    def compute_level_weights(
        self, name: str, factor: pd.Categorical, train: CountedRows, rows: Array
    ) -> Array:
        """Return (n_rows, n_levels) weights: one-hot, or training frequencies if missing or unseen.

        The frequencies are calibrated to each row's outer factors. For one categorical outer factor,
        that gives the frequencies within the row's level of it.
        """
        counts = count_codes(factor.codes[train.indices], len(factor.categories), train.frequencies)
        frequencies = counts / max(1, int(counts.sum()))
        codes = self._infer_codes(name, factor, rows)
        one_hot = (codes[:, None] == np.arange(len(counts))) & (counts > 0)
        is_unknown = ~one_hot.any(axis=1)
        weights = np.where(is_unknown[:, None], frequencies, one_hot)
        nestings = [nesting for nesting in self.nestings if nesting.inner == name]
        if nestings and is_unknown.any():
            level_values = [self._encode_outer(item, train, item.example_rows) for item in nestings]
            row_values = [self._encode_outer(item, train, rows[is_unknown]) for item in nestings]
            weights[is_unknown] = _calibrate_frequencies(
                frequencies, np.hstack(level_values), np.hstack(row_values)
            )
        return weights

    def _infer_codes(self, name: str, factor: pd.Categorical, rows: Array) -> Array:
        """Return the codes of `rows`, with a missing one read from any inner factor's level."""
        codes: Array = factor.codes[rows]
        for inner_name, outer_name, example_rows in self.nestings:
            inner = self.factors[inner_name]
            if outer_name == name and isinstance(inner, pd.Categorical):
                # The appended entry is for a missing inner level.
                outer_codes = np.append(factor.codes[example_rows], [-1])
                codes = np.where(codes < 0, outer_codes[inner.codes[rows]], codes)
        return codes

    def _encode_outer(self, nesting: Nesting, train: CountedRows, rows: Array) -> Array:
        """Return the outer factor's imputed (n_rows, n_factor_columns) values or level weights."""
        factor = self.factors[nesting.outer]
        if isinstance(factor, pd.Categorical):
            return self.compute_level_weights(nesting.outer, factor, train, rows)
        return impute_mean(factor, train, rows)


def _calibrate_frequencies(frequencies: Array, level_values: Array, row_values: Array) -> Array:
    """Return the (n_rows, n_levels) weights nearest to `frequencies` that reproduce `row_values`.

    `level_values` has shape (n_levels, n_columns), and `row_values` (n_rows, n_columns). These are
    the weights with which least squares on `level_values` predicts a level's effect.
    """
    value_range = np.ptp(level_values, axis=0)
    scale = np.where(value_range > 0, value_range, np.inf)
    origin = level_values[0]
    level_values = (level_values - origin) / scale
    row_values = (row_values - origin) / scale
    means = frequencies @ level_values
    root_frequencies = np.sqrt(frequencies)
    inverse = pinv((level_values - means) * root_frequencies[:, None], atol=_MIN_SINGULAR_VALUE)
    return np.asarray(frequencies + (row_values - means) @ inverse * root_frequencies)


def _get_values(factor: FactorColumn, rows: slice = slice(None)) -> Array:
    """Return the (n_rows, n_factor_columns) values or codes of `rows`, with NaN where missing."""
    if isinstance(factor, pd.Categorical):
        codes = factor.codes[rows, None]
        return np.asarray(np.where(codes < 0, np.nan, codes))
    return np.asarray(factor[rows])


def _screen_pairs(factors: Mapping[str, FactorColumn]) -> list[tuple[str, str]]:
    """Return the (inner, outer) names of the nestings that the leading rows do not rule out."""
    categorical_factors = {
        name: factor for name, factor in factors.items() if isinstance(factor, pd.Categorical)
    }
    if not categorical_factors or len(factors) < 2:
        return []
    leading_rows = slice(_SCREENING_ROWS)
    # (n_leading_rows, n_factors)
    values = np.hstack([_get_values(factor, leading_rows)[:, :1] for factor in factors.values()])
    pairs = []
    for inner_name, inner in categorical_factors.items():
        codes = inner.codes[leading_rows]
        order = np.argsort(codes)
        is_same_level = (np.diff(codes[order]) == 0) & (codes[order[1:]] >= 0)
        differences = np.diff(values[order], axis=0)[is_same_level]
        is_varying = (np.abs(differences) > 0).any(axis=0)
        for outer_name, varies in zip(factors, is_varying, strict=True):
            outer = categorical_factors.get(outer_name)
            is_coarser = outer is None or len(outer.categories) < len(inner.categories)
            if is_coarser and not varies:
                pairs.append((inner_name, outer_name))
    return pairs


def _find_example_rows(inner: FactorColumn, outer: FactorColumn) -> Array | None:
    """Return `Nesting.example_rows`, or None if `outer` varies within a level of `inner`."""
    assert isinstance(inner, pd.Categorical)
    outer_values = _get_values(outer)
    inner_rows = np.flatnonzero(inner.codes >= 0)
    complete_rows = inner_rows[~np.isnan(outer_values[inner_rows, 0])]
    if not is_nested(inner.codes[complete_rows], outer_values[complete_rows]):
        return None
    example_rows = np.zeros(len(inner.categories), np.intp)
    for rows in (inner_rows, complete_rows):
        example_rows[inner.codes[rows]] = rows
    return example_rows
