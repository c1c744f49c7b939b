"""Checks for rows that plainly are not single observations, although no argument says so."""

from collections.abc import Callable, Sequence

import numpy as np
lazy import pandas as pd

from imvpy._types import Array, Table
from imvpy._validation.arrays import get_column, get_column_names
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import InputError, format_value
from imvpy._validation.imputations import is_imputation_column
from imvpy._validation.labels import Factor, combine_codes, factorize_labels, is_nested
from imvpy._validation.metadata import MetadataArguments

# Returns the (n_rows,) columns that determine the predictions: features, or the predictions.
type ColumnReader = Callable[[], Sequence[Array | pd.Series]]

_MAX_CHECKED_COPIES = 200
# A shorter sequence of outcomes could recur by design.
_MIN_COPY_ROWS = 30
_MAX_TABLE_ROWS = 200_000
# In samples of single observations, at most about a third of the rows are in balanced patterns.
_MIN_BALANCED_SHARE = 0.75
_N_SCREENED_ROWS = 5
_STACKED_REMEDY = (
    "If they are multiple imputations, label the copies with {imputations}; attribution takes one "
    "copy at a time. If they are other repeats of the same observations, identify those with "
    "{groups}. If the rows are independent, say so with {independent}."
)


def _get_outcome_values(dataset: Dataset) -> Array:
    outcome = dataset.outcome
    return outcome.codes if isinstance(outcome, Factor) else outcome.values


def _encode_patterns(columns: Sequence[Array | pd.Series]) -> Array | None:
    """Number the distinct rows of `columns`, or return None if their values are not scalars."""
    if not columns:
        return None
    try:
        return combine_codes([pd.factorize(column)[0] for column in columns])
    except TypeError:
        return None


def is_contingency_table(dataset: Dataset, read_columns: ColumnReader) -> bool:
    """Return whether the sampling weights look like the counts of a cross-classification.

    In such a table, each covariate pattern has equally many rows for each class that it has.
    """
    weights = dataset.metadata.weights
    if weights is None or dataset.metadata.strata is not None or len(weights) > _MAX_TABLE_ROWS:
        return False
    if (weights != np.rint(weights)).any():
        return False
    columns = read_columns()
    if not columns or not _has_repeated_values(np.asarray(columns[0])):
        return False
    patterns = _encode_patterns(columns)
    classes = pd.factorize(_get_outcome_values(dataset), use_na_sentinel=False)[0]
    # Weights that depend only on the outcome are a matched case-control sample's.
    if patterns is None or not patterns.any() or is_nested(classes, weights):
        return False
    cells = combine_codes([patterns, classes])
    cell_sizes = np.bincount(cells)
    cell_patterns = np.empty(len(cell_sizes), np.intp)
    cell_patterns[cells] = patterns
    class_counts = np.bincount(cell_patterns)
    pattern_sizes = np.bincount(patterns)
    is_balanced = np.bincount(cell_patterns, cell_sizes**2) * class_counts == pattern_sizes**2
    is_balanced &= 2 * class_counts > classes.max() + 1
    return bool(is_balanced[patterns].mean() >= _MIN_BALANCED_SHARE)


def _has_repeated_values(values: Array) -> bool:
    """Screen a few rows, which spares continuous predictions the cost of hashing."""
    if values.dtype.kind != "f":
        return True
    screened = values[:: max(1, len(values) // _N_SCREENED_ROWS), None]
    return bool(((screened == values).sum(1) != 1).any())


def make_contingency_table_error() -> InputError:
    return InputError(
        "sample_weight",
        "the rows look like a contingency table: each combination of values appears once for each "
        "outcome, with a whole-number weight.",
        remedy="If the weights count observations, pass them as {frequency}. If they are sampling "
        "weights of single observations, keep {weight} and add {independent}.",
    )


def check_imputation_column(table: Table | None, arguments: MetadataArguments) -> None:
    """Raise if `table` has a column that numbers imputed copies, and they would be pooled."""
    if table is None or arguments.declares_rows:
        return
    subgroup_names = [value for _, value in arguments.list_subgroups(table) if np.isscalar(value)]
    for name in get_column_names(table):
        if not is_imputation_column(name) or name in subgroup_names:
            continue
        n_copies = len(factorize_labels(get_column(table, name, "data"), name).categories)
        if n_copies > 1:
            problem = f"the column {format_value(name)} numbers {n_copies:,} imputed copies."
            remedy = "Pass it as {imputations}. Attribution takes one copy at a time."
            raise InputError("imputations", problem, remedy=remedy)


def check_stacked_copies(dataset: Dataset, read_columns: ColumnReader) -> None:
    """Raise if one irregular sequence of outcomes recurs, with inputs that differ."""
    metadata = dataset.metadata
    if metadata.clusters or metadata.subgroups or metadata.periods is not None:
        return
    outcome = _get_outcome_values(dataset)
    period = _find_period(outcome)
    if period is None:
        return
    # Rows that are sorted by class within each fold also recur, but in few runs.
    n_changes = np.count_nonzero(outcome[1:period] != outcome[: period - 1])
    if n_changes <= 2 * len(np.unique(outcome[:period])):
        return
    patterns = _encode_patterns(read_columns())
    if patterns is None or np.array_equal(patterns[period:], patterns[:-period]):
        return
    raise InputError(
        dataset.outcome.name,
        f"its first {period:,} values recur {len(outcome) // period:,} times in the same order, so "
        "the rows look like stacked copies.",
        remedy=_STACKED_REMEDY,
    )


def _find_period(values: Array) -> int | None:
    """Return the length of the shortest block that tiles `values`, if it could be a copy."""
    n_rows = len(values)
    head = values[:_MIN_COPY_ROWS].tobytes()
    for n_copies in range(min(_MAX_CHECKED_COPIES, n_rows // _MIN_COPY_ROWS), 1, -1):
        length, remainder = divmod(n_rows, n_copies)
        if remainder or values[length : length + _MIN_COPY_ROWS].tobytes() != head:
            continue
        if np.array_equal(values[length:], values[:-length]):
            # A string first recurs in its own doubling at its shortest period.
            block = values[:length].tobytes()
            period = (block + block).find(block, 1) // values.itemsize
            return period if period >= _MIN_COPY_ROWS else None
    return None
