"""Pooling over windows of a given size, and over as many as give a wanted size. The batch axis may be missing."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.pytorch.converters.operands import Integers, aten, per_axis
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes.formulas import position_of
from tilewright.frontends.recipes.repeating import clamped_gather
from tilewright.frontends.symbolic.integers import assume, is_symbolic
from tilewright.relay_like import Value
from tilewright.te.index import as_index


def _pool(
    op: str, rank: int, b: FoldingBuilder, x: Value, kernel: Integers, stride: Integers, padding: Integers, **attrs: Any
) -> Any:
    images = x if x.type.rank == rank + 2 else b.unsqueeze(x, 0)
    strides, pads = per_axis(stride or kernel, rank), [(n, n) for n in per_axis(padding, rank)]
    result = b.call(op, images, kernel=per_axis(kernel, rank), strides=strides, pads=pads, **attrs)
    return b.reshaped(result, result.shape[-x.type.rank :])


def _max_pool(
    rank: int, with_indices: bool, b: FoldingBuilder, x: Value, *window: Integers, dilation: Integers, ceil_mode: bool
) -> Any:
    pool = partial(_pool, dilations=per_axis(dilation, rank), ceil_mode=ceil_mode)
    peaks = pool("max_pool", rank, b, x, *window)
    return (peaks, pool("max_pool_indices", rank, b, x, *window)) if with_indices else peaks


def _average_pool(rank: int, b: FoldingBuilder, x: Value, *operands: Any, divisor_override: int | None = None) -> Any:
    (kernel, stride, padding, ceil_mode, count_include_pad), divisor = operands, divisor_override
    window, counts_pads = (kernel, stride, padding), count_include_pad or divisor is not None
    result = _pool("average_pool", rank, b, x, *window, ceil_mode=ceil_mode, count_include_pad=counts_pads)
    if divisor is None:
        return result
    counts = np.ones(())
    sizes = zip(shape_of(x)[-rank:], shape_of(result)[-rank:])
    for (old, new), taps, step, margin in zip(sizes, *[per_axis(n, rank) for n in (kernel, stride or kernel, padding)]):
        counts = counts[..., None] * np.minimum(taps, old + 2 * margin - step * np.arange(new))
    return b.mul(result, b.constant(counts / divisor, x.dtype))


def _adaptive_windows(old: int, new: int) -> tuple[Array, Array]:
    """A row of positions for each window, in which a short one repeats its last, and which of those count."""
    if new and not old:
        raise ModelError("an empty axis cannot be pooled")
    starts, stops = np.arange(new) * old // max(new, 1), -(-np.arange(1, new + 1) * old // max(new, 1))
    positions = starts[:, None] + np.arange((stops - starts).max(initial=1))
    return np.minimum(positions, stops[:, None] - 1), positions < stops[:, None]


def _adaptive_average_pool(rank: int, b: FoldingBuilder, x: Value, size: Integers) -> Any:
    olds, news = shape_of(x)[-rank:], per_axis(size, rank)
    axes = range(x.type.rank - rank, x.type.rank)
    if all(as_index(new) == 1 for new in news):
        return b.reduce_mean(x, axes=tuple(axes), keepdims=True)
    if is_symbolic((olds, news)):
        return reduce(partial(_open_average, b), zip(axes, news), x)
    if all(new and old and old % new == 0 for old, new in zip(olds, news)):
        kernel = [old // new for old, new in zip(olds, news)]
        return x if olds == news else _pool("average_pool", rank, b, x, kernel, kernel, [0])
    for axis, old, new in zip(axes, olds, news):
        positions, counts = _adaptive_windows(old, new)
        trailing = (1,) * (x.type.rank - 1 - axis)
        windows = b.gather(x, b.constant(positions, "uint32"), axis=axis)
        total = b.reduce_sum(
            b.where(b.constant(counts.reshape(counts.shape + trailing)), windows, 0.0), axes=(axis + 1,)
        )
        x = b.div(total, b.constant(counts.sum(axis=1).reshape(new, *trailing), x.dtype))
    return x


def _open_average(b: FoldingBuilder, x: Value, change: tuple[int, int]) -> Any:
    """Along one axis, to a new size. Every window gets room for the longest, and counts only its own elements."""
    axis, new = change
    old, trailing = shape_of(x)[axis], x.type.rank - 1 - axis
    if not (assume(old > 0) and assume(new > 0)):
        raise ModelError("an empty axis cannot be pooled")
    shares = b.mul(b.positions(new, trailing + 1), old)
    starts, stops = b.div(shares, new), b.div(b.add(shares, old + new - 1), new)
    positions = b.add(starts, b.positions(old // new + 2, trailing))
    windows = clamped_gather(b, x, axis, b.reshape(positions, shape=positions.shape[:2]))
    total = b.reduce_sum(b.where(b.less(positions, stops), windows, 0.0), axes=(axis + 1,))
    return b.div(total, b.reshape(b.convert(b.sub(stops, starts), x.dtype), shape=(new, *[1] * trailing)))


def _adaptive_max_pool(rank: int, b: FoldingBuilder, x: Value, size: Integers) -> Any:
    outer, olds, news = shape_of(x)[:-rank], shape_of(x)[-rank:], per_axis(size, rank)
    if is_symbolic(olds) and all(new == 1 for new in news):
        rows, axis = b.reshaped(x, (*outer, math.prod(olds))), len(outer)
        found = b.reduce_max(rows, axes=(axis,)), position_of(b, "reduce_max", rows, axis=axis, keepdims=False)
        return [b.reshaped(each, (*outer, *news)) for each in found]
    flat = np.zeros((), np.int64)
    for old, new in zip(olds, news):
        flat = flat[..., None, None] * old + _adaptive_windows(old, new)[0]
    order = [*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)]
    positions = b.constant(flat.transpose(order).reshape(math.prod(news), math.prod(flat.shape[1::2])))
    windows = b.gather(b.reshaped(x, (*outer, math.prod(olds))), positions, axis=len(outer))
    winners = position_of(b, "reduce_max", windows, axis=len(outer) + 1, keepdims=True)
    indices = b.gather_elements(b.broadcast_to(positions, shape=windows.shape), winners, axis=len(outer) + 1)
    return [b.reshaped(each, (*outer, *news)) for each in (b.reduce_max(windows, axes=(-1,)), indices)]


for _rank in (1, 2, 3):
    converter(*aten(f"max_pool{_rank}d"))(partial(_max_pool, _rank, False))
    converter(*aten(f"max_pool{_rank}d_with_indices"))(partial(_max_pool, _rank, True))
    converter(*aten(f"avg_pool{_rank}d"), in_float32=True)(partial(_average_pool, _rank))
    converter(*aten(f"adaptive_avg_pool{_rank}d"), in_float32=True)(partial(_adaptive_average_pool, _rank))
    converter(*aten(f"adaptive_max_pool{_rank}d"))(partial(_adaptive_max_pool, _rank))
for _rank in (2, 3):
    converter(*aten(f"_adaptive_avg_pool{_rank}d"), in_float32=True)(partial(_adaptive_average_pool, _rank))
