"""From a product of two tiles to the array's instructions.

An instruction has two axes of rows, two of steps and one of columns. The strides say which of the tile's axes can be
which, and any that are left over take one instruction for each position.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.errors import ScheduleError
from tilewright.runtime.npu.isa import MAX_TILE_ELEMENTS, Matmul, View
from tilewright.targets.npu.tiles import corners, merged

SUM_BYTES = 4


class _Axis(NamedTuple):
    """An extent, and the stride along it of the sums and of each factor."""

    extent: int
    sums: int = 0
    left: int = 0
    right: int = 0


def matmuls(sums: View, left: View, right: View, extents: Sequence[int], width: int) -> Iterator[Matmul]:
    """`sums += left * right` over a box, on an array of `width` columns."""
    strides = zip(sums.strides, left.strides, right.strides)
    if any(extent > 1 and each == (SUM_BYTES, 1, 0) for extent, each in zip(extents, strides)):
        # The weights are the factor that runs along the accumulator's rows, whichever was written first.
        left, right = right, left
    axes = [axis for axis in map(_Axis, extents, sums.strides, left.strides, right.strides) if axis.extent > 1]

    n = next((axis for axis in axes if axis.sums == SUM_BYTES and not axis.left), _Axis(1, SUM_BYTES, 0, 1))
    rows = sorted((a for a in axes if a.sums and not a.right and a is not n), key=lambda axis: -abs(axis.sums))
    steps = sorted((axis for axis in axes if not axis.sums), key=lambda axis: -abs(axis.left))
    batch = [axis for axis in axes if axis.sums and axis.right and axis is not n]
    *more_rows, y, x = _Axis(1), _Axis(1), *_joined(rows)
    steps = [_Axis(1), *_joined(steps)]
    # The last step must run along the left factor's memory. Failing that, the array takes one step at a time.
    *more_steps, t, k = steps if steps[-1].left == 1 else [*steps, _Axis(1, left=1)]

    if (elements := y.extent * x.extent * t.extent * k.extent) > MAX_TILE_ELEMENTS:
        raise ScheduleError(f"the array would read {elements:,} elements at once, and takes {MAX_TILE_ELEMENTS:,}")

    left_over = [(axis.extent, axis[1:]) for axis in (*batch, *more_rows, *more_steps)]
    for start in range(0, n.extent, width):
        for in_sums, in_left, in_right in corners(left_over, 3):
            yield Matmul(
                _moved(sums, in_sums + start * n.sums, y.sums, x.sums, n.sums),
                _moved(left, in_left, y.left, x.left, t.left, k.left),
                _moved(right, in_right + start * n.right, t.right, k.right, n.right),
                (y.extent, x.extent, t.extent, k.extent, min(width, n.extent - start)),
                True,
            )


def _joined(axes: Sequence[_Axis]) -> list[_Axis]:
    strides = list(zip(*[axis[1:] for axis in axes]))
    return [_Axis(extent, *each) for extent, each in merged([axis.extent for axis in axes], strides)]


def _moved(view: View, by: int, *strides: int) -> View:
    return view._replace(offset=view.offset + by, strides=strides)
