"""Score predictions that arrive in batches."""

from typing import Literal, Self

from imvpy._api.batch_scoring import BatchScorer
from imvpy._core.log_likelihood import EPSILON
from imvpy._progress import with_elapsed_time
from imvpy._results.comparison import Comparison
from imvpy._types import ArrayLike, Column, ContrastName, Label, PredictionsLike, Table
from imvpy._validation.errors import InputError
from imvpy._validation.metadata import MetadataArguments
from imvpy._validation.parameters import Settings, check_choice


class Accumulator:
    """Score batches of predictions, and get what `compare` gives on all the rows.

    Memory grows with the groups and subgroups, not with the rows. It pickles, so workers can each
    fill one and merge them.

    Parameters
    ----------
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
    logits : bool, default False
        Whether vectors and class columns hold logits. A constant is still a probability.
    missing : {"raise", "drop"}, default "raise"
        With ``"drop"``, every model is scored on the rows that are complete for all of them.
    confidence_level : float, default 0.95
        The intervals' nominal coverage.
    epsilon : float, default 1e-9
        Probabilities are clipped to ``[epsilon, 1 - epsilon]``.
    calibration : bool, default False
        Whether to keep the sums behind `Comparison.plot_calibration` and the report's calibration
        curves, which takes a little time.

    See Also
    --------
    compare : Score all the rows at once.

    Examples
    --------
    >>> scores = Accumulator(baseline="coin")
    >>> _ = scores.update([1, 1], {"coin": 0.5, "model": [0.7, 0.6]})
    >>> _ = scores.update([0, 0], {"coin": 0.5, "model": [0.4, 0.3]})
    >>> scores.result().table["imv"].round(6).tolist()
    [0.687083]
    """

    def __init__(
        self,
        *,
        baseline: Label = "prevalence",
        contrast: ContrastName | None = None,
        classes: ArrayLike | None = None,
        pos_label: Label = None,
        logits: bool = False,
        missing: Literal["raise", "drop"] = "raise",
        confidence_level: float = 0.95,
        epsilon: float = EPSILON,
        calibration: bool = False,
    ) -> None:
        check_choice(missing, "missing", ("raise", "drop"))
        settings = Settings(
            baseline, contrast, classes, pos_label, logits, missing, confidence_level, epsilon
        )
        self._scorer = BatchScorer(settings, calibration)

    def update(
        self,
        y: Column,
        predictions: PredictionsLike,
        *,
        data: Table | None = None,
        sample_weight: Column | None = None,
        groups: Column | None = None,
        strata: Column | None = None,
        folds: Column | None = None,
        by: Column | None = None,
        frequency_weight: Column | None = None,
        trials: Column | None = None,
        time: Column | None = None,
    ) -> Self:
        """Add a batch. One that is rejected changes nothing.

        Parameters
        ----------
        y : array-like or column name
            The observed outcome.
        predictions : mapping, table or list of column names
            Each model's probabilities by its name: a vector, a constant, or one column a class. With
            `data`, an entry may be a column name or a list of them.
        data : table, optional
            A pandas, Polars or Arrow table, whose columns the other arguments name.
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

        Returns
        -------
        Accumulator
            This accumulator.

        Raises
        ------
        InputError
            If the batch cannot be scored, or its models or roles differ from earlier ones.
        """
        metadata_arguments = MetadataArguments(
            sample_weight,
            groups,
            strata,
            folds,
            by,
            frequency_weight=frequency_weight,
            trials=trials,
            time=time,
        )
        self._scorer = self._scorer.add_batch(y, predictions, data, metadata_arguments)
        return self

    def merge(self, other: Accumulator) -> Self:
        """Add the rows of another accumulator, which is left as it is.

        Parameters
        ----------
        other : Accumulator
            It must have the same options and models.

        Returns
        -------
        Accumulator
            This accumulator.

        Raises
        ------
        InputError
            If the two differ in their options, models, classes or roles.
        """
        if not isinstance(other, Accumulator) or other is self:
            raise InputError("other", "expected another Accumulator, which holds other rows.")
        self._scorer = self._scorer.merge(other._scorer)
        return self

    @with_elapsed_time("Scoring")
    def result(self) -> Comparison:
        """Compare the models on all rows so far. More may be added afterwards.

        Returns
        -------
        Comparison
            Its ``table`` has a row for each model, subgroup and contrast, with the columns ``imv``,
            ``ci_low``, ``ci_high``, ``p_value``, ``n``, ``log_loss``, ``baseline_log_loss`` and ``note``.

        Raises
        ------
        InputError
            If there are no rows, or the class of each column is still not known.
        """
        return Comparison(self._scorer.make_tables())
