"""A repeated --outcome: one analysis for each, combined."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from imvpy._cli.messages import MessageLog
from imvpy._cli.options import CommonOptions
from imvpy._results.base import Result
from imvpy._validation.errors import InputError, format_value
lazy from imvpy._api.combine import combine


def analyze_outcomes[Options: CommonOptions](
    analyze: Callable[[Options, MessageLog], Result],
    files: Sequence[str],
    options: Options,
    message_log: MessageLog,
) -> Result:
    """Call `analyze` for each --outcome. No outcome is a default feature or model for another."""
    outcomes = list(dict.fromkeys(options.outcomes))
    if len(outcomes) <= 1:
        return analyze(replace(options, outcome=next(iter(outcomes), options.outcome)), message_log)
    if "-" in files:
        raise InputError("--outcome", "each outcome reads the input again. Save it to a file.")
    if getattr(options, "predictions", None):
        raise InputError("--predictions", "it saves the predictions of one --outcome. Give one.")
    results: dict[str, Any] = {}
    for outcome in outcomes:
        ignored = [*options.ignore, *(other for other in outcomes if other != outcome)]
        try:
            results[outcome] = analyze(
                replace(options, outcome=outcome, ignore=ignored), message_log
            )
        except InputError as error:
            problem = f"for the outcome {format_value(outcome)}, {error.note.message}"
            raise InputError(error.argument, problem, error.row, error.note.remedy) from None
    return combine(results)
