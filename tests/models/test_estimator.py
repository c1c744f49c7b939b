"""Cross-validation of users' estimators agrees with scikit-learn's."""

from functools import partial

import numpy as np
import pytest
import reference
import scipy.sparse
from estimator_cases import (
    ESTIMATOR_FACTORIES,
    FOLDS,
    FRAME,
    TEXT_LABELS,
    WEIGHTS,
    UnclonableClassifier,
    X,
    Y,
    make_catboost,
    make_tree,
    make_xgboost,
    predict_with_imvpy,
    predict_with_sklearn,
)
from pytest import approx
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import pairwise_distances
from sklearn.model_selection import KFold
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from support import make_converged_logistic, make_logistic

from imvpy import BinaryIMV, InputError, MulticlassIMV, attribute, cross_compare

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")


@pytest.mark.parametrize("make_estimator", ESTIMATOR_FACTORIES.values(), ids=ESTIMATOR_FACTORIES)
def test_out_of_fold_probabilities_match_cross_val_predict(make_estimator):
    expected = predict_with_sklearn(make_estimator())
    for model, y in (
        (make_estimator(), Y),
        (make_estimator(), TEXT_LABELS),
        (lambda: make_estimator(), Y + 1),
    ):
        assert predict_with_imvpy(model, y=y) == approx(expected, abs=1e-7)


@pytest.mark.parametrize("make_estimator", ESTIMATOR_FACTORIES.values(), ids=ESTIMATOR_FACTORIES)
def test_shapley_values_match_reference_subset_fits(make_estimator):
    expected = reference.compute_shapley(
        partial(reference.compute_subset_imv, make_estimator, X, Y, FOLDS), 2
    )
    result = attribute(make_estimator(), X[:, :2], TEXT_LABELS, cv=FOLDS)
    table = result.table.sort_values("feature")
    assert table["imv"].tolist() == approx(expected, abs=1e-6)


def test_text_labels_work_with_class_weight_and_xgboost():
    model = make_converged_logistic(class_weight={"yes": 3})
    assert predict_with_imvpy(model, y=TEXT_LABELS) == approx(
        predict_with_sklearn(make_converged_logistic(class_weight={1: 3}))
    )
    expected = [
        reference.compute_subset_imv(make_xgboost, X, Y, [fold], range(3))
        for fold in KFold(3, shuffle=True, random_state=0).split(X)
    ]
    data = FRAME.assign(y=TEXT_LABELS)
    scores = BinaryIMV(data, "y", None, make_xgboost, n_splits=3, random_seed=0).run_evaluation()
    assert scores["a", "b", "c"][1] == approx(expected, abs=1e-6)
    fold_scores, _ = MulticlassIMV(data, "y", make_xgboost, 3, random_state=0).k_fold_one_vs_all()
    assert [class_scores[1] for class_scores in fold_scores] == approx(expected, abs=1e-6)


@pytest.mark.parametrize("make_classifier", [make_catboost, UnclonableClassifier])
def test_unclonable_estimator_matches_manual_cross_validation(make_classifier):
    frame = FRAME.assign(a=np.where(X[:, 0] > 0, "hi", "lo"))

    def make_estimator(columns=("a",)):
        return make_classifier(cat_features=[column for column in columns if column == "a"])

    with pytest.raises(RuntimeError, match="Cannot clone"):
        clone(make_estimator())
    expected = np.empty(240)
    for train, test in FOLDS:
        fitted = make_estimator().fit(frame.iloc[train], Y[train])
        expected[test] = fitted.predict_proba(frame.iloc[test])[:, 1]
    assert predict_with_imvpy(make_estimator, frame) == approx(expected)
    assert predict_with_imvpy(make_estimator(), frame) == approx(expected)
    assert attribute(lambda columns: make_estimator(columns), frame, Y, cv=FOLDS).total == approx(
        cross_compare({"m": make_estimator}, frame, Y, cv=FOLDS).table["imv"].item()
    )


def test_undefined_annotations_are_not_evaluated():
    class AnnotatedBayes(GaussianNB):
        def fit(self, X: UndefinedTable, y, sample_weight=None):  # noqa: F821
            return super().fit(X, y, sample_weight)

    def create_model() -> UndefinedModel:  # noqa: F821
        return AnnotatedBayes()

    expected = predict_with_sklearn(GaussianNB(), sample_weight=WEIGHTS)
    assert predict_with_imvpy(create_model, sample_weight=WEIGHTS) == approx(expected)


def test_precomputed_distances_match_cross_val_predict():
    neighbours = KNeighborsClassifier(25, metric="precomputed")
    distances = pairwise_distances(X)
    assert predict_with_imvpy(neighbours, distances) == approx(
        predict_with_sklearn(neighbours, distances)
    )
    with pytest.raises(ValueError, match="precomputed"):
        attribute(neighbours, distances, Y, features=[0, 1])


def test_ragged_token_lists_match_cross_val_predict():
    tokens = [["up"] * int(x > 0) + ["down"] * int(z > 0) + ["end"] for x, z, _ in X]
    model = make_pipeline(CountVectorizer(analyzer=list), MultinomialNB())
    assert predict_with_imvpy(model, tokens) == approx(predict_with_sklearn(model, tokens))


def test_frozen_estimator_is_rejected_or_noted():
    frozen = FrozenEstimator(make_tree().fit(FRAME, Y))
    for call in (
        lambda: predict_with_imvpy(frozen),
        lambda: predict_with_imvpy(lambda: make_pipeline(frozen)),
        lambda: attribute(frozen, FRAME, Y),
        lambda: MulticlassIMV(FRAME.assign(y=Y), "y", frozen).k_fold_one_vs_all(),
    ):
        with pytest.raises(InputError, match=r"frozen.*compare\(\)"):
            call()
    notes = cross_compare({"m": CalibratedClassifierCV(frozen)}, FRAME, Y).notes
    assert any("holds a frozen estimator" in note for note in notes)


@pytest.mark.filterwarnings("ignore::imvpy.BelowChanceLikelihoodWarning")
def test_attribute_reports_cross_compare_overconfidence_note():
    model = make_tree(min_samples_leaf=20, criterion="entropy")
    expected = cross_compare({"DecisionTreeClassifier": model}, X, Y).notes
    (overconfidence_note,) = [note for note in expected if "certain and wrong" in note]
    assert overconfidence_note in attribute(model, X, Y).notes


def test_fast_path_reports_difference_from_unconverged_estimator():
    unscaled = FRAME * [1, 1000, 1]
    model = make_logistic(solver="saga")
    assert "fully converged" in attribute(model, unscaled, Y).notes[0]
    with pytest.warns(UserWarning, match="fully converged"):
        BinaryIMV(unscaled.assign(y=Y), "y", None, model).run_evaluation()
    assert attribute(LogisticRegression(), FRAME, Y).notes == []
    with pytest.raises(ValueError, match="nonsense"):
        attribute(LogisticRegression(solver="nonsense"), FRAME, Y)


def test_incomplete_rows_of_sparse_array_are_dropped():
    incomplete = np.vstack([X, [np.nan, 0, 0]])
    matrix = scipy.sparse.csr_array(incomplete)
    actual = attribute(make_converged_logistic(), matrix, [*Y, 0], missing="drop").total
    assert actual == approx(attribute(make_converged_logistic(), X, Y).total, abs=1e-6)
