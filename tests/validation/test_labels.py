"""Combining several factors into one integer code, and labels whose type varies by batch."""

import numpy as np
import pandas as pd
import pytest
import reference
from support import assert_same_comparison

from imvpy import Accumulator, InputError, compare
from imvpy._validation.labels import combine_codes


# The product of 30 factors' level counts overflows int64.
@pytest.mark.parametrize("n_factors", [1, 3, 30])
@pytest.mark.parametrize("sort", [False, True])
def test_combine_codes_matches_pandas_group_numbers(n_factors, sort):
    rng = np.random.default_rng(0)
    distinct_rows = rng.integers(-1, 9, (40, n_factors), dtype=np.int8)
    codes = distinct_rows[rng.integers(40, size=200)]
    expected = pd.DataFrame(codes).groupby(list(range(n_factors)), sort=sort).ngroup()
    assert combine_codes(list(codes.T), sort=sort).tolist() == expected.tolist()


ROWS = np.arange(400)
FEATURES, Y = reference.make_feature_data(len(ROWS), 1)
PROBABILITIES = 0.5 + 0.2 * np.tanh(FEATURES[:, 0])
CODES = ROWS % 40
DAYS = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(CODES, "D"))
UTC_DAYS = DAYS.dt.tz_localize("UTC")
EQUIVALENT_LABELS = {
    "date, datetime64": (DAYS.dt.date, DAYS),
    "datetime64, date": (DAYS.to_numpy("datetime64[D]"), DAYS.dt.date),
    "date, datetime": (DAYS.dt.date, DAYS.astype(object)),
    "arrow, datetime64": (DAYS.dt.date.astype("date32[pyarrow]"), DAYS),
    "categorical, datetime64": (DAYS.dt.date.astype("category"), DAYS),
    "units": (DAYS.astype("datetime64[s]"), DAYS.astype("datetime64[ns]")),
    "zones": (UTC_DAYS, UTC_DAYS.dt.tz_convert("Asia/Tokyo")),
    "int64, uint64": (CODES + 10**17, (CODES + 10**17).astype(np.uint64)),
}


def accumulate_halves(argument, first_labels, second_labels):
    accumulator = Accumulator()
    for labels, rows in ((first_labels, slice(200)), (second_labels, slice(200, None))):
        accumulator.update(Y[rows], {"m": PROBABILITIES[rows]}, **{argument: labels[rows]})
    return accumulator.result()


@pytest.mark.parametrize("argument", ["groups", "strata", "folds", "by"])
@pytest.mark.parametrize("types", EQUIVALENT_LABELS)
def test_equal_labels_of_different_types_are_merged_across_batches(types, argument):
    actual = accumulate_halves(argument, *EQUIVALENT_LABELS[types]).table
    expected = compare(Y, {"m": PROBABILITIES}, **{argument: CODES}).table
    columns = ["imv", "ci_low", "ci_high", "n"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns], atol=1e-6)


@pytest.mark.parametrize("argument", ["groups", "by"])
def test_column_that_mixes_date_types_has_one_label_a_day(argument):
    labels = pd.concat([DAYS.dt.date[:200], DAYS[200:]])
    actual = compare(Y, {"m": PROBABILITIES}, **{argument: labels})
    assert_same_comparison(actual, compare(Y, {"m": PROBABILITIES}, **{argument: DAYS}))


@pytest.mark.parametrize("labels", [DAYS.astype(str), UTC_DAYS, DAYS.dt.to_period("D")])
def test_dates_and_incomparable_labels_in_different_batches_raise(labels):
    with pytest.raises(InputError, match=r"groups: its labels are dates in one batch"):
        accumulate_halves("groups", DAYS, labels)
