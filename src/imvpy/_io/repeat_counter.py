"""Count a column's repeated values in bounded memory, independently of row order."""

import numpy as np
import pandas as pd

from imvpy._io.table import NUMERIC_KINDS

_MAX_SKETCH_SIZE = 1 << 16
# Integers of up to 15 digits are exact in float64.
_EXACT_INTEGER = r"[0-9]{1,15}"


class RepeatCounter:
    """A bottom-k sketch, which counts the occurrences of the values with the smallest hashes.

    It has every unique value up to `_MAX_SKETCH_SIZE`, and a uniform sample of them beyond that.
    """

    def __init__(self) -> None:
        # Both have shape (sketch_size,), in ascending order of hash.
        self._hashes = np.empty(0, np.uint64)
        self._counts = np.empty(0, np.intp)
        self.has_fractions = False

    def add_values(self, cells: pd.Series) -> None:
        """Count the non-missing values of one chunk."""
        cells = cells.dropna()
        if cells.dtype.kind in NUMERIC_KINDS:
            numbers = cells.to_numpy(np.float64)
            strings = np.empty(0, object)
            self.has_fractions |= bool((numbers != np.floor(numbers)).any())
        else:
            # Hash digits as numbers, because another chunk may have been parsed as numeric.
            text = cells.astype(str)
            is_integer = text.str.fullmatch(_EXACT_INTEGER)
            numbers = text[is_integer].to_numpy(np.float64)
            strings = text[~is_integer].to_numpy(object)

        new_hashes = np.concatenate(
            [pd.util.hash_array(values, categorize=False) for values in (numbers, strings)]
        )
        if len(self._hashes) == _MAX_SKETCH_SIZE:
            new_hashes = new_hashes[new_hashes <= self._hashes[-1]]
        hashes, inverse = np.unique(np.append(self._hashes, new_hashes), return_inverse=True)
        weights = np.append(self._counts, np.ones(len(new_hashes)))
        counts = np.bincount(inverse, weights).astype(np.intp)
        self._hashes = hashes[:_MAX_SKETCH_SIZE]
        self._counts = counts[:_MAX_SKETCH_SIZE]

    @property
    def repeated_value_count(self) -> int:
        """The number of values in the sketch that occur more than once."""
        return int((self._counts > 1).sum())
