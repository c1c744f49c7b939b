"""Confidence intervals for Shapley values."""

import numpy as np
import pytest
import reference
from pytest import approx
from sample_data import GROUPS, N_ROWS, ROWS
from scipy import stats
from sklearn.naive_bayes import GaussianNB
from support import index_by_feature, make_converged_logistic

from imvpy import attribute


@pytest.mark.parametrize("test_groups", [None, GROUPS], ids=["rows", "groups"])
def test_holdout_shapley_interval_matches_delta_method(test_groups):
    X, y = reference.make_feature_data(2 * N_ROWS, 2)
    test = ROWS
    train = ROWS + N_ROWS
    probabilities = {}
    for columns in ([0], [1], [0, 1]):
        model = GaussianNB().fit(X[train][:, columns], y[train])
        probabilities[frozenset(columns)] = model.predict_proba(X[test][:, columns])[:, 1]

    def compute_weighted_shapley(weights):
        def compute_value(subset):
            if not subset:
                return 0
            prevalence = np.average(y[test], weights=weights)
            return reference.compute_imv(y[test], prevalence, probabilities[subset], weights)

        return reference.compute_shapley(compute_value, 2)

    std_errors, dof = reference.estimate_standard_error(
        compute_weighted_shapley, N_ROWS, groups=test_groups
    )
    groups = None if test_groups is None else np.append(test_groups, train)
    result = attribute(GaussianNB(), X, y, cv=[(train, test)], groups=groups, confidence_level=0.9)
    table = index_by_feature(result)
    # The wider side also allows for the curvature of the baseline's inverse entropy.
    half_widths = np.minimum(table["ci_high"] - table["imv"], table["imv"] - table["ci_low"])
    assert half_widths.tolist() == approx(stats.t.ppf(0.95, dof) * std_errors, rel=0.05)


def test_shapley_interval_from_sampled_subsets_approximates_exact_interval(monkeypatch):
    X, y = reference.make_feature_data(500, 9)

    def compute_half_widths(**options):
        table = index_by_feature(attribute(make_converged_logistic(), X, y, **options))
        return (table["ci_high"] - table["imv"]).to_numpy()

    expected = compute_half_widths()
    assert compute_half_widths(budget=200) == approx(expected, rel=0.15)
    monkeypatch.setattr("imvpy._api.attribute._MAX_INFLUENCE_SUBSETS", 256)
    assert compute_half_widths(budget="exact") == approx(expected, rel=0.15)
