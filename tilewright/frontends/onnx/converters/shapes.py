"""Operators that rearrange a tensor in a way that its shape and some constants decide."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, is_short_list, shape_of, size_of
from tilewright.frontends.onnx.table import Integers, converter
from tilewright.frontends.recipes.axes import read_axes
from tilewright.frontends.recipes.indexing import padded_with
from tilewright.frontends.recipes.repeating import repeated
from tilewright.frontends.recipes.reshaping import reshape_with_gaps
from tilewright.frontends.recipes.slicing import clamped_run
from tilewright.frontends.recipes.stopping import require
from tilewright.frontends.symbolic.integers import assume, is_symbolic, most
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axes, to_axis, to_tuple
from tilewright.te.index import as_index


@converter("Reshape")
def reshape(b: FoldingBuilder, x: Value, shape: Value, *, allowzero: int = 0) -> Any:
    return reshape_with_gaps(b, x, b.integers(shape, "the shape"), zero_copies=not allowzero)


@converter("Flatten")
def flatten(b: FoldingBuilder, x: Value, *, axis: int) -> Any:
    if axis != x.type.rank:
        axis = to_axis(axis, x.type.rank)
    return b.reshape(x, shape=(math.prod(shape_of(x)[:axis]), math.prod(shape_of(x)[axis:])))


@converter("Squeeze")
def squeeze(b: FoldingBuilder, x: Value, axes_input: Value | None = None, *, axes: Integers | None = None) -> Any:
    if axes_input is not None:
        ones = [n for n, size in enumerate(shape_of(x)) if (size == 1) is not False]
        axes = read_axes(b, axes_input, x.type.rank, among=ones)
    dropped = [n for n, size in enumerate(shape_of(x)) if size == 1] if axes is None else to_axes(axes, x.type.rank)
    if not all(assume(shape_of(x)[axis] == 1) for axis in dropped):
        raise ModelError(f"the axes {list(dropped)} of {x.type} do not all have size 1")
    return b.reshape(x, shape=[size for axis, size in enumerate(x.shape) if axis not in dropped])


@converter("Unsqueeze")
def unsqueeze(b: FoldingBuilder, x: Value, axes_input: Value | None = None, *, axes: Integers = ()) -> Any:
    if axes_input is not None:
        axes = read_axes(b, axes_input, x.type.rank + size_of(axes_input))
    sizes = list(x.shape)
    for axis in sorted(to_axes(axes, x.type.rank + len(axes))):
        sizes.insert(axis, 1)
    return b.reshape(x, shape=sizes)


@converter("Transpose")
def transpose(b: FoldingBuilder, x: Value, *, perm: Integers | None = None) -> Any:
    return b.transpose(x, perm=tuple(reversed(range(x.type.rank))) if perm is None else perm)


@converter("Expand")
def expand(b: FoldingBuilder, x: Value, shape: Value) -> Any:
    return b.broadcast_to(x, shape=b.broadcast_shape(x.shape, b.integers(shape, "the shape")))


@converter("Tile")
def tile(b: FoldingBuilder, x: Value, repeats: Value) -> Any:
    counts = to_tuple("repeats", b.integers(repeats, "the repeats"), x.type.rank)
    for axis, count in enumerate(counts):
        if not assume(count >= 0):
            raise ModelError(f"repeats holds {count}, which is less than 0")
        if as_index(count) != 1:
            x = repeated(b, x, axis, count, as_a_whole=True)
    return x


@converter("Concat")
def concat(b: FoldingBuilder, *inputs: Value, axis: int) -> Any:
    return b.concat(*inputs, axis=to_axis(axis, inputs[0].type.rank))


@converter("Split")
def split_(
    b: FoldingBuilder,
    x: Value,
    split_input: Value | None = None,
    *,
    axis: int,
    split: Integers | None = None,
    num_outputs: int | None = None,
    output_count: int,
) -> Any:
    axis = to_axis(axis, x.type.rank)
    length = shape_of(x)[axis]
    if split_input is not None:
        split = b.integers(split_input, "the split")
    if num_outputs not in (None, output_count):
        raise ModelError(f"num_outputs is {num_outputs}, and the node has {output_count} outputs")
    if not split:
        # Only with num_outputs may the last part be shorter.
        each = -(-length // output_count)
        split = (each,) * (output_count - 1) + (length - each * (output_count - 1) if num_outputs else each,)
    if len(split) != output_count or not (assume(sum(split) == length) and all(assume(n >= 0) for n in split)):
        raise ModelError(f"{length} elements cannot be split as {list(split)} among {output_count} outputs")
    return b.split(x, axis, split)


converter("Slice")(lambda b, x, *, starts, ends, axes=None: _slice(b, x, starts, ends, axes, None))


@converter("Slice", since=10)
def slice_(
    b: FoldingBuilder, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Any:
    fixed_walk = all(each is None or b.is_constant(each) for each in (axes, steps))
    if (fixed_walk or not b.is_symbolic) and (b.is_symbolic or b.is_constant(starts)):
        listed, strides = (
            None if x is None else b.integers(x, f"the {what}") for x, what in ((axes, "axes"), (steps, "steps"))
        )
        return _slice(b, x, b.integers(starts, "the starts"), b.integers(ends, "the ends"), listed, strides)
    given = [each for each in (starts, ends, axes, steps) if each]
    if any(not (is_short_list(each) and dtypes.is_signed(each.dtype)) or dtypes.is_float(each.dtype) for each in given):
        raise ModelError(f"it takes lists of integers, not {', '.join(str(each.type) for each in given)}")
    if len({size_of(each) for each in given}) > 1:
        raise ModelError("the starts, ends, axes and steps differ in length")
    count = size_of(starts)
    return _moving_slice(b, x, starts, ends, axes or b.positions(count), steps or b.constant([1] * count, "int64"))


def _moving_slice(b: FoldingBuilder, x: Value, starts: Value, ends: Value, axes: Value, steps: Value) -> Any:
    """Only the lengths become sizes, so a window that moves along `x` is compiled once. See `clamped_run`."""
    rank, whole = x.type.rank, shape_of(x)
    sliced = to_axes(b.integers(axes, "the axes"), rank) if b.is_constant(axes) else range(rank)
    sizes = b.constant(whole, "int64")
    starts, ends, steps = (
        _by_axis(b, each, axes, b.expanded(b.constant(default, "int64"), (rank,)))
        for each, default in ((starts, 0), (ends, (1 << 63) - 1), (steps, 1))
    )
    require(b, b.logical_not(b.equal(steps, 0)), "a step is 0")
    strides = b.clamp(steps, b.sub(-1, sizes), b.add(sizes, 1))
    backward = b.convert(b.less(strides, 0), "int64")

    def clamped(at: Value, lowest: Any) -> Any:
        return b.clamp(b.where(b.less(at, 0), b.add(at, sizes), at), lowest, b.sub(sizes, backward))

    firsts = clamped(starts, 0)
    distances = b.add(b.sub(clamped(ends, b.neg(backward)), firsts), b.sub(strides, b.sign(strides)))
    lengths = b.maximum(b.div(distances, strides), 0)
    asked = None if b.is_symbolic else b.integers(lengths, "the size of the slice")
    for axis in sliced:
        first, length, stride = (b.take(each, b.constant(axis)) for each in (firsts, lengths, strides))
        count = asked[axis] if asked else b.count(length, whole[axis], "the size of the slice")
        x = b.gather(x, b.add(first, b.mul(b.positions(count), stride)), axis=axis)
    return x


def _by_axis(b: FoldingBuilder, numbers: Value, axes: Value, defaults: Value) -> Any:
    """One for every axis, from those for the listed ones."""
    places = b.reshape(axes, shape=(count := size_of(axes), 1))
    if not b.is_constant(axes):
        uses = b.scatter_nd(b.mul(defaults, 0), places, b.constant([1] * count, "int64"), reduction="add")
        require(b, b.less_equal(uses, 1), "the axes name one axis twice")
    is_listed = b.equal(b.gather(b.positions(size_of(defaults)), places), b.positions(size_of(defaults)))
    given = b.where(is_listed, b.reshape(b.convert(numbers, "int64"), shape=(count, 1)), 0)
    return b.where(b.reduce_max(is_listed, axes=(0,)), b.reduce_sum(given, axes=(0,)), defaults)


def _axes_and_steps(
    x: Value, starts: int, ends: int, axes: Integers | None, steps: Integers | None
) -> tuple[Integers, Integers]:
    """For so many starts and ends."""
    axes = to_axes(tuple(range(starts)) if axes is None else axes, x.type.rank)
    steps = (1,) * starts if steps is None else steps
    if not starts == ends == len(axes) == len(steps):
        raise ModelError("the starts, ends, axes and steps differ in length")
    if 0 in steps:
        raise ModelError("a step is 0")
    return axes, steps


def _slice(
    b: FoldingBuilder, x: Value, starts: Integers, ends: Integers, axes: Integers | None, steps: Integers | None
) -> Any:
    axes, steps = _axes_and_steps(x, len(starts), len(ends), axes, steps)
    runs = [(0, size, 1) for size in shape_of(x)]
    for axis, start, end, step in zip(axes, starts, ends, steps):
        runs[axis] = clamped_run(shape_of(x)[axis], start, end, step)
    firsts, sizes, strides = zip(*runs) if runs else ((), (), ())
    return b.slice(x, starts=firsts, sizes=sizes, steps=strides)


@converter("Pad")
def pad_by_attributes(
    b: FoldingBuilder, x: Value, *, pads: Integers, mode: Literal["constant", "edge", "reflect"], value: float
) -> Any:
    return _pad(b, x, pads, range(x.type.rank), mode, b.constant(value, "float64"))


@converter("Pad", since=11)
def pad(
    b: FoldingBuilder,
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"],
) -> Any:
    if axes is not None and b.is_symbolic and not b.is_constant(axes) and pads.shape == (2 * size_of(axes),):
        nothing = b.constant([0] * x.type.rank, "int64")
        pads, axes = (
            b.concat(*[_by_axis(b, x, axes, nothing) for x in b.split(pads, 0, [size_of(axes)] * 2)], axis=0),
            None,
        )
    amounts = b.integers(pads, "the pads")
    padded_axes = range(x.type.rank) if axes is None else to_axes(b.integers(axes, "the axes"), x.type.rank)
    return _pad(b, x, amounts, padded_axes, mode, value)


def _pad(b: FoldingBuilder, x: Value, amounts: Integers, axes: Sequence[int], mode: str, value: Value | None) -> Any:
    to_tuple("pads", amounts, 2 * len(axes))
    by_axis = dict(zip(axes, zip(amounts, amounts[len(axes) :])))
    pairs = [by_axis.get(axis, (0, 0)) for axis in range(x.type.rank)]
    margins = [(most(before, 0), most(after, 0)) for before, after in pairs]

    def crop(x: Value) -> Any:
        sizes = [size + sum(pair) - sum(margin) for size, pair, margin in zip(shape_of(x), pairs, margins)]
        if not all(assume(size >= 0) for size in sizes):
            raise ModelError(f"the pads {list(amounts)} crop more than {x.type} has")
        is_whole = tuple(map(as_index, sizes)) == x.shape
        return x if is_whole else b.slice(x, starts=[most(n, 0) - n for n, _ in pairs], sizes=sizes)

    def extend(x: Value) -> Any:
        if not is_symbolic(amounts) and max(amounts, default=0) <= 0:
            return x
        return padded_with(b, x, margins, value) if mode == "constant" else b.pad(x, pads=margins, mode=mode)

    # A negative pad crops. It may reach into a constant border, but the other modes repeat only what it leaves.
    return crop(extend(x)) if mode == "constant" else extend(crop(x))


@converter("DepthToSpace")
def depth_to_space(b: FoldingBuilder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    n, channels, height, width = _image_shape(x, blocksize)
    depth, rest = divmod(channels, blocksize**2)
    if not assume(rest == 0):
        raise ModelError(f"{channels} channels do not fill blocks of {blocksize} by {blocksize}")
    if mode == "DCR":
        blocks, perm = (blocksize, blocksize, depth), (0, 3, 4, 1, 5, 2)
    else:
        blocks, perm = (depth, blocksize, blocksize), (0, 1, 4, 2, 5, 3)
    return b.regroup(x, (n, *blocks, height, width), perm, (n, depth, height * blocksize, width * blocksize))


@converter("SpaceToDepth")
def space_to_depth(b: FoldingBuilder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    n, channels, height, width = _image_shape(x, blocksize)
    if not (assume(height % blocksize == 0) and assume(width % blocksize == 0)):
        raise ModelError(f"blocks of {blocksize} do not divide an image of {height} by {width}")
    rows, columns = height // blocksize, width // blocksize
    parts, shape = (n, channels, rows, blocksize, columns, blocksize), (n, channels * blocksize**2, rows, columns)
    return b.regroup(x, parts, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4), shape)


def _image_shape(x: Value, blocksize: int) -> Integers:
    if x.type.rank != 4 or blocksize < 1:
        raise ModelError(f"it needs 4 dimensions and a positive block size, not {x.type} and {blocksize}")
    return shape_of(x)
