"""``imvpy items`` reads a wide table as it reads a long one."""

import csv

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from imvpy import ItemResponse, compare_items

RNG = np.random.default_rng(0)
WIDE = pd.DataFrame(RNG.logistic(size=(120, 5)) < RNG.normal(size=(120, 1)), dtype=int).add_prefix(
    "q"
)
RASCH = ("--model", "Rasch", "--folds", 2)


def compute_imvs(cli, frame, *options, **csv_options):
    frame.to_csv("responses.csv", index=False, **csv_options)
    return [row["imv"] for row in cli.rows("items", "responses.csv", *RASCH, *options)]


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (("no", "yes"), []),
        (("No", "YES"), []),
        ((False, True), []),
        (("wrong", "right"), ["--positive", "right"]),
        (("wrong", "right"), ["--classes", "wrong,right"]),
    ],
)
def test_wide_labels_match_numeric_codes(cli, labels, options):
    is_skipped = np.eye(*WIDE.shape, dtype=bool)
    labelled = WIDE.map(labels.__getitem__).astype(object).mask(is_skipped, "NA")
    if options:
        labelled = labelled.mask(is_skipped)
    expected = compute_imvs(cli, WIDE.mask(is_skipped))
    assert compute_imvs(cli, labelled, *options) == approx(expected, abs=1e-5)


def test_wide_ordinal_labels_require_classes_option(cli):
    codes = WIDE + WIDE.shift(1, axis=1, fill_value=1)
    labelled = codes.map(["never", "sometimes", "always"].__getitem__)
    labelled.to_csv("labels.csv", index=False)
    assert "--classes" in cli.error("items", "labels.csv")
    actual = compute_imvs(cli, labelled, "--classes", "never,sometimes,always")
    assert actual == approx(compute_imvs(cli, codes), abs=1e-5)


@pytest.mark.parametrize("column", ["subject", "Participant_ID", "child_id"])
@pytest.mark.parametrize("options", [[], ["--items", "q0,q1,q2"]])
def test_repeated_persons_in_wide_table_require_group_option(cli, column, options):
    WIDE.assign(**{column: np.arange(120) // 4}).to_csv("wide.csv", index=False)
    command = ("items", "wide.csv", *RASCH, *options)
    stderr = cli.error(*command)
    assert f"row 3, column '{column}': 0 is repeated" in stderr
    assert f"--group {column}" in stderr
    expected = compute_imvs(cli, WIDE, *options)
    for option in ("--group", "--ignore"):
        assert [row["imv"] for row in cli.rows(*command, option, column)] == approx(expected)


def test_cluster_identifier_beside_person_column_is_accepted(cli):
    frame = WIDE.assign(id=np.arange(120), school_id=np.arange(120) // 4)
    assert compute_imvs(cli, frame) == approx(compute_imvs(cli, WIDE))


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("delimiter", " \t;")
def test_delimiter_does_not_change_result(cli, is_long, quoting, delimiter):
    frame = WIDE
    if is_long:
        frame = WIDE.reset_index(names="id").melt("id", var_name="item", value_name="resp")
    actual = compute_imvs(cli, frame, sep=delimiter, quoting=quoting)
    assert actual == approx(compute_imvs(cli, frame))


def test_factors_priors_and_items_reach_the_library(cli):
    prior = {"slope": ("lognormal", 0, 1)}
    model = ItemResponse("2PL", prior=prior, prediction="plug_in")
    factors = {"a": ["q0", "q1"], "b": ["q2", "q3"]}
    expected = compare_items(WIDE, {"2PL": model}, factors=factors).table
    options = ["--model", "2PL", "--prior", "slope=lognormal,0,1", "--prediction", "plug_in"]
    options += ["--factor", "a=q0,q1", "--factor", "b=q2,q3"]
    WIDE.to_csv("wide.csv", index=False)
    long = WIDE.reset_index(names="id").melt("id", var_name="item", value_name="resp")
    long.to_csv("long.csv", index=False)
    for arguments in (["wide.csv"], ["long.csv", "--items", "q0,q1,q2,q3"]):
        rows = cli.rows("items", *arguments, *options)
        assert [row["model"] for row in rows] == expected["model"].tolist()
        assert [row["imv"] for row in rows] == approx(expected["imv"].tolist(), abs=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--factor", "q0,q1"], "not of the form verbal="),
        (["--factor", "a=q0,q9"], "no column 'q9'"),
        (["--prior", "slope=lognormal,zero,1"], "are not numbers"),
        (["--prior", "flat"], "slope=lognormal,0,1"),
    ],
)
def test_invalid_item_options_show_their_form(cli, options, message):
    WIDE.to_csv("wide.csv", index=False)
    assert message in cli.error("items", "wide.csv", *options)
