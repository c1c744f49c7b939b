"""Box plots of fold scores."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from imvpy._reporting.style import (
    FOREGROUND_COLOR,
    FigureSize,
    PlotResult,
    count_ticks,
    estimate_label_width,
    get_series_color,
    make_plot_result,
    measure_axes,
    resolve_axes,
    set_tick_labels,
    set_title,
    style_value_axis,
)
from imvpy._types import Array, Label

_LINE_COLOR = get_series_color(0)
_FILL_COLOR = "#CFE3F1"
# The largest horizontal offset of a fold's point from the centre of its box.
_MAX_JITTER = 0.15


def draw_boxplot(
    scores: Array,
    labels: Sequence[Label],
    *,
    ax: Axes | None,
    figsize: FigureSize | None,
    title: str | None,
    ylabel: str,
) -> PlotResult:
    """Draw a box for each column of `scores`, of shape (n_folds, n_classes), ignoring NaN."""
    default_width = max(4.5, 1 + 0.2 * count_ticks(labels))
    default_height = 3.4 + 0.6 * estimate_label_width(labels)
    axes = resolve_axes(ax, figsize or (default_width, default_height))
    _draw_boxes(axes, scores)
    _draw_fold_points(axes, scores)

    axes.set_xlim(-0.6, len(labels) - 0.4)
    axes_width, _ = measure_axes(axes)
    set_tick_labels(axes, "x", labels, axes_width / len(labels))
    y_min, y_max = axes.get_ylim()
    style_value_axis(axes, "y", ylabel)
    if y_min > y_max / 2:
        # Extending the axis to the reference line at zero would compress the boxes.
        axes.set_ylim(y_min, y_max)
    set_title(axes, title)
    return make_plot_result(axes, ax)


def _draw_boxes(axes: Axes, scores: Array) -> None:
    """Draw the quartiles and whiskers of each column of `scores`, (n_folds, n_classes)."""
    axes.boxplot(
        [column[~np.isnan(column)] for column in scores.T],
        positions=range(scores.shape[1]),
        widths=0.55,
        patch_artist=True,
        manage_ticks=False,
        showfliers=False,
        showcaps=False,
        boxprops={"facecolor": _FILL_COLOR, "edgecolor": _LINE_COLOR},
        whiskerprops={"color": _LINE_COLOR},
        medianprops={"color": FOREGROUND_COLOR, "linewidth": 1.4},
    )


def _draw_fold_points(axes: Axes, scores: Array) -> None:
    """Draw each of `scores`, (n_folds, n_classes), and label all-NaN columns "n/a"."""
    has_score = ~np.isnan(scores)
    fold_indices, class_indices = np.nonzero(has_score)
    jitter = np.linspace(-_MAX_JITTER, _MAX_JITTER, len(scores) + 2)[1:-1]
    positions = class_indices + jitter[fold_indices]
    axes.scatter(positions, scores[has_score], s=9, color=_LINE_COLOR, linewidths=0, zorder=3)
    for index in np.flatnonzero(~has_score.any(axis=0)).tolist():
        axes.text(index, 0.5, "n/a", transform=axes.get_xaxis_transform(), ha="center", size=7)
