"""The RowMoments of the dense part of an EntrySplit, whose entries are all nonevents.

Arrays have shape ([n_models,] n_classes, n_rows), and are 0 in the sparse part. They hold
log-likelihoods, since float32 would lose a small one beside the log(2) in a score. For a pair they
hold the baseline's and the difference, whose spread float32 would lose in xx - 2 xz + zz.
`convert_to_scores` undoes both on the totals.
"""

import math
from collections.abc import Sequence

import numpy as np

from imvpy._core.entropy import LOG2
from imvpy._core.entry_split import split_entries
from imvpy._core.grouped_sums import SINGLE_GROUP, BlockReducer, apply_weights
from imvpy._core.log_likelihood import ScoringData
from imvpy._core.probability_sources import read_softmax
from imvpy._core.softmax import Softmax
from imvpy._inference.block_moments import (
    CLIP_RAMP_FACTOR,
    compute_clip_ramp,
    compute_pair_weights,
    compute_row_weights,
    sum_powers,
)
from imvpy._inference.moments import ClippedMass, PairMoments, RowMoments
from imvpy._types import Array, RowSelection
from imvpy._validation.parameters import ModelPair


class DenseBlock:
    """Sums the dense part of one block of rows."""

    def __init__(self, data: ScoringData, rows: RowSelection, reducer: BlockReducer) -> None:
        models = [read_softmax(model, rows) for model in data.models]
        split = split_entries(models, data.codes[rows], data.epsilon, reducer is SINGLE_GROUP)
        self._reducer = reducer
        self._sum = reducer.dot
        self.split = split
        self._epsilon = data.epsilon
        self._probabilities = split.dense_probabilities.mT
        self._log_probabilities = self._compute_log_probabilities(models)
        # Later arrays reuse this memory, which is in the cache.
        del models
        self._weights = data.get_weights(rows)
        self._row_counts, self._squared_weights = compute_row_weights(data, rows, self._weights)
        mask = split.clear_sparse_part(np.ones_like(split.dense_probabilities[0])).T
        self._count = self._sum(self._row_counts, mask).astype(np.float64)
        self._total_weight = self._total_squared_weight = self._count
        if self._squared_weights is not None:
            self._total_weight = self._sum(self._weights, mask)
            self._total_squared_weight = self._sum(self._squared_weights, mask)
        self._zero = np.zeros_like(self._count)

    def sum_moments(self, log_complements: Array, pairs: Sequence[ModelPair]) -> list[Array]:
        """Return the sums, in the order of the fields of RowMoments."""
        if_event = self._log_probabilities
        if_nonevent = log_complements.mT
        zero = self._zero
        model_zeros = [zero] * len(if_event)
        clipped_counts = model_zeros
        clipped_mass = [zero] * (2 * len(ClippedMass._fields) * len(pairs))
        if self.split.min_probability <= CLIP_RAMP_FACTOR * self._epsilon:
            clipped_counts = self._count_clipped_rows()
            clipped_mass = self._sum_clipped_mass(if_event, pairs)
        by_pair = [self._sum_pair_moments(pair, if_event, if_nonevent) for pair in pairs]
        return [
            *(zero, self._count, zero, self._total_weight, zero, self._total_squared_weight),
            *self._sum(self._weights, if_nonevent),
            *self._sum(self._weights, if_event),
            *model_zeros,
            *clipped_counts,
            *clipped_mass,
            *model_zeros,
            *(sums for field in zip(*by_pair, strict=True) for pair in field for sums in pair),
        ]

    def _compute_log_probabilities(self, models: Sequence[Softmax]) -> Array:
        result = np.empty_like(self.split.dense_probabilities)
        for output, model in zip(result, models, strict=True):
            model.fill_log_probabilities(output)
        if self.split.min_probability < self._epsilon:
            result.clip(math.log(self._epsilon), 0, out=result)
        return self.split.clear_sparse_part(result).mT

    def _sum_pair_moments(
        self, pair: ModelPair, if_event: Array, if_nonevent: Array
    ) -> tuple[list[Array], ...]:
        """Return one pair's part of the fields `observed`, `if_event` and `if_nonevent`."""
        n_models = 1 if pair.baseline is None else 2
        event_weights = compute_pair_weights(self._probabilities, pair, self._weights)
        event_total = self._sum(None, event_weights)
        event_sums = self._sum_logs(pair, event_weights, _select_logs(pair, if_event))
        # The sparse part is not 0 in these weights, but all that it multiplies is.
        row_weights = 1 if self._weights is None else self._weights
        nonevent_weights = np.subtract(n_models * row_weights, event_weights, out=event_weights)
        nonevent_total = n_models * self._total_weight - event_total
        nonevent_logs = _select_logs(pair, if_nonevent)
        nonevent_sums = self._sum_logs(pair, nonevent_weights, nonevent_logs)
        if pair.baseline is None:
            z, zz = sum_powers(self._reducer, self._squared_weights, nonevent_logs[0])
            observed_sums = [self._zero, z, self._zero, self._zero, zz]
        else:
            observed_sums = self._sum_logs(pair, self._squared_weights, nonevent_logs)
        return (
            [self._total_squared_weight, *observed_sums],
            [event_total, *event_sums],
            [nonevent_total, *nonevent_sums],
        )

    def _sum_logs(
        self, pair: ModelPair, weights: Array | None, logs: Sequence[Array]
    ) -> list[Array]:
        """Return the last five of a pair's six fields, in the layout of `sum_block_moments`."""
        first, second = sum_powers(self._reducer, weights, logs[0])
        if pair.baseline is None:
            # The prevalence is unknown until every row is summed, so its part is kept separate.
            by_row = sum_powers(self._reducer, self._weights, logs[0])
            return [first, second, self._total_weight, *by_row]
        weighted = apply_weights(weights, logs[1])
        products = [self._sum(weighted, values) for values in logs]
        return [first, self._sum(None, weighted), second, *products]

    def _count_clipped_rows(self) -> list[Array]:
        is_clipped = np.equal(self._probabilities, self._epsilon).astype(self._probabilities.dtype)
        return list(self._sum(self._row_counts, is_clipped))

    def _sum_clipped_mass(
        self, log_probabilities: Array, pairs: Sequence[ModelPair]
    ) -> list[Array]:
        """Return the field `clipped_mass`. Only the events' probabilities can be clipped."""
        ramp = compute_clip_ramp(log_probabilities, math.log(self._epsilon))
        masses = apply_weights(self._weights, ramp)
        totals = self._sum(None, masses)
        sums = []
        for pair in pairs:
            for model, other in (pair, pair[::-1]):
                total = expected = self._zero if model is None else totals[model]
                if model is not None and other is not None:
                    expected = self._sum(masses[model], self._probabilities[other])
                sums += [total, expected, self._zero]
        return sums


