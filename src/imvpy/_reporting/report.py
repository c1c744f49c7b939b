"""The HTML report: one page that needs no other file and no network."""

import base64
import platform
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple
lazy from importlib.metadata import version

lazy from jinja2 import Environment, PackageLoader
lazy from matplotlib import pyplot
lazy from matplotlib.figure import Figure

from imvpy._reporting.text_table import FormattedTable
from imvpy._validation.errors import PYTHON_OPTIONS
lazy from imvpy._reporting.figure_export import render_figure

MAX_REPORT_ROWS = 2000
# A table with more rows is collapsed on screen.
_MAX_EXPANDED_ROWS = 15
_LIBRARIES = ("numpy", "scipy", "pandas", "scikit-learn")

# A NamedTuple evaluates its annotations. The alias keeps it from importing Matplotlib.
type OptionalFigure = Figure | None


class Censoring(NamedTuple):
    """How the command line derived a binary outcome and its weights from times to an event."""

    follow_up: str
    horizon: float
    cause: str | None
    has_sampling_weights: bool


class ReportContext(NamedTuple):
    """What the calling interface adds to a report."""

    # Its spelling of the options that notes refer to.
    options: Mapping[str, str] = PYTHON_OPTIONS
    outcome: str = ""
    source: str = ""
    # What it logged while reading the input.
    messages: Sequence[str] = ()
    command: str = ""
    censoring: Censoring | None = None


class ReportSection(NamedTuple):
    heading: str
    caption: str
    figure: OptionalFigure = None
    table: FormattedTable | None = None


def _make_data_url(figure: Figure) -> str:
    # As an image, with its text drawn as outlines, an SVG cannot run a script.
    image = base64.b64encode(render_figure(figure, "svg")).decode()
    pyplot.close(figure)
    return f"data:image/svg+xml;base64,{image}"


def render_report(
    title: str,
    headline: str,
    methods: str,
    table: FormattedTable,
    sections: Sequence[ReportSection],
    context: ReportContext,
) -> str:
    """Return the page. The first of `sections` holds the main figure."""
    loader = PackageLoader("imvpy._reporting", "")
    templates = Environment(loader=loader, autoescape=True, trim_blocks=True)
    templates.filters["data_url"] = _make_data_url
    versions = {"imvpy": version("imvpy"), "Python": platform.python_version()}
    return templates.get_template("report.html").render(
        context=context,
        title=title,
        headline=headline,
        methods=methods,
        table=replace(table, notes=()),
        max_expanded_rows=_MAX_EXPANDED_ROWS,
        notes=[*table.notes, *context.messages],
        main=sections[0],
        sections=sections[1:],
        versions=versions | {name: version(name) for name in _LIBRARIES},
    )
