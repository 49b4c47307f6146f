"""Cutting tensors apart, joining them, and padding them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.pytorch.converters.operands import Integers, as_dtype, aten, axis_of
from tilewright.frontends.pytorch.converters.shapes import with_last
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes.slicing import clamped_run
from tilewright.frontends.symbolic.integers import assume, from_the_front, is_symbolic, least, likely, most
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axis
from tilewright.relay_like.ops.stages import replaced
from tilewright.te.index import as_index

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@converter(*aten("slice.Tensor", "slice_copy.Tensor"))
def slice_(b: FoldingBuilder, x: Value, dim: int, start: int | None, end: int | None, step: int = 1) -> Any:
    axis = axis_of(x, dim)
    first, count, step = _run(shape_of(x)[axis], start, end, step)
    return x if as_index(count) == x.shape[axis] else b.slice_along(x, axis, first, count, step)


def _run(size: int, start: int | None, end: int | None, step: int) -> tuple[int, int, int]:
    if step < 1:
        raise ModelError(f"the step is {step}, and must be positive")
    return clamped_run(size, 0 if start is None else start, size if end is None else end, step)


@converter(*aten("narrow", "narrow_copy"))
def narrow(b: FoldingBuilder, x: Value, dim: int, start: int, length: int) -> Any:
    start = from_the_front(start, shape_of(x)[dim])
    return slice_(b, x, dim, start, start + length)


@converter(*aten("select.int", "select_copy.int"))
def select(b: FoldingBuilder, x: Value, dim: int, index: int) -> Any:
    return b.take(x, b.constant(index, "int64"), axis_of(x, dim))


@converter(*aten("unbind.int", "unbind_copy.int"))
def unbind(b: FoldingBuilder, x: Value, dim: int) -> Any:
    return [select(b, x, dim, index) for index in range(shape_of(x)[dim])]


@converter(*aten("split.Tensor|sizes", "split_with_sizes", "split_with_sizes_copy", "unsafe_split.Tensor"))
def split(b: FoldingBuilder, x: Value, sizes: Integers | int, dim: int) -> Any:
    length = shape_of(x)[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, length - start) for start in range(0, max(length, 1), max(sizes, 1))]
    if not (assume(sum(sizes) == length) and all(assume(size >= 0) for size in sizes)):
        raise ModelError(f"{length} elements cannot be split into {list(sizes)}")
    return [slice_(b, x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes))]


@converter(*aten("chunk", "unsafe_chunk"))
def chunk(b: FoldingBuilder, x: Value, count: int, dim: int) -> Any:
    each = -(-(length := shape_of(x)[dim]) // count)
    if is_symbolic(length) and likely((rest := length - each * (count - 1)) > 0):
        return split(b, x, [each] * (count - 1) + [rest], dim)
    return split(b, x, each or [0] * count, dim)


@converter(*aten("cat", "concat", "concatenate"))
def concatenate(b: FoldingBuilder, parts: Sequence[Value], dim: int, *, result_dtype: str) -> Any:
    """An empty vector may stand among tensors of any shape."""
    kept = [b.convert(x, result_dtype) for x in [x for x in parts if x.shape != (0,)] or parts[:1]]
    return kept[0] if len(kept) == 1 else b.concat(*kept, axis=axis_of(kept[0], dim))


@converter(*aten("stack"))
def stack(b: FoldingBuilder, parts: Sequence[Value], dim: int, *, result_dtype: str) -> Any:
    rows = [b.unsqueeze(x, to_axis(dim, x.type.rank + 1)) for x in parts]
    return concatenate(b, rows, dim, result_dtype=result_dtype)


@converter(*aten("slice_scatter"))
def slice_scatter(
    b: FoldingBuilder, x: Value, new: Value, dim: int, start: int | None, end: int | None, step: int
) -> Any:
    axis = axis_of(x, dim)
    first, count, stride = _run(length := shape_of(x)[axis], start, end, step)
    if as_index(count) == x.shape[axis]:
        return b.expanded(b.convert(new, x.dtype), x.shape)
    if not all(isinstance(size, int) for size in (first, count, length)):
        # As a scatter, a write to a cache can be done in place.
        rows = b.add(b.mul(b.positions(count, trailing_axes=1), stride), first)
        return b.scatter_nd(x, rows, b.expanded(b.convert(new, x.dtype), replaced(x.shape, axis, count)), axis=axis)
    written = range(length)[start:end:step]
    if not written:
        return x
    new = b.expanded(b.convert(new, x.dtype), replaced(x.shape, axis, len(written)))
    if step == 1 or len(written) == 1:
        parts = [slice_(b, x, axis, 0, written[0]), new, slice_(b, x, axis, written[-1] + 1, length)]
        return concatenate(b, [each for each in parts if each.shape[axis]], axis, result_dtype=x.dtype)
    rows = np.full(length, -1)
    rows[start:end:step] = np.arange(len(written))
    is_new = b.constant((rows >= 0).reshape(length, *[1] * (x.type.rank - 1 - axis)))
    return b.where(is_new, b.gather(new, b.constant(rows.clip(0), "uint32"), axis=axis), x)


@converter(*aten("select_scatter"))
def select_scatter(b: FoldingBuilder, x: Value, new: Value, dim: int, index: int) -> Any:
    axis = axis_of(x, dim)
    length = shape_of(x)[axis]
    at = from_the_front(index, length)
    if not (assume(at >= 0) and assume(at < length)):
        raise ModelError(f"the index {index} is out of range for axis {axis} of {x.type}")
    row = b.reshaped(b.expanded(new, replaced(x.shape, axis)), replaced(x.shape, axis, 1))
    return slice_scatter(b, x, row, axis, at, at + 1, 1)


@converter(*aten("diagonal_scatter"))
def diagonal_scatter(b: FoldingBuilder, x: Value, new: Value, offset: int, first: int, second: int) -> Any:
    order = with_last(x, first, second)
    matrices = b.transposed(x, order)
    *outer, rows, columns = shape_of(matrices)
    start, step = max(-offset, 0) * columns + max(offset, 0), columns + 1
    flat = b.reshape(matrices, shape=(*outer, rows * columns))
    if is_symbolic((rows, columns)):  # The step of a slice is a number.
        places = b.add(b.mul(b.positions(shape_of(new)[-1], trailing_axes=1), step), start)
        flat = b.scatter_nd(flat, places, b.convert(new, x.dtype), axis=len(outer))
    else:
        flat = slice_scatter(b, flat, new, -1, start, start + step * shape_of(new)[-1], step)
    return b.reordered(b.reshape(flat, shape=matrices.shape), order)


@converter(*aten("pad"))
def pad(b: FoldingBuilder, x: Value, amounts: Integers, mode: str, value: float | None = None) -> Any:
    """The amounts are pairs, from the last axis forwards. A negative one crops."""
    if mode not in _PAD_MODES:
        raise ModelError(f"the mode {mode!r} is not one of {', '.join(_PAD_MODES)}")
    pairs = [(0, 0)] * (x.type.rank - len(amounts) // 2) + list(zip(amounts[::2], amounts[1::2]))[::-1]

    def crop(x: Value) -> Value:
        for axis, (before, after) in enumerate(pairs):
            x = slice_(b, x, axis, most(-before, 0), shape_of(x)[axis] + least(after, 0))
        return x

    def extend(x: Value) -> Any:
        margins = [(most(before, 0), most(after, 0)) for before, after in pairs]
        fill = b.number(as_dtype(b, value or 0, x.dtype), "the value")
        grows = is_symbolic(amounts) or max(amounts, default=0) > 0
        return b.pad(x, pads=margins, mode=_PAD_MODES[mode], value=fill) if grows else x

    # Only the circular mode repeats what a crop leaves, and not what was there before.
    return extend(crop(x)) if mode == "circular" else crop(extend(x))


converter(*aten("constant_pad_nd"))(lambda b, x, amounts, value: pad(b, x, amounts, "constant", value))
for _rank in (1, 2, 3):
    converter(*aten(f"reflection_pad{_rank}d"))(lambda b, x, amounts: pad(b, x, amounts, "reflect"))
    converter(*aten(f"replication_pad{_rank}d"))(lambda b, x, amounts: pad(b, x, amounts, "replicate"))
