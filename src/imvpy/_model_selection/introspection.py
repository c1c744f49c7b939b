"""Inspect, clone and seed scikit-learn estimators."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from numbers import Integral
from typing import Any, TypeGuard

from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
lazy from sklearn.model_selection import BaseCrossValidator

from imvpy._types import Seed

# Both are duck-typed: an object need only follow the conventions of the base class.
type Estimator = BaseEstimator
type CrossValidator = BaseCrossValidator


def get_parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """Return a function's parameters, even if its annotations name undefined types."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def is_estimator(value: object) -> TypeGuard[Estimator]:
    """Return whether `value` is an estimator instance, as opposed to a class or a factory."""
    return hasattr(value, "fit") and not isinstance(value, type)


def is_splitter(value: object) -> TypeGuard[CrossValidator]:
    """Return whether `value` is an instance of a cross-validation splitter."""
    return hasattr(value, "split") and not isinstance(value, str | bytes | type)


def get_library_name(value: object) -> str:
    """Return the top-level package that defines the class of `value`."""
    return type(value).__module__.partition(".")[0]


def is_from_library(value: object, library: str) -> bool:
    """Return whether `library` defines the class of `value`. A user's subclass does not count."""
    return get_library_name(value) == library


def get_shallow_params(value: object) -> dict[str, Any]:
    """Return ``get_params(deep=False)``, or an empty dict if `value` is not an estimator.

    A frozen estimator also gives an empty dict, because its parameters must not be modified.
    """
    if is_estimator(value) and hasattr(value, "get_params") and type(value) is not FrozenEstimator:
        return dict(value.get_params(deep=False))
    return {}


def iter_nested_params(value: object) -> Iterator[object]:
    """Yield `value` and, recursively, its steps, search candidates, splitters and parameters."""
    yield value
    children: Iterable[object]
    if isinstance(value, dict):
        children = value.values()
    elif isinstance(value, list | tuple):
        children = value
    else:
        children = get_shallow_params(value).values()
    for child in children:
        yield from iter_nested_params(child)


def contains_estimator(value: object) -> bool:
    """Return whether `value` is an estimator, or a container with one at any depth."""
    if is_estimator(value):
        return True
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list | tuple) and any(map(contains_estimator, value))


def get_final_step(estimator: Estimator) -> Estimator:
    """Return the last step of a possibly nested pipeline, or else `estimator` itself."""
    while isinstance(estimator, Pipeline):
        _, estimator = estimator.steps[-1]
    return estimator


def is_fitted(estimator: Estimator) -> bool:
    """Return whether a classifier has been fitted."""
    classes = getattr(get_final_step(estimator), "classes_", None)
    # An unfitted CatBoost classifier has an empty classes_.
    return classes is not None and len(classes) > 0


def clone_unfitted(estimator: Estimator) -> Estimator:
    """Clone an estimator. One that scikit-learn cannot clone is deep-copied if it is unfitted."""
    try:
        return clone(estimator, safe=False)
    except RuntimeError:
        if is_fitted(estimator):
            raise
        return deepcopy(estimator)


def set_missing_seeds(value: object, random_state: Seed) -> None:
    """Seed every unseeded estimator and splitter in `value`, in place, for reproducibility.

    Only an integer `random_state` is propagated.
    """
    if not isinstance(random_state, Integral):
        return
    seed = int(random_state)
    for component in iter_nested_params(value):
        unseeded_params = [
            name
            for name, param in get_shallow_params(component).items()
            if name.endswith("random_state") and param is None
        ]
        if unseeded_params and is_estimator(component):
            component.set_params(**dict.fromkeys(unseeded_params, seed))
        elif is_splitter(component) and _needs_seed(component):
            component.random_state = seed


def _needs_seed(splitter: CrossValidator) -> bool:
    is_unseeded = hasattr(splitter, "random_state") and splitter.random_state is None
    return is_unseeded and bool(getattr(splitter, "shuffle", True))
