"""Log-likelihoods of scored rows. With many classes, `entry_split` takes part of the logarithms.

A row's *score* is its excess log-likelihood over a fair coin, ``log(2 * likelihood)``, in nats.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Final, Protocol

import numpy as np

from imvpy._core.contrasts import Contrast, LikelihoodFunction, OneVsRest
from imvpy._core.entropy import LOG2
from imvpy._core.entry_split import split_entries
from imvpy._core.grouped_sums import (
    BLOCK_ENTRIES,
    SINGLE_GROUP,
    BlockFunction,
    BlockReducer,
    iter_group_blocks,
    map_threads,
    sum_blocks,
)
from imvpy._core.probability_sources import (
    LogitSource,
    ProbabilitySource,
    SeedProbabilities,
    SelectedProbabilities,
    list_seeds,
)
from imvpy._types import Array, RowSelection

EPSILON: Final = 1e-9

# Below this many entries, multiplying likelihoods before the logarithm costs more than it saves.
_MIN_PRODUCT_ENTRIES = 4096
_MAX_PRODUCT_LENGTH = 32
# float64 underflows below about 1e-308.
_MIN_PRODUCT_EXPONENT = -300
_MIN_THREADED_BLOCKS = 4
# Retained scores are read once, so their blocks need not fit in the cache.
_RETAINED_BLOCK_ENTRIES = 16 * BLOCK_ENTRIES
_MIN_SPLIT_CLASSES = 100
# Clipping must not reach a dense entry's complement, nor lie below the range of a float32 softmax.
_SPLIT_EPSILON_RANGE = (1e-25, 1e-3)


class ClassCodes(Protocol):
    """Each row's class index."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: RowSelection, /) -> Array: ...


