"""The first step of every workflow that fits models: from its arguments to a runner."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from imvpy._inference.statistics import check_result_size
from imvpy._model_selection.cross_validation import CrossValidationRunner, ExecutionOptions
from imvpy._model_selection.grouping import select_held_out_grouping
from imvpy._model_selection.model import FitOptions, ModelSpec, PreparedModel
from imvpy._model_selection.split import make_folds
from imvpy._models.builtin import BuiltinModel, BuiltinSpec
from imvpy._models.estimator import EstimatorModel, EstimatorSpec, may_reference_column
from imvpy._models.formula.parser import Formula
from imvpy._models.irt.item_model import ItemMeans, ItemModelSpec
from imvpy._models.irt.item_response import ItemResponse
from imvpy._models.logistic.fast_path import make_fast_path
from imvpy._models.logistic.formula_spec import FormulaSpec
from imvpy._types import Array, Column, FoldsLike, Label, Seed, Table
from imvpy._validation.arrays import check_length, check_not_empty, describe_column, is_table
from imvpy._validation.dataset import Dataset, HoldOut, MissingInputs, map_error_rows, read_dataset
from imvpy._validation.features import (
    FeatureGroups,
    Features,
    FeatureSelection,
    read_feature_groups,
)
from imvpy._validation.labels import Factor, GroupKeys, check_class_count, factorize_labels
from imvpy._validation.metadata import (
    Argument,
    MetadataArguments,
    MetadataReader,
    is_constant_count,
    resolve_column,
)
from imvpy._validation.parameters import Settings, check_choice
from imvpy._validation.target import Target, check_not_proportions
from imvpy._validation.undeclared_designs import (
    check_imputation_column,
    check_stacked_copies,
    is_contingency_table,
    make_contingency_table_error,
)
lazy from imvpy._models.mixed.model import MixedEffectsSpec

# This many features suffice to tell the rows apart.
_MAX_CHECKED_FEATURES = 30


class SplitOptions(NamedTuple):
    """How the rows are divided into folds. `random_state` also seeds the models."""

    cv: FoldsLike
    random_state: Seed
    hold_out: HoldOut = "groups"
    # A column that identifies a row within its group, so that folds do not depend on row order.
    key_column: Label = None


class FittingProblem(NamedTuple):
    """Validated rows, and the models to fit on them."""

    data: Dataset
    specs: list[ModelSpec]
    split: SplitOptions
    fit_options: FitOptions
    # With `fit_by`, that column before any row was dropped. It is the first of the subgroups.
    levels: Factor | None


def prepare_cross_validation(
    problem: FittingProblem, execution: ExecutionOptions
) -> CrossValidationRunner:
    """Make the folds, and prepare the models."""
    data, specs, split, fit_options, _ = problem
    with map_error_rows(data.kept_rows):
        data, folds = make_folds(
            split.cv, data, split.random_state, _rank_keys(data, split.key_column)
        )
    with map_error_rows(data.kept_rows):
        prepared_models = [spec.prepare(data, fit_options) for spec in specs]
    if fit_options.fits_subsets:
        prepared_models = [_select_fast_path(model, data) for model in prepared_models]
    return CrossValidationRunner(data, folds, prepared_models, execution)


def read_fitting_problem(
    models: Mapping[Any, object],
    X: object,
    y: Column | Label,
    metadata_arguments: MetadataArguments,
    settings: Settings,
    split: SplitOptions,
    *,
    selected_features: FeatureSelection = None,
    fits_subsets: bool = False,
    sorts_classes: bool = False,
) -> FittingProblem:
    """Validate the rows, and resolve the models against the columns.

    `selected_features` is `attribute`'s `features`. `fits_subsets` says that the models will be
    fitted on many feature subsets. With `sorts_classes`, an ordered outcome's order is ignored.
    """
    check_choice(split.hold_out, "hold_out", ("groups", "rows"))
    if metadata_arguments.time is not None:
        # Later periods are predicted for the same groups.
        split = split._replace(hold_out="rows")
    features = Features.read(X)
    table = _get_named_table(X, features)
    check_imputation_column(table, metadata_arguments)
    y_column = resolve_column("y", y, table)
    clusters = metadata_arguments.list_clusters(table)
    grouping = select_held_out_grouping(clusters, table, split.hold_out)
    reserved, opt_in = _classify_named_columns(
        y, metadata_arguments, table, split.hold_out, grouping.column_index
    )
    outcome_name = reserved.get("y", getattr(y_column.value, "name", None))
    features = features.drop_reserved_columns(reserved, outcome_name)

    specs = []
    for name, model in models.items():
        spec = _make_model_spec(name, model, features, selected_features, opt_in)
        features.check_target_leakage(y_column.value, spec.columns, isinstance(model, str))
        specs.append(spec)

    used_columns = sorted({index for spec in specs for index in spec.columns})
    required_columns = {index for spec in specs for index in spec.required_columns}
    missing = MissingInputs(
        settings.missing,
        partial(_mark_missing_features, features, required_columns),
        partial(_mark_missing_features, features, used_columns),
    )
    outcome = _read_outcome(y_column, len(features), metadata_arguments, settings)
    inputs = [y_column, Argument("X", features.table)]
    data = read_dataset(outcome, metadata_arguments, table, inputs, missing)
    data = grouping.reorder_clusters(data)

    with map_error_rows(data.kept_rows):
        data = replace(
            data,
            features=features.select(data.kept_rows),
            target=_resolve_target(data, settings, sorts_classes),
            hold_out=split.hold_out,
        )
        _, subgroup_keys = GroupKeys(data.metadata.subgroups).factorize()
        check_result_size(len(subgroup_keys), data.target.contrast.n_contrasts, len(specs))
        if not metadata_arguments.declares_rows:
            _check_single_observations(data, used_columns)
    levels = None
    if metadata_arguments.fit_by is not None:
        levels = MetadataReader(outcome, table).read_subgroups("fit_by", metadata_arguments.fit_by)
    fit_options = FitOptions(split.random_state, settings.missing == "impute", fits_subsets)
    return FittingProblem(data, specs, split, fit_options, levels)


def _rank_keys(data: Dataset, key_column: Label) -> Array | None:
    """Return the rank of each row's label in `key_column`, whatever the order of its categories."""
    if key_column not in data.features.names:
        return None
    column = data.features.get_column(data.features.names.index(key_column))
    keys = factorize_labels(column, describe_column(key_column)).require_complete()
    return replace(keys, ordered_categories=None).sort_categories().codes


