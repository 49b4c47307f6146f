"""Reading the elements that other tensors name. Only subscripts count negative indices from the back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.pytorch.converters.operands import aten, axis_of, with_an_axis
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes.selection import nonzero
from tilewright.relay_like import Value
from tilewright.te.index import product


def from_the_front(b: FoldingBuilder, indices: Value, size: Any) -> Any:
    """The graph's operators would wrap a negative index, so it is moved out of range."""
    if not dtypes.is_signed(indices.dtype) or (indices.data is not None and indices.data.min(initial=0) >= 0):
        return indices
    return b.where(b.less(indices, 0), b.constant(size, "int64"), b.convert(indices, "int64"))


@converter(*aten("embedding"))
def embedding(b: FoldingBuilder, table: Value, indices: Value, *for_gradients: Any) -> Any:
    return b.gather(table, from_the_front(b, indices, table.shape[0]), axis=0)


@converter(*aten("index_select"))
def index_select(b: FoldingBuilder, x: Value, dim: int, indices: Value) -> Any:
    rows, axis = with_an_axis(b, x), axis_of(x, dim)
    result = b.take(rows, from_the_front(b, with_an_axis(b, indices), rows.shape[axis]), axis)
    return result if x.shape else b.reshaped(result, ())


@converter(*aten("gather"))
def gather(b: FoldingBuilder, x: Value, dim: int, indices: Value, sparse_grad: bool) -> Any:
    rows, axis = with_an_axis(b, x), axis_of(x, dim)
    result = b.gather_elements(rows, from_the_front(b, with_an_axis(b, indices), rows.shape[axis]), axis=axis)
    return b.reshaped(result, indices.shape)


@converter(*aten("one_hot"), unless=lambda given: "it needs num_classes" if given["num_classes"] == -1 else None)
def one_hot(b: FoldingBuilder, x: Value, classes: int) -> Any:
    checked = b.gather(b.positions(classes), from_the_front(b, x, classes))
    return b.convert(b.equal(b.reshape(checked, shape=(*x.shape, 1)), b.positions(classes)), "int64")


@converter(*aten("nonzero_numpy", "where"))
def coordinates_of_nonzeros(b: FoldingBuilder, x: Value) -> list[Value]:
    table = nonzero(b, with_an_axis(b, x))
    return [b.take(table, b.constant(axis, "int64")) for axis in range(shape_of(table)[0])]


@converter(*aten("masked_select"))
def masked_select(b: FoldingBuilder, x: Value, mask: Value) -> Any:
    shape = b.broadcast_shape(x.shape, mask.shape)
    x, mask = (b.reshaped(b.expanded(each, shape), (product(shape),)) for each in (x, mask))
    return index(b, x, [mask])


@dataclass(frozen=True)
class Subscript:
    """`x[...]` as one lookup along one axis, of `x` with the indexed axes brought together and merged."""

    order: list[int]  # Of the axes of `x`.
    arranged: Value
    merged: Value
    axis: int
    rows: Value

    @classmethod
    def of(cls, b: FoldingBuilder, x: Value, given: Sequence[Value | None]) -> Subscript:
        indices: list[Value | None] = []
        for each in given:
            if each is not None and each.dtype in ("bool", "uint8"):
                if each.shape != x.shape[len(indices) : len(indices) + max(each.type.rank, 1)]:
                    raise ModelError(f"the mask {each.type} does not fit {x.type} from axis {len(indices)} on")
                indices += coordinates_of_nonzeros(b, each)
            else:
                indices.append(each)
        found = {axis: each for axis, each in enumerate(indices) if each is not None}
        # The result's new axes stand where the indexed ones did if those are adjacent, and otherwise in front.
        axes, others = list(found), [axis for axis in range(x.type.rank) if axis not in found]
        start = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        order = [*others[:start], *axes, *others[start:]]
        arranged, sizes = b.transposed(x, order), [shape_of(x)[axis] for axis in axes]
        merged = b.reshaped(arranged, (*arranged.shape[:start], math.prod(sizes), *arranged.shape[start + len(axes) :]))
        rows = found[axes[0]]
        if len(axes) > 1:
            # Looking an index up wraps and checks it. In the merged axis, one out of range would reach another row.
            rows, *rest = (b.gather(b.positions(size), each) for size, each in zip(sizes, found.values()))
            for size, each in zip(sizes[1:], rest):
                rows = b.add(b.mul(rows, size), each)
        return cls(order, arranged, merged, start, rows)


@converter(*aten("index.Tensor", "_unsafe_index.Tensor"))
def index(b: FoldingBuilder, x: Value, indices: Sequence[Value | None]) -> Any:
    subscript = Subscript.of(b, x, indices)
    return b.take(subscript.merged, subscript.rows, subscript.axis)


converter(*aten("take"))(lambda b, x, indices: b.take(b.reshaped(x, (size_of(x),)), indices))
converter(*aten("nonzero"))(lambda b, x: b.transpose(nonzero(b, x), perm=(1, 0)))
