"""`tw.try_schedule`: build one kernel as a model would, check it against the default schedule, and time both."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from tilewright.autotune.by_hand import check_schedule, time_schedule
from tilewright.driver.compile_options import CompileOptions
from tilewright.driver.dump import Dump
from tilewright.driver.importing import first_import
from tilewright.driver.own_schedules import explaining
from tilewright.driver.sources import carried_over, check_tensors
from tilewright.errors import OptionError
from tilewright.files import job
from tilewright.relay_like.planning.kernel_names import check_one_kernel, find_kernels
from tilewright.relay_like.planning.kernels import Task
from tilewright.runtime.model import dynamic_shapes_error
from tilewright.targets.lowered import Lowered, Rule, lower_task, sample_schedule
from tilewright.te.index import Var, as_index
from tilewright.te.sizes import with_sizes
from tilewright.te.tensor import PlaceholderOp, Tensor


@dataclass(frozen=True)
class ScheduleTrial:
    seconds: float
    default_seconds: float
    loops: str = field(repr=False)

    def __str__(self) -> str:
        return f"{self.seconds * 1e6:.1f} us, where the default schedule takes {self.default_seconds * 1e6:.1f} us"


@job()
def try_schedule(
    source: Any,
    schedule: Rule,
    target: str = "cpu",
    *,
    kernel: str | None = None,
    sizes: Mapping[str, int] | None = None,
    any_algorithm: bool = False,
    notes: Mapping[str, Hashable] | None = None,
    **options: Any,
) -> ScheduleTrial:
    """Apply the function `schedule` to one kernel, check its results against the default schedule's, and time both.

    `source` is a list of tensor expressions, or a model whose `kernel` is named. The `options` are those of `compile`.
    For expressions, `sizes` has the value at which to run each `te.var`, `any_algorithm` lets the default schedule use
    Winograd's method, and `notes` are what a target's planning told its rules.
    """
    if unknown := options.keys() - {each.name for each in fields(CompileOptions)}:
        raise OptionError(f"try_schedule has no option {min(unknown)!r}")
    if not callable(schedule):
        raise OptionError(f"try_schedule takes a function of a schedule, not {schedule!r}")
    given = CompileOptions(target, **{"log": False, **options})
    if kernel is None:
        check_tensors(source)
        outputs = tuple(tensor for tensor in source if not isinstance(tensor.op, PlaceholderOp))
        task = Task(outputs[-1].name, outputs, not any_algorithm, tuple((notes or {}).items()))
        task, schedule = replace(task, outputs=_typically(task, sizes or {})), carried_over(schedule, outputs)
        machine = given.compiler(Dump()).target.for_task(task)
    else:
        found = find_kernel(source, kernel, given)
        task, machine = found.task, found.target
    lowered = lower_task(task, sample_schedule(task, explaining(schedule, task)), machine)
    check_schedule(lowered)
    return ScheduleTrial(*time_schedule(lowered), str(lowered.function))


def find_kernel(model: Any, name: str, options: CompileOptions) -> Lowered:
    """With the schedule that `compile` would give it."""
    compiler, source = options.compiler(Dump(options.dump_ir)), options.open(model)
    inputs = source.with_shapes(options.shapes)
    imported, cause = first_import(source, inputs, compiler.target)
    if imported is None:
        raise dynamic_shapes_error(inputs, "show its kernels", cause)
    planned, rules = compiler.kernels(source, imported, whole=not imported.question)
    graphs = planned.graphs
    check_one_kernel(name, tasks := find_kernels(graphs[-1], name), all_buckets=False)
    calls = tuple(call for call in graphs[-1].calls if call.task.key in tasks)
    [choice] = compiler.choose(replace(planned, graphs=[replace(graphs[-1], calls=calls, flow=())]), rules)[1].values()
    return choice.kernel


def _typically(task: Task, sizes: Mapping[str, int]) -> tuple[Tensor, ...]:
    names: Sequence[str] = [symbol.name for symbol in task.symbols]
    if not all(name in names and type(size) is int and size >= 0 for name, size in sizes.items()):
        raise OptionError(f"sizes maps the symbols ({', '.join(names) or 'none'}) to whole numbers, not {sizes!r}")
    own = {
        symbol: as_index(Var(symbol.name, typical=sizes.get(symbol.name, symbol.typical))) for symbol in task.symbols
    }
    return tuple(with_sizes(task.outputs, own)) if own else task.outputs
