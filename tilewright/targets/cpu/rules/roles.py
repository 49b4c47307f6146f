"""Recognising a contraction: a matmul, a convolution, or whatever else reuses each element of its operands.

All are a batch of matrix products. *Columns* are the axes that only one operand, the *panel*, moves with; *rows*
are those that it does not move with.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.relay_like.patterns import slides
from tilewright.schedule.constants import is_constant
from tilewright.targets.context import Access, volume
from tilewright.targets.cpu.rules.context import Context
from tilewright.te.expr import Axis
from tilewright.te.index import product


@dataclass(frozen=True)
class Roles:
    panel: Access
    others: list[Access]
    batch: list[Axis]
    rows: list[Axis]
    columns: list[Axis]
    has_weights: bool  # The panel is constant, so packing it is free.
    companions: list[Access]  # Smaller constants that move as the panel does, such as the scales of quantised weights.


def match(c: Context) -> Roles | None:
    """The roles of the loops, if the stage is a contraction."""
    operands = c.operands() if c.reducing else []
    if len(operands) < 2 or not c.spatial:
        return None
    candidates = [roles for panel in operands if (roles := _roles(c, panel, operands))]
    natural = next((roles for roles in candidates if c.spatial[-1] in roles.columns), None)
    # Vectors along the output's last axis store best. But weights pack for free, and if the reduction is long
    # enough, that is worth storing lane by lane.
    weights = [r for r in candidates if r is not natural and r.has_weights and volume(r.columns) >= c.lanes]
    if weights and natural and not natural.has_weights:
        better = volume(c.reducing) >= 64 or volume(natural.columns) < c.lanes
        return (
            weights[0]
            if c.choose("vectors", ("output", "weights"), "weights" if better else "output") == "weights"
            else natural
        )
    if natural and not natural.has_weights and volume(natural.rows) < 4:
        needs_packing = natural.panel.stride(c.spatial[-1]) != 1 or any(slides(c.op, natural.panel.original))
        if needs_packing:
            return None  # With so few rows, that would cost as much as the product.
    return natural or next(iter(weights), None)


def _roles(c: Context, panel: Access, operands: list[Access]) -> Roles | None:
    has_weights, others = is_constant(c.schedule[panel.tensor]), [each for each in operands if each is not panel]
    companions = [
        each
        for each in (others if has_weights else ())
        if all(each.moves_with(axis) == panel.moves_with(axis) for axis in c.spatial)
        and len(each.offset.free) < len(panel.offset.free)
        and is_constant(c.schedule[each.tensor])
    ]
    if not (others := [each for each in others if each not in companions]):
        return None
    columns = [axis for axis in c.spatial if panel.moves_with(axis) and not any(o.moves_with(axis) for o in others)]
    if not columns:
        return None
    # Several axes make one axis of columns only if no vector then straddles a gap in the output.
    output, first = c.output(), len(columns) - 1
    while first and (
        output.stride(columns[first - 1]) == output.stride(columns[first]) * volume(columns[first : first + 1])
        or product(axis.extent for axis in columns[first:]) % c.lanes == 0
    ):
        first -= 1
    rows = [axis for axis in c.spatial if not panel.moves_with(axis)]
    columns = columns[first:]
    batch = [axis for axis in c.spatial if axis not in rows + columns]
    return Roles(panel, others, batch, rows, columns, has_weights, companions)
