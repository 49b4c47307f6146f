"""How large the integers in a tensor expression can become."""

from __future__ import annotations

from tilewright import dtypes
from tilewright.te.nodes import Call, Const, Load, Node
from tilewright.te.tensor import ComputeOp, Tensor

MAX_STEPS = 12  # Further back than this, a value is taken to fill its dtype.


def magnitude(node: Node) -> int:
    """No value of this integer is further from zero."""
    return max(map(abs, _range(node, MAX_STEPS)))


def _range(node: Node, steps: int) -> tuple[int, int]:
    low, high = whole = dtypes.integer_range(node.dtype)
    match node if steps else None:
        case Const(value):
            low = high = int(value)
        case Load(Tensor(op=ComputeOp() as op, position=position)):
            low, high = _range(op.body[position], steps - 1)
        case Call("cast", (inner,)) if dtypes.is_integer(inner.dtype):
            low, high = _range(inner, steps - 1)
        case Call("select" | "sub" as op, (*_, a, b)):
            (a_low, a_high), (b_low, b_high) = _range(a, steps - 1), _range(b, steps - 1)
            low, high = (a_low - b_high, a_high - b_low) if op == "sub" else (min(a_low, b_low), max(a_high, b_high))
    return (low, high) if whole[0] <= low and high <= whole[1] else whole
