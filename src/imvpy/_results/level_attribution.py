"""The result of attributing an IMV separately in each level of `fit_by`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from imvpy._inference.hypothesis_tests import (
    compute_heterogeneity_p_value,
    compute_subgroup_differences,
)
from imvpy._inference.intervals import Intervals
from imvpy._reporting.formatting import format_label, format_level
from imvpy._reporting.headline import NOT_CAUSAL
from imvpy._results.attribution import Attribution, AttributionView
from imvpy._results.base import group_labels_by_note
from imvpy._results.methods import Analysis, Levels
from imvpy._results.tables import ComparisonTables, drop_reference_rows, find_default_reference
from imvpy._types import Array, Label
from imvpy._validation.errors import Note, format_list, make_unknown_name_error
from imvpy._validation.labels import make_label_index
lazy from imvpy._reporting.comparison_plot import parse_times
lazy from imvpy._reporting.forest_plot import draw_forest, draw_trend
lazy from imvpy._reporting.panels import draw_panels
lazy from imvpy._reporting.style import PlotResult

# More lines than this cannot be told apart, so a trend shows the features with the largest values.
_MAX_TREND_FEATURES = 7


class LevelAttribution(Attribution):
    view: LevelAttributionView

    def __init__(
        self,
        results: Mapping[Label, Attribution | Note],
        variable_name: Label,
        notes: list[Note],
        n_dropped: int,
    ) -> None:
        fitted = [result.view for result in results.values() if isinstance(result, Attribution)]
        first = fitted[0]
        missing_values = dict.fromkeys(
            first.table.columns.drop(["feature", "contrast"], "ignore"), np.nan
        )
        tables = []
        totals = []
        for result in results.values():
            if isinstance(result, Note):
                tables.append(first.table.assign(**missing_values))
                totals.append(first.totals * np.nan)
                notes = [*notes, result]
                continue
            tables.append(result.view.table)
            totals.append(result.view.totals)
        levels = make_label_index(results)
        table = pd.concat(tables, ignore_index=True)
        table.insert(1, "subgroup", levels.repeat(len(first.table)))
        view = LevelAttributionView(
            table,
            np.array(totals),
            first.classes,
            "exact" if all(view.method == "exact" for view in fitted) else "sampled",
            min(view.n_subsets for view in fitted),
            notes + _merge_notes(results),
            first.full_model,
            levels,
            "level" if variable_name is None else format_label(variable_name),
            [view.full_model for view in fitted],
            n_dropped,
        )
        vars(self).update(view=view)

    @property
    def total(self) -> pd.Series:
        view = self.view
        index = view.levels
        if view.classes is not None:
            index = pd.MultiIndex.from_product([index, make_label_index(view.classes)])
        return pd.Series(view.totals.ravel(), index, name="imv", copy=True)

    def differences(self, reference: Label = None) -> pd.DataFrame:
        view = self.view
        levels = view.levels.tolist()
        if reference is not None and reference not in levels:
            raise make_unknown_name_error("reference", reference, "level", levels)
        index = (
            find_default_reference(view.intervals) if reference is None else levels.index(reference)
        )
        differences = compute_subgroup_differences(
            None, view.intervals, index, view.confidence_level
        )
        columns = {name: values.ravel() for name, values in differences._asdict().items()}
        table = view.series_labels.loc[view.series_labels.index.repeat(len(levels))]
        subgroups = view.levels.take(np.resize(np.arange(len(levels)), len(table)))
        table = table.reset_index(drop=True).assign(subgroup=subgroups, **columns)
        return drop_reference_rows(table, index, len(levels))

    def across_subgroups(self) -> pd.DataFrame:
        return self.view.make_heterogeneity_table()


def _merge_notes(results: Mapping[Label, Attribution | Note]) -> list[Note]:
    """Return each distinct note of the fitted levels once, with the levels that have it."""
    views = {
        label: result.view for label, result in results.items() if isinstance(result, Attribution)
    }
    return [
        note._replace(message=f"In {format_list(levels)}: {note.message}")
        for note, levels in group_labels_by_note(views).items()
    ]


@dataclass(frozen=True)
class LevelAttributionView(AttributionView):
    """`totals` has shape (n_levels, n_contrasts), and `full_model` is the first fitted level's."""

    levels: pd.Index
    level_title: str
    # The full model of each level that was fitted.
    full_models: list[ComparisonTables]
    n_dropped: int

    def make_analysis(self) -> Analysis:
        levels = Levels(self.level_title, len(self.levels), len(self.full_models))
        return Analysis(self.full_models, self.n_dropped, levels)

    @cached_property
    def _series(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The labels of each feature and contrast, and the table sorted by those and then by level."""
        labels = self.table.filter(["feature", "contrast"])
        codes = labels.groupby(list(labels), sort=False).ngroup().to_numpy()
        table = self.table.iloc[np.argsort(codes, kind="stable")]
        return table[labels.columns].iloc[:: len(self.levels)].reset_index(drop=True), table

    @property
    def series_labels(self) -> pd.DataFrame:
        return self._series[0]

    @cached_property
    def intervals(self) -> Intervals:
        """The estimates and their limits, as arrays of (n_series, n_levels)."""
        columns = self._series[1][["imv", "ci_low", "ci_high"]].to_numpy()
        imv, low, high = columns.T.reshape(3, -1, len(self.levels))
        return Intervals(imv, low, high, imv * np.nan)

    def make_heterogeneity_table(self) -> pd.DataFrame:
        p_values = [
            compute_heterogeneity_p_value(None, self.intervals, index, self.confidence_level)
            for index in range(len(self.series_labels))
        ]
        means = pd.DataFrame(self.intervals.imv).mean(axis=1)
        return self.series_labels.assign(mean_imv=means, p_heterogeneity=p_values)

    def format_headline(self, is_brief: bool = False) -> str:
        table = self.make_heterogeneity_table().dropna(subset="mean_imv")
        if table.empty:
            return "No Shapley value could be found; the notes say why."
        largest = format_label(table["feature"][table["mean_imv"].idxmax()])
        # Bonferroni's correction.
        varies = table["p_heterogeneity"] * len(table) < 1 - self.confidence_level
        variation = f"The data cannot tell that any feature's share differs by {self.level_title}."
        if varies.any():
            names = ", ".join(map(format_label, table["feature"][varies].unique()))
            variation = f"The share of {names} differs by {self.level_title}."
        return f"On average, {largest} has the largest share. {variation}{'' if is_brief else NOT_CAUSAL}"

    def format_footer(self, n_rows: int, decimals: int) -> list[str]:
        return [
            f"The values are {self.method}, from {self.n_subsets:,} feature subsets in each level."
        ]

    def draw(self, ax: Axes | None) -> PlotResult:
        if self.classes is None:
            return self._draw_series(np.arange(len(self.series_labels)), ax)
        contrasts = self.series_labels["contrast"]
        panels = {
            format_label(label): partial(self._draw_series, np.flatnonzero(contrasts == label))
            for label in self.classes
        }
        return draw_panels(panels, 0, ax, "Merge classes, or plot the rows of .table.")

    def _draw_series(self, indices: Array, ax: Axes | None) -> PlotResult:
        features = self.series_labels["feature"]
        sizes = pd.DataFrame(self.intervals.imv).abs().mean(axis=1).groupby(features).sum()
        ranks = features.map(sizes.rank(ascending=False, method="first")).to_numpy()[indices]
        shown = indices[np.argsort(ranks)[:_MAX_TREND_FEATURES]]
        estimates = np.stack(self.intervals[:3], axis=-1)[shown]
        names = list(map(format_label, features[shown]))
        subject = "Shapley value (IMV)"
        if len(shown) < len(indices):
            subject = f"The {len(shown)} largest Shapley values (IMV)"
        axis_label = f"{subject}, with {format_level(self.confidence_level)} interval"
        times = parse_times(self.levels, self.level_title, is_any_number=True)
        if times is None:
            return draw_forest(
                estimates, names, list(map(format_label, self.levels)), axis_label, ax
            )
        return draw_trend(estimates, names, times, self.level_title, axis_label, ax)
