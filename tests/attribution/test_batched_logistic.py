"""Attribution through the batched logistic solver, against scikit-learn."""

from functools import partial

import numpy as np
import pytest
import reference
from pytest import approx
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.pipeline import Pipeline
from support import index_by_feature, make_converged_logistic, make_logistic, make_scaled_logistic

from imvpy import attribute

X, Y = reference.make_feature_data(300, 4)
SPLITS = list(KFold(3, shuffle=True, random_state=0).split(X))
WEIGHTS = np.random.default_rng(0).lognormal(size=300)
FEATURE_MATRICES = {
    "regular": X,
    "collinear": np.column_stack([X[:, :2], X[:, 0], X[:, 0] - X[:, 1]]),
    "constant": np.column_stack([X[:, :2], np.full(300, 0.1), np.zeros(300)]),
    "badly scaled": X * [1e6, 1e-6, 1, 30] + [0, 0, 2000, 0],
    "separable": np.column_stack([X[:, :3], Y + X[:, 3] / 20]),
}


@pytest.mark.filterwarnings(
    "ignore:.*[Ll]ine search",
    "ignore:Rounding errors",
    "ignore:.C. was deprecated",
)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
@pytest.mark.parametrize(
    ("matrix_name", "make_model"),
    [
        *[(name, partial(make_scaled_logistic, C=0.3)) for name in FEATURE_MATRICES],
        *[
            (name, partial(make_scaled_logistic, C=np.inf))
            for name in ("regular", "collinear", "constant", "badly scaled")
        ],
        ("collinear", partial(make_converged_logistic, C=0.05)),
        ("constant", partial(make_converged_logistic, fit_intercept=False)),
        ("separable", partial(make_converged_logistic, C=100)),
        ("regular", partial(LogisticRegression, C=0.05, tol=1e-12, solver="newton-cg")),
    ],
)
def test_batched_solver_matches_scikit_learn(matrix_name, make_model, weights, monkeypatch):
    features = FEATURE_MATRICES[matrix_name]
    keyword = "sample_weight"
    if isinstance(make_model(), Pipeline):
        keyword = "logisticregression__sample_weight"

    def compute_value(subset):
        return reference.compute_subset_imv(
            make_model, features, Y, SPLITS, subset, weights, keyword
        )

    expected = reference.compute_shapley(compute_value, 4)
    monkeypatch.setattr(
        LogisticRegression, "predict_proba", lambda *_: pytest.fail("the fast path was not used")
    )
    result = attribute(make_model(), features, Y, cv=SPLITS, sample_weight=weights)
    assert index_by_feature(result)["imv"].tolist() == approx(expected, abs=1e-6)


@pytest.mark.filterwarnings("ignore:The solver .liblinear")
@pytest.mark.parametrize(
    ("matrix_name", "options"),
    [
        ("regular", {"class_weight": "balanced"}),
        ("regular", {"solver": "liblinear", "C": 0.01}),
        ("separable", {"C": np.inf}),
    ],
)
def test_unsupported_logistic_problem_is_fitted_by_the_estimator(matrix_name, options):
    features = FEATURE_MATRICES[matrix_name]
    make_model = partial(make_logistic, **options)
    expected = reference.compute_subset_imv(make_model, features, Y, SPLITS, range(4))
    assert attribute(make_model(), features, Y, cv=SPLITS).total == approx(expected, abs=1e-12)
