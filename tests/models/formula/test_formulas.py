"""A formula fits exactly the model that it specifies, or raises InputError."""

import re
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import reference
from pytest import approx
from scipy.special import expit, logit
from sklearn.model_selection import KFold
from support import make_converged_logistic, run_r

from imvpy import InputError, attribute, cross_compare

N_ROWS = 600
X, Y = reference.make_feature_data(N_ROWS, 3)
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(X, columns=list("xzw")).assign(
    g=RNG.choice(list("pqr"), N_ROWS),
    h=RNG.choice(["u", "v"], N_ROWS),
    code=RNG.integers(1, 5, N_ROWS),
    a=X[:, 0] > 0,
    b=X[:, 1] > 0,
    c=X[:, 2] > 0,
    y=Y,
)
FOLDS = list(KFold(3).split(X))


def predict_formula(formula, frame=FRAME, **options):
    result = cross_compare({"m": formula}, frame, "y", cv=FOLDS, **options)
    return result.predictions["m"].to_numpy()


def predict_with_sklearn(*columns):
    return reference.predict_out_of_fold(
        lambda: make_converged_logistic(C=1e12), np.column_stack(columns), Y, FOLDS
    )[2]


RCS_REPLACEMENT = (
    "cr(x, knots=x.quantile([0.35, 0.65]), lower_bound=x.quantile(0.05), "
    "upper_bound=x.quantile(0.95))"
)
# Each formula, and its equivalent in R where the syntax differs.
R_EQUIVALENTS = {
    "x + g": None,
    "x * g": None,
    "x:g": None,
    "g:h": None,
    "g / x": None,
    "0 + x + z": None,
    "x + g - 1": None,
    "x * z * h - x:z:h": None,
    "factor(code) + a": None,
    "a * b": None,
    "I(a + b + c)": None,
    "I((x > 0) + (z > 0) - c)": None,
    "I(a & b) + I(x > z)": None,
    "poly(x, 3) + exp(z)": None,
    "scale(x):z": None,
    "(x + z + g)**2": "(x + z + g)^2",
    "x + I(x**2)": "x + I(x^2)",
    "y ~ I(x > x.median())": "I(x > median(x))",
    "bs(x, df=5) + h": "splines::bs(x, df=5) + h",
    "ns(x, df=4)": "splines::ns(x, df=4)",
    "ns(x, 1) + ns(z, knots=[0, 1])": "splines::ns(x, 1) + splines::ns(z, knots=c(0, 1))",
    "0 + ns(x, 3):h": "0 + splines::ns(x, 3):h",
    # Ties move R's knots.
    "ns(np.ceil(3 * exp(x)), df=4)": "splines::ns(ceiling(3 * exp(x)), df=4)",
    RCS_REPLACEMENT: (
        "splines::ns(x, knots=quantile(x, c(.35, .65)), Boundary.knots=quantile(x, c(.05, .95)))"
    ),
    "C(g, contr.sum) * h": "C(factor(g), sum) * h",
    "C(g, levels=['r', 'q', 'p'])": "g",
    "np.where(x > 0, 'hi', 'lo') * z": "ifelse(x > 0, 'hi', 'lo') * z",
    "exp10(w / 4)": "I(10^(w / 4))",
}
R_SCRIPT = """
d <- read.csv("data.csv"); fold <- rep(1:3, each = nrow(d) / 3)
for (name in c("a", "b", "c")) d[[name]] <- as.logical(d[[name]])
write.csv(sapply(readLines("formulas.txt"), function(terms) {
  design <- model.matrix(as.formula(paste("~", terms)), d)
  design <- with(qr(design), design[, pivot[seq_len(rank)], drop = FALSE])
  unlist(lapply(1:3, function(k) {
    fit <- glm(d$y[fold != k] ~ 0 + design[fold != k, ], binomial, control = list(epsilon = 1e-12))
    plogis(design[fold == k, , drop = FALSE] %*% coef(fit))
  }))
}), "fitted.csv", row.names = FALSE)
"""


def test_formula_predictions_match_r_glm(tmp_path):
    FRAME.to_csv(tmp_path / "data.csv")
    lines = [f"{r_formula or formula}\n" for formula, r_formula in R_EQUIVALENTS.items()]
    (tmp_path / "formulas.txt").write_text("".join(lines))
    run_r(R_SCRIPT, cwd=tmp_path)
    fitted = pd.read_csv(tmp_path / "fitted.csv").to_numpy().T
    for formula, expected in zip(R_EQUIVALENTS, fitted, strict=True):
        assert predict_formula(formula) == approx(expected, abs=1e-6), formula


