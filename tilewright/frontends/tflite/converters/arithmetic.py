"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.recipes.formulas import floor_div
from tilewright.frontends.recipes.stopping import divisor, require
from tilewright.frontends.tflite.operands import Grid, Operand, centred, dequantized, quantized, ratio, requantized
from tilewright.frontends.tflite.table import converter, quantized_converter
from tilewright.relay_like import Value

COMPARISON_HEADROOM = 8  # Bits by which operands are lifted before they are scaled.
SQUARE_HEADROOM = 7

_UNARY = ("ABS", "CEIL", "COS", "EXP", "FLOOR", "LOG", "LOGICAL_NOT", "NEG", "ROUND", "SIGN", "SIN", "SQRT")
_BINARY = ("ADD", "ATAN2", "LOGICAL_AND", "LOGICAL_OR", "MUL", "SUB")
_COMPARISONS: dict[str, Callable[[FoldingBuilder, Value, Value], Any]] = {
    "EQUAL": lambda b, x, y: b.equal(x, y),
    "NOT_EQUAL": lambda b, x, y: b.logical_not(b.equal(x, y)),
    "LESS": lambda b, x, y: b.less(x, y),
    "LESS_EQUAL": lambda b, x, y: b.less_equal(x, y),
    "GREATER": lambda b, x, y: b.less(y, x),
    "GREATER_EQUAL": lambda b, x, y: b.less_equal(y, x),
}


def _unary(op: str, b: FoldingBuilder, x: Value) -> Any:
    return b.call(op, x)


def _binary(op: str, b: FoldingBuilder, x: Value, y: Value) -> Any:
    return b.call(op, x, y)


def _quantized_comparison(compare: Callable[..., Any], b: FoldingBuilder, x: Operand, y: Operand) -> Any:
    sides = [b.rescale(b.mul(centred(b, z), 1 << COMPARISON_HEADROOM), ratio([z.grid.scale])) for z in (x, y)]
    return compare(b, *sides)


def _quantized_add(subtract: bool, b: FoldingBuilder, x: Operand, y: Operand, *, output: Grid) -> Any:
    operands = [part for z in (x, y) for part in (z.value, z.grid.scale, z.grid.zero_point)]
    ratio([max(x.grid.scale, y.grid.scale)], output.scale)  # This refuses scales that would overflow.
    return b.quantized_add(
        *operands, output.scale, output.zero_point, rounding="twice", subtract=subtract, **output.limits
    )


for _name in _UNARY:
    converter(_name)(partial(_unary, _name.lower()))
for _name in _BINARY:
    converter(_name)(partial(_binary, _name.lower()))
for _name, _compare in _COMPARISONS.items():
    converter(_name)(_compare)
    quantized_converter(_name)(partial(_quantized_comparison, _compare))
converter("DIV")(lambda b, x, y: b.div(x, divisor(b, y)))
converter("FLOOR_MOD")(lambda b, x, y: b.mod(x, divisor(b, y)))
converter("BITWISE_XOR")(partial(_binary, "bit_xor"))
converter("MAXIMUM", quantized="stored")(partial(_binary, "maximum"))
converter("MINIMUM", quantized="stored")(partial(_binary, "minimum"))
quantized_converter("ADD")(partial(_quantized_add, False))
quantized_converter("SUB")(partial(_quantized_add, True))


@quantized_converter("MUL")
def quantized_mul(b: FoldingBuilder, x: Operand, y: Operand, *, output: Grid) -> Any:
    return requantized(b, b.mul(centred(b, x), centred(b, y)), [x.grid.scale, y.grid.scale], output)


@quantized_converter("ABS")
def quantized_abs(b: FoldingBuilder, x: Operand, *, output: Grid) -> Any:
    return requantized(b, b.abs(centred(b, x)), [x.grid.scale], output)


@converter("ADD_N")
def add_n(b: FoldingBuilder, *xs: Value) -> Any:
    return reduce(b.add, xs)


@quantized_converter("DIV", exact=False)
def quantized_div(b: FoldingBuilder, x: Operand, y: Operand, *, output: Grid) -> Any:
    divisor(b, centred(b, y))
    return quantized(b, b.div(dequantized(b, x), dequantized(b, y)), output)


@converter("FLOOR_DIV")
def floor_divide(b: FoldingBuilder, x: Value, y: Value) -> Any:
    """This kernel stops on a float zero too."""
    if dtypes.is_float(y.dtype):
        require(b, b.logical_not(b.equal(y, 0)), "division by zero")
    return floor_div(b, x, divisor(b, y))


@converter("POW")
def power(b: FoldingBuilder, x: Value, y: Value) -> Any:
    if dtypes.is_integer(y.dtype):
        require(b, b.less_equal(0, y), "an integer is raised to a negative power")
    return b.pow(x, y)


@converter("RSQRT")
def rsqrt(b: FoldingBuilder, x: Value) -> Any:
    return b.div(1.0, b.sqrt(x))


@converter("SQUARE")
def square(b: FoldingBuilder, x: Value) -> Any:
    return b.mul(x, x)


@converter("SQUARED_DIFFERENCE")
def squared_difference(b: FoldingBuilder, x: Value, y: Value) -> Any:
    return square(b, b.sub(x, y))


@quantized_converter("SQUARED_DIFFERENCE")
def quantized_squared_difference(b: FoldingBuilder, x: Operand, y: Operand, *, output: Grid) -> Any:
    common, lift = 2 * np.float64(max(x.grid.scale, y.grid.scale)), 1 << SQUARE_HEADROOM
    first, second = (b.rescale(b.mul(centred(b, z), lift), z.grid.scale / common) for z in (x, y))
    return requantized(b, squared_difference(b, first, second), [common / lift] * 2, output)


@converter("SELECT_V2", quantized="stored")
def select_broadcasting(b: FoldingBuilder, condition: Value, x: Value, y: Value) -> Any:
    return b.where(condition, x, y)


@converter("SELECT", quantized="stored")
def select(b: FoldingBuilder, condition: Value, x: Value, y: Value) -> Any:
    """A vector of conditions chooses along the first axis."""
    if condition.type.rank == 1 < x.type.rank:
        condition = b.reshape(condition, shape=(*condition.shape, *[1] * (x.type.rank - 1)))
    return b.where(condition, x, y)
