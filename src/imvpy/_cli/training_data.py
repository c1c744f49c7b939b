"""Read the features and the outcome for ``imvpy evaluate`` and ``imvpy attribute``."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from imvpy._cli.censoring import apply_horizon
from imvpy._cli.column_roles import OUTCOME_KEY, ColumnRole
from imvpy._cli.columns import ColumnOrigin, ColumnValues
from imvpy._cli.design_options import make_independence_arguments
from imvpy._cli.input_tables import (
    ID_NAME_PATTERN,
    UNIT_NAME_PATTERN,
    open_tables,
    parse_column_option,
)
from imvpy._cli.messages import MessageLog, format_row_counts
from imvpy._cli.options import FittingOptions, ScoringOptions
from imvpy._cli.outcome_labels import TRIAL_LABELS, check_outcome_proportions, list_distinct_labels
from imvpy._cli.role_reader import RoleReader
from imvpy._cli.whole_files import combine_files
from imvpy._io.column_types import TypedColumn, read_column
from imvpy._io.header import is_unnamed_column, normalize_name
from imvpy._io.table import Chunk, is_nested_column
from imvpy._model_selection.split import RepeatedFolds
from imvpy._models.formula.parser import find_column_names, has_offset, replace_value_labels
from imvpy._types import Label
from imvpy._validation.arrays import describe_column
from imvpy._validation.errors import InputError, check_limit, format_list, format_value
from imvpy._validation.features import make_target_leakage_error
from imvpy._validation.labels import parse_truth_value, sort_labels

MAX_FITTED_CLASSES = 200
# An identifier has at least this many values, and at least this fraction of them are distinct.
_MIN_IDENTIFIER_ROWS = 20
_MIN_IDENTIFIER_DISTINCT_FRACTION = 0.9
# Unique integers are row numbers if their range is below this multiple of their count.
_MAX_ROW_NUMBER_RANGE_RATIO = 1.5
_MAX_LISTED_COLUMNS = 1000


class TrainingData:
    """The columns that the options and formulas name, parsed and validated.

    `formulas` are right-hand sides. `needs_features` is true if a built-in model is fitted, which
    uses --feature or the default features.

    Attributes
    ----------
    chunk
        All rows of the file, before parsing.
    parsed
        The outcome and the other role columns.
    outcome_labels
        The outcome's distinct labels.
    pos_label
        The positive class, or None to let the library infer it.
    feature_names
        The features of the built-in models.
    """

    def __init__(
        self,
        file: str,
        options: FittingOptions,
        message_log: MessageLog,
        *,
        formulas: Sequence[str],
        needs_features: bool,
    ) -> None:
        self._options = options
        self._message_log = message_log
        (self._table,) = open_tables([file], options, message_log)
        self.reader = RoleReader(self._table, [self._table], options)
        self._requested_features = parse_column_option([self._table], options, "feature")
        formula_names = [name for formula in formulas for name in find_column_names(formula)]
        # None stands for a name in a formula that matches no column.
        named_columns = list(
            map(self._table.find_column, [*self._requested_features, *formula_names])
        )
        self._has_unknown_names = None in named_columns

        uses_default_features = needs_features and not options.feature
        chunk = self._read_rows(named_columns, read_all_columns=uses_default_features)
        (self.chunk,), self.parsed = combine_files([chunk], [self.reader], self.reader, options)
        self._check_unique_ids()
        apply_horizon(self.parsed, self.reader, options, drops_missing_outcomes=True)
        self.outcome_labels = self._read_outcome_labels()
        self.pos_label = self._resolve_pos_label(any(map(has_offset, formulas)))

        # The parsed features and formula variables, by the name that the user gave.
        self._variables: dict[str, TypedColumn] = {}
        if uses_default_features:
            self._add_default_features()
        elif needs_features:
            self._add_requested_features()
        elif options.feature:
            raise InputError("--feature", "a formula already names its columns. Omit --feature.")
        self.feature_names = list(self._variables)
        formula_variables = self._add_formula_variables(formulas)

        self.reader.log_dropped_rows()
        self.reader.check_independence()
        self._log_variable_kinds()
        self._log_imputed_rows(formula_variables)

    def replace_value_labels(self, formula: str) -> str:
        """Replace value labels in `formula` by their codes, as in ``sex == "Male"``."""
        value_labels = {}
        for name in self._variables:
            column = self._table.find_column(name) or ""
            value_labels[name] = self._table.value_labels.get(column)
        return replace_value_labels(formula, value_labels)

    def make_keyword_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that `cross_compare` and `attribute` have in common."""
        options = self._options
        arguments = self.parsed.make_keyword_arguments() | make_independence_arguments(options)
        return arguments | {
            "X": self._make_feature_table(),
            "pos_label": self.pos_label,
            "cv": RepeatedFolds(options.folds, options.repeats),
            "confidence_level": options.confidence_level,
            "hold_out": options.hold_out,
            "random_state": options.seed,
            "n_jobs": options.jobs,
            "cache": options.cache,
            "missing": "drop" if options.drop_missing else "impute",
        }

    def _make_feature_table(self) -> pd.DataFrame:
        columns = {name: variable.values for name, variable in self._variables.items()}
        if self._has_unknown_names:
            # Empty placeholder columns let the library suggest a correction for a misspelt name.
            for column in self._table.columns:
                columns.setdefault(column, np.nan)
        return pd.DataFrame(columns, index=pd.RangeIndex(len(self.chunk.frame)))

    def _read_rows(self, named_columns: Sequence[str | None], *, read_all_columns: bool) -> Chunk:
        """Read every row of the columns that are needed."""
        reader = self.reader
        text_columns = list(reader.label_columns)
        for column, kind in reader.declared_kinds.items():
            if kind == "categories":
                text_columns.append(column)
        required_columns = None
        if not read_all_columns:
            required_columns = reader.get_checked_columns()
            required_columns.update(column for column in named_columns if column)

        return self._table.read_all_rows(text_columns, required_columns)

    def _check_unique_ids(self) -> None:
        """Check that --id is unique within a copy, unless it is also the --group column."""
        reader = self.reader
        if reader.id_column and reader.id_column != reader.get_column(ColumnRole.GROUP):
            reader.read_ids(self.chunk.take_rows(reader.distinct_rows))

    def _read_outcome_labels(self) -> list[Label]:
        """Validate the outcome, and return its distinct labels."""
        options = self._options
        if options.trials:
            return list(TRIAL_LABELS)
        if not (isinstance(options, ScoringOptions) and options.classes):
            check_outcome_proportions(self.parsed, allow_partial_credit=True)
        outcome = self.parsed.values[OUTCOME_KEY]
        labels = list_distinct_labels(outcome)
        origin = self.parsed.get_origin(OUTCOME_KEY)
        _check_outcome(outcome, len(labels), origin, has_counts=bool(options.frequency))
        return labels

    def _resolve_pos_label(self, depends_on_event: bool) -> Label | None:
        """Return the positive class. For two labels that do not imply one, take the later.

        If a fit `depends_on_event`, as one with an offset does, the library rejects such labels.
        """
        labels = self.outcome_labels
        pos_label = self.reader.outcome_resolver.resolve_pos_label(
            labels, reject_ambiguous=depends_on_event
        )
        if depends_on_event:
            return pos_label
        if pos_label is None and len(labels) == 2 and None in map(parse_truth_value, labels):
            pos_label = sort_labels(labels)[1]
        return pos_label

    def _add_variable(self, name: str, column: str) -> TypedColumn:
        """Parse the file's `column` as the variable `name`, unless that has been done already."""
        if name not in self._variables:
            declared_kind = self.reader.declared_kinds.get(column)
            self._variables[name] = read_column(self.chunk, column, declared_kind)
            self.parsed.origins[describe_column(name)] = ColumnOrigin.from_chunk(self.chunk, column)
        return self._variables[name]

    def _add_requested_features(self) -> None:
        for name in self._requested_features:
            column = self._table.require_column(name, "--feature")
            if column == self.reader.get_column(ColumnRole.OUTCOME):
                raise make_target_leakage_error("--feature", name)
            self._add_variable(name, column)

    def _add_default_features(self) -> None:
        """Add every column that can be a feature, and log the reason for excluding each other."""
        reserved_columns = {self.reader.id_column, *self.reader.bookkeeping_columns}
        for key, column in self.reader.role_columns.items():
            # A --by column can also be a feature.
            if key.role is not ColumnRole.SUBGROUP:
                reserved_columns.add(column)

        excluded_by_reason: dict[str, list[str]] = {}
        for column in self._table.columns:
            if column in reserved_columns:
                continue
            reason = self._add_default_feature(column)
            if reason is not None:
                excluded_by_reason.setdefault(reason, []).append(column)
        if not self._variables:
            raise InputError(
                self._table.name, "it has no feature columns. Name some with --feature."
            )

        self._message_log.log_message(
            f"Features: {format_list(self._variables, 30)}. Choose others with --feature."
        )
        for reason, columns in excluded_by_reason.items():
            self._message_log.log_message(
                f"Left out {reason}: {format_list(columns, _MAX_LISTED_COLUMNS)}."
            )

    def _add_default_feature(self, column: str) -> str | None:
        """Add `column` as a feature and return None, or return the reason for excluding it."""
        if column in self.reader.ignored_columns:
            return "by --ignore"
        if is_nested_column(self.chunk.frame[column]):
            return "for their unsupported types"
        if column in self.reader.declared_kinds:
            self._add_variable(column, column)
            return None

        identifier_reason = "as row numbers, identifiers or empty"
        if (
            is_unnamed_column(column)
            or column in self._table.index_columns
            or ID_NAME_PATTERN.fullmatch(column)
        ):
            return identifier_reason
        variable = self._add_variable(column, column)
        if _is_identifier_or_empty(column, variable, self.reader.distinct_rows):
            del self._variables[column]
            return identifier_reason
        return None

    def _add_formula_variables(self, formulas: Sequence[str]) -> set[str]:
        """Add the columns that `formulas` use, and return their names as written there."""
        added_names = set()
        for formula in formulas:
            for name in find_column_names(formula):
                column = self._table.find_column(name)
                if column is None or name in added_names:
                    continue
                if column == self.reader.get_column(ColumnRole.OUTCOME):
                    raise make_target_leakage_error(f"--formula {format_value(formula)}", name)
                variable = self._add_variable(name, column)
                self.reader.count_missing_rows(column, variable.values)
                added_names.add(name)
        return added_names

    def _log_variable_kinds(self) -> None:
        for kind in ("categories", "dates"):
            names = [name for name, variable in self._variables.items() if variable.kind == kind]
            if names:
                self._message_log.log_message(
                    f"Read as {kind}: {format_list(names, _MAX_LISTED_COLUMNS)}."
                )

    def _log_imputed_rows(self, formula_variables: Collection[str]) -> None:
        """Log each variable's count of missing values in the rows that are not dropped."""
        missing_masks = {
            name: np.asarray(pd.isna(variable.values)) for name, variable in self._variables.items()
        }
        is_retained = ~np.asarray(pd.isna(self.parsed.values[OUTCOME_KEY]))
        if self._options.drop_missing:
            for name in formula_variables:
                is_retained &= ~missing_masks[name]
            for values in self.parsed.values.values():
                is_retained &= ~pd.isna(values)
        row_counts = format_row_counts(
            {
                name: int((mask & is_retained)[self.reader.distinct_rows].sum())
                for name, mask in missing_masks.items()
            }
        )
        if row_counts:
            self._message_log.log_message(f"Imputed missing values of {', '.join(row_counts)}.")


