"""Operators that move elements without computing on them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.broadcasting import broadcast_index, check_stretches
from tilewright.relay_like.ops.checks import (
    check_at_least,
    check_choice,
    check_dtypes,
    check_number,
    check_same,
    to_axes,
    to_axis,
    to_integers,
    to_pads,
    to_sizes,
    to_tuple,
)
from tilewright.relay_like.ops.stages import replaced, stage
from tilewright.relay_like.registry import operator
from tilewright.te.expr import Size
from tilewright.te.index import ONE, ZERO, Index, maximum, product


@operator
def reshape(x: te.Tensor, *, shape: tuple[Size, ...]) -> te.Tensor:
    """The same elements in row-major order. Every size is explicit: 0 means empty, and there is no -1."""
    dims = to_sizes("shape", shape)
    count, room = product(x.dims), product(dims)
    check_same([count], [room], f"{count} elements cannot fill a shape of {room}")
    if count == 0:
        return stage("reshape", dims, lambda *i: x[(0,) * x.ndim])

    def element(*index: te.Expr) -> Any:
        source: list[Any] = [0] * x.ndim
        for old, new in _matching_runs(x.dims, dims):
            offset: Any = te.const(0, "int64")
            for axis in new:
                offset = offset * dims[axis] + index[axis]
            for axis in old:
                position = offset // product(x.dims[axis + 1 : old.stop])
                source[axis] = position if axis == old.start else position % x.dims[axis]
        return x[source]

    return stage("reshape", dims, element)


def _matching_runs(old: Sequence[Index], new: Sequence[Index]) -> list[tuple[range, range]]:
    """Cut two shapes into the shortest runs of equally many elements.

    Runs are indexed independently, so a dimension that a reshape leaves alone keeps its plain index.
    """
    old_ends, new_ends = (
        {count: end for end, count in enumerate(accumulate(dims, Index.__mul__, initial=ONE))} for dims in (old, new)
    )
    cuts = [(end, new_ends[count]) for count, end in old_ends.items() if count in new_ends]
    return [(range(a, next_a), range(b, next_b)) for (a, b), (next_a, next_b) in pairwise(cuts)]


@operator
def transpose(x: te.Tensor, *, perm: tuple[int, ...]) -> te.Tensor:
    """Axis `n` of the result is axis `perm[n]` of `x`."""
    order = to_axes(to_tuple("perm", perm, x.ndim), x.ndim)
    return stage("transpose", [x.dims[a] for a in order], lambda *i: x[[i[order.index(a)] for a in range(x.ndim)]])


@operator
def broadcast_to(x: te.Tensor, *, shape: tuple[Size, ...]) -> te.Tensor:
    dims = to_sizes("shape", shape)
    check_stretches("the input", x.dims, dims)
    return stage("broadcast_to", dims, lambda *i: x[broadcast_index(x.dims, i)])


@operator
def slice_(
    x: te.Tensor, *, starts: tuple[Size, ...], sizes: tuple[Size, ...], steps: tuple[int, ...] | None = None
) -> te.Tensor:
    """Along each axis, `size` elements from `start` on, `step` apart. All of them must lie inside `x`."""
    firsts, dims = to_sizes("starts", starts, x.ndim), to_sizes("sizes", sizes, x.ndim)
    strides = (1,) * x.ndim if steps is None else to_integers("steps", steps, x.ndim)
    for axis, (first, size, step, limit) in enumerate(zip(firsts, dims, strides, x.dims)):
        if step == 0:
            raise ModelError(f"the step of axis {axis} is 0")
        last = first + (size - 1) * step
        if size.lo > 0 and any(end.hi < 0 or (end - limit).lo >= 0 for end in (first, last)):
            raise ModelError(f"axis {axis} has {limit} elements, and the slice runs from {first} to {last}")
    return stage("slice", dims, lambda *i: x[[at * step + first for at, step, first in zip(i, strides, firsts)]])


@operator
def windows(x: te.Tensor, *, axis: int, size: Size, step: int) -> te.Tensor:
    """As `torch.Tensor.unfold`: `axis` counts windows that start `step` apart, and a new last axis runs along each."""
    axis, [length] = to_axis(axis, x.ndim), to_sizes("size", (size,))
    if to_integers("step", (step,), 1)[0] < 1:
        raise ModelError(f"the step is {step}, and must be positive")
    check_at_least(x.dims[axis], length, f"axis {axis} has {x.dims[axis]} elements, and a window {length}")
    dims = (*replaced(x.dims, axis, (x.dims[axis] - length) // step + 1), length)
    return stage("windows", dims, lambda *i: x[replaced(i[:-1], axis, i[axis] * step + i[-1])])


@operator
def pad(x: te.Tensor, *, pads: tuple[tuple[Size, Size], ...], mode: str = "constant", value: float = 0) -> te.Tensor:
    """Add (before, after) elements along each axis. The modes are those of `numpy.pad`."""
    margins = to_pads(pads, x.ndim)
    check_choice("mode", mode, ("constant", "edge", "reflect", "wrap"))
    check_number("value", value)
    if mode == "constant":
        return surround("pad", x, margins, te.const(value, x.dtype))
    for size, (before, after) in zip(x.dims, margins):
        check_at_least(size, int(before + after != 0), f"an empty axis has no elements for the mode {mode!r} to repeat")

    def source(at: te.Expr, size: Index, before: Index, after: Index) -> Any:
        if before + after == 0:
            return at
        if mode == "wrap":
            return (at - before) % size
        if mode == "edge":
            return te.min(te.max(at - before, 0), size - 1)
        period = maximum(2 * size - 2, ONE)
        phase = (at - before) % period
        # The last operand changes no value. It lets the index algebra see that the read is in bounds.
        return te.min(phase, -phase + period, size - 1)

    dims = [before + size + after for size, (before, after) in zip(x.dims, margins)]
    return stage("pad", dims, lambda *i: x[[source(at, size, *pair) for at, size, pair in zip(i, x.dims, margins)]])


def surround(name: str, x: te.Tensor, margins: Sequence[Sequence[Index]], fill: te.Expr) -> te.Tensor:
    """`x` inside a border of `fill`."""

    def element(*index: te.Expr) -> te.Expr:
        source = [at - before for at, (before, _) in zip(index, margins)]
        inside = [test for at, size in zip(source, x.dims) for test in (at >= 0, at < size)]
        return te.select(te.all(*inside), x[source], fill) if product(x.dims) != 0 else fill

    return stage(name, [before + size + after for size, (before, after) in zip(x.dims, margins)], element)


@operator
def concat(*xs: te.Tensor, axis: int) -> te.Tensor:
    if not xs:
        raise ModelError("there is nothing to concatenate")
    check_dtypes("anything", *xs)
    axis = to_axis(axis, xs[0].ndim)
    for position, x in enumerate(xs):
        complaint = f"the shapes of operands 0 and {position} may differ only along axis {axis}"
        check_same(x.dims, replaced(xs[0].dims, axis, *x.dims[axis : axis + 1] or [ZERO]), complaint)
    parts = [x for x in xs if x.dims[axis] != 0] or [xs[0]]
    offsets = list(accumulate((x.dims[axis] for x in parts), initial=ZERO))

    def pick(index: Sequence[te.Expr], first: int, stop: int) -> Any:
        # Halving keeps the expression's depth, and the tests for each element, logarithmic in the operands.
        if stop - first == 1:
            return parts[first][replaced(index, axis, index[axis] - offsets[first])]
        middle = (first + stop) // 2
        return te.select(index[axis] < offsets[middle], pick(index, first, middle), pick(index, middle, stop))

    return stage("concat", replaced(xs[0].dims, axis, offsets[-1]), lambda *i: pick(i, 0, len(parts)))


@operator
def stretch(x: te.Tensor, *, shape: tuple[Size, ...]) -> te.Tensor:
    """As `broadcast_to` for sizes that may turn out to be 1: the last element of an axis repeats as far as needed."""
    dims = to_sizes("shape", shape, x.ndim)

    def source(at: te.Expr, own: Index, size: Index) -> Any:
        return at if own == size else te.min(at, maximum(own - 1, ZERO))

    return stage("stretch", dims, lambda *i: x[list(map(source, i, x.dims, dims))])
