"""Models on counts equal those on the expanded rows, and on imputations those on each copy."""

import re

import numpy as np
import pandas as pd
import pytest
from expanded_counts import expand_rows, make_count_table
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer, StandardScaler

from imvpy import InputError, ItemResponse, cross_compare
from imvpy._models import frequencies
from imvpy._models.builtin import BuiltinModel
from imvpy._models.formula.weighted_transforms import compute_quantiles

DESIGNS = [{}, {"sample_weight": "weight"}, {"sample_weight": "weight", "groups": "site"}]


def assert_equals_expanded(models, table, columns, tolerance=1e-6, **options):
    columns = [*columns, "y", *(options[key] for key in options.keys() & DESIGNS[-1].keys())]
    actual = cross_compare(
        models, table[columns], "y", frequency_weight=table["count"], cv=3, **options
    )
    rows, cv = expand_rows(table, actual)
    expected = cross_compare(models, rows[columns], "y", frequency_weight=1, cv=cv, **options)
    predictions = actual.predictions.iloc[rows["part"]]
    assert_allclose(predictions, expected.predictions.sort_index(), rtol=0, atol=tolerance)
    numbers = ["imv", "ci_low", "ci_high", "n"]
    assert_allclose(actual.table[numbers], expected.table[numbers], rtol=0, atol=tolerance)
    return actual, expected


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("design", DESIGNS)
def test_estimators_equal_expanded_rows(design, n_classes):
    models = {
        "plain": LogisticRegression(alpha=20),
        "lasso": LogisticRegression(alpha=5, l1_ratio=1),
        "saga": LogisticRegression(solver="saga", tol=0.01),
        "balanced": LogisticRegression(class_weight="balanced"),
        "scaled": make_pipeline(StandardScaler(), LogisticRegression(alpha=20)),
        "quantile": make_pipeline(QuantileTransformer(n_quantiles=9), LogisticRegression()),
        "search": GridSearchCV(LogisticRegression(), {"alpha": [1, 99]}, cv=2),
        "forest": RandomForestClassifier(5, min_samples_leaf=30),
    }
    if not design:
        models["neighbours"] = KNeighborsClassifier(60)
    assert_equals_expanded(models, make_count_table(n_classes), ["x", "z"], **design)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("design", DESIGNS)
def test_imputed_and_unseen_values_equal_expanded_rows(design, n_classes):
    table = make_count_table(n_classes, n_rows=200)
    table["level"] = table["level"].mask(table["site"] == 3, "e").mask(table.index % 11 == 0)
    table["x"] = table["x"].mask(table.index % 7 == 0)
    models = {
        "formula": "x * level + z",
        "spline": "bs(x, df=4)",
        "logistic": BuiltinModel("logistic", ["x", "z", "level"]),
    }
    actual, _ = assert_equals_expanded(
        models, table, ["x", "z", "level"], missing="impute", **design
    )
    n_incomplete = table["count"][table["x"].isna()].sum()
    assert f"missing values in {n_incomplete} observations" in str(actual)


@pytest.mark.parametrize("kind", ["forest", "boosting"])
def test_builtin_trees_equal_expanded_rows(kind):
    models = {kind: BuiltinModel(kind, ["x", "level"])}
    assert_equals_expanded(models, make_count_table(), ["x", "level"], sample_weight="weight")


@pytest.mark.parametrize(
    "formula",
    [
        "bs(x, df=6) + ns(z, df=3)",
        "bs(x, 3, degree=1, lower_bound=-1, upper_bound=1, extrapolation='clip')",
        "cr(x, df=4) + cc(z, df=3)",
        "0 + cr(x, df=3, constraints='center')",
        "0 + poly(x, 3)",
        "center(x):z + I(scale(x) > 1) + I(standardize(z) > 1)",
        "I(center(x)**2) + np.abs(scale(z, center=False) - 1)",
        "I(x > x.median()) + I(z > np.percentile(z, 70)) + I(x > np.mean(x) + x.std())",
        "cr(x, knots=x.quantile([0.35, 0.65]), lower_bound=x.quantile(0.05))",
        "C(level, contr.treatment('b')) + np.log(z / z.max()) + level.isin(['a']):x",
    ],
)
def test_formula_transforms_equal_expanded_rows(formula):
    assert_equals_expanded({"model": formula}, make_count_table(n_rows=200), ["x", "z", "level"])


@pytest.mark.parametrize(
    "term",
    ["x.rank()", "lag(x)", "I(x / np.log(z).size)", "I(x > x[x > 0].mean())", "np.cumsum(x)"],
)
def test_unweighted_row_dependence_is_refused(term):
    with pytest.raises(InputError, match=r"does not account for their counts.*column of the table"):
        cross_compare({"model": term}, make_count_table(), "y", frequency_weight="count")


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.lists(st.tuples(st.integers(-5, 5), st.integers(1, 9)), min_size=1, max_size=9),
    st.floats(0, 1),
)
def test_weighted_quantile_equals_numpy_on_repeated_values(pairs, probability):
    values, counts = np.array(pairs).T
    expected = np.quantile(values.repeat(counts), probability)
    assert_allclose(compute_quantiles(values, probability, counts), expected, atol=1e-12)


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("formula", ["x + (1 | site)", "x + (x | site) + (1 | level)"])
def test_mixed_model_equals_expanded_rows(formula, design):
    columns = ["x", "level"] if "groups" in design else ["x", "level", "site"]
    # The tolerance is that of the optimiser.
    assert_equals_expanded({"mixed": formula}, make_count_table(), columns, 1e-4, **design)


