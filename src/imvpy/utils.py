"""Plot matrices and fold scores, and save figures.

Each plot function returns ``(figure, axes)`` if it creates the figure, and `ax` if `ax` is passed.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.figure import Figure

from imvpy._atomic import write_atomic
from imvpy._progress import with_elapsed_time
from imvpy._reporting.boxplot import draw_boxplot
from imvpy._reporting.figure_export import render_figure
from imvpy._reporting.heatmap import draw_heatmap
from imvpy._reporting.style import AXIS_LABEL_FONT_SIZE, FigureSize, PlotResult
from imvpy._types import ArrayLike, FilePath, Label
from imvpy._validation.errors import InputError
from imvpy._validation.matrices import read_matrix, resolve_axis_labels
from imvpy._validation.parameters import check_between

__all__ = ["plot_ablation_matrix", "plot_imv_heatmap", "plot_ova_boxplot", "save_figure"]

_FILE_FORMATS = ("png", "pdf", "svg")


def plot_imv_heatmap(
    matrix: ArrayLike,
    *,
    ax: Axes | None = None,
    figsize: FigureSize | None = None,
    title: str | None = "Pairwise IMV",
    labels: Sequence[Label] | None = None,
    fmt: str | None = None,
    cmap: str | Colormap | None = None,
    center: float | None = None,
    colorbar_label: str = "IMV",
) -> PlotResult:
    """Draw a heatmap of a matrix of IMVs.

    Cells are annotated with their values for up to 20 classes. NaN cells are grey.

    Parameters
    ----------
    matrix : pandas.DataFrame or 2-D array-like
        The IMVs. A DataFrame's index and columns are the default tick labels.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default, a new figure is created.
    figsize : (float, float), optional
        The new figure's size in inches.
    title : str or None
        The title. It is not parsed as mathtext or LaTeX.
    labels : sequence, optional
        New labels for the rows, in order. Each column takes the label of the matching row.
    fmt : str, optional
        A format specification such as ``".2f"``. By default, three decimals, or more if the
        values are small.
    cmap : str or Colormap, optional
        By default, sequential blue from zero, or diverging red to blue if a value is negative.
    center : float, optional
        The midpoint of a diverging colour scale.
    colorbar_label : str, default "IMV"
        The label of the colour bar. It is not parsed as mathtext or LaTeX.

    Returns
    -------
    (Figure, Axes) or Axes
        The new figure and its Axes, or only `ax` if it was passed.

    Raises
    ------
    InputError
        If the scores are not a 2-D table of numbers, or `labels` has the wrong length.

    See Also
    --------
    plot_ablation_matrix : Draw a heatmap of a directional matrix.

    Examples
    --------
    >>> figure, axes = plot_imv_heatmap([[0, 0.4], [0.4, 0]], labels=["cat", "dog"])
    """
    values, row_names, column_names = read_matrix(matrix, "matrix")
    row_labels, column_labels = _resolve_matrix_labels(
        labels, row_names, column_names, *values.shape
    )
    return draw_heatmap(
        values,
        row_labels,
        column_labels,
        ax=ax,
        title=title,
        figsize=figsize,
        fmt=fmt,
        cmap=cmap,
        center=center,
        colorbar_label=colorbar_label,
    )


def _resolve_matrix_labels(
    labels: Sequence[Label] | None,
    row_names: list[Label] | None,
    column_names: list[Label] | None,
    n_rows: int,
    n_columns: int,
) -> tuple[list[Label], list[Label]]:
    """Return the row and column tick labels: `labels`, else the matrix's names, else indices."""
    default_row_labels = row_names
    if not row_names and n_rows == n_columns:
        default_row_labels = column_names
    row_labels = resolve_axis_labels(labels, default_row_labels, n_rows)
    if labels is not None and row_names and column_names and set(row_names) == set(column_names):
        # The columns may be a permutation of the rows, so they are matched by name.
        return row_labels, [row_labels[row_names.index(name)] for name in column_names]
    return row_labels, resolve_axis_labels(labels, column_names, n_columns)


