"""Functions of one quantised number, as tables of all their results."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.recipes.stopping import require
from tilewright.frontends.tflite import int16_tables
from tilewright.frontends.tflite.fixed_point import hard_swish_steps, power_of_two
from tilewright.frontends.tflite.operands import Grid, Operand, all_values, looked_up
from tilewright.frontends.tflite.table import WITH_INT16, quantized_converter
from tilewright.frontends.tflite.wide_products import check_symmetric


def _rounded(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """NumPy's float32 functions are a few bits off, and differently on each CPU. Those of C are nearly exact."""
    return lambda x: function(x.astype(np.float64)).astype(np.float32)


_exp, _tanh = _rounded(np.exp), _rounded(np.tanh)
_erfc = _rounded(np.vectorize(math.erfc))


def _reals(grid: Grid) -> Array:
    return (all_values(grid.dtype) - grid.zero).astype(np.float32) * grid.scale


def _tabulate(function: Callable[[Array], Array], b: FoldingBuilder, x: Operand, *, output: Grid) -> Any:
    if x.grid.dtype == "int16":
        check_symmetric(x.grid, output)
        return looked_up(b, x.value, int16_tables.interpolated(function, x.grid.scale, 0, output.scale))
    return looked_up(b, x.value, output.nearest(function(_reals(x.grid)) * (1 / output.scale)))


def _squash(
    function: Callable[[Array], Array],
    table: Callable[[np.float32], Array],
    b: FoldingBuilder,
    x: Operand,
    *,
    output: Grid,
) -> Any:
    if x.grid.dtype != "int16":
        return _tabulate(function, b, x, output=output)
    check_symmetric(x.grid, output)
    if power_of_two(output.scale) != -15:
        raise ModelError(f"its result must have the scale 1/32768, not {output.scale}")
    return looked_up(b, x.value, table(x.grid.scale))


quantized_converter("ELU")(partial(_tabulate, lambda x: np.where(x < 0, _rounded(np.expm1)(x), x)))
quantized_converter("EXP", dtypes=WITH_INT16)(partial(_tabulate, _exp))
quantized_converter("LOGISTIC", dtypes=WITH_INT16)(partial(_squash, lambda x: 1 / (1 + _exp(-x)), int16_tables.sigmoid))
quantized_converter("TANH", dtypes=WITH_INT16)(partial(_squash, _tanh, int16_tables.tanh))


@quantized_converter("LOG", dtypes=WITH_INT16)
def log(b: FoldingBuilder, x: Operand, *, output: Grid) -> Any:
    """Where it is undefined it is the lowest value, which is finite, so that a table can interpolate from it."""
    lowest = _reals(output).min()
    return _tabulate(lambda x: np.where(x > 0, _rounded(np.log)(x), lowest), b, x, output=output)


def _check_root(b: FoldingBuilder, x: Operand) -> None:
    if _reals(x.grid).min() < 0:
        require(b, b.less_equal(x.grid.zero_point, x.value), "the square root of a negative number")


@quantized_converter("RSQRT", exact=False, dtypes=WITH_INT16)
def rsqrt(b: FoldingBuilder, x: Operand, *, output: Grid) -> Any:
    _check_root(b, x)
    highest = _reals(output).max()
    return _tabulate(lambda x: np.where(x > 0, 1 / np.sqrt(x), highest), b, x, output=output)


@quantized_converter("SQRT", dtypes=WITH_INT16)
def sqrt(b: FoldingBuilder, x: Operand, *, output: Grid) -> Any:
    """This kernel alone rounds down."""
    _check_root(b, x)
    return looked_up(b, x.value, output.nearest(np.floor(np.sqrt(_reals(x.grid)) / output.scale)))


@quantized_converter("GELU", dtypes=WITH_INT16)
def gelu(b: FoldingBuilder, x: Operand, *, output: Grid, approximate: bool = False) -> Any:
    def function(x: Array) -> Any:
        if approximate:
            return 0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * _erfc(x * -math.sqrt(0.5))

    return _tabulate(function, b, x, output=output)


@quantized_converter("HARD_SWISH")
def hard_swish(b: FoldingBuilder, x: Operand, *, output: Grid) -> Any:
    steps = hard_swish_steps(all_values(x.grid.dtype) - x.grid.zero, x.grid.scale, output.scale)
    return looked_up(b, x.value, output.nearest(steps))
