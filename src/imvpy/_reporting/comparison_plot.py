"""Selection of the figure for a comparison's table."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from imvpy._core.contrasts import Pairwise
from imvpy._reporting.forest_plot import draw_forest, draw_trend
from imvpy._reporting.formatting import format_level
from imvpy._reporting.heatmap import draw_heatmap_panels
from imvpy._reporting.style import PlotResult
from imvpy._types import Array
from imvpy._validation.target import Target

_MAX_HEATMAPS = 9
# More models than this cannot be distinguished by colour, so each gets only its overall score.
MAX_SERIES = 7
_MIN_TREND_POINTS = 4
_MIN_YEAR = 1800
_MAX_YEAR = 2200
_TIME_TITLE = re.compile(r"year|wave|month|week|quarter|period|time|date|day", re.IGNORECASE)


class ComparisonPlotData(NamedTuple):
    """A comparison's tables. Those that only some figures need are computed on request."""

    table: pd.DataFrame
    target: Target
    confidence_level: float
    # Empty if there are no subgroups.
    subgroup_names: list[str]
    subgroup_title: str
    get_overall: Callable[[], pd.DataFrame]
    get_ranking: Callable[[], pd.DataFrame | None]
    # Whether the subgroups are the levels of `fit_by`, which form a trend if they are numbers.
    is_fitted_by_level: bool


def draw_comparison(data: ComparisonPlotData, ax: Axes | None) -> PlotResult:
    """Draw heatmaps of class pairs, a trend over time, many models in order, or a forest plot."""
    table = data.table
    contrast = data.target.contrast
    n_subgroups = max(1, len(data.subgroup_names))
    model_names = list(map(str, table["model"].iloc[:: n_subgroups * contrast.n_contrasts]))
    max_heatmaps = _MAX_HEATMAPS if ax is None else 1
    if isinstance(contrast, Pairwise) and len(model_names) * n_subgroups <= max_heatmaps:
        return _draw_pair_heatmaps(data, contrast, ax)

    baselines = table["baseline"].unique()
    is_ladder = len(baselines) > 1
    baseline = "the previous model" if is_ladder else baselines[0]
    times = None
    if data.subgroup_names and (contrast.is_binary or data.is_fitted_by_level):
        subgroups = pd.Index(
            table["subgroup"][: n_subgroups * contrast.n_contrasts : contrast.n_contrasts]
        )
        times = parse_times(subgroups, data.subgroup_title, data.is_fitted_by_level)
    contrast_names = []
    if not contrast.is_binary and (len(model_names) > MAX_SERIES or times is not None):
        table = data.get_overall()
        baseline = f"{baseline}, overall"
    elif not contrast.is_binary:
        contrast_names = list(map(str, contrast.get_labels(data.target.classes)))
    axis_label = f"IMV over {baseline}, with {format_level(data.confidence_level)} interval"
    values = table[["imv", "ci_low", "ci_high"]].to_numpy().reshape(len(model_names), -1, 3)

    if times is not None:
        return draw_trend(values, model_names, times, data.subgroup_title, axis_label, ax)
    row_labels = [
        ", ".join(filter(None, (subgroup, contrast_name)))
        for subgroup in data.subgroup_names or [""]
        for contrast_name in contrast_names or [""]
    ]
    if row_labels == [""]:
        row_labels = []
    if row_labels or is_ladder or len(model_names) < 3:
        return draw_forest(values, model_names, row_labels, axis_label, ax, is_ladder)
    return _draw_ranked_models(values, model_names, data.get_ranking(), axis_label, ax)


def _draw_pair_heatmaps(
    data: ComparisonPlotData, contrast: Pairwise, ax: Axes | None
) -> PlotResult:
    titles = []
    for index, row in enumerate(data.table.iloc[:: contrast.n_contrasts].itertuples()):
        title = f"{row.model} over {row.baseline}"
        if data.subgroup_names:
            title += f", {data.subgroup_names[index % len(data.subgroup_names)]}"
        titles.append(title)
    imv = data.table["imv"].to_numpy().reshape(len(titles), -1)
    return draw_heatmap_panels(
        list(map(contrast.make_matrix, imv)), titles, data.target.classes, ax
    )


def _draw_ranked_models(
    values: Array,
    model_names: list[str],
    ranking: pd.DataFrame | None,
    axis_label: str,
    ax: Axes | None,
) -> PlotResult:
    """Draw (n_models, 1, 3) estimates and limits in descending order, marking the best models."""
    order = np.argsort(-values[:, 0, 0], kind="stable")
    sorted_names = [model_names[index] for index in order]
    is_best = None
    if ranking is not None:
        is_best = np.isin(sorted_names, ranking["model"][ranking["among_best"]].map(str))
    return draw_forest(values[order], sorted_names, [], axis_label, ax, among_best=is_best)


def parse_times(subgroups: pd.Index, title: str, is_any_number: bool) -> Array | None:
    """Return the subgroups as numbers or dates if they are points in time, and otherwise None."""
    if len(subgroups) < (2 if is_any_number else _MIN_TREND_POINTS):
        return None
    if subgroups.dtype.kind in "iuf":
        are_years = subgroups.min() >= _MIN_YEAR and subgroups.max() <= _MAX_YEAR
        if is_any_number or are_years or _TIME_TITLE.search(title):
            return np.asarray(subgroups.to_numpy())
        return None
    texts = subgroups.astype(str)
    if not texts.str.fullmatch(r"\d{4}-\d\d(-\d\d.*)?").all():
        return None
    dates = pd.to_datetime(texts, format="ISO8601", errors="coerce")
    if dates.hasnans:
        return None
    return np.asarray(dates.to_numpy())
