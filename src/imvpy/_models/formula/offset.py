"""Evaluate a formula's offset() terms, which enter the event's log-odds with a coefficient of 1."""

import numpy as np

from imvpy._model_selection.model import FitOptions
from imvpy._models.formula.factors import evaluate_factors
from imvpy._models.formula.parser import Formula
from imvpy._types import Array
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import InputError, format_list

# Fewer distinct values between 0 and 1 may be an indicator, or the log-odds of a few categories.
_MIN_PROBABILITY_VALUES = 5


def evaluate_offset(formula: Formula, data: Dataset, options: FitOptions) -> Array | None:
    """Return the (n_rows,) sum of the formula's offsets, or None if it has none."""
    if not formula.offset_terms:
        return None
    if options.fits_subsets:
        raise formula.make_error(
            "an offset is not a feature, so it has no Shapley value. To attribute to the score x, "
            "write x in place of offset(x)."
        )
    _check_outcome(formula, data)
    offsets = formula.select_offsets()
    # With `impute`, a missing value gives NaN, so that the error below does not advise imputation.
    numeric_factors = evaluate_factors(
        offsets, data, impute=True, selection=offsets.factors
    ).numeric
    total = np.zeros(len(data))
    for factor in offsets.factors:
        name = formula.restore_column_names(factor)
        values = numeric_factors.get(factor.expr)
        if values is None or values.shape[1] != 1:
            raise formula.make_error(
                f"{name} is not one number a row. Give it a numeric column of log-odds."
            )
        missing_mask = np.isnan(values[:, 0])
        if missing_mask.any():
            problem = f"{name} has a missing value, and an offset is not imputed."
            row = int(missing_mask.argmax())
            raise InputError(formula.argument_name, problem, row, remedy="Use {drop}.")
        _check_not_probabilities(formula, name, values[:, 0])
        total += values[:, 0]
    return total


def _check_not_probabilities(formula: Formula, name: str, values: Array) -> None:
    """Raise if a plain column lies between 0 and 1, as log-odds hardly ever do."""
    column = name.removeprefix("offset(").removesuffix(")")
    is_plain_column = column.isidentifier() or column.startswith("`")
    if not is_plain_column or values.min() < 0 or values.max() > 1:
        return
    if len(np.unique(values)) >= _MIN_PROBABILITY_VALUES:
        raise formula.make_error(
            f"an offset is log-odds, but {column} lies between 0 and 1. For probabilities, write "
            f"offset(logit({column})). If these are log-odds, write offset(1 * {column})."
        )


def _check_outcome(formula: Formula, data: Dataset) -> None:
    """Require two classes and a known event. An offset makes the fit depend on which is the event."""
    classes = data.target.classes
    if len(classes) > 2:
        raise formula.make_error(
            f"an offset needs an outcome with two classes, and there are {len(classes)}. Merge "
            "classes, or write x in place of offset(x)."
        )
    if data.target.is_event_arbitrary:
        raise InputError(
            formula.argument_name,
            f"an offset is the log-odds of the event, which the labels {format_list(classes)} "
            "leave ambiguous.",
            remedy="Name the label that the offset refers to with {positive}.",
        )
