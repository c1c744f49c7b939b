"""Sums by group, and the totals by sampling unit from which a design's variance is estimated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from imvpy._core.grouped_sums import (
    sum_by_group,
)
from imvpy._types import Array
from imvpy._validation.dataset import DroppedUnits
from imvpy._validation.labels import Factor, GroupKeys
from imvpy._validation.metadata import SampleMetadata


@dataclass(frozen=True)
class GroupedSums[Sums: tuple[Array | None, ...]]:
    """A named tuple of sums, whose first axis runs over the groups that `keys` identifies."""

    keys: GroupKeys
    sums: Sums

    @classmethod
    def add(cls, parts: Sequence[GroupedSums[Sums]]) -> GroupedSums[Sums]:
        """Add the sums of disjoint sets of rows, matching their groups by label."""
        first = parts[0]
        if len(parts) == 1:
            return first
        records = [part.sums for part in parts]
        if not first.keys.factors:
            return cls(first.keys, _map_fields(lambda head, *tail: sum(tail, head), *records))
        factors = zip(*(part.keys.factors for part in parts), strict=True)
        keys = first.keys.replace_factors([Factor.concatenate(list(same)) for same in factors])
        stacked = _map_fields(lambda *arrays: np.concatenate(arrays), *records)
        return cls(keys, stacked).aggregate_by(keys)

    def __len__(self) -> int:
        return len(self.keys)

    def factorize(self, coarser_keys: GroupKeys) -> tuple[Array, GroupKeys]:
        """Return each group's index among the combinations of some of its keys, and their keys."""
        index, keys = coarser_keys.factorize()
        if index is None:
            index = np.zeros(len(self), np.intp)
        return index, keys

    def aggregate_by(self, coarser_keys: GroupKeys) -> GroupedSums[Sums]:
        """Add the groups that agree on `coarser_keys`, whose factors are among `self.keys`."""
        index, keys = self.factorize(coarser_keys)
        if len(keys) == len(self) and (index == np.arange(len(self))).all():
            return GroupedSums(keys, self.sums)
        sums = _map_fields(lambda values: sum_by_group(values, index, len(keys)), self.sums)
        return GroupedSums(keys, sums)

    def pool_subgroups(self) -> GroupedSums[Sums]:
        return self.aggregate_by(replace(self.keys, subgroups=()))

    @cached_property
    def subgroup_index(self) -> Array:
        """The subgroup of each group, of shape (n_groups,)."""
        return self.factorize(GroupKeys(self.keys.subgroups))[0]

    @cached_property
    def n_subgroups(self) -> int:
        return int(self.subgroup_index.max()) + 1

    def sum_by_subgroup(self, values: Array, axis: int = 0) -> Array:
        """Sum `values`, whose `axis` runs over these groups, within each subgroup."""
        return sum_by_group(values, self.subgroup_index, self.n_subgroups, axis)

    def sort_groups(self, has_clusters: bool = False) -> GroupedSums[Sums]:
        """Number the labels in their natural order, which is the same in every GroupedSums."""
        factors = self.keys.factors
        if has_clusters:
            # Clusters may be many, and their order does not matter.
            factors[:-1] = [factor.sort_categories() for factor in factors[:-1]]
            return GroupedSums(self.keys.replace_factors(factors), self.sums)
        if not factors:
            return self
        keys = self.keys.replace_factors([factor.sort_categories() for factor in factors])
        return self.aggregate_by(keys)


def _map_fields[Sums: tuple[Array | None, ...]](
    function: Callable[..., Array], *records: Sums
) -> Sums:
    """Apply `function` to the records' corresponding fields. A field that is None stays None."""
    make_record: Callable[..., Sums] = type(records[0])
    fields = zip(*records, strict=True)
    return make_record(*[None if same[0] is None else function(*same) for same in fields])


