"""The plot functions, and the plot methods of results and evaluators."""

import itertools
from functools import partial

import matplotlib
import numpy as np
import pandas as pd
import pytest
import reference
import sample_data
from matplotlib import pyplot
from matplotlib.colors import to_rgba
from matplotlib.text import Text
from pytest import approx
from sklearn.linear_model import LogisticRegression

from imvpy import BinaryIMV, InputError, MulticlassIMV, attribute, combine, compare, cross_compare
from imvpy.utils import plot_ablation_matrix, plot_imv_heatmap, plot_ova_boxplot, save_figure

# By default, Matplotlib parses the first two as mathtext and omits the third from legends.
SPECIAL_LABELS = ["$0-$50", "$$", "_hidden"]
MATRIX = pd.DataFrame(
    [[0, 0.2, -0.1], [0.3, 0, np.nan], [0.1, 0.4, 0]], SPECIAL_LABELS, SPECIAL_LABELS
)
Y, OLD, NEW = reference.make_binary_data(300)
CLASS_CODES, _, CLASS_PROBABILITIES = reference.make_multiclass_data(300, 3)
X, OUTCOME = reference.make_feature_data(200, 3)


def plot_subgroups(**options):
    return compare(Y, dict.fromkeys(SPECIAL_LABELS, NEW), by=np.arange(300) % 2).plot(**options)


def plot_class_pairs(**options):
    y = np.array(SPECIAL_LABELS)[CLASS_CODES]
    result = compare(y, {"m": CLASS_PROBABILITIES}, classes=SPECIAL_LABELS, contrast="pairwise")
    return result.plot(**options)


def plot_attribution(**options):
    frame = pd.DataFrame(X, columns=SPECIAL_LABELS)
    return attribute(LogisticRegression(), frame, OUTCOME).plot(**options)


PLOT_FUNCTIONS = {
    "heatmap": partial(plot_imv_heatmap, MATRIX),
    "ablation": partial(plot_ablation_matrix, MATRIX),
    "boxplot": partial(plot_ova_boxplot, MATRIX),
    "forest": plot_subgroups,
    "pairs": plot_class_pairs,
    "bars": plot_attribution,
}


def get_texts(artists):
    return [artist.get_text() for artist in artists]


@pytest.mark.parametrize("plot", PLOT_FUNCTIONS.values(), ids=PLOT_FUNCTIONS)
def test_plot_draws_labels_literally_and_preserves_rcparams(plot):
    # Resolve the backend first, because that changes rcParams.
    pyplot.close(pyplot.figure())
    original_params = dict(matplotlib.rcParams)
    figure, axes = plot()
    figure.canvas.draw()
    labels = [text for text in figure.findobj(Text) if text.get_text() in SPECIAL_LABELS]
    assert set(get_texts(labels)) == set(SPECIAL_LABELS)
    assert not any(text.get_parse_math() for text in labels)
    assert axes in figure.axes
    assert dict(matplotlib.rcParams) == original_params


@pytest.mark.parametrize("plot", PLOT_FUNCTIONS.values(), ids=PLOT_FUNCTIONS)
def test_plot_uses_and_returns_supplied_axes(plot):
    _, axes = pyplot.subplots()
    assert plot(ax=axes) is axes
    assert axes.has_data()
    assert len(pyplot.get_fignums()) == 1


def test_plot_rejects_file_name_as_axes():
    with pytest.raises(InputError, match=r"single Matplotlib Axes, got 'gain\.png'.*savefig"):
        compare(Y, {"m": NEW}).plot("gain.png")


def test_heatmap_matches_column_labels_to_rows_by_name():
    _, axes = plot_imv_heatmap(MATRIX[SPECIAL_LABELS[::-1]], labels=["a", "b", "c"])
    assert get_texts(axes.get_yticklabels()) == ["a", "b", "c"]
    assert get_texts(axes.get_xticklabels()) == ["c", "b", "a"]
    assert get_texts(axes.texts)[:4] == ["-0.100", "0.200", "0.000", "n/a"]


def test_large_heatmap_separates_labels_and_distinguishes_nan_and_signs():
    values = np.random.default_rng(0).uniform(-0.3, 0.3, (50, 50))
    values[0, :4] = [np.nan, 0, -0.3, 0.3]
    figure, axes = plot_imv_heatmap(values, labels=[f"class {i}" for i in range(50)])
    figure.canvas.draw()
    for labels in (axes.get_xticklabels(), axes.get_yticklabels()):
        extents = [label.get_window_extent() for label in labels]
        assert len(extents) == 50
        assert not any(a.overlaps(b) for a, b in itertools.pairwise(extents))
    nan_rgba, zero_rgba, negative_rgba, positive_rgba = axes.images[0].to_rgba(values)[0, :4]
    assert nan_rgba[3] == 0
    assert np.abs(to_rgba(axes.get_facecolor()) - zero_rgba).max() > 0.15
    assert negative_rgba[0] > negative_rgba[2]
    assert positive_rgba[2] > positive_rgba[0]


def test_boxplot_ignores_nan_folds():
    _, axes = plot_ova_boxplot([[0.1, 0.1], [np.nan, 0.2], [0.3, 0.3], [0.5, 0.4]])
    heights = axes.patches[0].get_path().vertices[:, 1]
    assert (heights.min(), heights.max()) == approx((0.2, 0.4))


def test_forest_plot_shows_estimate_and_interval():
    _, axes = compare(Y, {"old": OLD, "new": NEW}, baseline="old").plot()
    assert axes.lines[-1].get_xdata() == approx([reference.compute_imv(Y, OLD, NEW)])
    limits = axes.collections[0].get_segments()[0][:, 0]
    assert limits == approx(reference.compute_interval(Y, OLD, NEW)[:2], abs=1e-6)


