"""The statistics of replicates of one sample: imputed copies, and training seeds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from imvpy._core.grouped_sums import apply_weights, list_group_rows
from imvpy._core.log_likelihood import ScoringData
from imvpy._inference.moment_sums import sum_moments
from imvpy._inference.moments import RowMoments
from imvpy._inference.units import GroupedSums, Units, UnitTotals
from imvpy._types import Array
from imvpy._validation.errors import InputError, format_list
from imvpy._validation.labels import Factor, GroupKeys
from imvpy._validation.metadata import SampleMetadata
from imvpy._validation.parameters import ModelPair


def iter_copies(
    data: ScoringData, metadata: SampleMetadata
) -> Iterator[tuple[ScoringData, SampleMetadata]]:
    """Yield each imputed copy, weighted as if it were all of them."""
    assert metadata.imputations is not None
    n_copies = metadata.n_imputations
    unit_metadata = replace(metadata, imputations=None, folds=None)
    for rows in list_group_rows(metadata.imputations.codes):
        copy = data.take(rows)
        copy.weights = apply_weights(copy.weights, np.full(len(rows), float(n_copies)))
        yield copy, unit_metadata.take(rows)


def check_subgroups_in_every_copy(imputations: Units) -> None:
    """Raise if a subgroup of an imputed variable has no rows, and so no estimate, in some copy."""
    keys = imputations.keys
    assert keys.unit is not None
    is_partial = np.bincount(imputations.subgroup_index) < len(keys.unit.categories)
    if is_partial.any():
        index = int(is_partial[imputations.subgroup_index].argmax())
        labels = format_list([factor.get_label(index) for factor in keys.subgroups])
        raise InputError(
            "by", f"some imputed copies have no rows in {labels}. Merge it with another subgroup."
        )


def sum_seeds(
    data: ScoringData,
    pairs: Sequence[ModelPair],
    group_index: Array | None,
    moments: GroupedSums[RowMoments],
) -> tuple[GroupedSums[RowMoments], Units]:
    """Return `moments` with each seed's clipped rows, which averaging hides, and the seeds' totals."""
    n_seeds = data.n_seeds
    by_seed = [
        sum_moments(data.select_seed(index), pairs, group_index, len(moments))
        for index in range(n_seeds)
    ]
    sums = moments.sums._replace(
        n_certain_and_wrong=np.max([seed.n_certain_and_wrong for seed in by_seed], axis=0),
        n_clipped=np.max([seed.n_clipped for seed in by_seed], axis=0),
    )
    class_weights = data.sum_class_weights(group_index, len(moments))
    totals = []
    for index, seed in enumerate(by_seed):
        label = Factor("seeds", np.zeros(len(moments), np.intp), pd.Index([index]))
        keys = GroupKeys(moments.keys.subgroups, unit=label)
        totals.append(GroupedSums(keys, UnitTotals(class_weights / n_seeds, seed.scores / n_seeds)))
    return GroupedSums(moments.keys, sums), GroupedSums.add(totals)
