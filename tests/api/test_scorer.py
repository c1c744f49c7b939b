"""`imv_scorer` in scikit-learn's model selection."""

from types import SimpleNamespace

import numpy as np
import pytest
import reference
import sklearn
from pytest import approx
from sklearn.datasets import load_wine
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from support import make_converged_logistic, make_scaled_logistic

from imvpy import imv_scorer

ROWS = np.arange(240)
X, Y = reference.make_feature_data(len(ROWS), 3)


def test_scorer_supports_text_labels_routed_weights_and_parallel_jobs():
    splits = list(KFold(4, shuffle=True, random_state=0).split(X))
    weights = 1.0 + ROWS % 5
    expected = []
    for train, test in splits:
        model = make_converged_logistic().fit(X[train], Y[train], weights[train])
        prevalence = np.average(Y[test], weights=weights[test])
        probabilities = model.predict_proba(X[test])[:, 1]
        expected.append(reference.compute_imv(Y[test], prevalence, probabilities, weights[test]))

    with sklearn.config_context(enable_metadata_routing=True):
        actual = cross_val_score(
            make_converged_logistic().set_fit_request(sample_weight=True),
            X,
            np.array(["well", "ill"])[Y],
            cv=splits,
            scoring=imv_scorer(),
            params={"sample_weight": weights},
            n_jobs=2,
        )
    assert actual == approx(expected, abs=1e-7)


def test_multiclass_scorer_equals_overall_pairwise_imv():
    features, y = load_wine(return_X_y=True)
    model = make_scaled_logistic(C=0.1).fit(features[::2], y[::2])
    pair_imvs = []
    pair_weights = []
    for _, outcome, p in reference.iter_contrasts(y, model.predict_proba(features), "pairwise"):
        pair_imvs.append(reference.compute_imv(outcome, outcome.mean(), p))
        pair_weights.append(outcome.sum() * (~outcome).sum())
    assert imv_scorer()(model, features, y) == approx(np.average(pair_imvs, weights=pair_weights))
    in_first_pair = y < 2
    assert imv_scorer()(model, features[in_first_pair], y[in_first_pair]) == approx(pair_imvs[0])


def test_scorer_strictly_ranks_candidates_below_chance():
    candidates = [
        DecisionTreeClassifier(),
        LogisticRegression(class_weight={0: 1, 1: 3}),
        DummyClassifier(),
    ]
    search = GridSearchCV(
        make_pipeline(DummyClassifier()),
        {"dummyclassifier": candidates},
        scoring=imv_scorer(),
        cv=StratifiedKFold(3),
    )
    assert search.fit(X, ROWS % 2).cv_results_["rank_test_score"].tolist() == [3, 2, 1]


def score_probabilities(probabilities, y, **options):
    classes = np.arange(probabilities.shape[1])
    estimator = SimpleNamespace(classes_=classes, predict_proba=np.asarray)
    return imv_scorer(**options)(estimator, probabilities, y)


def make_confused_predictions(n_classes, accuracy, pair_likelihood):
    """Return `(probabilities, y)`. Within the pair (0, 1), each row has `pair_likelihood`."""
    y = np.repeat(np.arange(n_classes), 4)
    other_probability = (1 - accuracy) / (n_classes - 1)
    probabilities = np.where(np.eye(n_classes)[y], accuracy, other_probability)
    pair_total = accuracy + other_probability
    pair_shares = np.where(np.eye(2)[y[y < 2]], pair_likelihood, 1 - pair_likelihood)
    probabilities[y < 2, :2] = pair_total * pair_shares
    return probabilities, y


@pytest.mark.parametrize("contrast", ["pairwise", "one_vs_rest"])
def test_scorer_equals_overall_imv_with_a_contrast_slightly_below_chance(contrast):
    probabilities, y = make_confused_predictions(26, 0.8, pair_likelihood=0.35)
    imvs = []
    weights = []
    for _, outcome, p in reference.iter_contrasts(y, probabilities, contrast):
        imvs.append(reference.compute_imv(outcome, outcome.mean(), p))
        weights.append(outcome.sum() * (~outcome).sum())
    expected = np.average(imvs, weights=weights)
    assert score_probabilities(probabilities, y, contrast=contrast) == approx(expected, abs=1e-8)


def test_one_failing_pair_of_325_does_not_reverse_the_ranking():
    accurate = score_probabilities(*make_confused_predictions(26, 0.8, pair_likelihood=0.1))
    weak = score_probabilities(*make_confused_predictions(26, 0.1, pair_likelihood=0.7))
    assert 1 > accurate > weak > 0


@pytest.mark.parametrize("n_classes", [2, 26])
def test_score_is_continuous_where_the_imv_becomes_undefined(n_classes):
    boundary = np.exp(-0.5) / 2
    below, above = [
        score_probabilities(*make_confused_predictions(n_classes, 0.8, boundary + offset))
        for offset in (-1e-7, 1e-7)
    ]
    assert 0 < above - below < 1e-6
