"""Categorical variables (outcomes, groups and subgroups): integer encoding and label order."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from numbers import Real
from typing import Any, Final

import numpy as np
lazy import narwhals as nw
lazy import pandas as pd

from imvpy._types import Array, Label
from imvpy._validation.arrays import (
    has_large_integers,
    is_library_instance,
    to_array,
    to_vector,
    wrap_narwhals,
)
from imvpy._validation.errors import (
    MAX_CLASSES,
    InputError,
    check_limit,
    format_list,
    format_value,
    make_missing_value_error,
)

# A dataclass evaluates its annotations. The alias keeps `Factor` from importing pandas.
type LabelIndex = pd.Index
type CategoryOrder = tuple[Label, ...] | None

_MISSING_CODE: Final = -1
# Mixed-radix keys stay below this bound, so that they cannot overflow int64.
_MAX_KEY = 2**62
_TRUTH_VALUES: Final = {"yes": 1, "no": 0, "true": 1, "false": 0, "1": 1, "0": 0}
_CENSORING_REMEDY: Final = (
    " If it is censored, as when follow-up ended early, dropping it biases the IMV: use {horizon}."
)
_MAX_INSPECTED_CATEGORIES: Final = 1000
_DATE_LABEL_TYPES: Final = frozenset({"dates", "dates with a time zone"})
# Non-negative integers below `_LOOKUP_BASE_SIZE + 2 * n_rows` are encoded without hashing.
_LOOKUP_BASE_SIZE: Final = 1000
# NumPy stores a character in four bytes, so an int64 holds two.
_WORD_BYTES: Final = 8
_CHARACTERS_PER_WORD: Final = 2


@dataclass(frozen=True)
class Factor:
    """A categorical variable. `codes`, shape (n_rows,), indexes `categories`; -1 is missing."""

    # The name by which error messages refer to the variable.
    name: str
    codes: Array
    categories: LabelIndex
    # All categories of an ordered categorical, in order, including unused ones.
    ordered_categories: CategoryOrder = None
    # The name of the source column or Series, if it has one.
    variable_name: Label = None

    def __len__(self) -> int:
        return len(self.codes)

    @classmethod
    def concatenate(cls, factors: list[Factor]) -> Factor:
        """Concatenate factors that have no missing values, merging equal categories."""
        first = factors[0]
        factors = _unify_label_types(factors)
        all_categories = factors[0].categories.append([factor.categories for factor in factors[1:]])
        merged_codes, categories = all_categories.factorize()
        offsets = np.cumsum([0, *(len(factor.categories) for factor in factors[:-1])])
        offset_codes = np.concatenate(
            [factor.codes + offset for factor, offset in zip(factors, offsets, strict=True)]
        )
        return replace(first, codes=merged_codes[offset_codes], categories=categories)

    def take(self, rows: Array) -> Factor:
        """Select `rows`, and drop the categories that they do not use."""
        subset = _make_compact_factor(
            self.name, self.codes[rows], self.categories, self.ordered_categories
        )
        return replace(subset, variable_name=self.variable_name)

    def sort_categories(self) -> Factor:
        """Recode with categories in the order of `argsort_labels`. No value may be missing."""
        order = argsort_labels(self.categories, self.ordered_categories)
        ranks = np.argsort(order)
        return replace(self, codes=ranks[self.codes], categories=self.categories[order])

    def normalize_dates(self) -> Factor:
        """Convert dates of any type to timestamps, in UTC if they have a zone, and merge equal ones."""
        if isinstance(self.categories.dtype, pd.DatetimeTZDtype):
            return replace(self, categories=pd.DatetimeIndex(self.categories).tz_convert("UTC"))
        if self.categories.dtype.kind == "M" and isinstance(self.categories.dtype, np.dtype):
            return self
        if _infer_label_type(self.categories) not in _DATE_LABEL_TYPES:
            return self
        merged_codes, categories = make_label_index(
            map(_normalize_date, self.categories)
        ).factorize()
        codes = np.append(merged_codes, _MISSING_CODE)[self.codes]
        category_order = self.ordered_categories
        if category_order is not None:
            category_order = tuple(map(_normalize_date, category_order))
        return replace(self, codes=codes, categories=categories, ordered_categories=category_order)

    def get_integer_label_type(self) -> str | None:
        """Return how integer labels are stored: "numbers", "text", or None if there are none."""
        if self.categories.dtype.kind in "iuf":
            return "numbers"
        for label in self.categories[:_MAX_INSPECTED_CATEGORIES].tolist():
            if isinstance(label, str) and label.isdecimal() and not label.startswith("0"):
                return "text"
        return None

    def get_label(self, row: int) -> Label:
        """Return the label of a row whose value is not missing."""
        label: Label = self.categories[self.codes[row]]
        return label

    def find_first_row(self, codes: Array | Sequence[int]) -> int:
        """Return the index of the first row whose code is in `codes`."""
        return int(np.isin(self.codes, codes).argmax())

    def require_complete(self, is_outcome: bool = False) -> Factor:
        """Return this factor, or raise for its first missing value."""
        if len(self.codes) == 0 or self.codes.min() >= 0:
            return self
        error = make_missing_value_error(self.name, self.find_first_row([_MISSING_CODE]))
        if is_outcome:
            raise error.relocate(self.name, error.row, error.note.remedy + _CENSORING_REMEDY)
        raise error


def _normalize_date(label: Label) -> Label:
    if not isinstance(label, date | np.datetime64):
        return label
    timestamp = pd.Timestamp(label)
    if timestamp.tz is not None:
        timestamp = timestamp.tz_convert("UTC")
    normalized: Label = timestamp
    return normalized


def _infer_label_type(categories: LabelIndex) -> str | None:
    """Return the type of the first label in words, or None if there are no labels."""
    if not len(categories):
        return None
    label = categories[0]
    if getattr(label, "tzinfo", None) is not None:
        return "dates with a time zone"
    if isinstance(label, date | np.datetime64):
        return "dates"
    if isinstance(label, pd.Period):
        return "periods"
    return "text or numbers"


def _unify_label_types(factors: list[Factor]) -> list[Factor]:
    """Convert several batches' labels so that they compare by value, or raise if they cannot."""
    inferred_types = {_infer_label_type(factor.categories) for factor in factors}
    label_types = sorted(filter(None, inferred_types))
    if len(label_types) > 1:
        raise InputError(
            factors[0].name,
            f"its labels are {label_types[0]} in one batch and {label_types[1]} in another, so "
            "equal labels would be counted apart. Give every batch the same type.",
        )
    if len({factor.categories.inferred_type for factor in factors}) > 1:
        factors = [factor.normalize_dates() for factor in factors]
    has_several_dtypes = len({factor.categories.dtype for factor in factors}) > 1
    if has_several_dtypes and any(has_large_integers(factor.categories) for factor in factors):
        # pandas would convert them to a common float dtype.
        return [replace(factor, categories=factor.categories.astype(object)) for factor in factors]
    return factors


