"""A formula with random terms, as a model for the cross-validation loop."""

from typing import NamedTuple

import numpy as np

from imvpy._model_selection.model import FitOptions, FoldResult
from imvpy._model_selection.split import Fold
from imvpy._models.formula.parser import Formula
from imvpy._models.formula.random_terms import RandomTerm
from imvpy._models.frequencies import (
    CountedRows,
    compute_likelihood_weights,
    format_observation_count,
    normalize_sampling_weights,
)
from imvpy._models.imputed_copies import PerCopySpec
from imvpy._models.logistic.regression import LogisticModel, MatrixModel
from imvpy._models.matrix.model_matrix import ModelMatrix
from imvpy._models.matrix.size_limits import check_dense_factorization
from imvpy._models.mixed.fitting import fit_mixed_model
from imvpy._models.mixed.fixed_columns import expand_few_indicators, make_fold_columns
from imvpy._models.mixed.laplace import FixedDesign
from imvpy._models.mixed.prediction import predict_probabilities
from imvpy._models.mixed.structure import EffectStructure, RandomDesign
from imvpy._types import Array, Label
from imvpy._validation.arrays import describe_column
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import (
    InputError,
    Note,
    check_limit,
    format_value,
    make_unknown_name_error,
)
from imvpy._validation.features import FeatureGroups, Features
from imvpy._validation.labels import combine_codes, factorize_labels
lazy from imvpy._models.formula.encoding import encode_formula
lazy from imvpy._models.formula.offset import evaluate_offset

# The covariance parameters, and each row's cost, grow as the square of this.
_MAX_RANDOM_COLUMNS = 30
# Each iteration inverts a dense matrix of this order.
_MAX_COUPLED_EFFECTS = 5000


class RandomEffects(NamedTuple):
    """Effects that may be correlated with one another: a term with |, or part of one with ||."""

    # The index of the term in the formula's `term_names`.
    term_index: int
    # (n_rows,) each row's group, counting from 0.
    group_index: Array
    # The variables whose coefficients vary by group.
    matrix: ModelMatrix

    @property
    def n_columns(self) -> int:
        return self.matrix.has_intercept + self.matrix.n_columns


class MixedEffectsSpec(PerCopySpec):
    """A formula with random terms. `feature_groups` indexes its fixed terms and then those."""

    def __init__(
        self,
        name: Label,
        feature_groups: dict[Label, list[int]],
        formula: Formula,
        features: Features,
    ) -> None:
        self.name = name
        self.feature_groups = FeatureGroups(feature_groups)
        self.formula = formula
        self._effects_formulas = [
            Formula(term.effects_formula, features) for term in formula.random_terms
        ]
        if any(effects.offset_terms for effects in self._effects_formulas):
            raise formula.make_error(
                "an offset has no coefficient to vary by group. Write offset(x) + (1 | site)."
            )
        self._grouping_indices = _find_grouping_columns(formula, features)
        indices = list(formula.column_indices)
        for effects_formula in self._effects_formulas:
            indices += effects_formula.column_indices
        indices += self._grouping_indices.values()
        self.columns = list(dict.fromkeys(indices))
        self.required_columns = self.columns

    def prepare_copy(self, data: Dataset, options: FitOptions) -> MixedEffectsModel:
        formula = self.formula
        if len(data.estimator_labels) > 2:
            raise formula.make_error(
                "random effects need an outcome with two classes. Merge classes, or drop the term."
            )
        offset = evaluate_offset(formula, data, options)
        matrix = encode_formula(formula, data, self.feature_groups, options)
        remedy = "Use fewer numeric terms, or smaller bases."
        check_dense_factorization(formula.argument_name, len(data), matrix.n_dense_columns, remedy)
        fixed_model = LogisticModel(
            self.name, self.feature_groups, matrix, data, penalty=0.0, offset=offset
        )
        random_effects = []
        for index in range(len(formula.random_terms)):
            random_effects += self._encode_random_term(data, index, options)
        _check_model_size(formula.argument_name, random_effects)
        return MixedEffectsModel(fixed_model, formula.random_terms, random_effects)

    def _read_group_codes(self, data: Dataset, column_name: str) -> Array:
        if column_name not in self._grouping_indices:
            assert data.groups is not None
            return data.groups.codes
        column = data.features.get_column(self._grouping_indices[column_name])
        return factorize_labels(column, describe_column(column_name)).require_complete().codes

    def _encode_random_term(
        self, data: Dataset, index: int, options: FitOptions
    ) -> list[RandomEffects]:
        """Encode the random term at `index`, as one item for each independent set of effects."""
        term = self.formula.random_terms[index]
        effects_formula = self._effects_formulas[index]
        group_codes = [self._read_group_codes(data, name) for name in term.grouping_columns]
        group_index = combine_codes(group_codes, sort=True)
        has_effects = effects_formula.has_intercept or effects_formula.fixed_terms
        if not (has_effects and group_index.any()):
            raise self.formula.make_error(
                f"{term.name} has nothing to vary. It needs an effect and several groups."
            )
        term_index = len(self.formula.fixed_terms) + index
        parts = [effects_formula] if term.is_correlated else effects_formula.split_terms()
        random_effects = []
        for part in parts:
            all_terms = FeatureGroups({term.name: list(range(len(part.fixed_terms)))})
            matrix = encode_formula(part, data, all_terms, options._replace(fits_subsets=False))
            missing_mask = matrix.mark_incomplete_rows()
            if missing_mask.any():
                problem = f"{term.name} has a missing value, and a random slope is not imputed."
                row = int(missing_mask.argmax())
                raise InputError(self.formula.argument_name, problem, row, remedy="Use {drop}.")
            random_effects.append(RandomEffects(term_index, group_index, matrix))
        return random_effects


