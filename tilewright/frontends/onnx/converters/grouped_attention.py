"""ONNX Runtime's `GroupQueryAttention`, with its KV cache."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

from tilewright.errors import ModelError
from tilewright.frontends.converter import AttributeGroup, widened
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.onnx.converters.quantized_contrib import Input, contrib, given
from tilewright.frontends.onnx.table import Flag
from tilewright.frontends.recipes.attention import rotated, scores_of, to_heads, to_tokens
from tilewright.frontends.recipes.formulas import log_sum_exp
from tilewright.frontends.recipes.selection import never_negative
from tilewright.frontends.symbolic.integers import assume, is_exact, least, most
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_same, to_integers

_Quantization = Literal["NONE", "PER_TENSOR", "PER_CHANNEL"]


@dataclass(frozen=True)
class _Options(AttributeGroup):
    num_heads: int
    kv_num_heads: int
    scale: float = 0.0
    softcap: float = 0.0
    causal: Flag = 1
    local_window_size: int = -1  # It counts the token itself.
    sliding_window_cache: Flag = 0
    smooth_softmax: Literal[-1, 0, 1] = 0
    qk_output: Literal[0, 1, 2] = 0
    do_rotary: Flag = 0
    rotary_interleaved: Flag = 0
    qk_norm_epsilon: float = 1e-6
    q_norm_epsilon: float = 0.0
    k_norm_epsilon: float = 0.0
    k_quant_type: _Quantization = "NONE"
    v_quant_type: _Quantization = "NONE"
    kv_cache_bit_width: Literal[0, 4, 8] = 0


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
    position_ids: Input = None,
    bias: Input = None,
    sinks: Input = None,
    k_scale: Input = None,
    v_scale: Input = None,
    q_norm: Input = None,
    k_norm: Input = None,
    counts: Input = None,
    *,
    options: _Options,
) -> Any:
    """Each row of the batch has a past of its own length, and the new tokens follow that. A prompt has none.

    `counts` says how many of each row's new tokens are no padding.
    """
    heads, groups, window = options.num_heads, options.kv_num_heads, options.local_window_size
    to_integers("num_heads and kv_num_heads", (heads, groups), least=1)
    if window < 1 and (window != -1 or options.sliding_window_cache):
        raise ModelError(f"local_window_size is {window}, and must be positive, or -1 for no window")
    q, k, v = _projections(b, given(query), key, value, heads, groups)
    batch, _, length, _ = shape_of(q)
    last = b.reshape(b.convert(given(last_positions), "int64"), shape=(batch, 1))
    counts = counts and b.reshape(b.convert(counts, "int64"), shape=(batch, 1))
    total = b.number(given(total_length), "the total length")
    is_prompt = b.constant(False) if counts else b.equal(b.constant(total, "int64"), length)
    starts = b.where(is_prompt, 0, b.sub(b.add(last, 1), counts or length))
    angles = positions = b.add(starts, b.positions(length))
    if q_norm or k_norm:
        q = b.rms_norm(q, given(q_norm), epsilon=options.q_norm_epsilon or options.qk_norm_epsilon)
        k = b.rms_norm(k, given(k_norm), epsilon=options.k_norm_epsilon or options.qk_norm_epsilon)
    if position_ids:  # Those of a prompt count on from its first.
        ids = b.convert(position_ids, "int64")
        angles = b.where(is_prompt, b.add(b.slice(ids, starts=(0, 0), sizes=(1, 1)), b.positions(length)), ids)
    if options.do_rotary:
        angles = b.minimum(angles, last) if counts and not position_ids else angles
        q, k = (rotated(b, x, angles, given(cos), given(sin), options.rotary_interleaved) for x in (q, k))
    # A prompt's padding enters the cache and has a weight of zero, which hides any value but NaN and infinity.
    is_padding = b.reshape(b.less(last, positions), shape=(batch, 1, length, 1))
    v = b.where(b.logical_and(is_padding, b.logical_or(b.is_nan(v), b.is_inf(v))), b.constant(0, v.dtype), v)

    presents, readable, places = [], [], None
    for past, new, scale in ((past_keys, k, k_scale), (past_values, v, v_scale)):
        new = _encoded(b, new, scale, options.kv_cache_bit_width) if scale else new
        if options.sliding_window_cache:
            present, stored, places = _slid(b, given(past), new, starts, b.add(last, 1), window)
        else:
            present = stored = _extended(b, past, new, starts, total, may_grow=not counts)
        presents.append(present)
        readable.append(_decoded(b, stored, scale, options.kv_cache_bit_width) if scale else widened(b, stored))

    # Rows whose pasts differ in length have no one band.
    has_one_band = past_keys is None or any(type(size) is int and size == 1 for size in (batch, length))
    band = (None, total - length) if has_one_band and window < 0 and options.causal and not counts else None
    ends = b.minimum(positions, last) if options.causal else last
    mixed, shown = _attended(b, widened(b, q), readable[0], readable[1], ends, places, band, bias, sinks, options)
    return to_tokens(b, b.convert(mixed, q.dtype)), *presents, shown and b.convert(shown, q.dtype)


def _attended(
    b: FoldingBuilder,
    q: Value,
    k: Value,
    v: Value,
    ends: Value,
    places: Input,
    band: Any,
    bias: Input,
    sinks: Input,
    options: _Options,
) -> tuple[Value, Input]:
    """Each query sees the keys up to its end. `places` are the keys' positions, unless they start at 0."""
    (batch, heads, length, _), (_, groups, room, _) = shape_of(q), shape_of(k)

    def grouped(x: Value) -> Any:
        count = shape_of(x)[1]
        return b.reshape(x, shape=(x.shape[0], min(count, groups), max(count // groups, 1), *x.shape[2:]))

    places = places or b.reshape(b.positions(room), shape=(1, room))
    ages = b.sub(
        b.reshape(ends, shape=(batch, 1, 1, ends.shape[1], 1)),
        b.reshape(places, shape=(places.shape[0], 1, 1, 1, room)),
    )
    seen = b.less_equal(0, ages)
    if options.local_window_size > 0:
        seen = b.logical_and(seen, b.less(ages, options.local_window_size))
    if bias:  # It has a column for each position.
        shape = (batch, *bias.shape[1:3], room)
        columns = b.reshape(b.clamp(places, 0, shape_of(bias)[3] - 1), shape=(places.shape[0], 1, 1, room))
        bias = grouped(
            b.gather_elements(b.expanded(bias, (batch, *bias.shape[1:])), b.expanded(columns, shape), axis=3)
        )
    raw = scores_of(b, grouped(q), grouped(k), bias, scale=options.scale or None, softcap=options.softcap)
    # A weight of zero would not hide a NaN in a later token, or in one that has left the window.
    scores = b.where(seen, raw, -math.inf)
    weights = b.softmax(scores) if band is None else b.banded_softmax(scores, band=band)
    mixed = (
        b.masked_matmul(weights, grouped(v), seen) if band is None else b.banded_matmul(weights, grouped(v), band=band)
    )
    weights = b.softmax(scores)
    if sinks or options.smooth_softmax == 1:  # One more score, which has no value, takes its share.
        sink = grouped(b.reshape(widened(b, sinks), shape=(1, heads, 1, 1))) if sinks else 0.0
        kept = b.sigmoid(b.sub(log_sum_exp(b, scores, axes=(4,), keepdims=True), sink))
        mixed, weights = b.mul(mixed, kept), b.mul(weights, kept)
    shown = (None, b.where(seen, raw, 0.0), weights)[options.qk_output]
    return b.reshape(mixed, shape=q.shape), shown and b.reshape(shown, shape=(batch, heads, length, room))


def _encoded(b: FoldingBuilder, x: Value, scale: Value, bits: int) -> Any:
    """As int8, or else two to a byte, each with 8 added."""
    top = 8 if bits == 4 else 128
    steps = b.clamp(b.round(b.div(widened(b, x), _by_channel(b, scale, shape_of(x)[1]))), -top, top - 1)
    if bits != 4:
        return b.convert(steps, "int8")
    low, high = (b.slice_along(b.add(steps, 8), 3, start, shape_of(x)[3] // 2, 2) for start in (0, 1))
    return b.convert(b.add(low, b.mul(high, 16)), "uint8")


def _decoded(b: FoldingBuilder, x: Value, scale: Value, bits: int) -> Any:
    if bits == 4:
        fields = b.reshape(
            b.stack([b.bit_and(x, 15), b.shift_right(x, 4)], 4), shape=(*x.shape[:3], 2 * shape_of(x)[3])
        )
        x = b.sub(b.convert(fields, "float32"), 8)
    return b.mul(b.convert(x, "float32"), _by_channel(b, scale, shape_of(x)[1]))


def _by_channel(b: FoldingBuilder, scale: Value, groups: int) -> Any:
    count = size_of(scale)
    return b.reshape(b.convert(scale, "float32"), shape=() if count == 1 else (groups, 1, count // groups))


def _slid(b: FoldingBuilder, past: Value, new: Value, starts: Value, ends: Value, window: int) -> tuple[Value, ...]:
    """The next cache of a fixed capacity; the old one followed by the new tokens; and the positions of those."""
    (batch, _, capacity, _), length = shape_of(past), shape_of(new)[2]
    if not assume(capacity >= window):
        raise ModelError(f"the cache {past.type} cannot hold a window of {window}")

    def first_kept(count: Value) -> Any:
        """A full cache drops all that has left the window at once."""
        dropped = capacity - window + 1
        return b.mul(b.div(b.add(b.relu(b.sub(count, capacity)), dropped - 1), dropped), dropped)

    old, kept = (b.add(first_kept(count), b.positions(capacity)) for count in (starts, ends))
    places = b.concat(b.where(b.less(old, starts), old, -window), b.add(starts, b.positions(length)), axis=1)
    sources = b.where(b.less(kept, starts), b.sub(kept, first_kept(starts)), b.add(b.sub(kept, starts), capacity))
    sources = b.reshape(b.clamp(sources, 0, capacity + length - 1), shape=(batch, 1, capacity, 1))
    both = b.concat(past, new, axis=2)
    return b.gather_elements(both, b.broadcast_to(sources, shape=past.shape), axis=2), both, places


def _projections(b: FoldingBuilder, query: Value, key: Input, value: Input, heads: int, groups: int) -> list[Value]:
    """Without keys and values of their own, those follow the queries in one tensor."""
    if heads % groups:
        raise ModelError(f"{heads} heads cannot share {groups} keys and values")
    if key or value:
        found = [to_heads(b, query, heads), to_heads(b, given(key), groups), to_heads(b, given(value), groups)]
        for x in found[1:]:
            check_same((x.shape[0], *x.shape[2:]), (query.shape[0], *found[0].shape[2:]), "the heads differ in shape")
        return found
    return b.split(to_heads(b, query, heads + 2 * groups), 1, (heads, groups, groups))


def _extended(b: FoldingBuilder, past: Input, new: Value, starts: Value, total: int, *, may_grow: bool) -> Any:
    """Each row's past up to its start, then the new tokens, and then zeros."""
    batch, heads, length, depth = shape_of(new)
    both = new if past is None else b.concat(past, new, axis=2)
    old = shape_of(both)[2] - length
    # A cache may have room to spare instead, which is the general case and the slower.
    fills = total == old + length
    grows = fills is True or (may_grow and not is_exact(total - old - length) and b.suppose(fills))
    room = old + length if grows else most(total, old)
    # A start that lies outside the past is an index that is out of range.
    limit = old + 1 if grows else least(old, room - length) + 1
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
