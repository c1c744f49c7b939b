"""Choose which of two groupings the folds hold out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from imvpy._types import Table
from imvpy._validation.arrays import is_column_name
from imvpy._validation.dataset import Dataset, HoldOut
from imvpy._validation.errors import Note, format_value
from imvpy._validation.labels import factorize_labels, is_nested
from imvpy._validation.metadata import Argument, resolve_column


class HeldOutGrouping(NamedTuple):
    """The index of the `groups` column that the folds follow, and any notes on that choice."""

    column_index: int = 0
    notes: tuple[Note, ...] = ()

    def reorder_clusters(self, data: Dataset) -> Dataset:
        """Return `data` with this grouping first, and with the notes."""
        clusters = data.metadata.clusters
        if self.column_index:
            clusters = clusters[::-1]
        metadata = replace(data.metadata, clusters=clusters)
        return replace(data, metadata=metadata, notes=data.notes + self.notes)


def select_held_out_grouping(
    clusters: Sequence[Argument], table: Table | None, hold_out: HoldOut
) -> HeldOutGrouping:
    """Select the outer of two nested groupings, and otherwise the first."""
    if hold_out == "rows" or len(clusters) < 2:
        return HeldOutGrouping()
    columns = [resolve_column(name, value, table) for name, value in clusters]
    first, second = [factorize_labels(value, name).codes for name, value in columns]
    if len(first) != len(second):
        # `read_dataset` raises the error.
        return HeldOutGrouping()
    is_complete = (first >= 0) & (second >= 0)
    if is_nested(second[is_complete], first[is_complete]):
        return HeldOutGrouping()
    if is_nested(first[is_complete], second[is_complete]):
        return HeldOutGrouping(column_index=1)
    return HeldOutGrouping(notes=(_make_crossed_note(*clusters),))


def _describe_grouping(cluster: Argument, default: str) -> str:
    name = cluster.value
    if not is_column_name(name):
        name = getattr(cluster.value, "name", None)
    if name is None or name == "":
        return default
    return format_value(name)


def _make_crossed_note(first: Argument, second: Argument) -> Note:
    held_out = _describe_grouping(first, "the first grouping")
    shared = _describe_grouping(second, "the second grouping")
    message = (
        f"The groupings are crossed. The folds hold out {held_out}, and training and test rows "
        f"share the groups of {shared}."
    )
    return Note("crossed_groups", message, "To hold out the other grouping, give it first.")
