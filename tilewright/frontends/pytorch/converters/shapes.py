"""Views and copies: the same elements in another shape, order or dtype."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import LARGEST, FoldingBuilder, shape_of, size_of
from tilewright.frontends.pytorch.converters.operands import Integers, aten, axis_of, permuted, reshaped, stretched
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes.repeating import repeated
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


def _changes_width(given: Mapping[str, Any]) -> str | None:
    is_same = given["self"].meta["val"].dtype.itemsize == given["dtype"].itemsize
    return None if is_same else "a tensor can be viewed only as a dtype of the same width"


@converter(*aten("view.dtype", "view_copy.dtype"), unless=_changes_width)
def reinterpret(b: FoldingBuilder, x: Value, dtype: str) -> Any:
    return b.bit_cast(x, dtype=dtype)


@converter(*aten("copy"))
def copy(b: FoldingBuilder, x: Value, source: Value) -> Any:
    return stretched(b, b.convert(source, x.dtype), x.shape)


def _completed(shape: Integers, count: int) -> list[int]:
    """With a number in place of -1."""
    known = math.prod(size for size in shape if as_index(size) != -1)
    return [count // (known if assume(known > 0) else 1) if as_index(size) == -1 else size for size in shape]


@converter(*aten("view", "view_copy", "reshape", "_unsafe_view"))
def reshape(b: FoldingBuilder, x: Value, shape: Integers) -> Any:
    return reshaped(b, x, _completed(shape, size_of(x)))


@converter(*aten("view_as", "reshape_as"))
def reshape_as(b: FoldingBuilder, x: Value, other: Value) -> Any:
    return reshaped(b, x, other.shape)


@converter(*aten("flatten.using_ints"))
def flatten(b: FoldingBuilder, x: Value, first: int, last: int) -> Any:
    shape, start, stop = shape_of(x), axis_of(x, first), axis_of(x, last) + 1
    return reshaped(b, x, (*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


@converter(*aten("unflatten.int"))
def unflatten(b: FoldingBuilder, x: Value, dim: int, sizes: Integers) -> Any:
    axis = axis_of(x, dim)
    return reshaped(b, x, replaced(x.shape, axis, *_completed(sizes, shape_of(x)[axis])))


@converter(*aten("squeeze.default|dim|dims", "squeeze_copy.default|dim|dims"))
def squeeze(b: FoldingBuilder, x: Value, dims: Integers | int | None = None) -> Any:
    named = range(x.type.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = {axis_of(x, dim) for dim in named}
    # PyTorch exports a dynamic size as one that stays.
    return reshaped(b, x, [size for axis, size in enumerate(shape_of(x)) if axis not in axes or assume(size != 1)])


@converter(*aten("unsqueeze", "unsqueeze_copy"))
def unsqueeze(b: FoldingBuilder, x: Value, dim: int) -> Any:
    axis = to_axis(dim, x.type.rank + 1)
    return b.reshape(x, shape=(*x.shape[:axis], 1, *x.shape[axis:]))


@converter(*aten("permute", "permute_copy"))
def permute(b: FoldingBuilder, x: Value, dims: Integers) -> Any:
    return permuted(b, x, [axis_of(x, dim) for dim in dims])


@converter(*aten("transpose.int", "transpose_copy.int", "swapaxes", "t", "t_copy"))
def transpose(b: FoldingBuilder, x: Value, first: int = 0, second: int = -1) -> Any:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return permuted(b, x, [swap.get(axis, axis) for axis in range(x.type.rank)])


@converter(*aten("numpy_T"))
def reverse_axes(b: FoldingBuilder, x: Value) -> Any:
    return permuted(b, x, list(reversed(range(x.type.rank))))


@converter(*aten("mT"))
def transpose_matrices(b: FoldingBuilder, x: Value) -> Any:
    return transpose(b, x, -2, -1) if x.shape else x


@converter(*aten("expand", "expand_copy", "broadcast_to"))
def expand(b: FoldingBuilder, x: Value, shape: Integers, implicit: bool = False) -> Any:
    own = (1,) * (len(shape) - x.type.rank) + shape_of(x)
    return stretched(b, x, [old if as_index(new) == -1 else new for old, new in zip(own, shape)])


@converter(*aten("expand_as"))
def expand_as(b: FoldingBuilder, x: Value, other: Value) -> Any:
    return stretched(b, x, other.shape)


@converter(*aten("repeat"))
def repeat(b: FoldingBuilder, x: Value, counts: Integers) -> Any:
    pairs = list(zip(counts, (1,) * (len(counts) - x.type.rank) + shape_of(x)))
    if any(as_index(count) != 1 for count in counts):
        x = b.reshape(x, shape=[n for _, size in pairs for n in (1, size)])
        x = b.broadcast_to(x, shape=[n for pair in pairs for n in pair])
    return reshaped(b, x, [count * size for count, size in pairs])


@converter(*aten("repeat_interleave.self_int"))
def repeat_each(b: FoldingBuilder, x: Value, count: int, dim: int | None, output_size: int | None) -> Any:
    rows = reshaped(b, x, (size_of(x),)) if dim is None or not x.shape else x
    return repeated(b, rows, axis_of(rows, dim or 0), count)


@converter(*aten("flip"))
def flip(b: FoldingBuilder, x: Value, dims: Integers) -> Any:
    if not (x.shape and size_of(x)):
        return x
    backwards = [axis in {axis_of(x, dim) for dim in dims} for axis in range(x.type.rank)]
    starts = [(size - 1) * back for size, back in zip(shape_of(x), backwards)]
    return b.slice(x, starts=starts, sizes=x.shape, steps=[-1 if back else 1 for back in backwards])


def with_last(x: Value, *dims: int) -> list[int]:
    """The order of axes that ends in these."""
    last = [axis_of(x, dim) for dim in dims]
    return [axis for axis in range(x.type.rank) if axis not in last] + last


@converter(*aten("diagonal", "diagonal_copy"))
def diagonal(b: FoldingBuilder, x: Value, offset: int, first: int, second: int) -> Any:
    x = permuted(b, x, with_last(x, first, second))
    *outer, rows, columns = shape_of(x)
    row, column = max(-offset, 0), max(offset, 0)
    length = most(least(rows - row, columns - column), 0)
    flat, start, step = b.reshape(x, shape=(*outer, rows * columns)), row * columns + column, columns + 1
    if is_symbolic((rows, columns)):  # The step of a slice is a number.
        return b.gather(flat, b.add(b.mul(b.positions(length), step), start), axis=len(outer))
    starts, steps = (*[0] * len(outer), start * bool(length)), (*[1] * len(outer), step)
    return b.slice(flat, starts=starts, sizes=(*outer, length), steps=steps)


@converter(*aten("unfold", "unfold_copy"))
def unfold(b: FoldingBuilder, x: Value, dim: int, size: int, step: int) -> Any:
    if not x.shape:
        return b.broadcast_to(x, shape=(size,))
    axis = axis_of(x, dim)
    starts = b.mul(b.positions((shape_of(x)[axis] - size) // step + 1, trailing_axes=1), step)
    windows = b.gather(x, b.add(starts, b.positions(size)), axis=axis)
    return permuted(b, windows, [*range(axis + 1), *range(axis + 2, x.type.rank + 1), axis + 1])


def _lies_otherwise(given: Mapping[str, Any]) -> str | None:
    example = given["self"].meta["val"]
    is_plain = example.is_contiguous() and isinstance(example.storage_offset(), int) and example.storage_offset() == 0
    return None if is_plain else "strides can be given only for a contiguous tensor that starts its storage"


@converter(*aten("as_strided", "as_strided_copy"), unless=_lies_otherwise)
def as_strided(b: FoldingBuilder, x: Value, shape: Integers, strides: Integers, offset: int | None) -> Any:
    if math.prod(shape) > LARGEST:
        raise UnsupportedError(f"it needs a table of {math.prod(shape)} positions; the limit is {LARGEST}")
    positions = np.asarray(offset or 0, np.int64)
    for size, stride in zip(shape, strides):
        positions = positions[..., None] + np.arange(size) * stride
    if positions.min(initial=0) < 0 or positions.max(initial=-1) >= size_of(x):
        raise ModelError(f"the strides {list(strides)} reach outside {x.type}")
    return b.gather(reshaped(b, x, (size_of(x),)), b.constant(positions))