def _get_named_table(X: Any, features: Features) -> Table | None:
    """Return the table in which arguments may name columns, or None if X has no column names."""
    if not features.is_named:
        return None
    table: Table = X if is_table(X) else features.table
    if isinstance(table, pd.DataFrame):
        # Features converts names of mixed types to text.
        table = table.set_axis(features.names, axis=1)
    return table


def _classify_named_columns(
    y: object,
    arguments: MetadataArguments,
    table: Table | None,
    hold_out: HoldOut,
    held_out_index: int,
) -> tuple[dict[str, Label], list[Label]]:
    """Classify the columns that `y` and the metadata arguments name.

    Return those that no model may use, by argument, and those that an estimator receives only if
    it names them. A subgroup's column is an ordinary feature.
    """
    clusters = arguments.list_clusters(table)
    reserved = [Argument("y", y), Argument("sample_weight", arguments.sample_weight)]
    reserved.append(Argument("imputations", arguments.imputations))
    if not is_constant_count(arguments.frequency_weight, table):
        reserved.append(Argument("frequency_weight", arguments.frequency_weight))
    if clusters and hold_out == "groups":
        held_out = clusters.pop(held_out_index)
        reserved.append(Argument("groups", held_out.value))
    # Training rows show these columns' labels, so a model may legitimately use them.
    shared = [
        arguments.strata,
        arguments.time,
        arguments.fit_by,
        *(cluster.value for cluster in clusters),
    ]
    if not is_constant_count(arguments.trials, table):
        shared.append(arguments.trials)
    by_columns = replace(arguments, fit_by=None).list_subgroups(table)
    subgroups = [value for _, value in by_columns if np.isscalar(value)]
    return (
        {name: value for name, value in reserved if np.isscalar(value)},
        [value for value in shared if np.isscalar(value) and value not in subgroups],
    )


