"""Operators that draw random numbers. They have PyTorch's distributions, but not its generator."""

from __future__ import annotations

from functools import partial
from typing import Any

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.pytorch.converters.operands import Integers, Operand, as_dtype, aten
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes import randomness
from tilewright.frontends.recipes.stopping import require
from tilewright.relay_like import Value

drawing = partial(converter, draws=True)


def _shape(like: Value | Integers) -> Integers:
    return shape_of(like) if isinstance(like, Value) else like


@drawing(*aten("rand", "rand_like"))
def unit_uniform(b: FoldingBuilder, like: Any, *, dtype: Any, result_dtype: str) -> Any:
    return randomness.uniform(b, _shape(like), result_dtype)


@drawing(*aten("randn", "randn_like"))
def unit_normal(b: FoldingBuilder, like: Any, *, dtype: Any, result_dtype: str) -> Any:
    return b.convert(randomness.normal(b, _shape(like), result_dtype), result_dtype)


@drawing(*aten("normal.Tensor_Tensor|Tensor_float|float_Tensor|float_float"))
def normal(
    b: FoldingBuilder,
    mean: Operand,
    std: Operand,
    *,
    size: Integers | None = None,
    dtype: Any = None,
    result_dtype: str,
) -> Any:
    wide = "float64" if result_dtype == "float64" else "float32"
    centre, spread = as_dtype(b, mean, wide), as_dtype(b, std, wide)
    require(b, b.less_equal(0.0, spread), "a standard deviation is negative")
    drawn = randomness.normal(b, shape_of(b.add(centre, spread)) if size is None else size, wide)
    return b.convert(b.add(b.mul(drawn, spread), centre), result_dtype)


@drawing(*aten("randint.default|low"))
def integers(b: FoldingBuilder, *, low: int = 0, high: int, size: Integers, dtype: Any, result_dtype: str) -> Any:
    if not low < high:
        raise ModelError(f"there are no integers from {low} to {high}")
    offsets = b.mod(randomness.bits(b, size), b.constant(high - low, "uint64"))
    return b.convert(b.add(b.convert(offsets, "int64"), low), result_dtype)


@drawing(*aten("bernoulli.default|p|Tensor"))
def bernoulli(b: FoldingBuilder, x: Value, *, p: Operand | None = None) -> Any:
    chances = x if p is None else b.expanded(p if isinstance(p, Value) else b.constant(p, "float32"), x.shape)
    return b.convert(randomness.bernoulli(b, chances), x.dtype)


@drawing(*aten("multinomial"))
def multinomial(b: FoldingBuilder, weights: Value, count: int, replacement: bool) -> Any:
    return randomness.multinomial(b, weights, count, replacement=replacement or count == 1)


@drawing(*aten("exponential"))
def exponential(b: FoldingBuilder, x: Value, rate: float) -> Any:
    return b.convert(b.div(randomness.exponential(b, shape_of(x), x.dtype), rate), x.dtype)


drawing(*aten("uniform"))(lambda b, x, low, high: randomness.uniform(b, shape_of(x), x.dtype, low, high))
drawing(*aten("normal_functional"))(
    lambda b, x, mean, std: normal(b, mean, std, size=shape_of(x), result_dtype=x.dtype)
)
