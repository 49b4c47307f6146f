"""Stopping a model where its source framework would."""

from __future__ import annotations

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.registry import operator
from tilewright.te import nodes
from tilewright.te.builder import View


@operator
def check(holds: te.Tensor, *, message: str) -> te.Tensor:
    """Stop with the message unless a scalar is true. The node is never dead, though nothing need read its result."""
    if holds.dtype != "bool" or holds.ndim or not (isinstance(message, str) and message):
        raise ModelError("it takes one bool, and a message")

    def loops(builder: te.LoopBuilder, ins: list[View], outs: list[View]) -> None:
        outs[0][()] = te.Expr(nodes.call("require", ins[0][()].node, nodes.TRUE))

    result: te.Tensor = te.extern((), [holds], loops, "check", "bool")
    return result
