"""Deliver the fit parameters `sample_weight` and `groups` by scikit-learn's metadata routing."""

import sys
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
import sklearn
from sklearn.base import is_classifier
from sklearn.feature_selection import RFECV, SelectorMixin
from sklearn.metrics import get_scorer
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRequest, MetadataRouter, get_routing_for_object
lazy from sklearn.linear_model import LogisticRegression

from imvpy._model_selection.introspection import (
    Estimator,
    clone_unfitted,
    contains_estimator,
    get_parameters,
    get_shallow_params,
    is_estimator,
    is_from_library,
    is_splitter,
    iter_nested_params,
)
from imvpy._model_selection.split import StratifiedGroupSplitter, uses_groups
from imvpy._types import Array, Label, Seed
from imvpy._validation.errors import InputError, format_value
from imvpy._validation.features import FeatureTable

SAMPLE_WEIGHT = "sample_weight"
GROUPS = "groups"
# The number of folds that scikit-learn uses for cv=None.
_DEFAULT_INNER_FOLDS = 5


def fit_with_params(
    estimator: Estimator, X: FeatureTable, y: Array, fit_params: Mapping[str, Array]
) -> None:
    """Fit an estimator that `FitParamRouter` has configured, with the parameters it consumes."""
    consumed_params = {}
    if fit_params:
        consumed_names = _get_consumed_names(estimator, fit_params)
        consumed_params = {name: fit_params[name] for name in consumed_names}
    # None leaves the user's setting unchanged.
    enable_routing = True if consumed_params else None
    with sklearn.config_context(enable_metadata_routing=enable_routing):
        estimator.fit(X, y, **consumed_params)


def find_ungrouped_inner_cv(estimator: Estimator) -> list[str]:
    """Return the class names of a configured estimator's components whose `cv` ignores groups."""
    class_names = []
    for component in iter_nested_params(estimator):
        has_inner_cv = get_shallow_params(component).get("cv", "prefit") != "prefit"
        if has_inner_cv and not _has_group_splitter(component):
            if isinstance(component, RoutingAdapter):
                component = component.adapted_estimator
            class_names.append(type(component).__name__)
    return class_names


