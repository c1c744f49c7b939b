"""The roles that options assign to columns: the outcome and the variables of the study design."""

from dataclasses import dataclass
from enum import Enum, auto


class ValueType(Enum):
    """How the cells of a column are parsed."""

    NUMBERS = auto()
    # Normalised, so that "Yes" equals "yes". Codes are replaced by their value labels.
    CLASSES = auto()
    # Compared as written.
    IDENTIFIERS = auto()
    # Numbers or dates.
    PERIODS = auto()


class ColumnRole(Enum):
    """A role that an option assigns to a column.

    Reading, joining, the library's keyword arguments and the option names in errors all derive
    from these members. A new design option needs one member, and its field in `options`.

    Attributes
    ----------
    argument
        The library's parameter that receives the column.
    option_field
        The field of the options class that names the column.
    value_type
        How the cells are parsed.
    is_repeatable
        Whether the role can have several columns.
    """

    OUTCOME = ("y", "outcome", ValueType.CLASSES)
    WEIGHT = ("sample_weight", "weight", ValueType.NUMBERS)
    GROUP = ("groups", "group", ValueType.IDENTIFIERS, True)
    STRATUM = ("strata", "strata", ValueType.IDENTIFIERS)
    FOLD = ("folds", "fold", ValueType.IDENTIFIERS)
    SUBGROUP = ("by", "by", ValueType.CLASSES, True)
    LEVEL = ("fit_by", "fit_by", ValueType.CLASSES)
    FREQUENCY = ("frequency_weight", "frequency", ValueType.NUMBERS)
    TRIALS = ("trials", "trials", ValueType.NUMBERS)
    TIME = ("time", "time", ValueType.PERIODS)
    IMPUTATION = ("imputations", "imputation", ValueType.IDENTIFIERS)
    # The command line consumes these two columns, so the library never receives them.
    SEED = ("seeds", "seed_column", ValueType.IDENTIFIERS)
    FOLLOW_UP = ("follow_up", "follow_up", ValueType.NUMBERS)

    def __init__(
        self, argument: str, option_field: str, value_type: ValueType, is_repeatable: bool = False
    ) -> None:
        self.argument = argument
        self.option_field = option_field
        self.value_type = value_type
        self.is_repeatable = is_repeatable


@dataclass(frozen=True)
class RoleKey:
    """Identifies one column of a role. `index` is above 0 only for a repeatable role."""

    role: ColumnRole
    index: int = 0

    @property
    def argument_name(self) -> str:
        """The column's name in `InputError.argument`, such as "groups" or "groups[1]"."""
        if self.index == 0:
            return self.role.argument
        return f"{self.role.argument}[{self.index}]"


OUTCOME_KEY = RoleKey(ColumnRole.OUTCOME)
