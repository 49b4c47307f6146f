"""The simulator, as the tuner and `tw.build` use it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.dtypes import Array
from tilewright.runtime.cycles import profile_program
from tilewright.runtime.npu.encoding import encode
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.isa import SHARED, Immediate, Layer, NpuProgram, View
from tilewright.runtime.npu.simulator import Simulator
from tilewright.runtime.npu.timing import count_cycles
from tilewright.runtime.program import Program
from tilewright.targets.base import Simulation
from tilewright.targets.lowered import Lowered
from tilewright.targets.npu import codegen
from tilewright.targets.npu.link import Number, number_in, relocate, start_of
from tilewright.targets.npu.memory import aligned
from tilewright.targets.npu.notes import Notes
from tilewright.te.loops import Function


@dataclass(frozen=True)
class NpuSimulation(Simulation):
    npu: Npu

    @property
    def hertz(self) -> float:
        return self.npu.clock_mhz * 1e6

    def cycles(self, kernel: Lowered) -> int:
        notes = Notes.of(kernel.schedule, self.npu)
        near, start = notes.tensors_on_chip(kernel.schedule), 0
        places = [start_of(n) for n in range(len(kernel.function.params) + 1)]
        for n, tensor in enumerate((*kernel.inputs, *kernel.task.outputs)):
            if tensor in near:
                stripe = aligned(-(-tensor.nbytes // self.npu.cores))
                places[n], start = View(SHARED, "uint8", 0, (), start, stripe), start + stripe
        program, _ = codegen.generate(kernel.function, self.npu, notes.scratchpad)
        return count_cycles(_linked(program, places, lambda view: Immediate(view.dtype, 0))).cycles

    def run(self, function: Function, arrays: Sequence[Array]) -> int:
        program, scratch = codegen.generate(function, self.npu)
        regions = [array.reshape(-1).view(np.uint8) for array in arrays] + [np.zeros(scratch, np.uint8)]
        places = [start_of(n) for n in range(len(regions))]
        program = _linked(program, places, lambda view: number_in(regions[view.base], view))
        inputs = tuple(n for n, buffer in enumerate(function.params) if buffer not in function.outputs)
        simulator = Simulator(encode(replace(program, constant_regions=inputs)))
        simulator.run(regions)
        return simulator.timing.cycles

    def cycles_by_kernel(self, program: Program) -> list[int]:
        return [layer.figures.cycles for layer in profile_program(program).layers]


def _linked(kernel: NpuProgram, places: Sequence[View], number: Number) -> NpuProgram:
    streams = tuple(tuple(relocate(stream, places, number)) for stream in kernel.streams)
    return replace(kernel, streams=streams, layers=(Layer("kernel"),))
