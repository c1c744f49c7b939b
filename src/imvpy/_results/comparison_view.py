"""The text, figure and report of a comparison."""

import math
from dataclasses import dataclass, replace

import pandas as pd
lazy from matplotlib.axes import Axes

from imvpy._inference.calibration import compute_calibration_curve
from imvpy._reporting.formatting import (
    choose_decimals,
    format_decimal,
    format_interval,
    format_label,
)
from imvpy._reporting.headline import (
    MAX_NAMED_MODELS,
    describe_bet,
    describe_comparison,
    describe_heterogeneity,
    describe_many_comparisons,
    describe_ranking,
)
from imvpy._reporting.metrics_table import format_metrics_table
from imvpy._reporting.report import Censoring, ReportSection
from imvpy._reporting.text_table import FormattedTable, format_table
from imvpy._results.base import OptionNames, ResultView, describe_omitted_rows
from imvpy._results.methods import Analysis, Levels, Sentences, describe_analysis
from imvpy._results.tables import ComparisonTables
from imvpy._validation.errors import PYTHON_OPTIONS, Note
lazy from imvpy._reporting.calibration_plot import draw_calibration
lazy from imvpy._reporting.comparison_plot import ComparisonPlotData, draw_comparison
lazy from imvpy._reporting.style import PlotResult

MAIN_HEADINGS = {
    "imv": "IMV",
    "ci_low": "",
    "p_value": "p",
    "n": "n",
    "events": "events",
    "fmi": "FMI",
    "seed_sd": "seed SD",
}
# The metrics sort and refit every model's predictions, which takes a few seconds at this size.
_MAX_REPORTED_SCORES = 1_000_000
_RANKING_HEADINGS = {
    "log_loss": "log loss",
    "imv_of_best": "IMV of the best",
    "p_value": "p",
    "among_best": "among the best",
}
_HETEROGENEITY_HEADINGS = {
    "imv": "IMV on all rows",
    "ci_low": "",
    "mean_imv": "mean of subgroups",
    "mean_ci_low": "interval of the mean",
    "p_heterogeneity": "p",
}