def factorize_labels(values: Any, argument: str) -> Factor:
    """Encode a column of labels, from any supported library, as a `Factor`."""
    if is_library_instance(values, "pyarrow", "Array", "ChunkedArray"):
        values = values.to_pandas(integer_object_nulls=True)
    else:
        column = wrap_narwhals(values)
        if column is not None and isinstance(column, nw.Series):
            if isinstance(column.dtype, nw.String | nw.Enum | nw.Categorical):
                return _factorize_narwhals_strings(column, argument)
            if column.dtype.is_integer() and column.null_count():
                # NumPy would convert these to floats, which would merge large identifiers.
                values = pd.Series(column.to_list(), dtype=object)

    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    if isinstance(getattr(values, "dtype", None), pd.CategoricalDtype):
        return _factorize_categorical(pd.Categorical(values), argument)
    if isinstance(values, pd.Series) and not _is_complete_integer_series(values):
        return _factorize_by_hashing(values, argument)

    vector = to_vector(to_array(values, argument), argument)
    if vector.dtype.kind == "U":
        return _factorize_fixed_width_strings(vector, argument)
    if _has_small_integer_range(vector):
        codes = vector.astype(np.intp, copy=False)
        return _make_compact_factor(argument, codes, pd.RangeIndex(codes.max() + 1), None)
    return _factorize_by_hashing(vector, argument)


