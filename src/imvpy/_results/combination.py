"""Several results of one kind, such as one for each outcome or cohort, as a single result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from imvpy._progress import with_elapsed_time
from imvpy._reporting.formatting import choose_decimals, format_label, format_level
from imvpy._reporting.report import Censoring, ReportSection
from imvpy._reporting.text_table import FormattedTable, format_table
from imvpy._results.attribution import (
    Attribution,
    AttributionView,
    choose_shapley_decimals,
    format_shapley_table,
)
from imvpy._results.base import (
    OptionNames,
    Result,
    ResultView,
    describe_omitted_rows,
    group_labels_by_note,
)
from imvpy._results.comparison import Comparison
from imvpy._results.comparison_view import MAIN_HEADINGS, ComparisonView
from imvpy._results.methods import Sentences, merge_sentences
from imvpy._types import Label
from imvpy._validation.errors import PYTHON_OPTIONS, InputError, Note
from imvpy._validation.labels import make_label_index
lazy from imvpy._reporting.comparison_plot import MAX_SERIES, parse_times
lazy from imvpy._reporting.forest_plot import draw_forest
lazy from imvpy._reporting.panels import draw_panels
lazy from imvpy._reporting.style import PlotResult

# With more results, the headline and the report's further sections would be too long to read.
_MAX_DESCRIBED_RESULTS = 8
_LABEL_COLUMNS = ["model", "baseline", "feature", "subgroup", "contrast"]


class Combination(Result):
    """Several results with one table, figure and report, as `combine` returns them.

    See Also
    --------
    combine : Make one.

    Examples
    --------
    >>> from imvpy import combine, compare
    >>> result = compare([1, 1, 0, 0], {"model": [0.7, 0.6, 0.4, 0.3]})
    >>> list(combine({"first": result, "second": result}).results)
    ['first', 'second']
    """

    view: CombinationView
    _results: dict[Label, Comparison | Attribution]

    def __init__(self, results: Mapping[Label, Comparison | Attribution], name: str) -> None:
        views = {label: result.view for label, result in results.items()}
        vars(self).update(_results=dict(results), view=CombinationView(views, name))

    @property
    def results(self) -> dict[Label, Comparison | Attribution]:
        """Each of the combined results, by its label."""
        return dict(self._results)

    @property
    def table(self) -> pd.DataFrame:
        """The results' tables, stacked, with their labels in the first column."""
        return self.view.stack_tables([result.table for result in self._results.values()])

    @property
    def overall(self) -> pd.DataFrame:
        """The same for `Comparison.overall`."""
        return self._stack_comparisons(lambda result: result.overall)

    def differences(self, reference: Label = None) -> pd.DataFrame:
        """Stack each result's differences between subgroups.

        Parameters
        ----------
        reference : label, optional
            The subgroup to compare the others with. By default, each result's first with a score.

        Returns
        -------
        pandas.DataFrame
            Their rows, with the results' labels in the first column.
        """
        results = self._results.values()
        return self.view.stack_tables([result.differences(reference) for result in results])

    def across_subgroups(self) -> pd.DataFrame:
        """Stack each result's summary over its subgroups.

        Returns
        -------
        pandas.DataFrame
            Their rows, with the results' labels in the first column.
        """
        results = self._results.values()
        return self.view.stack_tables([result.across_subgroups() for result in results])

    @with_elapsed_time("Computing")
    def metrics(self) -> pd.DataFrame:
        """Stack each comparison's `Comparison.metrics`.

        Returns
        -------
        pandas.DataFrame
            Their rows, with the results' labels in the first column.

        Raises
        ------
        InputError
            If the results are attributions, or do not keep their rows.
        """
        return self._stack_comparisons(Comparison.metrics)

    def _stack_comparisons(self, make_table: Callable[[Comparison], pd.DataFrame]) -> pd.DataFrame:
        comparisons = [
            result for result in self._results.values() if isinstance(result, Comparison)
        ]
        if not comparisons:
            raise InputError(
                "results", "they are attributions, and only comparisons have this table."
            )
        return self.view.stack_tables(list(map(make_table, comparisons)))

    def plot(self, ax: Axes | None = None) -> PlotResult:
        """Draw a row for each result or, if they have subgroups, a panel for each.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw a figure of one panel. By default, on a new figure.

        Returns
        -------
        (Figure, Axes) or Axes
            The new figure and its first axis, or `ax` alone if it was given.
        """
        return self.view.draw(ax)


