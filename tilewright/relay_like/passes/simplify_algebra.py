"""Algebraic identities that hold for floating-point numbers too.

Every rule keeps NaNs, infinities and the sign of zero. That rules out `x * 0`, `x - x` and regrouping sums.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from tilewright import dtypes
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.passes.rewrite import (
    ELEMENTWISE,
    SIGNIFICANT_BITS,
    Pattern,
    Replacement,
    Rewriter,
    Rule,
    is_all,
    rewrite,
    same_type,
    scalar_of,
    skip_inner,
)


def simplify_algebra(graph: Graph) -> Graph:
    return rewrite(graph, RULES)


def _either_order(node: Node) -> list[tuple[Value, ...]]:
    return [node.inputs, node.inputs[::-1]]


def _times_one(_: Rewriter, node: Node) -> Replacement:
    return next((x for x, factor in _either_order(node) if is_all(factor, 1)), None)


def _plus_zero(b: Rewriter, node: Node) -> Replacement:
    # Adding 0.0 turns -0.0 into 0.0, and a later division tells those apart. A sum of products starts from 0.0
    # and so has had that addition already.
    for x, term in _either_order(node):
        if is_all(term, -0.0) or (is_all(term, 0.0) and b.producer(x, "conv", "matmul")):
            return x
    return None


def _right_identity(number: float, _: Rewriter, node: Node) -> Replacement:
    return node.inputs[0] if is_all(node.inputs[1], number) else None


def _square(b: Rewriter, node: Node) -> Replacement:
    x, exponent = node.inputs
    return b.mul(x, x) if is_all(exponent, 2) else None


def _over_power_of_two(b: Rewriter, node: Node) -> Replacement:
    """Multiplying is faster than dividing, and for these divisors it rounds the same."""
    x, divisor = node.inputs
    if (number := scalar_of(divisor)) is None:
        return None
    fraction, exponent = np.frexp(abs(number))
    # Within this range the reciprocal is a normal number in every dtype.
    if fraction != 0.5 or abs(exponent) > 13:
        return None
    return b.mul(x, b.constant(np.full([1] * divisor.type.rank, 1 / number), divisor.dtype))


def _same_operands(_: Rewriter, node: Node) -> Replacement:
    return node.inputs[0] if node.inputs[0] is node.inputs[1] else None


def _undone(_: Rewriter, _outer: Node, inner: Node) -> Replacement:
    return inner.inputs[0]


def _done_already(_: Rewriter, _outer: Node, inner: Node) -> Replacement:
    return inner.output


def _holds_all(wide: str, narrow: str) -> bool:
    """Whether every value of the dtype `narrow` is one of `wide`."""
    if dtypes.is_float(narrow):
        return dtypes.is_float(wide) and (wide == narrow or dtypes.BITS[wide] > dtypes.BITS[narrow])
    lo, hi = dtypes.integer_range(narrow)
    if dtypes.is_float(wide):
        return max(-lo, hi) <= 1 << SIGNIFICANT_BITS[wide]
    return dtypes.integer_range(wide)[0] <= lo and hi <= dtypes.integer_range(wide)[1]


def _cast_once(b: Rewriter, outer: Node, inner: Node) -> Replacement:
    [x], middle, target = inner.inputs, inner.output.dtype, outer.output.dtype
    # An integer that does not fit saturates if it comes by way of a float, and wraps if it comes directly.
    saturates = dtypes.is_integer(x.dtype) and dtypes.is_float(middle) and dtypes.is_integer(target)
    if not _holds_all(middle, x.dtype) or (saturates and not _holds_all(target, x.dtype)):
        return None
    return b.redo(outer, x)


def _whole_slice(_: Rewriter, node: Node) -> Replacement:
    in_order = all(start == 0 for start in node.attrs["starts"]) and all(s == 1 for s in node.attrs["steps"] or ())
    return node.inputs[0] if in_order else None


def _concat_without_empties(b: Rewriter, node: Node) -> Replacement:
    parts = [x for x in node.inputs if x.shape[node.attrs["axis"]] != 0] or [node.inputs[0]]
    if len(parts) == 1:
        return parts[0]
    return b.redo(node, *parts) if len(parts) < len(node.inputs) else None


def _broadcast_last(b: Rewriter, node: Node) -> Replacement:
    """An elementwise operator broadcasts by itself. What stretching that leaves over is done to its result."""
    operands = tuple(inner.inputs[0] if (inner := b.producer(x, "broadcast_to")) else x for x in node.inputs)
    return None if operands == node.inputs else b.broadcast_to(b.redo(node, *operands), shape=node.output.shape)


def _decided_where(b: Rewriter, node: Node) -> Replacement:
    condition, yes, no = node.inputs
    chosen = yes if yes is no or is_all(condition, True) else no if is_all(condition, False) else None
    return b.broadcast_to(chosen, shape=node.output.shape) if chosen else None


def _pad_within_conv(b: Rewriter, conv: Node, pad: Node) -> Replacement:
    """A convolution pads with zeros. `max_pool` does not, so it has no such rule."""
    batch, channels, *spatial = pad.attrs["pads"]
    if pad.attrs["mode"] != "constant" or pad.attrs["value"] != 0 or batch != (0, 0) or channels != (0, 0):
        return None
    own = conv.attrs["pads"] or [(0, 0)] * len(spatial)
    pads = [(first[0] + second[0], first[1] + second[1]) for first, second in zip(spatial, own)]
    return b.redo(conv, pad.inputs[0], conv.inputs[1], pads=pads)


RULES: list[Rule] = [
    (ELEMENTWISE, _broadcast_last),
    (Pattern("mul"), _times_one),
    (Pattern("add"), _plus_zero),
    (Pattern("sub"), partial(_right_identity, 0.0)),
    (Pattern("div"), partial(_right_identity, 1)),
    (Pattern("div"), _over_power_of_two),
    (Pattern("pow"), partial(_right_identity, 1)),
    (Pattern("pow"), _square),
    *[(Pattern(op), _same_operands) for op in ("minimum", "maximum", "logical_and", "logical_or")],
    *[(Pattern(op, of=op), _undone) for op in ("neg", "logical_not")],
    *[(Pattern(op, of=op), _done_already) for op in ("relu", "abs", "floor", "ceil", "round", "sign")],
    *[(Pattern(op), same_type) for op in ("cast", "pad", "broadcast_to")],
    (Pattern("cast", of="cast"), _cast_once),
    (Pattern("slice"), _whole_slice),
    (Pattern("concat"), _concat_without_empties),
    (Pattern("broadcast_to", of="broadcast_to"), skip_inner),
    (Pattern("where"), _decided_where),
    (Pattern("conv", of="pad"), _pad_within_conv),
]
