"""Parse cells as labels: outcomes, groups, subgroups, identifiers and categories."""

import re
import unicodedata
from collections.abc import Sequence
from datetime import date, time
from decimal import Decimal
from functools import cached_property

import numpy as np
import pandas as pd

from imvpy._io.header import normalize_name
from imvpy._io.number_parsing import (
    CODE_PAIR,
    DECIMAL_NUMBER,
    NA_MARKERS,
    WORD_JOINER,
    check_no_spreadsheet_errors,
)
from imvpy._io.table import Chunk, FileTable, is_nested_column
from imvpy._io.unsupported_types import make_nested_column_error as make_nested_column_error
from imvpy._types import Array, Label
from imvpy._validation.errors import MAX_CATEGORIES, MAX_SUBGROUPS, format_value
from imvpy._validation.labels import (
    Factor,
    argsort_labels,
    factorize_labels,
    make_label_index,
    parse_truth_value,
)

# The second alternative is for R, which writes 100000 as 1e+05.
_INTEGER = re.compile(
    r"(?P<digits>0|-?[1-9]\d*)([.,]0{1,2})?|(?P<scientific>-?[1-9]([.,]\d+)?e\+\d\d)"
)
_MAX_INTEGER_LENGTH = 99
_DATE_AT_MIDNIGHT = re.compile(r"(?P<date>\d{4}-\d\d-\d\d)[ T]00:00:00(\.0+)?")
# The comma in 1,234 may be a thousands separator.
_ENDS_WITH_DIGIT_GROUP = re.compile(r".*,\d{3}")


def normalize_label(cell: Label) -> Label:
    """Strip text, and give an integer or a date one form, however it was stored. 007 stays text."""
    if isinstance(cell, str):
        return _normalize_text(cell)
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, date | time):
        return _normalize_text(str(cell))
    if isinstance(cell, float | Decimal):
        if float(cell).is_integer():
            return int(cell)
        return float(cell)
    return cell


def _normalize_text(text: str) -> Label:
    # macOS and Windows encode an accented letter with different code points.
    text = unicodedata.normalize("NFC", text.strip()).replace(WORD_JOINER, "")
    if len(text) <= _MAX_INTEGER_LENGTH and (integer_match := _INTEGER.fullmatch(text)):
        if integer_match["digits"]:
            return int(integer_match["digits"])
        return normalize_label(Decimal(integer_match["scientific"].replace(",", ".")))
    date_match = _DATE_AT_MIDNIGHT.fullmatch(text)
    if date_match:
        return date_match["date"]
    return text


def normalize_class_label(cell: Label) -> Label:
    """Apply `normalize_label`, then parse decimal numbers and lower-case words such as Yes."""
    label = normalize_label(cell)
    if not isinstance(label, str):
        return label
    is_decimal = DECIMAL_NUMBER.fullmatch(label) and not label.endswith("%")
    if is_decimal and not _ENDS_WITH_DIGIT_GROUP.fullmatch(label):
        return normalize_label(float(label.replace(",", ".")))
    if parse_truth_value(label) is not None:
        return label.lower()
    return label


def get_code_names(table: FileTable, column: str) -> dict[Label, str]:
    """Return a unique name for each code of `column` that has a value label.

    The code is appended to a label that is a number, or that several codes share.
    """
    value_labels = table.value_labels.get(column, {})
    label_by_code = {
        normalize_class_label(code): normalize_class_label(label)
        for code, label in value_labels.items()
    }
    labels = list(label_by_code.values())
    names = {}
    for code, label in label_by_code.items():
        if label in (code, ""):
            continue
        if isinstance(label, str) and labels.count(label) == 1:
            names[code] = label
        else:
            names[code] = f"{label} ({code})"
    return names


