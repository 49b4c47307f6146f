"""`tw.tune`: its options and its result. `tuning.py` sets the job up, and `autotune/job.py` runs it."""

from __future__ import annotations

import inspect
import math
import numbers
import os
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, cast

from tqdm import tqdm

from tilewright.autotune.calibration import Batch, Calibration
from tilewright.autotune.changes import Change
from tilewright.autotune.devices import Devices
from tilewright.autotune.job import Brief
from tilewright.autotune.local import LocalDevices
from tilewright.autotune.preparation import Settings
from tilewright.autotune.records import decisions_key, log_path
from tilewright.autotune.roofline import Roofline
from tilewright.autotune.simulated import SimulatedDevices
from tilewright.autotune.tuner import Tuner
from tilewright.driver.collector import rare_full_collections
from tilewright.driver.compile import Compiler
from tilewright.driver.compile_options import CompileOptions
from tilewright.driver.dump import Dump
from tilewright.driver.importing import first_import
from tilewright.driver.opening import open_source
from tilewright.driver.options import with_options
from tilewright.driver.roofline import RooflineMeter
from tilewright.driver.sources import ExpressionSource
from tilewright.driver.tuning import Tuning
from tilewright.errors import InputError, OptionError, UnsupportedError
from tilewright.files import PathLike, job
from tilewright.plugins import load_plugins
from tilewright.relay_like.planning.precision import EXACT
from tilewright.runtime.model import Model, dynamic_shapes_error, needs_values_error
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
    random_seed: int | None = None,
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
    given, start = dict(locals()), time.monotonic()
    _check_options(seconds, trials, seed, strategy)
    if tune_parts := getattr(type(source), "__tilewright_tune__", None):  # What `from_pretrained` returns has several.
        parameters = inspect.signature(tune).parameters
        changed = {name: x for name, x in given.items() if name != "source" and x is not parameters[name].default}
        return cast(TuneResult, tune_parts(source, **changed))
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
        model = open_source(source, example_inputs, example_kwargs, signature, entry)
        model = with_options(model, dims, state, weights, random_seed)
        if template is not None and not (callable(template) and isinstance(model, ExpressionSource)):
            raise OptionError("a template is a function of a schedule, and tunes a list of tensor expressions")
        inputs = model.with_shapes(shapes)
        imported, cause = first_import(model, inputs, machine)
        if imported is None:
            raise dynamic_shapes_error(inputs, "be tuned", cause)
        if imported.question and calibration is not None:  # Only the part before its question is known.
            raise needs_values_error(imported.question, "be tuned on samples")
        ports = inputs[: len(inputs) - len(model.state)]
        brief = Brief(
            _name(source),
            start,
            budget,
            trials or math.inf,
            precision,
            decisions_key(machine, precision),
            may_revert=defaults,
            ports=ports,
            samples=_read_samples(calibration, ports, 1 if error_budget is None else 2),
            error_budget=error_budget,
            roofline=lambda: _roofline(machine.threads) if devices.is_this_machine and machine.device == CPU else None,
        )
        rule, use_shipped = template and model.rule(template), log is not False and transfer and defaults
        settings = Settings(int(seed), strategy, transfer, defaults, rule, shipped=use_shipped)
        opened = stack.enter_context(_open_log(log))
        tuning = Tuning(compiler, model, imported, opened, devices, settings, brief, kernels)
        with _progress_bar(start, budget, trials, progress, "simulated ms" if machine.simulation else "ms") as show:
            tuner: Tuner = Tuner(devices, opened, tuning.tasks.model, lambda: show(tuner))
            ending = tuning.run(tuner)
        built, choices, mixture = tuning.build()
    return TuneResult(
        compiler.finish(model, inputs, imported, built, cause),
        tuner.trials,
        time.monotonic() - start,
        ending.before,
        ending.before * min(mixture.ratio, 1) if mixture and ending.before else ending.after,
        dict(tuner.failures),
        tuple((each.kernel.task.name, trace.decisions(each.record.trace)) for each in choices.values() if each.record),
        mixture.error if mixture else None,
        ending.changes,
        ending.graph_trials,
        ending.stopped,
    )


def _read_samples(calibration: Any, ports: Sequence[Port], least: int) -> list[Batch]:
    if calibration is None:
        return []
    data = Calibration(calibration, ports)
    deque(data.first(), maxlen=0)
    if len(data.kept) < least:
        raise InputError("error_budget needs at least two samples: some to choose on, and others to confirm on")
    return data.kept


def _name(source: Any) -> str:
    """For people who read the log."""
    if isinstance(source, str | os.PathLike):
        return Path(source).name
    return str(source[-1].name) if isinstance(source, list | tuple) else type(source).__name__


@cache
def _roofline(threads: int) -> Roofline:
    return RooflineMeter(threads).measure()


def check_savable(model: Any, options: CompileOptions) -> None:
    """Refuse what `Model.save` would, before minutes go into a result that could not be saved."""
    source = options.open(model)
    inputs = source.with_shapes(options.shapes)
    imported, cause = first_import(source, inputs, parse_target(options.target))
    if imported is None:
        raise dynamic_shapes_error(inputs, "be saved", cause)
    if imported.question:
        raise needs_values_error(imported.question, "be saved")
    if source.state and not (imported.graph and imported.graph.state):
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
