"""`tilewright run`, `tilewright bench` and `tilewright profile`."""

from __future__ import annotations

import math
from contextlib import suppress
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import tilewright as tw
from tilewright.cli import options
from tilewright.cli.npu_profiles import show_npu_profile, show_simulated_latency
from tilewright.cli.printing import milliseconds, show, show_json, tell
from tilewright.cli.profiles import show_profile, timed_on
from tilewright.driver.destinations import check_destination
from tilewright.files import default_log

if TYPE_CHECKING:
    from tilewright.dtypes import Array

PREVIEW_ELEMENTS = 8

Inputs = Annotated[
    list[str] | None,
    Option(
        "--input",
        "-i",
        metavar="VALUE",
        help="NAME=@file.npy, file.npz or NAME=1x3x224x224xf32=0. Without NAME=, by position. Repeatable.",
    ),
]
Seconds = Annotated[float, Option(help="How long to time it for.")]
Runs = Annotated[int | None, Option(help="Time this many runs instead.")]


class Order(StrEnum):
    TIME = "time"
    STEP = "step"


def run_model(
    model: options.AnyModelFile,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Save the outputs as .npz, or a single one as .npy.")
    ] = None,
    threads: options.Threads = None,
    target: options.Target = "cpu",
    shape: options.Shapes = None,
    signature: options.Signature = None,
    entry: options.Entry = None,
    opt_level: options.OptLevel = 2,
    log: options.Log = None,
    no_log: options.NoLog = False,
    require_tuned: options.RequireTuned = False,
    dump_ir: options.DumpIr = None,
    as_json: options.Json = False,
) -> None:
    """Run a model once, and print or save its outputs."""
    from tilewright.cli.inputs import parse_inputs
    from tilewright.driver.array_files import check_format, write_arrays

    if output:
        check_destination(output, {"the model": model, "the tuning log": log or default_log()})
    ready = _open_model(model, threads, target, shape, signature, entry, opt_level, log, no_log, require_tuned, dump_ir)
    names = [port.name for port in ready.outputs]
    if output:
        check_format(output, len(set(names)))
    results = list(zip(names, ready.run(parse_inputs(inputs or [], ready.inputs))))
    if output:
        write_arrays(output, dict(results))
    if as_json:
        described = [
            {"name": name, "dtype": array.dtype.name, "shape": array.shape, "preview": _json_preview(array)}
            for name, array in results
        ]
        show_json({"outputs": described, "output": str(output) if output else None})
        return
    for name, array in results:
        elements = [str(element) for element in array.flat[:PREVIEW_ELEMENTS]]
        more = ["..."] * (array.size > PREVIEW_ELEMENTS)
        show(f"{name}: {array.dtype.name}{list(array.shape)} = [{', '.join(elements + more)}]")
    if output:
        show(f"wrote {output}")


def bench_model(
    model: options.AnyModelFile,
    inputs: Inputs = None,
    seconds: Seconds = 2.0,
    runs: Runs = None,
    threads: options.Threads = None,
    target: options.Target = "cpu",
    shape: options.Shapes = None,
    signature: options.Signature = None,
    entry: options.Entry = None,
    opt_level: options.OptLevel = 2,
    log: options.Log = None,
    no_log: options.NoLog = False,
    require_tuned: options.RequireTuned = False,
    dump_ir: options.DumpIr = None,
    as_json: options.Json = False,
) -> None:
    """Measure a model's latency, or count an NPU's simulated cycles. Inputs that are not given are made up."""
    from tilewright.cli.inputs import parse_inputs
    from tilewright.driver.bench import check_budget, complete_inputs, measure_latency
    from tilewright.driver.npu_profile import profile_npu

    check_budget(seconds, runs)
    ready = _open_model(model, threads, target, shape, signature, entry, opt_level, log, no_log, require_tuned, dump_ir)
    given = parse_inputs(inputs or [], ready.inputs)
    if _is_simulated(ready, model, target):
        show_simulated_latency(profile_npu(ready, given), as_json=as_json)
        return
    latency = measure_latency(ready, complete_inputs(ready, given), seconds, runs)
    if as_json:
        show_json({**vars(latency), "threads": ready.threads})
    else:
        times = ", ".join(f"{name} {milliseconds(getattr(latency, name))}" for name in ("median", "min", "p90"))
        show(f"{times} (runs: {latency.runs}, {timed_on(getattr(latency, 'device', None), ready.threads)})")


