"""The simulator, as the tuner and `tw.build` use it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.dtypes import Array
from tilewright.runtime.cycles import profile_program
from tilewright.runtime.npu.encoding import encode
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.isa import ITEMSIZES, SHARED, Instruction, Layer, Load, NpuProgram, View
from tilewright.runtime.npu.simulator import Simulator
from tilewright.runtime.npu.timing import count_cycles
from tilewright.runtime.program import Program
from tilewright.schedule.constants import is_constant
from tilewright.targets.base import Simulation
from tilewright.targets.lowered import Lowered
from tilewright.targets.npu import codegen
from tilewright.targets.npu.dram import loads_from, with_own_weights
from tilewright.targets.npu.link import Number, any_number, number_in, relocate, start_of
from tilewright.targets.npu.memory import aligned
from tilewright.targets.npu.notes import Notes
from tilewright.targets.npu.rules.plans import SHARED_TRAFFIC_WEIGHT, SPARE_SHARE, TRAFFIC_WEIGHT, prefetched_bytes
from tilewright.targets.npu.rules.staging import scratchpad_bytes
from tilewright.te.loops import Function


@dataclass(frozen=True)
class NpuSimulation(Simulation):
    npu: Npu

    @property
    def hertz(self) -> float:
        return self.npu.clock_mhz * 1e6

    def cycles(self, kernel: Lowered) -> int:
        """In a model, with a charge for the time of DRAM that it takes from other layers."""
        notes = Notes.of(kernel.schedule, self.npu)
        near, start, cores = notes.tensors_on_chip(kernel.schedule), 0, notes.hardware(self.npu).all_cores
        places = [start_of(n) for n in range(len(kernel.function.params) + 1)]
        for n, tensor in enumerate((*kernel.inputs, *kernel.task.outputs)):
            if tensor in near:
                stripe = aligned(-(-tensor.nbytes // cores))
                places[n], start = View(SHARED, "uint8", 0, (), start, stripe), start + stripe
        program, _ = codegen.generate(kernel.function, self.npu, notes.scratchpad)
        program = _linked(replace(program, streams=program.streams[:cores]), places, any_number)
        constants = tuple(n for n, tensor in enumerate(kernel.inputs) if is_constant(kernel.schedule[tensor]))
        program = with_own_weights(program, constants)
        ahead = prefetched_bytes(scratchpad_bytes(kernel.schedule, self.npu), self.npu) if near else 0
        streams, early = zip(*(_without_first_weights(stream, constants, ahead) for stream in program.streams))
        timing = count_cycles(replace(program, streams=streams))
        earlier = sum(early) / self.npu.dram_bytes_per_cycle / notes.hardware(self.npu).chips
        dram = timing.units["dram", 0] + (1 - SPARE_SHARE) * earlier
        return round(
            max(timing.cycles + TRAFFIC_WEIGHT * earlier, dram) + SHARED_TRAFFIC_WEIGHT * dram * self.npu.pipeline
        )

    def run(self, function: Function, arrays: Sequence[Array]) -> int:
        program, scratch = codegen.generate(function, self.npu)
        regions = [array.reshape(-1).view(np.uint8) for array in arrays] + [np.zeros(scratch, np.uint8)]
        places = [start_of(n) for n in range(len(regions))]
        program = _linked(program, places, lambda view: number_in(regions[view.base], view))
        inputs = tuple(n for n, buffer in enumerate(function.params) if buffer not in function.outputs)
        simulator = Simulator(encode(replace(program, constant_regions=inputs)))
        simulator.run(regions)
        return simulator.timing.cycles

    def cycles_by_kernel(self, program: Program) -> list[float]:
        """At the largest sizes. A pipeline's are scaled so that they add up to its interval."""
        sizes = [each.most for each in program.sizing.dimensions] if program.sizing else []
        profile = profile_program(program, sizes, every_bucket=True)
        return [layer.figures.cycles * profile.period / max(profile.cycles, 1) for layer in profile.layers]


def _without_first_weights(
    stream: Sequence[Instruction], regions: Sequence[int], nbytes: float
) -> tuple[tuple[Instruction, ...], int]:
    """The linker will have earlier layers load them. Also returns their bytes."""
    kept, gone, is_over = [], 0, False
    for each in stream:
        size = ITEMSIZES[each.target.dtype] * math.prod(each.extents) if isinstance(each, Load) else 0
        if loads_from(each, regions) and not (is_over := is_over or gone + size > nbytes):
            gone += size
        else:
            kept.append(each)
    return tuple(kept), gone


def _linked(kernel: NpuProgram, places: Sequence[View], number: Number) -> NpuProgram:
    streams = tuple(tuple(relocate(stream, places, number)) for stream in kernel.streams)
    return replace(kernel, streams=streams, layers=(Layer("kernel"),))
