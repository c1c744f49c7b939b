"""Divide the observations that rows of counts stand for among cross-validation folds."""

import numpy as np
lazy from sklearn.utils import check_random_state

from imvpy._core.grouped_sums import list_group_rows
from imvpy._types import Array, Seed
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import InputError, check_limit

# Each repeat divides the rows further, until every observation has its own.
_MAX_REPEATED_ROWS = 2_000_000


def assign_counts_to_folds(
    data: Dataset, n_folds: int, n_repeats: int, random_state: Seed
) -> tuple[Dataset, Array]:
    """Return `data` with a row for each part of a count, and the (n_repeats, n_rows) fold indices.

    The folds are distributed as those of the expanded rows would be.
    """
    rng = np.random.default_rng(check_random_state(random_state).randint(2**31))
    by_repeat = np.empty((0, len(data)), np.intp)
    for repeat in range(n_repeats):
        assert data.metadata.frequencies is not None
        counts = data.metadata.frequencies.astype(np.int64)
        if counts.sum() < n_folds:
            problem = f"{n_folds} folds need at least {n_folds} observations. Use fewer folds."
            raise InputError("cv", problem)
        if repeat:
            n_rows = int(np.minimum(counts, n_folds).sum())
            remedy = "Use fewer repeats. With counts this large, the folds barely matter."
            check_limit("repeats", n_rows, _MAX_REPEATED_ROWS, "parts of counts", remedy)
        # As for single rows, a group's observations are not stratified by class.
        strata = data.codes if data.groups is None else data.groups.codes
        fold_counts = _draw_fold_counts(counts, strata, n_folds, rng)
        data, row_folds = data.split_counts(fold_counts)
        by_repeat = np.vstack([by_repeat[:, np.nonzero(fold_counts)[0]], row_folds])
    return data, by_repeat


def _draw_fold_counts(
    counts: Array, strata: Array, n_folds: int, rng: np.random.Generator
) -> Array:
    """Return (n_rows, n_folds) counts that divide each stratum's observations evenly, at random.

    NumPy's hypergeometric samplers stop at 1e9 observations. Assigning each observation
    independently and then moving a random surplus has the same distribution, by symmetry, in
    time of the order of the square root of the count.
    """
    fold_counts = rng.multinomial(counts, np.full(n_folds, 1 / n_folds))
    n_assigned = 0
    for rows in list_group_rows(strata):
        size, remainder = divmod(int(counts[rows].sum()), n_folds)
        # The strata's remainders go to consecutive folds, which keeps those equally large.
        sizes = size + ((np.arange(n_folds) - n_assigned) % n_folds < remainder)
        n_assigned += remainder
        fold_counts[rows] = _move_surplus(fold_counts[rows], sizes, rng)
    return np.asarray(fold_counts)


def _move_surplus(fold_counts: Array, sizes: Array, rng: np.random.Generator) -> Array:
    """Move random observations between the columns of `fold_counts` until they sum to `sizes`."""
    surplus = fold_counts.sum(0) - sizes
    moved_rows = [np.empty(0, np.intp)]
    for fold in np.flatnonzero(surplus > 0):
        boundaries = fold_counts[:, fold].cumsum()
        observations = rng.choice(boundaries[-1], surplus[fold], replace=False)
        moved_rows.append(np.searchsorted(boundaries, observations, side="right"))
        np.subtract.at(fold_counts[:, fold], moved_rows[-1], 1)
    new_folds = np.repeat(np.arange(len(sizes)), (-surplus).clip(0))
    np.add.at(fold_counts, (rng.permutation(np.concatenate(moved_rows)), new_folds), 1)
    return fold_counts
