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
    exact: tuple[int, int]  # Numbers that the tile's rows and columns must divide, or 0.
    splits: tuple[int, ...]  # The numbers of parts in which the sum may be cut.
    block_terms: int  # A longer sum runs in blocks, and has a total beside each accumulator. 0 for integers.
    unpacks: bool = False  # Whether warps work out the right factor in their registers, 16 columns at a time.


class Tiling(NamedTuple):
    """In the order in which the tuner decides."""

    parts: int  # Of the sum, each in blocks of its own.
    block: tuple[int, int]
    worker: tuple[int, int]  # The tile of a thread or, on tensor cores, of a warp.
    depth: int  # Steps in a tile of shared memory.
    copies: int  # Of that tile, which are fetched ahead.


def threads_of(p: Product, t: Tiling) -> int:
    return math.prod(t.block) // math.prod(t.worker) * (WARP if p.tensor_cores else 1)


def has_warpgroups(p: Product, t: Tiling) -> bool:
    """Whether the products will be `wgmma`."""
    in_fours = t.worker[0] == 16 and t.block[0] % 64 == 0 and t.worker[1] >= min(t.block[1], 64) >= 16
    return p.gpu.has_warpgroups and p.tensor_cores and p.itemsize == 2 and in_fours and not p.unpacks


@lru_cache(maxsize=256)
def tilings(p: Product) -> dict[Tiling, float]:
    """All that are within the GPU's limits, with their cycles."""
    if p.tensor_cores:
        workers = [*itertools.product((16, 32, 64), (8, 16, 32, 64)), (16, 128), (16, 256)]
        depths = [n // p.itemsize for n in (32, 64, 128, 256)]
    else:
        workers, depths = list(itertools.product((1, 2, 4, 8), (1, 2, 4, 8))), [8, 16, 32, 64]
    sizes = (8, 16, 32, 64, 128, 256)
    shapes = [x for x in itertools.product(itertools.product(sizes, sizes), workers) if _covers(p, *x)]
    copies = (2, 3, 4, 6) if p.gpu.has_async_copies else (2,)
    everything = ((parts, *shape, *rest) for parts, shape, *rest in itertools.product(p.splits, shapes, depths, copies))
    return {t: _cycles(p, t) for t in itertools.starmap(Tiling, everything) if _fits(p, t)}


def _covers(p: Product, blocks: tuple[int, int], workers: tuple[int, int]) -> bool:
    for whole, block, worker, exact in zip((p.rows, p.columns), blocks, workers, p.exact):
        if block % worker or exact % block or block >= 4 * max(whole, 8):
            return False
    shape = Tiling(1, blocks, workers, 0, 0)
    is_grouped = has_warpgroups(p, shape)
    if p.unpacks and workers[1] % 16:
        return False
    return WARP <= threads_of(p, shape) <= (512 if is_grouped else 256) and (is_grouped or workers[1] <= 64)


def _fits(p: Product, t: Tiling) -> bool:
    steps = p.steps // t.parts
    if t.depth >= 2 * max(steps, 32 // p.itemsize, 8) or t.copies > max(-(-steps // t.depth) + 1, 2):
        return False
    registers = min(MAX_REGISTERS, REGISTER_FILE // threads_of(p, t))
    return _registers(p, t) <= registers and _shared_bytes(p, t) <= p.gpu.shared_bytes


def _registers(p: Product, t: Tiling) -> int:
    """Sums, the operands of a step, the addresses of the fetches, and some for the rest."""
    (rows, columns), fetches = t.worker, sum(t.block) * t.depth * p.itemsize // (VECTOR_BYTES * threads_of(p, t))
    sums = rows * columns * (2 if 0 < p.block_terms < p.steps // t.parts else 1)
    if p.tensor_cores:
        unpacked = p.unpacks * columns * t.depth // (2 * WARP)
        return sums // WARP + unpacked + (0 if has_warpgroups(p, t) else (rows + columns) // 2) + 3 * fetches + 32
    return (sums + 4 * rows + 2 * columns) * p.sum_words + 5 * fetches + 32


def _shared_bytes(p: Product, t: Tiling) -> int:
    """A tile is padded in each row, unless it is swizzled."""
    padding = [0 if p.tensor_cores and side >= 16 else VECTOR_BYTES * max(side, t.depth) for side in t.block]
    return sum(t.copies * (side * t.depth * p.itemsize + more) + 1024 for side, more in zip(t.block, padding))


def _cycles(p: Product, t: Tiling) -> float:
    gpu, threads, (rows, columns) = p.gpu, threads_of(p, t), t.worker
    blocks = p.batch * t.parts * -(-p.rows // t.block[0]) * -(-p.columns // t.block[1])
    turns = -(-blocks // gpu.multiprocessors)  # Blocks on the busiest multiprocessor.
    limits = REGISTER_FILE // (threads * _registers(p, t)), gpu.shared_bytes // _shared_bytes(p, t)
    resident = max(min(turns, MAX_BLOCKS, gpu.threads_per_multiprocessor // threads, *limits), 1)
    # Cycles of a multiprocessor for one tile of one block: its arithmetic, its reads of shared memory, and its fetch.
    products, workers = math.prod(t.block) * t.depth, math.prod(t.block) // math.prod(t.worker)
    if has_warpgroups(p, t):
        arithmetic, reads = products / 2048, workers / 4 * (64 + columns) * t.depth * 2 / 128
        threads *= 2
    elif p.tensor_cores:
        arithmetic, reads = products * p.itemsize / 2048, workers * (rows + columns) * t.depth * p.itemsize / 128
        arithmetic += p.unpacks * workers * columns * t.depth / 24
    else:
        arithmetic, reads = products * p.sum_words / 128, workers * (rows + columns) * t.depth * p.sum_words / 64
    fetch = sum(t.block) * t.depth * p.itemsize / FETCH_BYTES_PER_CYCLE
    # Its four schedulers want two warps each.
    busy = (max(arithmetic, reads, fetch) + (reads + fetch) / 4 + 20) / min(resident * threads / (8 * WARP), 1) ** 0.7
    tiles = -(-p.steps // t.parts // t.depth)
    cycles = turns * (
        tiles * max(busy, LATENCY / resident / (t.copies - 1)) + math.prod(t.block) / 8 + LATENCY / resident
    )
    return float(cycles + (t.parts > 1) * (LAUNCH + t.parts * p.batch * p.rows * p.columns / (2 * gpu.multiprocessors)))
