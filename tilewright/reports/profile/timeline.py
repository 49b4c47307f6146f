"""The NPU's simulated timeline, as SVG. Its size does not depend on the number of instructions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tilewright.dtypes import Array
from tilewright.reports.charts import count_scale
from tilewright.reports.profile.findings import Row
from tilewright.reports.profile.plots import SHADES, tooltip
from tilewright.runtime.npu.counters import QUEUES

if TYPE_CHECKING:
    from tilewright.runtime.cycles import NpuProfile

LEFT, COLUMNS, MARGIN = 100, 960, 40
PITCH, TRACK = 22, 17


def timeline(profile: NpuProfile, cores: int, rows: Sequence[Row], links: Sequence[str]) -> str:
    """A track of the layers, and one for each queue of each core, as tall as the share of time that it is held."""
    scale = count_scale(max(profile.total.cycles, 1))

    def place(cycle: float) -> float:
        return scale.place(cycle, LEFT, LEFT + COLUMNS)

    ends = list(itertools.accumulate((layer.figures.cycles for layer in profile.layers), initial=0))
    layers = [
        f'<a href="{links[row.step]}">{tooltip(row)}'
        f'<rect class="{"mark" if row.reason else f"tenant shade{row.step % SHADES}"}" x="{place(ends[row.step])}" '
        f'width="{max(place(ends[row.step + 1]) - place(ends[row.step]), 2):.1f}" height="{TRACK}"/></a>'
        for row in sorted(rows, key=lambda row: bool(row.reason))  # The marks lie on top.
    ]
    tracks = {"layers": "".join(layers)}
    for core, queue in itertools.product(range(cores), QUEUES):
        heights = np.round(TRACK * (1 - busy_shares(_spans(profile, core, queue), scale.high, COLUMNS)), 1)
        outline = "".join(f"V{height:g}h{len(list(run))}" for height, run in itertools.groupby(heights))
        tracks[f"core {core} {queue}"] = f'<path class="queue {queue}" d="M{LEFT} {TRACK}{outline}V{TRACK}z"/>'
    bottom = len(tracks) * PITCH
    parts = [
        f'<path class="grid" d="M{place(tick)} 0V{bottom}"/><text x="{place(tick)}" y="{bottom + 14}">{label}</text>'
        for tick, label in scale.ticks.items()
    ]
    parts += [
        f'<g transform="translate(0 {n * PITCH})"><text class="left" x="{LEFT - 8}" y="13">{name}</text>'
        f'<path class="grid" d="M{LEFT} {TRACK}h{COLUMNS}"/>{marks}</g>\n'
        for n, (name, marks) in enumerate(tracks.items())
    ]
    return (
        f'<svg class="wide" viewBox="0 0 {LEFT + COLUMNS + MARGIN} {bottom + 38}" role="img" aria-label="Timeline">'
        f'{"".join(parts)}<text x="{LEFT + COLUMNS // 2}" y="{bottom + 33}">simulated cycles</text></svg>'
    )


def busy_shares(spans: Sequence[tuple[int, int]], cycles: float, columns: int) -> Array:
    """How much of each column the spans cover. They are in order, and do not overlap."""
    times = np.array([(0, 0), *spans], np.float64)
    lengths = times[:, 1] - times[:, 0]
    busy_so_far = np.stack([np.cumsum(lengths) - lengths, np.cumsum(lengths)], axis=1)
    at_borders = np.interp(np.linspace(0, cycles, columns + 1), times.ravel(), busy_so_far.ravel())
    shares: Array = np.clip(np.diff(at_borders) * columns / cycles, 0, 1)
    return shares


def _spans(profile: NpuProfile, core: int, queue: str) -> list[tuple[int, int]]:
    numbers = [(each.timing.intervals, core - each.program.first_core, start) for each, start in profile.runs]
    runs = [(intervals[n], start) for intervals, n, start in numbers if 0 <= n < len(intervals)]
    return [(start + x.start, start + x.end) for intervals, start in runs for x in intervals if x.queue == queue]