@dataclass(frozen=True)
class FitParamRouter:
    """Configures one model's estimators, in place, to consume the dataset's fit parameters."""

    model_name: Label
    # The fit parameters that the dataset has.
    param_names: tuple[str, ...]
    random_state: Seed
    # Whether the labels of every fold are already 0, 1, ..., n_classes - 1.
    labels_are_encoded: bool
    # Whether the outer folds hold out whole groups, in which case inner fold counts must too.
    holds_out_groups: bool

    def needs_configuration(self, estimator: Estimator) -> bool:
        """Return whether `configure_estimator` may modify or wrap `estimator`."""
        return bool(self._get_routed_names(estimator)) or self._needs_label_encoding(estimator)

    def configure_estimator(self, estimator: Estimator) -> Estimator:
        """Set the estimator's metadata requests in place, and return it or an adapter for it."""
        routed_names = self._get_routed_names(estimator)
        if not routed_names and not self._needs_label_encoding(estimator):
            return estimator
        estimator = self._configure_component(estimator, routed_names, is_predictor=True)
        if SAMPLE_WEIGHT in routed_names and not _get_consumed_names(estimator, [SAMPLE_WEIGHT]):
            raise self._make_weights_error(estimator)
        return estimator

    def _get_routed_names(self, estimator: Estimator) -> tuple[str, ...]:
        """Weights are always routed; groups only if some component can use them."""
        routed_names = [
            name
            for name in self.param_names
            if name == SAMPLE_WEIGHT or any(map(_can_use_groups, iter_nested_params(estimator)))
        ]
        return tuple(routed_names)

    def _needs_label_encoding(self, estimator: Estimator) -> bool:
        # Walking an estimator's parameters takes a tenth as long as a small fit.
        if self.labels_are_encoded or "xgboost" not in sys.modules:
            return False
        return any(map(_requires_encoded_labels, iter_nested_params(estimator)))

    def _configure_component(
        self, component: object, routed_names: tuple[str, ...], is_predictor: bool
    ) -> object:
        """Configure every estimator in `component`, and return the replacement for `component`.

        `is_predictor` is false for a preprocessing step, which is weighted only at the user's request.
        """
        if isinstance(component, dict):
            return {
                key: self._configure_component(item, routed_names, is_predictor)
                for key, item in component.items()
            }
        if type(component) is list or type(component) is tuple:
            items = [
                self._configure_component(item, routed_names, is_predictor) for item in component
            ]
            return type(component)(items)
        if not is_estimator(component) or type(component).__name__ == "FrozenEstimator":
            return component

        # A selector that fits a model to choose features is treated as a predictor.
        is_predictor = is_predictor or _is_model_based_selector(component)
        needs_grouped_cv = self.holds_out_groups and GROUPS in routed_names and is_predictor
        if needs_grouped_cv and _has_fold_count(component):
            n_splits = component.cv or _DEFAULT_INNER_FOLDS
            component.set_params(cv=StratifiedGroupSplitter(n_splits, self.random_state))

        if not _is_meta_estimator(component):
            return self._configure_leaf(component, routed_names, is_predictor)
        if isinstance(component, Pipeline):
            return self._configure_pipeline(component, routed_names, is_predictor)
        return self._configure_meta_estimator(component, routed_names, is_predictor)

    def _configure_leaf(
        self, estimator: Estimator, routed_names: tuple[str, ...], is_predictor: bool
    ) -> Estimator:
        """Configure an estimator that does not route metadata to others."""
        # The user's set_fit_request(sample_weight=False) takes precedence.
        if not is_predictor or _get_request(estimator, "fit", SAMPLE_WEIGHT) is False:
            _set_missing_requests(estimator, routed_names, request_weights=False)
            return estimator
        if SAMPLE_WEIGHT in routed_names and not _has_parameter(estimator.fit, SAMPLE_WEIGHT):
            raise self._make_weights_error(estimator)
        user_enabled_routing = sklearn.get_config()["enable_metadata_routing"]
        enable_routing = user_enabled_routing and not is_from_library(estimator, "sklearn")
        return RoutingAdapter(estimator, routed_names, enable_routing)

    def _configure_pipeline(
        self, pipeline: Pipeline, routed_names: tuple[str, ...], is_predictor: bool
    ) -> Pipeline:
        self._check_resampling_steps(pipeline, routed_names)
        configured_steps = []
        for index, (name, step) in enumerate(pipeline.steps):
            is_final = index == len(pipeline.steps) - 1
            configured = self._configure_component(step, routed_names, is_predictor and is_final)
            configured_steps.append((name, configured))
        pipeline.steps = configured_steps
        return pipeline

    def _configure_meta_estimator(
        self, estimator: Estimator, routed_names: tuple[str, ...], is_predictor: bool
    ) -> Estimator:
        params = get_shallow_params(estimator)
        if "final_estimator" in params and params["final_estimator"] is None:
            # StackingClassifier would pass its default every fit parameter, including groups.
            params["final_estimator"] = LogisticRegression()
        for name, value in params.items():
            if contains_estimator(value):
                configured = self._configure_component(value, routed_names, is_predictor)
                setattr(estimator, name, configured)
        if isinstance(estimator, RFECV) and is_classifier(estimator.estimator):
            params["scoring"] = params["scoring"] or "accuracy"
        if SAMPLE_WEIGHT in routed_names and "scoring" in params:
            estimator.scoring = self._make_weighted_scoring(params["scoring"])
        _set_missing_requests(estimator, routed_names, request_weights=is_predictor)

        needs_groups = GROUPS in routed_names and _has_group_splitter(estimator)
        if needs_groups and not _routes_to_splitter(estimator):
            return RoutingAdapter(estimator, routed_names, enable_routing=True)
        return estimator

    def _check_resampling_steps(self, pipeline: Pipeline, routed_names: tuple[str, ...]) -> None:
        """Raise if a step resamples the rows before weights or groups are used."""
        for index, (_, step) in enumerate(pipeline.steps):
            if not hasattr(step, "fit_resample"):
                continue
            if SAMPLE_WEIGHT in routed_names:
                raise self._make_weights_error(step)
            later_components = iter_nested_params(pipeline.steps[index + 1 :])
            if GROUPS in routed_names and any(map(_can_use_groups, later_components)):
                raise InputError(
                    GROUPS,
                    f"{type(step).__name__}, in the model {format_value(self.model_name)}, "
                    "resamples the rows, so later steps cannot receive their groups. Wrap the "
                    "whole pipeline in the search.",
                )

    def _make_weighted_scoring(self, scoring: object) -> object:
        """Return an equivalent `scoring` argument whose scorers request `sample_weight`."""
        if scoring is None:
            return None
        if isinstance(scoring, list | tuple | set):
            scoring = {name: name for name in scoring}
        if isinstance(scoring, dict):
            return {name: self._make_weighted_scoring(scorer) for name, scorer in scoring.items()}
        scorer = deepcopy(get_scorer(scoring))
        # scikit-learn's scorers have no public accessor for their metric.
        score_function = getattr(scorer, "_score_func", scorer)
        if not _has_parameter(score_function, SAMPLE_WEIGHT):
            raise self._make_weights_error(score_function)
        if not hasattr(scorer, "set_score_request"):
            return _WeightedScorer(scorer)
        with sklearn.config_context(enable_metadata_routing=True):
            return scorer.set_score_request(sample_weight=True)

    def _make_weights_error(self, component: object) -> InputError:
        component_name = getattr(component, "__name__", type(component).__name__)
        return InputError(
            SAMPLE_WEIGHT,
            f"{component_name}, in the model {format_value(self.model_name)}, cannot be fitted "
            "with weights. Use one that takes sample_weight, or omit the weights.",
        )