def _check_model_size(argument_name: str, random_effects: list[RandomEffects]) -> None:
    """Raise InputError if the fit would take hours."""
    check_limit(
        argument_name,
        sum(effects.n_columns for effects in random_effects),
        _MAX_RANDOM_COLUMNS,
        "random intercepts and slopes",
        "Remove slopes. For a variable with many levels, write (1 | site/level), not (level | site).",
    )
    if len(random_effects) == 1:
        return
    # The structure does not depend on the columns' values.
    designs = [
        RandomDesign(effects.group_index, np.zeros((len(effects.group_index), effects.n_columns)))
        for effects in random_effects
    ]
    check_limit(
        argument_name,
        int(EffectStructure(designs).schur_layout.block_sizes.max(initial=0)),
        _MAX_COUPLED_EFFECTS,
        "coupled random effects outside the largest grouping",
        "Remove a crossed term or its slopes, or keep a sample of its groups.",
    )


def _find_grouping_columns(formula: Formula, features: Features) -> dict[str, int]:
    """Return the index of each grouping column that is a feature, by name."""
    # The column that is passed as `groups` is not a feature, but may have a random effect.
    groups_column = str(features.reserved_columns.get("groups"))
    index_by_name = formula.column_index_by_name
    indices = {}
    for term in formula.random_terms:
        for name in term.grouping_columns:
            if name == groups_column:
                continue
            if name not in index_by_name:
                raise make_unknown_name_error(formula.argument_name, name, "column", index_by_name)
            indices[name] = index_by_name[name]
    return indices


