"""Operators that draw random numbers. The standard leaves the generator open."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.converter import at_least_float32
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.table import Integers, converter
from tilewright.frontends.onnx.tensors import to_dtype
from tilewright.frontends.recipes import randomness
from tilewright.relay_like import Value

drawing = partial(converter, draws=True)


def _stream(seed: float | None) -> int:
    """In the high bits, where a model's own seed is unlikely to undo it."""
    return 0 if seed is None else ~int(np.float64(seed).view(np.int64))


def _like(x: Value | None, shape: Sequence[int], dtype: int | None) -> tuple[Sequence[int], str]:
    own = "float32" if x is None else x.dtype
    return shape if x is None else shape_of(x), own if dtype is None else to_dtype(dtype)


@drawing("RandomNormal")
@drawing("RandomNormalLike")
def normal(
    b: FoldingBuilder,
    x: Value | None = None,
    *,
    mean: float,
    scale: float,
    shape: Integers = (),
    dtype: int | None = None,
    seed: float | None = None,
) -> Any:
    sizes, kind = _like(x, shape, dtype)
    return b.convert(b.add(b.mul(randomness.normal(b, sizes, kind, _stream(seed)), scale), mean), kind)


@drawing("RandomUniform")
@drawing("RandomUniformLike")
def uniform(
    b: FoldingBuilder,
    x: Value | None = None,
    *,
    low: float,
    high: float,
    shape: Integers = (),
    dtype: int | None = None,
    seed: float | None = None,
) -> Any:
    return randomness.uniform(b, *_like(x, shape, dtype), low, high, _stream(seed))


@drawing("Bernoulli")
def bernoulli(b: FoldingBuilder, x: Value, *, dtype: int | None = None, seed: float | None = None) -> Any:
    """As the standard's text says. Its function body draws a 1 with the opposite probability."""
    return b.convert(randomness.bernoulli(b, x, _stream(seed)), _like(x, (), dtype)[1])


@drawing("Multinomial")
def multinomial(b: FoldingBuilder, logits: Value, *, dtype: int, sample_size: int, seed: float | None = None) -> Any:
    if logits.type.rank != 2:
        raise ModelError(f"{logits.type} is not a matrix")
    weights = b.softmax(at_least_float32(b, logits), axis=1)
    drawn = randomness.multinomial(b, weights, sample_size, replacement=True, seed=_stream(seed))
    return b.convert(drawn, to_dtype(dtype))
