"""Sufficient statistics of scored rows: all that a comparison keeps of them.

Every statistic is a sum over rows, so those of blocks, batches and partitions add.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from imvpy._core.grouped_sums import (
    BLOCK_ENTRIES,
    iter_group_blocks,
)
from imvpy._core.log_likelihood import ScoringData, sum_scores
from imvpy._inference.moment_sums import sum_moments
from imvpy._inference.moments import RowMoments
from imvpy._inference.replicates import check_subgroups_in_every_copy, iter_copies, sum_seeds
from imvpy._inference.units import (
    DroppedRows,
    GroupedSums,
    SamplingUnits,
    UnitTotals,
    include_dropped_units,
    sum_by_unit,
)
from imvpy._types import Array, Label
from imvpy._validation.errors import MAX_GROUP_SUMS, MAX_RESULT_ROWS, check_limit
from imvpy._validation.labels import GroupKeys
from imvpy._validation.metadata import SampleMetadata, check_subgroup_count
from imvpy._validation.parameters import PREVALENCE, TRAINING_PREVALENCE, ModelPair
from imvpy._validation.target import Target

# The Gram matrix of a row's statistics is kept up to these orders. Past the first, a second pass
# over the rows is quicker, and gives the same result. docs/limits.md states the others.
MAX_GRAM_ORDER_WITH_ROWS = 128
MAX_GRAM_ORDER = 1024
MAX_GRAM_ENTRIES = 20_000_000
_SIZE_REMEDY = "Use fewer models, subgroups or classes, or one-vs-rest in place of pairs."


class CrossProducts(NamedTuple):
    """The Gram matrix of the class indicators and all scores, under squared weights."""

    # (n_groups, order, order), where order = n_classes + n_models * n_contrasts.
    gram: Array


@dataclass(frozen=True)
class ComparisonPlan:
    """Which models are compared with which, on which contrasts."""

    # The scores may have one more model, `reference`, which after cross-validation they always do.
    model_names: list[Label]
    pairs: list[ModelPair]
    target: Target
    epsilon: float
    # After cross-validation, the (1 or n_subgroups, n_contrasts) mask of those that a training set lacks.
    untrained_mask: Array | None = None
    # Whether no fold trains on a later fold's test rows, as in time-series splits.
    has_sequential_folds: bool = False
    # As `Settings.get_reference` gives it. Either prevalence keyword means the training rows'.
    reference: Label = PREVALENCE

    @property
    def direct_pair(self) -> ModelPair | None:
        """With two models, the pair that compares them, whether or not the table shows it."""
        if len(self.model_names) != 2:
            return None
        return next((pair for pair in self.pairs if set(pair) == {0, 1}), ModelPair(0, 1))

    @property
    def summed_pairs(self) -> list[ModelPair]:
        """The pairs that have PairMoments: `pairs`, and then a binary outcome's `direct_pair`."""
        if self.direct_pair is None or not self.target.contrast.is_binary:
            return self.pairs
        return list(dict.fromkeys([*self.pairs, self.direct_pair]))

    @property
    def is_cross_validated(self) -> bool:
        return self.untrained_mask is not None

    def is_prevalence(self, model_index: int | None) -> bool:
        """Return whether a pair's model is the prevalence of the scored or the training rows."""
        if model_index is None:
            return True
        is_reference = not self.is_model(model_index)
        return is_reference and self.reference in (PREVALENCE, TRAINING_PREVALENCE)

    def is_model(self, model_index: int | None) -> bool:
        """Return whether a pair's model is one of the user's."""
        return model_index is not None and model_index < len(self.model_names)

    def get_model_name(self, model_index: int | None) -> Label:
        if model_index is None:
            return PREVALENCE
        return [*self.model_names, self.reference][model_index]


class ScoredSample(NamedTuple):
    """The rows to score, how they were sampled, and the comparisons to make."""

    data: ScoringData
    metadata: SampleMetadata
    plan: ComparisonPlan
    dropped_units: GroupedSums[DroppedRows] | None = None


class ObservationCounts(NamedTuple):
    """What the methods paragraph states about the rows. Imputed copies count once."""

    n_total: float
    n_zero_weight: float
    has_weights: bool
    has_frequencies: bool

    def add(self, other: ObservationCounts) -> ObservationCounts:
        return ObservationCounts(
            self.n_total + other.n_total,
            self.n_zero_weight + other.n_zero_weight,
            self.has_weights or other.has_weights,
            self.has_frequencies or other.has_frequencies,
        )


