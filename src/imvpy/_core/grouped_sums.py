"""Sums of row statistics by group, in cache-sized blocks, on threads when the input is large."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np

from imvpy._types import Array, RowSelection

# The number of array entries in one block, which fits in a processor's L2 cache.
BLOCK_ENTRIES = 1 << 17
_MIN_BLOCK_ROWS = 64
_RETAINED_BYTES = 1 << 24
# Further threads only contend for memory bandwidth and for the GIL.
_MAX_THREADS = 4
# One long dot product would start OpenBLAS's threads, which then spin beside ours, and NumPy
# releases the GIL only for more than 500 short ones.
_MAX_DOT_LENGTH = 8192
_DOT_CHUNK_LENGTH = 256
# Past this many bytes between rows, a sum must traverse the other axis first, to reuse cache lines.
_MAX_ROW_STRIDE = 64
# With more groups than this, and few fields, `np.bincount` is quicker than sorting the rows.
_MIN_SCATTER_GROUPS = 256
# With more columns than this, sorting the rows is quicker than one `np.bincount` a column.
_MAX_BINCOUNT_COLUMNS = 4


class BlockReducer:
    """Sums a block's rows, which are on the last axis, into one group."""

    __slots__ = ()

    def sum(self, values: Array) -> Array:
        if values.strides[-1] > _MAX_ROW_STRIDE:
            return np.asarray(values @ np.ones(values.shape[-1], values.dtype))
        # einsum has the higher overhead and twice the throughput.
        if values.size > _MAX_DOT_LENGTH:
            total: Array = np.einsum("...i->...", values)
        else:
            total = values.sum(-1)
        return total

    def dot(self, weights: Array | None, values: Array) -> Array:
        """Sum `weights * values`. `weights=None` means unit weights."""
        if weights is None:
            return self.sum(values)
        n_rows = values.shape[-1]
        if values.strides[-1] > _MAX_ROW_STRIDE:
            return np.asarray(np.einsum("...i,...i->...", weights, values))
        if n_rows <= _MAX_DOT_LENGTH:
            total: Array = np.vecdot(weights, values)
            return total
        stop = n_rows - n_rows % _DOT_CHUNK_LENGTH
        weight_chunks = weights[..., :stop].reshape(*weights.shape[:-1], -1, _DOT_CHUNK_LENGTH)
        value_chunks = values[..., :stop].reshape(*values.shape[:-1], -1, _DOT_CHUNK_LENGTH)
        total = np.vecdot(weight_chunks, value_chunks).sum(-1)
        if stop < n_rows:
            total = total + np.vecdot(weights[..., stop:], values[..., stop:])
        return np.asarray(total)


class _MultiGroupReducer(BlockReducer):
    """Sums a block's rows into several groups, which replace the last axis."""

    __slots__ = ()

    def dot(self, weights: Array | None, values: Array) -> Array:
        return self.sum(apply_weights(weights, values))


class _SortedReducer(_MultiGroupReducer):
    """For rows that are sorted by group. `starts` is the offset of each group's first row."""

    __slots__ = ("_starts",)

    def __init__(self, starts: Array) -> None:
        self._starts = starts

    def sum(self, values: Array) -> Array:
        return np.add.reduceat(values, self._starts, -1)


class _ScatterReducer(_MultiGroupReducer):
    """For unsorted rows. The result has an entry for every group."""

    __slots__ = ("_group_index", "_n_groups")

    def __init__(self, group_index: Array, n_groups: int) -> None:
        self._group_index = group_index.astype(np.intp, copy=False)
        self._n_groups = n_groups

    def sum(self, values: Array) -> Array:
        if values.ndim > 1:
            return np.array([self.sum(vector) for vector in values])
        return np.bincount(self._group_index, values, self._n_groups)


SINGLE_GROUP = BlockReducer()

# Takes a block's rows and its reducer, and returns one sum for each field.
type BlockFunction = Callable[[RowSelection, BlockReducer], Sequence[Array]]


def apply_weights(weights: Array | None, values: Array) -> Array:
    """Return `weights * values`, or `values` itself if `weights` is None."""
    if weights is None:
        return values
    weighted: Array = weights * values
    return weighted


def map_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """Map in order, on a thread pool if there are several items and several cores."""
    n_threads = min(len(items), _MAX_THREADS)
    if n_threads > 1:
        n_threads = min(n_threads, _count_usable_cores())
    if n_threads <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(n_threads) as pool:
        yield from pool.map(function, items)


def _count_usable_cores() -> int:
    # joblib and Dask set OMP_NUM_THREADS in their workers to divide the cores among them.
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdigit():
        return max(1, int(limit))
    return os.process_cpu_count() or 1


def _argsort_groups(group_index: Array, n_groups: int) -> Array:
    """Return the stable sorting order of the (n_rows,) `group_index`."""
    if n_groups <= 1 << 16:
        # NumPy uses radix sort for integers of up to 16 bits.
        return np.argsort(group_index.astype(np.min_scalar_type(n_groups - 1)), kind="stable")
    # For wider integers, sorting packed (group, row) keys is several times faster than argsort.
    row_bits = len(group_index).bit_length()
    keys: Array = (group_index.astype(np.int64) << row_bits) | np.arange(len(group_index))
    keys.sort()
    return keys & ((1 << row_bits) - 1)


