"""Newton steps by preconditioned conjugate gradients, whose cost is linear in the matrix's size."""

from functools import cached_property, partial

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from imvpy._models.logistic.linear_solvers import SubsetIndexer
from imvpy._models.logistic.loss import LogisticLoss
from imvpy._models.logistic.preconditioners import (
    Preconditioner,
    compute_class_variances,
    make_block_preconditioner,
    make_sparse_preconditioner,
)
from imvpy._models.matrix.linear_operator import MatrixOperator
from imvpy._types import Array

# Leading columns times all columns. A larger Hessian costs more to factorise than to apply.
_MAX_DIRECT_ENTRIES = 250**2
# The relative residual of a step follows the size of the gradient, between these bounds.
_MIN_TOLERANCE = 1e-4
_MAX_TOLERANCE = 0.1
# A last step must also resolve the directions of least curvature, which have small gradients.
_LAST_STEP_TOLERANCE = 1e-6
_MAX_ITERATIONS = 200
# The limits on the entries of all classes' blocks: at every step, and after a step does not converge.
_MAX_PRECONDITIONER_ENTRIES = 1 << 22
_MAX_FALLBACK_ENTRIES = 1 << 26
_MIN_FLOAT32_ENTRIES = 1 << 20


def has_small_hessian(matrix: MatrixOperator) -> bool:
    return matrix.n_leading_columns * matrix.n_columns <= _MAX_DIRECT_ENTRIES


class ConjugateGradientSolver:
    """The Newton steps of one fit, on the columns in the (n_columns,) mask `subset`.

    If a step does not converge, as on nearly collinear columns, the Hessian is factorised
    instead. That factorisation then preconditions the later steps.
    """

    def __init__(self, loss: LogisticLoss, subset: Array, step_tolerance: float) -> None:
        self._loss = loss
        self._subset = subset
        self._step_tolerance = step_tolerance
        self._shape = (loss.n_logits, len(subset))
        # Residuals are measured as if the columns were standardised.
        self._scale = subset / np.sqrt(loss.column_scales)
        self._factorization: Preconditioner | None = None

    def solve(self, curvature: Array, negative_gradient: Array) -> Array:
        """Return the step for one fit of a `LossEvaluation`, as (n_logits, n_columns)."""
        loss = self._loss
        variances = compute_class_variances(loss, curvature)
        refine_step = partial(self._refine_step, curvature, negative_gradient)
        n_block_entries = (loss.n_logits + 1) * loss.matrix.n_gram_entries
        if not has_small_hessian(loss.matrix) or n_block_entries > _MAX_PRECONDITIONER_ENTRIES:
            preconditioner = self._factorization or make_sparse_preconditioner(
                loss, self._fast_matrix, variances, self._subset
            )
            step, has_converged = refine_step(preconditioner, self._fast_matrix)
            if has_converged or n_block_entries > _MAX_FALLBACK_ENTRIES:
                return step
        self._factorization = make_block_preconditioner(loss.matrix, variances, self._indexer)
        step, _ = refine_step(self._factorization, loss.matrix)
        return step

    @cached_property
    def _indexer(self) -> SubsetIndexer:
        loss = self._loss
        n_blocks = 1 if loss.n_logits == 1 else loss.n_logits + 1
        diagonal = loss.l2_penalty + loss.damping
        return SubsetIndexer(loss.matrix, np.tile(self._subset, (n_blocks, 1)), diagonal[None])

    @property
    def _fast_matrix(self) -> MatrixOperator:
        """Large products are bound by memory bandwidth. Only the gradient needs float64."""
        matrix = self._loss.matrix
        is_large = matrix.dense_columns.size >= _MIN_FLOAT32_ENTRIES
        if is_large and matrix.has_exact_gram and self._factorization is None:
            return matrix.float32
        return matrix

    def _refine_step(
        self,
        curvature: Array,
        negative_gradient: Array,
        preconditioner: Preconditioner,
        matrix: MatrixOperator,
    ) -> tuple[Array, bool]:
        """Return the step, and whether it reached its tolerance."""
        loss = self._loss
        scale = self._scale
        inverse_scale = np.sqrt(loss.column_scales) * self._subset

        def apply_hessian(vector: Array) -> Array:
            direction = vector.reshape(self._shape) * scale
            return np.ravel(loss.compute_hessian_product(curvature, direction, matrix) * scale)

        def apply_preconditioner(vector: Array) -> Array:
            residual = vector.reshape(self._shape) * inverse_scale
            if loss.n_logits == 1:
                return np.ravel(preconditioner(residual[:, None]) * inverse_scale)
            class_residuals = np.vstack([-residual.sum(axis=0), residual])
            class_steps = preconditioner(class_residuals[:, None])
            return np.ravel((class_steps[1:] - class_steps[0]) * inverse_scale)

        rhs = np.ravel(negative_gradient * scale)
        system_shape = (rhs.size, rhs.size)
        solve = partial(
            cg,
            LinearOperator(system_shape, apply_hessian, dtype=float),
            rhs,
            maxiter=_MAX_ITERATIONS,
            M=LinearOperator(system_shape, apply_preconditioner, dtype=float),
        )
        gradient_size = np.linalg.norm(rhs) / loss.total_weight
        solution, status = solve(rtol=np.clip(gradient_size, _MIN_TOLERANCE, _MAX_TOLERANCE))
        logit_changes = np.abs(solution).reshape(self._shape) * scale * loss.matrix.max_abs
        if status == 0 and logit_changes.max() < self._step_tolerance:
            solution, status = solve(solution, rtol=_LAST_STEP_TOLERANCE)
        return solution.reshape(self._shape) * scale, status == 0
