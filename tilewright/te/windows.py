"""Finding the inputs of which a kernel reads only one contiguous part."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.te.tensor import ComputeOp, Tensor, operations


@dataclass(frozen=True)
class Window:
    """Some positions along the first dimension that has several. `normalize` takes it as a layout."""

    axis: int
    start: int
    size: int

    def physical_shape(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        return (*shape[: self.axis], self.size, *shape[self.axis + 1 :])

    def physical_index(self, index: Sequence[Any]) -> tuple[Any, ...]:
        return (*index[: self.axis], index[self.axis] - self.start, *index[self.axis + 1 :])

    def logical_index(self, index: Sequence[Any]) -> tuple[Any, ...]:
        return (*index[: self.axis], index[self.axis] + self.start, *index[self.axis + 1 :])


def read_windows(outputs: Sequence[Tensor], inputs: Iterable[Tensor]) -> dict[Tensor, Window]:
    """For those of the `inputs` of which `outputs` need at most half, the part that they need."""
    ops, windows = operations(tensor.op for tensor in outputs), {}
    for tensor in inputs:
        readers = [op for op in ops if tensor in op.inputs]
        axis = next((n for n, dim in enumerate(tensor.dims) if dim != 1), None)
        if any(dim.terms for dim in tensor.dims):
            continue
        if axis is None or not readers or not all(isinstance(op, ComputeOp) for op in readers):
            continue
        indices = [
            r.indices[axis] for op in readers if isinstance(op, ComputeOp) for r in op.reads if r.source is tensor
        ]
        first, last, size = min(i.lo for i in indices), max(i.hi for i in indices), tensor.dims[axis].const
        if 0 <= first <= last < size and 2 * (last - first + 1) <= size:
            windows[tensor] = Window(axis, int(first), int(last - first + 1))
    return windows
