"""Each type of a binary format is converted exactly, or is an error only if its column is used."""

import datetime
import json
import math
import uuid
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather
from pytest import approx
from support import run_r

from imvpy._io.column_types import read_column
from imvpy._io.files import open_table
from imvpy._io.label_parsing import LabelReader
from imvpy._io.table import ReadOptions

Y, _, PROBABILITIES = reference.make_binary_data(120)
FRAME = pd.DataFrame({"y": Y, "p": PROBABILITIES})
EXPECTED_IMV = reference.compute_imv(Y, Y.mean(), PROBABILITIES)

# An R expression for a column, and its expected labels.
R_COLUMNS = {
    "c(TRUE, NA, FALSE)": ["true", None, "false"],
    "c(a = 21L, b = NA, c = 35L)": [21, None, 35],
    "c('a', NA, 'Z\\u00fcrich')": ["a", None, "Zürich"],
    "as.character(c(21L, NA, 35L))": [21, None, 35],
    "as.character(c(0.5, NA, 1e5))": [0.5, None, 100_000],
    "1:3": [1, 2, 3],
    "factor(c('b', NA, 'a'))": ["b", None, "a"],
    "addNA(factor(c('b', NA, 'a')))": ["b", None, "a"],
    "haven::labelled(c(21L, NA, 35L))": [21, None, 35],
    "haven::labelled(c(1L, NA, 2L), c(low = 1L))": ["low", None, 2],
    "haven::labelled(c('m', NA, 'f'), c(male = 'm'))": ["male", None, "f"],
    "haven::labelled(c(1, haven::tagged_na('a'), 2), c(no = haven::tagged_na('a')))": [1, None, 2],
    "haven::labelled_spss(c(1, 999, NA), na_values = 999)": [1, None, None],
    "haven::labelled_spss(c(1L, 98L, NA), na_range = c(98, Inf))": [1, None, None],
    "haven::labelled_spss(c('a', 'x', NA), na_values = 'x')": ["a", None, None],
    "bit64::as.integer64(c('-5', NA, '9007199254740993'))": [-5, None, 2**53 + 1],
    "scale(c(1, 2, 3))": [-1, 0, 1],
    "I(c(1.5, NA, 2))": [1.5, None, 2],
    "as.difftime(c(25, NA, 1), units = 'hours')": [25, None, 1],
    "hms::hms(hours = c(25, NA, 1))": [90_000, None, 3600],
    "as.Date(c('9999-12-31', NA, '1500-01-01'))": ["9999-12-31", None, "1500-01-01"],
    "structure(c(0L, NA, 1L), class = c('IDate', 'Date'))": ["1970-01-01", None, "1970-01-02"],
    ".POSIXct(c(0, NA, 60), 'UTC')": ["1970-01-01", None, "1970-01-01 00:01:00"],
}
# An R expression for a column of `n` rows, and the type that its error names.
UNSUPPORTED_R_COLUMNS = {
    "survival::Surv(1:n, d$y)": "Surv",
    "as.list(1:n)": "list",
    "lapply(1:n, function(i) function() i)": "list",
    "cbind(1:n, 1:n)": "matrix",
    "data.frame(a = 1:n)": "data.frame",
    "complex(real = 1:n)": "complex",
    "as.roman(1:n)": "roman",
    "structure(d$p, class = c('odds', 'numeric'))": "odds/numeric",
    "as.POSIXlt(.Date(1:n))": "POSIXlt/POSIXt",
    ".Date(c(Inf, 2:n))": "Date with the out-of-range value inf",
}


@pytest.fixture(autouse=True)
def use_temporary_directory(cli):
    """Request `cli`, which changes the working directory."""


def read_chunk(file_name):
    return open_table(file_name, ReadOptions(["y"], print)).read_all_rows()


def read_labels(chunk, column):
    labels = LabelReader(chunk.table, column)(chunk)
    return [None if pd.isna(label) else label for label in labels]