class UnitTotals(NamedTuple):
    """Totals within each cluster, stratum or fold, of shape (n_units, ...)."""

    # (n_units, n_classes)
    class_weights: Array
    # (n_units, n_contrasts, n_models)
    scores: Array
    # Strata only: (n_units,).
    row_counts: Array | None = None
    # With two clusterings: the count, sum and sum of squares of a hash of each row's label in
    # the other clustering, as (n_units, 3). The hash has zero variance in a nested cluster.
    other_cluster_moments: Array | None = None


class DroppedRows(NamedTuple):
    """The number of incomplete rows that were dropped from each stratum and cluster."""

    row_counts: Array


type Units = GroupedSums[UnitTotals]


@dataclass(frozen=True)
class SamplingUnits:
    """Totals by subgroup and sampling unit. The fields that are set determine the design."""

    # In a stratified survey, the one clustering is keyed by stratum too.
    clusters: tuple[Units, ...] = ()
    # Set only if rows, not clusters, were sampled within strata.
    strata: Units | None = None
    folds: Units | None = None
    # In chronological order within each subgroup, once sorted.
    periods: Units | None = None
    # Each replicate's part of the totals. With M replicates, that is 1 / M of its own totals.
    seeds: Units | None = None
    imputations: Units | None = None
    # With imputations, the clusters and periods of each copy, scaled to the totals of all copies.
    copies: tuple[SamplingUnits, ...] = ()

    @property
    def has_dependent_rows(self) -> bool:
        return bool(self.clusters) or self.periods is not None

    @property
    def needs_row_products(self) -> bool:
        """Whether the variance reads the rows' own products: if they are the units, or in a panel."""
        is_panel = bool(self.clusters) and self.periods is not None
        return is_panel or not self.has_dependent_rows

    @property
    def replicates(self) -> Units | None:
        return self.imputations if self.seeds is None else self.seeds

    @property
    def links_subgroups(self) -> bool:
        """Whether the estimates of different subgroups may be correlated."""
        return self.has_dependent_rows or self.replicates is not None

    def list_totals(self) -> list[Units]:
        totals = (*self.clusters, self.strata, self.folds, self.periods, self.replicates)
        return [total for total in totals if total is not None]

    def map_totals(self, function: Callable[..., Units], *others: SamplingUnits) -> SamplingUnits:
        """Apply `function` to each total, and to the corresponding totals of `others`."""
        fields: dict[str, Any] = {}
        for name, totals in vars(self).items():
            same = [totals, *(getattr(other, name) for other in others)]
            if name == "copies":
                fields[name] = tuple(
                    copy.map_totals(function, *rest) for copy, *rest in zip(*same, strict=True)
                )
            elif name == "clusters":
                fields[name] = tuple(map(function, *same, strict=True))
            elif totals is not None:
                fields[name] = function(*same)
        return SamplingUnits(**fields)

    def sort_groups(self) -> SamplingUnits:
        others = replace(self, clusters=(), copies=()).map_totals(GroupedSums.sort_groups)
        return replace(
            others,
            clusters=tuple(total.sort_groups(has_clusters=True) for total in self.clusters),
            copies=tuple(copy.sort_groups() for copy in self.copies),
        )


