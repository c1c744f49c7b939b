"""Logistic regression on a model matrix, as a model for the cross-validation loop."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import softmax

from imvpy._model_selection.model import FoldResult, PreparedModel
from imvpy._model_selection.split import Fold
from imvpy._models.frequencies import (
    CountedRows,
    compute_likelihood_weights,
    normalize_sampling_weights,
)
from imvpy._models.logistic.fold_batch import can_batch_folds, fit_fold_batches
from imvpy._models.logistic.loss import LogisticLoss
from imvpy._models.logistic.notes import make_fit_notes, make_formula_notes
from imvpy._models.logistic.subset_fitter import SubsetFitter
from imvpy._models.matrix.linear_operator import MatrixOperator
from imvpy._models.matrix.model_matrix import ModelMatrix
from imvpy._models.matrix.orthogonalization import (
    Conditioning,
    assess_conditioning,
    orthogonalize_columns,
)
from imvpy._models.matrix.size_limits import check_dense_factorization
from imvpy._types import Array, Label
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import Note, format_value
from imvpy._validation.features import FeatureGroups
from imvpy._validation.labels import combine_codes
from imvpy._validation.probabilities import convert_logits

# A task has as many subsets as give about this many logits, within the two bounds.
_TASK_ENTRIES = 1 << 22
_MIN_TASK_SUBSETS = 4
_MAX_TASK_SUBSETS = 4096
# Each thread holds a few copies of the dense matrix, so a larger one is fitted on one thread.
_MAX_THREADED_ENTRIES = 1 << 25


def _compute_probabilities(logits: Array, is_trained: Array, n_subsets: int) -> Array:
    """Convert (n_subsets * n_logits, n_rows) logits to the `values` of a `FoldResult`.

    A class outside the (n_classes,) mask `is_trained` has no logit, and gets a probability of zero.
    """
    n_classes = len(is_trained)
    if n_classes == 2:
        return convert_logits(logits.ravel()).reshape(logits.shape)
    n_rows = logits.shape[1]
    # The reference class comes first, with a logit of zero.
    class_logits = np.pad(logits.reshape(n_subsets, -1, n_rows), ((0, 0), (1, 0), (0, 0)))
    probabilities = np.zeros((n_subsets, n_rows, n_classes))
    probabilities[..., is_trained] = softmax(class_logits, axis=1).mT
    return probabilities


def _has_slopes_by_level(matrix: ModelMatrix) -> bool:
    return any(term.categorical_factors and term.numeric_factors for term in matrix.terms.values())


def _merge_results(results: Sequence[FoldResult], batches: Sequence[Array]) -> FoldResult:
    """Combine one fold's results for `batches`, which partition the indices of its subsets."""
    values = np.concatenate([result.values for result in results])
    separated_terms = {term for result in results for term in result.separated_terms}
    return FoldResult(
        values[np.argsort(np.concatenate(batches))],
        n_separated=sum(result.n_separated for result in results),
        n_unseen=max(result.n_unseen for result in results),
        separated_terms=tuple(sorted(separated_terms)),
    )


class MatrixModel(PreparedModel):
    """A model that is fitted on a model matrix, whose terms `feature_groups` indexes."""

    def __init__(
        self, name: Label, feature_groups: FeatureGroups, model_matrix: ModelMatrix
    ) -> None:
        self.name = name
        self.feature_groups = feature_groups
        self.model_matrix = model_matrix