def plot_ablation_matrix(matrix: ArrayLike, **heatmap_options: object) -> PlotResult:
    """Draw a heatmap of a directional matrix, with a colour scale centred on zero.

    Parameters
    ----------
    matrix : pandas.DataFrame or 2-D array-like
        The IMVs. A DataFrame's index and columns are the default tick labels.
    **heatmap_options
        The options of `plot_imv_heatmap`.

    Returns
    -------
    (Figure, Axes) or Axes
        The new figure and its Axes, or only `ax` if it was passed.

    Raises
    ------
    InputError
        If the scores are not a 2-D table of numbers, or `labels` has the wrong length.

    See Also
    --------
    plot_imv_heatmap : Draw a heatmap of a symmetric matrix.

    Examples
    --------
    >>> figure, axes = plot_ablation_matrix([[0, 0.1], [-0.09, 0]], labels=["full", "ablated"])
    """
    options: dict[str, Any] = {"title": "Directional IMV", "center": 0.0, **heatmap_options}
    result = plot_imv_heatmap(matrix, **options)
    axes = result[1] if isinstance(result, tuple) else result
    xlabel = "Baseline model"
    # A large heatmap explains its NaN cells in the x label.
    missing_note = axes.get_xlabel()
    if missing_note:
        xlabel += f" ({missing_note.lower()})"
    axes.set_xlabel(xlabel, fontsize=AXIS_LABEL_FONT_SIZE)
    axes.set_ylabel("Enhanced model", fontsize=AXIS_LABEL_FONT_SIZE)
    return result


def plot_ova_boxplot(
    fold_scores: ArrayLike,
    *,
    ax: Axes | None = None,
    figsize: FigureSize | None = None,
    labels: Sequence[Label] | None = None,
    title: str | None = "One-vs-rest IMV by fold",
    ylabel: str = "IMV",
) -> PlotResult:
    """Draw a box plot for each class, with a point for each fold whose score is not NaN.

    Parameters
    ----------
    fold_scores : array-like
        The IMVs, of shape (n_folds, n_classes).
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default, a new figure is created.
    figsize : (float, float), optional
        The new figure's size in inches.
    labels : sequence, optional
        The classes' names, in order.
    title : str or None
        The title. It is not parsed as mathtext or LaTeX.
    ylabel : str, default "IMV"
        The label of the y axis. It is not parsed as mathtext or LaTeX.

    Returns
    -------
    (Figure, Axes) or Axes
        The new figure and its Axes, or only `ax` if it was passed.

    Raises
    ------
    InputError
        If the scores are not a 2-D table of numbers, or `labels` has the wrong length.

    See Also
    --------
    plot_imv_heatmap : Draw the IMVs of pairs of classes.

    Examples
    --------
    >>> figure, axes = plot_ova_boxplot([[0.4, 0.2], [0.5, 0.1]], labels=["cat", "dog"])
    """
    scores, _, column_names = read_matrix(fold_scores, "fold_scores")
    class_labels = resolve_axis_labels(labels, column_names, scores.shape[1])
    return draw_boxplot(scores, class_labels, ax=ax, figsize=figsize, title=title, ylabel=ylabel)


@with_elapsed_time("Drawing")
def save_figure(figure: Figure, destination: FilePath, *, dpi: float = 300) -> dict[str, Path]:
    """Save a figure as PNG, PDF and SVG, creating the parent directory if necessary.

    Parameters
    ----------
    figure : matplotlib.figure.Figure
        The figure to save.
    destination : path
        The output path, either without an extension or ending in .png, .pdf or .svg.
    dpi : float, default 300
        The resolution of the PNG.

    Returns
    -------
    dict
        A mapping from each file format to the path written.

    Raises
    ------
    InputError
        If `figure` is not a Figure.

    See Also
    --------
    plot_imv_heatmap : Create a figure.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as directory:
    ...     list(save_figure(plot_imv_heatmap([[0.0]])[0], f"{directory}/pairs"))
    ['png', 'pdf', 'svg']
    """
    if not isinstance(figure, Figure):
        raise InputError(
            "figure",
            f"expected a Figure, got {type(figure).__name__}. Plot functions return "
            "(figure, axes): pass the first element.",
        )
    dpi = check_between(dpi, "dpi", 0)
    stem = Path(destination).expanduser()
    if stem.suffix[1:].lower() in _FILE_FORMATS:
        stem = stem.with_suffix("")
    # Render every format first, so that a rendering error leaves no partial output.
    contents = {
        file_format: render_figure(figure, file_format, dpi) for file_format in _FILE_FORMATS
    }
    stem.parent.mkdir(parents=True, exist_ok=True)
    paths = {}
    for file_format, content in contents.items():
        paths[file_format] = stem.with_name(f"{stem.name}.{file_format}")
        write_atomic(paths[file_format], content)
    return paths
