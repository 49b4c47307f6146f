"""What the cycle model reports, for a whole program and for each of its layers."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

QUEUES = ("load", "matrix", "vector", "store")
# Why an array stood still. These and the matrix queues' busy cycles add up to the cycles of all cores.
ARRAY_STALLS = ("load", "vector", "store", "barrier", "weights", "idle")
CHANNELS = ("dram", "link", "chip_link")
STALLS = (*ARRAY_STALLS, *CHANNELS)  # The last three are cycles that transfers waited for their channel.


class Interval(NamedTuple):
    """An instruction holds its queue from `start` to `end`. Its result is there at `finish`."""

    number: int  # In its core's stream.
    queue: str  # One of QUEUES, or "barrier".
    layer: int
    start: int
    end: int
    finish: int


@dataclass(frozen=True)
class LayerTiming:
    """Simulated cycles. `busy`, by queue, and `stalls`, by cause, are summed over the cores."""

    cycles: int
    dram_bytes: int
    dram_activation_bytes: int
    link_bytes: int
    chip_link_bytes: int
    busy: dict[str, int]
    stalls: dict[str, int]


@dataclass(frozen=True)
class Timing(LayerTiming):
    layers: tuple[LayerTiming, ...]
    intervals: tuple[tuple[Interval, ...], ...] = field(repr=False)  # For each core. Marks have none.
    # The busy cycles of each unit: a queue with the number of its core on the machine, or a channel with its chip's.
    units: Counter[tuple[str, int]] = field(repr=False)


class Counters:
    def __init__(self, layers: int) -> None:
        self._layers = layers
        self._idle: list[tuple[str, int, int]] = []
        self.counts: dict[int, Counter[str]] = defaultdict(Counter)  # By layer.
        self.units: Counter[tuple[str, int]] = Counter()

    def idle(self, cause: str, start: int, end: int) -> None:
        if end > start:
            self._idle.append((cause, start, end))

    def timing(self, cycles: int, intervals: tuple[tuple[Interval, ...], ...]) -> Timing:
        # A layer owns the time from the end of the one before to its own end, and the arrays' stalls in that time.
        finishes = [0] * max(self._layers, max(self.counts, default=0) + 1)
        for stream in intervals:
            for interval in stream:
                if interval.queue != "barrier" and interval.finish > finishes[interval.layer]:
                    finishes[interval.layer] = interval.finish
        ends = list(accumulate(finishes, max))
        for cause, start, end in self._idle:
            while start < end:
                layer = bisect_right(ends, start)
                self.counts[layer][cause] += min(end, ends[layer]) - start
                start = ends[layer]
        layers = [_summary(ends[n] - (ends[n - 1] if n else 0), self.counts[n]) for n in range(self._layers)]
        total = _summary(cycles, sum(self.counts.values(), Counter()))
        return Timing(**vars(total), layers=tuple(layers), intervals=intervals, units=self.units)


def _summary(cycles: int, counts: Counter[str]) -> LayerTiming:
    return LayerTiming(
        cycles,
        counts["dram_bytes"],
        counts["dram_activation_bytes"],
        counts["link_bytes"],
        counts["chip_link_bytes"],
        {queue: counts[f"busy_{queue}"] for queue in QUEUES},
        {cause: counts[cause] for cause in STALLS},
    )
