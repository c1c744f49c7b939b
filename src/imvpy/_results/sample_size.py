"""The table of `Comparison.estimate_sample_size`, and the validation of its arguments."""

import math
from collections.abc import Mapping
from numbers import Real

import pandas as pd

from imvpy._inference.sample_size import SampleSizeTarget, estimate_sample_sizes
from imvpy._results.tables import ComparisonTables
from imvpy._validation.errors import InputError, format_value

# Their variance is not inversely proportional to one number of units.
_UNSUPPORTED_DESIGNS = {
    "seeds": "no sample size is estimated, since more rows do not reduce the variance between "
    "seeds. Compare one seed's predictions, to plan for those fitted models.",
    "imputations": "no sample size is estimated, since the interval also depends on the number of "
    "imputations. Compare one imputed copy, to plan for complete data.",
    "time": "no sample size is estimated, since more periods and more rows in a period reduce the "
    "variance differently. Simulate the planned series.",
    "groups": "no sample size is estimated for two groupings, since either could grow. If they are "
    "nested, pass only the outer one, which gives the same interval.",
}


def make_sample_size_table(
    tables: ComparisonTables,
    *,
    width: float | None = None,
    power: float | None = None,
    imv: float | None = None,
) -> pd.DataFrame:
    """Return the keys of the main table, with the sizes that give `width` or `power`."""
    level = tables.settings.confidence_level
    target = read_sample_size_target(width, power, imv, level)
    units = tables.estimates.statistics.units
    check_sample_size_design(
        {
            "seeds": units.seeds is not None,
            "imputations": units.imputations is not None,
            "time": units.periods is not None,
            "groups": len(units.clusters) > 1,
        }
    )
    sizes = estimate_sample_sizes(tables.estimates, tables.intervals, target, level)
    columns = {name: values.ravel() for name, values in sizes._asdict().items()}
    if not units.clusters:
        del columns["n_groups"]
    n_keys = list(tables.main_table).index("imv")
    return tables.main_table.iloc[:, :n_keys].assign(**columns)


def read_sample_size_target(
    width: object, power: object, imv: object, confidence_level: float
) -> SampleSizeTarget:
    if (width is None) == (power is None):
        raise InputError("width", "expected either width or power. Pass exactly one of them.")
    if width is not None and imv is not None:
        raise InputError(
            "imv", "it applies only to power. Omit it, or pass power in place of width."
        )
    if imv == 0:
        raise InputError("imv", "no sample size detects 0. Pass the smallest IMV that matters.")
    return SampleSizeTarget(
        _read_number(width, "width", 0, math.inf),
        _read_number(power, "power", 1 - confidence_level, 1),
        _read_number(imv, "imv", -0.5, 1),
    )


def _read_number(value: object, argument_name: str, lower: float, upper: float) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not lower < float(value) < upper:
        raise InputError(
            argument_name,
            f"expected a number with {lower:g} < {argument_name} < {upper:g}, got "
            f"{format_value(value)}.",
        )
    return float(value)


def check_sample_size_design(is_used: Mapping[str, bool]) -> None:
    """Raise for a design in `_UNSUPPORTED_DESIGNS`. "groups" stands for several groupings."""
    for argument_name, message in _UNSUPPORTED_DESIGNS.items():
        if is_used[argument_name]:
            raise InputError(argument_name, message)
