"""Activation functions that are formulas in simpler operators."""

from __future__ import annotations

from typing import Any, Literal

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.recipes import formulas
from tilewright.frontends.recipes.formulas import Formula
from tilewright.frontends.recipes.stopping import require
from tilewright.relay_like import Value
from tilewright.relay_like.ops.broadcasting import check_stretches


@converter("LeakyRelu")
def leaky_relu(b: FoldingBuilder, x: Value, *, alpha: float) -> Any:
    return formulas.prelu(b, x, alpha)


@converter("Softsign", in_float32=True)
def softsign(b: FoldingBuilder, x: Value) -> Any:
    return b.div(x, b.add(b.abs(x), 1.0))


@converter("Clip", since=11)
def clip(b: FoldingBuilder, x: Value, low: Value | None = None, high: Value | None = None) -> Any:
    for op, bound in (("maximum", low), ("minimum", high)):
        if bound is not None:
            x = b.call(op, x, b.reshape(bound, shape=()) if bound.shape else bound)
    return x


@converter("Gelu")
def gelu(b: FoldingBuilder, x: Value, *, approximate: Literal["none", "tanh"]) -> Any:
    return b.gelu(x, approximate=approximate)


@converter("GeGLU", in_float32=True)
def geglu(b: FoldingBuilder, gate: Value, x: Value, *, approximate: Literal["none", "tanh"]) -> Any:
    return _gated(b, b.gelu(gate, approximate=approximate), x)


@converter("Swish", in_float32=True)
def swish(b: FoldingBuilder, x: Value, *, alpha: float) -> Any:
    return b.mul(x, b.sigmoid(x if alpha == 1 else b.mul(x, alpha)))


def _gated(b: FoldingBuilder, gate: Value, x: Value) -> Any:
    if gate.shape != x.shape:
        raise ModelError(f"the gate is {gate.type}, and needs the shape of {x.type}")
    return b.mul(gate, x)


@converter("PRelu")
def prelu(b: FoldingBuilder, x: Value, slope: Value) -> Any:
    check_stretches("the slope", slope.shape, x.shape)
    return formulas.prelu(b, x, slope)


@converter("Shrink", in_float32=True)
def shrink(b: FoldingBuilder, x: Value, *, bias: float, lambd: float) -> Any:
    x = x if dtypes.is_float(x.dtype) else b.convert(x, "float64")
    return b.where(b.less(x, -lambd), b.add(x, bias), b.where(b.less(lambd, x), b.sub(x, bias), 0.0))


@converter("Elu", in_float32=True)
def elu(b: FoldingBuilder, x: Value, *, alpha: float) -> Any:
    return b.where(b.less(x, 0.0), b.mul(b.sub(b.exp(x), 1.0), alpha), x)


@converter("Dropout")
def dropout_by_attribute(b: FoldingBuilder, x: Value, *, ratio: float) -> Any:
    """These opsets leave the mask undefined outside training."""
    return x


@converter("Dropout", since=12)
def dropout(
    b: FoldingBuilder, x: Value, ratio: Value | None = None, training_mode: Value | None = None, *, seed: int = 0
) -> Any:
    complaint = "training mode is not supported; export the model for inference"
    if training_mode is not None:
        keeps_all = b.logical_or(
            b.logical_not(training_mode), b.constant(False) if ratio is None else b.equal(ratio, 0)
        )
        if b.is_constant(keeps_all) and not b.array(keeps_all, "training_mode").all():
            raise UnsupportedError(complaint)
        require(b, keeps_all, complaint)
    return x, b.broadcast_to(True, shape=x.shape)


_FORMULAS: dict[str, Formula] = {
    "Celu": lambda b, x, *, alpha: b.where(b.less(x, 0.0), b.mul(b.sub(b.exp(b.div(x, alpha)), 1.0), alpha), x),
    "Clip": lambda b, x, *, min, max: b.clamp(x, min, max),
    "HardSigmoid": formulas.hard_sigmoid,
    "HardSwish": formulas.hard_swish,
    "Mish": formulas.mish,
    "Selu": lambda b, x, *, alpha, gamma: b.mul(elu(b, x, alpha=alpha), gamma),
    "Softplus": formulas.softplus,
    "SwiGLU": lambda b, gate, x, *, alpha: _gated(b, swish(b, gate, alpha=alpha), x),
    "ThresholdedRelu": lambda b, x, *, alpha: b.where(b.less(alpha, x), x, 0.0),
}
for _op, _formula in _FORMULAS.items():
    converter(_op, in_float32=True)(_formula)
