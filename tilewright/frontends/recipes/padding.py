"""The padding that formats call SAME."""

from __future__ import annotations

from tilewright.frontends.symbolic.integers import most


def same_padding(size: int, reach: int, stride: int) -> int:
    """How much is needed, at both ends together, for one window of this reach for every `stride` elements."""
    if reach == 1:
        return 0
    total = (size - 1) // stride * stride + reach - size
    return total if reach >= stride else most(total, 0)
