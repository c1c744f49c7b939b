"""The RowMoments of one block of rows, for any contrast."""

import math
from collections.abc import Sequence

import numpy as np

from imvpy._core.grouped_sums import BlockReducer, apply_weights
from imvpy._core.log_likelihood import ScoringData, compute_excess_log_likelihood
from imvpy._inference.moments import ClippedMass
from imvpy._types import Array, RowSelection
from imvpy._validation.parameters import ModelPair

# A probability counts as partly clipped up to this multiple of epsilon, so results are continuous.
CLIP_RAMP_FACTOR = 100

# The most by which 1 - (1 - epsilon) differs from epsilon.
_ROUNDING_ERROR = 1e-15


def sum_block_moments(
    data: ScoringData,
    pairs: Sequence[ModelPair],
    has_event_scores: bool,
    rows: RowSelection,
    reducer: BlockReducer,
) -> list[Array]:
    """Return one block's sums, in the order of the fields of RowMoments.

    Arrays have shape ([n_models,] [2,] [entries_per_row,] n_rows). The axis of length 2 runs over
    the event and the nonevent.
    """
    codes = data.codes[rows]
    is_event = data.contrast.mark_events(codes)
    indicators = np.array([is_event, np.logical_not(is_event)]).astype(np.float64)
    weights = data.get_weights(rows)
    row_counts, squared_weights = compute_row_weights(data, rows, weights)

    count_sums = weight_sums = list(reducer.dot(row_counts, indicators))
    if weights is not row_counts:
        weight_sums = list(reducer.dot(weights, indicators))
    squared_weight_sums = weight_sums
    if squared_weights is not None:
        squared_weight_sums = list(reducer.dot(squared_weights, indicators))
    total_weight = weight_sums[0] + weight_sums[1]
    total_squared_weight = squared_weight_sums[0] + squared_weight_sums[1]

    probabilities, lower_bound = data.compute_outcome_probabilities(rows, codes, indicators.shape)
    ramp_limit = CLIP_RAMP_FACTOR * data.epsilon
    has_clipped_rows = lower_bound <= ramp_limit and probabilities.min() <= ramp_limit
    # The next logarithm overwrites the probabilities.
    clipped_mass = [0 * total_weight] * (2 * len(ClippedMass._fields) * len(pairs))
    if has_clipped_rows:
        # They only weight an allowance, so the faster float32 logarithm suffices.
        log_ratios = np.log(probabilities / data.epsilon, dtype=np.float32)
        ramp = compute_clip_ramp(log_ratios, log_epsilon=0)
        masses = apply_weights(weights, ramp.astype(np.float64))
        clipped_mass = _sum_clipped_mass(reducer, masses, probabilities, pairs)
    pair_weights = [compute_pair_weights(probabilities, pair, weights) for pair in pairs]
    counterfactual_scores = compute_excess_log_likelihood(probabilities)
    scores = np.einsum("mo...,o...->m...", counterfactual_scores, indicators)

    score_sums = reducer.dot(weights, scores)
    flipped_sums = reducer.dot(weights, counterfactual_scores).sum(1) - score_sums
    event_score_sums: list[Array] = []
    if has_event_scores:
        event_score_sums.extend(reducer.dot(apply_weights(weights, indicators[0]), scores))
    clipped_counts = [0 * total_weight] * (2 * len(scores))
    if has_clipped_rows:
        clipped_counts = _count_clipped_rows(
            reducer, row_counts, counterfactual_scores, scores, data.epsilon
        )

    observed: list[Array] = []
    counterfactual: list[Array | tuple[Array, Array]] = []
    for (baseline, model), outcome_weights in zip(pairs, pair_weights, strict=True):
        counterfactual.append(reducer.sum(outcome_weights))
        if baseline is None:
            coordinates = np.array([indicators[0], scores[model]])
            # The prevalence is unknown until every row is summed, so its part is kept separate.
            counterfactual += sum_powers(reducer, outcome_weights, counterfactual_scores[model])
            counterfactual.append((total_weight, total_weight))
            counterfactual += sum_powers(reducer, weights, counterfactual_scores[model])
        else:
            # A strided slice selects the two models without a copy.
            both = slice(baseline, None, model - baseline)
            coordinates = scores[both][:2]
            counterfactual += sum_pair(reducer, outcome_weights, counterfactual_scores[both][:2])
        observed += [total_squared_weight, *sum_pair(reducer, squared_weights, coordinates)]
    return [
        *count_sums,
        *weight_sums,
        *squared_weight_sums,
        *score_sums,
        *flipped_sums,
        *clipped_counts,
        *clipped_mass,
        *event_score_sums,
        *observed,
        *(by_outcome[0] for by_outcome in counterfactual),
        *(by_outcome[1] for by_outcome in counterfactual),
    ]


