"""Detect which columns of a predictions file are models, from the rows read so far."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from imvpy._cli.complementary_columns import find_complementary_pairs, match_binary_columns
from imvpy._cli.options import CompareOptions
from imvpy._cli.role_reader import RoleReader
from imvpy._io.arrow import read_vectors
from imvpy._io.header import is_unnamed_column
from imvpy._io.label_parsing import normalize_class_label
from imvpy._io.number_parsing import parse_numbers
from imvpy._io.table import Chunk
from imvpy._types import Array, Label
from imvpy._validation.class_columns import match_columns
from imvpy._validation.errors import MAX_MODELS, InputError, check_limit, format_list
from imvpy._validation.labels import parse_truth_value
from imvpy._validation.probabilities import ROW_SUM_TOLERANCE

_MAX_CANDIDATE_COLUMNS = 20 * MAX_MODELS
# Up to this fraction of invalid cells, a column is a model with errors, not another variable.
_MAX_INVALID_FRACTION = 0.1
# A chunk must have more rows than this to show that a column is text.
_TEXT_DETECTION_ROWS = 20
# With more classes than this, the search for a class without a column is skipped.
_MAX_DIAGNOSED_CLASSES = 100
# The mean distance from 1 of the sum of two rounded class columns is below this.
_MAX_MEAN_SUM_ERROR = 0.02
# A column of vectors is detected as a model if at least this fraction of them sum to 1.
_MIN_NORMALIZED_FRACTION = 0.5
_SELECT_MODELS_REMEDY = "Choose some with --model."


class ModelColumns(NamedTuple):
    """One model's predictions: a column of probabilities or of vectors, or one column per class.

    `classes` gives the class of each column or vector entry. It is None for a single column of
    event probabilities.
    """

    name: str
    columns: list[str]
    classes: list[Label] | None = None
    is_vector: bool = False


@dataclass
class _CellCounts:
    """Running counts that show whether a column holds probabilities."""

    finite_count: int = 0
    invalid_count: int = 0
    has_fractions: bool = False

    def add_values(self, values: Array, unreadable_count: int, are_logits: bool) -> None:
        """Count a chunk's `values`, of shape ``(n_rows,)``, with NaN where missing or unreadable."""
        is_finite = np.isfinite(values)
        is_valid = is_finite if are_logits else (values >= 0) & (values <= 1)
        finite_count = int(np.count_nonzero(is_finite))
        self.finite_count += finite_count
        self.invalid_count += finite_count - int(np.count_nonzero(is_valid)) + unreadable_count
        if not self.has_fractions:
            self.has_fractions = bool((is_valid & (values != np.floor(values))).any())

    @property
    def has_probabilities(self) -> bool:
        max_invalid_count = max(1, _MAX_INVALID_FRACTION * self.finite_count)
        return self.has_fractions and self.invalid_count <= max_invalid_count


