"""Out-of-fold predictions, and their pooling into one scored sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from imvpy._core.grouped_sums import apply_weights
from imvpy._core.log_likelihood import ScoringData
from imvpy._core.probability_sources import CheckedProbabilities, ProbabilitySource
from imvpy._inference.baselines import make_fixed_baseline
from imvpy._inference.refit import RefitSample, RefitVariance, RepeatFits
from imvpy._inference.statistics import ComparisonPlan, ScoredSample
from imvpy._inference.units import count_dropped_rows
from imvpy._model_selection.cross_validation import CrossValidationRunner, TaskOutput
from imvpy._model_selection.split import (
    Fold,
    find_repeats,
    mark_untrained_contrasts,
    sum_training_weights,
)
from imvpy._types import Array, Label, RowSelection
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import Note
from imvpy._validation.features import Features
from imvpy._validation.labels import factorize_labels
from imvpy._validation.metadata import SampleMetadata
from imvpy._validation.parameters import PREVALENCE, TRAINING_PREVALENCE, ModelPair, Settings

# The refit variance needs two fits that trained on each row.
_MIN_REFIT_FOLDS = 3

# It predicts every row, which would be quadratic for leave-one-out, so it samples this many folds.
MAX_REFIT_FOLDS = 50


class SubgroupNote(NamedTuple):
    note: Note
    # (n_subgroups, 1)
    mask: Array
    # The model that it concerns. None means that these subgroups have no fits at all.
    model_index: int | None


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """Each model's probabilities from each fold."""

    data: Dataset
    # Each row's label in the user's X.
    row_labels: pd.Index
    folds: list[Fold]
    model_names: list[Label]
    # By model and fold: (n_rows[, n_classes]) in `refit_folds`, and only the test rows in others.
    probabilities: list[list[Array]]
    model_notes: list[list[Note]]
    # The fold indices of each repeat, if the refit variance can be estimated.
    repeats: list[range]
    # The folds from which it is estimated.
    refit_folds: frozenset[int]
    # For item responses: `Comparison.items`, and the lines that summarise it below the table.
    item_table: pd.DataFrame | None = None
    footer: tuple[str, ...] = ()

    def get_test_probabilities(self, model_index: int, fold_index: int) -> Array:
        probabilities = self.probabilities[model_index][fold_index]
        if fold_index in self.refit_folds:
            return np.asarray(probabilities[self.folds[fold_index].test])
        return probabilities

    @cached_property
    def test_rows(self) -> Array:
        """The concatenation of every fold's test row indices: the order of the pooled rows."""
        return np.concatenate([fold.test for fold in self.folds])

    @cached_property
    def fold_index(self) -> Array:
        """The fold of each pooled row."""
        return np.repeat(np.arange(len(self.folds)), [len(fold.test) for fold in self.folds])

    @cached_property
    def training_prevalence(self) -> Array:
        """Each fold's class frequencies in its training rows: (n_folds[, n_classes])."""
        return self.data.convert_to_prevalence(sum_training_weights(self.data, self.folds))

    @property
    def fold_numbers(self) -> Array:
        """The fold of each pooled row, as users see it: from 1."""
        return self.fold_index + 1

    @property
    def has_sequential_folds(self) -> bool:
        return not self.repeats and _are_sequential(self.folds)

    @property
    def is_fitted_by_level(self) -> bool:
        return False

    def list_fitted_parts(self) -> list[OutOfFoldPredictions]:
        """Return each separate cross-validation that these predictions consist of."""
        return [self]

    def sort_pooled_rows(self) -> Array:
        """Return the indices of the pooled rows in the order of the rows of X."""
        return np.argsort(self.test_rows, kind="stable")

    def list_subgroup_notes(self) -> list[SubgroupNote]:
        return []

    def pool_probabilities(self, model_index: int) -> Array:
        fold_indices = range(len(self.folds))
        return np.concatenate([self.get_test_probabilities(model_index, i) for i in fold_indices])

    def pool_subgroups(self) -> OutOfFoldPredictions:
        metadata = replace(self.data.metadata, subgroups=())
        return replace(self, data=replace(self.data, metadata=metadata))

    def compute_repeat_counts(self) -> Array | None:
        """Return `ScoringData.repeat_counts` for the pooled rows."""
        repeat_counts = self.data.metadata.compute_repeat_counts()
        if repeat_counts is not None:
            repeat_counts = repeat_counts[self.test_rows]
        appearances = np.bincount(self.test_rows)
        if appearances.max() == 1:
            return repeat_counts
        return apply_weights(repeat_counts, appearances[self.test_rows].astype(np.float64))

    def _get_prevalence_baseline(self, rows: RowSelection, fold_index: Array) -> ProbabilitySource:
        return CheckedProbabilities(self.training_prevalence, fold_index)

    def mark_untrained_contrasts(self) -> Array:
        """Return `ComparisonPlan.untrained_mask`."""
        by_fold = mark_untrained_contrasts(self.data, self.folds, self.data.target.contrast)
        return np.asarray(by_fold.any(0, keepdims=True))

    def _make_scoring_data(
        self, rows: RowSelection, probabilities: list[Array], fold_index: Array, settings: Settings
    ) -> ScoringData:
        """Pair `rows` with the models' `probabilities` and, last, those of the reference."""
        models: list[ProbabilitySource] = list(map(CheckedProbabilities, probabilities))
        reference = settings.get_reference(self.model_names)
        baseline = self._get_prevalence_baseline(rows, fold_index)
        if reference not in (PREVALENCE, TRAINING_PREVALENCE):
            contrast = self.data.target.contrast
            baseline = make_fixed_baseline(reference, models, contrast, len(fold_index))
        return self.data.make_scoring_data(rows, [*models, baseline], None, settings.epsilon)

    def make_pooled_data(self, settings: Settings) -> ScoringData:
        """Return the pooled test rows."""
        probabilities = list(map(self.pool_probabilities, range(len(self.model_names))))
        data = self._make_scoring_data(self.test_rows, probabilities, self.fold_index, settings)
        data.repeat_counts = self.compute_repeat_counts()
        return data

    def make_pooled_metadata(self) -> SampleMetadata:
        folds = factorize_labels(self.fold_numbers, "cv")
        return replace(self.data.metadata.take(self.test_rows), folds=folds)

    def make_sample(self, settings: Settings) -> ScoredSample:
        """Pool every fold's test rows, for the comparisons that `settings` asks for."""
        data = self.data
        pairs = settings.get_model_pairs(self.model_names)
        # A small subgroup's training prevalence would be so noisy that any model would beat it.
        if len(data.metadata.subgroups) <= int(self.is_fitted_by_level):
            prevalence_index = len(self.model_names)
            pairs = [
                ModelPair(prevalence_index if baseline is None else baseline, model)
                for baseline, model in pairs
            ]
        plan = ComparisonPlan(
            self.model_names,
            pairs,
            data.target,
            settings.epsilon,
            self.mark_untrained_contrasts(),
            has_sequential_folds=self.has_sequential_folds,
            reference=settings.get_reference(self.model_names),
        )
        pooled_data = self.make_pooled_data(settings)
        dropped_units = count_dropped_rows(data.dropped_units)
        return ScoredSample(pooled_data, self.make_pooled_metadata(), plan, dropped_units)

    def find_test_folds(self, fold_indices: Sequence[int]) -> Array:
        """Return the offset in `fold_indices` of the fold that held out each row, or else -1."""
        test_folds = np.full(len(self.data), -1)
        for offset, fold_index in enumerate(fold_indices):
            test_folds[self.folds[fold_index].test] = offset
        return test_folds

    def make_refit_sample(self, settings: Settings) -> RefitVariance | None:
        if not self.repeats:
            return None
        repeats = []
        for repeat in self.repeats:
            fits = []
            fold_indices = [index for index in repeat if index in self.refit_folds]
            for index in fold_indices:
                probabilities = [by_fold[index] for by_fold in self.probabilities]
                fold_index = np.broadcast_to(index, len(self.data))
                fits.append(
                    self._make_scoring_data(slice(None), probabilities, fold_index, settings)
                )
            repeats.append(RepeatFits(fits, self.find_test_folds(fold_indices), len(repeat)))
        return RefitSample(repeats, self.data.metadata)


