"""Plots of estimates with confidence intervals: forest plots, time trends and bar charts."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from imvpy._reporting.style import (
    AXIS_LABEL_FONT_SIZE,
    FONT_SIZE,
    FOREGROUND_COLOR,
    LITERAL_TEXT,
    MAX_TICKS,
    FigureSize,
    PlotResult,
    add_legend,
    count_ticks,
    estimate_label_width,
    get_series_color,
    get_series_marker,
    make_plot_result,
    measure_axes,
    resolve_axes,
    set_tick_labels,
    style_value_axis,
)
from imvpy._types import Array, Label

_MAX_MISSING_ANNOTATIONS = 200
# The first step is left off the axis if it exceeds this multiple of the later steps' range.
_MAX_FIRST_STEP_RATIO = 4
# With fewer models, writing the first as text would leave at most one in the plot.
_MIN_RESCALED_MODELS = 3
_BAND_COLOR = "#F1F1F1"
# Figure dimensions, in inches.
_MIN_HEIGHT = 1.8
_MAX_HEIGHT = 16
_RANKING_LEGEND_WIDTH = 1.3


def draw_forest(
    estimates: Array,
    series_labels: Sequence[Label],
    row_labels: Sequence[Label],
    value_label: str,
    ax: Axes | None,
    is_sequential: bool = False,
    among_best: Array | None = None,
) -> PlotResult:
    """Draw a forest plot of `estimates`, of shape (n_series, n_rows, 3): IMV, lower, upper.

    If `row_labels` is empty, each series is drawn on a separate row. `is_sequential` states that each
    series is a model compared with the previous one. `among_best` is a boolean mask of shape
    (n_series,), true for the series that are not significantly worse than the best.
    """
    estimates_by_model = estimates
    if not row_labels:
        estimates = estimates.swapaxes(0, 1)
        row_labels = series_labels
        series_labels = [""]
    legend_width = _estimate_legend_width(series_labels)
    if among_best is not None and not legend_width:
        legend_width = _RANKING_LEGEND_WIDTH
    figsize = _estimate_figure_size(row_labels, len(series_labels), legend_width)
    axes = _prepare_row_axes(ax, figsize, row_labels, len(series_labels), value_label)

    is_dense = len(row_labels) > MAX_TICKS
    line_width = 0.5 if is_dense else 1.5
    marker_size = 2 if is_dense else 5
    x_max = np.inf
    if is_sequential and not is_dense and len(estimates_by_model) >= _MIN_RESCALED_MODELS:
        x_max = _rescale_to_later_steps(axes, estimates_by_model)

    all_positions = _compute_row_positions(len(series_labels), len(row_labels))
    handles = []
    for index, (values, positions) in enumerate(zip(estimates, all_positions, strict=True)):
        color = get_series_color(index)
        # An interval that exceeds the axis is written as text, so that none appears truncated.
        is_off_scale = np.fmax.reduce(values, axis=1) > x_max
        imv, ci_low, ci_high = np.where(is_off_scale[:, None], np.nan, values).T
        axes.hlines(positions, ci_low, ci_high, color=color, linewidth=line_width)
        handles += axes.plot(
            imv, positions, get_series_marker(index), color=color, markersize=marker_size
        )
        _annotate_off_scale(axes, x_max, positions[is_off_scale], values[is_off_scale], color)
        if among_best is not None:
            hollow_markers = axes.plot(
                values[~among_best, 0],
                positions[~among_best],
                "o",
                markerfacecolor="white",
                color=color,
                markersize=marker_size,
            )
            add_legend(axes, handles + hollow_markers, ["Among the best", "Not among them"])
        _annotate_missing(axes, positions, values[:, 0], color)
    if len(series_labels) > 1:
        add_legend(axes, handles, series_labels)
    return make_plot_result(axes, ax)


def draw_trend(
    estimates: Array,
    series_labels: Sequence[Label],
    times: Array,
    time_label: str,
    value_label: str,
    ax: Axes | None,
) -> PlotResult:
    """Plot `estimates`, of shape (n_series, n_times, 3): IMV, lower, upper, against `times`."""
    axes = resolve_axes(ax, (6 + _estimate_legend_width(series_labels), 3.8))
    style_value_axis(axes, "y", value_label.replace(", with", ",\nwith"))
    _style_time_axis(axes, times, time_label)
    # Autoscaling ignores NaN, which would hide a gap at the first or the last time.
    axes.plot(times, np.zeros(len(times)), linestyle="none")
    handles = []
    for index, (imv, ci_low, ci_high) in enumerate(estimates.swapaxes(1, 2)):
        color = get_series_color(index)
        marker = get_series_marker(index)
        axes.fill_between(times, ci_low, ci_high, color=color, alpha=0.15, linewidth=0)
        # A band has no width at a time whose neighbours both lack an interval.
        has_interval = np.pad(np.isfinite(ci_low), 1)
        is_isolated = has_interval[1:-1] & ~has_interval[:-2] & ~has_interval[2:]
        axes.vlines(
            times[is_isolated], ci_low[is_isolated], ci_high[is_isolated], color=color, alpha=0.4
        )
        handles += axes.plot(times, imv, color=color, marker=marker, markersize=4, linewidth=1.2)
    if len(series_labels) > 1:
        add_legend(axes, handles, series_labels)
    return make_plot_result(axes, ax)


def draw_bars(
    values: Array,
    confidence_limits: Array | None,
    series_labels: Sequence[Label],
    row_labels: Sequence[Label],
    value_label: str,
    ax: Axes | None,
    figsize: FigureSize | None = None,
) -> PlotResult:
    """Draw `values`, of shape (n_series, n_rows), as bars in descending order of the row totals.

    `confidence_limits` has shape (2, n_series, n_rows): the lower limits, then the upper.
    """
    n_series = len(series_labels)
    order = np.argsort(-np.nansum(values, axis=0), kind="stable")
    sorted_labels = [row_labels[index] for index in order]
    default_size = _estimate_figure_size(
        row_labels, n_series, _estimate_legend_width(series_labels)
    )
    axes = _prepare_row_axes(ax, figsize or default_size, sorted_labels, n_series, value_label)

    handles = []
    for index, positions in enumerate(_compute_row_positions(n_series, len(row_labels))):
        color = get_series_color(index)
        sorted_values = values[index, order]
        error_lengths = None
        if confidence_limits is not None:
            error_lengths = np.abs(confidence_limits[:, index, order] - sorted_values)
        bars = axes.barh(
            positions,
            sorted_values,
            height=0.75 / n_series,
            color=color,
            xerr=error_lengths,
            error_kw={"ecolor": FOREGROUND_COLOR, "elinewidth": 1},
        )
        handles.append(bars)
        _annotate_missing(axes, positions, sorted_values, color)
    if n_series > 1:
        add_legend(axes, handles, series_labels)
    return make_plot_result(axes, ax)


def _estimate_legend_width(series_labels: Sequence[Label]) -> float:
    """Return the legend's width in inches. A single series has no legend."""
    if len(series_labels) <= 1:
        return 0
    return 0.6 + estimate_label_width(series_labels)


