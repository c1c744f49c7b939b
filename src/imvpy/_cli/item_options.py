"""The values of the ``items`` command's --factor and --prior."""

from collections.abc import Sequence
from typing import Any

from imvpy._types import Label
from imvpy._validation.errors import InputError, format_value


def _split_assignments(
    texts: Sequence[str], option_name: str, example: str
) -> dict[str, list[str]]:
    """Parse each of `texts` as name=a,b,c."""
    assignments: dict[str, list[str]] = {}
    for text in texts:
        name, _, values = map(str.strip, text.partition("="))
        if not name or not values:
            raise InputError(option_name, f"{format_value(text)} is not of the form {example}.")
        if name in assignments:
            raise InputError(option_name, f"{format_value(name)} is given twice. Give it once.")
        assignments[name] = [value.strip() for value in values.split(",")]
    return assignments


def parse_factors(texts: Sequence[str]) -> dict[str, list[str]]:
    return _split_assignments(texts, "--factor", "verbal=q1,q2,q3")


def match_item_labels(names: Sequence[str], labels: Sequence[Label]) -> list[Label]:
    """Return the item that each typed name denotes. The library reports any that is unknown."""
    by_text = {str(label): label for label in labels}
    return [by_text.get(name, name) for name in names]


def parse_prior(texts: Sequence[str]) -> Any:
    """Return `ItemResponse`'s `prior`, which validates the parameters and their distributions."""
    if not texts or list(texts) == ["hierarchical"]:
        return "hierarchical"
    if list(texts) == ["none"]:
        return None
    example = "slope=lognormal,0,1. hierarchical and none must stand alone"
    priors = {}
    for name, (distribution, *values) in _split_assignments(texts, "--prior", example).items():
        try:
            priors[name] = (distribution, *map(float, values))
        except ValueError:
            problem = f"the parameters of {format_value(name)} are not numbers. Write {example}."
            raise InputError("--prior", problem) from None
    return priors