def _check_outcome(
    outcome: ColumnValues, class_count: int, origin: ColumnOrigin, has_counts: bool
) -> None:
    """Raise `InputError` for too many classes, a class with one row, or two spellings of a class."""
    check_limit(
        origin.format_location(),
        class_count,
        MAX_FITTED_CLASSES,
        "distinct values (classes)",
        "IMV needs a categorical outcome: check the column, or bin a continuous one.",
    )
    series = pd.Series(outcome)
    # Counts are in descending order, so the slice omits the categories that do not occur.
    row_counts = series.value_counts()[:class_count]
    spellings: dict[str, Label] = {}
    for label, row_count in row_counts.items():
        commonest_spelling = spellings.setdefault(normalize_name(label), label)
        if commonest_spelling != label:
            problem = f"is another spelling of {format_value(commonest_spelling)}"
        elif row_count == 1 and not has_counts:
            problem = "occurs only once, so it cannot be cross-validated"
        else:
            continue
        row_index = int((series == label).argmax())
        raise InputError(
            origin.format_location(row_index),
            f"the class {format_value(label)} {problem}. Correct it, or delete the row if it is "
            "a total.",
        )


def _is_identifier_or_empty(name: str, variable: TypedColumn, rows: slice) -> bool:
    """Return whether a column's `rows` are empty, are nearly unique text, or are row numbers."""
    values = pd.Series(variable.values).iloc[rows].dropna()
    if values.empty:
        return True
    if len(values) < _MIN_IDENTIFIER_ROWS or variable.kind == "dates":
        return False
    if values.nunique() < _MIN_IDENTIFIER_DISTINCT_FRACTION * len(values):
        return False
    if variable.kind == "categories" or UNIT_NAME_PATTERN.fullmatch(name):
        return True
    if not values.is_unique or not (values % 1 == 0).all():
        return False
    return bool(np.ptp(values) < _MAX_ROW_NUMBER_RANGE_RATIO * len(values))
