"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.recipes.formulas import COMPARISONS, UNARY, binary, floor_div, unary
from tilewright.frontends.recipes.indexing import select_rows
from tilewright.frontends.recipes.stopping import checked_power, divisor, require
from tilewright.frontends.tflite.operands import Grid, Operand, centred, dequantized, quantized, ratio, requantized
from tilewright.frontends.tflite.table import converter, quantized_converter
from tilewright.relay_like import Value

COMPARISON_HEADROOM = 8  # Bits by which operands are lifted before they are scaled.
SQUARE_HEADROOM = 7

_UNARY = ("ABS", "CEIL", "COS", "EXP", "FLOOR", "LOG", "LOGICAL_NOT", "NEG", "ROUND", "SIGN", "SIN", "SQRT")
_BINARY = ("ADD", "ATAN2", "LOGICAL_AND", "LOGICAL_OR", "MUL", "SUB")
_COMPARISONS = {
    "EQUAL": "eq",
    "NOT_EQUAL": "ne",
    "LESS": "lt",
    "LESS_EQUAL": "le",
    "GREATER": "gt",
    "GREATER_EQUAL": "ge",
}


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
    converter(_name)(unary(_name.lower()))
for _name in _BINARY:
    converter(_name)(binary(_name.lower()))
for _name, _test in _COMPARISONS.items():
    converter(_name)(COMPARISONS[_test])
    quantized_converter(_name)(partial(_quantized_comparison, COMPARISONS[_test]))
converter("DIV")(lambda b, x, y: b.div(x, divisor(b, y)))
converter("FLOOR_MOD")(lambda b, x, y: b.mod(x, divisor(b, y)))
converter("POW")(checked_power)
converter("RSQRT")(UNARY["rsqrt"])
converter("SQUARE")(UNARY["square"])
converter("SQUARED_DIFFERENCE")(lambda b, x, y: UNARY["square"](b, b.sub(x, y)))
converter("ADD_N")(lambda b, *xs: reduce(b.add, xs))
converter("SELECT", quantized="stored")(select_rows)
converter("SELECT_V2", quantized="stored")(lambda b, condition, x, y: b.where(condition, x, y))
converter("BITWISE_XOR")(binary("bit_xor"))
converter("MAXIMUM", quantized="stored")(binary("maximum"))
converter("MINIMUM", quantized="stored")(binary("minimum"))
quantized_converter("ADD")(partial(_quantized_add, False))
quantized_converter("SUB")(partial(_quantized_add, True))
quantized_converter("ABS")(lambda b, x, *, output: requantized(b, b.abs(centred(b, x)), [x.grid.scale], output))


@quantized_converter("MUL")
def quantized_mul(b: FoldingBuilder, x: Operand, y: Operand, *, output: Grid) -> Any:
    return requantized(b, b.mul(centred(b, x), centred(b, y)), [x.grid.scale, y.grid.scale], output)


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


@quantized_converter("SQUARED_DIFFERENCE")
def quantized_squared_difference(b: FoldingBuilder, x: Operand, y: Operand, *, output: Grid) -> Any:
    common, lift = 2 * np.float64(max(x.grid.scale, y.grid.scale)), 1 << SQUARE_HEADROOM
    first, second = (b.rescale(b.mul(centred(b, z), lift), z.grid.scale / common) for z in (x, y))
    return requantized(b, UNARY["square"](b, b.sub(first, second)), [common / lift] * 2, output)
