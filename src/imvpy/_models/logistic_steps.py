"""Recognise a user's LogisticRegression, and fit it on rows of counts without repeating them."""

import numpy as np
import pandas as pd
lazy from sklearn.base import BaseEstimator
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.pipeline import Pipeline
lazy from sklearn.preprocessing import StandardScaler

from imvpy._types import Array
from imvpy._validation.features import FeatureTable

type LogisticSteps = tuple[StandardScaler | None, LogisticRegression]

# These take a step for each row, so their iterates differ between weighted and repeated rows.
_STOCHASTIC_SOLVERS = ("sag", "saga")
_FLOAT64_SOURCES = {np.dtype(np.float64), np.dtype(np.int64)}


def get_logistic_steps(estimator: BaseEstimator) -> LogisticSteps | None:
    """Return `(scaler, classifier)` for a LogisticRegression, alone or after a StandardScaler."""
    steps = [estimator]
    if type(estimator) is Pipeline:
        steps = [step for _, step in estimator.steps]
    # With a metadata request, a step may have been configured to take or to ignore weights.
    if any(hasattr(step, "_metadata_request") for step in steps):
        return None
    # Subclasses may fit differently, so the types must match exactly.
    step_types = [type(step) for step in steps]
    if step_types == [LogisticRegression]:
        return None, steps[0]
    if step_types == [StandardScaler, LogisticRegression]:
        return steps[0], steps[1]
    return None


def accepts_frequency_weights(estimator: BaseEstimator) -> bool:
    """Return whether `fit_with_frequencies` gives the same fit as repeated rows do."""
    steps = get_logistic_steps(estimator)
    return steps is not None and steps[1].solver not in _STOCHASTIC_SOLVERS


def fit_with_frequencies(
    estimator: BaseEstimator, X: FeatureTable, y: Array, frequencies: Array, weights: Array
) -> None:
    """Fit in place. `weights` are the products of the sampling weights and the `frequencies`."""
    steps = get_logistic_steps(estimator)
    assert steps is not None
    scaler, classifier = steps
    if scaler is not None:
        # Its tolerance for a constant column grows with the sum of the weights.
        X = scaler.fit(X, sample_weight=frequencies / frequencies.mean()).transform(X)
    classifier.fit(X, y, sample_weight=weights)


def strip_column_names(estimator: BaseEstimator, X: FeatureTable) -> FeatureTable:
    """Return a numeric DataFrame as the array that a logistic regression would convert it to.

    On a small table, scikit-learn's checks of a DataFrame take a third as long as the fit.
    """
    if not isinstance(X, pd.DataFrame) or get_logistic_steps(estimator) is None:
        return X
    if not set(X.dtypes) <= _FLOAT64_SOURCES:
        return X
    return X.to_numpy(np.float64)
