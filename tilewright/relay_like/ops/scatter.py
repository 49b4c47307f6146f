"""Operators that return a tensor with some elements changed, where another tensor says.

Updates are applied in row-major order, so of two for one element the later wins, or is combined last. A negative index
counts from the back, and one out of range stops the kernel with an error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import check_choice, check_dtypes, check_same, to_axis
from tilewright.relay_like.ops.indexing import check_other_axes, from_front
from tilewright.relay_like.ops.looping import copy_all, each_index, in_vectors, sharing, written_whole
from tilewright.relay_like.ops.stages import FEW_TERMS, replaced, running_dtype
from tilewright.relay_like.registry import operator
from tilewright.te.builder import View
from tilewright.te.index import Index, product
from tilewright.te.tensor import to_dims

REDUCTIONS: dict[str, Callable[[te.Expr, te.Expr], Any]] = {
    "none": lambda old, new: new,
    "add": lambda old, new: old | new if old.dtype == "bool" else old + new,
    "mul": lambda old, new: old & new if old.dtype == "bool" else old * new,
    "min": te.min,
    "max": te.max,
}


@operator
def scatter_elements(
    x: te.Tensor, indices: te.Tensor, updates: te.Tensor, *, axis: int = 0, reduction: str = "none"
) -> te.Tensor:
    """The counterpart of `gather_elements`: each update has an index of its own along `axis`."""
    axis = to_axis(axis, x.ndim)
    complaint = f"the indices and the updates need one shape of {x.ndim} dimensions"
    check_same(indices.dims, updates.dims, complaint)
    if indices.ndim != x.ndim:
        raise ModelError(complaint)
    check_other_axes(x, indices, axis)
    return _scattered("scatter_elements", x, indices, updates, axis, reduction)


@operator
def scatter_nd(
    x: te.Tensor, indices: te.Tensor, updates: te.Tensor, *, reduction: str = "none", axis: int = 0
) -> te.Tensor:
    """Each row of `indices` is an index into the axes of `x` from `axis` on, and names the slice of one update."""
    depth, axis = indices.dims[-1].value if indices.ndim else None, to_axis(axis, max(x.ndim, 1))
    if depth is None or axis + depth > x.ndim:
        raise ModelError(f"the last axis of the indices must have a fixed size of at most {x.ndim - axis}")
    expected = (*x.dims[:axis], *indices.dims[:-1], *x.dims[axis + depth :])
    check_same(updates.dims, expected, f"the updates need the shape {list(expected)}")
    return _scattered("scatter_nd", x, indices, updates, axis, reduction)


@operator
def append_rows(x: te.Tensor, rows: te.Tensor) -> te.Tensor:
    """`concat` along the first axis. It fuses with nothing, so that state can grow where it lies."""
    check_dtypes("anything", x, rows)
    check_same(x.dims[1:], rows.dims[1:], "the shapes may differ only along axis 0")
    if not (x.ndim and rows.ndim):
        raise ModelError("a scalar has no rows")

    def both(builder: te.LoopBuilder, ins: list[View], outs: list[View]) -> None:
        write_rows(builder, ins[0], outs[0], 0)
        write_rows(builder, ins[1], outs[0], x.dims[0])

    return written_whole("append_rows", [x, rows], [((x.dims[0] + rows.dims[0], *x.dims[1:]), x.dtype)], both)[0]


@operator
def clear_slices(x: te.Tensor, keep: te.Tensor) -> te.Tensor:
    """Zeros where `keep`, which has the first axes of `x`, is false. It fuses with nothing, like `append_rows`."""
    check_dtypes("anything", x)
    if keep.dtype != "bool":
        raise ModelError(f"the mask must be bool, not {keep.dtype}")
    check_same(keep.dims, x.dims[: keep.ndim], "the mask needs the first dimensions of what it masks")

    def clear(builder: te.LoopBuilder, mask: View, result: View) -> None:
        with each_cleared(builder, mask, result) as at:
            result[at] = te.const(0, x.dtype)

    return _changed_copy("clear_slices", x, [keep], clear)


def _changed_copy(name: str, x: te.Tensor, operands: Sequence[te.Tensor], change: Callable[..., None]) -> te.Tensor:
    """`change` gets the builder, the operands and the copy."""

    def loops(builder: te.LoopBuilder, ins: list[View], outs: list[View]) -> None:
        copy_all(builder, ins[0], outs[0])
        change(builder, *ins[1:], outs[0])

    return written_whole(name, [x, *operands], [(x.dims, x.dtype)], loops)[0]


@contextmanager
def each_cleared(builder: te.LoopBuilder, keep: View, result: View) -> Iterator[tuple[Any, ...]]:
    dims, count = to_dims(result.shape, "the result"), len(keep.shape)
    with (
        each_index(builder, dims[:count]) as outer,
        builder.if_scope(~keep[outer]),
        in_vectors(builder, dims[count:]) as inner,
    ):
        yield (*outer, *inner)


def write_rows(builder: te.LoopBuilder, rows: View, result: View, start: Index | int) -> None:
    count, *row = to_dims(rows.shape, "the rows")
    with builder.for_range(0, count) as number, in_vectors(builder, row) as at:
        result[(number + start, *at)] = rows[(number, *at)]


@contextmanager
def each_update(op: str, builder: te.LoopBuilder, where: View, result: View, axis: int) -> Iterator[tuple[Any, Any]]:
    """Loops over the updates of a scatter. They give the element of `result`, and the update that is for it."""
    dims, count = to_dims(result.shape, op), to_dims(where.shape, op)
    if op == "scatter_elements":
        # Updates that differ before `axis` never meet.
        with (
            each_index(builder, count[:axis], sharing(product(count))) as outer,
            each_index(builder, count[axis:]) as inner,
        ):
            source = (*outer, *inner)
            yield replaced(source, axis, from_front(where[source], dims[axis])), source
        return
    with each_index(builder, count[:-1]) as row:
        indexed = dims[axis : axis + count[-1].const]
        start = [builder.let(from_front(where[(*row, n)], size), "start") for n, size in enumerate(indexed)]
        with each_index(builder, dims[:axis]) as outer, in_vectors(builder, dims[axis + len(start) :]) as inner:
            yield (*outer, *start, *inner), (*outer, *row, *inner)


def apply_updates(
    op: str, builder: te.LoopBuilder, where: View, what: View, result: View, axis: int, reduction: str
) -> None:
    """Floats that may meet in one element are combined in a wider copy of it, and rounded once."""
    updates, combine = partial(each_update, op, builder, where, result, axis), REDUCTIONS[reduction]
    count = to_dims(where.shape, op)
    may_meet = (count[axis] if op == "scatter_elements" else product(count[:-1])).hi
    wide, few = running_dtype(result.dtype), FEW_TERMS if result.dtype == "float32" else 1
    if reduction not in ("add", "mul") or wide == result.dtype or may_meet <= few:
        with updates() as (at, source):
            result[at] = combine(result[at], what[source])
        return
    totals = builder.allocate(wide, result.shape, "totals")
    # Only the elements that are updated are converted, or all if those are fewer.
    sparse = product(to_dims(what.shape, op)).typical < product(to_dims(result.shape, op)).typical

    def copy(source: View, target: View) -> None:
        with updates() if sparse else _each_element(builder, result) as (at, _):
            target[at] = source[at].astype(target.dtype)

    copy(result, totals)
    with updates() as (at, source):
        totals[at] = combine(totals[at], what[source].astype(wide))
    copy(totals, result)


@contextmanager
def _each_element(builder: te.LoopBuilder, result: View) -> Iterator[tuple[Any, Any]]:
    with in_vectors(builder, to_dims(result.shape, "the result")) as at:
        yield at, at


def _scattered(op: str, x: te.Tensor, indices: te.Tensor, updates: te.Tensor, axis: int, reduction: str) -> te.Tensor:
    check_dtypes("anything", x, updates)
    check_dtypes("integers", indices)
    check_choice("reduction", reduction, tuple(REDUCTIONS))
    return _changed_copy(op, x, [indices, updates], partial(apply_updates, op, axis=axis, reduction=reduction))
