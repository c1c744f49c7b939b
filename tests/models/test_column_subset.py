"""An estimator's column references are rewritten for a feature subset, or rejected."""

from functools import partial

import pandas as pd
import polars as pl
import pytest
import reference
from estimator_cases import (
    FOLDS,
    FRAME,
    UnclonableClassifier,
    X,
    Y,
    make_catboost,
    make_lightgbm,
    make_xgboost,
)
from imblearn.over_sampling import SMOTENC
from imblearn.pipeline import make_pipeline as make_resampling_pipeline
from pytest import approx
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
)
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from support import make_converged_logistic

from imvpy import BinaryIMV, attribute


@pytest.mark.parametrize(
    "make_estimator",
    [
        partial(make_lightgbm, categorical_column=[0]),
        partial(make_lightgbm, cat_feature=0),
        partial(make_lightgbm, mc="1,0,0"),
        partial(make_catboost, cat_features=[0]),
        partial(make_catboost, monotone_constraints={0: 1}),
        partial(UnclonableClassifier, cat_features=[0]),
        partial(UnclonableClassifier, cat_features=[], monotone_constraints={0: 1}),
        partial(HistGradientBoostingClassifier, max_iter=2, categorical_features=[0]),
        partial(make_xgboost, monotone_constraints="(1)"),
        partial(make_xgboost, interaction_constraints="[[0, 1]]"),
        partial(GridSearchCV, make_xgboost(), {"monotone_constraints": [None, (1,)]}, cv=2),
        partial(make_resampling_pipeline, SMOTENC([0]), make_converged_logistic()),
    ],
    ids=range(12),
)
def test_parameters_with_column_indices_are_rejected(make_estimator):
    model = make_estimator()
    binary_features = (X > 0) * 1
    with pytest.raises(ValueError, match=r"by position.*function from the feature list"):
        attribute(model, binary_features, Y, cv=2)
    with pytest.raises(ValueError, match="by position"):
        BinaryIMV(pd.DataFrame(binary_features).assign(y=Y), "y", None, model).run_evaluation()


@pytest.mark.parametrize("convert_table", [pd.DataFrame, pl.from_pandas])
@pytest.mark.parametrize("wrap_estimator", [clone, partial(GridSearchCV, param_grid={}, cv=2)])
def test_column_name_slice_is_restricted_to_subset(convert_table, wrap_estimator):
    model = make_pipeline(make_column_transformer(("passthrough", slice("a", "b"))), GaussianNB())
    expected = reference.compute_shapley(
        partial(reference.compute_subset_imv, GaussianNB, X, Y, FOLDS), 2
    )
    table = attribute(wrap_estimator(model), convert_table(FRAME), Y, cv=FOLDS).table.sort_values(
        "feature"
    )
    assert table["imv"].tolist() == approx([*expected, 0], abs=1e-9)
