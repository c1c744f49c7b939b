"""Cross-validation splits: scikit-learn splitters, seeds and groups."""

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from sample_data import SURVEY_FRAME
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneOut,
    RepeatedKFold,
    ShuffleSplit,
    TimeSeriesSplit,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support import get_last_row, make_converged_logistic

from imvpy import InputError, attribute, cross_compare

X, Y = reference.make_feature_data(240, 3)


@pytest.mark.parametrize(
    "cv",
    [
        KFold(2),
        RepeatedKFold(n_splits=3, n_repeats=2, random_state=0),
        TimeSeriesSplit(3),
        LeaveOneOut(),
        ShuffleSplit(1, test_size=0.4, random_state=0),
        ShuffleSplit(4, test_size=0.4, random_state=0),
    ],
    ids=str,
)
def test_out_of_fold_predictions_are_pooled_for_any_splitter(cv):
    rows, prevalence, probabilities = reference.predict_out_of_fold(
        make_converged_logistic, X[:80], Y[:80], cv.split(X[:80])
    )
    result = cross_compare({"m": make_converged_logistic()}, X[:80], Y[:80], cv=cv)
    row = get_last_row(result)
    assert row["imv"] == approx(reference.compute_imv(Y[rows], prevalence, probabilities))
    assert row["n"] == len(set(rows))
    assert row["ci_low"] < row["imv"] < row["ci_high"]
    expected = probabilities[np.argsort(rows, kind="stable")]
    assert result.predictions["m"].to_numpy() == approx(expected)


def test_unseeded_splitter_uses_random_state_without_being_modified():
    splits = KFold(4, shuffle=True, random_state=0).split(X)
    expected = reference.compute_subset_imv(make_converged_logistic, X, Y, splits, range(3))
    splitter = KFold(4, shuffle=True)
    result = cross_compare({"m": make_converged_logistic()}, X, Y, cv=splitter, random_state=0)
    assert get_last_row(result)["imv"] == approx(expected)
    assert splitter.random_state is None


def test_groups_do_not_leak_between_training_and_test_rows():
    rng = np.random.default_rng(0)
    person = np.repeat(np.arange(60), 8)
    # The features identify the person, and are otherwise unrelated to the outcome.
    features = rng.normal(size=(60, 3))[person]
    y = rng.integers(2, size=60)[person]
    models = {"m": RandomForestClassifier(30, min_samples_leaf=4)}
    assert get_last_row(cross_compare(models, features, y))["imv"] > 0.5
    for cv in (5, GroupKFold(4)):
        row = get_last_row(cross_compare(models, features, y, groups=person, cv=cv))
        assert not row["imv"] > 0.2
    with pytest.raises(InputError, match="both its training and its test rows"):
        cross_compare(models, features, y, groups=person, cv=KFold(4, shuffle=True))


def test_hold_out_rows_passes_group_column_only_to_models_that_name_it():
    cv = TimeSeriesSplit(3)
    with pytest.raises(InputError, match='hold_out="rows"'):
        cross_compare({"m": "new"}, SURVEY_FRAME, "y", groups="person", cv=cv)

    frame = SURVEY_FRAME[["new", "person", "y"]]
    y = frame["y"].to_numpy()
    options = {"groups": "person", "cv": cv, "hold_out": "rows"}
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["person"]))
    models = {
        "default": make_converged_logistic(),
        "named": make_pipeline(encoder, make_converged_logistic()),
        "formula": "person",
    }
    predictions = cross_compare(models, frame, "y", **options).predictions

    def make_one_hot_logistic():
        return make_pipeline(OneHotEncoder(handle_unknown="ignore"), make_converged_logistic())

    for name, column, make_model in (
        ("default", "new", make_converged_logistic),
        ("named", "person", make_one_hot_logistic),
    ):
        features = frame[[column]].to_numpy()
        _, _, expected = reference.predict_out_of_fold(make_model, features, y, cv.split(y))
        assert predictions[name].to_numpy() == approx(expected, abs=1e-6)
    attribution = attribute(make_converged_logistic(), frame, "y", **options)
    assert attribution.table["feature"].tolist() == ["new"]


def test_hold_out_rows_balances_each_group_across_folds():
    result = cross_compare({"m": "new"}, SURVEY_FRAME, "y", groups="person", hold_out="rows")
    counts = pd.crosstab(SURVEY_FRAME["person"], result.folds)
    assert (counts.max(axis=1) - counts.min(axis=1)).max() == 1


def test_classes_absent_from_training_rows_share_one_warning():
    y = np.append(np.arange(2, 14), Y[12:])
    with pytest.warns(UserWarning, match="absent from the training rows") as records:
        cross_compare({"m": "x"}, {"x": X[:, 0]}, y)
    (record,) = records
    assert "classes 2, 3, 4, 5, 6, 7, 8, 9 and 4 more" in str(record.message)
