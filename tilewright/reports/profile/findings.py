"""Measured times and simulated cycles in one form, so that one page shows either."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tilewright.reports import kernel_table, npu_table
from tilewright.reports.units import duration
from tilewright.runtime.program import Program

if TYPE_CHECKING:
    from tilewright.runtime.cycles import LayerProfile, NpuProfile
    from tilewright.tools.profile.kernels import KernelProfile, Profile


@dataclass(frozen=True)
class Row:
    """One step."""

    step: int
    name: str
    nodes: tuple[str, ...]
    share: float  # Of the latency.
    time: str
    cells: Sequence[str]  # As the command's table has them.
    point: tuple[float, float] | None  # On the roofline: operations a byte, and billions of them a second.
    reason: str | None = None  # Why it stays on the CPU.


@dataclass(frozen=True)
class Roofs:
    caption: str
    operations: str = "flops"
    unit: str = "GFLOP/s"
    peak: float | None = None
    bandwidths: Mapping[str, float] = field(default_factory=dict)  # In GB/s.


@dataclass(frozen=True)
class Findings:
    program: Program
    latency: float
    basis: str  # "measured", "emulated" or "simulated".
    summary: Sequence[str]
    headings: Sequence[str]
    rows: Sequence[Row]  # In the order of execution.
    roofs: Roofs
    npu: NpuProfile | None = None


def measured_findings(profile: Profile, threads: int) -> Findings:
    def row(kernel: KernelProfile) -> Row:
        point = None
        if kernel.flops and kernel.nbytes and kernel.gflops and not profile.emulated:
            point = kernel.flops / kernel.nbytes, kernel.gflops
        time, cells = duration(kernel.seconds), kernel_table.cells(kernel)
        return Row(kernel.step, kernel.name, kernel.nodes, kernel.share, time, cells, point)

    if roofline := profile.roofline:
        bandwidths = {level.name: level.gbps for level in roofline.levels}
        roofs = Roofs("The roofs were measured on this machine.", peak=roofline.gflops, bandwidths=bandwidths)
    elif profile.emulated:
        roofs = Roofs("The emulator's times say nothing of a GPU's speed, so they are not plotted.")
    else:
        roofs = Roofs("A GPU's roofs are not measured, so the kernels stand alone.")
    basis, summary = "emulated" if profile.emulated else "measured", list(kernel_table.summary(profile, threads))
    rows = list(map(row, profile.kernels))
    return Findings(profile.program, profile.latency, basis, summary, kernel_table.HEADINGS, rows, roofs)


def simulated_findings(profile: NpuProfile) -> Findings:
    def row(layer: LayerProfile) -> Row:
        figures, point = layer.figures, None
        seconds = profile.seconds(figures.cycles)
        if figures.macs and figures.dram_bytes and seconds:
            point = figures.macs / figures.dram_bytes, figures.macs / seconds / 1e9
        share, time = figures.cycles / max(profile.total.cycles, 1), duration(seconds)
        cells = npu_table.cells(layer, profile)
        return Row(layer.step, layer.name, layer.nodes, share, time, cells, point, layer.reason)

    roofs = Roofs("No step runs on the NPU.")
    if profile.simulators:
        npu = profile.hardware
        gigahertz, caption = npu.clock_mhz / 1e3, "The roofs follow from the NPU's description, and bytes are DRAM's."
        bandwidths = {"DRAM": npu.chips * npu.dram_bytes_per_cycle * gigahertz}
        roofs = Roofs(caption, "multiply-adds", "GMAC/s", npu.macs_per_cycle * gigahertz, bandwidths)
    latency, summary = profile.seconds(profile.total.cycles), list(npu_table.summary(profile))
    rows = list(map(row, profile.layers))
    return Findings(profile.program, latency, "simulated", summary, npu_table.HEADINGS, rows, roofs, profile)
