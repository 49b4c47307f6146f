"""The cycle model: when each instruction starts and ends. It does no arithmetic, and its cycles are simulated."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.runtime.npu.accesses import phases
from tilewright.runtime.npu.costs import MatmulCost, TransferCost, matmul_cost, transfer_cost, vector_cycles
from tilewright.runtime.npu.counters import QUEUES, Counters, Interval, Timing
from tilewright.runtime.npu.hazards import Hazards
from tilewright.runtime.npu.isa import DRAM, Barrier, Load, Mark, Matmul, NpuProgram, Reduce, Store, Vector

__all__ = ["Clock", "Jobs", "Run", "Timing", "count_cycles"]

_QUEUE_OF = {Load: "load", Matmul: "matrix", Vector: "vector", Reduce: "vector", Store: "store"}


class _Job(NamedTuple):
    number: int
    layer: int
    earlier: set[int]
    cost: MatmulCost | TransferCost | int
    moves_activations: bool  # To or from DRAM.


class _Stretch(NamedTuple):
    """A core's instructions from one barrier to the next."""

    queues: dict[str, list[_Job]]
    barrier: int  # The number of the instruction that ends it,
    layer: int  # and the layer that this counts for.


class Jobs:
    """What does not depend on when a program runs: each instruction's queue, its cost, and what it waits for."""

    def __init__(self, program: NpuProgram) -> None:
        self.program, self._layers = program, [0] * len(program.streams)
        self.phases = [list(itertools.starmap(self._stretch, enumerate(phase))) for phase in phases(program)]

    def _stretch(self, core: int, numbers: range) -> _Stretch:
        program, queues = self.program, {queue: list[_Job]() for queue in QUEUES}
        hazards, stream = Hazards(core, program.constant_regions), program.streams[core]
        for number in numbers:
            instruction = stream[number]
            if isinstance(instruction, Mark):
                self._layers[core] = instruction.layer
            elif not isinstance(instruction, Barrier):
                queue, cost = _QUEUE_OF[type(instruction)], _cost(instruction, core, program)
                outside = instruction.source if isinstance(instruction, Load) else instruction.target
                # Transfers finish in order only among those of one latency.
                kind = queue, outside.space, cost.latency if isinstance(cost, TransferCost) else 0
                activations = outside.space == DRAM and outside.base not in program.constant_regions
                earlier = hazards.add(number, instruction, kind)
                queues[queue].append(_Job(number, self._layers[core], earlier, cost, activations))
        return _Stretch(queues, numbers.stop, self._layers[core])


def _cost(
    instruction: Load | Store | Matmul | Vector | Reduce, core: int, program: NpuProgram
) -> MatmulCost | TransferCost | int:
    if isinstance(instruction, Matmul):
        return matmul_cost(instruction, program.hardware)
    if isinstance(instruction, Vector | Reduce):
        return vector_cycles(instruction, program.hardware)
    return transfer_cost(instruction, core, program)


class Clock:
    """The order of events, and the channels that all programs on the machine share.

    Whatever a transfer holds up becomes ready later than it, so the earliest event is never overtaken.
    """

    def __init__(self) -> None:
        self.channel_free: dict[tuple[str, int], int] = defaultdict(int)
        self._events: list[tuple[int, int, str, int, Callable[..., None], tuple[Any, ...]]] = []
        self._count = itertools.count()

    def at(self, cycle: int, action: Callable[..., None], *arguments: Any, core: int = -1, queue: str = "") -> None:
        """Ties go to the lower core, and then to its load."""
        heapq.heappush(self._events, (cycle, core, queue, next(self._count), action, arguments))

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        while self._events and not until():
            cycle, _, _, _, action, arguments = heapq.heappop(self._events)
            action(cycle, *arguments)


def count_cycles(program: NpuProgram) -> Timing:
    """The simulated cycles of a program, which `legality.check_program` must accept."""
    run = Run(Jobs(program), clock := Clock(), 0)
    clock.run()
    return run.counters.timing(run.end, run.intervals)


