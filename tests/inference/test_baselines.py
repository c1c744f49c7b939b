"""Baselines that are not models: a constant, a uniform guess and the training prevalence."""

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from sample_data import N_ROWS, NEW, OLD, ROWS, Y
from scipy.special import softmax
from sklearn.dummy import DummyClassifier
from support import INTERVAL_COLUMNS

from imvpy import InputError, compare, cross_compare

COLUMNS = ["imv", *INTERVAL_COLUMNS]
OPTION_COUNTS = 2 + ROWS % 4
ANSWERS = np.random.default_rng(0).integers(OPTION_COUNTS)
IS_ALLOWED = np.arange(5) < OPTION_COUNTS[:, None]
GUESSES = IS_ALLOWED / OPTION_COUNTS[:, None]


@pytest.mark.parametrize(("baseline", "constant"), [(0.3, 0.3), ("uniform", 0.5)])
def test_constant_baseline_matches_reference(baseline, constant):
    result = compare(Y, {"old": OLD, "new": NEW}, baseline=baseline)
    row = result.table.iloc[1]
    assert row["baseline"] == baseline
    assert row["imv"] == approx(reference.compute_imv(Y, constant, NEW))
    expected = reference.compute_interval(Y, np.full(N_ROWS, constant), NEW)
    assert row[INTERVAL_COLUMNS].tolist() == approx(expected, abs=1e-4)
    assert result.ranking()["model"].tolist() == ["new", "old"]
    assert f"better than {baseline}" in result.to_html()


def test_uniform_baseline_gives_a_guesser_zero_on_padded_questions():
    assert 'baseline="uniform"' in " ".join(compare(ANSWERS, {"guess": GUESSES}).notes)
    logits = np.where(IS_ALLOWED, np.eye(5)[ANSWERS], -np.inf)
    models = {"guess": GUESSES, "model": softmax(logits, axis=1)}
    result = compare(ANSWERS, models, baseline="uniform")
    assert result.overall["imv"][0] == 0
    expected = compare(ANSWERS, models, baseline="guess")
    assert result.overall[COLUMNS].iloc[1].tolist() == approx(
        expected.overall[COLUMNS].iloc[0].tolist(), rel=1e-3
    )
    assert len(result.notes) == 1


@pytest.mark.parametrize("missing", ["raise", "drop"])
@pytest.mark.parametrize("logits", [False, True])
def test_nan_padding_names_the_uniform_baseline(missing, logits):
    padded = np.where(IS_ALLOWED, GUESSES, np.nan)
    with pytest.raises(InputError, match=r'row 0.*probability 0.*baseline="uniform"'):
        compare(ANSWERS, {"guess": padded}, missing=missing, logits=logits)


def test_cross_validation_takes_every_baseline():
    frame = pd.DataFrame({"x": NEW, "y": Y, "half": ROWS % 2})
    models = {"m": "x", "prior": DummyClassifier()}
    result = cross_compare(models, frame, "y", by="half", baseline="training_prevalence")
    expected = result.against("prior").table[COLUMNS]
    pd.testing.assert_frame_equal(result.table[COLUMNS][:2], expected)
    predictions = result.predictions["m"][frame["half"] == 0]
    expected_imv = reference.compute_imv(Y[::2], 0.2, predictions.to_numpy())
    assert result.against(0.2).table["imv"][0] == approx(expected_imv)


@pytest.mark.parametrize(
    ("y", "p", "baseline", "message"),
    [
        (Y, NEW, 1.5, "1.5 is out of range"),
        (Y, NEW, "training_prevalence", "needs the training rows"),
        (ANSWERS, GUESSES, 0.2, 'there are 5 classes.*baseline="uniform"'),
    ],
)
def test_invalid_baseline_is_refused(y, p, baseline, message):
    with pytest.raises(InputError, match=message):
        compare(y, {"m": p}, baseline=baseline)
