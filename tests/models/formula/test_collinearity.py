"""Nearly collinear terms give the fit of a well-conditioned basis with the same span."""

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from sklearn.model_selection import KFold
from support import make_unpenalized_logistic

from imvpy import InputError, attribute, cross_compare
from imvpy._models.matrix.standardization import standardize_columns

N_ROWS = 900
RNG = np.random.default_rng(0)
# Multiples of 1/64 are exact after adding an offset.
X, Z = np.round(64 * RNG.normal(size=(2, N_ROWS))) / 64
T = RNG.integers(-5, 6, N_ROWS) / 5
G = RNG.integers(5, size=N_ROWS)
Y = (4 * T**4 - 4 * T**2 + 0.4 * (G - 2) * X + RNG.logistic(size=N_ROWS) > 0).astype(int)
YEAR = 2015 + np.round(5 * T)
FRAME = pd.DataFrame(
    {"year": YEAR, "x": X + 1e9, "z": Z + 1e9, "g": G.astype(str), "site": np.arange(N_ROWS) % 30}
).assign(y=Y, **{f"year{power}": YEAR**power for power in range(2, 7)})
ONE_HOT = np.eye(5)[G]
FOLDS = list(KFold(3).split(X))
QUARTIC = "year + I(year**2) + I(year**3) + I(year**4)"


def make_powers(values, degree):
    return [values**power for power in range(1, degree + 1)]


def predict_with_sklearn(columns):
    design = np.column_stack(columns)
    return reference.predict_out_of_fold(make_unpenalized_logistic, design, Y, FOLDS)[2]


EQUIVALENT_COLUMNS = {
    QUARTIC: make_powers(T, 4),
    f"{QUARTIC} + I(year**5) + I(year**6)": make_powers(T, 6),
    "year + year2 + year3 + year4": make_powers(T, 4),
    "poly(year, 4, raw=True)": make_powers(T, 4),
    "x + I(x * x / 100)": make_powers(X, 2),
    "I(x - 1) + I((x - 1)**2)": make_powers(X, 2),
    "x * z": [X, Z, X * Z],
    "x + z + I(x * z)": [X, Z, X * Z],
    "g * x": [ONE_HOT, ONE_HOT * X[:, None]],
    "0 + g + g:x": [ONE_HOT, ONE_HOT * X[:, None]],
    "0 + g + x": [ONE_HOT, X],
    "g * (x + I(x**2))": [ONE_HOT, ONE_HOT * X[:, None], ONE_HOT * X[:, None] ** 2],
    "g * (year + year2 + year3)": [ONE_HOT * T[:, None] ** power for power in range(4)],
    # These lack a lower-order term, so centring would give another model.
    "I(year**2)": [(YEAR**2 - 2015**2) / 2e4],
    "year + I(year**3)": [T, 3 * 2015 * T**2 / 6000 + 5 * T**3 / 6000],
    "year + year:I(z - 1e9)": [T, YEAR * Z / 2015],
}


@pytest.mark.parametrize("formula", EQUIVALENT_COLUMNS)
def test_fit_matches_well_conditioned_basis(formula):
    result = cross_compare({"m": formula}, FRAME, "y", cv=FOLDS)
    expected = predict_with_sklearn(EQUIVALENT_COLUMNS[formula])
    assert result.predictions["m"].to_numpy() == approx(expected, abs=1e-5)
    assert "separation" not in " ".join(result.notes)
    assert "collinear" not in " ".join(result.notes)


