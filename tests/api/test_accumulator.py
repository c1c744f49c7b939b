"""`Accumulator`: batches and merges give the result of `compare`."""

import pickle

import numpy as np
import pandas as pd
import pytest
import reference
import sample_data
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sample_data import CLASS_CODES, CLASS_MODELS
from support import assert_same_comparison

from imvpy import Accumulator, InputError, compare

N_ROWS = 400
Y, OLD, NEW = reference.make_binary_data(N_ROWS)
RNG = np.random.default_rng(1)
METADATA = {
    "sample_weight": RNG.lognormal(size=N_ROWS),
    "groups": RNG.integers(40, size=N_ROWS).astype(str),
    # Sorted, so that some subgroups are absent from the first batches.
    "by": np.sort(RNG.choice(["north", "south", "west"], N_ROWS)),
}
SPLIT_POINTS = st.lists(st.integers(0, N_ROWS), max_size=6).map(sorted)
CONTRASTS = st.sampled_from(["one_vs_rest", "pairwise", "threshold"])


def select_rows(columns, rows):
    return {name: values[rows] for name, values in columns.items()}


def accumulate_and_merge(y, models, metadata, split_points, rng, **options):
    """Assign shuffled batches to three accumulators at random, then pickle and merge them."""
    batches = np.split(np.arange(len(y)), split_points)
    rng.shuffle(batches)
    accumulators = [Accumulator(**options) for _ in range(3)]
    for rows in batches:
        accumulator = rng.choice(accumulators)
        accumulator.update(y[rows], select_rows(models, rows), **select_rows(metadata, rows))
    first, second, third = pickle.loads(pickle.dumps(accumulators))
    return first.merge(second.merge(third)).result()


@given(
    split_points=SPLIT_POINTS,
    parameters=st.sets(st.sampled_from(list(METADATA))),
    baseline=st.sampled_from(["prevalence", "old", "previous"]),
    rng=st.randoms(use_true_random=False),
)
def test_merged_batches_match_compare(split_points, parameters, baseline, rng):
    models = {"old": OLD, "new": NEW}
    metadata = {parameter: METADATA[parameter] for parameter in parameters}
    actual = accumulate_and_merge(Y, models, metadata, split_points, rng, baseline=baseline)
    assert_same_comparison(actual, compare(Y, models, baseline=baseline, **metadata))


@given(split_points=SPLIT_POINTS, contrast=CONTRASTS, rng=st.randoms(use_true_random=False))
def test_batches_with_absent_classes_match_compare(split_points, contrast, rng):
    y, _, p = reference.make_multiclass_data(N_ROWS, 4)
    models = {"m": p[y.argsort()]}
    y = np.sort(y)
    metadata = {"groups": METADATA["groups"]}
    actual = accumulate_and_merge(y, models, metadata, split_points, rng, contrast=contrast)
    assert_same_comparison(actual, compare(y, models, contrast=contrast, **metadata))


@pytest.mark.parametrize(
    "design",
    [
        {},
        {"groups": sample_data.GROUPS},
        {"strata": sample_data.ROWS % 4},
        {"strata": sample_data.ROWS % 4, "groups": sample_data.GROUPS},
    ],
)
def test_joint_inference_from_batches_matches_compare(design):
    design = design | {"by": sample_data.ROWS // 7 % 3, "sample_weight": sample_data.WEIGHTS}
    expected = compare(CLASS_CODES, CLASS_MODELS, contrast="threshold", **design)
    accumulator = Accumulator(contrast="threshold")
    for rows in np.array_split(np.argsort(-design["by"], kind="stable"), 5):
        models = select_rows(CLASS_MODELS, rows)
        accumulator.update(CLASS_CODES[rows], models, **select_rows(design, rows))
    actual = pickle.loads(pickle.dumps(accumulator.result()))
    pd.testing.assert_frame_equal(actual.overall, expected.overall)
    for method in ("ranking", "differences", "across_subgroups"):
        pd.testing.assert_frame_equal(
            getattr(actual, method)(), getattr(expected, method)(), atol=1e-6
        )


def test_batches_match_reference_interval():
    accumulator = Accumulator(baseline="old")
    weights = METADATA["sample_weight"]
    for rows in np.array_split(np.arange(N_ROWS), 7):
        models = {"old": OLD[rows], "new": NEW[rows]}
        accumulator.update(Y[rows], models, sample_weight=weights[rows])
    row = accumulator.result().table.iloc[0]
    assert row["imv"] == approx(reference.compute_imv(Y, OLD, NEW, weights), abs=1e-10)
    expected = reference.compute_interval(Y, OLD, NEW, weights)[:2]
    assert (row["ci_low"], row["ci_high"]) == approx(expected, abs=1e-6)


def test_pending_batch_is_copied_from_the_input_buffer():
    accumulator = Accumulator()
    buffer = np.empty((1, 3))
    for label, probabilities in zip(reference.ABC_Y, reference.ABC_P, strict=True):
        buffer[:] = probabilities
        accumulator.update([label], {"m": buffer})
    assert accumulator.result().table["imv"].tolist() == approx([0.450677] * 3, abs=1e-6)


def test_pickled_size_does_not_grow_with_row_count():
    accumulator = Accumulator()
    sizes = []
    for _ in range(50):
        sizes.append(len(pickle.dumps(accumulator.update(Y, {"new": NEW}, **METADATA))))
    assert sizes[-1] < 2 * sizes[0] + 1000


@pytest.mark.parametrize(
    ("y", "models", "metadata", "message"),
    [
        (Y, {"new": np.append(NEW[1:], 1.2)}, {}, "row 399.*1.2"),
        (Y, {"other": NEW}, {}, "its models are"),
        (Y, {"new": NEW}, {"groups": METADATA["groups"]}, "its inputs are"),
        (Y + 1, {"new": NEW}, {}, "labels"),
    ],
)
def test_rejected_batch_leaves_state_unchanged(y, models, metadata, message):
    accumulator = Accumulator().update(Y, {"new": NEW})
    expected = accumulator.result().table
    with pytest.raises(InputError, match=message):
        accumulator.update(y, models, **metadata)
    pd.testing.assert_frame_equal(accumulator.result().table, expected)


@pytest.mark.parametrize("parameter", ["groups", "by"])
def test_update_rejects_label_type_change_between_batches(parameter):
    text_labels = METADATA["groups"]
    accumulator = Accumulator().update(Y, {"new": NEW}, **{parameter: text_labels.astype(int)})
    with pytest.raises(InputError, match=f"{parameter}: its labels are numbers in one batch"):
        accumulator.update(Y, {"new": NEW}, **{parameter: text_labels})


def test_merge_does_not_modify_its_argument():
    other = Accumulator().update(Y, {"new": NEW})
    merged = Accumulator().merge(other).update(Y, {"new": NEW})
    assert other.result().table["n"].item() == N_ROWS
    assert merged.result().table["n"].item() == 2 * N_ROWS


def test_merge_rejects_different_settings():
    with pytest.raises(InputError, match="its logits is True"):
        Accumulator().update(Y, {"new": NEW}).merge(Accumulator(logits=True))


def test_result_requires_at_least_one_row():
    with pytest.raises(InputError, match="no rows"):
        Accumulator().result()
