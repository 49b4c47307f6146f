"""PyTorch's forms of attention."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tilewright.frontends.converter import AttributeGroup
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.pytorch.converters.operands import aten, with_an_axis
from tilewright.frontends.pytorch.converters.training import drops_out
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes.attention import attend, for_each_head, scores_of
from tilewright.frontends.recipes.indexing import diagonal_numbers
from tilewright.relay_like import Value


@dataclass(frozen=True)
class _Options(AttributeGroup):
    attn_mask: Value | None
    dropout_p: float
    is_causal: bool
    scale: float | None


@converter(*aten("scaled_dot_product_attention"), in_float32=True, unless=drops_out)
def attention(b: FoldingBuilder, query: Value, key: Value, value: Value, *, options: _Options, enable_gqa: bool) -> Any:
    attn_mask, scale = options.attn_mask, options.scale
    if enable_gqa:
        key, value = (for_each_head(b, x, shape_of(query)[-3]) for x in (key, value))
    scores = scores_of(b, query, key, scale=scale)
    zero, never = (b.constant(x, scores.dtype) for x in (0, -math.inf))
    bias = attn_mask and with_an_axis(b, attn_mask)
    if bias is not None:
        bias = b.where(bias, zero, never) if bias.dtype == "bool" else b.convert(bias, scores.dtype)
    if options.is_causal:
        bias = b.where(b.less_equal(diagonal_numbers(b, *scores.shape[-2:]), 0), bias or zero, never)
    result = attend(b, scores if bias is None else b.add(scores, bias), value)
    if attn_mask is None:
        return result
    # A row that may see nothing gives zeros. The mask tells which those are, so that a NaN in the data stays one.
    return b.where(b.equal(b.reduce_max(bias, axes=(-1,), keepdims=True), never), zero, result)


@converter(*aten("_scaled_dot_product_flash_attention_for_cpu"), in_float32=True, unless=drops_out)
def flash_attention(b: FoldingBuilder, query: Value, key: Value, value: Value, *, options: _Options) -> Any:
    """The second result serves the backward pass."""
    return attention(b, query, key, value, options=options, enable_gqa=True), None
