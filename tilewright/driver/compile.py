"""`tw.compile`: import, optimise the graph, schedule and compile each kernel, and assemble the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.driver.assemble import assemble
from tilewright.driver.dump import Dump
from tilewright.driver.records import Choice, Records, log_path, open_records
from tilewright.driver.sources import open_source, static_shapes
from tilewright.errors import LogError
from tilewright.files import PathLike
from tilewright.relay_like.kernels import KernelGraph
from tilewright.relay_like.passes.pipeline import passes_at
from tilewright.runtime.model import CompileReport, Model, Shapes
from tilewright.runtime.program import Program
from tilewright.targets import Target, parse_target

MAX_LISTED_MISSES = 20


def compile(
    source: Any,
    target: str = "cpu",
    *,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    threads: int | None = None,
    opt_level: int = 2,
    log: PathLike | bool | None = None,
    require_tuned: bool = False,
    dump_ir: PathLike | None = None,
) -> Model:
    """Compile a model, without measuring anything.

    `source` is the path of an ONNX or text IR file, an `onnx.ModelProto`, a `relay_like` graph, or a list of
    tensor expressions. A dimension that `shapes` leaves open is compiled for when the model is first called with
    it. Each kernel takes the best schedule in `log`: None is the user's default log, and False uses no records at
    all. With `require_tuned`, a kernel without a record is an error. `dump_ir` names a folder to write each stage to.
    """
    machine, dump = parse_target(target, threads), Dump(dump_ir)
    passes_at(opt_level)
    # A relative path should mean the same when an open shape is compiled later.
    if (path := log_path(log)) and not isinstance(log, bool | None):
        log = path.absolute()
    model = open_source(source)
    inputs = model.with_shapes(shapes)

    def compile_for(shapes: Shapes) -> tuple[Program, CompileReport]:
        with open_records(log, machine) as records:
            graph = best_cut(model.kernels(shapes, machine, opt_level, dump), records)
            choices = {key: records.choose(task) for key, task in graph.tasks.items()}
        if require_tuned:
            _refuse_misses(choices)
        return build_program(graph, choices, machine, dump)

    if (fixed := static_shapes(inputs)) is None:
        return Model(inputs, model.outputs, machine.threads, compile_for)
    program, report = compile_for(fixed)
    return Model.of(program, machine.threads, report)


def best_cut(graphs: Sequence[KernelGraph], records: Records) -> KernelGraph:
    """Of several ways to cut a source into kernels, the first, unless another has been tuned to run faster."""

    def seconds(graph: KernelGraph) -> float:
        return sum(next((r.seconds or 0 for r in records.winners(call.task)), float("inf")) for call in graph.calls)

    return min(graphs, key=seconds) if len(graphs) > 1 else graphs[0]


def build_program(
    graph: KernelGraph, choices: Mapping[str, Choice], target: Target, dump: Dump
) -> tuple[Program, CompileReport]:
    for choice in choices.values():
        dump.kernel(choice.kernel, target)
    program = assemble(graph, {key: choice.kernel for key, choice in choices.items()}, target)
    tuned = sum(choices[call.task.key].record is not None for call in graph.calls)
    activations = program.arena_bytes + program.scratch_bytes + target.threads * program.thread_scratch_bytes
    return program, CompileReport(len(graph.calls), tuned, activations, program.weights.nbytes, _misses(choices))


def _misses(choices: Mapping[str, Choice]) -> tuple[tuple[str, str], ...]:
    return tuple((choice.kernel.task.name, choice.miss) for choice in choices.values() if choice.record is None)


def _refuse_misses(choices: Mapping[str, Choice]) -> None:
    if misses := _misses(choices):
        lines = [f"  {name}: {why}" for name, why in misses[:MAX_LISTED_MISSES]]
        more = [f"  and {len(misses) - len(lines)} more"] * (len(misses) > len(lines))
        head = f"tuned kernels are required, but {len(misses)} of {len(choices)} have no usable record:"
        raise LogError("\n".join([head, *lines, *more]))
