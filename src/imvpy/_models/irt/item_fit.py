"""Fit an item-response model to integer-coded responses, and predict from it."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from imvpy._models.irt.abilities import QUADRATURE_NODES, QUADRATURE_WEIGHTS, DimensionResponses
from imvpy._models.irt.em import EMSolution, EMSolver
from imvpy._models.irt.item_update import ItemStructure
from imvpy._models.irt.options import ItemOptions
from imvpy._models.irt.response_curves import CurveFamily, compute_category_probabilities
from imvpy._types import Array, ItemModelName, ItemPrediction
from imvpy._validation.errors import InputError

# Above this fraction of nonzero entries, dense products are faster than sparse ones.
_MAX_SPARSE_DENSITY = 0.15
_PREDICTION_BLOCK_ROWS = 1 << 16
# The pseudocount shared by the classes that an item lacks in training. It bounds their log loss.
_ABSENT_CLASS_PSEUDOCOUNT = 0.5
# Avoids division by zero for an item with no training responses.
_MIN_ITEM_TOTAL = 1e-300


class ResponseLayout(NamedTuple):
    """The numbers of distinct persons and response classes, and the items' dimensions."""

    n_persons: int
    n_classes: int
    # The (n_items,) index of each item's dimension.
    item_factors: Array


@dataclass(frozen=True)
class LatentFit:
    """Fitted response curves and abilities. Its methods take (n_rows,) codes of persons and items."""

    structure: ItemStructure
    solution: EMSolution
    # Shape (n_persons,).
    has_responses: Array
    prediction: ItemPrediction

    def compute_abilities(self) -> Array:
        """Return (n_dimensions, n_persons) posterior means. NaN for a person with no responses."""
        return np.where(self.has_responses, self.solution.posteriors @ QUADRATURE_NODES, np.nan)

    def mark_unseen_persons(self, persons: Array) -> Array:
        """Return whether each row's person has no training response."""
        # The code -1 indexes the appended element.
        is_unseen: Array = np.append(~self.has_responses, True)
        return is_unseen[persons]

    def predict_categories(self, persons: Array, items: Array) -> Array:
        """Return (n_classes, n_rows) probabilities, indexed by the categories of each row's item."""
        curves = compute_category_probabilities(
            self.structure.family, self.solution.parameters[..., None], QUADRATURE_NODES
        )
        if self.prediction == "posterior":
            probabilities = self._average_over_posteriors(curves, persons, items)
        else:
            probabilities = self._predict_at_posterior_means(persons, items)
        # An unseen person gets the marginal probabilities over the ability distribution.
        is_unseen = self.mark_unseen_persons(persons)
        probabilities[:, is_unseen] = (curves @ QUADRATURE_WEIGHTS)[:, items[is_unseen]]
        return probabilities

    def _average_over_posteriors(self, curves: Array, persons: Array, items: Array) -> Array:
        """`curves` has shape (n_categories, n_items, n_nodes). An item of code -1 gets zeros."""
        n_categories, n_items, _ = curves.shape
        probabilities = np.zeros((n_categories, len(items)))
        # NumPy sorts codes of up to 16 bits in linear time.
        order = np.argsort(items.astype(np.min_scalar_type(-n_items)), kind="stable")
        boundaries = np.bincount(items + 1, minlength=n_items + 1).cumsum()
        for item, (start, stop) in enumerate(pairwise(boundaries)):
            rows = order[start:stop]
            posteriors = self.solution.posteriors[self.structure.item_factors[item]]
            probabilities[:, rows] = curves[:, item] @ posteriors.take(persons[rows], axis=0).T
        # The posterior's sum may exceed 1 by a rounding error.
        return probabilities.clip(0, 1, out=probabilities)

    def _predict_at_posterior_means(self, persons: Array, items: Array) -> Array:
        family, _, category_counts, item_factors = self.structure
        abilities = self.compute_abilities()
        probabilities = np.empty((len(category_counts), len(items)))
        for start in range(0, len(items), _PREDICTION_BLOCK_ROWS):
            rows = slice(start, start + _PREDICTION_BLOCK_ROWS)
            probabilities[:, rows] = compute_category_probabilities(
                family,
                self.solution.parameters.take(items[rows], axis=1),
                abilities[item_factors[items[rows]], persons[rows]],
            )
        return probabilities


