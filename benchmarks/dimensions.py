"""Processor time and peak memory at one size and at ten times it, in each dimension but the rows.

Each `build_*` function takes the size, simulates its input and returns the call to measure.
"""

import contextlib
import io
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from threadpoolctl import threadpool_limits

import imvpy
from benchmarks.markdown import print_table_header, print_table_row
from benchmarks.timing import measure_call
from benchmarks.workloads import simulate_class_predictions, simulate_features, simulate_predictions
from imvpy._cli.app import main as run_command_line

SEED = 1
FITTED_ROWS = 20_000
SCORED_ROWS = 100_000
WIDE_TABLE_ROWS = 5000
MISSING_SHARE = 0.05


class GrowthJob(NamedTuple):
    dimension: str
    name: str
    size: int
    build: Callable


def simulate_factors(n_levels, n_classes=2, n_rows=FITTED_ROWS):
    """Return a number x, crossed factors c and e, a factor `outer` that c is nested in, and y."""
    rng = np.random.default_rng(SEED)
    c, e = rng.integers(n_levels, size=(2, n_rows))
    x = rng.normal(size=n_rows)
    effects = rng.normal(0, 0.5, (2, n_levels))
    latent = 0.7 * x + effects[0, c] + effects[1, e] + rng.logistic(size=n_rows)
    factors = pd.DataFrame({"c": c, "e": e, "outer": c // 5}).astype(str)
    return factors.assign(x=x, y=pd.qcut(latent, n_classes, labels=False))


def build_formula(formula, n_levels, n_classes=2, has_missing=False, workflow="cross_compare"):
    table = simulate_factors(n_levels, n_classes)
    if has_missing:
        is_missing = np.random.default_rng(SEED).random((len(table), 2)) < MISSING_SHARE
        table[["x", "c"]] = table[["x", "c"]].mask(is_missing)
    model = formula if workflow == "attribute" else {"m": formula}
    return partial(getattr(imvpy, workflow), model, table, "y", missing="impute", verbose=False)


def build_command(table, command, *options):
    """Return a call of the command line in this process, so that start-up is left out."""
    directory = tempfile.TemporaryDirectory()
    table.to_csv(Path(directory.name) / "table.csv", index=False)

    def run_command():
        path = Path(directory.name) / "table.csv"
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            run_command_line([command, str(path), "--outcome", "y", *options])

    return run_command


def build_wide_evaluation(n_columns):
    X, y = simulate_features(WIDE_TABLE_ROWS, n_columns)
    return build_command(X.round(4).assign(y=y), "evaluate")


def build_factor_evaluation(n_levels):
    table = simulate_factors(n_levels)
    return build_command(table, "evaluate", "--feature", "x,c,e", "--categorical", "c,e")


def build_wide_formula(n_columns):
    X, y = simulate_features(FITTED_ROWS, n_columns)
    return partial(imvpy.cross_compare, {"m": " + ".join(X)}, X, y, verbose=False)


def simulate_models(n_models, n_rows):
    _, true, y = simulate_predictions(n_rows)
    noise = np.random.default_rng(SEED).uniform(0.9, 1.1, (n_rows, n_models))
    return pd.DataFrame(true[:, None] * noise).add_prefix("p").assign(y=y)


def build_ranking(n_models):
    table = simulate_models(n_models, FITTED_ROWS)
    return lambda: imvpy.compare("y", list(table.columns[:-1]), data=table).ranking()


def build_model_columns(n_models):
    return build_command(simulate_models(n_models, FITTED_ROWS).round(5), "compare")


def build_items(model, n_persons, n_items, responses_per_person=30):
    rng = np.random.default_rng(SEED)
    person = np.repeat(np.arange(n_persons), responses_per_person)
    item = np.concatenate(
        [rng.choice(n_items, responses_per_person, replace=False) for _ in range(n_persons)]
    )
    logits = rng.normal(size=n_persons)[person] * rng.lognormal(0, 0.3, n_items)[item]
    y = (rng.logistic(size=len(item)) < logits + rng.normal(size=n_items)[item]).astype(int)
    table = pd.DataFrame({"id": person, "item": item, "resp": y})
    if "|" in model:
        return partial(imvpy.cross_compare, {"m": model}, table, "resp", verbose=False)
    return partial(imvpy.compare_items, table, [model], verbose=False)


def build_scoring(argument, n_labels, read_result=repr, **other_counts):
    """Score two models with `n_labels` random labels in `argument`, and call `read_result`."""
    old, new, y = simulate_predictions(SCORED_ROWS)
    rng = np.random.default_rng(SEED)
    counts = {argument: n_labels} | other_counts
    options = {name: rng.integers(count, size=SCORED_ROWS) for name, count in counts.items()}
    models = {"old": old, "new": new}
    return lambda: read_result(imvpy.compare(y, models, baseline="old", **options))


def build_fitting(argument, n_labels, n_rows=FITTED_ROWS):
    X, y = simulate_features(n_rows, 5)
    options = {argument: np.random.default_rng(SEED).integers(n_labels, size=n_rows)}
    return partial(imvpy.cross_compare, {"m": " + ".join(X)}, X, y, verbose=False, **options)


def build_classes(contrast, n_classes, **label_counts):
    old, new, y = simulate_class_predictions(FITTED_ROWS, n_classes)
    rng = np.random.default_rng(SEED)
    options = {name: rng.integers(count, size=len(y)) for name, count in label_counts.items()}
    models = {"old": old, "new": new}
    return lambda: repr(imvpy.compare(y, models, baseline="old", contrast=contrast, **options))


def build_imputations(n_copies, is_fitted, **options):
    rng = np.random.default_rng(SEED)
    X, y = simulate_features(2000, 5)
    table = pd.concat([X.assign(y=y, copy=copy + 1, site=X.index % 50) for copy in range(n_copies)])
    table["x0"] += rng.normal(0, 0.3, len(table))
    table = table.assign(p=expit(table["x0"] - 0.7)).reset_index(drop=True)
    options["imputations"] = "copy"
    if is_fitted:
        return partial(imvpy.cross_compare, {"m": " + ".join(X)}, table, "y", **options)
    return partial(imvpy.compare, "y", ["p"], data=table, **options)


def generate_jobs():
    for formula in ["x + c", "x * c", "x + c + e", "x + outer + c", "x + c + (1 | e)"]:
        build = partial(build_formula, formula)
        yield GrowthJob("levels", f"`{formula}`", 100, build)
        yield GrowthJob("levels", f"`{formula}`, imputed", 100, partial(build, has_missing=True))
    for formula in ["bs(x, df=3) * c", "x + (1 | c)", "x + (x | c)", "x + (1 | c) + (1 | e)"]:
        yield GrowthJob("levels", f"`{formula}`", 100, partial(build_formula, formula))
    for formula in ["x + c", "x + c + e"]:
        build = partial(build_formula, formula)
        yield GrowthJob("levels", f"`{formula}`, three classes", 100, partial(build, n_classes=3))
    build = partial(build_formula, "x + c + e", workflow="attribute")
    yield GrowthJob("levels", "`attribute`, `x + c + e`", 100, build)
    yield GrowthJob("levels", "`imvpy evaluate`, two factors", 100, build_factor_evaluation)

    yield GrowthJob("columns", "`imvpy evaluate`", 100, build_wide_evaluation)
    yield GrowthJob("columns", "A formula", 100, build_wide_formula)
    yield GrowthJob("columns", "`compare` and `ranking()`", 20, build_ranking)
    yield GrowthJob("columns", "`imvpy compare`", 20, build_model_columns)

    for model in ["Rasch", "2PL", "(1 | id) + (1 | item)"]:
        yield GrowthJob("items", f"`{model}`", 100, partial(build_items, model, 2000))
        yield GrowthJob("persons", f"`{model}`", 300, partial(build_items, model, n_items=300))

    yield GrowthJob("groups", "`compare`", 2000, partial(build_scoring, "groups"))
    yield GrowthJob("groups", "`cross_compare`", 500, partial(build_fitting, "groups"))
    yield GrowthJob("strata", "`compare`", 500, partial(build_scoring, "strata", groups=3))

    for contrast in ["one_vs_rest", "threshold"]:
        yield GrowthJob("classes", f"`{contrast}`", 100, partial(build_classes, contrast))
    yield GrowthJob("classes", "`pairwise`", 10, partial(build_classes, "pairwise"))
    build = partial(build_classes, "one_vs_rest", groups=500)
    yield GrowthJob("classes", "`one_vs_rest`, 500 groups", 100, build)
    yield GrowthJob("classes", "`x + c`", 5, partial(build_formula, "x + c", 10))

    by_subgroup = partial(build_scoring, "by")
    yield GrowthJob("subgroups", "`compare`", 200, by_subgroup)
    for method in ["differences", "across_subgroups", "to_html"]:
        build = partial(by_subgroup, read_result=getattr(imvpy.Comparison, method), groups=1000)
        yield GrowthJob("subgroups", f"`{method}()`, 1,000 groups", 100, build)
    build = partial(by_subgroup, read_result=imvpy.Comparison.metrics)
    yield GrowthJob("subgroups", "`metrics()`", 20, build)
    yield GrowthJob("subgroups", "`cross_compare`", 100, partial(build_fitting, "by"))
    yield GrowthJob("subgroups", "`fit_by`", 10, partial(build_fitting, "fit_by"))

    yield GrowthJob("periods", "`compare`", 2000, partial(build_scoring, "time"))
    yield GrowthJob("periods", "A panel", 200, partial(build_scoring, "time", groups=100))
    yield GrowthJob("periods", "`cross_compare`", 500, partial(build_fitting, "time"))

    for name, is_fitted in {"`compare`": False, "`cross_compare`": True}.items():
        build = partial(build_imputations, is_fitted=is_fitted)
        yield GrowthJob("imputations", name, 10, build)
        yield GrowthJob("imputations", f"{name}, groups", 10, partial(build, groups="site"))


def measure_job(job, size):
    with threadpool_limits(1):
        return measure_call(job.build(size), trace_memory=True, clock=time.process_time)


def benchmark_dimensions():
    warnings.simplefilter("ignore")
    print_table_header("Dimension", "Job", "Sizes", "Seconds", "Time", "Memory")
    for job in generate_jobs():
        small = measure_job(job, job.size)
        large = measure_job(job, 10 * job.size)
        print_table_row(
            job.dimension,
            job.name.replace("|", r"\|"),
            f"{job.size:,}, {10 * job.size:,}",
            f"{small.seconds:.2g}, {large.seconds:.2g}",
            f"{large.seconds / small.seconds:.1f}x",
            f"{large.peak / small.peak:.1f}x",
        )
