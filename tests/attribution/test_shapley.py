"""Exact and sampled Shapley values."""

from functools import partial

import numpy as np
import pandas as pd
import reference
from pytest import approx
from sklearn.model_selection import KFold
from sklearn.naive_bayes import GaussianNB
from support import index_by_feature, make_scaled_logistic

from imvpy import attribute
from imvpy._attribution.shapley import make_shapley_operator
from imvpy._attribution.subset_sampling import SubsetSample, make_regression_operator


def test_exact_values_equal_mean_contribution_over_permutations():
    X, y = reference.make_feature_data(300, 4)
    splits = list(KFold(3, shuffle=True, random_state=0).split(X))
    compute_value = partial(reference.compute_subset_imv, GaussianNB, X, y, splits)
    result = attribute(GaussianNB(), X, y, cv=splits)
    table = index_by_feature(result)
    assert table["imv"].tolist() == approx(reference.compute_shapley(compute_value, 4), abs=1e-12)
    assert table["alone"].tolist() == approx([compute_value([j]) for j in range(4)])
    features = set(range(4))
    drop_one = [compute_value(features) - compute_value(features - {j}) for j in range(4)]
    assert table["drop_one"].tolist() == approx(drop_one)
    assert table["imv"].sum() == approx(result.total, abs=1e-12)
    assert (result.method, result.n_subsets, table["std_error"].max()) == ("exact", 16, 0)
    assert result.table["imv"].is_monotonic_decreasing


def test_regression_operator_on_all_pairs_equals_exact_operator():
    for n_features in (5, 6):
        sample = SubsetSample.draw_pairs(n_features, 2**n_features, 0)
        subset_indices = sample.get_subsets() @ (1 << np.arange(n_features))
        expected = make_shapley_operator(n_features)[:, subset_indices]
        assert make_regression_operator(sample.halves) == approx(expected, abs=1e-12)


def test_sampled_values_are_accurate_with_calibrated_standard_errors():
    X, y = reference.make_feature_data(400, 11)
    run_attribute = partial(attribute, make_scaled_logistic(), X, y, cv=KFold(3))
    exact = index_by_feature(run_attribute(budget="exact"))
    results = [run_attribute(budget=128, random_state=seed) for seed in range(6)]
    tables = [index_by_feature(result) for result in results]
    errors = np.array([table["imv"] - exact["imv"] for table in tables])
    std_errors = np.array([table["std_error"] for table in tables])
    assert np.linalg.norm(errors, axis=1).mean() < 0.01 * np.linalg.norm(exact["imv"])
    assert 0.6 < np.linalg.norm(std_errors) / np.linalg.norm(errors) < 1.7
    assert results[0].method == "sampled"
    assert tables[0]["imv"].sum() == approx(results[0].total, abs=1e-12)
    columns = ["alone", "drop_one"]
    pd.testing.assert_frame_equal(tables[0][columns], exact[columns], atol=1e-6)
