"""Progress on standard error: a bar for work that can be counted, and otherwise the elapsed time."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Never

lazy from tqdm import tqdm

DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.5


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # The descriptions and the bars of the nested steps that are running, outermost first.
        self.steps: list[str | tqdm[Never]] = []


_STATE = _ThreadState()


@contextmanager
def show_progress_bar(
    description: str, total: int, unit: str, verbose: bool | None = None
) -> Iterator[tqdm[Never]]:
    """Yield a bar, which appears after a delay unless `verbose` is true or false."""
    is_disabled = verbose is False
    delay = 0 if verbose else DELAY_SECONDS
    bar = tqdm(desc=description, total=total, unit=unit, disable=is_disabled, delay=delay)
    with bar, nullcontext() if is_disabled else _enter_step(bar):
        yield bar


@contextmanager
def _enter_step(step: str | tqdm[Never]) -> Iterator[None]:
    steps = _STATE.steps
    steps.append(step)
    try:
        yield
    finally:
        # A generator's bar may outlive the steps that began after it. tqdm redefines equality.
        del steps[max(index for index, other in enumerate(steps) if other is step)]


@contextmanager
def show_elapsed_time(description: str) -> Iterator[None]:
    """In a terminal or a notebook, show `description` and a timer if the block outlasts the delay."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not (is_main_thread and is_interactive()):
        yield
        return
    is_outermost = not any(isinstance(step, str) for step in _STATE.steps)
    with _enter_step(description), _run_timer() if is_outermost else nullcontext():
        yield


def with_elapsed_time[**Parameters, Result](
    description: str,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Apply `show_elapsed_time` to every call of a function, except those with verbose=False."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @wraps(function)
        def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            if kwargs.get("verbose") is False:
                return function(*args, **kwargs)
            with show_elapsed_time(description):
                return function(*args, **kwargs)

        return call_function

    return decorate


def is_interactive() -> bool:
    is_terminal = getattr(sys.stderr, "isatty", bool)()
    return bool(is_terminal) or "ipykernel" in sys.modules


@contextmanager
def _run_timer() -> Iterator[None]:
    has_finished = threading.Event()
    timer = threading.Thread(target=_draw_steps, args=(_STATE.steps, has_finished), daemon=True)
    timer.start()
    try:
        yield
    finally:
        has_finished.set()
        timer.join()


def _is_displayed(bar: tqdm[Never]) -> bool:
    return bar.last_print_t >= (bar.start_t or 0) + (bar.delay or 0)


def _draw_steps(steps: list[str | tqdm[Never]], has_finished: threading.Event) -> None:
    """Redraw the innermost of `steps` until `has_finished`, and then erase the timer."""
    start = time.monotonic()
    width = 0
    timeout = DELAY_SECONDS
    while not has_finished.wait(timeout):
        timeout = _REFRESH_SECONDS
        step = steps[-1]
        if not isinstance(step, str) and _is_displayed(step):
            # A bar redraws itself only when it advances.
            step.refresh()
            continue
        description = step if isinstance(step, str) else step.desc
        line = f"{description}: {time.monotonic() - start:.0f} s"
        width = max(width, len(line))
        # The cursor returns to the start of the line, so that any message overwrites the timer.
        print(line.ljust(width), end="\r", file=sys.stderr, flush=True)
    if width:
        print(" " * width, end="\r", file=sys.stderr, flush=True)
