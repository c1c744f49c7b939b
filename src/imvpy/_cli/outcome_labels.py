"""Resolve --classes and --positive against the labels of the outcome column."""

from collections.abc import Sequence

import pandas as pd

from imvpy._cli.column_roles import OUTCOME_KEY
from imvpy._cli.columns import ColumnValues, ParsedColumns
from imvpy._cli.input_tables import format_column_location
from imvpy._cli.options import CommonOptions, ScoringOptions
from imvpy._io.header import normalize_name
from imvpy._io.label_parsing import get_code_names, normalize_class_label
from imvpy._io.table import FileTable
from imvpy._types import Label
from imvpy._validation.errors import InputError, format_list, format_value
from imvpy._validation.labels import factorize_labels, parse_truth_value, sort_labels
from imvpy._validation.target import check_not_proportions

# With --trials, the library splits each row into its failures and its successes.
TRIAL_LABELS = (0, 1)


def list_distinct_labels(values: ColumnValues) -> list[Label]:
    """Return the labels that occur in `values`, in category order or else sorted."""
    if isinstance(values, pd.Categorical):
        return list(values.remove_unused_categories().categories.tolist())
    return sorted(pd.unique(values).tolist())


def check_outcome_proportions(parsed: ParsedColumns, allow_partial_credit: bool) -> None:
    """Raise `InputError` if the outcome holds proportions, which need --trials."""
    outcome = parsed.values[OUTCOME_KEY]
    if not isinstance(outcome, pd.Categorical) or outcome.ordered:
        return
    # The labels 0 and 1 are read as integers, so the library would not see a column of floats.
    if outcome.categories.inferred_type in ("floating", "mixed-integer-float"):
        outcome = outcome.rename_categories(outcome.categories.astype(float))
        with parsed.locate_errors():
            factor = factorize_labels(outcome, OUTCOME_KEY.argument_name)
            check_not_proportions(factor, allow_partial_credit)


class OutcomeLabelResolver:
    """Matches the labels given in options with those of one table's outcome.

    Attributes
    ----------
    value_labels
        The outcome's Stata, SPSS or SAS value labels, by code. Empty if it has none.
    """

    def __init__(self, table: FileTable, column: str, options: CommonOptions) -> None:
        self._table = table
        self._options = options
        self.location = format_column_location(table, column)
        self.value_labels: dict[Label, Label] = {**get_code_names(table, column)}

    def resolve_classes(
        self, options: ScoringOptions, labels: Sequence[Label]
    ) -> list[Label] | None:
        """Return the labels in --classes, whether repeated or comma-separated, or None if absent."""
        if not options.classes:
            if self.value_labels and options.contrast == "threshold":
                self._log_code_order()
            return None
        texts = options.classes
        if len(texts) == 1:
            texts = texts[0].split(",")
        return [self._match_label(text, labels) for text in texts]

    def resolve_pos_label(self, labels: Sequence[Label], *, reject_ambiguous: bool) -> Label | None:
        """Return the library's `pos_label` argument."""
        if self._options.horizon:
            # The outcome has already been recoded as 0 and 1.
            return None
        return self.resolve_event_label(labels, reject_ambiguous=reject_ambiguous)

    def resolve_event_label(
        self, labels: Sequence[Label], *, reject_ambiguous: bool
    ) -> Label | None:
        """Return the label in --positive or the value label of code 1. None defers to the library.

        With `reject_ambiguous`, raise `InputError` if the value labels contradict their codes, as
        when "yes" is coded as 0.
        """
        if self._options.positive is not None:
            return self._match_label(self._options.positive, labels)
        zero_label = self.value_labels.get(0, 0)
        one_label = self.value_labels.get(1, 1)
        if not self.value_labels or not set(labels) <= {zero_label, one_label}:
            return None

        zero_truth_value = parse_truth_value(zero_label)
        one_truth_value = parse_truth_value(one_label)
        if zero_truth_value == 0 and one_truth_value == 1:
            return None
        if reject_ambiguous and (zero_truth_value == 1 or one_truth_value == 0):
            raise InputError(
                self.location,
                f"{format_value(zero_label)} is coded as 0 and {format_value(one_label)} as 1, so "
                "the event is ambiguous. Name the class that the probabilities refer to with "
                "--positive.",
            )
        return one_label

    def _match_label(self, text: str, labels: Sequence[Label]) -> Label:
        """Return the label that `text` names: exactly, in another letter case, or by its code."""
        label: Label = normalize_class_label(text)
        if label in labels:
            return label
        matches = [
            candidate for candidate in labels if normalize_name(candidate) == normalize_name(label)
        ]
        if len(matches) == 1:
            return matches[0]
        return self.value_labels.get(label, label)

    def _log_code_order(self) -> None:
        ordered_labels = [self.value_labels[code] for code in sort_labels(list(self.value_labels))]
        self._table.read_options.log_message(
            f"Ordered the classes by their codes: {format_list(ordered_labels, 30)}. "
            "Choose another order with --classes."
        )
