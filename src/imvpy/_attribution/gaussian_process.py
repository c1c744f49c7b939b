"""Sampled Shapley values, by Gaussian process regression from fitted subsets to unfitted ones.

The inputs of the process are each subset's members and its values under cheap surrogate models.
Standard errors are a leave-one-pair-out jackknife. See docs/attribution.md.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize

from imvpy._attribution.subset_sampling import (
    StratifiedShapleyRegression,
    SubsetSample,
    count_fixed_pairs,
    expand_pair_operator,
)
from imvpy._types import Array

# Hyperparameters are tuned on this many subsets, or on more if too few of them are random.
_TUNING_SUBSETS = 384
_MIN_RANDOM_TUNING_SUBSETS = 128
_MAX_TUNING_ITERATIONS = 15
_MAX_TRAINING_SUBSETS = 2048
# The number of kernel entries evaluated at once during prediction.
_BLOCK_ENTRIES = 1 << 17
_DIAGONAL_JITTER = 1e-9
# A surrogate whose standard deviation is no larger than this is treated as constant.
_MIN_SURROGATE_STD = 1e-12
# The fixed inverse squared length scale of the kernel term on surrogate values alone.
_FIXED_SURROGATE_DECAY = 0.2

# The upper Cholesky factor and its `lower` flag, as returned by `cho_factor`.
type _CholeskyFactor = tuple[Array, bool]


class _Hyperparameters[T](NamedTuple):
    """One value for each kernel hyperparameter, in the order of the optimiser's vector."""

    log_additive_variance: T
    log_local_variance: T
    log_membership_decay: T
    log_surrogate_decay: T
    log_surrogate_variance: T
    size_exponent: T
    log_noise_variance: T


_INITIAL_HYPERPARAMETERS = _Hyperparameters[float](
    log_additive_variance=-4,
    log_local_variance=-3,
    log_membership_decay=0,
    log_surrogate_decay=-2,
    log_surrogate_variance=-3,
    size_exponent=0.5,
    log_noise_variance=-9,
)
_HYPERPARAMETER_BOUNDS = _Hyperparameters[tuple[float, float]](
    log_additive_variance=(-14, 5),
    log_local_variance=(-14, 5),
    log_membership_decay=(-3, 3),
    log_surrogate_decay=(-7, 2),
    log_surrogate_variance=(-14, 4),
    size_exponent=(0, 2),
    log_noise_variance=(-16, 3),
)


class _KernelInputs(NamedTuple):
    """The terms of the kernel between two lists of subsets that no hyperparameter affects."""

    # Each has shape (n_rows, n_columns).
    membership_similarity: Array
    surrogate_product: Array
    surrogate_distance: Array
    # One plus each subset's size, of shapes (n_rows,) and (n_columns,).
    row_sizes: Array
    column_sizes: Array

    def compute_kernel(self, parameters: _Hyperparameters[float]) -> Array:
        """Return the covariance of the subsets' values, of shape (n_rows, n_columns)."""
        local_term = np.exp(
            np.exp(parameters.log_membership_decay) / 2 * (self.membership_similarity - 1)
            - np.exp(parameters.log_surrogate_decay) * self.surrogate_distance
        )
        # Values vary more among small subsets than among large ones.
        row_scales = self.row_sizes**-parameters.size_exponent
        column_scales = self.column_sizes**-parameters.size_exponent
        local_term *= (np.exp(parameters.log_local_variance) * row_scales)[:, None] * column_scales
        surrogate_variance = np.exp(parameters.log_surrogate_variance)
        kernel: Array = (
            local_term
            + surrogate_variance * np.exp(-_FIXED_SURROGATE_DECAY * self.surrogate_distance)
            + np.exp(parameters.log_additive_variance) * self.membership_similarity
            + self.surrogate_product
            + 1
        )
        return kernel

    def compute_gram_matrix(self, parameters: _Hyperparameters[float]) -> Array:
        """Return the kernel plus observation noise, for identical row and column subsets."""
        noise_scales = self.row_sizes ** (-2 * parameters.size_exponent)
        noise_variances = np.exp(parameters.log_noise_variance) * noise_scales + _DIAGONAL_JITTER
        return np.asarray(self.compute_kernel(parameters) + np.diag(noise_variances))


