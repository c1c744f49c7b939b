"""Replace a user's LogisticRegression by the batched solver, where both solve the same problem."""

import warnings
from collections.abc import Mapping
from numbers import Real

import numpy as np
from scipy.special import softmax
lazy from sklearn.linear_model import LogisticRegression

from imvpy._model_selection.cross_validation import wrap_fit_errors
from imvpy._model_selection.parallel import limit_blas_threads
from imvpy._model_selection.split import Fold
from imvpy._models.estimator import EstimatorModel
from imvpy._models.logistic.regression import LogisticModel
from imvpy._models.logistic_steps import get_logistic_steps
from imvpy._models.matrix.model_matrix import ModelMatrix
from imvpy._models.matrix.table_encoding import is_numeric
from imvpy._models.matrix.terms import Term
from imvpy._types import Array
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import Note, format_value
from imvpy._validation.features import Features
from imvpy._validation.probabilities import expand_class_columns

# At scikit-learn's default tolerance, probabilities are on average closer than this to the optimum's.
_PROBABILITY_TOLERANCE = 2e-3


def _get_l2_penalty(params: Mapping[str, object]) -> float | None:
    """Return a LogisticRegression's L2 strength, or None for another penalty or an invalid value."""
    alpha = params["alpha"]
    C = params["C"]
    # scikit-learn still accepts the deprecated C, which is 1 / alpha, if alpha is at its default.
    if C != "deprecated":
        if not (isinstance(C, Real) and C and alpha == 1):
            return None
        alpha = 1 / C
    if not isinstance(alpha, Real) or not 0 <= float(alpha) < np.inf or params["l1_ratio"]:
        return None
    return float(alpha)


def _read_finite_columns(features: Features, column_indices: list[int]) -> Array | None:
    """Return an (n_rows, n_columns) array, or None unless the columns are dense, numeric and finite."""
    if hasattr(features.table, "tocsr"):
        return None
    columns = [features.get_column(index) for index in column_indices]
    if not all(map(is_numeric, columns)):
        return None
    X = np.array([column.to_numpy(np.float64, na_value=np.nan) for column in columns]).T
    if not np.isfinite(X).all():
        return None
    return X


def make_fast_path(model: EstimatorModel, data: Dataset) -> LogisticRegressionFastPath | None:
    """Return the batched equivalent of `model`, or None if it would solve a different problem."""
    features = data.features
    steps = get_logistic_steps(model.make_estimator(features, model.columns))
    # A function of the feature list may return other parameters for other subsets.
    if steps is None or model.takes_feature_names:
        return None
    scaler, classifier = steps
    params = classifier.get_params()
    penalty = _get_l2_penalty(params)
    if (
        penalty is None
        or params["solver"] == "liblinear"  # It penalises the intercept.
        or params["class_weight"] is not None
        or (scaler is not None and not params["fit_intercept"])
    ):
        return None
    X = _read_finite_columns(features, model.columns)
    if X is None:
        return None
    matrix = ModelMatrix(
        X,
        term_indices=np.array(model.columns),
        is_standardized=np.full(len(model.columns), scaler is not None and scaler.with_std),
        terms={index: Term(features.names[index]) for index in model.columns},
        has_intercept=params["fit_intercept"],
    )
    return LogisticRegressionFastPath(model, matrix, data, penalty)


class LogisticRegressionFastPath(LogisticModel):
    """Solves the problem of `estimator_model`, which is fitted itself only under separation."""

    normalizes_weights = False

    def __init__(
        self,
        estimator_model: EstimatorModel,
        model_matrix: ModelMatrix,
        data: Dataset,
        penalty: float,
    ) -> None:
        super().__init__(
            estimator_model.name, estimator_model.feature_groups, model_matrix, data, penalty
        )
        self.estimator_model = estimator_model
        # Without a penalty the user's estimator may be fitted, and warning filters are global.
        self.is_thread_safe &= penalty > 0

    def refit_separated_subset(
        self, data: Dataset, fold: Fold, subset: Array, rows: Array
    ) -> Array | None:
        result = self.estimator_model.fit_predict(data, fold, subset[None], rows)
        return np.asarray(result.values[0])

    def get_model_cache_key(self) -> object:
        return self.model_matrix, self.penalty, self.feature_groups

    def get_subset_cache_key(self, data: Dataset, subsets: Array) -> object:
        return subsets, self.estimator_model.get_subset_cache_key(data, subsets)

    def _predict_with_estimator(self, data: Dataset, folds: list[Fold]) -> Array:
        """Fit the user's estimator on the first fold, and return its probabilities for all rows."""
        model = self.estimator_model
        X = self.model_matrix.dense
        estimator = model.make_estimator(data.features, model.columns)
        with (
            warnings.catch_warnings(action="ignore"),
            limit_blas_threads(),
            wrap_fit_errors(self, 0, folds, self.feature_groups.full_subset),
        ):
            classifier: LogisticRegression = model.fit_estimator(estimator, data, folds[0], X)
        logits = classifier.decision_function(X).reshape(len(data), -1)
        # A binary classifier omits the reference class's logit of zero.
        n_omitted = len(classifier.classes_) - logits.shape[1]
        logits = np.pad(logits, ((0, 0), (n_omitted, 0)))
        probabilities = expand_class_columns(
            softmax(logits, axis=1), classifier.classes_.tolist(), data.estimator_labels.tolist()
        )
        if len(data.estimator_labels) == 2:
            return probabilities[:, 1]
        return probabilities

    def check_against_estimator(self, data: Dataset, folds: list[Fold]) -> list[Note]:
        """Fit the user's estimator once, to raise its errors, and report if it does not converge."""
        estimator_probabilities = self._predict_with_estimator(data, folds)
        all_rows = np.arange(len(data))
        result = self.fit_predict(data, folds[0], self.feature_groups.full_subset, all_rows)
        differences = np.abs(estimator_probabilities - result.values[0])
        mean_difference = np.average(differences, 0, data.metadata.frequencies).mean()
        if mean_difference < _PROBABILITY_TOLERANCE:
            return []
        message = (
            f"These values are of a fully converged fit. {format_value(self.name)} itself stops "
            f"before convergence, with probabilities that differ by {mean_difference:.2g} on "
            "average, so its score differs."
        )
        return [Note("unconverged", message, "Scale its features, or raise max_iter.")]