@dataclass(frozen=True)
class ItemFit:
    """A fitted item-response model.

    Its methods take (n_rows,) codes of persons and items. A code is unseen if it is -1 or has no
    training response. An item's categories are the classes that it has in training, in order.
    """

    # The weighted numbers of responses, of shape (n_classes, n_items).
    class_counts: Array
    # None predicts each item's class frequencies.
    latent_fit: LatentFit | None

    @property
    def converged(self) -> bool:
        """Whether EM converged, or was not needed."""
        return self.latent_fit is None or self.latent_fit.solution.converged

    def count_unseen_rows(self, persons: Array, items: Array) -> int:
        """Return the number of rows whose person or item is unseen."""
        is_unseen = self._mark_unseen_items(items)
        if self.latent_fit is not None:
            is_unseen |= self.latent_fit.mark_unseen_persons(persons)
        return int(is_unseen.sum())

    def predict_probabilities(self, persons: Array, items: Array) -> Array:
        """Return (n_classes, n_rows) probabilities."""
        item_totals = self.class_counts.sum(axis=0)
        if self.latent_fit is None:
            frequencies = self.class_counts / item_totals.clip(_MIN_ITEM_TOTAL)
            probabilities: Array = frequencies.take(items, axis=1)
        else:
            probabilities = self.latent_fit.predict_categories(persons, items)
        self._smooth_absent_classes(probabilities, items)
        pooled_frequencies = self.class_counts.sum(axis=1, keepdims=True) / item_totals.sum()
        probabilities[:, self._mark_unseen_items(items)] = pooled_frequencies
        return probabilities

    def _smooth_absent_classes(self, probabilities: Array, items: Array) -> None:
        """For items that lack a class, map categories to classes and smooth, in place."""
        is_observed = self.class_counts > 0
        is_modeled = is_observed.all(axis=0)
        if self.latent_fit is not None:
            is_modeled = self.latent_fit.structure.category_counts.all(axis=0)
        rows = np.flatnonzero(~is_modeled[items])
        if not len(rows):
            return
        row_items = items[rows]
        unsmoothed = probabilities[:, rows]
        if self.latent_fit is not None:
            categories = _map_classes_to_categories(self.class_counts).clip(0)
            unsmoothed = np.take_along_axis(unsmoothed, categories[:, row_items], axis=0)
        item_totals = self.class_counts.sum(axis=0)
        absent_mass = _ABSENT_CLASS_PSEUDOCOUNT / (item_totals[row_items] + 1)
        n_absent = (~is_observed).sum(axis=0)[row_items]
        probabilities[:, rows] = np.where(
            is_observed[:, row_items], unsmoothed * (1 - absent_mass), absent_mass / n_absent
        )

    def _mark_unseen_items(self, items: Array) -> Array:
        is_unseen: Array = np.append(~self.class_counts.any(axis=0), True)
        return is_unseen[items]


