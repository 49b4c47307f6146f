"""The short runs of operators that converters need again and again, as methods of their builder."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, cast

from tilewright.relay_like import GraphBuilder, Value
from tilewright.relay_like.ops.stages import replaced
from tilewright.te.index import as_index


class ShorthandBuilder(GraphBuilder):
    """Axes count from the front. `convert`, and the methods named as participles, add no node that changes nothing."""

    def convert(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else cast(Value, self.cast(x, dtype=dtype))

    def reshaped(self, x: Value, shape: Sequence[Any]) -> Value:
        return x if x.shape == tuple(map(as_index, shape)) else cast(Value, self.reshape(x, shape=shape))

    def expanded(self, x: Value, shape: Sequence[Any]) -> Value:
        return x if x.shape == tuple(map(as_index, shape)) else cast(Value, self.broadcast_to(x, shape=shape))

    def transposed(self, x: Value, perm: Sequence[int]) -> Value:
        return x if list(perm) == sorted(perm) else cast(Value, self.transpose(x, perm=perm))

    def reordered(self, x: Value, places: Sequence[int]) -> Value:
        """`x` with its axes sorted by their `places`. That undoes `transposed`."""
        return self.transposed(x, sorted(range(len(places)), key=places.__getitem__))

    def transpose_matrices(self, x: Value) -> Any:
        return self.transpose(x, perm=(*range(x.type.rank - 2), x.type.rank - 1, x.type.rank - 2))

    def regroup(self, x: Value, parts: Sequence[int], perm: Sequence[int], shape: Sequence[int]) -> Any:
        """Divide the axes into `parts`, permute those, and merge them into `shape`."""
        return self.reshape(self.transpose(self.reshape(x, shape=parts), perm=perm), shape=shape)

    def unsqueeze(self, x: Value, axis: int) -> Any:
        return self.reshape(x, shape=(*x.shape[:axis], 1, *x.shape[axis:]))

    def stack(self, values: Sequence[Value], axis: int = 0) -> Any:
        return self.concat(*[self.unsqueeze(x, axis) for x in values], axis=axis)

    def slice_along(self, x: Value, axis: int, start: int, count: int, step: int | None = None) -> Any:
        """`count` elements along one axis."""
        if x.shape[axis] == 0 and not (isinstance(start, int) and isinstance(count, int)):
            return x  # Sizes that values decide have been checked to fit.
        starts, steps = (replaced((rest,) * x.type.rank, axis, own) for rest, own in ((0, start), (1, step)))
        return self.slice(x, starts=starts, sizes=replaced(x.shape, axis, count), steps=None if step is None else steps)

    def split(self, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
        return [self.slice_along(x, axis, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes)]

    def clamp(self, x: Any, low: Any, high: Any) -> Any:
        return self.minimum(self.maximum(x, low), high)

    def zeros(self, shape: Sequence[Any], dtype: str) -> Any:
        return self.broadcast_to(self.constant(0, dtype), shape=shape)

    def add_bias(self, x: Value, bias: Value) -> Any:
        """One for each channel. The passes fold only a bias that is a constant itself, and not a view of one."""
        shape = (*bias.shape, *[1] * (x.type.rank - 2))
        if bias.data is None:
            return self.add(x, self.reshape(bias, shape=shape))
        return self.add(x, self.constant(bias.data.reshape(shape), name=bias.name))
