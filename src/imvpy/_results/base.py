"""What all results share: immutability, printing and export."""

import json
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from imvpy._atomic import write_atomic
from imvpy._progress import with_elapsed_time
from imvpy._reporting.formatting import format_csv
from imvpy._reporting.report import (
    MAX_REPORT_ROWS,
    Censoring,
    ReportContext,
    ReportSection,
    render_report,
)
from imvpy._reporting.text_table import LINE_WIDTH, FormattedTable
from imvpy._results.methods import Sentences, format_paragraph
from imvpy._types import FilePath, Label
from imvpy._validation.errors import PYTHON_OPTIONS, Note
lazy from imvpy._reporting.style import PlotResult

_MAX_PRINTED_ROWS = 60

# An interface's spelling of each option that notes refer to.
type OptionNames = Mapping[str, str]


class ResultView(ABC):
    """Passes a result's tables to `_reporting`, for both the library and the command line."""

    @property
    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def get_notes(self) -> list[Note]:
        """Return the distinct notes, in the order in which the table numbers them."""

    @abstractmethod
    def format_table(
        self, max_rows: int | None = None, options: OptionNames = PYTHON_OPTIONS
    ) -> FormattedTable: ...

    @abstractmethod
    def make_export_table(self, options: OptionNames) -> pd.DataFrame:
        """Return a copy of the unrounded table, with each row's notes on one line."""

    @abstractmethod
    def format_headline(self, is_brief: bool = False) -> str:
        """State the result. A brief headline omits the interpretation."""

    @abstractmethod
    def describe_methods(self, censoring: Censoring | None) -> Sentences: ...

    @abstractmethod
    def draw(self, ax: Axes | None) -> PlotResult: ...

    @abstractmethod
    def make_sections(self) -> list[ReportSection]:
        """Return the report's sections. The first holds the main figure."""

    def make_detail_sections(self) -> list[ReportSection]:
        """Return the sections after the first."""
        return []

    def format_notes(self, options: OptionNames) -> list[str]:
        numbered = enumerate(self.get_notes(), 1)
        return [f"({number}) {note.format_message(options)}" for number, note in numbered]

    def make_figure(self) -> Figure:
        drawn = self.draw(None)
        assert isinstance(drawn, tuple)
        return drawn[0]

    def format_output(self, output_format: str, options: OptionNames) -> str:
        """Return the whole result in one of the formats of the command line's --format."""
        if output_format == "table":
            table = replace(self.format_table(None, options), notes=())
            return f"{table.to_text()}\n\n{textwrap.fill(self.format_headline(), LINE_WIDTH)}"
        if output_format == "markdown":
            return self.format_table(None, options).to_markdown().rstrip()
        if output_format == "latex":
            return self.format_table(None, options).to_latex().rstrip()
        frame = self.make_export_table(options)
        if output_format == "csv":
            return format_csv(frame).rstrip("\n")
        rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
        return json.dumps(rows, indent=2, default=str, allow_nan=False, ensure_ascii=False)

    def format_report(self, context: ReportContext) -> str:
        table = self.format_table(MAX_REPORT_ROWS, context.options)
        sections = self.make_sections()
        methods = format_paragraph(self.describe_methods(context.censoring))
        return render_report(self.title, self.format_headline(), methods, table, sections, context)


def group_labels_by_note(views: Mapping[Label, ResultView]) -> dict[Note, list[Label]]:
    """Return each distinct note, in order of appearance, with the labels of the results that have it."""
    labels_by_note: dict[Note, list[Label]] = {}
    for label, view in views.items():
        for note in view.get_notes():
            labels_by_note.setdefault(note, []).append(label)
    return labels_by_note


def describe_omitted_rows(n_omitted: int) -> list[str]:
    if not n_omitted:
        return []
    return [f"... and {n_omitted:,} more rows in .table"]


class Result:
    """An immutable result, which prints and exports as a table."""

    # Internal to the package: the command line formats a result through it.
    view: ResultView

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A result cannot be changed, so {name} cannot be set.")

    @property
    def notes(self) -> list[str]:
        """The distinct cautions about the numbers, each with its remedy."""
        return [note.format_message() for note in self.view.get_notes()]

    @property
    def methods(self) -> str:
        """A methods paragraph for a manuscript, as plain text.

        It states the observations that were scored and excluded, the weights, the folds, the baseline,
        the sampling design and the interval. It does not describe the models or the source of the data.
        """
        return format_paragraph(self.view.describe_methods(None))

    def __repr__(self) -> str:
        return self.view.format_table(_MAX_PRINTED_ROWS).to_text()

    def _repr_html_(self) -> str:
        return self.view.format_table(_MAX_PRINTED_ROWS).to_html()

    @with_elapsed_time("Drawing")
    def to_html(self, path: FilePath | None = None) -> str:
        """Make the report: one page with the result, its figures, its notes and `methods`.

        Parameters
        ----------
        path : path, optional
            A file to write it to.

        Returns
        -------
        str
            The page, which needs no other file and holds no rows of the data.
        """
        page = self.view.format_report(ReportContext())
        if path is not None:
            write_atomic(Path(path).expanduser(), page.encode())
        return page

    def to_markdown(self) -> str:
        """Write the whole table, rounded, with its notes, as Markdown.

        Returns
        -------
        str
            A pipe table, in which labels are escaped.
        """
        return self.view.format_table().to_markdown()

    def to_latex(self) -> str:
        """Write the whole table, rounded, with its notes, as LaTeX.

        Returns
        -------
        str
            A tabular that needs the ``booktabs`` package.
        """
        return self.view.format_table().to_latex()