def assert_error_only_if_used(cli, file_name, type_by_column):
    arguments = (file_name, "--outcome", "y")
    assert cli.rows("compare", *arguments)[0]["imv"] == approx(EXPECTED_IMV)
    assert "Features: 'p'." in cli("evaluate", *arguments).err
    for column, type_name in type_by_column.items():
        for subcommand, option in [
            ("compare", "--model"),
            ("compare", "--by"),
            ("compare", "--weight"),
            ("evaluate", "--feature"),
        ]:
            error = cli.error(subcommand, *arguments, option, column)
            assert f"column {column!r}: its type, {type_name}, is not supported" in error


# R


def test_r_classes_are_converted():
    assignments = [f"d$x{index} <- {column}" for index, column in enumerate(R_COLUMNS)]
    script = "\n".join(["d <- data.frame(y = 1:3)", *assignments, "saveRDS(d, 't.rds')"])
    run_r(script, "haven", "bit64")
    chunk = read_chunk("t.rds")
    actual = {column: read_labels(chunk, f"x{index}") for index, column in enumerate(R_COLUMNS)}
    assert actual == R_COLUMNS


@pytest.mark.parametrize(
    "options",
    [
        "compress = TRUE",
        "compress = FALSE",
        "compress = 'xz'",
        "compress = 'bzip2'",
        "ascii = TRUE",
    ],
)
def test_r_strings_keep_their_encodings_in_every_container(options):
    run_r(
        r"""
        utf8 <- "caf\u00e9"
        x <- c("a", NA, utf8, iconv(utf8, "UTF-8", "latin1"), "a", "two words", NA)
        d <- data.frame(y = 1:7, x = x, z = rev(x))
        """
        f"saveRDS(d, 't.rds', {options})"
    )
    expected = ["a", None, "café", "café", "a", "two words", None]
    chunk = read_chunk("t.rds")
    assert read_labels(chunk, "x") == expected
    assert read_labels(chunk, "z") == expected[::-1]


def test_r_features_match_csv(cli):
    FRAME.to_csv("t.csv", index=False)
    script = """
    d <- read.csv("t.csv"); x <- as.integer(100 * d$p); x[1:9] <- NA
    plain <- data.frame(y = d$y, x = x); write.csv(plain, "plain.csv")
    save_column <- function(column, name) { plain$x <- column; saveRDS(plain, name) }
    save_column(haven::labelled(x), "labelled.rds")
    save_column(haven::labelled_spss(ifelse(is.na(x), 999, x), c(no = 999), 999), "spss.rds")
    save_column(bit64::as.integer64(x), "integer64.rds")
    save_column(scale(x), "scale.rds")
    """
    run_r(script, "haven", "bit64")
    expected = cli.rows("evaluate", "plain.csv", "--outcome", "y")[0]["imv"]
    for file_name in ("labelled.rds", "spss.rds", "integer64.rds", "scale.rds"):
        actual = cli.rows("evaluate", file_name, "--outcome", "y")[0]["imv"]
        assert actual == approx(expected, abs=1e-6), file_name


def test_unsupported_r_class_is_error_only_if_used(cli):
    FRAME.to_csv("t.csv", index=False)
    columns = dict(zip("abcdefghij", UNSUPPORTED_R_COLUMNS, strict=True))
    assignments = [f"d${name} <- {column}" for name, column in columns.items()]
    statements = ["d <- read.csv('t.csv'); n <- nrow(d)", *assignments, "saveRDS(d, 't.rds')"]
    run_r("\n".join(statements), "survival")
    type_by_column = {
        name: f"R class {UNSUPPORTED_R_COLUMNS[column]}" for name, column in columns.items()
    }
    assert_error_only_if_used(cli, "t.rds", type_by_column)


def test_repeated_r_column_name_is_rejected(cli):
    FRAME.to_csv("t.csv", index=False)
    run_r("d <- read.csv('t.csv'); saveRDS(cbind(d, p = 1 - d$p), 't.rds')")
    for options in ([], ["--model", "p"]):
        error = cli.error("compare", "t.rds", "--outcome", "y", *options)
        assert "several columns are named 'p'" in error


# Stata, SPSS and SAS


