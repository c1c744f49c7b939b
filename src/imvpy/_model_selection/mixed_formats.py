"""Out-of-fold predictions of items with different response scales, which are scored by scale."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from imvpy._core.log_likelihood import ScoringData
from imvpy._core.probability_sources import CheckedProbabilities, ProbabilitySource
from imvpy._core.scale_thresholds import ScaleThresholds
from imvpy._model_selection.out_of_fold import OutOfFoldPredictions
from imvpy._types import Array, RowSelection
from imvpy._validation.parameters import Settings


@dataclass(frozen=True, kw_only=True)
class MixedFormatPredictions(OutOfFoldPredictions):
    # Each row's scale, and its class in the target's ScaleThresholds.
    scale_index: Array
    scale_classes: Array

    @classmethod
    def from_scales(
        cls, predictions: OutOfFoldPredictions, scales: list[range], scale_index: Array
    ) -> MixedFormatPredictions:
        data = predictions.data
        contrast = ScaleThresholds(scales, len(data.target.classes))
        scored_data = replace(data, target=replace(data.target, contrast=contrast))
        values = {field.name: getattr(predictions, field.name) for field in fields(predictions)}
        values["data"] = scored_data
        return cls(
            **values,
            scale_index=scale_index,
            scale_classes=contrast.encode_classes(data.codes, scale_index),
        )

    def _sum_training_weights(self, codes: Array, n_codes: int) -> Array:
        """Return the weight of each of the rows' `codes` in training, as (n_folds, n_codes)."""
        rows = (fold.train for fold in self.folds)
        get_weights = self.data.get_weights
        return np.array([np.bincount(codes[train], get_weights(train), n_codes) for train in rows])

    @cached_property
    def _scale_prevalence(self) -> Array:
        """Each scale's training frequencies, as (n_folds, n_scales, n_categories)."""
        n_categories = len(self.data.target.classes)
        codes = self.scale_index * n_categories + self.data.codes
        weights = self._sum_training_weights(codes, (self.scale_index.max() + 1) * n_categories)
        weights = weights.reshape(len(self.folds), -1, n_categories)
        # A scale with no training rows is never scored, but its probabilities must be valid.
        weights = weights + (weights.sum(2, keepdims=True) == 0)
        return np.asarray(weights / weights.sum(2, keepdims=True))

    def _get_prevalence_baseline(self, rows: RowSelection, fold_index: Array) -> ProbabilitySource:
        _, n_scales, n_categories = self._scale_prevalence.shape
        index = fold_index * n_scales + self.scale_index[rows]
        return CheckedProbabilities(self._scale_prevalence.reshape(-1, n_categories), index)

    def mark_untrained_contrasts(self) -> Array:
        contrast = self.data.target.contrast
        weights = self._sum_training_weights(self.scale_classes, contrast.n_classes)
        return np.asarray((np.minimum(*contrast.split_totals(weights)) == 0).any(0, keepdims=True))

    def _make_scoring_data(
        self, rows: RowSelection, probabilities: list[Array], fold_index: Array, settings: Settings
    ) -> ScoringData:
        data = super()._make_scoring_data(rows, probabilities, fold_index, settings)
        return replace(data, codes=self.scale_classes[rows])
