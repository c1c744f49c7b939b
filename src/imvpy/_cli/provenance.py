"""Describe a run for its report: the input files, the messages and an equivalent command."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path

from imvpy._cli.option_names import ITEMS_OPTION_NAMES, REMEDY_OPTIONS, format_option_name
from imvpy._cli.options import CommonOptions, EvaluateOptions, ItemsOptions
from imvpy._reporting.report import Censoring, ReportContext

# These fields do not affect the result, and would disclose details of the user's machine.
_OMITTED_FIELDS = {
    "cache",
    "format",
    "jobs",
    "option_order",
    "plot",
    "predictions",
    "report",
    "scheduler",
}
# These fields are shown even if they have their default values.
_ALWAYS_SHOWN_FIELDS = {"baseline", "confidence_level", "folds", "seed"}


def make_report_context(
    command: str, files: Sequence[str], options: CommonOptions, messages: Sequence[str]
) -> ReportContext:
    """Describe a run. File names omit their directories, unless that makes them ambiguous."""
    file_names = [Path(file).name or file for file in files]
    if len(set(file_names)) < len(file_names):
        file_names = list(files)
    for file, file_name in zip(files, file_names, strict=True):
        messages = [message.replace(file, file_name) for message in messages]

    source = f" of {', '.join(file_names)}"
    command_line = shlex.join(["imvpy", command, *file_names, *_iter_arguments(options)])
    outcome = ", ".join(options.outcomes) or options.outcome
    censoring = None
    if options.follow_up is not None and options.horizon is not None:
        has_weights = options.weight is not None
        censoring = Censoring(options.follow_up, options.horizon, options.positive, has_weights)
    return ReportContext(REMEDY_OPTIONS, outcome, source, messages, command_line, censoring)


def _iter_arguments(options: CommonOptions) -> Iterator[str]:
    """Yield the command-line arguments that reproduce the result of `options`."""
    if isinstance(options, EvaluateOptions):
        yield from options.interleave_models(
            [f"--model={name}" for name in options.model],
            [f"--formula={formula}" for formula in options.formula],
        )
        options = replace(options, model=[], formula=[])

    for field in fields(options):
        if field.name in _OMITTED_FIELDS:
            continue
        value = getattr(options, field.name)
        if value == field.default and field.name not in _ALWAYS_SHOWN_FIELDS:
            continue
        option_name = format_option_name(field.name)
        if field.name == "outcomes":
            option_name = "--outcome"
        if isinstance(options, ItemsOptions):
            option_name = ITEMS_OPTION_NAMES.get(field.name, option_name)
        yield from _format_option(option_name, value)


def _format_option(option_name: str, value: object) -> list[str]:
    """Return the arguments that set an option to `value`. A list repeats the option."""
    if isinstance(value, list):
        return [argument for item in value for argument in _format_option(option_name, item)]
    if value is True:
        return [option_name]
    if str(value).startswith("-"):
        # As a separate argument, the value would be parsed as an option.
        return [f"{option_name}={value}"]
    return [option_name, str(value)]
