"""`tw.tune`: search for faster schedules, try the best in the whole model, and build it with the winners."""

from __future__ import annotations

import math
import numbers
import os
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tilewright.autotune.builds import Builds
from tilewright.autotune.by_hand import check_schedule
from tilewright.autotune.calibration import Batch, Calibration
from tilewright.autotune.changes import Change
from tilewright.autotune.devices import Devices
from tilewright.autotune.end_to_end import compare_merged
from tilewright.autotune.job import Brief, Job
from tilewright.autotune.local import LocalDevices
from tilewright.autotune.plans import Plan, Planning, with_numbered_calls, with_numbered_nodes
from tilewright.autotune.preparation import Settings, Tasks
from tilewright.autotune.real_inputs import kernel_inputs, sizes_of, to_time
from tilewright.autotune.records import Records, decisions_key, log_path
from tilewright.autotune.roofline import Roofline
from tilewright.autotune.simulated import SimulatedDevices
from tilewright.autotune.tuner import Tuner
from tilewright.driver.collector import rare_full_collections
from tilewright.driver.compile import Compiler, best_grouping, build_program, first_partition
from tilewright.driver.compile_options import CompileOptions
from tilewright.driver.dump import Dump
from tilewright.driver.opening import open_source
from tilewright.driver.options import with_options
from tilewright.driver.planning import PartitionPlanner
from tilewright.driver.roofline import RooflineMeter
from tilewright.driver.sources import ExpressionSource
from tilewright.errors import InputError, OptionError, UnsupportedError
from tilewright.files import PathLike, job
from tilewright.plugins import load_plugins
from tilewright.relay_like.planning.kernel_names import find_kernels
from tilewright.relay_like.planning.kernels import KernelGraph
from tilewright.relay_like.planning.precision import EXACT, with_precision
from tilewright.relay_like.planning.shape_buckets import BUCKETS, bucket_points
from tilewright.relay_like.sampling import GraphSampler
from tilewright.runtime.model import Model, dynamic_shapes_error, partitioned_error
from tilewright.runtime.ports import Port
from tilewright.runtime.program import CPU
from tilewright.schedule import trace
from tilewright.targets import Target, parse_target
from tilewright.targets.lowered import Rule
from tilewright.tuning_logs import TuningLog

DEFAULT_SECONDS = 60
STRATEGIES = ("guided", "random")


@dataclass(frozen=True)
class TuneResult:
    model: Model
    trials: int
    seconds: float  # That the job took.
    before: float | None  # The whole model's latency in seconds, timed in turns. None if it could not be timed.
    after: float | None
    failures: Mapping[str, int]  # Failed trials by cause.
    # For each tuned kernel: its name, and what the sampling primitives decided in the schedule that it now has.
    decisions: tuple[tuple[str, Mapping[str, Any]], ...] = field(repr=False)
    error: float | None = None  # With an error budget: the worst output's relative error on the samples, by norm.
    changes: tuple[Change, ...] = field(default=(), repr=False)  # The kernels that changed, by what they saved.
    graph_trials: int = 0  # Other decisions about the graph that were timed.
    stopped: str = ""  # Why the search ended before its budget did, if it did.


