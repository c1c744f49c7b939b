"""`AblationIMV`: the directional IMV matrix, its average and the alignment checks."""

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx

from imvpy import AblationIMV, InputError

Y, BASELINE, ENHANCED = reference.make_binary_data(200)


@pytest.fixture
def variant_tables():
    return {
        "baseline": pd.DataFrame({"True Label": Y, "Positive Probability": BASELINE}),
        "enhanced": pd.DataFrame({"True Label": Y, "Positive Probability": ENHANCED}),
    }


@pytest.fixture
def matrix(variant_tables):
    return AblationIMV.calculate_imv_matrix(variant_tables)


def test_matrix_holds_imv_of_row_variant_over_column_variant(matrix):
    expected = [
        [0, reference.compute_imv(Y, ENHANCED, BASELINE)],
        [reference.compute_imv(Y, BASELINE, ENHANCED), 0],
    ]
    assert matrix.to_numpy() == approx(np.array(expected))


def test_average_is_elementwise_mean(matrix):
    actual = AblationIMV.average_imv_matrices([matrix, 3 * matrix])
    pd.testing.assert_frame_equal(actual, 2 * matrix)


def test_average_propagates_nan(matrix):
    assert AblationIMV.average_imv_matrices([matrix, matrix * np.nan]).isna().all(axis=None)


def test_average_of_misaligned_matrices_raises_input_error(matrix):
    with pytest.raises(InputError, match="not aligned"):
        AblationIMV.average_imv_matrices([matrix, matrix.iloc[::-1]])


@pytest.mark.parametrize(
    ("modify_table", "message"),
    [
        (lambda table: table[:-1], "length"),
        (lambda table: table[::-1], "index"),
        (lambda table: table[::-1].reset_index(drop=True), "outcome differs"),
        (lambda table: table.rename(columns=str.lower), "Did you mean 'true label'"),
    ],
)
def test_misaligned_variant_table_raises_input_error(variant_tables, modify_table, message):
    variant_tables["enhanced"] = modify_table(variant_tables["enhanced"])
    with pytest.raises(InputError, match=message):
        AblationIMV.calculate_imv_matrix(variant_tables)
