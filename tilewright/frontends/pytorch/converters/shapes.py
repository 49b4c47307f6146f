"""Views and copies: the same elements in another shape, order or dtype."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, check_table, shape_of, size_of
from tilewright.frontends.pytorch.converters.operands import Integers, aten, axis_of
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes.bits import reinterpreted
from tilewright.frontends.recipes.indexing import flipped
from tilewright.frontends.recipes.repeating import repeated, tiled
from tilewright.frontends.symbolic.integers import assume, is_symbolic, least, most
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axis
from tilewright.relay_like.ops.stages import replaced
from tilewright.te.index import as_index


@converter(*aten("alias", "alias_copy", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy"))
@converter(*aten("resolve_conj", "resolve_neg", "positive"))
def identity(b: FoldingBuilder, x: Value) -> Any:
    return x


@converter(*aten("_to_copy", "to.dtype|dtype_layout|device|other", "type_as"))
def cast(b: FoldingBuilder, x: Value, dtype_or_example: Any, *, copy: bool = False, result_dtype: str) -> Any:
    return b.convert(x, result_dtype)


@converter(*aten("view.dtype", "view_copy.dtype"))
def view_as_dtype(b: FoldingBuilder, x: Value, dtype: str) -> Any:
    """The last axis grows or shrinks as the elements get narrower or wider."""
    old, new = dtypes.BITS[x.dtype], dtypes.BITS[dtype]
    if old == new:
        return reinterpreted(b, x, dtype)
    *outer, last = shape_of(x)
    if old > new:
        return b.reshaped(reinterpreted(b, x, dtype), (*outer, last * (old // new)))
    return reinterpreted(b, b.reshaped(x, (*outer, last // (new // old), new // old)), dtype)


def _completed(shape: Integers, count: int) -> list[int]:
    """With a number in place of -1."""
    known = math.prod(size for size in shape if as_index(size) != -1)
    return [count // (known if assume(known > 0) else 1) if as_index(size) == -1 else size for size in shape]


@converter(*aten("view", "view_copy", "reshape", "_unsafe_view"))
def reshape(b: FoldingBuilder, x: Value, shape: Integers) -> Any:
    return b.reshaped(x, _completed(shape, size_of(x)))


@converter(*aten("flatten.using_ints"))
def flatten(b: FoldingBuilder, x: Value, first: int, last: int) -> Any:
    shape, start, stop = shape_of(x), axis_of(x, first), axis_of(x, last) + 1
    return b.reshaped(x, (*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


@converter(*aten("unflatten.int"))
def unflatten(b: FoldingBuilder, x: Value, dim: int, sizes: Integers) -> Any:
    axis = axis_of(x, dim)
    return b.reshaped(x, replaced(x.shape, axis, *_completed(sizes, shape_of(x)[axis])))


@converter(*aten("squeeze.default|dim|dims", "squeeze_copy.default|dim|dims"))
def squeeze(b: FoldingBuilder, x: Value, dims: Integers | int | None = None) -> Any:
    named = range(x.type.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = {axis_of(x, dim) for dim in named}
    # PyTorch exports a dynamic size as one that stays.
    return b.reshaped(x, [size for axis, size in enumerate(shape_of(x)) if axis not in axes or assume(size != 1)])


@converter(*aten("transpose.int", "transpose_copy.int", "swapaxes", "t", "t_copy"))
def transpose(b: FoldingBuilder, x: Value, first: int = 0, second: int = -1) -> Any:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return b.transposed(x, [swap.get(axis, axis) for axis in range(x.type.rank)])


@converter(*aten("expand", "expand_copy", "broadcast_to"))
def expand(b: FoldingBuilder, x: Value, shape: Integers, implicit: bool = False) -> Any:
    own = (1,) * (len(shape) - x.type.rank) + shape_of(x)
    return b.expanded(x, [old if as_index(new) == -1 else new for old, new in zip(own, shape)])


@converter(*aten("repeat_interleave.self_int"))
def repeat_each(b: FoldingBuilder, x: Value, count: int, dim: int | None, output_size: int | None) -> Any:
    rows = b.reshaped(x, (size_of(x),)) if dim is None or not x.shape else x
    return repeated(b, rows, axis_of(rows, dim or 0), count)


@converter(*aten("flip"))
def flip(b: FoldingBuilder, x: Value, dims: Integers) -> Any:
    return flipped(b, x, {axis_of(x, dim) for dim in dims}) if x.shape and size_of(x) else x


def with_last(x: Value, *dims: int) -> list[int]:
    """The order of axes that ends in these."""
    last = [axis_of(x, dim) for dim in dims]
    return [axis for axis in range(x.type.rank) if axis not in last] + last


@converter(*aten("diagonal", "diagonal_copy"))
def diagonal(b: FoldingBuilder, x: Value, offset: int, first: int, second: int) -> Any:
    x = b.transposed(x, with_last(x, first, second))
    *outer, rows, columns = shape_of(x)
    row, column = max(-offset, 0), max(offset, 0)
    length = most(least(rows - row, columns - column), 0)
    flat, start, step = b.reshape(x, shape=(*outer, rows * columns)), row * columns + column, columns + 1
    if is_symbolic((rows, columns)):  # The step of a slice is a number.
        return b.gather(flat, b.add(b.mul(b.positions(length), step), start), axis=len(outer))
    return b.slice_along(flat, len(outer), start * bool(length), length, step)


@converter(*aten("unfold", "unfold_copy"))
def unfold(b: FoldingBuilder, x: Value, dim: int, size: int, step: int) -> Any:
    if not x.shape:
        return b.broadcast_to(x, shape=(size,))
    return b.windows(x, axis=axis_of(x, dim), size=size, step=step)


def _lies_otherwise(given: Mapping[str, Any]) -> str | None:
    example = given["self"].meta["val"]
    is_plain = example.is_contiguous() and isinstance(example.storage_offset(), int) and example.storage_offset() == 0
    return None if is_plain else "strides can be given only for a contiguous tensor that starts its storage"


@converter(*aten("as_strided", "as_strided_copy"), unless=_lies_otherwise)
def as_strided(b: FoldingBuilder, x: Value, shape: Integers, strides: Integers, offset: int | None) -> Any:
    check_table(math.prod(shape))
    positions = np.asarray(offset or 0, np.int64)
    for size, stride in zip(shape, strides):
        positions = positions[..., None] + np.arange(size) * stride
    if positions.min(initial=0) < 0 or positions.max(initial=-1) >= size_of(x):
        raise ModelError(f"the strides {list(strides)} reach outside {x.type}")
    return b.gather(b.reshaped(x, (size_of(x),)), b.constant(positions))


converter(*aten("unsqueeze", "unsqueeze_copy"))(lambda b, x, dim: b.unsqueeze(x, to_axis(dim, x.type.rank + 1)))
converter(*aten("copy"))(lambda b, x, source: b.expanded(b.convert(source, x.dtype), x.shape))
converter(*aten("view_as", "reshape_as"))(lambda b, x, other: b.reshaped(x, other.shape))
converter(*aten("expand_as"))(lambda b, x, other: b.expanded(x, other.shape))
converter(*aten("permute", "permute_copy"))(lambda b, x, dims: b.transposed(x, [axis_of(x, dim) for dim in dims]))
converter(*aten("numpy_T"))(lambda b, x: b.transposed(x, list(reversed(range(x.type.rank)))))
converter(*aten("mT"))(lambda b, x: transpose(b, x, -2, -1) if x.shape else x)
converter(*aten("repeat"))(tiled)
