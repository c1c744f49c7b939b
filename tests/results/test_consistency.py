"""A result gives one answer, whichever of its tables or sentences is read."""

import html

import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from sample_data import FEATURE_FRAME
from scipy.special import softmax

from imvpy import compare, cross_compare

DESIGNS = [
    {"groups": "group"},
    {"groups": "group", "sample_weight": "weight"},
    {"groups": ["group", "item"]},
    {"groups": "group", "strata": "stratum", "sample_weight": "weight"},
    {"groups": "group", "folds": "item"},
]


@st.composite
def draw_comparisons(draw, designs):
    """Draw an outcome, close models, a table of design columns, and options for `compare`."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    n_rows = draw(st.integers(150, 400))
    n_classes = draw(st.integers(2, 4))
    logits = draw(st.sampled_from([0.3, 1, 3])) * rng.normal(size=(n_rows, n_classes))
    y = reference.sample_classes(softmax(logits, axis=1), rng)
    models = {}
    for name in "abcd"[: draw(st.integers(2, 4))]:
        noisy_logits = logits + rng.uniform(0.1, 0.5) * rng.normal(size=logits.shape)
        models[name] = softmax(noisy_logits, axis=1)
    # Some correct predictions are certain.
    n_certain = draw(st.sampled_from([0, 3, 30]))
    models["b"][:n_certain] = np.eye(n_classes)[y[:n_certain]]
    groups = rng.integers(40, size=n_rows)
    frame = pd.DataFrame(
        {"group": groups, "stratum": groups % 5, "item": rng.integers(9, size=n_rows)}
    )
    frame["weight"] = rng.lognormal(0, 0.5, n_rows)
    options = {
        "baseline": draw(st.sampled_from(["prevalence", "previous", "a"])),
        "contrast": draw(st.sampled_from(["one_vs_rest", "pairwise", "threshold"])),
        "confidence_level": draw(st.sampled_from([0.8, 0.95])),
        **draw(st.sampled_from(designs)),
    }
    return y, models, frame, options


def assert_ranking_agrees_with_row(ranking, row, is_significant):
    worse, better = (row.baseline, row.model) if row.imv > 0 else (row.model, row.baseline)
    # Bonferroni's correction bounds the ranking's p-value by the table's.
    assert ranking.loc[worse, "p_value"] <= max(2, len(ranking) - 1) * row.p_value / 2 + 1e-12
    if len(ranking) == 2:
        assert ranking.loc[worse, "p_value"] == pytest.approx(row.p_value)
        assert ranking.loc[worse, "among_best"] != is_significant
        assert ranking.loc[better, "among_best"]


@given(draw_comparisons([{}, {"sample_weight": "weight"}, *DESIGNS]))
def test_table_headline_and_ranking_agree(comparison):
    y, models, frame, options = comparison
    result = compare(y, models, data=frame, **options)
    ranking = result.ranking().set_index("model")
    headline = result.view.format_headline()
    for row in result.overall.dropna().itertuples():
        is_significant = not row.ci_low <= 0 <= row.ci_high
        assert row.ci_low <= row.imv <= row.ci_high
        assert is_significant == (row.p_value < 1 - options["confidence_level"])
        if row.baseline == "prevalence":
            continue
        assert_ranking_agrees_with_row(ranking, row, is_significant)
        claims_difference = any(
            f"{row.model} predicts {direction} than {row.baseline} " in headline
            for direction in ("better", "worse")
        )
        claims_tie = f"cannot tell {row.model} from {row.baseline} " in headline
        assert not (claims_tie if is_significant else claims_difference)
    if options["baseline"] == "prevalence":
        assert ("predicts better" in headline) == (ranking["among_best"].sum() == 1)


def test_report_shows_the_headline_and_one_p_value():
    result = cross_compare({"a": "a", "ac": "a + c"}, FEATURE_FRAME, "y", baseline="a")
    report = html.unescape(result.to_html())
    assert result.view.format_headline() in report
    assert report.count(f">{result.table['p_value'].item():.3f}<") == 2


@given(draw_comparisons(DESIGNS), st.integers(2, 5))
def test_copying_each_row_within_its_group_changes_nothing(comparison, n_copies):
    y, models, frame, options = comparison
    expected = compare(y, models, data=frame, **options)
    rows = np.tile(np.arange(len(y)), n_copies)
    copied_models = {name: p[rows] for name, p in models.items()}
    actual = compare(y[rows], copied_models, data=frame.iloc[rows], **options)
    columns = ["imv", "ci_low", "ci_high", "p_value"]
    pd.testing.assert_frame_equal(actual.table[columns], expected.table[columns], atol=1e-8)
    pd.testing.assert_frame_equal(actual.overall, expected.overall, atol=1e-8)
    pd.testing.assert_frame_equal(actual.ranking(), expected.ranking(), atol=1e-8)


def test_note_that_applies_to_many_classes_is_printed_once():
    y = np.repeat(np.arange(81), 2 + np.arange(81) % 8)
    p = np.full((len(y), 81), 1 / 81)
    result = compare(y, {"m": p})
    (note,) = result.notes
    assert "the rarer outcome has 2 to 9 rows" in note
    assert str(result).count("Too few events") == 1


def test_training_prevalence_and_subgroup_prevalence_have_different_labels():
    result = cross_compare({"m": "a"}, FEATURE_FRAME, "y", by="sex")
    assert "Prevalence is each subgroup's own" in str(result)
    assert "than training prevalence" in result.view.format_headline()
    assert ">training prevalence<" in result.to_html()
    assert (
        "training" not in compare("y", result.predictions, data=FEATURE_FRAME, by="sex").to_html()
    )


def test_headline_bet_is_about_the_equivalent_coins():
    result = compare(reference.COINS_Y, {"b": 0.55, "e": reference.COINS_P}, baseline="b")
    headline = result.view.format_headline()
    assert "equally predictable coins" in headline
    assert "expected to win 23.7 cents" in headline