@dataclass(frozen=True)
class ComparisonView(ResultView):
    tables: ComparisonTables

    title = "How well the models predict"

    @property
    def confidence_level(self) -> float:
        return self.tables.settings.confidence_level

    def get_notes(self) -> list[Note]:
        return self.tables.notes.list_distinct()

    def make_export_table(self, options: OptionNames) -> pd.DataFrame:
        return self.tables.main_table.assign(note=self.tables.notes.format_column(options, " "))

    def _format_subgroup_names(self) -> list[str]:
        """Name each subgroup with its variables, as in "sex = female"."""
        columns = []
        for factor in self.tables.estimates.subgroup_moments.keys.subgroups:
            prefix = (
                "" if factor.variable_name is None else f"{format_label(factor.variable_name)} = "
            )
            labels = factor.categories.take(factor.codes)
            columns.append([prefix + format_label(label) for label in labels])
        return [", ".join(row) for row in zip(*columns, strict=True)]

    def _format_subgroup_title(self) -> str:
        factors = self.tables.estimates.subgroup_moments.keys.subgroups
        titles = [factor.variable_name for factor in factors]
        if None in titles:
            return "subgroup"
        return " and ".join(map(format_label, titles))

    def insert_subgroup_names(self, table: pd.DataFrame, rows_per_subgroup: int) -> pd.DataFrame:
        """Replace the labels with full names in `table`, which starts at a result's first row."""
        names = self._format_subgroup_names()
        if not names:
            return table
        indices = [row // rows_per_subgroup % len(names) for row in range(len(table))]
        return table.assign(subgroup=[names[index] for index in indices])

    def _has_two_prevalences(self) -> bool:
        """Return whether the subgroups' prevalence is their own, but all rows' is from training."""
        plan = self.tables.plan
        return plan.is_cross_validated and any(pair.baseline is None for pair in plan.pairs)

    def _label_training_prevalence(self, pooled_table: pd.DataFrame) -> pd.DataFrame:
        """Give the prevalence of a table on all rows its own label, if the subgroups' differs."""
        if not self._has_two_prevalences():
            return pooled_table
        pairs = zip(self.tables.plan.pairs, pooled_table["baseline"], strict=True)
        labels = ["training prevalence" if pair.baseline is None else name for pair, name in pairs]
        return pooled_table.assign(baseline=labels)

    def _try_ranking(self) -> pd.DataFrame | None:
        if self.tables.pool_subgroups().ranking is None:
            return None
        return self.tables.make_ranking_table()

    def format_table(
        self, max_rows: int | None = None, options: OptionNames = PYTHON_OPTIONS
    ) -> FormattedTable:
        tables = self.tables
        contrast = tables.plan.target.contrast
        table = self.insert_subgroup_names(tables.main_table.iloc[:max_rows], contrast.n_contrasts)
        headings = {name: heading for name, heading in MAIN_HEADINGS.items() if name in table}
        formatted = format_table(table, self.confidence_level, headings)
        references, notes = tables.notes.format_footnotes(options, max_rows)
        if notes:
            formatted.numbers["note"] = references
        footer = describe_omitted_rows(len(tables.main_table) - len(table))
        decimals = choose_decimals(table[["imv", "ci_low", "ci_high"]].to_numpy())
        return replace(
            formatted, footer=footer + self.format_footer(len(table), decimals), notes=notes
        )

    def format_footer(self, n_rows: int, decimals: int) -> list[str]:
        """Return the lines below the table's first `n_rows` rows."""
        tables = self.tables
        contrast = tables.plan.target.contrast
        footer = []
        for name, counts in tables.count_units().items():
            footer.append(f"{name.title()}: {' and '.join(f'{count:,}' for count in counts)}")
        if tables.predictions is not None:
            footer += tables.predictions.footer
        if self._has_two_prevalences():
            footer.append("Prevalence is each subgroup's own, in its held-out rows.")
        if not contrast.is_binary:
            footer += self._format_overall(math.ceil(n_rows / contrast.n_contrasts), decimals)
        return footer

    def _format_overall(self, n_rows: int, decimals: int) -> list[str]:
        overall = self.insert_subgroup_names(self.tables.make_overall_table().iloc[:n_rows], 1)
        lines = []
        for row in overall.itertuples():
            subject = f"{format_label(row.model)} over {format_label(row.baseline)}"
            if "subgroup" in overall:
                subject += f" in {row.subgroup}"
            interval = format_interval(row.ci_low, row.ci_high, decimals)
            lines.append(f"Overall, {subject}: {format_decimal(row.imv, decimals)} ({interval})")
        return lines

    def format_headline(self, is_brief: bool = False) -> str:
        """State a ladder's last step, the models against a named baseline, or the ranking.

        The headline is about all rows, and never selects a row for its size.
        """
        tables = self.tables
        plan = tables.plan
        level = self.confidence_level
        overall = tables.pool_subgroups().make_overall_table()
        rows = list(self._label_training_prevalence(overall).itertuples())
        over_prevalence = [plan.is_prevalence(pair.baseline) for pair in plan.pairs]
        is_ladder = over_prevalence[0] and not all(over_prevalence)
        if is_ladder:
            rows = rows[-1:]
        if len(rows) > 1 and all(over_prevalence):
            sentences = describe_ranking(self._try_ranking(), is_brief)
        elif len(rows) > MAX_NAMED_MODELS:
            sentences = [
                describe_many_comparisons(rows),
                *describe_ranking(self._try_ranking(), is_brief),
            ]
        else:
            is_overall = not plan.target.contrast.is_binary
            sentences = [describe_comparison(row, level, is_overall) for row in rows]
            if len(rows) == 1 and not is_brief:
                sentences += describe_bet(rows[0].model, rows[0].baseline, rows[0].imv)
        if tables.estimates.n_subgroups > 1:
            p_values = pd.Series(tables.heterogeneity_p_values).tail(len(rows)).dropna()
            heterogeneity = describe_heterogeneity(self._format_subgroup_title(), p_values, level)
            sentences = ["On all rows:", *sentences, heterogeneity]
        return " ".join(sentences)

    def describe_methods(self, censoring: Censoring | None) -> Sentences:
        predictions = self.tables.predictions
        levels = None
        if predictions is not None and predictions.is_fitted_by_level:
            factor = predictions.data.metadata.subgroups[0]
            title = "level" if factor.variable_name is None else format_label(factor.variable_name)
            levels = Levels(title, len(factor.categories), len(predictions.list_fitted_parts()))
        return describe_analysis(Analysis([self.tables], self.tables.n_dropped, levels), censoring)

    def draw(self, ax: Axes | None) -> PlotResult:
        data = ComparisonPlotData(
            self.tables.main_table,
            self.tables.plan.target,
            self.confidence_level,
            self._format_subgroup_names(),
            self._format_subgroup_title(),
            self.tables.make_overall_table,
            self._try_ranking,
            self.tables.predictions is not None and self.tables.predictions.is_fitted_by_level,
        )
        return draw_comparison(data, ax)

    def make_sections(self) -> list[ReportSection]:
        caption = (
            "Zero means no better than the baseline. IMVs against different baselines are not "
            "comparable."
        )
        return [ReportSection("Result", caption, self.make_figure()), *self.make_detail_sections()]

    def make_detail_sections(self) -> list[ReportSection]:
        level = self.confidence_level
        sections = []
        if len(self.tables.plan.model_names) > 1 and (ranking := self._try_ranking()) is not None:
            caption = (
                "On all rows. Each p-value tests that the model is truly the best, and allows for "
                "the number of models."
            )
            table = format_table(ranking, level, _RANKING_HEADINGS)
            sections.append(ReportSection("Which model is best?", caption, table=table))
        if self.tables.estimates.n_subgroups > 1:
            heading = f"Does the gain differ by {self._format_subgroup_title()}?"
            caption = "Each p-value tests that the IMV is the same in every subgroup."
            heterogeneity = self.tables.make_heterogeneity_table()
            if self._has_two_prevalences():
                caption += " That test and the mean use each subgroup's own prevalence."
            heterogeneity = self._label_training_prevalence(heterogeneity)
            table = format_table(heterogeneity, level, _HETEROGENEITY_HEADINGS)
            sections.append(ReportSection(heading, caption, table=table))
        return [*sections, self._make_metrics_section(), self._make_calibration_section()]

    def _make_metrics_section(self) -> ReportSection:
        heading = "Other metrics"
        pooled = self.tables.pool_subgroups()
        n_scores = pooled.estimates.means.scores.size
        if (
            not pooled.has_rows
            or n_scores * len(pooled.make_sample().data.codes) > _MAX_REPORTED_SCORES
        ):
            caption = (
                "The AUC, the Brier score and the calibration slope are not shown for batches or for "
                "this many predictions. Use metrics() on a table in memory, or --metrics."
            )
            return ReportSection(heading, caption)
        caption = (
            "On all rows. The calibration intercept has the slope fixed at 1. The recalibration IMV is "
            "what a model loses to miscalibration."
        )
        table = format_metrics_table(pooled.make_metrics_table(), self.confidence_level)
        return ReportSection(heading, caption, table=table)

    def _make_calibration_section(self) -> ReportSection:
        plan = self.tables.plan
        histograms = self.tables.compute_calibration_sums()
        if histograms is None:
            caption = (
                "The batches' predictions were not kept. For calibration curves, use "
                "Accumulator(calibration=True)."
            )
            return ReportSection("Calibration", caption)
        curves = {
            name: compute_calibration_curve(histogram, len(plan.target.classes))
            for name, histogram in zip(plan.model_names, histograms, strict=False)
        }
        caption = (
            "A calibrated model follows the dashed line. Subgroups and classes are pooled, and the "
            "bars are 95% intervals that treat the rows as independent."
        )
        n_omitted = len(plan.model_names) - len(curves)
        if n_omitted:
            caption += f" The last {n_omitted} models are not drawn."
        return ReportSection("Calibration", caption, draw_calibration(curves))
