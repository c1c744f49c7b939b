"""Protocols and type aliases for public arguments, and the array types that all layers share."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Protocol

from numpy.typing import NDArray
lazy from numpy.random import RandomState

type Array = NDArray[Any]
type RowSelection = slice | Array


class SupportsArray(Protocol):
    """A NumPy array, a tensor, or a pandas, Polars or Arrow column or table."""

    def __array__(self) -> Array: ...


class HasColumns(Protocol):
    """A pandas, Polars, Arrow or Dask table."""

    @property
    def columns(self) -> object: ...


class Classifier(Protocol):
    """A scikit-learn classifier, or an object with the same methods."""

    def fit(self, X: Any, y: Any, /) -> object: ...
    def predict_proba(self, X: Any, /) -> object: ...


class Splitter(Protocol):
    """A scikit-learn cross-validation splitter."""

    def split(self, X: Any, y: Any, /) -> Iterable[tuple[Array, Array]]: ...


# A class, a subgroup, or the name of a column, a model or a feature.
type Label = Hashable
type ArrayLike = SupportsArray | Sequence[object]
type Table = HasColumns | Mapping[Any, ArrayLike]
# One value per row, or the name of the column that holds the values.
type Column = ArrayLike | str | int
# A vector, one column per class, or a constant.
type ProbabilityLike = ArrayLike | float
type PredictionsLike = Mapping[Any, ProbabilityLike | str] | Table | Sequence[Label]
type ModelLike = Classifier | Callable[..., Classifier] | str
type FoldsLike = int | Splitter | Iterable[tuple[ArrayLike, ArrayLike]]
type ItemModelName = Literal["Rasch", "1PL", "2PL", "3PL", "graded", "partial_credit"]
# Each dimension's items.
type ItemFactors = Mapping[Any, Collection[Label]]
type ItemPrior = Literal["hierarchical"] | Mapping[str, tuple[str, float, float]] | None
type ItemPrediction = Literal["posterior", "plug_in"]
type ContrastName = Literal["one_vs_rest", "pairwise", "threshold"]
type Seed = int | RandomState | None
type FilePath = str | PathLike[str]