class MixedEffectsModel(MatrixModel):
    """The terms of `fixed_model`, plus `random_terms`, which `random_effects` encodes."""

    def __init__(
        self,
        fixed_model: LogisticModel,
        random_terms: list[RandomTerm],
        random_effects: list[RandomEffects],
    ) -> None:
        super().__init__(
            fixed_model.name,
            fixed_model.feature_groups,
            expand_few_indicators(fixed_model.model_matrix),
        )
        self._fixed_model = fixed_model
        self._random_terms = random_terms
        self._random_effects = [
            effects._replace(matrix=effects.matrix.to_dense()) for effects in random_effects
        ]

    def fit_predict(self, data: Dataset, fold: Fold, subsets: Array, rows: Array) -> FoldResult:
        # The fit without random terms detects separation and unseen categories.
        fixed_result = self._fixed_model.fit_predict(data, fold, subsets, rows)
        term_indices = self.feature_groups.get_columns(subsets[0])
        random_effects = [
            effects for effects in self._random_effects if effects.term_index in term_indices
        ]
        if not random_effects:
            return fixed_result
        train = fold.train
        if data.weights is not None:
            train = train[data.weights[train] > 0]
        counted_rows = CountedRows.from_dataset(data, train)
        weights = compute_likelihood_weights(normalize_sampling_weights(data, train), counted_rows)
        designs = [_make_random_designs(effects, counted_rows, rows) for effects in random_effects]
        # A slope whose variable is zero in every training row leaves no column.
        train_designs = [design for design, _ in designs if design.n_columns]
        test_designs = [design for _, design in designs if design.n_columns]
        if not train_designs:
            return fixed_result
        train_columns, test_columns = make_fold_columns(
            self.model_matrix, term_indices, counted_rows, rows
        )
        offset = self._fixed_model.offset
        if offset is None:
            offset = np.zeros(len(data))
        elif self.model_matrix.has_intercept:
            # The intercept absorbs the mean, and the optimiser starts it at zero.
            offset = offset - np.average(offset[train], weights=weights)
        fixed_design = FixedDesign(train_columns, data.codes[train], weights, offset[train])
        fit = fit_mixed_model(fixed_design, train_designs)
        fixed_logits = offset[rows] + test_columns.matvec(fit.coef)
        probabilities = predict_probabilities(fixed_logits, test_designs, fit.terms)
        # `separated_terms` lists the terms that reached no optimum, so it includes these.
        unconverged_terms = [] if fit.converged else [item.term_index for item in random_effects]
        return fixed_result._replace(
            values=probabilities[None],
            separated_terms=(*fixed_result.separated_terms, *unconverged_terms),
        )

    def get_notes(self, data: Dataset, folds: list[Fold], fits: list[FoldResult]) -> list[Note]:
        n_fixed_terms = len(self.model_matrix.terms)
        fixed_fits = []
        for fit in fits:
            fixed_terms = tuple(index for index in fit.separated_terms if index < n_fixed_terms)
            fixed_fits.append(fit._replace(separated_terms=fixed_terms))
        notes = self._fixed_model.get_notes(data, folds, fixed_fits)
        name = format_value(self.name)
        if any(index >= n_fixed_terms for fit in fits for index in fit.separated_terms):
            message = f"A fit of {name} did not converge, so its probabilities may be inaccurate."
            notes.append(Note("convergence", message, "Remove a random slope or a random term."))
        group_indices = {item.term_index: item.group_index for item in self._random_effects}
        for term, group_index in zip(self._random_terms, group_indices.values(), strict=True):
            n_unseen = _count_unseen_observations(data, group_index, folds)
            if n_unseen:
                message = (
                    f"In {name}, {term.name} encountered a group unseen in training in "
                    f"{format_observation_count(data, n_unseen)}, and gave those the population-averaged "
                    "probability."
                )
                notes.append(Note("unseen", message))
        return notes

    def get_interaction_features(self) -> list[Label]:
        return self._fixed_model.get_interaction_features()

    def get_model_cache_key(self) -> object:
        fixed_key = self._fixed_model.get_model_cache_key()
        return type(self).__name__, self.feature_groups, fixed_key, self._random_effects


def _make_random_designs(
    effects: RandomEffects, train: CountedRows, test: Array
) -> tuple[RandomDesign, RandomDesign]:
    """Return the designs of `train` and `test`. A group with no training row has the index -1."""
    # A change of basis does not change a model whose covariance is unstructured.
    matrix = effects.matrix
    train_columns, test_columns = make_fold_columns(matrix, list(matrix.terms), train, test)
    train_groups = effects.group_index[train.indices]
    is_trained = np.bincount(train_groups, minlength=effects.group_index.max() + 1) > 0
    new_index = np.where(is_trained, is_trained.cumsum() - 1, -1)
    return (
        RandomDesign(new_index[train_groups], train_columns.X),
        RandomDesign(new_index[effects.group_index[test]], test_columns.X),
    )


def _count_unseen_observations(data: Dataset, group_index: Array, folds: list[Fold]) -> int:
    """Count the test observations, over all folds, whose group has no training row."""
    unseen_rows = [
        fold.test[np.isin(group_index[fold.test], group_index[fold.train], invert=True)]
        for fold in folds
    ]
    return CountedRows.from_dataset(data, np.concatenate(unseen_rows)).count_observations()
