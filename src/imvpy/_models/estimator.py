"""Cross-validate a user's scikit-learn estimator, or the estimators that a factory returns."""

from collections.abc import Callable
from copy import deepcopy
from inspect import Parameter

from sklearn.frozen import FrozenEstimator
from sklearn.utils import get_tags

from imvpy._model_selection.fingerprint import contains_user_code
from imvpy._model_selection.introspection import (
    Estimator,
    clone_unfitted,
    get_final_step,
    get_parameters,
    is_estimator,
    is_fitted,
    iter_nested_params,
    set_missing_seeds,
)
from imvpy._model_selection.model import FitOptions, FoldResult, PreparedModel
from imvpy._model_selection.split import Fold
from imvpy._models.column_subset import restrict_to_columns
from imvpy._models.frequencies import CountedRows, check_repeated_size
from imvpy._models.imputed_copies import PerCopySpec
from imvpy._models.logistic_steps import (
    accepts_frequency_weights,
    fit_with_frequencies,
    strip_column_names,
)
from imvpy._models.routing import FitParamRouter, find_ungrouped_inner_cv, fit_with_params
from imvpy._types import Array, Label, Seed
from imvpy._validation.arrays import to_array, to_numbers
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import InputError, Note, format_list, format_value
from imvpy._validation.features import FeatureGroups, Features, FeatureTable, take_rows
from imvpy._validation.probabilities import expand_class_columns, read_probabilities

# An estimator, or a factory that takes either no arguments or the list of feature names.
type EstimatorSource = Estimator | Callable[..., Estimator]

_POSITIONAL_KINDS = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class EstimatorSpec(PerCopySpec):
    """An estimator or an estimator factory, with the columns that it reads.

    `input_columns` are the indices of the columns that the estimator was written for. To fit any
    other list of columns, its column references are rewritten.
    """

    def __init__(
        self, name: Label, feature_groups: FeatureGroups, source: object, input_columns: list[int]
    ) -> None:
        if not (is_estimator(source) or callable(source)):
            raise InputError(
                describe_model(name),
                "expected an estimator, a function that returns one or a formula, got "
                f"{format_value(source)}.",
            )
        self.name = name
        self.feature_groups = feature_groups
        self.columns = feature_groups.get_columns()
        self.required_columns = self.columns
        self.source: EstimatorSource = source
        self.input_columns = input_columns
        self.takes_feature_names = not is_estimator(source) and takes_feature_names(self.source)

    def prepare_copy(self, data: Dataset, options: FitOptions) -> EstimatorModel:
        router = FitParamRouter(
            model_name=self.name,
            param_names=tuple(data.get_fit_params(slice(0))),
            random_state=options.random_state,
            labels_are_encoded=data.target.classes in ([0, 1], [1, 0]),
            holds_out_groups=data.hold_out == "groups",
        )
        model = EstimatorModel(self, router, options.random_state)
        # Reject an estimator that cannot be fitted before any time is spent on other models.
        estimator = model.make_estimator(data.features, self.columns)
        if estimator is not None and router.needs_configuration(estimator):
            router.configure_estimator(clone_unfitted(estimator))
        if estimator is not None and data.metadata.frequencies is not None:
            _check_supports_counts(estimator, self.name, data, len(self.columns))
        return model


