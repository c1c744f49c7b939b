"""The columns that describe how each row was sampled: as the user passed them, and as read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd

from imvpy._types import Array, Column, Table
from imvpy._validation.arrays import (
    check_length,
    describe_column,
    get_column,
    get_column_names,
    is_column_name,
    is_table,
    promote_scalar,
)
from imvpy._validation.errors import (
    MAX_SUBGROUPS,
    InputError,
    check_limit,
    format_value,
)
from imvpy._validation.labels import Factor, argsort_labels, factorize_labels
from imvpy._validation.probabilities import read_weights
from imvpy._validation.target import NumericBinaryOutcome

# A longer list is taken as one label a row, not as several columns.
_MAX_LISTED_COLUMNS = 8


_EXPAND_COUNTS = "The observations in a row are imputed separately, so give each its own row."
_UNSUPPORTED_COMBINATIONS = (
    ("time", "strata", "Omit strata, which is conservative, or score each period as a subgroup."),
    ("imputations", "frequency_weight", _EXPAND_COUNTS),
    ("imputations", "trials", _EXPAND_COUNTS),
)


class Argument(NamedTuple):
    """A user's input, with the name that errors give it."""

    name: str
    value: Any


def _is_column_list(value: object, data: Table | None) -> bool:
    """Return whether `value` lists several columns, as opposed to holding one label a row."""
    if not isinstance(value, list) or not 0 < len(value) <= _MAX_LISTED_COLUMNS:
        return False
    if data is not None and all(map(is_column_name, value)):
        names = get_column_names(data)
        return any(item in names for item in value if isinstance(item, str))
    return any(
        hasattr(item, "__len__")
        and not is_column_name(item)
        and getattr(item, "ndim", 1)
        and len(item) > 1
        for item in value
    )


def is_constant_count(value: object, data: Table | None) -> bool:
    """Return whether `value` is one count for all rows, as opposed to a column or its name."""
    names_column = data is not None and is_column_name(value) and value in get_column_names(data)
    return isinstance(value, Real) and not names_column


def resolve_column(argument_name: str, value: Any, data: Table | None) -> Argument:
    """Return an argument's values, which are taken from `data` if `value` is a column name."""
    if _is_column_list(value, data):
        remedy = "Combine them into one."
        if argument_name == "y":
            remedy = "Analyse each outcome, and pass the results to combine()."
        raise InputError(argument_name, f"it takes one column, not {len(value)}. {remedy}")
    if data is None or not is_column_name(value):
        return Argument(argument_name, promote_scalar(value))
    return Argument(describe_column(value), get_column(data, value, argument_name))


def _name_columns(argument_name: str, columns: Sequence[object]) -> list[Argument]:
    """Name an argument's columns for errors: groups, groups[1], and so on. None is omitted."""
    names = [argument_name, *(f"{argument_name}[{index}]" for index in range(1, len(columns)))]
    pairs = zip(names, columns, strict=False)
    return [Argument(name, column) for name, column in pairs if column is not None]


def _split_columns(argument_name: str, value: Any, data: Table | None) -> list[Argument]:
    """Return the columns of an argument that accepts one column, a list of them or a table."""
    if is_table(value):
        value = [value[name] for name in get_column_names(value)]
    if _is_column_list(value, data):
        return _name_columns(argument_name, value)
    return _name_columns(argument_name, [value])


