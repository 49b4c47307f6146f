"""Linking: the kernels that follow each other on the NPU become one program, with real addresses and numbers."""

from __future__ import annotations

import hashlib
import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ScheduleError
from tilewright.relay_like.graph import Value
from tilewright.relay_like.planning.kernels import KernelCall, KernelGraph
from tilewright.relay_like.planning.memory import plan_memory
from tilewright.runtime import abi
from tilewright.runtime.npu import isa
from tilewright.runtime.npu.encoding import decode, encode
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.npu.isa import DRAM, SHARED, Immediate, Instruction, Layer, NpuProgram, Operand, View
from tilewright.runtime.program import Program, Step
from tilewright.targets.npu.host_work import count_operations
from tilewright.targets.npu.planning import ON_CPU, NpuKernels

Number = Callable[[View], Immediate]


def relocate(stream: Sequence[Instruction], places: Sequence[View], number: Number) -> Iterator[Instruction]:
    """`places` has a view of the start of each argument. `number` reads one that stands for an immediate."""

    def moved(view: View) -> View:
        place = places[view.base]
        return View(place.space, view.dtype, place.offset + view.offset, view.strides, place.base, place.stripe)

    def settled(operand: Operand) -> Operand:
        return number(moved(operand)) if isinstance(operand, View) and operand.space == DRAM else operand

    for each in stream:
        match each:
            case isa.Load(fill=fill):
                yield each._replace(source=moved(each.source), fill=None if fill is None else settled(fill))
            case isa.Store():
                yield each._replace(target=moved(each.target))
            case isa.Vector(operands=operands):
                yield each._replace(operands=tuple(map(settled, operands)))
            case _:
                yield each


def start_of(base: int, offset: int = 0) -> View:
    return View(DRAM, "uint8", offset, (), base)


def number_in(memory: Array, view: View) -> Immediate:
    return Immediate(view.dtype, np.ndarray((), dtypes.to_numpy(view.dtype), memory, view.offset).item())


def link(program: Program, graph: KernelGraph, npu: Npu) -> Program:
    """`program` has a step for each kernel. The regions of DRAM are the bases of `abi`, with scratch memory first."""
    planned = graph if isinstance(graph, NpuKernels) else NpuKernels(**vars(replace(graph)))
    linker, steps, kernels, done = _Linker(program, planned, npu), list[Step](), {}, 0
    cuts, moved = sorted({control.before for control in program.flow}), dict[int, int]()
    kinds = [(call.task.notes == ON_CPU, bisect_right(cuts, n)) for n, call in enumerate(graph.calls)]
    for (on_cpu, _), same in itertools.groupby(kinds):
        run = [(program.steps[n], graph.calls[n]) for n, _ in enumerate(same, done)]
        moved |= {done + n: len(steps) + n for n in range(len(run))}
        if on_cpu:
            for step, call in run:
                reason, macs = planned.reasons[call.outputs[0]], planned.macs.get(call.outputs[0], 0)
                steps.append(replace(step, reason=reason, macs=macs, operations=count_operations(call.task)))
                kernels[step.kernel] = program.kernels[step.kernel]
        else:
            code = encode(segment := linker.segment(run, done))
            symbol = f"npu_{hashlib.sha256(code).hexdigest()[:24]}"
            sources = tuple(dict.fromkeys(name for step, _ in run for name in step.sources))
            macs = sum(layer.macs for layer in segment.layers)
            steps.append(Step(symbol, (), f"npu_{len(run)}_layers", sources, device="npu", macs=macs))
            kernels[symbol] = code
        done += len(run)
    flow = tuple(control._replace(before=moved.get(control.before, len(steps))) for control in program.flow)
    return replace(program, steps=tuple(steps), kernels=kernels, npu=npu, flow=flow)


class _Linker:
    def __init__(self, program: Program, graph: NpuKernels, npu: Npu) -> None:
        self._program, self._graph, self._npu = program, graph, npu
        self._arena = plan_memory(graph)[0]
        self._kernel = cache(lambda symbol: decode(program.kernels[symbol]))

    def segment(self, run: Sequence[tuple[Step, KernelCall]], first: int) -> NpuProgram:
        """`first` is the number of kernels before it."""
        graph = self._graph
        streams: list[list[Instruction]] = [[] for _ in range(self._npu.cores)]
        layers = []
        for number, (step, call) in enumerate(run):
            notes = dict(call.task.notes)
            # One core's own queues keep its layers apart where they must be.
            waits = number > 0 and (self._npu.cores > 1 or not notes.get("pipelined", True))
            places = self._places(step, call)
            for stream, own in zip(streams, self._kernel(step.kernel).streams):
                stream += [*[isa.Barrier()] * waits, isa.Mark(number), *relocate(own, places, self._number)]
            layers.append(Layer(step.name, step.sources, graph.macs.get(call.outputs[0], 0)))
        read = {graph.locate(x)[0] for _, call in run for x in call.inputs}
        made = [*graph.inputs, *(x for call in graph.calls[:first] for x in call.outputs)]
        made += [x for control in graph.flow if control.before <= first for x in control.tensors if x.data is None]
        given = [(*self._address(x), x.type.nbytes) for x in made if graph.locate(x)[0] in read and x.type.nbytes]
        return NpuProgram(self._npu, tuple(map(tuple, streams)), tuple(layers), tuple(given), (abi.WEIGHTS,))

    def _address(self, x: Value) -> tuple[int, int]:
        holder, offset = self._graph.locate(x)
        if holder in self._arena:
            return abi.ARENA, self._arena[holder].const + offset
        return abi.FIRST_PORT + (*self._graph.inputs, *self._graph.outputs).index(holder), offset

    def _places(self, step: Step, call: KernelCall) -> list[View]:
        near = {}
        for x in (*call.inputs, *call.outputs):
            holder, offset = self._graph.locate(x)
            if holder in self._graph.on_chip:
                near[self._address(x)] = View(SHARED, "uint8", offset, (), *self._graph.on_chip[holder])
        return [near.get(place) or start_of(*place) for place in step.arguments] + [start_of(abi.NOTHING)]

    def _number(self, view: View) -> Immediate:
        if (view.space, view.base) != (DRAM, abi.WEIGHTS):
            raise ScheduleError(
                'a number that is not constant must be loaded; use s.cache_read(..., "scratchpad", ...)'
            )
        return number_in(self._program.weights, view)
