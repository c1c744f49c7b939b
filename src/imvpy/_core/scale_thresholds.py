"""Threshold contrasts for a mixed-format test, whose items have different response scales."""

from collections.abc import Iterator, Sequence

import numpy as np

from imvpy._core.contrasts import Contrast, LikelihoodFunction, Threshold
from imvpy._types import Array


class ScaleThresholds(Contrast):
    """The thresholds of each scale, scored on that scale's rows alone.

    A scale is a range of the categories, which are the probability columns. Each category of each
    scale is a class of its own. In the overall IMV, a scale counts by its share of the weight.
    """

    name = Threshold.name
    splits_by_class = True
    is_signed = True
    combines_columns = True

    def __init__(self, scales: Sequence[range], n_categories: int) -> None:
        self._scales = scales
        self._all_thresholds = Threshold(n_categories)
        self._parts = [Threshold(len(scale)) for scale in scales]
        sizes = np.array(list(map(len, scales)))
        self._class_offsets = sizes.cumsum()[:-1]
        self._contrast_offsets = (sizes - 1).cumsum()[:-1]
        # The category and the scale of each class, and of each contrast's upper event category.
        self._class_categories = np.concatenate(scales)
        self._class_scales = np.arange(len(scales)).repeat(sizes)
        self._contrast_categories = np.concatenate([scale[:-1] for scale in scales])
        self._contrast_scales = np.arange(len(scales)).repeat(sizes - 1)
        super().__init__(int(sizes.sum()), int((sizes - 1).sum()), n_categories - 1)

    def encode_classes(self, categories: Array, scale_index: Array) -> Array:
        """Return the class of each row, from its category and its scale."""
        offsets = np.append(0, self._class_offsets) - [scale.start for scale in self._scales]
        return np.asarray(categories + offsets[scale_index])

    def get_column_indices(self, codes: Array) -> Array:
        return np.asarray(self._class_categories[codes])

    def get_labels(self, classes: Sequence[object]) -> list[object]:
        return [
            f"<= {classes[index]} of {classes[scale[0]]} to {classes[scale[-1]]}"
            for scale in self._scales
            for index in scale[:-1]
        ]

    def mark_events(self, codes: Array) -> Array:
        return self._all_thresholds.mark_events(self.get_column_indices(codes))

    def make_likelihood_function(self, codes: Array) -> LikelihoodFunction:
        return self._all_thresholds.make_likelihood_function(self.get_column_indices(codes))

    def fill_probabilities(self, out: Array, probabilities: Array, codes: Array) -> None:
        self._all_thresholds.fill_probabilities(out, probabilities, codes)

    def gather_contrasts(self, sums: Array) -> Array:
        by_class = sums.reshape(-1, self.n_classes, *sums.shape[1:])
        by_scale = np.add.reduceat(by_class, np.append(0, self._class_offsets), axis=1)
        return np.asarray(by_scale[:, self._contrast_scales, self._contrast_categories])

    def expand_entries(self, entries: Array, codes: Array) -> Array:
        is_on_scale = self._contrast_scales[:, None] == self._class_scales[codes]
        return np.asarray(entries[self._contrast_categories] * is_on_scale)

    def select_entries(self, values: Array, class_index: int) -> Array:
        is_on_scale = self._contrast_scales == self._class_scales[class_index]
        entries = np.zeros((*values.shape[:-1], self.entries_per_row))
        entries[..., self._contrast_categories[is_on_scale]] = values[..., is_on_scale]
        return entries

    def _split_classes(self, values: Array) -> list[Array]:
        return np.split(values, self._class_offsets, axis=-1)

    def _split_contrasts(self, values: Array) -> list[Array]:
        return np.split(values, self._contrast_offsets, axis=-1)

    def _iter_scales(self, first: Array, second: Array) -> Iterator[tuple[Threshold, Array, Array]]:
        """Yield each scale's contrast, with its parts of two (..., n_contrasts) arrays."""
        return zip(
            self._parts, self._split_contrasts(first), self._split_contrasts(second), strict=True
        )

    def split_totals(self, class_totals: Array) -> tuple[Array, Array]:
        by_scale = map(
            Threshold.split_totals, self._parts, self._split_classes(class_totals), strict=True
        )
        event_totals, nonevent_totals = zip(*by_scale, strict=True)
        return np.concatenate(event_totals, axis=-1), np.concatenate(nonevent_totals, axis=-1)

    def sum_by_class(self, event_values: Array, nonevent_values: Array) -> Array:
        scales = self._iter_scales(event_values, nonevent_values)
        return np.concatenate([part.sum_by_class(*values) for part, *values in scales], axis=-1)

    def recover_class_totals(self, event_totals: Array, nonevent_totals: Array) -> Array:
        scales = self._iter_scales(event_totals, nonevent_totals)
        by_scale = [part.recover_class_totals(*totals) for part, *totals in scales]
        return np.concatenate(by_scale, axis=-1)

    def compute_overall_weights(self, event_totals: Array, nonevent_totals: Array) -> Array:
        by_scale = []
        for part, events, nonevents in self._iter_scales(event_totals, nonevent_totals):
            weights = part.compute_overall_weights(events, nonevents)
            by_scale.append((events + nonevents) * weights * _invert_sum(weights))
        return np.concatenate(by_scale, axis=-1)

    def differentiate_overall_weights(self, values: Array, class_totals: Array) -> Array:
        gradients = []
        by_scale = (self._parts, self._split_contrasts(values), self._split_classes(class_totals))
        for part, scale_values, totals in zip(*by_scale, strict=True):
            weights = part.compute_overall_weights(*part.split_totals(totals))
            inverse_sum = _invert_sum(weights)
            # The scale contributes its total times this mean, so the product rule applies.
            mean = np.vecdot(scale_values, weights)[..., None] * inverse_sum
            mean_gradient = part.differentiate_overall_weights(scale_values - mean, totals)
            gradients.append(mean + totals.sum(-1, keepdims=True) * inverse_sum * mean_gradient)
        return np.concatenate(gradients, axis=-1)


def _invert_sum(weights: Array) -> Array:
    """Return the reciprocal of the sum over the last axis, or zero where that sum is zero."""
    total = weights.sum(-1, keepdims=True)
    return np.asarray(np.divide(1, total, out=np.zeros(total.shape), where=total > 0))
