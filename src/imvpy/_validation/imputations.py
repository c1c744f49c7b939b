"""Multiply imputed data: completed copies of the same rows, stacked."""

import numpy as np

from imvpy._core.grouped_sums import list_group_rows
from imvpy._types import Array
from imvpy._validation.errors import MAX_REPLICATES, InputError, check_limit, format_value
from imvpy._validation.labels import Factor
from imvpy._validation.metadata import SampleMetadata

# mice and Stata give these labels to the original, incomplete data.
_ORIGINAL_LABELS = (0, "0")
_ORDER_REMEDY = "Sort every copy into the same order."
_OUTCOME_REMEDY = (
    " If the outcome was imputed, include the incomplete data as a copy labelled 0, or drop the "
    "rows in which it was missing."
)


def is_imputation_column(name: object) -> bool:
    """Return whether mice, Stata, SAS or SPSS numbers its copies in a column of this name."""
    return str(name).lower() in (".imp", "_mi_m", "_imputation_", "imputation_")


def arrange_copies(outcome: Factor, metadata: SampleMetadata, is_incomplete: Array) -> Array:
    """Return the row indices of the completed copies, as (n_imputations, n_observations).

    `is_incomplete` is the (n_rows,) mask of the rows that lack the outcome or a model's input.
    """
    assert metadata.imputations is not None
    copies = metadata.imputations.require_complete().sort_categories()
    remedy = "Give the column that numbers the copies, not the rows."
    check_limit(copies.name, len(copies.categories), MAX_REPLICATES, "copies", remedy)
    rows = list_group_rows(copies.codes)

    original_rows = None
    if len(rows) > 1 and copies.categories[0] in _ORIGINAL_LABELS:
        has_more_missing = is_incomplete[rows[0]].sum() > is_incomplete[rows[1]].sum()
        if has_more_missing or is_imputation_column(copies.variable_name):
            original_rows = rows.pop(0)
    if len(rows) < 2:
        raise InputError(
            copies.name, "there are fewer than two completed copies. Stack all the imputations."
        )
    _check_lengths(copies, rows)
    copy_rows = np.array(rows)

    is_observed = np.ones(copy_rows.shape[1], bool)
    if original_rows is not None and len(original_rows) == len(is_observed):
        is_observed = outcome.codes[original_rows] >= 0
    _check_same_order(outcome, copies, copy_rows[:, is_observed], _ORDER_REMEDY + _OUTCOME_REMEDY)
    for factor in (*metadata.clusters, metadata.strata, metadata.periods):
        if factor is not None:
            _check_same_order(factor, copies, copy_rows, _ORDER_REMEDY)
    return copy_rows


def _check_lengths(copies: Factor, rows: list[Array]) -> None:
    first = rows[0]
    for other in rows[1:]:
        if len(other) != len(first):
            raise InputError(
                copies.name,
                f"the copy {format_value(copies.get_label(other[0]))} has {len(other):,} rows, but "
                f"{format_value(copies.get_label(first[0]))} has {len(first):,}.",
                int(other[0]),
                "Give every copy the same rows. To select rows by an imputed variable, score its "
                "subgroups.",
            )


def _check_same_order(factor: Factor, copies: Factor, copy_rows: Array, remedy: str) -> None:
    codes = factor.codes[copy_rows]
    mismatches = np.argwhere(codes != codes[0])
    if not len(mismatches):
        return
    copy_index, offset = mismatches[0]
    row = int(copy_rows[copy_index, offset])
    first_row = int(copy_rows[0, offset])

    def describe_row(index: int) -> str:
        value = "missing" if factor.codes[index] < 0 else format_value(factor.get_label(index))
        return f"{value} in the copy {format_value(copies.get_label(index))}"

    problem = f"it is {describe_row(row)}, but at the same position is {describe_row(first_row)}."
    raise InputError(factor.name, problem, row, remedy)