@dataclass(slots=True)
class ScoringData:
    """Outcomes, and the predictions to score on them.

    In the methods, `group_index` has shape (n_rows,), and None means one group.
    """

    codes: ClassCodes
    models: Sequence[ProbabilitySource]
    contrast: Contrast
    epsilon: float = EPSILON
    weights: Array | None = None
    # The rows that make one observation: the appearances of a row that is held out or imputed
    # several times, or 1 / count for a row that stands for many observations.
    repeat_counts: Array | None = None
    # Shape (n_models, n_rows, n_classes), if a pass kept them for `project_scores`. Since this is
    # not an argument, `replace` does not pass it on to other rows or models.
    log_likelihoods: Array | None = field(default=None, init=False, repr=False)

    @property
    def n_seeds(self) -> int:
        return max(len(list_seeds(model)) for model in self.models)

    @property
    def splits_entries(self) -> bool:
        """Whether the entries are scored through an EntrySplit."""
        return (
            isinstance(self.contrast, OneVsRest)
            and self.contrast.n_classes >= _MIN_SPLIT_CLASSES
            and _SPLIT_EPSILON_RANGE[0] <= self.epsilon <= _SPLIT_EPSILON_RANGE[1]
            and self.n_seeds == 1
        )

    def select_seed(self, seed_index: int) -> ScoringData:
        """Return one seed's predictions, beside those of any deterministic models."""
        by_model = map(list_seeds, self.models)
        return replace(self, models=[seeds[seed_index % len(seeds)] for seeds in by_model])

    def take(self, rows: Array) -> ScoringData:
        """Select the row indices `rows`, without copying the probabilities."""
        models = [SelectedProbabilities(model, rows) for model in self.models]
        data = replace(self, codes=self.codes[rows], models=models, weights=self.get_weights(rows))
        if self.repeat_counts is not None:
            data.repeat_counts = self.repeat_counts[rows]
        return data

    def get_weights(self, rows: RowSelection) -> Array | None:
        if self.weights is None:
            return None
        return self.weights[rows]

    def sum_by_group(
        self,
        sum_block: BlockFunction,
        group_index: Array | None = None,
        n_groups: int = 1,
        block_entries: int = BLOCK_ENTRIES,
    ) -> Array:
        """Add `sum_block` over all rows, as (n_groups, n_contrasts, n_fields)."""
        contrast = self.contrast
        if contrast.splits_by_class:
            group_index = self._cross_with_classes(group_index)
            n_groups *= contrast.n_classes
        sums = sum_blocks(
            sum_block,
            len(self.codes),
            contrast.entries_per_row,
            group_index,
            n_groups,
            block_entries,
        )
        return contrast.gather_contrasts(sums)

    def _cross_with_classes(self, group_index: Array | None) -> Array:
        codes = self.codes[slice(None)]
        if group_index is None:
            return codes
        return np.asarray(group_index.astype(np.intp) * self.contrast.n_classes + codes)

    def compute_likelihoods(
        self,
        model: ProbabilitySource,
        rows: RowSelection,
        likelihood_function: LikelihoodFunction,
        allow_negative: bool = False,
    ) -> Array:
        """Return the clipped probabilities of the observed outcomes, as (entries_per_row, n_rows).

        With `allow_negative`, a signed contrast's entries may keep their sign, which saves a pass.
        """
        if isinstance(model, SeedProbabilities):
            return _compute_geometric_mean(
                self.compute_likelihoods(seed, rows, likelihood_function) for seed in model.seeds
            )
        probabilities, margin = model.read(rows)
        likelihoods = likelihood_function(probabilities)
        needs_clip = margin <= self.epsilon or self.contrast.combines_columns
        if self.contrast.is_signed and (needs_clip or not allow_negative):
            np.abs(likelihoods, out=likelihoods)
        if needs_clip:
            likelihoods.clip(self.epsilon, 1 - self.epsilon, out=likelihoods)
        return likelihoods

    def score_model(
        self, model: ProbabilitySource, rows: RowSelection, likelihood_function: LikelihoodFunction
    ) -> Array:
        """Return one model's scores, as ([entries_per_row,] n_rows)."""
        if not (self.splits_entries and isinstance(model, LogitSource) and model.logits):
            likelihoods = self.compute_likelihoods(model, rows, likelihood_function)
            return compute_excess_log_likelihood(likelihoods)
        split = split_entries([model.read_softmax(rows)], self.codes[rows], self.epsilon)
        scores: Array = split.compute_log_complements()[0].astype(np.float64, copy=False)
        scores[split.rows, split.classes] = split.compute_sparse_log_likelihoods(self.epsilon)[0]
        scores += LOG2
        return scores.T

    def compute_outcome_probabilities(
        self, rows: RowSelection, codes: Array, shape: tuple[int, ...]
    ) -> tuple[Array, float]:
        """Return the clipped probabilities of the event and the nonevent, and a lower bound on all.

        `shape` is (2, [entries_per_row,] n_rows), and the result has shape (n_models, *shape).
        """
        if self.n_seeds > 1:
            by_seed = map(self.select_seed, range(self.n_seeds))
            return _compute_geometric_mean(
                data.compute_outcome_probabilities(rows, codes, shape)[0] for data in by_seed
            ), 0.0
        result = np.empty((len(self.models), *shape))
        lower_bound = float(not self.contrast.combines_columns)
        for output, model in zip(result, self.models, strict=True):
            probabilities, margin = model.read(rows)
            self.contrast.fill_probabilities(output, probabilities, codes)
            lower_bound = min(lower_bound, margin)
        if lower_bound <= self.epsilon:
            result.clip(self.epsilon, 1 - self.epsilon, out=result)
        return result, lower_bound

    def compute_scores(self, rows: RowSelection) -> Array:
        """Return the scores of `rows`, as (n_models, n_contrasts, n_rows)."""
        codes = self.codes[rows]
        likelihood_function = self.contrast.make_likelihood_function(codes)
        scores = []
        for model in self.models:
            entries = self.score_model(model, rows, likelihood_function)
            scores.append(self.contrast.expand_entries(entries, codes))
        if len(scores) == 1:
            return scores[0][None]
        return np.array(scores)

    def sum_class_weights(self, group_index: Array | None = None, n_groups: int = 1) -> Array:
        """Return the total weight of each class, as (n_groups, n_classes)."""
        n_classes = self.contrast.n_classes
        keys = self._cross_with_classes(group_index)
        return np.bincount(keys, self.weights, n_groups * n_classes).reshape(n_groups, n_classes)


def compute_excess_log_likelihood(likelihoods: Array) -> Array:
    """Return ``log(2 * likelihoods)``, overwriting the argument."""
    likelihoods += likelihoods
    return np.log(likelihoods, out=likelihoods)


def _compute_geometric_mean(likelihoods: Iterable[Array]) -> Array:
    """Return the likelihoods whose scores are the mean of these arrays' scores."""
    scores = [compute_excess_log_likelihood(values) for values in likelihoods]
    return np.asarray(np.exp(np.mean(scores, axis=0)) / 2)


def sum_scores_by_products(likelihoods: Array, epsilon: float) -> Array:
    """Sum the scores of (..., n_rows) `likelihoods`, with one logarithm for a product of many."""
    length = int(_MIN_PRODUCT_EXPONENT / math.log10(epsilon))
    length = max(1, min(_MAX_PRODUCT_LENGTH, length))
    stop = likelihoods.shape[-1] // length * length
    factors = likelihoods[..., :stop].reshape(*likelihoods.shape[:-1], length, -1)
    products = np.multiply.reduce(factors, -2)
    products *= 2.0 ** (length - 1)
    total: Array = np.add.reduce(compute_excess_log_likelihood(np.abs(products)), -1)
    if stop < likelihoods.shape[-1]:
        total += np.add.reduce(compute_excess_log_likelihood(np.abs(likelihoods[..., stop:])), -1)
    return total


