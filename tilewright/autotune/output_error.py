"""The relative error of an output, by which the tuner and the quantiser both keep to a budget."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import OptionError


def check_budget(budget: object) -> None:
    is_number = isinstance(budget, numbers.Real) and not isinstance(budget, bool)
    if budget is not None and not (is_number and 0 < float(budget) < math.inf):  # type: ignore[arg-type]
        raise OptionError(f"error_budget must be a positive relative error, such as 0.02, not {budget!r}")


class Error:
    """How far a tensor is from its reference, over many batches.

    For floats it is the norm of the difference over that of the reference, and otherwise the share that differs.
    """

    def __init__(self) -> None:
        self._noise = self._signal = 0.0
        self._is_float = True

    def add(self, actual: Array, expected: Array) -> None:
        self._is_float = dtypes.is_float(expected.dtype.name)
        if not self._is_float:
            self._signal += expected.size
            self._noise += np.count_nonzero(actual != expected) if actual.shape == expected.shape else expected.size
            return
        if actual.shape != expected.shape:  # Values decide some shapes. Nothing then counts as right.
            actual = np.zeros_like(expected)
        if not math.isfinite(signal := _energy(expected)):  # A mask's infinities have no size.
            finite = np.isfinite(expected)
            actual, expected = actual[finite], expected[finite]
            signal = _energy(expected)
        self._signal += signal
        self._noise += _energy(actual - expected)

    @property
    def value(self) -> float:
        share = self._noise / (self._signal or 1.0)
        return math.inf if math.isnan(share) else math.sqrt(share) if self._is_float else share


def _energy(x: Array) -> float:
    flat = x.reshape(-1) if x.dtype.name in ("float32", "float64") else x.astype(np.float32).reshape(-1)
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))


def worst_error(actual: Sequence[Sequence[Array]], expected: Sequence[Sequence[Array]]) -> float:
    """Of any output, given all of them for each of several calls."""
    errors = [Error() for _ in expected[0]] if expected else []
    for found, wanted in zip(actual, expected, strict=True):
        for error, ours, theirs in zip(errors, found, wanted, strict=True):
            error.add(ours, theirs)
    return max((error.value for error in errors), default=0)
