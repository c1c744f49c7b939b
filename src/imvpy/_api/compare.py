"""Compare saved predictions."""

from typing import Literal

from imvpy._api.batch_scoring import BatchScorer
from imvpy._api.dask_partitions import score_partitions
from imvpy._core.log_likelihood import EPSILON
from imvpy._progress import with_elapsed_time
from imvpy._results.comparison import Comparison
from imvpy._types import ArrayLike, Column, ContrastName, Label, PredictionsLike, Table
from imvpy._validation.arrays import is_library_instance
from imvpy._validation.metadata import MetadataArguments
from imvpy._validation.parameters import Settings, check_choice


@with_elapsed_time("Scoring")
def compare(
    y: Column,
    predictions: PredictionsLike,
    *,
    data: Table | None = None,
    baseline: Label = "prevalence",
    contrast: ContrastName | None = None,
    classes: ArrayLike | None = None,
    pos_label: Label = None,
    sample_weight: Column | None = None,
    groups: Column | None = None,
    strata: Column | None = None,
    folds: Column | None = None,
    by: Column | None = None,
    frequency_weight: Column | None = None,
    trials: Column | None = None,
    time: Column | None = None,
    imputations: Column | None = None,
    seeds: bool = False,
    logits: bool = False,
    missing: Literal["raise", "drop"] = "raise",
    confidence_level: float = 0.95,
    epsilon: float = EPSILON,
) -> Comparison:
    """Score held-out predictions, with an interval and a p-value for each comparison.

    Parameters
    ----------
    y : array-like or column name
        The observed outcome.
    predictions : mapping, table or list of column names
        Each model's probabilities by its name: a vector, a constant, or one column a class. With
        `data`, an entry may be a column name or a list of them.
    data : table, optional
        A pandas, Polars, Arrow or Dask table, whose columns the other arguments name.
    baseline : str, a model's name or a probability, default "prevalence"
        What each model is compared with. ``"previous"`` is a ladder that starts at prevalence.
        ``"uniform"`` guesses among the classes to which some model gives a positive probability.
    contrast : {"one_vs_rest", "pairwise", "threshold"}, optional
        How more than two classes are scored. The default is one class against the rest.
    classes : sequence, optional
        The class of each probability column, and the order of thresholds. Columns that are named
        for their classes are matched by name; others follow the sorted labels.
    pos_label : label, optional
        The event. 0/1, booleans, yes/no and true/false need none.
    sample_weight : array-like or column name, optional
        Sampling weights. Their scale does not matter, unlike that of `frequency_weight`.
    groups : array-like, column name or list of two, optional
        Marks dependent rows, which count as one unit in the interval.
        Two columns may be crossed, as persons and items are, or nested.
    strata : array-like or column name, optional
        A survey's strata. `groups` are then its clusters, whose labels may repeat across strata.
    folds : array-like or column name, optional
        Each row's fold, which says that the predictions came from cross-validation.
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
    imputations : array-like or column name, optional
        Labels stacked copies of multiply imputed data, each in the same order. They are pooled by
        Rubin's rules. An incomplete copy labelled 0 is left out.
    seeds : bool, default False
        Whether each model is a sequence of predictions, one for each training seed. Their scores are
        averaged, and the interval includes their variance.
    logits : bool, default False
        Whether vectors and class columns hold logits. A constant is still a probability.
    missing : {"raise", "drop"}, default "raise"
        With ``"drop"``, every model is scored on the rows that are complete for all of them.
    confidence_level : float, default 0.95
        The intervals' nominal coverage.
    epsilon : float, default 1e-9
        Probabilities are clipped to ``[epsilon, 1 - epsilon]``.

    Returns
    -------
    Comparison
        Its ``table`` has a row for each model, subgroup and contrast, with the columns ``imv``,
        ``ci_low``, ``ci_high``, ``p_value``, ``n``, ``log_loss``, ``baseline_log_loss`` and ``note``.
        Imputations add ``fmi``, and seeds add ``seed_sd``.

    Raises
    ------
    InputError
        If an input cannot be scored. The message names the argument, the row and the fix.

    See Also
    --------
    cross_compare : Fit the models too, by cross-validation.
    Accumulator : Score predictions that arrive in batches.

    References
    ----------
    Domingue, Rahal, Faul, Freese, Kanopka, Rigos, Stenhaug and Tripathi (2025). PLOS ONE 20(3)
    e0316491. https://doi.org/10.1371/journal.pone.0316491

    Examples
    --------
    >>> result = compare([1, 1, 0, 0], {"model": [0.7, 0.6, 0.4, 0.3]})
    >>> result.table["imv"].round(6).tolist()
    [0.687083]
    """
    check_choice(missing, "missing", ("raise", "drop"))
    settings = Settings(
        baseline, contrast, classes, pos_label, logits, missing, confidence_level, epsilon, seeds
    )
    metadata_arguments = MetadataArguments(
        sample_weight,
        groups,
        strata,
        folds,
        by,
        frequency_weight=frequency_weight,
        trials=trials,
        time=time,
        imputations=imputations,
    )
    if is_library_instance(data, "dask.dataframe", "DataFrame"):
        # The partitions are read once, and their source may change afterwards.
        scorer = BatchScorer(settings, sums_calibration=True)
        scorer = score_partitions(scorer, y, predictions, data, metadata_arguments)
    else:
        scorer = BatchScorer(settings, can_keep_rows=True)
        scorer = scorer.add_batch(y, predictions, data, metadata_arguments)
    return Comparison(scorer.make_tables())
