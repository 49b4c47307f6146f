"""`tilewright compile` and `tilewright tune`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import tilewright as tw
from tilewright.cli import options
from tilewright.cli.printing import by_reason, latency_change, show, show_json, show_on_cpu, show_reasons, tell
from tilewright.driver.destinations import check_destination
from tilewright.files import default_log

if TYPE_CHECKING:
    from tilewright.runtime import CompileReport

INTERRUPTED = 130  # What shells report for a program that SIGINT ended.


def compile_model(
    model: options.SourceFile,
    output: Annotated[
        Path | None, Option("--output", "-o", help="By default, the model's name with .twm, in the current folder.")
    ] = None,
    target: options.Targets = None,
    shape: options.Shapes = None,
    signature: options.Signature = None,
    entry: options.Entry = None,
    threads: options.Threads = None,
    opt_level: options.OptLevel = 2,
    log: options.Log = None,
    no_log: options.NoLog = False,
    require_tuned: options.RequireTuned = False,
    dump_ir: options.DumpIr = None,
    as_json: options.Json = False,
) -> None:
    """Compile a model to a .twm file, with the best schedules in the tuning log."""
    shapes, records = options.parse_shapes(shape), options.choose_log(log, no_log)
    output = output or Path(f"{model.stem}.twm")
    check_destination(output, {"the model": model, "the tuning log": log or default_log()})
    start = time.perf_counter()
    compiled = tw.compile(
        model,
        target or "cpu",
        signature=signature,
        entry=entry,
        shapes=shapes,
        threads=threads,
        opt_level=opt_level,
        log=records,
        require_tuned=require_tuned,
        dump_ir=dump_ir,
    )
    compiled.save(output)
    seconds = time.perf_counter() - start
    if as_json:
        show_json({"output": str(output), "seconds": seconds, **_report_fields(compiled.report)})
    else:
        _show_report(compiled.report)
        show(f"wrote {output} in {seconds:.1f} s")


def tune_model(
    model: options.SourceFile,
    output: Annotated[Path | None, Option("--output", "-o", help="Save the tuned model as this .twm file.")] = None,
    seconds: Annotated[float | None, Option(help="Time for the whole job. With no budget given, 60.")] = None,
    trials: Annotated[int | None, Option(help="Measurements for the whole job.")] = None,
    target: options.Target = "cpu",
    shape: options.Shapes = None,
    signature: options.Signature = None,
    entry: options.Entry = None,
    threads: options.Threads = None,
    opt_level: options.OptLevel = 2,
    log: options.Log = None,
    no_log: options.NoLog = False,
    seed: Annotated[int, Option(help="Seeds the search.")] = 0,
    strategy: Annotated[str, Option(help="guided, or random as a baseline.")] = "guided",
    no_transfer: Annotated[bool, Option("--no-transfer", help="Learn nothing from other tasks' records.")] = False,
    no_defaults: Annotated[bool, Option("--no-defaults", help="Start from random schedules.")] = False,
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="Measure on this Dask scheduler's workers.")] = None,
    dump_ir: options.DumpIr = None,
    as_json: options.Json = False,
) -> None:
    """Search for faster schedules by measuring, and keep every trial in the tuning log."""
    shapes, records = options.parse_shapes(shape), options.choose_log(log, no_log)
    log_file = log or default_log()
    if output:
        from tilewright.driver.tune import check_savable

        check_destination(output, {"the model": model, "the tuning log": log_file})
        check_savable(model, shapes, signature, entry)
    elif no_log:
        tell("warning: with --no-log and no -o, nothing that is found will be kept")
    try:
        result = tw.tune(
            model,
            target,
            signature=signature,
            entry=entry,
            shapes=shapes,
            threads=threads,
            opt_level=opt_level,
            log=records,
            seconds=seconds,
            trials=trials,
            seed=seed,
            strategy=strategy,
            transfer=not no_transfer,
            defaults=not no_defaults,
            cluster=cluster,
            dump_ir=dump_ir,
        )
    except KeyboardInterrupt:
        kept = f"every finished trial is in the log {log_file}, and the same command resumes from there"
        tell(f"\ninterrupted; {'no log was kept' if no_log else kept}")
        raise typer.Exit(INTERRUPTED) from None
    if output:
        result.model.save(output)
    cycles = _simulated_cycles(result, target)
    if as_json:
        job = {name: getattr(result, name) for name in ("trials", "seconds", "before", "after", "failures")}
        files = {"output": str(output) if output else None, "log": None if no_log else str(log_file)}
        show_json({**files, **job, "simulated": bool(cycles), **cycles, **_report_fields(result.model.report)})
        return
    show(f"{result.trials} trials in {result.seconds:.1f} s" + ("" if no_log else f", logged in {log_file}"))
    if result.failures:
        show("failed: " + ", ".join(f"{count} {cause}" for cause, count in result.failures.items()))
    show("simulated " * bool(cycles) + latency_change(result.before, result.after))
    if cycles:
        show("simulated cycles: {cycles_before:,} before tuning, {cycles_after:,} after".format(**cycles))
    _show_report(result.model.report)
    if output:
        show(f"wrote {output}")


def _simulated_cycles(result: tw.TuneResult, target: str) -> dict[str, int]:
    """Empty for real hardware."""
    from tilewright.targets import parse_target

    if (simulation := parse_target(target).simulation) is None:
        return {}
    times = {"cycles_before": result.before, "cycles_after": result.after}
    return {key: round((seconds or 0) * simulation.hertz) for key, seconds in times.items()}


def _report_fields(report: CompileReport | None) -> dict[str, Any]:
    if report is None:
        return {}
    return {
        **vars(report),
        "misses": [{"kernel": kernel, "reason": reason} for kernel, reason in report.misses],
        "on_cpu": [{"reason": reason, "nodes": nodes} for reason, nodes in by_reason(report.on_cpu).items()],
    }


def _show_report(report: CompileReport | None) -> None:
    if report is None:
        return
    show(str(report))
    show_reasons("default schedule", report.misses)
    show_on_cpu(report.on_cpu)
