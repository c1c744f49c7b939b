"""Open the input files, and resolve the column names that options give."""

import re
from collections.abc import Sequence

from imvpy._cli.column_roles import ColumnRole
from imvpy._cli.design_options import check_design_options
from imvpy._cli.escaped_labels import unescape_header
from imvpy._cli.messages import MessageLog
from imvpy._cli.option_names import format_option_name
from imvpy._cli.options import CommonOptions
from imvpy._io.files import open_table
from imvpy._io.header import is_unnamed_column
from imvpy._io.table import FileTable, ReadOptions
from imvpy._reporting.formatting import escape_formula
from imvpy._validation.errors import format_value, make_unknown_name_error

# Names of row identifiers, such as id, row_number and patientId.
ID_NAME_PATTERN = re.compile(
    r"(?i:(.*[ _.-])?(id|uuid)|id[ _.-].*|row[ _.]?(names?|num(ber)?|index|id)?|index)|.*[a-z](Id|ID)"
)
# Names of sampling units, such as patient and subject_no.
UNIT_NAME_PATTERN = re.compile(
    r"(?i:(patient|subject|subj|person|participant|respondent|individual|student|pupil)"
    r"[ _.-]?(id|no|nr|num|number|code)?|(p|s|hh|case|user|usubj)id)"
)
# The options fields whose columns must exist in at least one input file.
_COLUMN_FIELDS = (*(role.option_field for role in ColumnRole), "numeric", "categorical", "ignore")


def has_identifier_name(column: str) -> bool:
    """Return whether a column is unnamed, or is named like a row identifier or a sampling unit."""
    return bool(
        is_unnamed_column(column)
        or ID_NAME_PATTERN.fullmatch(column)
        or UNIT_NAME_PATTERN.fullmatch(column)
    )


def has_column(tables: Sequence[FileTable], name: str) -> bool:
    """Return whether any of `tables` has a column that matches `name`."""
    return any(table.find_column(name) for table in tables)


def format_column_location(table: FileTable, column: str) -> str:
    """Describe a column for a message, as in "p.csv, column 'y'"."""
    return f"{table.name}, column {format_value(column)}"


def open_input_table(
    file: str, header_names: Sequence[str], options: CommonOptions, message_log: MessageLog
) -> FileTable:
    """Open a file whose header contains one of `header_names`, possibly escaped as a formula."""
    read_options = ReadOptions(
        list(dict.fromkeys([*header_names, *map(escape_formula, header_names)])),
        message_log.log_message,
        encoding=options.encoding,
        sheet=options.sheet,
        decimal=options.decimal,
        na_values=options.na,
    )
    table = open_table(file, read_options)
    # Value labels are stored by column name, and imvpy writes no format that has them.
    return table if table.value_labels else unescape_header(table)


def open_tables(
    files: Sequence[str], options: CommonOptions, message_log: MessageLog
) -> list[FileTable]:
    """Open `files`, and check that every column named in `options` is in at least one of them."""
    check_design_options(options)
    header_names = [options.outcome]
    if options.id:
        header_names.append(options.id)
    tables = [open_input_table(file, header_names, options, message_log) for file in files]
    for field_name in _COLUMN_FIELDS:
        parse_column_option(tables, options, field_name)
    return tables


def parse_column_option(
    tables: Sequence[FileTable], options: CommonOptions, field_name: str
) -> list[str]:
    """Return the column names in a field of `options`, or none if the command has no such field."""
    option_value = getattr(options, field_name, None)
    return parse_column_names(tables, option_value, format_option_name(field_name))


def parse_column_names(
    tables: Sequence[FileTable], option_value: str | Sequence[str] | None, option_name: str
) -> list[str]:
    """Return the column names in an option's value. Raise `InputError` if no table has one of them.

    Each value of a repeatable option is split at commas, unless it is itself a column name.
    """
    names = []
    if isinstance(option_value, str):
        names.append(option_value)
    else:
        for text in option_value or ():
            if has_column(tables, text):
                names.append(text)
            else:
                names.extend(part.strip() for part in text.split(","))

    for name in names:
        if not has_column(tables, name):
            file_names = ", ".join(table.name for table in tables)
            columns = dict.fromkeys(column for table in tables for column in table.columns)
            raise make_unknown_name_error(f"{file_names}, {option_name}", name, "column", columns)
    return names
