"""How far an array is from its reference."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


@dataclass(frozen=True)
class Comparison:
    name: str
    dtype: str  # This and the shape are the reference's.
    shape: tuple[int, ...]
    matches: bool
    error: float  # Relative to the reference's largest finite magnitude. Infinite if there is a problem.
    tolerance: float
    problem: str | None = None  # A difference that has no size.


def compare(name: str, actual: Array, expected: Array, tolerance: float | None = None) -> Comparison:
    """`tolerance` is for floats, and by default follows the dtype. Integers and bools must be equal."""
    dtype = expected.dtype.name
    limit = 0.0 if dtype not in TOLERANCES else TOLERANCES[dtype] if tolerance is None else tolerance

    def refuted(problem: str) -> Comparison:
        return Comparison(name, dtype, expected.shape, False, math.inf, limit, problem)

    if (actual.dtype.name, actual.shape) != (dtype, expected.shape):
        return refuted(f"it is {actual.dtype.name}{list(actual.shape)}, and should be {dtype}{list(expected.shape)}")
    with np.errstate(all="ignore"):
        ours, theirs = (array.astype(np.float64).reshape(-1) for array in (actual, expected))
        finite = np.isfinite(ours) & np.isfinite(theirs)
        if (misplaced := ~(finite | (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)))).any():
            first = int(misplaced.argmax())
            place = list(map(int, np.unravel_index(first, expected.shape)))
            return refuted(
                f"NaN or infinity differs in {misplaced.sum()} of {misplaced.size} places; "
                f"element {place} is {ours[first]:g}, and should be {theirs[first]:g}"
            )
        distance = float(np.abs(ours - theirs).max(initial=0, where=finite))
    if not dtypes.is_float(dtype) and not np.array_equal(actual, expected):
        distance = max(distance, 1.0)  # A double cannot tell large neighbours apart.
    error = distance / (float(np.abs(theirs).max(initial=0, where=finite)) or 1.0)
    return Comparison(name, dtype, expected.shape, error <= limit, error, limit)