@pytest.mark.parametrize(
    ("file_name", "display_format", "stored_value", "expected"),
    [
        ("t.sav", "TIME8", 90_000, 90_000),
        ("t.sav", "DTIME11", -90_000, -90_000),
        ("t.sav", "ADATE10", 86_400, "1582-10-15"),
        ("t.sav", "MOYR8", 18 * 86_400, "1582-11-01"),
        ("t.sav", "DATETIME20", 13_928_630_460, "2024-03-01 00:01:00"),
        ("t.xpt", "TIME8.", 90_000, 90_000),
        ("t.xpt", "YYMMDD10.", 366, "1961-01-01"),
        ("t.xpt", "DTDATE9.", 86_400, "1960-01-02"),
        ("t.xpt", "DOLLAR8.", 366, 366),
        ("t.dta", "%tcHH:MM", 90_000_000, "1960-01-02 01:00:00"),
        ("t.dta", "%tdDD/NN/CCYY", -1, "1959-12-31"),
        ("t.dta", "%tm", 13, 13),
    ],
)
def test_display_format_determines_type(file_name, display_format, stored_value, expected):
    write_file = getattr(pyreadstat, f"write_{file_name[2:].replace('xpt', 'xport')}")
    frame = pd.DataFrame({"y": [0, 1], "x": [stored_value, np.nan]})
    write_file(frame, file_name, variable_format={"x": display_format})
    assert read_labels(read_chunk(file_name), "x") == [expected, None]


# Arrow


def test_int96_timestamp_does_not_overflow():
    timestamps = [datetime.datetime(9999, 12, 31), datetime.datetime(1500, 1, 1)]
    pq.write_table(pa.table({"x": timestamps}), "t.parquet", use_deprecated_int96_timestamps=True)
    chunk = read_chunk("t.parquet")
    assert read_labels(chunk, "x") == ["9999-12-31", "1500-01-01"]
    assert read_column(chunk, "x").values.tolist() == [(timestamps[0] - timestamps[1]).days, 0]


@pytest.mark.parametrize("write_file", [pq.write_table, feather.write_feather])
def test_arrow_scalar_types_are_converted(write_file):
    first_date = datetime.date(1500, 1, 1)
    last_date = datetime.date(9999, 12, 31)
    arrays_with_expected_values = [
        (pa.array([Decimal("1.234"), None, Decimal(2)]), [1.234, np.nan, 2]),
        (pa.array([0.5, None, 2], pa.float16()), [0.5, np.nan, 2]),
        (pa.array([1, None, 0], pa.bool8()), [1, np.nan, 0]),
        (pa.array(["1.5", None, "2"], pa.string_view()), [1.5, np.nan, 2]),
        (pa.array([first_date, None, last_date]), [0, np.nan, (last_date - first_date).days]),
        (pa.array([datetime.time(6), None, datetime.time(18)]), [0, np.nan, 0.5]),
        (pa.array([0, None, 129_600], pa.duration("s")), [0, np.nan, 1.5]),
    ]
    identifier = uuid.UUID(int=7)
    columns = {f"x{index}": array for index, (array, _) in enumerate(arrays_with_expected_values)}
    columns["id"] = pa.array([identifier.bytes, None, identifier.bytes], pa.uuid())
    file_name = "t.parquet" if write_file is pq.write_table else "t.feather"
    write_file(pa.table(columns | {"y": [0, 1, 0]}), file_name)

    chunk = read_chunk(file_name)
    for index, (_, expected) in enumerate(arrays_with_expected_values):
        np.testing.assert_allclose(read_column(chunk, f"x{index}").values, expected)
    assert read_labels(chunk, "id") == [str(identifier), None, str(identifier)]


