"""The scalar API: likelihoods, coin weights and the IMV of one binary comparison."""

import math
from collections.abc import Mapping, Sequence
from typing import Final, Literal

from imvpy._core.contrasts import BINARY
from imvpy._core.entropy import CHANCE_TOLERANCE, MAX_WEIGHT, compute_relative_gain
from imvpy._core.log_likelihood import EPSILON, ClassCodes, ScoringData, sum_scores
from imvpy._core.probability_sources import ProbabilitySource
from imvpy._core.root_finding import solve_weight
from imvpy._types import ArrayLike, Label, ProbabilityLike
from imvpy._validation.arrays import check_alignment, check_not_empty, promote_scalar
from imvpy._validation.errors import InputError
from imvpy._validation.parameters import (
    check_between,
    check_bounds,
    check_choice,
    check_epsilon,
    check_likelihood,
    check_number,
)
from imvpy._validation.probabilities import read_event_probabilities
from imvpy._validation.target import read_binary_outcome

type SolverName = Literal["brentq", "lbfgsb"]

_SOLVER_NAMES: Final = ("brentq", "lbfgsb")
_DEFAULT_BOUNDS: Final = ((0.5, MAX_WEIGHT),)
_DEFAULT_TOLERANCE: Final = 1e-9


def ll(
    y: ArrayLike | float, p: ProbabilityLike, epsilon: float = EPSILON, *, pos_label: Label = None
) -> float:
    """Return the geometric mean of the probabilities assigned to the observed outcomes.

    Parameters
    ----------
    y : array-like
        Binary outcomes.
    p : array-like or float
        The probability of the event in each row, or in all of them.
    epsilon : float, default 1e-9
        Probabilities are clipped to ``[epsilon, 1 - epsilon]``.
    pos_label : label, optional
        The event. 0/1, booleans, yes/no and true/false need none.

    Returns
    -------
    float
        The likelihood, above 0 and below 1. It is ``exp(-log_loss)``.

    Raises
    ------
    InputError
        If an input cannot be scored. The message names the argument, the row and the fix.

    See Also
    --------
    get_w : Convert a likelihood to a coin's weight.

    References
    ----------
    Domingue, Rahal, Faul, Freese, Kanopka, Rigos, Stenhaug and Tripathi (2025). PLOS ONE 20(3)
    e0316491. https://doi.org/10.1371/journal.pone.0316491

    Examples
    --------
    >>> round(ll([1, 0], [0.9, 0.6]), 6)
    0.6
    """
    (score,) = _validate_and_score(y, "y", {"p": p}, epsilon, pos_label)
    return math.exp(score) / 2


def information_deficit(a: float) -> float:
    """Return the excess log-likelihood: the number of nats by which a likelihood exceeds chance.

    Parameters
    ----------
    a : float
        A geometric mean likelihood, as `ll` returns.

    Returns
    -------
    float
        ``log(2a)``, which is negative below chance.

    Raises
    ------
    InputError
        If a likelihood is not above 0 and at most 1, or an option is out of range.

    See Also
    --------
    get_w : The coin's weight, which exists only at or above chance.

    References
    ----------
    Domingue, Rahal, Faul, Freese, Kanopka, Rigos, Stenhaug and Tripathi (2025). PLOS ONE 20(3)
    e0316491. https://doi.org/10.1371/journal.pone.0316491

    Examples
    --------
    >>> information_deficit(0.5)
    0.0
    """
    return _convert_likelihood(a, "a")


