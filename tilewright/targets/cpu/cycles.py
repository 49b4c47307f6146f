"""The cycles that multiply-adds take on one core. Register tiles, layouts and the cost model all go by this."""

from __future__ import annotations

from tilewright.targets.cpu.hardware import Cpu


def multiply_add_cycles(cpu: Cpu, count: float, loads: float = 0, latency: float = 0) -> float:
    """For `count` vector multiply-adds that need `loads` loads, and whose sums can be used after `latency` cycles.

    The three overlap, so the slowest decides.
    """
    return max(count / cpu.fma_ports, loads / cpu.load_ports, latency)


def tile_sizes(total: int, size: int) -> list[tuple[int, int]]:
    """The size of the full tiles and of the tail when `total` is cut up, each with how many there are of it."""
    return [(part, count) for part, count in ((size, total // size), (total % size, 1)) if part]
