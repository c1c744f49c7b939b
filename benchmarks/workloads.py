"""The timed calls. This file runs under both implementations, which share the name imvpy.

    python -m benchmarks.workloads NAME VARIANT...

Each `build_*` function makes its input, and returns a mapping from variant to call:

- "ours": the call under this implementation.
- "peer": the call under imvpy 1.2.0. It defaults to "ours", and is None if there is no equivalent.
- "floor": a lower bound on the cost, such as one pass over the input.

imvpy 1.2.0 runs on Python 3.14, so this file cannot use lazy imports.
"""

import json
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import imvpy
from benchmarks.timing import measure_call

MILLION = 1_000_000
DEFAULT_TOLERANCE = 1e-8
MAX_COMPARED_VALUES = 20_000
PAIRWISE_METHOD = "multinominal_imv_matrix"
ONE_VS_REST_METHOD = "one_vs_all_single_fold"


class Workload(NamedTuple):
    build: Callable
    # The largest accepted absolute difference from the peer's answer.
    tolerance: float


WORKLOADS = {}


def register_workload(name, build, *arguments, tolerance=DEFAULT_TOLERANCE, **options):
    WORKLOADS[name] = Workload(partial(build, *arguments, **options), tolerance)


def simulate_predictions(n_rows):
    """Return a baseline's probabilities, the true probabilities, and 0/1 outcomes."""
    rng = np.random.default_rng(n_rows)
    new = rng.uniform(0.02, 0.9, n_rows)
    old = 0.46 + 0.4 * (new - 0.46)
    y = (rng.random(n_rows) < new).astype(np.int64)
    return old, new, y


def simulate_class_predictions(n_rows, n_classes):
    """Return baseline and true probabilities, each (n_rows, n_classes), and class indices."""
    rng = np.random.default_rng(n_classes)
    new = rng.dirichlet(np.ones(n_classes), n_rows)
    y = (new.cumsum(axis=1)[:, :-1] < rng.random((n_rows, 1))).sum(axis=1)
    return 0.7 / n_classes + 0.3 * new, new, y


def simulate_features(n_rows, n_features):
    """Return a DataFrame of correlated features, and 0/1 outcomes from a logistic model."""
    rng = np.random.default_rng(n_features)
    values = rng.normal(size=(n_rows, n_features)) + 0.5 * rng.normal(size=(n_rows, 1))
    X = pd.DataFrame(values).add_prefix("x")
    logits = X.to_numpy() @ np.linspace(0.8, 0, n_features) / np.sqrt(n_features / 4) - 0.7
    return X, (rng.random(n_rows) < 1 / (1 + np.exp(-logits))).astype(int)


def make_polars_series(values):
    import polars

    return polars.Series(values)


def make_scaled_logistic():
    return make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000, random_state=42))


def make_small_forest():
    return RandomForestClassifier(10, min_samples_leaf=20, random_state=0)


def make_read_floor(*arrays):
    """Return a call that reads each array once."""
    return lambda: [np.asarray(array).max() for array in arrays]


def make_fit_floor(make_model, X, y, splits, subsets=(None,), predict_all_rows=False):
    """Return a call that only fits and predicts, for each split and each subset of columns."""

    def fit_and_predict():
        for columns in subsets:
            X_subset = X if columns is None else X[columns]
            for train, test in splits:
                model = make_model().fit(X_subset.iloc[train], y[train])
                if predict_all_rows:
                    model.predict_proba(X_subset)
                else:
                    model.predict_proba(X_subset.iloc[test])

    return fit_and_predict


def build_scalar(function_name, *arguments, **options):
    return {"ours": partial(getattr(imvpy, function_name), *arguments, **options)}


def build_vanilla_imv(n_rows, convert=np.asarray, dtype=np.float64, constant_baseline=False):
    old, new, y = simulate_predictions(n_rows)
    old = 0.46 if constant_baseline else convert(old.astype(dtype))
    new = convert(new.astype(dtype))
    y = convert(y)
    return {"ours": lambda: imvpy.vanilla_imv(old, new, y), "floor": make_read_floor(old, new, y)}


def build_likelihood(n_rows):
    _, new, y = simulate_predictions(n_rows)
    return {"ours": lambda: imvpy.ll(y, new), "floor": make_read_floor(new, y)}


def build_single_fold(
    method_name, n_rows, n_classes, labels=None, order="C", dtype=np.float64, has_peer=True
):
    """`labels` is None for integer classes, "text" or "category"."""
    old, new, y = simulate_class_predictions(n_rows, n_classes)
    old = np.asarray(old, dtype, order=order)
    new = np.asarray(new, dtype, order=order)
    if labels:
        y = np.array([f"class {index:04}" for index in range(n_classes)])[y]
    frame = pd.DataFrame({"y": y, "x": 0.0})
    if labels == "category":
        frame = frame.astype({"y": "category"})
    method = getattr(imvpy.MulticlassIMV(frame, "y", LogisticRegression), method_name)
    calls = {"ours": partial(method, frame, "y", old, new), "floor": make_read_floor(old, new)}
    if not has_peer:
        calls["peer"] = None
    return calls


