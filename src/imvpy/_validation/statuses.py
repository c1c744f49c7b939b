"""The status at the end of follow-up: censoring, the event, or a competing event."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from imvpy._types import Array, Label
from imvpy._validation.errors import InputError, format_list, format_value
from imvpy._validation.labels import Factor, parse_truth_value

# "Alive" is not among these, because discharge alive competes with death in hospital.
_CENSORING_NAME = re.compile(r"(right[ _-]?)?cens(or(ed|ing)?)?", re.IGNORECASE)


class StatusMasks(NamedTuple):
    """Masks of shape (n_rows,). A row that is in neither has a competing event."""

    is_event: Array
    is_censored: Array


def is_censoring_name(label: Label) -> bool:
    """Return whether `label` is a word such as "censored"."""
    return isinstance(label, str) and _CENSORING_NAME.fullmatch(label.strip()) is not None


def classify_statuses(statuses: Factor, cause: Label) -> StatusMasks:
    """Mark the rows whose status is `cause`, and the censored rows. No status may be missing."""
    labels = statuses.categories.tolist()
    if cause is None:
        is_event = _mark_true_labels(statuses)
        is_censored = ~is_event
    else:
        is_event = _mark_cause(labels, cause)
        is_censored = _mark_censoring_labels(labels, is_event, statuses.name)
    return StatusMasks(is_event[statuses.codes], is_censored[statuses.codes])


def _mark_true_labels(statuses: Factor) -> Array:
    labels = statuses.categories.tolist()
    truth_values = [parse_truth_value(label) for label in labels]
    if None in truth_values:
        row = statuses.find_first_row([truth_values.index(None)])
        raise InputError(
            statuses.name,
            f"{format_value(statuses.get_label(row))} is not 1 for the event or 0 for censoring. "
            f"The statuses are {format_list(labels)}.",
            row,
            "Name the event of interest with {cause}. Any other event then competes with it.",
        )
    return np.array(truth_values, bool)


def _mark_cause(labels: Sequence[Label], cause: Label) -> Array:
    truth_value = parse_truth_value(cause) if np.isscalar(cause) else None
    if truth_value is not None:
        is_cause = [parse_truth_value(label) == truth_value for label in labels]
    else:
        is_cause = [np.isscalar(cause) and label == cause for label in labels]
    if not any(is_cause):
        raise InputError(
            "cause", f"{format_value(cause)} is not a status. Choose from {format_list(labels)}."
        )
    return np.array(is_cause, bool)


def _mark_censoring_labels(labels: Sequence[Label], is_event: Array, argument: str) -> Array:
    """Return a mask of the `labels` that denote censoring. Their order is never evidence of it."""
    is_zero = np.array([parse_truth_value(label) == 0 for label in labels])
    is_named = np.array(list(map(is_censoring_name, labels)))
    is_censored: Array = is_zero | is_named
    if (is_censored & is_event).any():
        raise InputError(
            "cause",
            f"{format_value(labels[int(is_event.argmax())])} denotes censoring. Choose another status, "
            "or recode the statuses so that only censoring is 0.",
        )
    if is_zero.any() and is_named.any():
        raise InputError(
            argument,
            f"both {format_value(labels[int(is_zero.argmax())])} and "
            f"{format_value(labels[int(is_named.argmax())])} denote censoring. Use one label for it.",
        )
    if not is_censored.any() and not is_event.all():
        raise InputError(
            argument,
            f"none of the statuses {format_list(labels)} is 0 or 'censored', so censoring cannot be "
            "distinguished from a competing event. Recode censoring as 0. If no row is censored, "
            "score the event by the horizon as an ordinary binary outcome.",
        )
    return is_censored
