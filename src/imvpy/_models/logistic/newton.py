"""Newton's method for a batch of logistic regressions, each on a subset of one matrix's columns.

The steps are named after those of scikit-learn's `NewtonSolver`. A step's length is the largest
change in log-odds that any one of its coefficients causes.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from imvpy._models.logistic.conjugate_gradient import ConjugateGradientSolver, has_small_hessian
from imvpy._models.logistic.linear_solvers import SchurSolver, SubsetIndexer
from imvpy._models.logistic.loss import (
    ROW_TOLERANCE_FACTOR,
    LogisticLoss,
    LossEvaluation,
    measure_steps,
)
from imvpy._models.matrix.linear_operator import MatrixOperator
from imvpy._types import Array

_MAX_ITERATIONS = 300
# Per unit of weight: the increase in the loss that the line search accepts as rounding error.
_LOSS_TOLERANCE = 1e-12
# Per unit of weight. Under separation, steps stay long while the Newton decrement falls below this.
_MIN_DECREMENT = 1e-12
# In log-odds: a larger change, with no decrease in the loss, shows a diverging coefficient.
_MIN_DIVERGENT_CHANGE = 0.1
# Lengthens the step at which separation is detected.
_SEPARATION_STEP_FACTOR = 8
# A step repeats the previous one if they differ by less than this fraction of its length.
_REPEATED_STEP_TOLERANCE = 0.05
# One coefficient's change is steady if it differs from the previous one by less than this fraction.
_STEADY_CHANGE_TOLERANCE = 0.25
# Per unit of weight: a repeated step is extrapolated only if its decrement is below this.
_MAX_EXTRAPOLATED_DECREMENT = 0.01
# A column is reported as separated if its change exceeds this fraction of the largest slope's.
_MIN_SEPARATED_FRACTION = 0.25
# Beyond these sizes, forming a Hessian costs more than conjugate gradients do.
_MAX_DIRECT_LOGITS = 15
_MAX_DIRECT_UNKNOWNS = 1500


class LogisticFits(NamedTuple):
    """The solutions for some subsets of columns."""

    # (n_fits, n_logits, n_columns)
    coef: Array
    # (n_fits, n_columns) marks the coefficients that have no finite optimum.
    separated_columns: Array


class _Iterate(NamedTuple):
    """The points that the line search accepted, for the fits with indices `fits`."""

    fits: Array
    coef: Array
    evaluation: LossEvaluation


class _NewtonSystem(NamedTuple):
    """The right-hand sides and packed Hessians. Conjugate gradients need no Hessians."""

    negative_gradient: Array
    hessians: Array | None


class _NewtonStep(NamedTuple):
    """The Newton steps from an iterate."""

    # (n_fits, n_logits, n_columns) the change in each coefficient, and in log-odds at most.
    direction: Array
    logit_changes: Array
    # (n_fits,) the largest of `logit_changes`.
    length: Array
    # (n_fits,) the squared Newton decrement, as a multiple of `_MIN_DECREMENT`.
    relative_decrement: Array


def uses_direct_solver(loss: LogisticLoss) -> bool:
    """Return whether Newton steps are solved from explicit Hessians."""
    if not (loss.matrix.has_exact_gram and has_small_hessian(loss.matrix)):
        return False
    n_unknowns = loss.n_logits * loss.matrix.n_leading_columns
    return loss.n_logits <= _MAX_DIRECT_LOGITS and n_unknowns <= _MAX_DIRECT_UNKNOWNS


def _mark_separated_columns(logit_changes: Array) -> Array:
    """Mark the columns that dominate an (n_logits, n_columns) step. Column 0 is the intercept."""
    largest_slope_change = logit_changes[:, 1:].max(initial=0)
    return np.asarray(logit_changes.max(axis=0) > _MIN_SEPARATED_FRACTION * largest_slope_change)


class NewtonSolver:
    """Minimises `loss` on each subset of `indexer`, until a step is shorter than `tolerance`.

    `initial_coef` has shape (n_fits, n_logits, n_columns), and is final for the fits in the
    (n_fits,) mask `converged`. Hessians are computed from `hessian_matrix`, which may be float32.
    """

    def __init__(
        self,
        loss: LogisticLoss,
        indexer: SubsetIndexer,
        hessian_matrix: MatrixOperator,
        initial_coef: Array,
        converged: Array,
        tolerance: float,
    ) -> None:
        self._loss = loss
        self._indexer = indexer
        self._hessian_matrix = hessian_matrix
        self._tolerance = tolerance
        self._active_fits = np.flatnonzero(~converged)
        # Active fits start at zero, with `initial_coef` as the first step, so that the line search
        # can shrink a poor initial value.
        self._coef = initial_coef * converged[:, None, None]
        self._steps = initial_coef
        self._loss_values = np.full(len(initial_coef), loss.compute_loss_at_zero())
        self._separated_columns = np.zeros_like(indexer.subsets)
        self._buffers = loss.allocate_buffers(len(self._active_fits))

    @cached_property
    def _iterative_solvers(self) -> list[ConjugateGradientSolver]:
        subsets = self._indexer.subsets
        return [ConjugateGradientSolver(self._loss, subset, self._tolerance) for subset in subsets]

    def solve(self) -> LogisticFits:
        for _ in range(_MAX_ITERATIONS):
            if not len(self._active_fits):
                break
            iterate, rejected_fits = self._line_search()
            if not len(iterate.fits):
                continue
            step = self._inner_solve(iterate, self._update_gradient_hessian(iterate))
            is_finished = self._check_convergence(iterate, step)
            self._extrapolate_repeated_steps(iterate, step)
            self._steps[iterate.fits] = step.direction
            self._active_fits = np.concatenate([rejected_fits, iterate.fits[~is_finished]])
        # A fit that reaches the iteration limit is reported as separated.
        for fit in self._active_fits:
            logit_changes = np.abs(self._steps[fit]) * self._loss.matrix.max_abs
            self._separated_columns[fit] = _mark_separated_columns(logit_changes)
        return LogisticFits(self._coef, self._separated_columns)

    def _line_search(self) -> tuple[_Iterate, Array]:
        """Try each active fit's step, and halve it for the next iteration if the loss increases.

        Return the accepted points, and the indices of the fits whose steps were rejected.
        """
        fits = self._active_fits
        coef = self._coef[fits] + self._steps[fits]
        evaluation = self._loss.evaluate(coef, self._buffers)
        max_loss = self._loss_values[fits] + _LOSS_TOLERANCE * self._loss.total_weight
        is_accepted = evaluation.loss <= max_loss
        rejected_fits = fits[~is_accepted]
        if len(rejected_fits):
            self._steps[rejected_fits] /= 2
            fits = fits[is_accepted]
            coef = coef[is_accepted]
            evaluation = evaluation.take_fits(is_accepted)
        self._loss_values[fits] = evaluation.loss
        return _Iterate(fits, coef, evaluation), rejected_fits

    def _update_gradient_hessian(self, iterate: _Iterate) -> _NewtonSystem:
        """Form the Newton systems. The gradient shares the line search's pass over the rows."""
        evaluation = iterate.evaluation
        hessians = None
        if uses_direct_solver(self._loss):
            hessians = self._loss.compute_hessians(evaluation.curvature, self._hessian_matrix)
        return _NewtonSystem(evaluation.negative_gradient, hessians)

    def _inner_solve(self, iterate: _Iterate, system: _NewtonSystem) -> _NewtonStep:
        """Solve the Newton systems, and measure the resulting steps."""
        loss = self._loss
        if system.hessians is None:
            direction = np.empty_like(system.negative_gradient)
            for index, fit in enumerate(iterate.fits):
                direction[index] = self._iterative_solvers[fit].solve(
                    iterate.evaluation.curvature[index], system.negative_gradient[index]
                )
        else:
            solver = SchurSolver(self._indexer, system.hessians, iterate.fits)
            direction = solver.solve(system.negative_gradient)
        logit_changes = np.abs(direction) * loss.matrix.max_abs
        decrement = (direction * system.negative_gradient).sum(axis=(1, 2))
        relative_decrement = decrement / (_MIN_DECREMENT * loss.total_weight)
        length = logit_changes.max(axis=(1, 2))
        return _NewtonStep(direction, logit_changes, length, relative_decrement)

    def _check_convergence(self, iterate: _Iterate, step: _NewtonStep) -> Array:
        """Store the coefficients, and return the mask of the iterate's fits that are finished.

        A fit is finished if its step is short or cannot decrease the loss. That last step is taken
        without a line search.
        """
        is_converged = self._mark_short_steps(step)
        is_finished: Array = is_converged | (step.relative_decrement < 1)
        self._coef[iterate.fits] = iterate.coef + step.direction * is_finished[:, None, None]
        for index in np.flatnonzero(is_finished & ~is_converged):
            fit = iterate.fits[index]
            if self._separated_columns[fit].any():
                continue
            # A long step along collinear columns changes no row's log-odds, and is not separation.
            row_changes = self._loss.matrix.matvec(step.direction[index])
            if np.abs(row_changes).max() > _MIN_DIVERGENT_CHANGE:
                self._separated_columns[fit] = _mark_separated_columns(step.logit_changes[index])
                # Continue until the separated rows' probabilities are beyond the scoring clip.
                is_finished[index] = False
                step.direction[index] *= _SEPARATION_STEP_FACTOR
        return is_finished

    def _mark_short_steps(self, step: _NewtonStep) -> Array:
        """Mark the steps that change little, through any one coefficient and in any one row."""
        is_short: Array = step.length < self._tolerance
        # That measure is too cautious for sparse columns, so measure the rows where it fails.
        is_uncertain = is_short & (measure_steps(step.logit_changes).max(axis=1) >= self._tolerance)
        for index in np.flatnonzero(is_uncertain):
            row_changes = self._loss.matrix.matvec(step.direction[index])
            is_short[index] = np.abs(row_changes).max() < ROW_TOLERANCE_FACTOR * self._tolerance
        return is_short

    def _extrapolate_repeated_steps(self, iterate: _Iterate, step: _NewtonStep) -> None:
        """Lengthen, in place, the steps of unpenalised fits that are diverging.

        Under separation each step repeats the previous one, and its decrement is 1/e times as large.
        So log(relative_decrement) further steps would reach `_MIN_DECREMENT`.
        """
        if self._loss.l2_penalty.any():
            return
        difference = np.abs(step.direction - self._steps[iterate.fits]) * self._loss.matrix.max_abs
        is_repeated = difference.max(axis=(1, 2)) < _REPEATED_STEP_TOLERANCE * step.length
        is_repeated &= step.relative_decrement > 1
        is_repeated &= step.relative_decrement * _MIN_DECREMENT < _MAX_EXTRAPOLATED_DECREMENT
        if is_repeated.any():
            n_skipped_steps = np.log(step.relative_decrement[is_repeated, None, None])
            changes = step.logit_changes[is_repeated]
            # A centred column diverges together with a small, equally steady change in the intercept.
            is_steady = difference[is_repeated] < _STEADY_CHANGE_TOLERANCE * changes
            is_diverging = (changes > _MIN_DIVERGENT_CHANGE) | is_steady
            step.direction[is_repeated] *= 1 + n_skipped_steps * is_diverging
