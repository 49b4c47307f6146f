"""Linking: the kernels that follow each other on the NPU become one program, with real addresses and numbers."""

from __future__ import annotations

import hashlib
import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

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
from tilewright.targets.npu.dram import place_weights
from tilewright.targets.npu.partition import Seat
from tilewright.targets.npu.planning import NpuKernels, Site
from tilewright.targets.npu.prefetch import prefetch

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


def start_of(base: int, offset: int = 0, chip: int = 0) -> View:
    return View(DRAM, "uint8", offset, (), base, chip)


def number_in(memory: Array, view: View) -> Immediate:
    return Immediate(view.dtype, np.ndarray((), dtypes.to_numpy(view.dtype), memory, view.offset).item())


def any_number(view: View) -> Immediate:
    """No cycle depends on it."""
    return Immediate(view.dtype, 0)


class Linked(NamedTuple):
    step: Step
    first: int  # The position of its first call.
    program: NpuProgram | None  # None on the CPU.


def link(program: Program, graph: KernelGraph, npu: Npu) -> Program:
    """`program` has a step for each kernel. The regions of DRAM are the bases of `abi`, with scratch memory first."""

    def number(view: View) -> Immediate:
        if (view.space, view.base) != (DRAM, abi.WEIGHTS):
            raise ScheduleError(
                'a number that is not constant must be loaded; use s.cache_read(..., "scratchpad", ...)'
            )
        return number_in(program.weights, view)

    if not isinstance(graph, NpuKernels):
        graph = NpuKernels(**vars(replace(graph)), sites=[Site(Seat(0, npu.all_cores))] * len(graph.calls))
    linked = Linker(graph, program.steps, cache(lambda symbol: decode(program.kernels[symbol])), number, npu).link()
    steps, kernels = [], {}
    for step, _, segment in linked:
        code = encode(segment) if segment else program.kernels[step.kernel]
        steps.append(replace(step, kernel=f"npu_{hashlib.sha256(code).hexdigest()[:24]}") if segment else step)
        kernels[steps[-1].kernel] = code
    moved = {each.first: n for n, each in enumerate(linked)}
    flow = tuple(control._replace(before=moved.get(control.before, len(steps))) for control in program.flow)
    return replace(program, steps=tuple(steps), kernels=kernels, npu=npu, flow=flow)


class Linker:
    def __init__(
        self, graph: NpuKernels, steps: Sequence[Step], kernel: Callable[[str], NpuProgram], number: Number, npu: Npu
    ) -> None:
        """There is a step for each call, and `kernel` has the code of those on the NPU."""
        self._graph, self._steps, self._kernel, self._number, self._npu = graph, steps, kernel, number, npu
        self._addresses, self._arena_bytes = addresses(graph)
        self._homes: dict[Value, int] = {}  # The chip whose DRAM has a tensor. The host's is the first.
        for call, site in zip(graph.calls, graph.sites):
            for holder in (graph.locate(x)[0] for x in call.outputs):
                is_own = site.seat and holder not in graph.outputs
                self._homes.setdefault(holder, site.seat.first // npu.cores if site.seat and is_own else 0)

    def link(self) -> list[Linked]:
        graph, linked = self._graph, list[Linked]()
        cuts = sorted({control.before for control in graph.flow})
        kinds = [
            (x.seat, call.when, bisect_right(cuts, n)) for n, (call, x) in enumerate(zip(graph.calls, graph.sites))
        ]
        for (seat, *_), same in itertools.groupby(range(len(kinds)), kinds.__getitem__):
            if seat:
                linked.append(self._segment(list(same), seat))
                continue
            for n in same:
                site, operations = graph.sites[n], graph.calls[n].operations.typical
                step = replace(self._steps[n], reason=site.reason, macs=site.macs, operations=operations)
                linked.append(Linked(step, n, None))
        ports = sum(x.type.room.typical for x in (*graph.inputs, *graph.outputs))
        placed = iter(place_weights([x.program for x in linked if x.program], self._npu, self._arena_bytes + ports))
        return [x._replace(program=self._prefetching(next(placed), x.first)) if x.program else x for x in linked]

    def _prefetching(self, program: NpuProgram, first: int) -> NpuProgram:
        sites = self._graph.sites[first : first + len(program.layers)]
        return prefetch(program, [site.taken for site in sites], sites[0].prefetch) if sites[0].prefetch else program

    def _segment(self, run: Sequence[int], seat: Seat) -> Linked:
        graph, first = self._graph, run[0]
        streams: list[list[Instruction]] = [[] for _ in range(seat.cores)]
        layers = []
        for number, position in enumerate(run):
            step, call = self._steps[position], graph.calls[position]
            # One core's own queues keep its layers apart where they must be.
            waits = number > 0 and (seat.cores > 1 or not dict(call.task.notes).get("pipelined", True))
            places, kernel = self._places(step, call), self._kernel(step.kernel)
            if any(not isinstance(each, isa.Barrier) for own in kernel.streams[seat.cores :] for each in own):
                raise ScheduleError(f"{step.name} runs on {seat.cores} of the cores, and its schedule uses more")
            for stream, own in zip(streams, kernel.streams):
                stream += [*[isa.Barrier()] * waits, isa.Mark(number), *relocate(own, places, self._number)]
            layers.append(Layer(step.name, step.sources, graph.sites[position].macs))
        read = {graph.locate(x)[0] for position in run for x in graph.calls[position].inputs}
        made = [*graph.inputs, *(x for call in graph.calls[:first] for x in call.outputs)]
        made += [x for control in graph.flow if control.before <= first for x in control.tensors if x.data is None]
        given = [(*self._addresses(x), x.type.nbytes) for x in made if graph.locate(x)[0] in read and x.type.nbytes]
        fields = tuple(map(tuple, streams)), tuple(layers), tuple(given), (abi.WEIGHTS,), seat.first
        sources = tuple(dict.fromkeys(name for layer in layers for name in layer.sources))
        macs, when = sum(layer.macs for layer in layers), self._steps[first].when
        step = Step("", (), f"npu_{len(run)}_layers", sources, device="npu", macs=macs, when=when)
        return Linked(step, first, NpuProgram(self._npu, *fields))

    def _places(self, step: Step, call: KernelCall) -> list[View]:
        known = {}
        for x in (x for x in (*call.inputs, *call.outputs) if x.data is None):
            (holder, offset), address = self._graph.locate(x), self._addresses(x)
            if holder in self._graph.on_chip:
                known[address] = View(SHARED, "uint8", offset, (), *self._graph.on_chip[holder])
            else:
                known[address] = start_of(*address, self._homes.get(holder, 0))
        return [known.get(place) or start_of(*place) for place in step.arguments] + [start_of(abi.NOTHING)]


def addresses(graph: KernelGraph) -> tuple[Callable[[Value], tuple[int, int]], int]:
    """A function that gives the base and the offset of a tensor of fixed size, and the arena's typical bytes."""
    arena, nbytes = plan_memory(graph)
    ports = {x: abi.FIRST_PORT + n for n, x in enumerate((*graph.inputs, *graph.outputs))}

    def address(x: Value) -> tuple[int, int]:
        holder, offset = graph.locate(x)
        if holder in ports:
            return ports[holder], offset
        return (abi.ARENA, arena[holder].const + offset) if holder in arena else (abi.WEIGHTS, -1)

    return address, nbytes.typical
