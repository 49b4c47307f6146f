"""The register tiles of a contraction, and the cycles that each would take."""

from __future__ import annotations

from functools import cache

from tilewright.targets.cpu.cycles import multiply_add_cycles, tile_sizes
from tilewright.targets.cpu.hardware import Cpu

MAX_ROWS = 14  # Each row of a convolution's tile may need an address register.
MAX_VECTORS = 8


def step_cycles(tile: tuple[int, int], m: int, across: int, cpu: Cpu) -> float:
    """For one step of the reduction, over all tiles of a result of `m` rows and `across` vectors."""

    def cycles(rows: int, vectors: int) -> float:
        # Loads are nearly free until they come close to filling their ports.
        busiest = multiply_add_cycles(cpu, rows * vectors, 1.2 * (rows + vectors), cpu.fma_latency + 1)
        return busiest + (rows + 2 * vectors) / 50

    down, along = tile_sizes(m, tile[0]), tile_sizes(across, tile[1])
    return sum(count * more * cycles(rows, vectors) for rows, count in down for vectors, more in along)


@cache
def register_tiles(
    m: int, n: int, lanes: int, cpu: Cpu, registers: int, dividing: int = 0, multiple: int = 1
) -> tuple[list[tuple[int, int]], tuple[int, int]]:
    """The (rows, vectors) that fit the registers and are not hopeless for an m by n result, and the best of them.

    The number of vectors divides `dividing`, and is a multiple of `multiple`.
    """
    across = -(-n // lanes)
    # Beside the accumulators, a tile holds its vectors of B, unless it has one row, and one broadcast.
    cycles = {
        (rows, vectors): step_cycles((rows, vectors), m, across, cpu)
        for rows in range(1, min(m, MAX_ROWS) + 1)
        for vectors in range(multiple, min(across, MAX_VECTORS) + 1, multiple)
        if rows * vectors + vectors * (rows > 1) + 1 <= registers and dividing % vectors == 0
    }
    best = min(cycles, key=lambda tile: round(cycles[tile], 6))  # Of equals, the lowest.
    return [tile for tile in cycles if cycles[tile] <= 1.35 * cycles[best]], best


def least_cycles(m: int, n: int, lanes: int, cpu: Cpu) -> float:
    """For one step of the reduction, with the best tile."""
    return step_cycles(register_tiles(m, n, lanes, cpu, cpu.registers)[1], m, -(-n // lanes), cpu)
