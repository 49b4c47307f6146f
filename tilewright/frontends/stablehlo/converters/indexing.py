"""Windows that start where a tensor says. A read is moved back into range, and a scatter drops a stray window.

The axes along which a window can move are merged into one, so that one index says which row of the others is meant.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.stablehlo.blocks import Body, Operation
from tilewright.frontends.stablehlo.converters.shapes import sizes_in
from tilewright.frontends.stablehlo.operands import is_always, number_in, part, stretched, whole
from tilewright.frontends.stablehlo.regions import applied, check_scalar_regions, combiner, promoted
from tilewright.frontends.stablehlo.table import converter
from tilewright.frontends.symbolic.integers import assume
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_same
from tilewright.relay_like.ops.stages import replaced

_COMBINERS = {"new": "none", "add": "add", "subtract": "add", "multiply": "mul", "minimum": "min", "maximum": "max"}
_FAR = 1 << 62  # Beyond every tensor, and yet a window's length can be added.


@dataclass(frozen=True, eq=False)
class _Windows:
    """One window on a tensor for each element of `batch`."""

    shape: Sequence[int]
    window: Sequence[int]
    batch: Sequence[int]
    starts: Mapping[int, Value]  # By axis, int64 that broadcast to `batch`. Along other axes a window starts at 0.

    def __post_init__(self) -> None:
        if not all(assume(own <= size) for own, size in zip(self.window, self.shape)):
            raise ModelError(f"a window of {list(self.window)} does not fit into {list(self.shape)}")

    @property
    def moving(self) -> list[int]:
        return [
            axis
            for axis, size in enumerate(self.shape)
            if axis in self.starts or not is_always(self.window[axis], size)
        ]

    @property
    def others(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.moving]

    def clamped(self, b: FoldingBuilder) -> _Windows:
        room = {axis: self.shape[axis] - self.window[axis] for axis in self.starts}
        starts = {
            axis: b.minimum(b.relu(start), room[axis])
            for axis, start in self.starts.items()
            if not is_always(room[axis], 0)
        }
        return _Windows(self.shape, self.window, self.batch, starts)

    def rows_of(self, b: FoldingBuilder, x: Value, first: int = 0) -> Value:
        """`x` with its moving axes merged into one, which follows the `first` others."""
        shape, others = [self.shape[axis] for axis in self.others], self.others
        shape.insert(first, math.prod(self.shape[axis] for axis in self.moving))
        return b.reshaped(b.transposed(x, [*others[:first], *self.moving, *others[first:]]), shape)

    def row_numbers(self, b: FoldingBuilder, stray: int | None = None) -> Value:
        """Laid out as the batch, and then the window's moving axes. A window that leaves the tensor is all `stray`."""
        moving, row, inside = self.moving, b.constant(0, "int64"), []
        for position, axis in enumerate(moving):
            start = self.starts.get(axis) or b.constant(0, "int64")
            at = start = b.reshaped(start, (*shape_of(start), *[1] * len(moving)))
            if not is_always(self.window[axis], 1):
                at = b.add(at, b.positions(self.window[axis], len(moving) - 1 - position))
            row = b.add(b.mul(row, self.shape[axis]), at) if position else at
            if stray is not None:
                inside += [b.less_equal(0, start), b.less(start, self.shape[axis] - self.window[axis] + 1)]
        row = b.where(reduce(b.logical_and, inside), row, stray) if inside else row
        return whole(b, stretched(row, (*self.batch, *[self.window[axis] for axis in moving])))

    def read(self, b: FoldingBuilder, x: Value, stray: int | None = None) -> Value:
        """Laid out as the batch, and then the window."""
        first = min(self.moving, default=0)
        picked = b.gather(self.rows_of(b, x, first), self.row_numbers(b, stray), axis=first)
        return b.reordered(picked, [*range(first), *range(-len(self.batch), 0), *self.moving, *self.others[first:]])

    def write(self, b: FoldingBuilder, x: Value, updates: Value, reduction: str, *, may_stray: bool) -> Value:
        """`updates` are laid out as `read` returns them. Stray ones go to an extra row."""
        rows, order, first = self.rows_of(b, x), self.moving + self.others, len(self.batch)
        count = shape_of(rows)[0]
        numbers = self.row_numbers(b, count if may_stray else None)
        if may_stray and not (b.is_constant(numbers) and (b.array(numbers, "the indices") < count).all()):
            rows = b.pad(rows, pads=replaced([(0, 0)] * rows.type.rank, 0, (0, 1)))
        updates = b.transposed(updates, [*range(first), *[first + axis for axis in order]])
        rows = b.scatter_nd(rows, b.reshape(numbers, shape=(*numbers.shape, 1)), updates, reduction=reduction)
        return b.reordered(b.reshaped(part(b, rows, 0, 0, count), [self.shape[axis] for axis in order]), order)


def _as_index(b: FoldingBuilder, x: Value) -> Value:
    if x.dtype in ("int64", "uint64"):
        x = b.minimum(x, _FAR)
    return b.convert(x, "int64")


