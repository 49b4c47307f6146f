"""What can be known of a GPU's kernels without timing them: their traffic on the emulator, and what `ptxas` says."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from tilewright.runtime.cuda.emulator_abi import HostCode
from tilewright.runtime.cuda.kernels import GpuKernel
from tilewright.runtime.cuda.segments import GraphSegment
from tilewright.runtime.vm.executable import Executable
from tilewright.targets.cuda.emulation.traffic import Traffic, count_traffic
from tilewright.targets.cuda.hardware import KNOWN_GPUS
from tilewright.targets.cuda.ptx import to_ptx
from tilewright.targets.cuda.resources import Resources, has_ptxas, resources


@dataclass(frozen=True)
class Untimed:
    """The first four are None on a real GPU, and the rest without `ptxas`."""

    transactions: int | None
    moved_bytes: int | None
    useful_share: float | None
    bank_conflicts: int | None
    registers: int | None
    spilled_bytes: int | None
    occupancy: float | None


def untimed_steps(executable: Executable) -> dict[int, Untimed]:
    """By position, for the steps that a GPU has last run."""
    program, found, examined = executable.program, {}, cache(examine)
    for first, segment in executable.kernels.segments.items():
        for position, calls in enumerate(segment.calls if isinstance(segment, GraphSegment) else (), first):
            kernel = GpuKernel.from_bytes(code := program.kernels[program.steps[position].kernel])
            for call in calls[:1]:
                found[position] = examined(code, call.pointers[1 + len(kernel.nbytes) :] if kernel.nbytes else ())
    return found


def examine(code: bytes, sizes: Sequence[int] = ()) -> Untimed:
    kernel = GpuKernel.from_bytes(code)
    traffic = count_traffic(kernel, sizes) if kernel.emulated else None
    return Untimed(*_counts(traffic), *_resources(kernel) or (None, None, None))


def _counts(traffic: Traffic | None) -> tuple[int | None, int | None, float | None, int | None]:
    if traffic is None:
        return None, None, None, None
    share = traffic.useful_bytes / traffic.moved_bytes if traffic.transactions else None
    return traffic.transactions, traffic.moved_bytes, share, traffic.bank_conflicts


def _resources(kernel: GpuKernel) -> Resources | None:
    source = HostCode.from_bytes(kernel.code).source if kernel.emulated else None
    if source == "" or not has_ptxas():
        return None
    ptx = to_ptx(source, kernel.architecture) if source else kernel.code.decode()
    return resources(ptx, kernel.launches, KNOWN_GPUS[f"sm_{kernel.architecture}"])
