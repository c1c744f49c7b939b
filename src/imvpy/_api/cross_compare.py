"""Compare models by cross-validation."""

from collections.abc import Mapping
from typing import Literal

from imvpy._api.levels import analyze_levels
from imvpy._api.preparation import SplitOptions, prepare_cross_validation, read_fitting_problem
from imvpy._core.log_likelihood import EPSILON
from imvpy._inference.estimates import estimate_covariance
from imvpy._inference.intervals import compute_intervals
from imvpy._inference.statistics import compute_statistics
from imvpy._model_selection.cross_validation import ExecutionOptions
from imvpy._model_selection.out_of_fold import OutOfFoldPredictions, predict_out_of_fold
from imvpy._model_selection.separate_fits import SeparateFits
from imvpy._progress import with_elapsed_time
from imvpy._results.comparison import Comparison
from imvpy._results.tables import ComparisonTables
from imvpy._types import (
    ArrayLike,
    Column,
    ContrastName,
    FilePath,
    FoldsLike,
    Label,
    ModelLike,
    Table,
)
from imvpy._validation.errors import InputError
from imvpy._validation.metadata import MetadataArguments
from imvpy._validation.parameters import Settings, check_choice, check_model_names


@with_elapsed_time("Computing")
def cross_compare(
    models: Mapping[Label, ModelLike] | Mapping[str, ModelLike],
    X: Table | ArrayLike,
    y: Column,
    *,
    cv: FoldsLike = 5,
    random_state: int | None = 0,
    n_jobs: int | None = None,
    cache: FilePath | None = None,
    baseline: Label = "prevalence",
    contrast: ContrastName | None = None,
    classes: ArrayLike | None = None,
    pos_label: Label = None,
    sample_weight: Column | None = None,
    groups: Column | None = None,
    strata: Column | None = None,
    hold_out: Literal["groups", "rows"] = "groups",
    by: Column | None = None,
    frequency_weight: Column | None = None,
    trials: Column | None = None,
    time: Column | None = None,
    imputations: Column | None = None,
    fit_by: Column | None = None,
    missing: Literal["raise", "drop", "impute"] = "raise",
    confidence_level: float = 0.95,
    epsilon: float = EPSILON,
    verbose: bool | None = None,
) -> Comparison:
    """Fit models on the same folds, and compare their pooled held-out predictions.

    Parameters
    ----------
    models : mapping
        Each model by its name: a scikit-learn estimator, a function that makes one, or a formula,
        which means unpenalised logistic regression.
    X : table or array-like
        The features. Estimators receive a table with its names and dtypes.
    y : array-like or column name
        The observed outcome. A column that is named as `y`, `groups` or `sample_weight` is not a feature.
    cv : int, splitter or iterable, default 5
        A number of shuffled, stratified, group-aware folds, any scikit-learn splitter, or
        (train, test) pairs.
    random_state : int or None, default 0
        Seeds the folds, and any estimator or splitter whose own ``random_state`` is None.
    n_jobs : int, optional
        Fits to run at once. -1 uses every core.
    cache : path, optional
        A directory in which to keep finished fits, so that an interrupted call resumes.
    baseline : str, a model's name or a probability, default "prevalence"
        What each model is compared with. ``"previous"`` is a ladder that starts at prevalence.
        ``"uniform"`` guesses among the classes to which some model gives a positive probability.
        Without `by`, prevalence is learnt from each fold's training rows.
        ``"training_prevalence"`` uses that with `by` too.
    contrast : {"one_vs_rest", "pairwise", "threshold"}, optional
        How more than two classes are scored. The default is one class against the rest.
    classes : sequence, optional
        The order of the classes, from lowest to highest.
    pos_label : label, optional
        The event. 0/1, booleans, yes/no and true/false need none.
    sample_weight : array-like or column name, optional
        Sampling weights, which reach both the fits and the scores.
    groups : array-like, column name or list of two, optional
        Marks dependent rows, which stay in one fold and count as one unit in the interval.
        Two columns may be crossed, as persons and items are, or nested. Folds hold out the outer of
        two nested groupings, and the first of two crossed ones.
    strata : array-like or column name, optional
        A survey's strata. `groups` are then its clusters, whose labels may repeat across strata.
    hold_out : {"groups", "rows"}, default "groups"
        Whether folds predict new groups, or further rows of known ones. Either way the interval
        treats a group as one unit.
    by : array-like, column name or list of them, optional
        Subgroups to score separately, each with its own prevalence. Several columns are combined.
    frequency_weight : array-like, column name or int, optional
        The number of identical, independent observations that each row stands for. 1 states that
        the rows are single observations, which skips the checks for tables and stacked copies.
    trials : array-like, column name or int, optional
        Each row's number of trials, of which `y` counts the successes.
    time : array-like or column name, optional
        Each row's period, as a number or a date. The interval allows for autocorrelation, and with
        `groups` the data are a panel.
        A number of folds then gives expanding windows, which train only on earlier periods.
    imputations : array-like or column name, optional
        Labels stacked copies of multiply imputed data, each in the same order. They are pooled by
        Rubin's rules. An incomplete copy labelled 0 is left out.
        Models are fitted on each copy, with the same folds.
    fit_by : array-like or column name, optional
        Runs a separate analysis in each of its levels, with its own folds, fits and prevalence. The
        table gains ``subgroup``. A level that cannot be fitted gets NaN and a note.
    missing : {"raise", "drop", "impute"}, default "raise"
        With ``"drop"``, only the rows that are complete for every model are kept. With ``"impute"``,
        rows with a missing outcome are dropped, and a formula's missing values take their training
        average. Estimators receive missing features unless those rows are dropped.
    confidence_level : float, default 0.95
        The intervals' nominal coverage.
    epsilon : float, default 1e-9
        Probabilities are clipped to ``[epsilon, 1 - epsilon]``.
    verbose : bool, optional
        Whether to show a progress bar. By default one appears after two seconds.

    Returns
    -------
    Comparison
        Its ``table`` has a row for each model, subgroup and contrast, with the columns ``imv``,
        ``ci_low``, ``ci_high``, ``p_value``, ``n``, ``log_loss``, ``baseline_log_loss`` and ``note``.
        It also has ``fold_mean`` and ``fold_sd``, and ``predictions`` holds the probabilities.

    Raises
    ------
    InputError
        If an input cannot be scored. The message names the argument, the row and the fix.
    FitError
        If a model fails. The message names the model, the fold and the features.

    See Also
    --------
    compare : Score predictions that were made elsewhere.
    attribute : Share one model's IMV among its features.

    References
    ----------
    Domingue, Rahal, Faul, Freese, Kanopka, Rigos, Stenhaug and Tripathi (2025). PLOS ONE 20(3)
    e0316491. https://doi.org/10.1371/journal.pone.0316491

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> result = cross_compare({"sepal": "`sepal width (cm)`"}, X, y)
    >>> result.table["contrast"].tolist()
    [0, 1, 2]
    """
    check_choice(missing, "missing", ("raise", "drop", "impute"))
    settings = Settings(
        baseline, contrast, classes, pos_label, False, missing, confidence_level, epsilon
    )
    _check_models(models, settings)
    metadata_arguments = MetadataArguments(
        sample_weight,
        groups,
        strata,
        by=by,
        frequency_weight=frequency_weight,
        trials=trials,
        time=time,
        imputations=imputations,
        fit_by=fit_by,
    )
    split = SplitOptions(cv, random_state, hold_out)
    execution = ExecutionOptions(n_jobs, cache, verbose)

    problem = read_fitting_problem(models, X, y, metadata_arguments, settings, split)
    predictions: OutOfFoldPredictions
    if fit_by is None:
        predictions = predict_out_of_fold(prepare_cross_validation(problem, execution))
    else:
        by_level = analyze_levels(problem, execution, predict_out_of_fold)
        predictions = SeparateFits.from_levels(by_level, problem.data)
    statistics = compute_statistics(predictions.make_sample(settings))
    estimates = estimate_covariance(statistics, predictions.make_refit_sample(settings))
    intervals = compute_intervals(estimates, settings.confidence_level)
    return Comparison(ComparisonTables(estimates, intervals, settings, predictions))


def _check_models(models: object, settings: Settings) -> None:
    """Validate the models' names and the baseline before any fit."""
    if not isinstance(models, Mapping):
        raise InputError("models", 'expected a mapping from names to models. Pass {"name": model}.')
    check_model_names(list(models), "models")
    settings.get_model_pairs(list(models))
