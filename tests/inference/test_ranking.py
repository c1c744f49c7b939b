"""The ranking of models, against a numerical delta method."""

import numpy as np
import pytest
import reference
from pytest import approx
from sample_data import GROUPS, MODELS, N_ROWS, NEW, OLD, ROWS, WEIGHTS, Y
from scipy import stats

from imvpy import compare


@pytest.mark.parametrize(
    "design",
    [{}, {"sample_weight": WEIGHTS}, {"groups": GROUPS}],
    ids=["rows", "weights", "groups"],
)
def test_ranking_matches_bonferroni_adjusted_pairwise_tests(design):
    models = MODELS
    names = list(models)
    scores = np.array([reference.compute_log_likelihoods(Y, p) for p in models.values()])

    def compute_differences(weights):
        means = scores @ weights / weights.sum()
        return means - means[:, None]

    std_errors, dof = reference.estimate_standard_error(compute_differences, N_ROWS, **design)
    weights = design.get("sample_weight", np.ones(N_ROWS))
    max_t = (compute_differences(weights) / (std_errors + 1e-30)).max(1)
    p_values = (max(2, len(names) - 1) * stats.t.sf(max_t, dof)).clip(0, 1)
    expected = dict(zip(names, p_values, strict=True))

    for by in (None, ROWS % 3):
        result = compare(Y, models, by=by, **design)
        ranking = result.ranking().set_index("model")
        assert ranking["p_value"].to_dict() == approx(expected, rel=1e-2)
    assert ranking["log_loss"].tolist() == approx(sorted(-scores @ weights / weights.sum()))
    assert ranking["among_best"].to_dict() == {name: p >= 0.05 for name, p in expected.items()}
    best = models[ranking.index[0]]
    assert ranking["imv_of_best"]["old"] == approx(reference.compute_imv(Y, OLD, best, weights))


@pytest.mark.parametrize("baseline", ["old", "new", "previous", "prevalence"])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_ranking_of_two_models_is_the_test_of_their_imv(baseline, weights):
    result = compare(Y, {"old": OLD, "new": NEW}, baseline=baseline, sample_weight=weights)
    _, _, p_value = reference.compute_interval(Y, OLD, NEW, weights)
    assert result.ranking()["p_value"].tolist() == approx([1, p_value], rel=1e-6, abs=0)
