"""Matching of probability columns to classes, by column name or by position."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Final, NamedTuple

import numpy as np

from imvpy._types import Array, Label
from imvpy._validation.errors import InputError, format_list, format_value
from imvpy._validation.labels import Factor, encode_classes, sort_labels
from imvpy._validation.probabilities import ROW_SUM_TOLERANCE, Probabilities

# A `compute_order_evidence` result up to this size is treated as rounding error.
_ORDER_EVIDENCE_TOLERANCE: Final = 1e-6


class _NamePattern(NamedTuple):
    """The text around the class label in column names, such as the prefix "p_" in "p_cat"."""

    prefix: str
    suffix: str

    def format_name(self, label_text: str) -> str:
        return self.prefix + label_text + self.suffix

    def extract_label(self, name: str) -> str:
        """Return the text between the prefix and the suffix, or "" if `name` does not match."""
        label_text = name[len(self.prefix) : len(name) - len(self.suffix)]
        if name == self.format_name(label_text):
            return label_text
        return ""


def format_class_label(label: object) -> str:
    """Format a label as it would appear in a column name."""
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    return str(label)


def _normalize_class_label(label: object) -> str:
    """Format a label without case or punctuation, since R replaces spaces and hyphens by dots."""
    return re.sub(r"[\W_]+", "_", format_class_label(label).strip().casefold())


def match_columns[Name: Label](
    columns: Sequence[Name], labels: Sequence[Label]
) -> dict[Name, Label] | None:
    """Map columns to classes, by a name pattern under which every label has a column.

    A column that matches the pattern but no label maps to the class that its name implies.
    Return None if there is no such pattern.
    """
    if not labels:
        return None
    exact_matches = _match_formatted_columns(columns, labels, format_class_label)
    return exact_matches or _match_formatted_columns(columns, labels, _normalize_class_label)


def _match_formatted_columns[Name: Label](
    columns: Sequence[Name], labels: Sequence[Label], format_label: Callable[[object], str]
) -> dict[Name, Label] | None:
    """Implement `match_columns`, comparing columns and labels as `format_label` formats them."""
    label_by_text = {format_label(label): label for label in labels}
    if len(label_by_text) < len(labels):
        return None
    name_by_column = {column: format_label(column) for column in columns}
    pattern = _find_name_pattern(name_by_column.values(), list(label_by_text))
    if pattern is None:
        return None

    has_string_labels = any(isinstance(label, str) for label in labels)
    class_by_column: dict[Name, Label] = {}
    for column, name in name_by_column.items():
        label_text = pattern.extract_label(name)
        if not label_text:
            continue
        if label_text in label_by_text:
            class_by_column[column] = label_by_text[label_text]
        elif label_text.isdecimal() and not has_string_labels:
            class_by_column[column] = int(label_text)
        elif pattern.prefix or pattern.suffix:
            class_by_column[column] = label_text
        else:
            class_by_column[column] = column
    return class_by_column


def _find_name_pattern(names: Iterable[str], label_texts: Sequence[str]) -> _NamePattern | None:
    """Return the shortest pattern under which every label has one of `names`, or None."""
    distinct_names = set(names)
    longest_label = max(label_texts, key=len)
    # The lookahead also finds overlapping occurrences.
    occurrence_regex = re.compile(f"(?={re.escape(longest_label)})")
    candidates = {
        _NamePattern(name[: match.start()], name[match.start() + len(longest_label) :])
        for name in distinct_names
        for match in occurrence_regex.finditer(name)
    }
    for pattern in sorted(candidates, key=lambda item: (len(item.prefix + item.suffix), item)):
        if all(pattern.format_name(text) in distinct_names for text in label_texts):
            return pattern
    return None


def infer_column_classes(model: Probabilities, labels: Sequence[Label]) -> list[Label] | None:
    """Return the class of each of a model's columns, or None if their names do not give it."""
    columns = model.columns
    if columns is None or _are_default_column_names(columns):
        return None
    if len(set(columns)) < len(columns):
        raise InputError(model.name, f"the columns {format_list(columns)} name a class twice.")

    class_by_column = match_columns(columns, labels)
    if class_by_column is not None and len(class_by_column) == len(columns):
        # Stata numbers its columns pr1, pr2, ... whatever the labels are, so a number with a
        # prefix or suffix does not identify an unobserved class.
        may_be_numbered_by_position = any(
            label not in labels
            and not isinstance(label, str)
            and format_class_label(column) != format_class_label(label)
            for column, label in class_by_column.items()
        )
        if may_be_numbered_by_position:
            return None
        return list(class_by_column.values())

    names = {format_class_label(column) for column in columns}
    unmatched_labels = [label for label in labels if format_class_label(label) not in names]
    if len(unmatched_labels) < len(labels):
        raise InputError(
            model.name,
            f"no column is named for the class {format_list(unmatched_labels)}; the columns are "
            f"{format_list(columns)}. Name each column for its class.",
        )
    return None


