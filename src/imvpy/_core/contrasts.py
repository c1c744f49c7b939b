"""Contrasts: reductions of a categorical outcome to binary outcomes, each an event or a nonevent.

A `Contrast` object describes `n_contrasts` binary contrasts. Each row contributes
`entries_per_row` *entries* to them: one per contrast, except in `Pairwise`.

Shapes used throughout:

- `codes`: (n_rows,), class indices, or the event indicator of a binary outcome.
- `probabilities`: (n_rows, n_classes), or (n_rows,) for a binary event.
- Per-entry results: (entries_per_row, n_rows), or (n_rows,) for a binary event.
- `class_totals`: (..., n_classes), the total weight of each class.
- `event_totals` and `nonevent_totals`: (..., n_contrasts).
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import combinations, pairwise

import numpy as np

from imvpy._core.grouped_sums import sum_by_group
from imvpy._types import Array

# From this many rows, a loop over the classes is faster than `cumsum`.
_MIN_LOOPED_ROWS = 256

# Maps one model's probabilities to a new array with the likelihood of each entry.
type LikelihoodFunction = Callable[[Array], Array]


class Contrast:
    """The base class of `Binary`, `OneVsRest`, `Pairwise` and `Threshold`."""

    name: str
    is_binary = False
    # Whether the contrast that an entry belongs to depends on the row's class.
    splits_by_class = False
    # Whether a likelihood can be closer to 0 or 1 than any of the input probabilities.
    combines_columns = False
    # Whether a nonevent's likelihood is returned negated, as p - 1, which saves a pass.
    is_signed = False

    def __init__(self, n_classes: int, n_contrasts: int, entries_per_row: int) -> None:
        self.n_classes = n_classes
        self.n_contrasts = n_contrasts
        self.entries_per_row = entries_per_row

    def get_labels(self, classes: Sequence[object]) -> list[object]:
        """Return the label of each contrast."""
        raise NotImplementedError

    def get_column_indices(self, codes: Array) -> Array:
        """Return the probability column of each row's observed class."""
        return codes

    def mark_events(self, codes: Array) -> Array:
        """Return the event indicator of each entry."""
        raise NotImplementedError

    def make_likelihood_function(self, codes: Array) -> LikelihoodFunction:
        """Return the likelihood function for these outcomes, to be applied to each model."""
        raise NotImplementedError

    def fill_probabilities(self, out: Array, probabilities: Array, codes: Array) -> None:
        """Write each entry's event probability to ``out[0]``, and its complement to ``out[1]``."""
        out[0] = probabilities.T
        np.subtract(1, out[0], out=out[1])

    def gather_contrasts(self, sums: Array) -> Array:
        """Reduce (n_bins, entries_per_row, n_fields) sums to (n_groups, n_contrasts, n_fields).

        There is one bin per group or, if `splits_by_class`, one per group and class.
        """
        return sums

    def expand_entries(self, entries: Array, codes: Array) -> Array:
        """Expand per-entry values to (n_contrasts, n_rows), with 0 outside a contrast's rows."""
        return entries.reshape(self.n_contrasts, -1)

    def split_totals(self, class_totals: Array) -> tuple[Array, Array]:
        """Return the event totals and the nonevent totals of each contrast."""
        raise NotImplementedError

    def sum_by_class(self, event_values: Array, nonevent_values: Array) -> Array:
        """Apply the transpose of `split_totals`, giving (..., n_classes).

        Each class gets the sum of the values of the events and nonevents that contain it.
        """
        raise NotImplementedError

    def select_entries(self, values: Array, class_index: int) -> Array:
        """Return the (..., entries_per_row) `values` of the contrasts of a row in this class."""
        return values

    def differentiate_overall_weights(self, values: Array, class_totals: Array) -> Array:
        """Return the gradient of ``sum(values * overall weights)`` with respect to `class_totals`."""
        return values

    def recover_class_totals(self, event_totals: Array, nonevent_totals: Array) -> Array:
        """Invert `split_totals`."""
        return event_totals

    def compute_overall_weights(self, event_totals: Array, nonevent_totals: Array) -> Array:
        """Return the unnormalized weight of each contrast in the overall IMV."""
        return event_totals * (nonevent_totals > 0)

    def average_contrasts(self, imv: Array, event_totals: Array, nonevent_totals: Array) -> Array:
        """Return the weighted mean of `imv`, shape (..., n_contrasts), over its last axis.

        A contrast whose outcome is constant has weight 0, and is excluded even if it is NaN.
        """
        weights = self.compute_overall_weights(event_totals, nonevent_totals)
        with np.errstate(invalid="ignore"):
            weighted_sum = (np.where(weights > 0, imv, 0) * weights).sum(axis=-1)
            mean: Array = weighted_sum / weights.sum(axis=-1)
        return mean


