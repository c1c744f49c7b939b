"""A scored sample as binary problems: one for each model, subgroup and contrast."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from imvpy._core.contrasts import Contrast, OneVsRest, Pairwise
from imvpy._core.grouped_sums import list_group_rows
from imvpy._core.probability_sources import list_seeds
from imvpy._inference.statistics import ScoredSample
from imvpy._inference.units import DroppedRows, GroupedSums, count_dropped_rows
from imvpy._types import Array
from imvpy._validation.dataset import DroppedUnits
from imvpy._validation.labels import GroupKeys
from imvpy._validation.metadata import SampleMetadata


@dataclass(frozen=True)
class BinaryRows:
    """One model's predictions of one event, on rows of positive weight. Arrays are (n_rows,)."""

    events: Array
    # (n_seeds, n_rows), not clipped.
    probabilities: Array
    weights: Array
    # As in ScoringData.
    repeat_counts: Array
    # The imputed copy and the cross-validation repeat that each row is in, as one index.
    replicate_index: Array
    # Rows with the same index are the same observations in different replicates.
    observation_index: Array
    metadata: SampleMetadata
    # In a survey, the sampling units of all other rows.
    dropped_units: GroupedSums[DroppedRows] | None

    def take(self, rows: Array) -> BinaryRows:
        return BinaryRows(
            self.events[rows],
            self.probabilities[:, rows],
            self.weights[rows],
            self.repeat_counts[rows],
            self.replicate_index[rows],
            self.observation_index[rows],
            self.metadata.take(rows),
            self.dropped_units,
        )

    @cached_property
    def replicates(self) -> list[Array]:
        """The row indices of each replicate."""
        return list_group_rows(self.replicate_index)


def list_subgroup_rows(sample: ScoredSample) -> list[Array]:
    """Return the row indices of each subgroup, in the order of a result's table."""
    factors = tuple(factor.sort_categories() for factor in sample.metadata.subgroups)
    index, _ = GroupKeys(factors).factorize()
    return [np.arange(len(sample.data.codes))] if index is None else list_group_rows(index)


def _count_earlier_occurrences(values: Array) -> Array:
    return np.asarray(pd.Series(values).groupby(values).cumcount())


def iter_binary_rows(
    sample: ScoredSample, source_rows: Array | None
) -> Iterator[tuple[tuple[int, int, int], BinaryRows]]:
    """Yield the (model, subgroup, contrast) indices and the rows of each problem that has weight.

    After cross-validation, `source_rows` is each scored row's index in the dataset.
    """
    data, metadata, plan, _ = sample
    codes = data.codes[slice(None)]
    weights = np.ones(len(codes)) if data.weights is None else data.weights
    repeat_counts = np.ones(len(codes)) if data.repeat_counts is None else data.repeat_counts
    observation_index = np.arange(len(codes)) if source_rows is None else source_rows
    repeat_index = np.zeros(len(codes), np.intp)
    if source_rows is not None:
        repeat_index = _count_earlier_occurrences(source_rows)
    copy_index = np.zeros(len(codes), np.intp)
    if metadata.imputations is not None:
        copy_index = metadata.imputations.codes.astype(np.intp)
        # Every copy lists the observations in the same order.
        _, first_rows, inverse = np.unique(observation_index, True, True)
        observation_index = _count_earlier_occurrences(copy_index[first_rows])[inverse]
    design = replace(metadata, weights=None, folds=None, subgroups=())

    for subgroup_index, subgroup_rows in enumerate(list_subgroup_rows(sample)):
        rows = subgroup_rows[weights[subgroup_rows] > 0]
        if not len(rows):
            continue
        replicate_index = copy_index[rows]
        # Test sets that hold some rows out more often than others are not repeats, and are pooled.
        if np.ptp(np.bincount(repeat_index[rows])) == 0:
            replicate_index = replicate_index + metadata.n_imputations * repeat_index[rows]
        for model_index, model in enumerate(data.models[: len(plan.model_names)]):
            by_seed = [
                _iter_contrasts(data.contrast, codes[rows], seed.read(rows)[0])
                for seed in list_seeds(model)
            ]
            for contrast_index, seeds in enumerate(zip(*by_seed, strict=True)):
                is_included, events, _ = seeds[0]
                selected = rows[is_included]
                if not len(selected):
                    continue
                binary_rows = BinaryRows(
                    events[is_included].astype(np.int8),
                    np.array([probabilities[is_included] for _, _, probabilities in seeds]),
                    weights[selected],
                    repeat_counts[selected],
                    replicate_index[is_included],
                    observation_index[selected],
                    design.take(selected),
                    _count_excluded_units(sample, selected, repeat_counts),
                )
                yield (model_index, subgroup_index, contrast_index), binary_rows


def _iter_contrasts(
    contrast: Contrast, codes: Array, probabilities: Array
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield each contrast's mask of rows, event indicator and event probabilities, as (n_rows,)."""
    if isinstance(contrast, Pairwise):
        # Events and nonevents share one expression, so that rounding cannot break their ties.
        for event, nonevent in zip(*contrast.pairs, strict=True):
            total = probabilities[:, event] + probabilities[:, nonevent]
            conditional = np.full(len(codes), 0.5)
            np.divide(probabilities[:, event], total, out=conditional, where=total > 0)
            yield (codes == event) | (codes == nonevent), codes == event, conditional
        return
    entries = probabilities.T
    if not isinstance(contrast, OneVsRest):
        outcome_probabilities = np.empty((2, contrast.entries_per_row, len(codes)))
        contrast.fill_probabilities(outcome_probabilities, probabilities, codes)
        entries = contrast.expand_entries(outcome_probabilities[0], codes)
    # (n_classes, n_contrasts)
    is_event, is_nonevent = contrast.split_totals(np.eye(contrast.n_classes))
    for index, event_probabilities in enumerate(entries):
        events = is_event[codes, index] > 0
        yield events | (is_nonevent[codes, index] > 0), events, event_probabilities


def _count_excluded_units(
    sample: ScoredSample, selected: Array, repeat_counts: Array
) -> GroupedSums[DroppedRows] | None:
    """Count a survey's rows outside `selected`, which a domain's variance includes at zero weight."""
    metadata = sample.metadata
    if metadata.strata is None or len(selected) == len(repeat_counts):
        return sample.dropped_units
    excluded = np.delete(np.arange(len(repeat_counts)), selected)
    clusters = metadata.clusters[0].take(excluded) if metadata.clusters else None
    keys = GroupKeys((), metadata.strata.take(excluded), clusters)
    counts = count_dropped_rows(DroppedUnits(keys, 1 / repeat_counts[excluded]))
    return GroupedSums.add([part for part in (counts, sample.dropped_units) if part is not None])
