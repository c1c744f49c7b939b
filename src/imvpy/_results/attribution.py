"""The result of attributing an IMV to features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from imvpy._reporting.formatting import choose_decimals, format_decimal, format_label, format_level
from imvpy._reporting.headline import describe_attribution
from imvpy._reporting.report import Censoring, ReportSection
from imvpy._reporting.text_table import FormattedTable, format_interval_column, format_label_columns
from imvpy._results.base import OptionNames, Result, ResultView, describe_omitted_rows
from imvpy._results.methods import Analysis, Sentences, describe_analysis
from imvpy._results.tables import ComparisonTables
from imvpy._types import Array, Label
from imvpy._validation.errors import PYTHON_OPTIONS, InputError, Note, format_count
from imvpy._validation.labels import make_label_index
lazy from imvpy._reporting.forest_plot import draw_bars
lazy from imvpy._reporting.style import PlotResult


class ShapleyColumns(NamedTuple):
    """The numeric columns of `Attribution.table`, each of shape (n_contrasts, n_features)."""

    imv: Array
    std_error: Array
    alone: Array
    drop_one: Array
    ci_low: Array
    ci_high: Array


class Attribution(Result):
    """Each feature's share of a model's IMV, as `attribute` returns it.

    See Also
    --------
    Comparison : The result of `compare` and `cross_compare`.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from imvpy import attribute
    >>> X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    >>> result = attribute("`mean radius` + `mean texture`", X, y)
    >>> bool(abs(result.table["imv"].sum() - result.total) < 1e-12)
    True
    """

    view: AttributionView

    def __init__(
        self,
        columns: ShapleyColumns,
        totals: Array,
        feature_names: list[Label],
        full_model: ComparisonTables,
        n_subsets: int,
        notes: list[Note],
    ) -> None:
        target = full_model.plan.target
        classes = None if target.contrast.is_binary else target.classes
        table = _make_table(columns, feature_names, classes)
        method: Method = "exact" if n_subsets == 2 ** len(feature_names) else "sampled"
        view = AttributionView(table, totals, classes, method, n_subsets, notes, full_model)
        vars(self).update(view=view)

    @property
    def method(self) -> Literal["exact", "sampled"]:
        """How the values were found: ``"exact"`` or ``"sampled"``."""
        return self.view.method

    @property
    def n_subsets(self) -> int:
        """How many feature subsets were scored, the empty one included."""
        return self.view.n_subsets

    @property
    def table(self) -> pd.DataFrame:
        """One row a feature, largest first, unrounded. Each access returns a copy.

        ``imv`` is the Shapley value of ``feature``, with the interval ``ci_low`` to ``ci_high`` for the
        sampling of rows and of subsets together; ``std_error`` is the error from subsets alone.
        ``alone`` is the feature's IMV by itself, and ``drop_one`` what the full model loses without it.
        Above two classes, ``contrast`` is the class that is scored against the rest.
        """
        return self.view.table.copy()

    @property
    def total(self) -> float | pd.Series:
        """The full model's IMV, which ``imv`` sums to: a float, or a Series by class or by level."""
        view = self.view
        if view.classes is None:
            return float(view.totals[0])
        return pd.Series(view.totals, make_label_index(view.classes), name="imv", copy=True)

    def differences(self, reference: Label = None) -> pd.DataFrame:
        """After ``fit_by``, say how far each level's Shapley values are from a reference level's.

        Parameters
        ----------
        reference : label, optional
            The level to compare the others with. By default, the first that has a score.

        Returns
        -------
        pandas.DataFrame
            ``feature``, ``subgroup`` and ``reference``, then their ``difference`` with ``ci_low``,
            ``ci_high`` and ``p_value``. The levels are taken to be independent samples.

        Raises
        ------
        InputError
            If there are no levels, or `reference` is not one.
        """
        raise InputError("fit_by", "there are no levels. Attribute with fit_by=.")

    def across_subgroups(self) -> pd.DataFrame:
        """After ``fit_by``, average each Shapley value over the levels, and test whether it varies.

        Returns
        -------
        pandas.DataFrame
            ``feature``, ``mean_imv`` and ``p_heterogeneity``. The levels are taken to be independent.

        Raises
        ------
        InputError
            If there are no levels.
        """
        return self.differences()

    def plot(self, ax: Axes | None = None) -> PlotResult:
        """Draw sorted bars with their intervals or, over numeric levels of ``fit_by``, trends.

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


type Method = Literal["exact", "sampled"]


def _make_table(
    columns: ShapleyColumns, feature_names: list[Label], classes: list[Label] | None
) -> pd.DataFrame:
    """Return a row for each contrast and feature, with each contrast's largest value first."""
    order = np.argsort(-columns.imv, axis=1, kind="stable")
    table = {"feature": make_label_index(feature_names).take(order.ravel())}
    if classes is not None:
        table["contrast"] = make_label_index(classes).repeat(len(feature_names))
    for name, values in columns._asdict().items():
        table[name] = np.take_along_axis(values, order, 1).ravel()
    return pd.DataFrame(table)


