"""`tw.tune`: search for faster schedules, try the best in the whole model, and build it with the winners."""

from __future__ import annotations

import math
import numbers
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from tilewright.autotune.by_hand import check_schedule
from tilewright.autotune.devices import Devices
from tilewright.autotune.local import LocalDevices
from tilewright.autotune.records import Choice, Records, log_path
from tilewright.autotune.simulated import SimulatedDevices
from tilewright.driver.compile import Compiler, best_grouping, build_program, first_partition
from tilewright.driver.compile_options import CompileOptions
from tilewright.driver.dump import Dump
from tilewright.driver.opening import open_source
from tilewright.driver.options import with_options
from tilewright.driver.sources import ExpressionSource
from tilewright.errors import OptionError, UnsupportedError
from tilewright.files import PathLike, job
from tilewright.plugins import load_plugins
from tilewright.relay_like.planning.kernel_names import find_kernels
from tilewright.relay_like.planning.kernels import KernelGraph
from tilewright.relay_like.planning.precision import EXACT
from tilewright.runtime.model import Model, dynamic_shapes_error, partitioned_error
from tilewright.schedule import trace
from tilewright.targets import Target, parse_target
from tilewright.targets.lowered import Rule
from tilewright.tuning_logs import TuningLog

if TYPE_CHECKING:
    from tilewright.autotune.tuner import Tuner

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


@job()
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
    """
    start = time.monotonic()
    _check_options(seconds, trials, seed, strategy)
    if not (
        kernels is None or (isinstance(kernels, list | tuple) and kernels and all(isinstance(x, str) for x in kernels))
    ):
        raise OptionError(f"kernels is a list of one or more names, not {kernels!r}")
    if template is not None and schedules:
        raise OptionError("template and schedules would both schedule the kernel; give one of them")
    load_plugins(plugins)
    budget = DEFAULT_SECONDS if seconds is None and trials is None else seconds or math.inf
    machine, dump = parse_target(target, threads), Dump(dump_ir)
    compiler = Compiler(machine, opt_level, log, False, dump, schedules, precision)
    model = with_options(open_source(source, example_inputs, example_kwargs, signature, entry), dims, state, weights)
    if template is not None and not (callable(template) and isinstance(model, ExpressionSource)):
        raise OptionError("a template is a function of a schedule, and tunes a list of tensor expressions")
    inputs = model.with_shapes(shapes)
    # Of a partitioned model, only the first partition is known before it runs.
    partition, cause = first_partition(model, inputs, machine)
    if partition is None:
        raise dynamic_shapes_error(inputs, "be tuned", cause)

    with ExitStack() as stack:
        opened = stack.enter_context(_open_log(log))
        devices = stack.enter_context(closing(_open_devices(cluster, machine)))
        # XGBoost and scikit-learn are slow to import, so that waits until the options are good and the workers started.
        from tilewright.autotune.end_to_end import EndToEnd
        from tilewright.autotune.preparation import Settings, prepare
        from tilewright.autotune.tuner import Tuner

        groupings, own_rules = compiler.kernels(model, partition, whole=not partition.question)
        if not groupings:
            raise partitioned_error(partition.question, "be tuned")
        graph = groupings[-1 if template else 0]
        records = Records(machine, opened, use_shipped=log is not False and transfer and defaults, own_rules=own_rules)
        end_to_end = EndToEnd(graph.passing(), machine, records, devices, budget)
        for key in own_rules:
            check_schedule(end_to_end.before[key].kernel)
        only = _keys_to_tune(graph, kernels, end_to_end.before)
        settings = Settings(int(seed), strategy, transfer, defaults, template and model.rule(template), own_rules, only)
        winners = {key: choice.record for key, choice in end_to_end.before.items()}
        task_states, cost_model = prepare(graph, machine, opened, settings, winners, end_to_end.weight_bytes)
        with _progress_bar(start, budget, trials, progress, "simulated ms" if machine.simulation else "ms") as show:
            tuner: Tuner = Tuner(task_states, devices, opened, cost_model, lambda: show(tuner))
            # However long the set-up took, a short job gets a share of its time to search in.
            deadline = max(start + budget - end_to_end.seconds_needed, time.monotonic() + min(budget / 2, 3))
            tuner.run(deadline, trials or math.inf, end_to_end.inferences_needed)
        before, after = end_to_end.decide(tuner, may_revert=defaults)
        if template is not None and (compared := end_to_end.compare_merged(opened, groupings[0])):
            before, after = compared
        graph = best_grouping(groupings, records)
        choices = end_to_end.choices(graph)
        program, report = build_program(graph, choices, machine, dump)
    tuned = compiler.finish(model, inputs, compiler.completed(partition, program, report), cause)
    decisions = tuple((c.kernel.task.name, trace.decisions(c.record.trace)) for c in choices.values() if c.record)
    return TuneResult(tuned, tuner.trials, time.monotonic() - start, before, after, dict(tuner.failures), decisions)


def _keys_to_tune(graph: KernelGraph, names: Sequence[str] | None, choices: Mapping[str, Choice]) -> set[str]:
    """A user's schedule that samples nothing stays as it is."""
    keys = {key for name in names for key in find_kernels(graph, name)} if names else set(graph.tasks)
    decisions = {key: choices[key].kernel.schedule.decisions for key in keys if graph.tasks[key].own_rule}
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