def fit_item_model(
    options: ItemOptions,
    persons: Array,
    items: Array,
    classes: Array,
    weights: Array | None,
    layout: ResponseLayout,
) -> ItemFit:
    """Fit `options.model`, or each item's class frequencies if it is None.

    `persons`, `items` and `classes` are zero-based codes. They and `weights` have shape (n_rows,).
    """
    n_persons, n_classes, item_factors = layout
    n_items = len(item_factors)
    if weights is not None and not weights.all():
        has_weight = weights > 0
        persons = persons[has_weight]
        items = items[has_weight]
        classes = classes[has_weight]
        weights = weights[has_weight]
    person_weights = _compute_person_weights(persons, weights, n_persons)
    row_weights = None if weights is None else person_weights[persons]

    # Each response's flat index into an array of shape (n_classes, n_items).
    flat_indices = classes.astype(np.int32) * n_items + items
    class_counts: Array = np.bincount(flat_indices, row_weights, n_classes * n_items)
    class_counts = class_counts.reshape(n_classes, n_items)
    if options.model is None:
        return ItemFit(class_counts, None)

    if options.prior == "hierarchical" and n_classes == 2:
        # The prior keeps a constant item's intercept finite, so the item keeps both categories.
        # The pseudocount only affects the initial parameters.
        is_absent = (class_counts == 0) & class_counts.any(axis=0)
        initial_counts = np.where(is_absent, _ABSENT_CLASS_PSEUDOCOUNT, class_counts)
    else:
        initial_counts = class_counts
    categories = classes
    if not initial_counts.all():
        categories = _map_classes_to_categories(initial_counts).take(flat_indices)
    observed_first = np.argsort(initial_counts == 0, axis=0, kind="stable")
    structure = ItemStructure(
        _get_curve_family(options.model, n_classes),
        options.model == "Rasch",
        np.take_along_axis(initial_counts, observed_first, axis=0),
        item_factors,
    )
    responses = _split_by_dimension(persons, items, categories, layout)
    with np.errstate(all="ignore"):
        solution = EMSolver(structure, options.prior, responses, person_weights).solve()
    latent_fit = LatentFit(structure, solution, person_weights > 0, options.prediction)
    return ItemFit(class_counts, latent_fit)


def _split_by_dimension(
    persons: Array, items: Array, categories: Array, layout: ResponseLayout
) -> list[DimensionResponses]:
    """Count the (n_rows,) responses in a matrix for each dimension."""
    n_dimensions = layout.item_factors.max() + 1
    responses = []
    for dimension in range(n_dimensions):
        is_member = layout.item_factors == dimension
        members = np.flatnonzero(is_member)
        # A slice avoids copying the rows.
        rows = slice(None) if n_dimensions == 1 else np.flatnonzero(is_member[items])
        member_indices = is_member.cumsum(dtype=np.int32) - 1
        columns = categories[rows].astype(np.int32) * len(members) + member_indices[items[rows]]
        n_columns = layout.n_classes * len(members)
        counts = _make_response_matrix(persons[rows], columns, layout.n_persons, n_columns)
        responses.append(DimensionResponses(members, counts))
    return responses


def _get_curve_family(model: ItemModelName, n_classes: int) -> CurveFamily:
    if model == "partial_credit" or (model == "Rasch" and n_classes > 2):
        return "partial_credit"
    if model == "3PL":
        return "3PL"
    return "graded"


def _map_classes_to_categories(class_counts: Array) -> Array:
    """Return each class's rank among the observed classes of each item, as (n_classes, n_items)."""
    return np.asarray((class_counts > 0).cumsum(axis=0) - 1)


def _compute_person_weights(persons: Array, weights: Array | None, n_persons: int) -> Array:
    """Return (n_persons,) weights: 0 for a person with no rows, and of mean 1 over the others."""
    person_weights = np.zeros(n_persons)
    if weights is None:
        person_weights[persons] = 1
        return person_weights
    person_weights[persons] = weights
    if not np.allclose(person_weights[persons], weights, atol=0):
        raise InputError(
            "sample_weight",
            "it differs among one person's responses, but an item-response model weights persons. "
            "Give each person one weight.",
        )
    return np.asarray(person_weights / person_weights[person_weights > 0].mean())


def _make_response_matrix(
    persons: Array, columns: Array, n_persons: int, n_columns: int
) -> Array | sparse.csr_array:
    """Count the (n_rows,) pairs of `persons` and `columns` in a (n_persons, n_columns) matrix."""
    shape = (n_persons, n_columns)
    if len(columns) > _MAX_SPARSE_DENSITY * n_persons * n_columns:
        flat_indices = persons.astype(np.intp) * n_columns + columns
        counts = np.bincount(flat_indices, minlength=n_persons * n_columns)
        return counts.reshape(shape).astype(np.float64)
    return sparse.csr_array((np.ones(len(columns)), (persons, columns)), shape)
