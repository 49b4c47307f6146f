"""The hardware's own parallel axes, to which a schedule binds loops."""

from __future__ import annotations

from typing import get_args

from tilewright.errors import ExpressionError
from tilewright.te.loops import Thread


def thread_axis(tag: str) -> Thread:
    """The axis for `bind`. `"core"` counts the cores of an NPU. A GPU has `"blockIdx.x"` to `"threadIdx.z"`, and
    `"vthread"` for iterations that one thread interleaves.
    """
    for known in get_args(Thread):
        if tag == known:
            found: Thread = known
            return found
    raise ExpressionError(f"there is no thread axis {tag!r}; there are: {', '.join(get_args(Thread))}")
