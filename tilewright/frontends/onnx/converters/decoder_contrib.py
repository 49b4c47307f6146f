"""The operators in which ONNX Runtime's model builder writes decoders. They have no schemas here."""

from __future__ import annotations

import math
from typing import Any, Literal

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.converter import widened
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.converters.quantized_contrib import Input, contrib, given
from tilewright.frontends.onnx.table import Flag, converter
from tilewright.frontends.recipes.selection import never_negative
from tilewright.frontends.symbolic.integers import assume, least, most
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_same, to_integers


@converter("SimplifiedLayerNormalization", in_float32=True)
def simplified_norm(
    b: FoldingBuilder, x: Input, scale: Input, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Any:
    return b.rms_norm(given(x), given(scale), axis=axis, epsilon=epsilon)


@contrib("SkipSimplifiedLayerNormalization")
def skip_norm(
    b: FoldingBuilder, x: Input, skip: Input, scale: Input, bias: Input = None, *, epsilon: float = 1e-12
) -> Any:
    """The second and third results serve training."""
    total = b.add(given(x), given(skip))
    total = total if bias is None else b.add(total, bias)
    return b.rms_norm(total, given(scale), epsilon=epsilon), None, None, total


@contrib("RotaryEmbedding", in_float32=True)
def rotary_embedding(
    b: FoldingBuilder,
    x: Input,
    positions: Input,
    cos: Input,
    sin: Input,
    *,
    interleaved: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: Literal[0] = 0,
    scale: float = 1.0,
) -> Any:
    """One position is that of the first token."""
    x, positions, cos = given(x), given(positions), given(cos)
    if scale != 1:
        raise UnsupportedError(f"the scale is {scale}, and must be 1")
    if x.type.rank not in (3, 4) or cos.type.rank != 2 or not assume((width := 2 * shape_of(cos)[1]) > 0):
        raise ModelError(f"{x.type} cannot be rotated by the table {cos.type}")
    heads = x if x.type.rank == 4 else _heads(b, x, num_heads or shape_of(x)[2] // width)
    if width != (rotary_embedding_dim or shape_of(heads)[3]):
        raise ModelError(f"the table {cos.type} does not hold an angle for each pair of elements that is rotated")
    if positions.type.rank < 2:
        positions = b.add(b.reshape(b.convert(positions, "int64"), shape=(1, 1)), b.positions(shape_of(heads)[2]))
    else:
        check_same(positions.shape, heads.shape[::2], f"the positions {positions.type} do not fit {x.type}")
    rotated = _rotated(b, heads, positions, cos, given(sin), interleaved)
    return rotated if x.type.rank == 4 else _tokens(b, rotated)


@contrib("GroupQueryAttention")
def group_query_attention(
    b: FoldingBuilder,
    query: Input,
    key: Input,
    value: Input,
    past_keys: Input,
    past_values: Input,
    last_positions: Input,
    total_length: Input,
    cos: Input = None,
    sin: Input = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    do_rotary: Flag = 0,
    rotary_interleaved: Flag = 0,
    local_window_size: int = -1,
    smooth_softmax: Literal[-1, 0] = 0,
) -> Any:
    """Each row of the batch has a past of its own length, and the new tokens follow that. A prompt has none.

    A local window counts the token itself.
    """
    to_integers("num_heads and kv_num_heads", (num_heads, kv_num_heads), least=1)
    if local_window_size < 1 and local_window_size != -1:
        raise ModelError(f"local_window_size is {local_window_size}, and must be positive, or -1 for no window")
    q, k, v = _projections(b, given(query), key, value, num_heads, kv_num_heads)
    batch, _, length, depth = shape_of(q)
    last = b.reshape(b.convert(given(last_positions), "int64"), shape=(batch, 1))
    total = b.number(given(total_length), "the total length")
    starts = b.where(b.equal(b.constant(total, "int64"), length), 0, b.sub(b.add(last, 1), length))
    positions = b.add(starts, b.positions(length))
    if do_rotary:
        q, k = (_rotated(b, x, positions, given(cos), given(sin), rotary_interleaved) for x in (q, k))
    # A prompt's padding enters the cache and has a weight of zero, which hides any value but NaN and infinity.
    is_padding = b.reshape(b.less(last, positions), shape=(batch, 1, length, 1))
    v = b.where(b.logical_and(is_padding, b.logical_or(b.is_nan(v), b.is_inf(v))), b.constant(0, v.dtype), v)
    k, v = _extended(b, past_keys, k, starts, total), _extended(b, past_values, v, starts, total)

    room, shared = shape_of(k)[2], num_heads // kv_num_heads
    keys, values = (b.reshape(x, shape=(batch, kv_num_heads, 1, room, depth)) for x in (k, v))
    q = b.reshape(q, shape=(batch, kv_num_heads, shared, length, depth))
    q, keys, values = (widened(b, x) for x in (q, keys, values))
    scores = b.mul(b.matmul(q, b.transpose_matrices(keys)), scale or 1 / math.sqrt(max(depth, 1)))
    if softcap:
        scores = b.mul(b.tanh(b.div(scores, softcap)), softcap)
    ages = b.sub(b.reshape(b.minimum(positions, last), shape=(batch, 1, 1, length, 1)), b.positions(room))
    seen = b.less_equal(0, ages)
    if local_window_size > 0:
        seen = b.logical_and(seen, b.less(ages, local_window_size))
    # A weight of zero would not hide a NaN in a later token, or in one that has left the window.
    scores, band = b.where(seen, scores, -math.inf), (None, total - length)
    # Rows whose pasts differ in length have no one band.
    has_one_band = past_keys is None or any(type(size) is int and size == 1 for size in (batch, length))
    if local_window_size > 0 or not has_one_band:
        mixed = b.masked_matmul(b.softmax(scores), values, seen)
    else:
        mixed = b.banded_matmul(b.banded_softmax(scores, band=band), values, band=band)
    return _tokens(b, b.reshape(b.convert(mixed, k.dtype), shape=(batch, num_heads, length, depth))), k, v


def _projections(b: FoldingBuilder, query: Value, key: Input, value: Input, heads: int, groups: int) -> list[Value]:
    """Without keys and values of their own, those follow the queries in one tensor."""
    if heads % groups:
        raise ModelError(f"{heads} heads cannot share {groups} keys and values")
    if key or value:
        found = [_heads(b, query, heads), _heads(b, given(key), groups), _heads(b, given(value), groups)]
        for x in found[1:]:
            check_same((x.shape[0], *x.shape[2:]), (query.shape[0], *found[0].shape[2:]), "the heads differ in shape")
        return found
    return b.split(_heads(b, query, heads + 2 * groups), 1, (heads, groups, groups))


def _heads(b: FoldingBuilder, x: Value, count: int) -> Any:
    """From [batch, tokens, features] to [batch, heads, tokens, depth]."""
    if x.type.rank != 3 or count < 1 or shape_of(x)[2] % count:
        raise ModelError(f"{x.type} is not a batch of tokens with {count} heads")
    return b.transpose(b.reshape(x, shape=(*x.shape[:2], count, shape_of(x)[2] // count)), perm=(0, 2, 1, 3))


def _tokens(b: FoldingBuilder, heads: Value) -> Any:
    batch, count, length, depth = shape_of(heads)
    return b.reshape(b.transpose(heads, perm=(0, 2, 1, 3)), shape=(batch, length, count * depth))


def _rotated(b: FoldingBuilder, heads: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Any:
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


def _extended(b: FoldingBuilder, past: Input, new: Value, starts: Value, total: int) -> Any:
    """Each row's past up to its start, then the new tokens, and then zeros."""
    batch, heads, length, depth = shape_of(new)
    both = new if past is None else b.concat(past, new, axis=2)
    old = shape_of(both)[2] - length
    grows = assume(total == old + length)
    room = old + length if grows else most(total, old)
    # A start that lies outside the past is an index that is out of range.
    limit = old + 1 if grows else least(old, total - length) + 1
    starts = b.gather(b.positions(limit), never_negative(b, starts, limit))
    if grows and past is not None:
        return _grown(b, past, new, starts)
    at = b.positions(room)
    sources = b.where(b.less(at, starts), at, b.add(b.sub(at, starts), old))
    sources = b.reshape(b.minimum(sources, old + length), shape=(batch, 1, room, 1))
    padded = b.pad(both, pads=((0, 0), (0, 0), (0, 1), (0, 0)))
    return b.gather_elements(padded, b.broadcast_to(sources, shape=(batch, heads, room, depth)), axis=2)


def _grown(b: FoldingBuilder, past: Value, new: Value, starts: Value) -> Any:
    """In the form that state is updated in place by."""
    batch, heads, length, _ = shape = shape_of(new)
    parts = (
        b.reshape(b.positions(batch), shape=(batch, 1, 1, 1)),
        b.reshape(b.positions(heads), shape=(1, heads, 1, 1)),
        b.reshape(b.add(starts, b.positions(length)), shape=(batch, 1, length, 1)),
    )
    places = b.concat(*[b.broadcast_to(each, shape=(batch, heads, length, 1)) for each in parts], axis=3)
    longer = b.concat(past, b.broadcast_to(zero := b.constant(0, new.dtype), shape=shape), axis=2)
    ends = b.reshape(b.add(starts, length), shape=(batch, 1, 1, 1))
    return b.scatter_nd(b.where(b.less(b.positions(shape_of(longer)[2], 1), ends), longer, zero), places, new)
