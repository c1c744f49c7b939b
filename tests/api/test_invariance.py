"""All entry points agree, are invariant to irrelevant changes, and reject invalid input."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import reference
import sklearn
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import VotingClassifier
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support import make_converged_logistic, require_tool

import imvpy
from imvpy import (
    AblationIMV,
    Accumulator,
    BinaryIMV,
    InputError,
    MulticlassIMV,
    attribute,
    compare,
    cross_compare,
    imv_scorer,
)

Y, _, P = reference.make_binary_data(90)
# Multiples of 1/128 are exact in every floating-point type.
P = np.round(P * 128).clip(1, 127) / 128
PREVALENCE = Y.mean()
EXPECTED_IMV = reference.compute_imv(Y, PREVALENCE, P)


class PassthroughClassifier(ClassifierMixin, BaseEstimator):
    """Returns its input as the probability of the second class."""

    def __init__(self, classes):
        self.classes = classes
        self.classes_ = np.array(classes)

    def predict_proba(self, X):
        return np.column_stack([1 - np.asarray(X), X])


def score_with_vanilla_imv(y, p, **options):
    return imvpy.vanilla_imv(PREVALENCE, p, y, **options)


def score_with_likelihoods(y, p, **options):
    return imvpy.imv_from_likelihoods(imvpy.ll(y, PREVALENCE, **options), imvpy.ll(y, p, **options))


def score_with_compare(y, p, **options):
    return compare(y, {"m": p}, **options).table["imv"].item()


def score_with_matrix(y, p, **options):
    return compare(y, {"null": PREVALENCE, "m": p}, **options).matrix().loc["m", "null"]


def score_with_accumulator(y, p, **options):
    return Accumulator(**options).update(y, {"m": p}).result().table["imv"].item()


def score_with_ablation(y, p, **options):
    frames = {"null": {"y": y, "p": PREVALENCE}, "m": {"y": y, "p": p}}
    return AblationIMV.calculate_imv_matrix(frames, "y", "p", **options).loc["m", "null"]


SCORING_FUNCTIONS = {
    "vanilla_imv": score_with_vanilla_imv,
    "ll": score_with_likelihoods,
    "compare": score_with_compare,
    "matrix": score_with_matrix,
    "Accumulator": score_with_accumulator,
    "AblationIMV": score_with_ablation,
}
parametrize_scoring = pytest.mark.parametrize(
    "score", SCORING_FUNCTIONS.values(), ids=SCORING_FUNCTIONS
)

CONTAINERS = {
    "list": np.ndarray.tolist,
    "tuple": tuple,
    "object": lambda a: a.astype(object),
    "column": lambda a: a[:, None],
    "strided": lambda a: np.repeat(a, 2)[::2],
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "float32": lambda a: a.astype(np.float32),
    "float16": lambda a: a.astype(np.float16),
    "masked": np.ma.array,
    "pandas": lambda a: pd.Series(a, index=np.arange(len(a)) * 3 + 5),
    "frame": pd.DataFrame,
    "nullable": lambda a: pd.Series(a).convert_dtypes(),
    "arrow-backed": lambda a: pd.Series(a).convert_dtypes(dtype_backend="pyarrow"),
    "categorical": lambda a: pd.Series(a, dtype="category"),
    "polars": pl.Series,
    "arrow": pa.array,
    "chunked": lambda a: pa.chunked_array([a[:7], a[7:]]),
    "dictionary": lambda a: pa.array(a).dictionary_encode(),
}
LABEL_PAIRS = {
    "bool": (False, True),
    "words": ("No", "YES"),
    "truth": ("false", "True"),
    "text": ("well", "ill"),
    "one-two": (2, 1),
    "flipped": (1, 0),
    "signs": (-1, 1),
    "fractions": (1.5, 0.5),
    "dates": (np.datetime64("2020-01-01", "s"), np.datetime64("2010-01-01", "s")),
}


@parametrize_scoring
@pytest.mark.parametrize("convert", CONTAINERS.values(), ids=CONTAINERS)
def test_score_is_invariant_to_container_type(score, convert):
    assert score(convert(Y), convert(P)) == approx(EXPECTED_IMV, abs=1e-12)


@parametrize_scoring
@pytest.mark.parametrize("label_type", LABEL_PAIRS)
@pytest.mark.parametrize(
    "convert",
    [np.asarray, pd.Series, pd.Categorical, pa.array],
    ids=lambda convert: convert.__name__,
)
def test_score_is_invariant_to_label_type(score, label_type, convert):
    labels = LABEL_PAIRS[label_type]
    options = {}
    if label_type not in ("bool", "words", "truth"):
        options["pos_label"] = labels[1]
    assert score(convert(np.array(labels)[Y]), P, **options) == approx(EXPECTED_IMV, abs=1e-12)


@parametrize_scoring
def test_score_accepts_mixed_case_polars_labels(score):
    words = np.array([["no", "yes"], ["NO", "Yes"]])[np.arange(len(Y)) % 2, Y]
    for dtype in (pl.String, pl.Categorical, pl.Enum(["yes", "Yes", "no", "NO", "unused"])):
        assert score(pl.Series(words, dtype=dtype), P) == approx(EXPECTED_IMV, abs=1e-12)


@parametrize_scoring
def test_score_accepts_torch_tensors(score):
    require_tool("torch")
    import torch

    p = torch.tensor(P, dtype=torch.bfloat16, requires_grad=True)
    assert score(torch.tensor(Y), p[:, None]) == approx(EXPECTED_IMV, abs=1e-12)


@parametrize_scoring
def test_score_accepts_permuted_read_only_arrays(score):
    order = np.random.default_rng(0).permutation(len(Y))
    y = Y[order]
    p = P[order]
    y.flags.writeable = p.flags.writeable = False
    assert score(y, p) == approx(EXPECTED_IMV, abs=1e-12)


def test_entry_points_with_class_columns_agree():
    model = np.column_stack([1 - P, P])
    baseline = np.tile([1 - PREVALENCE, PREVALENCE], (len(Y), 1))
    frame = pd.DataFrame({"y": Y, "x": P})
    evaluator = MulticlassIMV(frame, "y", make_converged_logistic)
    actual = [
        compare(Y, {"m": model}).overall["imv"].item(),
        imv_scorer()(PassthroughClassifier([0, 1]), P, Y),
        imv_scorer()(PassthroughClassifier(["z", "a"]), P, np.array(["z", "a"])[Y]),
        *evaluator.one_vs_all_single_fold(frame, "y", baseline, model)["imv"],
        evaluator.multinominal_imv_matrix(frame, "y", baseline, model).iloc[0, 1],
    ]
    assert actual == approx([EXPECTED_IMV] * 6, abs=1e-12)


def test_cli_matches_reference(cli):
    pd.DataFrame({"y": Y, "p": P}).to_csv("p.csv")
    assert cli.rows("compare", "p.csv", "--outcome", "y")[0]["imv"] == approx(
        EXPECTED_IMV, abs=1e-12
    )


def inject_value(values, replacement):
    """Return `values` as a list, with `replacement` in rows 7 and 50."""
    values = list(values)
    values[7] = values[50] = replacement
    return values


@parametrize_scoring
@pytest.mark.parametrize(
    ("y", "p", "message"),
    [
        (Y, inject_value(P, 1.2), "row 7: 1.2 is not a probability"),
        (Y, inject_value(P, -1e-9), "row 7: -1e-09"),
        (Y, inject_value(P, np.inf), "row 7: inf"),
        (Y, inject_value(P, "0.4"), "row 7: '0.4' is not a number"),
        (Y, inject_value(P, np.nan), "row 7: the value is missing"),
        (Y, inject_value(P, None), "row 7: the value is missing"),
        (Y, pd.Series(inject_value(P, pd.NA), dtype="Float64"), "row 7: the value is missing"),
        (Y, pl.Series(inject_value(P, None)), "row 7: the value is missing"),
        (Y, pa.array(inject_value(P, None)), "row 7: the value is missing"),
        (Y, np.ma.array(P, mask=inject_value([0] * 90, 1)), "row 7: the value is missing"),
        (inject_value(Y, np.nan), P, "row 7: the value is missing"),
        (pd.Series(inject_value(Y == 1, pd.NA), dtype="boolean"), P, "row 7: the value is missing"),
        (
            pa.chunked_array([pa.array(inject_value(Y, None)).dictionary_encode()]),
            P,
            "row 7: the value is missing",
        ),
        (
            inject_value(np.array(["no", "yes"])[Y].tolist(), np.nan),
            P,
            "row 7: the value is missing",
        ),
        (inject_value(Y, 2), P, "row 7: 2 is a third label"),
        (inject_value(Y, -1), P, "row 7: -1 is a third label"),
        (inject_value(Y, 0.5), P, "row 7: 0.5 is a third label"),
        (Y + 1, P, "labels are [12], [12].*pos_label"),
        (np.array(["ill", "well"])[Y], P, "'ill'.*pos_label"),
        (Y, P[:-1], "length is 89"),
        (Y, P[:1], "length is 1"),
        ([], [], "empty"),
        (pd.Series(Y), pd.Series(P)[::-1], "not aligned.*reindex"),
        (pd.Series(Y, index=range(5, 95)), pd.Series(P, index=range(6, 96)), "not aligned"),
    ],
)
def test_score_rejects_invalid_input(score, y, p, message):
    with pytest.raises(InputError, match=message):
        score(y, p)


@parametrize_scoring
def test_default_index_is_aligned_by_position(score):
    assert score(pd.Series(Y, index=range(500, 410, -1)), pd.Series(P)) == approx(EXPECTED_IMV)


def test_error_reports_first_invalid_row_regardless_of_block_order():
    y, _, p = reference.make_binary_data(900_000)
    p[[400_000, 899_999]] = 2
    with pytest.raises(InputError, match="row 400000"):
        compare(y, {"m": p}, by=np.arange(len(y))[::-1] // 300_000)


ARBITRARY_VALUES = st.one_of(
    st.floats(), st.none(), st.booleans(), st.integers(-1, 2), st.sampled_from(["yes", "0.5", ""])
)


@given(
    st.lists(
        st.tuples(
            st.one_of(*[st.sampled_from([0, 1])] * 3, ARBITRARY_VALUES),
            st.one_of(st.floats(0, 1), ARBITRARY_VALUES),
        ),
        max_size=4,
    )
)
def test_arbitrary_input_gives_correct_log_loss_or_input_error(rows):
    y = [label for label, _ in rows]
    p = [probability for _, probability in rows]
    has_valid_labels = all(label in (0, 1, "yes") for label in y)
    has_valid_probabilities = all(isinstance(value, int | float) and 0 <= value <= 1 for value in p)
    if rows and has_valid_labels and has_valid_probabilities:
        expected = reference.compute_log_likelihoods([label in (1, "yes") for label in y], p).mean()
        assert np.log(imvpy.ll(y, p)) == approx(expected, abs=1e-9)
        assert compare(y, {"m": p}).table["log_loss"].item() == approx(-expected, abs=1e-9)
    else:
        with pytest.raises(InputError):
            imvpy.ll(y, p)
        with pytest.raises(InputError):
            compare(y, {"m": p})


X, OUTCOME = reference.make_feature_data(150, 3)
FRAME = pd.DataFrame(X, columns=["a", "constant", "c"])
SPLITS = list(KFold(3, shuffle=True, random_state=1).split(X))
POOLED_IMV = reference.compute_subset_imv(make_converged_logistic, X, OUTCOME, SPLITS, range(3))
MEAN_FOLD_IMV = np.mean(
    [
        reference.compute_subset_imv(make_converged_logistic, X, OUTCOME, [split], range(3))
        for split in SPLITS
    ]
)


def append_outcome(table, y):
    if isinstance(table, pa.Table):
        return table.append_column("y", pa.array(y))
    if isinstance(table, pl.DataFrame):
        return table.with_columns(y=pl.Series(y))
    return table.assign(y=y)


def permute_splits(order):
    """Return `SPLITS` as indices into the rows permuted by `order`."""
    inverse = np.argsort(order)
    return [(inverse[train], inverse[test]) for train, test in SPLITS]


def fit_with_cross_compare(X, y, column="imv", **options):
    result = cross_compare({"m": make_converged_logistic}, X, y, cv=SPLITS, **options)
    return result.table[column].item()


def fit_with_attribute(X, y, **options):
    return attribute(make_converged_logistic(), X, y, cv=SPLITS, **options).total


def fit_with_multiclass_imv(X, y, **options):
    frame = append_outcome(X, y)
    evaluator = MulticlassIMV(frame, "y", make_converged_logistic, 3, random_state=1, **options)
    return evaluator.k_fold_one_vs_all()[1][0]


def fit_with_binary_imv(X, y, **options):
    frame = append_outcome(X, y)
    evaluator = BinaryIMV(
        frame, "y", None, make_converged_logistic, n_splits=3, random_seed=1, **options
    )
    return list(evaluator.run_evaluation().values())[-1][0]


FITTING_CASES = {
    "cross_compare": (POOLED_IMV, fit_with_cross_compare),
    "attribute": (POOLED_IMV, fit_with_attribute),
    "fold_mean": (MEAN_FOLD_IMV, partial(fit_with_cross_compare, column="fold_mean")),
    "MulticlassIMV": (MEAN_FOLD_IMV, fit_with_multiclass_imv),
    "BinaryIMV": (MEAN_FOLD_IMV, fit_with_binary_imv),
}


@pytest.mark.parametrize(("expected", "fit"), FITTING_CASES.values(), ids=FITTING_CASES)
def test_fitting_is_invariant_to_container_label_type_and_n_jobs(expected, fit):
    original = FRAME.copy()
    tables = (FRAME, pd.DataFrame(X), pl.from_pandas(FRAME), pa.table(FRAME))
    actual = [fit(table, OUTCOME) for table in tables]
    actual += [fit(FRAME, np.array(labels)[OUTCOME]) for labels in LABEL_PAIRS.values()]
    actual.append(fit(FRAME, OUTCOME, n_jobs=2))
    assert actual == approx([expected] * len(actual), abs=1e-6)
    pd.testing.assert_frame_equal(FRAME, original)


def test_fitting_with_fixed_folds_is_invariant_to_row_order():
    order = np.random.default_rng(0).permutation(len(X))
    splits = permute_splits(order)
    model = make_converged_logistic()
    total = attribute(model, X[order], OUTCOME[order], cv=splits).total
    assert total == approx(POOLED_IMV, abs=1e-6)
    actual = cross_compare({"m": model}, X[order], OUTCOME[order], cv=splits).table
    expected = cross_compare({"m": model}, X, OUTCOME, cv=SPLITS).table
    pd.testing.assert_frame_equal(actual, expected, atol=1e-7)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_results_are_invariant_to_weight_scale(scale):
    groups = np.arange(150) % 50

    def compute_tables(weights):
        return [
            compare(Y, {"m": P}, sample_weight=weights[:90], groups=groups[:90]).table,
            cross_compare(
                {"m": "a + c"}, FRAME, OUTCOME, sample_weight=weights, groups=groups
            ).table,
            attribute("a + c", FRAME, OUTCOME, sample_weight=weights).table,
            pd.DataFrame([imv_scorer()(PassthroughClassifier([0, 1]), P, Y, weights[:90])]),
        ]

    weights = 1.0 + np.arange(150) % 4
    unscaled_tables = compute_tables(weights)
    for unscaled, scaled in zip(unscaled_tables, compute_tables(weights * scale), strict=True):
        pd.testing.assert_frame_equal(unscaled, scaled, atol=1e-9)


def test_scalar_outcome_is_one_observation():
    expected = reference.compute_imv([1], 0.5, 0.8)
    for y in (1, True, np.float64(1), "yes"):
        assert imvpy.vanilla_imv(0.5, 0.8, y) == approx(expected)
    assert compare(1, {"b": 0.5, "m": 0.8}, baseline="b").table["imv"].item() == approx(expected)


DATA_DEPENDENT_FORMULAS = [
    "I(a > a.median()) + c",
    "bs(a, df=4) + center(c)",
    "scale(a):c",
    "C(a > a.mean()) * c",
]


@given(formula=st.sampled_from(DATA_DEPENDENT_FORMULAS), order=st.permutations(range(150)))
@settings(max_examples=16)
def test_formula_with_imputation_is_invariant_to_row_order(formula, order):
    frame = FRAME.assign(a=FRAME["a"].mask(np.arange(150) % 3 == 0), y=OUTCOME)
    for run in (partial(cross_compare, {"m": formula}), partial(attribute, formula)):
        original = run(frame, "y", cv=SPLITS, missing="impute").table
        permuted = run(frame.iloc[order], "y", cv=permute_splits(order), missing="impute").table
        pd.testing.assert_frame_equal(original, permuted, atol=1e-6)


IDENTITY_WRAPPERS = {
    "pipeline": lambda model: make_pipeline(FunctionTransformer(), make_pipeline(model)),
    "search": lambda model: GridSearchCV(make_pipeline(model), {}, cv=2, scoring="neg_log_loss"),
    "vote": lambda model: VotingClassifier(
        [("a", model), ("b", make_pipeline(model))], voting="soft"
    ),
}


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("wrap", IDENTITY_WRAPPERS.values(), ids=IDENTITY_WRAPPERS)
def test_weighted_fit_is_invariant_to_identity_meta_estimator(wrap, routing):
    weights = np.where(OUTCOME, 4.0, 1.0)
    expected = reference.compute_subset_imv(
        make_converged_logistic, X, OUTCOME, SPLITS, range(3), weights
    )
    options = {"cv": SPLITS, "sample_weight": weights, "groups": np.arange(150)}
    with sklearn.config_context(enable_metadata_routing=routing):
        comparison = cross_compare({"m": wrap(make_converged_logistic())}, X, OUTCOME, **options)
        attribution = attribute(wrap(make_converged_logistic()), X, OUTCOME, **options)
        assert comparison.table["imv"].item() == approx(expected)
        assert attribution.total == approx(expected)


@given(
    split_points=st.lists(st.integers(0, 120), max_size=5).map(sorted),
    column_order=st.permutations(range(3)),
    contrast=st.sampled_from(["one_vs_rest", "pairwise", "threshold"]),
    seed=st.integers(0, 1000),
)
def test_class_order_check_is_invariant_to_batching(split_points, column_order, contrast, seed):
    codes, weak, _ = reference.make_multiclass_data(120, 3, seed)
    y = pd.Categorical.from_codes(codes, ["low", "mid", "high"], ordered=True)
    probabilities = weak[:, column_order]

    def compute_imvs_or_error(batches):
        accumulator = Accumulator(contrast=contrast)
        try:
            for rows in batches:
                accumulator.update(y[rows], {"m": probabilities[rows]})
            return accumulator.result().table["imv"].tolist()
        except InputError as error:
            return error.problem

    actual = compute_imvs_or_error(np.split(np.arange(120), split_points))
    assert actual == approx(compute_imvs_or_error([slice(None)]), abs=1e-9)
