"""Joint inference across contrasts, models and subgroups, by the delta method.

A row's statistics are an indicator for each class, then each model's score in each contrast. An
estimator's influence function is the inner product of its *gradient* with them.
"""

import numpy as np

from imvpy._core.entropy import compute_inverse_entropy_derivative
from imvpy._core.grouped_sums import sum_outer_products
from imvpy._core.log_likelihood import project_scores
from imvpy._inference.estimates import Estimates, compute_pair_imv, compute_standard_errors
from imvpy._inference.statistics import ScoredSample, get_moment_keys
from imvpy._inference.units import Units
from imvpy._inference.variance import CovarianceEstimate, UnitInfluence
from imvpy._types import Array
from imvpy._validation.labels import GroupKeys
from imvpy._validation.parameters import ModelPair

# The most gradient entries to hold at once.
MAX_GRADIENT_ENTRIES = 20_000_000


class LinearInfluence:
    """The influence functions of gradients of shape (n_subgroups, n_gradients, n_statistics).

    With a `direction` of shape (n_gradients,), their full covariance is estimated (k = n_gradients).
    Without one, only their variances are (k = 1, and the gradients are the batch).
    """

    def __init__(
        self, estimates: Estimates, gradients: Array, direction: Array | None = None
    ) -> None:
        self._estimates = estimates
        self._is_joint = direction is not None
        self._total_weights = get_class_weights(estimates).sum(1)
        self._gradients = gradients / self._total_weights[:, None, None]
        contrast = estimates.plan.target.contrast
        self._class_part = self._gradients[..., : contrast.n_classes]
        score_part = self._gradients[..., contrast.n_classes :]
        self._score_part = score_part.reshape(*gradients.shape[:2], -1, contrast.n_contrasts)
        class_counts = contrast.recover_class_totals(*np.moveaxis(estimates.means.counts, -1, 0))
        self.n_rows: Array = class_counts.sum(1, keepdims=True)
        self.squared_weight_shares: Array = 1 / self.n_rows
        weights = np.ones(1) if direction is None else direction
        self.direction: Array = weights[:, None, None] * np.ones((len(gradients), 1))

    def _arrange(self, values: Array) -> Array:
        """Reshape (n_gradients, n) `values` to (k, n, n_batch)."""
        if self._is_joint:
            return values[..., None]
        return values.T[None]

    def sum_by_unit(self, units: Units) -> UnitInfluence:
        class_weights = units.sums.class_weights
        scores = units.sums.scores.swapaxes(1, 2).reshape(len(units), -1)
        statistics = np.hstack([class_weights, scores])
        if len(self._gradients) == 1:
            totals = self._gradients[0] @ statistics.T
        else:
            by_gradient = self._gradients.swapaxes(0, 1)
            totals = np.array(
                [np.vecdot(gradient[units.subgroup_index], statistics) for gradient in by_gradient]
            )
        shares = class_weights.sum(1) / self._total_weights[units.subgroup_index]
        return UnitInfluence(self._arrange(totals), shares[:, None])

    def sum_row_products(self) -> Array:
        """Use the Gram matrices or, failing those, the rows. With neither, the result is NaN."""
        statistics = self._estimates.statistics
        products = statistics.pooled_products
        if self._estimates.has_subgroups:
            products = statistics.subgroup_products
        if products is None and statistics.rows is not None:
            return self._sum_products_from_rows(statistics.rows)
        if products is None:
            return np.full((1, 1, len(statistics.moments), 1), np.nan)
        gradients = self._gradients[products.subgroup_index]
        left_products = gradients @ products.sums.gram
        if self._is_joint:
            return np.asarray(np.moveaxis(left_products @ gradients.mT, 0, -1)[..., None])
        return np.asarray(np.vecdot(left_products, gradients)[None, None])

    def _sum_products_from_rows(self, sample: ScoredSample) -> Array:
        data = sample.data
        keys = get_moment_keys(sample.metadata)
        keys = keys.replace_factors([factor.sort_categories() for factor in keys.factors])
        subgroup_index, _ = GroupKeys(keys.subgroups).factorize()
        values = project_scores(data, self._score_part, subgroup_index)
        first_group = np.zeros(len(data.codes), np.intp)
        subgroup_index = first_group if subgroup_index is None else subgroup_index.astype(np.intp)
        bins = subgroup_index * data.contrast.n_classes + data.codes[slice(None)]
        for row_values, class_part in zip(values, self._class_part.swapaxes(0, 1), strict=True):
            row_values += class_part.take(bins)
        if data.weights is not None:
            values *= data.weights
        if data.repeat_counts is not None:
            values *= np.sqrt(data.repeat_counts)
        group_index, group_keys = keys.factorize()
        group_index = first_group if group_index is None else group_index
        return sum_outer_products(self._arrange(values), group_index, len(group_keys))

    def compute_refit_covariance(self) -> Array:
        refit_sample = self._estimates.refit_sample
        assert refit_sample is not None
        return refit_sample.compute_linear_covariance(self._score_part, self._is_joint)


