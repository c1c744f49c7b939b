"""The interval of an overall IMV, which is a weighted mean over contrasts. See docs/interval.md."""

from collections.abc import Sequence
from itertools import batched

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

from imvpy._core.entropy import (
    compute_prevalence_scores,
    compute_prevalence_weights,
    compute_relative_gain,
    invert_entropy,
)
from imvpy._inference.delta_method import (
    MAX_GRADIENT_ENTRIES,
    average_contrasts,
    compute_overall_gradient,
    estimate_linear_covariance,
    get_class_weights,
)
from imvpy._inference.estimates import Estimates, compute_pair_imv, compute_prevalence_errors
from imvpy._inference.intervals import (
    PSEUDO_OBSERVATIONS,
    Intervals,
    compute_skewness_factor,
    compute_within_cluster_share,
)
from imvpy._inference.moments import PairMoments
from imvpy._types import Array
from imvpy._validation.parameters import ModelPair

# A model that equals its baseline has no sampling error, so this much must not count as evidence.
_ROUNDING_ERROR = 1e-13


def compute_overall_intervals(
    estimates: Estimates, pairs: Sequence[ModelPair], confidence_level: float
) -> Intervals:
    """Return the overall IMVs of a multiclass outcome, as arrays of (n_pairs, n_subgroups).

    Each interval is a Wald interval about the bias-corrected estimate, extended to the estimate.
    """
    variances, degrees_of_freedom, skewness = _estimate_variances(estimates, pairs)
    standard_errors = np.sqrt(variances.clip(0))
    imv, lower_centre, upper_centre = np.empty((3, len(pairs), estimates.n_subgroups))
    with np.errstate(divide="ignore", invalid="ignore"):
        corrector = _BiasCorrector(estimates)
        for index, pair in enumerate(pairs):
            imv[index] = average_contrasts(
                estimates, compute_pair_imv(estimates.means, estimates.plan, pair)
            )
            # Adding 0 * imv propagates the NaN of a contrast that has no score.
            centres = corrector.compute_corrected_range(pair, confidence_level) + 0 * imv[index]
            centres[np.abs(centres) < _ROUNDING_ERROR] = 0
            lower_centre[index], upper_centre[index] = centres
        half_width = stdtrit(degrees_of_freedom, 0.5 + confidence_level / 2) * standard_errors
        # At the limit further from zero, pseudo-observations stand for whole sampling units.
        pseudo_share = 2 * PSEUDO_OBSERVATIONS / degrees_of_freedom
        within_share = average_contrasts(estimates, compute_within_cluster_share(estimates, 0))
        skewness_factor = compute_skewness_factor(skewness * within_share, imv, confidence_level)
        far_width = half_width * np.sqrt(skewness_factor**2 + pseudo_share)
        low = np.minimum(lower_centre - np.where(imv < 0, far_width, half_width), imv)
        high = np.maximum(upper_centre + np.where(imv < 0, half_width, far_width), imv)
        # The distance to zero from the centre of the limit on its side, as the interval has it.
        distance = np.where(imv < 0, -upper_centre, lower_centre).clip(0) * (imv != 0)
        t_statistics = np.where(distance > 0, distance / standard_errors, 0 * low)
    return Intervals(imv, low, high, 2 * stdtr(degrees_of_freedom, -t_statistics))


