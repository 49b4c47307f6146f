"""Random numbers. A model that draws any has one more piece of state: a seed, and a count of those drawn so far."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.converter import at_least_float32
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.function import Function
from tilewright.frontends.recipes.stopping import require
from tilewright.relay_like import Value
from tilewright.runtime.ports import Port
from tilewright.runtime.state import StateSlot

GENERATOR = Port("(random)", (2,), "int64")
_PRECISIONS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}  # In bits.


def with_generator(function: Function) -> Function:
    def build(b: FoldingBuilder, inputs: Sequence[Value]) -> list[Value]:
        *own, b.generator = inputs
        outputs = function.build(b, own)
        return [*outputs, b.generator]

    return replace(
        function,
        inputs=(*function.inputs, GENERATOR),
        build=build,
        output_names=(*function.output_names, GENERATOR.name),
        state=(*function.state, StateSlot()),
        draws=False,
    )


def seeded(seed: int) -> StateSlot:
    return StateSlot(np.array([seed, 0], np.uint64).view(np.int64))


def bits(b: FoldingBuilder, shape: Sequence[int], seed: int = 0) -> Any:
    """The next uint64s. A node's own `seed` gives it another stream."""
    if (generator := b.generator) is None:
        raise UnsupportedError("it draws random numbers, which only a compiled model can")
    b.generator = b.add(generator, b.constant([0, math.prod(shape)], "int64"))
    return b.random_bits(b.bit_xor(generator, b.constant([seed, 0], "int64")) if seed else generator, shape=shape)


def uniform(b: FoldingBuilder, shape: Sequence[int], dtype: str, low: float = 0, high: float = 1, seed: int = 0) -> Any:
    """From `low`, up to but without `high`."""
    wide = _wide(dtype)
    x = _fractions(b, bits(b, shape, seed), _PRECISIONS[dtype], wide)
    if (low, high) == (0, 1):
        return b.convert(x, dtype)
    x = b.convert(b.add(b.mul(x, high - low), low), dtype)
    return b.where(b.equal(x, high), low, x)  # Rounding can reach it.


def normal(b: FoldingBuilder, shape: Sequence[int], dtype: str, seed: int = 0) -> Any:
    """By Box and Muller's method, and in float32 at least."""
    both, wide = bits(b, shape, seed), _wide(dtype)
    odd = b.bit_or(b.convert(both, "uint32"), 1)
    radius = b.sqrt(b.mul(b.log(b.mul(b.convert(odd, wide), 2.0**-32)), -2.0))
    return b.mul(radius, b.cos(b.mul(_fractions(b, both, min(_PRECISIONS[wide], 32), wide), 2 * math.pi)))


def exponential(b: FoldingBuilder, shape: Sequence[int], dtype: str, seed: int = 0) -> Any:
    """With a mean of 1, never 0, and in float32 at least."""
    wide = _wide(dtype)
    odd = b.bit_or(bits(b, shape, seed), 1 << (64 - _PRECISIONS[wide]))
    return b.neg(b.log(_fractions(b, odd, _PRECISIONS[wide], wide)))


def bernoulli(b: FoldingBuilder, chances: Value, seed: int = 0) -> Any:
    chances = at_least_float32(b, chances)
    require(b, b.logical_and(b.less_equal(0.0, chances), b.less_equal(chances, 1.0)), "a probability is outside [0, 1]")
    return b.less(uniform(b, shape_of(chances), chances.dtype, seed=seed), chances)


def multinomial(b: FoldingBuilder, weights: Value, count: int, *, replacement: bool, seed: int = 0) -> Any:
    """`count` positions in each row, drawn in proportion to their weights."""
    *rows, classes = shape_of(weights := at_least_float32(b, weights))
    last, positive = len(rows), b.convert(b.less(0.0, weights), "int64")
    is_valid = b.logical_and(b.less_equal(0.0, weights), b.less(weights, math.inf))
    require(b, is_valid, "a probability is negative, infinite or NaN")
    possible = b.reduce_sum(positive, axes=(last,))
    require(b, b.less_equal(1 if replacement else count, possible), "too few probabilities are above 0")
    # Each class runs a race against a clock of its own, and finishes first in proportion to its weight.
    shape = (*rows, count, classes) if replacement else (*rows, classes)
    logs = b.log(b.unsqueeze(weights, last) if replacement else weights)
    scores = b.sub(logs, b.log(exponential(b, shape, weights.dtype, seed)))
    return b.reshaped(b.top_k(scores, k=1 if replacement else count)[1], (*rows, count))


def _wide(dtype: str) -> str:
    if not dtypes.is_float(dtype):
        raise ModelError(f"it can draw floats, and not {dtype}")
    return "float64" if dtype == "float64" else "float32"


def _fractions(b: FoldingBuilder, numbers: Value, count: int, dtype: str) -> Any:
    """The highest `count` bits, behind a binary point."""
    top = b.convert(b.shift_right(numbers, 64 - count), "int32" if count < 32 else "int64")
    return b.mul(b.convert(top, dtype), 2.0**-count)
