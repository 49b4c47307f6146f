"""Operators that draw random numbers, from our generator and not from TensorFlow's."""

from __future__ import annotations

from functools import partial
from typing import Any

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.recipes import randomness
from tilewright.frontends.tflite.table import converter
from tilewright.relay_like import Value

drawing = partial(converter, draws=True)


@drawing("RANDOM_UNIFORM")
def uniform(b: FoldingBuilder, shape: Value, *, dtype: str, seed: int = 0, seed2: int = 0) -> Any:
    return randomness.uniform(b, b.integers(shape, "the shape"), dtype, seed=seed ^ ~seed2)


@drawing("RANDOM_STANDARD_NORMAL")
def normal(b: FoldingBuilder, shape: Value, *, dtype: str, seed: int = 0, seed2: int = 0) -> Any:
    return randomness.normal(b, b.integers(shape, "the shape"), dtype, seed ^ ~seed2)


@drawing("MULTINOMIAL")
def multinomial(b: FoldingBuilder, logits: Value, count: Value, *, dtype: str, seed: int = 0, seed2: int = 0) -> Any:
    if logits.type.rank != 2:
        raise ModelError(f"{logits.type} is not a matrix")
    weights, samples = b.softmax(logits, axis=1), b.number(count, "the number of samples")
    return b.convert(randomness.multinomial(b, weights, samples, replacement=True, seed=seed ^ ~seed2), dtype)
