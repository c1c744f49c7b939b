"""The figure of `Comparison.plot_calibration`."""

from functools import partial

from matplotlib.axes import Axes

from imvpy._inference.binary_rows import list_subgroup_rows
from imvpy._inference.calibration import compute_calibration_curve, sum_calibration
from imvpy._reporting.calibration_plot import plot_calibration_curves
from imvpy._reporting.panels import draw_panels
from imvpy._reporting.style import PlotResult
from imvpy._results.tables import ComparisonTables
from imvpy._types import Array
from imvpy._validation.errors import InputError

# As many labelled rows as make a panel square.
_PANEL_LINES = 14


def draw_calibration_figure(
    tables: ComparisonTables, subgroup_names: list[str], ax: Axes | None
) -> PlotResult:
    """Draw a panel for each subgroup. Without rows, or on `ax`, the subgroups are pooled."""
    plan = tables.plan

    def draw_histograms(histograms: Array, title: str | None, axes: Axes | None) -> PlotResult:
        curves = {
            name: compute_calibration_curve(histogram, len(plan.target.classes))
            for name, histogram in zip(plan.model_names, histograms, strict=False)
            if histogram.any()
        }
        return plot_calibration_curves(curves, axes, title, len(plan.model_names))

    if len(subgroup_names) < 2 or ax is not None or not tables.has_rows:
        histograms = tables.compute_calibration_sums()
        if histograms is None:
            raise InputError(
                "calibration",
                "this Accumulator kept no calibration sums. Use Accumulator(calibration=True).",
            )
        title = "All subgroups pooled" if len(subgroup_names) > 1 else None
        return draw_histograms(histograms, title, ax)

    sample = tables.make_sample()

    def draw_subgroup(rows: Array, axes: Axes) -> None:
        draw_histograms(sum_calibration(sample.data, rows), None, axes)

    subgroups = zip(subgroup_names, list_subgroup_rows(sample), strict=True)
    panels = {name: partial(draw_subgroup, rows) for name, rows in subgroups}
    remedy = "Pass ax to pool the subgroups, or score fewer of them."
    return draw_panels(panels, _PANEL_LINES, None, remedy)
