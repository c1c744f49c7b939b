"""Convert the numbers in which statistical packages store dates."""

from typing import NamedTuple

import numpy as np

from imvpy._types import Array

MILLISECOND = np.timedelta64(1, "ms")
SECOND = np.timedelta64(1, "s")
DAY = np.timedelta64(1, "D")

_MICROSECOND = np.timedelta64(1, "us")
# About 127,000 years, so that the difference of any two timestamps fits in int64.
_MAX_OFFSET_MICROSECONDS = 4e18


class TimeScale(NamedTuple):
    """A representation of a timestamp as a count of `unit` since the date `epoch`."""

    epoch: str
    unit: np.timedelta64

    def convert_offsets(self, offsets: Array) -> Array:
        """Convert floats of shape (n_rows,) to timestamps, or raise `OverflowError`. NaN is NaT."""
        # R's NA is a signalling NaN.
        with np.errstate(invalid="ignore", over="ignore"):
            microseconds = np.round(offsets * (self.unit / _MICROSECOND))
        is_out_of_range = np.abs(microseconds) > _MAX_OFFSET_MICROSECONDS
        if is_out_of_range.any():
            raise OverflowError(f"the out-of-range value {offsets[is_out_of_range][0]:g}")
        return np.asarray(np.datetime64(self.epoch) + microseconds.astype("timedelta64[us]"))
