"""The shared plot style, applied to each Axes so that Matplotlib's rcParams are never modified."""

import math
from collections.abc import Sequence
from typing import Literal, TypedDict

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.container import Container
from matplotlib.figure import Figure
lazy from matplotlib import pyplot

from imvpy._types import Label
from imvpy._validation.errors import InputError, format_value

type PlotResult = tuple[Figure, Axes] | Axes
# Width and height, in inches.
type FigureSize = tuple[float, float]
type AxisName = Literal["x", "y"]


class _TextParsing(TypedDict):
    parse_math: bool
    usetex: bool


# Okabe and Ito's colour-blind-safe palette. Markers also distinguish the series, for print.
_SERIES_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_SERIES_MARKERS = ("o", "s", "D", "^", "v", "P", "X", "*")
FOREGROUND_COLOR = "#222222"
_GRID_COLOR = "#DDDDDD"

FONT_SIZE = 9
AXIS_LABEL_FONT_SIZE = FONT_SIZE + 1
_TITLE_FONT_SIZE = FONT_SIZE + 2
_MIN_TICK_FONT_SIZE = 5
# Text properties for user-supplied labels, which must not be parsed as mathtext or LaTeX.
LITERAL_TEXT: _TextParsing = {"parse_math": False, "usetex": False}

MAX_TICKS = 60
_MAX_LABEL_LENGTH = 60
_INCHES_PER_CHARACTER = 0.07
# The tick font size that fits, in points for each inch between ticks.
_TICK_POINTS_PER_INCH = 60
# Ticks that are no further apart than this, in inches, get vertical labels.
_MAX_VERTICAL_LABEL_SPACING = 0.3


def get_series_color(series_index: int) -> str:
    """Return a series' colour, cycling through the palette."""
    return _SERIES_COLORS[series_index % len(_SERIES_COLORS)]


def get_series_marker(series_index: int) -> str:
    """Return a series' marker, cycling through the markers."""
    return _SERIES_MARKERS[series_index % len(_SERIES_MARKERS)]


def create_figure(figsize: FigureSize) -> Figure:
    """Create a figure through pyplot, so that notebooks and ``plt.show()`` display it."""
    return pyplot.figure(figsize=figsize, layout="constrained")


def resolve_axes(ax: Axes | None, figsize: FigureSize) -> Axes:
    """Return `ax`, or the Axes of a new figure of `figsize` if `ax` is None."""
    if ax is None:
        return create_figure(figsize).add_subplot()
    if not isinstance(ax, Axes):
        raise InputError(
            "ax",
            f"expected a single Matplotlib Axes, got {format_value(ax)}. To write a file, omit ax "
            "and call savefig() on the returned figure.",
        )
    return ax


def make_plot_result(axes: Axes, user_axes: Axes | None) -> PlotResult:
    """Return ``(figure, axes)``, or only `axes` if the caller supplied it as `user_axes`."""
    if user_axes is not None:
        return axes
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure, axes


def measure_axes(axes: Axes) -> FigureSize:
    """Return the width and height of `axes` in inches."""
    extent = axes.get_window_extent()
    return extent.width / axes.figure.dpi, extent.height / axes.figure.dpi


def _format_label(label: Label) -> str:
    """Convert `label` to text, eliding the middle if it is too long to leave space for the plot."""
    text = str(label)
    if len(text) <= _MAX_LABEL_LENGTH:
        return text
    affix_length = _MAX_LABEL_LENGTH // 2 - 1
    return f"{text[:affix_length]}…{text[-affix_length:]}"


def estimate_label_width(labels: Sequence[Label]) -> float:
    """Estimate the width of the longest label, in inches."""
    max_length = max((len(_format_label(label)) for label in labels), default=0)
    return _INCHES_PER_CHARACTER * max_length


def count_ticks(labels: Sequence[Label]) -> int:
    """Return the number of tick labels for which a figure must reserve space."""
    return min(len(labels), MAX_TICKS)


def _get_axis(axes: Axes, axis_name: AxisName) -> Axis:
    if axis_name == "x":
        return axes.xaxis
    return axes.yaxis


def set_tick_labels(
    axes: Axes, axis_name: AxisName, labels: Sequence[Label], inches_per_label: float
) -> None:
    """Label positions 0, 1, ... of one axis, subsampling or rotating labels that would overlap."""
    step = math.ceil(len(labels) / MAX_TICKS)
    spacing = inches_per_label * step
    font_size = min(FONT_SIZE, max(_MIN_TICK_FONT_SIZE, _TICK_POINTS_PER_INCH * spacing))
    rotation: dict[str, object] = {}
    if axis_name == "x" and estimate_label_width(labels) > 0.9 * spacing:
        rotation = {"ha": "right", "rotation_mode": "anchor"}
        if spacing > _MAX_VERTICAL_LABEL_SPACING:
            rotation |= {"rotation": 45, "va": "top"}
        else:
            rotation |= {"rotation": 90, "va": "center"}
    _get_axis(axes, axis_name).set_ticks(
        range(0, len(labels), step),
        [_format_label(label) for label in labels[::step]],
        minor=False,
        fontsize=font_size,
        **LITERAL_TEXT,
        **rotation,
    )


def set_title(axes: Axes, title: str | None) -> None:
    """Set the title of `axes`, unless `title` is None or empty."""
    if title:
        # With an explicit y, Matplotlib does not measure every tick label to position the title.
        axes.set_title(
            title, y=1, fontsize=_TITLE_FONT_SIZE, color=FOREGROUND_COLOR, **LITERAL_TEXT
        )


def style_value_axis(axes: Axes, axis_name: AxisName, label: str) -> None:
    """Give the axis that shows IMVs its label, a grid and a reference line at zero."""
    axes.spines[["top", "right"]].set_visible(False)
    axis = _get_axis(axes, axis_name)
    axis.set_label_text(
        label, fontsize=AXIS_LABEL_FONT_SIZE, color=FOREGROUND_COLOR, **LITERAL_TEXT
    )
    axis.set_tick_params(
        labelsize=FONT_SIZE, gridOn=True, grid_color=_GRID_COLOR, grid_linewidth=0.6
    )
    axes.set_axisbelow(True)
    draw_line = axes.axvline if axis_name == "x" else axes.axhline
    draw_line(0, color=FOREGROUND_COLOR, linewidth=0.8, zorder=1)


def add_legend(axes: Axes, handles: Sequence[Artist | Container], labels: Sequence[Label]) -> None:
    """Add a legend to the right of `axes`, where it covers no data."""
    legend = axes.legend(
        handles,
        [_format_label(label) for label in labels],
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        frameon=False,
        fontsize=FONT_SIZE,
    )
    for text in legend.get_texts():
        text.set(**LITERAL_TEXT)
