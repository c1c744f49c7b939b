"""Split rows into cross-validation folds."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from threading import get_ident
from typing import NamedTuple

import numpy as np
lazy from numpy.random import RandomState
lazy from sklearn.model_selection import GroupKFold, TimeSeriesSplit
lazy from sklearn.utils import check_random_state
lazy from sklearn.utils.metadata_routing import MetadataRequest

from imvpy._core.contrasts import Contrast
from imvpy._core.entropy import warn_caller
from imvpy._core.grouped_sums import list_group_rows
from imvpy._model_selection.count_split import assign_counts_to_folds
from imvpy._model_selection.fold_assignment import (
    assign_folds_within_groups,
    assign_stratified_folds,
)
from imvpy._model_selection.introspection import (
    CrossValidator,
    is_from_library,
    is_splitter,
    set_missing_seeds,
)
from imvpy._types import Array, ArrayLike, Label, Seed
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import InputError, format_list, format_value
from imvpy._validation.labels import Factor, factorize_labels, make_label_index
from imvpy._validation.parameters import check_count

# The training and test indices of one fold, as a splitter yields them.
type IndexPair = tuple[Array, Array]


@dataclass(frozen=True)
class Fold:
    """The test and training row indices of one fold, of a dataset with `n_rows` rows."""

    test: Array
    n_rows: int
    # None means the complement of `test`, which keeps the memory of leave-one-out linear.
    explicit_train: Array | None = None

    @property
    def train(self) -> Array:
        if self.explicit_train is not None:
            return self.explicit_train
        is_train = np.ones(self.n_rows, bool)
        is_train[self.test] = False
        return np.flatnonzero(is_train)

    def count_training_rows(self) -> Array:
        """Return how often each row occurs in `train`, as floats. A bootstrap repeats rows."""
        if self.explicit_train is not None:
            return np.bincount(self.explicit_train, minlength=self.n_rows).astype(np.float64)
        counts = np.ones(self.n_rows)
        counts[self.test] = 0
        return counts


class RepeatedFolds(NamedTuple):
    """A request for repeated k-fold cross-validation, with a new shuffle for each repeat."""

    n_folds: int
    n_repeats: int


@dataclass
class StratifiedGroupSplitter:
    """A splitter for an estimator's inner folds, which assigns groups as the outer folds do."""

    n_splits: int
    random_state: Seed

    def get_n_splits(self, *args: object, **kwargs: object) -> int:
        return self.n_splits

    def split(self, X: object, y: ArrayLike, groups: ArrayLike) -> Iterator[IndexPair]:
        class_codes = factorize_labels(y, "y").sort_categories().codes
        row_folds = assign_stratified_folds(
            self.n_splits, class_codes, factorize_labels(groups, "groups"), self.random_state
        )
        for fold_index in range(self.n_splits):
            is_test = row_folds == fold_index
            yield np.flatnonzero(~is_test), np.flatnonzero(is_test)

    def get_metadata_routing(self) -> MetadataRequest:
        return GroupKFold().get_metadata_routing()


def make_folds(
    cv: object, data: Dataset, random_state: Seed, row_keys: Array | None = None
) -> tuple[Dataset, list[Fold]]:
    """Return the folds of a fold count, `RepeatedFolds`, a splitter, or (train, test) pairs.

    They index the returned dataset, in which a row of counts may be divided among the folds.
    With `row_keys`, which order the rows within each group, a fold count ignores the rows' order.
    """
    if random_state is not None and not isinstance(random_state, RandomState):
        check_count(random_state, "random_state", 0)
    if isinstance(cv, Integral) and not isinstance(cv, bool):
        cv = RepeatedFolds(int(cv), n_repeats=1)
    if isinstance(cv, RepeatedFolds):
        cv = RepeatedFolds(
            check_count(cv.n_folds, "cv", 2), check_count(cv.n_repeats, "repeats", 1)
        )
    if data.metadata.imputations is not None:
        folds = _make_folds_of_copies(cv, data, random_state)
    elif (
        data.metadata.frequencies is not None
        and isinstance(cv, RepeatedFolds)
        and not _keeps_rows_whole(data)
    ):
        data, by_repeat = assign_counts_to_folds(data, *cv, random_state)
        folds = [fold for row_folds in by_repeat for fold in _list_folds(row_folds)]
    else:
        folds = _make_folds_of_rows(cv, data, random_state, row_keys)
    _check_training_classes(data, folds)
    return data, folds


def _holds_out_groups(data: Dataset) -> bool:
    return data.groups is not None and data.hold_out == "groups"


def _keeps_rows_whole(data: Dataset) -> bool:
    """Return whether folds hold out groups or periods, which a row's observations all share."""
    return _holds_out_groups(data) or data.metadata.periods is not None


def _make_folds_of_rows(
    cv: object, data: Dataset, random_state: Seed, row_keys: Array | None = None
) -> list[Fold]:
    periods = data.metadata.periods
    if isinstance(cv, RepeatedFolds):
        if periods is not None:
            return _make_expanding_windows(cv, periods)
        return _make_repeated_folds(cv, data, random_state, row_keys)
    folds = _read_index_pairs(_get_index_pairs(cv, data, random_state), len(data))
    if data.groups is not None and _holds_out_groups(data):
        _check_groups_disjoint(folds, data.groups)
    elif data.metadata.frequencies is not None:
        _check_periods_disjoint(folds, periods)
    return folds