def test_trials_equal_expanded_rows():
    table = make_count_table()
    table["y"] = np.random.default_rng(1).binomial(table["count"], 0.4)
    models = {"spline": "ns(x, df=3)", "forest": RandomForestClassifier(5, max_depth=2)}
    actual = cross_compare(models, table[["x", "y", "count"]], "y", trials="count")
    rows, cv = expand_rows(table, actual)
    expected = cross_compare(models, rows[["x", "y"]], "y", cv=cv, frequency_weight=1)
    numbers = ["imv", "ci_low", "ci_high"]
    assert_allclose(actual.table[numbers], expected.table[numbers], atol=1e-6)


def test_billion_observations_recover_cell_probabilities():
    table = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1]})
    counts = np.array([4, 1, 2, 3]) * 10**8
    models = {
        "formula": "I(x > x.mean())",
        "builtin": BuiltinModel("logistic", ["x"]),
        "plain": LogisticRegression(),
        "scaled": make_pipeline(StandardScaler(), LogisticRegression()),
    }
    predictions = cross_compare(models, table, "y", frequency_weight=counts).predictions
    expected = np.where(predictions.index < 2, 0.2, 0.6)
    assert np.abs(predictions.to_numpy() - expected[:, None]).max() < 1e-3


@pytest.mark.parametrize("model", [KNeighborsClassifier(99), BuiltinModel("boosting", ["x"])])
def test_repetition_limit_gives_working_advice(model, monkeypatch):
    table = make_count_table()
    counts = table["count"] * 10**6
    with pytest.raises(InputError, match="past the limit of 10,000,000"):
        cross_compare({"model": model}, table[["x", "y"]], "y", frequency_weight=counts)
    monkeypatch.setattr(frequencies, "MAX_REPEATED_OBSERVATIONS", 2000)
    with pytest.raises(InputError) as error:
        cross_compare({"model": model}, table[["x", "y"]], "y", frequency_weight=counts)
    fraction = float(re.search(r"binomial\(counts, (.*?)\)", str(error.value))[1])
    counts = np.random.default_rng(0).binomial(counts, fraction)
    result = cross_compare({"model": model}, table[["x", "y"]], "y", frequency_weight=counts, cv=2)
    assert result.table["n"].item() == counts.sum()


def make_imputed_copies():
    table = make_count_table(n_rows=240).drop(columns=["count", "site"])
    rng = np.random.default_rng(2)
    table["period"] = rng.integers(40, size=len(table))
    table["z"] = table["z"].mask(table.index < 7)
    is_imputed = table.index % 3 == 0
    return [
        table.assign(x=table["x"].mask(is_imputed, rng.normal(copy, size=len(table))), copy=copy)
        for copy in (1, 2, 3)
    ]


@pytest.mark.parametrize("time", [None, "period"])
def test_each_imputed_copy_equals_that_copy_alone(time, tmp_path):
    copies = make_imputed_copies()
    models = {
        "spline": "ns(x, df=3) + z + I(x > x.median()) + level",
        "logistic": BuiltinModel("logistic", ["x", "z", "level"]),
    }
    options = {"sample_weight": "weight", "missing": "impute", "time": time, "cache": tmp_path}
    stacked = pd.concat(copies, keys=[1, 2, 3])
    for _ in range(2):
        result = cross_compare(models, stacked, "y", imputations="copy", **options)
        assert "missing values in 7 rows" in str(result)
        for label, copy in enumerate(copies, 1):
            expected = cross_compare(models, copy, "y", **options).predictions
            assert_allclose(result.predictions.loc[label], expected, atol=1e-9)


def test_cache_distinguishes_counts_from_sampling_weights(tmp_path):
    table = make_count_table()
    models = {"forest": RandomForestClassifier(5, min_samples_leaf=9)}
    arguments = (models, table[["x", "y", "site"]], "y")
    cross_compare(*arguments, groups="site", sample_weight=table["count"], cache=tmp_path)
    options = {"groups": "site", "frequency_weight": table["count"]}
    actual = cross_compare(*arguments, **options, cache=tmp_path)
    assert_allclose(actual.predictions, cross_compare(*arguments, **options).predictions)


def test_item_response_model_equals_expanded_rows():
    table = make_count_table(n_rows=200).rename(columns={"site": "person", "level": "item"})
    assert_equals_expanded(
        {"rasch": ItemResponse("Rasch", person="person")}, table, ["person", "item"]
    )
