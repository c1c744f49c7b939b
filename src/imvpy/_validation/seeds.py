"""Models that are given as one set of predictions for each training seed."""

from collections.abc import Mapping, Sized
from typing import Any

from imvpy._types import Label
from imvpy._validation.arrays import is_table
from imvpy._validation.errors import MAX_REPLICATES, InputError, check_limit, format_value
from imvpy._validation.metadata import Argument, MetadataArguments
from imvpy._validation.probabilities import Probabilities


def _has_length(value: Any) -> bool:
    return isinstance(value, Sized) and getattr(value, "ndim", 1) > 0


def check_not_seeds(model: Argument, n_rows: int) -> None:
    """Raise if `model` is a list of arrays that each have the rows, and so is not itself the rows."""
    value = model.value
    if not isinstance(value, list | tuple) or len(value) in (0, n_rows):
        return
    if getattr(value[0], "ndim", 0) and len(value[0]) == n_rows:
        raise InputError(
            model.name,
            f"it holds {len(value):,} sets of predictions for the {n_rows:,} rows. If there is one "
            "for each training seed, add seeds=True. If there is one for each class, make them the "
            "columns of one array.",
        )


def split_seeds(model: Argument, n_rows: int) -> list[Argument]:
    """Return each seed's predictions. A constant, a vector or a column is a deterministic model."""
    value = model.value
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, str) or not _has_length(value):
        return [model]
    first = None if is_table(value) else next(iter(value), None)
    if first is not None and not _has_length(first):
        return [model]
    is_named = isinstance(first, str) or (
        isinstance(first, list | tuple) and all(isinstance(name, str) for name in first)
    )
    if first is None or not (is_named or len(first) == n_rows):
        raise InputError(
            model.name,
            f"with seeds, expected a sequence with each seed's predictions for the {n_rows:,} "
            "rows. Pass a list of them, or an array whose first axis is the seed. For a "
            "deterministic model of several classes, repeat its predictions.",
        )
    if len(value) == 1:
        raise InputError(
            model.name,
            "it has one seed, so the variance among seeds is unknown. Give at least two or, for a "
            "deterministic model, repeat its predictions.",
        )
    check_limit(model.name, len(value), MAX_REPLICATES, "seeds", "Put the seeds on the first axis.")
    return [Argument(f"{model.name}[{index}]", seed) for index, seed in enumerate(value)]


def check_seed_counts(
    models: Mapping[Label, list[Probabilities]], arguments: MetadataArguments
) -> None:
    """Raise unless the models that have seeds have the same number of them, at least two."""
    if arguments.imputations is not None:
        raise InputError(
            "seeds",
            "it cannot be combined with imputations. Train on each copy with a different seed, "
            "and pass only the imputations, whose variance then includes the seeds'.",
        )
    counts = {name: len(seeds) for name, seeds in models.items() if len(seeds) > 1}
    if not counts:
        raise InputError(
            "seeds",
            "every model has one seed, so their variance is unknown. Give predictions from at "
            "least two, or omit the option for an interval that holds for these fits alone.",
        )
    first_name, first_count = next(iter(counts.items()))
    for name, seeds in models.items():
        if len(seeds) not in (1, first_count):
            raise InputError(
                "seeds",
                f"{format_value(first_name)} has {first_count} seeds, but {format_value(name)} has "
                f"{len(seeds)}. Give each model the same number, and repeat the predictions of a "
                "deterministic one.",
            )