class Run:
    """A program that starts at some cycle. `done` is called with the one at which it ends."""

    def __init__(self, jobs: Jobs, clock: Clock, start: int, done: Callable[[int], None] = lambda _: None) -> None:
        self.program, self.clock, self.counters = jobs.program, clock, Counters(len(jobs.program.layers))
        self.end, self.requests = start, 0
        self._cores = [_Core(self, number) for number in range(len(jobs.program.streams))]
        self._phases, self._done = deque(jobs.phases), done
        self._issue()
        self.go_on()

    @property
    def intervals(self) -> tuple[tuple[Interval, ...], ...]:
        return tuple(tuple(core.intervals[n] for n in sorted(core.intervals)) for core in self._cores)

    def go_on(self) -> None:
        """Past each barrier before which no transfer waits any more."""
        while not self.requests:
            self.end, phase = max(core.finished for core in self._cores), self._phases.popleft()
            for core, stretch in zip(self._cores, phase):
                core.wait(self.end, stretch if self._phases else None)
            if not self._phases:
                self.clock.at(self.end, self._done)
                return
            self._issue()

    def _issue(self) -> None:
        for core, stretch in zip(self._cores, self._phases[0]):
            core.issue(stretch, self.end)


class _Core:
    def __init__(self, run: Run, number: int) -> None:
        self.run, self.counters, self.number = run, run.counters, run.program.first_core + number
        self.queues: dict[str, deque[_Job]] = {}
        self.free = dict.fromkeys(QUEUES, 0)  # When each queue can start its next instruction.
        self.requesting: set[str] = set()  # The queues that wait for a channel.
        self.intervals: dict[int, Interval] = {}
        self.finished = 0
        self.last_pass = 0  # When the array began its last pass, and so had room for the next weights.

    def issue(self, stretch: _Stretch, now: int) -> None:
        self.free, self.finished, self.last_pass = dict.fromkeys(QUEUES, now), now, now
        self.queues = {queue: deque(jobs) for queue, jobs in stretch.queues.items()}
        self._advance()

    def wait(self, now: int, before: _Stretch | None) -> None:
        """Waits for the other cores, at the barrier behind a stretch, or at the end."""
        arrival = now if before is None else self.finished
        self.counters.idle("idle", self.free["matrix"], arrival)
        if before is not None:
            self.counters.idle("barrier", arrival, now)
            self.intervals[before.barrier] = Interval(before.barrier, "barrier", before.layer, arrival, now, now)

    def _advance(self) -> None:
        """Times every instruction that does not depend on a transfer which has yet to be granted."""
        known, progress = self.intervals.keys(), True
        while progress:
            progress = False
            for queue, jobs in self.queues.items():
                while jobs and queue not in self.requesting and known >= jobs[0].earlier:
                    job = jobs.popleft()
                    if isinstance(cost := job.cost, MatmulCost):
                        self._multiply(job, cost)
                        progress = True
                        continue
                    ready = max([self.free[queue], *[self.intervals[n].finish for n in job.earlier]])
                    if isinstance(cost, int):
                        self._record(job, queue, ready, ready + cost, ready + cost, cost)
                        progress = True
                    else:
                        self.run.clock.at(ready, self._transfer, queue, job, cost, core=self.number, queue=queue)
                        self.requesting.add(queue)
                        self.run.requests += 1

    def _transfer(self, ready: int, queue: str, job: _Job, cost: TransferCost) -> None:
        counts, free, start = self.counters.counts[job.layer], self.run.clock.channel_free, ready
        for channel, chip, moved, cycles in cost.crossings:
            if cycles:
                granted = max(ready, free[channel, chip])
                free[channel, chip], start = granted + cycles, max(start, granted)
                counts[channel] += granted - ready
                counts[f"{channel}_bytes"] += moved
                self.counters.units[channel, chip] += cycles
        if job.moves_activations:
            counts["dram_activation_bytes"] += cost.crossings[0].moved
        end = start + cost.queue_cycles
        self._record(job, queue, start, end, end + cost.latency, cost.queue_cycles)
        self.requesting.remove(queue)
        self.run.requests -= 1
        self._advance()
        self.run.go_on()

    def _multiply(self, job: _Job, cost: MatmulCost) -> None:
        free, ready, cause = self.free["matrix"], self.last_pass, "idle"
        for number in sorted(job.earlier):
            other = self.intervals[number]
            if other.queue != "matrix" and other.finish > ready:
                ready, cause = other.finish, other.queue
        start, busy = max(free, ready + cost.first_weights), cost.passes * cost.rows
        end = start + cost.cycles
        self.counters.idle(cause, free, ready)
        self.counters.idle("weights", max(free, ready), end - busy)
        self._record(job, "matrix", start, end, end, busy)
        self.last_pass = end - cost.rows

    def _record(self, job: _Job, queue: str, start: int, end: int, finish: int, busy: int) -> None:
        self.intervals[job.number] = Interval(job.number, queue, job.layer, start, end, finish)
        self.free[queue] = end
        self.finished = max(self.finished, finish)
        self.counters.counts[job.layer][f"busy_{queue}"] += busy
        self.counters.units[queue, self.number] += busy
