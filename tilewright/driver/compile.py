"""`tw.compile`: import, optimise the graph, schedule and compile each kernel, and assemble the model."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilewright.autotune.by_hand import check_schedule
from tilewright.autotune.output_error import check_budget
from tilewright.autotune.records import Choice, Records, log_path, open_records
from tilewright.driver.collector import rare_full_collections
from tilewright.driver.dump import Dump
from tilewright.driver.kernel import try_intrinsics
from tilewright.driver.opening import open_source
from tilewright.driver.options import with_options
from tilewright.driver.own_schedules import match_schedules, read_schedules, with_own_rules
from tilewright.driver.planning import PartitionPlanner, Planned
from tilewright.driver.sources import ImportedSource, Source, static_shapes
from tilewright.dtypes import Array
from tilewright.errors import LogError, OptionError, TargetError
from tilewright.files import PathLike, current_job, job
from tilewright.frontends.partitioning import Partition
from tilewright.frontends.symbolic.integers import NeedsFixedSizes
from tilewright.plugins import load_plugins
from tilewright.relay_like.dimensions import DynamicShapes
from tilewright.relay_like.passes.guard_state import guard_state
from tilewright.relay_like.passes.pipeline import passes_at
from tilewright.relay_like.planning.kernels import KernelGraph
from tilewright.relay_like.planning.precision import EXACT, check_precision
from tilewright.runtime.model import (
    CompiledPartition,
    CompileReport,
    Model,
    Shapes,
    dynamic_shapes_error,
    partitioned_error,
)
from tilewright.runtime.ports import Port
from tilewright.runtime.program import Program, best_variant
from tilewright.runtime.state import State
from tilewright.schedule import Schedule
from tilewright.targets import Target, parse_target
from tilewright.targets.lowered import Rule
from tilewright.targets.programs.assemble import assemble
from tilewright.tuning_logs import Mixture

MAX_LISTED_MISSES = 20


@job()
@rare_full_collections()
def compile(
    source: Any,
    target: str | Sequence[str] = "cpu",
    *,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    signature: str | None = None,
    entry: str | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    dims: Mapping[str, int | tuple[int, int]] | None = None,
    state: Mapping[str, str] | None = None,
    random_seed: int | None = None,
    weights: str | None = None,
    precision: str = EXACT,
    error_budget: float | None = None,
    threads: int | None = None,
    opt_level: int = 2,
    log: PathLike | bool | None = None,
    require_tuned: bool = False,
    dump_ir: PathLike | None = None,
    schedule: Schedule | None = None,
    schedules: Mapping[str, Rule] | Sequence[PathLike] | None = None,
    plugins: Sequence[PathLike] | None = None,
) -> Model:
    """Compile a model, without measuring anything.

    `source` is the path of an ONNX, TFLite, .pt2, StableHLO or text IR file or of a SavedModel folder, an
    `onnx.ModelProto`, a `torch.nn.Module`, an `ExportedProgram`, a `jax.export.Exported`, a `relay_like` graph, or a
    list of tensor expressions. A `torch.nn.Module` is traced on `example_inputs` (a tuple, one tensor, or a dict of
    keywords) and `example_kwargs`. One build serves every size of a dimension that `shapes` leaves dynamic, or those in
    its range in `dims`. `state` pairs inputs with the outputs that they take at the next call; they then stay inside
    the model. `weights` is "int8" or "int4", to store float weights as that. `precision` is the arithmetic that
    products of floats may use where it is faster: "int16", "bfloat16" or "int8". `error_budget` instead takes the
    fastest arithmetic for each kernel with which `tw.tune` has measured this very model to stay within that error.
    `random_seed` starts the generator of a model that draws random numbers; by default it is 0.
    Each kernel takes the best schedule in `log`: None is the user's default log, and False uses no records at all.
    With `require_tuned`, a kernel without a record is an error.
    `dump_ir` names a folder to write each form of the model to. `signature` chooses among those of a TFLite file or a
    SavedModel, and `entry` among the functions of a StableHLO module.
    With a list of CPU targets the model has a variant for each, and a machine runs the best that it can.
    `schedule` is a hand-written one for a list of tensor expressions. `schedules` maps the names of a model's kernels
    to functions that schedule them, or lists files as `tilewright kernel` writes them; their results are checked
    against the default schedule's. `plugins` are Python files to run first.
    """
    load_plugins(plugins)
    if schedule is not None and error_budget is not None:
        raise OptionError("error_budget chooses each kernel's arithmetic and schedule, so it takes no schedule")
    if schedule is not None and schedules:
        raise OptionError("schedule and schedules would both schedule the kernel; give one of them")
    names: list[Any] = list(target) if isinstance(target, list | tuple) else [target]
    targets = list(dict.fromkeys(parse_target(name, threads) for name in names))
    if len(targets) != 1 and not (targets and all(each.has_variants for each in targets)):
        raise TargetError(f"a list of targets names one or more CPUs, not {names!r}")
    compilers = [
        Compiler(each, opt_level, log, require_tuned, Dump(dump_ir), schedules, precision, error_budget)
        for each in targets
    ]
    model = open_source(source, example_inputs, example_kwargs, signature, entry)
    model = with_options(model, dims, state, weights, random_seed)
    if schedule is not None:
        model.use_schedule(schedule)
        try_intrinsics(schedule, targets[0])
    inputs = model.with_shapes(shapes)
    return compilers[0].model(model, inputs) if len(compilers) == 1 else _with_variants(compilers, model, inputs)


def _with_variants(compilers: Sequence[Compiler], source: Source, inputs: Sequence[Port]) -> Model:
    reports: dict[Program, CompileReport] = {}
    partition, cause = first_partition(source, inputs, compilers[0].target)
    if partition is None:
        raise dynamic_shapes_error(inputs, "have several variants", cause)
    for compiler in compilers:
        built = compiler.build(source, partition, whole=not partition.question)
        if built.program is None or built.report is None or built.question:
            raise partitioned_error(built.question, "have several variants")
        reports[built.program] = built.report
    best = best_variant(reports)
    report = next(report for program, report in reports.items() if program.machine == best.machine)
    misses = [(kernel, f"for {p.machine.name}, {why}") for p, each in reports.items() for kernel, why in each.misses]
    return Model.of(best, compilers[0].target.threads, replace(report, misses=tuple(misses)), source.convention)


def first_partition(source: Source, inputs: Sequence[Port], target: Target) -> tuple[Partition | None, str]:
    """What serves every call, if anything does. If it could not have dynamic sizes or its state in place: why not."""
    fixed, cause = static_shapes(inputs), ""
    if fixed is not None and not target.takes_sizes:
        partition = source.partition(fixed)
        if source.state and partition.graph and not partition.question:
            graph = replace(partition.graph, sizes=DynamicShapes(tuple(inputs)), state=source.state)
            return Partition(guard_state(graph)), ""
        return partition, "it is partitioned" * bool(source.state)
    if fixed is None or source.state:
        if not target.takes_sizes:
            cause = "only kernels for the CPU take their sizes as they run"
        elif unranked := [port.name for port in inputs if port.shape is None]:
            cause = f"the input {unranked[0]!r} has no known number of dimensions"
        else:
            try:
                return source.dynamic_partition(source.facts(inputs)), ""
            except NeedsFixedSizes as error:
                cause = str(error)
    return None if fixed is None else source.partition(fixed), cause


class Compiler:
    """The options, which hold also for whatever a model compiles later, as it meets new shapes and values."""

    def __init__(
        self,
        target: Target,
        opt_level: int,
        log: Any,
        require_tuned: bool,
        dump: Dump,
        schedules: Any = None,
        precision: str = EXACT,
        error_budget: float | None = None,
    ) -> None:
        passes_at(opt_level)
        self.target, self.opt_level, self.require_tuned, self.dump = target, opt_level, require_tuned, dump
        self.precision, self.error_budget = check_precision(precision), error_budget
        check_budget(error_budget)
        if error_budget is not None and (precision != EXACT or schedules):
            other = "schedules" if schedules else "precision"
            raise OptionError(f"error_budget chooses each kernel's arithmetic and schedule, so it takes no {other}")
        self._job, self._schedules = current_job(), read_schedules(schedules)
        # A relative path should mean the same then.
        self.log = path.absolute() if (path := log_path(log)) and not isinstance(log, bool | None) else log

    @property
    def has_schedules(self) -> bool:
        return bool(self._schedules)

    def model(self, source: Source, inputs: Sequence[Port], *, is_body: bool = False) -> Model:
        partition, cause = first_partition(source, inputs, self.target)
        whole = partition is not None and not partition.question and not is_body
        if self._schedules and not (whole or is_body):
            warnings.warn(
                "the model is compiled as it runs, so a schedule whose name fits no kernel is ignored", stacklevel=2
            )
        first = self.build(source, partition, whole=whole) if partition else None
        return self.finish(source, inputs, first, cause)

    def finish(self, source: Source, inputs: Sequence[Port], first: CompiledPartition | None, cause: str = "") -> Model:
        threads, later = self.target.threads, partial(self.later_partition, source)
        if first and first.program and not first.question and len(first.program.state) == len(source.state):
            # Unless some sizes are left to be compiled for by themselves, this lets go of the source's weights.
            leaves = first.program.sizing and first.program.sizing.guards and not source.state
            return Model.of(first.program, threads, first.report, source.convention, later if leaves else None)
        ranges = list(source.ranges.values())
        state = State(source.state, inputs, ranges) if source.state else None
        return Model(inputs, source.outputs, threads, later, first, source.convention, state, ranges, cause)

    def later_partition(self, source: Source, shapes: Shapes, answers: Sequence[Hashable]) -> CompiledPartition:
        with self._job.running(), rare_full_collections():
            return self.build(source, source.partition(shapes, answers))

    def build(self, source: Source, partition: Partition, *, whole: bool = False) -> CompiledPartition:
        """If the partition is the `whole` model, each of the user's schedules must find its kernel there."""
        planned, own_rules = self.kernels(source, partition, whole=whole)
        if not planned.graphs:
            return self.completed(partition, None, None)
        graph, choices = self.choose(planned, own_rules)
        for key in own_rules if source.schedule is None else ():
            check_schedule(choices[key].kernel)
        return self.completed(partition, *build_program(graph, choices, self.target, self.dump, planned.mixture))

    def kernels(self, source: Source, partition: Partition, *, whole: bool) -> tuple[Planned, dict[str, Rule]]:
        """The ways to group a partition into kernels, and the user's functions by the keys of their tasks."""
        planner = PartitionPlanner(source, partition, self.target, self.opt_level, self.dump)
        with open_records(self.log, self.target, warns=False) as records:
            if self.error_budget is not None and (partition.graph or not isinstance(source, ImportedSource)):
                planned = planner.by_mixture(records, self.error_budget, required=self.require_tuned)
            else:
                planned = planner.by_decisions(records, self.precision)
        return self.with_own_rules(planned, source, whole=whole)

    def with_own_rules(self, planned: Planned, source: Source, *, whole: bool) -> tuple[Planned, dict[str, Rule]]:
        if not planned.graphs:
            return planned, {}
        functions, last = (
            {name: source.rule(function) for name, function in self._schedules.items()},
            planned.graphs[-1],
        )
        rules = match_schedules(last, functions, whole=whole)
        rules |= dict.fromkeys(last.tasks, source.schedule) if source.schedule else {}
        graph, rules = with_own_rules(last, rules)
        return Planned([graph]) if rules else planned, rules

    def choose(self, planned: Planned, own_rules: Mapping[str, Rule]) -> tuple[KernelGraph, dict[str, Choice]]:
        with open_records(self.log, self.target, own_rules) as records:
            records.pinned = planned.pinned
            graph = best_grouping(planned.graphs, records)
            choices = {key: records.choose(task) for key, task in graph.tasks.items()}
        if self.require_tuned:
            _refuse_misses(choices)
        return graph, choices

    def completed(
        self, partition: Partition, program: Program | None, report: CompileReport | None
    ) -> CompiledPartition:
        body = (
            self.model(ImportedSource(partition.body), partition.body.inputs, is_body=True) if partition.body else None
        )
        return CompiledPartition(program, report, partition.reads, partition.question, body)


