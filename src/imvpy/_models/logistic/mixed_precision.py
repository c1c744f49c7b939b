"""Fast Newton steps for well-conditioned binary problems with dense columns.

Only the gradient determines where Newton's method converges, so a well-conditioned Hessian can be
computed in float32.
"""

import numpy as np

from imvpy._models.logistic.linear_solvers import SchurSolver, SubsetIndexer
from imvpy._models.logistic.loss import LogisticLoss, measure_steps
from imvpy._types import Array

_MAX_CONDITION_NUMBER = 1e4
# In log-odds. There is no line search, so a longer step is not taken.
_MAX_STEP_LENGTH = 2


def supports_mixed_precision(loss: LogisticLoss, hessian: Array) -> bool:
    """Return whether float32 is accurate enough, given the full model's packed `hessian`."""
    matrix = loss.matrix
    if loss.n_logits > 1 or matrix.patterns is not None or loss.offset is not None:
        return False
    eigenvalues = np.linalg.eigvalsh(matrix.unpack_gram(hessian[0, 0]) + np.diag(loss.l2_penalty))
    return bool(eigenvalues[-1] < _MAX_CONDITION_NUMBER * eigenvalues[0])


class MixedPrecisionSolver:
    """Newton steps in terms of t = tanh(logit / 2) = 2p - 1, which needs one pass over the rows.

    With signs s = 2y - 1, the score is X'W(s - t) / 2 and the Hessian is X'W(1 - t^2)X / 4.
    """

    def __init__(self, loss: LogisticLoss) -> None:
        self._loss = loss
        matrix = loss.matrix
        self.float32_matrix = matrix.float32
        weights = loss.weights
        if weights is None:
            weights = np.ones(matrix.n_rows)
        self._signed_sums = matrix.rmatvec((loss.signs * weights)[None])
        self._gram = matrix.compute_weighted_gram(weights[None])

    def take_steps(
        self, initial_coef: Array, indexer: SubsetIndexer, tolerance: float
    ) -> tuple[Array, Array]:
        """Take two float32 Newton steps and one float64 step, without line search.

        `initial_coef` has shape (n_fits, 1, n_columns). Return `(coef, converged)`, where the
        (n_fits,) mask `converged` is usually all true.
        """
        loss = self._loss
        coef = initial_coef
        fits = np.arange(len(coef))
        buffer = np.empty((len(coef), loss.matrix.n_rows))
        step_lengths = []
        for matrix in (self.float32_matrix, self.float32_matrix, loss.matrix):
            dtype = matrix.dense_columns.dtype
            tanh_values: Array = np.ndarray(buffer.shape, dtype, buffer)
            matrix.matvec(coef[:, 0].astype(dtype) / 2, out=tanh_values)
            np.tanh(tanh_values, out=tanh_values)
            weighted = tanh_values
            if loss.weights is not None:
                weighted = tanh_values * loss.weights.astype(dtype)
            score = (self._signed_sums - matrix.rmatvec(weighted))[:, None] / 2
            # The float64 step reuses the Hessian of the step before it.
            if matrix is self.float32_matrix:
                squares = np.multiply(weighted, tanh_values, out=tanh_values)
                hessians = (self._gram - matrix.compute_weighted_gram(squares))[:, None] / 4
                solver = SchurSolver(indexer, hessians, fits)
            step = solver.solve(score - loss.l2_penalty * coef)
            logit_changes = np.abs(step[:, 0]) * loss.matrix.max_abs
            coef = coef + step * (logit_changes.max(axis=1) < _MAX_STEP_LENGTH)[:, None, None]
            step_lengths.append(measure_steps(logit_changes))
        # The reused Hessian's relative error is about the length of the second step.
        _, second_length, last_length = step_lengths
        remaining_error = np.maximum(second_length, last_length) * last_length
        return coef, remaining_error < tolerance**2
