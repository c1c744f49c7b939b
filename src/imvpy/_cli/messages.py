"""Messages, which go to standard error."""

import re
import sys
from collections.abc import Mapping

from imvpy._validation.errors import format_count, format_value

# All except tab and newline. Text from a file could otherwise send escape codes to the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_message(text: str) -> None:
    """Write a line to standard error, with control characters replaced by spaces."""
    print(_CONTROL_CHARACTERS.sub(" ", text), file=sys.stderr)


class MessageLog:
    """Messages about automatic decisions, which are printed once and repeated in the report."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def log_message(self, text: str) -> None:
        """Print and record `text`, unless it has been logged already."""
        if text not in self.messages:
            self.messages.append(text)
            print_message(text)


def format_row_counts(row_counts: Mapping[str, int]) -> list[str]:
    """Format each column with a nonzero count, as in "'age' (3 rows)"."""
    return [
        f"{format_value(column)} ({format_count(row_count, 'row')})"
        for column, row_count in row_counts.items()
        if row_count
    ]
