"""Calibration curves, from histograms with fine bins so that batches add."""

from typing import NamedTuple

import numpy as np

from imvpy._core.grouped_sums import apply_weights
from imvpy._core.log_likelihood import ScoringData
from imvpy._core.probability_sources import ProbabilitySource, list_seeds
from imvpy._types import Array, RowSelection

MAX_CURVES = 7
_N_HISTOGRAM_BINS = 2000
_N_QUANTILE_BINS = 10
# A quantile bin that spans a wider range of probabilities than this is split at fixed values.
_MAX_BIN_RANGE = 0.3
_SPLIT_PROBABILITIES = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98)
_MIN_EFFECTIVE_ROWS = 5
# The curves' error bars are always 95% intervals, as their caption says.
_Z_95 = 1.96


class _BinSums(NamedTuple):
    """The layout of the second axis of `sum_calibration`."""

    weight: Array
    expected_events: Array
    observed_events: Array
    squared_weight: Array


def sum_calibration(data: ScoringData, rows: RowSelection = slice(None)) -> Array:
    """Return the histograms of up to MAX_CURVES models, as (n_models, 4, n_bins)."""
    return np.array(
        [
            np.mean([_sum_histogram(data, seed, rows) for seed in list_seeds(model)], axis=0)
            for model in data.models[:MAX_CURVES]
        ]
    )


def _sum_histogram(data: ScoringData, model: ProbabilitySource, rows: RowSelection) -> Array:
    codes = data.codes[rows]
    probabilities = model.read(rows)[0].T
    event_indicator = codes
    if probabilities.ndim == 2:
        event_indicator = np.arange(len(probabilities))[
            :, None
        ] == data.contrast.get_column_indices(codes)
    weights = np.broadcast_to(
        1.0 if data.weights is None else data.weights[rows], probabilities.shape
    )
    # Arcsine bins narrow towards 0 and 1, where a rare outcome's probabilities concentrate.
    angles = np.arcsin(np.sqrt(probabilities))
    bin_index = (angles * (2 * _N_HISTOGRAM_BINS / np.pi)).astype(np.intp).ravel()
    repeat_counts = None if data.repeat_counts is None else data.repeat_counts[rows]
    squared_weights = apply_weights(repeat_counts, weights * weights)
    fields = _BinSums(weights, weights * probabilities, weights * event_indicator, squared_weights)
    return np.array(
        [np.bincount(bin_index, values.ravel(), _N_HISTOGRAM_BINS + 1) for values in fields]
    )


def _assign_curve_points(bins: _BinSums, n_classes: int) -> Array:
    """Return the label of the curve point that each histogram bin belongs to."""
    # Pooled classes are mostly near zero, so their quantiles are of the expected events.
    mass = bins.weight if n_classes == 2 else bins.expected_events
    quantile_index = ((mass.cumsum() - mass / 2) / mass.sum() * _N_QUANTILE_BINS).astype(np.intp)
    # A confident model has nearly all its rows at 0 and 1, and the few between matter most.
    predicted = bins.expected_events / bins.weight
    ranges = np.zeros(_N_QUANTILE_BINS + 1)
    for index in np.unique(quantile_index):
        ranges[index] = np.ptp(predicted[quantile_index == index])
    is_wide = ranges[quantile_index] > _MAX_BIN_RANGE
    split_index = np.where(is_wide, np.digitize(predicted, _SPLIT_PROBABILITIES), 0)
    return np.asarray(quantile_index * (len(_SPLIT_PROBABILITIES) + 1) + split_index)


def compute_calibration_curve(histogram: Array, n_classes: int) -> Array:
    """Return (predicted, observed, Wilson lower limit, upper limit) from a (4, n_bins) histogram."""
    histogram = histogram[:, histogram[0] > 0]
    point_labels = _assign_curve_points(_BinSums(*histogram), n_classes)
    points: list[Array] = []
    is_previous_small = False
    for label in np.unique(point_labels):
        sums = histogram[:, point_labels == label].sum(1)
        if is_previous_small:
            sums += points.pop()
        points.append(sums)
        point = _BinSums(*sums)
        is_previous_small = bool(point.weight**2 < _MIN_EFFECTIVE_ROWS * point.squared_weight)

    bins = _BinSums(*np.array(points).T)
    rate = bins.observed_events / bins.weight
    z_squared_over_n = _Z_95**2 * bins.squared_weight / bins.weight**2
    half_width = np.sqrt((z_squared_over_n * rate * (1 - rate) + z_squared_over_n**2 / 4).clip(0))
    centre = rate + z_squared_over_n / 2
    low = (centre - half_width) / (1 + z_squared_over_n)
    high = (centre + half_width) / (1 + z_squared_over_n)
    return np.array([bins.expected_events / bins.weight, rate, low, high])
