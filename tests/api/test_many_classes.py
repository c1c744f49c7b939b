"""With many classes, entries are split into a dense and a sparse part. No result may depend on it."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from imvpy import Accumulator, InputError, compare
from imvpy._core import log_likelihood
from imvpy._inference import moment_sums

N_ROWS = 900
N_CLASSES = 110
RNG = np.random.default_rng(0)
Y = np.arange(N_ROWS) % N_CLASSES
WEIGHTS = RNG.lognormal(0, 1, N_ROWS) * (RNG.random(N_ROWS) > 0.05)
DESIGNS = {
    "prevalence": {"baseline": "prevalence"},
    "reversed": {"baseline": "b"},
    "uniform": {"baseline": "uniform"},
    "weights": {"sample_weight": WEIGHTS * 1e60},
    "weighted_prevalence": {"sample_weight": WEIGHTS, "baseline": "prevalence"},
    "frequencies": {"frequency_weight": RNG.integers(1, 4, N_ROWS)},
    "groups": {"groups": RNG.integers(40, size=N_ROWS)},
    "strata": {"strata": RNG.integers(3, size=N_ROWS)},
    "subgroups": {"by": np.arange(N_ROWS) // N_CLASSES % 2},
    "large_epsilon": {"epsilon": 1e-3},
}


def simulate_logits(scale, seed=0):
    """Return two models' float32 logits. From a scale of 3, some probabilities are clipped."""
    logits = np.random.default_rng(seed).normal(0, scale, (2, N_ROWS, N_CLASSES))
    logits[:, np.arange(N_ROWS), Y] += scale * np.array([[2], [3]])
    return dict(zip("ab", logits.astype(np.float32), strict=True))


def convert_models(models, function):
    return {name: function(values) for name, values in models.items()}


def compare_without_split(models, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log_likelihood, "_MIN_SPLIT_CLASSES", np.inf)
        return compare(Y, models, **options)


def assert_same_results(actual, expected, rtol):
    for name in ("table", "overall"):
        tables = getattr(actual, name), getattr(expected, name)
        pd.testing.assert_frame_equal(*tables, rtol=rtol, atol=rtol / 1000)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scale", [1, 6])
@pytest.mark.parametrize("design", DESIGNS)
def test_split_matches_general_kernel(design, scale):
    models = simulate_logits(scale)
    doubles = convert_models(models, np.float64)
    options = {"baseline": "a"} | DESIGNS[design]
    expected = compare_without_split(doubles, logits=True, **options)
    probabilities = convert_models(doubles, lambda values: softmax(values, axis=1))
    for inputs, logits, rtol in [
        (doubles, True, 1e-6),
        (probabilities, False, 1e-6),
        (models, True, 1e-4),
    ]:
        actual = compare(Y, inputs, logits=logits, **options)
        assert_same_results(actual, expected, rtol)
        assert actual.notes == expected.notes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shift", [0, -50, 200])
