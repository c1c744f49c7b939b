"""The mixed-model fitter against dense linear algebra."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.optimize import root
from scipy.special import expit

from imvpy._models.mixed import block_diagonal, hessian, laplace, structure
from imvpy._models.mixed.fitting import fit_mixed_model
from imvpy._models.mixed.fixed_columns import FoldColumns
from imvpy._models.mixed.laplace import FixedDesign, LaplaceObjective
from imvpy._models.mixed.structure import EffectStructure, RandomDesign

N_ROWS = 60
# Each term's number of groups, number of columns, and whether its groups are consecutive rows.
# Consecutive groups are nested in one another or overlap in short chains.
TERMS = st.tuples(st.sampled_from([2, 4, 6, 10, 20]), st.integers(1, 3), st.booleans())


def make_problem(terms, seed):
    rng = np.random.default_rng(seed)
    designs = []
    for n_groups, n_columns, is_consecutive in terms:
        group_index = np.arange(N_ROWS) * n_groups // N_ROWS
        if not is_consecutive:
            rng.shuffle(group_index)
        designs.append(RandomDesign(group_index, rng.normal(size=(N_ROWS, n_columns))))
    fixed = FixedDesign(
        columns=FoldColumns(rng.normal(size=(N_ROWS, 2))),
        y=rng.integers(2, size=N_ROWS),
        weights=rng.uniform(0.5, 3, N_ROWS),
        offset=rng.normal(size=N_ROWS),
    )
    return fixed, designs


def compute_dense_laplace(fixed, designs, coef, cholesky_factors):
    """Return the Laplace approximation to the negative log-likelihood, from its definition."""
    blocks = []
    for design, factor in zip(designs, cholesky_factors, strict=True):
        indicators = np.eye(design.n_groups)[design.group_index]
        blocks += [indicators * column[:, None] for column in (design.columns @ factor).T]
    A = np.hstack(blocks)
    fixed_logits = fixed.offset + fixed.columns.X @ coef

    def compute_derivatives(effects):
        p = expit(fixed_logits + A @ effects)
        gradient = A.T @ (fixed.weights * (p - fixed.y)) + effects
        return gradient, A.T * (fixed.weights * p * (1 - p)) @ A + np.eye(len(effects))

    mode = root(compute_derivatives, np.zeros(A.shape[1]), jac=True, tol=1e-13).x
    logits = fixed_logits + A @ mode
    loss = fixed.weights @ (np.logaddexp(0, logits) - fixed.y * logits) + mode @ mode / 2
    return loss + np.linalg.slogdet(compute_derivatives(mode)[1]).logabsdet / 2


@pytest.mark.parametrize("is_large", [False, True])
@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(TERMS, min_size=1, max_size=3), st.integers(0, 1000))
def test_objective_and_gradient_match_dense_reference(is_large, terms, seed):
    fixed, designs = make_problem(terms, seed)
    # These thresholds select the algorithms for small problems, or those for large ones.
    with (
        patch.object(block_diagonal, "_MIN_LAPACK_SIZE", 0 if is_large else 1000),
        patch.object(hessian, "_CHUNK_COLUMNS", 5 if is_large else 10**9),
        patch.object(laplace, "_MIN_REUSED_ENTRIES", 0 if is_large else 10**9),
        patch.object(structure, "_MAX_SPARSE_DENSITY", 1 if is_large else 0),
    ):
        effect_structure = EffectStructure(designs)
        objective = LaplaceObjective(fixed, effect_structure)
        initial = objective.make_initial_parameters()
        objective.evaluate_parameters(initial)
        parameters, direction = np.random.default_rng(seed).normal(0, 0.5, (2, len(initial)))
        value, gradient = objective.evaluate_parameters(parameters)

    def compute_expected(distance):
        coef, factor = objective.split_parameters(parameters + distance * direction)
        masks = [effect_structure.column_terms == index for index in range(len(designs))]
        return compute_dense_laplace(
            fixed, designs, coef, [factor[mask][:, mask] for mask in masks]
        )

    assert value == approx(compute_expected(0), abs=1e-7)
    expected_slope = (compute_expected(1e-4) - compute_expected(-1e-4)) / 2e-4
    assert gradient @ direction == approx(expected_slope, abs=1e-3)


def test_offset_in_the_span_of_fixed_columns_only_shifts_coefficients():
    fixed, designs = make_problem([(10, 2, True), (4, 1, False)], seed=0)
    shift = np.array([1.5, -2.0])
    actual = fit_mixed_model(fixed._replace(offset=fixed.columns.X @ shift), designs)
    expected = fit_mixed_model(fixed._replace(offset=None), designs)
    assert actual.converged
    assert actual.coef + shift == approx(expected.coef, abs=1e-4)