def count_observations(
    metadata: SampleMetadata, n_rows: int, repeat_counts: Array | None
) -> ObservationCounts:
    """Count the observations in `n_rows` rows, given their `ScoringData.repeat_counts`."""
    weights = metadata.weights
    n_total = n_rows if repeat_counts is None else np.sum(1 / repeat_counts)
    n_zero_weight = 0.0
    if weights is not None and repeat_counts is not None:
        n_zero_weight = np.sum(1 / repeat_counts[weights == 0])
    elif weights is not None:
        n_zero_weight = n_rows - int(np.count_nonzero(weights))
    has_frequencies = metadata.frequencies is not None
    return ObservationCounts(
        float(n_total), float(n_zero_weight), weights is not None, has_frequencies
    )


@dataclass(frozen=True)
class ScoreStatistics:
    """The sufficient statistics of a ScoredSample."""

    plan: ComparisonPlan
    # By subgroup and, if rows were sampled within strata, by stratum.
    moments: GroupedSums[RowMoments]
    units: SamplingUnits
    observations: ObservationCounts
    # For joint inference, on all rows and by subgroup. None where it needs no row-level products,
    # or where they are too large.
    pooled_products: GroupedSums[CrossProducts] | None
    subgroup_products: GroupedSums[CrossProducts] | None
    # The rows themselves, for a second pass, if they are available and products were too large.
    rows: ScoredSample | None = None

    @property
    def has_row_products(self) -> bool:
        """Whether joint inference by subgroup can treat the rows as sampling units."""
        products = self.subgroup_products if self.moments.keys.subgroups else self.pooled_products
        return products is not None or self.rows is not None

    @property
    def supports_joint_inference(self) -> bool:
        """Whether the totals by unit or, where those do not suffice, the row products were kept."""
        return self.has_row_products or not self.units.needs_row_products

    def count_groups(self) -> int:
        """Return the number of stored groups, which is the cost of an addition."""
        return len(self.moments) + sum(map(len, self.units.list_totals()))

    def pool_subgroups(self) -> ScoreStatistics:
        rows = self.rows
        if rows is not None:
            rows = rows._replace(metadata=replace(rows.metadata, subgroups=()))
        return replace(
            self,
            moments=self.moments.pool_subgroups(),
            units=self.units.map_totals(GroupedSums.pool_subgroups),
            subgroup_products=None,
            rows=rows,
        )

    def sort_groups(self) -> ScoreStatistics:
        return ScoreStatistics(
            self.plan,
            self.moments.sort_groups(),
            self.units.sort_groups(),
            self.observations,
            self.pooled_products and self.pooled_products.sort_groups(),
            self.subgroup_products and self.subgroup_products.sort_groups(),
            self.rows,
        )


def compute_statistics(
    sample: ScoredSample, can_keep_rows: bool = True, releases_rows: bool = False
) -> ScoreStatistics:
    """Sum the rows' moments by subgroup, and their totals by sampling unit.

    With `can_keep_rows`, the result may refer to `sample`, and cannot be added to another. With
    `releases_rows`, the caller soon drops that reference, so `sample` may retain its scores.
    """
    data, metadata, plan, dropped_units = sample
    n_contrasts = data.contrast.n_contrasts
    n_models = len(plan.model_names)
    moment_keys = get_moment_keys(metadata)

    units = _sum_units(data, metadata, n_models)
    if units.imputations is not None:
        check_subgroups_in_every_copy(units.imputations)
        if units.has_dependent_rows:
            copies = tuple(_sum_units(*copy, n_models) for copy in iter_copies(data, metadata))
            units = replace(units, copies=copies)
    units = include_dropped_units(units, dropped_units)
    group_index, keys = moment_keys.factorize()
    if keys.stratum is None:
        check_subgroup_count("by", len(keys))
    check_result_size(len(keys), n_contrasts, n_models)

    # Clusters' totals suffice for joint inference, except in a subgroup that is a single cluster.
    is_binary = data.contrast.is_binary
    needs_pooled_products = units.needs_row_products and (n_models > 2 or not is_binary)
    needs_subgroup_products = bool(metadata.subgroups) and not is_binary
    max_order = MAX_GRAM_ORDER_WITH_ROWS if can_keep_rows else MAX_GRAM_ORDER
    pooled_products = subgroup_products = None
    lacks_products = False
    if needs_pooled_products:
        pooled_products = _compute_gram(data, replace(moment_keys, subgroups=()), max_order)
        lacks_products |= pooled_products is None
    if needs_subgroup_products:
        subgroup_products = _compute_gram(data, moment_keys, max_order)
        lacks_products |= subgroup_products is None
    rows = sample if can_keep_rows and lacks_products else None

    retains_scores = releases_rows and rows is not None
    sums = sum_moments(data, plan.summed_pairs, group_index, len(keys), retains_scores)
    moments = GroupedSums(keys, sums)
    if data.n_seeds > 1:
        moments, seeds = sum_seeds(data, plan.summed_pairs, group_index, moments)
        units = replace(units, seeds=seeds)
    observations = count_observations(metadata, len(data.codes), data.repeat_counts)
    return ScoreStatistics(
        plan, moments, units, observations, pooled_products, subgroup_products, rows
    )


