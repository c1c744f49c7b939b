"""The output files of a command. They are written atomically, and never overwrite an input."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

lazy import matplotlib
lazy from matplotlib import pyplot

from imvpy._atomic import write_atomic
from imvpy._cli.option_names import format_option_name
from imvpy._cli.options import CommonOptions
from imvpy._reporting.report import ReportContext
from imvpy._results.base import Result
from imvpy._validation.errors import InputError, format_value
lazy from imvpy._reporting.figure_export import render_figure

# The extensions that each output option accepts, by its field. The most common come first.
_ALLOWED_SUFFIXES = {
    "plot": (".png", ".pdf", ".svg", ".jpg", ".jpeg", ".tif", ".tiff", ".eps"),
    "report": (".html", ".htm"),
    "predictions": (".csv",),
}
_MAX_SUGGESTED_SUFFIXES = 3


def check_output_paths(input_files: Sequence[str], options: CommonOptions) -> None:
    """Raise `InputError` for an unusable output path, before any computation starts."""
    for field_name, suffixes in _ALLOWED_SUFFIXES.items():
        path: Path | None = getattr(options, field_name, None)
        if path is None:
            continue
        problem = _find_path_problem(path, suffixes, input_files)
        if problem is not None:
            raise InputError(format_option_name(field_name), f"{format_value(str(path))} {problem}")


def _find_path_problem(
    path: Path, suffixes: Sequence[str], input_files: Sequence[str]
) -> str | None:
    """Return why `path` cannot be an output and how to fix it, or None if it can."""
    if any(_is_input_path(path, input_file) for input_file in input_files):
        return "is an input, or is inside one, and is never overwritten. Choose another path."
    if path.suffix.lower() not in suffixes:
        suggestions = " or ".join(suffixes[:_MAX_SUGGESTED_SUFFIXES])
        return f"has an unsupported extension. Use {suggestions}."
    if path.is_dir():
        return "is a directory. Give a file path."
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        return (
            "is in a directory that does not exist or is not writable. Create the directory, or "
            "choose another."
        )
    return None


def _is_input_path(path: Path, input_file: str) -> bool:
    """Return whether `path` is `input_file`, or is inside it. "-" is standard input."""
    if input_file == "-":
        try:
            return os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()))
        except OSError:
            return False
    input_path = Path(input_file)
    if not input_path.exists():
        return False
    if path.exists() and path.samefile(input_path):
        return True
    return input_path.resolve() in path.resolve().parents


def write_outputs(result: Result, options: CommonOptions, context: ReportContext) -> list[Path]:
    """Write --plot and --report, and return their paths. Both are rendered before either is written."""
    if not (options.plot or options.report):
        return []
    matplotlib.use("agg")

    contents = {}
    if options.plot:
        image_format = options.plot.suffix.removeprefix(".").lower()
        contents[options.plot] = render_figure(result.view.make_figure(), image_format)
    if options.report:
        contents[options.report] = result.view.format_report(context).encode()
    pyplot.close("all")
    for path, content in contents.items():
        write_atomic(path, content)
    return list(contents)
