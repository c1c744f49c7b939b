"""Attribute a model's IMV to its features."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal

import numpy as np

from imvpy._api.levels import analyze_levels
from imvpy._api.preparation import SplitOptions, prepare_cross_validation, read_fitting_problem
from imvpy._attribution.coalition_scores import (
    CoalitionScorer,
    check_exact_limit,
    compute_coalition_values,
)
from imvpy._attribution.gaussian_process import estimate_shapley
from imvpy._attribution.shapley import (
    compute_exact_shapley,
    enumerate_subsets,
    make_shapley_operator,
)
from imvpy._attribution.shapley_influence import ShapleyInfluence
from imvpy._attribution.subset_sampling import (
    SubsetSample,
    get_minimum_budget,
    make_regression_operator,
)
from imvpy._attribution.surrogates import compute_surrogate_values, make_surrogate_matrix
from imvpy._core.entropy import warn_below_chance
from imvpy._model_selection.cross_validation import CrossValidationRunner, ExecutionOptions
from imvpy._model_selection.model import PreparedModel
from imvpy._model_selection.out_of_fold import predict_out_of_fold
from imvpy._model_selection.parallel import limit_blas_threads
from imvpy._models.builtin import BuiltinModel
from imvpy._models.logistic.fast_path import LogisticRegressionFastPath
from imvpy._progress import with_elapsed_time
from imvpy._results.attribution import Attribution, ShapleyColumns
from imvpy._results.diagnostics import BELOW_CHANCE_FOLDS, make_dropped_note
from imvpy._results.level_attribution import LevelAttribution
from imvpy._results.tables import score_predictions
from imvpy._types import Array, ArrayLike, Column, FilePath, FoldsLike, Label, ModelLike, Table
from imvpy._validation.errors import (
    MAX_EXACT_FEATURES,
    MAX_SAMPLED_FEATURES,
    InputError,
    Note,
    check_limit,
    format_list,
)
from imvpy._validation.metadata import MetadataArguments
from imvpy._validation.parameters import Settings, check_choice, check_count

# With no budget, these decide between exact and sampled values. Timing does not, so runs repeat.
_MAX_DEFAULT_EXACT_SUBSETS = 1 << 10
_MAX_BATCHED_EXACT_FEATURES = 16
_MAX_BATCHED_EXACT_ROWS = 1 << 27
_DEFAULT_BUDGET = 512
_DEFAULT_BATCHED_BUDGET = 2048
_MIN_DEFAULT_SUBSETS_PER_FEATURE = 8
# A variance needs the rows' predictions for only this many subsets.
_MAX_INFLUENCE_SUBSETS = 1 << 10


@with_elapsed_time("Computing")
def attribute(
    model: ModelLike,
    X: Table | ArrayLike,
    y: Column,
    *,
    features: Sequence[Label] | Mapping[str, Label | Sequence[Label]] | None = None,
    budget: int | Literal["exact"] | None = None,
    cv: FoldsLike = 5,
    groups: Column | None = None,
    strata: Column | None = None,
    hold_out: Literal["groups", "rows"] = "groups",
    sample_weight: Column | None = None,
    frequency_weight: Column | None = None,
    trials: Column | None = None,
    time: Column | None = None,
    fit_by: Column | None = None,
    pos_label: Label = None,
    random_state: int | None = 0,
    n_jobs: int | None = None,
    cache: FilePath | None = None,
    missing: Literal["raise", "drop", "impute"] = "raise",
    confidence_level: float = 0.95,
    verbose: bool | None = None,
) -> Attribution:
    """Share a model's held-out IMV over prevalence among its features, as Shapley values.

    The model is refitted on subsets of the features, all on the same folds.

    Parameters
    ----------
    model : estimator, callable or str
        A scikit-learn estimator, a function from the list of columns to one, or a formula, whose
        terms are then the features.
    X : table or array-like
        The features. Estimators receive a table with its names and dtypes.
    y : array-like or column name
        The observed outcome. A column that is named as `y`, `groups` or `sample_weight` is not a feature.
    features : list or mapping, optional
        The columns to use, or each feature's name with the columns that enter together. By default,
        every column.
    budget : int or "exact", optional
        The most subsets to fit. Values are exact if that covers them all, and otherwise sampled. By
        default they are exact where that is quick.
    cv : int, splitter or iterable, default 5
        A number of shuffled, stratified, group-aware folds, any scikit-learn splitter, or
        (train, test) pairs.
    groups : array-like, column name or list of two, optional
        Marks dependent rows, which stay in one fold and count as one unit in the interval.
        Two columns may be crossed, as persons and items are, or nested. Folds hold out the outer of
        two nested groupings, and the first of two crossed ones.
    strata : array-like or column name, optional
        A survey's strata. `groups` are then its clusters, whose labels may repeat across strata.
    hold_out : {"groups", "rows"}, default "groups"
        Whether folds predict new groups, or further rows of known ones. Either way the interval
        treats a group as one unit.
    sample_weight : array-like or column name, optional
        Sampling weights, which reach both the fits and the scores.
    frequency_weight : array-like, column name or int, optional
        The number of identical, independent observations that each row stands for. 1 states that
        the rows are single observations, which skips the checks for tables and stacked copies.
    trials : array-like, column name or int, optional
        Each row's number of trials, of which `y` counts the successes.
    time : array-like or column name, optional
        Each row's period, as a number or a date. The interval allows for autocorrelation, and with
        `groups` the data are a panel.
        A number of folds then gives expanding windows, which train only on earlier periods.
    fit_by : array-like or column name, optional
        Runs a separate analysis in each of its levels, with its own folds, fits and prevalence. The
        table gains ``subgroup``. A level that cannot be fitted gets NaN and a note.
    pos_label : label, optional
        The event. 0/1, booleans, yes/no and true/false need none.
    random_state : int or None, default 0
        Seeds the folds, and any estimator or splitter whose own ``random_state`` is None.
    n_jobs : int, optional
        Fits to run at once. -1 uses every core.
    cache : path, optional
        A directory in which to keep finished fits, so that an interrupted call resumes.
    missing : {"raise", "drop", "impute"}, default "raise"
        With ``"drop"``, only the rows that are complete for every model are kept. With ``"impute"``,
        rows with a missing outcome are dropped, and a formula's missing values take their training
        average. Estimators receive missing features unless those rows are dropped.
    confidence_level : float, default 0.95
        The intervals' nominal coverage.
    verbose : bool, optional
        Whether to show a progress bar. By default one appears after two seconds.

    Returns
    -------
    Attribution
        Its ``table`` has a row a feature, with the columns ``imv``, ``ci_low``, ``ci_high``,
        ``std_error``, ``alone`` and ``drop_one``.

    Raises
    ------
    InputError
        If an input cannot be scored. The message names the argument, the row and the fix.
    FitError
        If a model fails. The message names the model, the fold and the features.

    Warns
    -----
    BelowChanceLikelihoodWarning
        If a likelihood is more than 0.5 nats below chance. The result is then NaN.

    See Also
    --------
    cross_compare : Test whether a feature improves the predictions.
    BinaryIMV : Exact values as a mean over folds.

    References
    ----------
    Yan, Wang, Kanopka, Domingue and Rahal. arXiv 2610.29960. https://arxiv.org/abs/2610.29960

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    >>> result = attribute("`mean radius` + `mean texture`", X, y)
    >>> result.table["feature"].tolist(), result.method
    (['mean radius', 'mean texture'], 'exact')
    """
    check_choice(missing, "missing", ("raise", "drop", "impute"))
    settings = Settings(pos_label=pos_label, missing=missing, confidence_level=confidence_level)
    problem = read_fitting_problem(
        {_get_model_name(model): model},
        X,
        y,
        MetadataArguments(
            sample_weight,
            groups,
            strata,
            frequency_weight=frequency_weight,
            trials=trials,
            time=time,
            fit_by=fit_by,
        ),
        settings,
        SplitOptions(cv, random_state, hold_out),
        selected_features=features,
        fits_subsets=True,
    )
    execution = ExecutionOptions(n_jobs, cache, verbose)
    analyze = partial(_attribute_rows, settings, budget, random_state)
    if problem.levels is None:
        return analyze(prepare_cross_validation(problem, execution))
    by_level = analyze_levels(problem, execution, analyze, keeps_subgroups=False)
    notes = list(problem.data.notes)
    if problem.data.n_dropped:
        notes.append(make_dropped_note(problem.data.n_dropped))
    return LevelAttribution(by_level, problem.levels.variable_name, notes, problem.data.n_dropped)


def _attribute_rows(
    settings: Settings, budget: object, random_state: int | None, runner: CrossValidationRunner
) -> Attribution:
    (prepared,) = runner.models
    n_features = len(prepared.feature_groups)
    n_subsets = _check_budget(budget, n_features) or _choose_budget(prepared, len(runner.data))
    notes = []
    if isinstance(prepared, LogisticRegressionFastPath):
        notes += prepared.check_against_estimator(runner.data, runner.folds)
    predictions = predict_out_of_fold(runner, max_refit_folds=len(runner.folds))
    full_model = score_predictions(predictions, settings)

    sample = None
    if n_subsets >= 2**n_features:
        subsets = enumerate_subsets(n_features)
    else:
        sample = SubsetSample.draw_pairs(n_features, n_subsets, random_state)
        subsets = sample.get_subsets(sample.n_fitted)
    subset_indices, operator = _select_influence_subsets(n_features, sample)
    influence = ShapleyInfluence(predictions, full_model.estimates, subset_indices, operator)
    scorer = CoalitionScorer(runner, subsets)
    scorer.fit_subsets(influence)
    is_unscored = np.isnan(full_model.estimates.means.scores[0, :, :1])
    scores = np.where(is_unscored, np.nan, scorer.compute_pooled_scores())
    values = compute_coalition_values(scores)

    if sample is None:
        shapley = compute_exact_shapley(values.T).T
        sampling_errors = 0 * np.abs(shapley)  # NaN where the value is.
    else:
        shapley, sampling_errors = _estimate_sampled_shapley(runner, sample, values)
    full_index, singletons, complements = _locate_boundary_subsets(n_features, sample is None)
    totals = values[:, full_index]
    columns = ShapleyColumns(
        shapley,
        sampling_errors,
        values[:, singletons],
        totals[:, None] - values[:, complements],
        *influence.compute_limits(shapley, sampling_errors, settings.confidence_level),
    )

    notes += prepared.get_notes(runner.data, runner.folds, scorer.get_diagnostics())
    notes += _diagnose_subsets(prepared, scorer, scores)
    excluded_codes = {BELOW_CHANCE_FOLDS.code, *(note.code for note in notes)}
    notes += [note for note in full_model.notes.list_distinct() if note.code not in excluded_codes]
    return Attribution(columns, totals, scorer.feature_names, full_model, len(subsets), notes)


def _get_model_name(model: object) -> str:
    if isinstance(model, BuiltinModel):
        return model.name
    if isinstance(model, str):
        return model
    return str(getattr(model, "__name__", type(model).__name__))


def _check_budget(budget: object, n_features: int) -> int | None:
    """Return the number of subsets that `budget` allows, or None for the default."""
    if not n_features:
        raise InputError("model", "it has no features to attribute. Give at least one.")
    remedy = "Choose fewer, or group them, with {features}."
    check_limit("features", n_features, MAX_SAMPLED_FEATURES, "features", remedy)
    if budget is None:
        return None
    n_all: int = 2**n_features
    n_subsets = n_all if budget == "exact" else check_count(budget, "budget", 1)
    minimum = min(get_minimum_budget(n_features), n_all)
    if n_subsets < minimum:
        raise InputError(
            "budget", f"{n_subsets} is too small for {n_features} features. Use at least {minimum}."
        )
    if n_subsets >= n_all:
        check_exact_limit(n_features)
    else:
        check_limit("budget", n_subsets, 2**MAX_EXACT_FEATURES, "subsets", "Use a smaller budget.")
    return n_subsets


def _choose_budget(model: PreparedModel, n_rows: int) -> int:
    """Return the default budget, which covers every subset where that is quick.

    A batched fit costs by the `n_rows` of a table of counts, not by its observations.
    """
    n_features = len(model.feature_groups)
    n_all: int = 2**n_features
    if n_all <= _MAX_DEFAULT_EXACT_SUBSETS:
        return n_all
    minimum = _MIN_DEFAULT_SUBSETS_PER_FEATURE * n_features
    if model.batch_size == 1:
        return max(_DEFAULT_BUDGET, minimum)
    if n_features <= _MAX_BATCHED_EXACT_FEATURES and n_all * n_rows <= _MAX_BATCHED_EXACT_ROWS:
        return n_all
    return max(_DEFAULT_BATCHED_BUDGET, minimum)


def _select_influence_subsets(n_features: int, sample: SubsetSample | None) -> tuple[Array, Array]:
    """Return the `subset_indices` and the `operator` of ShapleyInfluence."""
    if sample is not None:
        halves = sample.halves[: min(sample.n_fitted, _MAX_INFLUENCE_SUBSETS // 2)]
        return np.arange(2 * len(halves)), make_regression_operator(halves)
    if 2**n_features <= _MAX_INFLUENCE_SUBSETS:
        return np.arange(2**n_features), make_shapley_operator(n_features)
    sample = SubsetSample.draw_pairs(n_features, _MAX_INFLUENCE_SUBSETS, 0)
    subset_indices = sample.get_subsets(sample.n_fitted) @ (1 << np.arange(n_features))
    return subset_indices, make_regression_operator(sample.halves[: sample.n_fitted])


def _locate_boundary_subsets(n_features: int, is_exact: bool) -> tuple[int, Array, Array]:
    """Return the indices of the full subset, of each feature alone, and of all but each feature."""
    if is_exact:
        full_index = 2**n_features - 1
        singletons = 1 << np.arange(n_features)
        return full_index, singletons, full_index - singletons
    # A sample starts with the empty subset and the singletons, each followed by its complement.
    singletons = 2 + 2 * np.arange(n_features)
    return 1, singletons, singletons + 1


def _estimate_sampled_shapley(
    runner: CrossValidationRunner, sample: SubsetSample, values: Array
) -> Array:
    """Return the Shapley values and their standard errors, as (2, n_contrasts, n_features)."""
    data = runner.data
    (model,) = runner.models
    design = make_surrogate_matrix(data, model)
    subsets = sample.get_subsets()
    # A binary outcome's one contrast is that of class 1.
    first_class = int(data.target.contrast.is_binary)
    estimates = []
    for class_index, class_values in enumerate(values, first_class):
        surrogates = compute_surrogate_values(
            data, runner.folds, model, design, subsets, class_index
        )
        with limit_blas_threads():
            estimates.append(estimate_shapley(sample, class_values, surrogates))
    return np.array(estimates).swapaxes(0, 1)


def _diagnose_subsets(model: PreparedModel, scorer: CoalitionScorer, scores: Array) -> list[Note]:
    notes = []
    if interactions := model.get_interaction_features():
        message = (
            "An interaction stands in for its parts where they are left out, so the share of "
            f"{format_list(interactions)} includes some of their main effects."
        )
        remedy = "Drop one shows what it adds to the other terms."
        notes.append(Note("interaction", message, remedy))
    if subject := scorer.describe_below_chance(scores):
        warn_below_chance(subject)
        message = f"{subject} is too far below chance, so the Shapley values are NaN."
        notes.append(Note("below_chance_subsets", message, "Calibrate or regularise the model."))
    return notes
