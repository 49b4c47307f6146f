"""What the compiler knows of a model and a `.twm` file leaves out: its graph of kernels, their loops, and tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.autotune.records import Choice
from tilewright.driver.dump import Dump
from tilewright.relay_like.graph import Value
from tilewright.relay_like.planning.kernels import KernelCall, KernelGraph
from tilewright.relay_like.planning.memory import live_ranges, plan_memory
from tilewright.runtime.model import Model, first_program
from tilewright.runtime.program import Program
from tilewright.te.index import as_index


@dataclass(frozen=True)
class Kernel:
    name: str
    steps: tuple[int, ...]  # Those that call it.
    origin: str  # Of its schedule.
    trace: str
    expression: str
    loops: str


@dataclass(frozen=True)
class ArenaTensor:
    """A tensor in the arena. Its offset and its bytes are for the typical sizes of any dynamic dimensions."""

    type: str
    steps: range
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Anatomy:
    # The vertices of the graph are the inputs, the steps and the outputs. Each lists those whose results it reads.
    reads: tuple[tuple[int, ...], ...]
    kernels: tuple[Kernel, ...]
    tensors: tuple[ArenaTensor, ...]


class Recorder(Dump):
    """Keeps the kernels of the latest compilation, which for a specialised model comes only with the first call."""

    latest: KernelGraph
    _choices: Mapping[str, Choice]

    def kernels(self, graph: KernelGraph, choices: Mapping[str, Choice]) -> None:
        super().kernels(graph, choices)
        self.latest, self._choices = graph, choices

    def anatomy(self, model: Model, ran: Sequence[int] | None) -> Anatomy:
        """Of the steps that `ran`, or of all."""
        graph, offsets = self.latest, plan_memory(self.latest)[0]
        if ran is not None and graph.sizes and (program := first_program(model)):
            calls = tuple(_call_of(step, graph, program) for step in ran)
            graph = replace(graph, calls=calls, flow=())
        steps: defaultdict[str, list[int]] = defaultdict(list)
        for step, call in enumerate(graph.calls):
            steps[call.task.key].append(step)
        lives = {x: life for x, life in live_ranges(graph).items() if x in offsets}
        return Anatomy(
            tuple(_reads(graph)),
            tuple(_kernel(self._choices[key], tuple(calls)) for key, calls in steps.items()),
            tuple(ArenaTensor(str(x.type), life, offsets[x].typical, x.type.room.typical) for x, life in lives.items()),
        )


def _call_of(step: int, graph: KernelGraph, program: Program) -> KernelCall:
    """A shape bucket that would need its own copy of the weights has the code of a more general one in the program."""
    wanted = graph.calls[step].outputs, program.steps[step].kernel
    alike = [call for call, each in zip(graph.calls, program.steps) if (call.outputs, each.kernel) == wanted]
    return max(alike, key=lambda call: len(call.sizes))


def _kernel(choice: Choice, steps: tuple[int, ...]) -> Kernel:
    kernel, record = choice.kernel, choice.record
    untuned = "Written by hand" if kernel.task.own_rule else f"The rules' default, because {choice.miss}"
    origin = f"Tuned, by {record.rule}" if record else untuned
    return Kernel(kernel.task.name, steps, origin, kernel.schedule.trace, kernel.task.text, str(kernel.function))


def _reads(graph: KernelGraph) -> Iterator[tuple[int, ...]]:
    """A value may be a part of another, or consist of parts, so edges follow the bytes and not the names."""
    writers: defaultdict[Value, list[tuple[range, int]]] = defaultdict(list)

    def located(values: Sequence[Value]) -> Iterator[tuple[Value, range]]:
        for value in values:
            holder, offset = graph.locate(value)
            start = as_index(offset).typical
            yield holder, range(start, start + value.type.room.typical)

    vertices: list[tuple[Sequence[Value], Sequence[Value]]] = [((), (x,)) for x in graph.inputs]
    vertices += [(call.inputs, call.outputs) for call in graph.calls]
    vertices += [((x,), ()) for x in graph.outputs]
    for vertex, (read, written) in enumerate(vertices):
        found = {
            writer
            for holder, wanted in located(read)
            for part, writer in writers[holder]
            if max(part.start, wanted.start) < min(part.stop, wanted.stop)
        }
        yield tuple(sorted(found))
        for holder, part in located(written):
            writers[holder].append((part, vertex))
