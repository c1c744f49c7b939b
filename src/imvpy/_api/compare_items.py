"""Compare item-response models on held-out responses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Literal

import numpy as np
from sklearn.base import clone

from imvpy._api.item_tables import (
    reshape_to_long,
    select_long_items,
)
from imvpy._api.preparation import SplitOptions, prepare_cross_validation, read_fitting_problem
from imvpy._core.contrasts import OneVsRest, Threshold
from imvpy._core.log_likelihood import EPSILON
from imvpy._model_selection.cross_validation import ExecutionOptions
from imvpy._model_selection.mixed_formats import MixedFormatPredictions
from imvpy._model_selection.out_of_fold import OutOfFoldPredictions, predict_out_of_fold
from imvpy._models.irt.diagnostics import ResponseSummary, correlate_within_factors
from imvpy._models.irt.item_model import ItemMeans
from imvpy._models.irt.item_response import ItemResponse
from imvpy._models.irt.response_checks import (
    ITEM_MODELS,
    factorize_identifiers,
)
from imvpy._progress import with_elapsed_time
from imvpy._results.comparison import Comparison
from imvpy._results.tables import score_predictions
from imvpy._types import (
    ArrayLike,
    Column,
    ContrastName,
    FilePath,
    FoldsLike,
    ItemModelName,
    Label,
    ModelLike,
    Table,
)
from imvpy._validation.errors import InputError, format_value
from imvpy._validation.features import Features
from imvpy._validation.metadata import MetadataArguments
from imvpy._validation.parameters import Settings, check_choice, check_model_names

ITEM_MEANS = "item means"


@with_elapsed_time("Computing")
def compare_items(
    responses: Table | ArrayLike,
    models: Sequence[ItemModelName] | Mapping[str, ModelLike] = ("Rasch", "2PL"),
    *,
    person: str = "id",
    item: str = "item",
    response: str = "resp",
    items: Sequence[Label] | None = None,
    factors: Mapping[str, Sequence[Label]] | None = None,
    baseline: Label = "previous",
    cv: FoldsLike = 5,
    random_state: int | None = 0,
    n_jobs: int | None = None,
    cache: FilePath | None = None,
    contrast: ContrastName | None = "threshold",
    classes: ArrayLike | None = None,
    pos_label: Label = None,
    sample_weight: Column | None = None,
    groups: Column | None = None,
    strata: Column | None = None,
    by: Column | None = None,
    missing: Literal["raise", "drop"] = "drop",
    confidence_level: float = 0.95,
    epsilon: float = EPSILON,
    verbose: bool | None = None,
) -> Comparison:
    """Compare item-response models by holding out responses, with intervals clustered by person.

    Parameters
    ----------
    responses : table
        A long table, with a row for each response. Without a `response` column it is read as wide:
        a row for each person, and each column an item unless another argument names it.
    models : sequence or mapping, default ("Rasch", "2PL")
        Values of `ItemResponse`'s ``model``, or a mapping from names to those, `ItemResponse`
        objects, formulas or other estimators. They are preceded by ``"item means"``, which predicts
        each item's response frequencies.
    person : str, default "id"
        The column of persons. A wide table needs none.
    item : str, default "item"
        The column of items.
    response : str, default "resp"
        The column of responses.
    items : sequence, optional
        The items to use. The other columns of a wide table are then covariates, which formulas may
        use. By default, the items of `factors`, or else all.
    factors : mapping, optional
        Each dimension's items. It adds a form of the last model with these correlated dimensions.
    baseline : "previous", "prevalence" or a model's name, default "previous"
        What each model is compared with.
    cv : int, splitter or iterable, default 5
        A number of folds, over which each person's responses are distributed, or any splitter.
    random_state : int or None, default 0
        Seeds the folds.
    n_jobs : int, optional
        The number of fits to run in parallel. -1 uses every core.
    cache : path, optional
        A directory in which to cache completed fits.
    contrast : {"threshold", "one_vs_rest", "pairwise"}, default "threshold"
        How more than two categories are scored. An item counts only in the thresholds of its scale.
    classes : sequence, optional
        The categories, from lowest to highest.
    pos_label : label, optional
        The correct response, if it cannot be inferred from the labels.
    sample_weight : array-like or column name, optional
        Sampling weights, the same in all of a person's rows.
    groups : array-like or column name, optional
        A second clustering variable, such as the school. Give `item` to generalise to new items too.
    strata : array-like or column name, optional
        A survey's strata, whose clusters are the persons.
    by : array-like, column name or list of them, optional
        Subgroups to score separately. Give `item` for results by item.
    missing : {"drop", "raise"}, default "drop"
        How to handle a long table's incomplete rows. A wide table's missing values are always skipped.
    confidence_level : float, default 0.95
        The intervals' nominal coverage.
    epsilon : float, default 1e-9
        Probabilities are clipped to ``[epsilon, 1 - epsilon]``.
    verbose : bool, optional
        Whether to show a progress bar. By default one appears after two seconds.

    Returns
    -------
    Comparison
        As from `cross_compare`, and ``items`` describes the items. With ``by=item``,
        ``across_subgroups()`` gives the mean over items.

    Raises
    ------
    InputError
        If the table cannot be read as responses, or a model cannot be fitted to them.

    See Also
    --------
    ItemResponse : The models.

    References
    ----------
    Domingue, Rahal, Faul, Freese, Kanopka, Rigos, Stenhaug and Tripathi (2025). PLOS ONE 20(3)
    e0316491. https://doi.org/10.1371/journal.pone.0316491

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> correct = rng.logistic(size=(200, 10)) < rng.normal(size=(200, 1))
    >>> compare_items(correct).table["model"].tolist()
    ['item means', 'Rasch', '2PL']
    """
    check_choice(missing, "missing", ("raise", "drop"))
    settings = Settings(
        baseline, contrast, classes, pos_label, False, missing, confidence_level, epsilon
    )
    resolved_models = _resolve_models(models, person, item)
    if factors is not None:
        resolved_models |= _make_multidimensional_model(resolved_models, factors)
    settings.get_model_pairs(list(resolved_models))
    if isinstance(items, str):
        items = [items]

    features = Features.read(responses, "responses")
    if response in features.names:
        features.find_columns([person, item], "responses")
        if items is not None:
            features = select_long_items(features, item, items)
        table = features.table
    else:
        if items is None and factors is not None:
            items = list(dict.fromkeys(chain.from_iterable(factors.values())))
        subgroups = by if isinstance(by, list) else [by]
        column_arguments = [sample_weight, groups, strata, *subgroups]
        metadata_columns = [argument for argument in column_arguments if np.isscalar(argument)]
        table = reshape_to_long(features, person, item, response, metadata_columns, items)

    clusters: Column = person if groups is None else [person, groups]
    problem = read_fitting_problem(
        resolved_models,
        table,
        response,
        # Each row is one response, and may be a fraction of a point.
        MetadataArguments(sample_weight, clusters, strata, by=by, frequency_weight=1.0),
        settings,
        SplitOptions(cv, random_state, "rows", key_column=item),
    )
    runner = prepare_cross_validation(problem, ExecutionOptions(n_jobs, cache, verbose))
    data = runner.data
    persons, item_labels = factorize_identifiers(data.features, person, item)
    summary = ResponseSummary(
        persons, item_labels.sort_categories(), data.codes, data.target.classes
    )
    scales, scale_index = summary.find_scales()
    if len(scales) > 1 and isinstance(data.target.contrast, OneVsRest):
        raise InputError(
            "contrast",
            "the items have different scales, so one_vs_rest would score them on categories that "
            "they cannot reach. Use threshold or pairwise.",
        )

    predictions = predict_out_of_fold(runner)
    del problem, runner, data  # They hold the table, and each model's copy of its identifiers.
    predictions = _describe_items(predictions, summary, list(resolved_models.values()))
    if len(scales) > 1 and isinstance(predictions.data.target.contrast, Threshold):
        predictions = MixedFormatPredictions.from_scales(predictions, scales, scale_index)
    return Comparison(score_predictions(predictions, settings))


def _make_multidimensional_model(
    models: Mapping[str, object], factors: Mapping[str, Sequence[Label]]
) -> dict[str, ItemResponse]:
    """Return the last of `models` with the dimensions `factors`, under its new name."""
    name, last = list(models.items())[-1]
    if not isinstance(factors, Mapping):
        raise InputError(
            "factors", 'expected each dimension\'s items, as in {"verbal": ["a", "b"]}.'
        )
    if not isinstance(last, ItemResponse):
        raise InputError(
            "factors",
            f"it extends the last model, but {format_value(name)} is not an item-response model. "
            "List one last.",
        )
    return {f"{name}, {len(factors)} dimensions": clone(last).set_params(factors=factors)}


def _describe_items(
    predictions: OutOfFoldPredictions, summary: ResponseSummary, models: Sequence[object]
) -> OutOfFoldPredictions:
    """Add the table of items, and the notes on any that look miscoded."""
    all_items = [summary.items.categories.tolist()]
    correlations = overall_correlations = correlate_within_factors(summary, all_items)
    model_notes = []
    for model, notes in zip(models, predictions.model_notes, strict=True):
        model_correlations = overall_correlations
        if isinstance(model, ItemResponse) and model.factors:
            # With dimensions, an item need only be related to its own.
            correlations = correlate_within_factors(summary, list(model.factors.values()))
            model_correlations = correlations
        if isinstance(model, ItemResponse) and model.model in ("Rasch", "1PL"):
            notes = notes + summary.note_reversed_items(model_correlations)
        model_notes.append(notes)
    data = predictions.data
    data_notes = (*summary.note_unrelated_items(correlations), *summary.note_rare_categories())
    return replace(
        predictions,
        data=replace(data, notes=data.notes + data_notes),
        model_notes=model_notes,
        item_table=summary.make_table(correlations),
        footer=summary.format_footer(),
    )


def _resolve_models(
    models: Sequence[ItemModelName] | Mapping[str, ModelLike], person: Label, item: Label
) -> dict[str, Any]:
    """Return the item means and then `models`, with each model name replaced by its estimator."""
    named_models: list[tuple[str, Any]]
    if isinstance(models, Mapping):
        named_models = list(models.items())
    elif isinstance(models, str):
        named_models = [(models, models)]
    else:
        named_models = [(model, model) for model in models]
    check_model_names([ITEM_MEANS, *(name for name, _ in named_models)], "models")

    resolved: dict[str, Any] = {ITEM_MEANS: ItemMeans(person, item)}
    # Only in a mapping is any other string a formula. In a sequence, ItemResponse rejects it.
    allows_formulas = isinstance(models, Mapping)
    for name, model in named_models:
        is_string = isinstance(model, str)
        if is_string and (model in ITEM_MODELS or not allows_formulas):
            resolved[name] = ItemResponse(model, person=person, item=item)
        elif isinstance(model, ItemResponse) and (model.person, model.item) == ("id", "item"):
            resolved[name] = clone(model).set_params(person=person, item=item)
        else:
            resolved[name] = model
    return resolved
