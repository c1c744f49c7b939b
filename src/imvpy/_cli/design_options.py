"""Validate and translate the options that describe the design and the baseline."""

from collections.abc import Collection

from imvpy._cli.column_roles import ColumnRole, RoleKey
from imvpy._cli.option_names import format_option_name
from imvpy._cli.options import CommonOptions, CompareOptions
from imvpy._validation.errors import InputError

_EXPAND_COUNTS = "Give each observation its own row."
_REPEATS_REMEDY = "Train on each copy with a different seed, and give only --imputation."
# Two options fields that exclude each other, and the remedy.
_UNSUPPORTED_COMBINATIONS = (
    ("time", "strata", "Omit --strata, which is conservative, or score each period with --by."),
    ("imputation", "frequency", _EXPAND_COUNTS),
    ("imputation", "trials", _EXPAND_COUNTS),
    ("seed_column", "imputation", _REPEATS_REMEDY),
    ("trials", "follow_up", "Give each status its own row, with its count in --frequency."),
)


def check_design_options(options: CommonOptions) -> None:
    """Raise `InputError` if an option lacks one that it requires, or has one that it excludes."""
    if (options.follow_up is None) != (options.horizon is None):
        raise InputError(
            "--follow-up", "--follow-up and --horizon require each other. Give both or neither."
        )
    for first, second, remedy in _UNSUPPORTED_COMBINATIONS:
        if getattr(options, first, None) and getattr(options, second, None):
            raise InputError(
                format_option_name(first),
                f"it cannot be combined with {format_option_name(second)}. {remedy}",
            )
    if isinstance(options, CompareOptions) and options.seed_column and not options.id:
        raise InputError(
            "--seed-column", "the seeds' rows are matched by a key column. Name it with --id."
        )


def get_copy_key(options: CommonOptions) -> RoleKey | None:
    """Return the key of the column that labels stacked copies, or None if no option names one."""
    for role in (ColumnRole.IMPUTATION, ColumnRole.SEED):
        if getattr(options, role.option_field, None):
            return RoleKey(role)
    return None


def make_independence_arguments(options: CommonOptions) -> dict[str, int]:
    """Return the library's keyword arguments that state that each row is one observation."""
    if options.independent and not (options.frequency or options.trials or options.imputation):
        return {ColumnRole.FREQUENCY.argument: 1}
    return {}


def parse_baseline(text: str, model_names: Collection[str]) -> str | float:
    """Return --baseline as a constant probability if it is a number and not a model's name."""
    if text in model_names:
        return text
    try:
        return float(text)
    except ValueError:
        return text
