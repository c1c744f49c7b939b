"""The pass over the rows that sums their RowMoments."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from imvpy._core.contrasts import BINARY
from imvpy._core.grouped_sums import BLOCK_ENTRIES, BlockReducer
from imvpy._core.log_likelihood import ScoringData
from imvpy._core.probability_sources import CheckedProbabilities, read_softmax
from imvpy._inference.block_moments import sum_block_moments
from imvpy._inference.dense_moments import DenseBlock, convert_to_scores
from imvpy._inference.moments import RowMoments
from imvpy._types import Array, RowSelection
from imvpy._validation.parameters import ModelPair

# Over all models. In smaller blocks, the sums by class hold the GIL for too much of the time.
_DENSE_BLOCK_ENTRIES = 4 * BLOCK_ENTRIES
# Past this size, a second pass computes the log-likelihoods again.
_MAX_RETAINED_BYTES = 1 << 30


class _SparseEntries(NamedTuple):
    """The sparse part of an EntrySplit. `rows` are indices into all the rows."""

    rows: Array
    classes: Array
    is_event: Array
    # Shape (n_models, n_entries).
    probabilities: Array


def sum_moments(
    data: ScoringData,
    pairs: Sequence[ModelPair],
    group_index: Array | None,
    n_groups: int,
    retains_scores: bool = False,
) -> RowMoments:
    """Return the RowMoments of each group, in one pass over the rows.

    With `retains_scores`, this may set `data.log_likelihoods`, for a second pass.
    """
    has_event_scores = not data.contrast.is_binary
    if data.splits_entries:
        if retains_scores:
            data.log_likelihoods = _allocate_log_likelihoods(data)
        sums, entries = _sum_dense_part(data, pairs, group_index, n_groups)
        sums += _sum_sparse_part(data, pairs, group_index, n_groups, entries)
    else:
        sums = _sum_entries(data, pairs, group_index, n_groups, has_event_scores)
    return RowMoments.unpack(sums, len(data.models), len(pairs), has_event_scores)


def _sum_entries(
    data: ScoringData,
    pairs: Sequence[ModelPair],
    group_index: Array | None,
    n_groups: int,
    has_event_scores: bool,
) -> Array:
    block_entries = BLOCK_ENTRIES >> min(4, 1 + len(data.models) // 4)
    sum_block = partial(sum_block_moments, data, pairs, has_event_scores)
    return data.sum_by_group(sum_block, group_index, n_groups, block_entries)


def _allocate_log_likelihoods(data: ScoringData) -> Array | None:
    """Return an array in the type of the dense part, or None if it would be too large."""
    dtype = np.result_type(*(read_softmax(model, slice(1)).numerators for model in data.models))
    shape = (len(data.models), len(data.codes), data.contrast.n_classes)
    if math.prod(shape) * dtype.itemsize > _MAX_RETAINED_BYTES:
        return None
    return np.empty(shape, dtype)


def _sum_dense_part(
    data: ScoringData, pairs: Sequence[ModelPair], group_index: Array | None, n_groups: int
) -> tuple[Array, _SparseEntries]:
    """Return the sums of the dense part, and the entries that they leave out."""
    row_indices = np.arange(len(data.codes))
    sparse_parts = {}

    def sum_block(rows: RowSelection, reducer: BlockReducer) -> list[Array]:
        block = DenseBlock(data, rows, reducer)
        split = block.split
        entry_rows = row_indices[rows][split.rows]
        sparse_parts[entry_rows[0]] = _SparseEntries(
            entry_rows, split.classes, split.is_event, split.sparse_probabilities
        )
        if data.log_likelihoods is None:
            return block.sum_moments(split.compute_log_complements(), pairs)
        retained = data.log_likelihoods[:, rows]
        has_same_type = retained.dtype == split.dense_probabilities.dtype
        log_complements = split.compute_log_complements(retained if has_same_type else None)
        sums = block.sum_moments(log_complements, pairs)
        # NumPy skips this copy if both sides are the same memory.
        data.log_likelihoods[:, rows] = log_complements
        sparse_values = split.compute_sparse_log_likelihoods(data.epsilon)
        data.log_likelihoods[:, entry_rows, split.classes] = sparse_values
        return sums

    block_entries = _DENSE_BLOCK_ENTRIES // len(data.models)
    sums = data.sum_by_group(sum_block, group_index, n_groups, block_entries)
    convert_to_scores(RowMoments.unpack(sums, len(data.models), len(pairs), True), pairs)
    # Threads finish in any order, which must not change the rounding.
    fields = zip(*(sparse_parts[row] for row in sorted(sparse_parts)), strict=True)
    return sums, _SparseEntries(*(np.concatenate(field, axis=-1) for field in fields))


def _sum_sparse_part(
    data: ScoringData,
    pairs: Sequence[ModelPair],
    group_index: Array | None,
    n_groups: int,
    entries: _SparseEntries,
) -> Array:
    """Sum `entries` as the rows of a binary outcome, grouped by their group and class."""
    n_classes = data.contrast.n_classes
    binary_data = data.take(entries.rows)
    binary_data.contrast = BINARY
    binary_data.codes = entries.is_event
    binary_data.models = [CheckedProbabilities(values) for values in entries.probabilities]
    bins = entries.classes
    if group_index is not None:
        bins = bins + n_classes * group_index[entries.rows].astype(np.intp)
    sums = _sum_entries(binary_data, pairs, bins, n_groups * n_classes, has_event_scores=True)
    return sums.reshape(n_groups, n_classes, -1)
