"""Read Excel and OpenDocument workbooks with calamine."""

import zipfile
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from imvpy._io.header import (
    SAMPLE_ROWS,
    Row,
    count_non_blank_rows,
    find_header_index,
    make_missing_header_error,
    normalize_name,
    skip_qualtrics_rows,
)
from imvpy._io.number_parsing import UNEVALUATED_FORMULA
from imvpy._io.ods_merged_cells import CellRange, iter_merged_ranges
from imvpy._io.table import FileTable, ReadOptions
from imvpy._types import Array
from imvpy._validation.errors import (
    InputError,
    format_count,
    format_list,
    import_optional,
    make_unknown_name_error,
)


def open_spreadsheet(path: Path, name: str, options: ReadOptions) -> FileTable:
    """Load the sheet that --sheet names, or else the sheet that has the expected header."""
    calamine = import_optional("python_calamine", "files", name)
    is_ods = path.suffix.lower() == ".ods"
    with calamine.CalamineWorkbook.from_path(str(path)) as workbook, ThreadPoolExecutor() as pool:
        # Both readers release the GIL.
        placeholders = pool.submit(_list_formula_placeholders, path)
        sheet_names = workbook.sheet_names
        if options.sheet is not None:
            sheet_names = [_resolve_sheet_name(options.sheet, sheet_names, name)]
        sheets = {}
        samples = {}
        for sheet_name in sheet_names:
            sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=not is_ods)
            sheets[sheet_name] = sheet
            samples[sheet_name] = sheet.to_python(skip_empty_area=False, nrows=SAMPLE_ROWS)

        sheet_name, header_index = _select_sheet(samples, name, options)
        sheet = sheets[sheet_name]
        rows = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
        # The rows are equally long. `np.array` would take several times as long to find that out.
        cells = np.fromiter(chain.from_iterable(rows), object).reshape(len(rows), -1)
        if is_ods:
            merged_ranges = list(iter_merged_ranges(path, sheet_name, cells.shape))
        else:
            merged_ranges = sheet.merged_cell_ranges

    _convert_errors_to_text(cells, calamine.CellError)
    _mark_unevaluated_formulas(cells, path, sheet_name, placeholders.result())
    _fill_merged_ranges(cells, merged_ranges, header_index)

    *title_rows, header = samples[sheet_name][: header_index + 1]
    title_count = count_non_blank_rows(title_rows)
    if title_count:
        options.log_message(
            f"Skipped {format_count(title_count, 'row')} above the header of {name}."
        )
    data_index = skip_qualtrics_rows(samples[sheet_name], header_index, name, options.log_message)
    frame = pd.DataFrame(cells[data_index:], columns=header, dtype=object).infer_objects()
    # An empty string is missing, which may leave a column of numbers.
    frame = frame.where(frame != "").infer_objects()
    return FileTable.from_frame(name, frame, options, first_row_number=data_index + 1)


def _resolve_sheet_name(requested_sheet: str, sheet_names: Sequence[str], file_name: str) -> str:
    """Return the sheet whose name, or else whose 1-based number, is `requested_sheet`."""
    for sheet_name in sheet_names:
        if normalize_name(sheet_name) == normalize_name(requested_sheet):
            return sheet_name
    for sheet_number, sheet_name in enumerate(sheet_names, 1):
        if str(sheet_number) == requested_sheet:
            return sheet_name
    raise make_unknown_name_error(f"{file_name}, --sheet", requested_sheet, "sheet", sheet_names)


def _select_sheet(
    samples: Mapping[str, Sequence[Row]], file_name: str, options: ReadOptions
) -> tuple[str, int]:
    """Return the data sheet's name and header index, given the first rows of each sheet."""
    header_indices = {}
    for sheet_name, rows in samples.items():
        header_index = find_header_index(rows, options.header_names)
        if header_index is not None:
            header_indices[sheet_name] = header_index
    if not header_indices:
        longest_sample = max(samples.values(), key=len)
        raise make_missing_header_error(file_name, longest_sample, options.header_names[0])

    # A codebook also lists the column names, but has no numbers below them.
    numeric_sheets = [
        sheet_name
        for sheet_name, header_index in header_indices.items()
        if _contains_number(samples[sheet_name][header_index + 1 :])
    ]
    candidates = numeric_sheets or list(header_indices)
    if len(candidates) > 1:
        raise InputError(
            file_name,
            f"the sheets {format_list(candidates)} all have that column. Choose one with --sheet.",
        )
    (sheet_name,) = candidates
    if len(samples) > 1:
        options.log_message(f"Read the sheet {sheet_name!r} of {file_name}.")
    return sheet_name, header_indices[sheet_name]


def _contains_number(rows: Iterable[Row]) -> bool:
    return any(isinstance(cell, int | float) for row in rows for cell in row)


def _convert_errors_to_text(cells: Array, error_type: type[Any]) -> None:
    """Replace each error in `cells`, of shape (n_rows, n_columns), with text such as #DIV/0!."""
    for column in cells.T:
        if error_type in set(map(type, column)):
            column[:] = [cell.value if type(cell) is error_type else cell for cell in column]


def _fill_merged_ranges(
    cells: Array, merged_ranges: Iterable[CellRange], header_index: int
) -> None:
    """Fill each merged range below the header of `cells`, of shape (n_rows, n_columns)."""
    for (top, left), (bottom, right) in merged_ranges:
        if header_index < top < len(cells) and left < cells.shape[1]:
            cells[top : bottom + 1, left : right + 1] = cells[top, left]


def _list_formula_placeholders(path: Path) -> list[int | None]:
    """Return the values that a formula has in this workbook if it was never evaluated.

    A formula written by a script has no value, or a placeholder 0, until a spreadsheet
    application has evaluated and saved it. The list is empty if there are no formulas.
    """
    if path.suffix.lower() not in (".xlsx", ".xlsm"):
        return []
    # Searching the XML is much faster than loading the workbook with openpyxl.
    with zipfile.ZipFile(path) as archive:
        worksheet_members = [member for member in archive.namelist() if "worksheets/" in member]
        if not any(b"</f>" in archive.read(member) for member in worksheet_members):
            return []
        if b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml"):
            return [None, 0]
    return [None]


def _mark_unevaluated_formulas(
    cells: Array, path: Path, sheet_name: str, placeholders: Sequence[int | None]
) -> None:
    """Mark the formulas whose value is one of `placeholders` in the (n_rows, n_columns) `cells`."""
    if not placeholders:
        return
    openpyxl = import_optional("openpyxl", "files", path.name)
    row_count, column_count = cells.shape
    with path.open("rb") as file:
        sheet = openpyxl.load_workbook(file, read_only=True)[sheet_name]
        for row in sheet.iter_rows(max_row=row_count, max_col=column_count):
            for cell in row:
                is_formula = cell.data_type == "f"
                if is_formula and cells[cell.row - 1, cell.column - 1] in placeholders:
                    cells[cell.row - 1, cell.column - 1] = UNEVALUATED_FORMULA
