"""Shapley values and their intervals on counts equal those on the expanded rows."""

import numpy as np
import pytest
from expanded_counts import expand_rows, make_count_table
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from imvpy import attribute, cross_compare
from imvpy._models.frequencies import CountedRows

SCALED_LOGISTIC = make_pipeline(StandardScaler(), LogisticRegression(alpha=20))


def assert_equals_expanded(model, table, features, design, budget=None, tolerance=1e-6):
    columns = [*features, "y", *design.values()]
    options = design | {"frequency_weight": table["count"], "cv": 3}
    rows, cv = expand_rows(table, cross_compare({"model": "x"}, table[columns], "y", **options))
    actual = attribute(model, table[columns], "y", budget=budget, **options)
    expected = attribute(
        model, rows[columns], "y", budget=budget, cv=cv, frequency_weight=1, **design
    )
    assert_allclose(
        actual.table.select_dtypes("number"), expected.table.select_dtypes("number"), atol=tolerance
    )
    return actual


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("design", [{}, {"sample_weight": "weight"}, {"groups": "cluster"}])
@pytest.mark.parametrize(
    "model", ["ns(x, df=2) + z", SCALED_LOGISTIC, DecisionTreeClassifier(min_samples_leaf=150)]
)
def test_exact_values_equal_expanded_rows(model, design, n_classes):
    table = make_count_table(n_classes, n_rows=200)
    assert_equals_expanded(model, table.assign(cluster=table.index // 2), ["x", "z"], design)


def test_sampled_values_equal_expanded_rows():
    table = make_count_table(n_rows=900)
    noise_columns = [f"noise_{index}" for index in range(6)]
    table[noise_columns] = np.random.default_rng(1).normal(size=(len(table), 6))
    features = ["x", "z", *noise_columns]
    design = {"sample_weight": "weight"}
    # The Gaussian process's optimiser amplifies rounding error, to about the sampling error.
    result = assert_equals_expanded(SCALED_LOGISTIC, table, features, design, 80, tolerance=1e-4)
    assert result.method != "exact"


@pytest.mark.parametrize(("max_observations", "stride"), [(100, 1), (9, 2), (4, 5)])
def test_surrogate_subsample_equals_slice_of_expanded_rows(max_observations, stride):
    indices = np.array([7, 2, 5, 0])
    counts = np.array([1, 11, 1, 4])
    sample = CountedRows(indices, counts).select_evenly(max_observations)
    assert sample.repeat_indices().tolist() == indices.repeat(counts)[::stride].tolist()


def test_interval_width_scales_with_total_count():
    table = make_count_table()
    errors = [
        attribute(
            SCALED_LOGISTIC, table[["x", "z", "y"]], "y", frequency_weight=table["count"] * factor
        ).table["std_error"]
        for factor in (10**4, 10**6)
    ]
    assert_allclose(errors[0], 10 * errors[1], rtol=0.02)
