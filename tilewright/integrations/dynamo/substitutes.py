"""Functions that Dynamo records but torch.export never would, in terms of those that it does.

PyTorch's transformer layers take a fused path for inference, unless they are being exported.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

_PADDING_MASK = 1  # The kind of mask that has a row for each sequence. The other has a matrix for each head.


def _self_attention(
    x: Any, width: int, heads: int, weights: Any, mask: Any, kind: int | None, *, scores: bool, average: bool = True
) -> tuple[Any, Any]:
    masks = {}
    if mask is not None:
        hidden = mask != 0  # The fused path takes every mask for a boolean one.
        masks = {"key_padding_mask": hidden} if kind == _PADDING_MASK else {"attn_mask": hidden.flatten(0, 1)}
    x, (projection, bias, *output) = x.transpose(1, 0), weights
    arguments: Any = (x, x, x, width, heads, projection, bias, None, None, False, 0.0, *output)
    options: Any = {"training": False, "need_weights": scores, "average_attn_weights": average, **masks}
    result, attention = functional.multi_head_attention_forward(*arguments, **options)
    return result.transpose(1, 0), attention


def _attention(query: Any, key: Any, value: Any, width: int, heads: int, *rest: Any) -> Any:
    if query is not key or query is not value or len(rest) != 8:
        return torch._native_multi_head_attention(query, key, value, width, heads, *rest)
    *weights, mask, scores, average, kind = rest
    result, attention = _self_attention(query, width, heads, weights, mask, kind, scores=scores, average=average)
    return result.contiguous(), attention


def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    weights, (gelu, norm_first, epsilon) = rest[:4], rest[4:7]
    first_norm, second_norm, widen, narrow, (mask, kind) = (rest[at : at + 2] for at in range(7, 17, 2))

    def attend(x: Any) -> Any:
        return _self_attention(x, width, heads, weights, mask, kind, scores=False)[0]

    def feed_forward(x: Any) -> Any:
        hidden = functional.linear(x, *widen)
        return functional.linear(functional.gelu(hidden) if gelu else functional.relu(hidden), *narrow)

    for block, (scale, shift) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), scale, shift, epsilon)
    return x.contiguous()


SUBSTITUTES: Mapping[str, Callable[..., Any]] = {
    "_native_multi_head_attention": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "_get_data_attr": lambda tensor: tensor.detach(),  # What Dynamo makes of `tensor.data`.
}
