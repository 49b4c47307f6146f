"""Where an NPU model's simulated cycles go. Counting them takes no arithmetic, and none of the compiler."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.runtime.npu.counters import QUEUES, STALLS, LayerTiming
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.simulator import Simulator
from tilewright.runtime.program import Program, Step


@dataclass(frozen=True)
class Figures(LayerTiming):
    """Of one layer, or of the whole model."""

    host_cycles: int  # The part of `cycles` that goes to steps on the CPU, and to handing over.
    macs: int  # The model's own multiply-adds, on either device.
    offloaded_macs: float  # The share of them that the NPU does.
    mac_utilization: float  # Those on the NPU, over the cycles times the arrays' capacity.


@dataclass(frozen=True)
class LayerProfile:
    step: int  # Its position in the order of execution.
    name: str
    nodes: tuple[str, ...]
    device: str
    reason: str | None  # Why it stays on the CPU.
    figures: Figures


@dataclass(frozen=True)
class NpuProfile:
    hardware: Npu
    total: Figures
    layers: tuple[LayerProfile, ...]  # In the order of execution.
    simulators: tuple[Simulator, ...]  # One for each run of layers on the NPU.
    program: Program

    def seconds(self, cycles: int) -> float:
        return cycles / self.hardware.clock_mhz / 1e6

    @property
    def cpu_steps(self) -> int:
        return sum(layer.device == "cpu" for layer in self.layers)

    @property
    def runs(self) -> list[tuple[Simulator, int]]:
        """Each run of layers on the NPU, with the cycle at which it starts."""
        found, start, remaining = [], 0, iter(self.simulators)
        for step, on_host in zip(self.program.steps, host_cycles(self.program.steps, self.hardware)):
            start += on_host
            if step.device == "npu":
                found.append((simulator := next(remaining), start))
                start += simulator.timing.cycles
        return found


def profile_program(program: Program) -> NpuProfile:
    simulators = tuple(Simulator(program.kernels[step.kernel]) for step in program.steps if step.device == "npu")
    hardware = program.npu or Npu()
    if simulators:
        hardware = replace(hardware, **simulators[0].program.hardware.chip)
    layers = tuple(LayerProfile(n, *row) for n, row in enumerate(_rows(program.steps, simulators, hardware)))
    macs = sum(layer.figures.macs for layer in layers)
    offloaded = sum(layer.figures.macs for layer in layers if layer.device == "npu")
    on_host = sum(layer.figures.host_cycles for layer in layers)
    total = _figures([simulator.timing for simulator in simulators], on_host, macs, offloaded, hardware)
    return NpuProfile(hardware, total, layers, simulators, program)


def _rows(
    steps: Sequence[Step], simulators: Sequence[Simulator], hardware: Npu
) -> Iterator[tuple[str, tuple[str, ...], str, str | None, Figures]]:
    remaining = iter(simulators)
    for step, on_host in zip(steps, host_cycles(steps, hardware)):
        if step.device == "cpu":
            yield step.name, step.sources, "cpu", step.reason, _figures([], on_host, step.macs, 0, hardware)
            continue
        simulator = next(remaining)
        for (name, nodes, macs), timing in zip(simulator.program.layers, simulator.timing.layers):
            yield name, nodes, "npu", None, _figures([timing], 0, macs, macs, hardware)


def _figures(timings: Sequence[LayerTiming], on_host: int, macs: int, offloaded: int, hardware: Npu) -> Figures:
    cycles = on_host + sum(timing.cycles for timing in timings)
    stalls = {cause: sum(timing.stalls[cause] for timing in timings) for cause in STALLS}
    stalls["idle"] += on_host * hardware.cores
    return Figures(
        cycles,
        sum(timing.dram_bytes for timing in timings),
        sum(timing.dram_activation_bytes for timing in timings),
        sum(timing.link_bytes for timing in timings),
        {queue: sum(timing.busy[queue] for timing in timings) for queue in QUEUES},
        stalls,
        on_host,
        macs,
        offloaded / macs if macs else float(bool(timings)),
        offloaded / (cycles * hardware.macs_per_cycle) if cycles else 0.0,
    )


def host_cycles(steps: Sequence[Step], npu: Npu) -> list[int]:
    """For each step. One on the CPU pays for its operations, and for a hand-over to each neighbour on the NPU.

    The host and the NPU take turns, and never overlap.
    """

    def cycles(position: int, step: Step) -> int:
        handovers = sum(each.device == "npu" for each in steps[max(position - 1, 0) : position + 2])
        return -(-_operations(step) // npu.host_ops_per_cycle) + handovers * npu.handover_cycles

    return [0 if step.device == "npu" else cycles(position, step) for position, step in enumerate(steps)]


def _operations(step: Step) -> int:
    """A file need not have the count, and its other figures then give an estimate."""
    if step.operations is not None:
        return step.operations
    return max(step.flops or 0, 2 * step.macs, (step.nbytes or 0) // 4)
