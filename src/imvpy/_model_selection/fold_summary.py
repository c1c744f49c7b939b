"""The structure of a list of folds, inferred from their indices whichever splitter made them."""

from typing import Literal, NamedTuple

import numpy as np

from imvpy._model_selection.split import Fold, find_repeats
from imvpy._validation.dataset import Dataset


class FoldSummary(NamedTuple):
    scheme: Literal["k_fold", "expanding_periods", "expanding_rows", "other"]
    # In one repeat.
    n_folds: int
    n_repeats: int = 1


def summarize_folds(folds: list[Fold], data: Dataset) -> FoldSummary:
    repeats = find_repeats(folds)
    if len(set(map(len, repeats))) == 1:
        return FoldSummary("k_fold", len(repeats[0]), len(repeats))
    periods = data.metadata.periods
    # Each row's position in time. Imputed copies share their positions.
    positions = np.arange(len(data)) % (len(data) // data.metadata.n_imputations)
    if periods is not None:
        positions = periods.codes
    is_expanding = all(
        np.array_equal(np.sort(fold.train), np.flatnonzero(positions < positions[fold.test].min()))
        for fold in folds
    )
    if len(folds) == 1 or not is_expanding:
        return FoldSummary("other", len(folds))
    return FoldSummary("expanding_rows" if periods is None else "expanding_periods", len(folds))
