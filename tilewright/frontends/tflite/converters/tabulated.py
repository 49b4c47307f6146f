"""Functions of one quantised byte, as tables of their 256 results."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.recipes.stopping import require
from tilewright.frontends.tflite.fixed_point import hard_swish_steps
from tilewright.frontends.tflite.operands import Grid, Operand, all_bytes, looked_up
from tilewright.frontends.tflite.table import quantized_converter


def _rounded(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """NumPy's float32 functions are a few bits off, and differently on each CPU. Those of C are nearly exact."""
    return lambda x: function(x.astype(np.float64)).astype(np.float32)


_exp, _tanh = _rounded(np.exp), _rounded(np.tanh)
_erfc = _rounded(np.vectorize(math.erfc))
_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "ELU": lambda x: np.where(x < 0, _rounded(np.expm1)(x), x),
    "EXP": _exp,
    "LOG": _rounded(np.log),
    "LOGISTIC": lambda x: 1 / (1 + _exp(-x)),
    "TANH": _tanh,
}


def _reals(grid: Grid) -> Array:
    return (all_bytes(grid.dtype) - grid.zero).astype(np.float32) * grid.scale


def _tabulate(function: Callable[[Array], Array], b: FoldingBuilder, x: Operand, *, output: Grid) -> Any:
    # Where the function is undefined, the table holds the lowest value.
    steps = np.nan_to_num(function(_reals(x.grid)) * (1 / output.scale), nan=-np.inf)
    return looked_up(b, x.value, output.nearest(steps))


for _name, _function in _FUNCTIONS.items():
    quantized_converter(_name)(partial(_tabulate, _function))


def _check_root(b: FoldingBuilder, x: Operand) -> None:
    if _reals(x.grid).min() < 0:
        require(b, b.less_equal(x.grid.zero_point, x.value), "the square root of a negative number")


@quantized_converter("RSQRT", exact=False)
def rsqrt(b: FoldingBuilder, x: Operand, *, output: Grid) -> Any:
    _check_root(b, x)
    return _tabulate(lambda x: 1 / np.sqrt(x), b, x, output=output)


@quantized_converter("SQRT")
def sqrt(b: FoldingBuilder, x: Operand, *, output: Grid) -> Any:
    """This kernel alone rounds down."""
    _check_root(b, x)
    return looked_up(b, x.value, output.nearest(np.floor(np.sqrt(_reals(x.grid)) / output.scale)))


@quantized_converter("GELU")
def gelu(b: FoldingBuilder, x: Operand, *, output: Grid, approximate: bool = False) -> Any:
    def function(x: Array) -> Any:
        if approximate:
            return 0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * _erfc(x * -math.sqrt(0.5))

    return _tabulate(function, b, x, output=output)


@quantized_converter("HARD_SWISH")
def hard_swish(b: FoldingBuilder, x: Operand, *, output: Grid) -> Any:
    steps = hard_swish_steps(all_bytes(x.grid.dtype) - x.grid.zero, x.grid.scale, output.scale)
    return looked_up(b, x.value, output.nearest(steps))
