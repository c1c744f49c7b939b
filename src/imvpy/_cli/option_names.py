"""The command-line option that corresponds to each options field and library argument."""

from imvpy._cli.column_roles import ColumnRole, RoleKey

# The fields that the items command exposes under another name.
ITEMS_OPTION_NAMES = {"outcome": "--response", "feature": "--items"}


def format_option_name(field_name: str) -> str:
    """Return the option for a field of an options class: "--follow-up" for "follow_up"."""
    return "--" + field_name.replace("_", "-")


def _map_role_arguments() -> dict[str, str]:
    """Map the `InputError.argument` of each column role to its option."""
    option_names = {}
    for role in ColumnRole:
        option_name = format_option_name(role.option_field)
        option_names[role.argument] = option_name
        if role.is_repeatable:
            option_names[RoleKey(role, 1).argument_name] = option_name
    return option_names


_OPTION_BY_ARGUMENT = _map_role_arguments() | {
    "baseline": "--baseline",
    "budget": "--budget",
    "cache": "--cache",
    "cause": "--positive",
    "classes": "--classes",
    "confidence_level": "--confidence-level",
    "cv": "--folds",
    "epsilon": "--epsilon",
    "factors": "--factor",
    "features": "--feature",
    "horizon": "--horizon",
    "imv": "--target-imv",
    "items": "--items",
    "n_jobs": "--jobs",
    "pos_label": "--positive",
    "power": "--target-power",
    "prior": "--prior",
    "repeats": "--repeats",
    "width": "--target-width",
}


def get_option_name(argument: str) -> str:
    """Return the option for a library argument, or `argument` itself if it has none."""
    return _OPTION_BY_ARGUMENT.get(argument, argument)


# The text for each placeholder in the remedy of a note or an error. The library's counterpart,
# with the same keys, is PYTHON_OPTIONS.
REMEDY_OPTIONS = {
    "budget": f"{get_option_name('budget')} 512",
    "cause": get_option_name("cause"),
    "classes": get_option_name("classes"),
    "drop": "--drop-missing",
    "epsilon": get_option_name("epsilon"),
    "hold_out": "--hold-out rows",
    "horizon": f"{get_option_name('follow_up')} and {get_option_name('horizon')}",
    "features": get_option_name("features"),
    "frequency": "--frequency",
    "groups": "--group",
    "imputations": "--imputation",
    "independent": "--independent",
    "time": "--time",
    "items": "--items",
    "trials": "--trials",
    "uniform": "--baseline uniform",
    "weight": "--weight",
    "impute": "",
    "logits": "--logits",
    "positive": get_option_name("pos_label"),
}
