"""The result of comparing models."""

import pandas as pd
lazy from matplotlib.axes import Axes

from imvpy._core.contrasts import Pairwise
from imvpy._progress import with_elapsed_time
from imvpy._results.base import Result
from imvpy._results.comparison_view import ComparisonView
from imvpy._results.tables import (
    ComparisonTables,
    make_count_table,
    make_fold_column,
    make_prediction_table,
)
from imvpy._types import Label
from imvpy._validation.errors import InputError, make_unknown_name_error
from imvpy._validation.labels import make_label_index
lazy from imvpy._reporting.style import PlotResult
lazy from imvpy._results.calibration_figure import draw_calibration_figure
lazy from imvpy._results.sample_size import make_sample_size_table


class Comparison(Result):
    """IMVs with their intervals, as `compare` and `cross_compare` return them.

    See Also
    --------
    Attribution : The result of `attribute`.

    Examples
    --------
    >>> from imvpy import compare
    >>> result = compare([1, 1, 0, 0], {"a": 0.5, "b": [0.7, 0.6, 0.4, 0.3]})
    >>> round(float(result.matrix().loc["b", "a"]), 6)
    0.687083
    """

    view: ComparisonView
    _tables: ComparisonTables

    def __init__(self, tables: ComparisonTables) -> None:
        vars(self).update(_tables=tables, view=ComparisonView(tables))

    @property
    def confidence_level(self) -> float:
        """The intervals' nominal coverage."""
        return self._tables.settings.confidence_level

    @property
    def dropped(self) -> int:
        """How many incomplete rows were left out."""
        return self._tables.n_dropped

    @property
    def n_groups(self) -> int | None:
        """How many groups of the first kind have scored rows, or None without ``groups``."""
        return next(iter(self._tables.count_clusters()), None)

    @property
    def table(self) -> pd.DataFrame:
        """One row a comparison, unrounded. Each access returns a copy.

        Rows are named by ``model`` and ``baseline``, and by ``subgroup`` and ``contrast`` where there
        are any. ``imv`` has the interval ``ci_low`` to ``ci_high``, and ``p_value`` tests that it is
        zero. ``n`` and ``events`` count rows, ``log_loss`` and ``baseline_log_loss`` are in nats, and
        ``note`` holds cautions. After cross-validation there are also ``fold_mean`` and ``fold_sd``.
        With imputations, ``fmi`` is the fraction of missing information. With seeds, ``seed_sd`` is
        the standard deviation of the IMV over seeds.
        """
        return self._tables.main_table.copy()

    @property
    def predictions(self) -> pd.DataFrame | None:
        """After cross-validation, the held-out probabilities; otherwise None.

        There is a column a model, or above two classes a column a model and class. A row appears,
        under its label in ``X``, once for each time that it was held out.
        """
        if self._tables.predictions is None:
            return None
        return make_prediction_table(self._tables.predictions)

    @property
    def folds(self) -> pd.Series | None:
        """After cross-validation, the fold of each row of `predictions`, from 1; otherwise None."""
        if self._tables.predictions is None:
            return None
        return make_fold_column(self._tables.predictions)

    @property
    def held_out_counts(self) -> pd.DataFrame | None:
        """After cross-validation of counts, the ``outcome`` and ``count`` of each row of `predictions`.

        A row of counts appears there once for each fold and outcome. Otherwise this is None.
        """
        if self._tables.predictions is None:
            return None
        return make_count_table(self._tables.predictions)

    @property
    def items(self) -> pd.DataFrame | None:
        """After `compare_items`, a row for each item; otherwise None.

        There is a column with the count of each response category. ``rest_correlation`` is the
        item's correlation with the first principal component of the other items in its dimension.
        """
        predictions = self._tables.predictions
        if predictions is None or predictions.item_table is None:
            return None
        return predictions.item_table.copy()

    @property
    def by_fold(self) -> pd.DataFrame | None:
        """The ``imv`` in each ``fold``, under the labels of `table`, or None if there are no folds.

        Folds share training rows, so their spread is not a standard error.
        """
        return self._tables.make_fold_table()

    @property
    def overall(self) -> pd.DataFrame:
        """Each comparison's weighted mean over its classes, pairs or cuts.

        Its columns are the labels of `table`, then ``imv``, ``ci_low``, ``ci_high`` and ``p_value``.
        """
        return self._tables.make_overall_table()

    @with_elapsed_time("Computing")
    def ranking(self) -> pd.DataFrame:
        """Rank the models on all rows, and find those that are not significantly worse than the best.

        Above two classes, three or more models are ranked by their overall IMV over prevalence.
        With two models, the p-value is that of one model's IMV over the other.

        Returns
        -------
        pandas.DataFrame
            A row for each ``model``, best first. ``log_loss`` is in nats, and above two classes is
            the contrasts' mean. ``imv_of_best`` is the best model's IMV over this one. ``p_value``
            tests that this one is truly the best, adjusted for the number of models, and
            ``among_best`` says whether it could be.

        Raises
        ------
        InputError
            If there are too many models and contrasts for their covariance to be kept.
        """
        return self._tables.make_ranking_table()

    @with_elapsed_time("Computing")
    def metrics(self) -> pd.DataFrame:
        """Return each model's log loss, Brier score, AUC and calibration, under the result's weights.

        Each is averaged over repeated folds, imputations and seeds. One that is undefined is NaN.

        Returns
        -------
        pandas.DataFrame
            A row for each ``model``, and each ``subgroup`` and ``contrast`` where there are any, with
            ``log_loss``, ``brier``, ``auc``, ``calibration_intercept`` (with the slope fixed at 1)
            and ``calibration_slope``. ``recalibration_imv`` is the IMV of a cross-fitted logistic
            recalibration over the model, with the interval ``recalibration_ci_low`` to
            ``recalibration_ci_high``.

        Raises
        ------
        InputError
            If the result is from an `Accumulator` or a Dask table, or if predictions that were too
            large to copy have since been modified.
        """
        return self._tables.make_metrics_table()

    @with_elapsed_time("Computing")
    def against(self, baseline: Label) -> Comparison:
        """Compare the same cross-validated fits with another baseline. Nothing is refitted.

        Parameters
        ----------
        baseline : str, a model's name or a probability
            What each model is compared with, as in `cross_compare`.

        Returns
        -------
        Comparison
            What `cross_compare` would have returned with that baseline.

        Raises
        ------
        InputError
            If the predictions were not made by `cross_compare`, and so were not kept.
        """
        return Comparison(self._tables.change_baseline(baseline))

    @with_elapsed_time("Computing")
    def differences(self, reference: Label = None) -> pd.DataFrame:
        """Say how far each subgroup's IMV is from a reference subgroup's.

        Parameters
        ----------
        reference : label, optional
            The subgroup to compare the others with; a tuple if ``by`` is several columns. By
            default, the first that has a score.

        Returns
        -------
        pandas.DataFrame
            ``model``, ``baseline``, ``subgroup`` and ``reference``, then their ``difference`` with
            ``ci_low``, ``ci_high`` and ``p_value``. Above two classes it is of overall IMVs.

        Raises
        ------
        InputError
            If there are no subgroups, or `reference` is not one.
        """
        subgroups = self._tables.list_subgroups()
        reference_index = None
        if reference is not None:
            reference_index = _find_label("subgroup", reference, subgroups)
        return self._tables.make_difference_table(reference_index)

    @with_elapsed_time("Computing")
    def across_subgroups(self) -> pd.DataFrame:
        """Sum each comparison up over the subgroups, and test whether it differs among them.

        Returns
        -------
        pandas.DataFrame
            ``model`` and ``baseline``; ``imv``, ``ci_low`` and ``ci_high`` on all rows; ``mean_imv``,
            the plain mean over subgroups whose outcome varies; ``p_heterogeneity``, which tests that
            they all have one IMV; and the mean's interval, ``mean_ci_low`` to ``mean_ci_high``.

        Raises
        ------
        InputError
            If there are no subgroups.
        """
        self._tables.list_subgroups()  # Raises InputError if there are none.
        return self._tables.make_heterogeneity_table()

    def matrix(self, *, subgroup: Label = None, contrast: Label = None) -> pd.DataFrame:
        """Return every model's IMV over every other.

        Parameters
        ----------
        subgroup : label, optional
            One subgroup to see alone. By default they are pooled.
        contrast : label, optional
            One contrast to see alone. By default they are averaged, as in `overall`.

        Returns
        -------
        pandas.DataFrame
            Rows are the enhanced models, and columns the baselines.
        """
        tables = self._tables
        subgroup_index = contrast_index = None
        if subgroup is not None:
            subgroup_index = _find_label("subgroup", subgroup, tables.list_subgroups())
        if contrast is not None:
            contrast_index = _find_label("contrast", contrast, tables.contrast_labels)
        names = make_label_index(tables.plan.model_names)
        return pd.DataFrame(tables.compute_imv_matrix(subgroup_index, contrast_index), names, names)

    def pairs(self, model: Label = None, *, subgroup: Label = None) -> pd.DataFrame:
        """Return one model's pairwise IMVs as a matrix of classes.

        Parameters
        ----------
        model : label, optional
            Which model, if there are several.
        subgroup : label, optional
            One subgroup to see alone.

        Returns
        -------
        pandas.DataFrame
            A symmetric matrix with a zero diagonal.

        Raises
        ------
        InputError
            If the contrast is not ``"pairwise"``.
        """
        target = self._tables.plan.target
        if not isinstance(target.contrast, Pairwise):
            raise InputError("contrast", 'there are no pairs. Compare with contrast="pairwise".')
        rows = _select_rows(self._tables.main_table, "model", model)
        rows = _select_rows(rows, "subgroup", subgroup)
        classes = make_label_index(target.classes)
        return pd.DataFrame(target.contrast.make_matrix(rows["imv"].to_numpy()), classes, classes)

    @with_elapsed_time("Computing")
    def estimate_sample_size(
        self, *, width: float | None = None, power: float | None = None, imv: float | None = None
    ) -> pd.DataFrame:
        """Estimate the size of a study like this pilot that achieves a width or a power.

        The study has the pilot's population, design and confidence level, and models that predict
        as well. After cross-validation, it does not allow for better fits from more training rows.

        Parameters
        ----------
        width : float, optional
            The interval's expected full width, ``ci_high - ci_low``. Pass this or `power`.
        power : float, optional
            The probability that the interval excludes zero, on the side of the true IMV.
        imv : float, optional
            With `power`, the true IMV to detect. By default, the pilot's estimate.

        Returns
        -------
        pandas.DataFrame
            The keys of `table`, then ``n``, the number of scored rows that each row of `table`
            needs, and ``n_low`` and ``n_high``, its range under the pilot's sampling error. With
            ``groups``, ``n_groups`` is the number of groups in ``n``. A size is infinite where none
            suffices, and NaN where the pilot has no interval.

        Raises
        ------
        InputError
            Unless exactly one of `width` and `power` is given, if a value is out of range, or if
            the pilot has seeds, imputations, ``time`` or two groupings.
        """
        return make_sample_size_table(self._tables, width=width, power=power, imv=imv)

    @with_elapsed_time("Drawing")
    def plot(self, ax: Axes | None = None) -> PlotResult:
        """Draw the IMVs with their intervals.

        Three or more models are sorted, with the best marked, and years run along an axis. A few
        sets of pairs are heatmaps.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default, on a new figure.

        Returns
        -------
        (Figure, Axes) or Axes
            The new figure and its axis, or `ax` alone if it was given.
        """
        return self.view.draw(ax)

    @with_elapsed_time("Drawing")
    def plot_calibration(self, ax: Axes | None = None) -> PlotResult:
        """Draw each model's observed rate against its predicted probability, by subgroup.

        Classes are pooled, and the bars are 95% intervals that treat the rows as independent.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw one panel, which pools any subgroups. By default, on a new figure.

        Returns
        -------
        (Figure, Axes) or Axes
            The new figure and its first axis, or `ax` alone if it was given.

        Raises
        ------
        InputError
            If the result is from an `Accumulator` without ``calibration=True``, or if predictions
            that were too large to copy have since been modified.
        """
        tables = self._tables
        names = []
        if tables.estimates.has_subgroups:
            subgroups = pd.DataFrame({"subgroup": tables.list_subgroups()})
            names = list(map(str, self.view.insert_subgroup_names(subgroups, 1)["subgroup"]))
        return draw_calibration_figure(tables, names, ax)


def _find_label(argument_name: str, label: Label, labels: list[Label]) -> int:
    if label not in labels:
        raise make_unknown_name_error(argument_name, label, argument_name, labels)
    return labels.index(label)


def _select_rows(table: pd.DataFrame, column_name: str, label: Label) -> pd.DataFrame:
    """Return the rows with `label`, which may be None only if there is no choice to make."""
    labels: list[Label] = [None]
    if column_name in table:
        labels = table[column_name].unique().tolist()
    if label is None and len(labels) == 1:
        return table
    index = _find_label(column_name, label, labels)
    return table[table[column_name].factorize()[0] == index]
