"""Prepare a model on each imputed copy alone, so that no copy affects another's knots or levels."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np

from imvpy._core.grouped_sums import map_threads
from imvpy._model_selection.model import FitOptions, FoldResult, ModelSpec, PreparedModel
from imvpy._model_selection.split import Fold
from imvpy._types import Array
from imvpy._validation.dataset import Dataset, map_error_rows
from imvpy._validation.errors import Note

# It bounds the memory of leave-one-out, since every fold predicts all rows of all copies.
_MAX_BATCH_FOLDS = 50


class PerCopySpec(ModelSpec):
    """A model whose preparation and fits read only one imputed copy at a time."""

    @abstractmethod
    def prepare_copy(self, data: Dataset, options: FitOptions) -> PreparedModel:
        """Prepare the model on a dataset without imputations."""

    def prepare(self, data: Dataset, options: FitOptions) -> PreparedModel:
        n_copies = data.metadata.n_imputations
        if n_copies == 1:
            return self.prepare_copy(data, options)
        data = replace(data, metadata=replace(data.metadata, imputations=None))
        spec = self.expect_subsets(data, options)
        copies = []
        models = []
        for rows in np.arange(len(data)).reshape(n_copies, -1):
            copies.append(data.take(rows))
            with map_error_rows(rows):
                models.append(spec.prepare_copy(copies[-1], options))
        return PerCopyModel(copies, models)


class PerCopyModel(PreparedModel):
    """One of `models` for each of `copies`. Its methods take indices into the stacked copies."""

    def __init__(self, copies: list[Dataset], models: list[PreparedModel]) -> None:
        self.name = models[0].name
        self.feature_groups = models[0].feature_groups
        self.batch_size = models[0].batch_size
        self.is_thread_safe = all(model.is_thread_safe for model in models)
        self._copies = copies
        self._models = models

    def fit_predict(self, data: Dataset, fold: Fold, subsets: Array, rows: Array) -> FoldResult:
        """Fit one copy, which must hold all the rows of `fold` and `rows`."""
        n_rows = len(self._copies[0])
        index = int(fold.test[0]) // n_rows
        start = index * n_rows
        copy_fold = Fold(fold.test - start, n_rows, fold.train - start)
        model = self._models[index]
        return model.fit_predict(self._copies[index], copy_fold, subsets, rows - start)

    def fit_folds(self, data: Dataset, folds: Sequence[Fold]) -> Iterator[Array | None]:
        for batch in batched(self._restrict_folds(folds), _MAX_BATCH_FOLDS, strict=False):
            by_copy = list(map_threads(partial(self._fit_copy, batch), range(len(self._copies))))
            for fits in zip(*by_copy, strict=True):
                fitted = [fit for fit in fits if fit is not None]
                yield np.concatenate(fitted) if len(fitted) == len(fits) else None

    def _fit_copy(self, folds: Sequence[Fold], index: int) -> list[Array | None]:
        return list(self._models[index].fit_folds(self._copies[index], folds))

    def _restrict_folds(self, folds: Sequence[Fold]) -> list[Fold]:
        """Return the folds of one copy, which are those of every copy."""
        return [_restrict_to_leading_rows(fold, len(self._copies[0])) for fold in folds]

    def get_notes(self, data: Dataset, folds: list[Fold], fits: list[FoldResult]) -> list[Note]:
        """Return, for each code, the notes of the first copy that has any."""
        copy_folds = self._restrict_folds(folds)
        notes: list[Note] = []
        for model, copy in zip(self._models, self._copies, strict=True):
            codes = {note.code for note in notes}
            copy_notes = model.get_notes(copy, copy_folds, fits)
            notes += [note for note in copy_notes if note.code not in codes]
        return notes

    def has_user_code(self) -> bool:
        return self._models[0].has_user_code()

    def get_model_cache_key(self) -> object:
        return [model.get_model_cache_key() for model in self._models]

    def get_subset_cache_key(self, data: Dataset, subsets: Array) -> object:
        return self._models[0].get_subset_cache_key(self._copies[0], subsets)


def _restrict_to_leading_rows(fold: Fold, n_rows: int) -> Fold:
    train = fold.explicit_train
    if train is not None:
        train = train[train < n_rows]
    return Fold(fold.test[fold.test < n_rows], n_rows, train)
