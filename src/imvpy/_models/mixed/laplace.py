"""The Laplace approximation to a mixed model's negative log-likelihood, and its exact gradient.

As in lme4, the logits are offset + X coef + Z L u. The effects u are standard normal, and L is a
Cholesky factor of their covariance. The objective is the penalised loss at its mode in u, plus half
the log-determinant of its Hessian there.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from imvpy._models.matrix.coded_columns import CodedColumns
from imvpy._models.matrix.indicators import make_csc_matrix
from imvpy._models.mixed.fixed_columns import FoldColumns
from imvpy._models.mixed.hessian import EffectHessian
from imvpy._models.mixed.structure import EffectStructure
from imvpy._types import Array

# In logits. From a larger value, a scoring step can overshoot to the saddle point at zero.
_INITIAL_STD = 0.5
_MAX_NEWTON_STEPS = 200
_MAX_STEP_HALVINGS = 60
# The mode is reached when a step changes no logit by this much. The remaining error is its square.
_MODE_TOLERANCE = 1e-5
# A step that changes no logit by this much always lowers the loss, so it needs no line search.
_SAFE_STEP_SIZE = 0.1
# With this many entries in its Schur complement, a factorisation costs many steps, so it is reused
# while each step is at most this fraction of the last.
_MIN_REUSED_ENTRIES = 10_000
_MAX_REUSE_STEP_RATIO = 0.8
# Relative to the Gram matrices that are subtracted. It keeps their difference positive definite.
_GRAM_ROUNDING_ERROR = 1e-12


class FixedDesign(NamedTuple):
    """The training rows, apart from their random terms."""

    # There may be none. The dense ones have full rank, but the indicators may be collinear.
    columns: FoldColumns
    # (n_rows,) zeros and ones.
    y: Array
    # (n_rows,) the positive multipliers of the rows' log-likelihoods.
    weights: Array | None = None
    # (n_rows,) a known part of each logit.
    offset: Array | None = None


class _Iterate(NamedTuple):
    """The penalised loss at some effects, with its derivatives in the (n_rows,) logits."""

    effects: Array
    logits: Array
    loss: float
    residuals: Array
    curvatures: Array


class LaplaceObjective:
    """A function of the coefficients of any indicators, those of X, and the free entries of L.

    Its attributes describe the last evaluation, whose mode initialises the next one.
    """

    def __init__(self, fixed: FixedDesign, structure: EffectStructure) -> None:
        self._fixed_columns = fixed.columns
        self._signs = 1 - 2.0 * fixed.y
        self._weights = 1.0 if fixed.weights is None else fixed.weights
        self._signed_weights = self._signs * self._weights
        self._offset = 0.0 if fixed.offset is None else fixed.offset
        self._structure = structure
        self._n_fixed = self._fixed_columns.n_columns
        self._is_free = np.tril(structure.column_terms[:, None] == structure.column_terms)
        self._reuses_hessian = structure.schur_layout.n_entries >= _MIN_REUSED_ENTRIES
        self._hessian: EffectHessian | None = None
        self._parameters = np.empty(0)
        self._evaluation: tuple[float, Array] = np.inf, np.empty(0)
        self.effects = np.zeros(structure.n_effects)
        self.has_reached_mode = False

    def make_initial_parameters(self) -> Array:
        """Return zero coefficients, and independent effects that share each term's initial variance."""
        terms = self._structure.column_terms
        cholesky_factor = np.diag(_INITIAL_STD / np.sqrt(np.bincount(terms)[terms]))
        return np.append(np.zeros(self._n_fixed), cholesky_factor[self._is_free])

    def split_parameters(self, parameters: Array) -> tuple[Array, Array]:
        """Return the (n_fixed,) coefficients, and L as (n_columns, n_columns)."""
        cholesky_factor = np.zeros(self._is_free.shape)
        cholesky_factor[self._is_free] = parameters[self._n_fixed :]
        return parameters[: self._n_fixed], cholesky_factor

    def evaluate_parameters(self, parameters: Array) -> tuple[float, Array]:
        """Return the objective and its gradient. It is infinite if the Hessian cannot be factorised."""
        if np.array_equal(parameters, self._parameters):
            return self._evaluation
        coef, cholesky_factor = self.split_parameters(parameters)
        self._loadings = cholesky_factor.T @ self._structure.columns
        self._parameters = parameters.copy()
        fixed_logits = self._offset + self._fixed_columns.matvec(coef)
        try:
            self._evaluation = self._evaluate_at_mode(fixed_logits)
        except np.linalg.LinAlgError:
            # Weights times variances near 1e16 leave no precision. The optimiser rejects this point.
            self._evaluation = np.inf, np.zeros(len(parameters))
            self.has_reached_mode = False
        return self._evaluation

    def _make_iterate(self, effects: Array, logits: Array) -> _Iterate:
        margins = self._signs * logits
        odds = np.exp(-np.abs(margins))
        row_losses = np.log1p(odds) + np.maximum(margins, 0)
        loss = float((self._weights * row_losses).sum() + effects @ effects / 2)
        larger_probabilities = 1 / (1 + odds)
        # Each observed outcome's complement has this probability, which keeps its precision near 0.
        error_probabilities = larger_probabilities * np.maximum(odds, margins > 0)
        residuals = self._signed_weights * error_probabilities
        curvatures = self._weights * odds * larger_probabilities**2
        return _Iterate(effects, logits, loss, residuals, curvatures)

    def _take_step(self, start: _Iterate, step: Array, logit_step: Array, size: float) -> _Iterate:
        """Halve `step`, whose largest change in a logit is `size`, until it lowers the loss."""
        for n_halvings in range(_MAX_STEP_HALVINGS):
            scale = 0.5**n_halvings
            end = self._make_iterate(
                start.effects + scale * step, start.logits + scale * logit_step
            )
            if end.loss <= start.loss or scale * size < _SAFE_STEP_SIZE:
                break
        return end

    def _compute_effect_gradient(self, iterate: _Iterate) -> Array:
        gradient = self._structure.sum_by_effect(self._loadings, iterate.residuals)
        return np.asarray(gradient + iterate.effects)

    def _find_mode(self, fixed_logits: Array) -> tuple[_Iterate, EffectHessian, Array]:
        """Run Newton's method. Return the mode, and the last step's Hessian and change in logits."""
        structure = self._structure
        logits = fixed_logits + structure.compute_logits(self._loadings, self.effects)
        iterate = self._make_iterate(self.effects, logits)
        hessian = self._hessian
        is_reused = self._reuses_hessian
        previous_size = np.inf
        for _ in range(_MAX_NEWTON_STEPS):
            if hessian is None or not is_reused:
                hessian = EffectHessian(structure, self._loadings, iterate.curvatures)
            step = -hessian.solve_system(self._compute_effect_gradient(iterate))
            logit_step = structure.compute_logits(self._loadings, step)
            size = np.abs(logit_step).max()
            iterate = self._take_step(iterate, step, logit_step, size)
            self.has_reached_mode = bool(size < _MODE_TOLERANCE and not is_reused)
            if self.has_reached_mode:
                break
            is_contracting = _MODE_TOLERANCE <= size <= _MAX_REUSE_STEP_RATIO * previous_size
            is_reused = self._reuses_hessian and is_contracting
            previous_size = size
        assert hessian is not None
        return iterate, hessian, logit_step

    def _evaluate_at_mode(self, fixed_logits: Array) -> tuple[float, Array]:
        structure = self._structure
        mode, hessian, logit_step = self._find_mode(fixed_logits)
        self.effects = mode.effects
        self._curvatures = mode.curvatures
        self._hessian = hessian

        solved_loadings = hessian.solve_loadings()
        leverages = mode.curvatures * (solved_loadings * self._loadings).sum(axis=0)
        # The derivatives of half the log-determinant in the logits.
        determinant_slopes = -0.5 * leverages * np.tanh(mode.logits / 2)
        # The last term moves the determinant from the start of the last step to its end.
        value = mode.loss + hessian.log_determinant / 2 + determinant_slopes @ logit_step

        # The mode depends on the parameters, which the adjoint method accounts for in one solve.
        logit_gradient = mode.residuals + determinant_slopes
        effect_gradient = structure.sum_by_effect(self._loadings, logit_gradient) + mode.effects
        adjoint = hessian.solve_system(effect_gradient)
        logit_gradient -= mode.curvatures * structure.compute_logits(self._loadings, adjoint)
        loading_gradient = mode.curvatures * solved_loadings
        loading_gradient += logit_gradient * mode.effects[structure.effect_index]
        loading_gradient -= mode.residuals * adjoint[structure.effect_index]
        factor_gradient = structure.columns @ loading_gradient.T
        fixed_gradient = self._fixed_columns.rmatvec(logit_gradient)
        return float(value), np.append(fixed_gradient, factor_gradient[self._is_free])

    def estimate_information(self) -> Array:
        """Approximate the objective's Hessian at the last evaluation, by Gauss-Newton."""
        structure = self._structure
        X, indicators = self._fixed_columns
        hessian = self._hessian
        if hessian is None or indicators is not None:
            # The last Hessian is from just before the mode, which a difference of Gram matrices magnifies.
            hessian = EffectHessian(structure, self._loadings, self._curvatures)
        rows, columns = np.nonzero(self._is_free)
        factor_jacobian = structure.columns[rows] * self.effects[structure.effect_index[columns]]
        # (n_parameters, n_rows) derivatives of the logits. An entry of L has about twice its
        # Gauss-Newton curvature, as in the average information algorithm.
        jacobian = np.vstack([X.T, np.sqrt(2) * factor_jacobian])
        # Regress each derivative on the effects. A sum of squared residuals stays positive definite
        # with large weights, where a difference of Gram matrices would not.
        effects = np.empty((len(jacobian), structure.n_effects))
        for row, row_effects in zip(jacobian, effects, strict=True):
            products = structure.sum_by_effect(self._loadings, self._curvatures * row)
            row_effects[:] = hessian.solve_system(products)
            row -= structure.compute_logits(self._loadings, row_effects)
        weighted_residuals = jacobian * self._curvatures
        information: Array = weighted_residuals @ jacobian.T + effects @ effects.T
        if indicators is not None:
            cross_block = indicators.rmatvec(weighted_residuals)
            indicator_block = self._estimate_indicator_information(indicators, hessian)
            information = np.block([[indicator_block, cross_block.T], [cross_block, information]])
            rounding_error = _GRAM_ROUNDING_ERROR * self._curvatures.sum()
            information[np.diag_indices_from(information)] += rounding_error
        # The Gauss-Newton curvature in L vanishes at a zero variance, though the true one does not.
        factor_indices = np.arange(self._n_fixed, len(information))
        information[factor_indices, factor_indices] += 1
        return information

    def _estimate_indicator_information(
        self, indicators: CodedColumns, hessian: EffectHessian
    ) -> Array:
        """Return the indicators' block as a difference of Gram matrices, since residuals are dense."""
        structure = self._structure
        entries, codings = indicators.entries, indicators.codings
        weighted = csr_array(entries * self._curvatures[:, None])
        design = make_csc_matrix(
            list(structure.effect_index), list(self._loadings), structure.n_effects
        )
        # (n_codings, n_effects)
        products = csr_array((design @ weighted).T)
        information: Array = (entries.T @ weighted).toarray()
        for row, (start, stop) in zip(information, pairwise(products.indptr), strict=True):
            vector = np.bincount(
                products.indices[start:stop], products.data[start:stop], structure.n_effects
            )
            row -= products @ hessian.solve_system(vector.astype(np.float64, copy=False))
        return np.asarray(codings.T @ information @ codings)