def _check_periods_disjoint(folds: Sequence[Fold], periods: Factor | None) -> None:
    """Raise unless the folds of a table of counts hold out whole periods."""
    if periods is None or any(len(_find_shared_codes(fold, periods)) for fold in folds):
        raise InputError(
            "cv",
            "these splits would hold out a row of counts whole, and so leave its outcome out of "
            "the training rows. Pass a number of folds, which divides each count.",
        )


def _make_folds_of_copies(cv: object, data: Dataset, random_state: Seed) -> list[Fold]:
    """Split the first imputed copy, and hold out the same observations in every copy."""
    copy_rows = np.arange(len(data)).reshape(data.metadata.n_imputations, -1)
    folds = []
    for fold in _make_folds_of_rows(cv, data.take(copy_rows[0]), random_state):
        train = None if fold.explicit_train is None else copy_rows[:, fold.explicit_train].ravel()
        folds.append(Fold(copy_rows[:, fold.test].ravel(), len(data), train))
    return folds


def _make_expanding_windows(cv: RepeatedFolds, periods: Factor) -> list[Fold]:
    """Hold out consecutive ranges of whole periods, and train on all earlier ones."""
    if cv.n_repeats > 1:
        raise InputError("repeats", "folds over time are not random, so they cannot be repeated.")
    n_periods = len(periods.categories)
    if n_periods <= cv.n_folds:
        raise InputError(
            "cv",
            f"{cv.n_folds} folds over time need at least {cv.n_folds + 1} periods, and there are "
            f"{n_periods}. Use fewer folds.",
        )
    order = np.argsort(periods.codes, kind="stable")
    starts = np.append(0, np.bincount(periods.codes).cumsum())
    folds = []
    for _, test in TimeSeriesSplit(cv.n_folds).split(np.arange(n_periods)):
        start = starts[test[0]]
        folds.append(Fold(order[start : starts[test[-1] + 1]], len(order), order[:start]))
    return folds


def uses_groups(splitter: CrossValidator) -> bool:
    """Return whether to pass `groups` to a splitter. scikit-learn's warn if they ignore it."""
    if not is_from_library(splitter, "sklearn"):
        return True
    return bool(splitter.get_metadata_routing().consumes("split", ["groups"]))


def mark_untrained_contrasts(data: Dataset, folds: Sequence[Fold], contrast: Contrast) -> Array:
    """Return a (n_folds, n_contrasts) mask of training sets with no events or no non-events."""
    event_totals, non_event_totals = contrast.split_totals(sum_training_weights(data, folds))
    is_untrained: Array = (event_totals == 0) | (non_event_totals == 0)
    return is_untrained


def find_repeats(folds: Sequence[Fold]) -> list[range]:
    """Return the fold indices of each repeat: consecutive folds that partition the rows.

    The result is empty unless all folds form such repeats and train on all their other rows.
    """
    n_rows = folds[0].n_rows
    repeats = []
    start = 0
    is_tested = np.zeros(n_rows, bool)
    n_tested = 0
    for stop, fold in enumerate(folds, 1):
        if fold.explicit_train is not None and len(fold.explicit_train) + len(fold.test) != n_rows:
            return []
        if is_tested[fold.test].any():
            return []
        is_tested[fold.test] = True
        n_tested += len(fold.test)
        if n_tested == n_rows:
            repeats.append(range(start, stop))
            start = stop
            is_tested[:] = False
            n_tested = 0
    if start < len(folds):
        return []
    return repeats


@lru_cache
def _get_thread_generator(thread_id: int) -> RandomState:
    """Return a generator to reseed, since making one takes as long as splitting 2,000 rows."""
    return RandomState()


def _make_repeated_folds(
    cv: RepeatedFolds, data: Dataset, random_state: Seed, row_keys: Array | None
) -> list[Fold]:
    if isinstance(random_state, Integral):
        rng = _get_thread_generator(get_ident())
        rng.seed(random_state)
    else:
        rng = check_random_state(random_state)
    folds: list[Fold] = []
    for _ in range(cv.n_repeats):
        if data.groups is not None and data.hold_out == "rows":
            row_folds = assign_folds_within_groups(cv.n_folds, data.groups, rng, row_keys)
        else:
            row_folds = assign_stratified_folds(
                cv.n_folds, data.codes, data.groups, rng, data.metadata.frequencies
            )
        folds += _list_folds(row_folds)
    return folds


def _list_folds(row_folds: Array) -> list[Fold]:
    """Convert (n_rows,) fold indices to folds."""
    return [Fold(test, len(row_folds)) for test in list_group_rows(row_folds)]


