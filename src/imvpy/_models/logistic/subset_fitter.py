"""Fit logistic regressions on many column subsets: batching, initial values and warm starts."""

import math

import numpy as np

from imvpy._models.logistic.linear_solvers import QuadraticLoss, SubsetIndexer
from imvpy._models.logistic.loss import LogisticLoss
from imvpy._models.logistic.mixed_precision import MixedPrecisionSolver, supports_mixed_precision
from imvpy._models.logistic.newton import LogisticFits, NewtonSolver, uses_direct_solver
from imvpy._types import Array

# In log-odds. Convergence is quadratic, so a last step this short leaves an error of about 2e-7
# in a probability.
STEP_TOLERANCE = 2e-3
# For a fit that only supplies initial values.
_INITIAL_FIT_TOLERANCE = 0.3
_MIN_SUBSETS_FOR_WARM_START = 4

_MIN_BATCH_SIZE = 8
_MAX_BATCH_SIZE = 256
# The number of logits in a batch that fits in the CPU cache.
_CACHE_ENTRIES = 1 << 20
# The limit on the entries of a batch's Hessians, and of its rows' second derivatives.
_MAX_BATCH_ENTRIES = 1 << 22

# A large problem starts from a fit to about this many evenly spaced rows.
_SUBSAMPLE_ROWS = 20_000
_MIN_SUBSAMPLE_STRIDE = 4


def split_into_batches(
    subsets: Array, n_rows: int, max_batch_size: int = _MAX_BATCH_SIZE
) -> list[Array]:
    """Return batches of indices into `subsets`, an (n_subsets, n_columns) mask.

    A batch's subsets have similar numbers of columns, and its logits fit in the CPU cache.
    """
    order = np.argsort(subsets.sum(axis=1), kind="stable")
    batch_size = min(max_batch_size, max(_MIN_BATCH_SIZE, _CACHE_ENTRIES // n_rows))
    return np.array_split(order, math.ceil(len(order) / batch_size))


class SubsetFitter:
    """Minimises one logistic loss on column subsets, given as (n_subsets, n_columns) masks."""

    def __init__(self, loss: LogisticLoss) -> None:
        self._loss = loss
        # The loss's quadratic approximation at the full model's optimum.
        self.warm_start: QuadraticLoss | None = None
        self._mixed_precision: MixedPrecisionSolver | None = None

    def fit_subsets(self, subsets: Array) -> LogisticFits:
        """Fit every subset to convergence."""
        matrix = self._loss.matrix
        n_logits = self._loss.n_logits
        if len(subsets) >= _MIN_SUBSETS_FOR_WARM_START:
            self.prepare_warm_start()
        coef = np.empty((len(subsets), n_logits, matrix.n_columns))
        separated_columns = np.empty_like(subsets)
        entries_per_fit = n_logits**2 * max(matrix.n_rows, matrix.n_gram_entries)
        max_batch_size = min(_MAX_BATCH_SIZE, max(1, _MAX_BATCH_ENTRIES // entries_per_fit))
        for batch in split_into_batches(subsets, matrix.n_rows * n_logits, max_batch_size):
            coef[batch], separated_columns[batch] = self.fit_batch(subsets[batch], STEP_TOLERANCE)
        return LogisticFits(coef, separated_columns)

    def prepare_warm_start(self) -> None:
        """Fit the full model, so that later fits start at its quadratic approximation's optimum.

        `warm_start` stays None under separation, or if the Hessian is too large to form.
        """
        loss = self._loss
        all_columns = np.ones((1, loss.matrix.n_columns), bool)
        coef, separated_columns = self.fit_batch(all_columns, _INITIAL_FIT_TOLERANCE)
        if separated_columns.any() or not uses_direct_solver(loss):
            return
        curvature = loss.evaluate(coef, loss.allocate_buffers(1)).curvature
        hessian = loss.compute_hessians(curvature, loss.matrix)
        rhs = loss.compute_hessian_product(curvature[0], coef[0], loss.matrix)
        self.warm_start = QuadraticLoss(loss.matrix, hessian, loss.hessian_diagonal, rhs)
        if supports_mixed_precision(loss, hessian):
            self._mixed_precision = MixedPrecisionSolver(loss)

    def fit_batch(
        self, subsets: Array, tolerance: float, initial_coef: Array | None = None
    ) -> LogisticFits:
        """Fit subsets together, until each one's Newton step is below `tolerance` in log-odds."""
        loss = self._loss
        indexer = SubsetIndexer(loss.matrix, subsets, loss.hessian_diagonal)
        coef = initial_coef
        if coef is None:
            coef = self._compute_initial_coef(subsets, indexer)
        converged = np.zeros(len(subsets), bool)
        hessian_matrix = loss.matrix
        if self._mixed_precision is not None:
            coef, converged = self._mixed_precision.take_steps(coef, indexer, tolerance)
            hessian_matrix = self._mixed_precision.float32_matrix
        return NewtonSolver(loss, indexer, hessian_matrix, coef, converged, tolerance).solve()

    def _compute_initial_coef(self, subsets: Array, indexer: SubsetIndexer) -> Array:
        """Return the warm start, or else a subsample's fit, or else the intercept-only fit.

        It depends only on this training set, since a coefficient that the training rows do not
        identify keeps its initial value.
        """
        if self.warm_start is not None:
            return self.warm_start.minimize_subsets(subsets, indexer)
        loss = self._loss
        stride = max(1, loss.matrix.n_rows // _SUBSAMPLE_ROWS)
        rows = slice(None, None, stride)
        class_codes = loss.class_codes[rows]
        weights = None if loss.weights is None else loss.weights[rows]
        offset = None if loss.offset is None else loss.offset[rows]
        class_totals = np.bincount(class_codes, weights, loss.n_logits + 1)
        coef = np.zeros((len(subsets), loss.n_logits, loss.matrix.n_columns))
        if not class_totals.all():
            return coef
        if stride >= _MIN_SUBSAMPLE_STRIDE:
            subsample_loss = LogisticLoss(
                loss.matrix.take_rows(rows), class_codes, weights, loss.l2_penalty / stride, offset
            )
            fits = SubsetFitter(subsample_loss).fit_batch(subsets, _INITIAL_FIT_TOLERANCE)
            if not fits.separated_columns.any():
                return fits.coef
        intercepts = np.log(class_totals[1:] / class_totals[0])
        if offset is not None:
            intercepts -= np.average(offset, weights=weights)
        coef[..., 0] = subsets[:, :1] * intercepts
        return coef
