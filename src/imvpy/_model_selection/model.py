"""The interface between models and the cross-validation loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple, Self

from imvpy._model_selection.split import Fold
from imvpy._types import Array, Label, Seed
from imvpy._validation.dataset import Dataset
from imvpy._validation.errors import Note
from imvpy._validation.features import FeatureGroups

FUNCTION_HINT = (
    "If the model names its columns, pass a function from the feature list to an estimator, such "
    "as lambda features: make_pipeline(make_column_transformer((StandardScaler(), features)), "
    "LogisticRegression())."
)


class FoldResult(NamedTuple):
    """One fold's predictions and fit diagnostics.

    `values` has shape (n_subsets, n_rows), or (n_subsets, n_rows, n_classes) above two classes.
    """

    values: Array
    # The number of fits with no finite optimum.
    n_separated: int = 0
    # The number of test rows with a category that is absent from the training rows.
    n_unseen: int = 0
    # The indices of the terms whose coefficients are unbounded.
    separated_terms: tuple[int, ...] = ()


class FitOptions(NamedTuple):
    """The options of a call that affect how a model is prepared."""

    random_state: Seed
    # Whether a formula's missing values are imputed within each fold.
    impute: bool
    # Whether the model will be fitted on many feature subsets, as for Shapley values.
    fits_subsets: bool


class ModelSpec(ABC):
    """A user's model, resolved against the columns of X before any row is read."""

    name: Label
    # The indices of the columns that the model reads, and of those that may have no missing value.
    columns: list[int]
    required_columns: list[int]

    @abstractmethod
    def prepare(self, data: Dataset, options: FitOptions) -> PreparedModel:
        """Do the work that all folds share, such as encoding the model matrix."""

    def expect_subsets(self, data: Dataset, options: FitOptions) -> Self:
        """Return an equivalent spec that is faster to prepare on many subsets of these rows."""
        return self


class PreparedModel(ABC):
    """A model that is ready to be fitted on any fold of one dataset."""

    name: Label
    feature_groups: FeatureGroups
    # The number of feature subsets to fit in one task.
    batch_size = 1
    # Whether several of its fits may run on threads of this process.
    is_thread_safe = False

    @abstractmethod
    def fit_predict(self, data: Dataset, fold: Fold, subsets: Array, rows: Array) -> FoldResult:
        """Fit on the fold's training rows, and predict the row indices `rows`.

        `subsets` is a boolean mask of shape (n_subsets, n_feature_groups), with one fit a subset.
        """

    def fit_folds(self, data: Dataset, folds: Sequence[Fold]) -> Iterator[Array | None]:
        """Fit `folds` together on all features, where that is faster than `fit_predict`.

        Yield each fold's probabilities for all rows, or None to leave that fold to `fit_predict`.
        """
        return repeat(None, len(folds))

    def get_notes(self, data: Dataset, folds: list[Fold], fits: list[FoldResult]) -> list[Note]:
        """Return the diagnostics of these fits."""
        return []

    def get_interaction_features(self) -> list[Label]:
        """Return the feature groups that hold only interaction terms."""
        return []

    def has_user_code(self) -> bool:
        """Return whether the fits could change while both cache keys stay the same."""
        return False

    def get_model_cache_key(self) -> object:
        """Return the state that determines all of this model's fits."""
        return type(self).__name__, vars(self) | {"name": None}

    def get_subset_cache_key(self, data: Dataset, subsets: Array) -> object:
        """Return the further state that determines the fits of `subsets`."""
        return subsets
