"""`tw.compile`: import, optimise the graph, schedule and compile each kernel, and assemble the model."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.autotune.by_hand import check_schedule
from tilewright.autotune.output_error import check_budget
from tilewright.autotune.records import Choice, Records, log_path, open_records
from tilewright.driver.collector import rare_full_collections
from tilewright.driver.dump import Dump
from tilewright.driver.importing import (
    first_import,
    general_import,
    has_loose_names,
    import_for_shapes,
    import_for_values,
)
from tilewright.driver.kernel import try_intrinsics
from tilewright.driver.opening import open_source
from tilewright.driver.options import with_options
from tilewright.driver.own_schedules import match_schedules, read_schedules, with_own_rules
from tilewright.driver.planning import ModelPlanner, Planned
from tilewright.driver.sources import Source
from tilewright.dtypes import Array
from tilewright.errors import LogError, OptionError, TargetError
from tilewright.files import PathLike, current_job, job
from tilewright.frontends.specialising import Imported
from tilewright.frontends.symbolic.integers import NeedsFixedSizes
from tilewright.plugins import load_plugins
from tilewright.relay_like.passes.pipeline import passes_at
from tilewright.relay_like.planning.kernels import KernelGraph
from tilewright.relay_like.planning.precision import EXACT, check_precision
from tilewright.runtime.arrays import check_shapes
from tilewright.runtime.model import (
    Answer,
    Compiled,
    CompileReport,
    Model,
    Shapes,
    dynamic_shapes_error,
    needs_values_error,
)
from tilewright.runtime.ports import Port
from tilewright.runtime.program import Program, best_variant
from tilewright.runtime.state import State
from tilewright.schedule import Schedule
from tilewright.targets import Target, parse_target
from tilewright.targets.lowered import Rule
from tilewright.targets.programs.assemble import assemble
from tilewright.targets.programs.progress import with_progress
from tilewright.targets.programs.sharing import WeightPool, with_general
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
    imported, cause = first_import(source, inputs, compilers[0].target)
    if imported is None:
        raise dynamic_shapes_error(inputs, "have several variants", cause)
    if imported.question:
        raise needs_values_error(imported.question, "have several variants")
    reports: dict[Program, CompileReport] = {}
    for compiler in compilers:
        built = compiler.build(source, imported, whole=True)
        assert built.report is not None
        reports[_Later(compiler, source, inputs, imported).complete(_with_labels(built.program, source))] = built.report
    best = best_variant(reports)
    report = next(report for program, report in reports.items() if program.machine == best.machine)
    misses = [(kernel, f"for {p.machine.name}, {why}") for p, each in reports.items() for kernel, why in each.misses]
    return Model.of(best, compilers[0].target.threads, replace(report, misses=tuple(misses)), source.convention)


def _with_labels(program: Program, source: Source) -> Program:
    labels = {port.name: port.labels for port in source.outputs}
    return replace(program, outputs=tuple(replace(port, labels=labels.get(port.name)) for port in program.outputs))


class _Later:
    """What a model compiles after `compile` has returned."""

    def __init__(self, compiler: Compiler, source: Source, inputs: Sequence[Port], first: Imported | None) -> None:
        self._compiler, self._source, self._inputs, self._job = compiler, source, inputs, current_job()
        sizes = first.graph.sizes if first and first.graph and not source.state else None
        self._is_narrowed = bool(sizes and sizes.dimensions and (sizes.is_narrowed or has_loose_names(source, inputs)))
        self._general: Program | None = None

    def is_needed_by(self, program: Program) -> bool:
        guards = program.sizing.guards if program.sizing else ()
        assumes = guards or self._is_narrowed or any(control.op == "assume" for control in program.flow)
        return bool(assumes) and not program.state

    def check_shapes(self, shapes: Shapes) -> None:
        ports, ranges = self._inputs, list(self._source.ranges.values())
        check_shapes(ports, shapes, ranges, names_bind=self._source.names_bind or bool(self._source.state))

    def specialise(self, shapes: Shapes, answers: Sequence[Answer] | None) -> Compiled:
        source, target = self._source, self._compiler.target
        with self._job.running(), rare_full_collections():
            if answers is None:
                return self._compiler.build(source, import_for_shapes(source, shapes, target))
            return self._compiler.build(source, import_for_values(source, shapes, answers, target))

    def complete(self, program: Program) -> Program:
        if self._is_narrowed and self._general is None:
            with self._job.running(), rare_full_collections():
                try:
                    imported = general_import(self._source, self._inputs)
                except NeedsFixedSizes as error:
                    self._is_narrowed = False
                    warnings.warn(f"the file will take only sizes that meet its guards, since {error}", stacklevel=3)
                else:
                    self._general = self._compiler.plainly().build(self._source, imported).program
        return with_general(program, self._general) if self._general else program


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
        self._schedules = read_schedules(schedules)
        self.pool: WeightPool | None = None
        # A relative path should mean the same then.
        self.log = path.absolute() if (path := log_path(log)) and not isinstance(log, bool | None) else log

    @property
    def has_schedules(self) -> bool:
        return bool(self._schedules)

    def plainly(self) -> Compiler:
        """For a program that seldom runs: no tuned kernels are required of it, and it is not dumped."""
        twin = copy.copy(self)
        twin.require_tuned, twin.dump, twin.error_budget = False, Dump(), None
        return twin

    def model(self, source: Source, inputs: Sequence[Port]) -> Model:
        imported, cause = first_import(source, inputs, self.target)
        whole = imported is not None and not imported.question
        if self._schedules and not whole:
            warnings.warn(
                "the model is compiled as it runs, so a schedule whose name fits no kernel is ignored", stacklevel=2
            )
        first = self.build(source, imported, whole=whole) if imported else None
        return self.finish(source, inputs, imported, first, cause)

    def finish(
        self, source: Source, inputs: Sequence[Port], imported: Imported | None, first: Compiled | None, cause: str = ""
    ) -> Model:
        threads, later = self.target.threads, _Later(self, source, inputs, imported)
        first = first and replace(first, program=_with_labels(first.program, source))
        if first and not first.question and len(first.program.state) == len(source.state):
            # Unless some calls are left to be compiled for by themselves, this lets go of the source's weights.
            needed = later if later.is_needed_by(first.program) else None
            return Model.of(first.program, threads, first.report, source.convention, needed)
        ranges = list(source.ranges.values())
        state = State(source.state, inputs, ranges) if source.state else None
        return Model(inputs, source.outputs, threads, later, first, source.convention, state, ranges, cause)

    def build(self, source: Source, imported: Imported, *, whole: bool = False) -> Compiled:
        """If that is the `whole` model, each of the user's schedules must find its kernel there."""
        planned, own_rules = self.kernels(source, imported, whole=whole)
        graph, choices = self.choose(planned, own_rules)
        for key in own_rules if source.schedule is None else ():
            check_schedule(choices[key].kernel)
        program, report = build_program(graph, choices, self.target, self.dump, planned.mixture)
        return Compiled(self.pool.share(program) if self.pool else program, report, imported.question)

    def kernels(self, source: Source, imported: Imported, *, whole: bool) -> tuple[Planned, dict[str, Rule]]:
        """The ways to group a model into kernels, and the user's functions by the keys of their tasks."""
        planner = ModelPlanner(source, imported, self.target, self.opt_level, self.dump)
        with open_records(self.log, self.target, warns=False) as records:
            if self.error_budget is not None:
                planned = planner.by_mixture(records, self.error_budget, required=self.require_tuned)
            else:
                planned = planner.by_decisions(records, self.precision)
        return self.with_own_rules(planned, source, whole=whole)

    def with_own_rules(self, planned: Planned, source: Source, *, whole: bool) -> tuple[Planned, dict[str, Rule]]:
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
            choices = {key: records.choose(task) for key, task in with_progress(graph.tasks.items(), "scheduling")}
        if self.require_tuned:
            _refuse_misses(choices)
        return graph, choices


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
