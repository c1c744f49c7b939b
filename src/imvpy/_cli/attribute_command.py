"""The ``attribute`` command: compute the Shapley value of each feature of one model."""

from typing import Any

from imvpy._cli.formula_option import parse_formula_option
from imvpy._cli.messages import MessageLog
from imvpy._cli.options import DEFAULT_MODEL, AttributeOptions
from imvpy._cli.training_data import TrainingData
from imvpy._cli.undeclared_copies import ATTRIBUTE_IMPUTATION_REMEDY
from imvpy._models.builtin import BuiltinModel
from imvpy._validation.errors import InputError
lazy from imvpy._api.attribute import attribute
lazy from imvpy._results.attribution import Attribution


def attribute_features(
    file: str, options: AttributeOptions, message_log: MessageLog
) -> Attribution:
    """Attribute the IMV of the model in --model or --formula to its features."""
    if options.imputation:
        raise InputError("--imputation", ATTRIBUTE_IMPUTATION_REMEDY)
    if options.model and options.formula:
        raise InputError(
            "--formula", "a formula defines a separate model. Give --model or --formula, not both."
        )
    terms = parse_formula_option(options.formula or "", options.outcome).terms

    # BuiltinModel is accepted by the library but is not part of its public ModelLike type.
    model: Any
    if terms:
        data = TrainingData(file, options, message_log, formulas=[terms], needs_features=False)
        model = data.replace_value_labels(terms)
    else:
        data = TrainingData(file, options, message_log, formulas=[], needs_features=True)
        model = BuiltinModel(options.model or DEFAULT_MODEL, data.feature_names)
    with data.parsed.locate_errors():
        return attribute(model, budget=options.budget, **data.make_keyword_arguments())
