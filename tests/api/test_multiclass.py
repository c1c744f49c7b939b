"""`MulticlassIMV`: k-fold and single-fold IMVs, class matching and reuse of fits."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference
from pytest import approx
from reference import ABC_BASE, ABC_P, ABC_Y
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from support import PENGUINS, LoggingClassifier, make_converged_logistic, read_fit_log, require_tool

from imvpy import BelowChanceLikelihoodWarning, InputError, MulticlassIMV, compare

IRIS = load_iris(as_frame=True).frame
ABC_DATA = pd.DataFrame({"y": ABC_Y, "x": 0})
# The one-vs-rest IMV of `ABC_P` over `ABC_BASE`, for each of the three classes.
ABC_ONE_VS_REST_IMVS = [0.450677] * 3
# The single-fold methods do not use the evaluator's data or model.
SINGLE_FOLD_EVALUATOR = MulticlassIMV(ABC_DATA, "y", GaussianNB)


def score_one_vs_rest(data, probabilities, classes=None, baseline=ABC_BASE):
    return SINGLE_FOLD_EVALUATOR.one_vs_all_single_fold(
        data, outcome_variable="y", p_base=baseline, p_enhanced=probabilities, classes=classes
    )


def score_pairwise(data, probabilities, classes=None, baseline=ABC_BASE):
    return SINGLE_FOLD_EVALUATOR.multinominal_imv_matrix(
        data, outcome_variable="y", p_base=baseline, p_enhanced=probabilities, classes=classes
    )


def score_with_compare(data, probabilities, classes=None):
    predictions = {"base": ABC_BASE, "model": probabilities}
    return compare(data["y"], predictions, baseline="base", classes=classes).table


@pytest.mark.parametrize(
    ("model", "one_vs_rest", "pairwise"),
    [
        (LogisticRegression(max_iter=2000), [0.4946, 0.4447, 0.4556], [0.9876, 0.9998, 0.8971]),
        (KNeighborsClassifier(5), [0.4993, 0.3257, 0.3274], [0.9984, 0.9978, 0.7486]),
    ],
)
def test_iris_fold_means_match_expected_values(model, one_vs_rest, pairwise):
    pipeline = make_pipeline(StandardScaler(), model)
    evaluator = MulticlassIMV(IRIS, "target", pipeline, 5, None, 42, True)
    fold_imvs, mean_imvs = evaluator.k_fold_one_vs_all()
    fold_matrices, mean_matrix = evaluator.k_fold_imv_matrix()
    assert mean_imvs == approx(one_vs_rest, abs=1e-4)
    assert mean_matrix.to_numpy()[np.triu_indices(3, 1)] == approx(pairwise, abs=1e-4)
    assert np.shape(fold_imvs) == (5, 3)
    assert np.shape(fold_matrices) == (5, 3, 3)
    assert mean_matrix.columns.tolist() == [0, 1, 2]
    assert not hasattr(model, "classes_")


def test_single_fold_imvs_match_expected_values():
    assert score_one_vs_rest(ABC_DATA, ABC_P).to_dict("list") == {
        "class": list("abc"),
        "imv": approx(ABC_ONE_VS_REST_IMVS, abs=1e-6),
    }
    expected_matrix = 0.949521 * (1 - np.eye(3))
    assert score_pairwise(ABC_DATA, ABC_P).to_numpy() == approx(expected_matrix, abs=1e-6)


def test_pair_with_two_zero_probabilities_is_scored_as_a_tie():
    probabilities = np.vstack([[0, 0, 1], ABC_P[1:]])
    with pytest.warns(BelowChanceLikelihoodWarning, match="pair a vs c"):
        matrix = score_pairwise(ABC_DATA, probabilities)
    assert matrix.loc["a", "b"] == approx(0.853769, abs=1e-6)


def compute_reference_imvs(y, baseline, enhanced, contrast_name):
    baseline_contrasts = reference.iter_contrasts(y, baseline.astype(float), contrast_name)
    enhanced_contrasts = reference.iter_contrasts(y, enhanced.astype(float), contrast_name)
    imvs = []
    for baseline_contrast, enhanced_contrast in zip(
        baseline_contrasts, enhanced_contrasts, strict=True
    ):
        _, events, baseline_probabilities = baseline_contrast
        _, _, enhanced_probabilities = enhanced_contrast
        imvs.append(reference.compute_imv(events, baseline_probabilities, enhanced_probabilities))
    return imvs


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("n_rows", "n_classes", "dtype"), [(300, 4, np.float16), (30_000, 12, np.float32)]
)
def test_single_fold_imvs_match_reference(n_rows, n_classes, dtype, order):
    y, baseline, enhanced = reference.make_multiclass_data(n_rows, n_classes)
    baseline = np.asarray(baseline, dtype, order=order)
    enhanced = np.asarray(enhanced, dtype, order=order)
    matrix = score_pairwise({"y": y}, enhanced, baseline=baseline).to_numpy()
    assert (matrix == matrix.T).all()
    actual = {
        "pairwise": matrix[np.triu_indices(n_classes, 1)],
        "one_vs_rest": score_one_vs_rest({"y": y}, enhanced, baseline=baseline)["imv"],
    }
    for contrast_name, imvs in actual.items():
        expected = compute_reference_imvs(y, baseline, enhanced, contrast_name)
        assert list(imvs) == approx(expected, abs=1e-10)


@pytest.mark.parametrize("score_table", [score_one_vs_rest, score_with_compare])
def test_columns_are_matched_to_classes_by_name_or_classes_argument(score_table):
    shuffled = ABC_P[:, [2, 0, 1]]
    expected = approx(ABC_ONE_VS_REST_IMVS, abs=1e-6)
    for table in (
        pd.DataFrame(shuffled, columns=list("cab")),
        pd.DataFrame(shuffled, columns=["p_c", "p_a", "p_b"]),
        pl.DataFrame(shuffled, schema=list("cab")),
    ):
        assert score_table(ABC_DATA, table)["imv"].tolist() == expected
    result = score_table(ABC_DATA, shuffled, list("cab"))
    assert result["imv"].tolist() == expected
    assert result.get("class", result.get("contrast")).tolist() == list("cab")


@pytest.mark.parametrize("score_table", [score_one_vs_rest, score_pairwise, score_with_compare])
@pytest.mark.parametrize(
    ("y", "probabilities", "classes", "message"),
    [
        (ABC_Y, ABC_P / 2, None, "row 0: the probabilities sum to 0.5"),
        (ABC_Y, np.log(ABC_P), None, "row 0.*not a probability"),
        (list("abcabd"), ABC_P, list("abc"), "row 5: the label 'd'"),
        ([*"abcab", None], ABC_P, None, "row 5: the value is missing"),
        ([*"abcab", np.nan], ABC_P, list("abc"), "row 5: the value is missing"),
        (ABC_Y, ABC_P, list("abb"), "'b' is named twice"),
        (list("ababab"), ABC_P, None, "3 columns.*2 labels.*classes="),
        (
            ABC_Y,
            pd.DataFrame(ABC_P, columns=list("bax")),
            None,
            "no column is named for the class 'c'",
        ),
    ],
)
def test_invalid_labels_or_probabilities_raise_input_error(
    score_table, y, probabilities, classes, message
):
    with pytest.raises(InputError, match=message):
        score_table({"y": y}, probabilities, classes)


def test_rounded_probabilities_are_not_renormalized():
    expected = reference.compute_imv([1, 0, 0], [1 / 3] * 3, ABC_P[:3, 0] * 0.96)
    assert score_one_vs_rest(ABC_DATA, ABC_P * 0.96)["imv"].tolist() == approx([expected] * 3)


def test_probabilities_may_be_a_tensor_that_requires_grad():
    require_tool("torch")
    import torch

    tensor = torch.tensor(ABC_P, requires_grad=True)
    actual = score_one_vs_rest(ABC_DATA, tensor)["imv"].tolist()
    assert actual == approx(ABC_ONE_VS_REST_IMVS, abs=1e-6)


@pytest.mark.parametrize("dtype", ["Int64", "int64[pyarrow]", "category"])
def test_result_preserves_integer_labels(dtype):
    data = pd.DataFrame({"y": pd.Series([10, 20, 30] * 2, dtype=dtype)})
    labels = score_pairwise(data, ABC_P).index.tolist()
    assert [(type(label), label) for label in labels] == [(int, 10), (int, 20), (int, 30)]


def test_k_fold_methods_share_fits_until_an_input_changes(tmp_path):
    data = IRIS / [4, 4, 4, 4, 1]
    model = LoggingClassifier(tmp_path)
    evaluator = MulticlassIMV(data, "target", model, 3, ["petal width (cm)"])
    evaluator.k_fold_one_vs_all()
    evaluator.k_fold_imv_matrix()
    assert len(read_fit_log(tmp_path)) == 3

    def edit_data_in_place():
        data.iloc[77, 3] += 0.01

    for change_input in (
        edit_data_in_place,
        lambda: evaluator.optional_explanatory_variables.append("sepal width (cm)"),
        lambda: model.set_params(C=2.0),
        lambda: setattr(evaluator, "random_state", 1),
        lambda: setattr(evaluator, "stratified", True),
        lambda: setattr(evaluator, "model_creator", lambda: LoggingClassifier(tmp_path)),
    ):
        evaluator.k_fold_one_vs_all()
        fit_count = len(read_fit_log(tmp_path))
        change_input()
        evaluator.k_fold_imv_matrix()
        assert len(read_fit_log(tmp_path)) == fit_count + 3
        evaluator.k_fold_one_vs_all()


def test_changed_factory_parameters_trigger_refit():
    parameters = {"C": 1.0}
    evaluator = MulticlassIMV(
        IRIS, "target", lambda: make_converged_logistic(**parameters), 3, random_state=0
    )
    evaluator.k_fold_imv_matrix()
    parameters["C"] = 0.01
    new_evaluator = MulticlassIMV(
        IRIS, "target", make_converged_logistic(C=0.01), 3, random_state=0
    )
    assert evaluator.k_fold_one_vs_all()[1] == approx(new_evaluator.k_fold_one_vs_all()[1])


def test_repeated_method_call_triggers_refit():
    feature_names = ["sepal width (cm)"]
    model = make_pipeline(FunctionTransformer(lambda frame: frame[feature_names]), GaussianNB())
    evaluator = MulticlassIMV(IRIS, "target", model, 3, random_state=0)
    evaluator.k_fold_one_vs_all()
    feature_names[0] = "petal width (cm)"
    new_evaluator = MulticlassIMV(IRIS, "target", GaussianNB, 3, feature_names, random_state=0)
    assert evaluator.k_fold_one_vs_all()[1] == approx(new_evaluator.k_fold_one_vs_all()[1])


def test_baseline_is_training_prevalence_despite_class_weights():
    X, y = reference.make_feature_data(400, 2)
    splits = KFold(4, shuffle=True, random_state=0).split(X)

    def make_model():
        return LogisticRegression(class_weight={0: 1, 1: 3})

    evaluator = MulticlassIMV(pd.DataFrame(X).assign(y=y), "y", make_model, 4, random_state=0)
    fold_imvs, _ = evaluator.k_fold_one_vs_all()
    expected = [reference.compute_subset_imv(make_model, X, y, [split], [0, 1]) for split in splits]
    assert np.array(fold_imvs)[:, 1] == approx(expected)


def test_mean_skips_folds_that_lack_the_class():
    data = IRIS.iloc[[*range(103), 110]].copy()
    data.iloc[-1, -1] = 7
    evaluator = MulticlassIMV(data, "target", LogisticRegression(max_iter=500), 6, random_state=0)
    with pytest.warns(UserWarning, match="class 7 is absent from the training rows"):
        fold_imvs, mean_imvs = evaluator.k_fold_one_vs_all()
    fold_imvs = np.array(fold_imvs)
    assert np.isnan(fold_imvs[:, 3]).all()
    assert 3 <= np.isnan(fold_imvs[:, 2]).sum() < 6
    assert mean_imvs[:3] == approx(np.nanmean(fold_imvs[:, :3], axis=0))


def test_mean_is_nan_if_a_fold_is_far_below_chance():
    data = load_breast_cancer(as_frame=True).frame
    evaluator = MulticlassIMV(
        data, "target", DecisionTreeClassifier(random_state=0), random_state=0
    )
    with pytest.warns(BelowChanceLikelihoodWarning, match="class 0 in fold.*calibrate") as caught:
        fold_imvs, mean_imvs = evaluator.k_fold_one_vs_all()
    assert len(caught) == 1
    assert np.isnan(mean_imvs).all()
    assert np.isfinite(fold_imvs).any()


def test_imv_matrix_is_independent_of_estimator_class_order():
    class ReversedClassifier:
        def fit(self, X, y):
            self.estimator = GaussianNB().fit(X, y)
            self.classes_ = self.estimator.classes_[::-1]

        def predict_proba(self, X):
            return self.estimator.predict_proba(X)[:, ::-1]

    _, actual = MulticlassIMV(
        IRIS, "target", ReversedClassifier, 3, random_state=0
    ).k_fold_imv_matrix()
    _, expected = MulticlassIMV(IRIS, "target", GaussianNB, 3, random_state=0).k_fold_imv_matrix()
    pd.testing.assert_frame_equal(actual, expected)


def test_pipeline_receives_named_columns_with_text_and_missing_values(capsys):
    preprocessor = make_column_transformer(
        (OneHotEncoder(), ["island"]),
        (make_pipeline(SimpleImputer(), StandardScaler()), ["bill_length_mm"]),
    )
    model = make_pipeline(preprocessor, LogisticRegression())
    data = pd.read_csv(PENGUINS)
    evaluator = MulticlassIMV(data, "species", model, 3, random_state=0, verbose=True)
    _, matrix = evaluator.k_fold_imv_matrix()
    assert matrix.loc["Chinstrap", "Gentoo"] > 0.45
    assert "3/3" in capsys.readouterr().err


def test_outcome_among_features_raises_input_error():
    with pytest.raises(InputError, match="'target' is among the features"):
        MulticlassIMV(IRIS, "target", GaussianNB, optional_explanatory_variables=list(IRIS))
