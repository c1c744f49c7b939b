"""Cross-validation setup and change detection, shared by `BinaryIMV` and `MulticlassIMV`."""

from collections.abc import Sequence
from typing import Final, NamedTuple, Protocol

from imvpy._api.preparation import read_fitting_problem
from imvpy._types import Label, ModelLike, Seed, Splitter, Table
from imvpy._validation.arrays import get_column, get_column_names
from imvpy._validation.errors import InputError
from imvpy._validation.features import Features, find_indices, make_target_leakage_error
from imvpy._validation.metadata import MetadataArguments
from imvpy._validation.parameters import Settings
lazy from imvpy._api.preparation import SplitOptions, prepare_cross_validation
lazy from imvpy._model_selection.cross_validation import CrossValidationRunner, ExecutionOptions
lazy from imvpy._model_selection.fingerprint import compute_fingerprint
lazy from imvpy._model_selection.introspection import is_estimator
lazy from imvpy._models.estimator import takes_feature_names

MAX_LISTED_FOLDS: Final = 20

_FEATURES_ARGUMENT: Final = "optional_explanatory_variables"


class Evaluator(Protocol):
    """The public attributes that `BinaryIMV` and `MulticlassIMV` have in common."""

    data: Table
    outcome_variable: Label
    optional_explanatory_variables: Sequence[Label] | None
    model_creator: ModelLike
    n_jobs: int | None
    verbose: bool


class InputSnapshot(NamedTuple):
    """The inputs of an evaluator's fits. Cached results are valid while snapshots are equal."""

    model_creator: ModelLike
    fingerprint: str


def find_feature_indices(evaluator: Evaluator) -> list[int]:
    """Validate an evaluator's column names, and return the column index of each feature."""
    column_names = get_column_names(evaluator.data)
    outcome_name = evaluator.outcome_variable
    # Raises unless exactly one column has this name.
    get_column(evaluator.data, outcome_name, "outcome_variable")

    feature_names = evaluator.optional_explanatory_variables
    if feature_names is None:
        return [index for index, name in enumerate(column_names) if name != outcome_name]
    if isinstance(feature_names, str):
        feature_names = [feature_names]
    feature_names = list(feature_names)
    if outcome_name in feature_names:
        raise make_target_leakage_error(_FEATURES_ARGUMENT, outcome_name)
    return find_indices(feature_names, column_names, _FEATURES_ARGUMENT, "column")


def make_runner(
    evaluator: Evaluator,
    splitter: Splitter,
    seed: Seed,
    *,
    fit_subsets: bool = False,
    sort_classes: bool = False,
) -> CrossValidationRunner:
    """Prepare the cross-validation of an evaluator's model.

    `seed` is applied to an estimator instance, but not to an estimator that a factory returns.
    `fit_subsets` prepares the model to be fitted on many feature subsets. `sort_classes` sorts the
    classes even if the outcome is an ordered categorical.
    """
    feature_indices = find_feature_indices(evaluator)
    if not feature_indices:
        raise InputError(_FEATURES_ARGUMENT, "there are no features. Name at least one column.")
    table = Features.read(evaluator.data, "data")
    outcome_index = table.names.index(evaluator.outcome_variable)
    if not is_estimator(evaluator.model_creator):
        seed = None
    problem = read_fitting_problem(
        {"model_creator": evaluator.model_creator},
        table.select(None, [*feature_indices, outcome_index]),
        evaluator.outcome_variable,
        # The evaluators have no design options. A float cannot be a column's name.
        MetadataArguments(frequency_weight=1.0),
        Settings(),
        SplitOptions(splitter, seed),
        fits_subsets=fit_subsets,
        sorts_classes=sort_classes,
    )
    execution = ExecutionOptions(evaluator.n_jobs, verbose=bool(evaluator.verbose))
    return prepare_cross_validation(problem, execution)


def take_snapshot(evaluator: Evaluator, *split_settings: object) -> InputSnapshot:
    """Fingerprint an evaluator's inputs by content, so that in-place changes are detected."""
    creator = evaluator.model_creator
    model: object = creator
    if callable(creator) and not is_estimator(creator) and not takes_feature_names(creator):
        # A factory's parameters are visible only in the estimator that it returns.
        model = creator()
    column_names = (evaluator.outcome_variable, evaluator.optional_explanatory_variables)
    fingerprint = compute_fingerprint([model, evaluator.data, column_names, split_settings])
    return InputSnapshot(creator, fingerprint)