def build_iris():
    X, y = load_iris(return_X_y=True, as_frame=True)
    data = X.assign(target=y)

    def run_both_methods():
        evaluator = imvpy.MulticlassIMV(
            data, "target", make_scaled_logistic, 5, list(X), 42, stratified=True
        )
        return np.append(evaluator.k_fold_one_vs_all()[1], evaluator.k_fold_imv_matrix()[1])

    splits = list(StratifiedKFold(5, shuffle=True, random_state=42).split(X, y))
    return {
        "ours": run_both_methods,
        "floor": make_fit_floor(make_scaled_logistic, X, y.to_numpy(), splits),
    }


def build_ablation(n_models, n_rows):
    old, new, y = simulate_predictions(n_rows)
    frames = {}
    columns = []
    for index in range(n_models):
        probabilities = old + (new - old) * index / n_models
        frame = pd.DataFrame({"True Label": y, "Positive Probability": probabilities})
        frames[f"model {index}"] = frame
        columns.extend(frame[name] for name in frame)
    return {
        "ours": lambda: imvpy.AblationIMV.calculate_imv_matrix(frames),
        "floor": make_read_floor(*columns),
    }


def build_matrix_average(n_matrices, n_models):
    values = np.random.default_rng(0).random((n_matrices, n_models, n_models))
    matrices = [pd.DataFrame(matrix) for matrix in values]
    return {
        "ours": lambda: imvpy.AblationIMV.average_imv_matrices(matrices),
        "floor": lambda: pd.DataFrame(np.mean([matrix.to_numpy() for matrix in matrices], axis=0)),
    }


def build_shapley(n_rows, n_features, make_model=LogisticRegression, n_peer_features=None):
    """With `n_peer_features`, the peer solves a smaller problem and answers are not compared."""

    def evaluate_subsets(feature_count):
        X, y = simulate_features(n_rows, feature_count)
        scores = imvpy.BinaryIMV(X.assign(y=y), "y", list(X), make_model).run_evaluation()
        if n_peer_features:
            return None
        return [mean for mean, _ in scores.values()]

    calls = {
        "ours": partial(evaluate_subsets, n_features),
        "peer": partial(evaluate_subsets, n_peer_features or n_features),
    }
    if make_model is not LogisticRegression:
        X, y = simulate_features(n_rows, n_features)
        subsets = [
            [name for index, name in enumerate(X) if bit_mask >> index & 1]
            for bit_mask in range(1, 2**n_features)
        ]
        splits = list(KFold(5, shuffle=True, random_state=42).split(X))
        calls["floor"] = make_fit_floor(make_model, X, y, splits, subsets)
    return calls


def build_comparison(n_rows, label_dtype=None, has_peer=False, **level_counts):
    """Each of `level_counts` is an option of `compare`, filled with integers up to that count."""
    old, new, y = simulate_predictions(n_rows)
    rng = np.random.default_rng(1)
    options = {name: rng.integers(1, count + 1, n_rows) for name, count in level_counts.items()}
    outcome = y
    if label_dtype:
        outcome = pd.Series(np.array(["no", "yes"])[y], dtype=label_dtype)

    def compare_models():
        result = imvpy.compare(outcome, {"old": old, "new": new}, baseline="old", **options)
        return result.table["imv"]

    calls = {
        "ours": compare_models,
        "peer": None,
        "floor": make_read_floor(old, new, y, *options.values()),
    }
    if has_peer:
        calls["peer"] = lambda: imvpy.vanilla_imv(old, new, y)
    return calls


def build_multiclass_comparison(n_rows, n_classes, contrast):
    _, new, y = simulate_class_predictions(n_rows, n_classes)
    return {
        "ours": lambda: imvpy.compare(y, {"new": new}, contrast=contrast).dropped,
        "peer": None,
        "floor": make_read_floor(new),
    }


def build_accumulator(n_rows, batch_size):
    old, new, y = simulate_predictions(n_rows)

    def accumulate_batches():
        accumulator = imvpy.Accumulator(baseline="old")
        for start in range(0, n_rows, batch_size):
            rows = slice(start, start + batch_size)
            accumulator.update(y[rows], {"old": old[rows], "new": new[rows]})
        return accumulator.result().dropped

    return {"ours": accumulate_batches, "peer": None, "floor": make_read_floor(old, new, y)}


