"""What a table of responses shows without a model: each item's scale, and how it relates to the rest."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from imvpy._types import Array, Label
from imvpy._validation.errors import Note, format_list, format_value
from imvpy._validation.labels import Factor, make_label_index

# An item lacks a category if the other items' rates would have given it this many such responses.
_MIN_EXPECTED_RESPONSES = 10
_POWER_ITERATIONS = 30
# Correlations are judged at this many standard errors.
_REVERSED_Z = 4
_UNRELATED_Z = 1
# An item is unrelated if its correlation is below this fraction of the median item's.
_UNRELATED_RATIO = 0.3
_MIN_MEDIAN_CORRELATION = 0.2
# An end category is suspect if it is below both shares: of all responses, and of its neighbour's.
_RARE_SHARE = 0.005
_RARE_NEIGHBOUR_SHARE = 0.02
_MAX_LISTED_ITEMS = 12


@dataclass(frozen=True)
class ResponseSummary:
    """Responses in long format. `codes` indexes `classes`, from lowest to highest."""

    persons: Factor
    items: Factor
    codes: Array
    classes: list[Label]

    @cached_property
    def counts(self) -> Array:
        """The number of responses in each category, as (n_items, n_classes)."""
        shape = (len(self.items.categories), len(self.classes))
        keys = np.ravel_multi_index((self.items.codes, self.codes), shape)
        return np.bincount(keys, minlength=shape[0] * shape[1]).reshape(shape)

    @cached_property
    def scale_limits(self) -> Array:
        """The lowest and highest category of each item's scale, as (n_items, 2)."""
        last = len(self.classes) - 1
        lowest = last - _find_highest_categories(self.counts[:, ::-1])
        limits = np.column_stack([lowest, _find_highest_categories(self.counts)])
        # A constant item shows nothing of its scale.
        limits[limits[:, 0] == limits[:, 1]] = limits.min(), limits.max()
        return limits

    def find_scales(self) -> tuple[list[range], Array]:
        """Return the distinct scales, and the index of each row's."""
        limits, item_scales = np.unique(self.scale_limits, axis=0, return_inverse=True)
        return [range(low, high + 1) for low, high in limits.tolist()], item_scales[
            self.items.codes
        ]

    @cached_property
    def _standardized(self) -> csr_array:
        """Each item's standardised responses, as (n_persons, n_items). A missing one is zero."""
        categories = np.arange(len(self.classes))
        shares = self.counts / self.counts.sum(1, keepdims=True)
        deviations = categories - shares @ categories[:, None]
        spreads = np.sqrt(np.vecdot(shares, deviations**2))
        values = deviations / np.maximum(spreads, 1e-12)[:, None]
        indices = (self.persons.codes, self.items.codes)
        return csr_array((values[self.items.codes, self.codes], indices))

    def compute_rest_correlations(self, item_indices: Array) -> Array:
        """Return each item's correlation with the first principal component of the others.

        The component has the direction of most of the items.
        """
        matrix = self._standardized[:, item_indices]
        squares = (matrix * matrix).sum(0)
        # Unequal values, since a balanced scale's component is orthogonal to equal ones.
        loadings = np.random.default_rng(0).uniform(0.5, 1, len(item_indices))
        for _ in range(_POWER_ITERATIONS):
            loadings = matrix.T @ (matrix @ loadings) / np.maximum(squares, 1)
            loadings /= max(np.abs(loadings).max(), 1e-300)
        if (float(np.sign(loadings).sum()), float(loadings.sum())) < (0, 0):
            loadings = -loadings
        scores = matrix @ loadings
        products = matrix.T @ scores - loadings * squares
        rest_squares = (matrix != 0).T @ scores**2 - loadings * (2 * products + loadings * squares)
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.asarray(products / np.sqrt(squares * rest_squares))

    def make_table(self, correlations: Array) -> pd.DataFrame:
        """Return `Comparison.items`."""
        index = self.items.categories.rename("item")
        table = pd.DataFrame(self.counts, index, make_label_index(self.classes).astype(object))
        return table.assign(rest_correlation=correlations)

    def format_footer(self) -> tuple[str, ...]:
        items = self.items.categories.tolist()
        lines = [f"Items ({len(items):,}): {format_list(items, _MAX_LISTED_ITEMS)}"]
        if len(self.classes) > 2:
            totals = zip(self.classes, self.counts.sum(0).tolist(), strict=True)
            described = [f"{format_value(label)} ({count:,})" for label, count in totals]
            lines.append(f"Responses: {', '.join(described)}")
        return tuple(lines)

    def note_reversed_items(self, correlations: Array) -> list[Note]:
        """Return the note for a model whose items share one slope."""
        is_reversed = correlations * np.sqrt(self.counts.sum(1)) < -_REVERSED_Z
        if not is_reversed.any():
            return []
        message = (
            "These items run opposite to the rest, which a Rasch model cannot fit: "
            f"{self._format_items(is_reversed)}."
        )
        return [Note("reversed_items", message, "Reverse their codes before comparing it.")]

    def note_unrelated_items(self, correlations: Array) -> list[Note]:
        sizes = np.abs(correlations)
        if np.isnan(sizes).all() or np.nanmedian(sizes) < _MIN_MEDIAN_CORRELATION:
            return []
        upper_bounds = sizes + _UNRELATED_Z / np.sqrt(self.counts.sum(1))
        is_unrelated = upper_bounds < _UNRELATED_RATIO * np.nanmedian(sizes)
        if not is_unrelated.any():
            return []
        message = (
            f"These items are nearly unrelated to the rest: {self._format_items(is_unrelated)}."
        )
        return [
            Note(
                "unrelated_items", message, "If one is not an item, select the items with {items}."
            )
        ]

    def note_rare_categories(self) -> list[Note]:
        totals = self.counts.sum(0)
        if len(totals) <= 2:
            return []
        labels = [
            self.classes[end]
            for end, neighbour in ((0, 1), (-1, -2))
            if 0
            < totals[end]
            < min(_RARE_SHARE * totals.sum(), _RARE_NEIGHBOUR_SHARE * totals[neighbour])
        ]
        if not labels:
            return []
        message = f"Very few responses are {format_list(labels)}, and each code is a category."
        return [Note("rare_codes", message, "If it stands for no answer, make it missing.")]

    def _format_items(self, mask: Array) -> str:
        return format_list(self.items.categories[mask].tolist(), _MAX_LISTED_ITEMS)


def _find_highest_categories(counts: Array) -> Array:
    """Return the highest category of each item's scale, from (n_items, n_classes) `counts`.

    It is the highest of any item's, short of which the item's responses could have ended by chance.
    """
    n_classes = counts.shape[1]
    observed = n_classes - 1 - (counts[:, ::-1] > 0).argmax(1)
    sizes = counts.sum(1)
    # Each category's share of the responses to the items that reach it.
    rates = counts.sum(0) / np.maximum(sizes @ (observed[:, None] >= np.arange(n_classes)), 1)
    candidates = np.unique(observed)
    expected = sizes[:, None] * (rates.cumsum()[candidates] - rates.cumsum()[observed, None])
    return np.asarray(candidates[(expected < _MIN_EXPECTED_RESPONSES).sum(1) - 1])


def correlate_within_factors(
    summary: ResponseSummary, factors: Sequence[Collection[Label]]
) -> Array:
    """Return each item's correlation with the rest of its factor, as (n_items,)."""
    correlations = np.full(len(summary.counts), np.nan)
    for items in factors:
        indices = np.flatnonzero(summary.items.categories.isin(items))
        correlations[indices] = summary.compute_rest_correlations(indices)
    return correlations
