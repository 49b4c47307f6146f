"""All threads of a block fetch a tile into shared memory together, 16 bytes at a time."""

from __future__ import annotations

import math

from tilewright import dtypes
from tilewright.targets.cuda import swizzles as swizzling
from tilewright.targets.cuda.hardware import VECTOR_BYTES
from tilewright.targets.cuda.rules.context import Context


def fetch(c: Context, shape: tuple[int, int], threads: tuple[int, int], copies: int, *, swizzles: bool) -> None:
    """`shape` is that of the tile, in the last two dimensions of the stage. `threads` are those along x and y."""
    tile, itemsize = c.stage, dtypes.itemsize(c.op.outputs[0].dtype)
    tile.set_scope("shared")
    *_, outer, inner = tile.op.axis
    unit = VECTOR_BYTES // itemsize
    if swizzles and shape[0] % swizzling.ROWS == 0 == shape[1] % (2 * unit):
        tile.swizzle()
    else:  # With rows an odd number of 16 bytes apart, any eight of them lie in different banks.
        tile.storage_align(outer, 2 * unit, unit)
    vector = min(unit, shape[1], max(math.prod(shape) // math.prod(threads), 4 // itemsize, 1))
    rest, lanes = tile.split(tile.fuse(outer, inner), math.gcd(1 << vector.bit_length() - 1, shape[1]))
    rest, x = tile.split(rest, threads[0])
    rest, y = tile.split(rest, threads[1])
    c.bind(x, "threadIdx.x")
    c.bind(y, "threadIdx.y")
    tile.unroll(rest)
    tile.vectorize(lanes)
    if copies > 1:
        tile.double_buffer(copies)