class ModelColumnDetector:
    """Finds the models among the columns of one file.

    `requested_names` are the names in --model, for all files. `baseline_name` is --baseline if
    that can be a column.
    """

    def __init__(
        self,
        reader: RoleReader,
        requested_names: Sequence[str],
        baseline_name: str | None,
        options: CompareOptions,
    ) -> None:
        table = reader.table
        self._table = table
        self._options = options
        self.requested_columns = [
            column for column in map(table.find_column, requested_names) if column
        ]
        self._baseline_column = table.find_column(baseline_name) if baseline_name else None

        excluded_columns = {*reader.assigned_columns, *reader.ignored_columns, *table.index_columns}
        self._candidate_columns = [
            column
            for column in table.columns
            if column not in excluded_columns and not is_unnamed_column(column)
        ]
        check_limit(
            table.name,
            len(self._candidate_columns),
            _MAX_CANDIDATE_COLUMNS,
            "columns",
            _SELECT_MODELS_REMEDY,
        )
        self._first_chunk: Chunk | None = None
        self._cell_counts: dict[str, _CellCounts] = {}
        if not requested_names:
            self._cell_counts = {column: _CellCounts() for column in self._candidate_columns}

    def scan_chunk(self, chunk: Chunk) -> None:
        """Update each candidate column's counts with the rows of `chunk`."""
        if self._first_chunk is None:
            self._first_chunk = chunk
        for column, counts in list(self._cell_counts.items()):
            values, unreadable_rows, _ = parse_numbers(chunk, column)
            is_mostly_text = 2 * len(unreadable_rows) > len(values)
            if is_mostly_text and len(values) > _TEXT_DETECTION_ROWS:
                # Parsing text as numbers is slow, so later chunks skip this column.
                del self._cell_counts[column]
            else:
                counts.add_values(values, len(unreadable_rows), self._options.logits)

    def detect_models(
        self, labels: Sequence[Label], value_labels: Mapping[Label, Label]
    ) -> list[ModelColumns]:
        """Return the file's models in column order, given the outcome's labels and value labels."""
        columns = self._candidate_columns
        if self._options.model:
            columns = self.requested_columns

        models = self._detect_class_column_models(columns, labels, value_labels)
        for column in columns:
            vector_model = self._make_vector_model(column, labels)
            if vector_model is not None:
                models.append(vector_model)
        if not models and 2 < len(labels) <= _MAX_DIAGNOSED_CLASSES:
            self._check_missing_class_columns(columns, labels)
        event_columns = self._select_event_columns(columns, models)
        paired_models = self._detect_complementary_models(event_columns, labels)
        models += paired_models
        for column in _exclude_model_columns(event_columns, paired_models):
            models.append(ModelColumns(column, [column]))
        return sorted(models, key=lambda model: columns.index(model.columns[0]))

    def _select_event_columns(
        self, columns: Sequence[str], class_models: Sequence[ModelColumns]
    ) -> list[str]:
        """Return the columns outside `class_models` that each hold a model's event probabilities."""
        selected = _exclude_model_columns(columns, class_models)
        if not self._options.model:
            if class_models:
                selected = [column for column in selected if column == self._baseline_column]
            else:
                selected = [column for column in selected if self._has_probabilities(column)]
        check_limit(
            self._table.name,
            len(selected),
            MAX_MODELS,
            "probability columns",
            _SELECT_MODELS_REMEDY,
        )
        for column in selected:
            # The lookup raises InputError if the header has this name more than once.
            self._table.find_column(column.partition(" (again")[0])
        return selected

    def _detect_complementary_models(
        self, columns: Sequence[str], labels: Sequence[Label]
    ) -> list[ModelColumns]:
        """Return one model for each pair of `columns` that sum to 1.

        Raise `InputError` if a pair's names do not state its classes, unless --model lists it.
        """
        chunk = self._first_chunk
        assert chunk is not None
        if self._options.logits or len(labels) > 2 or len(columns) < 2:
            return []
        models = []
        for pair in find_complementary_pairs(chunk, columns):
            class_by_column = match_binary_columns(pair, labels)
            if class_by_column is not None:
                _, event_column = class_by_column
                classes = list(class_by_column.values())
                models.append(ModelColumns(event_column, list(class_by_column), classes))
            elif not self._options.model:
                first, second = map(shlex.quote, pair)
                raise InputError(
                    self._table.name,
                    f"the columns {format_list(pair)} sum to 1, so they are one model, but their "
                    "names do not identify the classes. Select the probability of the event, with "
                    f"--model {first} or --model {second}.",
                )
        return models

    def _has_probabilities(self, column: str) -> bool:
        # A baseline is a model even if it holds only 0 and 1.
        if column == self._baseline_column:
            return True
        return column in self._cell_counts and self._cell_counts[column].has_probabilities

    def _compute_sum_error(self, columns: Sequence[str]) -> float:
        """Return the mean absolute difference between 1 and the row sums of the first chunk."""
        chunk = self._first_chunk
        assert chunk is not None
        row_sums = sum(parse_numbers(chunk, column).values for column in columns)
        return float(np.nansum(np.abs(row_sums - 1))) / len(chunk.frame)

    def _detect_class_column_models(
        self, columns: Sequence[str], labels: Sequence[Label], value_labels: Mapping[Label, Label]
    ) -> list[ModelColumns]:
        """Return one model for each set of columns that are named after the classes."""
        models = []
        remaining_columns = list(columns)
        while class_by_column := _match_class_columns(remaining_columns, labels, value_labels):
            remaining_columns = [
                column for column in remaining_columns if column not in class_by_column
            ]
            class_columns = self._select_class_columns(class_by_column, labels)
            if self._is_single_model(class_columns):
                classes = [class_by_column[column] for column in class_columns]
                name = _infer_model_name(class_columns, classes)
                models.append(ModelColumns(name, class_columns, classes))
        return models

    def _select_class_columns(
        self, class_by_column: Mapping[str, Label], labels: Sequence[Label]
    ) -> list[str]:
        """Return the observed classes' columns, and unobserved ones' if they bring sums nearer 1."""
        observed_columns = [column for column, label in class_by_column.items() if label in labels]
        unobserved_columns = [
            column
            for column in class_by_column
            if column not in observed_columns
            and (column in self.requested_columns or self._has_probabilities(column))
        ]
        if not unobserved_columns or self._options.classes:
            return observed_columns
        if self._options.logits:
            raise InputError(
                self._table.name,
                f"the columns {format_list(unobserved_columns)} could be classes that do not occur "
                "in the outcome. List the classes with --classes.",
            )
        all_columns = observed_columns + unobserved_columns
        if self._compute_sum_error(all_columns) < self._compute_sum_error(observed_columns):
            return all_columns
        return observed_columns

    def _is_single_model(self, class_columns: Sequence[str]) -> bool:
        """Return whether columns that are named after classes form one model."""
        if len(class_columns) != 2:
            return len(class_columns) > 2
        # With an outcome of 0 and 1, the columns p0 and p1 are two models unless they sum to 1.
        # Logits have no fixed sum, so they are two models if --model lists them.
        if self._options.logits:
            return not self._options.model
        return self._compute_sum_error(class_columns) <= _MAX_MEAN_SUM_ERROR

    def _make_vector_model(self, column: str, labels: Sequence[Label]) -> ModelColumns | None:
        """Return the model in a column of probability vectors, or None for any other column."""
        chunk = self._first_chunk
        assert chunk is not None
        vectors = read_vectors(chunk, column)
        if vectors is None or vectors.shape[1] < 2:
            return None
        if column not in self.requested_columns:
            is_normalized = np.abs(vectors.sum(axis=1) - 1) <= ROW_SUM_TOLERANCE
            if self._options.logits or is_normalized.mean() < _MIN_NORMALIZED_FRACTION:
                return None

        entry_count = vectors.shape[1]
        classes = self._infer_vector_classes(entry_count, labels)
        if classes is None:
            raise InputError(
                chunk.format_location(column),
                f"the order of the classes {format_list(labels)} among its {entry_count} vector "
                "entries is unknown. List the classes in that order with --classes.",
            )
        return ModelColumns(column, [column], classes, is_vector=True)

    def _infer_vector_classes(
        self, entry_count: int, labels: Sequence[Label]
    ) -> list[Label] | None:
        """Return the class of each vector entry, or None if `labels` do not determine it."""
        if self._options.classes:
            return list(labels)
        has_text_labels = any(
            isinstance(label, str) and parse_truth_value(label) is None for label in labels
        )
        if len(labels) == entry_count and not has_text_labels:
            return sorted(labels)  # type: ignore[type-var]
        if set(labels) <= set(range(entry_count)):
            return list(range(entry_count))
        return None

    def _check_missing_class_columns(self, columns: Sequence[str], labels: Sequence[Label]) -> None:
        """Raise `InputError` if there are columns for several classes but not for all."""
        matched_labels = [label for label in labels if match_columns(columns, [label])]
        missing_labels = [label for label in labels if label not in matched_labels]
        if not missing_labels or len(matched_labels) < 2:
            return
        # Models are often numbered, so columns that end in 0 and 1 need not be classes.
        if all(parse_truth_value(label) is not None for label in matched_labels):
            return
        if match_columns(columns, matched_labels):
            raise InputError(
                self._table.name,
                f"there are columns for the classes {format_list(matched_labels)}, but none for "
                f"{format_list(missing_labels)}. Add a column for each class, or correct the outcome.",
            )

    def log_selection(self, models: Sequence[ModelColumns]) -> None:
        """Log which of the file's columns are scored as `models`, and which are left out."""
        table = self._table
        for model in models:
            if len(model.columns) > 1:
                table.read_options.log_message(
                    f"Scored the class columns {format_list(model.columns, 20)} of {table.name} "
                    "as one model."
                )
        if self._options.model:
            return

        sentences = []
        single_columns = [model.name for model in models if len(model.columns) == 1]
        if single_columns:
            sentences.append(
                f"Probability columns in {table.name}: {format_list(single_columns, 20)}."
            )
        unused_columns = _exclude_model_columns(self._candidate_columns, models)
        if unused_columns:
            sentences.append(f"Left out {format_list(unused_columns, 30)}.")
        if sentences:
            table.read_options.log_message(" ".join([*sentences, "Choose others with --model."]))


