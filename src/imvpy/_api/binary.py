"""`BinaryIMV`: exact Shapley values of the fold-averaged IMV, for a binary outcome."""

from collections.abc import Sequence
from itertools import combinations
from typing import Final, NamedTuple

import numpy as np
from sklearn.model_selection import KFold, ShuffleSplit, StratifiedKFold, StratifiedShuffleSplit
lazy from matplotlib.axes import Axes

from imvpy._api.evaluators import (
    MAX_LISTED_FOLDS,
    InputSnapshot,
    find_feature_indices,
    make_runner,
    take_snapshot,
)
from imvpy._attribution.coalition_scores import (
    CoalitionScorer,
    check_exact_limit,
    compute_coalition_values,
)
from imvpy._attribution.shapley import compute_exact_shapley, enumerate_subsets
from imvpy._core.entropy import is_far_below_chance, warn_below_chance, warn_caller
from imvpy._model_selection.cross_validation import CrossValidationRunner
from imvpy._models.logistic.fast_path import LogisticRegressionFastPath
from imvpy._types import Array, Label, ModelLike, Splitter, Table
from imvpy._validation.errors import InputError, format_list, make_unknown_name_error
from imvpy._validation.parameters import check_between, check_choice, check_count
lazy from imvpy._reporting.forest_plot import draw_bars
lazy from imvpy._reporting.style import FigureSize, PlotResult

# Maps each tuple of feature names to its mean IMV and its IMV in each fold.
type SubsetResults = dict[tuple[Label, ...], tuple[float, list[float]]]

_KFOLD_SPLITTERS: Final = {"kfold": KFold, "stratified_kfold": StratifiedKFold}
_HOLDOUT_SPLITTERS: Final = {
    "train_test_split": ShuffleSplit,
    "stratified_train_test_split": StratifiedShuffleSplit,
}


class _CachedShapleyValues(NamedTuple):
    """Each feature's Shapley value, and the inputs that it was computed from."""

    snapshot: InputSnapshot
    values: dict[Label, float]


class BinaryIMV:
    """Attribute a binary classifier's IMV to its features, by refitting it on every subset.

    Parameters
    ----------
    data : table
        A pandas, Polars or Arrow table.
    outcome_variable : column name
        The class of each row.
    optional_explanatory_variables : list of column names or None
        The features. None means every other column.
    model_creator : callable or estimator
        Returns a fresh classifier with ``fit``, ``predict_proba`` and ``classes_``. An estimator is
        copied for each fit. A function may also take the list of features.
    split_method : str, default "kfold"
        One of ``"kfold"``, ``"stratified_kfold"``, ``"train_test_split"`` and
        ``"stratified_train_test_split"``.
    n_splits : int, default 5
        The number of folds, for the k-fold methods.
    prop_test : float, default 0.2
        The proportion of rows held out, for the train-test methods.
    random_seed : int, default 42
        Seeds the split.
    n_jobs : int, optional
        The number of parallel fits. -1 uses every core.
    verbose : bool, default False
        Whether to show a progress bar.

    Attributes
    ----------
    all_combinations_imv : dict
        The last result of `run_evaluation`.

    See Also
    --------
    attribute : The same with weights, groups, more classes or more than 20 features.

    References
    ----------
    Yan, Wang, Kanopka, Domingue and Rahal. arXiv 2610.29960. https://arxiv.org/abs/2610.29960

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from sklearn.naive_bayes import GaussianNB
    >>> data = load_breast_cancer(as_frame=True).frame
    >>> list(BinaryIMV(data, "target", ["mean radius"], GaussianNB).run_evaluation())
    [(), ('mean radius',)]
    """

    def __init__(
        self,
        data: Table,
        outcome_variable: Label,
        optional_explanatory_variables: Sequence[Label] | None,
        model_creator: ModelLike,
        split_method: str = "kfold",
        n_splits: int = 5,
        prop_test: float = 0.2,
        *,
        random_seed: int | None = 42,
        n_jobs: int | None = 1,
        verbose: bool = False,
    ) -> None:
        self.data = data
        self.outcome_variable = outcome_variable
        self.optional_explanatory_variables = optional_explanatory_variables
        self.model_creator = model_creator
        self.split_method = split_method
        self.n_splits = n_splits
        self.prop_test = prop_test
        self.random_seed = random_seed
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.all_combinations_imv: SubsetResults = {}
        self._cache: _CachedShapleyValues | None = None
        self._check_feature_count()
        # Validates the split settings.
        self._make_splitter()

    def run_evaluation(self) -> SubsetResults:
        """Fit and score every subset of the features, the empty one included.

        Returns
        -------
        dict
            Each tuple of features, with its ``(mean IMV, [fold IMVs])``.

        Raises
        ------
        InputError
            If an input cannot be scored. The message names the argument, the row and the fix.
        FitError
            If a model fails. The message names the model, the fold and the features.
        """
        self._check_feature_count()
        runner = make_runner(self, self._make_splitter(), self.random_seed, fit_subsets=True)
        _check_binary_outcome(runner)
        _check_fast_path(runner)
        feature_names, fold_imvs = _compute_subset_imvs(runner)

        mean_imvs = fold_imvs.mean(axis=1)
        self.all_combinations_imv = _make_subset_results(feature_names, mean_imvs, fold_imvs)
        shapley_values = compute_exact_shapley(mean_imvs).tolist()
        self._cache = _CachedShapleyValues(
            self._take_snapshot(), dict(zip(feature_names, shapley_values, strict=True))
        )
        return self.all_combinations_imv

    def calculate_imvshapley_value(self, feature: Label) -> float:
        """Return one feature's Shapley value, running the evaluation first if it is out of date.

        Parameters
        ----------
        feature : column name
            One of the features.

        Returns
        -------
        float
            Its marginal contribution to the mean IMV, averaged over all orderings of the features.
        """
        shapley_values = self._get_shapley_values()
        if feature not in shapley_values:
            raise make_unknown_name_error("feature", feature, "feature", shapley_values)
        return shapley_values[feature]

    def evaluate_imvshapley(
        self, ax: Axes | None = None, figsize: FigureSize = (12, 4)
    ) -> PlotResult:
        """Draw the Shapley values as sorted bars.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axis to draw on. By default, a new figure is created.
        figsize : (float, float), optional
            The new figure's size in inches.

        Returns
        -------
        (Figure, Axes) or Axes
            The new figure and its axis, or `ax` alone if it was given.
        """
        shapley_values = self._get_shapley_values()
        feature_names = list(shapley_values)
        values = np.array([list(shapley_values.values())])
        return draw_bars(values, None, [""], feature_names, "Shapley value (IMV)", ax, figsize)

    def _check_feature_count(self) -> None:
        check_exact_limit(len(find_feature_indices(self)))

    def _make_splitter(self) -> Splitter:
        check_choice(self.split_method, "split_method", (*_KFOLD_SPLITTERS, *_HOLDOUT_SPLITTERS))
        splitter: Splitter
        if self.split_method in _KFOLD_SPLITTERS:
            n_splits = check_count(self.n_splits, "n_splits", 2)
            splitter_class = _KFOLD_SPLITTERS[self.split_method]
            splitter = splitter_class(n_splits, shuffle=True, random_state=self.random_seed)
        else:
            test_size = check_between(self.prop_test, "prop_test", 0, 1)
            splitter_class = _HOLDOUT_SPLITTERS[self.split_method]
            splitter = splitter_class(1, test_size=test_size, random_state=self.random_seed)
        return splitter

    def _take_snapshot(self) -> InputSnapshot:
        return take_snapshot(
            self, self.split_method, self.n_splits, self.prop_test, self.random_seed
        )

    def _get_shapley_values(self) -> dict[Label, float]:
        """Return the cached Shapley values, recomputing them if an input has changed."""
        if self._cache is None or self._cache.snapshot != self._take_snapshot():
            self.run_evaluation()
        assert self._cache is not None
        return self._cache.values


