"""A table's results do not depend on its file format, row order or chunk size."""

import zipfile

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import reference
from pytest import approx
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support import make_converged_logistic, run_r

N_ROWS = 2100
EDGE_CASE_LABELS = [
    "NA",
    "None",
    "a,b",
    "a;b",
    'say "hi"',
    "5'10\"",
    "Zürich",
    "two words",
    "x\ny",
    "Average",
    "007",
    "#1",
    "a|b",
]
LEVEL_LABELS = {1: "low", 2: "mid", 3: "high"}

R_EXPORT_SCRIPT = """
d <- as.data.frame(haven::read_dta("t.dta"))
saveRDS(haven::read_dta("t.dta"), "haven.rds")
d <- as.data.frame(haven::zap_formats(haven::as_factor(d))); d$day <- as.Date(d$day)
saveRDS(d, "r.rds"); write.csv(d, "r.csv"); write.csv2(d, "r2.csv"); write.table(d, "r.txt")
d$level <- as.character(d$level)
suppressWarnings(haven::write_sas(d, "r.sas7bdat"))
"""
R_FILES = ["haven.rds", "r.rds", "r.csv", "r2.csv", "r.txt", "r.sas7bdat"]
PYTHON_FILES = [
    "t.csv",
    "t.tsv.gz",
    "european.csv",
    "t.zip",
    "t.xlsx",
    "t.parquet",
    "t.feather",
    "t.jsonl",
    "t.dta",
    "t.sav",
    "t.xpt",
]


def make_table(seed):
    rng = np.random.default_rng(seed)
    dose = rng.normal(size=N_ROWS).round(4)
    days = rng.integers(900, size=N_ROWS)
    labels = [*rng.choice(EDGE_CASE_LABELS, 4, replace=False), "plain"]
    words = rng.choice(labels, N_ROWS).astype(object)
    probabilities = (1 / (1 + np.exp(1 - dose - days / 900))).round(5)
    return pd.DataFrame(
        {
            "y": (rng.random(N_ROWS) < probabilities).astype(int),
            "p": np.where(rng.random(N_ROWS) < 0.02, np.nan, probabilities),
            "dose": np.where(rng.random(N_ROWS) < 0.1, np.nan, 30 * dose).round(3),
            "day": pd.Timestamp("2019-06-01") + pd.to_timedelta(days, "D"),
            "word": words,
            "level": rng.integers(1, 4, N_ROWS),
        }
    )


def write_all_formats(table):
    """Write `table` in every format, and return the file names."""
    value_labels = {"level": LEVEL_LABELS}
    with_labels = table.assign(level=table["level"].map(LEVEL_LABELS))
    with_dates = with_labels.assign(day=table["day"].dt.date)
    with_labels.to_csv("t.csv")
    with_labels.to_csv("t.tsv.gz", sep="\t", index=False, na_rep="NA")
    with_labels.to_csv(
        "european.csv", sep=";", decimal=",", date_format="%d.%m.%Y", encoding="cp1252"
    )
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.write("t.csv")
    with_labels.to_excel("t.xlsx")
    with_dates.to_parquet("t.parquet")
    with_labels.to_feather("t.feather")
    with_labels.to_json("t.jsonl", orient="records", lines=True, date_format="iso")
    table.to_stata("t.dta", value_labels=value_labels, version=118, write_index=False)
    pyreadstat.write_sav(
        table.assign(day=with_dates["day"]), "t.sav", variable_value_labels=value_labels
    )
    pyreadstat.write_xport(with_dates, "t.xpt")
    run_r(R_EXPORT_SCRIPT, "haven")
    return PYTHON_FILES + R_FILES


def make_reference_model():
    """Build the default model in scikit-learn, for two numeric and two categorical columns."""
    numeric_transformer = make_pipeline(
        SimpleImputer(add_indicator=True),
        make_column_transformer((StandardScaler(), [0, 1]), remainder="passthrough"),
    )
    return make_pipeline(
        make_column_transformer((numeric_transformer, [0, 1]), (OneHotEncoder(), [2, 3])),
        make_converged_logistic(),
    )


def compute_reference_cross_validated_imv(table):
    days = (table["day"] - table["day"].min()).dt.days
    X = table[["dose", "day", "word", "level"]].assign(day=days)
    y = table["y"].to_numpy()
    splits = StratifiedKFold(5, shuffle=True, random_state=0).split(X, y)
    return reference.compute_subset_imv(make_reference_model, X.to_numpy(), y, splits, range(4))


@pytest.mark.parametrize("seed", range(4))
def test_results_match_reference_in_every_format_and_chunk_size(cli, seed, monkeypatch):
    table = make_table(seed)
    if seed % 2:
        # After sorting, each chunk has only some of the labels.
        table = table.sort_values(["word", "y"], ignore_index=True)
    expected_subgroup_imvs = {
        word: reference.compute_imv(subgroup["y"], subgroup["y"].mean(), subgroup["p"])
        for word, subgroup in table.dropna(subset="p").groupby("word")
    }
    expected_cross_validated_imv = compute_reference_cross_validated_imv(table)

    for file_name in write_all_formats(table):
        chunk_cell_counts = [1]
        if "csv" in file_name or "parquet" in file_name:
            chunk_cell_counts += [12_000, 1 << 20]
        for cell_count in chunk_cell_counts:
            monkeypatch.setattr("imvpy._io.csv._CELLS_PER_CHUNK", cell_count)
            monkeypatch.setattr("imvpy._io.arrow._PARQUET_BATCH_ROWS", cell_count // 8)
            rows = cli.rows(
                "compare", file_name, "--outcome", "y", "--by", "word", "--drop-missing"
            )
            subgroup_imvs = {row["subgroup"]: row["imv"] for row in rows}
            assert subgroup_imvs == approx(expected_subgroup_imvs), file_name
        (row,) = cli.rows("evaluate", file_name, "--outcome", "y", "--ignore", "p")
        assert row["imv"] == approx(expected_cross_validated_imv, abs=1e-6), file_name


def test_unquoted_na_from_r_is_missing_in_string_column(cli):
    run_r('d <- data.frame(y = 0:1, p = 1:60 / 61, g = c("NA", "EU", NA)); write.csv(d, "r.csv")')
    rows = cli.rows("compare", "r.csv", "--outcome", "y", "--by", "g", "--drop-missing")
    assert {row["subgroup"]: row["n"] for row in rows} == {"EU": 20, "NA": 20}
