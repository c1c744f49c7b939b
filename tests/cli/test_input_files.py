"""Each file format and dialect gives the clean file's result, or an error with its location."""

import csv
import gzip
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

Y, OLD, NEW = reference.make_binary_data(60)
OLD = OLD.round(3)
NEW = NEW.round(3)
CLEAN = pd.DataFrame(
    {"died": Y, "old": OLD, "new": NEW, "site": np.resize(["Zürich", "São Paulo"], 60)}
)
TEXT = CLEAN.to_csv(index=False, lineterminator="\n")
EXPECTED_IMV = reference.compute_imv(Y, OLD, NEW)
OPTIONS = ("--outcome", "died", "--baseline", "old")


def encode_csv(frame=CLEAN, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options).encode()


def assert_clean_result(cli, name, *options):
    rows = cli.rows("compare", name, *OPTIONS, "--by", "site", *options)
    expected = {
        site: reference.compute_imv(subgroup["died"], subgroup["old"], subgroup["new"])
        for site, subgroup in CLEAN.groupby("site")
    }
    assert {row["subgroup"]: row["imv"] for row in rows} == approx(expected, abs=1e-7)


TEXT_FILES = {
    "clean.csv": TEXT.encode(),
    "p[1].csv": TEXT.encode(),
    "tabs.tsv": encode_csv(sep="\t"),
    "zipped.csv.gz": gzip.compress(TEXT.encode()),
    "european.csv": encode_csv(sep=";", decimal=","),
    "quoted commas.csv": encode_csv(decimal=","),
    "bom.csv": TEXT.encode("utf-8-sig"),
    "utf16.txt": encode_csv(sep="\t").decode().encode("utf-16"),
    "windows.csv": TEXT.replace("\n", "\r\n").encode("cp1252"),
    "titles.csv": f"Trial 7; who died\nOutcome,died\n\n{TEXT}".encode(),
    "empty rows.csv": TEXT.replace("\n", "\n\n,,,\n", 5).encode() + b",,,\n \n",
    "padded.csv": TEXT.replace(",", " , ").encode(),
    "upper.csv": encode_csv(CLEAN.rename(columns=str.upper)),
    "words.csv": encode_csv(
        CLEAN.assign(died=np.where(Y, np.resize(["Yes", "YES"], 60), np.resize(["no", "No"], 60)))
    ),
    "percent.csv": encode_csv(CLEAN.assign(new=[f"{100 * p:.1f}%" for p in NEW])),
    "write.csv.csv": encode_csv(index=True, quoting=csv.QUOTE_NONNUMERIC),
    "write.table.tsv": encode_csv(sep="\t", index=True, index_label=False),
}


@pytest.mark.parametrize("name", TEXT_FILES)
def test_text_file_variants_give_clean_result(cli, name):
    Path(name).write_bytes(TEXT_FILES[name])
    Path("p1.csv").write_text("a file that a pattern would match")
    assert_clean_result(cli, name)


def write_workbook(name):
    with pd.ExcelWriter(name, engine="openpyxl") as workbook:
        pd.DataFrame({"column": ["died"], "means": ["in 30 days"]}).to_excel(
            workbook, sheet_name="Key"
        )
        CLEAN.to_excel(workbook, sheet_name="Data", startrow=2, index=False)
        workbook.sheets["Data"]["A1"] = "Trial 7"


def write_partitioned_parquet(name):
    CLEAN.to_parquet(name, partition_cols=["site"])


