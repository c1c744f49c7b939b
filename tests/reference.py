"""Slow reference implementations that share no code with the package, and small test inputs."""

import itertools
import math
from typing import NamedTuple

import mpmath
import numpy as np
from scipy import optimize, stats

COINS_Y = np.array([int(i not in (0, 1, 4, 9, 13, 17, 30)) for i in range(40)])
COINS_P = np.repeat([0.5, 0.9], 20)
FOUR_Y = [1, 1, 0, 0]
FOUR_P = [0.7, 0.6, 0.4, 0.3]
FOUR_IMV = 0.687083
ABC_Y = list("abcabc")
ABC_BASE = np.full((6, 3), 1 / 3)
ABC_P = np.tile(np.eye(3) * 0.7 + 0.1, (2, 1))

_CHANCE_LOG_LIKELIHOOD = -math.log(2)
# The IMV is NaN for a mean log-likelihood further below chance than this, in nats.
_MAX_DEFICIT = 0.5


def compute_precise_weight(likelihood):
    """Invert the binary entropy by bisection in 50-digit arithmetic."""
    with mpmath.workdps(50):
        target = mpmath.log(mpmath.mpf(likelihood))
        low = mpmath.mpf(0.5)
        high = mpmath.mpf(1 - 1e-12)
        for _ in range(70):
            w = (low + high) / 2
            if w * mpmath.log(w) + (1 - w) * mpmath.log(1 - w) < target:
                low = w
            else:
                high = w
        return float(low)


def compute_weight(log_likelihood):
    """Invert the binary entropy by bisection. Below chance, the weight is 0.5."""
    low = np.full(np.shape(log_likelihood), 0.5)
    high = low + 0.5 - 1e-12
    for _ in range(55):
        w = (low + high) / 2
        is_below = w * np.log(w) + (1 - w) * np.log(1 - w) < log_likelihood - 1e-15
        low = np.where(is_below, w, low)
        high = np.where(is_below, high, w)
    return low[()]


def compute_log_likelihoods(y, p, epsilon=1e-9):
    """Return each row's Bernoulli log-likelihood, with probabilities clipped at `epsilon`."""
    y = np.asarray(y, float)
    p = np.asarray(p, float)
    return np.log(np.clip(np.where(y == 1, p, 1 - p), epsilon, 1 - epsilon))


def compute_imv(y, baseline, model, weights=None):
    """Return the IMV of the probabilities `model` over the probabilities `baseline`."""
    baseline_mean = np.average(compute_log_likelihoods(y, baseline), weights=weights)
    model_mean = np.average(compute_log_likelihoods(y, model), weights=weights)
    if min(baseline_mean, model_mean) < _CHANCE_LOG_LIKELIHOOD - _MAX_DEFICIT:
        return math.nan
    return compute_weight(model_mean) / compute_weight(baseline_mean) - 1


def iter_contrasts(codes, table, kind):
    """Yield (row mask, binary outcome, event probability) for each contrast of a `kind`."""
    all_rows = np.ones(len(codes), bool)
    n_classes = table.shape[1]
    if kind == "one_vs_rest":
        for code in range(n_classes):
            yield all_rows, codes == code, table[:, code]
    elif kind == "threshold":
        for code in range(n_classes - 1):
            yield all_rows, codes <= code, table[:, : code + 1].sum(1) / table.sum(1)
    else:
        for i, j in itertools.combinations(range(n_classes), 2):
            rows = (codes == i) | (codes == j)
            yield rows, codes[rows] == i, table[rows, i] / (table[rows, i] + table[rows, j])


class _ScoreDistribution(NamedTuple):
    """The means, (2,), and covariance, (2, 2), of the baseline's and the model's scores.

    Scores are log-likelihoods, except that a prevalence baseline's score is the outcome.
    """

    means: np.ndarray
    covariance: np.ndarray
    degrees_of_freedom: int
    is_prevalence: bool

    @property
    def std_errors(self):
        return np.sqrt(np.diag(self.covariance))


def _compute_pseudo_share(shares, has_outcome):
    """Return the weight share of one outcome's pseudo-observations."""
    overall_share = np.sum(shares**2)
    n_rows = np.count_nonzero(shares[has_outcome])
    if not n_rows:
        return overall_share
    outcome_share = np.average(shares[has_outcome], weights=shares[has_outcome])
    logs = np.log([outcome_share, overall_share])
    return max(outcome_share, np.exp(np.average(logs, weights=[n_rows, 10])))


