"""Operators that rearrange, join, pad or make tensors."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import LARGEST, FoldingBuilder, shape_of, size_of
from tilewright.frontends.recipes.axes import read_axes, read_axis
from tilewright.frontends.recipes.indexing import flipped, padded_with
from tilewright.frontends.recipes.ranges import stepped
from tilewright.frontends.recipes.repeating import tiled
from tilewright.frontends.recipes.resampling import pick
from tilewright.frontends.recipes.reshaping import reshape_with_gaps
from tilewright.frontends.recipes.stopping import require
from tilewright.frontends.symbolic.integers import as_size, assume, most
from tilewright.frontends.tflite.operands import Grid, Operand, all_values, clipped, looked_up
from tilewright.frontends.tflite.table import converter, quantized_converter
from tilewright.frontends.tflite.tensors import MAX_RANK
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axes, to_axis, to_integers, to_tuple
from tilewright.relay_like.ops.quantized import QUANTIZED
from tilewright.te.index import as_index

stored = partial(converter, quantized="stored")


def _sizes(b: FoldingBuilder, value: Value, what: str = "the shape") -> tuple[int, ...]:
    if size_of(value) > MAX_RANK:
        raise ModelError(f"{what} has {size_of(value)} entries; the limit is {MAX_RANK}")
    return b.integers(value, what)


@stored("RESHAPE")
def reshape(b: FoldingBuilder, x: Value, shape: Value | None = None, *, new_shape: tuple[int, ...] = ()) -> Any:
    sizes = () if new_shape == (0,) else new_shape  # That is how early converters wrote a scalar.
    if shape is not None and shape.type.rank == 1:
        sizes = _sizes(b, shape)
    return reshape_with_gaps(b, x, sizes)


@stored("SQUEEZE")
def squeeze(b: FoldingBuilder, x: Value, *, squeeze_dims: tuple[int, ...] = ()) -> Any:
    ones = {axis for axis, size in enumerate(shape_of(x)) if not squeeze_dims and size == 1}
    axes = {to_axis(axis, x.type.rank) for axis in squeeze_dims} or ones
    return b.reshape(x, shape=[size for axis, size in enumerate(x.shape) if axis not in axes])


stored("REVERSE_V2")(lambda b, x, axes: flipped(b, x, to_axes(read_axes(b, axes, x.type.rank), x.type.rank)))
stored("EXPAND_DIMS")(lambda b, x, axis: b.unsqueeze(x, read_axis(b, axis, x.type.rank + 1)))
stored("TRANSPOSE")(lambda b, x, perm: b.transpose(x, perm=read_axes(b, perm, x.type.rank, ordered=True)))
stored("BROADCAST_TO")(lambda b, x, shape: b.broadcast_to(x, shape=_sizes(b, shape)))
stored("FILL")(lambda b, shape, value: b.broadcast_to(b.reshape(value, shape=()), shape=_sizes(b, shape)))
converter("ZEROS_LIKE")(lambda b, x: b.zeros(x.shape, x.dtype))
stored("SHAPE")(lambda b, x, *, dtype: b.convert(b.constant(shape_of(x), "int64"), dtype))
stored("RANK")(lambda b, x: b.constant(x.type.rank, "int32"))
converter("CONCATENATION")(lambda b, *xs, axis=0: b.concat(*xs, axis=axis))
stored("TILE")(lambda b, x, times: tiled(b, x, to_tuple("multiples", _sizes(b, times), x.type.rank)))
stored("PACK")(lambda b, *xs, axis=0: b.stack(xs, to_axis(axis, xs[0].type.rank + 1)))


@quantized_converter("CONCATENATION", dtypes=QUANTIZED)
def quantized_concatenation(b: FoldingBuilder, *xs: Operand, output: Grid, axis: int = 0) -> Any:
    def rescaled(x: Operand) -> Any:
        if (x.grid.scale, x.grid.zero) == (output.scale, output.zero):
            return clipped(b, x.value, (output.low, output.high))
        if x.grid.dtype != "uint8":
            raise ModelError(f'"{x.tensor.name}" must be quantised as the result is; only uint8 may differ')
        ratio = x.grid.scale * (1 / output.scale)
        return looked_up(
            b, x.value, output.nearest(all_values("uint8").astype(np.float32) * ratio - x.grid.zero * ratio)
        )

    return b.concat(*map(rescaled, xs), axis=axis)


def _margins(b: FoldingBuilder, pads: Value, rank: int) -> list[list[int]]:
    if pads.shape != (rank, 2) or not dtypes.is_integer(pads.dtype):
        raise ModelError(f"the margins must be {rank} pairs of integers, not {pads.type}")
    margins: list[list[int]] = b.sizes_in(pads, "the margins").tolist()
    if not all(assume(margin >= 0) for pair in margins for margin in pair):
        raise ModelError(f"the margins {margins} must not be negative")
    return margins


@converter("PAD", "PADV2")
def pad(b: FoldingBuilder, x: Value, pads: Value, fill: Value | None = None) -> Any:
    return padded_with(b, x, _margins(b, pads, x.type.rank), fill)


@quantized_converter("PAD", "PADV2", dtypes=QUANTIZED)
def quantized_pad(b: FoldingBuilder, x: Operand, pads: Operand, fill: Operand | None = None, *, output: Grid) -> Any:
    return pad(b, x.value, pads.value, fill.value if fill else b.constant(output.zero_point))


@stored("MIRROR_PAD")
def mirror_pad(b: FoldingBuilder, x: Value, pads: Value, *, mode: str) -> Any:
    margins = _margins(b, pads, x.type.rank)
    rooms = [most(size - (mode == "REFLECT"), 0) for size in shape_of(x)]
    if not all(assume(margin <= room) for pair, room in zip(margins, rooms) for margin in pair):
        raise ModelError(f"{x.type} has too few elements to mirror for the margins {margins}")
    if mode == "REFLECT":
        return b.pad(x, pads=margins, mode="reflect")
    for axis, (pair, size) in enumerate(zip(margins, shape_of(x))):
        if as_index(sum(pair)) != 0:
            at = b.sub(b.positions(size + sum(pair)), pair[0])
            x = pick(b, x, axis, b.minimum(b.maximum(at, b.sub(-1, at)), b.sub(2 * size - 1, at)))
    return x


def _image(x: Value, block: int) -> tuple[int, ...]:
    if x.type.rank != 4 or block < 1:
        raise ModelError(f"it needs an image and a positive block size, not {x.type} and {block}")
    return shape_of(x)


@stored("SPACE_TO_DEPTH")
def space_to_depth(b: FoldingBuilder, x: Value, *, block_size: int) -> Any:
    (n, h, w, c), k = _image(x, block_size), block_size
    return b.regroup(x, (n, h // k, k, w // k, k, c), (0, 1, 3, 2, 4, 5), (n, h // k, w // k, k * k * c))


@stored("DEPTH_TO_SPACE")
def depth_to_space(b: FoldingBuilder, x: Value, *, block_size: int) -> Any:
    (n, h, w, c), k = _image(x, block_size), block_size
    return b.regroup(x, (n, h, w, k, k, c // k**2), (0, 1, 3, 2, 4, 5), (n, h * k, w * k, c // k**2))


def _blocks(b: FoldingBuilder, x: Value, block: Value, margins: Value) -> tuple[tuple[int, ...], list[list[int]]]:
    """The size of a block along each spatial axis, and margins for all axes."""
    sizes = to_integers("the block", _sizes(b, block, "the block"), x.type.rank - 2, least=1)
    return sizes, [[0, 0], *_margins(b, margins, len(sizes)), [0, 0]]


@converter("SPACE_TO_BATCH_ND")
def space_to_batch(b: FoldingBuilder, x: Value, block: Value, pads: Value, *, fill: int = 0) -> Any:
    steps, margins = _blocks(b, x, block, pads)
    x = b.pad(x, pads=margins, value=fill)
    n, *sizes, c = shape_of(x)
    counts, last = [size // step for size, step in zip(sizes, steps)], 2 * len(steps) + 1
    parts = (n, *[dim for pair in zip(counts, steps) for dim in pair], c)
    return b.regroup(x, parts, (*range(2, last, 2), 0, *range(1, last, 2), last), (n * math.prod(steps), *counts, c))


@quantized_converter("SPACE_TO_BATCH_ND", dtypes=QUANTIZED)
def quantized_space_to_batch(b: FoldingBuilder, x: Operand, block: Operand, pads: Operand, *, output: Grid) -> Any:
    return space_to_batch(b, x.value, block.value, pads.value, fill=output.zero)


@stored("BATCH_TO_SPACE_ND")
def batch_to_space(b: FoldingBuilder, x: Value, block: Value, crops: Value) -> Any:
    steps, margins = _blocks(b, x, block, crops)
    (n, *counts, c), rank = shape_of(x), len(steps)
    n //= math.prod(steps)
    perm = (rank, *[axis for each in range(rank) for axis in (rank + 1 + each, each)], 2 * rank + 1)
    x = b.regroup(x, (*steps, n, *counts, c), perm, (n, *map(math.prod, zip(counts, steps)), c))
    return b.slice(x, starts=[pair[0] for pair in margins], sizes=[n - sum(pair) for n, pair in zip(x.shape, margins)])


@converter("BROADCAST_ARGS")
def broadcast_args(b: FoldingBuilder, first: Value, second: Value) -> Any:
    return b.convert(
        b.constant(list(map(as_size, b.broadcast_shape(_sizes(b, first), _sizes(b, second)))), "int64"), first.dtype
    )


@converter("RANGE")
def range_(b: FoldingBuilder, start: Value, limit: Value, delta: Value) -> Any:
    if not all(map(b.is_constant, (start, limit, delta))):
        backwards = b.where(b.less(delta, 0), b.less(start, limit), b.less(limit, start))
        require(b, b.logical_not(backwards), "its steps do not lead from its start to its limit")
        return stepped(b, start, limit, delta)
    first, stop, step = (b.array(b.reshape(x, shape=()), "the range")[()] for x in (start, limit, delta))
    if start.dtype == "bool" or len({start.dtype, limit.dtype, delta.dtype}) > 1 or not (stop - first) / step >= 0:
        raise ModelError(f"steps of {step} do not lead from {first} to {stop}")
    if (count := np.ceil((stop - first) / step)) > LARGEST:
        raise UnsupportedError(f"it has {count:.0f} elements; the limit is {LARGEST}")
    # Each element is the one before plus the step, with the rounding errors of that.
    return b.constant(np.cumsum(np.append(first, np.full(int(count), step)), dtype=start.dtype)[:-1])