def test_attribute_fits_each_subset_of_raw_powers():
    def compute_subset_imv(subset):
        if not subset:
            return 0
        powers = [[int(year) ** (index + 1) for index in subset] for year in YEAR]
        columns = np.array(powers, object)
        for order in range(len(subset)):
            # Gaussian elimination in integers: each column vanishes at one more year.
            pivot_row = np.flatnonzero(2013 + order == YEAR)[0]
            if order == 0:
                columns = columns - columns[pivot_row]
                continue
            pivot = columns[:, [order - 1]]
            later = columns[:, order:]
            columns[:, order:] = later * pivot[pivot_row] - pivot * later[pivot_row]
        design = (columns / np.abs(columns).max(axis=0)).astype(float)
        all_columns = list(range(len(subset)))
        return reference.compute_subset_imv(
            make_unpenalized_logistic, design, Y, FOLDS, all_columns
        )

    actual = attribute(QUARTIC, FRAME, "y", cv=FOLDS).table.set_index("feature")["imv"]
    terms = ["year", "I(year ** 2)", "I(year ** 3)", "I(year ** 4)"]
    expected = reference.compute_shapley(compute_subset_imv, 4)
    assert actual[terms].tolist() == approx(expected, abs=1e-5)


@pytest.mark.parametrize("features", [None, {"all": ["g", "x", "g:x"]}])
def test_attribute_total_with_large_offset_matches_centred_fit(features):
    design = np.column_stack(EQUIVALENT_COLUMNS["g * x"])
    expected = reference.compute_subset_imv(make_unpenalized_logistic, design, Y, FOLDS, range(10))
    actual = attribute("g * x", FRAME, "y", cv=FOLDS, features=features)
    assert actual.total == approx(expected, abs=1e-5)


def test_terms_lost_in_rounding_raise_and_the_advice_gives_the_centred_fit():
    with pytest.raises(InputError, match=r"collinear.*write center\(x\) in place of x"):
        attribute("x + I(x**2)", FRAME, "y")
    design = np.column_stack(make_powers(X, 2))
    expected = reference.compute_subset_imv(make_unpenalized_logistic, design, Y, FOLDS, [0, 1])
    actual = attribute("center(x) + I(center(x)**2)", FRAME, "y", cv=FOLDS)
    assert actual.total == approx(expected, abs=1e-6)


def test_collinearity_is_detected_in_a_long_balanced_panel():
    year = np.tile(np.arange(2010, 2021), 1000)
    powers = pd.DataFrame({f"year{power}": year**power for power in range(1, 5)})
    y = np.random.default_rng(0).logistic(size=len(year)) < np.cos(year - 2015)
    models = {"raw": "year1 + year2 + year3 + year4", "orthogonal": "poly(year1, 4)"}
    predictions = cross_compare(models, powers, y).predictions
    assert predictions["raw"].tolist() == approx(predictions["orthogonal"].tolist(), abs=1e-5)


def test_precomputed_power_lost_in_rounding_is_noted():
    result = cross_compare({"m": "year + year2 + year3 + year4 + year5"}, FRAME, "y")
    assert "'year5' is collinear with earlier terms" in " ".join(result.notes)


def test_imputed_powers_match_those_of_the_centred_variable():
    frame = FRAME.assign(year=FRAME["year"].mask(FRAME.index % 9 == 0))
    actual, expected = [
        cross_compare({"m": QUARTIC}, table, "y", missing="impute").predictions["m"].to_numpy()
        for table in (frame, frame.assign(year=frame["year"] - 2015))
    ]
    assert actual == approx(expected, abs=1e-6)


def test_mixed_model_keeps_every_power():
    models = {
        "orthogonal": "poly(year, 4) + (1 | site)",
        "raw": f"{QUARTIC} + (1 | site)",
        "precomputed": "year + year2 + year3 + year4 + (1 | site)",
    }
    predictions = cross_compare(models, FRAME, "y", cv=FOLDS).predictions
    for name in ("raw", "precomputed"):
        assert predictions[name].tolist() == approx(predictions["orthogonal"].tolist(), abs=1e-3)


def test_large_offset_is_not_constant_in_a_large_sample():
    column = 1e11 + np.resize([-1.0, 1.0], (100_000, 1))
    assert standardize_columns(column).scale == approx([1])
