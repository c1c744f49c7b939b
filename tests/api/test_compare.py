"""`compare`: baselines, contrasts, missing values, notes and invalid options."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import reference
from pytest import approx
from reference import FOUR_P
from sample_data import N_ROWS, NEW, OLD, ROWS, Y
from support import INTERVAL_COLUMNS, get_last_row

from imvpy import InputError, compare

ORDINAL_CLASSES = ["low", "mid", "high"]
ORDINAL_Y = np.array([0, 0, 0, 1, 1, 2, 2, 2, 2, 2])
LOW_P = (0.6, 0.3, 0.1)
MID_P = (0.2, 0.5, 0.3)
HIGH_P = (0.1, 0.2, 0.7)
ORDINAL_P = [LOW_P, LOW_P, MID_P, MID_P, HIGH_P, HIGH_P, HIGH_P, HIGH_P, MID_P, HIGH_P]


def test_baseline_options_and_directional_matrix_match_reference():
    models = {"old": OLD, "new": NEW}
    row = get_last_row(compare(Y, models))
    assert row["imv"] == approx(reference.compute_imv(Y, Y.mean(), NEW))

    result = compare(Y, models, baseline="previous")
    old_over_prevalence = reference.compute_imv(Y, Y.mean(), OLD)
    new_over_old = reference.compute_imv(Y, OLD, NEW)
    old_over_new = reference.compute_imv(Y, NEW, OLD)
    assert result.table["baseline"].tolist() == ["prevalence", "old"]
    assert result.table["imv"].tolist() == approx([old_over_prevalence, new_over_old])
    assert result.matrix().to_numpy() == approx(np.array([[0, old_over_new], [new_over_old, 0]]))
    assert result.table["log_loss"][1] == approx(-reference.compute_log_likelihoods(Y, NEW).mean())
    assert result.notes == []


@pytest.mark.parametrize(
    ("contrast", "contrast_imvs", "overall_imv"),
    [
        ("threshold", [0.261773, 0.634054], 0.494449),
        ("pairwise", [0.251829, 0.468756, 0.045630], 0.290278),
    ],
)
def test_ordinal_contrasts_follow_the_class_order(contrast, contrast_imvs, overall_imv):
    categorical = pd.Categorical.from_codes(ORDINAL_Y, ORDINAL_CLASSES, ordered=True)
    for y, classes in ((ORDINAL_Y, None), (categorical.astype(str), ORDINAL_CLASSES)):
        result = compare(y, {"m": ORDINAL_P}, contrast=contrast, classes=classes)
        assert result.table["imv"].tolist() == approx(contrast_imvs, abs=1e-6)
        assert result.overall["imv"].item() == approx(overall_imv, abs=1e-6)
    categorical_result = compare(categorical, {"m": ORDINAL_P}, contrast=contrast)
    assert categorical_result.overall["imv"].item() == approx(overall_imv, abs=1e-6)
    # scikit-learn would return these columns in the order high, low, mid.
    with pytest.raises(InputError, match="own order"):
        compare(categorical, {"m": np.array(ORDINAL_P)[:, [2, 0, 1]]}, contrast=contrast)
    if contrast == "pairwise":
        assert result.pairs().loc["high", "mid"] == approx(contrast_imvs[2], abs=1e-6)
    else:
        with pytest.raises(InputError, match="need the order"):
            compare(categorical.astype(str), {"m": ORDINAL_P}, contrast=contrast)


@pytest.mark.parametrize("contrast", ["one_vs_rest", "pairwise", "threshold"])
@pytest.mark.parametrize("baseline", ["old", "prevalence"])
def test_each_contrast_equals_binary_comparison_of_its_rows(contrast, baseline):
    y, old, new = reference.make_multiclass_data(900, 4)
    metadata = {"sample_weight": 1.0 + np.arange(900) % 3, "groups": np.arange(900) % 77}
    by = np.arange(900) % 2
    table = compare(
        y, {"old": old, "new": new}, baseline=baseline, contrast=contrast, by=by, **metadata
    ).table

    expected_rows = []
    for subgroup in (by == 0, by == 1):
        old_contrasts = reference.iter_contrasts(y[subgroup], old[subgroup], contrast)
        new_contrasts = reference.iter_contrasts(y[subgroup], new[subgroup], contrast)
        for (rows, outcome, old_p), (_, _, new_p) in zip(old_contrasts, new_contrasts, strict=True):
            options = {name: values[subgroup][rows] for name, values in metadata.items()}
            result = compare(outcome, {"old": old_p, "new": new_p}, baseline=baseline, **options)
            expected_rows.append(get_last_row(result))
    columns = ["imv", *INTERVAL_COLUMNS, "n"]
    actual = table.loc[table["model"] == "new", columns].to_numpy()
    assert actual == approx(pd.DataFrame(expected_rows)[columns].to_numpy(), abs=1e-7)


def test_threshold_contrast_renormalizes_rounded_probabilities():
    y = np.array([0, 1, 2, 1, 0, 2])
    probabilities = np.array([[0.62, 0.38, 0.04], [0.1, 0.4, 0.54]] * 3)
    expected = [
        -reference.compute_log_likelihoods(outcome, p).mean()
        for _, outcome, p in reference.iter_contrasts(y, probabilities, "threshold")
    ]
    result = compare(y, {"m": probabilities}, contrast="threshold")
    assert result.table["log_loss"].tolist() == approx(expected)
    assert not any("certain and wrong" in note for note in result.notes)


def test_zero_weight_rows_are_excluded():
    actual = compare(Y, {"m": NEW}, sample_weight=(ROWS < 400).astype(float))
    expected = compare(Y[:400], {"m": NEW[:400]})
    pd.testing.assert_series_equal(get_last_row(actual), get_last_row(expected))


def test_identical_models_have_zero_imv_and_unit_p_value():
    row = get_last_row(compare(Y, {"a": NEW, "b": NEW.copy()}, baseline="a"))
    assert row[["imv", *INTERVAL_COLUMNS]].tolist() == [0, 0, 0, 1]
    row = get_last_row(compare(Y, {"a": NEW, "b": NEW.astype(np.float32)}, baseline="a"))
    assert row["p_value"] > 0.5


def test_logits_are_converted_to_probabilities():
    for baseline in (0.5, 0, [0, 0, 0]):
        models = {"b": baseline, "m": [0.9, 0.8, 0.1]}
        row = get_last_row(compare([1, 1, 0], models, baseline="b", logits=True))
        assert row["imv"] == approx(0.620927, abs=1e-6)
    # These would overflow an unshifted softmax.
    large_logits = np.log(ORDINAL_P) + 900
    result = compare(ORDINAL_Y, {"m": large_logits}, logits=True, contrast="pairwise")
    assert result.overall["imv"].item() == approx(0.290278, abs=1e-6)


@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.DataFrame, pa.table, dict])
def test_incomplete_rows_in_named_columns_are_dropped_or_rejected(make_table):
    columns = {
        "y": Y.tolist(),
        "old": OLD.tolist(),
        "new": NEW.tolist(),
        "w": [1.0] * N_ROWS,
        "site": ["x"] * N_ROWS,
    }
    for index, values in enumerate(columns.values()):
        values[index] = None
    options = {"data": make_table(columns), "baseline": "old", "sample_weight": "w", "by": "site"}
    row = get_last_row(compare("y", ["old", "new"], missing="drop", **options))
    assert row["imv"] == approx(reference.compute_imv(Y[5:], OLD[5:], NEW[5:]))
    assert row["n"] == 595
    assert "Dropped 5 incomplete rows" in row["note"]
    with pytest.raises(InputError, match=r"row \d: the value is missing.*missing=\"drop\""):
        compare("y", ["old", "new"], **options)


def test_error_reports_original_row_index_after_dropping():
    with pytest.raises(InputError, match="row 2: 7"):
        compare([None, 1, 0], {"m": [0.5, 0.5, 7]}, missing="drop")


@pytest.mark.parametrize(
    ("y", "p", "options", "note"),
    [
        ([0, 0, 1, 1], FOUR_P, {}, "below chance by 0.367 nats.*may be flipped"),
        (Y, 1 - NEW, {}, "may be flipped"),
        (Y, (NEW > 0.5) * 0.9998 + 0.0001, {}, "so the IMV is NaN"),
        (Y, np.append(1.0 - Y[:2], NEW[2:]), {}, "In 2 rows, 'm' was certain and wrong"),
        (Y[:20], NEW[:20], {}, "Too few events"),
        (Y, NEW, {"groups": ROWS % 8}, "with 8 groups"),
        ([1, 1, 1], 0.9, {}, "does not vary"),
    ],
)
def test_unreliable_estimate_has_diagnostic_note(y, p, options, note):
    assert compare(y, {"m": p}, **options).table["note"].str.contains(note).all()


def test_constant_model_slightly_below_chance_has_no_note():
    row = get_last_row(compare(np.repeat([1, 0], [490, 510]), {"m": 0.51}))
    assert row["imv"] == approx(0.5 / 0.51 - 1)
    assert row["note"] == ""


def test_constant_outcome_is_scored_against_explicit_baseline():
    row = get_last_row(compare([1, 1, 1], {"b": 0.6, "m": 0.9}, baseline="b"))
    assert row["imv"] == approx(0.234423, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "nwe"}, "no model 'nwe'"),
        ({"baseline": "new"}, "only model"),
        ({"contrast": "ovr"}, "'one_vs_rest'"),
        ({"confidence_level": 95}, "below 1"),
        ({"missing": "skip"}, "'raise', 'drop'"),
        ({"pos_label": "yes please"}, "not a label"),
        ({"sample_weight": -NEW}, "row 0.*negative"),
        ({"sample_weight": 0 * NEW}, "every weight is zero"),
        ({"groups": "site"}, "data="),
        ({"by": [1, 2]}, "length is 2"),
    ],
)
def test_compare_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        compare(Y, {"new": NEW}, **options)