# Each invalid formula, and a pattern that its error message matches.
INVALID_FORMULAS = {
    "x + x**2": r"I\(x\*\*2\)",
    "x + x^2": r"I\(x\*\*2\)",
    "x + x*x": r"I\(x\*\*2\)",
    "z + x:x": r"I\(x\*\*2\)",
    "x * (z + x)": r"I\(x\*\*2\)",
    "exp(x)**2": r"I\(exp\(x\)\*\*2\)",
    "I(x^2)": "not a power",
    "x - z": "z is not there to remove",
    "C(g, levels=['p', 'q', 'rr'])": "holds 'r'.*'rr'",
    "C(code, levels=[1, 2, 3])": "holds 4",
    "ns(x)": "either df or knots",
    "ns(code, df=9)": "distinct knots",
    "rcs(x, 4)": re.escape(RCS_REPLACEMENT),
    "x / z": r"I\(x / z\)",
    "z ~ x": "the outcome is 'y'",
    "I(y == 1) ~ x": "only the right-hand side",
    "I(x.mean())": "one value a row",
    "g.map({'p': 'one'})": "no category",
    "x:offset(z)": "offset",
}


@pytest.mark.parametrize("formula", INVALID_FORMULAS)
def test_invalid_formula_raises_at_every_entry_point(formula, cli):
    with pytest.raises(InputError, match=INVALID_FORMULAS[formula]) as error_info:
        predict_formula(formula)
    with pytest.raises(InputError, match=INVALID_FORMULAS[formula]):
        attribute(formula, FRAME, "y")
    FRAME.to_csv("raw.csv")
    stderr = cli.error("evaluate", "raw.csv", "--outcome", "y", "--formula", formula)
    assert error_info.value.problem[:20] in stderr


def test_transform_uses_only_observed_values():
    x = FRAME["x"].mask(np.arange(N_ROWS) % 3 == 1)
    above = (x > np.nanmedian(x)).astype(float).mask(x.isna())
    frame = FRAME.assign(x=x, above=above)
    expected = predict_formula("above + z", frame, missing="impute")
    assert predict_formula("I(x > x.median()) + z", frame, missing="impute") == approx(expected)


@pytest.mark.parametrize("missing", ["raise", "drop", "impute"])
@pytest.mark.parametrize("term", ["I(x.isna())", "I(x.fillna(0))", "np.isnan(x)"])
def test_term_that_detects_missing_values_raises(term, missing):
    with pytest.raises(InputError, match="cannot detect or fill missing values"):
        predict_formula(f"z + {term}", FRAME.assign(x=FRAME["x"].mask(Y == 1)), missing=missing)


def test_nesting_within_binary_or_categorical_column_is_accepted():
    frame = FRAME.assign(d=FRAME["a"] * 1)
    assert predict_formula("d / z", frame) == approx(predict_formula("d + d:z", frame))
    assert predict_formula("C(code) / z") == approx(predict_formula("C(code) + C(code):z"))


def test_sqrt_is_available_without_numpy_prefix():
    assert predict_formula("sqrt(code)") == approx(
        predict_formula("r", FRAME.assign(r=FRAME["code"] ** 0.5))
    )


def test_features_selects_terms_by_their_original_text():
    result = attribute("x + I(x**2) + z", FRAME, "y", features=["I(x**2)", "z"])
    assert set(result.table["feature"]) == {"I(x**2)", "z"}
    assert result.total == approx(attribute("I(x**2) + z", FRAME, "y").total)


def test_interaction_note_appears_unless_grouped_with_main_effects():
    assert "share of 'a:b' includes" in " ".join(attribute("a * b + w", FRAME, "y").notes)
    grouped = attribute("a * b + w", FRAME, "y", features={"ab": ["a", "b", "a:b"], "w": "w"})
    assert "share of" not in " ".join(grouped.notes)


def test_booleans_with_missing_values_add_as_integers():
    frame = FRAME.astype({"a": "boolean", "b": object})
    frame.loc[5, "a"] = pd.NA
    frame.loc[9, "b"] = None
    total = (FRAME["a"] * 1.0 + FRAME["b"]).mask(FRAME.index.isin([5, 9]))
    expected = predict_formula("total", FRAME.assign(total=total), missing="impute")
    assert predict_formula("I(a + b)", frame, missing="impute") == approx(expected)


def test_column_varying_only_by_rounding_error_is_constant():
    ones = np.where(Y, 1.0, 1 - 2**-53)
    assert predict_formula("x + ones", FRAME.assign(ones=ones)) == approx(
        predict_with_sklearn(X[:, 0]), abs=1e-6
    )
    table = attribute(make_converged_logistic(C=1e12), np.column_stack([X[:, 0], ones]), Y).table
    assert table["alone"][1] == approx(0, abs=1e-6)


