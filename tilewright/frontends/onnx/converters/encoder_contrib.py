"""The attention operators that ONNX Runtime's optimiser for transformers writes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.converter import AttributeGroup, widened
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.converters.quantized_contrib import Input, contrib, given, scaled_product
from tilewright.frontends.onnx.table import Flag, Integers
from tilewright.frontends.recipes.attention import attend, scores_of, to_heads, to_tokens
from tilewright.frontends.recipes.indexing import diagonal_numbers
from tilewright.frontends.symbolic.integers import as_size, likely
from tilewright.relay_like import Value


@dataclass(frozen=True)
class _Options(AttributeGroup):
    num_heads: int
    unidirectional: Flag = 0
    scale: float = 0.0
    mask_filter_value: float = -10000.0
    # ONNX Runtime has these only on a GPU.
    do_rotary: Literal[0] = 0
    past_present_share_buffer: Literal[0] = 0


@contrib("Attention")
def attention(
    b: FoldingBuilder,
    x: Input,
    weights: Input,
    bias: Input = None,
    mask: Input = None,
    past: Input = None,
    attention_bias: Input = None,
    *,
    options: _Options,
    qkv_hidden_sizes: Integers = (),
    rotary_embedding_dim: int = 0,
) -> Any:
    projected = b.matmul(given(x), given(weights))
    return _from_one(b, projected, bias, qkv_hidden_sizes, past, mask, attention_bias, options)


@contrib("QAttention")
def quantized_attention(
    b: FoldingBuilder,
    x: Input,
    weights: Input,
    bias: Input,
    x_scale: Input,
    weight_scale: Input,
    mask: Input = None,
    x_zero: Input = None,
    weight_zero: Input = None,
    past: Input = None,
    *,
    options: _Options,
) -> Any:
    projected = scaled_product(b, x, weights, x_scale, weight_scale, x_zero, weight_zero)
    return _from_one(b, b.convert(projected, given(bias).dtype), bias, (), past, mask, None, options)


def _from_one(
    b: FoldingBuilder,
    x: Value,
    bias: Input,
    widths: Integers,
    past: Input,
    mask: Input,
    added: Input,
    options: _Options,
) -> Any:
    """Queries, keys and values lie side by side in `x`, and past keys and values one behind the other."""
    widths = widths or (shape_of(x)[-1] // 3,) * 3
    if x.type.rank != 3 or len(widths) != 3 or sum(widths) != x.shape[2] or (past and past.shape[:1] != (2,)):
        raise ModelError(
            f"{x.type} does not hold queries, keys and values of {list(widths)} features, or the past both"
        )
    heads = [to_heads(b, part, options.num_heads) for part in b.split(b.add(x, bias) if bias else x, 2, widths)]
    earlier = [past and b.take(past, b.constant(n)) for n in range(2)]
    result, k, v, _ = _attended(b, heads, earlier, mask, added, options)
    return result, b.stack([k, v]) if widths[1] == widths[2] else None


@contrib("MultiHeadAttention")
def multi_head_attention(
    b: FoldingBuilder,
    query: Input,
    key: Input = None,
    value: Input = None,
    bias: Input = None,
    mask: Input = None,
    attention_bias: Input = None,
    past_key: Input = None,
    past_value: Input = None,
    *,
    options: _Options,
) -> Any:
    """An operand of rank 5 packs several. Keys and values of rank 4 are heads already, and have their bias."""
    operands, start, heads = [], 0, []
    for x in filter(None, (query, key, value)):
        parts = [b.take(x, b.constant(n), 3) for n in range(shape_of(x)[3])] if x.type.rank == 5 else []
        operands += [b.reshape(part, shape=(*x.shape[:2], math.prod(shape_of(part)[2:]))) for part in parts] or [x]
    if len(operands) != 3 or bool(past_key) != bool(past_value):
        raise ModelError("it needs queries, keys and values, and past keys and values together")
    for x in operands:
        if x.type.rank == 3 and bias:
            x, start = b.add(x, b.slice_along(bias, 0, start, shape_of(x)[2])), start + shape_of(x)[2]
        heads.append(x if x.type.rank == 4 else to_heads(b, x, options.num_heads))
    return _attended(b, heads, (past_key, past_value), mask, attention_bias, options)


def _attended(
    b: FoldingBuilder, heads: Sequence[Value], past: Sequence[Input], mask: Input, added: Input, options: _Options
) -> tuple[Value, Value, Value, Value]:
    """The result, all keys and values, and the scores."""
    q, (k, v) = heads[0], (b.concat(old, new, axis=2) if old else new for old, new in zip(past, heads[1:]))
    (batch, _, length, _), total = shape_of(q), shape_of(k)[2]
    wide = [widened(b, x) for x in (q, k, v)]
    zero, low, never = (b.constant(x, wide[0].dtype) for x in (0, options.mask_filter_value, -math.inf))
    bias = mask and b.where(_seen(b, mask, batch, length, total), zero, low)
    if options.unidirectional:
        bias = b.where(
            b.less_equal(diagonal_numbers(b, length, total), total - shape_of(heads[1])[2]), bias or zero, never
        )
    scores = scores_of(b, wide[0], wide[1], added, bias, scale=options.scale or None)
    return to_tokens(b, b.convert(attend(b, scores, wide[2]), q.dtype)), k, v, b.convert(scores, q.dtype)


def _seen(b: FoldingBuilder, mask: Value, batch: int, length: int, total: int) -> Any:
    """A mask of rank 1 has the end of each row's keys, and then perhaps the starts."""
    match mask.type.rank:
        case 1:
            keys, bounds = b.positions(total), b.reshape(b.convert(mask, "int64"), shape=(mask.shape[0], 1, 1, 1))
            seen = b.less(keys, b.slice_along(bounds, 0, 0, batch))
            has_starts = likely(as_size(mask.shape[0]) == 2 * batch)
            return (
                b.logical_and(seen, b.less_equal(b.slice_along(bounds, 0, batch, batch), keys)) if has_starts else seen
            )
        case 2:
            return b.less(0, b.unsqueeze(b.unsqueeze(mask, 1), 1))
        case 3:
            return b.less(0, b.unsqueeze(mask, 1))
    raise UnsupportedError(f"its mask is {mask.type}, and must have 1, 2 or 3 dimensions")
