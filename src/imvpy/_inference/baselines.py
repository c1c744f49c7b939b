"""The baselines that need neither data nor a fit: a constant probability, and a uniform guess."""

from collections.abc import Sequence

import numpy as np

from imvpy._core.contrasts import Contrast
from imvpy._core.probability_sources import (
    CheckedProbabilities,
    ProbabilitySource,
    UniformProbabilities,
)
from imvpy._types import Label
from imvpy._validation.errors import InputError
from imvpy._validation.parameters import TRAINING_PREVALENCE, UNIFORM, check_number


def make_fixed_baseline(
    reference: Label, models: Sequence[ProbabilitySource], contrast: Contrast, n_rows: int
) -> ProbabilitySource:
    """Return the probabilities of `reference`, which `Settings.get_reference` has validated."""
    if reference == TRAINING_PREVALENCE:
        raise InputError(
            "baseline",
            f"{TRAINING_PREVALENCE!r} needs the training rows, which saved predictions lack. Give "
            "the training prevalence as a number, or as a model.",
        )
    if contrast.is_binary:
        constant = 0.5 if reference == UNIFORM else check_number(reference, "baseline")
        return CheckedProbabilities(np.broadcast_to(constant, n_rows))
    if reference == UNIFORM:
        return UniformProbabilities(models)
    raise InputError(
        "baseline",
        f"{reference!r} is one probability, but there are {contrast.n_classes} classes.",
        remedy="Use {uniform}, or add a model that gives every row the same probabilities.",
    )
