"""The same bits as another dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.frontends.folding import FoldingBuilder
from tilewright.relay_like import Value


def reinterpreted(b: FoldingBuilder, x: Value, dtype: str) -> Any:
    """The parts of a wider number lie along a last axis, which is added or consumed, the least significant first."""

    def viewed(value: Value, kind: str) -> Any:
        return value if value.dtype == kind else b.bit_cast(value, dtype=kind)

    old, new = dtypes.BITS[x.dtype], dtypes.BITS[dtype]
    if old == new:
        return viewed(x, dtype)
    bits, places = (
        viewed(x, f"uint{old}"),
        b.constant(np.arange(0, max(old, new), min(old, new)), f"uint{max(old, new)}"),
    )
    if new < old:
        return viewed(b.convert(b.shift_right(b.unsqueeze(bits, x.type.rank), places), f"uint{new}"), dtype)
    return viewed(b.reduce_sum(b.shift_left(b.convert(bits, places.dtype), places), axes=(-1,)), dtype)
