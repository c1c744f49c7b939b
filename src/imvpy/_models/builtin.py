"""The command line's built-in models, which encode and impute a raw table themselves."""

from typing import NamedTuple

lazy from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier

from imvpy._model_selection.model import FitOptions, FoldResult, PreparedModel
from imvpy._model_selection.split import Fold
from imvpy._models.estimator import predict_class_probabilities
from imvpy._models.frequencies import CountedRows, check_repeated_size, normalize_sampling_weights
from imvpy._models.imputed_copies import PerCopySpec
from imvpy._models.logistic.regression import LogisticModel, MatrixModel
from imvpy._models.matrix.model_matrix import ModelMatrix
from imvpy._models.matrix.table_encoding import encode_table
from imvpy._types import Array, Label, Seed
from imvpy._validation.dataset import Dataset
from imvpy._validation.features import FeatureGroups

# scikit-learn's default.
_LOGISTIC_PENALTY = 1.0


class BuiltinModel(NamedTuple):
    """A request for "logistic", "boosting" or "forest" on some columns."""

    name: str
    columns: list[str]


class BuiltinSpec(PerCopySpec):
    """A built-in model of the given `kind`, resolved against the table's columns."""

    def __init__(self, name: Label, feature_groups: dict[Label, list[int]], kind: str) -> None:
        self.name = name
        self.feature_groups = FeatureGroups(feature_groups)
        self.kind = kind
        self.columns = self.feature_groups.get_columns()
        self.required_columns = []

    def prepare_copy(self, data: Dataset, options: FitOptions) -> PreparedModel:
        matrix = encode_table(data.features, self.columns)
        if self.kind == "logistic":
            return LogisticModel(self.name, self.feature_groups, matrix, data, _LOGISTIC_PENALTY)
        check_repeated_size(self.name, data, matrix.n_columns)
        return TreeEnsembleModel(
            self.name, self.feature_groups, matrix.to_dense(), self.kind, options.random_state
        )


class TreeEnsembleModel(MatrixModel):
    """A random forest or gradient boosting, regularised since the IMV penalises overconfidence."""

    def __init__(
        self,
        name: Label,
        feature_groups: FeatureGroups,
        model_matrix: ModelMatrix,
        kind: str,
        random_state: Seed,
    ) -> None:
        super().__init__(name, feature_groups, model_matrix)
        self.kind = kind
        self.random_state = random_state

    def _make_estimator(self) -> RandomForestClassifier | HistGradientBoostingClassifier:
        if self.kind == "forest":
            return RandomForestClassifier(
                n_estimators=200, min_samples_leaf=5, random_state=self.random_state
            )
        return HistGradientBoostingClassifier(
            learning_rate=0.05,
            max_depth=4,
            l2_regularization=1.0,
            early_stopping=False,
            random_state=self.random_state,
        )

    def fit_predict(self, data: Dataset, fold: Fold, subsets: Array, rows: Array) -> FoldResult:
        # In a tree, a weight is not a repetition: leaf sizes and bootstrap samples count rows.
        train = CountedRows.from_dataset(data, fold.train).repeat_indices()
        X_train, X_test, _ = self.model_matrix.impute_dense_columns(CountedRows(train), rows)
        (column_mask,) = self.model_matrix.make_column_masks(self.feature_groups, subsets)
        y_train = data.estimator_labels[data.codes[train]]
        weights = normalize_sampling_weights(data)
        if weights is not None:
            weights = weights[train]
        estimator = self._make_estimator()
        estimator.fit(X_train[:, column_mask], y_train, sample_weight=weights)
        probabilities = predict_class_probabilities(
            estimator, X_test[:, column_mask], data.estimator_labels
        )
        return FoldResult(probabilities[None])