def profile_model(
    model: options.AnyModelFile,
    inputs: Inputs = None,
    seconds: Seconds = 2.0,
    runs: Runs = None,
    sort: Annotated[Order, Option(help="The slowest kernel first, or in the order of execution.")] = Order.TIME,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a timeline that Perfetto opens.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a page with the graph, plots and loops.")] = None,
    threads: options.Threads = None,
    target: options.Target = "cpu",
    shape: options.Shapes = None,
    signature: options.Signature = None,
    entry: options.Entry = None,
    opt_level: options.OptLevel = 2,
    log: options.Log = None,
    no_log: options.NoLog = False,
    require_tuned: options.RequireTuned = False,
    dump_ir: options.DumpIr = None,
    as_json: options.Json = False,
) -> None:
    """Time each kernel against the roofline, or show where an NPU's simulated cycles go. Missing inputs are made up."""
    from tilewright.cli import page
    from tilewright.cli.inputs import parse_inputs
    from tilewright.driver.bench import check_budget, complete_inputs
    from tilewright.driver.npu_profile import profile_npu
    from tilewright.driver.timelines import kernel_events, npu_events, write_timeline

    check_budget(seconds, runs)
    precious = {"the model": model, "the tuning log": log or default_log()}
    for what, path in (("the trace", trace), ("the page", html)):
        if path:
            check_destination(path, precious)
            precious[what] = path
    recorder = None
    if html and not is_compiled(model):
        from tilewright.driver.anatomy import Recorder

        recorder, shapes, records = Recorder(dump_ir), options.parse_shapes(shape), options.choose_log(log, no_log)
        ready = recorder.compile(model, target, signature, entry, shapes, threads, opt_level, records, require_tuned)
    else:
        ready = _open_model(
            model, threads, target, shape, signature, entry, opt_level, log, no_log, require_tuned, dump_ir
        )
    given = parse_inputs(inputs or [], ready.inputs)
    if _is_simulated(ready, model, target):
        counted = profile_npu(ready, given)
        events, findings = npu_events(counted), partial(page.simulated, counted)
        show_npu_profile(counted, slowest_first=sort is Order.TIME, as_json=as_json)
    else:
        from tilewright.driver.profile import profile

        measured = profile(ready, complete_inputs(ready, given), seconds, runs)
        events, findings = kernel_events(measured), partial(page.measured, measured, ready.threads)
        show_profile(measured, ready.threads, slowest_first=sort is Order.TIME, as_json=as_json)
    if trace:
        write_timeline(trace, events)
        tell(f"wrote {trace}")
    if html:
        page.write_page(html, model.name, findings(), recorder.anatomy() if recorder else None)
        tell(f"wrote {html}")


def _is_simulated(model: tw.Model, path: Path, target: str) -> bool:
    """If so, the time that a run takes is the simulator's, and says nothing of the hardware."""
    if is_compiled(path):
        from tilewright.driver.npu_profile import is_for_npu

        return is_for_npu(model)
    from tilewright.targets import parse_target

    return parse_target(target).simulation is not None


def _open_model(
    path: Path,
    threads: int | None,
    target: str,
    shape: list[str] | None,
    signature: str | None,
    entry: str | None,
    opt_level: int,
    log: Path | None,
    no_log: bool,
    require_tuned: bool,
    dump_ir: Path | None,
) -> tw.Model:
    """Load a compiled model, or compile any other."""
    shapes, records = options.parse_shapes(shape), options.choose_log(log, no_log)
    if is_compiled(path):
        if target != "cpu" or opt_level != 2 or any((shapes, signature, entry, log, no_log, require_tuned, dump_ir)):
            tell(f"warning: {path} is compiled already, so the options for compiling have no effect")
        return tw.load(path, threads)
    return tw.compile(
        path,
        target,
        signature=signature,
        entry=entry,
        shapes=shapes,
        threads=threads,
        opt_level=opt_level,
        log=records,
        require_tuned=require_tuned,
        dump_ir=dump_ir,
    )


def is_compiled(path: Path) -> bool:
    """The suffix counts too, so that a damaged .twm file is reported as one."""
    from tilewright.runtime.twm import MAGIC

    with suppress(OSError), open(path, "rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            return True
    return path.suffix.lower() == ".twm"


def _json_preview(array: Array) -> list[Any]:
    """JSON has no NaN or infinity, so those become strings."""
    return [x if math.isfinite(x) else str(x) for x in array.flat[:PREVIEW_ELEMENTS].tolist()]
