"""Activation functions."""

from __future__ import annotations

from typing import Any

from tilewright.frontends.folding import FoldingBuilder, size_of
from tilewright.frontends.pytorch.converters.operands import aten, reshaped
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes import formulas
from tilewright.relay_like import Value

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@converter(*aten("relu"))
def relu(b: FoldingBuilder, x: Value) -> Any:
    return b.relu(x)


@converter(*aten("relu6"))
def relu6(b: FoldingBuilder, x: Value) -> Any:
    return b.minimum(b.maximum(x, 0), 6)


@converter(*aten("gelu"))
def gelu(b: FoldingBuilder, x: Value, approximate: str) -> Any:
    return b.gelu(x, approximate=approximate)


@converter(*aten("silu"), in_float32=True)
def silu(b: FoldingBuilder, x: Value) -> Any:
    return b.mul(x, b.sigmoid(x))


@converter(*aten("hardsigmoid"), in_float32=True)
def hard_sigmoid(b: FoldingBuilder, x: Value) -> Any:
    return b.minimum(b.maximum(b.add(b.mul(x, 1 / 6), 0.5), 0.0), 1.0)


@converter(*aten("hardswish"), in_float32=True)
def hard_swish(b: FoldingBuilder, x: Value) -> Any:
    return b.mul(x, hard_sigmoid(b, x))


@converter(*aten("leaky_relu"), in_float32=True)
def leaky_relu(b: FoldingBuilder, x: Value, slope: float) -> Any:
    return b.where(b.less(x, 0.0), b.mul(x, float(slope)), x)


@converter(*aten("prelu"))
def prelu(b: FoldingBuilder, x: Value, slope: Value) -> Any:
    slope = reshaped(b, slope, () if size_of(slope) == 1 else (size_of(slope), *[1] * (x.type.rank - 2)))
    return b.where(b.less(x, 0.0), b.mul(x, slope), x)


@converter(*aten("elu"), in_float32=True)
def elu(b: FoldingBuilder, x: Value, alpha: float, scale: float, input_scale: float) -> Any:
    below = b.mul(formulas.expm1(b, b.mul(x, float(input_scale))), float(alpha * scale))
    return b.where(b.less(x, 0.0), below, b.mul(x, float(scale)))


@converter(*aten("selu"), in_float32=True)
def selu(b: FoldingBuilder, x: Value) -> Any:
    return elu(b, x, SELU_ALPHA, SELU_SCALE, 1)


@converter(*aten("softplus"), in_float32=True)
def softplus(b: FoldingBuilder, x: Value, beta: float, threshold: float) -> Any:
    scaled = b.mul(x, float(beta))
    return b.where(b.less(float(threshold), scaled), x, b.div(formulas.softplus(b, scaled), float(beta)))


@converter(*aten("mish"), in_float32=True)
def mish(b: FoldingBuilder, x: Value) -> Any:
    return b.mul(x, b.tanh(formulas.softplus(b, x)))


@converter(*aten("log_sigmoid"), in_float32=True)
def log_sigmoid(b: FoldingBuilder, x: Value) -> Any:
    return b.neg(formulas.softplus(b, b.neg(x)))
