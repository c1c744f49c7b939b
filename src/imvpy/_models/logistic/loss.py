"""The L2-penalised negative log-likelihood of logistic regression, with its derivatives.

Coefficients have shape (n_fits, n_logits, n_columns). The first class is the reference, and the
first column is the intercept. The loss is measured from that of a probability of 1/2 in every row.
"""

import math
from typing import NamedTuple

import numpy as np

from imvpy._core.log_likelihood import compute_excess_log_likelihood, sum_scores_by_products
from imvpy._models.matrix.linear_operator import MatrixOperator
from imvpy._types import Array

# Added to the Hessian alone, so that collinear columns can be solved without moving the optimum.
_RELATIVE_DAMPING = 1e-13
# Logits are clipped here, so that their exponentials neither overflow nor underflow.
_MAX_LOGIT = 200.0
# A short step changes no row's log-odds by more than this multiple of the tolerance.
ROW_TOLERANCE_FACTOR = 5


def measure_steps(logit_changes: Array) -> Array:
    """Return the lengths of steps, given each coefficient's largest change in log-odds.

    The coefficients are on the last axis. Correlated columns can add up many small changes.
    """
    row_bounds = logit_changes.sum(axis=-1)
    return np.asarray(np.maximum(logit_changes.max(axis=-1), row_bounds / ROW_TOLERANCE_FACTOR))


class LossEvaluation(NamedTuple):
    """The loss and its derivatives for a batch of fits."""

    # (n_fits,)
    loss: Array
    # (n_fits, n_logits, n_columns)
    negative_gradient: Array
    # For two classes, each row's second derivative, (n_fits, n_rows). For more, those have too many
    # entries to store, so this holds the probabilities that give them, (n_fits, n_logits, n_rows).
    curvature: Array

    def take_fits(self, mask: Array) -> LossEvaluation:
        return LossEvaluation(self.loss[mask], self.negative_gradient[mask], self.curvature[mask])


class _LikelihoodTerms(NamedTuple):
    """Each fit's excess log-likelihood, with each row's weighted residual and curvature."""

    log_likelihood: Array
    residuals: Array
    curvature: Array


