"""Sample sizes, against the normal-theory formula and against larger samples."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from scipy.stats import norm

from imvpy import InputError, compare, cross_compare

N_ROWS = 2000


def make_table(n_rows=N_ROWS):
    rng = np.random.default_rng(0)
    shared, added = rng.normal(size=(2, n_rows))
    full = expit(shared + 0.4 * added - 1)
    columns = {"y": rng.binomial(1, full), "full": full, "base": expit(shared - 1)}
    row_index = np.arange(n_rows)
    return pd.DataFrame(columns).assign(
        weight=rng.uniform(1, 3, n_rows), group=row_index // 5, stratum=row_index // 500
    )


def compare_table(table, baseline="base", **options):
    models = ["full", "base"] if baseline == "base" else ["full"]
    return compare("y", models, data=table, baseline=baseline, **options)


def test_power_matches_the_paired_test_formula():
    table = make_table(50_000)
    likelihoods = table[["full", "base"]].where(table["y"] == 1, 1 - table[["full", "base"]])
    gain = np.log(likelihoods["full"] / likelihoods["base"])
    expected = (norm.ppf(0.975) + norm.ppf(0.9)) ** 2 * gain.var() / gain.mean() ** 2
    actual = compare_table(table).estimate_sample_size(power=0.9)["n"].item()
    assert expected < actual < 1.03 * expected


@pytest.mark.parametrize("baseline", ["base", "prevalence"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sample_weight": "weight"},
        {"groups": "group"},
        {"groups": "group", "strata": "stratum"},
    ],
)
def test_width_of_a_replicated_pilot_gives_its_size(baseline, options):
    pilot = make_table()
    copies = [pilot.assign(group=pilot["group"] + index * N_ROWS) for index in range(4)]
    study = compare_table(
        pd.concat(copies, ignore_index=True), baseline, frequency_weight=1, **options
    ).table
    width = (study["ci_high"] - study["ci_low"]).item()
    sizes = compare_table(pilot, baseline, **options).estimate_sample_size(width=width).iloc[0]
    assert sizes["n"] == pytest.approx(4 * N_ROWS, rel=0.02)
    assert sizes["n_low"] < sizes["n"] < sizes["n_high"]
    if "groups" in options:
        assert sizes["n"] == 5 * sizes["n_groups"]


@pytest.mark.parametrize("baseline", ["base", "prevalence"])
def test_stated_imv_reproduces_the_estimate_and_its_limits(baseline):
    pilot = compare_table(make_table(), baseline)
    sizes = pilot.estimate_sample_size(power=0.8)
    for imv_column, size_column in [("imv", "n"), ("ci_high", "n_low"), ("ci_low", "n_high")]:
        stated = pilot.estimate_sample_size(power=0.8, imv=pilot.table[imv_column].item())
        assert stated["n"].item() == sizes[size_column].item()


def test_swapping_the_models_keeps_the_size_for_a_power():
    table = make_table()
    swapped = table.rename(columns={"full": "base", "base": "full"})
    first, second = (compare_table(t).estimate_sample_size(power=0.8) for t in (table, swapped))
    assert first["n"].item() == second["n"].item()


def test_size_is_infinite_where_none_suffices():
    table = make_table(60)
    assert compare_table(table).table["p_value"].item() > 0.05
    assert compare_table(table).estimate_sample_size(power=0.8)["n_high"].item() == np.inf
    identical = compare_table(table.assign(full=table["base"]))
    assert identical.estimate_sample_size(power=0.8)["n"].item() == np.inf
    # The model's coin weight would exceed 1.
    assert compare_table(table).estimate_sample_size(power=0.8, imv=0.9)["n"].item() == np.inf


def test_subgroups_match_separate_pilots():
    table = make_table()
    table.loc[table["stratum"] == 3, "y"] = 0
    sizes = compare_table(table, "prevalence", by="stratum").estimate_sample_size(width=0.02)
    alone = compare_table(table[table["stratum"] == 1], "prevalence")
    assert list(sizes) == ["model", "baseline", "subgroup", "n", "n_low", "n_high"]
    assert sizes["n"][1] == alone.estimate_sample_size(width=0.02)["n"].item()
    assert sizes.loc[3, "n":].isna().all()


def test_each_class_matches_its_binary_pilot():
    rng = np.random.default_rng(0)
    probabilities = softmax(0.5 * rng.normal(size=(600, 3)), axis=1)
    y = rng.multinomial(1, probabilities).argmax(1)
    sizes = compare(y, {"m": probabilities}).estimate_sample_size(power=0.8)
    binary = compare(y == 2, {"m": probabilities[:, 2]}).estimate_sample_size(power=0.8)
    assert sizes["n"][2] == binary["n"].item()


def test_cross_validated_pilot_has_about_its_width_at_its_size():
    pilot = cross_compare({"m": "full"}, make_table(), "y")
    width = (pilot.table["ci_high"] - pilot.table["ci_low"]).item()
    assert pilot.estimate_sample_size(width=width)["n"].item() == pytest.approx(N_ROWS, rel=0.03)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"width": 0.1, "power": 0.8}, "exactly one"),
        ({"width": 0.1, "imv": 0.01}, "only to power"),
        ({"width": np.nan}, "0 < width"),
        ({"power": 80}, "power < 1"),
        ({"power": "0.8"}, "expected a number"),
        ({"power": 0.8, "imv": 0}, "detects 0"),
    ],
)
def test_invalid_targets_raise(arguments, message):
    with pytest.raises(InputError, match=message):
        compare_table(make_table(100)).estimate_sample_size(**arguments)


def test_unsupported_designs_raise():
    table = make_table().assign(item=np.arange(N_ROWS) % 7)
    copies = pd.concat([table.assign(copy=1), table.assign(copy=2)], ignore_index=True)
    pilots = {
        "time": compare_table(table, time="group"),
        "groups": compare_table(table, groups=["group", "item"]),
        "imputations": compare_table(copies, imputations="copy"),
        "seeds": compare(table["y"], {"m": table[["full", "base"]].to_numpy().T}, seeds=True),
    }
    for name, pilot in pilots.items():
        with pytest.raises(InputError, match=f"^{name}: no sample size"):
            pilot.estimate_sample_size(width=0.01)
