"""Sparse columns in which an imputed row is one entry, although its coding is dense."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from imvpy._types import Array


@dataclass(frozen=True)
class CodedColumns:
    """The columns `entries @ codings`. No two of its summands share a row and a column."""

    # (n_rows, n_codings)
    entries: sparse.csr_array
    # (n_codings, n_columns)
    codings: sparse.csr_array

    @classmethod
    def sum_disjoint_parts(cls, parts: Sequence[CodedColumns]) -> CodedColumns:
        """Add `parts`, which `embed` has put in different columns of one matrix."""
        return cls(
            sparse.hstack([part.entries for part in parts], format="csr"),
            sparse.vstack([part.codings for part in parts], format="csr"),
        )

    def embed(self, first_column: int, n_columns: int) -> CodedColumns:
        """Return these columns, from the index `first_column`, among `n_columns` of zeros."""
        placement = sparse.eye_array(self.codings.shape[1], n_columns, k=first_column)
        return CodedColumns(self.entries, self.codings @ placement)

    @cached_property
    def squares(self) -> CodedColumns:
        return CodedColumns(self.entries.power(2), self.codings.power(2))

    @cached_property
    def max_abs(self) -> Array:
        """Each column's largest absolute value."""
        bounds = abs(self.codings) * abs(self.entries).max(axis=0).toarray()[:, None]
        return np.asarray(bounds.max(axis=0).toarray())

    @cached_property
    def _transposes(self) -> tuple[sparse.csc_array, sparse.csc_array]:
        return self.codings.T, self.entries.T

    def matvec(self, coef: Array) -> Array:
        """Map ([n_fits,] n_columns) coefficients to ([n_fits,] n_rows) linear predictors."""
        return np.asarray(self.entries @ (self.codings @ coef.T)).T

    def rmatvec(self, weights: Array) -> Array:
        """Map ([n_fits,] n_rows) weights to ([n_fits,] n_columns) weighted column sums."""
        codings, entries = self._transposes
        return np.asarray(codings @ (entries @ weights.T)).T
