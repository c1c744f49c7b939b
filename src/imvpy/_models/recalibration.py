"""Logistic recalibration of predictions, and the IMV that it gains when it is cross-fitted."""

from dataclasses import replace

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

from imvpy._core.contrasts import BINARY
from imvpy._core.log_likelihood import ScoringData
from imvpy._core.probability_sources import (
    CheckedProbabilities,
    ProbabilitySource,
    SeedProbabilities,
)
from imvpy._inference.binary_rows import BinaryRows
from imvpy._inference.estimates import estimate_covariance
from imvpy._inference.intervals import Intervals, compute_intervals
from imvpy._inference.refit import RefitSample, RepeatFits
from imvpy._inference.statistics import ComparisonPlan, ScoredSample, compute_statistics
from imvpy._models.logistic.loss import LogisticLoss
from imvpy._models.logistic.subset_fitter import SubsetFitter
from imvpy._models.matrix.linear_operator import MatrixOperator
from imvpy._types import Array
from imvpy._validation.labels import GroupKeys, factorize_labels
from imvpy._validation.parameters import ModelPair, Settings
from imvpy._validation.target import Target

_N_FOLDS = 5
# The refit variance needs two fits that trained on each row.
_MIN_FOLDS = 3
_FOLD_SEED = 0
# In log-odds.
_STEP_TOLERANCE = 1e-5
# Logits within this range differ by rounding error alone.
_MAX_CONSTANT_RANGE = 1e-9


def compute_logits(probabilities: Array, epsilon: float) -> Array:
    """Return the logits of the clipped probabilities, which are finite for any `epsilon`."""
    bound = -logit(epsilon)
    return np.asarray(logit(probabilities).clip(-bound, bound))


def is_constant(logits: Array) -> bool:
    return bool(np.ptp(logits) <= _MAX_CONSTANT_RANGE)


def fit_intercept(events: Array, logits: Array, weights: Array) -> float:
    """Return the intercept with the slope fixed at 1. Both outcomes must occur."""
    prevalence = np.average(events, weights=weights)

    def compute_residual(intercept: float) -> float:
        return float(np.average(expit(logits + intercept), weights=weights) - prevalence)

    # The likelihood equation is monotonic, and these intercepts put every row on one side of it.
    center = logit(prevalence)
    if not np.isfinite(center):
        return np.nan
    return float(brentq(compute_residual, center - logits.max() - 1, center - logits.min() + 1))


def fit_recalibration(
    events: Array, logits: Array, weights: Array, initial: tuple[float, float] | None = None
) -> tuple[float, float]:
    """Return the intercept and the slope, or NaN if they have no finite maximum likelihood.

    Constant logits get a slope of 0. A finite optimum is unique, so `initial` only saves steps.
    """
    event_logits, nonevent_logits = logits[events == 1], logits[events == 0]
    if not len(event_logits) or not len(nonevent_logits):
        return np.nan, np.nan
    if is_constant(logits):
        return float(logit(np.average(events, weights=weights))), 0.0
    if event_logits.min() >= nonevent_logits.max() or event_logits.max() <= nonevent_logits.min():
        return np.nan, np.nan
    center, scale = logits.mean(), logits.std()
    matrix = MatrixOperator(np.array([np.ones(len(logits)), (logits - center) / scale]))
    loss = LogisticLoss(matrix, events, weights / weights.mean(), np.zeros(2))
    initial_coef = None
    if initial is not None:
        intercept, slope = initial
        initial_coef = np.array([[[intercept + slope * center, slope * scale]]])
    fits = SubsetFitter(loss).fit_batch(np.ones((1, 2), bool), _STEP_TOLERANCE, initial_coef)
    if fits.separated_columns.any():
        return np.nan, np.nan
    intercept, slope = fits.coef[0, 0]
    return intercept - slope * center / scale, slope / scale


