"""Models' probabilities, as `ScoringData` reads them: one block of rows at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from imvpy._core.softmax import Softmax
from imvpy._types import Array, RowSelection


class ProbabilitySource(Protocol):
    """One model's probabilities. They are read by block, so validation shares the CPU cache."""

    def read(self, rows: RowSelection) -> tuple[Array, float]:
        """Return `rows` in float64, and a lower bound on their distance from 0 and 1."""


@runtime_checkable
class LogitSource(Protocol):
    """A ProbabilitySource that holds class logits, if `logits` is true."""

    logits: bool

    def read_softmax(self, rows: RowSelection) -> Softmax:
        """Return `rows`, in float32 if the logits have no more precision than that."""


@dataclass(slots=True)
class CheckedProbabilities:
    """Probabilities that need no validation. Row `i` is `values[index[i]]`, if there is an index."""

    values: Array
    index: Array | None = None

    def read(self, rows: RowSelection) -> tuple[Array, float]:
        if self.index is not None:
            rows = self.index[rows]
        return self.values[rows], 0.0


@dataclass(slots=True)
class StackedProbabilities:
    """Many models' validated probabilities of one event, of shape (n_models, n_rows)."""

    values: Array

    def read(self, rows: RowSelection) -> tuple[Array, float]:
        return self.values[:, rows], 0.0


@dataclass(slots=True)
class SelectedProbabilities:
    """The rows `index` of another source."""

    source: ProbabilitySource
    index: Array

    def read(self, rows: RowSelection) -> tuple[Array, float]:
        return self.source.read(self.index[rows])


@dataclass(slots=True)
class SeedProbabilities:
    """One model's probabilities under each training seed.

    `ScoringData` averages their scores. `read` averages the probabilities, which is an ensemble.
    """

    seeds: Sequence[ProbabilitySource]

    def read(self, rows: RowSelection) -> tuple[Array, float]:
        return np.mean([seed.read(rows)[0] for seed in self.seeds], axis=0), 0.0


@dataclass(slots=True)
class UniformProbabilities:
    """Equal probabilities for the classes to which any of `models` gives a positive one."""

    models: Sequence[ProbabilitySource]

    def read(self, rows: RowSelection) -> tuple[Array, float]:
        is_allowed = np.any([model.read(rows)[0] > 0 for model in self.models], axis=0)
        return is_allowed / is_allowed.sum(1, keepdims=True), 0.0


def list_seeds(model: ProbabilitySource) -> Sequence[ProbabilitySource]:
    """Return a model's source for each seed. A deterministic model has one."""
    if isinstance(model, SeedProbabilities):
        return model.seeds
    return [model]


def read_softmax(model: ProbabilitySource, rows: RowSelection) -> Softmax:
    """Return a model's class probabilities in `rows`, with their logits if it has them."""
    if isinstance(model, LogitSource) and model.logits:
        return model.read_softmax(rows)
    probabilities, _ = model.read(rows)
    return Softmax(probabilities, np.ones((len(probabilities), 1)))
