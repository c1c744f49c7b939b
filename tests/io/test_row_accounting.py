"""Every record is scored, counted as dropped, or identified in an error."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from imvpy._io.files import open_table
from imvpy._io.header import ANY_HEADER
from imvpy._io.table import ReadOptions

N_ROWS = 3000
Y, BASELINE, ENHANCED = reference.make_binary_data(N_ROWS)
FRAME = pd.DataFrame({"y": Y, "p": ENHANCED.round(6)})
INPUT_ARGUMENTS = ("p.csv", "--outcome", "y")
COMPARE_COMMAND = ("compare", *INPUT_ARGUMENTS)
EXPECTED_IMV = reference.compute_imv(Y, Y.mean(), FRAME["p"])
FORMAT_FILE_NAMES = ["w.csv", "w.dta", "w.parquet"]
# The row, column and text of a cell that has a stray quotation mark.
STRAY_QUOTE_CELLS = st.tuples(
    st.integers(0, 59), st.sampled_from("ab"), st.sampled_from(['"x', 'x"', 'x"x', '"'])
)


def set_csv_chunk_cells(monkeypatch, cell_count):
    monkeypatch.setattr("imvpy._io.csv._CELLS_PER_CHUNK", cell_count)


@pytest.fixture(params=[1, 1 << 20], ids=["several_chunks", "one_chunk"])
def csv_chunk_size(request, monkeypatch):
    set_csv_chunk_cells(monkeypatch, request.param)


def write_unquoted_csv(frame, delimiter="\t"):
    rows = [frame.columns, *frame.astype(str).to_numpy()]
    Path("p.csv").write_text("".join(delimiter.join(row) + "\n" for row in rows))


def write_each_format(frame):
    """Write `frame` to each of `FORMAT_FILE_NAMES`."""
    frame.to_csv("w.csv", index=False)
    frame.to_stata("w.dta", write_index=False)
    frame.to_parquet("w.parquet")


def assert_error_or_every_row_scored(cli, stray_quote_cells, delimiter):
    frame = FRAME[:60].assign(a="x", b="x")[["a", "y", "p", "b"]]
    for row, column, cell in stray_quote_cells:
        frame.loc[row, column] = cell
    write_unquoted_csv(frame, delimiter)
    result = cli(*COMPARE_COMMAND, "--drop-missing", "--format", "csv")
    if result.status:
        assert "quotation mark" in result.err or "more fields" in result.err
        assert "p.csv, row " in result.err
    else:
        assert result.out.splitlines()[1].split(",")[6] == "60"


@given(st.lists(STRAY_QUOTE_CELLS, min_size=1, max_size=3), st.sampled_from("\t,;"))
def test_stray_quotes_raise_error_or_preserve_every_row(cli, stray_quote_cells, delimiter):
    assert_error_or_every_row_scored(cli, stray_quote_cells, delimiter)


@pytest.mark.parametrize("last_row", range(5))
@pytest.mark.parametrize("delimiter", "\t,;")
def test_stray_quotes_around_entire_rows_raise_error_or_preserve_every_row(
    cli, last_row, delimiter
):
    assert_error_or_every_row_scored(cli, [(0, "a", '"x'), (last_row, "b", 'x"')], delimiter)


def test_short_row_may_have_quoted_delimiters(cli):
    frame = FRAME.assign(remark="a, b, c", note="")
    Path("p.csv").write_text(frame.to_csv(index=False, lineterminator="\n").replace('",\n', '"\n'))
    assert cli.rows(*COMPARE_COMMAND)[0]["imv"] == approx(EXPECTED_IMV)


@pytest.mark.parametrize("closing_cell", ['a 5" disk', "5'10\""])
def test_stray_quotes_400_rows_apart_are_reported_at_first_row(cli, csv_chunk_size, closing_cell):
    remarks = np.full(N_ROWS, "fine", object)
    remarks[100] = '"unwell'
    remarks[500] = closing_cell
    write_unquoted_csv(FRAME.assign(remark=remarks))
    assert "p.csv, row 102: a quotation mark" in cli.error(*COMPARE_COMMAND)


def test_quoted_cell_may_contain_newlines_quotes_and_150_kb(cli, csv_chunk_size):
    remarks = np.full(N_ROWS, "fine", object)
    remarks[3] = "x" * 150_000
    remarks[1500] = 'She said,\n"well"\nand left'
    remarks[2000] = "a, b"
    FRAME.assign(remark=remarks).to_csv("p.csv", index=False)
    assert cli.rows(*COMPARE_COMMAND)[0]["imv"] == approx(EXPECTED_IMV)


@pytest.mark.parametrize("write_index", [True, False])
def test_data_row_containing_column_name_is_not_header(cli, write_index):
    frame = FRAME.assign(y=np.where(Y, "died", "alive")).rename(columns={"y": "died"})
    frame.to_csv("p.csv", index=write_index)
    (row,) = cli.rows("compare", "p.csv", "--outcome", "died", "--positive", "died")
    assert (row["n"], row["imv"]) == (N_ROWS, approx(EXPECTED_IMV))
    assert "no column 'alive'" in cli.error("compare", "p.csv", "--outcome", "alive")


@pytest.mark.parametrize("row_indices", [[999], [999, N_ROWS - 1]])
def test_category_named_average_is_not_totals_row(cli, csv_chunk_size, row_indices):
    FRAME.assign(rating=np.where(FRAME.index.isin(row_indices), "Average", "Good")).to_csv("p.csv")
    assert cli.rows(*COMPARE_COMMAND)[0]["n"] == N_ROWS


@pytest.mark.parametrize("options", [[], ["--model", "p0,p1,p2"]])
def test_rows_sorted_by_class_match_reference(cli, csv_chunk_size, options):
    y, _, probabilities = reference.make_multiclass_data(4500, 3)
    pd.DataFrame(probabilities).add_prefix("p").assign(y=y).sort_values("y").to_csv("p.csv")
    expected = [
        reference.compute_imv(outcome, outcome.mean(), predicted)
        for _, outcome, predicted in reference.iter_contrasts(y, probabilities, "one_vs_rest")
    ]
    assert [row["imv"] for row in cli.rows(*COMPARE_COMMAND, *options)] == approx(expected)


def test_column_that_exceeds_1_only_in_later_chunks_is_not_a_model(cli, csv_chunk_size):
    FRAME.assign(dose=np.linspace(0, 2.5, N_ROWS)).to_csv("p.csv")
    assert [row["model"] for row in cli.rows(*COMPARE_COMMAND)] == ["p"]


@pytest.mark.parametrize(
    ("last_label", "expected_sizes"),
    [("", {1: 1000, 2: 1000}), ("EU", {1: 1000, 2: 1000, "EU": 1, "NA": 999})],
)
def test_na_interpretation_is_independent_of_chunk_size(
    cli, csv_chunk_size, last_label, expected_sizes
):
    FRAME.assign(g=[*np.resize(["1", "2", "NA"], N_ROWS - 1), last_label]).to_csv("p.csv")
    command = (*COMPARE_COMMAND, "--by", "g", "--drop-missing")
    assert {row["subgroup"]: row["n"] for row in cli.rows(*command)} == expected_sizes
    if not last_label:
        assert "that lack 'g' (1,000 rows)" in cli(*command).err


def test_delta_lake_directory_is_rejected(cli):
    Path("lake/_delta_log").mkdir(parents=True)
    FRAME.to_parquet("lake/part-0.parquet")
    assert "Delta Lake" in cli.error("compare", "lake", "--outcome", "y")


@pytest.mark.parametrize("column", ["patient", "Subject_ID", "row_index", ""])
@pytest.mark.parametrize("subcommand", ["compare", "evaluate", "attribute"])
def test_repeated_unit_ids_require_group_or_independent(cli, subcommand, column):
    FRAME[:400].set_index(np.arange(400) // 8).rename_axis(column).to_csv("p.csv")
    command = (subcommand, *INPUT_ARGUMENTS)
    assert "--independent" in cli.error(*command)
    assert cli(*command, "--independent").status == 0
    assert cli(*command, "--group", column or "(column 1)").status == 0


def test_repeated_ids_are_detected_beyond_sketch_size(cli, csv_chunk_size, monkeypatch):
    monkeypatch.setattr("imvpy._io.repeat_counter._MAX_SKETCH_SIZE", 100)
    FRAME.assign(id=[f"p{index}" for index in range(N_ROWS)]).to_csv("p.csv", index=False)
    assert cli.rows(*COMPARE_COMMAND)[0]["n"] == N_ROWS
    FRAME.assign(id=np.arange(N_ROWS) % (N_ROWS // 2)).to_csv("p.csv", index=False)
    assert "--group id" in cli.error(*COMPARE_COMMAND)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_disk_on_stdout_gives_one_line_error(cli):
    FRAME.to_csv("p.csv")
    command = [sys.executable, "-m", "imvpy", *COMPARE_COMMAND, "--model", "p"]
    with open("/dev/full", "w") as full_device:
        process = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert "No space left" in process.stderr


def test_column_name_with_option_syntax_is_printed_verbatim(cli):
    column = 'rf max_features=10 classes={drop} missing="drop"'
    FRAME.assign(**{column: 1 - 0.9 * ENHANCED}).to_csv("p.csv")
    result = cli(*COMPARE_COMMAND)
    assert (result.out.count(column), result.err.count(column)) == (2, 2)


def test_report_notes_include_messages_from_reading(cli):
    FRAME.assign(prevalence=BASELINE, old=BASELINE).to_csv("p.csv")
    assert cli(*COMPARE_COMMAND, "--baseline", "old", "--report", "r.html").status == 0
    report = Path("r.html").read_text(encoding="utf-8")
    notes = report.partition("<h2>Notes")[2].partition("<h2>")[0]
    assert "Probability columns in p.csv" in notes
    assert "No check raised" not in notes


def test_previous_baseline_keeps_command_line_order_of_models(cli):
    FRAME[:300].to_csv("p.csv")
    options = "--formula p --model=logistic --formula q=I(p**2) --baseline previous"
    rows = cli.rows("evaluate", *INPUT_ARGUMENTS, *options.split())
    assert [row["model"] for row in rows] == ["p", "logistic", "q"]


@pytest.mark.parametrize("file_name", FORMAT_FILE_NAMES)
@pytest.mark.parametrize(
    ("subcommand", "option"), [("compare", "--model"), ("evaluate", "--feature")]
)
def test_row_with_value_only_in_unused_column_is_not_empty(cli, file_name, subcommand, option):
    command = (subcommand, file_name, "--outcome", "y", option, "p")
    frame = FRAME[:200].assign(other=1.0).reindex(range(203))
    write_each_format(frame)
    result = cli(*command)
    assert result.status == 0
    assert "Skipped 3 empty rows" in result.err

    frame.loc[201, "other"] = 1
    write_each_format(frame)
    result = cli(*command)
    assert "Skipped 2 empty rows" in result.err
    if subcommand == "evaluate":
        assert "missing outcome" in result.err
        return
    assert result.status == 1
    # The row numbers of a CSV file count its header.
    expected_row_number = 203 if file_name == "w.csv" else 202
    assert f"row {expected_row_number}, column 'y'" in result.err


@pytest.mark.parametrize("late_label", ["other", "TRUE"])
def test_text_in_late_chunk_makes_entire_column_categorical(cli, monkeypatch, late_label):
    """In the chunks before `late_label`, None parses as a missing value in a numeric column."""
    codes = np.where(np.arange(N_ROWS) < 2000, np.resize(["1", "2", "None"], N_ROWS), late_label)
    FRAME.assign(code=codes).to_csv("p.csv", index=False)
    command = ("evaluate", *INPUT_ARGUMENTS, "--formula", "code", "--format", "csv")
    single_chunk_result = cli(*command)
    set_csv_chunk_cells(monkeypatch, 1)
    assert cli(*command) == single_chunk_result
    assert "Read as categories: 'code'" in single_chunk_result.err


def test_delayed_progress_bar_preserves_every_row(cli, monkeypatch):
    set_csv_chunk_cells(monkeypatch, 1)
    monkeypatch.setattr("imvpy._progress.DELAY_SECONDS", -1)
    FRAME.to_csv("p.csv", index=False)
    assert "Reading: 100%" in cli(*COMPARE_COMMAND).err
    assert cli.rows(*COMPARE_COMMAND)[0]["imv"] == approx(EXPECTED_IMV)


@pytest.mark.parametrize("file_name", FORMAT_FILE_NAMES)
def test_totals_row_labelled_in_unused_column_is_rejected(cli, file_name):
    frame = FRAME[:200].assign(site="north").reindex(range(201))
    frame.loc[200, "site"] = "Total"
    frame.loc[200, "p"] = frame["p"].sum()
    write_each_format(frame)
    arguments = (file_name, "--outcome", "y", "--drop-missing")
    assert "marks a row of totals" in cli.error("evaluate", *arguments, "--feature", "p")
    assert "marks a row of totals" in cli.error("compare", *arguments, "--model", "p")


@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize("row_group_size", [7, 1000, 10_000])
def test_parquet_totals_row_is_found_in_any_row_group(cli, dtype, row_group_size):
    frame = FRAME.assign(site="north").reindex(range(N_ROWS + 10))
    frame.loc[N_ROWS] = [1, 0.01, "Total"]
    frame.astype({"site": dtype}).to_parquet("w.parquet", row_group_size=row_group_size)
    command = ("compare", "w.parquet", "--outcome", "y", "--model", "p")
    assert f"row {N_ROWS + 1}, column 'site': 'Total' marks" in cli.error(*command)
    frame.drop(N_ROWS).to_parquet("w.parquet", index=False, row_group_size=row_group_size)
    assert cli.rows(*command)[0]["imv"] == approx(EXPECTED_IMV)


def test_parquet_totals_row_in_partition_is_rejected(cli):
    for site, frame in {"North": FRAME, "Total": FRAME[:1]}.items():
        Path(f"k/site={site}").mkdir(parents=True)
        frame.to_parquet(f"k/site={site}/q.parquet")
    assert "marks a row of totals" in cli.error("compare", "k", "--outcome", "y", "--model", "p")


@pytest.mark.parametrize(
    ("file_name", "description_count"), [("q.csv", 2), ("q.csv", 1), ("q.xlsx", 1), ("q.xlsx", 2)]
)
def test_qualtrics_description_rows_are_skipped(cli, file_name, description_count):
    frame = FRAME[:200].assign(StartDate="2024-01-31 09:00:00", Progress=100).astype(object)
    descriptions = [
        ["Did you vote?\nSelect one, please.", "How likely?", "Start Date", "Progress"],
        [f'{{"ImportId":"{column}"}}' for column in frame],
    ]
    frame = pd.concat(
        [pd.DataFrame(descriptions[:description_count], columns=frame.columns), frame]
    )
    write_frame = frame.to_csv if file_name == "q.csv" else frame.to_excel
    write_frame(file_name, index=False)
    command = ("compare", file_name, "--outcome", "y")
    expected = reference.compute_imv(Y[:200], Y[:200].mean(), FRAME["p"][:200])
    assert cli.rows(*command)[0]["imv"] == approx(expected)
    assert "Qualtrics question text" in cli(*command).err
    table = open_table(file_name, ReadOptions([ANY_HEADER], print))
    assert table.read_all_rows().frame.index[0] == description_count + 2
