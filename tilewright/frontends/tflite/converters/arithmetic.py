"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.recipes.formulas import COMPARISONS, UNARY, binary, floor_div, unary
from tilewright.frontends.recipes.indexing import select_rows
from tilewright.frontends.recipes.stopping import checked_power, divisor, require
from tilewright.frontends.tflite.fixed_point import power_of_two
from tilewright.frontends.tflite.fixed_point_graph import halved
from tilewright.frontends.tflite.operands import (
    Grid,
    Operand,
    centred,
    dequantized,
    quantized,
    ratio,
    requantized,
    saturated,
)
from tilewright.frontends.tflite.table import WITH_INT16, converter, quantized_converter
from tilewright.relay_like import Value

COMPARISON_HEADROOM = 8  # Bits by which operands are lifted before they are scaled.
SQUARE_HEADROOM = 7
ALL_STEPS = 1 << 16  # More than any grid has.
INT16_HEADROOM = 15  # Of an addition.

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


def _quantized_comparison(test: str, b: FoldingBuilder, x: Operand, y: Operand) -> Any:
    compare = COMPARISONS[test]
    if x.grid.dtype == "int16" and test not in ("eq", "ne"):  # These kernels read no scales.
        return compare(b, x.value, y.value)
    sides = [b.rescale(b.mul(centred(b, z), 1 << COMPARISON_HEADROOM), ratio([z.grid.scale])) for z in (x, y)]
    return compare(b, *sides)


def _on_one_scale(b: FoldingBuilder, x: Operand, y: Operand, headroom: int) -> tuple[list[Value], Any]:
    """Both operands at a scale that is fine enough for either, and that scale."""
    common, lift = 2 * np.float64(max(x.grid.scale, y.grid.scale)), 1 << headroom
    return [b.rescale(b.mul(centred(b, z), lift), z.grid.scale / common) for z in (x, y)], common / lift


def _int16_add(
    combine: Callable[..., Any], b: FoldingBuilder, x: Operand, y: Operand, output: Grid, shifts: bool
) -> Any:
    """With `shifts`, scales that are all powers of two have a kernel that rounds each operand, and not the result."""
    powers = [power for grid in (x.grid, y.grid, output) if (power := power_of_two(grid.scale)) is not None]
    if shifts and len(powers) == 3:
        counts = [powers[2] - power for power in powers[:2]]
        if min(counts) != 0 or max(counts) > 30:
            raise ModelError("where its scales are powers of two, the result's must be the larger operand's")
        return saturated(b, combine(*[halved(b, centred(b, z), count) for z, count in zip((x, y), counts)]), output)
    terms, scale = _on_one_scale(b, x, y, INT16_HEADROOM)
    return requantized(b, combine(*terms), [scale], output)


def _quantized_add(
    subtract: bool, b: FoldingBuilder, x: Operand, y: Operand, *, output: Grid, pot_scale_int16: bool = False
) -> Any:
    if output.dtype == "int16":
        return _int16_add(b.sub if subtract else b.add, b, x, y, output, pot_scale_int16)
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
    quantized_converter(_name, dtypes=WITH_INT16)(partial(_quantized_comparison, _test))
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
quantized_converter("NEG", dtypes=("int8", "int16"))(lambda b, x: b.neg(x.value))  # This kernel reads no scales.
quantized_converter("ADD", dtypes=WITH_INT16)(partial(_quantized_add, False))
quantized_converter("SUB", dtypes=WITH_INT16)(partial(_quantized_add, True))
quantized_converter("ABS", dtypes=WITH_INT16)(
    lambda b, x, *, output: requantized(b, b.abs(centred(b, x)), [x.grid.scale], output)
)


@quantized_converter("MUL", dtypes=WITH_INT16)
def quantized_mul(b: FoldingBuilder, x: Operand, y: Operand, *, output: Grid) -> Any:
    steps = b.mul(centred(b, x), centred(b, y))
    if float(x.grid.scale) * float(y.grid.scale) >= ALL_STEPS * float(output.scale):
        # A result that was never seen in calibration has next to no range, so anything but 0 saturates.
        return saturated(b, b.mul(b.sign(steps), ALL_STEPS), output)
    return requantized(b, steps, [x.grid.scale, y.grid.scale], output)


@quantized_converter("DIV", exact=False, dtypes=WITH_INT16)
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
    terms, scale = _on_one_scale(b, x, y, SQUARE_HEADROOM)
    return requantized(b, UNARY["square"](b, b.sub(*terms)), [scale] * 2, output)
