"""Assign rows to shuffled folds: stratified by class, by whole groups, or within groups."""

import math
from operator import itemgetter

import numpy as np
lazy from numpy.random import RandomState
lazy from sklearn.utils import check_random_state

from imvpy._core.grouped_sums import apply_weights, list_group_rows
from imvpy._types import Array, Seed
from imvpy._validation.errors import InputError
from imvpy._validation.labels import Factor


def assign_stratified_folds(
    n_folds: int,
    class_codes: Array,
    groups: Factor | None,
    random_state: Seed,
    frequencies: Array | None = None,
) -> Array:
    """Return (n_rows,) fold indices: shuffled, stratified by class, and constant within groups."""
    n_rows = len(class_codes)
    if groups is not None:
        n_groups = len(groups.categories)
        _check_fold_count(n_folds, n_groups, "groups")
        group_codes = groups.sort_categories().codes
        rng = check_random_state(random_state)
        # Each block of n_folds consecutive groups gets a random permutation of the folds.
        # scikit-learn's StratifiedGroupKFold would take longer than the fits.
        order = _sort_by_rarest_class(class_codes, group_codes, n_groups, rng, frequencies)
        permutations = _draw_fold_permutations(n_folds, n_groups, rng)
        group_folds = np.empty(n_groups, np.intp)
        group_folds[order] = permutations.ravel()[:n_groups]
        return group_folds[group_codes]

    _check_fold_count(n_folds, n_rows, "rows")
    row_folds = np.empty(n_rows, np.intp)
    rng = check_random_state(random_state)
    class_rows = list_group_rows(class_codes)
    if min(map(len, class_rows)) >= n_folds:
        # These are the folds of StratifiedKFold, whose input checks take longer than small fits.
        start = 0
        for rows in sorted(class_rows, key=itemgetter(0)):
            class_folds = np.sort(np.arange(start, start + len(rows)) % n_folds)
            row_folds[rows] = rng.permutation(class_folds)
            start += len(rows)
        return row_folds

    # A class has fewer rows than there are folds. Cycling through one permutation of the folds
    # puts each of its rows in a different fold.
    order = _sort_by_rarest_class(class_codes, np.arange(n_rows), n_rows, rng)
    permutation = _draw_fold_permutations(n_folds, n_rows, rng)[0]
    row_folds[order] = permutation[np.arange(n_rows) % n_folds]
    return row_folds


def _sort_by_rarest_class(
    class_codes: Array,
    unit_codes: Array,
    n_units: int,
    rng: RandomState,
    frequencies: Array | None = None,
) -> Array:
    """Order units (groups or rows) by their rarest class, its count in them, and their size.

    `class_codes` and `unit_codes` have shape (n_rows,), and the result (n_units,). Ties are
    broken at random.
    """
    n_rows = len(class_codes)
    class_counts = np.bincount(class_codes, frequencies)
    n_classes = len(class_counts)
    # Equally frequent classes are ranked by first occurrence, which does not depend on their labels.
    first_rows = np.full(n_classes, n_rows)
    np.minimum.at(first_rows, class_codes, np.arange(n_rows))
    class_ranks = np.argsort(np.lexsort((first_rows, class_counts)))
    row_ranks = class_ranks[class_codes]

    rarest_ranks = np.full(n_units, n_classes)
    np.minimum.at(rarest_ranks, unit_codes, row_ranks)
    is_rarest = row_ranks == rarest_ranks[unit_codes]
    rarest_counts = np.bincount(unit_codes, apply_weights(frequencies, is_rarest))
    unit_sizes = np.bincount(unit_codes, frequencies)
    return np.lexsort((rng.random_sample(n_units), -unit_sizes, -rarest_counts, rarest_ranks))


def _draw_fold_permutations(n_folds: int, n_units: int, rng: RandomState) -> Array:
    """Return a permutation of the folds for each block of `n_folds` units, as (n_blocks, n_folds)."""
    n_blocks = math.ceil(n_units / n_folds)
    return rng.random_sample((n_blocks, n_folds)).argsort(axis=1)


def assign_folds_within_groups(
    n_folds: int, groups: Factor, rng: RandomState, row_keys: Array | None
) -> Array:
    """Return (n_rows,) fold indices that distribute each group's rows evenly over the folds.

    The folds are not stratified, because that would leak a row's outcome to the rest of its group.
    """
    n_rows = len(groups)
    _check_fold_count(n_folds, n_rows, "rows")
    group_ranks = rng.permutation(len(groups.categories))
    tie_breakers = rng.random_sample(n_rows)
    if row_keys is not None:
        keys = groups.codes.astype(np.int64) * (int(row_keys.max()) + 1) + row_keys
        tie_breakers[np.argsort(keys, kind="stable")] = tie_breakers.copy()
    order = np.argsort(group_ranks[groups.codes] + tie_breakers)
    row_folds = np.empty(n_rows, np.intp)
    row_folds[order] = np.arange(n_rows) % n_folds
    return row_folds


def _check_fold_count(n_folds: int, n_units: int, unit_name: str) -> None:
    if n_units < n_folds:
        raise InputError(
            "cv",
            f"{n_folds} folds need at least {n_folds} {unit_name}, and there are {n_units}. "
            "Use fewer folds.",
        )
