"""Sequences whose length values decide: those that a loop builds, or that differ between branches."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.recipes.selection import flat_nonzero
from tilewright.frontends.recipes.stopping import require
from tilewright.frontends.symbolic.integers import NeedsFixedSizes, assume, is_certainly, most
from tilewright.relay_like import Value
from tilewright.relay_like.ops.stages import replaced
from tilewright.relay_like.types import Dim


@dataclass(frozen=True)
class Form:
    """What all tensors of a sequence share. A size in which they may differ is None."""

    dtype: str
    shape: tuple[Dim | None, ...]

    @classmethod
    def of(cls, dtype: str, shapes: Sequence[Sequence[Dim | None]]) -> Form:
        if len({len(shape) for shape in shapes}) > 1:
            raise NeedsFixedSizes("the tensors of a sequence differ in their ranks")
        return cls(dtype, tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes)))


@dataclass(frozen=True, eq=False)
class PackedSequence:
    """Its tensors are padded to one shape, and stacked."""

    rows: Value
    sizes: Value  # int64[length, rank]
    ragged: tuple[bool, ...]  # For each axis of the tensors: whether there may be padding.

    @property
    def dtype(self) -> str:
        return self.rows.dtype

    @property
    def length(self) -> int:
        return shape_of(self.rows)[0]

    @property
    def shapes(self) -> list[tuple[Dim | None, ...]]:
        return [tuple(None if is_ragged else size for size, is_ragged in zip(self.rows.shape[1:], self.ragged))]

    def packed(self, b: FoldingBuilder, form: Form) -> PackedSequence:
        shape = [own if size is None else size for own, size in zip(self.rows.shape[1:], form.shape)]
        rows, sizes = (
            b.reshape_to(self.rows, (self.length, *shape)),
            b.reshape_to(self.sizes, (self.length, len(shape))),
        )
        return PackedSequence(rows, sizes, tuple(size is None for size in form.shape))

    def common_form(self, other: Any) -> Callable[[FoldingBuilder, Any], Any]:
        return common_form(self, other)

    def at(self, b: FoldingBuilder, position: Value) -> Any:
        row, sizes = (b.take(x, b.reshape(position, shape=())) for x in (self.rows, self.sizes))
        for axis in (axis for axis, is_ragged in enumerate(self.ragged) if is_ragged):
            size = b.count(b.take(sizes, b.constant(axis)), shape_of(row)[axis], "a size of the tensor")
            row = b.slice_along(row, axis, 0, size)
        return row

    def inserted(self, b: FoldingBuilder, x: Value, at: Any) -> PackedSequence:
        whole = _joined(b, [self, pack(b, [x], Form.of(x.dtype, [x.shape]))])
        if is_certainly(at, self.length):
            return whole
        places = b.positions(whole.length)
        earlier = b.sub(places, b.convert(b.less(at, places), "int64"))
        return whole._picked(b, b.where(b.equal(places, at), self.length, earlier))

    def without(self, b: FoldingBuilder, at: Any) -> PackedSequence:
        places = b.positions(self.length - 1)
        return self._picked(b, b.add(places, b.convert(b.less_equal(at, places), "int64")))

    def concatenated(self, b: FoldingBuilder, axis: int, *, new_axis: bool) -> Any:
        if not assume(self.length > 0, "the sequence is empty"):
            raise ModelError("the sequence is empty")
        rows, rank = self.rows, len(self.ragged)
        for other in (n for n in range(rank) if self.ragged[n] and (new_axis or n != axis)):
            sizes = b.take(self.sizes, b.constant(other), 1)
            first = b.take(sizes, b.constant(0))
            require(b, b.equal(sizes, first), f"the tensors of the sequence differ along axis {other}")
            rows = b.slice_along(rows, other + 1, 0, b.count(first, shape_of(rows)[other + 1], "a size"))
        rows = b.transposed(rows, (*range(1, axis + 1), 0, *range(axis + 1, rank + 1)))
        if new_axis:
            return rows
        shape = shape_of(rows)
        merged = b.reshape(rows, shape=(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))
        if not self.ragged[axis]:
            return merged
        is_filled = b.less(b.positions(shape[axis + 1]), b.slice_along(self.sizes, 1, axis, 1))
        return b.gather(merged, flat_nonzero(b, is_filled), axis=axis)

    def _picked(self, b: FoldingBuilder, positions: Value) -> PackedSequence:
        return replace(self, rows=b.gather(self.rows, positions), sizes=b.gather(self.sizes, positions))


def pack(b: FoldingBuilder, tensors: Collection[Value], form: Form) -> PackedSequence:
    ragged, rank = tuple(size is None for size in form.shape), len(form.shape)
    if not tensors:
        rows = b.zeros((0, *[size or 0 for size in form.shape]), form.dtype)
        return PackedSequence(rows, b.zeros((0, rank), "int64"), ragged)
    parts = [
        PackedSequence(b.unsqueeze(x, 0), b.reshape(b.constant(x.shape, "int64"), shape=(1, rank)), ragged)
        for x in tensors
    ]
    return _joined(b, parts)


def of_rows(b: FoldingBuilder, rows: Value) -> PackedSequence:
    """The slices along the first axis."""
    sizes = b.broadcast_to(b.constant(rows.shape[1:], "int64"), shape=(rows.shape[0], rows.type.rank - 1))
    return PackedSequence(rows, sizes, (False,) * (rows.type.rank - 1))


def form_of(b: FoldingBuilder, *sequences: Any) -> Form:
    """That they can all have here, where the sizes of a region in which some were made are not defined."""
    assert b.facts is not None
    if not (shapes := [shape for each in sequences for shape in each.shapes]):
        raise NeedsFixedSizes("it is not known what a sequence will hold")
    form = Form.of(sequences[0].dtype, shapes)
    return replace(form, shape=tuple(size if size is not None and b.is_defined(size) else None for size in form.shape))


def common_form(first: Any, second: Any) -> Callable[[FoldingBuilder, Any], Any]:
    form = Form.of(first.dtype, [*first.shapes, *second.shapes])
    return lambda b, sequence: sequence.packed(b, form)


def _joined(b: FoldingBuilder, parts: Sequence[PackedSequence]) -> PackedSequence:
    form = Form.of(parts[0].dtype, [shape for part in parts for shape in part.shapes])
    widest = [reduce(most, sizes) for sizes in zip(*[shape_of(part.rows)[1:] for part in parts])]
    rows = []
    for part in parts:
        padded = part.rows
        for axis in (axis for axis, size in enumerate(form.shape, 1) if size is None):
            size, new = shape_of(padded)[axis], b.decided.plain(widest[axis - 1])
            pads = replaced(((0, 0),) * padded.type.rank, axis, (0, new - size))
            padded = b.reshape_to(b.pad(padded, pads=pads), replaced(padded.shape, axis, new))
        rows.append(padded)
    sizes = b.concat(*[part.sizes for part in parts], axis=0)
    return PackedSequence(b.concat(*rows, axis=0), sizes, tuple(size is None for size in form.shape))