def sum_by_unit(
    metadata: SampleMetadata,
    repeat_counts: Array | None,
    sum_totals: Callable[[str, Array, int], UnitTotals],
) -> SamplingUnits:
    """Call `sum_totals(argument_name, unit_index, n_units)` for each kind of sampling unit."""

    def sum_units(
        argument_name: str, row_keys: GroupKeys, other_clusters: Factor | None = None
    ) -> GroupedSums[UnitTotals]:
        unit_index, keys = row_keys.factorize()
        assert unit_index is not None
        totals = sum_totals(argument_name, unit_index, len(keys))
        if keys.unit is None:
            row_weights = None if repeat_counts is None else 1 / repeat_counts
            row_counts = np.bincount(unit_index, row_weights, len(keys)).round()
            totals = totals._replace(row_counts=row_counts)
        if other_clusters is not None:
            moments = _sum_label_hashes(other_clusters, unit_index, len(keys))
            totals = totals._replace(other_cluster_moments=moments)
        return GroupedSums(keys, totals)

    def sum_optional_units(argument_name: str, factor: Factor | None) -> Units | None:
        if factor is None:
            return None
        return sum_units(argument_name, GroupKeys(metadata.subgroups, unit=factor))

    subgroups = metadata.subgroups
    other_clusters = metadata.clusters[::-1] if len(metadata.clusters) == 2 else (None,)
    clusters = tuple(
        sum_units("groups", GroupKeys(subgroups, metadata.strata, factor), other)
        for factor, other in zip(metadata.clusters, other_clusters, strict=False)
    )
    strata = None
    if metadata.strata is not None and not clusters:
        strata = sum_units("strata", GroupKeys(subgroups, metadata.strata))
    return SamplingUnits(
        clusters,
        strata,
        folds=sum_optional_units("folds", metadata.folds),
        periods=sum_optional_units("time", metadata.periods),
        imputations=sum_optional_units("imputations", metadata.imputations),
    )


def count_dropped_rows(dropped: DroppedUnits | None) -> GroupedSums[DroppedRows] | None:
    """Summarise `Dataset.dropped_units`."""
    if dropped is None:
        return None
    unit_index, keys = dropped.keys.factorize()
    assert unit_index is not None
    return GroupedSums(keys, DroppedRows(np.bincount(unit_index, dropped.frequencies)))


def include_dropped_units(
    units: SamplingUnits, dropped: GroupedSums[DroppedRows] | None
) -> SamplingUnits:
    """Count a survey's dropped rows and clusters in their strata, as if they had zero weight."""
    if dropped is None:
        return units
    if units.strata is not None:
        return replace(units, strata=_add_dropped_row_counts(units.strata, dropped))
    (clusters,) = units.clusters
    # A cluster with zero weight counts for every subgroup, so any subgroup can hold it.
    subgroups = tuple(
        replace(factor, codes=factor.codes[:1].repeat(len(dropped)))
        for factor in clusters.keys.subgroups
    )
    zeros = _map_fields(lambda values: np.zeros((len(dropped), *values.shape[1:])), clusters.sums)
    empty_clusters = GroupedSums(replace(dropped.keys, subgroups=subgroups), zeros)
    copies = tuple(include_dropped_units(copy, dropped) for copy in units.copies)
    return replace(units, clusters=(GroupedSums.add([clusters, empty_clusters]),), copies=copies)


def _add_dropped_row_counts(
    strata: GroupedSums[UnitTotals], dropped: GroupedSums[DroppedRows]
) -> GroupedSums[UnitTotals]:
    assert strata.keys.stratum is not None
    assert dropped.keys.stratum is not None
    assert strata.sums.row_counts is not None
    codes = Factor.concatenate([strata.keys.stratum, dropped.keys.stratum]).codes
    kept_codes, dropped_codes = np.split(codes, [len(strata)])
    dropped_counts = np.bincount(dropped_codes, dropped.sums.row_counts, codes.max() + 1)
    # A stratum's size is summed over its subgroups, which share its dropped rows equally.
    shares = dropped_counts[kept_codes] / np.bincount(kept_codes)[kept_codes]
    return GroupedSums(
        strata.keys, strata.sums._replace(row_counts=strata.sums.row_counts + shares)
    )


def _sum_label_hashes(factor: Factor, unit_index: Array, n_units: int) -> Array:
    """Return `UnitTotals.other_cluster_moments`. Unlike codes, hashes agree across batches."""
    labels = factor.categories.to_numpy()
    if labels.dtype.kind not in "iuf":
        labels = factor.categories.to_numpy(object)
    elif not (labels % 1).any():
        # One batch may hold as floats the integers of another. Large integers must stay exact.
        labels = labels.astype(np.int64)
    hashes = (pd.util.hash_array(labels) / 2.0**64)[factor.codes]
    powers = (None, hashes, hashes**2)
    return np.column_stack([np.bincount(unit_index, power, n_units) for power in powers])