class LogisticModel(MatrixModel):
    """Logistic regression with an L2 `penalty`, which is scikit-learn's alpha, or 1 / C.

    With two classes, an (n_rows,) `offset` is added to the log-odds of the event.
    """

    normalizes_weights = True

    def __init__(
        self,
        name: Label,
        feature_groups: FeatureGroups,
        model_matrix: ModelMatrix,
        data: Dataset,
        penalty: float,
        offset: Array | None = None,
    ) -> None:
        self.conditioning = Conditioning() if penalty else assess_conditioning(model_matrix)
        if self.conditioning.is_ill_conditioned and _has_slopes_by_level(model_matrix):
            # Those slopes may be as collinear, and only dense columns are orthogonalised.
            model_matrix = model_matrix.to_dense()
        if self.conditioning.is_ill_conditioned:
            remedy = "Its columns are nearly collinear. Remove those that others determine."
            check_dense_factorization(
                f"the model {format_value(name)}", len(data), model_matrix.n_dense_columns, remedy
            )
        super().__init__(name, feature_groups, model_matrix)
        self.penalty = penalty
        self.offset = offset
        self.is_thread_safe = model_matrix.dense.size <= _MAX_THREADED_ENTRIES
        n_logits = len(data.estimator_labels) - 1
        n_task_subsets = _TASK_ENTRIES // len(data) // n_logits
        self.batch_size = min(_MAX_TASK_SUBSETS, max(_MIN_TASK_SUBSETS, n_task_subsets))

    def refit_separated_subset(
        self, data: Dataset, fold: Fold, subset: Array, rows: Array
    ) -> Array | None:
        """Return other predictions for a fit with no finite optimum, or None to keep the solver's."""
        return None

    def fit_predict(self, data: Dataset, fold: Fold, subsets: Array, rows: Array) -> FoldResult:
        batches = self._partition_subsets(data, fold, subsets)
        if len(batches) == 1:
            return self._fit_predict_batch(data, fold, subsets, rows)
        results = [self._fit_predict_batch(data, fold, subsets[batch], rows) for batch in batches]
        return _merge_results(results, batches)

    def fit_folds(self, data: Dataset, folds: Sequence[Fold]) -> Iterator[Array | None]:
        if self._is_formula and can_batch_folds(self.model_matrix, self.feature_groups, data):
            return fit_fold_batches(self.model_matrix, data, folds, self.offset)
        return super().fit_folds(data, folds)

    def _partition_subsets(self, data: Dataset, fold: Fold, subsets: Array) -> list[Array]:
        """Return batches of indices into `subsets`, within which the fits share their columns."""
        indices = np.arange(len(subsets))
        if self.conditioning.is_ill_conditioned:
            return list(indices[:, None])
        nested_factors = self.model_matrix.nested_factors
        if len(subsets) == 1 or not nested_factors.nestings:
            return [indices]
        if not nested_factors.has_unknown_levels(self._get_training_rows(data, fold)):
            return [indices]
        # A subset's imputed levels depend on which of the nested factors it has.
        inclusion_masks = []
        for term_indices in map(set, nested_factors.term_indices.values()):
            has_factor = [
                not term_indices.isdisjoint(group) for group in self.feature_groups.values()
            ]
            inclusion_masks.append(subsets[:, has_factor].any(axis=1))
        batch_index = combine_codes(inclusion_masks)
        return [indices[batch_index == batch] for batch in range(batch_index.max() + 1)]

    def _fit_predict_batch(
        self, data: Dataset, fold: Fold, subsets: Array, rows: Array
    ) -> FoldResult:
        matrix = self.model_matrix.restrict_nestings(self.feature_groups.get_columns(subsets[0]))
        train = self._get_training_rows(data, fold)
        standardized, unseen_mask = matrix.standardize_fold(train, rows, matrix.has_intercept)
        if self.conditioning.is_ill_conditioned:
            (column_mask,) = matrix.make_column_masks(self.feature_groups, subsets)
            orthogonalize_columns(standardized, column_mask[: matrix.n_dense_columns])
        train_operator, test_operator = matrix.make_operators(standardized, train, rows)

        is_trained = data.sum_class_weights(train.indices) > 0
        loss = self._make_loss(data, train, train_operator, is_trained, standardized.scale)
        column_masks = self._make_column_masks(subsets, standardized.scale)
        coef, separated_columns = SubsetFitter(loss).fit_subsets(column_masks)

        flat_coef = coef.reshape(-1, train_operator.n_columns)
        logits = test_operator.matvec(flat_coef)
        if self.offset is not None:
            logits += self.offset[rows]
        for is_unseen, shifts in matrix.iter_unseen_corrections(flat_coef[:, 1:], train, rows):
            logits[:, is_unseen] += shifts
            unseen_mask |= is_unseen
        probabilities = _compute_probabilities(logits, is_trained, len(subsets))

        separated_fits = np.flatnonzero(separated_columns.any(axis=1))
        for fit in separated_fits:
            replacement = self.refit_separated_subset(data, fold, subsets[fit], rows)
            if replacement is not None:
                probabilities[fit] = replacement
        separated_terms = np.unique(matrix.term_indices[separated_columns[:, 1:].any(axis=0)])
        return FoldResult(
            probabilities,
            n_separated=len(separated_fits),
            n_unseen=int(unseen_mask.sum()),
            separated_terms=tuple(separated_terms.tolist()),
        )

    @property
    def _is_formula(self) -> bool:
        """Built-in models are penalised, and the fast path does not normalise its weights."""
        return self.normalizes_weights and not self.penalty

    def _get_training_rows(self, data: Dataset, fold: Fold) -> CountedRows:
        train = fold.train
        if data.weights is not None and self._is_formula:
            # A category whose training rows all have zero weight counts as unseen.
            train = train[data.weights[train] > 0]
        return CountedRows.from_dataset(data, train)

    def _make_loss(
        self,
        data: Dataset,
        train: CountedRows,
        operator: MatrixOperator,
        is_trained: Array,
        scale: Array,
    ) -> LogisticLoss:
        """Make the loss on the rows `train`, over the classes in the mask `is_trained`.

        `scale` has shape (n_dense,), and holds the divisors that standardised the dense columns.
        """
        matrix = self.model_matrix
        class_codes = (is_trained.cumsum() - 1).clip(0)[data.codes[train.indices]]
        sampling_weights = data.metadata.weights
        if self.normalizes_weights:
            sampling_weights = normalize_sampling_weights(data)
        weights = compute_likelihood_weights(sampling_weights, train)
        # The solver's columns are all standardised, so a penalty in original units is rescaled.
        penalty_scale = np.where(matrix.is_standardized | np.isinf(scale), 1, scale)
        dense_penalty = self.penalty / penalty_scale**2
        indicator_penalty = np.full(matrix.n_indicator_columns, self.penalty)
        l2_penalty = np.concatenate([[0], dense_penalty, indicator_penalty])
        offset = None if self.offset is None else self.offset[train.indices]
        return LogisticLoss(operator, class_codes, weights, l2_penalty, offset)

    def _make_column_masks(self, subsets: Array, scale: Array) -> Array:
        """Return each subset's intercept and nonconstant columns, as (n_subsets, 1 + n_columns)."""
        matrix = self.model_matrix
        masks = matrix.make_column_masks(self.feature_groups, subsets)
        masks[:, : matrix.n_dense_columns] &= ~np.isinf(scale)
        return np.column_stack([np.full(len(masks), matrix.has_intercept), masks])

    def get_interaction_features(self) -> list[Label]:
        terms = self.model_matrix.terms
        interactions = {index for index, term in terms.items() if term.is_interaction}
        return [
            name for name, group in self.feature_groups.items() if interactions.issuperset(group)
        ]

    def get_notes(self, data: Dataset, folds: list[Fold], fits: list[FoldResult]) -> list[Note]:
        notes = make_fit_notes(self.name, self.model_matrix, data, folds, fits)
        if self._is_formula:
            notes += make_formula_notes(self.name, self.model_matrix, data, self.conditioning)
        return notes
