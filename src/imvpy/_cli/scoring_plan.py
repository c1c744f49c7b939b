"""Decide the models, classes and positive label for ``imvpy compare``, from the rows scanned."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from imvpy._cli.design_options import parse_baseline
from imvpy._cli.model_columns import ModelColumns
from imvpy._cli.prediction_files import PredictionFiles
from imvpy._io.header import normalize_name
from imvpy._io.table import FileTable
from imvpy._types import Label
from imvpy._validation.errors import InputError, format_list, format_value
from imvpy._validation.labels import sort_labels
from imvpy._validation.target import order_classes

type CategoryOrder = tuple[Label, ...]


class ModelSource(NamedTuple):
    """The file and the columns that hold one model's predictions."""

    file_index: int
    model: ModelColumns


class ScoringPlan(NamedTuple):
    """What to score: each model's source by its name in the result, and how to read the outcome."""

    sources: dict[str, ModelSource]
    classes: list[Label] | None
    pos_label: Label | None


def make_scoring_plan(files: PredictionFiles) -> ScoringPlan:
    """Return the plan that the rows scanned so far imply."""
    resolver = files.outcome_reader.outcome_resolver
    category_order = _find_common_order(files.category_orders)
    labels = sort_labels(list(files.observed_labels), category_order)
    classes = resolver.resolve_classes(files.options, labels)
    models_by_file = [
        detector.detect_models(classes or labels, resolver.value_labels)
        for detector in files.detectors
    ]
    sources = _name_models(files, models_by_file)

    models = [source.model for source in sources.values()]
    class_lists = [model.classes for model in models if model.classes]
    if class_lists:
        if classes is None:
            classes = _order_model_classes(files, class_lists[0], category_order)
        _check_model_classes(files.tables, sources.values(), classes)

    # Only a column of event probabilities depends on which class is positive.
    has_event_column = any(model.classes is None for model in models)
    pos_label = resolver.resolve_pos_label(classes or labels, reject_ambiguous=has_event_column)
    return ScoringPlan(sources, classes, pos_label)


def log_scoring_plan(files: PredictionFiles, plan: ScoringPlan) -> None:
    """Log the columns and the positive label that were selected automatically."""
    for file_index, detector in enumerate(files.detectors):
        detector.log_selection(
            [source.model for source in plan.sources.values() if source.file_index == file_index]
        )
    if plan.pos_label is not None and files.options.positive is None:
        files.tables[0].read_options.log_message(
            f"The event is {format_value(plan.pos_label)}, which the file codes as 1."
        )


def resolve_baseline(files: PredictionFiles, plan: ScoringPlan) -> str | float:
    """Return the model that --baseline names, in any letter case or by its file.

    Without a unique match, return a probability, or a keyword for the library to interpret or reject.
    """
    baseline = files.options.baseline
    if baseline in plan.sources:
        return baseline
    matches = [name for name in plan.sources if normalize_name(name) == normalize_name(baseline)]
    if not matches and len(files.tables) > 1:
        file_labels = _make_file_labels(files.tables)
        for name, source in plan.sources.items():
            if baseline in (file_labels[source.file_index], files.tables[source.file_index].name):
                matches.append(name)
    if len(matches) == 1:
        return matches[0]
    return parse_baseline(baseline, plan.sources)


def _find_common_order(orders: Collection[CategoryOrder]) -> CategoryOrder | None:
    """Return the longest of `orders` if every other is a subsequence of it, or else None."""
    if not orders:
        return None
    longest_order = max(orders, key=len)
    for order in orders:
        if order != tuple(label for label in longest_order if label in order):
            return None
    return longest_order


def _order_model_classes(
    files: PredictionFiles, classes: list[Label], category_order: CategoryOrder | None
) -> list[Label]:
    """Sort a model's `classes`, by the outcome's `category_order` if that includes all of them."""
    location = files.outcome_reader.outcome_resolver.location
    contrast = files.options.contrast
    if files.category_orders and category_order is None and contrast == "threshold":
        first_order, second_order, *_ = sorted(map(format_list, files.category_orders))
        raise InputError(
            location,
            f"its ordered categories differ between parts: [{first_order}] and [{second_order}]. "
            "List them from lowest to highest with --classes.",
        )
    if category_order is not None and not set(classes) <= set(category_order):
        category_order = None
    return order_classes(classes, category_order, contrast, location)


def _check_model_classes(
    tables: Sequence[FileTable], sources: Collection[ModelSource], classes: list[Label]
) -> None:
    """Raise `InputError` if a model has class probabilities for a set other than `classes`."""
    for source in sources:
        model = source.model
        if model.classes and set(model.classes) != set(classes):
            raise InputError(
                tables[source.file_index].name,
                f"the classes of {format_list(model.columns)} are {format_list(model.classes)}, not "
                f"{format_list(classes)}. Give every model a column for each class.",
            )


def _make_file_labels(tables: Sequence[FileTable]) -> list[str]:
    """Return each file's stem, or each file's full name if the stems are not unique."""
    stems = [Path(table.name.removesuffix(".gz")).stem for table in tables]
    if len(set(stems)) == len(stems):
        return stems
    return [table.name for table in tables]


def _name_models(
    files: PredictionFiles, models_by_file: Sequence[Sequence[ModelColumns]]
) -> dict[str, ModelSource]:
    """Name each model after its column, or after its file if that is empty or ambiguous."""
    name_counts = Counter(
        normalize_name(model.name) for models in models_by_file for model in models
    )
    requested_spellings = {normalize_name(name): name for name in files.requested_names}
    file_labels = _make_file_labels(files.tables)

    sources: dict[str, ModelSource] = {}
    for file_index, models in enumerate(models_by_file):
        for model in models:
            name = model.name
            if name not in files.requested_names:
                name = requested_spellings.get(normalize_name(name), name)
            is_ambiguous = len(models_by_file) > 1 and name_counts[normalize_name(model.name)] > 1
            is_only_model = len(models) == 1
            if not name or (is_only_model and (is_ambiguous or len(model.columns) > 1)):
                name = file_labels[file_index]
            elif is_ambiguous:
                name = f"{file_labels[file_index]}:{name}"
            if name in sources:
                name = ", ".join(model.columns)
            sources[name] = ModelSource(file_index, model)

    if not sources:
        raise InputError(
            ", ".join(table.name for table in files.tables),
            "no column holds probabilities, which lie between 0 and 1. Name one with --model; "
            "add --logits for logits, and divide percentages by 100. To fit models on raw "
            "data, use imvpy evaluate.",
        )
    return _sort_sources(sources, list(requested_spellings))


def _sort_sources(
    sources: Mapping[str, ModelSource], normalized_names: Sequence[str]
) -> dict[str, ModelSource]:
    """Order the models as --model lists their first columns. Without it, keep the files' order."""
    rank_by_name = {name: rank for rank, name in enumerate(normalized_names)}

    def get_rank(model_name: str) -> int:
        first_column = sources[model_name].model.columns[0]
        return rank_by_name.get(normalize_name(first_column), 0)

    return {name: sources[name] for name in sorted(sources, key=get_rank)}
