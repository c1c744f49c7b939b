"""Adapt an estimator that was written for the whole table to a subset of its columns."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
lazy from sklearn.compose import ColumnTransformer

from imvpy._model_selection.introspection import (
    Estimator,
    contains_estimator,
    get_shallow_params,
    is_from_library,
    iter_nested_params,
)
from imvpy._model_selection.model import FUNCTION_HINT
from imvpy._validation.errors import InputError, format_value
from imvpy._validation.features import Features

# A ColumnTransformer's columns: names, indices, a mask, a slice, or a function of the table.
type ColumnSelector = Any
type ParamGrid = Mapping[str, Iterable[object]]

# Parameters whose lists of numbers are not column indices. Any other list of numbers may be, and
# would silently refer to other columns in a subset.
_NON_COLUMN_PARAMS = re.compile(
    r"class(es|_\w+)|priors|weights|Cs|alphas|l1_ratios|cv|\w+_range|hidden_layer_sizes|degree"
    r"|sampling_strategy|eval_at|vocabulary|devices"
)
# Parameters that may refer to a column by a single integer, or in a file of forced splits.
_COLUMN_PARAMS = re.compile(
    r"(categorical|cat|ignored?)_(feature|column)s?|col(umn)?s?|forced_?splits.*"
)
# A list of numbers in a string, such as "1,0,0" or "[[0, 1]]".
_NUMBER_LIST_TEXT = re.compile(r"[\s(\[{]*-?\d[-\d\s,:()\[\]{}]*")
_SEARCH_SPACE_PARAMS = ("param_grid", "param_distributions")


def restrict_to_columns(
    estimator: Estimator, features: Features, columns: Sequence[int], argument: str
) -> Estimator | None:
    """Rewrite a leading ColumnTransformer, in place, for a table with only `columns` of `features`.

    Return the estimator, or None if it would have no input. Raise an error for `argument` if any
    other parameter may refer to columns by index.
    """
    first_step = _get_first_step(estimator)
    if not isinstance(first_step, ColumnTransformer):
        _check_no_column_indices(estimator, argument)
        return estimator

    transformers = first_step.transformers
    # These selectors can be rewritten, so they are exempt from the check.
    first_step.transformers = [(name, transformer, []) for name, transformer, _ in transformers]
    _check_no_column_indices(estimator, argument)
    first_step.transformers = [
        (name, transformer, _restrict_selector(selector, features, columns))
        for name, transformer, selector in transformers
    ]
    if not _has_input(first_step, len(columns)):
        return None
    return estimator


def _get_first_step(estimator: Estimator) -> Estimator:
    """Return the step that first receives X, inside any pipelines, searches and calibrators."""
    if isinstance(estimator, Pipeline):
        _, first_step = estimator.steps[0]
        return _get_first_step(first_step)
    if is_from_library(estimator, "sklearn"):
        params = get_shallow_params(estimator)
        if "cv" in params and "estimator" in params:
            return _get_first_step(estimator.estimator)
    return estimator


def _has_input(column_transformer: ColumnTransformer, n_columns: int) -> bool:
    """Return whether any of the `n_columns` columns reaches a transformer or the remainder."""
    selected_columns: set[int] = set()
    for _, transformer, selector in column_transformer.transformers:
        if selector != [] and transformer != "drop":
            return True
        selected_columns.update(np.atleast_1d(selector).tolist())
    return column_transformer.remainder != "drop" and len(selected_columns) < n_columns


def _restrict_selector(
    selector: ColumnSelector, features: Features, columns: Sequence[int]
) -> int | list[int]:
    """Convert a selector of the columns of `features` to indices into the subset `columns`."""
    if callable(selector):
        selector = selector(features.table)
    if isinstance(selector, slice) and not _is_positional(selector):
        selector = _convert_name_slice(selector, features)
    if _is_positional(selector):
        selected_columns = np.atleast_1d(np.arange(len(features.names))[selector]).tolist()
    else:
        names = np.atleast_1d(selector).tolist()
        selected_columns = features.find_columns(names, "ColumnTransformer")
    indices = [columns.index(column) for column in selected_columns if column in columns]
    # A scalar selector gives the transformer a one-dimensional input, as text vectorizers need.
    if indices and np.isscalar(selector):
        return indices[0]
    return indices


def _convert_name_slice(selector: slice, features: Features) -> slice:
    """Convert a slice of column names, which includes its end, to a slice of indices."""
    (first,) = features.find_columns([selector.start or features.names[0]], "ColumnTransformer")
    (last,) = features.find_columns([selector.stop or features.names[-1]], "ColumnTransformer")
    return slice(first, last + 1)


def _is_positional(selector: ColumnSelector) -> bool:
    """Return whether a selector consists of indices or a boolean mask."""
    if isinstance(selector, slice):
        return str not in (type(selector.start), type(selector.stop))
    return not callable(selector) and np.asarray(selector).dtype.kind in "iub"


def _check_no_column_indices(estimator: Estimator, argument: str) -> None:
    """Raise if a parameter, at any depth, may refer to columns by index."""
    for component in iter_nested_params(estimator):
        for name, value in get_shallow_params(component).items():
            if name == "transformers":
                if any(_is_positional(selector) for *_, selector in value):
                    raise _make_column_index_error(argument, name)
            elif name in _SEARCH_SPACE_PARAMS:
                for candidate_name, candidate in _iter_search_candidates(value):
                    _check_param(candidate_name, candidate, argument)
            elif not contains_estimator(value):
                _check_param(name, value, argument)


def _iter_search_candidates(grids: ParamGrid | list[ParamGrid]) -> Iterator[tuple[str, object]]:
    """Yield each listed candidate of a search, with its parameter's name without step prefixes."""
    if isinstance(grids, Mapping):
        grids = [grids]
    for grid in grids:
        for name, candidates in grid.items():
            is_distribution = hasattr(candidates, "rvs")
            if not is_distribution:
                for candidate in candidates:
                    yield name.split("__")[-1], candidate


def _check_param(name: str, value: object, argument: str) -> None:
    is_column_reference = _COLUMN_PARAMS.fullmatch(name) and (type(value) is int or "split" in name)
    may_list_columns = _is_number_collection(value) and not _NON_COLUMN_PARAMS.fullmatch(name)
    if is_column_reference or may_list_columns:
        raise _make_column_index_error(argument, f"{name}={format_value(value)}")


def _is_number_collection(value: object) -> bool:
    """Return whether `value` is a slice, or a container or string that lists numbers."""
    if isinstance(value, str):
        return _NUMBER_LIST_TEXT.fullmatch(value) is not None
    if isinstance(value, dict):
        non_string_values = (item for item in value.values() if not isinstance(item, str))
        has_number_keys = _is_number_collection(list(value))
        return has_number_keys or any(map(_is_number_collection, non_string_values))
    if isinstance(value, list | tuple | set | range | np.ndarray):
        return any(
            isinstance(item, Number | np.bool_) or _is_number_collection(item) for item in value
        )
    return isinstance(value, slice)


def _make_column_index_error(argument: str, parameter_text: str) -> InputError:
    return InputError(
        argument,
        f"{parameter_text} may select columns by position, and positions differ in a subset. "
        f"{FUNCTION_HINT}",
    )