def _make_model_spec(
    name: Label,
    source: object,
    features: Features,
    selection: FeatureSelection,
    optional_columns: Sequence[Label],
) -> ModelSpec:
    """Resolve a formula, an estimator, an estimator factory or a built-in model against `features`.

    `selection` names the columns or terms to use. By default an estimator gets every column,
    except those of `optional_columns` that it does not reference.
    """
    if isinstance(source, str):
        return _make_formula_spec(name, source, features, selection)
    # A subclass of ItemResponse may override its methods, so it is treated as any other estimator.
    if type(source) is ItemResponse or type(source) is ItemMeans:
        return ItemModelSpec(name, source, features)
    if isinstance(source, BuiltinModel):
        feature_groups = read_feature_groups(source.columns, features.names, "column")
        return BuiltinSpec(name, feature_groups, source.name)
    return _make_estimator_spec(name, source, features, selection, optional_columns)


def _make_formula_spec(
    name: Label, text: str, features: Features, selection: FeatureSelection
) -> ModelSpec:
    formula = Formula(text, features)
    feature_groups = FeatureGroups()
    if formula.term_names:
        feature_groups = read_feature_groups(
            selection, formula.term_names, "term", formula.match_term_name
        )
    if formula.random_terms:
        return MixedEffectsSpec(name, feature_groups, formula, features)
    return FormulaSpec(name, feature_groups, formula)


def _make_estimator_spec(
    name: Label,
    source: object,
    features: Features,
    selection: FeatureSelection,
    optional_columns: Sequence[Label],
) -> EstimatorSpec:
    selected_columns = []
    if selection is not None:
        selected_columns = read_feature_groups(selection, features.names, "column").get_columns()
    unreferenced_names = [
        column for column in optional_columns if not may_reference_column(source, column)
    ]
    input_columns = [
        index
        for index, column in enumerate(features.names)
        if column not in unreferenced_names or index in selected_columns
    ]
    if selection is None:
        selection = [features.names[index] for index in input_columns]
    feature_groups = read_feature_groups(selection, features.names, "column")
    return EstimatorSpec(name, feature_groups, source, input_columns)


def _mark_missing_features(features: Features, columns: Iterable[int]) -> list[Array]:
    return [features.get_column(index).isna().to_numpy() for index in columns]


def _check_single_observations(data: Dataset, used_columns: Sequence[int]) -> None:
    """Raise if the rows are plainly a contingency table, or stacked copies."""

    def read_columns() -> list[pd.Series]:
        if len(data.features.table.shape) > 2:
            return []
        return list(map(data.features.get_column, used_columns[:_MAX_CHECKED_FEATURES]))

    if is_contingency_table(data, read_columns):
        raise make_contingency_table_error()
    check_stacked_copies(data, read_columns)


def _read_outcome(
    y: Argument, n_feature_rows: int, arguments: MetadataArguments, settings: Settings
) -> Factor:
    outcome = factorize_labels(y.value, y.name)
    check_not_empty(y.name, len(outcome))
    check_length("X", n_feature_rows, y.name, len(outcome))
    if arguments.trials is None:
        if settings.classes is None and not arguments.declares_single_rows:
            check_not_proportions(outcome, allow_partial_credit=True)
        check_class_count(y.name, len(outcome.categories))
    return outcome


def _resolve_target(data: Dataset, settings: Settings, sorts_classes: bool) -> Target:
    outcome = data.outcome
    assert isinstance(outcome, Factor)
    if sorts_classes:
        outcome = replace(outcome, ordered_categories=None)
    return Target.from_outcome(outcome, settings)


def _select_fast_path(model: PreparedModel, data: Dataset) -> PreparedModel:
    """Return the batched solver in place of a LogisticRegression that it solves exactly."""
    if isinstance(model, EstimatorModel):
        return make_fast_path(model, data) or model
    return model