def sum_scores(data: ScoringData, group_index: Array | None = None, n_groups: int = 1) -> Array:
    """Return each model's weighted sum of scores, as (n_groups, n_contrasts, n_models)."""

    def sum_block(rows: RowSelection, reducer: BlockReducer) -> list[Array]:
        codes = data.codes[rows]
        likelihood_function = data.contrast.make_likelihood_function(codes)
        weights = data.get_weights(rows)
        is_large = len(codes) * data.contrast.entries_per_row >= _MIN_PRODUCT_ENTRIES
        uses_products = is_large and weights is None and reducer is SINGLE_GROUP
        sums = []
        for model in data.models:
            if uses_products:
                likelihoods = data.compute_likelihoods(model, rows, likelihood_function, True)
                sums.append(sum_scores_by_products(likelihoods, data.epsilon))
            else:
                sums.append(
                    reducer.dot(weights, data.score_model(model, rows, likelihood_function))
                )
        return sums

    return data.sum_by_group(sum_block, group_index, n_groups)


def project_scores(
    data: ScoringData, coefficients: Array, group_index: Array | None = None
) -> Array:
    """Return k linear combinations of each row's scores, as (k, n_rows).

    `coefficients` has shape (n_groups, k, n_models, n_contrasts).
    """
    contrast = data.contrast
    codes = data.codes[slice(None)]
    model_indices = np.flatnonzero(coefficients.any((0, 1, 3)))
    bins_per_group = 1
    if contrast.splits_by_class:
        bins_per_group = contrast.n_classes
        group_index = codes if group_index is None else group_index * bins_per_group + codes
    block_entries = BLOCK_ENTRIES if data.log_likelihoods is None else _RETAINED_BLOCK_ENTRIES
    block_rows = max(1, block_entries // contrast.entries_per_row)
    result = np.zeros((coefficients.shape[1], len(codes)))

    def project_block(block: tuple[int, RowSelection]) -> None:
        bin_index, rows = block
        group, class_index = divmod(bin_index, bins_per_group)
        entry_coefficients = contrast.select_entries(coefficients[group], class_index)
        likelihood_function = contrast.make_likelihood_function(codes[rows])
        for index in model_indices.tolist():
            if data.log_likelihoods is None:
                scores = data.score_model(data.models[index], rows, likelihood_function)
                values = np.atleast_2d(scores)
            else:
                values = data.log_likelihoods[index, rows].T
            model_coefficients = entry_coefficients[:, index]
            # In a ranking, each model is in one combination.
            for combination in np.flatnonzero(model_coefficients.any(axis=1)):
                result[combination, rows] += _combine_entries(
                    model_coefficients[combination], values
                )
        if data.log_likelihoods is not None:
            result[:, rows] += LOG2 * entry_coefficients.sum((1, 2))[:, None]

    blocks = list(iter_group_blocks(group_index, len(codes), block_rows))
    is_large = len(codes) > _MIN_THREADED_BLOCKS * block_rows
    list((map_threads if is_large else map)(project_block, blocks))
    return result


def _combine_entries(coefficients: Array, values: Array) -> Array:
    """Return ``coefficients @ values`` in float64, multiplying in the type of `values`."""
    # Coefficients scale inversely with the weights, so they may be outside the range of float32.
    scale = np.abs(coefficients).max()
    scaled = (coefficients / scale).astype(values.dtype)
    return np.asarray(scale * np.einsum("e,er->r", scaled, values))


def compute_mean_scores(sums: Array, event_weights: Array, nonevent_weights: Array) -> Array:
    """Divide (..., n_contrasts, n_models) `sums` by the (..., n_contrasts) total weights.

    The mean is NaN for a contrast with no weight or, above two classes, with a constant outcome.
    """
    total_weights = event_weights + nonevent_weights
    if event_weights.shape[-1] == 1:
        is_scored = total_weights > 0
    else:
        is_scored = (event_weights > 0) & (nonevent_weights > 0)
    means: Array = sums / np.where(is_scored, total_weights, np.nan)[..., None]
    return means


def score_all_rows(data: ScoringData) -> Array:
    """Return each model's mean score over all rows, as (n_contrasts, n_models)."""
    event_weights, nonevent_weights = data.contrast.split_totals(data.sum_class_weights()[0])
    return compute_mean_scores(sum_scores(data)[0], event_weights, nonevent_weights)


def average_folds(imv: Array, is_scored: Array) -> Array:
    """Average over the first axis, where `is_scored`. A NaN in a scored fold propagates."""
    with np.errstate(invalid="ignore"):
        mean: Array = np.where(is_scored, imv, 0).sum(0) / is_scored.sum(0)
    return mean
