"""Rows that stand for several observations: frequency weights, and successes out of trials."""

import numpy as np

from imvpy._types import Array
from imvpy._validation.arrays import to_numbers
from imvpy._validation.errors import MAX_COUNT, InputError, check_limit, make_missing_value_error
from imvpy._validation.labels import Factor

_COUNT_REMEDIES = {
    "frequency_weight": "Correct it or, if these are sampling weights, pass them as {weight}.",
    "trials": "Give each row's number of trials.",
    "y": "With {trials}, the outcome is the number of successes. Multiply a proportion by the "
    "trials, and round it.",
}


def check_counts(counts: Array, argument: str, column_name: str, allow_missing: bool) -> None:
    """Raise for the first of the (n_rows,) `counts` that is not a non-negative whole number."""
    is_missing = np.isnan(counts)
    if is_missing.any() and not allow_missing:
        raise make_missing_value_error(column_name, int(is_missing.argmax()))
    is_invalid = (counts < 0) | np.isinf(counts) | (np.rint(counts) != counts) & ~is_missing
    if is_invalid.any():
        row = int(is_invalid.argmax())
        problem = f"{counts[row].item()!r} is not a count, which is a whole number of 0 or more."
        raise InputError(column_name, problem, row, _COUNT_REMEDIES[argument])
    remedy = "Check that the column holds counts."
    check_limit(column_name, int(np.nansum(counts)), MAX_COUNT, "observations", remedy)


def read_successes(outcome: Factor, trials: Array) -> Array:
    """Return each row's number of successes, or NaN, as (n_rows,)."""
    try:
        values = to_numbers(outcome.categories, outcome.name)
    except InputError as error:
        row = outcome.find_first_row([error.row or 0])
        raise error.relocate(outcome.name, row, _COUNT_REMEDIES["y"]) from None
    successes: Array = np.append(values, np.nan)[outcome.codes]
    check_counts(successes, "y", outcome.name, allow_missing=True)
    if (successes > trials).any():
        row = int((successes > trials).argmax())
        raise InputError(
            outcome.name,
            f"{successes[row]:,.0f} successes are more than its {trials[row]:,.0f} trials.",
            row,
            "Give {trials} the successes plus the failures.",
        )
    return successes
