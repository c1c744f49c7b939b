"""The attributes and methods of `Comparison`."""

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from sample_data import FEATURE_FRAME, FEATURES, MODELS, NEW, OUTCOME, Y
from sklearn.model_selection import RepeatedKFold
from support import LoggingClassifier, make_converged_logistic, read_fit_log

from imvpy import InputError, compare, cross_compare


def test_comparison_is_immutable():
    result = compare(Y, dict.fromkeys("abcde", NEW))
    table = result.table
    table["imv"] = 0.0
    assert result.table["imv"].tolist() == approx([reference.compute_imv(Y, Y.mean(), NEW)] * 5)
    with pytest.raises(AttributeError):
        result.dropped = 1


def test_against_changes_baseline_without_refitting(tmp_path):
    models = {"m": LoggingClassifier(tmp_path), "f": "a"}
    frame = FEATURE_FRAME.drop(columns="sex")
    actual = cross_compare(models, frame, "y").against("f").table
    assert len(read_fit_log(tmp_path)) == 5
    pd.testing.assert_frame_equal(actual, cross_compare(models, frame, "y", baseline="f").table)


def test_against_requires_cross_validated_result():
    with pytest.raises(InputError, match="call it again"):
        compare(Y, MODELS).against("old")


def test_folds_and_by_fold_match_the_splitter():
    cv = RepeatedKFold(n_splits=3, n_repeats=2, random_state=0)
    splits = list(cv.split(FEATURES))
    result = cross_compare({"m": make_converged_logistic()}, FEATURES, OUTCOME, cv=cv)
    assert result.folds.index.equals(result.predictions.index)
    assert result.folds.index[result.folds == 5].tolist() == splits[4][1].tolist()
    fold_imvs = [
        reference.compute_subset_imv(make_converged_logistic, FEATURES, OUTCOME, [split], range(3))
        for split in splits
    ]
    expected = np.column_stack([range(1, 7), fold_imvs])
    assert result.by_fold[["fold", "imv"]].to_numpy() == approx(expected)
