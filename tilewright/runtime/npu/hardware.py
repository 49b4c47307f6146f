"""The description of an NPU. The compiler and the simulator take every size and rate from here."""

from __future__ import annotations

from dataclasses import dataclass

KIB = 1024


@dataclass(frozen=True)
class Npu:
    cores: int = 1
    clock_mhz: int = 1000
    array_rows: int = 32  # Steps of a sum that the array takes at once. Loading its weights takes as many cycles.
    array_columns: int = 32
    scratchpad_bytes: int = 512 * KIB  # In each core, as is the accumulator.
    accumulator_bytes: int = 128 * KIB
    vector_lanes: int = 32
    dram_bytes_per_cycle: int = 32  # For all cores together.
    dram_latency: int = 100
    link_bytes_per_cycle: int = 32  # One link joins all scratchpads. A core copies within its own at this rate too.
    link_latency: int = 10

    @property
    def macs_per_cycle(self) -> int:
        return self.cores * self.array_rows * self.array_columns