class _SubsetEmbedding:
    """The input coordinates of every sampled subset: weighted membership and surrogate values.

    `subsets` has shape (n_subsets, n_features), `values` (n_fitted_subsets,) and
    `surrogate_values` (n_surrogates, n_subsets).
    """

    def __init__(self, subsets: Array, values: Array, surrogate_values: Array) -> None:
        n_features = subsets.shape[1]
        # The fixed pairs are (empty, full), then (alone, omitted) for each feature.
        full_value = values[1]
        alone_values = values[2 : 2 + 2 * n_features : 2]
        omitted_values = values[3 : 2 + 2 * n_features : 2]

        # With redundant features, a subset's value is close to that of its best member. Two more
        # surrogates model this: the maximum and the noisy-OR of the members' gains.
        gains = alone_values.clip(0) / (np.abs(values).max() * 1.01)
        max_gain = (subsets * gains).max(axis=1)
        noisy_or_complement = np.where(subsets, 1 - gains, 1).prod(axis=1)
        surrogates = np.array([*surrogate_values, max_gain, noisy_or_complement]).T
        self._surrogates = _standardize_columns(surrogates, len(values))

        effects = _normalize_magnitudes(alone_values)
        effects += _normalize_magnitudes(full_value - omitted_values)
        # A fifth of the importance is uniform, so that no feature is ignored.
        importance = 0.4 * effects + 0.2 / n_features
        self._membership = (2.0 * subsets - 1) * np.sqrt(importance / np.sum(importance))
        self._sizes = 1.0 + subsets.sum(axis=1)

    def compute_kernel_inputs(self, rows: slice, columns: slice) -> _KernelInputs:
        """Compare the subsets in `rows` with those in `columns`."""
        left = self._surrogates[rows]
        right = self._surrogates[columns]
        product = left @ right.T
        squared_distance = np.vecdot(left, left)[:, None] + np.vecdot(right, right) - 2 * product
        squared_distance /= left.shape[1]
        return _KernelInputs(
            membership_similarity=self._membership[rows] @ self._membership[columns].T,
            surrogate_product=product,
            surrogate_distance=squared_distance,
            row_sizes=self._sizes[rows],
            column_sizes=self._sizes[columns],
        )


def _standardize_columns(matrix: Array, n_reference_rows: int) -> Array:
    """Standardise each column by the statistics of its first rows. Constant columns become 0."""
    reference_rows = matrix[:n_reference_rows]
    std = reference_rows.std(axis=0)
    scale = np.where(std > _MIN_SURROGATE_STD, std, np.inf)
    return np.asarray((matrix - reference_rows.mean(axis=0)) / scale)


def _normalize_magnitudes(effects: Array) -> Array:
    """Return the absolute values of `effects`, scaled to sum to 1 unless all are zero."""
    magnitudes = np.abs(effects)
    return np.asarray(magnitudes / (magnitudes.sum() or 1))


def _tune_hyperparameters(
    embedding: _SubsetEmbedding, values: Array, n_fixed_subsets: int
) -> _Hyperparameters[float]:
    """Maximise the marginal likelihood of the first of `values`, (n_fitted_subsets,)."""
    n_subsets = max(_TUNING_SUBSETS, n_fixed_subsets + _MIN_RANDOM_TUNING_SUBSETS)
    tuning = slice(min(len(values), n_subsets))
    inputs = embedding.compute_kernel_inputs(tuning, tuning)
    targets = values[tuning] / np.abs(values).max()

    def compute_negative_log_likelihood(vector: Array) -> float:
        # The overall scale of the kernel is profiled out.
        gram = inputs.compute_gram_matrix(_Hyperparameters(*vector))
        cholesky = cho_factor(gram, check_finite=False)
        quadratic_form = targets @ cho_solve(cholesky, targets, check_finite=False)
        half_log_determinant = np.log(np.diag(cholesky[0])).sum()
        return float(len(targets) / 2 * np.log(quadratic_form) + half_log_determinant)

    result = minimize(
        compute_negative_log_likelihood,
        _INITIAL_HYPERPARAMETERS,
        method="L-BFGS-B",
        bounds=_HYPERPARAMETER_BOUNDS,
        options={"maxiter": _MAX_TUNING_ITERATIONS},
    )
    return _Hyperparameters(*result.x)


