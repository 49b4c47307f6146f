"""What `ptxas` makes of a kernel: its registers and spills, and from those how many warps can be resident."""

from __future__ import annotations

import math
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.errors import TargetError
from tilewright.runtime.cuda.kernels import Launch
from tilewright.targets.cuda.hardware import KIB, MAX_BLOCKS, REGISTER_FILE, Gpu
from tilewright.te.loops import WARP

_ENTRY = re.compile(r"for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers", re.DOTALL)


class Resources(NamedTuple):
    registers: int  # Of a thread.
    spilled_bytes: int
    occupancy: float  # The share of a multiprocessor's threads that can be resident.


def has_ptxas() -> bool:
    return shutil.which("ptxas") is not None


def run_ptxas(ptx: str) -> str:
    """Its report, for the architecture that the code names."""
    [name] = re.findall(r"(?m)^\.target (\w+)", ptx)
    command = ["ptxas", "--verbose", f"--gpu-name={name}", f"--output-file={os.devnull}", "-"]
    done = subprocess.run(command, input=ptx, capture_output=True, text=True)
    if done.returncode:
        raise TargetError(f"ptxas refuses a kernel:\n{done.stderr.strip()}")
    return done.stderr


def resources(ptx: str, launches: Sequence[Launch], gpu: Gpu) -> Resources:
    """The worst of each among the launches."""
    found = {entry: (int(registers), int(spills)) for entry, _, spills, registers in _ENTRY.findall(run_ptxas(ptx))}
    each = [(*found[x.entry], _occupancy(x, found[x.entry][0], gpu)) for x in launches if not x.product]
    registers, spills, occupancies = zip(*each)
    return Resources(max(registers), max(spills), min(occupancies))


def _occupancy(launch: Launch, registers: int, gpu: Gpu) -> float:
    """Registers are given out in eights, and from sm_80 on each block takes 1 KiB of shared memory for itself."""
    threads, reserved = -(-math.prod(launch.block) // WARP) * WARP, KIB * (gpu.architecture >= 80)
    limits = (
        2 * MAX_BLOCKS if gpu.architecture in (80, 90) else MAX_BLOCKS,
        gpu.threads_per_multiprocessor // threads,
        REGISTER_FILE // (-(-registers // 8) * 8 * threads),
        (gpu.shared_bytes + reserved) // max(launch.shared_bytes + reserved, 1),
    )
    return min(limits) * threads / gpu.threads_per_multiprocessor
