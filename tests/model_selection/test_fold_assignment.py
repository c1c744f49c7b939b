"""A number of folds gives the folds of scikit-learn's StratifiedKFold."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import StratifiedKFold

from imvpy._model_selection.fold_assignment import assign_stratified_folds


@given(
    st.integers(0, 10**6), st.integers(2, 7), st.lists(st.integers(7, 40), min_size=2, max_size=5)
)
def test_folds_match_stratified_k_fold(seed, n_folds, class_counts):
    codes = np.random.default_rng(seed).permutation(
        np.repeat(2 * np.arange(len(class_counts)), class_counts)
    )
    expected = np.empty(len(codes), int)
    splitter = StratifiedKFold(n_folds, shuffle=True, random_state=seed)
    for index, (_, test) in enumerate(splitter.split(codes, codes)):
        expected[test] = index
    assert assign_stratified_folds(n_folds, codes, None, seed).tolist() == expected.tolist()