def _estimate_score_distribution(y, p0, p1, weights, extra_covariance, variance_factor):
    n = len(y)
    shares = np.full(n, 1 / n) if weights is None else weights / np.sum(weights)

    def compute_scores(outcome):
        baseline_scores = outcome if p0 is None else compute_log_likelihoods(outcome, p0)
        return np.column_stack([baseline_scores, compute_log_likelihoods(outcome, p1)])

    scores = compute_scores(np.asarray(y, float))
    means = shares @ scores
    influence = shares[:, None] * (scores - means)
    covariance = variance_factor * n / (n - 1) * influence.T @ influence + extra_covariance

    # The small-sample term: two pseudo-observations of each outcome.
    baseline = means[0] if p0 is None else p0
    event_probability = (baseline + p1) / 2
    for outcome, probability in ((1.0, event_probability), (0.0, 1 - event_probability)):
        mass = shares * probability
        deviations = compute_scores(np.full(n, outcome)) - means
        pseudo_share = _compute_pseudo_share(shares, np.asarray(y) == outcome)
        covariance += 2 * pseudo_share**2 * (deviations.T * mass / mass.sum()) @ deviations
    return _ScoreDistribution(means, covariance, n - 1, p0 is None)


def _compute_correlation_angle(covariance):
    correlation = covariance[0, 1] / np.sqrt(np.diag(covariance)).prod()
    return np.arccos(np.clip(correlation, -1, 1))


def _trace_ellipse(scores, radius):
    """Return the IMV on a grid around the confidence ellipse, including its cusps at chance."""
    phase = _compute_correlation_angle(scores.covariance)
    shifts = np.array([0, phase])
    semi_axes = radius * scores.std_errors
    cusps = np.full(2, _CHANCE_LOG_LIKELIHOOD)
    if scores.is_prevalence:
        cusps[0] = 0.5
    crossings = np.arccos(np.clip((cusps - scores.means) / semi_axes, -1, 1))
    grid = np.linspace(0, 2 * np.pi, 4001)
    angles = np.concatenate([grid, shifts + crossings, shifts - crossings])
    baseline = scores.means[0] + semi_axes[0] * np.cos(angles)
    model = scores.means[1] + semi_axes[1] * np.cos(angles - phase)
    if scores.is_prevalence:
        baseline_weights = np.maximum(baseline, 1 - baseline).clip(max=1)
    else:
        baseline_weights = compute_weight(baseline)
    return compute_weight(model) / baseline_weights - 1


def _solve_upper_radius(scores, level, critical_value):
    """Return the upper limit's radius when the prevalence's interval contains its cusp at 0.5."""
    dof = scores.degrees_of_freedom
    weight = compute_weight(max(scores.means[1], scores.std_errors[1] + _CHANCE_LOG_LIKELIHOOD))
    slope = 1 / (weight * math.log(weight / (1 - weight)) + 1e-30)
    # The IMV's gradient on each side of the cusp.
    gradients = np.array([[-2, slope], [2, slope]])
    angle = _compute_correlation_angle(gradients @ scores.covariance @ gradients.T)

    def compute_excess_probability(radius):
        one_dimensional = stats.f.sf(radius**2, 1, dof) / 2
        two_dimensional = stats.f.sf(radius**2 * (dof - 1) / (2 * dof), 2, dof - 1)
        return one_dimensional + angle / (2 * math.pi) * two_dimensional - (1 - level) / 2

    return optimize.brentq(compute_excess_probability, critical_value / 2, 3 * critical_value)


def _compute_p_value(scores):
    """Test for an IMV of zero: either equal means, or both models at or below chance."""
    means, covariance, dof, _ = scores
    difference_variance = covariance[0, 0] + covariance[1, 1] - 2 * covariance[0, 1]
    t_difference = abs(means[1] - means[0]) / np.sqrt(difference_variance)
    best = means.argmax()
    t_above_chance = max(0, means[best] - _CHANCE_LOG_LIKELIHOOD) / scores.std_errors[best]
    return 2 * stats.t.sf(min(t_difference, t_above_chance), dof)


def compute_interval(y, p0, p1, weights=None, level=0.95, extra_covariance=0, variance_factor=1):
    """Return (ci_low, ci_high, p_value) for independent rows, by tracing the confidence ellipse.

    A `p0` of None is the prevalence of the scored rows, for which the p-value is NaN. The sandwich
    covariance is multiplied by `variance_factor`, and `extra_covariance` is added to it.
    """
    scores = _estimate_score_distribution(y, p0, p1, weights, extra_covariance, variance_factor)
    critical_value = stats.t.ppf(0.5 + level / 2, scores.degrees_of_freedom)
    upper_radius = critical_value
    if p0 is None and abs(scores.means[0] - 0.5) <= critical_value * scores.std_errors[0]:
        upper_radius = _solve_upper_radius(scores, level, critical_value)
    ci_low = _trace_ellipse(scores, critical_value).min()
    ci_high = _trace_ellipse(scores, upper_radius).max()
    if p0 is None:
        return ci_low, ci_high, np.nan
    return ci_low, ci_high, _compute_p_value(scores)


