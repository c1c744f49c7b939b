"""Calibration curves (reliability diagrams)."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from imvpy._reporting.style import (
    AXIS_LABEL_FONT_SIZE,
    FONT_SIZE,
    FOREGROUND_COLOR,
    PlotResult,
    add_legend,
    estimate_label_width,
    get_series_color,
    get_series_marker,
    make_plot_result,
    resolve_axes,
    set_title,
)
from imvpy._types import Array, Label


def draw_calibration[Name: Label](curves: Mapping[Name, Array]) -> Figure:
    """Return a new figure of `plot_calibration_curves`."""
    drawn = plot_calibration_curves(curves, None, None, len(curves))
    assert isinstance(drawn, tuple)
    return drawn[0]


def plot_calibration_curves[Name: Label](
    curves: Mapping[Name, Array], ax: Axes | None, title: str | None, n_models: int
) -> PlotResult:
    """Plot observed rates against predicted probabilities, with the line of perfect calibration.

    `curves` maps each model's name to an array of shape (4, n_bins): the mean predicted
    probability, the observed rate, and the rate's lower and upper confidence limits. If there
    are fewer curves than `n_models`, the plot says so.
    """
    model_names = list(curves)
    axes = resolve_axes(ax, (4.6 + estimate_label_width(model_names), 3.8))
    axes.set_aspect("equal")
    set_title(axes, title)
    if len(curves) < n_models:
        text = f"First {len(curves)} of {n_models} models" if curves else "No scored rows"
        axes.text(0.03, 0.97, text, transform=axes.transAxes, va="top", fontsize=FONT_SIZE)

    max_value = max((curve.max() for curve in curves.values()), default=1.0)
    diagonal = [0, min(1.0, 1.1 * max_value) or 1.0]
    axes.plot(diagonal, diagonal, color=FOREGROUND_COLOR, linewidth=0.8, linestyle="--")

    handles = []
    for index, (predicted, observed, ci_low, ci_high) in enumerate(curves.values()):
        color = get_series_color(index)
        marker = get_series_marker(index)
        axes.vlines(predicted, ci_low, ci_high, color=color, linewidth=1, alpha=0.5)
        handles += axes.plot(
            predicted, observed, color=color, marker=marker, markersize=4, linewidth=1.2
        )

    axes.set_xlabel("Predicted probability", fontsize=AXIS_LABEL_FONT_SIZE)
    axes.set_ylabel("Observed rate", fontsize=AXIS_LABEL_FONT_SIZE)
    axes.tick_params(labelsize=FONT_SIZE)
    axes.spines[["top", "right"]].set_visible(False)
    if curves:
        add_legend(axes, handles, model_names)
    return make_plot_result(axes, ax)