def test_constant_term_produces_note():
    (note,) = cross_compare({"m": "x + I(g == 'P')"}, FRAME, "y").notes
    assert "I(g == 'P')\" is the same in every row" in note


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("level", ["a_first", "z_last"])
def test_separation_note_names_term_and_level(level, n_classes):
    y = Y + (n_classes - 2) * Y * (FRAME["code"] > 2)
    frame = FRAME.assign(g=FRAME["g"].mask((y == 0) & (FRAME.index % 10 == 0), level), y=y)
    for result in (cross_compare({"m": "x + h + g"}, frame, "y"), attribute("x + g", frame, "y")):
        assert f"separation in the term g, at '{level}':" in " ".join(result.notes)
    leaky = frame.assign(d=y + X[:, 1] / 20)
    assert "the term d" in " ".join(cross_compare({"m": "h + d"}, leaky, "y").notes)


def make_unseen_level_table(seed):
    """Return a table whose last fold has an unseen level and an unseen pair of levels.

    With an odd `seed`, the columns g, k and x also have missing values.
    """
    rng = np.random.default_rng(seed)
    is_last_fold = np.arange(N_ROWS) >= 400
    frame = FRAME.assign(g=rng.choice(list("pqrs"), N_ROWS), k=rng.choice(list("klmn"), N_ROWS))
    frame.loc[is_last_fold & (rng.random(N_ROWS) < 0.1), "g"] = "new"
    frame.loc[~is_last_fold & (frame["g"] == "p") & (frame["k"] == "k"), "k"] = "l"
    if seed % 2:
        for name in "gkx":
            frame[name] = frame[name].mask(rng.random(N_ROWS) < 0.05)
    return frame


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "equivalent_formulas",
    [
        ["g * x", "g / x", "0 + g + g:x", "C(g, contr.sum) * x"],
        ["g * k + x", "g:k + x", "g / k + x", "C(g, contr.helmert) * k + x"],
        ["g * x + g * k", "g / x + g / k"],
        ["h * x * z"],
    ],
)
def test_imputed_predictions_are_invariant_to_contrast_coding(seed, equivalent_formulas):
    frame = make_unseen_level_table(seed)
    renamed = frame.replace({"g": {"r": "a", "new": "z"}, "k": {"m": "a"}, "h": {"v": "a"}})
    shifted = renamed.assign(x=frame["x"] + 7)
    predictions = []
    for formula, table in product(equivalent_formulas, (frame, shifted)):
        result = cross_compare({"m": formula}, table, "y", cv=FOLDS[2:], missing="impute")
        predictions.append(result.predictions["m"].to_numpy())
    for actual in predictions[1:]:
        assert actual == approx(predictions[0], abs=1e-6)


def test_unseen_level_gets_mean_intercept_and_slope():
    frame = make_unseen_level_table(0)
    train, test = FOLDS[2]
    unseen_rows = frame.iloc[test].query("g == 'new'")
    logits = np.zeros(len(unseen_rows))
    for _, level_rows in frame.iloc[train].groupby("g"):
        estimator = make_converged_logistic(C=1e12).fit(level_rows[["x"]], level_rows["y"])
        logits += len(level_rows) / len(train) * estimator.decision_function(unseen_rows[["x"]])
    actual = cross_compare({"m": "g / x"}, frame, "y", cv=FOLDS[2:]).predictions["m"]
    assert actual[unseen_rows.index].to_numpy() == approx(expit(logits), abs=1e-6)


def test_unseen_level_pair_gets_additive_effects():
    frame = make_unseen_level_table(0)
    train, test = FOLDS[2]
    frequencies = frame.iloc[train].groupby(["g", "k"])["y"].transform("mean")
    columns = pd.get_dummies(frame[["g", "k"]], dtype=float)
    effects = np.linalg.lstsq(columns.iloc[train], logit(frequencies))[0]
    unseen_rows = frame.iloc[test].query("g == 'p' and k == 'k'").index
    actual = cross_compare({"m": "g * k"}, frame, "y", cv=FOLDS[2:]).predictions["m"][unseen_rows]
    assert len(unseen_rows) > 5
    assert actual.to_numpy() == approx(expit(columns.loc[unseen_rows] @ effects), abs=1e-6)


def test_level_with_zero_training_weight_is_unseen():
    weights = 1.0 * ((FRAME["g"] != "p") | (np.arange(N_ROWS) >= 400))
    weighted_row_folds = [(np.flatnonzero(weights[:400]), FOLDS[2][1])]
    actual = cross_compare({"m": "g + x"}, FRAME, "y", cv=FOLDS[2:], sample_weight=weights)
    expected = cross_compare({"m": "g + x"}, FRAME, "y", cv=weighted_row_folds)
    assert actual.predictions.to_numpy() == approx(expected.predictions.to_numpy(), abs=1e-6)


