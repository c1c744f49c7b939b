"""Parse the random terms of a formula, such as (1 | site) and (age | school/class)."""

import re
from typing import NamedTuple

from imvpy._validation.errors import InputError

# Quoted text, a bracket, a plus or minus sign, or one or two bars.
_TOKEN = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'|[()\[\]{}+-]|\|\|?""")
_OPENING_BRACKETS = ("(", "[", "{")
_CLOSING_BRACKETS = (")", "]", "}")
# Column names that are joined by : or /, and one such name with any colon that follows it.
_GROUPING = re.compile(r"\s*(`[^`]+`|[\w.]+)(\s*[:/]\s*(`[^`]+`|[\w.]+))*")
_GROUPING_COLUMN = re.compile(r"(?:`(?P<quoted>[^`]+)`|(?P<bare>[\w.]+))\s*(?P<colon>:?)")


class RandomTerm(NamedTuple):
    """Effects that vary over the combinations of some grouping columns."""

    name: str
    # The formula to the left of the bar.
    effects_formula: str
    grouping_columns: list[str]
    # Whether it was written with | rather than ||.
    is_correlated: bool


def _split_top_level(text: str, separators: tuple[str, ...]) -> list[tuple[str, str]]:
    """Split `text` at the `separators` that are outside all brackets and quotes.

    Return each part after the separator that precedes it, which is "" for the first.
    """
    separator = ""
    parts = []
    start = 0
    depth = 0
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token in _OPENING_BRACKETS:
            depth += 1
        elif token in _CLOSING_BRACKETS:
            depth -= 1
        elif depth == 0 and token in separators:
            parts.append((separator, text[start : match.start()]))
            separator = token
            start = match.end()
    parts.append((separator, text[start:]))
    return parts


def _parse_random_term(text: str, argument_name: str) -> list[RandomTerm]:
    """Parse one top-level term, expanding the grouping a/b to a and a:b. A fixed term gives []."""
    if not (text.startswith("(") and text.endswith(")")):
        return []
    sides = _split_top_level(text[1:-1], ("|", "||"))
    if len(sides) != 2:
        return []
    (_, effects_formula), (bar, grouping) = sides
    effects_formula = effects_formula.strip()
    grouping = grouping.strip()
    if not _GROUPING.fullmatch(grouping):
        raise InputError(
            argument_name,
            f"{text} does not end in a column. Write (1 | site) or (1 | school/class).",
        )
    terms = []
    columns = []
    for match in _GROUPING_COLUMN.finditer(grouping):
        columns.append(match["quoted"] or match["bare"])
        if not match["colon"]:
            name = f"({effects_formula} {bar} {':'.join(columns)})"
            terms.append(RandomTerm(name, effects_formula, columns.copy(), bar == "|"))
    return terms


def split_random_terms(text: str, argument_name: str) -> tuple[str, list[RandomTerm]]:
    """Return the fixed part of the formula `text`, and its random terms."""
    fixed_part = ""
    random_terms = []
    for sign, part in _split_top_level(text, ("+", "-")):
        terms = _parse_random_term(part.strip(), argument_name)
        if not terms:
            fixed_part += sign + part
        elif sign == "-":
            raise InputError(
                argument_name,
                f"the random term {part.strip()} cannot be subtracted. Add it with +, or delete it.",
            )
        random_terms += terms
    if not random_terms:
        return text, []
    # (1 | a) + (1 | a/b) has (1 | a) twice, and the data identify only the sum of the two variances.
    distinct_terms = {term.name: term for term in random_terms}
    return fixed_part.strip().removeprefix("+") or "1", list(distinct_terms.values())
