"""Find the merged cells of an OpenDocument spreadsheet, which calamine does not report."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

# The zero-based (row, column) of the top-left and the bottom-right cell, both inclusive.
type CellRange = tuple[tuple[int, int], tuple[int, int]]

_TABLE_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def iter_merged_ranges(path: Path, sheet_name: str, shape: tuple[int, ...]) -> Iterator[CellRange]:
    """Yield the merged ranges that start within `shape`, the sheet's (n_rows, n_columns)."""
    with zipfile.ZipFile(path) as archive:
        content = archive.read("content.xml")
    # Searching the XML is much faster than parsing it.
    if b"-spanned" not in content:
        return
    row_count, column_count = shape
    row_index = 0
    for row in _iter_rows(content, sheet_name):
        next_row_index = min(row_count, row_index + _get_count(row, "rows-repeated"))
        for left, row_span, column_span in _iter_merged_cells(row, column_count):
            for top in range(row_index, next_row_index):
                yield (top, left), (top + row_span - 1, left + column_span - 1)
        row_index = next_row_index


def _iter_rows(content: bytes, sheet_name: str) -> Iterator[ElementTree.Element]:
    # A table within a cell or a chart is not a sheet, so track the enclosing tables.
    open_table_names: list[str | None] = []
    for event, element in ElementTree.iterparse(io.BytesIO(content), ("start", "end")):
        if element.tag == f"{_TABLE_NAMESPACE}table":
            if event == "start":
                open_table_names.append(element.get(f"{_TABLE_NAMESPACE}name"))
            else:
                open_table_names.pop()
        elif element.tag == f"{_TABLE_NAMESPACE}table-row" and event == "end":
            if open_table_names == [sheet_name]:
                yield element
            element.clear()


def _iter_merged_cells(
    row: ElementTree.Element, column_count: int
) -> Iterator[tuple[int, int, int]]:
    """Yield the column index, row span and column span of each merged cell that starts in `row`."""
    column_index = 0
    for cell in row:
        next_column_index = min(column_count, column_index + _get_count(cell, "columns-repeated"))
        row_span = _get_count(cell, "rows-spanned")
        column_span = _get_count(cell, "columns-spanned")
        if row_span > 1 or column_span > 1:
            for left in range(column_index, next_column_index):
                yield left, row_span, column_span
        column_index = next_column_index


def _get_count(element: ElementTree.Element, attribute_suffix: str) -> int:
    return int(element.get(f"{_TABLE_NAMESPACE}number-{attribute_suffix}", 1))
