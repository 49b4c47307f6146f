"""Operators that combine all elements along some axes. `axes=None` is every axis, and `axes=()` is none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tilewright import te
from tilewright.relay_like.ops.checks import check_dtypes, check_flag, to_axes
from tilewright.relay_like.ops.stages import FEW_TERMS, running_dtype, stage, widen
from tilewright.relay_like.registry import operator
from tilewright.te.index import ONE, Index, product

Axes: TypeAlias = tuple[int, ...] | None
Reduction: TypeAlias = Callable[[tuple[te.Expr, ...], list[te.Axis]], Any]


def reduce_over(name: str, dims: Sequence[Index], axes: Sequence[int], keepdims: bool, body: Reduction) -> te.Tensor:
    """A stage that reduces a space of shape `dims`. `body` gets an index into that space and the axes to reduce."""
    loops = {axis: te.reduce_axis((0, dims[axis]), f"k{axis}") for axis in sorted(axes)}
    kept = [axis for axis in range(len(dims)) if keepdims or axis not in loops]

    def element(*index: te.Expr) -> Any:
        at = dict(zip(kept, index)) | loops
        return body(tuple(at[axis] for axis in range(len(dims))), list(loops.values()))

    return stage(name, [ONE if axis in loops else dims[axis] for axis in kept], element)


def mean_of(value: te.Expr, loops: Sequence[te.Axis]) -> te.Expr:
    total = te.sum(widen(value), axis=loops)
    return te.div(total, te.cast(product(loop.extent for loop in loops), total.dtype))


def reduced_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """Counted from the front, and in order."""
    return tuple(range(rank) if axes is None else sorted(to_axes(axes, rank)))


def reduce_axes(name: str, x: te.Tensor, axes: Axes, keepdims: bool, body: Reduction) -> te.Tensor:
    check_flag("keepdims", keepdims)
    return reduce_over(name, x.dims, reduced_axes(axes, x.ndim), keepdims, body)


@operator
def reduce_sum(x: te.Tensor, *, axes: Axes = None, keepdims: bool = False) -> te.Tensor:
    check_dtypes("numbers", x)
    return reduce_axes("sum", x, axes, keepdims, lambda i, k: te.sum(x[i], axis=k))


@operator
def reduce_prod(x: te.Tensor, *, axes: Axes = None, keepdims: bool = False) -> te.Tensor:
    """Every multiplication rounds by the same share in whatever order, so a long product needs a wider dtype."""
    check_dtypes("numbers", x)

    def element(i: tuple[te.Expr, ...], k: list[te.Axis]) -> Any:
        is_long = product(axis.extent for axis in k).hi > FEW_TERMS
        return te.prod(x[i].astype(running_dtype(x.dtype) if is_long else x.dtype), axis=k).astype(x.dtype)

    return reduce_axes("prod", x, axes, keepdims, element)


@operator
def reduce_max(x: te.Tensor, *, axes: Axes = None, keepdims: bool = False) -> te.Tensor:
    """Of bools, whether any is true. Of no elements, the dtype's lowest value."""
    return reduce_axes("max", x, axes, keepdims, lambda i, k: te.max(x[i], axis=k))


@operator
def reduce_min(x: te.Tensor, *, axes: Axes = None, keepdims: bool = False) -> te.Tensor:
    """Of bools, whether all are true. Of no elements, the dtype's highest value."""
    return reduce_axes("min", x, axes, keepdims, lambda i, k: te.min(x[i], axis=k))


@operator
def reduce_mean(x: te.Tensor, *, axes: Axes = None, keepdims: bool = False) -> te.Tensor:
    """The mean of integers is summed in 64 bits, and rounded towards zero."""
    check_dtypes("numbers", x)
    wide = "uint64" if x.dtype.startswith("uint") else "int64" if x.dtype.startswith("int") else x.dtype
    return reduce_axes("mean", x, axes, keepdims, lambda i, k: mean_of(x[i].astype(wide), k).astype(x.dtype))
