"""Tensors computed with NumPy, for folding and packing constants at compile time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import UnsupportedError
from tilewright.te import nodes
from tilewright.te.expr import is_unbounded
from tilewright.te.grid import FUNCTIONS, Grid
from tilewright.te.nodes import Call, Storage
from tilewright.te.tensor import ComputeOp, PlaceholderOp, Tensor, operations


def can_evaluate(outputs: Sequence[Tensor]) -> bool:
    """Not so for hand-written loops, scans, and reductions whose range comes from data."""
    ops = [op for op in operations(tensor.op for tensor in outputs) if not isinstance(op, PlaceholderOp)]
    return all(isinstance(op, ComputeOp) and not any(is_unbounded(x.extent) for x in op.reduce_axis) for op in ops)


def evaluate(outputs: Sequence[Tensor], inputs: Mapping[Tensor, Array]) -> list[Array]:
    """The values of `outputs`, given those of their placeholders. All sizes must be integers."""
    arrays: dict[Storage, Array] = {tensor: np.asarray(array) for tensor, array in inputs.items()}
    for op in operations(tensor.op for tensor in outputs):
        if all(tensor in arrays for tensor in op.outputs):
            continue
        if not isinstance(op, ComputeOp):
            raise UnsupportedError(f"{op.name} has no value and no tensor expression to compute one from")
        grid = Grid([axis.var for axis in op.axis], arrays)
        uses = Counter([*op.body, *(child for node in nodes.walk(op.body) for child in node.children)])
        grid.transient = {
            node
            for node, count in uses.items()
            if count == 1 and isinstance(node, Call) and node.op in FUNCTIONS and node.dtype != "bool"
        }
        for tensor, node in zip(op.outputs, op.body):
            found = grid.value(node) if math.prod(grid.shape) else np.zeros((), dtypes.to_numpy(tensor.dtype))
            is_new = found.shape == grid.shape and found.flags.owndata and found.flags.c_contiguous
            arrays[tensor] = found if is_new and len(op.body) == 1 else np.broadcast_to(found, grid.shape).copy()
    return [arrays[tensor] for tensor in outputs]
