"""Run the coverage study and print its summary table."""

import argparse

import pandas as pd
from joblib import Parallel, delayed

from benchmarks import coverage
from benchmarks.coverage import (
    designs,
    items,
    joint_inference,
    rare_outcomes,
    real_data,
    recalibration,
    replicates,
    simple,
    time_series,
)
from benchmarks.coverage.simulation import format_summary, simulate_case

CASE_MODULES = (
    simple,
    real_data,
    designs,
    time_series,
    replicates,
    recalibration,
    rare_outcomes,
    joint_inference,
    items,
)


def parse_arguments():
    parser = argparse.ArgumentParser(description=coverage.__doc__.splitlines()[0])
    parser.add_argument(
        "--share", type=float, default=1.0, help="the fraction of each cell's replicates to run"
    )
    parser.add_argument(
        "--only", nargs="*", default=[""], help="run the designs whose name contains one of these"
    )
    parser.add_argument("--cells", help="write every cell's result to this CSV file")
    return parser.parse_args()


def select_cases(name_fragments):
    for module in CASE_MODULES:
        for case in module.generate_cases():
            if any(fragment in case.design for fragment in name_fragments):
                yield case


def main():
    arguments = parse_arguments()
    tasks = (delayed(simulate_case)(case, arguments.share) for case in select_cases(arguments.only))
    case_results = Parallel(n_jobs=-1)(tasks)
    results = pd.DataFrame([row for rows in case_results for row in rows])
    if arguments.cells:
        results.to_csv(arguments.cells, index=False)
    print(format_summary(results))


if __name__ == "__main__":
    main()
