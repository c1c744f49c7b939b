"""A formula with only fixed terms, prepared on one dataset or on many subsets of its rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from typing import Self

from imvpy._model_selection.model import FitOptions, FoldResult, PreparedModel
from imvpy._model_selection.split import Fold
from imvpy._models.formula.parser import Formula
from imvpy._models.imputed_copies import PerCopySpec
from imvpy._models.logistic.fold_batch import can_batch_folds, fit_fold_batches
from imvpy._models.logistic.regression import LogisticModel
from imvpy._models.matrix.model_matrix import ModelMatrix
from imvpy._types import Array, Label
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import InputError, Note
from imvpy._validation.features import FeatureGroups
lazy from imvpy._models.formula.encoding import encode_formula
lazy from imvpy._models.formula.offset import evaluate_offset
lazy from imvpy._models.formula.shared_factors import SharedFactors

# Up to these sizes, encoding a subset of the rows takes about as long as fitting all its folds.
_MAX_SUBSET_ROWS = 5000
# Rows times columns squared.
_MAX_SUBSET_PRODUCTS = 1 << 20


class FormulaSpec(PerCopySpec):
    """A formula with only fixed terms, which is fitted as an unpenalised logistic regression."""

    def __init__(
        self, name: Label, feature_groups: dict[Label, list[int]], formula: Formula
    ) -> None:
        self.name = name
        self.feature_groups = FeatureGroups(feature_groups)
        self.formula = formula
        self.columns = formula.column_indices
        self.required_columns = formula.column_indices
        self.shared_encoding: _SharedEncoding | None = None

    def expect_subsets(self, data: Dataset, options: FitOptions) -> Self:
        if self.shared_encoding is not None:
            return self
        spec = copy(self)
        # A subset may be valid although all rows are not, as with too many categories.
        with suppress(InputError):
            spec.shared_encoding = _SharedEncoding(self, data, options)
        return spec

    def prepare_copy(self, data: Dataset, options: FitOptions) -> PreparedModel:
        matrix = None if self.shared_encoding is None else self.shared_encoding.take_matrix(data)
        if matrix is not None and can_batch_folds(matrix, self.feature_groups, data):
            return _DeferredModel(self, matrix, partial(self._encode_model, data, options))
        return self._encode_model(data, options)

    def _encode_model(self, data: Dataset, options: FitOptions) -> LogisticModel:
        offset = evaluate_offset(self.formula, data, options)
        factors = None if self.shared_encoding is None else self.shared_encoding.factors
        matrix = encode_formula(self.formula, data, self.feature_groups, options, factors)
        return LogisticModel(
            self.name, self.feature_groups, matrix, data, penalty=0.0, offset=offset
        )


class _SharedEncoding:
    """What the subsets of the rows of `data` can share."""

    def __init__(self, spec: FormulaSpec, data: Dataset, options: FitOptions) -> None:
        self._spec = spec
        self._data = data
        self._options = options
        self.factors = SharedFactors.evaluate(spec.formula, data, options.impute)

    @cached_property
    def _matrix(self) -> ModelMatrix | None:
        """The model matrix of all rows, if each of its rows depends on that row alone."""
        formula = self._spec.formula
        if self._options.fits_subsets or formula.offset_terms or not self.factors.is_complete:
            return None
        with suppress(InputError):
            feature_groups = self._spec.feature_groups
            return encode_formula(formula, self._data, feature_groups, self._options, self.factors)
        return None

    def take_matrix(self, subset: Dataset) -> ModelMatrix | None:
        """Return the rows of a small `subset`, in columns that it may leave constant."""
        if len(subset) > _MAX_SUBSET_ROWS or self._matrix is None:
            return None
        if len(subset) * self._matrix.n_columns**2 > _MAX_SUBSET_PRODUCTS:
            return None
        return self._matrix.take_rows(self.factors.find_rows(subset))


class _DeferredModel(PreparedModel):
    """Fits a subset's rows of a shared matrix, and encodes the subset only if a fit is rejected.

    An accepted fit has a unique optimum, so no level is unseen and no term is constant or collinear.
    It is therefore the fit of the subset's own matrix, and has no notes.
    """

    is_thread_safe = True

    def __init__(
        self, spec: FormulaSpec, matrix: ModelMatrix, encode_model: Callable[[], LogisticModel]
    ) -> None:
        self.name = spec.name
        self.feature_groups = spec.feature_groups
        self._matrix = matrix
        self._encode_model = encode_model
        self._model: LogisticModel | None = None

    def _get_model(self) -> LogisticModel:
        if self._model is None:
            self._model = self._encode_model()
        return self._model

    def __getstate__(self) -> dict[str, object]:
        # A worker must not receive the rows of every other subset.
        model = self._get_model()
        return {"name": self.name, "feature_groups": self.feature_groups, "_model": model}

    def fit_folds(self, data: Dataset, folds: Sequence[Fold]) -> Iterator[Array | None]:
        fits = fit_fold_batches(self._matrix, data, folds)
        for index, probabilities in enumerate(fits):
            if probabilities is None:
                yield from self._get_model().fit_folds(data, folds[index:])
                return
            yield probabilities

    def fit_predict(self, data: Dataset, fold: Fold, subsets: Array, rows: Array) -> FoldResult:
        return self._get_model().fit_predict(data, fold, subsets, rows)

    def get_notes(self, data: Dataset, folds: list[Fold], fits: list[FoldResult]) -> list[Note]:
        return [] if self._model is None else self._model.get_notes(data, folds, fits)

    def get_model_cache_key(self) -> object:
        return self._get_model().get_model_cache_key()
