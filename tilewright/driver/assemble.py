"""From kernels and their schedules to a program: compile each, pack the weights, and plan the memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tilewright import dtypes
from tilewright.driver.code_cache import compile_kernel, support_code
from tilewright.driver.work import count_work
from tilewright.dtypes import Array
from tilewright.relay_like.graph import Value
from tilewright.relay_like.kernels import KernelCall, KernelGraph
from tilewright.relay_like.memory import plan_memory
from tilewright.runtime import abi
from tilewright.runtime.memory import allocate
from tilewright.runtime.ports import Port
from tilewright.runtime.program import Program, Step
from tilewright.targets import Target
from tilewright.targets.lowered import Lowered
from tilewright.te.tensor import Tensor, operations

PACKING_THREADS = 2


def assemble(graph: KernelGraph, kernels: Mapping[str, Lowered], target: Target) -> Program:
    """`kernels` has an entry for the key of each task."""
    plan, weights = plan_memory(graph), _Weights()
    places = {value: (abi.ARENA, offset) for value, offset in plan.offsets.items()}
    places |= {value: (abi.FIRST_PORT + n, 0) for n, value in enumerate((*graph.inputs, *graph.outputs))}
    for value in graph.places:
        holder, offset = graph.locate(value)
        base, start = places.get(holder, (abi.ARENA, 0))
        places[value] = base, start + offset

    def arguments(call: KernelCall) -> Iterator[tuple[int, int]]:
        kernel = kernels[call.task.key]
        values = dict(zip(kernel.task.inputs, call.inputs))
        for tensor in kernel.inputs:
            if tensor in values and values[tensor].data is None:
                # An empty tensor has no kernel to write it and no place, and is never read.
                yield places.get(values[tensor], (abi.ARENA, 0))
            else:
                yield abi.WEIGHTS, weights.place(kernel, tensor, call)
        yield from (places[value] for value in call.outputs)

    calls = [(call, tuple(arguments(call))) for call in graph.calls]
    # NumPy and LLVM both release the GIL, so the weights are packed while the kernels compile.
    with ThreadPoolExecutor(PACKING_THREADS) as packers:
        block, packing = weights.fill(packers)
        compiled = {key: compile_kernel(kernel) for key, kernel in kernels.items()}
        works = {key: count_work(kernel) for key, kernel in kernels.items()}
        list(packing)

    def step(call: KernelCall, args: tuple[tuple[int, int], ...]) -> Step:
        symbol, work = compiled[call.task.key].symbol, works[call.task.key]
        kernel, counts = kernels[call.task.key], (work.flops, work.nbytes, work.weight_bytes)
        device = kernel.target.device
        sizes = tuple(tensor.nbytes for tensor in (*kernel.inputs, *kernel.task.outputs) if device == "cuda")
        return Step(symbol, args, call.task.name, call.sources, *counts, device, sizes=sizes)

    program = Program(
        target.machine,
        tuple(_port(value.name, value) for value in graph.inputs),
        tuple(map(_port, graph.output_names, graph.outputs)),
        tuple(step(call, args) for call, args in calls),
        {kernel.symbol: kernel.code for kernel in compiled.values()},
        support_code(target),
        block,
        plan.nbytes,
        max((kernel.scratch for kernel in compiled.values()), default=0),
        max((kernel.thread_scratch for kernel in compiled.values()), default=0),
    )
    return target.link(program, graph)


def _port(name: str, value: Value) -> Port:
    return Port(name, tuple(dim for dim in value.shape if isinstance(dim, int)), value.dtype)


@dataclass(frozen=True)
class _Weight:
    offset: int
    kernel: Lowered
    tensor: Tensor
    constants: Mapping[Tensor, Array]


class _Weights:
    """All constants in one block, in the order of their use, each in the form that its kernel reads."""

    def __init__(self) -> None:
        self._entries: dict[tuple[object, ...], _Weight] = {}
        self._nbytes = 0

    def place(self, kernel: Lowered, tensor: Tensor, call: KernelCall) -> int:
        needed = {op.outputs[0] for op in operations([tensor.op])}
        values = {t: value for t, value in zip(kernel.task.inputs, call.inputs) if t in needed}
        key = (values[tensor],) if tensor in values else (tensor, *values.values())
        if key not in self._entries:
            constants = {t: value.data for t, value in values.items() if value.data is not None}
            self._entries[key] = _Weight(self._nbytes, kernel, tensor, constants)
            self._nbytes += abi.aligned(tensor.nbytes)
        return self._entries[key].offset

    def fill(self, packers: ThreadPoolExecutor) -> tuple[Array, Iterator[None]]:
        """The block, which is complete once the iterator has been exhausted."""
        block = allocate(self._nbytes)

        def pack(entry: _Weight) -> None:
            tensor = entry.tensor
            place = np.ndarray(tensor.shape, dtypes.to_numpy(tensor.dtype), block, entry.offset)
            place[...] = entry.kernel.precompute(tensor, entry.constants)

        return block, packers.map(pack, self._entries.values())
