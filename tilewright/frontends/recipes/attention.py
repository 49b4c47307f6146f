"""Attention, as the two products and the softmax between them, which fusion makes one kernel.

*Tokens* are [batch, tokens, features], and *heads* [batch, heads, tokens, depth].
"""

from __future__ import annotations

from typing import Any

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.recipes.repeating import repeated
from tilewright.frontends.recipes.selection import never_negative
from tilewright.frontends.symbolic.integers import assume
from tilewright.relay_like import Value


def scores_of(
    b: FoldingBuilder, query: Value, key: Value, *biases: Value | None, scale: float | None = None, softcap: float = 0
) -> Any:
    """By default they are scaled by the root of the depth."""
    scores = b.matmul(query, b.transpose_matrices(key))
    scores = b.mul(scores, max(shape_of(query)[-1], 1) ** -0.5 if scale is None else float(scale))
    if softcap:
        scores = b.mul(b.tanh(b.div(scores, softcap)), softcap)
    for bias in filter(None, biases):
        scores = b.add(scores, b.convert(bias, scores.dtype))
    return scores


def attend(b: FoldingBuilder, scores: Value, value: Value) -> Any:
    return b.matmul(b.softmax(scores, axis=scores.type.rank - 1), value)


def for_each_head(b: FoldingBuilder, x: Value, heads: int) -> Any:
    """Keys or values that groups of heads share, as a view with one for each."""
    if (groups := shape_of(x)[-3]) in (1, heads):
        return x
    if groups == 0 or heads % groups:
        raise ModelError(f"{heads} heads cannot share {groups} keys and values")
    return repeated(b, x, x.type.rank - 3, heads // groups)


def to_heads(b: FoldingBuilder, x: Value, count: int) -> Any:
    if x.type.rank != 3 or count < 1 or shape_of(x)[2] % count:
        raise ModelError(f"{x.type} is not a batch of tokens with {count} heads")
    return b.transpose(b.reshape(x, shape=(*x.shape[:2], count, shape_of(x)[2] // count)), perm=(0, 2, 1, 3))


def to_tokens(b: FoldingBuilder, heads: Value) -> Any:
    batch, count, length, depth = shape_of(heads)
    return b.reshape(b.transpose(heads, perm=(0, 2, 1, 3)), shape=(batch, length, count * depth))


def rotated(b: FoldingBuilder, heads: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Any:
    """`positions` are [batch or 1, tokens]. Elements that the tables have no angle for stay as they are."""
    *outer, depth = shape_of(heads)
    if cos.type.rank != 2 or cos.type != sin.type or not dtypes.is_integer(positions.dtype):
        raise ModelError(f"the tables {cos.type} and {sin.type} cannot be read at {positions.type}")
    limit, pairs = shape_of(cos)
    rows = b.reshape(b.convert(positions, "int64"), shape=(positions.shape[0], 1, positions.shape[1]))
    cosine, sine = (b.gather(table, never_negative(b, rows, limit)) for table in (cos, sin))
    if not assume(2 * pairs <= depth):
        raise ModelError(f"the table {cos.type} has more angles than a head of {depth} elements has pairs")
    step, second = (2, 1) if interleaved else (1, pairs)
    x, y = (b.slice_along(heads, 3, start, pairs, step) for start in (0, second))
    turned = [b.sub(b.mul(x, cosine), b.mul(y, sine)), b.add(b.mul(y, cosine), b.mul(x, sine))]
    if interleaved:
        turned = [b.reshape(b.stack(turned, 4), shape=(*outer, 2 * pairs))]
    return b.concat(*turned, b.slice_along(heads, 3, 2 * pairs, depth - 2 * pairs, 1), axis=3)