def _indexed(
    b: FoldingBuilder,
    x: Value,
    window: Sequence[int],
    indices: Value,
    vector_axis: int,
    axes: Sequence[int],
    paired: Mapping[int, int],
) -> _Windows:
    """Along `vector_axis` of `indices` lie the starts along `axes`. A `paired` axis of `x` goes with one of theirs."""
    if vector_axis == indices.type.rank:
        indices = b.reshape(indices, shape=(*indices.shape, 1))
    batch, indices = replaced(shape_of(indices), vector_axis), _as_index(b, indices)
    starts = {axis: b.reshaped(part(b, indices, vector_axis, n, 1), batch) for n, axis in enumerate(axes)}
    for axis, other in paired.items():
        check_same([x.shape[axis]], [indices.shape[other]], f"axis {axis} of {x.type} and the indices differ")
        starts[axis] = b.positions(shape_of(x)[axis], len(batch) - 1 - (other - (other > vector_axis)))
    return _Windows(shape_of(x), window, batch, starts)


@converter("gather", "dynamic_gather")
def gather(
    b: FoldingBuilder,
    x: Value,
    indices: Value,
    dynamic_sizes: Value | None = None,
    *,
    offset_dims: Sequence[int],
    collapsed_slice_dims: Sequence[int],
    operand_batching_dims: Sequence[int],
    start_indices_batching_dims: Sequence[int],
    start_index_map: Sequence[int],
    index_vector_dim: int,
    slice_sizes: Sequence[int] = (),
) -> Value:
    """The result has the axes of the window that are not dropped at `offset_dims`, and the batch at the others."""
    window = sizes_in(b, dynamic_sizes, "the sizes", x.type.rank) if dynamic_sizes else slice_sizes
    paired = dict(zip(operand_batching_dims, start_indices_batching_dims))
    windows = _indexed(b, x, window, indices, index_vector_dim, start_index_map, paired).clamped(b)
    kept = [size for axis, size in enumerate(window) if axis not in (*collapsed_slice_dims, *paired)]
    picked = b.reshaped(windows.read(b, x), [*windows.batch, *kept])
    return b.reordered(picked, [*(axis for axis in range(picked.type.rank) if axis not in offset_dims), *offset_dims])


def _one_window(b: FoldingBuilder, x: Value, window: Sequence[int], starts: Sequence[Value]) -> _Windows:
    return _Windows(shape_of(x), window, (), {axis: _as_index(b, at) for axis, at in enumerate(starts)}).clamped(b)


@converter("dynamic_slice")
def dynamic_slice(b: FoldingBuilder, x: Value, *starts: Value, slice_sizes: Sequence[int]) -> Value:
    for axis, start in _one_window(b, x, slice_sizes, starts).starts.items():
        if (known := number_in(start)) is None:
            x = b.gather(x, b.add(start, b.positions(slice_sizes[axis])), axis=axis)
        else:
            x = part(b, x, axis, known, slice_sizes[axis])
    return x


@converter("dynamic_update_slice")
def dynamic_update_slice(b: FoldingBuilder, x: Value, update: Value, *starts: Value) -> Value:
    window = _one_window(b, x, shape_of(update), starts)
    return window.write(b, x, update, "none", may_stray=False) if window.moving else update


def _check_update(operation: Operation) -> None:
    check_scalar_regions(operation)
    kinds = [combiner(operation.regions[0], position) for position in range(len(operation.results))]
    if not set(kinds) <= {*_COMBINERS, "old"} and not operation.attributes.get("unique_indices"):
        raise UnsupportedError("unless its indices are unique, it can only set, add, subtract, multiply, min or max")


@converter("scatter", check=_check_update)
def scatter(
    b: FoldingBuilder,
    *operands: Value,
    update_window_dims: Sequence[int],
    inserted_window_dims: Sequence[int],
    input_batching_dims: Sequence[int],
    scatter_indices_batching_dims: Sequence[int],
    scattered_dims_to_operand_dims: Sequence[int],
    index_vector_dim: int,
    bodies: Sequence[Body],
) -> list[Any]:
    """The operands are the tensors, the indices, and then the updates of each tensor."""
    [body], count = bodies, len(operands) // 2
    values, updates = promoted(b, body, operands[:count]), promoted(b, body, operands[count + 1 :])
    paired = dict(zip(input_batching_dims, scatter_indices_batching_dims))
    lengths = (shape_of(updates[0])[axis] for axis in update_window_dims)
    window = [1 if axis in (*inserted_window_dims, *paired) else next(lengths) for axis in range(values[0].type.rank)]
    if 0 in (*shape_of(values[0]), *shape_of(updates[0])):
        return values
    windows = _indexed(b, values[0], window, operands[count], index_vector_dim, scattered_dims_to_operand_dims, paired)
    order = [*(axis for axis in range(updates[0].type.rank) if axis not in update_window_dims), *update_window_dims]
    updates = [b.reshaped(b.transposed(each, order), [*windows.batch, *window]) for each in updates]
    kinds = [combiner(body.block, position) for position in range(count)]
    if not set(kinds) <= {*_COMBINERS, "old"}:
        # No element is updated twice, so all can be read first. Whatever a stray update reads is dropped with it.
        updates = applied(b, body, [*[windows.read(b, x, stray=0) for x in values], *updates])
        kinds = ["new"] * count
    updates = [b.neg(each) if kind == "subtract" else each for kind, each in zip(kinds, updates)]
    return [
        x if kind == "old" else windows.write(b, x, each, _COMBINERS[str(kind)], may_stray=True)
        for kind, x, each in zip(kinds, values, updates)
    ]
