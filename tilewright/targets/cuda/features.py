"""What the cost model sees of a GPU schedule: for its largest launch and for all, the occupancy and the traffic.

Coalescing and bank conflicts are counted, by working out the addresses that the first warp asks for.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.schedule import Schedule
from tilewright.schedule.constants import kernel_inputs
from tilewright.schedule.lowering.lower import buffer_of
from tilewright.schedule.lowering.nest import Loop, Nest
from tilewright.schedule.lowering.nests import infer_nests
from tilewright.targets.context import estimate
from tilewright.targets.cuda.hardware import BANKS, MAX_BLOCKS, MAX_REGISTERS, REGISTER_FILE, SECTOR, VECTOR_BYTES, Gpu
from tilewright.te import loops, nodes
from tilewright.te.grid import ON_INDICES
from tilewright.te.index import Index, total
from tilewright.te.loops import BLOCKS, THREADS, WARP, Buffer
from tilewright.te.nodes import Load, Storage

BASE_REGISTERS = 32


class Launch(NamedTuple):
    """Work and traffic are those of one warp."""

    work: float
    blocks: float
    threads: float
    sums: float  # That a thread holds.
    shared_bytes: float
    occupancy: float  # The share of a multiprocessor's threads that are resident.
    waves: float  # Of blocks, to finish the grid.
    last_wave: float  # How full the waves are.
    sectors: float
    coalescing: float  # The share of the fetched bytes that were asked for.
    shared_cycles: float
    conflicts: float  # Those cycles over what they would be with none.
    barriers: float
    pipelined: float
    tensorized: float


COUNT = len(Launch._fields) + 4


def describe(schedule: Schedule, gpu: Gpu) -> tuple[float, ...]:
    nests = infer_nests(schedule, kernel_inputs(schedule))
    roots = [nest for nest in nests if not nest.outer and nest.loops]
    launches = [_launch(root, [n for n in nests if n is root or n.outer[:1] == root.loops[:1]], gpu) for root in roots]

    def in_all(amounts: Sequence[float]) -> float:
        return sum(x * each.blocks * math.ceil(each.threads / WARP) for x, each in zip(amounts, launches))

    largest = max(
        launches, key=lambda each: each.work * each.blocks * each.threads, default=[0.0] * len(Launch._fields)
    )
    totals = [in_all([getattr(each, name) for each in launches]) for name in ("work", "sectors", "shared_cycles")]
    return tuple(math.log2(1 + x) for x in (*largest, len(launches), *totals))


def _count(some: Sequence[Loop], kinds: Sequence[str]) -> int:
    return math.prod(estimate(loop.extent) for loop in some if loop.kind in kinds)


def _launch(root: Nest, nests: Sequence[Nest], gpu: Gpu) -> Launch:
    tensorized = any(nest.stage.tensorized for nest in nests)
    everything = [loop for nest in nests for loop in nest.loops]
    shape = [max((loop.extent.const for loop in everything if loop.kind == tag), default=1) for tag in THREADS]
    shape[0] = WARP if tensorized else shape[0]
    lane = np.arange(min(math.prod(shape), WARP))
    ids = dict(zip(THREADS, np.unravel_index(lane, shape, order="F")))
    buffers = {t: buffer_of(t, n) for n in nests if n.stage.scope == "shared" for t in n.stage.op.outputs}
    private = {t for nest in nests if nest is not root for t in nest.stage.op.outputs} - buffers.keys()

    work, traffic, barriers = 0.0, Counter[str](), 0
    for nest in nests:
        around = (*nest.outer, *nest.loops)
        share = WARP * 8 if nest.stage.tensorized else 1  # A warp does those loops, and many steps at once.
        work += (
            _count(around, ("serial", "unrolled", "vectorized", "vthread")) * len(list(nodes.walk(nest.body))) / share
        )
        barriers += _count(nest.outer, ("serial",)) * (nest.stage.scope == "shared") * (1 + (nest.stage.copies == 1))
        for access in _accesses(nest):
            if access.source not in private and not access.children:
                traffic += _traffic(access, around, ids, buffers)
    first = next((n for n, loop in enumerate(root.loops) if loop.reduces), 0)
    sums = math.prod(
        loop.extent.const
        for loop in root.loops[first:]
        if not loop.axis.is_reduction and not loop.kind.startswith(("block", "thread"))
    )
    sums //= WARP if tensorized else 1
    blocks, threads = _count(root.loops, BLOCKS), math.prod(shape)
    shared = sum(buffer.nbytes.const * buffer.copies for buffer in buffers.values())
    registers = min(2 * sums + BASE_REGISTERS, MAX_REGISTERS)
    limits = (
        gpu.threads_per_multiprocessor // threads,
        REGISTER_FILE // (registers * threads),
        gpu.shared_bytes // max(shared, 1),
    )
    resident = max(min(MAX_BLOCKS, *limits), 1)
    waves = blocks / (resident * gpu.multiprocessors)
    return Launch(
        work,
        blocks,
        threads,
        sums,
        shared,
        resident * threads / gpu.threads_per_multiprocessor,
        waves,
        waves / math.ceil(waves) if waves else 0,
        traffic["sectors"],
        traffic["bytes"] / max(traffic["sectors"] * SECTOR, 1),
        traffic["cycles"],
        traffic["cycles"] / max(traffic["least cycles"], 1),
        barriers,
        max((buffer.copies - 1 for buffer in buffers.values()), default=0),
        tensorized,
    )


def _accesses(nest: Nest) -> Iterator[Load]:
    yield from nodes.loads(nest.body)
    yield from (nodes.load(tensor, nest.element) for tensor in nest.stage.op.outputs)


def _traffic(
    access: Load, around: Sequence[Loop], ids: Mapping[str, Array], buffers: Mapping[Storage, Buffer]
) -> Counter[str]:
    buffer, size = buffers.get(access.source), dtypes.itemsize(access.dtype)
    offset: Index = total(i * s for i, s in zip(access.indices, buffer.strides)) if buffer else loops.offset(access)
    positions = {loop.var: ids[loop.kind] for loop in around if loop.kind in THREADS}
    starts = np.atleast_1d(offset.evaluate(lambda var: positions.get(var, 0), ON_INDICES)) * size  # type: ignore[arg-type]
    # Unrolled copies that ask for the same element share a load, and neighbouring ones may be one vector.
    moving = [
        loop for loop in around if loop.var in offset.free and loop.var not in positions and loop.kind not in BLOCKS
    ]
    lanes = max(
        (loop.extent.const for loop in moving if loop.kind != "serial" and offset.stride(loop.var) == 1), default=1
    )
    width = min(lanes * size, VECTOR_BYTES)
    requests = math.prod(loop.extent.const for loop in moving) * size / width
    touched = np.unique(starts[:, None] + np.arange(0, width, min(size, 4)))
    if buffer is None:
        sectors, asked = len(np.unique(touched // SECTOR)), len(touched) * min(size, 4)
        return Counter(sectors=math.ceil(requests * sectors), bytes=math.ceil(requests * asked))
    words = np.unique(touched // 4)
    cycles, least = int(np.bincount(words % BANKS).max()), -(-len(words) // BANKS)
    cycles = least if buffer.swizzled else cycles
    return Counter({"cycles": math.ceil(requests * cycles), "least cycles": math.ceil(requests * least)})
