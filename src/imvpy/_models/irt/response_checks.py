"""The input checks and diagnostic messages that `ItemResponse` and `ItemModel` share."""

from collections.abc import Sequence

import numpy as np

from imvpy._types import ItemModelName, Label
from imvpy._validation.arrays import describe_column
from imvpy._validation.errors import InputError, check_limit, format_count, format_list
from imvpy._validation.features import Features
from imvpy._validation.labels import Factor, factorize_labels, parse_truth_value

ITEM_MODELS: tuple[ItemModelName, ...] = ("Rasch", "1PL", "2PL", "3PL", "graded", "partial_credit")
MAX_RESPONSE_CATEGORIES = 30
NONCONVERGENCE_REMEDY = "Use a simpler model, or leave out items with few responses."


def factorize_identifiers(features: Features, person: Label, item: Label) -> tuple[Factor, Factor]:
    """Return the columns `person` and `item` as factors, and raise if either has a missing value."""
    person_index, item_index = features.find_columns([person, item], "X")
    return _factorize_column(features, person_index), _factorize_column(features, item_index)


def _factorize_column(features: Features, index: int) -> Factor:
    argument = describe_column(features.names[index])
    return factorize_labels(features.get_column(index), argument).require_complete()


def check_response_classes(
    model: ItemModelName | None, classes: Sequence[Label], is_ordered: bool, argument: str
) -> None:
    """Raise if `model` cannot be fitted to `classes`. `is_ordered` means the user gave their order."""
    remedy = "Check that it holds scored responses, or merge its categories."
    check_limit(argument, len(classes), MAX_RESPONSE_CATEGORIES, "response categories", remedy)
    if np.inf in classes or -np.inf in classes:
        raise InputError(argument, "it holds an infinite value. Correct it or make it missing.")
    if model in ("2PL", "3PL") and len(classes) > 2:
        raise InputError(
            argument,
            f"{model} needs two response categories, and there are {len(classes)}: "
            f"{format_list(classes)}. Use graded or partial_credit, or recode any value that "
            "stands for a missing response.",
        )
    # Of the binary models, only 3PL is not symmetric in the two responses.
    needs_order = model == "3PL" or (model is not None and len(classes) > 2)
    if needs_order and not is_ordered and any(map(_is_nominal_label, classes)):
        raise InputError(
            argument,
            f"the order of {format_list(classes)} is not known. Code them as numbers, from lowest "
            "to highest.",
        )


def _is_nominal_label(label: Label) -> bool:
    return isinstance(label, str) and parse_truth_value(label) is None


def format_nonconvergence_message(model_description: str) -> str:
    """Report that EM reached its iteration limit."""
    return f"{model_description} did not converge, so its probabilities are approximate."


def format_unseen_message(model_description: str, n_rows: int) -> str:
    """Report `n_rows` predictions for persons or items with no training responses."""
    return (
        f"{model_description} predicted for a person or item unseen in training, in "
        f"{format_count(n_rows, 'row')}. A new person gets the population average, and a new item "
        "the frequencies of all responses."
    )
