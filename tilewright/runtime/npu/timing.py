"""The cycle model: when each instruction starts and ends. It does no arithmetic, and its cycles are simulated."""

from __future__ import annotations

import heapq
from collections import deque
from typing import NamedTuple

from tilewright.runtime.npu.accesses import phases
from tilewright.runtime.npu.costs import TransferCost, matmul_cost, transfer_cost, vector_cycles
from tilewright.runtime.npu.counters import QUEUES, Counters, Interval, Timing
from tilewright.runtime.npu.hazards import Hazards
from tilewright.runtime.npu.isa import DRAM, Barrier, Load, Mark, Matmul, NpuProgram, Reduce, Store, Vector

__all__ = ["Timing", "count_cycles"]

_QUEUE_OF = {Load: "load", Matmul: "matrix", Vector: "vector", Reduce: "vector", Store: "store"}


class _Job(NamedTuple):
    number: int
    instruction: Load | Store | Matmul | Vector | Reduce
    layer: int
    earlier: set[int]


class _Request(NamedTuple):
    """A transfer that is ready. Requests sort in the order in which they are granted."""

    ready: int
    core: int
    queue: str  # "load" sorts before "store".
    job: _Job
    cost: TransferCost


def count_cycles(program: NpuProgram) -> Timing:
    """The simulated cycles of a program, which `legality.check_program` must accept."""
    counters, now = Counters(len(program.layers)), 0
    requests: list[_Request] = []
    cores = [_Core(program, number, counters, requests) for number in range(len(program.streams))]
    channel_free = {"dram": 0, "link": 0}
    stretches = phases(program)
    for phase in stretches:
        for core, numbers in zip(cores, phase):
            core.issue(numbers, now)
        # Whatever a transfer holds up becomes ready later than it, so the earliest request is never overtaken.
        while requests:
            request = heapq.heappop(requests)
            start, cost = request.ready, request.cost
            if cost.channel_cycles:
                start = max(start, channel_free[cost.channel])
                channel_free[cost.channel] = start + cost.channel_cycles
            cores[request.core].transfer(request, start)
        now = max(core.finished for core in cores)
        for core, numbers in zip(cores, phase):
            core.wait(now, barrier=None if phase is stretches[-1] else numbers.stop)
    return counters.timing(now, tuple(tuple(core.intervals[n] for n in sorted(core.intervals)) for core in cores))


class _Core:
    def __init__(self, program: NpuProgram, number: int, counters: Counters, requests: list[_Request]) -> None:
        self.program, self.number, self.counters, self.requests = program, number, counters, requests
        self.queues: dict[str, deque[_Job]] = {queue: deque() for queue in QUEUES}
        self.free = dict.fromkeys(QUEUES, 0)  # When each queue can start its next instruction.
        self.requesting: set[str] = set()  # The queues that wait for a channel.
        self.intervals: dict[int, Interval] = {}
        self.layer = self.finished = 0
        self.last_pass = 0  # When the array began its last pass, and so had room for the next weights.

    def issue(self, numbers: range, now: int) -> None:
        """Fills the queues with the instructions up to the next barrier."""
        self.free, self.finished, self.last_pass = dict.fromkeys(QUEUES, now), now, now
        hazards, stream = Hazards(self.number, self.program.constant_regions), self.program.streams[self.number]
        for number in numbers:
            instruction = stream[number]
            if isinstance(instruction, Mark):
                self.layer = instruction.layer
            elif not isinstance(instruction, Barrier):
                queue = _QUEUE_OF[type(instruction)]
                # DRAM and the link have different latencies, so transfers finish in order only within each.
                kind = queue, (instruction.source if isinstance(instruction, Load) else instruction.target).space
                self.queues[queue].append(_Job(number, instruction, self.layer, hazards.add(number, instruction, kind)))
        self._advance()

    def transfer(self, request: _Request, start: int) -> None:
        ready, _, queue, job, cost = request
        end = start + cost.queue_cycles
        self._record(job, queue, start, end, end + cost.latency, cost.queue_cycles)
        counts = self.counters.counts[job.layer]
        counts[cost.channel] += start - ready
        counts[f"{cost.channel}_bytes"] += cost.moved
        outside = job.instruction.source if isinstance(job.instruction, Load) else job.instruction.target
        if outside.space == DRAM and outside.base not in self.program.constant_regions:
            counts["dram_activation_bytes"] += cost.moved
        self.requesting.remove(queue)
        self._advance()

    def wait(self, now: int, barrier: int | None) -> None:
        """Waits for the other cores, at the instruction `barrier` or at the end."""
        arrival = now if barrier is None else self.finished
        self.counters.idle("idle", self.free["matrix"], arrival)
        if barrier is not None:
            self.counters.idle("barrier", arrival, now)
            self.intervals[barrier] = Interval(barrier, "barrier", self.layer, arrival, now, now)

    def _advance(self) -> None:
        """Times every instruction that does not depend on a transfer which has yet to be granted."""
        hardware, known, progress = self.program.hardware, self.intervals.keys(), True
        while progress:
            progress = False
            for queue, jobs in self.queues.items():
                while jobs and queue not in self.requesting and known >= jobs[0].earlier:
                    job = jobs.popleft()
                    instruction = job.instruction
                    if isinstance(instruction, Matmul):
                        self._multiply(job, instruction)
                        progress = True
                        continue
                    ready = max([self.free[queue], *[self.intervals[n].finish for n in job.earlier]])
                    if isinstance(instruction, (Vector, Reduce)):
                        cycles = vector_cycles(instruction, hardware)
                        self._record(job, queue, ready, ready + cycles, ready + cycles, cycles)
                        progress = True
                    else:
                        cost = transfer_cost(instruction, self.number, hardware)
                        heapq.heappush(self.requests, _Request(ready, self.number, queue, job, cost))
                        self.requesting.add(queue)

    def _multiply(self, job: _Job, matmul: Matmul) -> None:
        cost, free = matmul_cost(matmul, self.program.hardware), self.free["matrix"]
        ready, cause = self.last_pass, "idle"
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
