"""Time whole processes: start-up, the command line, streaming, and parallel workers."""

import subprocess
import sys
from functools import partial

import pandas as pd
import pyarrow
import pyarrow.csv
import pyarrow.parquet
from joblib import parallel_config
from sklearn.ensemble import RandomForestClassifier
lazy from distributed import Client

import imvpy
from benchmarks.markdown import print_table_header, print_table_row
from benchmarks.timing import Measurement, time_call
from benchmarks.workloads import MILLION, simulate_features, simulate_predictions

PEER_SCRIPT = """
import sys, pandas, imvpy
frame = pandas.read_csv(sys.argv[1])
print(imvpy.vanilla_imv(frame["old"], frame["new"], frame["y"]))
"""
FIRST_CALL_SCRIPT = "import imvpy; print(imvpy.vanilla_imv(0.5, [0.7, 0.4], [1, 0]))"
# The command runs under a small parent, because a child's peak memory starts from its parent's.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""
IMVPY_COMMAND = [sys.executable, "-m", "imvpy"]
COMPARE_OPTIONS = ["--outcome", "y", "--baseline", "old", "--format", "csv"]
TABLE_WRITERS = {".csv": pyarrow.csv.CSVWriter, ".parquet": pyarrow.parquet.ParquetWriter}


def run_command(command):
    return subprocess.run(command, check=True, capture_output=True, text=True)


def measure_command(command, parse_output=None, n_runs=5):
    """Return the command's best time. The answer is `parse_output(stdout)`, if that is given."""
    runs = [time_call(partial(run_command, command)) for _ in range(n_runs)]
    seconds = min(run.seconds for run in runs)
    if parse_output is None:
        return Measurement(seconds)
    return Measurement(seconds, parse_output(runs[-1].answer.stdout))


def parse_imv(csv_output):
    first_row = csv_output.splitlines()[1]
    return float(first_row.split(",")[2])


def write_predictions(path, million_rows):
    old, new, y = simulate_predictions(MILLION)
    table = pyarrow.table({"y": y, "old": old.round(6), "new": new.round(6)})
    with TABLE_WRITERS[path.suffix](str(path), table.schema) as writer:
        for _ in range(million_rows):
            writer.write_table(table)


def measure_against_peer(peer_python, directory):
    """Yield (row name, this implementation's `Measurement`, imvpy 1.2.0's `Measurement`)."""
    peer_import = measure_command([peer_python, "-c", "import imvpy"])
    yield "import imvpy", measure_command([sys.executable, "-c", "import imvpy"]), peer_import
    yield "imvpy --help (peer: import)", measure_command([*IMVPY_COMMAND, "--help"]), peer_import
    yield (
        "import and first vanilla_imv",
        measure_command([sys.executable, "-c", FIRST_CALL_SCRIPT], float),
        measure_command([peer_python, "-c", FIRST_CALL_SCRIPT], float),
    )
    path = directory / "two.csv"
    write_predictions(path, million_rows=2)
    yield (
        "imvpy compare, 2-million-row CSV (peer: a script)",
        measure_command([*IMVPY_COMMAND, "compare", path, *COMPARE_OPTIONS], parse_imv),
        measure_command([peer_python, "-c", PEER_SCRIPT, path], float),
    )


def benchmark_streaming(directory):
    print_table_header(
        "imvpy compare on", "Rows", "Seconds", "Million rows a second", "Peak memory"
    )
    for file_format in ("CSV", "Parquet"):
        path = directory / f"large.{file_format.lower()}"
        command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT]
        command += [*IMVPY_COMMAND, "compare", path, *COMPARE_OPTIONS]
        for million_rows, n_runs in ((1, 3), (10, 3), (100, 1)):
            write_predictions(path, million_rows)
            seconds, peak_bytes, _ = measure_command(command, int, n_runs)
            path.unlink()
            print_table_row(
                file_format,
                f"{million_rows} million",
                f"{seconds:.1f}",
                f"{million_rows / seconds:.1f}",
                f"{peak_bytes / 1e6:.0f} MB",
            )


def benchmark_workers():
    X, y = simulate_features(3000, 4)
    forest = RandomForestClassifier(400, min_samples_leaf=10)

    def time_attribution(**options):
        return time_call(lambda: imvpy.attribute(forest, X, y, verbose=False, **options).table)

    serial_run = time_attribution()
    runs = {"One process": serial_run, "Two processes, n_jobs=2": time_attribution(n_jobs=2)}
    with (
        Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None),
        parallel_config(backend="dask"),
    ):
        runs["Two Dask workers"] = time_attribution()
    print_table_header("75 fits of a 400-tree forest on 3,000 rows", "Seconds", "Speed-up")
    for name, run in runs.items():
        pd.testing.assert_frame_equal(serial_run.answer, run.answer)
        print_table_row(name, f"{run.seconds:.1f}", f"{serial_run.seconds / run.seconds:.2f}x")
