"""Two of JAX's formulas that hide a norm and a GELU. These are rules of `recognize_composites`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright import dtypes
from tilewright.relay_like.graph import Node, Value
from tilewright.relay_like.ops.reductions import reduced_axes
from tilewright.relay_like.passes.formulas import call, times
from tilewright.relay_like.passes.rewrite import Operand, Pattern, Replacement, Rewriter, Rule

# CHLO's erfc in float32 is a polynomial in z * z below 1, and above that one of two in its inverse.
_NEAR = (7.85386146e-5, -8.0101937e-4, 0.00518832775, -0.0268538129, 0.112835854, -0.37612626, 1.12837911)
_MIDDLE = (0.0232682, -0.138703942, 0.368742466, -0.582473278, 0.621000468, -0.494451523, 0.340488, -0.274112701)
_FAR = (-10.477664, 12.9772, -7.49551868, 2.92101908, -1.01526523, 0.42184633, -0.282076746, 0.564189494)


def _polynomial(x: Operand, coefficients: Sequence[float]) -> Operand:
    total: Operand = coefficients[0]
    for each in coefficients[1:]:
        total = call("add", call("mul", total, x), each)
    return total


def _erfc(z: Pattern) -> Pattern:
    square, size = call("mul", z, z), call("abs", z)
    middle, far = (_polynomial(call("div", 1, square), each) for each in ((*_MIDDLE, 0.563825965), _FAR))
    decay = call("mul", call("exp", call("neg", square)), call("div", 1, size))
    tail = call("mul", decay, call("where", call("less", size, 2), middle, far))
    tail = call("where", call("less", call("neg", square), -88.7228394), 0, tail)
    outer = call("where", call("less", z, 0), call("sub", 2, tail), tail)
    return call("where", call("less", size, 1), call("sub", 1, call("mul", z, _polynomial(square, _NEAR))), outer)


_GELU = call("mul", times(0.5, "x"), _erfc(call("mul", call("neg", "x"), math.sqrt(0.5))))


def _mean_behind(b: Rewriter, value: Value) -> Node | None:
    reshape = b.producer(value, "reshape")
    return b.producer(reshape.inputs[0] if reshape else value, "reduce_mean")


def _squared(b: Rewriter, value: Value) -> Value | None:
    product = b.producer(value, "mul")
    return product.inputs[0] if product and product.inputs[0] is product.inputs[1] else None


def _variance(b: Rewriter, node: Node) -> Replacement:
    """Flax's norms take `mean(x * x) - mean(x) * mean(x)`, which is `mean((x - mean(x)) ** 2)` but for cancelling."""
    first, root = node.inputs[0], _squared(b, node.inputs[1])
    squares, mean = _mean_behind(b, first), root and _mean_behind(b, root)
    if not (root and squares and mean) or squares.attrs != mean.attrs or first.shape != root.shape:
        return None
    if _squared(b, squares.inputs[0]) is not (x := mean.inputs[0]) or not dtypes.is_float(x.dtype):
        return None
    axes = reduced_axes(mean.attrs["axes"], x.type.rank)
    centred = b.sub(x, b.reshape(mean.output, shape=[1 if n in axes else size for n, size in enumerate(x.shape)]))
    variance = b.redo(squares, b.mul(centred, centred))
    return variance if variance.shape == first.shape else b.reshape(variance, shape=first.shape)


def _never_negative(b: Rewriter, node: Node) -> Replacement:
    """Flax guards against the cancellation with a maximum."""
    [x] = node.inputs
    mean = _mean_behind(b, x)
    return x if mean and dtypes.is_float(x.dtype) and _squared(b, mean.inputs[0]) else None


RULES: list[Rule] = [
    (_GELU, lambda b, _, x: b.gelu(x)),
    (Pattern("sub"), _variance),
    (Pattern("relu"), _never_negative),
]