def _select_logs(pair: ModelPair, logs: Array) -> list[Array]:
    """Return the baseline's logs and the differences or, against prevalence, the model's logs."""
    if pair.baseline is None:
        return [logs[pair.model]]
    return [logs[pair.baseline], logs[pair.model] - logs[pair.baseline]]


def convert_to_scores(moments: RowMoments, pairs: Sequence[ModelPair]) -> None:
    """Convert the totals of `DenseBlock.sum_moments` to moments of scores, in place."""
    for sums in (moments.scores, moments.flipped_scores):
        sums += LOG2 * moments.weights[..., 1:]
    for index, pair in enumerate(pairs):
        observed, *counterfactuals = (
            PairMoments.select(sums, index)
            for sums in (moments.observed, moments.if_event, moments.if_nonevent)
        )
        if pair.baseline is None:
            _shift_powers(observed.weight, observed.z, observed.zz)
            for fields in counterfactuals:
                _shift_powers(*fields[:3])
                _shift_powers(*fields[3:])
            continue
        # On entry, z, xz and zz hold d, xd and dd, where d = z - x. So zz = xx + 2 xd + dd.
        for weight, x, z, xx, xz, zz in (observed, *counterfactuals):
            _shift_powers(weight, x, xx)
            xz += LOG2 * z
            zz += xx + 2 * xz
            xz += xx
            z += x


def _shift_powers(weight: Array, first: Array, second: Array) -> None:
    """Update the sums of some values and of their squares, for log(2) added to each value."""
    second += LOG2 * (2 * first + LOG2 * weight)
    first += LOG2 * weight