def compute_row_weights(
    data: ScoringData, rows: RowSelection, weights: Array | None
) -> tuple[Array | None, Array | None]:
    """Return each row's contribution to the row count, and its squared weight. None means ones."""
    row_counts = squared_weights = None
    if weights is not None:
        row_counts = (weights > 0).astype(np.float64)
        squared_weights = weights * weights
    if data.repeat_counts is not None:
        # A row's appearances count as one row, and as perfectly correlated.
        repeat_counts = data.repeat_counts[rows]
        row_counts = apply_weights(row_counts, 1 / repeat_counts)
        squared_weights = apply_weights(squared_weights, repeat_counts)
    return row_counts, squared_weights


def compute_pair_weights(probabilities: Array, pair: ModelPair, weights: Array | None) -> Array:
    """Return the weighted sum of a pair's probabilities of each outcome, as a new array."""
    baseline = 0 if pair.baseline is None else probabilities[pair.baseline]
    return apply_weights(weights, probabilities[pair.model] + baseline)


def sum_powers(reducer: BlockReducer, weights: Array | None, values: Array) -> list[Array]:
    """Return the weighted sums of `values` and of their squares."""
    weighted = apply_weights(weights, values)
    return [reducer.sum(weighted), reducer.dot(weighted, values)]


def sum_pair(reducer: BlockReducer, weights: Array | None, coordinates: Array) -> list[Array]:
    """Return the weighted sums of x, z, xx, xz and zz, where `coordinates` stacks x and z."""
    weighted = apply_weights(weights, coordinates)
    xx, zz = reducer.dot(weighted, coordinates)
    return [*reducer.sum(weighted), xx, reducer.dot(weighted[0], coordinates[1]), zz]


def compute_clip_ramp(log_probabilities: Array, log_epsilon: float) -> Array:
    """Return the share of each probability that counts as clipped.

    It is 1 at epsilon and 0 from the end of the ramp. The cube keeps the interval's change gradual.
    """
    ramp: Array = math.log(CLIP_RAMP_FACTOR) + log_epsilon - log_probabilities
    ramp *= 1 / math.log(CLIP_RAMP_FACTOR)
    ramp.clip(0, 1, out=ramp)
    ramp *= ramp * ramp
    return ramp


def _sum_clipped_mass(
    reducer: BlockReducer, masses: Array, probabilities: Array, pairs: Sequence[ModelPair]
) -> list[Array]:
    """Return the field `clipped_mass` of RowMoments."""
    sums: list[Array] = []
    for pair in pairs:
        for model, other in (pair, pair[::-1]):
            mass = np.zeros_like(masses[0]) if model is None else masses[model]
            expected = mass if other is None else mass * probabilities[other]
            sums += [reducer.sum(mass).sum(0), *reducer.sum(expected)]
    return sums


def _count_clipped_rows(
    reducer: BlockReducer,
    row_counts: Array | None,
    counterfactual_scores: Array,
    scores: Array,
    epsilon: float,
) -> list[Array]:
    """Return the fields `n_certain_and_wrong` and `n_clipped` of RowMoments."""
    limits = np.array([epsilon, epsilon + _ROUNDING_ERROR])
    wrong_limit, clip_limit = compute_excess_log_likelihood(limits)
    worst_scores = np.minimum(counterfactual_scores[:, 0], counterfactual_scores[:, 1])
    return [
        *reducer.dot(row_counts, (scores <= wrong_limit).astype(np.float64)),
        *reducer.dot(row_counts, (worst_scores <= clip_limit).astype(np.float64)),
    ]