@dataclass(frozen=True)
class MetadataArguments:
    """The arguments that describe the sampling design, as the user passed them."""

    sample_weight: Column | None = None
    groups: Column | None = None
    strata: Column | None = None
    folds: Column | None = None
    by: Column | None = None
    frequency_weight: Column | float | None = None
    trials: Column | None = None
    time: Column | None = None
    imputations: Column | None = None
    fit_by: Column | None = None

    def __post_init__(self) -> None:
        for first, second, reason in _UNSUPPORTED_COMBINATIONS:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise InputError(first, f"it cannot be combined with {second}. {reason}")

    @property
    def declares_rows(self) -> bool:
        """Whether the user has said how many observations a row is."""
        columns = (self.frequency_weight, self.trials, self.imputations)
        return any(column is not None for column in columns)

    @property
    def declares_single_rows(self) -> bool:
        return isinstance(self.frequency_weight, Real) and self.frequency_weight == 1

    def list_clusters(self, data: Table | None) -> list[Argument]:
        clusters = _split_columns("groups", self.groups, data)
        if len(clusters) + (self.strata is not None) > 2:
            raise InputError(
                "groups",
                "it takes two columns at most, and one with strata. Of nested groups, give the "
                "outermost.",
            )
        if len(clusters) > 1 and self.time is not None:
            raise InputError(
                "groups", "it takes one column with time. Of nested groups, give the outermost."
            )
        return clusters

    def list_subgroups(self, data: Table | None) -> list[Argument]:
        return [*_name_columns("fit_by", [self.fit_by]), *_split_columns("by", self.by, data)]

    def list_counts(self) -> list[Argument]:
        return [
            *_name_columns("frequency_weight", [self.frequency_weight]),
            *_name_columns("trials", [self.trials]),
        ]

    def list_columns(self, data: Table | None) -> list[Argument]:
        """Return every column that was passed."""
        return [
            *_name_columns("sample_weight", [self.sample_weight]),
            *self.list_clusters(data),
            *_name_columns("strata", [self.strata]),
            *_name_columns("folds", [self.folds]),
            *self.list_subgroups(data),
            *_name_columns("time", [self.time]),
            *_name_columns("imputations", [self.imputations]),
            *(count for count in self.list_counts() if not is_constant_count(count.value, data)),
        ]


@dataclass(frozen=True)
class SampleMetadata:
    """How each row was sampled and held out. Every field has one entry a row."""

    weights: Array | None = None
    # One clustering, or two that are crossed or nested. Folds follow the first.
    clusters: tuple[Factor, ...] = ()
    strata: Factor | None = None
    folds: Factor | None = None
    # Each combination of these factors' labels is scored separately.
    subgroups: tuple[Factor, ...] = ()
    # The number of identical observations that each row stands for.
    frequencies: Array | None = None
    # In a Dataset, its categories are in chronological order.
    periods: Factor | None = None
    # The completed copy that each row is in.
    imputations: Factor | None = None

    @property
    def n_imputations(self) -> int:
        return 1 if self.imputations is None else len(self.imputations.categories)

    def compute_repeat_counts(self) -> Array | None:
        """Return `ScoringData.repeat_counts`, for rows that are each scored once."""
        if self.frequencies is not None:
            return 1 / self.frequencies
        if self.imputations is not None:
            return np.full(len(self.imputations), float(self.n_imputations))
        return None

    def list_factors(self) -> list[Argument]:
        """Return each factor, under the name of the argument that it came from."""
        return [
            *_name_columns("groups", self.clusters),
            *_name_columns("strata", [self.strata]),
            *_name_columns("folds", [self.folds]),
            *_name_columns("by", self.subgroups),
            *_name_columns("time", [self.periods]),
            *_name_columns("imputations", [self.imputations]),
        ]

    def take(self, rows: Array) -> SampleMetadata:
        """Return the metadata of the row indices `rows`."""
        selected: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, tuple):
                selected[name] = tuple(factor.take(rows) for factor in value)
            elif value is not None:
                selected[name] = value.take(rows)
        return SampleMetadata(**selected)

    @classmethod
    def concatenate(cls, parts: Sequence[SampleMetadata]) -> SampleMetadata:
        """Stack the metadata of several sets of complete rows, which have the same fields."""
        stacked: dict[str, Any] = {}
        for name, value in vars(parts[0]).items():
            same = [getattr(part, name) for part in parts]
            if isinstance(value, tuple):
                by_column = zip(*same, strict=True)
                stacked[name] = tuple(Factor.concatenate(list(column)) for column in by_column)
            elif isinstance(value, Factor):
                stacked[name] = Factor.concatenate(same)
            elif value is not None:
                stacked[name] = np.concatenate(same)
        return cls(**stacked)