@job()
@rare_full_collections()
def tune(
    source: Any,
    target: str = "cpu",
    *,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    signature: str | None = None,
    entry: str | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    dims: Mapping[str, int | tuple[int, int]] | None = None,
    state: Mapping[str, str] | None = None,
    weights: str | None = None,
    precision: str = EXACT,
    error_budget: float | None = None,
    calibration: Any = None,
    threads: int | None = None,
    opt_level: int = 2,
    log: PathLike | bool | None = None,
    seconds: float | None = None,
    trials: int | None = None,
    seed: int = 0,
    strategy: str = "guided",
    transfer: bool = True,
    defaults: bool = True,
    template: Rule | None = None,
    cluster: Any = None,
    progress: bool = True,
    dump_ir: PathLike | None = None,
    kernels: Sequence[str] | None = None,
    schedules: Mapping[str, Rule] | Sequence[PathLike] | None = None,
    plugins: Sequence[PathLike] | None = None,
) -> TuneResult:
    """Tune a model, resuming from `log`, and compile it. The first options are those of `compile`.

    The job ends after `seconds` or `trials`, whichever comes first; with neither it takes a minute. `strategy` is
    "guided" or "random". `transfer` starts from similar tasks and a trained cost model, and `defaults` from the
    rules' own schedules. For a list of tensor expressions, `template(s)` may schedule them in place of the rules,
    with `s.sample_tile` and `s.sample_choice` for what is to be tuned. `cluster` is the address of a Dask
    scheduler, or a Dask client, to measure on. With dynamic dimensions, kernels are tuned at sizes across their ranges,
    and the result's latencies are the sum over those sizes. `kernels` names the only ones to tune. A kernel in
    `schedules` is tuned over what its function samples.

    `calibration` is sample inputs, in the forms that `tw.quantize` reads. Kernels and the model are then timed on them,
    and their sizes decide the shape buckets. With `error_budget`, each kernel gets the arithmetic that makes the model
    fastest while the relative error of every output stays within that.
    """
    start = time.monotonic()
    _check_options(seconds, trials, seed, strategy)
    if not (
        kernels is None or (isinstance(kernels, list | tuple) and kernels and all(isinstance(x, str) for x in kernels))
    ):
        raise OptionError(f"kernels is a list of one or more names, not {kernels!r}")
    if template is not None and schedules:
        raise OptionError("template and schedules would both schedule the kernel; give one of them")
    if error_budget is not None and (calibration is None or template or kernels):
        raise OptionError(
            "error_budget needs calibration to measure the error on, and takes no template and no kernels"
        )
    load_plugins(plugins)
    budget = DEFAULT_SECONDS if seconds is None and trials is None else seconds or math.inf
    machine, dump = parse_target(target, threads), Dump(dump_ir)
    compiler = Compiler(machine, opt_level, log, False, dump, schedules, precision, error_budget)
    with ExitStack() as stack:
        # The workers start while the model is imported.
        devices = stack.enter_context(closing(_open_devices(cluster, machine)))
        model = with_options(
            open_source(source, example_inputs, example_kwargs, signature, entry), dims, state, weights
        )
        if template is not None and not (callable(template) and isinstance(model, ExpressionSource)):
            raise OptionError("a template is a function of a schedule, and tunes a list of tensor expressions")
        inputs = model.with_shapes(shapes)
        # Of a partitioned model, only the first partition is known before it runs.
        partition, cause = first_partition(model, inputs, machine)
        if partition is None:
            raise dynamic_shapes_error(inputs, "be tuned", cause)
        if partition.question and calibration is not None:
            raise partitioned_error(partition.question, "be tuned on samples")
        ports, whole = inputs[: len(inputs) - len(model.state)], not partition.question
        samples = _read_samples(calibration, ports, 1 if error_budget is None else 2)
        opened = stack.enter_context(_open_log(log))

        planner, key = PartitionPlanner(model, partition, machine, opt_level, dump), decisions_key(machine, precision)
        use_shipped = log is not False and transfer and defaults
        records, sizes = Records(machine, opened, use_shipped=use_shipped), [sizes_of(each, ports) for each in samples]
        planning = _planning(planner, precision) if not (kernels or schedules or machine.simulation) else None
        own_rules: Mapping[str, Rule] = {}
        if planning:
            first = planning(records.decisions(key))
            begun = _with_buckets(first, planner, planning, sizes)
        else:
            planned = planner.by_decisions(records, precision, dumped=False)
            planned, own_rules = compiler.with_own_rules(planned, model, whole=whole)
            if not planned.graphs:
                raise partitioned_error(partition.question, "be tuned")
            written, records = (
                planned.graphs[-1 if template else 0],
                Records(machine, opened, use_shipped=use_shipped, own_rules=own_rules),
            )
            first = begun = Plan(with_numbered_calls(written), GraphSampler())

        timing_seconds = max(0.02 * (min(budget, 600) if budget < math.inf else 30), 0.1)
        builds = Builds(machine, records, devices, to_time(samples, ports), timing_seconds)
        for each in own_rules:
            check_schedule(builds.first(first.graph.tasks[each]).kernel)
        only = None if planning or error_budget else _keys_to_tune(written, kernels, builds)
        settings = Settings(int(seed), strategy, transfer, defaults, template and model.rule(template), own_rules, only)
        tasks = Tasks(machine, opened, settings, builds.winner, _weight_bytes(first.graph))
        tasks.sizes, tasks.inputs = sizes, kernel_inputs(begun.graph, builds, samples) if samples else {}
        brief = Brief(
            _name(source),
            start,
            budget,
            trials or math.inf,
            precision,
            key,
            defaults,
            samples,
            error_budget,
            planner.model_key if error_budget else "",
            lambda: _roofline(machine.threads) if devices.is_this_machine and machine.device == CPU else None,
        )
        with _progress_bar(start, budget, trials, progress, "simulated ms" if machine.simulation else "ms") as show:
            tuner: Tuner = Tuner(devices, opened, tasks.model, lambda: show(tuner))
            ending = Job(brief, tasks, tuner, builds, opened).run(first, begun, planning)
        before, after = ending.before, ending.after
        if template is not None and (compared := compare_merged(builds, opened, written, planned.graphs[0])):
            before, after = compared

        # The result is what `compile` now makes of the log.
        if error_budget is not None:
            planned = planner.by_mixture(records, error_budget, required=False)
            after = before * min(planned.mixture.ratio, 1) if before and planned.mixture else after
        else:
            planned = compiler.with_own_rules(planner.by_decisions(records, precision), model, whole=whole)[0]
        records.pinned = planned.pinned
        graph = best_grouping(planned.graphs, records)
        choices = {key: builds.choose(task) for key, task in graph.tasks.items()}
        program, report = build_program(graph, choices, machine, dump, planned.mixture, builds.packed)
    tuned = compiler.finish(model, inputs, compiler.completed(partition, program, report), cause)
    decisions = tuple((c.kernel.task.name, trace.decisions(c.record.trace)) for c in choices.values() if c.record)
    job_facts = tuner.trials, time.monotonic() - start, before, after, dict(tuner.failures), decisions
    return TuneResult(tuned, *job_facts, report.error, ending.changes, ending.graph_trials, ending.stopped)