class Binary(Contrast):
    """The event, code 1, against code 0.

    For stacked probabilities of shape (n_models, n_rows), each model counts as one contrast.
    """

    name = "binary"
    is_binary = True
    is_signed = True

    def __init__(self, n_models: int = 1) -> None:
        super().__init__(n_classes=2, n_contrasts=n_models, entries_per_row=n_models)

    def get_labels(self, classes: Sequence[object]) -> list[object]:
        return [classes[1]]

    def mark_events(self, codes: Array) -> Array:
        return codes

    def make_likelihood_function(self, codes: Array) -> LikelihoodFunction:
        nonevent_indicator = np.logical_not(codes).view(np.int8).astype(np.float64)
        return lambda probabilities: probabilities - nonevent_indicator

    def split_totals(self, class_totals: Array) -> tuple[Array, Array]:
        return class_totals[..., 1:], class_totals[..., :1]

    def sum_by_class(self, event_values: Array, nonevent_values: Array) -> Array:
        return self.recover_class_totals(event_values, nonevent_values)

    def recover_class_totals(self, event_totals: Array, nonevent_totals: Array) -> Array:
        return np.concatenate([nonevent_totals, event_totals], axis=-1)

    def average_contrasts(self, imv: Array, event_totals: Array, nonevent_totals: Array) -> Array:
        return imv[..., 0]


class OneVsRest(Contrast):
    """Each class against all the others."""

    name = "one_vs_rest"

    def __init__(self, n_classes: int) -> None:
        super().__init__(n_classes, n_contrasts=n_classes, entries_per_row=n_classes)

    def get_labels(self, classes: Sequence[object]) -> list[object]:
        return list(classes)

    def mark_events(self, codes: Array) -> Array:
        is_event: Array = np.arange(self.entries_per_row)[:, None] == codes
        return is_event

    def make_likelihood_function(self, codes: Array) -> LikelihoodFunction:
        n_rows = len(codes)
        rows = np.arange(n_rows)

        def compute_likelihoods(probabilities: Array) -> Array:
            if not (probabilities.flags.c_contiguous or probabilities.flags.f_contiguous):
                probabilities = probabilities.copy("K")
            # Flat indices, in memory order, are several times faster than (row, column) pairs.
            if probabilities.flags.c_contiguous:
                event_indices = rows * self.n_classes + codes
            else:
                event_indices = codes * n_rows + rows
            likelihoods = 1 - probabilities
            likelihoods.ravel("K")[event_indices] = probabilities.ravel("K")[event_indices]
            return likelihoods.T

        return compute_likelihoods

    def split_totals(self, class_totals: Array) -> tuple[Array, Array]:
        return class_totals, class_totals.sum(axis=-1, keepdims=True) - class_totals

    def sum_by_class(self, event_values: Array, nonevent_values: Array) -> Array:
        other_classes = nonevent_values.sum(axis=-1, keepdims=True) - nonevent_values
        return np.asarray(event_values + other_classes)


