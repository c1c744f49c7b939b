"""Check by simulation that `estimate_sample_size` achieves its width and its power.

A large pilot gives the size, and new studies of that size give the achieved width and power. Small
pilots give the coverage of `n_low` to `n_high`. Replicates are scored together, as subgroups.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from benchmarks.markdown import print_table_header, print_table_row
from imvpy import compare

POWER = 0.8
N_STUDIES = 1000
N_PILOTS = 150
PILOT_ROWS = 600
LARGE_PILOT_ROWS = 600_000
N_STRATA = 4


class Population(NamedTuple):
    """The log-odds are intercept + shared_sd * a + added_sd * b, where the baseline lacks b."""

    name: str
    intercept: float
    # At 0, the baseline is the prevalence.
    shared_sd: float
    added_sd: float
    width: float
    group_size: int = 1
    is_weighted: bool = False
    is_stratified: bool = False


# The method was developed on other populations and another seed.
POPULATIONS = [
    Population("Model", 0.4, 1.3, 0.5, 0.03),
    Population("Model, rare event", -3.0, 1.0, 0.7, 0.009),
    Population("Model near chance", 0.05, 0.15, 0.4, 0.13),
    Population("Model, weights and strata", -1.3, 0.7, 0.55, 0.028, 1, True, True),
    Population("Model, groups of 8", -0.9, 0.9, 0.5, 0.032, 8),
    Population("Prevalence 0.22", -1.35, 0.0, 0.55, 0.025),
    Population("Prevalence 0.5", 0.0, 0.0, 0.4, 0.15),
    Population("Prevalence 0.08", -2.7, 0.0, 0.8, 0.012),
    Population("Prevalence 0.63, groups of 6", 0.6, 0.0, 0.45, 0.045, 6),
    Population("Prevalence 0.5, groups of 15", 0.0, 0.0, 0.5, 0.17, 15),
]


def simulate_studies(population, n_rows, n_studies, rng):
    """Return one comparison whose subgroups are independent studies of `n_rows`."""
    n_total = n_rows * n_studies
    group_index = np.arange(n_total) // population.group_size

    def draw_predictor():
        # Half of the variance is shared within a group.
        group_effects = rng.normal(size=group_index[-1] + 1)
        return (group_effects[group_index] + rng.normal(size=n_total)) / np.sqrt(2)

    baseline_logits = population.intercept + population.shared_sd * draw_predictor()
    logits = baseline_logits + population.added_sd * draw_predictor()
    options = {"by": np.arange(n_total) // n_rows}
    outcome_logits = logits
    if population.group_size > 1:
        options["groups"] = group_index
        outcome_logits = logits + 0.7 * draw_predictor()
    if population.is_weighted:
        options["sample_weight"] = rng.lognormal(0, 0.5, n_total)
    if population.is_stratified:
        options["strata"] = np.arange(n_total) % N_STRATA
    models = {"model": expit(logits)}
    if population.shared_sd:
        models["baseline"] = expit(baseline_logits)
        options["baseline"] = "baseline"
    return compare(rng.random(n_total) < expit(outcome_logits), models, **options)


def measure_target(population, large_pilot, pilots, target, rng):
    """Return the planned size, the table of studies of that size, and the pilots' coverage."""
    n_rows = int(large_pilot.estimate_sample_size(**target)["n"].item())
    studies = simulate_studies(population, n_rows, N_STUDIES, rng).table
    sizes = pilots.estimate_sample_size(**target)
    coverage = ((sizes["n_low"] <= n_rows) & (n_rows <= sizes["n_high"])).mean()
    return n_rows, studies, coverage


def check_sample_sizes():
    rng = np.random.default_rng(1)
    print_table_header(
        "Baseline and design",
        "Width",
        "`n`",
        "Mean width / target",
        "Range covers",
        "`n` for 80% power",
        "Power",
        "Range covers",
    )
    for population in POPULATIONS:
        large_pilot = simulate_studies(population, LARGE_PILOT_ROWS, 1, rng)
        pilots = simulate_studies(population, PILOT_ROWS, N_PILOTS, rng)
        target = {"width": population.width}
        n_rows, studies, coverage = measure_target(population, large_pilot, pilots, target, rng)
        ratio = (studies["ci_high"] - studies["ci_low"]).mean() / population.width
        cells = [f"{population.width:g}", f"{n_rows:,}", f"{ratio:.2f}", f"{coverage:.0%}"]
        target = {"power": POWER}
        n_rows, studies, coverage = measure_target(population, large_pilot, pilots, target, rng)
        cells += [f"{n_rows:,}", f"{(studies['ci_low'] > 0).mean():.0%}", f"{coverage:.0%}"]
        print_table_row(population.name, *cells)


if __name__ == "__main__":
    check_sample_sizes()