class LogisticLoss:
    """The loss on one training set.

    `class_codes` counts the classes from 0. It and `weights` have shape (n_rows,), and `l2_penalty`
    has shape (n_columns,). With two classes, an (n_rows,) `offset` is added to the logits.
    """

    def __init__(
        self,
        matrix: MatrixOperator,
        class_codes: Array,
        weights: Array | None,
        l2_penalty: Array,
        offset: Array | None = None,
    ) -> None:
        self.matrix = matrix
        self.class_codes = class_codes
        self.weights = weights
        self.l2_penalty = l2_penalty
        self.offset = offset
        self._max_abs_offset = 0.0 if offset is None else float(np.abs(offset).max())
        self.total_weight: float = matrix.n_rows
        if weights is not None:
            self.total_weight = float(weights.sum())
        self.n_logits = max(1, int(class_codes.max()))
        # For two classes: +1 for an event, and -1 otherwise.
        self.signs = 2.0 * class_codes - 1

        self._penalty_coupling = np.eye(self.n_logits)
        if self.n_logits > 1:
            # As in scikit-learn, multinomial coefficients are penalised about their class mean.
            self._penalty_coupling -= 1 / (self.n_logits + 1)
        self.column_scales = np.where(matrix.mean_squares > 0, matrix.mean_squares, 1)
        self.damping = _RELATIVE_DAMPING * self.total_weight * self.column_scales
        logit_pairs = np.tril_indices(self.n_logits)
        penalty_diagonal = np.outer(self._penalty_coupling[logit_pairs], l2_penalty)
        # (n_logit_pairs, n_columns), which `compute_hessians` leaves out.
        self.hessian_diagonal = penalty_diagonal + np.outer(np.equal(*logit_pairs), self.damping)

    def compute_loss_at_zero(self) -> float:
        """Return the loss at zero coefficients. Without an offset, classes are equally likely."""
        if self.offset is not None:
            coef = np.zeros((1, 1, self.matrix.n_columns))
            return float(self.evaluate(coef, self.allocate_buffers(1)).loss[0])
        return self.total_weight * math.log((self.n_logits + 1) / 2)

    def allocate_buffers(self, n_fits: int) -> Array:
        """Return the scratch space that `evaluate` needs for up to `n_fits` fits."""
        return np.empty((2, n_fits * self.n_logits, self.matrix.n_rows))

    def evaluate(self, coef: Array, buffers: Array) -> LossEvaluation:
        """Evaluate the loss and its derivatives. The curvature is a view of `buffers`."""
        matrix = self.matrix
        flat_coef = coef.reshape(-1, matrix.n_columns)
        logit_bound = float((np.abs(flat_coef) @ matrix.max_abs).max())
        logits = matrix.matvec(flat_coef, out=buffers[0, : len(flat_coef)])
        if self.offset is not None:
            logits += self.offset
            logit_bound += self._max_abs_offset
        if self.n_logits == 1:
            terms = self._evaluate_binary(logits, buffers[1, : len(flat_coef)], logit_bound)
        else:
            logits = logits.reshape(len(coef), -1, matrix.n_rows)
            terms = self._evaluate_multinomial(logits, logit_bound)
        penalty_gradient = self._compute_penalty_gradient(coef)
        score = matrix.rmatvec(terms.residuals.reshape(-1, matrix.n_rows)).reshape(coef.shape)
        loss = 0.5 * (penalty_gradient * coef).sum(axis=(1, 2)) - terms.log_likelihood
        return LossEvaluation(loss, score - penalty_gradient, terms.curvature)

    def _compute_penalty_gradient(self, coef: Array) -> Array:
        return np.asarray(self._penalty_coupling @ coef * self.l2_penalty)

    def _evaluate_binary(
        self, logits: Array, buffer: Array, logit_bound: float
    ) -> _LikelihoodTerms:
        """Work in place on `logits` and `buffer`, both of shape (n_fits, n_rows)."""
        margins = np.multiply(logits, self.signs, out=logits)
        if logit_bound > _MAX_LOGIT:
            margins.clip(-_MAX_LOGIT, _MAX_LOGIT, out=margins)
        odds = np.exp(margins, out=margins)
        # The probabilities of the class that did not occur, and of the one that did.
        complement = np.reciprocal(np.add(odds, 1, out=buffer), out=buffer)
        likelihood = np.multiply(odds, complement, out=odds)
        if self.weights is None:
            min_likelihood = 0.5 * math.exp(-min(logit_bound, _MAX_LOGIT))
            log_likelihood = sum_scores_by_products(likelihood, min_likelihood)
        else:
            log_likelihood = compute_excess_log_likelihood(likelihood.copy()) @ self.weights
            complement *= self.weights
        curvature = np.multiply(likelihood, complement, out=likelihood)
        residuals = np.multiply(complement, self.signs, out=complement)
        return _LikelihoodTerms(log_likelihood, residuals, curvature)

    def _evaluate_multinomial(self, logits: Array, logit_bound: float) -> _LikelihoodTerms:
        """Work in place on `logits`, of shape (n_fits, n_logits, n_rows)."""
        reference_odds: Array | float = 1.0
        if logit_bound > _MAX_LOGIT:
            max_logits = logits.max(axis=1, initial=0)
            logits = (logits - max_logits[:, None]).clip(-_MAX_LOGIT)
            reference_odds = np.exp(-max_logits.clip(0, _MAX_LOGIT))
        probabilities = np.exp(logits, out=logits)
        normalizer = 1 / (probabilities.sum(axis=1) + reference_odds)
        probabilities *= normalizer[:, None]
        one_hot = self.class_codes == np.arange(1, self.n_logits + 1)[:, None]
        likelihood = np.einsum("fkr,kr->fr", probabilities, one_hot.astype(float))
        likelihood += reference_odds * normalizer * (self.class_codes == 0)
        row_scores = compute_excess_log_likelihood(likelihood)
        residuals = one_hot - probabilities
        if self.weights is None:
            return _LikelihoodTerms(row_scores.sum(axis=1), residuals, probabilities)
        residuals *= self.weights
        return _LikelihoodTerms(row_scores @ self.weights, residuals, probabilities)

    def compute_hessians(self, curvature: Array, matrix: MatrixOperator) -> Array:
        """Return the likelihood's packed Hessians, (n_fits, n_logit_pairs, n_gram_entries).

        `curvature` is as in `LossEvaluation`. `matrix` is this loss's matrix, or a float32 copy.
        """
        if self.n_logits == 1:
            return matrix.compute_weighted_gram(curvature)[:, None]
        # A row's second derivative for the logits j and k is w p_j (delta_jk - p_k).
        probabilities = curvature
        negated = -probabilities if self.weights is None else probabilities * -self.weights
        n_fits = len(probabilities)
        n_logit_pairs = len(self.hessian_diagonal)
        row_hessians = np.empty((n_fits, n_logit_pairs, matrix.n_rows))
        for logit in range(self.n_logits):
            start = logit * (logit + 1) // 2
            triangle_row = row_hessians[:, start : start + logit + 1]
            np.multiply(negated[:, logit, None], probabilities[:, : logit + 1], out=triangle_row)
            triangle_row[:, logit] -= negated[:, logit]
        grams = matrix.compute_weighted_gram(row_hessians.reshape(-1, matrix.n_rows))
        return grams.reshape(n_fits, n_logit_pairs, -1)

    def compute_hessian_product(
        self, curvature: Array, direction: Array, matrix: MatrixOperator
    ) -> Array:
        """Multiply an (n_logits, n_columns) `direction` by one fit's Hessian, without forming it.

        `matrix` is as in `compute_hessians`.
        """
        row_products = matrix.matvec(direction.astype(matrix.dense_columns.dtype))
        row_products *= curvature
        if self.n_logits > 1:
            row_products -= curvature * row_products.sum(axis=0)
            if self.weights is not None:
                row_products *= self.weights
        penalty_product = self._compute_penalty_gradient(direction) + self.damping * direction
        return np.asarray(matrix.rmatvec(row_products) + penalty_product)
