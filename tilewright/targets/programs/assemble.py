"""From kernels and their schedules to a program: compile each, pack the weights, and plan the memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tilewright.dtypes import Array
from tilewright.relay_like.graph import Value
from tilewright.relay_like.planning.flow import PlannedControl
from tilewright.relay_like.planning.kernels import KernelCall, KernelGraph
from tilewright.relay_like.planning.memory import plan_blocks, plan_memory, planned_bytes, with_swaps
from tilewright.runtime import abi
from tilewright.runtime.flow import Control
from tilewright.runtime.ports import Port
from tilewright.runtime.program import Program, Step
from tilewright.targets import Target
from tilewright.targets.lowered import Lowered
from tilewright.targets.programs.code_cache import compile_kernels, support_code
from tilewright.targets.programs.formulas import Formulas
from tilewright.targets.programs.progress import with_progress
from tilewright.targets.programs.weights import Weights
from tilewright.targets.programs.work import count_work
from tilewright.te.index import ZERO, Index, as_index, maximum

PACKING_THREADS = 2

_Place = tuple[int, Index]  # A base, and an offset from it.


def assemble(
    graph: KernelGraph, kernels: Mapping[str, Lowered], target: Target, packed: dict[Hashable, Array] | None = None
) -> Program:
    """`kernels` has an entry for the key of each task. `packed` is as for `Weights`."""
    weights, formulas = Weights(kernels, packed), Formulas(graph.sizes)
    layout = _Layout(graph, weights, formulas)

    def arguments(call: KernelCall) -> Iterator[_Place]:
        kernel = kernels[call.task.key]
        values = dict(zip(kernel.task.inputs, call.inputs))
        for tensor in kernel.inputs:
            if tensor in values and values[tensor].data is None:
                yield layout.place(values[tensor])
            else:
                yield abi.WEIGHTS, as_index(weights.place(tensor, call))
        yield from map(layout.place, call.outputs)
        for symbol in map(dict(zip(kernel.task.symbols, call.sizes)).__getitem__, kernel.function.sizes):
            yield abi.NOTHING, as_index(symbol)

    flow = [control.converted(lambda size: size, layout.place) for control in layout.flow()]
    calls = [(call, tuple(arguments(call))) for call in weights.shared_by_buckets(graph.calls)]
    starts = [weights.place_array(slot.initial) for slot in graph.state]
    used = {call.task.key: kernels[call.task.key] for call, _ in calls}
    # NumPy and LLVM both release the GIL, so the weights are packed while the kernels compile.
    with ThreadPoolExecutor(PACKING_THREADS) as packers:
        block, packing = weights.fill(packers)
        compiled = dict(zip(used, compile_kernels(with_progress(used.values(), "compiling"))))
        works = {key: count_work(kernel) for key, kernel in used.items()}
        list(packing)

    def step(call: KernelCall, args: tuple[_Place, ...]) -> Step:
        symbol, work = compiled[call.task.key].symbol, works[call.task.key]
        kernel, counts = kernels[call.task.key], (work.flops, work.nbytes, work.weight_bytes)
        device, fixed = kernel.target.device, tuple((base, 0 if at.terms else at.const) for base, at in args)
        nbytes = [tensor.nbytes for tensor in (*kernel.inputs, *kernel.task.outputs)] + [0] * len(kernel.function.sizes)
        sizes = tuple(nbytes) if device == "cuda" else ()
        plain = Step(symbol, fixed, call.task.name, call.sources, *counts, device, sizes=sizes, checks=call.checks)
        plain = replace(plain, arithmetic=kernel.arithmetic)
        if graph.sizes is None:
            return plain
        added = tuple(formulas.number(at if at.terms else ZERO) for _, at in args)
        when, counted = formulas.number(call.when), formulas.number(call.operations)
        return replace(plain, added=added, when=when, counted=counted, undoes=call.undoes, failure=call.failure)

    steps = tuple(step(call, args) for call, args in calls)
    scratch = thread_scratch = ZERO
    needs = {(call.task.key, call.sizes): [ZERO, ZERO] for call, _ in calls}
    for key, sizes in list(needs):
        needs[key, sizes] = list(compiled[key].memory(sizes))
        own, each_thread = (planned_bytes(nbytes, graph.limits) for nbytes in needs[key, sizes])
        if own is not None and each_thread is not None:
            scratch, thread_scratch = maximum(scratch, own), maximum(thread_scratch, each_thread)
            del needs[key, sizes]
    for position, (call, _) in enumerate(calls):
        if later := needs.get((call.task.key, call.sizes)):
            flow.append(Control("reserve", tuple(later), before=position))
    controls = tuple(
        control.converted(formulas.number, lambda place: (place[0], formulas.number(place[1])))
        for control in sorted(flow, key=lambda control: control.before)
    )
    program = Program(
        target.machine,
        graph.sizes.ports if graph.sizes else tuple(_port(value.name, value) for value in graph.inputs),
        tuple(map(_port, graph.output_names, graph.outputs)),
        steps,
        {kernel.symbol: kernel.code for kernel in compiled.values()},
        support_code(target),
        block,
        max(layout.arena.typical, 0),
        scratch.typical,
        thread_scratch.typical,
        sizing=formulas.sizing(graph.outputs, (layout.arena, scratch, thread_scratch)),
        state=tuple(slot.lying_in(block, start) for slot, start in zip(graph.state, starts)),
        flow=controls,
    )
    return target.link(program, graph)


class _Layout:
    """Where every tensor lies."""

    def __init__(self, graph: KernelGraph, weights: Weights, formulas: Formulas) -> None:
        self._graph, self._weights = graph, weights
        (offsets, self.arena), blocks, ports = plan_memory(graph), plan_blocks(graph), (*graph.inputs, *graph.outputs)
        first_variable = abi.FIRST_PORT + len(ports) + 1
        self._places: dict[Value, _Place] = {value: (abi.ARENA, offset) for value, offset in offsets.items()}
        self._places |= {value: (first_variable + formulas.variable(block), ZERO) for value, block in blocks.items()}
        self._places |= {value: (abi.FIRST_PORT + n, ZERO) for n, value in enumerate(ports)}
        decided = [x for x in graph.outputs if any(as_index(dim).free & graph.limits.keys() for dim in x.shape)]
        self._blocks, self._allocated = blocks, {*blocks, *decided}

    def place(self, value: Value) -> _Place:
        holder, offset = self._graph.locate(value)
        if holder.data is not None and holder not in self._places:
            self._places[holder] = abi.WEIGHTS, as_index(self._weights.place_array(holder.data) or 0)
        # An empty tensor has no kernel to write it and no place, and is never read.
        base, start = self._places.get(holder, (abi.ARENA, ZERO))
        return base, start + offset

    def flow(self) -> Iterator[PlannedControl]:
        """The graph's controls, with an allocation for just those tensors that need one. They are not in order."""
        controls = with_swaps(self._graph, self._blocks)
        yield from (x for x in controls if x.op != "allocate" or x.tensors[0] in self._allocated)
        waiting = set(self._allocated)
        for position, call in enumerate(self._graph.calls):
            for holder in (self._graph.locate(value)[0] for value in call.outputs):
                if holder in waiting:
                    waiting.remove(holder)
                    place = f'node "{call.sources[-1]}"' if call.sources else call.task.name
                    yield Control("allocate", (holder.type.room, ZERO), (holder,), (f"a result of {place}",), position)


def _port(name: str, value: Value) -> Port:
    return Port(name, tuple(dim if isinstance(dim, int) else str(dim) for dim in value.shape), value.dtype)