def estimate_linear_covariance(
    estimates: Estimates, gradients: Array, direction: Array | None = None
) -> CovarianceEstimate:
    """Return the covariance of the LinearInfluence of `gradients`, under the sampling design."""
    with np.errstate(divide="ignore", invalid="ignore"):
        influence = LinearInfluence(estimates, gradients, direction)
        return estimates.variance_estimator.estimate_covariance(influence)


def get_class_weights(estimates: Estimates) -> Array:
    """Return the total weight of each class, as (n_subgroups, n_classes)."""
    means = estimates.means
    contrast = estimates.plan.target.contrast
    return contrast.recover_class_totals(means.event_weights, means.nonevent_weights)


def _scale_by_contrast_share(estimates: Estimates, derivatives: Array) -> Array:
    """Divide by each contrast's share of the weight, which for a pair of classes is below 1."""
    shares = estimates.means.total_weights / get_class_weights(estimates).sum(1, keepdims=True)
    return np.asarray(np.nan_to_num(derivatives / shares, posinf=0, neginf=0))


def compute_score_gradient(estimates: Estimates, model_index: int, derivatives: Array) -> Array:
    """Return the gradient of `sum(derivatives * mean score)` over one model's contrasts.

    `derivatives` has shape (n_subgroups, n_contrasts), and the result (n_subgroups, n_statistics).
    """
    n_subgroups, n_contrasts, n_models = estimates.means.scores.shape
    contrast = estimates.plan.target.contrast
    coefficients = _scale_by_contrast_share(estimates, derivatives)
    score_part = np.zeros((n_subgroups, n_models, n_contrasts))
    score_part[:, model_index] = coefficients
    # The class indicators centre the scores.
    centring = -coefficients * np.nan_to_num(estimates.means.scores[..., model_index])
    class_part = contrast.sum_by_class(centring, centring)
    return np.hstack([class_part, score_part.reshape(n_subgroups, -1)])


def _compute_coin_gradient(estimates: Estimates, model_index: int, derivatives: Array) -> Array:
    """Return the gradient of `sum(derivatives * coin weight)` over one model's contrasts."""
    # The derivative is infinite at chance, so it is taken at least a standard error above.
    standard_errors = compute_standard_errors(estimates)[model_index]
    scores = np.fmax(estimates.means.scores[..., model_index], standard_errors)
    score_derivatives = derivatives * compute_inverse_entropy_derivative(scores)
    return compute_score_gradient(estimates, model_index, score_derivatives)


def _compute_prevalence_gradient(estimates: Estimates, derivatives: Array) -> Array:
    """Return the class part of the gradient of `sum(derivatives * the prevalence's coin weight)`."""
    contrast = estimates.plan.target.contrast
    prevalence = estimates.means.prevalence
    signed_derivatives = derivatives * np.where(prevalence < 0.5, -1, 1)
    coefficients = _scale_by_contrast_share(estimates, signed_derivatives)
    centring = -coefficients * np.nan_to_num(prevalence)
    return contrast.sum_by_class(coefficients + centring, centring)


def _compute_averaging_gradient(estimates: Estimates, imv: Array) -> Array:
    """Return the class part of the gradient that comes from estimating the contrasts' weights."""
    contrast = estimates.plan.target.contrast
    class_weights = get_class_weights(estimates)
    class_shares = class_weights / class_weights.sum(1, keepdims=True)
    weights = contrast.compute_overall_weights(*contrast.split_totals(class_shares))
    deviations = (imv - average_contrasts(estimates, imv)[:, None]) / weights.sum(1, keepdims=True)
    deviations = np.nan_to_num(np.where(weights > 0, deviations, 0))
    return contrast.differentiate_overall_weights(deviations, class_shares)


def compute_overall_gradient(estimates: Estimates, pair: ModelPair) -> Array:
    """Return the gradient of a comparison's overall IMV, as (n_subgroups, n_statistics)."""
    means = estimates.means
    contrast = estimates.plan.target.contrast
    classes = slice(contrast.n_classes)
    with np.errstate(divide="ignore", invalid="ignore"):
        imv = compute_pair_imv(means, estimates.plan, pair)
        shares = np.ones_like(imv)
        if not contrast.is_binary:
            shares = contrast.compute_overall_weights(means.event_weights, means.nonevent_weights)
            shares = shares / shares.sum(1, keepdims=True)
        baseline_weights = means.coin_weights[..., pair.model] / (1 + imv)
        gradient = _compute_coin_gradient(estimates, pair.model, shares / baseline_weights)
        baseline_derivatives = -shares * (1 + imv) / baseline_weights
        if pair.baseline is None or estimates.plan.is_prevalence(pair.baseline):
            gradient[:, classes] += _compute_prevalence_gradient(estimates, baseline_derivatives)
        else:
            gradient += _compute_coin_gradient(estimates, pair.baseline, baseline_derivatives)
        if not contrast.is_binary:
            gradient[:, classes] += _compute_averaging_gradient(estimates, imv)
    return gradient


def average_contrasts(estimates: Estimates, values: Array) -> Array:
    """Return the overall-weighted mean of (..., n_subgroups, n_contrasts) `values`."""
    means = estimates.means
    contrast = estimates.plan.target.contrast
    return contrast.average_contrasts(values, means.event_weights, means.nonevent_weights)