def build_cross_validation(n_rows, model):
    X, y = simulate_features(n_rows, 10)
    splits = list(StratifiedKFold(5, shuffle=True, random_state=0).split(X, y))
    return {
        "ours": lambda: imvpy.cross_compare({"model": model}, X, y, verbose=False).dropped,
        "peer": None,
        # The refit variance needs each fit's predictions for its training rows too.
        "floor": make_fit_floor(partial(clone, model), X, y, splits, predict_all_rows=True),
    }


def build_scorer(n_rows):
    X, y = simulate_features(n_rows, 10)
    model = make_scaled_logistic().fit(X, y)
    return {
        "ours": lambda: imvpy.imv_scorer()(model, X, y),
        "peer": None,
        "floor": lambda: model.predict_proba(X),
    }


def build_plot(function_name, shape, save=False):
    from matplotlib import pyplot

    import imvpy.utils

    is_boxplot = function_name == "plot_ova_boxplot"
    values = np.random.default_rng(0).random(shape)
    values = list(values) if is_boxplot else pd.DataFrame(values)
    output_directory = tempfile.TemporaryDirectory()

    def plot_with_imvpy():
        figure, _ = getattr(imvpy.utils, function_name)(values)
        if save:
            imvpy.utils.save_figure(figure, f"{output_directory.name}/figure", dpi=300)
        else:
            figure.canvas.draw()
        pyplot.close(figure)

    def plot_with_matplotlib():
        figure, axis = pyplot.subplots(layout="constrained")
        if is_boxplot:
            axis.boxplot(np.array(values))
        else:
            figure.colorbar(axis.imshow(values))
            axis.set(xticks=range(shape[0]), yticks=range(shape[0]))
        if save:
            for suffix in ("png", "pdf", "svg"):
                figure.savefig(f"{output_directory.name}/floor.{suffix}", dpi=300)
        else:
            figure.canvas.draw()
        pyplot.close(figure)

    return {"ours": plot_with_imvpy, "floor": plot_with_matplotlib}