def best_grouping(graphs: Sequence[KernelGraph], records: Records) -> KernelGraph:
    """Of several ways to group a source into kernels, the first, unless another has been tuned to run faster."""

    def seconds(graph: KernelGraph) -> float:
        return sum(next((r.seconds or 0 for r in records.winners(call.task)), float("inf")) for call in graph.calls)

    return min(graphs, key=seconds) if len(graphs) > 1 else graphs[0]


def build_program(
    graph: KernelGraph,
    choices: Mapping[str, Choice],
    target: Target,
    dump: Dump,
    mixture: Mixture | None = None,
    packed: dict[Hashable, Array] | None = None,
) -> tuple[Program, CompileReport]:
    dump.kernels(graph, choices)
    program = assemble(graph, {key: choice.kernel for key, choice in choices.items()}, target, packed)
    tuned = sum(choices[call.task.key].record is not None for call in graph.calls)
    activations = program.arena_bytes + program.scratch_bytes + target.threads * program.thread_scratch_bytes
    on_cpu = tuple((node, step.reason) for step in program.steps if step.reason for node in step.sources or [step.name])
    needs = tuple(dict.fromkeys(graph.sizes.guards.values())) if graph.sizes else ()
    narrowed = tuple({(step.name, step.arithmetic): None for step in program.steps if step.arithmetic})
    return program, CompileReport(
        len(graph.calls),
        tuned,
        activations,
        program.weights.nbytes,
        _misses(choices),
        on_cpu,
        needs,
        narrowed,
        mixture.error if mixture else None,
    )


def _misses(choices: Mapping[str, Choice]) -> tuple[tuple[str, str], ...]:
    missed = [choice for choice in choices.values() if choice.is_miss]
    return tuple((choice.kernel.task.name, choice.miss) for choice in missed)


def _refuse_misses(choices: Mapping[str, Choice]) -> None:
    if misses := _misses(choices):
        lines = [f"  {name}: {why}" for name, why in misses[:MAX_LISTED_MISSES]]
        more = [f"  and {len(misses) - len(lines)} more"] * (len(misses) > len(lines))
        head = f"tuned kernels are required, but {len(misses)} of {len(choices)} have no usable record:"
        raise LogError("\n".join([head, *lines, *more]))