def compute_cluster_limits(y, p0, p1, covariance, dof, squared_pseudo_size):
    """Return the 95% limits for a cluster-robust `covariance`, with pseudo-clusters of this size."""
    pseudo = _estimate_score_distribution(y, p0, p1, None, 0, variance_factor=0)
    scores = pseudo._replace(covariance=covariance + squared_pseudo_size * pseudo.covariance)
    imvs = _trace_ellipse(scores, stats.t.ppf(0.975, dof))
    return imvs.min(), imvs.max()


def estimate_standard_error(statistic, n_rows, sample_weight=None, groups=None):
    """Return the delta-method standard error of `statistic(weights)`, and its degrees of freedom.

    The influence of each row, or of each of `groups`, is a finite difference in its weight.
    """
    step = 1e-5
    weights = np.ones(n_rows) if sample_weight is None else sample_weight
    units = np.arange(n_rows) if groups is None else groups
    estimate = statistic(weights)
    perturbed = [statistic(weights * (1 + step * (units == unit))) for unit in np.unique(units)]
    influence = (np.array(perturbed) - estimate) / step
    n_units = len(influence)
    return np.sqrt((influence**2).sum(0) * n_units / (n_units - 1)), n_units - 1


def predict_out_of_fold(make_model, X, y, splits, weights=None, keyword="sample_weight"):
    """Return the pooled test rows, their training prevalence and the model's probabilities.

    `keyword` is the parameter of `fit` that takes `weights`. If `X` has no columns, the model
    predicts the training prevalence.
    """
    rows = []
    prevalence = []
    probabilities = []
    for train, test in splits:
        fit_params = {}
        if weights is not None:
            fit_params[keyword] = weights[train]
        prevalence += [np.average(y[train], weights=fit_params.get(keyword))] * len(test)
        rows += list(test)
        if X.shape[1]:
            model = make_model().fit(X[train], y[train], **fit_params)
            probabilities += list(model.predict_proba(X[test])[:, 1])
    return np.array(rows), np.array(prevalence), np.array(probabilities or prevalence)


def compute_subset_imv(make_model, X, y, splits, columns, weights=None, keyword="sample_weight"):
    """Return the pooled out-of-fold IMV of a model of `columns` over the training prevalence."""
    rows, prevalence, probabilities = predict_out_of_fold(
        make_model, X[:, sorted(columns)], y, splits, weights, keyword
    )
    test_weights = None if weights is None else weights[rows]
    return compute_imv(y[rows], prevalence, probabilities, test_weights)


def compute_shapley(value_function, n_features):
    """Average each feature's marginal contribution over every permutation of the features."""
    values = {
        subset: value_function(subset)
        for size in range(n_features + 1)
        for subset in map(frozenset, itertools.combinations(range(n_features), size))
    }
    totals = np.zeros(n_features)
    for order in itertools.permutations(range(n_features)):
        for i, feature in enumerate(order):
            totals[feature] += values[frozenset(order[: i + 1])] - values[frozenset(order[:i])]
    return totals / math.factorial(n_features)


def make_binary_data(n, seed=0):
    """Return `n` binary outcomes, a weak model's probabilities and the true probabilities."""
    rng = np.random.default_rng(seed)
    p = rng.beta(2, 4, n)
    return (rng.random(n) < p).astype(int), (p + 1 / 3) / 2, p


def sample_classes(probabilities, rng):
    """Draw a class code for each row of `probabilities`, of shape (n_rows, n_classes)."""
    return (probabilities.cumsum(1)[:, :-1] < rng.random((len(probabilities), 1))).sum(1)


def make_multiclass_data(n, k, seed=0):
    """Return `n` codes of `k` classes, a weak model's probabilities and the true probabilities."""
    rng = np.random.default_rng(seed)
    p = rng.dirichlet(np.ones(k), n)
    return sample_classes(p, rng), (p + 1 / k) / 2, p


def make_feature_data(n, p, seed=0):
    """Return `n` rows of `p` correlated features of decreasing effect, and a binary outcome."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + 0.4 * rng.normal(size=(n, 1))
    logits = X @ np.linspace(1, 0, p) / math.sqrt(p / 3) - 0.6
    return X, (rng.random(n) < 1 / (1 + np.exp(-logits))).astype(int)
