"""`ItemResponse`, the scikit-learn classifier for item-response models."""

from typing import Self

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from imvpy._core.entropy import warn_caller
from imvpy._models.irt.item_fit import LatentFit, ResponseLayout, fit_item_model
from imvpy._models.irt.options import assign_item_factors, read_item_options
from imvpy._models.irt.response_checks import (
    NONCONVERGENCE_REMEDY,
    check_response_classes,
    factorize_identifiers,
    format_nonconvergence_message,
    format_unseen_message,
)
from imvpy._types import (
    Array,
    ArrayLike,
    ItemFactors,
    ItemModelName,
    ItemPrediction,
    ItemPrior,
    Label,
    Table,
)
from imvpy._validation.arrays import check_length, check_not_empty
from imvpy._validation.errors import InputError, format_list
from imvpy._validation.features import Features
from imvpy._validation.labels import factorize_labels, make_label_index
from imvpy._validation.probabilities import check_weights, read_weights


class ItemResponse(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """An item-response model, as a classifier of single responses.

    Parameters
    ----------
    model : {"Rasch", "1PL", "2PL", "3PL", "graded", "partial_credit"}, default "2PL"
        ``"Rasch"`` has one slope for all items, and with more than two categories is Masters'
        partial credit model. ``"partial_credit"`` is the generalised partial credit model, with a
        slope for each item. ``"1PL"`` is an alias of ``"Rasch"``.
    factors : mapping, optional
        Each dimension's items, for up to 12 correlated dimensions. Every item must be in exactly
        one. By default there is one dimension.
    prior : "hierarchical", None or mapping, default "hierarchical"
        The prior of the item parameters. ``"hierarchical"`` estimates it from the items, and None
        gives marginal maximum likelihood. A mapping gives fixed priors: ``"slope"`` may be
        ``("lognormal", mean, sd)`` or ``("normal", mean, sd)``, ``"intercept"`` may be
        ``("normal", mean, sd)``, and 3PL's ``"guess"`` may be ``("beta", a, b)``.
    prediction : {"posterior", "plug_in"}, default "posterior"
        Whether to average the probabilities over the person's posterior distribution of ability,
        or to evaluate them at its mean.
    person : label, default "id"
        The column of `X` that identifies the respondent.
    item : label, default "item"
        The column of `X` that identifies the item.

    Attributes
    ----------
    classes_ : numpy.ndarray
        The sorted response categories, in the order of the columns of `predict_proba`.
    items_ : pandas.DataFrame
        A row for each item: its ``slope``, an intercept for each category after its lowest
        (``step_1``, ...) and, for 3PL, ``guess``. They are mirt's a1, d and g, with abilities of
        variance 1. With `factors`, the column ``factor`` names the item's dimension.
    abilities_ : pandas.Series or pandas.DataFrame
        Each person's posterior mean ability (the EAP estimate). With `factors`, it has a column for
        each dimension.
    correlations_ : pandas.DataFrame
        The correlations of the dimensions. Without `factors`, the one dimension is ``"ability"``.
    converged_ : bool
        Whether the EM algorithm converged.

    See Also
    --------
    compare_items : Compare such models on held-out responses.

    Notes
    -----
    The fit maximises the marginal likelihood times the prior. Unless `prior` is hierarchical or has
    ``"guess"``, 3PL's log-odds of guessing have a normal prior with mean -1.5 and standard
    deviation 0.5.

    Examples
    --------
    >>> X = {"id": [1, 1, 2, 2, 3, 3], "item": ["a", "b"] * 3}
    >>> ItemResponse("Rasch").fit(X, [1, 1, 1, 0, 0, 0]).predict_proba(X).shape
    (6, 2)
    """

    def __init__(
        self,
        model: ItemModelName = "2PL",
        *,
        factors: ItemFactors | None = None,
        prior: ItemPrior = "hierarchical",
        prediction: ItemPrediction = "posterior",
        person: Label = "id",
        item: Label = "item",
    ) -> None:
        self.model = model
        self.factors = factors
        self.prior = prior
        self.prediction = prediction
        self.person = person
        self.item = item

    def fit(
        self, X: Table | ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Estimate the item parameters and the persons' abilities.

        Parameters
        ----------
        X : table
            A row for each response, with its person and its item.
        y : array-like
            The responses: numbers, or an ordered categorical. Missing responses are skipped.
        sample_weight : array-like, optional
            Sampling weights, which must be the same in all of a person's rows.

        Returns
        -------
        ItemResponse
            This model, fitted.
        """
        options = read_item_options(self.model, self.prior, self.prediction)
        persons, items = factorize_identifiers(Features.read(X), self.person, self.item)
        item_factors = assign_item_factors(self.factors, items.categories)
        responses = factorize_labels(y, "y")
        check_length("X", len(persons), "y", len(responses))
        observed_rows = np.flatnonzero(responses.codes >= 0)
        check_not_empty("y", len(observed_rows))
        weights = None
        if sample_weight is not None:
            weights = read_weights(sample_weight, "sample_weight", len(persons), "y")[observed_rows]
            check_weights(weights, "sample_weight")

        responses = responses.take(observed_rows).sort_categories()
        classes = responses.categories.tolist()
        is_ordered = responses.ordered_categories is not None
        check_response_classes(self.model, classes, is_ordered, "y")
        if len(classes) < 2:
            raise InputError(
                "y", f"every response is {format_list(classes)}, so no model can be fitted."
            )

        self._item_fit = fit_item_model(
            options,
            persons.codes[observed_rows],
            items.codes[observed_rows],
            responses.codes,
            weights,
            ResponseLayout(len(persons.categories), len(classes), item_factors),
        )
        # scikit-learn expects sorted classes, which an ordered categorical's need not be.
        self._class_order = np.argsort(np.array(classes))
        self.classes_ = np.array(classes)[self._class_order]
        self.converged_ = self._item_fit.converged
        assert self._item_fit.latent_fit is not None
        self._store_estimates(self._item_fit.latent_fit, persons.categories, items.categories)
        if not self.converged_:
            message = format_nonconvergence_message(f"The {self.model} model")
            warn_caller(f"{message} {NONCONVERGENCE_REMEDY}", ConvergenceWarning)
        return self

    def predict_proba(self, X: Table | ArrayLike) -> Array:
        """Return the probability of each response category.

        Parameters
        ----------
        X : table
            A row for each response to predict, with its person and its item.

        Returns
        -------
        numpy.ndarray
            A column for each of ``classes_``. A new person gets the population average, and a new
            item the frequencies of all responses, with a warning.
        """
        check_is_fitted(self)
        persons, items = factorize_identifiers(Features.read(X), self.person, self.item)
        # These are the codes used in training, or -1 for a new label.
        person_codes = self.abilities_.index.get_indexer(persons.categories)[persons.codes]
        item_codes = self.items_.index.get_indexer(items.categories)[items.codes]
        n_unseen = self._item_fit.count_unseen_rows(person_codes, item_codes)
        if n_unseen:
            warn_caller(format_unseen_message(f"The {self.model} model", n_unseen))
        probabilities = self._item_fit.predict_probabilities(person_codes, item_codes)
        return np.asarray(probabilities[self._class_order].T)

    def predict(self, X: Table | ArrayLike) -> Array:
        """Return the most probable response.

        Parameters
        ----------
        X : table
            A row for each response to predict, with its person and its item.

        Returns
        -------
        numpy.ndarray
            One of ``classes_`` for each row.
        """
        return np.asarray(self.classes_[self.predict_proba(X).argmax(axis=1)])

    def _store_estimates(self, fit: LatentFit, persons: pd.Index, items: pd.Index) -> None:
        """Set the attributes that are labelled by person, item or dimension."""
        names = make_label_index(["ability"] if self.factors is None else list(self.factors))
        self.correlations_ = pd.DataFrame(fit.solution.correlations, index=names, columns=names)
        self.items_ = _make_parameter_table(fit, items)
        abilities = fit.compute_abilities()
        self.abilities_: pd.Series | pd.DataFrame
        if self.factors is None:
            self.abilities_ = pd.Series(abilities[0], index=persons)
        else:
            self.abilities_ = pd.DataFrame(abilities.T, index=persons, columns=names)
            self.items_["factor"] = names[fit.structure.item_factors]


def _make_parameter_table(fit: LatentFit, item_labels: pd.Index) -> pd.DataFrame:
    """Return `ItemResponse.items_`, with NaN for the parameters that an item does not have."""
    n_classes = len(fit.structure.category_counts)
    columns = ["slope", *(f"step_{category}" for category in range(1, n_classes))]
    if fit.structure.family == "3PL":
        columns.append("guess")
    table = pd.DataFrame(fit.solution.parameters.T, index=item_labels, columns=columns)
    if fit.structure.family == "3PL":
        table["guess"] = expit(table["guess"])
    # An item with only one observed category has no parameters.
    has_parameters = np.isfinite(table["step_1"])
    return table.where(np.isfinite(table)).where(has_parameters, axis=0)
