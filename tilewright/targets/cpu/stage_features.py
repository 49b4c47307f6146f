"""What the cost model sees of one stage: its register tile, its traffic through each cache, and its threads."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from collections.abc import Sequence

from tilewright import dtypes
from tilewright.schedule import Stage
from tilewright.schedule.constants import is_constant
from tilewright.schedule.footprints import coverage, extents, iteration_sizes, touched_bytes, unfused
from tilewright.schedule.relations import Split
from tilewright.targets.cpu.cycles import multiply_add_cycles, tile_sizes
from tilewright.targets.cpu.hardware import Cpu
from tilewright.te import nodes
from tilewright.te.expr import Axis
from tilewright.te.index import Var, as_index
from tilewright.te.loops import offset
from tilewright.te.nodes import Load
from tilewright.te.tensor import Tensor

MAX_SIMULATED_TASKS = 32  # For each thread. More than that always balance.
PAGE = 4096
_MAIN_READS = 2


def trips(loops: Sequence[Axis]) -> int:
    return math.prod(axis.extent.typical for axis in loops)


def log2(number: float) -> float:
    return math.log2(max(number, 2**-20))


class StageFeatures:
    def __init__(self, stage: Stage, cpu: Cpu) -> None:
        self.stage, self.cpu, op = stage, cpu, stage.op
        self.work, self.speed = trips(stage.roots), cpu.speed_of(stage.arithmetic) if stage.arithmetic else 1
        self.lanes = cpu.vector_bytes // max(dtypes.itemsize((op.reduction or op.body[0]).dtype), 4)
        self.output = nodes.load(op.outputs[0], [as_index(axis.var) for axis in op.axis])
        self.operands: list[Load] = nodes.loads(op.reduction.sources) if op.reduction else list(op.reads)
        self.loops = [axis for axis in stage.leaves if axis.extent != 1]
        self.vector = [axis for axis in self.loops if stage.kinds.get(axis) == "vectorized"]
        if stage.tensorized:
            self.vector = [axis for axis in self.loops if not axis.is_reduction][-1:]
        # The body is the straight-line code: the loops inside the innermost one that really loops.
        inside = stage.leaves[stage.leaves.index(stage.tensorized[0]) :] if stage.tensorized else self.vector
        self.body = [axis for axis in self.loops if axis in inside]
        for axis in reversed([axis for axis in self.loops if axis not in inside]):
            if stage.kinds.get(axis) != "unrolled":
                break
            self.body.append(axis)
        self.outside = [axis for axis in self.loops if axis not in self.body]
        self.vectors = -(-trips(self.vector) // self.lanes)
        self.rows = [axis for axis in self.body if not axis.is_reduction and axis not in self.vector]
        self.unrolled = trips([axis for axis in self.body if axis.is_reduction and axis not in self.vector])

    def problem(self) -> list[float]:
        """What the kernel computes, which lets one model serve many tasks."""
        op, whole = self.stage.op, coverage(self.stage, self.stage.leaves)
        sizes = sorted((touched_bytes(read, whole) for read in self.operands), reverse=True) + [0, 0]
        return [
            log2(self.work),
            log2(trips(op.reduce_axis)),
            log2(touched_bytes(self.output, whole) / self.cpu.l2),
            log2(sizes[0] / self.cpu.l2),
            log2(sizes[1] / self.cpu.l2),
            len(list(nodes.walk(op.body))),
        ]

    def registers(self) -> list[float]:
        stage, cpu, width = self.stage, self.cpu, trips(self.vector)
        latency = cpu.fma_latency if stage.op.reduction else 0
        rows, unrolled = trips(self.rows), self.unrolled
        accumulators, operations = rows * self.vectors, rows * self.vectors * unrolled
        in_body, in_vector = coverage(stage, self.body), coverage(stage, self.vector)
        loads = scattered = 0.0
        for read in self.operands:
            lanes = math.prod(extents(read, in_vector))
            loads += min(math.prod(extents(read, in_body)) / (min(lanes, self.lanes)), operations * self.lanes)
            scattered += self._scatter(read, in_vector)
        serial_reduction = self._innermost_reduction()
        passes = trips([axis for axis in self.outside if axis.is_reduction]) / trips(serial_reduction)
        splits = [r for r in stage.relations if isinstance(r, Split)]
        waste = {r: trips([r.outer, r.inner]) / r.parent.extent.typical for r in splits}
        return [
            rows,
            self.vectors,
            accumulators,
            (accumulators + self.vectors + 1) / self.cpu.registers,
            width / (self.vectors * self.lanes),
            unrolled,
            log2(operations),
            loads / operations,
            multiply_add_cycles(cpu, 1, loads / operations, latency / accumulators),
            scattered,
            self._scatter(self.output, in_vector),
            log2(trips(self.outside[-1:])),
            log2(trips(serial_reduction) * unrolled),
            log2(passes),
            math.prod(ratio for r, ratio in waste.items() if r.inner in self.body and r.inner not in self.vector),
            math.prod(ratio for r, ratio in waste.items() if r.inner in self.vector),
            math.prod(waste.values()),
            sum(log2(1 + hint.ahead * operations) for hint in stage.prefetches if hint.across is None),
            sum(hint.across is not None for hint in stage.prefetches),
        ]

    def details(self) -> list[float]:
        """What decides among schedules that are alike in the large."""
        stage, shared = self.stage, self._parallel_loops()[1]
        tiles = [trips([axis]) for axis in self.outside if not axis.is_reduction and axis not in shared][::-1] + [1, 1]
        moved = [read for read in stage.moved_to_loops(self.operands) if isinstance(read, Load)]
        strides = [(read, offset(read).stride(axis.var)) for read in moved for axis in self.rows[:1]]
        apart = max((x.typical * dtypes.itemsize(read.dtype) for read, x in strides if x is not None), default=0)
        divided = sum(x is None for _, x in strides)
        weights = [
            read for read in moved if isinstance(read.source, Tensor) and is_constant(stage.schedule[read.source])
        ]
        innermost = [axis for axis in self.outside if not axis.is_reduction][-1:]
        return [
            self.speed,
            stage.tensorized is not None,
            sum(not hint.ahead for hint in stage.prefetches),
            log2(tiles[0]),
            log2(tiles[1]),
            log2(apart),
            log2(math.gcd(apart, PAGE) * trips(self.rows) / PAGE)
            if apart
            else -20,  # Rows that share a set of the cache.
            divided,
            any(axis.var in read.free for read in weights for axis in innermost),
            sum(r.parent.extent.typical % r.count != 0 for r in stage.relations if isinstance(r, Split)),
        ]

    def _scatter(self, read: Load, in_vector: dict[Var, int]) -> float:
        """The cache lines that a row of vectors touches, beyond those that it would if it were contiguous."""
        contiguous = max(trips(self.vector) * dtypes.itemsize(read.dtype), 64)
        return max(log2(touched_bytes(read, in_vector) / contiguous), 0)

    def memory(self) -> list[float]:
        """For each cache, the largest loop nest that fits, and the bytes that each tensor then moves into it."""
        stage, loops = self.stage, unfused(self.stage, self.loops)
        accesses = [self.output, *self.operands]
        levels = [coverage(stage, loops[depth:]) for depth in range(len(loops) + 1)]
        sizes = [[touched_bytes(read, covered) for read in accesses] for covered in levels]
        # Weights come from far away and other operands do not, so each kind has a place of its own.
        weights = {t for t in stage.op.inputs if is_constant(stage.schedule[t])}
        order = sorted(range(1, len(accesses)), key=lambda n: (accesses[n].source in weights, -sizes[0][n]))
        picked = [0, *(order[:1] + order[-1:] or [0] * _MAIN_READS)]
        values: list[float] = []
        for capacity in (self.cpu.l1, self.cpu.l2):
            depth = next((d for d, row in enumerate(sizes) if sum(row) <= capacity), len(loops))
            # The loop just outside streams its new data past what stays, so one more level costs only its footprint.
            outer = max(depth - 1, 0)
            moved = [size * trips(loops[:outer]) * self.lanes / self.work for size in sizes[outer]]
            values += [log2(sum(moved)), *(log2(moved[n]) for n in picked)]
            values += [sum(sizes[depth]) / capacity, log2(sum(sizes[outer]) / capacity)]
        for n in picked[1:]:
            # How far apart two uses of one element are, and how many follow each other at that distance.
            reuse = next(
                (
                    d
                    for d in reversed(range(len(loops)))
                    if sizes[d][n] == sizes[d + 1][n] and loops[d] not in self.body and loops[d].extent != 1
                ),
                None,
            )
            values += (
                [-20, 0] if reuse is None else [log2(sum(sizes[reuse + 1]) / self.cpu.l1), log2(trips([loops[reuse]]))]
            )
        return values

    def threads(self, threads: int) -> list[float]:
        host, parallel = self._parallel_loops()
        tasks = trips(parallel)
        parts = [axis for axis in unfused(host, parallel) if axis.extent != 1]
        # Threads take contiguous ranges, so the outermost part decides which tensors they divide and which they share.
        rest = coverage(self.stage, [axis for axis in unfused(self.stage, self.loops) if axis not in parts[:1]])
        whole = coverage(self.stage, self.stage.leaves)
        shared = sum(
            size for read in self.operands if (size := touched_bytes(read, whole)) == touched_bytes(read, rest)
        )
        return [
            log2(tasks / threads),
            self.balance(threads),
            log2(self.work / self.lanes / tasks),
            log2(shared / self.cpu.l2),
            log2(self.work / self.lanes) * (tasks == 1),
        ]

    def _parallel_loops(self) -> tuple[Stage, list[Axis]]:
        host = self.stage
        while host.attachment:
            host = host.attachment[0]
        return host, [axis for axis in host.leaves if host.kinds.get(axis) == "parallel"]

    def balance(self, threads: int) -> float:
        """The share of the time in which threads are busy, found by playing the thread pool's part."""
        host, parallel = self._parallel_loops()
        if trips(parallel) > MAX_SIMULATED_TASKS * threads:
            return 1
        tasks = [
            math.prod(sizes)
            for sizes in itertools.product(*[iteration_sizes(host, a) for a in unfused(host, parallel)])
        ]
        queues = [deque(tasks[len(tasks) * n // threads : len(tasks) * (n + 1) // threads]) for n in range(threads)]
        clocks = [(0.0, n) for n in range(threads)]
        for _ in tasks:
            time, thread = clocks[0]
            queue = next(queue for queue in queues[thread:] + queues[:thread] if queue)
            heapq.heapreplace(clocks, (time + queue.popleft(), thread))
        return sum(tasks) / (threads * max(clocks)[0])

    def cycles(self) -> tuple[float, float]:
        """For each vector operation, if memory were free: in the innermost loop, and around it."""
        parents = {r.inner: r.parent.extent.typical for r in self.stage.relations if isinstance(r, Split)}

        def tiles(loops: list[Axis]) -> list[tuple[int, float]]:
            """Each size of tile that occurs, and how many there are of it for each element."""
            size, total = trips(loops), math.prod(parents.get(axis, axis.extent.typical) for axis in loops)
            return [(part, count / total) for part, count in tile_sizes(total, size)]

        steps = trips(self._innermost_reduction()) * self.unrolled
        arithmetic = around = 0.0
        for (height, down), (width, across) in itertools.product(tiles(self.rows), tiles(self.vector)):
            vectors, share = -(-width // self.lanes), down * across * self.lanes
            latency = self.cpu.fma_latency + 0.5 if self.stage.op.reduction else 0
            arithmetic += share * multiply_add_cycles(self.cpu, height * vectors, height + vectors, latency)
            around += share * (2 * height * vectors + 12) / steps
        return arithmetic, around

    def _innermost_reduction(self) -> list[Axis]:
        """The loops through which the accumulators stay in registers."""
        return list(itertools.takewhile(lambda axis: axis.is_reduction, reversed(self.outside)))
