"""The tiles of a matrix product that fit a GPU, and an estimate of the time that each takes."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tilewright.targets.cuda.hardware import MAX_BLOCKS, MAX_REGISTERS, REGISTER_FILE, VECTOR_BYTES, Gpu
from tilewright.te.loops import WARP

LATENCY = 600  # Cycles of a fetch that nothing hides.
LAUNCH = 4000  # Cycles of a further launch.
FETCH_BYTES_PER_CYCLE = 32  # Of one multiprocessor, from the second cache.


@dataclass(frozen=True)
class Product:
    gpu: Gpu
    batch: int
    rows: int
    columns: int
    steps: int
    itemsize: int  # Of the factors.
    sum_words: int  # Registers for one sum.
    tensor_cores: bool
    exact: tuple[bool, bool]  # Whether the tile must divide the rows, and the columns.
    splits: tuple[int, ...]  # The numbers of parts in which the sum may be cut.
    block_terms: int  # A longer sum runs in blocks, and has a total beside each accumulator. 0 for integers.


class Tiling(NamedTuple):
    """In the order in which the tuner decides."""

    parts: int  # Of the sum, each in blocks of its own.
    block: tuple[int, int]
    worker: tuple[int, int]  # The tile of a thread or, on tensor cores, of a warp.
    depth: int  # Steps in a tile of shared memory.


def threads_of(p: Product, t: Tiling) -> int:
    return math.prod(t.block) // math.prod(t.worker) * (WARP if p.tensor_cores else 1)


@lru_cache(maxsize=256)
def tilings(p: Product) -> dict[Tiling, float]:
    """All that are within the GPU's limits, with their cycles."""
    if p.tensor_cores:
        workers, depths = itertools.product((16, 32, 64), (8, 16, 32, 64)), [n // p.itemsize for n in (32, 64, 128)]
    else:
        workers, depths = itertools.product((1, 2, 4, 8), (1, 2, 4, 8)), [8, 16, 32]
    sizes = (8, 16, 32, 64, 128, 256)
    everything = itertools.product(p.splits, itertools.product(sizes, sizes), workers, depths)
    return {t: _cycles(p, t) for t in itertools.starmap(Tiling, everything) if _fits(p, t)}


def _fits(p: Product, t: Tiling) -> bool:
    for whole, block, worker, exact in zip((p.rows, p.columns), t.block, t.worker, p.exact):
        if block % worker or (exact and whole % block) or block >= 4 * max(whole, 8):
            return False
    threads, registers = threads_of(p, t), _registers(p, t)
    within = WARP <= threads <= 256 and registers <= min(MAX_REGISTERS, REGISTER_FILE // threads)
    return (
        within
        and _shared_bytes(p, t) <= p.gpu.shared_bytes
        and t.depth < 2 * max(p.steps // t.parts, 32 // p.itemsize, 8)
    )


def _registers(p: Product, t: Tiling) -> int:
    """Sums, the operands of a step, the addresses of the fetches, and some for the rest."""
    (rows, columns), fetches = t.worker, sum(t.block) * t.depth * p.itemsize // (VECTOR_BYTES * threads_of(p, t))
    sums = rows * columns * (2 if 0 < p.block_terms < p.steps // t.parts else 1)
    if p.tensor_cores:
        return sums // WARP + (rows + columns) // 2 + 3 * fetches + 32
    return (sums + 4 * rows + 2 * columns) * p.sum_words + 5 * fetches + 32


def _shared_bytes(p: Product, t: Tiling) -> int:
    """Twice, and with the padding of each row."""
    return 2 * sum(side * t.depth * p.itemsize + VECTOR_BYTES * max(side, t.depth) + 128 for side in t.block)


def _cycles(p: Product, t: Tiling) -> float:
    gpu, threads, (rows, columns) = p.gpu, threads_of(p, t), t.worker
    blocks = p.batch * t.parts * -(-p.rows // t.block[0]) * -(-p.columns // t.block[1])
    turns = -(-blocks // gpu.multiprocessors)  # Blocks on the busiest multiprocessor.
    limits = REGISTER_FILE // (threads * _registers(p, t)), gpu.shared_bytes // _shared_bytes(p, t)
    resident = max(min(turns, MAX_BLOCKS, gpu.threads_per_multiprocessor // threads, *limits), 1)
    # Cycles of a multiprocessor for one tile of one block: its arithmetic, its reads of shared memory, and its fetch.
    products, workers = math.prod(t.block) * t.depth, math.prod(t.block) // math.prod(t.worker)
    if p.tensor_cores:
        arithmetic, reads = products * p.itemsize / 2048, workers * (rows + columns) * t.depth * p.itemsize / 128
    else:
        arithmetic, reads = products * p.sum_words / 128, workers * (rows + columns) * t.depth * p.sum_words / 64
    fetch = sum(t.block) * t.depth * p.itemsize / FETCH_BYTES_PER_CYCLE
    # Its four schedulers want two warps each.
    busy = (max(arithmetic, reads, fetch) + (reads + fetch) / 4 + 20) / min(resident * threads / (8 * WARP), 1) ** 0.7
    tiles = -(-p.steps // t.parts // t.depth)
    cycles = turns * (tiles * max(busy, LATENCY / resident) + math.prod(t.block) / 8 + LATENCY / resident)
    return float(cycles + (t.parts > 1) * (LAUNCH + t.parts * p.batch * p.rows * p.columns / (2 * gpu.multiprocessors)))
