"""Several inputs in flight. Each group of cores, and the host, works on one at a time, and all share the channels."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tilewright.runtime.npu.isa import NpuProgram
from tilewright.runtime.npu.timing import Clock, Jobs, Run

HOST = -1  # A worker is the host, or the first core of a group.
SETTLING, MEASURED = 3, 4  # Results that come before the steady state, and those whose distances are averaged.


@dataclass
class Visit:
    """One step's work on one input."""

    input: int
    step: int
    worker: int
    start: int
    end: int | None = None  # None if the simulation ended first.
    run: Run | None = None  # None on the host.


@dataclass(frozen=True)
class SteadyState:
    interval: int  # Cycles from one result to the next.
    visits: Sequence[Visit]  # Those that have ended, in the order of their starts.


def steady_state(steps: Sequence[NpuProgram | int], *, overlaps: bool = True) -> SteadyState:
    """A step is a program, or cycles of the host's. Inputs never run out, and each has buffers of its own.

    Without `overlaps` an input waits for the result of the one before, as it must if the model has state.
    """
    line = _Line(steps, overlaps)
    line.clock.run(until=lambda: len(line.results) >= SETTLING + MEASURED)
    if not line.results:
        return SteadyState(0, ())
    measured = -((line.results[SETTLING - 1] - line.results[-1]) // MEASURED)
    # Results may come in a bunch, but never for long faster than the busiest channel or worker allows.
    ended, workers = [each for each in line.visits if each.end is not None], Counter[int]()
    for step, worker in {each.step: each.worker for each in ended}.items():
        workers[worker] += min((each.end or 0) - each.start for each in ended if each.step == step)
    channels = sum((x.run.counters.units for x in line.visits if x.run and x.input == 0), Counter[tuple[str, int]]())
    return SteadyState(max([measured, *channels.values(), *workers.values()]), ended)


class _Line:
    def __init__(self, steps: Sequence[NpuProgram | int], overlaps: bool) -> None:
        self.clock, self.visits, self.results = Clock(), list[Visit](), list[int]()
        self._steps = [step if isinstance(step, int) else Jobs(step) for step in steps]
        self._workers = [HOST if isinstance(step, int) else step.first_core for step in steps]
        self._waiting: dict[int, list[tuple[int, int]]] = defaultdict(list)  # Inputs and their steps, the oldest first.
        self._busy: set[int] = set()
        self._in_flight = len(set(self._workers)) + 1 if overlaps else 1
        for number in range(self._in_flight if steps else 0):
            self._offer(number, 0)
        self._start(0)

    def _offer(self, number: int, step: int) -> None:
        heapq.heappush(self._waiting[self._workers[step]], (number, step))

    def _start(self, now: int) -> None:
        for worker, waiting in self._waiting.items():
            if waiting and worker not in self._busy:
                self._busy.add(worker)
                self.visits.append(visit := Visit(*heapq.heappop(waiting), worker, now))
                if isinstance(work := self._steps[visit.step], int):
                    self.clock.at(now + work, self._end, visit)
                else:
                    visit.run = Run(work, self.clock, now, partial(self._end, visit=visit))

    def _end(self, now: int, visit: Visit) -> None:
        visit.end = now
        self._busy.remove(visit.worker)
        if visit.step + 1 < len(self._steps):
            self._offer(visit.input, visit.step + 1)
        else:
            self.results.append(now)
            self._offer(visit.input + self._in_flight, 0)
        self._start(now)
