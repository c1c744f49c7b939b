"""Approximate inverses of a logistic regression's Hessian, for conjugate gradients.

Each ignores the coupling between classes, and maps arrays of shape (n_classes, 1, n_columns). With
two classes there is one logit, so `n_classes` is 1.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from imvpy._models.logistic.linear_solvers import SchurSolver, SubsetIndexer
from imvpy._models.logistic.loss import LogisticLoss
from imvpy._models.matrix.linear_operator import MatrixOperator
from imvpy._types import Array

type Preconditioner = Callable[[Array], Array]


def compute_class_variances(loss: LogisticLoss, curvature: Array) -> Array:
    """Return each row's weight in each class's block of the Hessian, as (n_classes, n_rows)."""
    if loss.n_logits == 1:
        return curvature[None]
    reference_probabilities = (1 - curvature.sum(axis=0)).clip(0)
    probabilities = np.vstack([reference_probabilities, curvature])
    variances: Array = probabilities * (1 - probabilities)
    if loss.weights is not None:
        variances *= loss.weights
    return variances


def make_block_preconditioner(
    matrix: MatrixOperator, variances: Array, indexer: SubsetIndexer
) -> Preconditioner:
    """Invert each class's whole block, in time that is cubic in the number of leading columns."""
    hessians = matrix.compute_weighted_gram(variances)[:, None]
    return SchurSolver(indexer, hessians, np.arange(len(variances)), invert=True).solve


def make_sparse_preconditioner(
    loss: LogisticLoss, matrix: MatrixOperator, variances: Array, subset: Array
) -> Preconditioner:
    """Invert only the diagonal (Jacobi), and the blocks of nested terms, in linear time.

    `matrix` is the loss's matrix, or a float32 copy.
    """
    diagonal = loss.l2_penalty + loss.damping
    inverse_diagonal = subset / (matrix.compute_gram_diagonal(variances) + diagonal)
    factorizations = []
    for gram in map(matrix.compute_nested_gram, variances):
        if gram is None:
            break
        columns, hessian = gram
        is_included = subset[columns]
        if not is_included.all():
            columns = columns[is_included]
            hessian = hessian[is_included][:, is_included]
        hessian = sparse.csc_array(hessian + sparse.diags_array(diagonal[columns]))
        # The matrix is positive definite and already ordered, so it needs no pivoting.
        factorizations.append((columns, splu(hessian, "NATURAL", diag_pivot_thresh=0)))

    def solve(residuals: Array) -> Array:
        steps: Array = residuals * inverse_diagonal[:, None]
        for index, (columns, factorization) in enumerate(factorizations):
            steps[index, 0, columns] = factorization.solve(residuals[index, 0, columns])
        return steps

    return solve
