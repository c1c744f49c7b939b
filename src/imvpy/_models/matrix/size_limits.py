"""Limits on the size of a model matrix, which docs/limits.md states."""

from imvpy._types import Label
from imvpy._validation.arrays import describe_column
from imvpy._validation.errors import (
    MAX_CATEGORIES,
    MAX_DESIGN_COLUMNS,
    check_limit,
)

_MAX_MATRIX_ENTRIES = 500_000_000

# Five folds take tens of minutes at this size.
_MAX_DENSE_PRODUCTS = 200_000_000_000
_REMEDY = "Use fewer features, interactions or categories."


def check_category_count(name: Label, n_categories: int) -> None:
    """Raise InputError if the feature `name` has too many categories."""
    remedy = "Leave it out if it is an identifier, or merge its categories."
    check_limit(describe_column(name), n_categories, MAX_CATEGORIES, "categories", remedy)


def check_column_count(argument_name: str, n_columns: int, remedy: str = _REMEDY) -> None:
    """Raise InputError if a model matrix would have too many columns to solve."""
    check_limit(argument_name, n_columns, MAX_DESIGN_COLUMNS, "model columns", remedy)


def check_stored_entries(
    argument_name: str, n_rows: int, n_stored_columns: int, remedy: str = _REMEDY
) -> None:
    """Raise InputError if a model matrix would be too large. A sparse block is one stored column."""
    n_entries = n_rows * n_stored_columns
    check_limit(argument_name, n_entries, _MAX_MATRIX_ENTRIES, "rows x stored columns", remedy)


def check_dense_factorization(argument_name: str, n_rows: int, n_columns: int, remedy: str) -> None:
    """Raise InputError if a fit that needs every product of two columns would take hours."""
    n_products = n_rows * n_columns**2
    check_limit(argument_name, n_products, _MAX_DENSE_PRODUCTS, "rows x columns squared", remedy)
