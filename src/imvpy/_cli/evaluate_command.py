"""The ``evaluate`` command: cross-validate models on a table of features."""

from typing import Any

from imvpy._cli.design_options import parse_baseline
from imvpy._cli.formula_option import parse_formula_option
from imvpy._cli.messages import MessageLog
from imvpy._cli.options import DEFAULT_MODEL, EvaluateOptions
from imvpy._cli.saved_predictions import check_predictions_option, save_predictions
from imvpy._cli.training_data import TrainingData
from imvpy._models.builtin import BuiltinModel
from imvpy._results.comparison import Comparison
from imvpy._validation.parameters import check_model_names
lazy from imvpy._api.cross_compare import cross_compare


def evaluate_models(file: str, options: EvaluateOptions, message_log: MessageLog) -> Comparison:
    """Cross-validate the models in --model and --formula, and compare them."""
    check_predictions_option(options)
    builtin_names = options.model
    if not options.model and not options.formula:
        builtin_names = [DEFAULT_MODEL]
    formulas = [parse_formula_option(text, options.outcome) for text in options.formula]
    formula_names = [formula.name for formula in formulas]
    check_model_names([*builtin_names, *formula_names], "--model")

    data = TrainingData(
        file,
        options,
        message_log,
        formulas=[formula.terms for formula in formulas],
        needs_features=bool(builtin_names),
    )
    # BuiltinModel is accepted by the library but is not part of its public ModelLike type.
    models: dict[str, Any] = {
        name: BuiltinModel(name, data.feature_names) for name in builtin_names
    }
    for formula in formulas:
        models[formula.name] = data.replace_value_labels(formula.terms)
    # --baseline previous depends on the order of the models on the command line.
    ordered_names = options.interleave_models(builtin_names, formula_names)
    if ordered_names:
        models = {name: models[name] for name in ordered_names}

    classes = data.reader.outcome_resolver.resolve_classes(options, data.outcome_labels)
    with data.parsed.locate_errors():
        result = cross_compare(
            models,
            baseline=parse_baseline(options.baseline, models),
            contrast=options.contrast,
            classes=classes,
            epsilon=options.epsilon,
            **data.make_keyword_arguments(),
        )
    if options.predictions:
        save_predictions(data, result, options, message_log)
    return result