VALUE_LABELS = {"died": {0: "alive", 1: "dead"}, "site": {1: "Zürich", 2: "São Paulo"}}
CODED = CLEAN.assign(site=np.resize([1, 2], 60))
WRITERS = {
    "book.xlsx": write_workbook,
    "stata.dta": lambda name: CODED.to_stata(name, value_labels=VALUE_LABELS, version=118),
    "spss.sav": lambda name: pyreadstat.write_sav(CODED, name, variable_value_labels=VALUE_LABELS),
    "one.parquet": CLEAN.to_parquet,
    "parts": write_partitioned_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_binary_formats_give_clean_result(cli, name):
    WRITERS[name](name)
    assert_clean_result(cli, name)


def test_gzipped_standard_input_gives_clean_result():
    command = [sys.executable, "-m", "imvpy", "compare", "-", *OPTIONS, "--format", "csv"]
    result = subprocess.run(
        command, input=TEXT_FILES["zipped.csv.gz"], capture_output=True, check=True
    )
    assert pd.read_csv(io.BytesIO(result.stdout))["imv"].item() == approx(EXPECTED_IMV)


def test_sheet_and_encoding_options_give_clean_result(cli):
    with pd.ExcelWriter("two.xlsx") as workbook:
        CLEAN.assign(new=OLD).to_excel(workbook, sheet_name="Draft")
        CLEAN.to_excel(workbook, sheet_name="Final")
    assert "Choose one with --sheet" in cli.error("compare", "two.xlsx", *OPTIONS)
    assert_clean_result(cli, "two.xlsx", "--sheet", "final")
    Path("mac.csv").write_bytes(TEXT.encode("mac_roman"))
    assert_clean_result(cli, "mac.csv", "--encoding", "mac_roman")


@pytest.mark.parametrize("decimal", ".,")
@pytest.mark.parametrize("baseline", ["old", "new", "previous"])
def test_column_with_first_fraction_in_last_chunk_is_a_model(cli, decimal, baseline, monkeypatch):
    monkeypatch.setattr("imvpy._io.csv._CELLS_PER_CHUNK", 30_000)
    y = np.resize([1, 0, 0], 40_002)
    predictions = np.append(y[:-1], 0.6)
    rows = "".join(f"{outcome};0.4;{p:g}\n" for outcome, p in zip(y, predictions, strict=True))
    Path("late.csv").write_text("died;old;new\n" + rows.replace(".", decimal))
    row = cli.rows("compare", "late.csv", "--outcome", "died", "--baseline", baseline)[-1]
    models = (predictions, 0.4) if baseline == "new" else (0.4, predictions)
    assert row["imv"] == approx(reference.compute_imv(y, *models), abs=1e-9)


@pytest.mark.parametrize("marker_label", ["NA", "None"])
def test_na_like_class_label_is_distinct_from_empty_cell(cli, marker_label):
    rows = [
        f"{label},{','.join(map(str, p))}\n"
        for label, p in zip([marker_label, "b", "c"] * 2, reference.ABC_P.round(1), strict=True)
    ]
    Path("p.csv").write_text(f"region,{marker_label},b,c\n{''.join(rows)},0.8,0.1,0.1\n")
    assert "row 8, column 'region'" in cli.error("compare", "p.csv", "--outcome", "region")
    result_rows = cli.rows("compare", "p.csv", "--outcome", "region", "--drop-missing")
    assert {row["contrast"]: row["imv"] for row in result_rows} == approx(
        dict.fromkeys([marker_label, "b", "c"], 0.450677), abs=1e-6
    )


def encode_csv_with_cell(column, value):
    frame = CLEAN.astype(object)
    frame.loc[4, column] = value
    return encode_csv(frame)


DUPLICATE_HEADER_TEXT = TEXT.replace("site", "new").replace("Zürich", "0.5")
# The content of each invalid file, by a fragment of its expected error message.
INVALID_FILES = {
    "row 6, column 'new': 1.2 ": encode_csv_with_cell("new", 1.2),
    "row 6, column 'new': 'O.3' is not a number": encode_csv_with_cell("new", "O.3"),
    "row 6, column 'old': the value is missing": encode_csv_with_cell("old", None),
    "row 62, column 'site': 'Total' marks a row of totals": f"{TEXT}20,19.5,20.1,Total\n".encode(),
    "row 62: it has more fields": f"{TEXT}1,0,5,0,6,Bern\n".encode(),
    "row 62: a quotation mark is never closed": f'{TEXT}1,0.5,0.6,"Bern\n'.encode(),
    "Did you mean 'dide'": TEXT.replace("died", "dide").encode(),
    "several columns are named 'new'": DUPLICATE_HEADER_TEXT.encode(),
    "no rows under its header": b"died,old,new\n",
    "it is empty": b"",
    "cannot be read": gzip.compress(TEXT.encode())[:200],
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_file_error_names_file_and_problem(cli, message):
    Path("p.csv").write_bytes(INVALID_FILES[message])
    error_message = cli.error("compare", "p.csv", *OPTIONS).partition("imvpy: error: ")[2]
    assert error_message.startswith("p.csv")
    assert message in error_message


def test_missing_optional_dependency_error_gives_install_command(cli, monkeypatch):
    write_workbook("book.xlsx")
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    assert 'pip install ".[files]"' in cli.error("compare", "book.xlsx", *OPTIONS)


@given(
    separator=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from(["", "Results\n", "Trial 7, site 2; draft\n\n"]),
    column_order=st.permutations(list(CLEAN)),
    index=st.booleans(),
)
def test_generated_csv_dialect_gives_clean_result(
    cli, separator, decimal, quoting, line_ending, encoding, title, column_order, index
):
    text = encode_csv(
        CLEAN[column_order], sep=separator, decimal=decimal, quoting=quoting, index=index
    )
    Path("p.csv").write_bytes((title + text.decode()).replace("\n", line_ending).encode(encoding))
    assert_clean_result(cli, "p.csv")


@given(st.text("0123456789.,%-e NAx\"'=", max_size=5) | st.floats(0, 1).map(repr))
def test_generated_cell_gives_correct_imv_or_error_with_row(cli, cell):
    Path("p.csv").write_bytes(encode_csv_with_cell("new", cell))
    result = cli("compare", "p.csv", *OPTIONS, "--format", "csv")
    if result.status:
        assert "p.csv, row 6, column 'new'" in result.err
        return
    normalized = cell.strip().replace(",", ".")
    p = NEW.copy()
    if normalized.endswith("%"):
        p[4] = float(normalized[:-1]) / 100
    else:
        p[4] = float(normalized)
    assert pd.read_csv(io.StringIO(result.out))["imv"].item() == approx(
        reference.compute_imv(Y, OLD, p)
    )