def test_forest_plot_sorts_models_and_marks_the_best():
    _, axes = compare(sample_data.Y, sample_data.MODELS).plot()
    assert get_texts(axes.get_yticklabels())[-2:] == ["old", "flat"]
    assert axes.get_legend().get_texts()[0].get_text() == "Among the best"


def test_year_subgroups_are_plotted_as_a_trend():
    years = pd.Series(2000 + sample_data.ROWS % 5 * 2, name="t")
    _, axes = compare(sample_data.Y, {"m": sample_data.NEW}, by=years).plot()
    assert axes.get_xlabel() == "t"
    assert axes.lines[-1].get_xdata().tolist() == [2000, 2002, 2004, 2006, 2008]


def test_sequential_plot_writes_dominant_first_step_as_text():
    models = {"a": "a + b", "c": "a + b + c", "sex": "a + b + c + sex"}
    result = cross_compare(models, sample_data.FEATURE_FRAME, "y", baseline="previous")
    first_imv = result.table["imv"][0]
    _, axes = result.plot()
    assert axes.get_xlim()[1] < first_imv / 2
    assert axes.texts[0].get_text().startswith(f"{first_imv:.3f}")


def test_two_model_ladder_draws_both_estimates():
    models = {"a": "a + b", "c": "a + b + c"}
    result = cross_compare(models, sample_data.FEATURE_FRAME, "y", baseline="previous")
    _, axes = result.plot()
    assert not axes.texts
    assert axes.lines[-1].get_xdata() == approx(result.table["imv"].tolist())
    assert axes.get_xlim()[1] > result.table["ci_high"].max()


@pytest.mark.parametrize(("n_models", "expected_spans"), [(1, []), (2, [(0.5, 1), (2.5, 1)])])
def test_forest_plot_shades_alternate_rows_of_several_series(n_models, expected_spans):
    _, axes = compare(Y, dict(enumerate([OLD, NEW][:n_models])), by=np.arange(300) % 4).plot()
    assert [(band.get_y(), band.get_height()) for band in axes.patches] == expected_spans


def fit_by_year(n_years, unfitted_years):
    frame = sample_data.FEATURE_FRAME.assign(year=2000 + sample_data.ROWS % n_years)
    frame.loc[frame["year"].isin(unfitted_years), "y"] = 0
    return cross_compare({"m": "a"}, frame, "y", fit_by="year", cv=3)


def test_trend_shows_gaps_and_the_interval_of_an_isolated_level():
    result = fit_by_year(5, [2001, 2004])
    _, axes = result.plot()
    assert np.isnan(axes.lines[-1].get_ydata()).tolist() == [False, True, False, False, True]
    assert axes.get_xlim()[1] > 2004
    (segment,) = axes.collections[-1].get_segments()
    first_row = result.table.iloc[0]
    assert segment.ravel() == approx([2000, first_row["ci_low"], 2000, first_row["ci_high"]])


def test_trend_panels_share_limits_and_have_separate_tick_labels():
    figure, _ = combine({"a": fit_by_year(10, []), "b": fit_by_year(2, [])}).plot()
    figure.canvas.draw()
    first, second = figure.axes
    assert (first.get_xlim(), first.get_ylim()) == (second.get_xlim(), second.get_ylim())
    extents = [label.get_window_extent() for label in first.get_xticklabels()]
    assert not any(a.overlaps(b) for a, b in itertools.pairwise(extents))


def test_attribution_bars_are_sorted_and_have_error_bars():
    result = attribute(LogisticRegression(), *reference.make_feature_data(200, 8), budget=60)
    _, axes = result.plot()
    widths = [bar.get_width() for bar in axes.patches]
    assert widths == approx(sorted(result.table["imv"], reverse=True))
    assert len(axes.collections[0].get_segments()) == 8


def test_multiclass_imv_plots_use_default_outcome_labels():
    evaluator = MulticlassIMV(pd.DataFrame({"y": CLASS_CODES, "x": 0.0}), "y", LogisticRegression)
    for plot in (evaluator.multinomial_IMV_heatmap, evaluator.multinomial_IMV_boxplot):
        _, axes = plot(MATRIX.to_numpy())
        assert get_texts(axes.get_xticklabels()) == ["Outcome1", "Outcome2", "Outcome3"]


def test_binary_imv_bar_widths_equal_shapley_values():
    frame = pd.DataFrame(X, columns=SPECIAL_LABELS).assign(y=OUTCOME)
    evaluator = BinaryIMV(frame, "y", SPECIAL_LABELS, LogisticRegression)
    evaluator.run_evaluation()
    _, axes = evaluator.evaluate_imvshapley()
    features = get_texts(axes.get_yticklabels())
    expected = [evaluator.calculate_imvshapley_value(feature) for feature in features]
    assert [bar.get_width() for bar in axes.patches] == approx(expected)


def test_save_figure_writes_three_formats_and_rejects_axes(tmp_path):
    figure, axes = plot_imv_heatmap(MATRIX)
    paths = save_figure(figure, tmp_path / "new" / "fig.v1", dpi=50)
    actual = {key: (path.name, path.read_bytes()[:4]) for key, path in paths.items()}
    assert actual == {
        "png": ("fig.v1.png", b"\x89PNG"),
        "pdf": ("fig.v1.pdf", b"%PDF"),
        "svg": ("fig.v1.svg", b"<?xm"),
    }
    with pytest.raises(InputError, match="expected a Figure"):
        save_figure(axes, tmp_path / "axes")