class EstimatorModel(PreparedModel):
    """Fits a new copy of a user's estimator for each fold and feature subset."""

    def __init__(self, spec: EstimatorSpec, router: FitParamRouter, random_state: Seed) -> None:
        self.name = spec.name
        self.feature_groups = spec.feature_groups
        self.columns = spec.columns
        self.takes_feature_names = spec.takes_feature_names
        self._input_columns = spec.input_columns
        self._router = router
        self._random_state = random_state
        self._source = spec.source
        if is_estimator(spec.source):
            self._source = clone_unfitted(spec.source)
            set_missing_seeds(self._source, random_state)

    def make_estimator(self, features: Features, columns: list[int]) -> Estimator:
        """Return an unfitted estimator for `columns`, or None if it would read none of them."""
        needs_restriction = not self.takes_feature_names and columns != self._input_columns
        if is_estimator(self._source):
            estimator = clone_unfitted(self._source)
        else:
            estimator = self._call_factory(features, columns, needs_restriction)
        _check_classifier(estimator, self.name)
        if not needs_restriction:
            return estimator
        return restrict_to_columns(
            estimator,
            features.select(columns=self._input_columns),
            [self._input_columns.index(column) for column in columns],
            describe_model(self.name),
        )

    def _call_factory(
        self, features: Features, columns: list[int], needs_restriction: bool
    ) -> Estimator:
        if self.takes_feature_names:
            estimator = self._source([features.names[index] for index in columns])
        else:
            estimator = self._source()
        # A factory may return the same estimator or step in every call, so modify only a copy.
        if is_fitted(estimator):
            estimator = clone_unfitted(estimator)
        elif (
            needs_restriction
            or self._random_state is not None
            or self._router.needs_configuration(estimator)
        ):
            estimator = deepcopy(estimator)
        set_missing_seeds(estimator, self._random_state)
        return estimator

    def fit_estimator(
        self, estimator: Estimator, data: Dataset, fold: Fold, X: FeatureTable
    ) -> Estimator:
        """Fit a result of `make` on the fold's training rows of `X`, and return the fitted one."""
        counted_rows = CountedRows.from_dataset(data, fold.train)
        train, frequencies = counted_rows
        if frequencies is not None:
            if accepts_frequency_weights(estimator):
                assert data.weights is not None
                y_train = data.estimator_labels[data.codes[train]]
                X_train = take_rows(X, train)
                fit_with_frequencies(estimator, X_train, y_train, frequencies, data.weights[train])
                return estimator
            # A factory may return another type of estimator for this subset.
            _check_supports_counts(estimator, self.name, data, len(self.columns))
            train = counted_rows.repeat_indices()
        estimator = self._router.configure_estimator(estimator)
        y_train = data.estimator_labels[data.codes[train]]
        fit_with_params(estimator, take_rows(X, train), y_train, data.get_fit_params(train))
        return estimator

    def fit_predict(self, data: Dataset, fold: Fold, subsets: Array, rows: Array) -> FoldResult:
        (subset,) = subsets
        columns = self.feature_groups.get_columns(subset)
        estimator = self.make_estimator(data.features, columns)
        if estimator is None:
            prevalence = data.compute_prevalence(fold.train)
            return FoldResult(prevalence.repeat(len(rows), axis=0)[None])
        if _is_pairwise(estimator):
            if len(columns) != len(data.features):
                raise InputError(
                    describe_model(self.name),
                    "it takes precomputed distances, so X must be a square matrix and has no "
                    "features to leave out. Pass that matrix to cross_compare().",
                )
            columns = fold.train.tolist()
        X = strip_column_names(estimator, data.features.take(columns=columns))
        estimator = self.fit_estimator(estimator, data, fold, X)
        probabilities = predict_class_probabilities(
            estimator, take_rows(X, rows), data.estimator_labels
        )
        return FoldResult(probabilities[None])

    def get_notes(self, data: Dataset, folds: list[Fold], fits: list[FoldResult]) -> list[Note]:
        estimator = self.make_estimator(data.features, self.columns)
        if estimator is None:
            return []
        notes = []
        name = format_value(self.name)
        if any(isinstance(param, FrozenEstimator) for param in iter_nested_params(estimator)):
            message = (
                f"{name} holds a frozen estimator. If that was fitted on these rows, they are not "
                "held out, and the IMV is too high."
            )
            notes.append(Note("frozen", message))
        if data.groups is not None and data.hold_out == "groups":
            class_names = find_ungrouped_inner_cv(self._router.configure_estimator(estimator))
            if class_names:
                message = (
                    f"In {name}, the inner folds of {format_list(class_names)} split groups, which "
                    "favours hyperparameters that overfit."
                )
                notes.append(Note("inner_folds", message, "Give it a splitter such as GroupKFold."))
        return notes

    def has_user_code(self) -> bool:
        return contains_user_code(self._source)

    def get_model_cache_key(self) -> object:
        return self._random_state, self._router.holds_out_groups

    def get_subset_cache_key(self, data: Dataset, subsets: Array) -> object:
        columns = self.feature_groups.get_columns(subsets[0])
        return columns, self.make_estimator(data.features, columns)


