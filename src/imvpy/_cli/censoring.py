"""Apply --follow-up and --horizon: a binary outcome with inverse probability of censoring weights."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from imvpy._cli.column_roles import OUTCOME_KEY, ColumnRole, RoleKey
from imvpy._cli.columns import ParsedColumns
from imvpy._cli.copies import mark_original_rows
from imvpy._cli.options import CommonOptions
from imvpy._cli.outcome_labels import list_distinct_labels
from imvpy._cli.role_reader import RoleReader
from imvpy._types import Array, Label
from imvpy._validation.counts import check_counts
from imvpy._validation.dataset import map_error_rows
from imvpy._validation.errors import (
    InputError,
    format_count,
    format_value,
    make_missing_value_error,
)
from imvpy._validation.labels import factorize_labels, make_label_index
from imvpy._validation.statuses import classify_statuses, is_censoring_name
from imvpy._validation.target import mark_event_labels
lazy from imvpy._api.at_horizon import at_horizon

_WEIGHT_KEY = RoleKey(ColumnRole.WEIGHT)
_FREQUENCY_KEY = RoleKey(ColumnRole.FREQUENCY)
_FOLLOW_UP_KEY = RoleKey(ColumnRole.FOLLOW_UP)
# The code of a missing value in a pandas Categorical.
_MISSING_CODE = -1
_CENSORED, _EVENT, _COMPETING_EVENT = range(3)


def apply_horizon(
    parsed: ParsedColumns,
    reader: RoleReader,
    options: CommonOptions,
    drops_missing_outcomes: bool = False,
) -> None:
    """If --horizon is given, recode the outcome in `parsed` as the event by that time.

    The weights are multiplied by the censoring weights, and the follow-up column is removed.
    `reader` is the reader of the table that has the outcome. With `drops_missing_outcomes`, a
    missing status or time needs no --drop-missing.
    """
    if options.horizon is None:
        return
    labels = list_distinct_labels(parsed.values[OUTCOME_KEY])
    event_label = reader.outcome_resolver.resolve_event_label(labels, reject_ambiguous=True)
    n_rows = len(parsed.values[OUTCOME_KEY])
    with parsed.locate_errors():
        rows = _find_complete_rows(parsed, options.drop_missing, drops_missing_outcomes)
        with map_error_rows(rows):
            complete = parsed.take_rows(rows)
            statuses = _encode_statuses(complete, reader, event_label)
            event_indicator, complete_weights = _compute_weights(
                complete, statuses, options.horizon
            )

    # Incomplete rows get a missing outcome, so that the library drops and counts them.
    outcome_codes = np.full(n_rows, _MISSING_CODE)
    outcome_codes[rows] = event_indicator
    parsed.values[OUTCOME_KEY] = pd.Categorical.from_codes(outcome_codes, [0, 1])
    weights = np.zeros(n_rows)
    weights[rows] = complete_weights
    parsed.values[_WEIGHT_KEY] = weights
    parsed.origins.setdefault(_WEIGHT_KEY.argument_name, parsed.get_origin(_FOLLOW_UP_KEY))
    del parsed.values[_FOLLOW_UP_KEY]

    censored_count = int((weights[reader.distinct_rows] == 0).sum())
    reader.table.read_options.log_message(
        f"The outcome is the event by time {options.horizon:g}. The status of "
        f"{format_count(censored_count, 'row')} is unknown at that time, so the other rows have "
        "inverse probability of censoring weights."
    )


def _compute_weights(parsed: ParsedColumns, statuses: Array, horizon: float) -> tuple[Array, Array]:
    """Return `at_horizon` of complete rows. The weights are per observation, not per row."""
    frequencies = np.asarray(parsed.values.get(_FREQUENCY_KEY, np.ones(len(statuses))))
    check_counts(frequencies, _FREQUENCY_KEY.argument_name, _FREQUENCY_KEY.argument_name, False)
    sample_weights = np.asarray(parsed.values.get(_WEIGHT_KEY, 1))
    try:
        event_indicator, weights = at_horizon(
            parsed.values[_FOLLOW_UP_KEY],
            statuses,
            horizon,
            by=_label_censoring_curves(parsed),
            cause=_EVENT if _COMPETING_EVENT in statuses else None,
            sample_weight=sample_weights * frequencies,
        )
    except InputError as error:
        if error.argument == "time":
            raise error.relocate(_FOLLOW_UP_KEY.argument_name, error.row) from None
        raise
    # A row whose frequency is 0 already has a weight of 0.
    return event_indicator, weights / frequencies.clip(1)


def _encode_statuses(parsed: ParsedColumns, reader: RoleReader, event_label: Label) -> Array:
    """Return `_CENSORED`, `_EVENT` or `_COMPETING_EVENT` for each complete row."""
    factor = factorize_labels(parsed.values[OUTCOME_KEY], OUTCOME_KEY.argument_name)
    labels = factor.categories.tolist()
    if len(labels) <= 2:
        is_event = mark_event_labels(labels, event_label, factor.name)[factor.codes]
        statuses = np.where(is_event, _EVENT, _CENSORED)
    else:
        # Code 0 is censoring whatever its value label, unless another label says so.
        zero_label = reader.outcome_resolver.value_labels.get(0)
        coded_factor = factor
        if zero_label in labels and not any(map(is_censoring_name, labels)):
            coded_labels = [0 if label == zero_label else label for label in labels]
            coded_factor = replace(factor, categories=make_label_index(coded_labels))
            event_label = 0 if event_label == zero_label else event_label
        masks = classify_statuses(coded_factor, event_label)
        statuses = np.select(
            [masks.is_event, masks.is_censored], [_EVENT, _CENSORED], _COMPETING_EVENT
        )
    if event_label is not None:
        status_by_label = np.empty(len(labels), int)
        status_by_label[factor.codes] = statuses
        _log_statuses(reader, labels, status_by_label)
    return statuses


def _log_statuses(reader: RoleReader, labels: Sequence[Label], statuses: Array) -> None:
    """Log the meaning of each of `labels`. `statuses` has shape ``(n_labels,)``."""
    meanings = {_EVENT: "event", _CENSORED: "censoring", _COMPETING_EVENT: "competing event"}
    parts = [
        f"{format_value(label)} ({meanings[status]})"
        for label, status in zip(labels, statuses.tolist(), strict=True)
    ]
    reader.table.read_options.log_message(f"Statuses: {', '.join(parts)}.")


def _list_curve_keys(parsed: ParsedColumns) -> list[RoleKey]:
    """Return the keys of the columns whose combinations each have a separate censoring curve."""
    return [
        *parsed.get_keys(ColumnRole.LEVEL),
        *parsed.get_keys(ColumnRole.SUBGROUP),
        *parsed.get_keys(ColumnRole.IMPUTATION),
    ]


def _label_censoring_curves(parsed: ParsedColumns) -> pd.Categorical | None:
    """Return each row's curve, labelled as in "site = 2" for errors, or None if there is one."""
    keys = _list_curve_keys(parsed)
    if not keys:
        return None
    columns = [parsed.get_origin(key).column for key in keys]
    codes, combinations = pd.MultiIndex.from_arrays(
        [parsed.values[key] for key in keys]
    ).factorize()
    names = [
        ", ".join(f"{column} = {label}" for column, label in zip(columns, labels, strict=True))
        for labels in combinations
    ]
    return pd.Categorical.from_codes(codes, pd.Index(names))


def _find_complete_rows(
    parsed: ParsedColumns, drop_missing: bool, drops_missing_outcomes: bool
) -> Array:
    """Return the indices of the rows that have every value on which a censoring curve depends.

    Without `drop_missing`, a missing value raises `InputError`, unless it is in the data before
    imputation, or it is a status or a time and `drops_missing_outcomes` is true.
    """
    outcome_keys = [_FOLLOW_UP_KEY, OUTCOME_KEY]
    weight_keys = [key for key in (_WEIGHT_KEY, _FREQUENCY_KEY) if key in parsed.values]
    is_imputed = ~mark_original_rows(parsed)
    is_incomplete = np.zeros(len(is_imputed), bool)
    for key in (*outcome_keys, *weight_keys, *_list_curve_keys(parsed)):
        is_missing = np.asarray(pd.isna(parsed.values[key]))
        is_incomplete |= is_missing
        is_dropped = drop_missing or (drops_missing_outcomes and key in outcome_keys)
        if not is_dropped and (is_invalid := is_missing & is_imputed).any():
            with map_error_rows():
                raise make_missing_value_error(key.argument_name, int(is_invalid.argmax()))
    return np.flatnonzero(~is_incomplete)