def get_w(
    a: float,
    guess: float = 0.5,
    bounds: Sequence[Sequence[float]] = _DEFAULT_BOUNDS,
    tolerance: float = _DEFAULT_TOLERANCE,
    chance_tolerance_nats: float = CHANCE_TOLERANCE,
    method: SolverName = "brentq",
) -> float:
    """Return the weight of the coin that is as predictable as a likelihood.

    Parameters
    ----------
    a : float
        A geometric mean likelihood, as `ll` returns.
    guess : float, default 0.5
        The initial weight for ``"lbfgsb"``.
    bounds : ((float, float),), default ((0.5, 1 - 1e-12),)
        The weight is clipped to these bounds. The lower bound is at least 0.5.
    tolerance : float, default 1e-9
        The gradient tolerance of ``"lbfgsb"``. ``"brentq"`` always solves to full precision.
    chance_tolerance_nats : float, default 0.5
        A likelihood up to this far below chance gets the lower bound.
    method : {"brentq", "lbfgsb"}, default "brentq"
        The SciPy solver that finds a coin's weight.

    Returns
    -------
    float
        The ``w >= 0.5`` for which ``w log w + (1 - w) log(1 - w) = log a``.

    Raises
    ------
    InputError
        If a likelihood is not above 0 and at most 1, or an option is out of range.

    Warns
    -----
    BelowChanceLikelihoodWarning
        If a likelihood is more than 0.5 nats below chance. The result is then NaN.

    See Also
    --------
    imv_from_likelihoods : The relative gain of one weight over another.

    References
    ----------
    Domingue, Rahal, Faul, Freese, Kanopka, Rigos, Stenhaug and Tripathi (2025). PLOS ONE 20(3)
    e0316491. https://doi.org/10.1371/journal.pone.0316491

    Examples
    --------
    >>> round(get_w(0.9**0.9 * 0.1**0.1), 12)
    0.9
    """
    _check_solver_options(method, tolerance)
    lower, upper = check_bounds(bounds)
    guess = check_between(guess, "guess", 0, 1)
    chance_tolerance_nats = check_number(chance_tolerance_nats, "chance_tolerance_nats")
    if not chance_tolerance_nats >= 0:
        raise InputError(
            "chance_tolerance_nats", f"{chance_tolerance_nats!r} is not allowed. Use 0 or more."
        )
    return solve_weight(
        _convert_likelihood(a, "a"),
        "The likelihood",
        method,
        tolerance,
        guess,
        lower,
        upper,
        chance_tolerance_nats,
    )


def imv_from_likelihoods(
    likelihood_basic: float,
    likelihood_enhanced: float,
    tolerance: float = _DEFAULT_TOLERANCE,
    method: SolverName = "brentq",
) -> float:
    """Return the IMV of two geometric mean likelihoods.

    Parameters
    ----------
    likelihood_basic : float
        The baseline's likelihood.
    likelihood_enhanced : float
        The likelihood of the model that is compared with it.
    tolerance : float, default 1e-9
        The gradient tolerance of ``"lbfgsb"``. ``"brentq"`` always solves to full precision.
    method : {"brentq", "lbfgsb"}, default "brentq"
        The SciPy solver that finds a coin's weight.

    Returns
    -------
    float
        The relative gain in the coin's weight, from -0.5 to 1.

    Raises
    ------
    InputError
        If a likelihood is not above 0 and at most 1, or an option is out of range.

    Warns
    -----
    BelowChanceLikelihoodWarning
        If a likelihood is more than 0.5 nats below chance. The result is then NaN.

    See Also
    --------
    vanilla_imv : The same from probabilities and outcomes.

    References
    ----------
    Domingue, Rahal, Faul, Freese, Kanopka, Rigos, Stenhaug and Tripathi (2025). PLOS ONE 20(3)
    e0316491. https://doi.org/10.1371/journal.pone.0316491

    Examples
    --------
    >>> round(imv_from_likelihoods(0.5310206485, 0.6349655951), 6)
    0.237229
    """
    baseline_score = _convert_likelihood(likelihood_basic, "likelihood_basic")
    enhanced_score = _convert_likelihood(likelihood_enhanced, "likelihood_enhanced")
    return _solve_imv(baseline_score, enhanced_score, method, tolerance)