class MetadataReader:
    """Reads metadata columns, and checks their lengths against the outcome's."""

    def __init__(self, outcome: Factor | NumericBinaryOutcome, data: Table | None) -> None:
        self._outcome = outcome
        self._data = data
        # The values that were read, for the check of their pandas indexes.
        self.columns: list[Argument] = []
        # By argument, the name that errors give a numeric column.
        self.column_names: dict[str, str] = {}

    def read_metadata(self, arguments: MetadataArguments) -> SampleMetadata:
        """Return the metadata, which may still have missing values."""
        clusters = arguments.list_clusters(self._data)
        subgroups = arguments.list_subgroups(self._data)
        metadata = SampleMetadata(
            weights=self._read_numbers("sample_weight", arguments.sample_weight),
            clusters=tuple(map(self._read_cluster_factor, clusters)),
            strata=self._read_optional_factor("strata", arguments.strata),
            folds=self._read_optional_factor("folds", arguments.folds),
            subgroups=tuple(self.read_subgroups(*argument) for argument in subgroups),
            frequencies=self._read_frequencies(arguments.frequency_weight),
            periods=self._read_periods(arguments.time),
            imputations=self._read_imputations(arguments.imputations),
        )
        if arguments.fit_by is None or metadata.strata is None:
            return metadata
        # Each level is a survey of its own.
        return replace(metadata, strata=_nest_strata(metadata.strata, metadata.subgroups[0]))

    def read_counts(self, argument_name: str, value: Any) -> Array | None:
        """Return a column of counts, or a constant for every row. Its values are not checked."""
        if is_constant_count(value, self._data):
            value = np.full(len(self._outcome), value)
        return self._read_numbers(argument_name, value)

    def _read_frequencies(self, value: Column | float | None) -> Array | None:
        if is_constant_count(value, self._data) and value == 1:
            return None
        return self.read_counts("frequency_weight", value)

    def _read_periods(self, value: Column | None) -> Factor | None:
        periods = self._read_optional_factor("time", value)
        if (
            periods is None
            or periods.ordered_categories
            or periods.categories.dtype.kind in "iufMm"
        ):
            return periods
        for code, label in enumerate(periods.categories.tolist()):
            if not isinstance(label, Real | date | timedelta | pd.Period):
                raise InputError(
                    periods.name,
                    f"{format_value(label)} is not a number or a date, so the order of the periods "
                    "is unknown. Convert the column, for example with pandas.to_datetime().",
                    periods.find_first_row([code]),
                )
        return periods

    def _resolve_column(self, argument: Argument) -> Argument:
        column = resolve_column(argument.name, argument.value, self._data)
        self.columns.append(column)
        return column

    def _read_numbers(self, argument_name: str, value: Column | None) -> Array | None:
        if value is None:
            return None
        column = self._resolve_column(Argument(argument_name, value))
        self.column_names[argument_name] = column.name
        return read_weights(column.value, column.name, len(self._outcome), self._outcome.name)

    def _read_factor(self, argument: Argument) -> Factor:
        column = self._resolve_column(argument)
        factor = factorize_labels(column.value, column.name)
        check_length(factor.name, len(factor), self._outcome.name, len(self._outcome))
        normalized = factor.normalize_dates()
        if len(normalized.categories) < len(factor.categories):
            return normalized
        return factor

    def _read_cluster_factor(self, argument: Argument) -> Factor:
        # Nesting is detected from the labels' hashes, which must agree across batches.
        return self._read_factor(argument).normalize_dates()

    def _read_optional_factor(self, argument_name: str, value: Column | None) -> Factor | None:
        if value is None:
            return None
        return self._read_factor(Argument(argument_name, value))

    def read_subgroups(self, argument_name: str, value: Any) -> Factor:
        factor = self._read_factor(Argument(argument_name, value))
        check_subgroup_count(factor.name, len(factor.categories))
        return _name_variable(factor, value)

    def _read_imputations(self, value: Column | None) -> Factor | None:
        factor = self._read_optional_factor("imputations", value)
        return None if factor is None else _name_variable(factor, value)


def _nest_strata(strata: Factor, levels: Factor) -> Factor:
    """Give each level its own strata, in the same order. A missing label stays missing."""
    ranks = np.argsort(argsort_labels(strata.categories, strata.ordered_categories))
    keys = levels.codes * float(len(ranks)) + np.append(ranks, np.nan)[strata.codes]
    return factorize_labels(keys, strata.name)


def _name_variable(factor: Factor, value: Any) -> Factor:
    """Record the name of the column or Series `value`, which `factor` was read from."""
    name = value if is_column_name(value) else getattr(value, "name", None)
    return replace(factor, variable_name=name)


def check_subgroup_count(argument_name: str, n_subgroups: int) -> None:
    """Raise InputError if `n_subgroups` exceeds the limit."""
    remedy = "Choose a categorical column, or bin a continuous one."
    check_limit(argument_name, n_subgroups, MAX_SUBGROUPS, "subgroups", remedy)