class RoutingAdapter:
    """A proxy for an estimator, which supplies what metadata routing alone cannot.

    It requests weights and groups, converts groups to explicit inner folds, and encodes labels for
    XGBoost. The estimator runs with routing set to `enable_routing`, on which its code may depend.
    """

    def __init__(
        self, estimator: Estimator, routed_names: tuple[str, ...], enable_routing: bool
    ) -> None:
        # The name "estimator" would shadow a meta-estimator's attribute.
        self.adapted_estimator = estimator
        self._routed_names = routed_names
        self._enable_routing = enable_routing

    def __getattr__(self, name: str) -> Any:
        # While an instance is copied or unpickled, it has no attributes yet.
        if name.startswith("__") or name == "adapted_estimator":
            raise AttributeError(name)
        return getattr(self.adapted_estimator, name)

    def __sklearn_clone__(self) -> RoutingAdapter:
        estimator = clone_unfitted(self.adapted_estimator)
        return RoutingAdapter(estimator, self._routed_names, self._enable_routing)

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.adapted_estimator)

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def set_params(self, **params: object) -> Self:
        self.adapted_estimator.set_params(**params)
        return self

    def get_metadata_routing(self) -> MetadataRequest:
        request = MetadataRequest(owner=type(self.adapted_estimator).__name__)
        for name in self._routed_names:
            request.fit.add_request(param=name, alias=True)
        request.score.add_request(param=SAMPLE_WEIGHT, alias=True)
        return request

    def fit(
        self,
        X: FeatureTable,
        y: Array,
        sample_weight: Array | None = None,
        groups: Array | None = None,
    ) -> Self:
        estimator = self.adapted_estimator
        if _requires_encoded_labels(estimator):
            self.classes_, y = np.unique(y, return_inverse=True)
        fit_params = {}
        if sample_weight is not None:
            fit_params[SAMPLE_WEIGHT] = sample_weight
        if groups is not None:
            fit_params[GROUPS] = groups
            if _has_group_splitter(estimator) and not _get_consumed_names(estimator, [GROUPS]):
                estimator.set_params(cv=list(estimator.cv.split(X, y, groups)))
        with sklearn.config_context(enable_metadata_routing=self._enable_routing):
            consumed_names = _get_consumed_names(estimator, fit_params)
            estimator.fit(X, y, **{name: fit_params[name] for name in consumed_names})
        self._fitted = True
        return self

    def fit_transform(self, X: FeatureTable, y: Array, **fit_params: Array) -> FeatureTable:
        self.fit(X, y, **fit_params)
        return self.adapted_estimator.transform(X)

    def predict(self, X: FeatureTable) -> Array:
        predictions: Array = self.adapted_estimator.predict(X)
        if _requires_encoded_labels(self.adapted_estimator):
            return self.classes_[predictions]
        return predictions

    def score(self, X: FeatureTable, y: Array, sample_weight: Array | None = None) -> float:
        if _requires_encoded_labels(self.adapted_estimator):
            y = np.searchsorted(self.classes_, y)
        score_params = {}
        if sample_weight is not None:
            score_params[SAMPLE_WEIGHT] = sample_weight
        with sklearn.config_context(enable_metadata_routing=self._enable_routing):
            score: float = self.adapted_estimator.score(X, y, **score_params)
        return score


