"""The roofline and the memory plan, as SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.reports.charts import BOTTOM, LEFT, RIGHT, TOP, Plot, Scale, count_scale, log_scale
from tilewright.reports.kernel_table import shortened
from tilewright.reports.markup import text
from tilewright.reports.profile.findings import Roofs, Row
from tilewright.runtime import abi
from tilewright.runtime.program import Program

if TYPE_CHECKING:
    from tilewright.tools.anatomy import ArenaTensor

SHADES = 3


def size(nbytes: float) -> str:
    scale, unit = next(pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")) if max(nbytes, 1) >= pair[0])
    return f"{float(f'{nbytes / scale:.3g}'):g} {unit}"


def tooltip(row: Row) -> str:
    lines = f"{row.step} {row.name}", f"{row.time}, {row.share:.1%}", shortened(row.nodes), row.reason
    return "<title>" + "\n".join(text(line) for line in lines if line) + "</title>"


def roofline(rows: Sequence[Row], roofs: Roofs) -> str:
    """A dot for each row that has a point, whose area shows its share of the latency."""
    points = [(row, row.point) for row in rows if row.point]
    xs, ys = [x for _, (x, _) in points], [y for _, (_, y) in points]
    if peak := roofs.peak:
        ridges = [peak / gbps for gbps in roofs.bandwidths.values()]
        xs, ys = [*xs, min(ridges) / 10, max(ridges) * 4], [*ys, peak / 8, peak * 1.2]
    x, y = (log_scale([min(values) / 1.2, max(values) * 1.2], "{:,g}".format) for values in (xs, ys))
    plot, marks = Plot(x, y), []
    if peak:
        marks.append(plot.line([(min(ridges), peak), (x.high, peak)], "roof"))
        label = f"{peak:,.0f} {roofs.unit}"
        marks.append(f'<text class="left" x="{RIGHT}" y="{y.place(peak, BOTTOM, TOP)}" dy="-6">{label}</text>')
        marks += [_slope(plot, n, name, gbps, peak) for n, (name, gbps) in enumerate(roofs.bandwidths.items())]
    for row, (intensity, rate) in sorted(points, key=lambda pair: -pair[0].share):
        centre = f'cx="{x.place(intensity, LEFT, RIGHT)}" cy="{y.place(rate, BOTTOM, TOP)}"'
        marks.append(f'<circle {centre} r="{2.5 + 12 * math.sqrt(min(row.share, 1)):.1f}">{tooltip(row)}</circle>')
    return plot.svg(f"{roofs.operations} per byte", roofs.unit, *marks)


def _slope(plot: Plot, number: int, name: str, gbps: float, peak: float) -> str:
    """The roof of one level of memory. Its label stands in the corner above the roofs, where nothing else can."""
    start = max(plot.x.low, plot.y.low / gbps)
    shade = f"shade{number % SHADES}"
    label = f'<text class="legend {shade}" x="{LEFT + 8}" y="{TOP + 12 + 14 * number}">{name} {gbps:.0f} GB/s</text>'
    return plot.line([(start, start * gbps), (peak / gbps, peak)], f"roof {shade}") + label


def memory_plan(tensors: Sequence[ArenaTensor], steps: int, arena_bytes: int) -> str:
    """A rectangle for each tensor: as wide as its life, and as tall as its bytes."""
    plot, marks = _arena(steps, arena_bytes), []
    for number, each in enumerate(tensors):
        left, right = (plot.x.place(step, LEFT, RIGHT) for step in (each.steps.start, each.steps.stop))
        bottom, top = (plot.y.place(offset, BOTTOM, TOP) for offset in (each.offset, each.offset + each.nbytes))
        about = f"{each.type}: {size(each.nbytes)} at {each.offset:,}, steps {each.steps[0]} to {each.steps[-1]}"
        marks.append(
            f'<rect class="tenant shade{number % SHADES}" x="{left}" y="{top}" width="{max(right - left, 0.5):.1f}" '
            f'height="{max(bottom - top, 1):.1f}"><title>{text(about)}</title></rect>'
        )
    return plot.svg("step", "offset in the arena", *marks)


def arena_offsets(program: Program) -> str:
    """All that a compiled model says of its plan: where in the arena each step's arguments start."""
    steps = program.steps
    points = [(n + 0.5, at) for n, step in enumerate(steps) for base, at in step.arguments if base == abi.ARENA]
    plot = _arena(len(steps), program.arena_bytes)
    return plot.svg("step", "offset in the arena", plot.dots(points, "record")) if points else ""


def _arena(steps: int, nbytes: int) -> Plot:
    offsets = count_scale(max(nbytes, 1))
    return Plot(count_scale(steps), Scale(0, offsets.high, False, {tick: size(tick) for tick in offsets.ticks}))
