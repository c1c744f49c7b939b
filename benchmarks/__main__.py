"""Time imvpy against imvpy 1.2.0, check that their answers agree, and print the manual's tables.

    python run.py benchmark [WORD ...]

Each word selects the workloads whose name contains it, or one of the sections "formulas", "growth",
"dimensions", "analyses", "mirt", "lme4", "processes", "streaming", "workers", "sampling" and "planning".
"Peer" refers to imvpy 1.2.0.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import (
    against_r,
    analyses,
    dimensions,
    formulas,
    growth,
    mixed_models,
    processes,
    sample_size,
    sampling,
)
from benchmarks.markdown import print_table_header, print_table_row
from benchmarks.timing import Measurement
from benchmarks.workloads import DEFAULT_TOLERANCE, WORKLOADS
from run import RIVAL_PYTHON, ROOT, create_environment

MIN_REPORTED_BYTES = 5e5


def is_selected(name, words):
    return not words or any(word in name for word in words)


def measure_workload(python, name, *variants):
    """Run a workload under the interpreter `python`, and return a `Measurement` by variant."""
    command = [python, "-m", "benchmarks.workloads", name, *variants]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if process.returncode:
        # Only the last line: the peer's traceback would quote its source, which has another licence.
        sys.exit(f"{name} failed under {python}: {process.stderr.strip().splitlines()[-1:]}")
    results = json.loads(process.stdout.splitlines()[-1])
    return {variant: Measurement(**fields) for variant, fields in results.items()}


def format_duration(seconds):
    if seconds >= 1:
        return f"{seconds:.3g} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"


def format_speedup(ratio):
    if ratio < 20:
        return f"{ratio:.1f}x"
    return f"{ratio:.0f}x"


def print_measurements(name, current, peer=None, floor=None):
    peer_duration = speedup = floor_ratio = memory = ""
    if peer is not None:
        peer_duration = format_duration(peer.seconds)
        speedup = format_speedup(peer.seconds / current.seconds)
    if floor is not None:
        floor_ratio = f"{current.seconds / floor.seconds:.2f}x"
    if current.peak is not None and current.peak > MIN_REPORTED_BYTES:
        memory = f"{current.peak / 1e6:.0f} MB"
    duration = format_duration(current.seconds)
    print_table_row(name, duration, peer_duration, speedup, floor_ratio, memory)


def has_mismatch(current, peer, tolerance=DEFAULT_TOLERANCE):
    if peer is None or current.answer is None:
        return False
    return not np.allclose(current.answer, peer.answer, rtol=0, atol=tolerance, equal_nan=True)


def compare_with_peer(words, directory):
    """Print the main table, and return the names of the rows whose answers differ."""
    peer_python = create_environment(
        "peer", "--no-config", "imvpy==1.2.0", "polars", python=RIVAL_PYTHON
    )
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, "
        f"NumPy {np.__version__}"
    )
    print_table_header("Work", "imvpy", "1.2.0", "Ratio", "Over floor", "Memory")
    mismatches = []
    for name, workload in WORKLOADS.items():
        if not is_selected(name, words):
            continue
        results = measure_workload(sys.executable, name, "ours", "floor")
        peer = measure_workload(peer_python, name, "peer").get("peer")
        print_measurements(name, results["ours"], peer, results.get("floor"))
        if has_mismatch(results["ours"], peer, workload.tolerance):
            mismatches.append(name)
    if is_selected("processes", words):
        for name, current, peer in processes.measure_against_peer(peer_python, directory):
            print_measurements(name, current, peer)
            if has_mismatch(current, peer):
                mismatches.append(name)
    return mismatches


def run_sections(words, directory):
    if is_selected("streaming", words):
        processes.benchmark_streaming(directory)
    if is_selected("workers", words):
        processes.benchmark_workers()
    if is_selected("formulas", words):
        formulas.benchmark_formulas(directory)
        formulas.benchmark_attribution()
    if is_selected("growth", words):
        growth.benchmark_growth(directory)
    if is_selected("dimensions", words):
        dimensions.benchmark_dimensions()
    if is_selected("analyses", words):
        analyses.benchmark_analyses(directory)
    if is_selected("mirt", words):
        against_r.compare_with_r(directory)
    if is_selected("lme4", words):
        mixed_models.compare_with_glmer(directory)
        mixed_models.benchmark_growth()
    if is_selected("sampling", words):
        sampling.compare_estimators(directory)
    if is_selected("planning", words):
        sample_size.check_sample_sizes()


def main(words):
    # Allow bytecode caching, so that neither implementation compiles its source on every start.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["MPLBACKEND"] = "agg"
    with tempfile.TemporaryDirectory() as directory:
        mismatches = compare_with_peer(words, Path(directory))
        run_sections(words, Path(directory))
    if mismatches:
        sys.exit(f"\nThe two implementations' answers differ for: {'; '.join(mismatches)}")
    print("\nBoth implementations gave the same answers wherever both ran.")


if __name__ == "__main__":
    main(sys.argv[1:])
