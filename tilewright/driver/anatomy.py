"""What the compiler knows of a model and a `.twm` file leaves out: its graph of kernels, their loops, and tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.driver.compile import Compiler
from tilewright.driver.dump import Dump
from tilewright.driver.opening import open_source
from tilewright.driver.records import Choice
from tilewright.files import PathLike
from tilewright.relay_like.graph import Value
from tilewright.relay_like.kernels import KernelGraph
from tilewright.relay_like.memory import live_ranges, plan_memory
from tilewright.runtime.model import Model
from tilewright.targets import parse_target


@dataclass(frozen=True)
class Kernel:
    name: str
    steps: tuple[int, ...]  # Those that call it.
    origin: str  # Of its schedule.
    trace: str
    expression: str
    loops: str


@dataclass(frozen=True)
class Tenant:
    """A tensor in the arena."""

    type: str
    steps: range
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Anatomy:
    # The vertices of the graph are the inputs, the steps and the outputs. Each lists those whose results it reads.
    reads: tuple[tuple[int, ...], ...]
    kernels: tuple[Kernel, ...]
    tenants: tuple[Tenant, ...]


class Recorder(Dump):
    """Keeps the kernels of the latest compilation, which for open dimensions comes only with the first call."""

    _graph: KernelGraph
    _choices: Mapping[str, Choice]

    def compile(
        self,
        path: Path,
        target: str,
        signature: str | None,
        entry: str | None,
        shapes: Mapping[str, Sequence[int | None]] | None,
        threads: int | None,
        opt_level: int,
        log: PathLike | bool | None,
        require_tuned: bool,
    ) -> Model:
        compiler = Compiler(parse_target(target, threads), opt_level, log, require_tuned, self)
        source = open_source(path, None, None, signature, entry)
        return compiler.model(source, source.with_shapes(shapes))

    def kernels(self, graph: KernelGraph, choices: Mapping[str, Choice]) -> None:
        super().kernels(graph, choices)
        self._graph, self._choices = graph, choices

    def anatomy(self) -> Anatomy:
        graph = self._graph
        steps: defaultdict[str, list[int]] = defaultdict(list)
        for step, call in enumerate(graph.calls):
            steps[call.task.key].append(step)
        offsets = plan_memory(graph).offsets
        return Anatomy(
            tuple(_reads(graph)),
            tuple(_kernel(self._choices[key], tuple(calls)) for key, calls in steps.items()),
            tuple(Tenant(str(x.type), life, offsets[x], x.type.nbytes) for x, life in live_ranges(graph).items()),
        )


def _kernel(choice: Choice, steps: tuple[int, ...]) -> Kernel:
    kernel, record = choice.kernel, choice.record
    origin = f"Tuned, by {record.rule}" if record else f"The rules' default, because {choice.miss}"
    return Kernel(kernel.task.name, steps, origin, kernel.schedule.trace, kernel.task.text, str(kernel.function))


def _reads(graph: KernelGraph) -> Iterator[tuple[int, ...]]:
    """A value may be a part of another, or consist of parts, so edges follow the bytes and not the names."""
    writers: defaultdict[Value, list[tuple[range, int]]] = defaultdict(list)

    def located(values: Sequence[Value]) -> Iterator[tuple[Value, range]]:
        for value in values:
            holder, offset = graph.locate(value)
            yield holder, range(offset, offset + value.type.nbytes)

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
