"""Which of two groupings the folds hold out."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from sklearn.model_selection import GroupKFold
from sklearn.neighbors import KNeighborsClassifier
from support import assert_same_comparison

from imvpy import InputError, attribute, cross_compare
from imvpy._model_selection.grouping import select_held_out_grouping
from imvpy._validation.metadata import MetadataArguments

ROWS = np.arange(600)
RNG = np.random.default_rng(0)
SCHOOLS = ROWS // 20
FRAME = pd.DataFrame(
    {
        "school": SCHOOLS,
        "classroom": ROWS // 5,
        "rater": ROWS % 7,
        "noise": RNG.normal(size=30)[SCHOOLS],
        "y": (RNG.normal(size=30)[SCHOOLS] + RNG.logistic(size=600) > 0).astype(int),
    }
)
INNER_FIRST = ["classroom", "school"]


def count_folds_per_group(result, column):
    return result.folds.groupby(FRAME[column]).nunique().max()


@pytest.mark.parametrize("cv", [5, GroupKFold(4)])
def test_nested_groups_hold_out_the_outer_grouping_in_either_order(cv):
    frame = FRAME.drop(columns="rater")
    models = {"neighbors": KNeighborsClassifier(100), "formula": "noise"}
    actual = cross_compare(models, frame, "y", groups=INNER_FIRST, cv=cv)
    assert count_folds_per_group(actual, "school") == 1
    expected = cross_compare(models, frame, "y", groups=INNER_FIRST[::-1], cv=cv)
    assert_same_comparison(actual, expected)


def test_attribute_and_command_line_hold_out_the_outer_grouping(cli):
    expected = cross_compare({"m": "noise"}, FRAME, "y", groups="school").table["imv"][0]
    assert attribute("noise", FRAME, "y", groups=FRAME[INNER_FIRST]).total == approx(expected)
    FRAME.to_csv("raw.csv", index=False)
    arguments = "evaluate raw.csv --outcome y --formula noise --group classroom --group school"
    assert cli.rows(*arguments.split())[0]["imv"] == approx(expected)


def test_random_effects_keep_their_groupings_in_either_order():
    models = {"m": "(1 | school) + (1 | classroom)"}
    actual = cross_compare(models, FRAME, "y", groups=INNER_FIRST, cv=2)
    expected = cross_compare(models, FRAME, "y", groups=INNER_FIRST[::-1], cv=2)
    assert_same_comparison(actual, expected)


def test_explicit_folds_that_split_the_outer_grouping_raise():
    cv = list(GroupKFold(4).split(ROWS, groups=FRAME["classroom"]))
    with pytest.raises(InputError, match="in both its training and its test rows"):
        cross_compare({"m": "noise"}, FRAME, "y", groups=INNER_FIRST, cv=cv)


@pytest.mark.parametrize("groups", [["school", "rater"], ["rater", "school"]])
def test_crossed_groups_hold_out_the_first_and_note_it(groups):
    result = cross_compare({"m": "noise"}, FRAME, "y", groups=groups)
    assert count_folds_per_group(result, groups[0]) == 1
    clusters = MetadataArguments(groups=groups).list_clusters(FRAME)
    (note,) = select_held_out_grouping(clusters, FRAME, "groups").notes
    assert f"hold out '{groups[0]}'" in note.message
