"""From kernels and their schedules to a program: compile each, pack the weights, and plan the memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tilewright.dtypes import Array
from tilewright.relay_like.graph import Value
from tilewright.relay_like.planning.kernels import KernelCall, KernelGraph
from tilewright.relay_like.planning.memory import plan_memory
from tilewright.runtime import abi
from tilewright.runtime.ports import Port
from tilewright.runtime.program import Program, Step
from tilewright.targets import Target
from tilewright.targets.lowered import Lowered
from tilewright.targets.programs.code_cache import compile_kernel, support_code
from tilewright.targets.programs.formulas import Formulas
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
    places, arena = _places(graph)
    measured = list(graph.sizes.measured if graph.sizes else ())
    outputs = graph.outputs[: len(graph.outputs) - len(measured)]
    # A measured size is written into the table of bases, where later kernels find it as they find their tensors.
    table = abi.FIRST_PORT + len(graph.inputs) + len(outputs)
    slots = {symbol: table + 1 + n for n, symbol in enumerate(measured)}
    places |= {x: (table, as_index(8 * slot)) for x, slot in zip(graph.outputs[len(outputs) :], slots.values())}
    for value in graph.places:
        holder, offset = graph.locate(value)
        base, start = places.get(holder, (abi.ARENA, ZERO))
        places[value] = base, start + offset

    def arguments(call: KernelCall) -> Iterator[_Place]:
        kernel = kernels[call.task.key]
        values = dict(zip(kernel.task.inputs, call.inputs))
        for tensor in kernel.inputs:
            if tensor in values and values[tensor].data is None:
                # An empty tensor has no kernel to write it and no place, and is never read.
                yield places.get(values[tensor], (abi.ARENA, ZERO))
            else:
                yield abi.WEIGHTS, as_index(weights.place(tensor, call))
        yield from (places[value] for value in call.outputs)
        for symbol in map(dict(zip(kernel.task.symbols, call.sizes)).__getitem__, kernel.function.sizes):
            yield (slots[symbol], ZERO) if symbol in slots else (abi.NOTHING, as_index(symbol))

    calls = [(call, tuple(arguments(call))) for call in weights.shared_by_buckets(graph.calls)]
    starts = [weights.place_array(slot.initial) for slot in graph.state]
    used = {call.task.key: kernels[call.task.key] for call, _ in calls}
    # NumPy and LLVM both release the GIL, so the weights are packed while the kernels compile.
    with ThreadPoolExecutor(PACKING_THREADS) as packers:
        block, packing = weights.fill(packers)
        compiled = {key: compile_kernel(kernel) for key, kernel in used.items()}
        works = {key: count_work(kernel) for key, kernel in used.items()}
        list(packing)

    def step(call: KernelCall, args: tuple[_Place, ...]) -> Step:
        symbol, work = compiled[call.task.key].symbol, works[call.task.key]
        kernel, counts = kernels[call.task.key], (work.flops, work.nbytes, work.weight_bytes)
        device, fixed = kernel.target.device, tuple((base, 0 if at.terms else at.const) for base, at in args)
        sizes = tuple(tensor.nbytes for tensor in (*kernel.inputs, *kernel.task.outputs) if device == "cuda")
        plain = Step(symbol, fixed, call.task.name, call.sources, *counts, device, sizes=sizes, checks=call.checks)
        plain = replace(plain, arithmetic=kernel.arithmetic)
        if graph.sizes is None:
            return plain
        added = tuple(formulas.number(at if at.terms else ZERO) for _, at in args)
        return replace(plain, added=added, when=formulas.number(call.when), undoes=call.undoes, failure=call.failure)

    steps = tuple(step(call, args) for call, args in calls)
    scratch = thread_scratch = ZERO
    for key, sizes in dict.fromkeys((call.task.key, call.sizes) for call, _ in calls):
        own, each_thread = compiled[key].memory(sizes)
        scratch, thread_scratch = maximum(scratch, own), maximum(thread_scratch, each_thread)
    program = Program(
        target.machine,
        graph.sizes.ports if graph.sizes else tuple(_port(value.name, value) for value in graph.inputs),
        tuple(map(_port, graph.output_names, outputs)),
        steps,
        {kernel.symbol: kernel.code for kernel in compiled.values()},
        support_code(target),
        block,
        max(arena.typical, 0),
        scratch.typical,
        thread_scratch.typical,
        sizing=formulas.sizing(outputs, (arena, scratch, thread_scratch)),
        state=tuple(slot.lying_in(block, start) for slot, start in zip(graph.state, starts)),
    )
    return target.link(program, graph)


def _places(graph: KernelGraph) -> tuple[dict[Value, _Place], Index]:
    """Of the values that have memory of their own, and the size of the arena."""
    offsets, nbytes = plan_memory(graph)
    ports = {value: (abi.FIRST_PORT + n, ZERO) for n, value in enumerate((*graph.inputs, *graph.outputs))}
    return {value: (abi.ARENA, offset) for value, offset in offsets.items()} | ports, nbytes


def _port(name: str, value: Value) -> Port:
    return Port(name, tuple(dim if isinstance(dim, int) else str(dim) for dim in value.shape), value.dtype)
