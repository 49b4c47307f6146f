"""What the compiler knows about a GPU. The limits are those of the CUDA programming guide's table."""

from __future__ import annotations

from dataclasses import dataclass

KIB = 1024
MAX_THREADS = 1024  # In a block.
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = ((1 << 31) - 1, 65535, 65535)
MAX_REGISTERS = 255  # Of a thread.
REGISTER_FILE = 64 * KIB  # Of a multiprocessor, and the most that a block can have.
MAX_BLOCKS = 16  # At once on a multiprocessor, at the least.
VECTOR_BYTES = 16
SECTOR = 32  # Global memory is fetched in pieces of this many bytes.
BANKS = 32  # Of shared memory, each 4 bytes wide.


@dataclass(frozen=True)
class Gpu:
    architecture: int  # 80 for sm_80.
    multiprocessors: int
    shared_bytes: int  # The most that a block can ask for.
    threads_per_multiprocessor: int
    name: str = ""  # Of a real device. Without one it stands for any of its architecture.
    has_warpgroups: bool = False  # Code that uses `wgmma` runs on no other architecture, not even a later one.

    @property
    def spelling(self) -> str:
        return f"sm_{self.architecture}{'a' * self.has_warpgroups}"

    @property
    def has_async_copies(self) -> bool:
        return self.architecture >= 80

    @property
    def overlaps_launches(self) -> bool:
        """All of sm_90 could, but only this has been tested with it on hardware."""
        return self.has_warpgroups


# Each with the multiprocessors of a typical chip: T4, A100, A10, Jetson Orin, L4 and H100.
KNOWN_GPUS = {
    gpu.spelling: gpu
    for gpu in (
        Gpu(75, 40, 64 * KIB, 1024),
        Gpu(80, 108, 163 * KIB, 2048),
        Gpu(86, 72, 99 * KIB, 1536),
        Gpu(87, 16, 163 * KIB, 1536),
        Gpu(89, 58, 99 * KIB, 1536),
        Gpu(90, 132, 227 * KIB, 2048),
        Gpu(90, 132, 227 * KIB, 2048, has_warpgroups=True),
    )
}