def test_float32_log_losses_match_definition(shift):
    models = convert_models(simulate_logits(3, seed=1), lambda values: values + np.float32(shift))
    models["b"][:, 0] = np.where(Y == 0, models["b"][:, 0], -np.inf)
    table = compare(Y, models, baseline="a", logits=True).table
    probabilities = softmax(np.float64(models["b"]), axis=1).clip(1e-9, 1 - 1e-9)
    likelihoods = np.where(Y[:, None] == np.arange(N_CLASSES), probabilities, 1 - probabilities)
    np.testing.assert_allclose(table["log_loss"], -np.log(likelihoods).mean(0), rtol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_nearly_equal_float32_models_keep_their_interval():
    models = simulate_logits(1)
    models["b"] = models["a"].astype(np.float16)
    expected = compare_without_split(convert_models(models, np.float64), baseline="a", logits=True)
    actual = compare(Y, models, baseline="a", logits=True)
    for name in ("table", "overall"):
        limits = [getattr(result, name)[["ci_low", "ci_high"]] for result in (actual, expected)]
        widths = limits[1]["ci_high"] - limits[1]["ci_low"]
        assert ((limits[0] - limits[1]).abs().max(axis=1) < 0.01 * widths).all()


@pytest.mark.filterwarnings("ignore")
def test_second_pass_is_independent_of_retained_scores(monkeypatch):
    models = simulate_logits(2)
    expected = compare(Y, models, logits=True)
    monkeypatch.setattr(moment_sums, "_MAX_RETAINED_BYTES", 0)
    actual = compare(Y, models, logits=True)
    assert_same_results(actual, expected, 1e-6)
    pd.testing.assert_frame_equal(actual.ranking(), expected.ranking(), rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_result_does_not_retain_scores():
    models = convert_models(simulate_logits(1), np.float64)
    compare(Y, models, logits=True)
    tracemalloc.start()
    result = compare(Y, models, logits=True)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # The result has one copy of the predictions.
    assert retained_bytes < 1.6 * sum(values.nbytes for values in models.values())
    assert result.overall["ci_low"].notna().all()


@pytest.mark.filterwarnings("ignore")
def test_batches_and_named_columns_match_one_call():
    models = simulate_logits(2)
    expected = compare(Y, models, baseline="a", logits=True)
    accumulator = Accumulator(baseline="a", logits=True, classes=range(N_CLASSES))
    for rows in np.array_split(np.arange(N_ROWS), 4):
        accumulator.update(Y[rows], convert_models(models, lambda values, rows=rows: values[rows]))
    assert_same_results(accumulator.result(), expected, 1e-5)

    labels = np.array([f"class {index:03}" for index in range(N_CLASSES)])
    frames = convert_models(
        models, lambda values: pd.DataFrame(values, columns=labels).iloc[:, ::-1]
    )
    actual = compare(labels[Y], frames, baseline="a", logits=True)
    np.testing.assert_allclose(actual.table["imv"], expected.table["imv"], atol=1e-8)


@pytest.mark.parametrize(
    ("columns", "value", "message"),
    [(3, np.nan, "missing"), (3, np.inf, "finite"), (slice(None), -np.inf, "finite")],
)
def test_invalid_logits_name_their_row(columns, value, message):
    models = simulate_logits(1)
    models["b"][700, columns] = value
    with pytest.raises(InputError, match=f"(?s)700.*{message}"):
        compare(Y, models, logits=True)


@pytest.mark.filterwarnings("ignore")
def test_pairs_of_classes_with_tiny_probabilities_keep_their_odds():
    models = simulate_logits(1)
    models["b"][:, 2] += 150
    actual, expected = (
        compare(Y, inputs, baseline="a", logits=True, contrast="pairwise").table["imv"][0]
        for inputs in (models, convert_models(simulate_logits(1), np.float64))
    )
    assert actual == pytest.approx(expected, rel=1e-9)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scale", [0, 1e-4, 1e-3, 0.03, 0.3])
@pytest.mark.parametrize("design", ["prevalence", "groups", "subgroups"])
def test_nearly_uniform_float32_model_matches_float64(scale, design):
    # The classes are balanced, so the model is close to the prevalence.
    n_rows = 8 * N_CLASSES
    logits = simulate_logits(1)["a"][::-1][:n_rows] * np.float32(scale)
    options = {
        name: value[:n_rows] for name, value in DESIGNS[design].items() if name != "baseline"
    }
    actual, expected = (
        compare(Y[:n_rows], {"m": values}, logits=True, **options)
        for values in (logits, np.float64(logits))
    )
    for name in ("table", "overall"):
        p_values = [getattr(result, name)["p_value"] for result in (actual, expected)]
        np.testing.assert_allclose(*p_values, atol=0.01)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_classes", [3, 7, 30, 100, 300])
def test_uniform_model_on_balanced_classes_is_not_significant(n_classes, dtype):
    y = np.arange(10 * n_classes) % n_classes
    overall = compare(y, {"m": np.zeros((len(y), n_classes), dtype)}, logits=True).overall
    assert overall["imv"].item() == pytest.approx(0, abs=1e-13)
    assert overall["p_value"].item() == 1
