"""Messages for users: `Note`, `InputError`, their formatting helpers, and the input size limits."""

from collections.abc import Collection, Iterable, Mapping
from importlib import import_module
from itertools import islice
from types import ModuleType
from typing import Final, NamedTuple
lazy from difflib import get_close_matches

MAX_CLASSES: Final = 2_000
MAX_MODELS: Final = 500
MAX_SUBGROUPS: Final = 20_000
MAX_CATEGORIES: Final = 1_000
MAX_RESULT_ROWS: Final = 2_000_000
MAX_GROUP_SUMS: Final = 200_000_000
MAX_DESIGN_COLUMNS: Final = 5_000
MAX_EXACT_FEATURES: Final = 20
MAX_SAMPLED_FEATURES: Final = 200
MAX_COUNT: Final = 10**12
MAX_REPLICATES: Final = 1_000

MISSING_VALUE_REMEDY: Final = "Fill it in or drop the row."

# The Python spelling of each placeholder in a remedy. The command line has a separate table.
PYTHON_OPTIONS: Mapping[str, str] = {
    "budget": "attribute(..., budget=512)",
    "cause": "cause=",
    "classes": "classes=",
    "drop": 'missing="drop"',
    "epsilon": "epsilon",
    "hold_out": 'hold_out="rows"',
    "horizon": "at_horizon()",
    "features": "features=",
    "frequency": "frequency_weight=",
    "groups": "groups=",
    "imputations": "imputations=",
    "independent": "frequency_weight=1",
    "time": "time=",
    "items": "items=",
    "trials": "trials=",
    "uniform": 'baseline="uniform"',
    "weight": "sample_weight=",
    "impute": ' To fill it inside each fold, use missing="impute".',
    "logits": "logits=True",
    "positive": "pos_label=",
}

_MAX_VALUE_LENGTH: Final = 80
_MAX_LISTED_NAMES: Final = 20
_ELLIPSIS: Final = "..."


class Note(NamedTuple):
    """A diagnostic message and its remedy.

    `remedy` is a template whose placeholders are keys of `PYTHON_OPTIONS`. `message` may contain
    user data, so it is never treated as a template.
    """

    code: str
    message: str
    remedy: str = ""

    def format_message(self, options: Mapping[str, str] = PYTHON_OPTIONS) -> str:
        """Join the message and the remedy, with option names spelled as in `options`."""
        return f"{self.message} {self.remedy.format_map(options)}".rstrip()


class InputError(ValueError):
    """Input that cannot be scored. The message names the argument, the row, the value and the fix.

    Attributes
    ----------
    argument : str
        The invalid argument or column.
    problem : str
        What is wrong, and how to fix it.
    row : int or None
        The zero-based index of the first invalid row.
    """

    def __init__(
        self, argument: str, problem: str, row: int | None = None, remedy: str = ""
    ) -> None:
        super().__init__(argument, problem, row, remedy)
        self.note = Note("error", problem, remedy)
        self.argument = argument
        self.problem = self.note.format_message()
        self.row = row

    def relocate(
        self, argument: str, row: int | None = None, remedy: str | None = None
    ) -> InputError:
        """Return a copy of this error for another argument and row."""
        return InputError(argument, self.note.message, row, remedy or self.note.remedy)

    def __str__(self) -> str:
        if self.row is None:
            return f"{self.argument}: {self.problem}"
        return f"{self.argument}, row {self.row}: {self.problem}"


def format_value(value: object) -> str:
    """Return a truncated `repr` of `value`, showing array scalars as Python scalars."""
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        value = value.item()
    text = repr(value)
    if len(text) <= _MAX_VALUE_LENGTH:
        return text
    return text[: _MAX_VALUE_LENGTH - len(_ELLIPSIS)] + _ELLIPSIS


def format_list(values: Collection[object], max_items: int = 8) -> str:
    """Format the first `max_items` values, followed by the count of the remainder."""
    text = ", ".join(format_value(value) for value in islice(values, max_items))
    if len(values) <= max_items:
        return text
    return f"{text} and {len(values) - max_items:,} more"


def format_count(count: float, noun: str) -> str:
    """Format a rounded count with the singular or plural of `noun`."""
    if round(count) == 1:
        return f"1 {noun}"
    return f"{count:,.0f} {noun}s"


def make_unknown_name_error(
    argument: str, name: object, noun: str, valid_names: Iterable[object]
) -> InputError:
    """Make the error for a `name` that is not in `valid_names`, suggesting the closest match."""
    choices = list(valid_names)
    matches = get_close_matches(str(name), [str(choice) for choice in choices], n=1)
    suggestion = ""
    if matches and matches[0] != str(name):
        suggestion = f" Did you mean {matches[0]!r}?"
    return InputError(
        argument,
        f"there is no {noun} {format_value(name)}.{suggestion} "
        f"Choose from {format_list(choices, _MAX_LISTED_NAMES)}.",
    )


def make_missing_value_error(argument: str, row: int, prefix: str = "") -> InputError:
    """Make the error for a missing value. `prefix` locates the value within its row."""
    return InputError(argument, f"{prefix}the value is missing.", row, MISSING_VALUE_REMEDY)


def check_limit(argument: str, count: int, limit: int, plural_noun: str, remedy: str) -> None:
    """Raise if `count` exceeds `limit`."""
    if count > limit:
        raise InputError(
            argument, f"{count:,} {plural_noun} are past the limit of {limit:,}.", remedy=remedy
        )


def import_optional(module_name: str, extra: str, argument: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the `extra` to install."""
    try:
        return import_module(module_name)
    except ImportError:
        package_name = module_name.partition(".")[0]
        raise InputError(
            argument,
            f"this needs {package_name}, which is not installed. In imvpy's source directory, "
            f'run: pip install ".[{extra}]"',
        ) from None
