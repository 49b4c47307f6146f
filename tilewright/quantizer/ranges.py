"""Calibration: the range of each activation, from statistics whose size does not depend on the amount of data."""

from __future__ import annotations

import numpy as np

from tilewright.dtypes import Array

METHODS = ("minmax", "percentile", "mse")
STEPS = 255  # Between the ends of a range.

_DROPPED_BITS = 16
_BINS = 1 << 32 - _DROPPED_BITS
_SHRINKINGS = np.geomspace(1, 2**-8, 129)  # What the search for the least error multiplies an end by.
_ROUNDS = 2


class Histogram:
    """The extremes of a stream of float32 values and, if asked, their distribution.

    A value's bin is its leading 16 bits. So no range need be known beforehand, the order of the data does not matter,
    and a bin is at most 1/128 of its values wide, however far out an outlier lies.
    """

    def __init__(self, *, counting: bool) -> None:
        self.low = self.high = 0.0  # Zero is always in range, since padding and Relu need it exactly.
        self._counts = np.zeros(_BINS if counting else 0, np.int64)

    def add(self, values: Array) -> bool:
        """False if a value is not finite."""
        low, high = float(values.min(initial=self.low)), float(values.max(initial=self.high))
        if not np.isfinite([low, high]).all():
            return False
        self.low, self.high = low, high
        if self._counts.size:
            self._counts += np.bincount(values.reshape(-1).view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)
        return True

    def bins(self) -> tuple[Array, Array]:
        """The middle and the count of each bin that is in use, in ascending order."""
        used = np.flatnonzero(self._counts)
        bits = used.astype(np.uint32) << _DROPPED_BITS | 1 << _DROPPED_BITS - 1
        middles = np.where(used % (_BINS // 2), bits.view(np.float32), 0).astype(np.float64).clip(self.low, self.high)
        order = np.argsort(middles)
        return middles[order], self._counts[used][order]


def choose_range(histogram: Histogram, method: str, percentile: float) -> tuple[float, float]:
    whole = histogram.low, histogram.high
    if method == "minmax" or whole == (0, 0):
        return whole
    values, counts = histogram.bins()
    if method == "mse":
        return _least_error(values, counts, *whole)
    ranks = np.cumsum(counts)
    cut = int((ranks[-1] - 1) * (100 - percentile) / 100)  # How many values lie beyond each end.
    if cut == 0:
        return whole
    low, high = values[np.searchsorted(ranks, [cut, ranks[-1] - 1 - cut], side="right")]
    # A tensor that is nearly all zeros would lose everything else.
    return whole if low == high == 0 else (min(float(low), 0.0), max(float(high), 0.0))


def _least_error(values: Array, counts: Array, least: float, most: float) -> tuple[float, float]:
    """Moves one end at a time to where clipping and rounding together cost least."""

    def errors(low: Array, high: Array) -> Array:
        low, high = low[:, None], high[:, None]
        step = (high - low) / STEPS
        # A bin may be wider than a step, so its values count as evenly spread, unless they all round to zero.
        rounding = np.where(np.abs(values) < step / 2, values**2, step**2 / 12)
        total: Array = ((values - values.clip(low, high)) ** 2 + rounding) @ counts
        return total

    lows, highs = least * _SHRINKINGS, most * _SHRINKINGS
    low = high = int(errors(lows, highs).argmin())
    for _ in range(_ROUNDS if least < 0 < most else 0):
        high = int(errors(lows[[low]], highs).argmin())
        low = int(errors(lows, highs[[high]]).argmin())
    return float(lows[low]), float(highs[high])
