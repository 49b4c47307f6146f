"""What the emulator shares with the host code that `targets/cuda/emulation` makes for it.

A .twm file stores that code, so no field of `BLOCK` or `THREAD` may move, and neither may their sizes change.
"""

from __future__ import annotations

import base64
import itertools
import json
import zlib
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from tilewright.runtime.program import Machine

WARP_LANES = 32
MOST_THREADS = 1024
CELL_BYTES = 128  # The widest store: 16 bytes that were loaded together, each widened to 64 bits.
POISON = 0xFF  # A run of these bytes is NaN in every floating-point type.
# Room for 64 KiB of private arrays and for spills. The odd part spreads the threads' frames over the cache's sets.
STACK_BYTES = (256 << 10) + 1088
EXCHANGE_BYTES = 1024  # What the lanes of a warp hand to one another in one operation.

_CONTEXT = np.dtype(
    (np.int64, 3)
)  # Of a coroutine that is not running: stack pointer, next instruction, frame pointer.

# The state of one host thread, which runs one block at a time.
BLOCK = np.dtype(
    [
        ("scheduler", _CONTEXT),
        ("host", _CONTEXT),
        ("kernel", np.int64),
        ("architecture", np.int64),
        ("arguments", np.int64),  # Points to pairs of an address and a size.
        ("ctaid", np.int64),  # Points to the running block's three int32 indices. Those of the next block follow.
        ("blocks_left", np.int64),
        ("threads", np.int64),
        ("thread_count", np.int64),
        ("free_stack", np.int64),  # The top of the first stack that nothing uses. Further ones lie below.
        ("shared", np.int64),
        ("shared_bytes", np.int64),
        # For each shared byte an int16: 0, or 1 + the thread that touched it since the last barrier, or -1 for several.
        ("writers", np.int64),
        ("readers", np.int64),
        ("random", np.int64),
        ("outcome", np.int64),
        ("culprit", np.int64),  # The thread that the outcome speaks of.
        ("details", np.int64, 3),
    ]
)

THREAD = np.dtype(
    [
        ("context", _CONTEXT),
        ("block", np.int64),
        ("cell", np.uint8, CELL_BYTES),  # A value on its way to shared memory.
        ("number", np.int64),
        ("waiting", np.int64),  # A `Waiting`.
        ("line", np.int64),  # Where in the module it waits.
        ("exchange", np.int64),
        ("first_copy", np.int64),  # What it has started and not waited for lies from here up to `next_copy`.
        ("next_copy", np.int64),
        ("copy_limit", np.int64),
        ("tid", np.int32, 6),
    ]
)

# Its age is the number of groups that have been closed in its `Queue` since it was started.
COPY = np.dtype(
    [("data", np.uint8, 16), ("target", np.int64), ("land", np.int64), ("queue", np.int64), ("age", np.int64)]
)


class Queue(IntEnum):
    COPIES = 0
    PRODUCTS = 1


class Waiting(IntEnum):
    EXITED = 0
    AT_BARRIER = 1
    IN_WARP = 2


class Outcome(IntEnum):
    """Why the host code returned. The comments name the details."""

    FINISHED = 0
    BAD_INDEX = 1
    GLOBAL_RANGE = 2  # Address, bytes, and the parameter that the address came from or -1.
    GLOBAL_ALIGNMENT = 3  # Address, alignment.
    SHARED_RANGE = 4  # Offset, bytes.
    SHARED_ALIGNMENT = 5  # Offset, alignment.
    READ_AFTER_WRITE = 6  # Offset, bytes, the other thread's mark.
    WRITE_AFTER_READ = 7  # The same.
    WRITE_AFTER_WRITE = 8  # The same.
    DIVERGENCE = 9  # The other thread.
    PARTIAL_WARP = 10  # Line.
    COPY_SOURCE = 11  # The source's bytes, the copy's bytes.
    TOO_MANY_COPIES = 12
    STACK_OVERFLOW = 13


def entry_symbol(position: int) -> str:
    """Entries go by number, since one may be named like a function of the C library."""
    return f"tw_entry_{position}"


@dataclass(frozen=True)
class HostCode:
    """`GpuKernel.code` for the emulator."""

    parameters: dict[str, int]  # How many each entry takes, in the order of their symbols.
    machine: Machine
    objects: tuple[bytes, ...]
    source: str = ""  # The module for the GPU, for a profile. A file need not have it.

    def to_bytes(self) -> bytes:
        machine = self.machine.name, self.machine.triple, sorted(self.machine.features)
        packed = base64.b64encode(zlib.compress(self.source.encode(), 1)).decode()
        header = json.dumps([self.parameters, machine, [len(code) for code in self.objects], packed])
        return b"".join([header.encode(), b"\n", *self.objects])

    @classmethod
    def from_bytes(cls, data: bytes) -> HostCode:
        header, _, rest = data.partition(b"\n")
        parameters, (name, triple, features), sizes, *packed = json.loads(header)
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        objects = tuple(rest[start:end] for start, end in bounds)
        source = zlib.decompress(base64.b64decode(packed[0])).decode() if packed else ""
        return cls(parameters, Machine(name, triple, frozenset(features)), objects, source)