def _make_sorted_reducer(group_index: Array) -> tuple[BlockReducer, Array]:
    """Return the reducer of a block with this sorted `group_index`, and the groups in the block."""
    starts = np.append(0, np.flatnonzero(group_index[1:] != group_index[:-1]) + 1)
    if len(starts) == 1:
        return SINGLE_GROUP, group_index[starts]
    return _SortedReducer(starts), group_index[starts]


@cache
def _retain_freed_memory() -> None:
    """Stop glibc from returning each block's temporaries to the kernel, which doubles the time.

    It keeps twice the size of the largest allocation that was freed: see M_MMAP_THRESHOLD in
    mallopt(3). This one is never written, so it takes no physical memory.
    """
    np.empty(_RETAINED_BYTES, np.uint8)


def sum_blocks(
    sum_block: BlockFunction,
    n_rows: int,
    entries_per_row: int,
    group_index: Array | None = None,
    n_groups: int = 1,
    block_entries: int = BLOCK_ENTRIES,
) -> Array:
    """Add `sum_block` over all rows. The result has shape (n_groups, entries_per_row, n_fields).

    `group_index` has shape (n_rows,), and None means one group.
    """
    block_rows = max(_MIN_BLOCK_ROWS, block_entries // entries_per_row)
    if group_index is None and n_rows <= block_rows:
        return np.array(sum_block(slice(None), SINGLE_GROUP)).reshape(-1, entries_per_row, 1).T

    _retain_freed_memory()
    # Callers with many fields ask for small blocks.
    has_few_fields = 8 * block_entries > BLOCK_ENTRIES
    scatters = entries_per_row == 1 and n_groups > _MIN_SCATTER_GROUPS and has_few_fields
    order = None
    if scatters:
        block_rows = max(block_rows, 2 * n_groups)
    elif group_index is not None and (group_index[1:] < group_index[:-1]).any():
        order = _argsort_groups(group_index, n_groups)
    task_rows = block_rows * min(8, max(2, n_rows // (16 * block_rows)))

    def sum_task(first_row: int) -> list[tuple[RowSelection, Array]]:
        """Return the groups and the sums of each of one thread's consecutive blocks."""
        results = []
        for start in range(first_row, min(n_rows, first_row + task_rows), block_rows):
            rows: RowSelection = slice(start, start + block_rows)
            if order is not None:
                rows = order[rows]
            groups: RowSelection = slice(None)
            reducer = SINGLE_GROUP
            if group_index is not None and scatters:
                reducer = _ScatterReducer(group_index[rows], n_groups)
            elif group_index is not None:
                reducer, groups = _make_sorted_reducer(group_index[rows])
            sums = np.array(sum_block(rows, reducer))
            results.append((groups, sums.reshape(len(sums), entries_per_row, -1).T))
        return results

    # Blocks are added in order, so the number of threads cannot change the result.
    total = None
    for results in map_threads(sum_task, range(0, n_rows, task_rows)):
        for groups, sums in results:
            if total is None:
                total = np.zeros((n_groups, *sums.shape[1:]))
            total[groups] += sums
    assert total is not None
    return total


def list_group_rows(group_index: Array) -> list[Array]:
    """Return the ascending row indices of each group that occurs, in the order of the groups."""
    group_sizes = np.bincount(group_index)
    order = _argsort_groups(group_index, len(group_sizes))
    return [rows for rows in np.split(order, group_sizes.cumsum()[:-1]) if len(rows)]


def iter_group_blocks(
    group_index: Array | None, n_rows: int, block_rows: int
) -> Iterator[tuple[int, RowSelection]]:
    """Yield each group with its rows, in blocks of at most `block_rows`. None means one group."""
    if group_index is None:
        for start in range(0, n_rows, block_rows):
            yield 0, slice(start, start + block_rows)
        return
    for members in list_group_rows(group_index):
        group = int(group_index[members[0]])
        for start in range(0, len(members), block_rows):
            yield group, members[start : start + block_rows]


def sum_by_group(values: Array, group_index: Array, n_groups: int, axis: int = 0) -> Array:
    """Sum `values` along `axis` by `group_index`, so that the axis has length `n_groups`."""
    if n_groups == 1:
        return np.asarray(values.sum(axis, keepdims=True))
    values = np.moveaxis(values, axis, 0)
    columns = values.reshape(len(values), -1)
    sums: Array
    if 0 < columns.shape[1] <= _MAX_BINCOUNT_COLUMNS:
        sums = np.stack([np.bincount(group_index, column, n_groups) for column in columns.T], 1)
    else:
        order = _argsort_groups(group_index, n_groups)
        starts = np.flatnonzero(np.diff(group_index[order], prepend=-1))
        sums = np.zeros((n_groups, columns.shape[1]))
        sums[group_index[order[starts]]] = np.add.reduceat(columns[order], starts)
    return np.moveaxis(sums.reshape(n_groups, *values.shape[1:]), 0, axis)


def sum_outer_products(values: Array, group_index: Array, n_groups: int) -> Array:
    """Sum the outer products of (k, n, n_batch) `values` by group, as (k, k, n_groups, n_batch)."""
    if n_groups == 1:
        batches = values.transpose(2, 0, 1)
        return np.asarray((batches @ batches.mT).transpose(1, 2, 0)[:, :, None])
    return np.array(
        [[sum_by_group(left * right, group_index, n_groups) for right in values] for left in values]
    )
