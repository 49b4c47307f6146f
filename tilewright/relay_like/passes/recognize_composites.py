"""Recognising layer norm, RMS norm, softmax and GELU where an exporter has spelled them out."""

from __future__ import annotations

import math
from functools import partial

from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.passes import jax_spellings
from tilewright.relay_like.passes.formulas import call, either, plus, reduced, times
from tilewright.relay_like.passes.rewrite import (
    Operand,
    Pattern,
    Replacement,
    Rewriter,
    Rule,
    is_all,
    rewrite,
    scalar_of,
)
from tilewright.relay_like.types import Dim

_Space = tuple[tuple[Dim, ...], tuple[int, ...]]  # The shape that a formula reduces, and the axes.


def recognize_composites(graph: Graph) -> Graph:
    """Results change by rounding, and become right where the spelled-out form overflows or cancels."""
    return rewrite(graph, RULES)


def _over_deviation(value: Operand) -> tuple[Pattern, Pattern]:
    """`value / sqrt(mean(value ** 2) + epsilon)`, and the factor by which that multiplies `value`."""
    square = reduced("reduce_mean", times(value, value))
    variance = either(plus(square, "epsilon"), square)
    root = either(call("sqrt", variance), call("pow", variance, 0.5))
    inverse = either(call("div", 1, root), call("pow", root, -1), call("pow", variance, -0.5))
    return either(call("div", value, root), times(value, inverse), times(value, inverse, "scale")), inverse


def _gelu_around(curve: Pattern) -> Pattern:
    return either(times("x", 0.5, plus(curve, 1)), times("x", plus(times(curve, 0.5), 0.5)))


_MEAN = reduced("reduce_mean", "x")
RMS_NORM, _ = _over_deviation("x")
LAYER_NORM, _INVERSE = _over_deviation(call("sub", "x", _MEAN))
# TensorFlow multiplies the subtraction out: x * factor + (bias - mean * factor).
EXPANDED_LAYER_NORM = either(
    *[
        plus(times("x", factor), either(call("sub", "bias", times(_MEAN, factor)), times(call("neg", _MEAN), factor)))
        for factor in (_INVERSE, times(_INVERSE, "scale"))
    ]
)

_WEIGHTS = call("exp", "x")
_TOTAL = reduced("reduce_sum", _WEIGHTS)
SOFTMAX = either(call("div", _WEIGHTS, _TOTAL), times(_WEIGHTS, call("div", 1, _TOTAL)))
LOG_SOFTMAX = call("sub", "x", call("log", _TOTAL))
_SHIFTED = call("sub", "x", reduced("reduce_max", "x"))

_ROOT_HALF, _SLOPE, _CUBIC = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715
_ERFC = call("sub", 1, call("erf", either(times(call("neg", "x"), _ROOT_HALF), times("x", -_ROOT_HALF))))
ERF_GELU = either(_gelu_around(call("erf", times("x", _ROOT_HALF))), times("x", 0.5, _ERFC))
_POLYNOMIAL = either(
    times(_SLOPE, plus("x", times(_CUBIC, "x", "x", "x"))),
    times(_SLOPE, "x", plus(1, times(_CUBIC, "x", "x"))),
)
TANH_GELU = _gelu_around(call("tanh", _POLYNOMIAL))


def _norm(op: str, b: Rewriter, _: Node, x: Value, space: _Space, **names: Value) -> Replacement:
    shape, axes = space
    epsilon = scalar_of(names["epsilon"]) if "epsilon" in names else 0.0
    # Adding -0.0 changes nothing, not even the sign of a zero.
    defaults = {"scale": 1.0, "bias": -0.0} if op == "layer_norm" else {"scale": 1.0}
    if epsilon is None or shape != x.shape or not axes or axes != tuple(range(axes[0], len(shape))):
        return None
    if not all(_is_parameter(names[name], x) for name in defaults if name in names):
        return None
    parameters = [names.get(name, default) for name, default in defaults.items()]
    result: Value = b.call(op, x, *parameters, axis=axes[0] - len(shape), epsilon=epsilon)
    return result


def _is_parameter(value: Value, x: Value) -> bool:
    """Whether `value` can be the scale or the bias of a norm of `x`. A gate or a residual is neither."""
    stretches = all(own in (1, size) for own, size in zip(value.shape[::-1], x.shape[::-1]))
    return stretches and value.type.rank <= x.type.rank and (value.data is not None or value.shape != x.shape)


def _softmax(op: str, b: Rewriter, _: Node, x: Value, space: _Space) -> Replacement:
    shape, axes = space
    return b.call(op, x, axis=axes[0] - len(shape)) if len(axes) == 1 else None


def _without_shift(b: Rewriter, softmax: Node, x: Value, space: _Space) -> Replacement:
    """`softmax` subtracts the maximum by itself."""
    shape, axes = space
    return b.redo(softmax, x) if axes == (softmax.attrs["axis"] % len(shape),) else None


def _gelu(approximate: str, b: Rewriter, _: Node, x: Value) -> Replacement:
    return b.gelu(x, approximate=approximate)


def _take_scale(b: Rewriter, node: Node) -> Replacement:
    for value, scale in (node.inputs, node.inputs[::-1]):
        norm = b.sole_producer(value, node, "layer_norm", "rms_norm")
        if norm and _is_parameter(scale, value):
            x, own, *bias = norm.inputs
            if is_all(own, 1) and all(is_all(each, -0.0) for each in bias):
                return b.redo(norm, x, scale, *bias)
    return None


def _take_bias(b: Rewriter, node: Node) -> Replacement:
    for value, bias in (node.inputs, node.inputs[::-1]):
        norm = b.sole_producer(value, node, "layer_norm")
        if norm and _is_parameter(bias, value) and is_all(norm.inputs[2], -0.0):
            return b.redo(norm, *norm.inputs[:2], bias)
    return None


RULES: list[Rule] = [
    # A layer norm is also the RMS norm of the centred values, so it is tried first.
    (LAYER_NORM, partial(_norm, "layer_norm")),
    (EXPANDED_LAYER_NORM, partial(_norm, "layer_norm")),
    (RMS_NORM, partial(_norm, "rms_norm")),
    (Pattern("mul"), _take_scale),
    (Pattern("add"), _take_bias),
    (SOFTMAX, partial(_softmax, "softmax")),
    (LOG_SOFTMAX, partial(_softmax, "log_softmax")),
    *[(call(op, _SHIFTED), _without_shift) for op in ("softmax", "log_softmax")],
    (ERF_GELU, partial(_gelu, "none")),
    (TANH_GELU, partial(_gelu, "tanh")),
    *jax_spellings.RULES,
]
