"""Seeing a stage as a GEMM, C = A B, by choosing which of its reads is B: the one that is loaded as vectors.

Only the reads count, whatever is done with them. So a distance, or a product with weights that are dequantised on the
way, is tiled as a matmul is.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilewright.relay_like.patterns import slides
from tilewright.schedule.constants import is_constant
from tilewright.schedule.contractions import assign_roles
from tilewright.targets.context import Access, estimate, volume
from tilewright.targets.cpu.layouts import UNPACKED_WEIGHTS
from tilewright.targets.cpu.rules.context import Context
from tilewright.te.expr import Axis
from tilewright.te.fields import WORDS
from tilewright.te.index import product

MIN_COLUMNS = 4
# In multiply-adds: to store an element of a tile that must be transposed, and to pack a vector or a lane of B.
TURNED_STORE, PACKED_VECTOR, GATHERED_LANE = 1.0, 4.0, 6.0


@dataclass(frozen=True)
class GemmView:
    a_reads: list[Access]  # Usually one.
    b: Access
    b_scales: list[Access]  # Smaller constants that move as B does, such as the scales of quantised weights.
    has_weights: bool  # B is constant, so packing it is free.
    batch: list[Axis]
    rows: list[Axis]
    columns: list[Axis]
    rounds_b: bool = False  # B is narrowed as the kernel runs.

    @property
    def a(self) -> Access:
        return self.a_reads[0]

    @property
    def choices(self) -> int:
        """How many matrices B has for the rows to pick from by a loaded index, as in a mixture of experts."""
        picks = [(i, dim) for i, dim in zip(self.b.indices, self.b.tensor.dims) if i.opaque]
        rows = {axis.var for axis in (*self.batch, *self.rows)}
        return math.prod(estimate(dim) for _, dim in picks) if all(i.free <= rows for i, _ in picks) else 1

    @property
    def sharing_rows(self) -> list[Axis]:
        """The innermost rows, as far as they all read the same B."""
        return self.rows[max((n + 1 for n, axis in enumerate(self.rows) if self.b.moves_with(axis)), default=0) :]

    def steps(self, c: Context) -> list[Axis]:
        """The loops of the reduction, in the order of A's memory."""
        return sorted(c.reducing, key=lambda axis: -self.a.stride(axis))

    def narrowed(self, c: Context, rows: list[Axis], columns: list[Axis]) -> GemmView:
        """With only these rows and columns. The other loops join the batch."""
        return replace(self, batch=[a for a in c.spatial if a not in rows + columns], rows=rows, columns=columns)


def match(c: Context) -> GemmView | None:
    """None unless the stage reuses the elements of its operands as a GEMM does."""
    operands = c.operands() if c.reducing else []
    if len(operands) < 2 or not c.spatial:
        return None
    views = [view for b in operands if (view := _view(c, b, operands))]
    natural = next((view for view in views if c.spatial[-1] in view.columns), None)
    # Vectors along the output's last axis store best, but weights pack for free.
    weights = [v for v in views if v is not natural and v.has_weights and volume(v.columns) >= MIN_COLUMNS]
    if weights and natural and not natural.has_weights:
        better = _cost(c, weights[0]) < _cost(c, natural)
        along = c.choose("vectors", ("output", "weights"), "weights" if better else "output")
        return weights[0] if along == "weights" else natural
    if natural and not natural.has_weights and volume(natural.rows) < 4:
        is_window = any(slides(c.op, natural.b.original)) and not natural.rows
        if is_window or not _is_contiguous(natural.b, natural.columns):
            return None  # With so few rows, packing would cost as much as the product.
    return natural or next(iter(weights), None)


def _cost(c: Context, gemm: GemmView) -> float:
    """Of one term of one result, in vector multiply-adds."""
    n, steps = volume(gemm.columns), volume(c.reducing)
    arithmetic = -(-n // c.lanes) / n
    if gemm.has_weights:
        return arithmetic + TURNED_STORE / steps
    packing = PACKED_VECTOR / c.lanes if _is_contiguous(gemm.b, gemm.columns) else GATHERED_LANE
    return arithmetic * UNPACKED_WEIGHTS + packing / volume(gemm.rows)


def _is_contiguous(access: Access, axes: list[Axis]) -> bool:
    return all(access.stride(axis) == volume(axes[n + 1 :]) for n, axis in enumerate(axes))


def _size(access: Access) -> tuple[int, bool]:
    """A word of quantised weights may have a scale all to itself."""
    return len(access.offset.free), access.tensor.dtype in WORDS[2:]


def _view(c: Context, b: Access, operands: list[Access]) -> GemmView | None:
    has_weights, others = is_constant(c.schedule[b.tensor]), [each for each in operands if each is not b]
    scales = [
        each
        for each in (others if has_weights else ())
        if all(each.moves_with(axis) == b.moves_with(axis) for axis in c.spatial)
        and _size(each) < _size(b)
        and is_constant(c.schedule[each.tensor])
    ]
    a_reads = [each for each in others if each not in scales]
    left = {var for a in a_reads for var in a.offset.free}
    # An axis that only picks which B to take is a row, so that all rows meet a panel while it is in the cache.
    picking = left - {var for index in b.indices if not index.opaque for var in index.free}
    batch, rows, columns, _ = assign_roles(c.spatial, left, b.offset.free - picking)
    if not (a_reads and columns):
        return None
    # Several axes make one axis of columns only if no vector then straddles a gap in the output.
    output, first = c.output(), len(columns) - 1
    while first and (
        output.stride(columns[first - 1]) == output.stride(columns[first]) * volume(columns[first : first + 1])
        or product(axis.extent for axis in columns[first:]) % c.lanes == 0
    ):
        first -= 1
    if not has_weights and not _is_contiguous(b, columns[first:]) and b.stride(columns[-1]) == 1:
        # The lines of a padded image are loaded as they are, unless they would leave the vectors half empty.
        first = len(columns) - 1 if volume(columns[-1:]) > c.lanes // 2 else first
    elif has_weights and volume(columns[first:]) < c.lanes:
        # The phases of a transposed convolution are too few, and its filters do better.
        columns, first = [max(columns, key=lambda axis: volume([axis]))] if first else columns, 0
    return GemmView(a_reads, b, scales, has_weights, batch, rows, columns).narrowed(c, rows, columns[first:])
