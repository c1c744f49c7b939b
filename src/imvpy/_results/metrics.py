"""The metrics that accompany an IMV: log loss, Brier score, AUC and calibration."""

from dataclasses import replace

import numpy as np

from imvpy._inference.binary_rows import BinaryRows, iter_binary_rows
from imvpy._inference.statistics import ScoredSample
from imvpy._models.recalibration import (
    compute_logits,
    estimate_recalibration_imv,
    fit_intercept,
    fit_recalibration,
    is_constant,
)
from imvpy._progress import is_interactive, show_progress_bar
from imvpy._types import Array
from imvpy._validation.parameters import Settings

_ROW_METRICS = (
    "brier",
    "auc",
    "calibration_intercept",
    "calibration_slope",
    "recalibration_imv",
    "recalibration_ci_low",
    "recalibration_ci_high",
)


def compute_metrics(
    sample: ScoredSample, source_rows: Array | None, log_losses: Array, settings: Settings
) -> dict[str, Array]:
    """Return each metric by name, as (n_models, n_subgroups, n_contrasts) like `log_losses`."""
    values = np.full((*log_losses.shape, len(_ROW_METRICS)), np.nan)
    verbose = None if is_interactive() else False
    with show_progress_bar("Computing metrics", log_losses.size, "row", verbose) as progress:
        for index, rows in iter_binary_rows(sample, source_rows):
            # The result may not score a contrast, as when a training set lacks its class.
            if not np.isnan(log_losses[index]):
                values[index] = _score_rows(rows, settings, bool(sample.metadata.subgroups))
            progress.update()
    columns = zip(_ROW_METRICS, np.moveaxis(values, -1, 0), strict=True)
    return {"log_loss": log_losses, **dict(columns)}


def _score_rows(rows: BinaryRows, settings: Settings, is_subgroup: bool) -> tuple[float, ...]:
    """Return the values of `_ROW_METRICS`."""
    by_replicate = [
        _score_replicate(rows.events[part], seed[part], rows.weights[part], settings.epsilon)
        for part in rows.replicates
        for seed in rows.probabilities
    ]
    if is_subgroup:
        rows = _drop_single_units(rows)
    return *np.mean(by_replicate, axis=0), *estimate_recalibration_imv(rows, settings)


def _drop_single_units(rows: BinaryRows) -> BinaryRows:
    """Treat a subgroup that is one cluster or period as independent rows, as its IMV does."""
    metadata = rows.metadata
    if metadata.strata is not None:
        return rows
    clusters = tuple(factor for factor in metadata.clusters if len(factor.categories) > 1)
    periods = metadata.periods
    if periods is not None and len(periods.categories) == 1:
        periods = None
    return replace(rows, metadata=replace(metadata, clusters=clusters, periods=periods))


def _compute_auc(events: Array, probabilities: Array, weights: Array) -> float:
    """Return the weighted share of (event, nonevent) pairs that are in order. A tie counts half."""
    _, ranks = np.unique(probabilities, return_inverse=True)
    event_weights = np.bincount(ranks, weights * events)
    nonevent_weights = np.bincount(ranks, weights * (1 - events))
    lower_weights = nonevent_weights.cumsum() - nonevent_weights / 2
    return float(event_weights @ lower_weights / event_weights.sum() / nonevent_weights.sum())


def _score_replicate(
    events: Array, probabilities: Array, weights: Array, epsilon: float
) -> tuple[float, float, float, float]:
    """Return the Brier score, the AUC, and the calibration intercept and slope."""
    brier = float(np.average(np.square(probabilities - events), weights=weights))
    if events.min() == events.max():
        return brier, np.nan, np.nan, np.nan
    auc = _compute_auc(events, probabilities, weights)
    is_clipped = np.minimum(probabilities, 1 - probabilities) < epsilon
    is_wrong = (probabilities > 0.5) != events
    # In these cases `epsilon`, and not the predictions, would determine both coefficients.
    if is_clipped.all() or (is_clipped & is_wrong).any():
        return brier, auc, np.nan, np.nan
    logits = compute_logits(probabilities, epsilon)
    _, slope = fit_recalibration(events, logits, weights)
    if is_constant(logits[~is_clipped]):
        slope = np.nan
    return brier, auc, fit_intercept(events, logits, weights), slope
