"""Heatmaps of pairwise and directional matrices."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, Normalize
from matplotlib.image import AxesImage

from imvpy._reporting.style import (
    AXIS_LABEL_FONT_SIZE,
    FONT_SIZE,
    FOREGROUND_COLOR,
    LITERAL_TEXT,
    FigureSize,
    PlotResult,
    count_ticks,
    create_figure,
    estimate_label_width,
    make_plot_result,
    measure_axes,
    resolve_axes,
    set_tick_labels,
    set_title,
)
from imvpy._types import Array, Label

_NAN_COLOR = "#BDBDBD"
# A matrix with more rows or columns than this has no text in its cells.
_MAX_ANNOTATED_SIZE = 20
_MAX_PANEL_COLUMNS = 3
_MIN_DECIMALS = 3
# Values no larger than this are rounding error, and do not increase the number of decimals.
_ZERO_TOLERANCE = 1e-7
_MIN_CELL_FONT_SIZE = 4
# The font size that fits a cell, in points for each inch available to a character.
_CELL_POINTS_PER_INCH = 115
# The luma coefficients of red, green and blue in ITU-R BT.601.
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


class _ColorScale(NamedTuple):
    cmap: str | Colormap
    norm: Normalize


def draw_heatmap(
    values: Array,
    row_labels: Sequence[Label],
    column_labels: Sequence[Label],
    *,
    ax: Axes | None,
    title: str | None,
    figsize: FigureSize | None = None,
    fmt: str | None = None,
    cmap: str | Colormap | None = None,
    center: float | None = None,
    colorbar_label: str = "IMV",
) -> PlotResult:
    """Draw `values`, of shape (n_rows, n_columns). The options are those of `plot_imv_heatmap`."""
    axes = resolve_axes(ax, figsize or _estimate_panel_size(row_labels, column_labels))
    scale = _choose_color_scale(values, cmap, center)
    image = _draw_matrix(axes, values, row_labels, column_labels, scale, fmt)
    set_title(axes, title)
    _add_colorbar(image, [axes], colorbar_label)
    return make_plot_result(axes, ax)


def draw_heatmap_panels(
    matrices: Sequence[Array], titles: Sequence[str], classes: Sequence[Label], ax: Axes | None
) -> PlotResult:
    """Draw `matrices`, each (n_classes, n_classes), in a grid with a shared colour scale."""
    n_panels = len(matrices)
    if n_panels == 1:
        return draw_heatmap(matrices[0], classes, classes, ax=ax, title=titles[0])
    n_columns = 2 if n_panels == 4 else min(_MAX_PANEL_COLUMNS, n_panels)
    n_rows = math.ceil(n_panels / n_columns)
    width, height = _estimate_panel_size(classes, classes)
    # The panels share one colour bar, which is an inch wide.
    panel_width = max(width - 1, 1.25 * estimate_label_width(titles))
    figure = create_figure((panel_width * n_columns + 1, height * n_rows))

    scale = _choose_color_scale(np.array(matrices))
    panels = [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(n_panels)]
    for axes, matrix, title in zip(panels, matrices, titles, strict=True):
        image = _draw_matrix(axes, matrix, classes, classes, scale)
        set_title(axes, title)
    _add_colorbar(image, panels, "IMV")
    return figure, panels[0]


def _estimate_side_length(labels: Sequence[Label]) -> float:
    """Return the length in inches of the side of a matrix that has these tick labels."""
    n_ticks = count_ticks(labels)
    if n_ticks <= _MAX_ANNOTATED_SIZE:
        return max(2.4, 0.46 * n_ticks)
    return max(6.0, 0.15 * n_ticks)


def _estimate_panel_size(row_labels: Sequence[Label], column_labels: Sequence[Label]) -> FigureSize:
    """Return the size of one heatmap with its labels, title and colour bar."""
    width = _estimate_side_length(column_labels) + estimate_label_width(row_labels) + 1.4
    height = _estimate_side_length(row_labels) + 0.75 * estimate_label_width(column_labels) + 0.8
    return width, height


def _choose_color_scale(
    values: Array, cmap: str | Colormap | None = None, center: float | None = None
) -> _ColorScale:
    """Return a sequential scale, or a diverging one if `center` is set or a value is negative."""
    finite_values = values[np.isfinite(values)]
    if center is not None or (finite_values < 0).any():
        midpoint = center or 0.0
        half_range = np.abs(finite_values - midpoint).max(initial=0) or 1
        return _ColorScale(cmap or "RdBu", Normalize(midpoint - half_range, midpoint + half_range))

    vmin = 0
    vmax = finite_values.max(initial=0) or 1
    min_positive = finite_values[finite_values > 0].min(initial=vmax)
    if vmax / 2 < min_positive < vmax:
        # The zero diagonal of a pairwise matrix must not reduce the contrast among high scores.
        vmin = max(0, 1.2 * min_positive - 0.2 * vmax)
    return _ColorScale(cmap or "Blues", Normalize(vmin, vmax))


def _draw_matrix(
    axes: Axes,
    values: Array,
    row_labels: Sequence[Label],
    column_labels: Sequence[Label],
    scale: _ColorScale,
    fmt: str | None = None,
) -> AxesImage:
    """Draw `values`, (n_rows, n_columns), with tick labels and, if it is small, cell text."""
    # NaN cells are transparent, so they show the background colour.
    axes.set_facecolor(_NAN_COLOR)
    axes_width, axes_height = measure_axes(axes)
    matrix_width = axes_width - 0.6 * estimate_label_width(row_labels)
    cell_inches = min(matrix_width / len(column_labels), axes_height / len(row_labels))
    image = axes.imshow(values, cmap=scale.cmap, norm=scale.norm, interpolation="nearest")
    set_tick_labels(axes, "x", column_labels, cell_inches)
    set_tick_labels(axes, "y", row_labels, cell_inches)
    axes.tick_params(length=0, grid_alpha=0)
    axes.spines[:].set_color(_NAN_COLOR)
    if max(values.shape) <= _MAX_ANNOTATED_SIZE:
        _annotate_cells(axes, image, values, cell_inches, fmt)
    elif np.isnan(values).any():
        axes.set_xlabel("Grey cells have no score", fontsize=FONT_SIZE)
    return image


def _choose_number_format(values: Array) -> str:
    """Return a fixed-point format that gives the largest of `values` two significant digits."""
    max_magnitude = np.abs(values[np.isfinite(values)]).max(initial=0)
    decimals = _MIN_DECIMALS
    if max_magnitude > _ZERO_TOLERANCE:
        decimals = max(decimals, 1 - math.floor(math.log10(max_magnitude)))
    return f".{decimals}f"


def _format_cell(value: float, fmt: str) -> str:
    if math.isnan(value):
        return "n/a"
    return format(value, fmt)


def _annotate_cells(
    axes: Axes, image: AxesImage, values: Array, cell_inches: float, fmt: str | None
) -> None:
    """Write each of `values`, (n_rows, n_columns), in its cell, in a contrasting colour."""
    if fmt is None:
        fmt = _choose_number_format(values)
    cell_texts = [_format_cell(value, fmt) for value in values.ravel().tolist()]
    fitting_size = _CELL_POINTS_PER_INCH * cell_inches / max(map(len, cell_texts))
    font_size = min(FONT_SIZE, max(_MIN_CELL_FONT_SIZE, fitting_size))

    rgba = np.asarray(image.to_rgba(values))
    is_dark = (rgba[..., :3] @ _LUMA_WEIGHTS < 0.5) & (rgba[..., 3] > 0)
    for (row, column), text in zip(np.ndindex(values.shape), cell_texts, strict=True):
        color = "white" if is_dark[row, column] else FOREGROUND_COLOR
        artist = axes.text(column, row, text, ha="center", va="center", size=font_size, color=color)
        artist.set_in_layout(False)


def _add_colorbar(image: AxesImage, panels: Sequence[Axes], label: str) -> None:
    """Add one colour bar for all `panels`, with an arrow if its scale starts above zero."""
    extend: Literal["min", "neither"] = "neither"
    if np.min(image.get_clim()) > 0:
        extend = "min"
    figure = panels[0].figure
    if len(panels) == 1:
        colorbar_axes = panels[0].inset_axes((1.03, 0, 0.04, 1))
        colorbar = figure.colorbar(image, cax=colorbar_axes, extend=extend)
    else:
        colorbar = figure.colorbar(image, ax=panels, shrink=0.7, aspect=30, extend=extend)
    colorbar.set_label(label, fontsize=AXIS_LABEL_FONT_SIZE, **LITERAL_TEXT)
    colorbar.ax.tick_params(labelsize=FONT_SIZE)
