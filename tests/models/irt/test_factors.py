"""Item-response models with correlated dimensions."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.optimize import minimize
from scipy.special import expit, softmax
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from imvpy import InputError, ItemResponse, compare_items


def make_factors(n_dimensions, n_items):
    return {
        f"f{index}": range(index * n_items, (index + 1) * n_items) for index in range(n_dimensions)
    }


def simulate_responses(loadings, n_persons, n_items, thresholds=(0,), seed=0):
    """Return a long table. The correlation of two dimensions is the product of their `loadings`."""
    rng = np.random.default_rng(seed)
    loadings = np.array(loadings)
    abilities = rng.normal(size=(n_persons, len(loadings))) * np.sqrt(1 - loadings**2)
    abilities += rng.normal(size=(n_persons, 1)) * loadings
    logits = 1.5 * abilities.repeat(n_items, axis=1)
    logits += rng.normal(0, 0.5, logits.shape[1])
    wide = np.digitize(logits + rng.logistic(size=logits.shape), thresholds)
    persons, items = np.indices(wide.shape).reshape(2, -1)
    return pd.DataFrame({"id": persons, "item": items, "resp": wide.ravel()})


LONG = simulate_responses([0.9, 0.7], 500, 4)
FACTORS = make_factors(2, 4)


def test_two_dimensions_match_maximum_likelihood_by_product_quadrature():
    wide = LONG["resp"].to_numpy().reshape(-1, 8)
    patterns, pattern_indices, counts = np.unique(
        wide, axis=0, return_inverse=True, return_counts=True
    )
    first, second = np.reshape(np.meshgrid(*[np.linspace(-5, 5, 21)] * 2), (2, -1))
    weights = softmax(-(first**2 + second**2) / 2)

    def compute_joint(parameters):
        """Return the (n_patterns, n_nodes) joint probabilities and the (n_nodes, 8) curves."""
        correlation = parameters[-1]
        abilities = np.c_[first, correlation * first + np.sqrt(1 - correlation**2) * second]
        curves = expit(abilities.repeat(4, axis=1) * parameters[:8] + parameters[8:16])
        log_likelihood = patterns @ np.log(curves).T + (1 - patterns) @ np.log1p(-curves).T
        return np.exp(log_likelihood) * weights, curves

    mode = minimize(
        lambda parameters: -counts @ np.log(compute_joint(parameters)[0].sum(axis=1)),
        np.repeat([1.5, 0, 0.5], [8, 8, 1]),
        bounds=[(-3, 3)] * 16 + [(-0.9, 0.9)],
    ).x
    model = ItemResponse(factors=FACTORS, prior=None).fit(LONG, LONG["resp"])
    assert model.correlations_.loc["f0", "f1"] == approx(mode[-1], abs=0.01)
    assert model.items_["slope"].to_numpy() == approx(mode[:8], abs=0.02)
    joint, curves = compute_joint(mode)
    expected = (joint @ curves / joint.sum(axis=1, keepdims=True))[pattern_indices]
    assert model.predict_proba(LONG)[:, 1] == approx(expected.ravel(), abs=0.003)


@pytest.mark.parametrize(
    ("model", "n_dimensions", "thresholds"),
    [("2PL", 6, [0]), ("Rasch", 3, [0]), ("graded", 12, [-1, 1]), ("partial_credit", 3, [-1, 1])],
)
def test_simulated_correlations_are_recovered(model, n_dimensions, thresholds):
    loadings = np.linspace(-0.6, 0.9, n_dimensions)
    table = simulate_responses(loadings, 3000, 5, thresholds)
    factors = make_factors(n_dimensions, 5)
    fitted = ItemResponse(model, factors=factors).fit(table, table["resp"])
    expected = np.outer(loadings, loadings) + np.diag(1 - loadings**2)
    assert fitted.correlations_.to_numpy() == approx(expected, abs=0.09)
    assert fitted.correlations_.index.tolist() == fitted.abilities_.columns.tolist() == [*factors]
    assert fitted.items_["factor"].tolist() == np.repeat([*factors], 5).tolist()


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from(["Rasch", "graded", "partial_credit"]))
def test_fit_is_invariant_to_order_of_rows_and_dimensions(seed, model):
    table = simulate_responses([0.8, 0.6, -0.5], 150, 4, [-1, 1], seed)
    table = table.sample(frac=0.8, random_state=seed).sort_index()
    factors = make_factors(3, 4)
    expected = ItemResponse(model, factors=factors).fit(table, table["resp"]).predict_proba(table)
    shuffled = table.sample(frac=1, random_state=seed)
    estimator = ItemResponse(model, factors=dict(reversed(factors.items())))
    assert estimator.fit(shuffled, shuffled["resp"]).predict_proba(table) == approx(
        expected, abs=1e-8
    )


def test_unanswered_dimension_is_predicted_from_correlated_dimension():
    train = LONG[(LONG["id"] >= 50) | (LONG["item"] < 4)]
    model = ItemResponse(factors=FACTORS).fit(train, train["resp"])
    first, second = model.abilities_.loc[:49].to_numpy().T
    assert second == approx(model.correlations_.loc["f0", "f1"] * first, abs=1e-3)


def test_new_person_and_item_get_marginal_probabilities():
    model = ItemResponse(factors=FACTORS).fit(LONG, LONG["resp"])
    with pytest.warns(UserWarning, match="unseen in training, in 2 rows"):
        actual = model.predict_proba(pd.DataFrame({"id": [-1, 0], "item": [6, -1]}))[:, 1]
    expected = [LONG.loc[LONG["item"] == 6, "resp"].mean(), LONG["resp"].mean()]
    assert actual == approx(expected, abs=0.01)


def test_integer_weights_match_duplicated_persons():
    weights = 1 + LONG["id"] % 2
    duplicated = pd.concat([LONG, LONG[weights == 2].assign(id=lambda table: -table["id"])])
    estimator = ItemResponse(factors=FACTORS, prior=None)
    expected = estimator.fit(duplicated, duplicated["resp"]).predict_proba(LONG)
    assert estimator.fit(LONG, LONG["resp"], weights).predict_proba(LONG) == approx(
        expected, abs=1e-3
    )


def test_compare_items_matches_scikit_learn_cross_validation():
    folds = PredefinedSplit((LONG["id"] + LONG["item"]) % 3)
    estimator = ItemResponse(factors=FACTORS)
    expected = cross_val_predict(estimator, LONG, LONG["resp"], cv=folds, method="predict_proba")
    actual = compare_items(LONG, {"model": estimator}, cv=folds).predictions["model"]
    assert actual.to_numpy() == approx(expected[:, 1], abs=1e-8)


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ({"a": range(4), "b": [4, 5, 6]}, "no dimension has 7"),
        ({"a": range(5), "b": range(4, 8)}, "the item 4 is already in 'a'"),
        ({"a": range(4), "b": range(4, 9)}, "there is no item 8"),
        ({"a": range(7), "b": [7]}, "needs at least 2"),
        ({"a": "0123"}, "expected a list of items"),
        ({"a": iter(range(8))}, "expected a list of items"),
        (2, "expected a mapping"),
        ({}, "expected a mapping"),
        (make_factors(13, 2), "past the limit of 12"),
    ],
)
def test_invalid_factors_raise_input_error(factors, message):
    with pytest.raises(InputError, match=message):
        ItemResponse(factors=factors).fit(LONG, LONG["resp"])
    with pytest.raises(InputError, match=message):
        compare_items(LONG, {"model": ItemResponse(factors=factors)})
