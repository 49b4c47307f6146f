"""Operators that return a tensor with some elements changed, where another tensor says.

Updates are applied in row-major order, so of two for one element the later wins, or is combined last. A negative index
counts from the back, and one out of range stops the kernel with an error.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import check_choice, check_dtypes, to_axis
from tilewright.relay_like.ops.indexing import from_front
from tilewright.relay_like.ops.looping import each_index, in_vectors, sharing
from tilewright.relay_like.ops.stages import replaced
from tilewright.relay_like.registry import operator
from tilewright.te.builder import View
from tilewright.te.index import product

_REDUCTIONS: dict[str, Callable[[te.Expr, te.Expr], Any]] = {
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
    if indices.ndim != x.ndim or indices.dims != updates.dims:
        raise ModelError(f"the indices and the updates need one shape of {x.ndim} dimensions")
    for other, (wanted, size) in enumerate(zip(indices.dims, x.dims)):
        if other != axis and (wanted - size).lo > 0:
            raise ModelError(f"along axis {other} there are {wanted} indices for {size} elements")

    def update(builder: te.LoopBuilder, where: View, what: View, result: View) -> None:
        # Updates that differ before `axis` never meet.
        with (
            each_index(builder, indices.dims[:axis], sharing(product(indices.dims))) as outer,
            each_index(builder, indices.dims[axis:]) as inner,
        ):
            source = (*outer, *inner)
            at = replaced(source, axis, from_front(where[source], x.dims[axis]))
            result[at] = _REDUCTIONS[reduction](result[at], what[source])

    return _scattered("scatter_elements", x, indices, updates, reduction, update)


@operator
def scatter_nd(x: te.Tensor, indices: te.Tensor, updates: te.Tensor, *, reduction: str = "none") -> te.Tensor:
    """Each row of `indices` is an index into the leading axes of `x`, and names the slice that one update is for."""
    depth = indices.dims[-1].value if indices.ndim else None
    if depth is None or depth > x.ndim:
        raise ModelError(f"the last axis of the indices must have a fixed size of at most {x.ndim}")
    if updates.dims != (expected := (*indices.dims[:-1], *x.dims[depth:])):
        raise ModelError(f"the updates need the shape {list(expected)}")

    def update(builder: te.LoopBuilder, where: View, what: View, result: View) -> None:
        with each_index(builder, indices.dims[:-1]) as row:
            start = [builder.let(from_front(where[(*row, axis)], x.dims[axis]), "start") for axis in range(depth)]
            with in_vectors(builder, x.dims[depth:]) as inner:
                at = (*start, *inner)
                result[at] = _REDUCTIONS[reduction](result[at], what[(*row, *inner)])

    return _scattered("scatter_nd", x, indices, updates, reduction, update)


def _scattered(
    name: str,
    x: te.Tensor,
    indices: te.Tensor,
    updates: te.Tensor,
    reduction: str,
    update: Callable[[te.LoopBuilder, View, View, View], None],
) -> te.Tensor:
    check_dtypes("anything", x, updates)
    check_dtypes("integers", indices)
    check_choice("reduction", reduction, tuple(_REDUCTIONS))

    def copy_and_update(builder: te.LoopBuilder, ins: list[View], outs: list[View]) -> None:
        with in_vectors(builder, x.dims) as at:
            outs[0][at] = ins[0][at]
        update(builder, ins[1], ins[2], outs[0])

    result: te.Tensor = te.extern(x.dims, [x, indices, updates], copy_and_update, name, x.dtype)
    return result
