"""Run a command: check the output paths, compute the result, then write and print it."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from typing import NoReturn

lazy from joblib import effective_n_jobs, parallel_config

from imvpy._cli.messages import MessageLog, print_message
from imvpy._cli.option_names import REMEDY_OPTIONS, get_option_name
from imvpy._cli.options import CommonOptions, ScoringOptions
from imvpy._cli.outcomes import analyze_outcomes
from imvpy._cli.outputs import check_output_paths, write_outputs
from imvpy._cli.provenance import make_report_context
from imvpy._progress import show_elapsed_time
from imvpy._results.base import Result
from imvpy._validation.errors import InputError, format_value, import_optional
lazy from imvpy._cli.extra_tables import check_sample_size_options, format_with_extra_tables

_CONNECT_TIMEOUT_SECONDS = 10
_MAX_PRINTED_NOTES = 30


def run_command[Options: CommonOptions](
    command: str,
    files: Sequence[str],
    options: Options,
    compute_result: Callable[[Options, MessageLog], Result],
) -> None:
    """Call `compute_result` and output its result. On failure, exit with one error message."""
    message_log = MessageLog()
    with _exit_on_failure():
        check_output_paths(files, options)
        if isinstance(options, ScoringOptions) and options.has_sample_size_target:
            check_sample_size_options(options)
        with (
            warnings.catch_warnings(record=True) as caught_warnings,
            _use_scheduler(options.scheduler),
            show_elapsed_time("Computing"),
        ):
            warnings.simplefilter("default", UserWarning)
            result = analyze_outcomes(compute_result, files, options, message_log)
            context = make_report_context(command, files, options, message_log.messages)
            output = _format_output(result, options)
            written_paths = write_outputs(result, options, context)

    _print_output(output)
    _print_notes(result)
    for message in dict.fromkeys(str(warning.message) for warning in caught_warnings):
        print_message(f"Warning: {message}")
    for path in written_paths:
        print_message(f"Wrote {path}")


def _exit_with_error(message: str) -> NoReturn:
    print_message(f"imvpy: error: {message}")
    sys.exit(1)


@contextmanager
def _exit_on_failure() -> Iterator[None]:
    """Convert an expected exception into one message and a non-zero exit status."""
    try:
        yield
    except InputError as error:
        problem = error.note.format_message(REMEDY_OPTIONS)
        _exit_with_error(f"{get_option_name(error.argument)}: {problem}")
    except KeyboardInterrupt:
        print_message("imvpy: interrupted.")
        sys.exit(128 + signal.SIGINT)
    except BrokenExecutor as error:
        reason = str(error).partition("\n")[0]
        _exit_with_error(
            f"the workers could not complete a task. Check their memory and logs. {reason}"
        )
    except MemoryError as error:
        _exit_with_error(f"out of memory. Use fewer rows, columns or --jobs. {error}".rstrip())
    except (ValueError, OSError) as error:
        if isinstance(error, OSError) and error.filename is not None:
            _exit_with_error(f"{error.filename}: {error.strerror}.")
        _exit_with_error(str(error) or type(error).__name__)


@contextmanager
def _use_scheduler(address: str | None) -> Iterator[None]:
    """Send joblib's tasks to the Dask scheduler at `address`. Do nothing if it is None."""
    if address is None:
        yield
        return
    distributed = import_optional("distributed", "dask", "--scheduler")
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS)
    except OSError, ValueError:
        raise InputError(
            "--scheduler",
            f"cannot connect to a Dask scheduler at {format_value(address)}. Start one, or check "
            "the address.",
        ) from None
    with client, parallel_config(backend="dask"):
        try:
            effective_n_jobs()
        except TimeoutError:
            raise InputError(
                "--scheduler",
                f"the scheduler has no workers. Start some with: dask worker {address}",
            ) from None
        yield


def _format_output(result: Result, options: CommonOptions) -> str:
    if isinstance(options, ScoringOptions) and (options.metrics or options.has_sample_size_target):
        return format_with_extra_tables(result, options)
    return result.view.format_output(options.format, REMEDY_OPTIONS)


def _print_output(output: str) -> None:
    """Print the result to standard output. Exit with status 1 if it cannot be written."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected output on Windows would otherwise fail on labels outside its code page.
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        print(output, flush=True)
    except OSError as error:
        # A broken pipe only means that the reading process, such as head, has exited.
        if not isinstance(error, BrokenPipeError):
            print_message(
                f"imvpy: error: the result cannot be written to standard output: {error.strerror}."
            )
        # Redirect standard output, so that Python's flush at exit does not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


def _print_notes(result: Result) -> None:
    """Print the result's notes to standard error, up to `_MAX_PRINTED_NOTES`."""
    notes = result.view.format_notes(REMEDY_OPTIONS)
    for note in notes[:_MAX_PRINTED_NOTES]:
        print_message(f"Note {note}")
    omitted_count = len(notes) - _MAX_PRINTED_NOTES
    if omitted_count > 0:
        print_message(f"... and {omitted_count:,} more notes: see --format csv.")
