"""Data and estimator factories for the tests of users' estimators."""

from copy import deepcopy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import reference
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as make_resampling_pipeline
from lightgbm import LGBMClassifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    HistGradientBoostingClassifier,
    StackingClassifier,
)
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from support import make_converged_logistic
from xgboost import XGBClassifier

from imvpy import cross_compare, imv_scorer

X, Y = reference.make_feature_data(240, 3)
FRAME = pd.DataFrame(X, columns=list("abc"))
TEXT_LABELS = np.array(["no", "yes"])[Y]
GROUPS = np.random.default_rng(0).permutation(240) % 40
FOLDS = list(GroupKFold(3).split(X, Y, GROUPS))
WEIGHTS = np.where(Y, 3.0, 1.0) * (1 + np.arange(240) % 2)

make_xgboost = partial(XGBClassifier, n_estimators=8, max_depth=2, n_jobs=1, random_state=0)
make_lightgbm = partial(LGBMClassifier, n_estimators=8, verbose=-1, n_jobs=1, random_state=0)
make_tree = partial(DecisionTreeClassifier, min_samples_leaf=20, random_state=0)
TREE_GRID = {"decisiontreeclassifier__max_depth": [1, 3]}


def make_catboost(**options):
    """Make a small CatBoostClassifier, or skip the test where CatBoost is not installed."""
    return pytest.importorskip("catboost").CatBoostClassifier(
        iterations=8, depth=2, verbose=0, thread_count=1, allow_writing_files=False, **options
    )


class UnclonableClassifier:
    """Breaks scikit-learn's conventions in the ways that CatBoostClassifier does.

    It has no scikit-learn base class, `get_params` returns copies (so `clone` raises
    RuntimeError), and `classes_` is empty until it is fitted.
    """

    def __init__(self, cat_features=None, monotone_constraints=None):
        self._params = {"cat_features": cat_features, "monotone_constraints": monotone_constraints}
        self.classes_ = np.array([])

    def get_params(self, deep=True):
        return deepcopy(self._params)

    def fit(self, X, y):
        assert not len(self.classes_), "each fit must get an unfitted copy"
        encoder = make_column_transformer(
            (OneHotEncoder(), self._params["cat_features"]), remainder="passthrough"
        )
        self._pipeline = make_pipeline(encoder, make_converged_logistic()).fit(X, y)
        self.classes_ = self._pipeline.classes_
        return self

    def predict_proba(self, X):
        return self._pipeline.predict_proba(X)


# scikit-learn passes sample_weight to these directly, without metadata routing.
WEIGHTED_FACTORIES = {
    "xgboost": make_xgboost,
    "lightgbm": make_lightgbm,
    "catboost": make_catboost,
    "adaboost": partial(AdaBoostClassifier, n_estimators=5, random_state=0),
    "bagging": lambda: BaggingClassifier(make_tree(), 3, random_state=0),
    "calibrated xgboost": lambda: CalibratedClassifierCV(make_xgboost(), cv=2),
    "calibrated catboost": lambda: CalibratedClassifierCV(make_catboost(), cv=2),
    "stack": lambda: StackingClassifier(
        [("x", make_xgboost()), ("n", GaussianNB())], make_converged_logistic(), cv=2
    ),
}
ESTIMATOR_FACTORIES = WEIGHTED_FACTORIES | {
    "smote": lambda: make_resampling_pipeline(SMOTE(random_state=0), make_converged_logistic()),
    "search": lambda: GridSearchCV(make_pipeline(StandardScaler(), make_tree()), TREE_GRID, cv=2),
    "xgboost search": lambda: GridSearchCV(make_xgboost(), {"max_depth": [1, 3]}, cv=2),
    "scored boosting": lambda: HistGradientBoostingClassifier(
        max_iter=5, scoring=imv_scorer(), early_stopping=True, random_state=0
    ),
}


def predict_with_imvpy(model, X=FRAME, y=Y, **options):
    return cross_compare({"m": model}, X, y, cv=FOLDS, **options).predictions["m"].to_numpy()


def predict_with_sklearn(model, X=FRAME, y=Y, **params):
    return cross_val_predict(model, X, y, cv=FOLDS, method="predict_proba", params=params)[:, 1]