def _sum_units(data: ScoringData, metadata: SampleMetadata, n_models: int) -> SamplingUnits:
    def sum_totals(argument_name: str, unit_index: Array, n_units: int) -> UnitTotals:
        _check_unit_count(argument_name, n_units, data.contrast.n_contrasts, n_models)
        scores = sum_scores(data, unit_index, n_units)
        return UnitTotals(data.sum_class_weights(unit_index, n_units), scores)

    return sum_by_unit(metadata, data.repeat_counts, sum_totals)


def add_statistics(parts: Sequence[ScoreStatistics]) -> ScoreStatistics:
    """Add the statistics of disjoint batches that have the same plan and design."""
    if len(parts) == 1:
        return parts[0]
    plan = parts[0].plan
    n_contrasts = plan.target.contrast.n_contrasts
    moments = GroupedSums.add([part.moments for part in parts])
    check_subgroup_count("by", moments.n_subgroups)
    check_result_size(len(moments), n_contrasts, len(plan.model_names))

    other_units = [part.units for part in parts[1:]]
    units = parts[0].units.map_totals(lambda *same: GroupedSums.add(same), *other_units)
    for total in units.list_totals():
        unit_name = total.keys.factors[-1].name
        _check_unit_count(unit_name, len(total), n_contrasts, len(plan.model_names))
    return ScoreStatistics(
        plan,
        moments,
        units,
        reduce(ObservationCounts.add, [part.observations for part in parts]),
        _add_cross_products([part.pooled_products for part in parts]),
        _add_cross_products([part.subgroup_products for part in parts]),
    )


def check_result_size(n_subgroups: int, n_contrasts: int, n_models: int) -> None:
    """Raise InputError if the result table would have too many rows."""
    n_rows = n_subgroups * n_contrasts * n_models
    check_limit("The comparison", n_rows, MAX_RESULT_ROWS, "result rows", _SIZE_REMEDY)


def _check_unit_count(argument_name: str, n_units: int, n_contrasts: int, n_models: int) -> None:
    n_sums = n_units * n_contrasts * (n_models + 2)
    description = f"sums ({argument_name} x contrasts x (models + 2))"
    check_limit(argument_name, n_sums, MAX_GROUP_SUMS, description, _SIZE_REMEDY)


def get_moment_keys(metadata: SampleMetadata) -> GroupKeys:
    """Return the keys of the row-level second moments, which the variance estimators expect."""
    if metadata.clusters:
        return GroupKeys(metadata.subgroups)
    return GroupKeys(metadata.subgroups, metadata.strata)


def _compute_gram(
    data: ScoringData, row_keys: GroupKeys, max_order: int
) -> GroupedSums[CrossProducts] | None:
    """Return the Gram matrix of each group, or None if they are too large."""
    n_classes = data.contrast.n_classes
    order = n_classes + len(data.models) * data.contrast.n_contrasts
    if order > max_order:
        return None
    group_index, keys = row_keys.factorize()
    if len(keys) * order**2 > MAX_GRAM_ENTRIES:
        return None
    gram = np.zeros((len(keys), order, order))
    block_rows = max(1024, BLOCK_ENTRIES // order)
    for group, rows in iter_group_blocks(group_index, len(data.codes), block_rows):
        codes = data.codes[rows]
        indicators = np.arange(n_classes)[:, None] == codes
        values = np.vstack([indicators, data.compute_scores(rows).reshape(-1, len(codes))])
        if data.weights is not None:
            values *= data.weights[rows]
        if data.repeat_counts is not None:
            values *= np.sqrt(data.repeat_counts[rows])
        gram[group] += values @ values.T
    return GroupedSums(keys, CrossProducts(gram))


def _add_cross_products(
    parts: Sequence[GroupedSums[CrossProducts] | None],
) -> GroupedSums[CrossProducts] | None:
    available = [part for part in parts if part is not None]
    if len(available) < len(parts):
        return None
    total = GroupedSums.add(available)
    if total.sums.gram.size > MAX_GRAM_ENTRIES:
        return None
    return total
