"""`attribute` and `BinaryIMV`: features, models, classes and budgets."""

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold, train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from support import (
    PENGUINS,
    LoggingClassifier,
    index_by_feature,
    make_converged_logistic,
    make_scaled_logistic,
    make_unpenalized_logistic,
    read_fit_log,
)

from imvpy import (
    BelowChanceLikelihoodWarning,
    BinaryIMV,
    FitError,
    InputError,
    attribute,
    cross_compare,
)

ROWS = np.arange(300)
X, Y = reference.make_feature_data(len(ROWS), 4)
SPLITS = list(KFold(3, shuffle=True, random_state=0).split(X))


def test_formula_terms_and_feature_groups_are_attributed_as_units():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(kind=np.array(list("pqr"))[ROWS % 3])
    design = np.column_stack([X[:, :2], pd.get_dummies(frame["kind"], drop_first=True)])
    term_columns = [[0], [1], [2, 3]]

    def compute_value(terms):
        columns = [column for term in terms for column in term_columns[term]]
        return reference.compute_subset_imv(make_unpenalized_logistic, design, Y, SPLITS, columns)

    expected = reference.compute_shapley(compute_value, 3)
    result = attribute("a + b + kind", frame, Y, cv=SPLITS)
    assert index_by_feature(result)["imv"].tolist() == approx(expected, abs=1e-6)
    features = {"a": 0, "b": [1], "kind": [3, 2]}
    result = attribute(make_unpenalized_logistic(), design, Y, cv=SPLITS, features=features)
    assert index_by_feature(result)["imv"].tolist() == approx(expected, abs=1e-6)


def make_penguin_pipeline(columns):
    categorical = [column for column in columns if column == "island"]
    numeric = [column for column in columns if column in ("body_mass_g", "bill_depth_mm")]
    transformer = make_column_transformer(
        (OneHotEncoder(), categorical),
        (make_pipeline(SimpleImputer(), StandardScaler()), numeric),
    )
    return make_pipeline(transformer, make_converged_logistic())


def test_column_transformer_is_restricted_to_each_subset():
    penguins = pd.read_csv(PENGUINS).dropna(subset="sex")
    penguins = penguins[["island", "body_mass_g", "bill_depth_mm", "year", "sex"]]
    penguins.iloc[::9, 1] = np.nan
    features = ["bill_depth_mm", "island", "body_mass_g"]
    expected = attribute(make_penguin_pipeline, penguins, "sex", features=features).table

    by_name = make_penguin_pipeline(features)
    by_index = make_penguin_pipeline(features)
    step_name, numeric_step, _ = by_index[0].transformers[1]
    by_index[0].transformers[1] = (step_name, numeric_step, [1, 2])
    for model in (by_name, by_index):
        actual = attribute(model, penguins, "sex", features=features).table
        pd.testing.assert_frame_equal(actual, expected)
    # The transformer drops "year".
    table = index_by_feature(attribute(by_name, penguins, "sex"))
    assert table["imv"]["year"] == approx(0, abs=1e-9)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(FunctionTransformer(lambda frame: frame[["a", "b"]]), GaussianNB()),
        HistGradientBoostingClassifier(monotonic_cst=[1, 0]),
    ],
)
def test_model_with_fixed_columns_raises_error_recommending_a_factory(model):
    with pytest.raises(FitError, match="function from the feature list"):
        attribute(model, pd.DataFrame(X[:, :2], columns=["a", "b"]), Y)


def test_multiclass_values_sum_to_each_class_imv():
    features, codes = load_iris(return_X_y=True, as_frame=True)
    y = codes.map({0: "c", 1: "a", 2: "b"})
    model = make_scaled_logistic()
    result = attribute(model, features, y)
    expected = cross_compare({"m": model}, features, y).table["imv"].tolist()
    assert result.total.tolist() == approx(expected)
    class_sums = result.table.groupby("contrast")["imv"].sum()
    assert class_sums.to_dict() == approx(result.total.to_dict(), abs=1e-12)


def test_subset_far_below_chance_gives_nan_and_a_warning_that_names_it():
    frame = pd.DataFrame({"good": Y + X[:, 0] / 20, "noise": X[:, 3]})
    with pytest.warns(BelowChanceLikelihoodWarning, match=r"\('noise',\)"):
        result = attribute(DecisionTreeClassifier(), frame, Y)
    assert result.table["imv"].isna().all()
    assert "noise" in result.notes[0]
    evaluator = BinaryIMV(frame.assign(y=Y), "y", None, DecisionTreeClassifier)
    with pytest.warns(BelowChanceLikelihoodWarning, match=r"\('noise',\).*fold"):
        assert np.isnan(evaluator.calculate_imvshapley_value("good"))


def test_budget_limits_the_number_of_fits(tmp_path):
    features, y = reference.make_feature_data(100, 22)
    result = attribute(LoggingClassifier(tmp_path), features, y, budget=61, cv=2)
    assert result.n_subsets == 60
    # The empty subset needs no fit.
    assert len(read_fit_log(tmp_path)) == 59 * 2
    with pytest.raises(InputError, match="at least 54"):
        attribute(GaussianNB(), features, y, budget=20)


@pytest.mark.parametrize(
    ("split_method", "splits"),
    [
        ("kfold", SPLITS),
        ("train_test_split", [train_test_split(ROWS, test_size=0.3, random_state=0)]),
        (
            "stratified_train_test_split",
            [train_test_split(ROWS, test_size=0.3, random_state=0, stratify=Y)],
        ),
    ],
)
def test_binary_imv_averages_fold_imvs(split_method, splits):
    def compute_fold_imvs(columns):
        return [
            reference.compute_subset_imv(make_converged_logistic, X, Y, [split], columns)
            for split in splits
        ]

    frame = pd.DataFrame(X).assign(y=Y)
    evaluator = BinaryIMV(
        frame, "y", [0, 1, 2], make_converged_logistic, split_method, 3, 0.3, random_seed=0
    )
    scores = evaluator.run_evaluation()
    assert list(scores)[:5] == [(), (0,), (1,), (2,), (0, 1)]
    assert scores[()] == (0, [0] * len(splits))
    assert scores[0, 2][1] == approx(compute_fold_imvs([0, 2]), abs=1e-6)

    actual = [evaluator.calculate_imvshapley_value(feature) for feature in range(3)]
    expected = reference.compute_shapley(lambda subset: np.mean(compute_fold_imvs(subset)), 3)
    assert actual == approx(expected, abs=1e-6)
    evaluator.optional_explanatory_variables = [1]
    expected = np.mean(compute_fold_imvs([1]))
    assert evaluator.calculate_imvshapley_value(1) == approx(expected, abs=1e-6)
