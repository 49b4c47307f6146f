"""Measuring the most that this machine can do: its float32 FMA peak, and how fast it reads each level of memory."""

from __future__ import annotations

import itertools
import math
import statistics
import time

import numpy as np

from tilewright import te
from tilewright.autotune.roofline import Level, Roofline
from tilewright.driver.kernel import build
from tilewright.dtypes import Array
from tilewright.runtime.host import usable_cores
from tilewright.runtime.memory import allocate
from tilewright.schedule import Schedule
from tilewright.targets.cpu.hardware import host
from tilewright.te.builder import LoopBuilder, View

MIB = 1 << 20
ROUNDS, ROUND_SECONDS = 4, 0.015
STEPS, TASKS_PER_THREAD = 20_000, 8
SUMS = 8  # Vectors that a read is added into, so that no load waits for an addition.
# What a core reads in one call, from a cache and from memory. That takes about half a millisecond: long enough to
# hide the cost of the call, and short enough that most calls on a busy machine are not interrupted.
CACHED_BYTES, STREAMED_BYTES = 48 * MIB, 8 * MIB
MEMORY_PROBE_BYTES = 64 * MIB, 512 * MIB  # The least and the most, whatever size the last cache claims to have.


class RooflineMeter:
    """Other work on the machine can only lower a rate, so each is the best that this has seen in any round."""

    def __init__(self, threads: int) -> None:
        cpu, cores = host(), min(threads, usable_cores())
        l2 = cores * cpu.l2
        l3 = l2 + cpu.l3
        beyond = max(min(max(4 * l3, MEMORY_PROBE_BYTES[0]), MEMORY_PROBE_BYTES[1]), 2 * l2)
        # A cache is measured well inside its capacity: virtual machines share the last one with their neighbours.
        sizes = {"L2": (l2, l2 // 2), "L3": (l3, min(4 * l2, (l2 + l3) // 2)), "memory": (math.inf, beyond)}
        self._peak, self._gflops = Peak(threads), 0.0
        self._reads = {name: (capacity, Bandwidth(threads, size)) for name, (capacity, size) in sizes.items()}
        self._gbps = dict.fromkeys(sizes, 0.0)

    def measure(self) -> Roofline:
        for _ in range(ROUNDS):
            self._gflops = max(self._gflops, self._peak.gflops(ROUND_SECONDS))
            for name, (_, read) in self._reads.items():
                self._gbps[name] = max(self._gbps[name], read.gbps(ROUND_SECONDS))
        # What fits into a cache also fits into the next, so it can be read at least as fast as from there.
        rates = list(self._gbps.values())
        levels = [Level(name, capacity, max(rates[n:])) for n, (name, (capacity, _)) in enumerate(self._reads.items())]
        return Roofline(self._gflops, tuple(levels))


class Peak:
    """A loop of independent float32 multiply-adds that never touch memory."""

    def __init__(self, threads: int) -> None:
        cpu = host()
        lanes, chains = cpu.vector_bytes // 4, cpu.registers * 3 // 4
        tasks = TASKS_PER_THREAD * min(threads, usable_cores())
        start = te.placeholder((chains, lanes), name="start")

        def spin(b: LoopBuilder, ins: list[View], outs: list[View]) -> None:
            with b.for_range(0, tasks, kind="parallel") as task:
                b.call_llvm(_chains(chains, lanes), "chains", outs[0], ins[0], task)

        out = te.extern((tasks, lanes), [start], spin)
        self._kernel = build(Schedule([out.op]), [start, out], threads=threads)
        self._arrays = np.full((chains, lanes), 1e-6, np.float32), np.empty((tasks, lanes), np.float32)
        self._flops = 2 * lanes * chains * STEPS * tasks

    def gflops(self, seconds: float = 0.05) -> float:
        return self._flops / self._kernel.time(*self._arrays, seconds=seconds) / 1e9


class Bandwidth:
    """Each core sums its own share of about `nbytes`: a small one many times a call, a large one a part a call."""

    def __init__(self, threads: int, nbytes: int) -> None:
        tasks, lanes = min(threads, usable_cores()), host().vector_bytes // 4
        row_bytes = SUMS * lanes * 4
        parts = -(-nbytes // (tasks * STREAMED_BYTES))
        rows = max(nbytes // (parts * tasks * row_bytes), 1)
        passes = CACHED_BYTES // (rows * row_bytes) if parts == 1 else 1

        shape = (tasks, rows, SUMS, lanes)
        data = te.placeholder(shape, name="data")
        again, row = te.reduce_axis((0, passes), "again"), te.reduce_axis((0, rows), "row")
        sums = te.compute((tasks, SUMS, lanes), lambda t, v, lane: te.sum(data[t, row, v, lane], axis=[again, row]))
        schedule = Schedule([sums.op])
        stage, (task, vector, lane) = schedule[sums], sums.op.axis
        stage.reorder(task, again, row, vector, lane)
        stage.parallel(task)
        stage.unroll(vector)
        stage.vectorize(lane)
        self._kernel = build(schedule, [data, sums], threads=threads)

        array: Array = np.ndarray((parts, *shape), np.float32, allocate(parts * tasks * rows * row_bytes))
        array.fill(1)  # Pages that were never written are all one page of zeros, which stays in the cache.
        self._parts, self._sums = itertools.cycle(array), np.empty(sums.shape, np.float32)
        self._nbytes = passes * array.nbytes // parts

    def gbps(self, seconds: float = 0.05) -> float:
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while (start := time.perf_counter()) < deadline or not times:
            self._kernel(next(self._parts), self._sums)
            times.append(time.perf_counter() - start)
        return self._nbytes / statistics.median(times) / 1e9


def _chains(count: int, lanes: int) -> str:
    """Each chain is x += x * a, from a start of its own, so that no compiler can merge two.

    Arm can only add onto the destination, and would need a move for any other form. A small `a` keeps x finite.
    """
    vector, each = f"<{lanes} x float>", range(count)
    fma = f"@llvm.fmuladd.v{lanes}f32"
    lines = [
        f"declare {vector} {fma}({vector}, {vector}, {vector})",
        "define void @chains(ptr %out, ptr %start, i64 %task) {",
        "entry:",
        *(
            f"%at{n} = getelementptr {vector}, ptr %start, i64 {n}\n%s{n} = load {vector}, ptr %at{n}, align 4"
            for n in each
        ),
        "br label %loop\nloop:",
        "%i = phi i64 [0, %entry], [%next, %loop]",
        *(f"%x{n} = phi {vector} [%s{n}, %entry], [%y{n}, %loop]" for n in each),
        *(f"%y{n} = call {vector} {fma}({vector} %x{n}, {vector} %s0, {vector} %x{n})" for n in each),
        f"%next = add i64 %i, 1\n%more = icmp slt i64 %next, {STEPS}\nbr i1 %more, label %loop, label %done\ndone:",
        f"%sum0 = fadd {vector} %y0, %y0",
        *(f"%sum{n} = fadd {vector} %sum{n - 1}, %y{n}" for n in each[1:]),
        f"%row = getelementptr {vector}, ptr %out, i64 %task",
        f"store {vector} %sum{count - 1}, ptr %row, align 4\nret void\n}}",
    ]
    return "\n".join(lines)