def _estimate_figure_size(
    row_labels: Sequence[Label], n_series: int, legend_width: float
) -> FigureSize:
    """Return the default size of a figure with one labelled row for each of `row_labels`."""
    width = 4.6 + estimate_label_width(row_labels) + legend_width
    row_height = 0.12 + 0.11 * n_series
    height = 1.1 + count_ticks(row_labels) * row_height
    return width, min(max(height, _MIN_HEIGHT), _MAX_HEIGHT)


def _prepare_row_axes(
    ax: Axes | None,
    figsize: FigureSize,
    row_labels: Sequence[Label],
    n_series: int,
    value_label: str,
) -> Axes:
    """Return Axes with `row_labels` from top to bottom, and values on the x axis."""
    axes = resolve_axes(ax, figsize)
    _, axes_height = measure_axes(axes)
    set_tick_labels(axes, "y", row_labels, axes_height / len(row_labels))
    axes.set_ylim(len(row_labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    if n_series > 1 and len(row_labels) <= MAX_TICKS:
        # Alternate rows are shaded, to show which series belong to one row.
        for row in range(1, len(row_labels), 2):
            axes.axhspan(row - 0.5, row + 0.5, color=_BAND_COLOR, linewidth=0, zorder=0)
    style_value_axis(axes, "x", value_label)
    return axes


def _compute_row_positions(n_series: int, n_rows: int) -> Array:
    """Return y coordinates, (n_series, n_rows), with the series offset around each row's centre."""
    offsets = (np.arange(n_series) - (n_series - 1) / 2) * 0.8 / n_series
    return np.arange(n_rows) + offsets[:, None]


def _rescale_to_later_steps(axes: Axes, estimates: Array) -> float:
    """Fit the x axis to the later models of a sequence, if the first would compress them.

    `estimates` has shape (n_models, n_rows, 3). Return the axis's upper limit, or infinity if
    the axis is unchanged.
    """
    first_max = np.nanmax(np.append(estimates[0], 0))
    later_values = np.append(estimates[1:][np.isfinite(estimates[1:])], 0)
    later_range = np.ptp(later_values)
    if not first_max > _MAX_FIRST_STEP_RATIO * later_range > 0:
        return np.inf
    overall_min = np.nanmin(np.append(estimates, 0))
    axes.set_xlim(overall_min - 0.05 * later_range, later_values.max() + 0.5 * later_range)
    return axes.get_xlim()[1]


def _annotate_off_scale(
    axes: Axes, x_max: float, positions: Array, estimates: Array, color: str
) -> None:
    """Write `estimates`, (n, 3), as text ending at `x_max`, at y coordinates `positions`, (n,)."""
    for position, (imv, ci_low, ci_high) in zip(positions, estimates, strict=True):
        text = f"{imv:#.3g} ({ci_low:#.3g} to {ci_high:#.3g}) →"
        axes.text(x_max, position, text, ha="right", va="center", size=FONT_SIZE - 1, color=color)


def _annotate_missing(axes: Axes, positions: Array, values: Array, color: str) -> None:
    """Write "no score" at the `positions` whose `values` are NaN. Both have shape (n_rows,)."""
    for position in positions[np.isnan(values)][:_MAX_MISSING_ANNOTATIONS]:
        axes.text(0, position, " no score", va="center", size=FONT_SIZE - 2, color=color)


def _style_time_axis(axes: Axes, times: Array, label: str) -> None:
    """Label the x axis, with date ticks for datetime `times` and integer ticks otherwise."""
    axes.set_xlabel(label, fontsize=AXIS_LABEL_FONT_SIZE, color=FOREGROUND_COLOR, **LITERAL_TEXT)
    axes.tick_params(axis="x", labelsize=FONT_SIZE)
    if np.issubdtype(times.dtype, np.datetime64):
        locator = AutoDateLocator()  # type: ignore[no-untyped-call]
        formatter = ConciseDateFormatter(locator)  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(formatter)
    else:
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        axes.ticklabel_format(axis="x", useOffset=False)
