"""The moments of the rows' scores, which are sums over rows."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from imvpy._types import Array


class PairMoments(NamedTuple):
    """Weighted sums of a comparison's coordinates x and z, and of their products.

    z is the model's score. x is the baseline's score or, against prevalence, the event indicator.
    """

    weight: Array
    x: Array
    z: Array
    xx: Array
    xz: Array
    zz: Array

    @classmethod
    def select(cls, sums: Array, pair_index: int) -> PairMoments:
        """Return one comparison's moments, as views of sums of shape (..., n_pairs * 6)."""
        by_pair = sums.reshape(*sums.shape[:-1], -1, len(cls._fields), copy=False)
        return cls(*np.moveaxis(by_pair[..., pair_index, :], -1, 0))

    def compute_scatter(self, x: Array, z: Array) -> Array:
        """Return the scatter matrix about the point (x, z), of shape (2, 2, ...)."""
        xx = self.xx - x * (2 * self.x - x * self.weight)
        xz = self.xz - x * self.z - z * (self.x - x * self.weight)
        zz = self.zz - z * (2 * self.z - z * self.weight)
        return np.array([[xx, xz], [xz, zz]])


class ClippedMass(NamedTuple):
    """The weight of the rows in which one of a pair's models gives probability 0 to an outcome."""

    weight: Array
    # The same weight for an event and a nonevent, times the other model's probability of it.
    # Against the scored rows' prevalence, that factor is left to be applied later.
    expected_events: Array
    expected_nonevents: Array

    @classmethod
    def select(cls, sums: Array, pair_index: int, coordinate: int) -> ClippedMass:
        """Return the baseline's (`coordinate` 0) or the model's (1), from (..., n_pairs * 6) sums."""
        start = (2 * pair_index + coordinate) * len(cls._fields)
        return cls(*np.moveaxis(sums[..., start : start + len(cls._fields)], -1, 0))


class RowMoments(NamedTuple):
    """Sums over rows. Each field has shape (n_groups, n_contrasts, n_fields)."""

    # For the events and for the nonevents: 2 fields each.
    counts: Array
    weights: Array
    squared_weights: Array
    # One field a model: its scores, and its scores had every outcome been the opposite.
    scores: Array
    flipped_scores: Array
    # One field a model: the rows with a clipped likelihood, and with either probability clipped.
    n_certain_and_wrong: Array
    n_clipped: Array
    # For each comparison, 6 fields: ClippedMass.
    clipped_mass: Array
    # Above two classes, one field a model: the scores of the events alone.
    event_scores: Array
    # PairMoments for each comparison: of the observed scores, under squared weights; then had
    # every row been an event, and a nonevent, weighted by the two models' probability of that.
    observed: Array
    if_event: Array
    if_nonevent: Array

    @classmethod
    def unpack(cls, sums: Array, n_models: int, n_pairs: int, has_event_scores: bool) -> RowMoments:
        """Split `sums`, whose last axis has all the fields in order."""
        n_pair_fields = n_pairs * len(PairMoments._fields)
        n_event_fields = n_models if has_event_scores else 0
        counts = [2, 2, 2, *[n_models] * 4, n_pair_fields, n_event_fields, *[n_pair_fields] * 3]
        bounds = pairwise(accumulate(counts, initial=0))
        return cls(*(sums[..., start:stop] for start, stop in bounds))
