"""Numbers and labels as text. A user's text is never interpreted by the target format."""

import html
import math
import re

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

_MIN_DECIMALS = 3
_MAX_DECIMALS = 9
_SIGNIFICANT_DIGITS = 3
# A spreadsheet evaluates a cell with this prefix. Apostrophes match so that escaping is reversible.
_FORMULA_PREFIX = re.compile(r"'* *[-=+@\t\r]")


def format_label(value: object) -> str:
    """Return a label on one line, with no control characters."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", str(value))


def escape_markdown(text: str) -> str:
    """Escape text for Markdown, including the dialects with HTML and mathematics."""
    return re.sub(r"([\\`*_\[\]|$~])", r"\\\1", html.escape(text, quote=False))


def choose_decimals(values: ArrayLike) -> int:
    """Return enough decimal places for the median of `values`, which a rare outcome makes small."""
    magnitudes = np.abs(np.asarray(values, float))
    magnitudes = magnitudes[magnitudes > 10.0**-_MAX_DECIMALS]
    if not magnitudes.size:
        return _MIN_DECIMALS
    decimals = _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(np.median(magnitudes)))
    return min(_MAX_DECIMALS, max(_MIN_DECIMALS, decimals))


def format_decimal(value: float, decimals: int) -> str:
    if math.isnan(value):
        return "NaN"
    return f"{value:z.{decimals}f}"


def format_interval(low: float, high: float, decimals: int) -> str:
    if math.isnan(low):
        return "NaN"
    return f"{_format_limit(low, decimals)} to {_format_limit(high, decimals)}"


def _format_limit(value: float, decimals: int) -> str:
    """Format a confidence limit, with more decimals if it would round to zero."""
    if 1e-12 < abs(value) <= 0.5 * 10.0**-decimals:
        decimals = 1 - math.floor(math.log10(abs(value)))
    return format_decimal(value, decimals)


def format_p_value(value: float) -> str:
    if value < 0.001:
        return "<0.001"
    return format_decimal(value, 3)


def format_level(confidence_level: float) -> str:
    return f"{100 * confidence_level:g}%"


def escape_formula[Cell](cell: Cell) -> Cell | str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. A sign alone is not evaluated."""
    if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) and cell not in ("+", "-"):
        return "'" + cell
    return cell


def unescape_formula[Cell](cell: Cell) -> Cell | str:
    """Invert `escape_formula`."""
    if isinstance(cell, str) and cell.startswith("'") and _FORMULA_PREFIX.match(cell):
        return cell.removeprefix("'")
    return cell


def format_csv(table: pd.DataFrame, index: bool = False) -> str:
    """Return `table` as CSV in which a spreadsheet evaluates no label as a formula."""
    table = table.rename(columns=escape_formula)
    text_columns = table.select_dtypes(exclude="number")
    escaped = {name: table[name].astype(object).map(escape_formula) for name in text_columns}
    return str(table.assign(**escaped).to_csv(index=index, lineterminator="\n"))