def test_overflowing_product_raises():
    with pytest.raises(InputError, match="the term x:z is not finite"):
        predict_formula("x:z", FRAME.assign(x=FRAME["x"] * 1e200, z=FRAME["z"] * 1e200))


@pytest.mark.parametrize("formula", ["g * k * h", "g / k / h", "g:k:h", "h * k * g"])
def test_unseen_pair_in_three_way_interaction_gets_additive_effects_by_level(formula):
    # The log-odds are additive in g and k at each level of h, and the counts match them exactly.
    patterns = pd.MultiIndex.from_product([list("pqr"), list("klm"), list("uv")], names=list("gkh"))
    patterns = patterns.to_frame(index=False)
    g_codes = pd.factorize(patterns["g"])[0]
    k_codes = pd.factorize(patterns["k"])[0]
    odds = 2.0 ** np.where(patterns["h"] == "u", g_codes - k_codes, k_codes - 1 + (g_codes == 2))
    events = patterns.loc[patterns.index.repeat((8 * odds).astype(int))]
    nonevents = patterns.loc[patterns.index.repeat(8)]
    frame = pd.concat([events, nonevents], keys=[1, 0], names=["y", "pattern"]).reset_index()
    is_unseen = (frame["g"] == "p") & (frame["k"] == "l")
    cv = [(np.flatnonzero(~is_unseen), np.flatnonzero(is_unseen))]
    actual = cross_compare({"m": formula}, frame, "y", cv=cv).predictions["m"].to_numpy()
    assert actual == approx((odds / (1 + odds))[frame.loc[is_unseen, "pattern"]], abs=1e-6)


def test_spaces_inside_quotes_distinguish_terms():
    frame = FRAME.assign(g=FRAME["g"].replace({"p": "a b", "q": "ab"}))
    formula = "I(g == 'a b') + I(g == 'ab')"
    term = "I(g=='a b')"
    result = attribute(formula, frame, "y", features=[term])
    assert result.total == approx(attribute(term, frame, "y").total)


LARGE_OFFSET = 10**17
LARGE_CODES = FRAME[["x", "y"]].assign(code=FRAME["code"] + LARGE_OFFSET)


@pytest.mark.parametrize(
    ("formula", "small_code_formula"),
    [
        ("C(code) * x", "C(code) * x"),
        (f"I(code == {LARGE_OFFSET + 2})", "I(code == 2)"),
        (f"I(code.isin([{LARGE_OFFSET + 1}]))", "I(code == 1)"),
        ("C(code % 2)", "C(code % 2)"),
        (f"np.log(code - {LARGE_OFFSET})", "np.log(code)"),
        (f"I((code - {LARGE_OFFSET})**2 * 10**30)", "I(code**2)"),
    ],
)
def test_large_integer_codes_stay_distinct(formula, small_code_formula):
    assert predict_formula(formula, LARGE_CODES) == approx(predict_formula(small_code_formula))


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_large_integer_codes_with_missing_values_stay_distinct(convert):
    is_missing = FRAME.index % 9 == 0
    small = FRAME.assign(code=FRAME["code"].mask(is_missing))
    large = LARGE_CODES.assign(code=LARGE_CODES["code"].astype("Int64").mask(is_missing))
    table = convert(large)
    if convert is pa.table:
        table = table.replace_schema_metadata()
    actual = predict_formula("C(code)", table, missing="impute")
    assert actual == approx(predict_formula("C(code)", small, missing="impute"))


def test_large_float_codes_raise():
    with pytest.raises(InputError, match="distinct codes round to one value"):
        predict_formula("C(code)", LARGE_CODES.astype(float))


def test_command_line_keeps_large_integer_codes_distinct(cli):
    arguments = ["evaluate", "raw.csv", "--outcome", "y", "--formula", "C(code)"]
    LARGE_CODES.to_csv("raw.csv", index=False)
    expected = cross_compare({"m": "C(code)"}, FRAME, "y").table["imv"][0]
    assert cli.rows(*arguments)[0]["imv"] == approx(expected)

    # The CSV parser reads integers with an empty cell as floats.
    is_missing = FRAME.index == 0
    codes = LARGE_CODES["code"].astype("Int64").mask(is_missing)
    LARGE_CODES.assign(code=codes).to_csv("raw.csv", index=False)
    assert "--categorical" in cli.error(*arguments)
    small = FRAME.assign(code=FRAME["code"].mask(is_missing))
    expected = cross_compare({"m": "C(code)"}, small, "y", missing="impute").table["imv"][0]
    assert cli.rows(*arguments, "--categorical", "code")[0]["imv"] == approx(expected)
