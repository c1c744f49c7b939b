"""Parse the value of --formula."""

import re
from typing import NamedTuple

from imvpy._io.header import normalize_name

_NAMED_FORMULA = re.compile(r"\s*(?P<name>[^=~()`]+?)\s*=(?!=)(?P<formula>.+)", re.DOTALL)


class NamedFormula(NamedTuple):
    """A model's name, and the right-hand side of its formula."""

    name: str
    terms: str


def parse_formula_option(text: str, outcome: str) -> NamedFormula:
    """Parse "[name =] [outcome ~] terms". The name defaults to the terms.

    A left-hand side other than `outcome` stays in the terms, for the library to reject.
    """
    match = _NAMED_FORMULA.fullmatch(text)
    terms = match["formula"] if match else text
    left_side, tilde, right_side = terms.partition("~")
    if tilde and normalize_name(left_side.strip(" `")) in ("", normalize_name(outcome)):
        terms = right_side
    terms = terms.strip()
    if match:
        return NamedFormula(match["name"], terms)
    return NamedFormula(terms, terms)
