"""The value function of attribution: each feature subset's out-of-fold IMV over prevalence."""

from collections import defaultdict

import numpy as np

from imvpy._attribution.shapley_influence import ShapleyInfluence
from imvpy._core.entropy import compute_imv, is_far_below_chance
from imvpy._core.log_likelihood import compute_mean_scores, sum_scores
from imvpy._core.probability_sources import CheckedProbabilities
from imvpy._model_selection.cross_validation import CrossValidationRunner, TaskOutput
from imvpy._model_selection.model import FoldResult
from imvpy._types import Array
from imvpy._validation.errors import MAX_EXACT_FEATURES, check_limit, format_list


def check_exact_limit(n_features: int) -> None:
    """Raise InputError if there are too many features for exact Shapley values."""
    remedy = "Sample with {budget}, or group the features."
    check_limit("features", n_features, MAX_EXACT_FEATURES, "features for exact values", remedy)


class CoalitionScorer:
    """Fits one model's (n_subsets, n_features) `subsets` on the same folds, and scores them.

    The first subset is the empty one, whose model is the training prevalence.
    """

    def __init__(self, runner: CrossValidationRunner, subsets: Array) -> None:
        data = runner.data
        contrast = data.target.contrast
        self._runner = runner
        self._subsets = subsets
        self._score_sums = np.empty((len(runner.folds), contrast.n_contrasts, len(subsets)))
        class_weights = np.array([data.sum_class_weights(fold.test) for fold in runner.folds])
        self._event_weights, self._nonevent_weights = contrast.split_totals(class_weights)
        self._diagnostics: dict[object, FoldResult] = {}
        self.feature_names = list(runner.models[0].feature_groups)

    def fit_subsets(self, influence: ShapleyInfluence | None = None) -> None:
        """Fit every subset. `influence` receives the rows' predictions for those that it needs."""
        if influence is None:
            self._score_empty_subset()
            remaining = np.arange(1, len(self._subsets))
        else:
            self._fit_with_influence(influence)
            remaining = np.delete(np.arange(len(self._subsets)), influence.subset_indices)
        if not len(remaining):
            return
        for task, result in self._runner.iter_results("score_sums", self._subsets[remaining]):
            indices = remaining[task.start : task.start + len(task.subsets)]
            self._score_sums[task.fold_index][:, indices] = result.values.T
            self._record_diagnostics(result)

    def _record_diagnostics(self, result: FoldResult) -> None:
        key = (result.n_separated, result.n_unseen, result.separated_terms)
        self._diagnostics[key] = result._replace(values=np.empty(0))

    def get_diagnostics(self) -> list[FoldResult]:
        """Return one FoldResult, without its predictions, for each distinct set of diagnostics."""
        return list(self._diagnostics.values())

    def _score_empty_subset(self) -> None:
        data = self._runner.data
        for fold_index, fold in enumerate(self._runner.folds):
            first_row = np.zeros(len(fold.test), np.intp)
            prevalence = CheckedProbabilities(data.compute_prevalence(fold.train), first_row)
            sums = sum_scores(data.make_scoring_data(fold.test, [prevalence]))
            self._score_sums[fold_index, :, :1] = sums[0]

    def _fit_with_influence(self, influence: ShapleyInfluence) -> None:
        predictions = influence.predictions
        indices = influence.subset_indices
        # The empty subset and the full one are already fitted.
        sizes = self._subsets[indices].sum(1)
        fitted = np.array([sizes.argmin(), sizes.argmax()])
        fold_probabilities = []
        for fold_index, full_model in enumerate(predictions.probabilities[0]):
            if predictions.repeats:
                test_rows = predictions.folds[fold_index].test
                full_model = full_model[np.append(test_rows, influence.refit_rows)]
            prevalence = predictions.training_prevalence[fold_index]
            fold_probabilities.append(np.array(np.broadcast_arrays(prevalence, full_model)))
        self._score_sums[..., indices[fitted]] = influence.add_subsets(fitted, fold_probabilities)

        unfitted = np.delete(np.arange(len(sizes)), fitted)
        output: TaskOutput = "test_and_refit_rows" if predictions.repeats else "test_rows"
        # By the batch's start, then by fold. A batch is added once all its folds have finished.
        pending = defaultdict[int, dict[int, Array]](dict)
        for task, result in self._runner.iter_results(output, self._subsets[indices[unfitted]]):
            self._record_diagnostics(result)
            pending[task.start][task.fold_index] = result.values
            if len(pending[task.start]) < len(predictions.folds):
                continue
            by_fold = pending.pop(task.start)
            offsets = unfitted[task.start : task.start + len(task.subsets)]
            sums = influence.add_subsets(offsets, [by_fold[index] for index in sorted(by_fold)])
            self._score_sums[..., indices[offsets]] = sums

    def compute_pooled_scores(self) -> Array:
        """Return the mean scores of all test rows, as (n_contrasts, n_subsets)."""
        return compute_mean_scores(
            self._score_sums.sum(0), self._event_weights.sum(0), self._nonevent_weights.sum(0)
        )

    def compute_fold_scores(self) -> Array:
        """Return each fold's mean scores, as (n_folds, n_contrasts, n_subsets)."""
        return compute_mean_scores(self._score_sums, self._event_weights, self._nonevent_weights)

    def describe_below_chance(self, scores: Array) -> str | None:
        """Name, smallest first, the subsets with any (..., n_subsets) score too low for an IMV."""
        is_below = is_far_below_chance(scores).reshape(-1, len(self._subsets)).any(0)
        subsets = self._subsets[is_below]
        if not len(subsets):
            return None
        subsets = subsets[np.argsort(subsets.sum(1), kind="stable")]
        names = [tuple(self.feature_names[i] for i in np.flatnonzero(mask)) for mask in subsets]
        noun = "subsets" if len(names) > 1 else "subset"
        return f"The likelihood of the feature {noun} {format_list(names)}"


def compute_coalition_values(scores: Array) -> Array:
    """Return each subset's IMV over the empty one, from (..., n_subsets) mean `scores`."""
    return compute_imv(scores[..., :1], scores)
