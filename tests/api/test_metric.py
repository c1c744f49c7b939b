"""The scalar API: `ll`, `get_w`, `information_deficit` and the two IMV functions."""

import math
import tracemalloc
from unittest.mock import Mock

import numpy as np
import pytest
import reference
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from reference import COINS_P, COINS_Y, FOUR_IMV, FOUR_P, FOUR_Y

from imvpy import (
    BelowChanceLikelihoodWarning,
    InputError,
    get_w,
    imv_from_likelihoods,
    information_deficit,
    ll,
    vanilla_imv,
)
from imvpy._core.entropy import compute_coin_weights

# Dense near both ends of [0.5, 1], where the entropy inverse is ill-conditioned.
LIKELIHOODS = np.concatenate(
    [0.5 + np.logspace(-16, -0.31, 60), 1 - np.logspace(-16, -0.31, 60), [0.5, 1]]
)


def test_coin_example_matches_published_values():
    likelihoods = [ll(COINS_Y, 0.55), ll(COINS_Y, COINS_P)]
    assert likelihoods == approx([0.5310206485, 0.6349655951], abs=1e-10)
    assert [get_w(a) for a in likelihoods] == approx([0.6717192861, 0.8310706687], abs=1e-10)
    actual = [
        vanilla_imv(0.55, COINS_P, COINS_Y),
        vanilla_imv(*likelihoods),
        imv_from_likelihoods(*likelihoods),
    ]
    assert actual == approx([0.2372291313] * 3, abs=1e-10)


def test_vanilla_imv_matches_expected_values_on_small_inputs():
    assert vanilla_imv(0.5, FOUR_P, FOUR_Y) == approx(FOUR_IMV, abs=1e-6)
    assert vanilla_imv(0.6, 0.9, [1, 1, 1]) == approx(0.234423, abs=1e-6)
    assert vanilla_imv(0.5, FOUR_P, [0, 0, 1, 1]) == 0


def test_solvers_match_fifty_digit_reference():
    expected = [reference.compute_precise_weight(a) for a in LIKELIHOODS]
    assert [get_w(a) for a in LIKELIHOODS] == approx(expected, abs=1e-14)
    assert compute_coin_weights(np.log(2 * LIKELIHOODS)) == approx(expected, abs=1e-14)
    for guess in (0.5, 0.7, 0.999):
        actual = [get_w(a, guess, method="lbfgsb") for a in LIKELIHOODS]
        assert actual == approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    ("method", "function_name"), [("brentq", "brentq"), ("lbfgsb", "minimize")]
)
def test_method_calls_its_scipy_solver(monkeypatch, method, function_name):
    solver = Mock(wraps=getattr(scipy.optimize, function_name))
    monkeypatch.setattr(scipy.optimize, function_name, solver)
    assert vanilla_imv(0.55, COINS_P, COINS_Y, method=method) == approx(0.2372291313, abs=1e-8)
    scipy_methods = [call.kwargs.get("method", "L-BFGS-B") for call in solver.call_args_list]
    assert scipy_methods == ["L-BFGS-B"] * 2


def test_information_deficit_is_negative_below_chance():
    assert information_deficit(0.25) == approx(-math.log(2))


def test_weight_is_one_half_within_chance_tolerance():
    assert get_w(0.5 * math.exp(-0.499)) == 0.5


def test_likelihood_beyond_chance_tolerance_warns_caller_and_returns_nan():
    with pytest.warns(BelowChanceLikelihoodWarning, match="0.501 nats") as caught:
        assert math.isnan(get_w(0.5 * math.exp(-0.501)))
    assert caught[0].filename == __file__
    with pytest.warns(BelowChanceLikelihoodWarning):
        assert math.isnan(get_w(0.49, chance_tolerance_nats=0))
    with pytest.warns(BelowChanceLikelihoodWarning, match="enhanced"):
        assert math.isnan(vanilla_imv(0.5, [0.0, 0.0], [1, 0]))


def test_get_w_clips_weight_to_bounds():
    assert [get_w(a, bounds=[(0.6, 0.9)]) for a in (0.45, 0.501, 0.99)] == [0.6, 0.6, 0.9]


@pytest.mark.parametrize("epsilon", [0.1, 1e-9, 1e-20, 1e-300])
@pytest.mark.parametrize("n_rows", [2, 10_002])
def test_clipped_likelihood_does_not_underflow(epsilon, n_rows):
    y = np.arange(n_rows) % 2
    assert ll(y, 1 - y, epsilon) == approx(epsilon, rel=1e-11, abs=0)
    assert ll(y, y, epsilon) == approx(1 - epsilon, abs=1e-14)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: get_w(0.6, bounds=[(0.4, 0.9)]), "bounds"),
        (lambda: get_w(0.6, bounds=(0.5, 0.9)), "bounds"),
        (lambda: get_w(0.6, method="newton"), "'brentq', 'lbfgsb'"),
        (lambda: get_w(0.6, chance_tolerance_nats=-1), "0 or more"),
        (lambda: get_w(1.2), "1.2 is not a likelihood"),
        (lambda: get_w("0.6"), "single number"),
        (lambda: information_deficit(math.nan), "nan"),
        (lambda: ll([1], 0.5, epsilon=0), "epsilon"),
        (lambda: vanilla_imv([0.5, 0.5], FOUR_P), "pass outcomes"),
        (lambda: imv_from_likelihoods(0.6, -0.4), "likelihood_enhanced"),
    ],
)
def test_invalid_argument_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()


@given(st.lists(st.tuples(st.booleans(), st.floats(0, 1)), min_size=1, max_size=80))
def test_likelihood_matches_its_definition_and_is_symmetric(rows):
    y, p = np.array(rows).T
    expected = math.exp(reference.compute_log_likelihoods(y, p).mean())
    assert ll(y, p) == approx(expected, rel=1e-12)
    assert ll(1 - y, 1 - p) == approx(expected, rel=1e-6)


@pytest.mark.parametrize("n_rows", [4095, 4097, 131_073, 700_001])
def test_imv_is_independent_of_block_and_thread_count(n_rows, monkeypatch):
    y, baseline, enhanced = reference.make_binary_data(n_rows)
    actual = vanilla_imv(baseline, enhanced, y)
    assert actual == approx(reference.compute_imv(y, baseline, enhanced), abs=1e-12)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert vanilla_imv(baseline, enhanced, y) == actual


def test_peak_memory_is_under_16_mb_for_ten_million_rows():
    y = np.tile([1, 0], 5_000_000)
    p = np.tile([0.7, 0.3], 5_000_000)
    # Trigger the lazy imports before measuring.
    vanilla_imv(0.5, p[:9], y[:9])
    tracemalloc.start()
    actual = vanilla_imv(np.broadcast_to(0.5, p.shape), p, y)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert actual == approx(2 * reference.compute_precise_weight(0.7) - 1, abs=1e-12)
    assert peak_bytes < 16e6