@dataclass(frozen=True)
class AttributionView(ResultView):
    table: pd.DataFrame
    # The full model's IMV: (n_contrasts,).
    totals: Array
    # None for a binary outcome.
    classes: list[Label] | None
    method: Method
    n_subsets: int
    notes: list[Note]
    full_model: ComparisonTables

    title = "Which features predict"

    @property
    def confidence_level(self) -> float:
        return self.full_model.settings.confidence_level

    def get_notes(self) -> list[Note]:
        return self.notes

    def make_export_table(self, options: OptionNames) -> pd.DataFrame:
        return self.table.copy()

    def format_headline(self, is_brief: bool = False) -> str:
        overall = self.full_model.make_overall_table()
        return describe_attribution(self.table, overall, self.confidence_level, is_brief)

    def make_analysis(self) -> Analysis:
        return Analysis([self.full_model], self.full_model.n_dropped)

    def describe_methods(self, censoring: Censoring | None) -> Sentences:
        analysis = self.make_analysis()
        subsets = f"computed exactly from all {self.n_subsets:,} feature subsets"
        sources = "observations"
        if self.method == "sampled":
            subsets = f"estimated from {self.n_subsets:,} sampled feature subsets"
            sources = "observations and of subsets"
        if self.method == "sampled" and analysis.levels is not None:
            subsets = f"estimated from at least {self.n_subsets:,} feature subsets per level"
        n_features = format_count(self.table["feature"].nunique(), "feature")
        estimates = (
            f"The IMV was divided among {n_features} by Shapley values, {subsets}. Their "
            f"{format_level(self.confidence_level)} confidence intervals are based on influence "
            f"functions, and allow for the sampling of {sources}."
        )
        return describe_analysis(analysis, censoring) | {"estimates": estimates}

    def draw(self, ax: Axes | None) -> PlotResult:
        feature_index, feature_names = self.table["feature"].factorize()
        # Put every contrast's features in the order of the first.
        order = np.argsort(feature_index.reshape(len(self.totals), -1), axis=1)
        columns = self.table[["imv", "ci_low", "ci_high"]].to_numpy().T.reshape(3, *order.shape)
        columns = np.take_along_axis(columns, order[None], 2)
        axis_label = f"Shapley value (IMV), with {format_level(self.confidence_level)} interval"
        series_names = self.classes or [""]
        return draw_bars(
            columns[0], columns[1:], series_names, feature_names.tolist(), axis_label, ax
        )

    def make_sections(self) -> list[ReportSection]:
        caption = (
            "The Shapley values sum to the full model's IMV. In the table, “alone” is a feature's "
            "IMV by itself, and “drop one” is what the full model loses without it."
        )
        return [ReportSection("Result", caption, self.make_figure())]

    def format_table(
        self, max_rows: int | None = None, options: OptionNames = PYTHON_OPTIONS
    ) -> FormattedTable:
        table = self.table.iloc[:max_rows]
        formatted = format_shapley_table(table, self.confidence_level, ())
        footer = describe_omitted_rows(len(self.table) - len(table))
        footer += self.format_footer(len(table), choose_shapley_decimals(table))
        return replace(formatted, footer=footer, notes=self.format_notes(options))

    def format_footer(self, n_rows: int, decimals: int) -> list[str]:
        totals = [format_decimal(total, decimals) for total in self.totals]
        if self.classes is not None:
            labelled = zip(totals, self.classes, strict=True)
            totals = [f"{total} ({format_label(label)})" for total, label in labelled][:n_rows]
        return [
            f"Total IMV {', '.join(totals)}. The values are {self.method}, from "
            f"{self.n_subsets:,} feature subsets."
        ]


def choose_shapley_decimals(table: pd.DataFrame) -> int:
    return choose_decimals(table[["imv", "alone"]].to_numpy())


def format_shapley_table(
    table: pd.DataFrame, confidence_level: float, extra_labels: Sequence[str]
) -> FormattedTable:
    """Round a table of Shapley values. `extra_labels` names label columns to put first."""
    decimals = choose_shapley_decimals(table)

    def format_column(name: str, extra_decimals: int = 0) -> list[str]:
        return [format_decimal(value, decimals + extra_decimals) for value in table[name]]

    numbers = {"IMV": format_column("imv")}
    numbers |= format_interval_column(table, confidence_level, decimals)
    if (table["std_error"] > 0).any():
        numbers["std. error"] = format_column("std_error", extra_decimals=1)
    numbers |= {"alone": format_column("alone"), "drop one": format_column("drop_one")}
    labels = format_label_columns(table, (*extra_labels, "subgroup", "contrast", "feature"))
    return FormattedTable(labels, numbers)
