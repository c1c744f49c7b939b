"""Small multiples: one panel for each of several results."""

import math
from collections.abc import Callable, Mapping

import numpy as np
from matplotlib.axes import Axes

from imvpy._reporting.style import (
    AXIS_LABEL_FONT_SIZE,
    FONT_SIZE,
    FOREGROUND_COLOR,
    LITERAL_TEXT,
    PlotResult,
    create_figure,
)
from imvpy._validation.errors import InputError, check_limit

_MAX_PANELS = 48
_MAX_COLUMNS = 3
# In inches.
_PANEL_WIDTH = 3.2
_MIN_PANEL_HEIGHT = 2.3
_MAX_PANEL_HEIGHT = 6


def draw_panels(
    panels: Mapping[str, Callable[[Axes], object]], n_lines: int, ax: Axes | None, size_remedy: str
) -> PlotResult:
    """Call each function with its own axes. `n_lines` is the most labelled rows that one draws.

    A label or a legend that every panel has is drawn once, for the figure. An axis whose label
    is shared has the same limits in every panel. `size_remedy` is the advice for too many panels.
    """
    if ax is not None:
        raise InputError("ax", "this figure has several panels. Omit ax, or plot each result.")
    check_limit("The figure", len(panels), _MAX_PANELS, "panels", size_remedy)
    n_rows = math.ceil(len(panels) / _MAX_COLUMNS)
    n_columns = math.ceil(len(panels) / n_rows)
    height = min(max(_MIN_PANEL_HEIGHT, 0.8 + 0.16 * n_lines), _MAX_PANEL_HEIGHT)
    figure = create_figure((0.8 + _PANEL_WIDTH * n_columns, 0.8 + height * n_rows))
    all_axes = [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(len(panels))]
    for axes, (title, draw) in zip(all_axes, panels.items(), strict=True):
        draw(axes)
        axes.set_title(title, fontsize=AXIS_LABEL_FONT_SIZE, color=FOREGROUND_COLOR, **LITERAL_TEXT)

    for name, set_shared in (("x", figure.supxlabel), ("y", figure.supylabel)):
        labels = {getattr(axes, f"get_{name}label")() for axes in all_axes}
        if len(labels) == 1 and (label := labels.pop()):
            _share_limits(all_axes, name)
            set_shared(label, fontsize=AXIS_LABEL_FONT_SIZE, color=FOREGROUND_COLOR, **LITERAL_TEXT)
            for axes in all_axes:
                axes.set(**{f"{name}label": ""})
    _share_legend(all_axes)
    return figure, all_axes[0]


def _share_limits(all_axes: list[Axes], axis_name: str) -> None:
    if any(axes.images for axes in all_axes):
        return
    # Fixed limits have off-scale text anchored to them.
    if not all(getattr(axes, f"get_autoscale{axis_name}_on")() for axes in all_axes):
        return
    limits = np.array([getattr(axes, f"get_{axis_name}lim")() for axes in all_axes])
    for axes in all_axes:
        axes.set(**{f"{axis_name}lim": (limits.min(), limits.max())})


def _share_legend(all_axes: list[Axes]) -> None:
    legends = [legend for axes in all_axes if (legend := axes.get_legend()) is not None]
    labels = {tuple(text.get_text() for text in legend.get_texts()) for legend in legends}
    if len(legends) < len(all_axes) or len(labels) > 1:
        return
    handles = [handle for handle in legends[0].legend_handles if handle is not None]
    for legend in legends:
        legend.remove()
    shared = all_axes[0].figure.legend(
        handles,
        labels.pop(),
        loc="outside upper center",
        ncols=4,
        frameon=False,
        fontsize=FONT_SIZE,
    )
    for text in shared.get_texts():
        text.set(**LITERAL_TEXT)
