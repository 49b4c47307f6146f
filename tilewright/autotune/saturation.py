"""Made-up inputs on which a quantised kernel does not saturate. Where it does, a wrong sum gives the right result.

What a scale or a zero point does is known only to the kernel. So the kernel is run, and its inputs are varied until a
small change to any of its data changes most of its results. Varied results alone would not do: a residual connection
keeps them so when the product beside it is clamped.
"""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from tilewright import dtypes
from tilewright.autotune.samples import Levels, first_levels, made_up_input
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError
from tilewright.relay_like.ops.quantized import BYTES, QUANTIZED
from tilewright.relay_like.planning.kernels import Task
from tilewright.te.tensor import PlaceholderOp, Tensor

Run: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]  # From a task's inputs to its results.

ENOUGH = 0.25  # The share of the results that a nudge should change.
MAX_RUNS = 1200
PATIENCE = 150  # Runs that may gain nothing, once each nudge shows. An operand of a concatenation reaches only a part.
_NUDGE = 4  # Steps of a byte, which is a tenth of the spread of the data.
_VISIBLE = 1e-3  # Of the largest result, if they are floats.


def unsaturated_levels(task: Task, run: Run) -> Levels:
    """The same task always gets the same levels. One that is not quantised is not run."""
    best = first_levels(task)
    if not (free := [n for n, level in enumerate(best) if level is not None]):
        return best
    data = [n for n, tensor in enumerate(task.inputs) if _is_data(tensor)]

    @lru_cache(maxsize=4 * len(best))
    def array(position: int, level: int | None, is_nudged: bool) -> Array:
        return made_up_input(task, position, level, _NUDGE * is_nudged)

    def responses(levels: Levels) -> list[float]:
        """For each input that is data, the share of the results that a nudge of it changes."""
        try:
            plain = run([array(n, level, False) for n, level in enumerate(levels)])
            return [_changed(plain, run([array(n, x, n == at) for n, x in enumerate(levels)])) for at in data]
        except ExecutionError:
            return []

    if not (shares := responses(best)):  # Some of the bytes are indices, or none of them is data.
        return (None,) * len(best) if data else best
    chance, idle = random.Random(0), 0
    for _ in range(0, MAX_RUNS, len(data) + 1):
        if min(shares) >= ENOUGH or (idle >= PATIENCE and min(shares) >= ENOUGH / len(data) / 2):
            break
        moved = chance.sample(free, min(len(free), chance.choice((1, 1, 2, 3))))
        tried = tuple(_varied(task.inputs[n], x, chance) if n in moved else x for n, x in enumerate(best))
        found = responses(tried)
        gain = _score(found) / _score(shares) if found else 0
        idle = 0 if gain > 1.05 else idle + len(data) + 1
        if gain > 1:
            best, shares = tried, found
    return best


def _score(shares: Sequence[float]) -> float:
    return statistics.geometric_mean(max(share, 1e-9) for share in shares)


def _is_data(tensor: Tensor) -> bool:
    """As opposed to a scale, a zero point or a bias."""
    is_constant = isinstance(tensor.op, PlaceholderOp) and tensor.op.constant
    has_many = math.prod(dim.typical for dim in tensor.dims) > 1
    return has_many and (tensor.dtype in QUANTIZED or (dtypes.is_float(tensor.dtype) and not is_constant))


def _varied(tensor: Tensor, level: int | None, chance: random.Random) -> int:
    if tensor.dtype in BYTES:
        return chance.randint(-128, 127)
    return (level or 0) + chance.choice((-4, -2, -1, 1, 2, 4))


def _changed(before: Sequence[Array], after: Sequence[Array]) -> float:
    count = 0
    for old, new in zip(before, after):
        if dtypes.is_float(old.dtype.name):
            old, new = (np.where(np.isfinite(x), x, 0).astype(np.float64) for x in (old, new))
            count += int(np.count_nonzero(np.abs(new - old) > _VISIBLE * np.abs(old).max(initial=0)))
        else:
            count += int(np.count_nonzero(old != new))
    return count / max(sum(each.size for each in before), 1)
