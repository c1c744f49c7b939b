"""Validation of scalar parameters, model names and the options shared by the public calls."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Final, NamedTuple

from imvpy._core.contrasts import CONTRASTS
from imvpy._core.log_likelihood import EPSILON
from imvpy._types import Label
from imvpy._validation.errors import (
    MAX_MODELS,
    InputError,
    check_limit,
    format_list,
    format_value,
    make_unknown_name_error,
)
from imvpy._validation.labels import check_classes

# The values of `baseline` that are keywords and not model names.
PREVALENCE: Final = "prevalence"
PREVIOUS: Final = "previous"
TRAINING_PREVALENCE: Final = "training_prevalence"
UNIFORM: Final = "uniform"


def check_number(value: Any, argument: str) -> float:
    """Return a real scalar as a float."""
    if isinstance(value, float):
        return float(value)
    if not isinstance(value, str | bytes) and getattr(value, "ndim", 0) == 0:
        try:
            if hasattr(value, "item"):
                return float(value.item())
            return float(value)
        except TypeError, ValueError:
            pass
    raise InputError(argument, f"expected a single number, not {format_value(value)}.")


def check_between(value: object, argument: str, lower: float, upper: float = math.inf) -> float:
    """Return `value` as a float in the open interval (lower, upper)."""
    # The type test saves a function call in the scalar API, whose calls take microseconds.
    if type(value) is not float:
        value = check_number(value, argument)
    if lower < value < upper:
        return value
    upper_condition = "finite" if upper == math.inf else f"below {upper:g}"
    raise InputError(
        argument, f"{value!r} is out of range. Use a number above {lower:g} and {upper_condition}."
    )


def check_epsilon(epsilon: object) -> float:
    """Return the clipping threshold for probabilities as a float in (0, 0.5)."""
    return check_between(epsilon, "epsilon", 0, 0.5)


def check_likelihood(value: object, argument: str) -> float:
    """Return a geometric mean likelihood as a float in (0, 1]."""
    if type(value) is not float:
        value = check_number(value, argument)
    if not 0 < value <= 1:
        raise InputError(
            argument,
            f"{value!r} is not a likelihood. Pass a geometric mean likelihood, above 0 and at "
            "most 1, such as ll(y, p); for a log loss, pass exp(-loss).",
        )
    return value


def check_count(value: object, argument: str, minimum: int) -> int:
    """Return `value` as an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(
            argument, f"{format_value(value)} is not allowed. Use an integer of at least {minimum}."
        )
    return int(value)


def check_choice(value: object, argument: str, choices: Collection[object]) -> None:
    """Raise if `value` is not in `choices`."""
    if value not in choices:
        raise InputError(
            argument, f"{format_value(value)} is not an option. Choose from {format_list(choices)}."
        )


def check_bounds(bounds: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Return the lower and upper bounds of the coin weight from ``((lower, upper),)``."""
    try:
        ((lower, upper),) = bounds
        lower = float(lower)
        upper = float(upper)
    except TypeError, ValueError:
        raise InputError(
            "bounds", f"expected ((lower, upper),), not {format_value(bounds)}."
        ) from None
    if not 0.5 <= lower < upper < 1:
        raise InputError(
            "bounds", f"expected 0.5 <= lower < upper < 1, got lower={lower!r}, upper={upper!r}."
        )
    return lower, upper


def check_model_names(model_names: Sequence[Label], argument: str) -> None:
    """Raise if `model_names` is empty, is longer than `MAX_MODELS` or has a duplicate."""
    if not model_names:
        raise InputError(argument, "there are no models. Give at least one.")
    check_limit(argument, len(model_names), MAX_MODELS, "models", "Compare fewer at a time.")
    for index, name in enumerate(model_names):
        if name in model_names[:index]:
            raise InputError(
                argument, f"{format_value(name)} is named twice. Give each model a unique name."
            )


class ModelPair(NamedTuple):
    """The model indices of one comparison. A baseline of None is the scored rows' prevalence."""

    baseline: int | None
    model: int


@dataclass
class Settings:
    """Validated options, as documented in `compare`."""

    baseline: Label = PREVALENCE
    contrast: str | None = None
    # Any array-like on construction; afterwards a list of distinct labels, or None.
    classes: Any = None
    pos_label: Label = None
    logits: bool = False
    missing: str = "raise"
    confidence_level: float = 0.95
    epsilon: float = EPSILON
    seeds: bool = False

    def __post_init__(self) -> None:
        check_choice(self.contrast, "contrast", (None, *CONTRASTS))
        check_choice(self.logits, "logits", (False, True))
        check_choice(self.seeds, "seeds", (False, True))
        self.classes = check_classes(self.classes)
        self.confidence_level = check_between(self.confidence_level, "confidence_level", 0, 1)
        self.epsilon = check_epsilon(self.epsilon)
        if hasattr(self.baseline, "__len__") and not isinstance(self.baseline, str | tuple):
            raise InputError(
                "baseline", "expected a name. Add the baseline to the models and name it."
            )

    def get_model_pairs(self, model_names: Sequence[Label]) -> list[ModelPair]:
        """Pair each model with its baseline."""
        self._check_baseline_unambiguous(model_names)
        indices = range(len(model_names))
        if self.baseline in model_names:
            if len(model_names) == 1:
                raise InputError(
                    "baseline", f"{format_value(self.baseline)} is the only model. Add another."
                )
            baseline_index = model_names.index(self.baseline)
            return [
                ModelPair(baseline_index, index) for index in indices if index != baseline_index
            ]
        if self.baseline == PREVALENCE:
            return [ModelPair(None, index) for index in indices]
        if self.baseline == PREVIOUS:
            previous_indices = [None, *indices]
            return [ModelPair(previous_indices[index], index) for index in indices]
        if self.get_reference(model_names) != PREVALENCE:
            return [ModelPair(len(model_names), index) for index in indices]
        keywords = [PREVALENCE, PREVIOUS, UNIFORM, TRAINING_PREVALENCE]
        raise make_unknown_name_error("baseline", self.baseline, "model", [*model_names, *keywords])

    def get_reference(self, model_names: Sequence[Label]) -> Label:
        """Return the baseline that is not one of the models: a keyword or a constant probability."""
        if self.baseline in model_names:
            return PREVALENCE
        if isinstance(self.baseline, Real) and not isinstance(self.baseline, Integral):
            return check_between(self.baseline, "baseline", 0, 1)
        if self.baseline in (UNIFORM, TRAINING_PREVALENCE):
            return self.baseline
        return PREVALENCE

    def _check_baseline_unambiguous(self, model_names: Sequence[Label]) -> None:
        """Raise if a model is named after a baseline keyword that the comparison uses."""
        keywords: list[str] = []
        if self.baseline == PREVALENCE:
            keywords = [PREVALENCE]
        elif self.baseline == PREVIOUS:
            # The first model has no predecessor, so its baseline is the prevalence.
            keywords = [PREVALENCE, PREVIOUS]
        for keyword in keywords:
            if keyword in model_names:
                raise InputError(
                    "baseline",
                    f"{keyword!r} is both a model and a kind of baseline. Rename the model.",
                )
