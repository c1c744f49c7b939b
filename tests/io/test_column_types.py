"""Each column gets its intended type, or the command fails and names the option that resolves it."""

import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import reference
from pytest import approx
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import make_converged_logistic

N_ROWS = 300
ROW_INDICES = np.arange(N_ROWS)
X, Y = reference.make_feature_data(N_ROWS, 2)
RANKS = X[:, 0].argsort().argsort()
PROBABILITIES = 1 / (1 + np.exp(0.6 - X[:, 0]))
EXPECTED_IMV = reference.compute_imv(Y, Y.mean(), PROBABILITIES)
DATES = pd.Timestamp("2020-01-01") + pd.to_timedelta(RANKS // 2, "D")


def make_default_model():
    return make_pipeline(StandardScaler(), make_converged_logistic())


def compute_numeric_feature_imv(values, y=Y):
    """Return the default model's cross-validated IMV on one numeric feature, as an `approx`."""
    splits = StratifiedKFold(5, shuffle=True, random_state=0).split(X, y)
    features = np.array(values, float)[:, None]
    imv = reference.compute_subset_imv(make_default_model, features, y, splits, [0])
    return approx(imv, abs=1e-6)


class EvaluateCommand:
    """Runs `imvpy evaluate FILE --outcome y`."""

    def __init__(self, cli):
        self.cli = cli

    def get_imv(self, file_name, *options):
        return self.cli.rows("evaluate", file_name, "--outcome", "y", *options)[0]["imv"]

    def get_error(self, file_name, *options):
        return self.cli.error("evaluate", file_name, "--outcome", "y", *options)

    def get_stderr(self, file_name, *options):
        return self.cli("evaluate", file_name, "--outcome", "y", *options).err


@pytest.fixture
def evaluate(cli):
    return EvaluateCommand(cli)


@pytest.fixture(params=["dta", "sav"])
def write_labelled_file(request):
    """A function that writes the outcome `y` and `columns` to a Stata or SPSS file."""

    def write_file(value_labels, **columns):
        file_name = f"t.{request.param}"
        frame = pd.DataFrame({"y": Y} | columns)
        write_format = getattr(pyreadstat, f"write_{request.param}")
        write_format(frame, file_name, variable_value_labels=value_labels)
        return file_name

    return write_file


def write_csv(x, y=Y, **options):
    pd.DataFrame({"x": x, "y": y}).to_csv("t.csv", index=False, **options)
    return "t.csv"


def make_workbook():
    workbook = openpyxl.Workbook()
    workbook.active.append(("x", "y"))
    for row in zip((RANKS // 10).tolist(), Y.tolist(), strict=True):
        workbook.active.append(row)
    return workbook


def make_spark_vector(row):
    """Return Spark ML's struct for `row`: dense if it has no zeros, and otherwise sparse."""
    if row.all():
        return {"type": 1, "size": None, "indices": None, "values": row.tolist()}
    return {
        "type": 0,
        "size": 3,
        "indices": np.flatnonzero(row).tolist(),
        "values": row[row > 0].tolist(),
    }


# Dates and numbers


@pytest.mark.parametrize(
    "date_format",
    ["%Y-%m-%d", "%Y/%m/%d", "%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y", "%m/%d/%Y", "%d%b%Y", "%b %d, %Y"],
)
def test_date_column_is_read_as_numeric_feature(evaluate, date_format):
    file_name = write_csv(DATES.strftime(date_format))
    assert evaluate.get_imv(file_name) == compute_numeric_feature_imv(RANKS // 2)


@pytest.mark.parametrize("date_format", ["01/%m/%Y", "%d/%m/%y"])
def test_ambiguous_date_is_rejected(evaluate, date_format):
    assert "ambiguous" in evaluate.get_error(write_csv(DATES.strftime(date_format)))


@pytest.mark.parametrize("marker", ["?", ".a", "\\N", "-", "unknown"])
@pytest.mark.parametrize("x", [X[:, 0].round(3), RANKS // 20], ids=["float", "integer"])
def test_unknown_marker_in_numeric_column_requires_na_option(evaluate, marker, x):
    missing_mask = ROW_INDICES % 4 == 1
    expected = evaluate.get_imv(write_csv(np.where(missing_mask, np.nan, x)))
    file_name = write_csv(np.where(missing_mask, marker, x.astype(str)))

    error = evaluate.get_error(file_name)
    assert f"row 3, column 'x': {marker!r} is not a number" in error
    assert "--na" in error
    assert evaluate.get_imv(file_name, f"--na={marker}") == approx(expected)
    stderr = evaluate.get_stderr(file_name, f"--na={marker}", "--feature", "x")
    assert "Imputed missing values of 'x' (75 rows)" in stderr


def test_point_in_semicolon_file_is_ambiguous_without_decimal_mark(evaluate):
    income = 850 + 3 * (RANKS // 2)
    file_name = write_csv([f"{value:,}".replace(",", ".") for value in income], sep=";")
    assert "could be a decimal mark or a thousands separator" in evaluate.get_error(file_name)
    assert evaluate.get_imv(file_name, "--decimal", ",") == compute_numeric_feature_imv(income)

    frame = pd.read_csv(file_name, sep=";", dtype=str)
    for unambiguous_number, expected_values in {"0,5": income, "0.5": frame["x"]}.items():
        frame.assign(other=unambiguous_number).to_csv(file_name, sep=";", index=False)
        expected = compute_numeric_feature_imv(expected_values)
        assert evaluate.get_imv(file_name, "--feature", "x") == expected


@pytest.mark.parametrize("file_name", ["t.csv", "t.xlsx", "t.parquet"])
@pytest.mark.parametrize("other_column", [X[:, 1].round(2), RANKS % 2], ids=["float", "integer"])
def test_multi_select_codes_are_not_decimal_numbers(evaluate, file_name, other_column):
    codes = np.array(["1", "2,4", "3", "2,10", "2,1"])[RANKS // 60]
    expected = approx(evaluate.get_imv(write_csv(np.char.add("c", codes))), abs=1e-6)
    frame = pd.DataFrame({"x": codes, "z": other_column, "y": Y})
    frame.to_csv("t.csv", index=False)
    frame.to_excel("t.xlsx", index=False)
    frame.to_parquet("t.parquet")

    assert "--categorical x" in evaluate.get_error(file_name)
    assert evaluate.get_imv(file_name, "--feature", "x", "--decimal", ".") == expected
    assert evaluate.get_imv(file_name, "--feature", "x", "--categorical", "x") == expected
    assert evaluate.get_imv(file_name, "--feature", "z") == compute_numeric_feature_imv(
        other_column
    )


def test_multi_select_labels_keep_their_commas(cli):
    codes = np.resize(["1", "1,0", "2,4"], N_ROWS)
    pd.DataFrame({"y": Y, "p": PROBABILITIES, "g": codes}).to_csv("t.csv")
    rows = cli.rows("compare", "t.csv", "--outcome", "y", "--by", "g")
    assert {row["subgroup"] for row in rows} == {1, "1,0", "2,4"}


def test_decimal_comma_that_resembles_codes_needs_semicolons_or_option(evaluate):
    x = 1.5 + RANKS // 100
    expected = compute_numeric_feature_imv(x)
    assert evaluate.get_imv(write_csv(x, sep=";", decimal=",")) == expected
    file_name = write_csv(x, sep="\t", decimal=",")
    assert "--decimal" in evaluate.get_error(file_name)
    assert evaluate.get_imv(file_name, "--decimal", ",") == expected


@pytest.mark.parametrize(("file_mark", "option_mark"), [".,", ",."])
def test_number_with_other_decimal_mark_than_option_is_rejected(evaluate, file_mark, option_mark):
    file_name = write_csv(X[:, 0].round(2), sep=";", decimal=file_mark)
    assert "is not a number" in evaluate.get_error(file_name, "--decimal", option_mark)


@pytest.mark.parametrize("notation", ["({})", "{}-", "\u2013{}", "($ {})", "neg {}"])
def test_nonstandard_negative_numbers_are_rejected(evaluate, notation):
    cells = [notation.format(-x) if x < 0 else x for x in X[:, 0].round(2)]
    assert "is not a number" in evaluate.get_error(write_csv(cells))


def test_parenthesized_negatives_on_short_scale_are_rejected(evaluate):
    cells = np.array(["(2)", "(1)", "0", "1", "2"])[RANKS // 60]
    assert "is not a number" in evaluate.get_error(write_csv(cells))


def test_integer_codes_among_text_are_categories_with_a_message(evaluate):
    codes = [f"A/{code}" if code % 2 else code for code in RANKS // 5]
    assert "although it has 150 numbers" in evaluate.get_stderr(write_csv(codes))


def test_sorted_feature_is_not_excluded(evaluate):
    order = RANKS.argsort()
    file_name = write_csv(37 * RANKS[order], Y[order])
    assert evaluate.get_imv(file_name) == compute_numeric_feature_imv(RANKS[order], Y[order])


def test_categorical_and_ignore_options_override_inferred_types(evaluate):
    codes = RANKS // 50
    expected = evaluate.get_imv(write_csv([f"c{code}" for code in codes]))
    pd.DataFrame({"x": codes, "leak": Y, "y": Y}).to_csv("t.csv")
    assert evaluate.get_imv("t.csv", "--categorical", "x", "--ignore", "leak") == approx(expected)
    stderr = evaluate.get_stderr("t.csv", "--categorical", "x", "--feature", "x")
    assert "Read as categories: 'x'" in stderr


def test_imputation_count_excludes_dropped_rows(evaluate):
    y = pd.Series(Y).mask(ROW_INDICES < 5)
    x = np.where(ROW_INDICES < 8, np.nan, X[:, 0])
    pd.DataFrame({"y": y, "x": x, "z": X[:, 1]}).to_csv("t.csv", index=False)
    stderr = evaluate.get_stderr("t.csv", "--drop-missing")
    assert "Imputed missing values of 'x' (3 rows)" in stderr


def test_id_in_scientific_notation_joins_with_integer_id(cli):
    ids = 99_900 + ROW_INDICES
    ids_from_r = np.where(ids == 100_000, "1e+05", ids.astype(str))
    pd.DataFrame({"id": ids, "y": Y}).to_stata("a.dta", write_index=False)
    pd.DataFrame({"id": ids_from_r, "p": PROBABILITIES}).to_csv("b.csv")
    (row,) = cli.rows("compare", "a.dta", "b.csv", "--id", "id", "--outcome", "y")
    assert row["imv"] == approx(EXPECTED_IMV)


def test_class_columns_with_common_prefix_form_one_model(cli):
    baseline = (PROBABILITIES + 0.4) / 2
    columns = {
        "IP_Event": PROBABILITIES,
        "IP_Nonevent": 1 - PROBABILITIES,
        "XP_Event": baseline,
        "XP_Nonevent": 1 - baseline,
    }
    pd.DataFrame(columns).assign(y=np.where(Y, "Event", "Nonevent")).to_csv("t.csv")
    (row,) = cli.rows("compare", "t.csv", "--outcome", "y", "--baseline", "XP")
    assert row["model"] == "IP"
    assert row["imv"] == approx(reference.compute_imv(Y, baseline, PROBABILITIES))


# Spreadsheets and archives


def test_merged_range_repeats_its_first_value(evaluate):
    workbook = make_workbook()
    workbook.active.merge_cells("A2:A41")
    workbook.save("t.xlsx")
    expected_values = np.where(ROW_INDICES < 40, RANKS[0], RANKS) // 10
    assert evaluate.get_imv("t.xlsx") == compute_numeric_feature_imv(expected_values)


@pytest.mark.parametrize(
    ("cell", "message"), [("=1+1", "no saved value"), ("#DIV/0!", "'#DIV/0!' is")]
)
@pytest.mark.parametrize("last_row", [5, N_ROWS + 1])
def test_unevaluated_formula_or_error_cell_is_rejected(evaluate, cell, message, last_row):
    workbook = make_workbook()
    for row_number in range(5, last_row + 1):
        workbook.active.cell(row_number, 1, cell)
    workbook.save("t.xlsx")
    error = evaluate.get_error("t.xlsx")
    assert "row 5, column 'x'" in error
    assert message in error


def test_zip_archive_must_contain_exactly_one_table(evaluate):
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.write(write_csv(X[:, 0]), "data/t.csv")
        archive.writestr("README.txt", "About")
        archive.writestr("__MACOSX/._t.csv", "")
    assert evaluate.get_imv("t.zip") == compute_numeric_feature_imv(X[:, 0])
    with zipfile.ZipFile("t.zip", "a") as archive:
        archive.writestr("other.csv", "")
    assert "not one table" in evaluate.get_error("t.zip")


# Parquet


def test_stored_index_and_nested_columns_are_not_features(evaluate):
    nested_columns = {"l": [[1]] * N_ROWS, "s": [{"a": 1}] * N_ROWS, "b": b"\xff"}
    frame = pd.DataFrame({"x": X[:, 0], "y": Y} | nested_columns)
    for index_name in ("__null_dask_index__", "position"):
        frame.set_index(Y * 1000.5 + ROW_INDICES).rename_axis(index_name).to_parquet("t.parquet")
        assert evaluate.get_imv("t.parquet") == compute_numeric_feature_imv(X[:, 0])
    assert "unsupported types: 'l', 's', 'b'" in evaluate.get_stderr("t.parquet")
    for option in ("--feature", "--by", "--formula"):
        assert "column 'l': its cells are lists" in evaluate.get_error("t.parquet", option, "l")


def write_partitions(frame_by_directory):
    for directory, frame in frame_by_directory.items():
        Path(directory).mkdir(parents=True)
        frame.to_parquet(f"{directory}/q.parquet")


def test_only_directories_below_input_path_are_partitions(cli):
    frame = pd.DataFrame({"y": Y, "p": PROBABILITIES})
    write_partitions(
        {"runs/site=all": frame.assign(site=Y[::-1]), "k/site=7": frame, "k/site=007": frame}
    )
    expected_sites_by_path = {"runs/site=all/q.parquet": [0, 1], "runs": [0, 1], "k": [7, "007"]}
    for path, expected_sites in expected_sites_by_path.items():
        rows = cli.rows("compare", path, "--outcome", "y", "--by", "site")
        assert [row["subgroup"] for row in rows] == expected_sites


def test_partition_values_are_percent_decoded_and_may_be_null(cli):
    frame = pd.DataFrame({"y": Y, "p": PROBABILITIES})
    write_partitions({"k/site=__HIVE_DEFAULT_PARTITION__": frame, "k/site=a%2Fb": frame})
    (row,) = cli.rows("compare", "k", "--outcome", "y", "--by", "site", "--drop-missing")
    assert (row["subgroup"], row["n"]) == ("a/b", N_ROWS)


def test_fragments_with_different_category_orders_are_rejected(cli):
    codes, _, probabilities = reference.make_multiclass_data(90, 3)
    Path("parts").mkdir()
    for order in ("abc", "bac"):
        y = pd.Categorical(np.array(list("abc"))[codes], list(order), ordered=True)
        frame = pd.DataFrame(probabilities, columns=list("abc")).assign(y=y)
        frame.to_parquet(f"parts/{order}.parquet")
    error = cli.error("compare", "parts", "--outcome", "y", "--contrast", "threshold")
    assert "differ between parts" in error


@pytest.mark.parametrize("make_vector", [make_spark_vector, np.ndarray.tolist])
def test_vector_column_is_read_as_class_probabilities(cli, make_vector):
    y, _, probabilities = reference.make_multiclass_data(N_ROWS, 3)
    probabilities[7] = np.eye(3)[y[7]]
    columns = {
        "rawPrediction": [make_vector(9 * row) for row in probabilities],
        "probability": [make_vector(row) for row in probabilities],
        "y": y * 1.0,
        "word": np.array(list("cab"))[y],
    }
    pq.write_table(pa.table(columns), "t.parquet")
    expected = [
        ("probability", approx(reference.compute_imv(outcome, outcome.mean(), predicted)))
        for _, outcome, predicted in reference.iter_contrasts(y, probabilities, "one_vs_rest")
    ]
    for options in (["y"], ["y", "--model", "probability"], ["word", "--classes", "c,a,b"]):
        rows = cli.rows("compare", "t.parquet", "--outcome", *options)
        assert [(row["model"], row["imv"]) for row in rows] == expected
    assert "--classes" in cli.error("compare", "t.parquet", "--outcome", "word")


# Value labels


def test_codes_with_same_label_remain_distinct(cli, write_labelled_file):
    value_labels = {"g": {1: "yes", 8: "missing", 9: "missing"}}
    file_name = write_labelled_file(value_labels, g=np.resize([1, 8, 9], N_ROWS), p=PROBABILITIES)
    rows = cli.rows("compare", file_name, "--outcome", "y", "--by", "g")
    assert [row["subgroup"] for row in rows] == ["yes", "missing (8)", "missing (9)"]


@pytest.mark.parametrize("labels", [{0: "Left", 10: "Right"}, {0: "None"}])
def test_partially_labelled_scale_is_numeric(evaluate, write_labelled_file, labels):
    file_name = write_labelled_file({"x": labels}, x=RANKS // 28)
    assert evaluate.get_imv(file_name) == compute_numeric_feature_imv(RANKS // 28)


@pytest.mark.parametrize("term", ["I(x == 4)", "I(x > 3)", "I(x == 'old')", "I(x**2 > 10)"])
def test_formula_compares_labelled_column_by_code_or_label(evaluate, write_labelled_file, term):
    codes = 1 + RANKS // 75
    value_labels = {"x": {1: "young", 2: "b", 3: "c", 4: "old"}}
    file_name = write_labelled_file(value_labels, x=codes, old=(codes == 4).astype(int))

    indicator_imv = evaluate.get_imv(file_name, "--formula", "old")
    assert evaluate.get_imv(file_name, "--formula", term) == approx(indicator_imv)
    categorical_imv = evaluate.get_imv(write_csv(codes), "--formula", "C(x)")
    assert evaluate.get_imv(file_name, "--formula", "x") == approx(categorical_imv)


def test_event_of_labelled_outcome_is_code_1_unless_labels_conflict(cli, write_labelled_file):
    file_name = write_labelled_file({"y": {1: "dead"}}, p=PROBABILITIES)
    assert cli.rows("compare", file_name, "--outcome", "y")[0]["imv"] == approx(EXPECTED_IMV)

    file_name = write_labelled_file({"y": {0: "Yes", 1: "No"}}, p=PROBABILITIES)
    command = ("compare", file_name, "--outcome", "y")
    assert "--positive" in cli.error(*command)
    for positive in ("1", "No"):
        assert cli.rows(*command, "--positive", positive)[0]["imv"] == approx(EXPECTED_IMV)


@pytest.mark.parametrize("code", [99, -1])
def test_outlying_feature_code_requires_na_or_type_option(evaluate, write_labelled_file, code):
    years = np.where(ROW_INDICES % 9, RANKS // 15, code)
    file_name = write_labelled_file({"x": {code: "Don't know"}}, x=years)
    error = evaluate.get_error(file_name)
    assert f"--na x={code}. Otherwise add --numeric x or --categorical x" in error
    assert evaluate.get_imv(file_name, "--numeric", "x") == compute_numeric_feature_imv(years)
    expected = evaluate.get_imv(write_csv(np.where(years == code, np.nan, years)))
    assert evaluate.get_imv(file_name, "--na", f"x={code}") == approx(expected)


def test_outlying_outcome_code_requires_na_or_categorical(cli, evaluate, write_labelled_file):
    y = np.where(ROW_INDICES % 9, 1 + RANKS // 60, 9)
    labels = {code: f"level {code}" for code in range(1, 6)} | {9: "Refused"}
    file_name = write_labelled_file({"y": labels}, x=X[:, 1], y=y)
    assert "'Refused', is outside the scale" in evaluate.get_error(file_name)
    command = ("evaluate", file_name, "--outcome", "y")
    assert len(cli.rows(*command, "--na", "Refused", "--drop-missing")) == 5
    assert len(cli.rows(*command, "--categorical", "y")) == 6


def test_sas_catalog_supplies_value_labels(cli, monkeypatch):
    """No free program writes a catalog, so this mocks the output that pyreadstat documents."""
    metadata = SimpleNamespace(
        variable_value_labels={},
        original_variable_types={"y": None, "p": "BEST12", "g": "SEX"},
        variable_to_label={"g": "SEX"},
        column_names=list("ypg"),
        readstat_variable_types=dict.fromkeys("ypg", "double"),
    )
    catalog = SimpleNamespace(value_labels={"SEX": {1.0: "male", 2.0: "female"}})
    frame = pd.DataFrame({"y": Y, "p": PROBABILITIES, "g": np.resize([1.0, 2.0], N_ROWS)})
    monkeypatch.setattr(pyreadstat, "read_sas7bdat", lambda *_, **__: (frame, metadata))
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda *_: (None, catalog))
    for file_name in ("t.sas7bdat", "formats.sas7bcat"):
        Path(file_name).touch()
    rows = cli.rows("compare", "t.sas7bdat", "--outcome", "y", "--by", "g")
    assert [row["subgroup"] for row in rows] == ["male", "female"]


def test_threshold_contrast_logs_class_order_from_codes(evaluate, write_labelled_file):
    value_labels = {"y": {1: "low", 2: "mid", 3: "high"}}
    file_name = write_labelled_file(value_labels, x=X[:, 1], y=1 + ROW_INDICES % 3)
    stderr = evaluate.get_stderr(file_name, "--contrast", "threshold")
    assert "by their codes: 'low', 'mid', 'high'" in stderr
