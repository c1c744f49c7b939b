"""The calibration curves in the report."""

import numpy as np
import reference
from pytest import approx
from scipy.stats import binomtest

from imvpy import Accumulator, cross_compare


def get_calibration_axes(result):
    (section,) = [
        section for section in result.view.make_sections() if section.heading == "Calibration"
    ]
    return section.figure.axes[0]


def get_calibration_curves(result):
    """Return each model's predicted and observed rates, as an array of shape (2, n_bins)."""
    lines = get_calibration_axes(result).lines
    return [np.array(line.get_data()) for line in lines if line.get_marker() != "None"]


def test_calibration_points_are_weighted_means_across_batches():
    rng = np.random.default_rng(0)
    p = np.resize(np.arange(0.05, 1, 0.1), 2000)
    weights = np.repeat([1.0, 3.0], 1000)
    y = rng.random(2000) < p**2
    accumulator = Accumulator(calibration=True)
    for rows in np.array_split(np.arange(2000), 7):
        accumulator.update(y[rows], {"m": p[rows]}, sample_weight=weights[rows])
    observed = [np.average(y[p == level], weights=weights[p == level]) for level in p[:10]]
    assert get_calibration_curves(accumulator.result())[0] == approx(np.array([p[:10], observed]))


def test_calibration_keeps_interior_bins_when_most_probabilities_are_extreme():
    rng = np.random.default_rng(0)
    p = np.where(np.arange(3000) < 150, rng.random(3000), rng.random(3000) < 0.5)
    result = Accumulator(calibration=True).update(rng.random(3000) < p, {"m": p}).result()
    predicted = get_calibration_curves(result)[0][0]
    assert ((predicted > 0.1) & (predicted < 0.9)).sum() >= 4


def test_calibration_point_has_wilson_interval():
    result = Accumulator(calibration=True).update([1] * 7 + [0] * 13, {"m": 0.4}).result()
    error_bar = get_calibration_axes(result).collections[0].get_segments()[0]
    assert error_bar[:, 1] == approx(binomtest(7, 20).proportion_ci(method="wilson"), abs=1e-4)


def test_true_multiclass_model_is_calibrated_and_shrunk_model_is_not():
    y, weak, p = reference.make_multiclass_data(40_000, 4)
    result = Accumulator(calibration=True).update(y, {"a": p, "b": weak}).result()
    true_curve, shrunk_curve = get_calibration_curves(result)
    assert np.abs(true_curve[0] - true_curve[1]).max() < 0.02
    assert np.abs(shrunk_curve[0] - shrunk_curve[1]).max() > 0.02


def test_cross_compare_calibrates_out_of_fold_predictions():
    X, y = reference.make_feature_data(20_000, 1)
    result = cross_compare({"m": "x"}, {"x": X[:, 0]}, y)
    ((predicted, observed),) = get_calibration_curves(result)
    assert observed == approx(predicted, abs=0.05)
    assert np.ptp(predicted) > 0.7
