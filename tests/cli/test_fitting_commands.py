"""``imvpy evaluate`` and ``imvpy attribute``: feature selection, preprocessing and formulas."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support import PENGUINS, make_converged_logistic

X, Y = reference.make_feature_data(300, 3)
FRAME = pd.DataFrame(
    {
        "age": np.where(np.arange(300) % 7, X[:, 0], np.nan),
        "ward": np.where(X[:, 1] > 0, "east", "west"),
        "dose": X[:, 2],
        "y": Y,
    }
)
SPLITS = list(StratifiedKFold(4, shuffle=True, random_state=3).split(X, Y))
ARGUMENTS = ("raw.csv", "--outcome", "y", "--folds", 4, "--seed", 3)


def compute_reference_imv(columns):
    """Score the documented default model, as a scikit-learn pipeline, on the column indices `columns`."""
    columns = sorted(columns)
    preprocessors = {
        0: make_pipeline(
            SimpleImputer(add_indicator=True),
            make_column_transformer((StandardScaler(), [0]), remainder="passthrough"),
        ),
        1: OneHotEncoder(),
        2: StandardScaler(),
    }

    def make_model():
        transformers = [(preprocessors[column], [i]) for i, column in enumerate(columns)]
        return make_pipeline(make_column_transformer(*transformers), make_converged_logistic())

    return reference.compute_subset_imv(make_model, FRAME.to_numpy(), Y, SPLITS, columns)


def test_features_are_preprocessed_within_each_fold(cli):
    FRAME.assign(patient_id=np.arange(300)[::-1], name=[f"p{i}" for i in range(300)]).to_csv(
        "raw.csv"
    )
    assert cli.rows("evaluate", *ARGUMENTS)[0]["imv"] == approx(
        compute_reference_imv([0, 1, 2]), abs=1e-6
    )
    assert "'patient_id', 'name'" in cli("evaluate", *ARGUMENTS).err.partition("Left out")[2]
    selected_rows = cli.rows("evaluate", *ARGUMENTS, "--feature", "ward,dose")
    assert selected_rows[0]["imv"] == approx(compute_reference_imv([1, 2]), abs=1e-6)


@pytest.mark.parametrize("separator", " \u00a0'")
def test_values_with_thousands_separators_are_numeric(cli, separator):
    dose = [f"{5e4 + 1e4 * x:,.5f}".replace(",", separator) for x in X[:, 2]]
    FRAME.assign(dose=dose).to_csv("raw.csv")
    assert cli.rows("evaluate", *ARGUMENTS)[0]["imv"] == approx(
        compute_reference_imv([0, 1, 2]), abs=1e-6
    )


def test_codes_with_leading_digits_are_categorical(cli):
    FRAME.assign(ward=np.resize([f"{i}{c}" for i in range(7) for c in "AB"], 300)).to_csv("raw.csv")
    assert "Read as categories: 'ward'." in cli("evaluate", *ARGUMENTS).err


def test_attribute_matches_reference_shapley_values_with_cache(cli):
    FRAME.to_csv("raw.csv")
    for _ in range(2):
        rows = cli.rows("attribute", *ARGUMENTS, "--cache", "cache")
        expected = dict(
            zip(FRAME, reference.compute_shapley(compute_reference_imv, 3), strict=False)
        )
        assert {row["feature"]: row["imv"] for row in rows} == approx(expected, abs=1e-6)
    assert list(Path("cache").rglob("*.fit"))


def test_previous_baseline_compares_formulas_in_order(cli):
    FRAME.to_csv("raw.csv")
    formulas = ["--formula", "dose", "--formula", "full = y ~ dose + Ward"]
    first, second = cli.rows("evaluate", *ARGUMENTS, *formulas, "--baseline", "previous")
    design = np.column_stack([X[:, 2], X[:, 1] > 0])
    make_model = partial(make_converged_logistic, C=1e12)
    rows, _, dose_predictions = reference.predict_out_of_fold(make_model, design[:, :1], Y, SPLITS)
    _, _, full_predictions = reference.predict_out_of_fold(make_model, design, Y, SPLITS)
    assert first["baseline"] == "prevalence"
    assert second["model"] == "full"
    assert second["baseline"] == "dose"
    expected = reference.compute_imv(Y[rows], dose_predictions, full_predictions)
    assert second["imv"] == approx(expected, abs=1e-6)


def test_builtin_models_fit_real_data_with_text_and_missing_values(cli):
    models = ["--model", "logistic", "--model", "boosting", "--model", "forest"]
    rows = pd.DataFrame(
        cli.rows("evaluate", PENGUINS, "--outcome", "species", "--folds", 3, *models)
    )
    prevalence = pd.read_csv(PENGUINS)["species"].value_counts(normalize=True)
    # The species are almost separable, so each model's IMV is close to the maximum.
    max_imv = 1 / (1 - prevalence[rows["contrast"]].to_numpy()) - 1
    assert len(rows) == 9
    assert (rows["imv"] / max_imv).between(0.8, 1.01).all()


def test_na_option_accepts_a_code_or_its_value_label(cli):
    coded = FRAME.assign(age=FRAME["age"].fillna(99))
    coded.to_stata("raw.dta", value_labels={"age": {99: "Refused"}}, write_index=False)
    assert "--na age=99" in cli.error("evaluate", "raw.dta", *ARGUMENTS[1:])
    for name in ("99", "Refused", "age=99"):
        rows = cli.rows("evaluate", "raw.dta", *ARGUMENTS[1:], "--na", name)
        assert rows[0]["imv"] == approx(compute_reference_imv([0, 1, 2]), abs=1e-6)


def test_repeated_ids_require_group_option(cli):
    FRAME.assign(person_id=np.arange(300) // 3).to_csv("raw.csv")
    assert "--group person_id" in cli.error("evaluate", *ARGUMENTS)
    assert "Groups: 100" in cli("evaluate", *ARGUMENTS, "--group", "person_id").out
    assert "duplicate ids" in cli.error("evaluate", *ARGUMENTS, "--id", "person_id")


def test_column_names_and_cells_are_not_executed_as_code(cli):
    code = "__import__('os').mkdir('ran')"
    FRAME.rename(columns={"dose": code}).replace("east", code).to_csv("raw.csv")
    assert code in [row["feature"] for row in cli.rows("attribute", *ARGUMENTS)]
    assert cli.rows("evaluate", *ARGUMENTS, "--formula", f"`{code}` + ward")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("replaced_columns", "options", "message"),
    [
        ({}, ["--feature", "does"], "Did you mean 'dose'"),
        ({}, ["--formula", "does + ward"], "Did you mean 'dose'"),
        ({}, ["--feature", "y"], "outcome"),
        ({}, ["--formula", "dose", "--formula", "dose"], "'dose'"),
        ({"dose": [*X[:-1, 2], "high"]}, [], "row 301, column 'dose': 'high' is not a number"),
        ({"dose": [f"{i} mg" for i in range(50)] * 6}, [], "row 2, column 'dose': '0 mg' is not"),
        ({"dose": [*range(5, 30), *["<5"] * 25] * 6}, [], "row 27, column 'dose': '<5' is not"),
        ({"y": [*Y[:-1], 104]}, [], "row 301, column 'y': the class 104 occurs only once"),
    ],
)
def test_invalid_input_gives_specific_error(cli, replaced_columns, options, message):
    FRAME.assign(**replaced_columns).to_csv("raw.csv")
    assert message in cli.error("evaluate", *ARGUMENTS, *options)
