"""Why a step stopped, in words: from what its kernel reports, and what the compiler noted of the checks in it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.dtypes import Array


@dataclass(frozen=True)
class Check:
    """Something in a step that can stop it: an index into a tensor or, with a `message`, a check of the model's own."""

    place: str  # As in 'node "embeddings/Gather"'.
    inputs: tuple[str, ...] = ()  # Those that the index, or the condition, comes from.
    message: str = ""
    axis: int | None = None
    size: int | None = None  # None if it is dynamic.
    wraps: bool = False  # The size has been added to a negative index.
    hides: bool = False  # A negative index has been replaced by one that is too large.
    verbatim: bool = False  # The indices are elements of the inputs, and nothing is computed from them.


class Stray(NamedTuple):
    """An index that is out of range, as the kernel met it."""

    value: int
    limit: int

    @classmethod
    def of(cls, report: Array) -> Stray:
        """From the record that `abi` describes."""
        claim, value = report.view(np.int64).tolist()
        return cls(value, claim - 1)


def explain(checks: Sequence[Check], place: str, stray: Stray | None, inputs: Mapping[str, Array]) -> str:
    """`place` names the step. Without a `stray`, the text is true of any failure of the step.

    One kernel may look up in several tensors of one size. Then the `inputs` show which index it was, if they can.
    """
    if stated := next((check for check in checks if check.message), None):
        return f"{stated.message} in {stated.place}{_origin([stated], 'that depends on')}"
    if stray is None or not checks:
        return f"an index is out of range in {place}{_origin(checks, 'it comes from')}"
    suspects = {check: _given(check, stray, inputs) for check in checks if check.size in (None, stray.limit)}
    found = {check: value for check, value in suspects.items() if value is not None}
    if not found:
        return f"index {stray.value} is out of range for size {stray.limit} in {place}"
    value = next((value for check, value in found.items() if check.verbatim), next(iter(found.values())))
    culprits = [check for check in found if found[check] == value]
    axes = _either(f"axis {check.axis}" if check.axis is not None else "an axis" for check in culprits)
    where = _either(check.place for check in culprits)
    origin = _origin(culprits, "it comes from")
    return f"index {value} is out of range for {axes} of size {stray.limit} in {where}{origin}"


def _given(check: Check, stray: Stray, inputs: Mapping[str, Array]) -> str | None:
    """The index as the model gave it, if the stray is of this check. None if the inputs show that it is not."""
    value = stray.value - stray.limit if check.wraps and stray.value < 0 else stray.value
    arrays = [inputs[name] for name in check.inputs if name in inputs]
    if not check.verbatim or not arrays or len(arrays) < len(check.inputs):
        return f"{value}, or a negative one," if check.hides and value == stray.limit else str(value)
    indices = np.concatenate([array.astype(np.int64).ravel() for array in arrays])
    if value in indices:
        return str(value)
    return str(indices[indices < 0][0]) if check.hides and value >= stray.limit and indices.min() < 0 else None


def _origin(checks: Sequence[Check], verb: str) -> str:
    if not checks or not all(check.inputs for check in checks):
        return ""
    widest = [c.inputs for c in checks if not any({*c.inputs} < {*other.inputs} for other in checks)]
    names = (f"input{'s' * (len(inputs) > 1)} {' and '.join(map(repr, inputs))}" for inputs in widest)
    return f"; {verb} {_either(names)}"


def _either(words: Iterable[str]) -> str:
    return " or ".join(dict.fromkeys(words))
