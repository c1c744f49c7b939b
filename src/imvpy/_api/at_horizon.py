"""Binary outcomes and inverse probability of censoring weights (IPCW) from survival data."""

import numpy as np

from imvpy._core.grouped_sums import list_group_rows
from imvpy._types import Array, ArrayLike, Label
from imvpy._validation.arrays import (
    check_alignment,
    check_length,
    check_not_empty,
    to_numbers,
    to_vector,
)
from imvpy._validation.errors import InputError, format_value, make_missing_value_error
from imvpy._validation.labels import factorize_labels
from imvpy._validation.parameters import check_between
from imvpy._validation.probabilities import check_weights, read_weights
from imvpy._validation.statuses import classify_statuses


def at_horizon(
    time: ArrayLike,
    event: ArrayLike,
    horizon: float,
    *,
    by: ArrayLike | None = None,
    cause: Label = None,
    sample_weight: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Return the event indicator at a horizon, and inverse probability of censoring weights.

    Censoring must be independent of risk, conditional on `by`. If it is not, estimate the weights
    with a censoring model instead.

    Parameters
    ----------
    time : array-like
        Each row's event time or censoring time.
    event : array-like
        Whether the event was observed, as 1/0, booleans or yes/no. With `cause`, each row's status.
    horizon : float
        The time that the predictions are for, in the same unit.
    by : array-like, optional
        Subgroups, such as sites, that each have a separate censoring curve.
    cause : label, optional
        The status that is the event. 0 or ``"censored"`` is censoring. Any other status is a
        competing event, which is a known non-event.
    sample_weight : array-like, optional
        Sampling weights. They enter the censoring curve, and multiply the returned weights.

    Returns
    -------
    outcome : numpy.ndarray
        1 for an event by the horizon, and otherwise 0. Pass it as ``y``.
    weights : numpy.ndarray
        The inverse of the Kaplan-Meier probability of remaining uncensored, or 0 for a row that
        was censored before the horizon. Pass them as ``sample_weight``. The weighted mean of
        `outcome` is the Aalen-Johansen estimate of the cumulative incidence.

    Raises
    ------
    InputError
        If a value is missing or negative, if no status denotes censoring, or if follow-up ends in
        censoring before the horizon.

    See Also
    --------
    compare : Score predictions of that outcome.

    Examples
    --------
    >>> outcome, weights = at_horizon([1, 2, 3, 6], [1, 0, 1, 0], horizon=5)
    >>> outcome.tolist(), weights.round(2).tolist()
    ([1, 0, 1, 0], [1.0, 0.0, 1.5, 1.5])
    """
    horizon = check_between(horizon, "horizon", 0)
    times = to_vector(to_numbers(time, "time"), "time").astype(np.float64)
    statuses = factorize_labels(event, "event")
    n_rows = len(times)
    check_not_empty("time", n_rows)
    subgroups = factorize_labels(np.zeros(n_rows, int) if by is None else by, "by")
    for factor in (statuses, subgroups):
        factor.require_complete()
        check_length(factor.name, len(factor), "time", n_rows)
    row_weights = np.ones(n_rows)
    if sample_weight is not None:
        row_weights = read_weights(sample_weight, "sample_weight", n_rows, "time")
        check_weights(row_weights, "sample_weight")
    check_alignment(
        [("time", time), ("event", event), ("by", by), ("sample_weight", sample_weight)]
    )
    _check_times(times)
    times, horizon = _undo_float32_rounding(times, horizon)

    masks = classify_statuses(statuses, cause)
    event_indicator = masks.is_event & (times <= horizon)
    is_censored = masks.is_censored & (times < horizon)
    weights = np.zeros(n_rows)
    for subgroup_rows in list_group_rows(subgroups.codes):
        rows = subgroup_rows[row_weights[subgroup_rows] > 0]
        if not len(rows):
            continue
        location = ""
        if by is not None:
            location = f" in {format_value(subgroups.get_label(rows[0]))}"
        weights[rows] = _compute_censoring_weights(
            times[rows], is_censored[rows], row_weights[rows], horizon, location
        )
    return event_indicator.astype(np.int64), weights


def _check_times(times: Array) -> None:
    """Raise for the first missing or negative value in `times`, shape (n_rows,)."""
    is_valid = times >= 0
    if is_valid.all():
        return
    row = int(is_valid.argmin())
    if np.isnan(times[row]):
        raise make_missing_value_error("time", row)
    raise InputError(
        "time",
        f"{format_value(times[row])} is negative. Measure time from the start of follow-up.",
        row,
    )


def _undo_float32_rounding(times: Array, horizon: float) -> tuple[Array, float]:
    """Replace the float32 nearest to `horizon` by its decimal form, as a text file would store it.

    float32 stores 2.3 as 2.29999995, which would precede a horizon of 2.3. The value is tested and
    not the dtype, because file readers convert float32 to float64.
    """
    with np.errstate(over="ignore"):
        nearest = np.float32(horizon)
    stored_value = float(nearest)
    if stored_value.is_integer():
        return times, horizon
    decimal_value = float(str(nearest))
    if horizon == stored_value:
        horizon = decimal_value
    return np.where(times == stored_value, decimal_value, times), horizon


def _compute_censoring_weights(
    times: Array, is_censored: Array, row_weights: Array, horizon: float, location: str
) -> Array:
    """Return one subgroup's weights, from the Kaplan-Meier estimate of its censoring curve.

    `times`, `is_censored` (before `horizon`), the positive `row_weights` and the result have shape
    (n_rows,). `location` names the subgroup in an error message.
    """
    distinct_times, time_indices = np.unique(times.clip(None, horizon), return_inverse=True)
    censored_totals = np.bincount(time_indices, weights=is_censored * row_weights)
    if censored_totals[-1]:
        raise InputError(
            "horizon",
            f"nobody{location} was followed to {horizon:g}; the longest time is "
            f"{distinct_times[-1]:g}. Use an earlier horizon, in the unit of the times.",
        )
    # The total weight after each distinct time but the last.
    later_totals = np.bincount(time_indices, weights=row_weights)[:0:-1].cumsum()[::-1]
    # At a tied time, events of any cause precede censoring, so they are not in the risk set.
    at_risk_totals = later_totals + censored_totals[:-1]
    # The probability of being uncensored just before each distinct time.
    uncensored_probabilities = np.append(1, np.cumprod(later_totals / at_risk_totals))
    weights: Array = ~is_censored * row_weights / uncensored_probabilities[time_indices]
    return weights