def _get_index_pairs(cv: object, data: Dataset, random_state: Seed) -> Iterable[IndexPair]:
    """Return the unvalidated (train, test) pairs of a splitter or an iterable."""
    if is_splitter(cv):
        splitter = copy(cv)
        set_missing_seeds(splitter, random_state)
        split_params = {}
        if data.groups is not None and uses_groups(splitter):
            split_params["groups"] = data.groups.codes
        pairs: Iterable[IndexPair] = splitter.split(data.features.table, data.codes, **split_params)
        return pairs
    if isinstance(cv, str | type) or not isinstance(cv, Iterable):
        raise InputError(
            "cv", f"expected a number of folds or a scikit-learn splitter, got {format_value(cv)}."
        )
    if data.metadata.frequencies is not None and data.kept_rows is not None:
        raise InputError("cv", "row indices do not apply to counts. Pass a number of folds.")
    if data.n_dropped:
        raise InputError(
            "cv",
            "its row indices are invalid after incomplete rows are dropped. Drop those rows "
            "before computing the indices.",
        )
    return cv


def _read_index_pairs(pairs: Iterable[IndexPair], n_rows: int) -> list[Fold]:
    """Validate (train, test) pairs of indices or boolean masks, and convert them to folds."""
    all_rows = np.arange(n_rows)
    folds = []
    try:
        for fold_number, (train, test) in enumerate(pairs, 1):
            if not (len(train) and len(test)):
                raise ValueError(f"fold {fold_number} has no training rows or no test rows.")
            train_rows = all_rows[np.asarray(train)]
            test_rows = all_rows[np.asarray(test)]
            if np.bincount(train_rows, minlength=n_rows)[test_rows].any():
                raise ValueError(f"the training and test rows of fold {fold_number} overlap.")
            fold = Fold(test_rows, n_rows)
            if not np.array_equal(train_rows, fold.train):
                fold = Fold(test_rows, n_rows, explicit_train=train_rows)
            folds.append(fold)
    except (IndexError, TypeError, ValueError) as error:
        reason = str(error).rstrip(".")
        raise InputError(
            "cv", f"it is invalid for these {n_rows:,} rows: {reason}. Choose other folds."
        ) from error
    if not folds:
        raise InputError("cv", "it yielded no folds. Pass a splitter, not an exhausted generator.")
    return folds


def _find_shared_codes(fold: Fold, factor: Factor) -> Array:
    """Return the codes of those test rows whose label also occurs in the training rows."""
    test_codes = factor.codes[fold.test]
    return np.asarray(test_codes[np.isin(test_codes, factor.codes[fold.train])])


def _check_groups_disjoint(folds: Sequence[Fold], groups: Factor) -> None:
    """Raise if a group occurs in both the training and the test rows of a fold."""
    for fold_number, fold in enumerate(folds, 1):
        shared_codes = _find_shared_codes(fold, groups)
        if len(shared_codes):
            group = format_value(groups.categories[shared_codes[0]])
            raise InputError(
                "cv",
                f"fold {fold_number} has the group {group} in both its training and its test rows.",
                remedy="To predict new groups, pass a number of folds or a splitter such as "
                "GroupKFold. To predict further rows of known groups, as in a forecast, use "
                "{hold_out}.",
            )


def sum_training_weights(data: Dataset, folds: Sequence[Fold]) -> Array:
    """Return each class's total weight in the training rows, as (n_folds, n_classes)."""
    if data.weights is not None or any(fold.explicit_train is not None for fold in folds):
        return np.array([data.sum_class_weights(fold.train) for fold in folds])
    # Counts can be subtracted exactly, and the test rows are fewer.
    test_counts = np.array([data.sum_class_weights(fold.test) for fold in folds])
    return np.asarray(data.sum_class_weights(slice(None)) - test_counts)


def _check_training_classes(data: Dataset, folds: Sequence[Fold]) -> None:
    """Raise if a fold trains on fewer than two classes, and warn if it lacks an observed class."""
    class_totals = sum_training_weights(data, folds)
    if class_totals.all():
        return
    classes = make_label_index(data.target.classes)
    for fold_number, fold_totals in enumerate(class_totals, 1):
        if np.count_nonzero(fold_totals) < 2:
            raise InputError(
                "cv",
                f"fold {fold_number} trains on one class at most "
                f"({format_list(classes[fold_totals > 0])}), so no model can be fitted. Each class "
                "needs rows with positive weight in several folds.",
            )
    is_observed = np.bincount(data.codes, minlength=len(classes)) > 0
    # (n_folds, n_classes)
    is_absent = (class_totals == 0) & is_observed
    if is_absent.any():
        fold_numbers = np.flatnonzero(is_absent.any(axis=1)) + 1
        _warn_absent_classes(classes[is_absent.any(axis=0)].tolist(), fold_numbers.tolist())


def _warn_absent_classes(absent_classes: Sequence[Label], fold_numbers: Sequence[int]) -> None:
    subject = f"The class {format_list(absent_classes)}"
    location = f"fold {format_list(fold_numbers)}"
    if len(absent_classes) > 1:
        subject = f"Each of the classes {format_list(absent_classes)}"
        location = f"at least one of the folds {format_list(fold_numbers)}"
    warn_caller(
        f"{subject} is absent from the training rows of {location}, so its contrasts there are "
        "NaN. Merge it with another class or drop it."
    )
