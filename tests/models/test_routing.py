"""Weights and groups reach every component of an estimator that can use them."""

import numpy as np
import pytest
import sklearn
from estimator_cases import (
    ESTIMATOR_FACTORIES,
    GROUPS,
    TEXT_LABELS,
    TREE_GRID,
    WEIGHTED_FACTORIES,
    WEIGHTS,
    X,
    Y,
    make_tree,
    predict_with_imvpy,
    predict_with_sklearn,
)
from pytest import approx
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import (
    StackingClassifier,
)
from sklearn.feature_selection import RFECV
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from imvpy import InputError, cross_compare

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")


@pytest.mark.parametrize("make_estimator", WEIGHTED_FACTORIES.values(), ids=WEIGHTED_FACTORIES)
def test_weighted_probabilities_match_cross_val_predict(make_estimator):
    expected = predict_with_sklearn(make_estimator(), sample_weight=WEIGHTS)
    for model in (make_estimator(), make_pipeline(make_estimator())):
        assert predict_with_imvpy(model, y=TEXT_LABELS, sample_weight=WEIGHTS) == approx(
            expected, abs=1e-7
        )


def make_weight_requesting_pipeline():
    """Make a pipeline whose last step requests weights. Metadata routing must be enabled."""
    classifier = (
        make_tree().set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
    )
    return make_pipeline(StandardScaler().set_fit_request(sample_weight=False), classifier)


def make_weighted_scorer():
    return get_scorer("neg_log_loss").set_score_request(sample_weight=True)


def make_calibrated(inner):
    model = CalibratedClassifierCV(inner, cv=GroupKFold(2))
    routing_enabled = sklearn.get_config()["enable_metadata_routing"]
    if routing_enabled:
        model.set_fit_request(sample_weight=True)
    return model


META_ESTIMATOR_FACTORIES = {
    "calibrated": lambda inner, _: make_calibrated(inner),
    "search": lambda inner, scorer: GridSearchCV(
        inner, TREE_GRID, cv=GroupKFold(3), scoring=scorer
    ),
    "default score": lambda inner, _: GridSearchCV(inner, TREE_GRID, cv=GroupKFold(3)),
    "search of calibrated": lambda inner, scorer: GridSearchCV(
        make_calibrated(inner),
        {"method": ["sigmoid", "isotonic"]},
        cv=GroupKFold(2),
        scoring=scorer,
    ),
}


@pytest.mark.parametrize("enable_routing", [False, True])
@pytest.mark.parametrize(
    "wrap_estimator", META_ESTIMATOR_FACTORIES.values(), ids=META_ESTIMATOR_FACTORIES
)
def test_weights_and_groups_are_routed_to_nested_estimators(wrap_estimator, enable_routing):
    fit_params = {"sample_weight": WEIGHTS, "groups": GROUPS}
    with sklearn.config_context(enable_metadata_routing=True):
        expected = predict_with_sklearn(
            wrap_estimator(make_weight_requesting_pipeline(), make_weighted_scorer()), **fit_params
        )
    model = wrap_estimator(make_pipeline(StandardScaler(), make_tree()), "neg_log_loss")
    original_repr = repr(model)
    with sklearn.config_context(enable_metadata_routing=enable_routing):
        assert predict_with_imvpy(model, **fit_params) == approx(expected)
    assert repr(model) == original_repr


class GroupLeakageDetector(ClassifierMixin, BaseEstimator):
    """Fails if it predicts for a group of its training rows. Column 0 of X holds the group."""

    def fit(self, X, y, sample_weight=None):
        self.training_groups_ = set(X[:, 0])
        self.classes_ = np.unique(y)
        self.coef_ = np.append(9, np.ones(X.shape[1] - 1))
        return self

    def predict_proba(self, X):
        leaked_groups = self.training_groups_ & set(X[:, 0])
        # The outer loop also predicts every row at once, for the interval.
        assert not leaked_groups or len(X) == len(Y)
        return np.full((len(X), 2), 0.5)

    def predict(self, X):
        return self.classes_[self.predict_proba(X).argmax(1)]


def make_detector_search(**options):
    return GridSearchCV(GroupLeakageDetector(), {}, **{"cv": 3, "error_score": "raise"} | options)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize(
    "model",
    [
        make_detector_search(),
        make_pipeline(None, make_detector_search(cv=None)),
        CalibratedClassifierCV(GroupLeakageDetector()),
        StackingClassifier(
            [("w", GroupLeakageDetector()), ("s", make_detector_search(cv=2))], cv=3
        ),
        make_pipeline(RFECV(GroupLeakageDetector(), cv=2), GroupLeakageDetector()),
    ],
    ids=["search", "search in a pipeline", "calibration", "stack", "selector"],
)
def test_integer_inner_cv_holds_out_whole_groups(model, weights):
    table = np.column_stack([GROUPS, X[:, 0]])
    result = cross_compare({"m": model}, table, Y, groups=GROUPS, sample_weight=weights)
    assert not any("inner folds" in note for note in result.notes)


def test_explicit_ungrouped_inner_splitter_is_kept_with_note():
    model = GridSearchCV(make_pipeline(make_tree()), TREE_GRID, cv=KFold(2))
    assert predict_with_imvpy(model, groups=GROUPS) == approx(predict_with_sklearn(model))
    assert "split groups" in cross_compare({"m": model}, X, Y, groups=GROUPS).notes[0]


@pytest.mark.parametrize(
    ("model", "component_name"),
    [
        (CalibratedClassifierCV(KNeighborsClassifier()), "KNeighborsClassifier"),
        (ESTIMATOR_FACTORIES["smote"](), "SMOTE"),
        (GridSearchCV(make_tree(), {}, scoring=lambda model, X, y: 0), "<lambda>"),
    ],
)
def test_component_without_sample_weight_is_rejected(model, component_name):
    with pytest.raises(InputError, match=f"{component_name}.*cannot be fitted with weights"):
        predict_with_imvpy(model, sample_weight=WEIGHTS)