def _are_default_column_names(columns: list[Label]) -> bool:
    """Return whether `columns` are the names that pandas or Polars gives to an array's columns."""
    indices = range(len(columns))
    return columns in (list(indices), [f"column_{index}" for index in indices])


def make_unresolved_classes_error(
    labels: Sequence[Label], model: Probabilities, outcome_name: str
) -> InputError:
    """Make the error for columns that cannot be matched to the observed `labels`."""
    return InputError(
        model.name,
        f"it has {model.values.shape[1]} columns, but {outcome_name} has {len(labels):,} labels: "
        f"{format_list(labels)}.",
        remedy="Name the class of each column, in order, with {classes}.",
    )


def align_columns(
    model: Probabilities, classes: Sequence[Label], event_index: int | None = None
) -> Probabilities:
    """Order a model's columns as `classes`, or select the column of ``classes[event_index]``."""
    n_classes = len(classes)
    if model.values.ndim == 1:
        if event_index is not None:
            return model
        return _broadcast_uniform_constant(model, n_classes)
    if model.values.shape[1] != n_classes:
        raise InputError(
            model.name,
            f"it has {model.values.shape[1]} columns for {n_classes} classes: "
            f"{format_list(classes)}.",
            remedy="Give one column per class, and list them all with {classes}.",
        )
    column_classes = infer_column_classes(model, classes) or classes
    column_indices = {label: index for index, label in enumerate(column_classes)}
    column_order = [column_indices[label] for label in classes]
    if event_index is not None:
        return replace(model, selection=column_order[event_index])
    if column_order == sorted(column_order):
        return model
    return replace(model, selection=np.array(column_order))


def _broadcast_uniform_constant(model: Probabilities, n_classes: int) -> Probabilities:
    """Broadcast the constant ``1 / n_classes`` to (n_rows, n_classes). Raise for other vectors."""
    if model.constant is None or abs(model.constant * n_classes - 1) > ROW_SUM_TOLERANCE:
        raise InputError(
            model.name,
            f"one probability per row cannot describe {n_classes} classes. "
            "Give one column per class.",
        )
    return replace(model, values=np.broadcast_to(model.constant, (len(model.values), n_classes)))


def compute_order_evidence(
    classes: Sequence[Label], outcome: Factor, model: Probabilities
) -> float:
    """Measure the evidence that unnamed columns are in sorted order and not that of `classes`.

    Return the total probability of the observed classes under the sorted order, minus the total
    under the order of `classes`. It is 0 if the column order is not in doubt.
    """
    sorted_classes = sort_labels(classes)
    if list(classes) == sorted_classes or model.values.ndim == 1:
        return 0.0
    if infer_column_classes(model, classes) is not None:
        return 0.0
    probabilities, _ = model.read(slice(None))
    rows = np.arange(len(outcome))
    declared_total = probabilities[rows, encode_classes(outcome, classes)].sum()
    sorted_total = probabilities[rows, encode_classes(outcome, sorted_classes)].sum()
    return float(sorted_total - declared_total)


def check_column_order(
    classes: Sequence[Label], model_names: Sequence[Label], order_evidence: Array
) -> None:
    """Raise if a model's unnamed columns appear to be in sorted order and not that of `classes`.

    `order_evidence`, shape (n_models,), holds totals of `compute_order_evidence`.
    """
    for model_name, evidence in zip(model_names, order_evidence, strict=True):
        if evidence > _ORDER_EVIDENCE_TOLERANCE:
            raise InputError(
                f"predictions[{format_value(model_name)}]",
                "its columns seem to follow the sorted labels, as scikit-learn's do, and not the "
                f"outcome's own order ({format_list(classes)}). Pass a DataFrame whose columns are "
                "named for their classes, or give their order with classes=.",
            )