def _exclude_model_columns(columns: Sequence[str], models: Sequence[ModelColumns]) -> list[str]:
    """Return the `columns` that belong to none of `models`."""
    used_columns = {column for model in models for column in model.columns}
    return [column for column in columns if column not in used_columns]


def _infer_model_name(class_columns: Sequence[str], classes: Sequence[Label]) -> str:
    """Return the words that the names share (IP in IP_Event and IP_Nonevent), or their prefix."""
    # --predictions writes MODEL_CLASS, where MODEL can be a formula.
    stems = {
        column.removesuffix(f"_{label}")
        for column, label in zip(class_columns, classes, strict=True)
    }
    if len(stems) == 1:
        return stems.pop().lstrip(".")
    word_lists = [re.split(r"[\W_]+", column) for column in class_columns]
    shared_words = [
        word for word in word_lists[0] if word and all(word in words for words in word_lists)
    ]
    if shared_words:
        return "_".join(shared_words)
    # The first and last names in sorted order have the prefix that is common to all.
    prefix = min(class_columns)
    last_name = max(class_columns)
    while not last_name.startswith(prefix):
        prefix = prefix[:-1]
    return prefix


def _match_class_columns(
    columns: Sequence[str], labels: Sequence[Label], value_labels: Mapping[Label, Label]
) -> dict[str, Label]:
    """Map one set of columns to the classes in their names, by label or else by code."""
    label_by_column = match_columns(columns, labels)
    if label_by_column:
        return {column: normalize_class_label(label) for column, label in label_by_column.items()}
    if not value_labels:
        return {}
    code_by_label = {label: code for code, label in value_labels.items()}
    codes = [code_by_label.get(label, label) for label in labels]
    code_by_column = match_columns(columns, codes) or {}
    return {column: value_labels.get(code, code) for column, code in code_by_column.items()}