def test_unsupported_arrow_type_is_error_only_if_used(cli):
    table = pa.table(FRAME)
    extension_field = pa.field("odds", pa.float64(), metadata={"ARROW:extension:name": "my.odds"})
    table = table.append_column(extension_field, table["p"])
    opaque_type = pa.opaque(pa.float64(), "money", "vendor")
    table = table.append_column("money", opaque_type.wrap_array(table["p"]))
    type_by_column = {"odds": "Arrow my.odds", "money": "Arrow arrow.opaque"}
    pq.write_table(table, "t.parquet")
    assert_error_only_if_used(cli, "t.parquet", type_by_column)

    intervals = pa.array([(1, 2, 3)] * len(table), pa.month_day_nano_interval())
    feather.write_feather(table.append_column("span", intervals), "t.feather")
    type_by_column["span"] = "Arrow month_day_nano_interval"
    assert_error_only_if_used(cli, "t.feather", type_by_column)


# JSON Lines


@given(st.lists(st.lists(st.sampled_from(["NaN", '"', "\\", ": ", "é"])).map("".join), min_size=1))
def test_json_nan_is_missing_only_outside_strings(texts):
    records = [{"y": 1, "NaN": text, "x": math.nan} for text in texts]
    records.append({"y": 0, "NaN": math.nan, "x": 0.5})
    Path("t.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    frame = read_chunk("t.jsonl").frame
    assert frame["NaN"].dropna().tolist() == texts
    assert frame["x"].dropna().to_dict() == {len(records): 0.5}


@pytest.mark.parametrize("value", ["Infinity", "", "0,5"])
def test_invalid_json_is_reported_with_its_line(cli, value):
    Path("t.jsonl").write_text(f'{{"y": 1, "p": NaN}}\n\n{{"y": 0, "p": {value}}}\n')
    assert "t.jsonl, line 3: it is not valid JSON" in cli.error(
        "compare", "t.jsonl", "--outcome", "y"
    )


# OpenDocument


def make_ods_cell(value, **counts):
    """Return a cell's XML. A keyword such as rows_spanned gives table:number-rows-spanned."""
    attributes = [f'table:number-{name.replace("_", "-")}="{n}"' for name, n in counts.items()]
    if isinstance(value, str):
        attributes.append(f'office:value-type="string" office:string-value="{value}"')
    elif value is not None:
        attributes.append(f'office:value-type="float" office:value="{value}"')
    return f"<table:table-cell {' '.join(attributes)}/>"


def make_ods_row(*cells, repeat_count=1):
    attribute = f'table:number-rows-repeated="{repeat_count}"'
    return f"<table:table-row {attribute}>{''.join(cells)}</table:table-row>"


def write_ods(rows_by_sheet):
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "manifest")
    )
    tables = "".join(
        f'<table:table table:name="{name}">{"".join(rows)}</table:table>'
        for name, rows in rows_by_sheet.items()
    )
    body = f"<office:body><office:spreadsheet>{tables}</office:spreadsheet></office:body>"
    with zipfile.ZipFile("t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", f"<manifest:manifest {namespaces}/>")
        archive.writestr(
            "content.xml", f"<office:document-content {namespaces}>{body}</office:document-content>"
        )


def test_ods_merged_range_repeats_its_first_value():
    covered_cell = "<table:covered-table-cell/>"
    margin = make_ods_cell(None, columns_repeated=2)
    rows = [
        make_ods_row(margin, repeat_count=2),
        make_ods_row(margin, *map(make_ods_cell, "yab")),
        make_ods_row(margin, make_ods_cell(0), make_ods_cell(7, rows_spanned=3), make_ods_cell(1)),
        make_ods_row(margin, make_ods_cell(1), covered_cell, make_ods_cell(2), repeat_count=2),
        make_ods_row(
            margin,
            make_ods_cell(0),
            make_ods_cell(8, columns_spanned=2),
            covered_cell,
            repeat_count=2,
        ),
        make_ods_row(margin, make_ods_cell(1), make_ods_cell(None), make_ods_cell(3)),
    ]
    notes = [make_ods_row(make_ods_cell("Notes", rows_spanned=9, columns_spanned=9))]
    write_ods({"notes": notes, "data": rows})
    chunk = read_chunk("t.ods")
    assert read_labels(chunk, "a") == [7, 7, 7, 8, 8, None]
    assert read_labels(chunk, "b") == [1, 2, 2, 8, 8, 3]