class LabelReader:
    """Reads one column of labels consistently across chunks.

    With `is_identifier`, value labels are not applied, and decimals and truth values stay text.
    """

    def __init__(self, table: FileTable, column: str, is_identifier: bool = False) -> None:
        self.table = table
        self.column = column
        self.is_identifier = is_identifier
        self._normalize_label = normalize_class_label
        self._name_by_code: dict[Label, str] = {}
        if is_identifier:
            self._normalize_label = normalize_label
        else:
            self._name_by_code = get_code_names(table, column)
        self._na_labels = {"", *map(self._normalize_cell, table.get_na_values(column))}
        # The first spelling, in any chunk so far, of each float and of each case-folded string.
        self._first_spellings: dict[float | str, str] = {}

    def __call__(self, chunk: Chunk) -> pd.Categorical | Array:
        """Return the labels as a categorical, or as integers if they are stored as integers."""
        cells = chunk.frame[self.column]
        if is_nested_column(cells):
            raise make_nested_column_error(chunk, self.column)
        is_integer = isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "iu"
        if is_integer and self._na_labels == {""} and not self._name_by_code:
            return cells.to_numpy()

        factor = factorize_labels(cells, self.column)
        unique_values = factor.categories.tolist()
        check_no_spreadsheet_errors(chunk, self.column, unique_values)
        labels = list(map(self._normalize_cell, unique_values))
        if not self.is_identifier:
            self._check_number_spellings(unique_values, labels, chunk)
            self._log_similar_labels(labels)
        return self._make_categorical(factor, labels)

    def _normalize_cell(self, cell: Label) -> Label:
        """Normalize a label. Codes such as 2,4 stay text unless the comma is a decimal mark."""
        label = self._normalize_label(cell)
        if (
            isinstance(cell, str)
            and not isinstance(label, str)
            and self._is_code_list(cell.strip())
        ):
            return cell.strip()
        return label

    def _is_code_list(self, text: str) -> bool:
        """Return whether `text`, which has the form of a number, has a comma that separates codes."""
        if "," not in text:
            return False
        table = self.table
        decimal_mark = table.read_options.decimal or table.decimal_mark
        if decimal_mark:
            return decimal_mark == "."
        if table.has_conflicting_decimal_marks:
            return True
        return table.assumes_decimal_point and CODE_PAIR.fullmatch(text) is not None

    def _make_categorical(self, factor: Factor, labels: Sequence[Label]) -> pd.Categorical:
        """Recode `factor`, given the normalized label of each category. Equal labels are merged."""
        na_labels = self._na_labels | self._find_na_markers(set(labels))
        if factor.ordered_categories is None:
            sorted_labels = [labels[index] for index in argsort_labels(labels)]
        else:
            sorted_labels = list(map(self._normalize_cell, factor.ordered_categories))
        categories = list(dict.fromkeys(label for label in sorted_labels if label not in na_labels))

        new_codes = make_label_index(categories).get_indexer(make_label_index(labels))
        # A missing cell has the code -1, which selects the appended element.
        codes = np.append(new_codes, -1)[factor.codes]
        names = make_label_index(self._name_by_code.get(label, label) for label in categories)
        is_ordered = factor.ordered_categories is not None or bool(self._name_by_code)
        return pd.Categorical.from_codes(codes, names, ordered=is_ordered)

    def _check_number_spellings(
        self, unique_values: Sequence[Label], labels: Sequence[Label], chunk: Chunk
    ) -> None:
        """Raise if one number has two spellings: 1.1 and 1.10 differ as versions, not as doses."""
        for value, label in zip(unique_values[:MAX_SUBGROUPS], labels, strict=False):
            if not (isinstance(value, str) and isinstance(label, float)):
                continue
            spelling = value.strip().replace(",", ".")
            first_spelling = self._first_spellings.setdefault(label, spelling)
            if spelling != first_spelling:
                raise chunk.make_cell_error(
                    self.column,
                    chunk.find_first_row(self.column, value),
                    f"and {format_value(first_spelling)} are the same number. Use one spelling "
                    "or, if they are different labels, prefix each with a letter.",
                )

    def _log_similar_labels(self, labels: Sequence[Label]) -> None:
        """Log the first two labels that differ only in case, whitespace or final periods.

        This is not an error, because grades such as A and a may be distinct.
        """
        for label in labels[:MAX_CATEGORIES]:
            if not isinstance(label, str):
                continue
            first_spelling = self._first_spellings.setdefault(
                normalize_name(label).rstrip("."), label
            )
            if label != first_spelling:
                first, second = sorted([first_spelling, label])
                self._log_column_message(
                    f"read {format_value(first)} and {format_value(second)} as different labels. "
                    "If they are the same, use one spelling."
                )
                return

    def _find_na_markers(self, labels: set[Label]) -> set[str]:
        """Return the default NA markers in `labels` that denote missing values.

        NA is missing among numbers or truth values. Among other text it may be North America.
        """
        markers = {marker for marker in NA_MARKERS if marker in labels} - self._na_labels
        if not markers:
            return markers
        if not (any(map(self._is_text_label, labels)) or self._has_text_labels):
            return markers
        for marker in sorted(markers):
            self._log_column_message(
                f"read {marker!r} as a label. If it means a missing value, add --na {marker}."
            )
        return set()

    def _is_text_label(self, label: Label) -> bool:
        """Return whether `label` is a string other than an NA marker, a truth value or digits."""
        return (
            isinstance(label, str)
            and label not in self._na_labels
            and label not in NA_MARKERS
            and parse_truth_value(label) is None
            and not label.isdecimal()
        )

    @cached_property
    def _has_text_labels(self) -> bool:
        """Whether any chunk has a text label. This needs an additional pass over the file."""
        return any(
            self._is_text_label(self._normalize_cell(value))
            for value_counts in self.table.iter_value_counts(self.column)
            for value in value_counts.index
        )

    def _log_column_message(self, message: str) -> None:
        self.table.read_options.log_message(
            f"{self.table.name}, column {format_value(self.column)}: {message}"
        )