register_workload("get_w", build_scalar, "get_w", 0.63)
register_workload("get_w, lbfgsb", build_scalar, "get_w", 0.63, method="lbfgsb", tolerance=1e-6)
register_workload("information_deficit", build_scalar, "information_deficit", 0.63)
register_workload("imv_from_likelihoods", build_scalar, "imv_from_likelihoods", 0.53, 0.63)
register_workload("ll, 1,000 rows", build_likelihood, 1000)
register_workload("ll, 10 million rows", build_likelihood, 10 * MILLION)
register_workload("vanilla_imv, 50 rows", build_vanilla_imv, 50)
register_workload("vanilla_imv, 1,000 rows", build_vanilla_imv, 1000)
register_workload("vanilla_imv, 1,000 rows, pandas", build_vanilla_imv, 1000, pd.Series)
register_workload("vanilla_imv, 1 million rows", build_vanilla_imv, MILLION)
register_workload("vanilla_imv, 10 million rows", build_vanilla_imv, 10 * MILLION)
register_workload(
    "vanilla_imv, 1 million, constant baseline", build_vanilla_imv, MILLION, constant_baseline=True
)
register_workload(
    "vanilla_imv, 1 million, float32", build_vanilla_imv, MILLION, dtype=np.float32, tolerance=1e-6
)
register_workload("vanilla_imv, 1 million, pandas", build_vanilla_imv, MILLION, pd.Series)
register_workload("vanilla_imv, 1 million, Polars", build_vanilla_imv, MILLION, make_polars_series)
register_workload("vanilla_imv, 1 million, lists", build_vanilla_imv, MILLION, np.ndarray.tolist)
register_workload("pairwise, 150 x 3 classes", build_single_fold, PAIRWISE_METHOD, 150, 3)
register_workload("pairwise, 100,000 x 10", build_single_fold, PAIRWISE_METHOD, 100_000, 10)
register_workload("pairwise, 50,000 x 100", build_single_fold, PAIRWISE_METHOD, 50_000, 100)
register_workload(
    "pairwise, 100,000 x 10, text labels",
    build_single_fold,
    PAIRWISE_METHOD,
    100_000,
    10,
    labels="text",
)
register_workload(
    "pairwise, 100,000 x 10, column-major float32",
    build_single_fold,
    PAIRWISE_METHOD,
    100_000,
    10,
    order="F",
    dtype=np.float32,
    tolerance=1e-5,
)
register_workload(
    "pairwise, 50,000 x 1,000", build_single_fold, PAIRWISE_METHOD, 50_000, 1000, has_peer=False
)
register_workload("one-vs-rest, 150 x 3 classes", build_single_fold, ONE_VS_REST_METHOD, 150, 3)
register_workload("one-vs-rest, 50,000 x 100", build_single_fold, ONE_VS_REST_METHOD, 50_000, 100)
register_workload("one-vs-rest, 300,000 x 4", build_single_fold, ONE_VS_REST_METHOD, 300_000, 4)
register_workload(
    "one-vs-rest, 100,000 x 10, categorical",
    build_single_fold,
    ONE_VS_REST_METHOD,
    100_000,
    10,
    labels="category",
)
register_workload(
    "one-vs-rest, 50,000 x 100, column-major",
    build_single_fold,
    ONE_VS_REST_METHOD,
    50_000,
    100,
    order="F",
)
register_workload(
    "one-vs-rest, 20,000 x 1,000", build_single_fold, ONE_VS_REST_METHOD, 20_000, 1000
)
# The peer fits its null model, which equals the class frequencies only to its solver's tolerance.
register_workload("iris, both k-fold methods", build_iris, tolerance=1e-3)
register_workload("ablation, 3 models x 500 rows", build_ablation, 3, 500)
register_workload("ablation, 20 models x 1 million rows", build_ablation, 20, MILLION)
register_workload("average_imv_matrices, 5 of 6 x 6", build_matrix_average, 5, 6)
register_workload("BinaryIMV, logistic, 8 features x 1,000", build_shapley, 1000, 8, tolerance=1e-3)
register_workload(
    "BinaryIMV, logistic, 8 features x 10,000", build_shapley, 10_000, 8, tolerance=1e-3
)
register_workload(
    "BinaryIMV, logistic, 16 features (peer: 9) x 1,000",
    build_shapley,
    1000,
    16,
    n_peer_features=9,
)
# The peer's null model is a forest fitted on a constant, so its answer has bootstrap noise.
register_workload(
    "BinaryIMV, small forest, 4 features x 1,000",
    build_shapley,
    1000,
    4,
    make_small_forest,
    tolerance=2e-2,
)
register_workload("compare, 1,000 rows", build_comparison, 1000)
register_workload("compare, 1 million rows", build_comparison, MILLION)
register_workload(
    "compare, 10 million rows (peer: vanilla_imv)", build_comparison, 10 * MILLION, has_peer=True
)
register_workload("compare, 1 million, text labels", build_comparison, MILLION, "str")
register_workload("compare, 1 million, categorical labels", build_comparison, MILLION, "category")
register_workload("compare, 1 million, weights", build_comparison, MILLION, sample_weight=5)
register_workload("compare, 1 million, 1,000 subgroups", build_comparison, MILLION, by=1000)
register_workload("compare, 1 million, 100,000 groups", build_comparison, MILLION, groups=100_000)
register_workload(
    "compare, 10 million, 1 million groups", build_comparison, 10 * MILLION, groups=MILLION
)
register_workload(
    "compare, pairwise, 50,000 x 100", build_multiclass_comparison, 50_000, 100, "pairwise"
)
register_workload(
    "compare, one-vs-rest, 50,000 x 1,000", build_multiclass_comparison, 50_000, 1000, "one_vs_rest"
)
register_workload("Accumulator, 1 million rows, 1,000 batches", build_accumulator, MILLION, 1000)
register_workload(
    "cross_compare, logistic, 1,000 rows", build_cross_validation, 1000, make_scaled_logistic()
)
register_workload(
    "cross_compare, logistic, 100,000 rows", build_cross_validation, 100_000, make_scaled_logistic()
)
register_workload(
    "cross_compare, small forest, 10,000 rows", build_cross_validation, 10_000, make_small_forest()
)
register_workload("imv_scorer, 100,000 rows", build_scorer, 100_000)
register_workload("heatmap, 5 classes, drawn", build_plot, "plot_imv_heatmap", (5, 5))
register_workload("heatmap, 50 classes, drawn", build_plot, "plot_imv_heatmap", (50, 50))
register_workload("box plot, 10 classes, drawn", build_plot, "plot_ova_boxplot", (10, 10))
register_workload(
    "save_figure, a 5-class heatmap", build_plot, "plot_imv_heatmap", (5, 5), save=True
)


def flatten_answer(answer):
    """Return a call's result as a list of numbers for JSON, or None if it has none."""
    if answer is None:
        return None
    if isinstance(answer, pd.DataFrame):
        answer = answer.get("imv", answer)
    return np.ravel(answer)[:MAX_COMPARED_VALUES].tolist()


def main(name, *variants):
    warnings.simplefilter("ignore")
    calls = WORKLOADS[name].build()
    calls.setdefault("peer", calls["ours"])
    results = {}
    for variant in variants:
        if calls.get(variant) is None:
            continue
        measurement = measure_call(calls[variant], trace_memory=variant == "ours")
        answer = None
        if variant != "floor":
            answer = flatten_answer(measurement.answer)
        results[variant] = measurement._replace(answer=answer)._asdict()
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