class _WeightedScorer:
    """Requests `sample_weight` for a scoring function, which cannot set metadata requests."""

    def __init__(self, function: Callable[..., float]) -> None:
        self.function = function

    def __call__(
        self, estimator: Estimator, X: FeatureTable, y: Array, sample_weight: Array | None = None
    ) -> float:
        return self.function(estimator, X, y, sample_weight=sample_weight)

    def get_metadata_routing(self) -> MetadataRequest:
        request = MetadataRequest(owner="scoring")
        request.score.add_request(param=SAMPLE_WEIGHT, alias=True)
        return request


def _get_consumed_names(estimator: Estimator, param_names: Iterable[str]) -> list[str]:
    """Return those of `param_names` that the estimator's `fit` accepts or routes."""
    if isinstance(estimator, RoutingAdapter) or _is_meta_estimator(estimator):
        return list(get_routing_for_object(estimator).consumes("fit", list(param_names)))
    return [name for name in param_names if _has_parameter(estimator.fit, name)]


def _get_request(estimator: Estimator, method: str, param_name: str) -> object:
    """Return what ``set_<method>_request`` has set for a parameter, or None if it is unset."""
    # get_metadata_routing() would also report the class's defaults.
    requests = getattr(estimator, "_metadata_request", None)
    if requests is None:
        return None
    return getattr(requests, method).requests.get(param_name)


def _set_missing_requests(
    estimator: Estimator, routed_names: tuple[str, ...], request_weights: bool
) -> None:
    """Set the fit and score requests that the user has not. Groups are always requested."""
    missing_requests = [
        (method, name)
        for method in ("fit", "score")
        for name in routed_names
        if _get_request(estimator, method, name) is None
    ]
    with sklearn.config_context(enable_metadata_routing=True):
        for method, name in missing_requests:
            set_request = getattr(estimator, f"set_{method}_request", None)
            if set_request and _has_parameter(set_request, name):
                set_request(**{name: request_weights or name == GROUPS})


def _has_parameter(function: Callable[..., object], name: str) -> bool:
    return name in get_parameters(function)


def _is_meta_estimator(estimator: Estimator) -> bool:
    """Return whether an estimator contains others and can route metadata to them."""
    if not any(map(contains_estimator, get_shallow_params(estimator).values())):
        return False
    try:
        return isinstance(get_routing_for_object(estimator), MetadataRouter)
    except NotImplementedError as error:
        # The error may come from a sub-estimator, which a RoutingAdapter will replace.
        return not str(error).startswith(type(estimator).__name__)


def _is_model_based_selector(estimator: Estimator) -> bool:
    return isinstance(estimator, SelectorMixin) and _is_meta_estimator(estimator)


def _requires_encoded_labels(component: object) -> bool:
    """XGBoost, unlike other classifiers, accepts only the labels 0, 1, ..., n_classes - 1."""
    return any(base.__name__ == "XGBClassifier" for base in type(component).__mro__)


def _has_fold_count(estimator: Estimator) -> bool:
    """Return whether a scikit-learn estimator's `cv` is an integer or the default."""
    params = get_shallow_params(estimator)
    if "cv" not in params or not is_from_library(estimator, "sklearn"):
        return False
    return params["cv"] is None or isinstance(params["cv"], Integral)


def _has_group_splitter(component: object) -> bool:
    cv = get_shallow_params(component).get("cv")
    return is_splitter(cv) and uses_groups(cv)


def _can_use_groups(component: object) -> bool:
    return is_estimator(component) and (
        _has_fold_count(component)
        or _has_group_splitter(component)
        or _has_parameter(component.fit, GROUPS)
    )


def _routes_to_splitter(estimator: Estimator) -> bool:
    return any(name == "splitter" for name, _ in get_routing_for_object(estimator))
