"""Validate the options of an item-response model."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from imvpy._models.irt.priors import FixedPrior, PriorSpec
from imvpy._models.irt.response_checks import ITEM_MODELS
from imvpy._types import Array, ItemFactors, ItemModelName, ItemPrediction, ItemPrior, Label
from imvpy._validation.errors import (
    InputError,
    check_limit,
    format_count,
    format_list,
    format_value,
    make_unknown_name_error,
)
from imvpy._validation.parameters import check_choice

MAX_FACTORS = 12
_MIN_FACTOR_ITEMS = 2
_PRIOR_DISTRIBUTIONS = {
    "slope": ("lognormal", "normal"),
    "intercept": ("normal",),
    "guess": ("beta",),
}


class ItemOptions(NamedTuple):
    """The validated options that determine a fit and its predictions."""

    # None predicts each item's class frequencies.
    model: ItemModelName | None
    prior: PriorSpec = ()
    prediction: ItemPrediction = "plug_in"


def read_item_options(
    model: ItemModelName, prior: ItemPrior, prediction: ItemPrediction
) -> ItemOptions:
    """Validate the arguments of `ItemResponse`, and replace the alias "1PL" by "Rasch"."""
    check_choice(model, "model", ITEM_MODELS)
    check_choice(prediction, "prediction", ("posterior", "plug_in"))
    return ItemOptions("Rasch" if model == "1PL" else model, _read_prior(prior), prediction)


def _read_prior(prior: object) -> PriorSpec:
    if prior is None:
        return ()
    if isinstance(prior, Mapping):
        return tuple(sorted(_read_fixed_prior(name, value) for name, value in prior.items()))
    if isinstance(prior, str) and prior == "hierarchical":
        return "hierarchical"
    raise InputError(
        "prior",
        f"{format_value(prior)} is not an option. Use 'hierarchical', None, or a mapping such as "
        "{'slope': ('lognormal', 0, 1)}.",
    )


def _read_fixed_prior(parameter: str, value: object) -> FixedPrior:
    if parameter not in _PRIOR_DISTRIBUTIONS:
        raise make_unknown_name_error("prior", parameter, "parameter", _PRIOR_DISTRIBUTIONS)
    argument = f"prior[{parameter!r}]"
    distributions = _PRIOR_DISTRIBUTIONS[parameter]
    match value:
        case [str(distribution), Real() as first, Real() as second]:
            prior = FixedPrior(parameter, distribution, float(first), float(second))
        case _:
            raise InputError(
                argument,
                f"expected a distribution ({format_list(distributions)}) and its two parameters, "
                f"such as ({distributions[0]!r}, 1, 2), got {format_value(value)}.",
            )
    check_choice(distribution, argument, distributions)
    if distribution == "beta":
        # With a shape below 1 the density is unbounded, so the posterior has no mode.
        is_valid = 1 <= prior.first < math.inf and 1 <= prior.second < math.inf
        expected = "two finite shape parameters of at least 1"
    else:
        is_valid = math.isfinite(prior.first) and 0 < prior.second < math.inf
        expected = "a finite mean and a positive, finite standard deviation"
    if not is_valid:
        raise InputError(argument, f"expected {expected}, got {format_value(value)}.")
    return prior


def assign_item_factors(factors: ItemFactors | None, item_labels: pd.Index) -> Array:
    """Return the (n_items,) index in `factors` of each item's dimension."""
    if factors is None:
        return np.zeros(len(item_labels), np.intp)
    if not isinstance(factors, Mapping) or not factors:
        raise InputError(
            "factors",
            "expected a mapping from each dimension to its items, such as "
            f"{{'verbal': ['v1', 'v2'], 'spatial': ['s1', 's2']}}, got {format_value(factors)}.",
        )
    remedy = "Merge dimensions, or analyse them in separate sets."
    check_limit("factors", len(factors), MAX_FACTORS, "dimensions", remedy)

    names = list(factors)
    item_indices = {label: index for index, label in enumerate(item_labels)}
    item_factors = np.full(len(item_labels), -1, np.intp)
    for factor_index, name in enumerate(names):
        argument = f"factors[{format_value(name)}]"
        for item in _read_factor_items(factors[name], argument):
            if not pd.api.types.is_hashable(item) or item not in item_indices:
                raise make_unknown_name_error(argument, item, "item", item_labels)
            previous_index = item_factors[item_indices[item]]
            if previous_index >= 0:
                raise InputError(
                    argument,
                    f"the item {format_value(item)} is already in "
                    f"{format_value(names[previous_index])}. List each item once, in one dimension.",
                )
            item_factors[item_indices[item]] = factor_index
    unassigned = item_labels[item_factors < 0].tolist()
    if unassigned:
        raise InputError(
            "factors",
            f"no dimension has {format_list(unassigned)}. Add each item to a dimension, or remove "
            "it from the data.",
        )
    return item_factors


def _read_factor_items(items: object, argument: str) -> Sequence[Label]:
    if isinstance(items, str) or not isinstance(items, Collection):
        raise InputError(argument, f"expected a list of items, got {format_value(items)}.")
    labels = list(items)
    if len(labels) < _MIN_FACTOR_ITEMS:
        raise InputError(
            argument,
            f"it has {format_count(len(labels), 'item')}, and a dimension needs at least "
            f"{_MIN_FACTOR_ITEMS}. Merge it with another dimension.",
        )
    return labels
