"""NumPy's broadcasting rule, for shapes and for reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright import te
from tilewright.errors import SizeMismatch
from tilewright.relay_like.ops.checks import check_same
from tilewright.relay_like.ops.stages import stage
from tilewright.relay_like.types import Dim
from tilewright.te.index import ONE, Index, as_index


def broadcast_dims(*shapes: Sequence[Dim]) -> tuple[Index, ...]:
    """The shape that all of `shapes` stretch to. Only a literal 1 stretches: a symbolic size must match."""
    dims = [ONE] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(map(as_index, shape), len(dims) - len(shape)):
            if dims[axis] == 1:
                dims[axis] = size
            elif size not in (ONE, dims[axis]):
                where = f"{dims[axis]} meets {size} at axis {axis - len(dims)}"
                raise SizeMismatch(f"the shapes do not broadcast: {where}", (dims[axis], size))
    return tuple(dims)


def check_stretches(name: str, dims: Sequence[Dim], target: Sequence[Dim]) -> None:
    complaint = f"{name} has shape {list(dims)}, which does not broadcast to {list(target)}"
    check_same(broadcast_dims(dims, target), list(map(as_index, target)), complaint)


def broadcast_index(dims: Sequence[Index], index: Sequence[Any]) -> tuple[Any, ...]:
    """Where a tensor of shape `dims` is read for the element `index` of the broadcast result."""
    return tuple(0 if size == 1 else at for size, at in zip(dims, index[len(index) - len(dims) :]))


def map_elements(name: str, function: Callable[..., Any], *tensors: te.Tensor) -> te.Tensor:
    """`function` of the corresponding elements of `tensors`."""
    dims = broadcast_dims(*[tensor.dims for tensor in tensors])
    return stage(name, dims, lambda *i: function(*[t[broadcast_index(t.dims, i)] for t in tensors]))
