"""Where an NPU model's simulated cycles go. Counting them takes no arithmetic, and none of the compiler."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.runtime.host_cycles import host_cycles
from tilewright.runtime.model import Model, bind, first_program
from tilewright.runtime.npu.counters import QUEUES, STALLS, LayerTiming
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.simulator import Simulator
from tilewright.runtime.ports import Port
from tilewright.runtime.program import Program, Step
from tilewright.runtime.vm.executable import Executable
from tilewright.tools.profile.bench import missing_ports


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


def is_for_npu(model: Model) -> bool:
    """Whether a loaded model was compiled for the NPU, even if that took none of it."""
    steps = program.steps if (program := first_program(model)) else ()
    return any(step.device == "npu" for step in steps) or (bool(steps) and all(step.reason for step in steps))


def blank_inputs(ports: Sequence[Port], given: Mapping[str, Array]) -> dict[str, Array]:
    """No cycle depends on a value, so inputs are needed only to fix dynamic dimensions."""
    blanks = {
        port.name: np.zeros(tuple(map(int, port.shape or ())), dtypes.to_numpy(port.dtype))
        for port in missing_ports(ports, given, "be simulated")
    }
    return {**given, **blanks}


def profile_npu(model: Model, given: Mapping[str, Array]) -> NpuProfile:
    executable, _ = bind(model, blank_inputs(model.inputs, given))
    assert isinstance(executable, Executable)
    program, simulators = executable.program, tuple(executable.simulators)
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