def _check_binary_outcome(runner: CrossValidationRunner) -> None:
    classes = runner.data.target.classes
    if len(classes) > 2:
        raise InputError(
            runner.data.outcome.name,
            f"it has {len(classes)} classes, {format_list(classes)}, not two. Use attribute().",
        )


def _check_fast_path(runner: CrossValidationRunner) -> None:
    """If the logistic fast path replaces the user's estimator, warn where their fits differ."""
    (model,) = runner.models
    if isinstance(model, LogisticRegressionFastPath):
        for note in model.check_against_estimator(runner.data, runner.folds):
            warn_caller(note.format_message())


def _compute_subset_imvs(runner: CrossValidationRunner) -> tuple[list[Label], Array]:
    """Fit every feature subset, and return the feature names and the IMVs.

    The IMVs have shape (n_subsets, n_folds). A subset's index is the bitmask of its features.
    """
    (model,) = runner.models
    scorer = CoalitionScorer(runner, enumerate_subsets(len(model.feature_groups)))
    scorer.fit_subsets()
    # Shape (n_folds, n_subsets), since a binary outcome has one contrast.
    scores = scorer.compute_fold_scores()[:, 0]
    description = scorer.describe_below_chance(scores)
    if description:
        fold_numbers = np.flatnonzero(is_far_below_chance(scores).any(axis=1)) + 1
        fold_list = format_list(fold_numbers.tolist(), MAX_LISTED_FOLDS)
        warn_below_chance(f"{description}, in fold {fold_list}")
    return scorer.feature_names, compute_coalition_values(scores).T


def _make_subset_results(
    feature_names: Sequence[Label], mean_imvs: Array, fold_imvs: Array
) -> SubsetResults:
    """Key the IMVs by tuples of feature names, in order of subset size.

    `mean_imvs`, shape (n_subsets,), and `fold_imvs`, shape (n_subsets, n_folds), are indexed by
    bitmask.
    """
    results_by_bitmask = list(zip(mean_imvs.tolist(), fold_imvs.tolist(), strict=True))
    feature_bits = [1 << index for index in range(len(feature_names))]
    results: SubsetResults = {}
    for size in range(len(feature_names) + 1):
        name_subsets = combinations(feature_names, size)
        bit_subsets = combinations(feature_bits, size)
        for names, bits in zip(name_subsets, bit_subsets, strict=True):
            results[names] = results_by_bitmask[sum(bits)]
    return results