def estimate_recalibration_imv(rows: BinaryRows, settings: Settings) -> tuple[float, ...]:
    """Return the IMV of the cross-fitted recalibration over the model, and its confidence limits.

    The limits are for the population's best recalibration. Cross-fitting underestimates its IMV and
    a fit to all rows overestimates it, so the first gives the lower limit and the second the upper.
    """
    rows, fold_index = _assign_folds(rows)
    _, fold_index = np.unique(fold_index, return_inverse=True)
    n_folds = int(fold_index.max()) + 1
    if n_folds < _MIN_FOLDS:
        return (np.nan,) * 3
    predictions = _predict_by_fold(rows, fold_index, n_folds, settings.epsilon)
    if np.isnan(predictions).any():
        return (np.nan,) * 3
    recalibrated, in_sample = predictions[:-1], predictions[-1]

    def make_scoring_data(probabilities: Array) -> ScoringData:
        models = [_make_source(rows.probabilities), _make_source(probabilities)]
        return ScoringData(
            rows.events, models, BINARY, settings.epsilon, rows.weights, rows.repeat_counts
        )

    held_out = np.take_along_axis(recalibrated, fold_index[None, None], 0)[0]
    folds = factorize_labels(fold_index, "folds")
    metadata = replace(rows.metadata, folds=folds, frequencies=1 / rows.repeat_counts)
    plan = ComparisonPlan(["model", "recalibrated"], [ModelPair(0, 1)], Target(), settings.epsilon)
    fits = RepeatFits(list(map(make_scoring_data, recalibrated)), fold_index, n_folds)
    refit_sample = RefitSample([fits], metadata)

    def compute_gain(probabilities: Array) -> Intervals:
        sample = ScoredSample(make_scoring_data(probabilities), metadata, plan, rows.dropped_units)
        estimates = estimate_covariance(compute_statistics(sample), refit_sample)
        return compute_intervals(estimates, settings.confidence_level)

    cross_fitted = compute_gain(held_out)
    ci_high = np.maximum(cross_fitted.ci_high, compute_gain(in_sample).ci_high)
    return cross_fitted.imv.item(), cross_fitted.ci_low.item(), ci_high.item()


def _make_source(probabilities: Array) -> ProbabilitySource:
    seeds = list(map(CheckedProbabilities, probabilities))
    return seeds[0] if len(seeds) == 1 else SeedProbabilities(seeds)


def _predict_by_fold(rows: BinaryRows, fold_index: Array, n_folds: int, epsilon: float) -> Array:
    """Recalibrate each seed and replicate without each fold, and then on all its rows.

    The result has shape (n_folds + 1, n_seeds, n_rows).
    """
    recalibrated = np.full((n_folds + 1, *rows.probabilities.shape), np.nan)
    for seed, logits in enumerate(compute_logits(rows.probabilities, epsilon)):
        for replicate in rows.replicates:
            columns = (rows.events[replicate], logits[replicate], rows.weights[replicate])
            full_fit = fit_recalibration(*columns)
            if np.isnan(full_fit).any():
                continue
            fits = []
            for fold in range(n_folds):
                is_training = fold_index[replicate] != fold
                events, train_logits, weights = (column[is_training] for column in columns)
                fits.append(fit_recalibration(events, train_logits, weights, full_fit))
            for output, (intercept, slope) in zip(recalibrated, [*fits, full_fit], strict=True):
                output[seed, replicate] = expit(intercept + slope * logits[replicate])
    return recalibrated


def _assign_folds(rows: BinaryRows) -> tuple[BinaryRows, Array]:
    """Return the rows, with any counts divided among the folds, and each one's fold."""
    rng = np.random.default_rng(_FOLD_SEED)
    metadata = rows.metadata
    if metadata.clusters:
        strata = None if metadata.strata is None else metadata.strata.sort_categories()
        unit_index, keys = GroupKeys((), strata, metadata.clusters[0].sort_categories()).factorize()
        return rows, rng.permutation(len(keys))[unit_index] % _N_FOLDS
    if metadata.periods is not None:
        periods = metadata.periods.sort_categories()
        return rows, periods.codes.astype(np.intp) * _N_FOLDS // len(periods.categories)

    counts = np.ones(len(rows.events)) if metadata.frequencies is None else metadata.frequencies
    _, first_rows, observation_index = np.unique(rows.observation_index, True, True)
    if len(first_rows) == len(counts):
        rows, counts = _merge_identical_rows(rows, counts)
        first_rows = observation_index = np.arange(len(counts))
    fold_shares = np.full(_N_FOLDS, 1 / _N_FOLDS)
    fold_counts = rng.multinomial(counts[first_rows].round().astype(np.int64), fold_shares)
    row_index, fold_index = np.nonzero(fold_counts[observation_index])
    shares = fold_counts[observation_index[row_index], fold_index] / counts[row_index]
    return _scale_counts(rows.take(row_index), shares), fold_index


def _scale_counts(rows: BinaryRows, factors: Array) -> BinaryRows:
    return replace(rows, weights=rows.weights * factors, repeat_counts=rows.repeat_counts / factors)


def _merge_identical_rows(rows: BinaryRows, counts: Array) -> tuple[BinaryRows, Array]:
    """Return the distinct rows, sorted, with their counts.

    The folds then depend neither on the order of the rows nor on whether counts were expanded.
    """
    unit_weights = rows.weights / counts
    # float32 discards the rounding error of that division.
    keys = [(unit_weights / unit_weights.max()).astype(np.float32), rows.events]
    if rows.metadata.strata is not None:
        keys.append(rows.metadata.strata.sort_categories().codes)
    keys += list(rows.probabilities)
    order = np.lexsort(keys)
    is_new = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
    starts = np.flatnonzero(np.append(True, is_new))
    merged_counts = np.add.reduceat(counts[order], starts)
    first_rows = order[starts]
    return _scale_counts(rows.take(first_rows), merged_counts / counts[first_rows]), merged_counts