class _GaussianProcess:
    """A Gaussian process conditioned on the fitted subsets' `values`, (n_fitted_subsets,)."""

    def __init__(self, embedding: _SubsetEmbedding, values: Array, n_fixed_subsets: int) -> None:
        self._embedding = embedding
        self._values = values
        self._n_fixed = n_fixed_subsets
        self._n_training = min(len(values), _MAX_TRAINING_SUBSETS)
        self._parameters = _tune_hyperparameters(embedding, values, n_fixed_subsets)
        training = slice(self._n_training)
        inputs = embedding.compute_kernel_inputs(training, training)
        self._cholesky: _CholeskyFactor = cho_factor(inputs.compute_gram_matrix(self._parameters))
        self._dual_coefficients = cho_solve(self._cholesky, values[training])

    def predict_values(self, operator: Array) -> tuple[Array, Array]:
        """Return every subset's value, and the product of `operator` with the cross-kernel.

        `operator` has shape (n_features, n_subsets). The values, (n_subsets,), are observed for
        fitted subsets and posterior means otherwise. The product, (n_features, n_training), is
        over the unfitted subsets. It is accumulated here so that the kernel is evaluated once.
        """
        n_features, n_subsets = operator.shape
        n_fitted = len(self._values)
        predictions = np.empty(n_subsets)
        predictions[:n_fitted] = self._values
        projected_kernel = np.zeros((n_features, self._n_training))
        block_size = _BLOCK_ENTRIES // self._n_training
        for start in range(n_fitted, n_subsets, block_size):
            block = slice(start, start + block_size)
            inputs = self._embedding.compute_kernel_inputs(block, slice(self._n_training))
            kernel = inputs.compute_kernel(self._parameters)
            predictions[block] = kernel @ self._dual_coefficients
            projected_kernel += operator[:, block] @ kernel
        return predictions, projected_kernel

    def estimate_jackknife_variance(self, projected_kernel: Array) -> Array:
        """Return the variance, (n_features,), from leaving out each random training pair.

        `projected_kernel`, (n_features, n_training), comes from `predict_values`.
        """
        pairs = np.arange(self._n_fixed, self._n_training).reshape(-1, 2)
        precision = cho_solve(self._cholesky, np.eye(self._n_training))
        pair_precisions = precision[pairs[:, :, None], pairs[:, None, :]]
        residuals = np.linalg.solve(pair_precisions, self._dual_coefficients[pairs][..., None])
        # Leaving out a pair changes the estimate by its influence times its held-out residuals.
        influence = cho_solve(self._cholesky, projected_kernel.T).T
        changes = (influence[:, pairs] * residuals[..., 0]).sum(axis=-1)
        # The jackknife overestimates an error that decreases faster than 1 / sqrt(n), as this one
        # does, and underestimates it with few pairs. The correction was chosen by simulation.
        correction = 0.8 + 4 / len(pairs)
        return np.asarray(correction**2 * (changes**2).sum(axis=1))


def estimate_shapley(
    sample: SubsetSample, values: Array, surrogate_values: Array
) -> tuple[Array, Array]:
    """Return Shapley values and their standard errors, each of shape (n_features,).

    `values` has shape (2 * sample.n_fitted,), and `surrogate_values` (n_surrogates, n_subsets).
    Both are in the order of `sample.subsets`.
    """
    n_features = sample.halves.shape[1]
    if not np.isfinite(values).all():
        return np.full(n_features, np.nan), np.full(n_features, np.nan)
    if not values.any():
        return np.zeros(n_features), np.zeros(n_features)

    embedding = _SubsetEmbedding(sample.get_subsets(), values, surrogate_values)
    process = _GaussianProcess(embedding, values, 2 * count_fixed_pairs(n_features))
    regression = StratifiedShapleyRegression(sample)
    predictions, projected_kernel = process.predict_values(
        expand_pair_operator(regression.operator)
    )
    differences = predictions[::2] - predictions[1::2]
    variance = process.estimate_jackknife_variance(projected_kernel)
    variance += regression.estimate_sampling_variance(differences)
    return regression.operator @ differences, np.sqrt(variance)
