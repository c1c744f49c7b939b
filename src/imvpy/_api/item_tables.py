"""Tables of item responses: from wide to long format, and the selection of items."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from imvpy._models.irt.response_checks import MAX_RESPONSE_CATEGORIES
from imvpy._types import (
    Label,
)
from imvpy._validation.arrays import describe_column
from imvpy._validation.errors import InputError, check_limit, format_value
from imvpy._validation.features import Features, find_indices
from imvpy._validation.labels import factorize_labels, make_label_index


def reshape_to_long(
    wide: Features,
    person: Label,
    item: Label,
    response: Label,
    metadata_columns: Sequence[object],
    items: Sequence[Label] | None = None,
) -> pd.DataFrame:
    """Reshape a table of persons by items to a row for each non-missing response.

    By default, every column but `person` and `metadata_columns` is an item. Those that are not
    `items` are repeated in each of a person's rows. The result's index holds the row indices in `wide`.
    """
    if item in wide.names:
        raise InputError(
            "response",
            f"the table has the column {format_value(item)}, so it is long, but has no column "
            f"{format_value(response)}. Name the column of responses.",
        )
    columns = [wide.get_column(index) for index in range(len(wide.names))]
    table = pd.concat(columns, axis=1, keys=make_label_index(wide.names))
    if person not in table:
        table[person] = wide.table.index if hasattr(wide.table, "iloc") else table.index
    _check_unique_persons(table[person], person)

    person_columns = [name for name in table if name == person or name in metadata_columns]
    if items is not None:
        wide.find_columns(items, "items")
        person_columns = [name for name in table if name not in items]
    item_table = table.drop(columns=person_columns).dropna(axis=1, how="all")
    _check_item_columns(item_table, response)

    row_indices, item_indices = np.nonzero(item_table.notna().to_numpy())
    stacked = pd.concat([column for _, column in item_table.items()], ignore_index=True)
    long = table[person_columns].take(row_indices)
    long[item] = pd.Categorical.from_codes(item_indices, item_table.columns, ordered=True)
    long[response] = stacked.take(item_indices * len(table) + row_indices).convert_dtypes().array
    return long


def select_long_items(long: Features, item: Label, items: Sequence[Label]) -> Features:
    """Return the rows of a long table that answer one of `items`."""
    (column_index,) = long.find_columns([item], "responses")
    labels = factorize_labels(long.get_column(column_index), describe_column(item))
    codes = find_indices(items, labels.categories.tolist(), "items", "item")
    return long.select(np.flatnonzero(np.isin(labels.codes, codes)))


def _check_unique_persons(persons: pd.Series, column_name: Label) -> None:
    is_duplicate = persons.duplicated()
    if is_duplicate.any():
        row = int(is_duplicate.argmax())
        raise InputError(
            describe_column(column_name),
            f"{format_value(persons.iloc[row])} is repeated, but a wide table has one row for each "
            "person. If the table is long, name its columns of items and responses.",
            row,
        )


def _check_item_columns(item_table: pd.DataFrame, response: Label) -> None:
    """Raise unless a wide table has at least two item columns, each with few distinct values."""
    remedy = "By default, every column of a wide table is an item. Select the items with {items}."
    for name, n_values in item_table.nunique().items():
        check_limit(
            describe_column(name), n_values, MAX_RESPONSE_CATEGORIES, "response categories", remedy
        )
    if item_table.shape[1] < 2:
        raise InputError(
            "responses",
            f"it has no column {format_value(response)}, and fewer than two columns that could be "
            "items.",
        )
