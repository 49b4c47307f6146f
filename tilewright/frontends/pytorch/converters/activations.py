"""Activation functions."""

from __future__ import annotations

from typing import Any

from tilewright.frontends.folding import FoldingBuilder, size_of
from tilewright.frontends.pytorch.converters.operands import aten
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes import formulas
from tilewright.frontends.recipes.formulas import Formula
from tilewright.relay_like import Value


@converter(*aten("prelu"))
def prelu(b: FoldingBuilder, x: Value, slope: Value) -> Any:
    slope = b.reshaped(slope, () if size_of(slope) == 1 else (size_of(slope), *[1] * (x.type.rank - 2)))
    return formulas.prelu(b, x, slope)


@converter(*aten("elu"), in_float32=True)
def elu(b: FoldingBuilder, x: Value, alpha: float, scale: float, input_scale: float) -> Any:
    below = b.mul(formulas.expm1(b, b.mul(x, float(input_scale))), float(alpha * scale))
    return b.where(b.less(x, 0.0), below, b.mul(x, float(scale)))


@converter(*aten("softplus"), in_float32=True)
def softplus(b: FoldingBuilder, x: Value, beta: float, threshold: float) -> Any:
    scaled = b.mul(x, float(beta))
    return b.where(b.less(float(threshold), scaled), x, b.div(formulas.softplus(b, scaled), float(beta)))


_FORMULAS: dict[str, Formula] = {
    "hardsigmoid": formulas.hard_sigmoid,
    "hardswish": formulas.hard_swish,
    "leaky_relu": lambda b, x, slope: formulas.prelu(b, x, float(slope)),
    "log_sigmoid": lambda b, x: b.neg(formulas.softplus(b, b.neg(x))),
    "mish": formulas.mish,
    "selu": lambda b, x: elu(b, x, formulas.SELU_ALPHA, formulas.SELU_SCALE, 1),
    "silu": lambda b, x: b.mul(x, b.sigmoid(x)),
}
for _name, _formula in _FORMULAS.items():
    converter(*aten(_name), in_float32=True)(_formula)
converter(*aten("relu"))(formulas.unary("relu"))
converter(*aten("relu6"))(lambda b, x: b.clamp(x, 0, 6))
converter(*aten("gelu"))(lambda b, x, approximate: b.gelu(x, approximate=approximate))
