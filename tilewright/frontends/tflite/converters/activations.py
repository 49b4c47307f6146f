"""Activations and normalisations."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.recipes.formulas import expm1, prelu, unary
from tilewright.frontends.tflite.fixed_point import exponentials
from tilewright.frontends.tflite.fixed_point_graph import bit_length, rounded_shift
from tilewright.frontends.tflite.int16_tables import ENDS, interpolated
from tilewright.frontends.tflite.operands import (
    ACTIVATIONS,
    Grid,
    Operand,
    Range,
    centred,
    clipped,
    looked_up,
    ratio,
    requantized,
)
from tilewright.frontends.tflite.table import WITH_INT16, converter, quantized_converter
from tilewright.relay_like import Value

SMALLEST_NORM = 1e-6


def _clip(ends: Range, b: FoldingBuilder, x: Value) -> Any:
    return clipped(b, x, ends)


def _quantized_clip(ends: Range, b: FoldingBuilder, x: Operand, *, output: Grid) -> Any:
    kept = output.within(ends)
    if x.grid == output:
        return clipped(b, x.value, (kept.low, kept.high))
    return requantized(b, centred(b, x), [x.grid.scale], kept)


for _name in ACTIVATIONS.keys() - {"NONE"}:
    converter(_name)(partial(_clip, ACTIVATIONS[_name]))
    quantized_converter(_name, dtypes=WITH_INT16)(partial(_quantized_clip, ACTIVATIONS[_name]))


converter("LOGISTIC")(unary("sigmoid"))
converter("TANH")(unary("tanh"))
converter("ELU")(lambda b, x: b.where(b.less(x, 0), expm1(b, x), x))
converter("GELU")(lambda b, x, *, approximate=False: b.gelu(x, approximate="tanh" if approximate else "none"))
converter("HARD_SWISH")(lambda b, x: b.mul(b.mul(x, clipped(b, b.add(x, 3.0), (0, 6))), 1 / 6))
converter("PRELU")(prelu)
converter("LEAKY_RELU")(lambda b, x, *, alpha=0.0: prelu(b, x, alpha))
converter("SOFTMAX")(lambda b, x, *, beta: b.softmax(x if beta == 1 else b.mul(x, beta)))
converter("LOG_SOFTMAX", quantized="real")(unary("log_softmax"))


def _two_slopes(b: FoldingBuilder, x: Operand, factor: Any, scale: np.float32, output: Grid) -> Any:
    """The slope below zero is `factor * scale`."""
    steps = centred(b, x)
    below = requantized(b, b.mul(steps, factor), [x.grid.scale, scale], output)
    return b.where(b.less(steps, 0), below, requantized(b, steps, [x.grid.scale], output))


@quantized_converter("PRELU", dtypes=WITH_INT16)
def quantized_prelu(b: FoldingBuilder, x: Operand, alpha: Operand, *, output: Grid) -> Any:
    if alpha.grid.dtype == "int16":
        raise UnsupportedError("its slopes must be bytes, also where its input is int16")
    return _two_slopes(b, x, centred(b, alpha), alpha.grid.scale, output)


@quantized_converter("LEAKY_RELU", dtypes=WITH_INT16)
def quantized_leaky_relu(b: FoldingBuilder, x: Operand, *, output: Grid, alpha: float = 0.0) -> Any:
    return _two_slopes(b, x, -1 if alpha < 0 else 1, np.float32(abs(alpha)), output)


@quantized_converter("SOFTMAX", dtypes=WITH_INT16)
def quantized_softmax(b: FoldingBuilder, x: Operand, *, output: Grid, beta: float) -> Any:
    if (x.grid.dtype == "int16") != (output.dtype == "int16"):
        raise UnsupportedError(f"it is not supported from {x.grid.dtype} to {output.dtype}")
    lowest, steps = (0, 2**15) if output.dtype == "int16" else (dtypes.integer_range(output.dtype)[0], 256)
    if output.zero != lowest or not math.isclose(output.scale, 1 / steps, rel_tol=1e-3):
        raise ModelError(
            f"its result must have the scale 1/{steps} and the zero point {lowest}, "
            f"not {output.scale} and {output.zero}"
        )
    if not 0 < beta < math.inf:
        raise ModelError(f"beta is {beta}, and must be positive")
    if output.dtype == "int16":
        return _int16_softmax(b, x.value, np.float32(beta) * x.grid.scale)
    return b.quantized_softmax(x.value, exponentials(beta * float(x.grid.scale)), dtype=output.dtype)


def _int16_softmax(b: FoldingBuilder, x: Value, scale: np.float32) -> Any:
    """One table has the exponentials from -10 to 0, and another the reciprocals from 1 to 2."""
    unit = np.float64(1 / (2**16 - 1))

    def through(table: Any, at: Value) -> Any:
        return b.convert(looked_up(b, b.convert(b.clamp(at, *ENDS), "int16"), table), "int64")

    steps = b.sub(b.convert(x, "int32"), b.convert(b.reduce_max(x, axes=(-1,), keepdims=True), "int32"))
    exponents = b.add(b.rescale(steps, ratio([scale], 10 * unit)), ENDS[1])
    weights = through(interpolated(np.exp, 10 * unit, ENDS[1], 2 * unit), exponents)
    length = bit_length(b, total := b.reduce_sum(weights, axes=(-1,), keepdims=True))
    fraction = b.sub(rounded_shift(b, b.shift_left(total, b.sub(31, length)), 14), 3 << 15)
    reciprocal = through(interpolated(lambda x: 1 / (1 + x), unit, ENDS[0], 2 * unit), fraction)
    return b.convert(b.clamp(rounded_shift(b, b.mul(weights, reciprocal), b.sub(length, 1)), 0, ENDS[1]), "int16")


@converter("L2_NORMALIZATION", quantized="real")
def l2_normalization(b: FoldingBuilder, x: Value) -> Any:
    return b.div(x, b.maximum(b.sqrt(b.reduce_sum(b.mul(x, x), axes=(-1,), keepdims=True)), SMALLEST_NORM))