class Pairwise(Contrast):
    """Each pair of classes, on the rows of those two classes. The earlier class is the event.

    A row belongs only to the pairs that contain its class, so it has one entry per class and not
    one per pair: entry ``k`` compares the observed class with class ``k``.
    """

    name = "pairwise"
    splits_by_class = True
    combines_columns = True

    def __init__(self, n_classes: int) -> None:
        n_pairs = n_classes * (n_classes - 1) // 2
        super().__init__(n_classes, n_contrasts=n_pairs, entries_per_row=n_classes)

    @cached_property
    def pairs(self) -> tuple[Array, Array]:
        """The event class and the nonevent class of each pair, both of shape (n_contrasts,)."""
        event_classes, nonevent_classes = np.triu_indices(self.n_classes, 1)
        return event_classes, nonevent_classes

    def get_labels(self, classes: Sequence[object]) -> list[object]:
        names = [str(label) for label in classes]
        return [f"{event} vs {nonevent}" for event, nonevent in combinations(names, 2)]

    def mark_events(self, codes: Array) -> Array:
        is_event: Array = np.arange(self.entries_per_row)[:, None] > codes
        return is_event

    def make_likelihood_function(self, codes: Array) -> LikelihoodFunction:
        rows = np.arange(len(codes))

        def compute_likelihoods(probabilities: Array) -> Array:
            observed_probabilities = probabilities[rows, codes]
            pair_sums: Array = np.add(probabilities.T, observed_probabilities, order="C")
            if observed_probabilities.all():
                return np.divide(observed_probabilities, pair_sums, out=pair_sums)
            # If both classes have probability 0, their conditional probabilities are equal.
            likelihoods = np.full_like(pair_sums, 0.5)
            return np.divide(
                observed_probabilities, pair_sums, out=likelihoods, where=pair_sums > 0
            )

        return compute_likelihoods

    def fill_probabilities(self, out: Array, probabilities: Array, codes: Array) -> None:
        is_event = self.mark_events(codes)
        likelihoods = self.make_likelihood_function(codes)(probabilities)
        # The observed outcome gets |likelihood - 0|, and the other gets |likelihood - 1|.
        np.subtract(likelihoods, [~is_event, is_event], out=out)
        np.abs(out, out=out)

    def gather_contrasts(self, sums: Array) -> Array:
        event_classes, nonevent_classes = self.pairs
        # Axes: group, observed class, compared class, field.
        class_sums = sums.reshape(-1, self.n_classes, self.n_classes, sums.shape[-1])
        contrast_sums: Array = (
            class_sums[:, event_classes, nonevent_classes]
            + class_sums[:, nonevent_classes, event_classes]
        )
        return contrast_sums

    def expand_entries(self, entries: Array, codes: Array) -> Array:
        event_classes, nonevent_classes = self.pairs
        is_event = codes == event_classes[:, None]
        is_nonevent = codes == nonevent_classes[:, None]
        expanded: Array = (
            entries[nonevent_classes] * is_event + entries[event_classes] * is_nonevent
        )
        return expanded

    def split_totals(self, class_totals: Array) -> tuple[Array, Array]:
        event_classes, nonevent_classes = self.pairs
        return class_totals[..., event_classes], class_totals[..., nonevent_classes]

    def sum_by_class(self, event_values: Array, nonevent_values: Array) -> Array:
        values = np.concatenate([event_values, nonevent_values], axis=-1)
        return sum_by_group(values, np.concatenate(self.pairs), self.n_classes, axis=-1)

    def select_entries(self, values: Array, class_index: int) -> Array:
        first = np.minimum(np.arange(self.n_classes), class_index)
        second = np.maximum(np.arange(self.n_classes), class_index)
        # The offset of (first, second) in the upper triangle, in row-major order.
        pair_index = first * (2 * self.n_classes - first - 1) // 2 + second - first - 1
        return np.where(first < second, values[..., pair_index], 0)

    def differentiate_overall_weights(self, values: Array, class_totals: Array) -> Array:
        event_totals, nonevent_totals = self.split_totals(class_totals)
        return self.sum_by_class(values * nonevent_totals, values * event_totals)

    def recover_class_totals(self, event_totals: Array, nonevent_totals: Array) -> Array:
        # The first n_classes - 1 pairs compare class 0 with each other class.
        return np.concatenate(
            [event_totals[..., :1], nonevent_totals[..., : self.n_classes - 1]], axis=-1
        )

    def compute_overall_weights(self, event_totals: Array, nonevent_totals: Array) -> Array:
        weights: Array = event_totals * nonevent_totals
        return weights

    def make_matrix(self, pair_values: Array) -> Array:
        """Arrange (n_contrasts,) values as a symmetric matrix with a zero diagonal."""
        event_classes, nonevent_classes = self.pairs
        matrix = np.zeros((self.n_classes, self.n_classes))
        matrix[event_classes, nonevent_classes] = pair_values
        matrix[nonevent_classes, event_classes] = pair_values
        return matrix


