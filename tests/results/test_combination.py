"""Several results as one."""

import pandas as pd
import pytest
from matplotlib import pyplot
from sample_data import CLASS_CODES, CLASS_MODELS, FEATURE_FRAME, NEW, OLD, ROWS, Y

from imvpy import InputError, attribute, combine, compare

MODELS = {"old": OLD, "new": NEW}
RESULTS = {
    "all": compare(Y, MODELS, baseline="previous"),
    "first 20 & $few$": compare(
        Y[:20], {name: p[:20] for name, p in MODELS.items()}, baseline="previous"
    ),
}


def test_table_stacks_the_results_and_notes_name_theirs():
    combined = combine(RESULTS, name="cohort")
    expected = pd.concat(
        {label: result.table for label, result in RESULTS.items()}, names=["cohort"]
    )
    pd.testing.assert_frame_equal(
        combined.table, expected.reset_index("cohort").reset_index(drop=True)
    )
    assert combined.overall["cohort"].tolist() == combined.table["cohort"].tolist()
    assert combined.notes[0].startswith("first 20 & $few$: Too few events")
    assert r"first 20 \& \$few\$ & new & old" in combined.to_latex()
    assert [line.endswith(" 1") for line in repr(combined).splitlines()[1:5]] == [
        False,
        False,
        True,
        True,
    ]
    assert "first 20 &amp; $few$: Calibration" in combined.to_html()


def test_plot_has_a_row_for_each_result():
    combined = combine(RESULTS)
    _, axes = combined.plot()
    assert [label.get_text() for label in axes.get_yticklabels()] == list(RESULTS)
    drawn = [list(line.get_xdata()) for line in axes.lines if line.get_marker() != "None"]
    assert drawn == [
        table["imv"].tolist() for _, table in combined.table.groupby("model", sort=False)
    ]


def test_results_of_different_shapes_get_panels():
    combined = combine(
        {"binary": compare(Y, MODELS, by=ROWS % 2), "classes": compare(CLASS_CODES, CLASS_MODELS)}
    )
    assert list(combined.table)[:5] == ["outcome", "model", "baseline", "subgroup", "contrast"]
    assert combined.table["contrast"].isna().sum() == 4
    assert "nan" not in repr(combined).lower()
    assert "classes: Overall, true over prevalence" in repr(combined)
    figure, _ = combined.plot()
    assert [axes.get_title() for axes in figure.axes] == ["binary", "classes"]
    with pytest.raises(InputError, match="several panels"):
        combined.plot(pyplot.subplots()[1])


def test_attributions_combine():
    results = {sex: attribute("a + b", rows, "y") for sex, rows in FEATURE_FRAME.groupby("sex")}
    combined = combine(results, name="sex")
    assert combined.table["imv"].tolist() == [
        *results["f"].table["imv"],
        *results["m"].table["imv"],
    ]
    assert "m: Total IMV" in combined.to_html()
    with pytest.raises(InputError, match="only results of attribute"):
        combine(results | RESULTS)


@pytest.mark.parametrize(
    ("results", "name", "message"),
    [
        ([], "outcome", "by their labels"),
        (RESULTS, "model", "cannot name a new column"),
        (RESULTS | {"other": compare(Y, MODELS, confidence_level=0.9)}, "outcome", "0.9, 0.95"),
    ],
)
def test_invalid_results_are_refused(results, name, message):
    with pytest.raises(InputError, match=message):
        combine(results, name=name)


def test_command_line_stacks_sample_sizes_and_metrics_of_several_outcomes(cli):
    frame = pd.DataFrame({"y": Y, "flipped": Y[::-1], "new": NEW})
    frame.to_csv("p.csv", index=False)
    arguments = ["compare", "p.csv", "--outcome", "y", "--outcome", "flipped", "--metrics"]
    document = cli.rows(*arguments, "--target-width", 0.02)
    results = {name: compare(name, ["new"], data=frame) for name in ("y", "flipped")}
    sizes = [result.estimate_sample_size(width=0.02)["n"].item() for result in results.values()]
    assert [row["n"] for row in document["sample_size"]] == sizes
    assert [row["auc"] for row in document["metrics"]] == combine(results).metrics()["auc"].tolist()
    assert f"{sizes[0]:,.0f}" in cli(*arguments, "--target-width", 0.02).out
    assert "Other metrics" in combine(results).to_html()
