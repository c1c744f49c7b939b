"""The IMV as a scikit-learn scorer."""

from dataclasses import dataclass, replace
from typing import Any, Final, Self

import numpy as np
lazy from sklearn.utils.metadata_routing import MetadataRequest

from imvpy._core.entropy import (
    CHANCE_TOLERANCE,
    compute_prevalence_weights,
    compute_relative_gain,
    invert_entropy,
)
from imvpy._core.log_likelihood import EPSILON, ScoringData, score_all_rows
from imvpy._types import Array, ArrayLike, ContrastName, Label
from imvpy._validation.arrays import check_alignment
from imvpy._validation.errors import InputError
from imvpy._validation.labels import Factor
from imvpy._validation.metadata import MetadataArguments
from imvpy._validation.parameters import Settings
from imvpy._validation.predictions import read_predictions
from imvpy._validation.probabilities import expand_class_columns
from imvpy._validation.target import Target, order_classes

# In coin weight per nat. It orders models that the chance floor would tie, and leaves the overall
# IMV unchanged to eight decimal places.
_CHANCE_FLOOR_SLOPE: Final = 1e-9


@dataclass(eq=False)
class Scorer:
    """The callable that `imv_scorer` returns, which scikit-learn calls with (estimator, X, y)."""

    settings: Settings
    weight_request: bool | str | None = True

    def __call__(
        self, estimator: Any, X: object, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        if not hasattr(estimator, "predict_proba"):
            raise InputError(
                "estimator", "it has no predict_proba. Wrap it in CalibratedClassifierCV."
            )
        check_alignment([("y", y), ("X", X)])
        return _compute_ranking_score(self._make_scoring_data(estimator, X, y, sample_weight))

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Set whether metadata routing passes `sample_weight`, as for scikit-learn's scorers."""
        self.weight_request = sample_weight
        return self

    def get_metadata_routing(self) -> MetadataRequest:
        """Return the metadata request that scikit-learn's routing reads."""
        request = MetadataRequest(owner="imv_scorer")
        request.score.add_request(param="sample_weight", alias=self.weight_request)
        return request

    def _accept_sample_weight(self) -> bool:
        # scikit-learn calls this on each scorer of a multimetric search.
        return True

    def _make_scoring_data(
        self, estimator: Any, X: object, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> ScoringData:
        """Predict `X`, and align the probability columns with the classes of `y`."""
        settings = replace(self.settings, classes=estimator.classes_)
        estimator_classes = settings.classes
        predictions = {"estimator": estimator.predict_proba(X)}
        dataset, models, _ = read_predictions(
            y, predictions, None, MetadataArguments(sample_weight), settings
        )
        outcome = dataset.outcome
        assert isinstance(outcome, Factor)

        classes = self.settings.classes
        if not classes:
            # `y` may contain a class that the estimator was not trained on.
            labels = list(dict.fromkeys([*estimator_classes, *outcome.categories.tolist()]))
            classes = order_classes(labels, outcome.ordered_categories, settings.contrast, "y")
        (model,) = models["estimator"]
        model.values = expand_class_columns(model.values, estimator_classes, classes)
        model.columns = None

        target = Target.from_classes(classes, settings)
        return ScoringData(
            target.encode_outcome(outcome),
            target.align_models([model], "y"),
            target.contrast,
            settings.epsilon,
            dataset.weights,
        )


def _compute_extended_weights(scores: Array, is_binary: bool) -> Array:
    """Return (n_contrasts,) coin weights, extended to decrease continuously below chance."""
    if is_binary:
        below_chance_weights = np.exp(scores) / 2
    else:
        # A contrast stays at the chance floor for as long as it does in the overall IMV.
        scores_past_floor = np.minimum(scores + CHANCE_TOLERANCE, 0)
        below_chance_weights = np.exp(scores_past_floor) / 2 + _CHANCE_FLOOR_SLOPE * scores
    return np.where(scores < 0, below_chance_weights, invert_entropy(scores))


def _compute_ranking_score(scoring_data: ScoringData) -> float:
    """Return one model's overall IMV over prevalence, extended to keep decreasing below chance."""
    scores = score_all_rows(scoring_data)[:, 0]
    contrast = scoring_data.contrast
    model_weights = _compute_extended_weights(scores, contrast.is_binary)
    event_totals, nonevent_totals = contrast.split_totals(scoring_data.sum_class_weights()[0])
    with np.errstate(invalid="ignore"):
        prevalence = event_totals / (event_totals + nonevent_totals)
        imv = compute_relative_gain(compute_prevalence_weights(prevalence), model_weights)
    return float(contrast.average_contrasts(imv, event_totals, nonevent_totals))


def imv_scorer(
    *,
    contrast: ContrastName = "pairwise",
    classes: ArrayLike | None = None,
    pos_label: Label = None,
    epsilon: float = EPSILON,
) -> Scorer:
    """Make a scorer for scikit-learn's ``scoring=``: the IMV over the scored rows' prevalence.

    So that a hyperparameter search can rank every model, a contrast's score decreases continuously
    below chance, towards -1. Such values are for ranking only, and are not IMVs. Above two classes,
    the score equals the overall IMV wherever that exists.

    Parameters
    ----------
    contrast : {"one_vs_rest", "pairwise", "threshold"}, default "pairwise"
        Above two classes, the score is the overall IMV of these contrasts.
    classes : sequence, optional
        The order of the classes, from lowest to highest.
    pos_label : label, optional
        The event. 0/1, booleans, yes/no and true/false need none.
    epsilon : float, default 1e-9
        Probabilities are clipped to ``[epsilon, 1 - epsilon]``.

    Returns
    -------
    callable
        A function of ``(estimator, X, y, sample_weight=None)``, for which greater is better.

    Raises
    ------
    InputError
        If an option is out of range.

    See Also
    --------
    cross_compare : Evaluate the selected model, on rows that were not used to select it.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.model_selection import cross_val_score
    >>> from sklearn.naive_bayes import GaussianNB
    >>> X, y = load_iris(return_X_y=True)
    >>> cross_val_score(GaussianNB(), X, y, scoring=imv_scorer()).shape
    (5,)
    """
    settings = Settings(contrast=contrast, classes=classes, pos_label=pos_label, epsilon=epsilon)
    return Scorer(settings)