@dataclass(frozen=True)
class CombinationView(ResultView):
    views: dict[Label, ComparisonView | AttributionView]
    # The heading of the labels' column.
    name: str

    @property
    def _first(self) -> ComparisonView | AttributionView:
        return next(iter(self.views.values()))

    @property
    def title(self) -> str:
        return self._first.title

    def stack_tables(self, tables: list[pd.DataFrame]) -> pd.DataFrame:
        """Stack one table for each result. A label column that some lack is None there."""
        names = [name for name in _LABEL_COLUMNS if any(name in table for table in tables)]
        filled = [
            table.assign(**{name: None for name in names if name not in table}) for table in tables
        ]
        stacked = pd.concat(filled, ignore_index=True)
        stacked = stacked[[*names, *stacked.columns.drop(names)]]
        stacked.insert(0, self.name, make_label_index(self.views).repeat(list(map(len, tables))))
        return stacked

    def get_notes(self) -> list[Note]:
        notes = []
        for note, labels in group_labels_by_note(self.views).items():
            prefix = (
                ""
                if len(labels) == len(self.views)
                else f"{', '.join(map(format_label, labels))}: "
            )
            notes.append(note._replace(message=prefix + note.message))
        return notes

    def make_export_table(self, options: OptionNames) -> pd.DataFrame:
        return self.stack_tables([view.make_export_table(options) for view in self.views.values()])

    def format_table(
        self, max_rows: int | None = None, options: OptionNames = PYTHON_OPTIONS
    ) -> FormattedTable:
        stacked = self.stack_tables(list(map(self._make_display_table, self.views.values())))
        table = stacked.iloc[:max_rows]
        labels = table.filter(_LABEL_COLUMNS).astype(object)
        table = table.assign(**labels.where(labels.notna(), ""))
        level = self._first.confidence_level
        if isinstance(self._first, AttributionView):
            formatted = format_shapley_table(table, level, [self.name])
            decimals = choose_shapley_decimals(table)
        else:
            headings = {name: heading for name, heading in MAIN_HEADINGS.items() if name in table}
            formatted = format_table(table, level, headings)
            label_column = {self.name: list(map(format_label, table[self.name]))}
            formatted = replace(formatted, labels=label_column | formatted.labels)
            decimals = choose_decimals(table[["imv", "ci_low", "ci_high"]].to_numpy())
            if table["note"].any():
                formatted.numbers["note"] = table["note"].tolist()
        footer = describe_omitted_rows(len(stacked) - len(table))
        for label, view in self.views.items():
            if n_rows := int((table[self.name] == label).sum()):
                footer += [
                    f"{format_label(label)}: {line}"
                    for line in view.format_footer(n_rows, decimals)
                ]
        return replace(formatted, footer=footer, notes=self.format_notes(options))

    def _make_display_table(self, view: ComparisonView | AttributionView) -> pd.DataFrame:
        """Return a result's table with its subgroups named, and its notes as footnote numbers."""
        if isinstance(view, AttributionView):
            return view.table
        numbers = {
            note: str(number) for number, note in enumerate(group_labels_by_note(self.views), 1)
        }
        references = [
            ",".join(map(numbers.__getitem__, notes)) for notes in view.tables.notes.list_by_row()
        ]
        n_contrasts = view.tables.plan.target.contrast.n_contrasts
        return view.insert_subgroup_names(view.tables.main_table, n_contrasts).assign(
            note=references
        )

    def format_headline(self, is_brief: bool = False) -> str:
        if len(self.views) > _MAX_DESCRIBED_RESULTS:
            return f"There are {len(self.views):,} results, one for each {self.name}."
        return "\n".join(
            f"{format_label(label)}: {view.format_headline(is_brief=True)}"
            for label, view in self.views.items()
        )

    def describe_methods(self, censoring: Censoring | None) -> Sentences:
        by_result = {label: view.describe_methods(censoring) for label, view in self.views.items()}
        multiplicity = (
            f"Each {format_label(self.name)} was analysed separately, with no adjustment for "
            "multiple comparisons."
        )
        return merge_sentences(by_result) | {"multiplicity": multiplicity}

    def draw(self, ax: Axes | None) -> PlotResult:
        tables = [
            view.table if isinstance(view, AttributionView) else view.tables.make_overall_table()
            for view in self.views.values()
        ]
        table = self.stack_tables(tables)
        series = table["feature" if "feature" in table else "model"]
        if (
            "subgroup" in table
            or "contrast" in table
            or ("model" in table and series.nunique() > MAX_SERIES)
        ):
            panels = {format_label(label): view.draw for label, view in self.views.items()}
            remedy = "Plot the results one by one."
            return draw_panels(panels, max(map(self._count_plot_lines, tables)), ax, remedy)

        series_index, series_labels = series.factorize()
        estimates = np.full((len(series_labels), len(tables), 3), np.nan)
        result_index = np.arange(len(tables)).repeat(list(map(len, tables)))
        estimates[series_index, result_index] = table[["imv", "ci_low", "ci_high"]]
        series_names = list(map(format_label, series_labels))
        result_names = list(map(format_label, self.views))
        interval = f"with {format_level(self._first.confidence_level)} interval"
        if "feature" in table:
            axis_label = f"Shapley value (IMV), {interval}"
            return draw_forest(estimates.swapaxes(0, 1), result_names, series_names, axis_label, ax)
        return draw_forest(
            estimates,
            series_names,
            result_names,
            f"IMV over {_name_baseline(table)}, {interval}",
            ax,
        )

    @staticmethod
    def _count_plot_lines(table: pd.DataFrame) -> int:
        is_trend = (
            "subgroup" in table
            and parse_times(pd.Index(table["subgroup"].unique()), "", True) is not None
        )
        return 0 if is_trend else len(table)

    def make_sections(self) -> list[ReportSection]:
        caption = (
            f"Each {self.name} is a separate analysis, and the intervals do not allow for their number. "
            "An IMV depends on its baseline's predictability, which may differ among them."
        )
        sections = [ReportSection("Result", caption, self.make_figure())]
        if len(self.views) <= _MAX_DESCRIBED_RESULTS:
            for label, view in self.views.items():
                for section in view.make_detail_sections():
                    sections.append(
                        section._replace(heading=f"{format_label(label)}: {section.heading}")
                    )
        return sections


def _name_baseline(table: pd.DataFrame) -> str:
    baselines = table["baseline"].unique()
    if len(baselines) == 1:
        return format_label(baselines[0])
    is_ladder = table["baseline"].isin(table["model"]).groupby(table.iloc[:, 0]).any().all()
    return (
        "the previous model"
        if is_ladder and table["baseline"].eq("prevalence").any()
        else "each baseline"
    )
