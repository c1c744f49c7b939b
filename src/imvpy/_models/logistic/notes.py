"""Diagnostics of logistic regressions: separation, unseen categories, imputation, constant terms."""

from itertools import chain

import numpy as np
import pandas as pd

from imvpy._model_selection.model import FoldResult
from imvpy._model_selection.split import Fold
from imvpy._models.frequencies import CountedRows, format_observation_count
from imvpy._models.matrix.model_matrix import ModelMatrix
from imvpy._models.matrix.orthogonalization import Conditioning
from imvpy._models.matrix.terms import Term
from imvpy._types import Label
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import Note, format_list, format_value

_MAX_LISTED_TERMS = 5
_MAX_LISTED_LEVELS = 5
# Searching every fold for separated levels would be quadratic for leave-one-out.
_MAX_SEARCHED_FOLDS = 50


def _find_separated_levels(data: Dataset, folds: list[Fold], term: Term) -> list[Label]:
    """Return the term's levels, or tuples of levels, that lack a class in some training set."""
    n_classes = len(data.estimator_labels)
    n_combinations = term.n_combinations
    combination_index = term.get_combination_index(slice(None))
    bin_index = combination_index.clip(0) * n_classes + data.codes
    is_counted = combination_index >= 0
    if data.weights is not None:
        is_counted &= data.weights > 0
    is_separated = np.zeros(n_combinations, bool)
    for fold in folds[:_MAX_SEARCHED_FOLDS]:
        train = fold.train
        counts = np.bincount(bin_index[train], is_counted[train], n_combinations * n_classes)
        is_observed = counts.reshape(-1, n_classes) > 0
        lacks_class = (is_observed != is_observed.any(axis=0)).any(axis=1)
        is_separated |= is_observed.any(axis=1) & lacks_class
    levels = [factor.categories for factor in term.categorical_factors.values()]
    combinations = pd.MultiIndex.from_product(levels) if len(levels) > 1 else levels[0]
    return list(combinations[is_separated].tolist())


def _describe_separated_term(data: Dataset, folds: list[Fold], term: Term) -> str:
    description = f"the term {term.name}"
    if term.categorical_factors:
        levels = _find_separated_levels(data, folds, term)
        if levels:
            description += f", at {format_list(levels, _MAX_LISTED_LEVELS)}"
    return description


def make_fit_notes(
    model_name: Label, matrix: ModelMatrix, data: Dataset, folds: list[Fold], fits: list[FoldResult]
) -> list[Note]:
    """Report perfect separation and unseen categories in any of `fits`."""
    notes = []
    if any(fit.n_separated for fit in fits):
        term_indices = sorted(set(chain.from_iterable(fit.separated_terms for fit in fits)))
        terms = [matrix.terms[index] for index in term_indices[:_MAX_LISTED_TERMS]]
        location = "; ".join(_describe_separated_term(data, folds, term) for term in terms)
        message = (
            f"{format_value(model_name)} has perfect separation in {location or 'its terms'}: some "
            "training rows are predicted with certainty, and its coefficients are unbounded."
        )
        remedy = "Merge rare categories, drop a term or use a penalised model."
        notes.append(Note("separation", message, remedy))
    if any(fit.n_unseen for fit in fits):
        message = (
            f"{format_value(model_name)} encountered a category unseen in training, and gave it "
            "the average effect of the others."
        )
        notes.append(Note("unseen", message, "If it is rare, merge it with another."))
    return notes


def _find_constant_terms(matrix: ModelMatrix) -> list[Label]:
    """Return the names of the terms with no column that varies, ignoring missing values."""
    is_varying = np.fmax.reduce(matrix.dense) > np.fmin.reduce(matrix.dense)
    is_varying = np.append(is_varying, np.ones(matrix.n_indicator_columns, bool))
    varying_terms = matrix.term_indices[is_varying]
    return [term.name for index, term in matrix.terms.items() if index not in varying_terms]


def make_formula_notes(
    model_name: Label, matrix: ModelMatrix, data: Dataset, conditioning: Conditioning
) -> list[Note]:
    """Report a formula's imputed rows, and its constant and collinear terms."""
    notes = []
    incomplete_rows = np.flatnonzero(matrix.mark_incomplete_rows())
    n_imputed = CountedRows.from_dataset(data, incomplete_rows).count_observations()
    if n_imputed:
        message = (
            f"{format_value(model_name)} has missing values in {format_observation_count(data, n_imputed)}, "
            "which were imputed with their training mean."
        )
        notes.append(Note("imputed", message, "To score complete rows only, use {drop}."))
    constant_terms = _find_constant_terms(matrix)
    if constant_terms and matrix.has_intercept:
        message = (
            f"In {format_value(model_name)}, {format_list(constant_terms)} is the same in every "
            "row, so it adds nothing."
        )
        notes.append(Note("constant", message, "Check the term's spelling and its values."))
    if conditioning.redundant_terms:
        names = [matrix.terms[index].name for index in conditioning.redundant_terms]
        message = (
            f"In {format_value(model_name)}, {format_list(names)} is collinear with earlier terms "
            "to within rounding error, so the fit omits it."
        )
        remedy = "If it is a power or a product, centre its variables before computing it."
        notes.append(Note("collinear", message, remedy))
    return notes
