"""The refit variance: how a row's score varies among the fits that were trained on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from imvpy._core.grouped_sums import (
    BLOCK_ENTRIES,
    BlockReducer,
    apply_weights,
    sum_by_group,
    sum_outer_products,
)
from imvpy._core.log_likelihood import ScoringData, compute_excess_log_likelihood, project_scores
from imvpy._types import Array, RowSelection
from imvpy._validation.labels import GroupKeys
from imvpy._validation.metadata import SampleMetadata


class RepeatFits(NamedTuple):
    """One repeat of K-fold cross-validation."""

    # The predictions of every row, by all K folds or by a sample of them.
    fits: list[ScoringData]
    # The index in `fits` of the fold that held each row out, or -1: (n_rows,).
    test_fold: Array
    # K.
    n_folds: int


def centre_training_scores(scores: Array, test_fold: Array, n_folds: int) -> Array:
    """Centre (n_fits, ..., n_rows) `scores` among the fits that trained on each row, in place.

    A row's entry for its `test_fold` becomes zero. The others are scaled so that their sum of
    squares is `n_folds - 1` times their sample variance, which is the jackknife's.
    """
    is_training = (np.arange(len(scores))[:, None] != test_fold).astype(np.float64)
    n_training = is_training.sum(0)
    is_training = is_training.reshape(len(scores), *[1] * (scores.ndim - 2), -1)
    scores *= is_training
    scores -= scores.sum(0) / n_training
    scores *= is_training * np.sqrt((n_folds - 1) / (n_training - 1))
    return scores


class RefitUnits(NamedTuple):
    """The independent units of the refit variance: rows, or clusters if there are any."""

    # Each row's cluster, or None if the rows are the units.
    cluster_index: Array | None
    # Each unit's subgroup.
    subgroup_index: Array
    n_subgroups: int
    # The factor on each row's weight that counts its observations, or averages imputed copies.
    row_scale: Array | None

    @classmethod
    def from_metadata(cls, metadata: SampleMetadata, n_rows: int) -> RefitUnits:
        keys = GroupKeys(tuple(factor.sort_categories() for factor in metadata.subgroups))
        cluster_index = None
        n_units = n_rows
        n_factors = len(keys.subgroups)
        if metadata.clusters:
            # A cluster's observations are summed before squaring, in each imputed copy.
            metadata = replace(metadata, frequencies=None)
            copies = () if metadata.imputations is None else (metadata.imputations,)
            row_keys = GroupKeys(keys.subgroups + copies, metadata.strata, metadata.clusters[0])
            cluster_index, keys = row_keys.factorize()
            n_units = len(keys)
        repeat_counts = metadata.compute_repeat_counts()
        row_scale = None if repeat_counts is None else np.sqrt(repeat_counts)
        subgroup_index, subgroup_keys = GroupKeys(keys.subgroups[:n_factors]).factorize()
        if subgroup_index is None:
            subgroup_index = np.zeros(n_units, np.intp)
        return cls(cluster_index, subgroup_index, len(subgroup_keys), row_scale)

    def scale_weights(self, weights: Array | None) -> Array | None:
        if self.row_scale is None:
            return weights
        return apply_weights(weights, self.row_scale)

    def get_row_subgroups(self) -> Array:
        if self.cluster_index is None:
            return self.subgroup_index
        return np.asarray(self.subgroup_index[self.cluster_index])

    def compute_covariance(self, deviations: Array) -> Array:
        """Return one repeat's refit variance, as (k, k, n_subgroups, n_batch).

        `deviations` are centred, weighted scores of shape (n_folds, k, n_rows, n_batch).
        """
        if self.cluster_index is not None:
            n_clusters = len(self.subgroup_index)
            deviations = sum_by_group(deviations, self.cluster_index, n_clusters, axis=2)
        return self.sum_unit_products(deviations)

    def sum_unit_products(self, unit_deviations: Array) -> Array:
        """Do the same for deviations that are summed by unit: (n_folds, k, n_units, n_batch)."""
        products = [
            sum_outer_products(fold, self.subgroup_index, self.n_subgroups)
            for fold in unit_deviations
        ]
        return np.asarray(np.sum(products, axis=0))


class RefitVariance(Protocol):
    """Computes refit variances of shape (k, k, n_subgroups, n_batch). See RefitSample."""

    def compute_model_covariance(self, model_indices: Sequence[int]) -> Array: ...
    def compute_linear_covariance(self, coefficients: Array, is_joint: bool) -> Array: ...


@dataclass(frozen=True)
class SeparateRefits:
    """The refit variance of disjoint sets of rows that have separate fits."""

    # Each set's refit variance, with the indices of its subgroups among all `n_subgroups`.
    parts: list[tuple[RefitVariance, Array]]
    n_subgroups: int

    def _add_parts(self, covariances: list[Array]) -> Array:
        indices = np.concatenate([indices for _, indices in self.parts])
        return sum_by_group(np.concatenate(covariances, axis=2), indices, self.n_subgroups, axis=2)

    def compute_model_covariance(self, model_indices: Sequence[int]) -> Array:
        return self._add_parts(
            [part.compute_model_covariance(model_indices) for part, _ in self.parts]
        )

    def compute_linear_covariance(self, coefficients: Array, is_joint: bool) -> Array:
        return self._add_parts(
            [
                part.compute_linear_covariance(coefficients[indices], is_joint)
                for part, indices in self.parts
            ]
        )


@dataclass(frozen=True)
class RefitSample:
    """Every fit's predictions of all rows, from which the refit variance is estimated."""

    repeats: list[RepeatFits]
    metadata: SampleMetadata

    @cached_property
    def _units(self) -> RefitUnits:
        return RefitUnits.from_metadata(self.metadata, len(self.repeats[0].test_fold))

    def _pool_repeats(self, covariances: list[Array]) -> Array:
        # The pooled sums of scores hold each row once a repeat.
        return np.asarray(np.sum(covariances, axis=0) * len(self.repeats))

    def compute_model_covariance(self, model_indices: Sequence[int]) -> Array:
        """Return the refit variance of k models' summed scores: (k, k, n_subgroups, n_contrasts)."""
        covariances = []
        units = self._units
        k = len(model_indices)
        for fits, test_fold, n_folds in self.repeats:
            models = [fit.models[index] for fit in fits for index in model_indices]
            data = replace(fits[0], models=models, weights=units.scale_weights(fits[0].weights))
            block_entries = 2 * BLOCK_ENTRIES // len(models)
            sum_block = _make_block_function(
                data, test_fold, n_folds, k, units.cluster_index is not None
            )
            group_index = units.cluster_index
            n_groups = len(units.subgroup_index)
            if group_index is None:
                n_groups = units.n_subgroups
                group_index = units.subgroup_index if n_groups > 1 else None
            sums = data.sum_by_group(sum_block, group_index, n_groups, block_entries)
            sums = np.moveaxis(sums, -1, 0).reshape(-1, k, *sums.shape[:2])
            if units.cluster_index is None:
                covariances.append(sums)
            else:
                covariances.append(units.sum_unit_products(sums))
        return self._pool_repeats(covariances)

    def compute_linear_covariance(self, coefficients: Array, is_joint: bool) -> Array:
        """Return the refit variance of the linear combinations that `project_scores` takes.

        If `is_joint` they are the k estimators, and otherwise they are the batch.
        """
        subgroup_index = self._units.get_row_subgroups() if len(coefficients) > 1 else None
        covariances = []
        for fits, test_fold, n_folds in self.repeats:
            values = np.array([project_scores(fit, coefficients, subgroup_index) for fit in fits])
            deviations = centre_training_scores(values, test_fold, n_folds)
            deviations = apply_weights(self._units.scale_weights(fits[0].weights), deviations)
            deviations = deviations[..., None] if is_joint else deviations.mT[:, None]
            covariances.append(self._units.compute_covariance(deviations))
        return self._pool_repeats(covariances)


def _make_block_function(
    data: ScoringData, test_fold: Array, n_folds: int, k: int, has_clusters: bool
) -> Callable[[RowSelection, BlockReducer], list[Array]]:
    """Return a function that sums the deviations of `data.models`, which are k for each fold.

    With clusters it sums the deviations themselves, and otherwise their k * k products.
    """

    def sum_block(rows: RowSelection, reducer: BlockReducer) -> list[Array]:
        likelihood_function = data.contrast.make_likelihood_function(data.codes[rows])
        likelihoods = [
            data.compute_likelihoods(model, rows, likelihood_function) for model in data.models
        ]
        scores = compute_excess_log_likelihood(np.array(likelihoods))
        scores = scores.reshape(len(data.models) // k, k, -1, scores.shape[-1])
        deviations = centre_training_scores(scores, test_fold[rows], n_folds)
        if data.weights is not None:
            deviations *= data.weights[rows]
        if has_clusters:
            return [reducer.sum(model) for fold in deviations for model in fold]
        by_model = deviations.swapaxes(0, 1)
        return [
            reducer.sum(np.einsum("fcr,fcr->cr", left, right))
            for left in by_model
            for right in by_model
        ]

    return sum_block