def describe_model(name: Label) -> str:
    """Return how an error message refers to the model `name`."""
    return f"the model {format_value(name)}"


def takes_feature_names(factory: Callable[..., object]) -> bool:
    """Return whether a factory has a required positional parameter, for the feature names."""
    return any(
        parameter.default is Parameter.empty and parameter.kind in _POSITIONAL_KINDS
        for parameter in get_parameters(factory).values()
    )


def may_reference_column(source: object, column: Label) -> bool:
    """Return whether a model's parameters name `column`, or include user code that could."""
    if is_estimator(source):
        strings: list[Label] = [
            param for param in iter_nested_params(source) if isinstance(param, str)
        ]
        return contains_user_code(source) or column in strings
    if callable(source) and not takes_feature_names(source):
        return may_reference_column(source(), column)
    return False


def predict_class_probabilities(estimator: Estimator, X: FeatureTable, classes: Array) -> Array:
    """Return a fitted estimator's validated probabilities, in the order of `classes`.

    The shape is (n_rows,) for two classes, and otherwise (n_rows, n_classes).
    """
    predicted = to_numbers(estimator.predict_proba(X), "predict_proba")
    fitted_classes = to_array(estimator.classes_, "classes_").tolist()
    aligned = expand_class_columns(predicted, fitted_classes, classes.tolist())
    source = read_probabilities(aligned, "predict_proba", X.shape[0], "X")
    probabilities, _ = source.read(slice(None))
    if len(classes) == 2:
        return probabilities[:, 1]
    return probabilities


def _check_classifier(estimator: Estimator, model_name: Label) -> None:
    """Raise unless `estimator` is a probabilistic classifier that can be refitted."""
    # Some estimators, such as StackingClassifier, expose the method only once they are fitted.
    has_method = hasattr(type(estimator), "predict_proba") or hasattr(estimator, "predict_proba")
    if not (is_estimator(estimator) and has_method):
        raise InputError(
            describe_model(model_name),
            f"{type(estimator).__name__} lacks fit or predict_proba. Use a probabilistic "
            "classifier, or wrap this one in CalibratedClassifierCV.",
        )
    if isinstance(get_final_step(estimator), FrozenEstimator):
        raise InputError(
            describe_model(model_name),
            "it is frozen, so no fold can be held out of its fit. Pass it unfrozen or, if it was "
            "not fitted on these rows, score its predictions with compare().",
        )


def _check_supports_counts(
    estimator: Estimator, model_name: Label, data: Dataset, n_columns: int
) -> None:
    """Raise unless `estimator` can be fitted on the observations that the rows of `data` count."""
    if _is_pairwise(estimator):
        raise InputError(
            describe_model(model_name),
            "it takes precomputed distances, which cannot be combined with counts. Give each "
            "observation its own row and column of X.",
        )
    if not accepts_frequency_weights(estimator):
        is_sparse = hasattr(data.features.table, "tocsr")
        check_repeated_size(model_name, data, 0 if is_sparse else n_columns)


def _is_pairwise(estimator: Estimator) -> bool:
    """Return whether the estimator's X is a distance or kernel matrix, with a column for each row."""
    try:
        return bool(get_tags(estimator).input_tags.pairwise)
    except AttributeError:
        # A classifier that does not inherit from BaseEstimator has no tags.
        return False
