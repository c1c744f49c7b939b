"""One-vs-rest entries of many classes, split into a dense part and a sparse part.

Nearly every entry is a nonevent of small probability. These form the dense part, which needs no
event indicator and, for float32 logits, no logarithm. The rest are listed, in float64.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from imvpy._core.softmax import Softmax
from imvpy._types import Array

# The largest probability in the dense part. At the float32 limit, the relative error of
# `compute_log_complements` is 9e-7, which is the spacing of float32 logits near 10.
_MAX_DENSE_PROBABILITY = {np.dtype(np.float32): 1 / 32, np.dtype(np.float64): 1 / 2}
# Over this many rows, each class's probability must vary by this factor, and each pair of models
# must differ by this much in log-probability, for the dense part to be float32.
_SAMPLE_ROWS = 16
_MIN_PROBABILITY_RATIO = 1.5
_MIN_MODEL_DIFFERENCE = 1e-4
# The classes on which models are compared for that.
_SIGNATURE_CLASSES = 32


class EntrySplit(NamedTuple):
    """One block of rows. The sparse part has the events and every entry with a large probability."""

    # Shape (n_models, n_rows, n_classes), clipped, and 0 in the sparse part.
    dense_probabilities: Array
    # The least of those probabilities before clipping.
    min_probability: float
    # The sparse part, of shape (n_entries,) and, for its unclipped probabilities, (n_models, n_entries).
    rows: Array
    classes: Array
    is_event: Array
    sparse_probabilities: Array

    def clear_sparse_part(self, values: Array) -> Array:
        """Set the sparse part of (..., n_rows, n_classes) `values` to 0, in place."""
        values[..., self.rows, self.classes] = 0
        return values

    def compute_sparse_log_likelihoods(self, epsilon: float) -> Array:
        likelihoods = np.abs(self.sparse_probabilities - ~self.is_event)
        return np.asarray(np.log(likelihoods.clip(epsilon, 1 - epsilon)))

    def compute_log_complements(self, out: Array | None = None) -> Array:
        """Return ``log(1 - dense_probabilities)``, in `out` if that is given."""
        probabilities = self.dense_probabilities
        result: Array
        if probabilities.dtype == np.float64:
            result = np.subtract(1, probabilities, out=out)
            return np.log(result, out=result)
        # The [2/1] Pade approximant, -p (6 - p) / (6 - 4 p), whose relative error is p**3 / 36.
        result = np.subtract(probabilities, 1.5, out=out)
        np.divide(1.125, result, out=result)
        result -= 0.25
        result *= probabilities
        return result


def _tolerates_float32(models: Sequence[Softmax], epsilon: float) -> bool:
    """Return whether rounding error is far below the sampling error of any comparison.

    That error vanishes for two equal models, and for a constant one that equals the prevalence.
    """
    n_rows = len(models[0].totals)
    rows = slice(None, None, max(1, n_rows // _SAMPLE_ROWS))
    signatures = []
    for numerators, totals, _ in models:
        sample = numerators[rows] * (1 / totals[rows]).astype(np.float32)
        maxima = sample.max(axis=0)
        if ((maxima < _MIN_PROBABILITY_RATIO * sample.min(axis=0)) & (maxima > epsilon)).any():
            return False
        signatures.append(np.log(maxima[:_SIGNATURE_CLASSES].clip(epsilon)))
    # Entry [i, j] is small if the models i and j are nearly equal.
    differences = np.abs(np.array(signatures)[:, None] - signatures).max(axis=-1)
    return bool(np.count_nonzero(differences < _MIN_MODEL_DIFFERENCE) == len(models))


def split_entries(
    models: Sequence[Softmax], codes: Array, epsilon: float, has_one_group: bool = True
) -> EntrySplit:
    """Split the entries of rows whose observed classes are `codes`."""
    dtype = np.result_type(*(model.numerators for model in models))
    # Rows of several subgroups say nothing of the variation within each.
    if dtype == np.float32 and not (has_one_group and _tolerates_float32(models, epsilon)):
        dtype = np.dtype(np.float64)
    probabilities = np.empty((len(models), *models[0].numerators.shape), dtype)
    is_sparse = np.zeros(probabilities.shape[1:], bool)
    is_sparse[np.arange(len(codes)), codes] = True
    min_probability = 1.0
    for output, model in zip(probabilities, models, strict=True):
        model.fill_probabilities(output)
        is_sparse |= output > _MAX_DENSE_PROBABILITY[dtype]
        min_probability = min(min_probability, float(output.min()))
    if min_probability < epsilon:
        probabilities.clip(epsilon, 1, out=probabilities)
    rows, classes = np.divmod(np.flatnonzero(is_sparse), probabilities.shape[-1])
    sparse_probabilities = np.array([model.take_probabilities(rows, classes) for model in models])
    is_event = codes[rows] == classes
    split = EntrySplit(
        probabilities, min_probability, rows, classes, is_event, sparse_probabilities
    )
    split.clear_sparse_part(probabilities)
    return split