class Threshold(Contrast):
    """Each threshold of an ordinal outcome: at most this class, against any higher class."""

    name = "threshold"
    is_signed = True
    combines_columns = True

    def __init__(self, n_classes: int) -> None:
        super().__init__(n_classes, n_contrasts=n_classes - 1, entries_per_row=n_classes - 1)

    def get_labels(self, classes: Sequence[object]) -> list[object]:
        return [f"<= {label}" for label in classes[:-1]]

    def mark_events(self, codes: Array) -> Array:
        is_event: Array = np.arange(self.entries_per_row)[:, None] >= codes
        return is_event

    def make_likelihood_function(self, codes: Array) -> LikelihoodFunction:
        nonevent_indicator = (~self.mark_events(codes)).astype(np.float64)
        return lambda probabilities: _accumulate_probabilities(probabilities) - nonevent_indicator

    def fill_probabilities(self, out: Array, probabilities: Array, codes: Array) -> None:
        super().fill_probabilities(out, _accumulate_probabilities(probabilities).T, codes)

    def split_totals(self, class_totals: Array) -> tuple[Array, Array]:
        cumulative_totals = class_totals.cumsum(axis=-1)
        event_totals = cumulative_totals[..., :-1]
        return event_totals, cumulative_totals[..., -1:] - event_totals

    def sum_by_class(self, event_values: Array, nonevent_values: Array) -> Array:
        sums = np.zeros((*event_values.shape[:-1], self.n_classes))
        sums[..., :-1] = event_values[..., ::-1].cumsum(axis=-1)[..., ::-1]
        sums[..., 1:] += nonevent_values.cumsum(axis=-1)
        return sums

    def differentiate_overall_weights(self, values: Array, class_totals: Array) -> Array:
        event_totals, nonevent_totals = self.split_totals(class_totals)
        scaled = values * (class_totals[..., :-1] + class_totals[..., 1:])
        gradient = self.sum_by_class(scaled * nonevent_totals, scaled * event_totals)
        adjacent_part = values * event_totals * nonevent_totals
        gradient[..., :-1] += adjacent_part
        gradient[..., 1:] += adjacent_part
        return gradient

    def recover_class_totals(self, event_totals: Array, nonevent_totals: Array) -> Array:
        return np.concatenate(
            [np.diff(event_totals, prepend=0), nonevent_totals[..., -1:]], axis=-1
        )

    def compute_overall_weights(self, event_totals: Array, nonevent_totals: Array) -> Array:
        class_totals = self.recover_class_totals(event_totals, nonevent_totals)
        adjacent_totals = class_totals[..., :-1] + class_totals[..., 1:]
        weights: Array = event_totals * nonevent_totals * adjacent_totals
        return weights


def _accumulate_probabilities(probabilities: Array) -> Array:
    """Return the cumulative probability at each threshold, shape (n_classes - 1, n_rows)."""
    if len(probabilities) < _MIN_LOOPED_ROWS:
        cumulative = np.ascontiguousarray(probabilities.cumsum(axis=1).T)
    else:
        cumulative = np.array(probabilities.T, order="C")
        for previous, current in pairwise(cumulative):
            current += previous
    # A rounded row may not sum to 1, so normalize by its sum.
    return np.asarray(cumulative[:-1] / cumulative[-1])


BINARY = Binary()
CONTRASTS: dict[str, Callable[[int], Contrast]] = {
    contrast_class.name: contrast_class for contrast_class in (OneVsRest, Pairwise, Threshold)
}


def make_contrast(name: str | None, n_classes: int) -> Contrast:
    """Return the named contrast, by default one-vs-rest. With two classes, each is `BINARY`."""
    if n_classes == 2:
        return BINARY
    return CONTRASTS[name or OneVsRest.name](n_classes)