def _read_samples(calibration: Any, ports: Sequence[Port], least: int) -> list[Batch]:
    if calibration is None:
        return []
    data = Calibration(calibration, ports)
    deque(data.first(), maxlen=0)
    if len(data.kept) < least:
        raise InputError("error_budget needs at least two samples: some to choose on, and others to confirm on")
    return data.kept


def _planning(planner: PartitionPlanner, precision: str) -> Planning | None:
    if not (planner.passes and planner.takes_decisions):
        return None
    passes = replace(planner.passes, graph=with_numbered_nodes(planner.passes.graph))

    def plan(preferred: Mapping[str, Any]) -> Plan:
        return Plan(with_precision(passes.plan(sampler := GraphSampler(preferred)), precision), sampler)

    return plan


def _with_buckets(
    first: Plan, planner: PartitionPlanner, planning: Planning, sizes: Sequence[Mapping[str, int]]
) -> Plan:
    """With the shape buckets that samples of these sizes call for."""
    if not (planner.passes and (points := bucket_points(sizes))):
        return first
    name, known = first.sampler.recall(BUCKETS, planner.passes.graph.nodes)
    return first if known == points else planning(first.preferred | {name: points})


def _weight_bytes(graph: KernelGraph) -> int:
    return sum(x.data.nbytes for x in {x for call in graph.calls for x in call.inputs} if x.data is not None)


def _name(source: Any) -> str:
    """For people who read the log."""
    if isinstance(source, str | os.PathLike):
        return Path(source).name
    return str(source[-1].name) if isinstance(source, list | tuple) else type(source).__name__


@cache
def _roofline(threads: int) -> Roofline:
    return RooflineMeter(threads).measure()


def _keys_to_tune(graph: KernelGraph, names: Sequence[str] | None, builds: Builds) -> set[str]:
    """A user's schedule that samples nothing stays as it is."""
    keys = {key for name in names for key in find_kernels(graph, name)} if names else set(graph.tasks)
    decisions = {
        key: builds.first(graph.tasks[key]).kernel.schedule.decisions for key in keys if graph.tasks[key].own_rule
    }
    return keys - {key for key, each in decisions.items() if all(len(x.options) == 1 for x in each)}


def check_savable(model: Any, options: CompileOptions) -> None:
    """Refuse what `Model.save` would, before minutes go into a result that could not be saved."""
    source = options.open(model)
    inputs = source.with_shapes(options.shapes)
    partition, cause = first_partition(source, inputs, parse_target(options.target))
    if partition is None:
        raise dynamic_shapes_error(inputs, "be saved", cause)
    if partition.question:
        raise partitioned_error(partition.question, "be saved")
    if source.state and not (partition.graph and partition.graph.state):
        raise UnsupportedError(f"the model has state, and cannot be saved: {cause}")


def _check_options(seconds: Any, trials: Any, seed: Any, strategy: Any) -> None:
    if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 < float(seconds) < math.inf):
        raise OptionError(f"seconds is a positive number, not {seconds!r}")
    if trials is not None and not (isinstance(trials, numbers.Integral) and int(trials) > 0):
        raise OptionError(f"trials is a whole number from 1, not {trials!r}")
    if not isinstance(seed, numbers.Integral):
        raise OptionError(f"seed is a whole number, not {seed!r}")
    if strategy not in STRATEGIES:
        raise OptionError(f"strategy is {' or '.join(STRATEGIES)}, not {strategy!r}")


@contextmanager
def _open_log(log: Any) -> Iterator[TuningLog]:
    with ExitStack() as stack:
        path = log_path(log) or Path(stack.enter_context(tempfile.TemporaryDirectory())) / "tuning.db"
        yield stack.enter_context(TuningLog.open(path, write=True))


def _open_devices(cluster: Any, target: Target) -> Devices:
    if target.simulation is not None:
        if cluster is not None:
            raise OptionError(f"{target.key} is measured in this process, and takes no cluster")
        return SimulatedDevices(target.simulation)
    if cluster is None:
        target.check_measurable()
        return LocalDevices()
    from tilewright.autotune.cluster import ClusterDevices

    return ClusterDevices(cluster, target)


@contextmanager
def _progress_bar(start: float, seconds: float, trials: int | None, enabled: bool, unit: str) -> Iterator[Any]:
    """A function that shows how much of the budget a tuner has spent."""
    with tqdm(
        total=1.0,
        desc="tuning",
        bar_format="{l_bar}{bar}| {elapsed}{postfix}",
        disable=not enabled,
        mininterval=0.5,
        miniters=0,
    ) as bar:

        def show(tuner: Tuner) -> None:
            spent = max((time.monotonic() - start) / seconds, tuner.trials / (trials or math.inf))
            bar.set_postfix_str(f"{tuner.trials} trials, kernels {tuner.latency * 1e3:.3g} {unit}", refresh=False)
            bar.update(min(spent, 0.999) - bar.n)

        yield show
        bar.n = 1.0