def _estimate_variances(estimates: Estimates, pairs: Sequence[ModelPair]) -> Array:
    """Return the variances, degrees of freedom and skewnesses, as (3, n_pairs, n_subgroups)."""
    parts = []
    batch_size = max(1, MAX_GRADIENT_ENTRIES // estimates.means.scores.size)
    for batch in batched(pairs, batch_size, strict=False):
        gradients = np.stack([compute_overall_gradient(estimates, pair) for pair in batch], axis=1)
        estimate = estimate_linear_covariance(estimates, gradients)
        fields = (estimate.covariance[0, 0], estimate.degrees_of_freedom, estimate.skewness)
        shape = (estimates.n_subgroups, len(batch))
        parts.append([np.broadcast_to(field, shape) for field in fields])
    return np.concatenate(parts, axis=-1).mT


def _remove_noise_dispersion(values: Array, variances: Array, weights: Array) -> Array:
    """Shrink `values` towards their weighted mean, to the dispersion expected without noise.

    All arguments have shape (n_subgroups, n). `variances` are the values' sampling variances. If
    the values vary no more than those explain, they all become the mean.
    """
    weights = weights / weights.sum(1, keepdims=True)
    values = np.where(weights > 0, values, 0)
    mean = np.vecdot(weights, values)[:, None]
    dispersion = np.vecdot(weights, np.square(values - mean))
    noise = np.vecdot(weights * (1 - weights), np.where(weights > 0, variances, 0))
    scale = np.sqrt(np.fmax(1 - noise / dispersion, 0))
    return np.asarray(mean + scale[:, None] * (values - mean))


class _BiasCorrector:
    """Removes the bias that comes from few rows a class.

    Sampling noise spreads the class shares and the contrasts' scores, and the overall IMV is not
    linear in them. The bias is small beside one contrast's standard error, but unlike that error
    it does not average out over many contrasts.
    """

    def __init__(self, estimates: Estimates) -> None:
        self._estimates = estimates
        self._moments = estimates.subgroup_moments.sums
        self._contrast = estimates.plan.target.contrast
        self._design_effects = np.nan_to_num(estimates.design_effects.mean(0), nan=1)
        self._shares = self._contrast.split_totals(self._correct_class_shares())
        self._prevalence = self._shares[0] / (self._shares[0] + self._shares[1])

    def _correct_class_shares(self) -> Array:
        class_weights = get_class_weights(self._estimates)
        total = class_weights.sum(1, keepdims=True)
        squared_weights = np.moveaxis(self._moments.squared_weights, -1, 0)
        variances = self._contrast.recover_class_totals(*squared_weights) / total**2
        variances *= average_contrasts(self._estimates, self._design_effects)[:, None]
        is_present = class_weights > 0
        return _remove_noise_dispersion(class_weights / total, variances, is_present) * is_present

    def _correct_coin_weights(self, model_index: int) -> Array:
        """Return a model's (n_subgroups, n_contrasts) coin weights, at the corrected class shares."""
        moments = self._moments
        means = self._estimates.means
        event_sums = moments.event_scores[..., model_index]
        event_scores = event_sums / means.event_weights
        nonevent_scores = (moments.scores[..., model_index] - event_sums) / means.nonevent_weights
        scores = self._prevalence * event_scores + (1 - self._prevalence) * nonevent_scores

        # The variance of the mean score, given the weights of the events and the nonevents.
        mean = means.scores[..., model_index]
        between = np.stack([event_scores - mean, nonevent_scores - mean], axis=-1) ** 2
        within = self._sum_squared_deviations(model_index) - np.vecdot(
            moments.squared_weights, between
        )
        variances = within.clip(0) * self._design_effects / means.total_weights**2

        # Contrasts are alike in their gain over prevalence, not in their scores.
        null_scores = compute_prevalence_scores(self._prevalence)
        weights = self._contrast.compute_overall_weights(*self._shares)
        gains = _remove_noise_dispersion(scores - null_scores, variances, weights)
        return invert_entropy(null_scores + gains)

    def _sum_squared_deviations(self, model_index: int) -> Array:
        """Return the sum of a model's squared deviations from its mean score, under squared weights."""
        pairs = self._estimates.plan.pairs
        pair_index = next(index for index, pair in enumerate(pairs) if model_index in pair)
        mean = self._estimates.means.scores[..., model_index]
        scatter = PairMoments.select(self._moments.observed, pair_index).compute_scatter(mean, mean)
        coordinate = pairs[pair_index].index(model_index)
        return np.asarray(scatter[coordinate, coordinate])

    def compute_corrected_range(self, pair: ModelPair, confidence_level: float) -> Array:
        """Return the least and the greatest corrected overall IMV of a pair, as (2, n_subgroups).

        They differ if a baseline's prevalence may be one half, where any error lowers the IMV.
        """
        if pair.baseline is None or self._estimates.plan.is_prevalence(pair.baseline):
            weights = compute_prevalence_weights(self._prevalence)
            errors = compute_prevalence_errors(self._estimates)
            distances = np.abs(self._estimates.means.prevalence - 0.5)
            may_be_half = distances <= ndtri(0.5 + confidence_level / 2) * errors
            baseline_weights = np.array([weights, np.where(may_be_half, 0.5, weights)])
        else:
            baseline_weights = np.array([self._correct_coin_weights(pair.baseline)] * 2)
        imv = compute_relative_gain(baseline_weights, self._correct_coin_weights(pair.model))
        return self._contrast.average_contrasts(imv, *self._shares)
