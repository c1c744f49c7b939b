"""Simulate the replicates of each cell, and summarise the cells by design."""

import warnings
import zlib
from collections.abc import Callable
from typing import NamedTuple, TypedDict

import numpy as np
import pandas as pd

import imvpy
from benchmarks.coverage.population import ROUNDING_TOLERANCE

# The length of a 95% normal interval, in standard deviations.
NORMAL_INTERVAL_LENGTH = 3.92
MIN_STANDARD_DEVIATION = 1e-9


class Case(NamedTuple):
    """One cell of the study.

    `trial(rng, *settings)` simulates one replicate. It returns a table of estimates, and the true
    value for each of its rows. The seed is a hash of `design` and of `repr(settings)`.
    """

    design: str
    trial: Callable
    settings: tuple
    replicates: int = 1000


class CoverageResult(TypedDict):
    """The performance of one estimate's interval in one cell: a row of the --cells file."""

    design: str
    settings: str
    intervals: int
    coverage: float
    width: float
    power: float
    rejected: float


def run_replicates(case, replicate_count):
    """Return (estimate, ci_low, ci_high, true value), with shape (n_estimates, 4, n_replicates)."""
    rng = np.random.default_rng(zlib.crc32(f"{case.design} {case.settings}".encode()))
    replicates = []
    for _ in range(replicate_count):
        try:
            with warnings.catch_warnings(action="ignore"):
                table, true_values = case.trial(rng, *case.settings)
        except imvpy.InputError:
            # Too few events to fit: a user would get this error, and no interval.
            continue
        columns = table.reindex(columns=["imv", "ci_low", "ci_high"]).to_numpy().T
        replicates.append([*columns, true_values])
    return np.array(replicates, float).transpose(2, 1, 0)


def evaluate_intervals(case, estimate, ci_low, ci_high, true_value):
    """Return the coverage, relative width, and power or type I error of (n_replicates,) arrays."""
    covers = (ci_low <= true_value + ROUNDING_TOLERANCE) & (
        true_value - ROUNDING_TOLERANCE <= ci_high
    )
    excludes_zero = (ci_low > 0) | (ci_high < 0)

    relative_width = np.nan
    error_sd = np.std(estimate - true_value)
    if error_sd > MIN_STANDARD_DEVIATION:
        relative_width = np.median(ci_high - ci_low) / (NORMAL_INTERVAL_LENGTH * error_sd)

    power = np.nan
    type_one_error = np.nan
    is_null = true_value == 0
    if np.mean(is_null) >= 0.5:
        type_one_error = excludes_zero[is_null].mean()
    else:
        power = np.mean(excludes_zero & (np.sign(estimate) == np.sign(true_value)))

    return CoverageResult(
        design=case.design,
        settings=str(case.settings),
        intervals=len(ci_low),
        coverage=np.mean(covers),
        width=relative_width,
        power=power,
        rejected=type_one_error,
    )


def simulate_case(case, replicate_fraction=1.0):
    """Return a `CoverageResult` for each estimate that the case's trial makes."""
    results = []
    for replicates in run_replicates(case, round(replicate_fraction * case.replicates)):
        _, ci_low, _, _ = replicates
        missing_mask = np.isnan(ci_low)
        if missing_mask.mean() > 0.5:
            # The model is too far below chance to have an IMV.
            continue
        results.append(evaluate_intervals(case, *replicates[:, ~missing_mask]))
    return results


def format_number(value, format_spec):
    if pd.isna(value):
        return ""
    return format(value, format_spec)


def format_percentage(proportion):
    return format_number(100 * proportion, ".1f")


def format_summary(results):
    """Return a Markdown table with a row for each design."""
    lines = [
        "| Design | Cells | Mean coverage | Worst cell | Median width | Worst width "
        "| Power | True zero rejected |",
        "|:--|" + "--:|" * 7,
    ]
    for design, rows in results.groupby("design", sort=False):
        cells = [
            design,
            str(len(rows)),
            format_percentage(rows["coverage"].mean()),
            format_percentage(rows["coverage"].min()),
            format_number(rows["width"].dropna().median(), ".2f"),
            format_number(rows["width"].dropna().max(), ".2f"),
            format_percentage(rows["power"].mean()),
            format_percentage(rows["rejected"].mean()),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