def predict_out_of_fold(
    runner: CrossValidationRunner,
    for_inference: bool = True,
    max_refit_folds: int = MAX_REFIT_FOLDS,
) -> OutOfFoldPredictions:
    """Fit each model on each fold. `for_inference` adds notes, and predictions of training rows."""
    data = runner.data
    folds = runner.folds
    repeats = find_repeats(folds) if for_inference else []
    if any(len(repeat) < _MIN_REFIT_FOLDS for repeat in repeats):
        repeats = []
    refit_folds = []
    for repeat in repeats:
        # Evenly spaced, since a splitter may order its folds by a group's label or size.
        n_sampled = min(len(repeat), max_refit_folds)
        refit_folds += [repeat[index * len(repeat) // n_sampled] for index in range(n_sampled)]
    other_folds = sorted(set(range(len(folds))) - set(refit_folds))
    runs: dict[TaskOutput, list[int]] = {"all_rows": refit_folds, "test_rows": other_folds}
    results = {}
    for output, fold_indices in runs.items():
        if fold_indices:
            for task, result in runner.iter_results(output, fold_indices=fold_indices):
                results[task.model_index, task.fold_index] = result

    probabilities = []
    model_notes = []
    for model_index, model in enumerate(runner.models):
        fits = [results[model_index, fold_index] for fold_index in range(len(folds))]
        probabilities.append([fit.values[0] for fit in fits])
        model_notes.append(model.get_notes(data, folds, fits) if for_inference else [])
    return OutOfFoldPredictions(
        replace(data, features=Features(None, [])),
        _get_row_labels(data),
        folds,
        [model.name for model in runner.models],
        probabilities,
        model_notes,
        repeats,
        frozenset(refit_folds),
    )


def _are_sequential(folds: list[Fold]) -> bool:
    """Return whether no fold trains on the test rows of a later fold."""
    was_trained_on = np.zeros(folds[0].n_rows, bool)
    for fold in folds:
        if was_trained_on[fold.test].any():
            return False
        was_trained_on[fold.train] = True
    return True


def _get_row_labels(data: Dataset) -> pd.Index:
    if isinstance(data.features.table, pd.DataFrame | pd.Series):
        return data.features.table.index
    if data.kept_rows is None:
        return pd.RangeIndex(len(data))
    return pd.Index(data.kept_rows)