def vanilla_imv(
    baseline: ProbabilityLike,
    enhanced: ProbabilityLike,
    outcomes: ArrayLike | float | None = None,
    epsilon: float = EPSILON,
    tolerance: float = _DEFAULT_TOLERANCE,
    method: SolverName = "brentq",
    *,
    pos_label: Label = None,
) -> float:
    """Return the IMV of one model over another.

    Parameters
    ----------
    baseline, enhanced : array-like or float
        The probability of the event in each row, or in all of them. Without `outcomes`, two
        geometric mean likelihoods.
    outcomes : array-like, optional
        Binary outcomes.
    epsilon : float, default 1e-9
        Probabilities are clipped to ``[epsilon, 1 - epsilon]``.
    tolerance : float, default 1e-9
        The gradient tolerance of ``"lbfgsb"``. ``"brentq"`` always solves to full precision.
    method : {"brentq", "lbfgsb"}, default "brentq"
        The SciPy solver that finds a coin's weight.
    pos_label : label, optional
        The event. 0/1, booleans, yes/no and true/false need none.

    Returns
    -------
    float
        The relative gain in the coin's weight, from -0.5 to 1.

    Raises
    ------
    InputError
        If an input cannot be scored. The message names the argument, the row and the fix.

    Warns
    -----
    BelowChanceLikelihoodWarning
        If a likelihood is more than 0.5 nats below chance. The result is then NaN.

    See Also
    --------
    compare : The same with an interval, weights, groups and more classes.

    References
    ----------
    Domingue, Rahal, Faul, Freese, Kanopka, Rigos, Stenhaug and Tripathi (2025). PLOS ONE 20(3)
    e0316491. https://doi.org/10.1371/journal.pone.0316491

    Examples
    --------
    >>> round(vanilla_imv(0.5, [0.7, 0.6, 0.4, 0.3], [1, 1, 0, 0]), 6)
    0.687083
    """
    if outcomes is not None:
        predictions = {"baseline": baseline, "enhanced": enhanced}
        baseline_score, enhanced_score = _validate_and_score(
            outcomes, "outcomes", predictions, epsilon, pos_label
        )
        return _solve_imv(baseline_score, enhanced_score, method, tolerance)

    try:
        baseline_likelihood = check_number(baseline, "baseline")
        enhanced_likelihood = check_number(enhanced, "enhanced")
    except InputError as error:
        problem = f"{error.problem} To score probabilities, pass outcomes as well."
        raise InputError(error.argument, problem) from None
    baseline_score = _convert_likelihood(baseline_likelihood, "baseline")
    enhanced_score = _convert_likelihood(enhanced_likelihood, "enhanced")
    return _solve_imv(baseline_score, enhanced_score, method, tolerance)


def score_binary_models(
    event_indicator: ClassCodes,
    n_rows: int,
    models: Sequence[ProbabilitySource],
    epsilon: float = EPSILON,
) -> list[float]:
    """Return each model's mean excess log-likelihood on `n_rows` unweighted binary outcomes.

    This equals `score_all_rows`, but saves its pass over the outcome to total each class.
    """
    sums = sum_scores(ScoringData(event_indicator, models, BINARY, epsilon))
    return [total / n_rows for total in sums[0, 0].tolist()]


def _validate_and_score(
    y: ArrayLike | float,
    outcome_name: str,
    predictions: Mapping[str, ProbabilityLike],
    epsilon: float,
    pos_label: Label,
) -> list[float]:
    """Validate a binary outcome and `predictions`, keyed by argument name, and score each one."""
    outcome = [y] if isinstance(y, str) else promote_scalar(y)
    event_indicator = read_binary_outcome(outcome, outcome_name, pos_label)
    n_rows = len(event_indicator)
    check_not_empty(outcome_name, n_rows)
    models = [
        read_event_probabilities(probabilities, argument, n_rows, outcome_name)
        for argument, probabilities in predictions.items()
    ]
    check_alignment([(outcome_name, y), *predictions.items()])
    return score_binary_models(event_indicator, n_rows, models, check_epsilon(epsilon))


def _convert_likelihood(likelihood: float, argument: str) -> float:
    """Validate a geometric mean likelihood, and return its excess log-likelihood."""
    return math.log(2 * check_likelihood(likelihood, argument))


def _check_solver_options(method: str, tolerance: float) -> None:
    check_choice(method, "method", _SOLVER_NAMES)
    check_between(tolerance, "tolerance", 0)


def _solve_imv(
    baseline_score: float, enhanced_score: float, method: str, tolerance: float
) -> float:
    """Return the IMV of two excess log-likelihoods, using the SciPy solver `method`."""
    _check_solver_options(method, tolerance)
    return compute_relative_gain(
        solve_weight(baseline_score, "The baseline's likelihood", method, tolerance),
        solve_weight(enhanced_score, "The enhanced model's likelihood", method, tolerance),
    )
