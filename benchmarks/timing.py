"""Time a call. This also runs in the other tools' environments, so it imports no library."""

import time
import tracemalloc
from operator import attrgetter
from typing import NamedTuple

MIN_REPEAT_SECONDS = 1
MIN_RUNS = 4
MAX_RUNS = 2000
# Past this total, MIN_RUNS does not apply.
SLOW_CALL_SECONDS = 5
N_ROUNDS = 6


class Measurement(NamedTuple):
    """The best time, the call's return value, and its peak allocation in bytes if traced."""

    seconds: float
    answer: object = None
    peak: int | None = None


def time_call(call):
    start = time.perf_counter()
    answer = call()
    return Measurement(time.perf_counter() - start, answer)


def has_enough_runs(durations):
    if len(durations) > MAX_RUNS:
        return True
    if len(durations) < MIN_RUNS and sum(durations) < SLOW_CALL_SECONDS:
        return False
    # The first run may be dominated by imports, so it does not count towards the minimum.
    return sum(durations[1:]) >= MIN_REPEAT_SECONDS


def measure_peak_bytes(call):
    tracemalloc.start()
    call()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes


def measure_call(call, trace_memory=False, clock=time.perf_counter):
    """Repeat `call` for about a second, and return a `Measurement` of its fastest run."""
    durations = []
    answer = None
    while not has_enough_runs(durations):
        start = clock()
        answer = call()
        durations.append(clock() - start)
    peak_bytes = None
    if trace_memory:
        peak_bytes = measure_peak_bytes(call)
    return Measurement(min(durations), answer, peak_bytes)


def measure_alternately(*calls):
    """Return each call's fastest run. Taking turns spreads a shared machine's load over all of them."""
    rounds = [[time_call(call) for call in calls] for _ in range(N_ROUNDS)]
    return [min(runs, key=attrgetter("seconds")) for runs in zip(*rounds, strict=True)]