def _is_complete_integer_series(series: pd.Series) -> bool:
    if series.dtype.kind not in "iu":
        return False
    return isinstance(series.dtype, np.dtype) or not series.hasnans


def _has_small_integer_range(vector: Array) -> bool:
    """Return whether `vector` can index a lookup table whose size is proportional to its length."""
    if vector.dtype.kind not in "iu" or len(vector) == 0:
        return False
    return bool(vector.min() >= 0 and vector.max() < _LOOKUP_BASE_SIZE + 2 * len(vector))


def _factorize_categorical(categorical: pd.Categorical, argument: str) -> Factor:
    category_order = None
    if categorical.ordered:
        category_order = tuple(categorical.categories.tolist())
    return _make_compact_factor(argument, categorical.codes, categorical.categories, category_order)


def _factorize_by_hashing(values: Array | pd.Series, argument: str) -> Factor:
    if values.dtype == np.float16:
        # A pandas Index cannot hold float16.
        values = values.astype(np.float64)
    try:
        codes, categories = pd.factorize(values)
    except TypeError:
        raise InputError(argument, "labels must be scalars, such as numbers or text.") from None
    return Factor(argument, codes, pd.Index(np.asarray(categories), tupleize_cols=False))


def _factorize_fixed_width_strings(strings: Array, argument: str) -> Factor:
    """Factorize a Unicode array, shape (n_rows,), by refining its codes one int64 word at a time.

    This is much faster than creating a Python string for each row.
    """
    n_words = max(1, (strings.dtype.itemsize + _WORD_BYTES - 1) // _WORD_BYTES)
    padded_strings = np.ascontiguousarray(strings, f"U{_CHARACTERS_PER_WORD * n_words}")
    words = padded_strings.view(np.int64).reshape(-1, n_words)
    codes = np.zeros(len(strings), np.intp)
    # One row index for each code.
    representative_rows = np.zeros(min(len(strings), 1), np.intp)
    for word in words.T:
        splits_a_category = (word != word[representative_rows][codes]).any()
        if not splits_a_category:
            continue
        word_codes, distinct_words = pd.factorize(word)
        if codes.any():
            codes, _ = pd.factorize(codes * len(distinct_words) + word_codes)
        else:
            codes = word_codes
        representative_rows = np.empty(codes.max() + 1, np.intp)
        representative_rows[codes] = np.arange(len(codes))
    return Factor(argument, codes, pd.Index(strings[representative_rows]))


def _factorize_narwhals_strings(column: nw.Series[Any], argument: str) -> Factor:
    """Factorize strings in their native library, to avoid creating a Python string per row."""
    category_order = None
    if isinstance(column.dtype, nw.Enum):
        category_order = tuple(column.dtype.categories)
    if column.dtype in (nw.Enum, nw.Categorical):
        column = column.cast(nw.String)
    labels = column.drop_nulls().unique().to_list()
    nullable_codes = column.replace_strict(labels, list(range(len(labels))), return_dtype=nw.Int32)
    codes = nullable_codes.fill_null(_MISSING_CODE).to_numpy()
    return Factor(argument, codes, make_label_index(labels), category_order)


def _make_compact_factor(
    argument: str, codes: Array, categories: LabelIndex, category_order: CategoryOrder
) -> Factor:
    """Make a `Factor` without the categories that `codes`, shape (n_rows,), does not use."""
    # The missing code, -1, indexes the extra last element.
    is_used = np.zeros(len(categories) + 1, bool)
    is_used[codes] = True
    is_used = is_used[:-1]
    if is_used.all():
        return Factor(argument, codes, categories, category_order)
    compact_codes = np.append(is_used.cumsum() - 1, _MISSING_CODE)
    return Factor(argument, compact_codes[codes], categories[is_used], category_order)


def make_label_index(labels: Iterable[object]) -> LabelIndex:
    """Make a pandas Index that preserves the type of each label."""
    label_list = list(labels)
    label_types = set(map(type, label_list))
    if label_types == {int}:
        return pd.Index(np.array(label_list), copy=False)
    if len(label_types) == 1:
        return pd.Index(label_list, tupleize_cols=False)
    return pd.Index(label_list, dtype=object, tupleize_cols=False)


def parse_truth_value(label: Any) -> int | None:
    """Return 1 or 0 for a boolean-like label (0/1, yes/no or true/false), and otherwise None."""
    if isinstance(label, str):
        return _TRUTH_VALUES.get(label.lower())
    if label in (0, 1):
        return int(label)
    return None


def are_boolean_like(labels: Iterable[Label]) -> bool:
    """Return whether every label has a truth value, so that the event needs no `pos_label`."""
    return None not in map(parse_truth_value, labels)


def argsort_labels(labels: Any, category_order: CategoryOrder = None) -> Array:
    """Return the indices that sort a sequence, array or Index of labels.

    The order is `category_order` if there is one, and otherwise ascending with numbers before text.
    """
    if category_order is not None:
        ranks = {category: rank for rank, category in enumerate(category_order)}
        return np.argsort([ranks.get(label, len(ranks)) for label in labels], kind="stable")
    if hasattr(labels, "dtype") and labels.dtype != object:
        return np.asarray(labels.argsort())
    sort_keys = list(labels)
    try:
        order = sorted(range(len(sort_keys)), key=sort_keys.__getitem__)
    except TypeError:
        order = sorted(range(len(sort_keys)), key=lambda i: _make_mixed_sort_key(sort_keys[i]))
    return np.array(order, np.intp)


def _make_mixed_sort_key(label: Label) -> tuple[int, Real | int, str]:
    """Make a key that sorts numbers by value, and then all other labels as strings."""
    if isinstance(label, Real):
        return 0, label, ""
    return 1, 0, str(label)


def sort_labels[T](labels: Sequence[T], category_order: CategoryOrder = None) -> list[T]:
    """Return `labels` in the order of `argsort_labels`."""
    return [labels[index] for index in argsort_labels(labels, category_order)]


def check_class_count(argument: str, n_classes: int) -> None:
    """Raise if an outcome has more than `MAX_CLASSES` distinct values."""
    remedy = "IMV needs a categorical outcome: check the column, or bin a continuous one."
    check_limit(argument, n_classes, MAX_CLASSES, "distinct values (classes)", remedy)


def check_classes(classes: object) -> list[Label] | None:
    """Return the ``classes`` argument as a list of distinct labels, or None if it is None."""
    if classes is None:
        return None
    if isinstance(classes, range):
        classes = list(classes)
    factor = factorize_labels(classes, "classes").require_complete()
    labels: list[Label] = factor.categories[factor.codes].tolist()
    duplicates = [label for label, count in Counter(labels).items() if count > 1]
    if duplicates:
        raise InputError(
            "classes", f"{format_value(duplicates[0])} is named twice. Name each class once."
        )
    if len(labels) < 2:
        raise InputError("classes", f"expected at least two classes, not {format_value(labels)}.")
    check_class_count("classes", len(labels))
    return labels


def encode_classes(outcome: Factor, classes: Sequence[Label]) -> Array:
    """Return each row's index in `classes`, shape (n_rows,). No value may be missing."""
    class_indices = {label: index for index, label in enumerate(classes)}
    category_to_class = np.array(
        [class_indices.get(label, _MISSING_CODE) for label in outcome.categories.tolist()], np.intp
    )
    is_unknown = category_to_class == _MISSING_CODE
    if is_unknown.any():
        row = outcome.find_first_row(np.flatnonzero(is_unknown))
        raise InputError(
            outcome.name,
            f"the label {format_value(outcome.get_label(row))} is not among the classes "
            f"{format_list(classes)}.",
            row,
            "Correct it, or list every class with {classes}.",
        )
    return category_to_class.take(outcome.codes)


def combine_codes(factor_codes: Sequence[Array], sort: bool = False) -> Array:
    """Return one (n_rows,) code for each distinct combination of the factors' (n_rows,) codes.

    An input code of -1 (missing) is a level like any other. The result counts from 0, in order of
    first appearance, or in lexicographic order if `sort` is true.
    """
    keys = np.zeros(len(factor_codes[0]), np.int64)
    n_keys = 1
    for codes in factor_codes:
        digits = codes.astype(np.int64) + 1
        radix = int(digits.max()) + 1
        if n_keys * radix >= _MAX_KEY:
            keys = pd.factorize(keys, sort=sort)[0]
            n_keys = len(keys)
        keys = keys * radix + digits
        n_keys *= radix
    return np.asarray(pd.factorize(keys, sort=sort)[0])


def is_nested(inner_codes: Array, outer_values: Array) -> bool:
    """Return whether the rows that share an inner code share one outer value.

    `inner_codes` has shape (n_rows,), and `outer_values` (n_rows, ...). Neither has missing values.
    """
    example_rows = np.zeros(int(inner_codes.max(initial=0)) + 1, np.intp)
    example_rows[inner_codes] = np.arange(len(inner_codes))
    return np.array_equal(outer_values, outer_values[example_rows[inner_codes]])


def combine_factors(factors: Sequence[Factor]) -> tuple[Array, list[Factor]]:
    """Number the combinations of labels that occur in complete `factors`, in lexicographic order.

    Return each row's combination index, and the factors with one entry for each combination.
    """
    first, *others = factors
    if not others:
        return first.codes, [replace(first, codes=np.arange(len(first.categories)))]
    index = combine_codes([factor.codes for factor in factors], sort=True)
    example_rows = np.empty(index.max() + 1, np.intp)
    example_rows[index] = np.arange(len(index))
    return index, [replace(factor, codes=factor.codes[example_rows]) for factor in factors]


@dataclass(frozen=True)
class GroupKeys:
    """The labels that identify a group of rows: its subgroup, its stratum and its sampling unit.

    The factors have one entry a row before `factorize`, and one entry a group after it.
    """

    subgroups: tuple[Factor, ...] = ()
    stratum: Factor | None = None
    # A cluster or a fold.
    unit: Factor | None = None

    @property
    def factors(self) -> list[Factor]:
        factors = (*self.subgroups, self.stratum, self.unit)
        return [factor for factor in factors if factor is not None]

    def __len__(self) -> int:
        """Return the number of entries. With no factors there is one group, of all rows."""
        return len(next(iter(self.factors), [None]))

    def replace_factors(self, factors: Sequence[Factor]) -> GroupKeys:
        """Return keys of the same structure, with new `factors` in the order of `self.factors`."""
        remaining = iter(factors)
        subgroups = tuple(next(remaining) for _ in self.subgroups)
        stratum = None if self.stratum is None else next(remaining)
        return GroupKeys(subgroups, stratum, next(remaining, None))

    def factorize(self) -> tuple[Array | None, GroupKeys]:
        """Return each entry's group index, or None with no factors, and the keys of the groups."""
        if not self.factors:
            return None, self
        group_index, factors = combine_factors(self.factors)
        return group_index, self.replace_factors(factors)
