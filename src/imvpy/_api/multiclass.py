"""`MulticlassIMV`: one-vs-rest and pairwise IMVs, by fold or from saved probabilities."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Final

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from sklearn.model_selection import KFold, StratifiedKFold

from imvpy._api.evaluators import (
    MAX_LISTED_FOLDS,
    InputSnapshot,
    find_feature_indices,
    make_runner,
    take_snapshot,
)
from imvpy._core.contrasts import Contrast, OneVsRest, Pairwise
from imvpy._core.entropy import compute_imv, is_far_below_chance, warn_below_chance
from imvpy._core.log_likelihood import ScoringData, average_folds, score_all_rows
from imvpy._core.probability_sources import CheckedProbabilities
from imvpy._types import Array, ArrayLike, Label, ModelLike, ProbabilityLike, Table
from imvpy._validation.arrays import check_alignment, check_not_empty, describe_column, get_column
from imvpy._validation.class_columns import align_columns, make_unresolved_classes_error
from imvpy._validation.errors import InputError, format_list
from imvpy._validation.labels import (
    Factor,
    check_class_count,
    encode_classes,
    factorize_labels,
    make_label_index,
)
from imvpy._validation.matrices import read_matrix
from imvpy._validation.parameters import Settings, check_count
from imvpy._validation.probabilities import Probabilities, read_probabilities
from imvpy._validation.target import Target
lazy from imvpy._model_selection.out_of_fold import OutOfFoldPredictions, predict_out_of_fold
lazy from imvpy._model_selection.split import mark_untrained_contrasts
lazy from imvpy._reporting.style import FigureSize, PlotResult
lazy from imvpy.utils import plot_imv_heatmap, plot_ova_boxplot

_MAX_LISTED_CONTRASTS: Final = 8


class _CachedPredictions:
    """Out-of-fold predictions, their inputs, and the contrasts already scored from them."""

    def __init__(self, predictions: OutOfFoldPredictions, snapshot: InputSnapshot) -> None:
        self.predictions = predictions
        self.snapshot = snapshot
        self.scored_contrasts: set[str] = set()


class MulticlassIMV:
    """Cross-validate a classifier against its training folds' class frequencies.

    The two k-fold methods share one set of folds and fits. The model is refitted when the same
    method is called again, or when the data or a setting has changed.

    Parameters
    ----------
    data : table
        A pandas, Polars or Arrow table.
    outcome_variable : column name
        The class of each row.
    model_creator : callable or estimator
        Returns a fresh classifier with ``fit``, ``predict_proba`` and ``classes_``. An estimator is
        copied for each fit.
    n_splits : int, default 10
        The number of shuffled folds.
    optional_explanatory_variables : list of column names or None
        The features. None means every other column.
    random_state : int, optional
        Seeds the folds.
    stratified : bool, default False
        Whether folds are stratified by class.
    verbose : bool, default False
        Whether to show a progress bar.
    n_jobs : int, optional
        The number of parallel fits. -1 uses every core.

    See Also
    --------
    cross_compare : The same with intervals, weights and groups.

    References
    ----------
    Yan, Wang, Kanopka, Domingue and Rahal. arXiv 2610.29960. https://arxiv.org/abs/2610.29960

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> iris = load_iris(as_frame=True).frame
    >>> evaluator = MulticlassIMV(iris, "target", GaussianNB, 3, random_state=0)
    >>> evaluator.k_fold_imv_matrix()[1].shape
    (3, 3)
    """

    def __init__(
        self,
        data: Table,
        outcome_variable: Label,
        model_creator: ModelLike,
        n_splits: int = 10,
        optional_explanatory_variables: Sequence[Label] | None = None,
        random_state: int | np.random.RandomState | None = None,
        stratified: bool = False,
        verbose: bool = False,
        *,
        n_jobs: int | None = None,
    ) -> None:
        self.data = data
        self.outcome_variable = outcome_variable
        self.model_creator = model_creator
        self.n_splits = n_splits
        self.optional_explanatory_variables = optional_explanatory_variables
        self.random_state = random_state
        self.stratified = stratified
        self.verbose = verbose
        self.n_jobs = n_jobs
        self._cache: _CachedPredictions | None = None
        check_count(n_splits, "n_splits", 2)
        # Validates the column names.
        find_feature_indices(self)

    def k_fold_one_vs_all(self) -> tuple[list[Array], Array]:
        """Score each class against the rest, with classes in sorted order.

        Returns
        -------
        folds : list of numpy.ndarray
            Each fold's IMV for each class.
        mean : numpy.ndarray
            Their mean. It skips a fold that lacks the class, but is NaN if any is too far below chance.

        Raises
        ------
        InputError
            If an input cannot be scored. The message names the argument, the row and the fix.
        FitError
            If a model fails. The message names the model, the fold and the features.
        """
        predictions = self._get_predictions(OneVsRest.name)
        contrast = OneVsRest(len(predictions.data.target.classes))
        fold_imvs, mean_imvs = _compute_fold_imvs(predictions, contrast)
        return list(fold_imvs), mean_imvs

    def k_fold_imv_matrix(self) -> tuple[list[Array], pd.DataFrame]:
        """Score each pair of classes, with classes in sorted order.

        Returns
        -------
        folds : list of numpy.ndarray
            Each fold's symmetric matrix.
        mean : pandas.DataFrame
            Their mean, labelled by class, with missing values treated as in `k_fold_one_vs_all`.

        Raises
        ------
        InputError
            If an input cannot be scored. The message names the argument, the row and the fix.
        FitError
            If a model fails. The message names the model, the fold and the features.
        """
        predictions = self._get_predictions(Pairwise.name)
        classes = predictions.data.target.classes
        contrast = Pairwise(len(classes))
        fold_imvs, mean_imvs = _compute_fold_imvs(predictions, contrast)
        fold_matrices = [contrast.make_matrix(imvs) for imvs in fold_imvs]
        return fold_matrices, _label_matrix(contrast.make_matrix(mean_imvs), classes)

    def multinominal_imv_matrix(
        self,
        data: Table,
        outcome_variable: Label,
        p_base: ProbabilityLike,
        p_enhanced: ArrayLike,
        classes: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """Score each pair of classes on given probabilities.

        Parameters
        ----------
        data : table
            A pandas, Polars or Arrow table.
        outcome_variable : column name
            The class of each row.
        p_base, p_enhanced : array-like
            The baseline's and the model's probabilities, with one column per class.
        classes : sequence, optional
            The class of each probability column, and the order of thresholds. Columns that are named
            for their classes are matched by name; others follow the sorted labels.

        Returns
        -------
        pandas.DataFrame
            A symmetric matrix with a zero diagonal, labelled by class.

        Raises
        ------
        InputError
            If an input cannot be scored. The message names the argument, the row and the fix.
        """
        imvs, class_labels = _compute_single_fold_imvs(
            Pairwise, data, outcome_variable, p_base, p_enhanced, classes
        )
        matrix = Pairwise(len(class_labels)).make_matrix(imvs)
        return _label_matrix(matrix, class_labels)

    def one_vs_all_single_fold(
        self,
        data: Table,
        outcome_variable: Label,
        p_base: ProbabilityLike,
        p_enhanced: ArrayLike,
        classes: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """Score each class against the rest on given probabilities.

        Parameters
        ----------
        data : table
            A pandas, Polars or Arrow table.
        outcome_variable : column name
            The class of each row.
        p_base, p_enhanced : array-like
            The baseline's and the model's probabilities, with one column per class.
        classes : sequence, optional
            The class of each probability column, and the order of thresholds. Columns that are named
            for their classes are matched by name; others follow the sorted labels.

        Returns
        -------
        pandas.DataFrame
            The columns ``class`` and ``imv``.

        Raises
        ------
        InputError
            If an input cannot be scored. The message names the argument, the row and the fix.
        """
        imvs, class_labels = _compute_single_fold_imvs(
            OneVsRest, data, outcome_variable, p_base, p_enhanced, classes
        )
        return pd.DataFrame({"class": make_label_index(class_labels), "imv": imvs}, copy=False)

    def multinomial_IMV_heatmap(
        self, imv_matrix: ArrayLike, ax: Axes | None = None, figsize: FigureSize | None = None
    ) -> PlotResult:
        """Draw a pairwise matrix with the labels Outcome1, Outcome2 and so on.

        Parameters
        ----------
        imv_matrix : array-like
            A square matrix of IMVs.
        ax : matplotlib.axes.Axes, optional
            The axis to draw on. By default, a new figure is created.
        figsize : (float, float), optional
            The new figure's size in inches.

        Returns
        -------
        (Figure, Axes) or Axes
            The new figure and its axis, or `ax` alone if it was given.
        """
        labels = _make_numbered_labels(len(read_matrix(imv_matrix, "imv_matrix").values))
        return plot_imv_heatmap(imv_matrix, ax=ax, figsize=figsize, labels=labels)

    def multinomial_IMV_boxplot(
        self, imv_results: ArrayLike, figsize: FigureSize | None = None, ax: Axes | None = None
    ) -> PlotResult:
        """Draw one-vs-rest fold scores with the labels Outcome1, Outcome2 and so on.

        Parameters
        ----------
        imv_results : array-like
            One row per fold and one column per class.
        figsize : (float, float), optional
            The new figure's size in inches.
        ax : matplotlib.axes.Axes, optional
            The axis to draw on. By default, a new figure is created.

        Returns
        -------
        (Figure, Axes) or Axes
            The new figure and its axis, or `ax` alone if it was given.
        """
        labels = _make_numbered_labels(read_matrix(imv_results, "imv_results").values.shape[1])
        return plot_ova_boxplot(imv_results, ax=ax, figsize=figsize, labels=labels)

    def _get_predictions(self, contrast_name: str) -> OutOfFoldPredictions:
        """Return out-of-fold predictions, reusing those made for the other contrast if valid."""
        snapshot = self._take_snapshot()
        cache = self._cache
        # A snapshot cannot detect a change in user code, so a repeated call always refits.
        if cache is None or cache.snapshot != snapshot or contrast_name in cache.scored_contrasts:
            cache = _CachedPredictions(self._predict_out_of_fold(), snapshot)
            self._cache = cache
        cache.scored_contrasts.add(contrast_name)
        return cache.predictions

    def _take_snapshot(self) -> InputSnapshot:
        seed = self.random_state
        if isinstance(seed, np.random.RandomState):
            # A generator's state advances when it is used, which is not a change of setting.
            seed = id(seed)
        return take_snapshot(self, self.n_splits, self.stratified, seed)

    def _predict_out_of_fold(self) -> OutOfFoldPredictions:
        n_splits = check_count(self.n_splits, "n_splits", 2)
        splitter_class = StratifiedKFold if self.stratified else KFold
        splitter = splitter_class(n_splits, shuffle=True, random_state=self.random_state)
        runner = make_runner(self, splitter, self.random_state, sort_classes=True)
        return predict_out_of_fold(runner, for_inference=False)


def _make_numbered_labels(n_classes: int) -> list[str]:
    return [f"Outcome{number}" for number in range(1, n_classes + 1)]


def _label_matrix(matrix: Array, classes: Sequence[Label]) -> pd.DataFrame:
    """Label both axes of `matrix`, shape (n_classes, n_classes), with `classes`."""
    labels = make_label_index(classes)
    return pd.DataFrame(matrix, index=labels, columns=labels, copy=False)


def _compute_single_fold_imvs(
    contrast_class: type[OneVsRest | Pairwise],
    data: Table,
    outcome_variable: Label,
    p_base: ProbabilityLike,
    p_enhanced: ArrayLike,
    classes: ArrayLike | None,
) -> tuple[Array, list[Label]]:
    """Return the IMVs of saved probabilities, shape (n_contrasts,), and the class labels."""
    outcome, models = _read_single_fold(data, outcome_variable, p_base, p_enhanced)
    class_labels = _resolve_classes(outcome, models, classes)
    contrast = contrast_class(len(class_labels))
    class_codes = encode_classes(outcome, class_labels)
    aligned_models = [align_columns(model, class_labels) for model in models]
    scores = score_all_rows(ScoringData(class_codes, aligned_models, contrast))
    _warn_undefined_contrasts(scores[None], contrast, class_labels, list_folds=False)
    return compute_imv(scores[:, 0], scores[:, 1]), class_labels


def _read_single_fold(
    data: Table, outcome_variable: Label, p_base: ProbabilityLike, p_enhanced: ArrayLike
) -> tuple[Factor, list[Probabilities]]:
    """Validate the inputs, and return the outcome and the [baseline, enhanced] probabilities."""
    y = get_column(data, outcome_variable, "outcome_variable")
    outcome = factorize_labels(y, describe_column(outcome_variable)).require_complete()
    check_not_empty(outcome.name, len(outcome))
    check_class_count(outcome.name, len(outcome.categories))
    baseline = read_probabilities(p_base, "p_base", len(outcome), outcome.name)
    enhanced = read_probabilities(p_enhanced, "p_enhanced", len(outcome), outcome.name)
    check_alignment([("data", y), ("p_base", p_base), ("p_enhanced", p_enhanced)])
    # Only the baseline may be a constant.
    if baseline.constant is None:
        _check_has_class_columns(baseline)
    _check_has_class_columns(enhanced)
    return outcome, [baseline, enhanced]


def _check_has_class_columns(model: Probabilities) -> None:
    if model.values.ndim == 1:
        raise InputError(model.name, "expected one column per class, as predict_proba returns.")


def _resolve_classes(
    outcome: Factor, models: Sequence[Probabilities], classes: ArrayLike | None
) -> list[Label]:
    """Return `classes`, or else the inferred classes, sorted even if `outcome` is ordered."""
    observed_labels = outcome.categories.tolist()
    unordered_outcome = replace(outcome, ordered_categories=None)
    target = Target.from_predictions(
        unordered_outcome, observed_labels, models, Settings(classes=classes)
    )
    if target is None:
        raise make_unresolved_classes_error(observed_labels, models[-1], outcome.name)
    return target.classes


def _compute_fold_imvs(
    predictions: OutOfFoldPredictions, contrast: Contrast
) -> tuple[Array, Array]:
    """Return the IMVs over training prevalence, shape (n_folds, n_contrasts), and their mean."""
    dataset = predictions.data
    folds = predictions.folds
    # The last axis holds the baseline and then the fitted model.
    scores = np.empty((len(folds), contrast.n_contrasts, 2))
    for index, fold in enumerate(folds):
        probabilities = _to_class_columns(predictions.get_test_probabilities(0, index))
        prevalence = _to_class_columns(predictions.training_prevalence[index : index + 1])
        models = [
            CheckedProbabilities(np.broadcast_to(prevalence, probabilities.shape)),
            CheckedProbabilities(probabilities),
        ]
        scores[index] = score_all_rows(dataset.make_scoring_data(fold.test, models, contrast))
    scores[mark_untrained_contrasts(dataset, folds, contrast)] = np.nan
    _warn_undefined_contrasts(scores, contrast, dataset.target.classes, list_folds=True)

    baseline_scores = scores[..., 0]
    fold_imvs = compute_imv(baseline_scores, scores[..., 1])
    return fold_imvs, average_folds(fold_imvs, ~np.isnan(baseline_scores))


def _to_class_columns(probabilities: Array) -> Array:
    """Expand event probabilities, shape (n_rows,), to (n_rows, 2). Return a matrix unchanged."""
    if probabilities.ndim == 1:
        return np.column_stack([1 - probabilities, probabilities])
    return probabilities


def _warn_undefined_contrasts(
    scores: Array, contrast: Contrast, classes: Sequence[Label], list_folds: bool
) -> None:
    """Issue one warning for all contrasts that are too far below chance to have an IMV.

    `scores` has shape (n_folds, n_contrasts, n_models).
    """
    is_undefined = is_far_below_chance(scores).any(axis=-1)
    contrast_indices = np.flatnonzero(is_undefined.any(axis=0))
    if not len(contrast_indices):
        return

    contrast_labels = contrast.get_labels(classes)
    noun = "pair" if isinstance(contrast, Pairwise) else "class"
    descriptions = []
    for index in contrast_indices[:_MAX_LISTED_CONTRASTS]:
        description = f"{noun} {contrast_labels[index]}"
        if list_folds:
            fold_numbers = np.flatnonzero(is_undefined[:, index]) + 1
            description += f" in fold {format_list(fold_numbers.tolist(), MAX_LISTED_FOLDS)}"
        descriptions.append(description)
    n_unlisted = len(contrast_indices) - _MAX_LISTED_CONTRASTS
    if n_unlisted > 0:
        descriptions.append(f"and {n_unlisted:,} more")
    warn_below_chance(f"The likelihood for {'; '.join(descriptions)}")
