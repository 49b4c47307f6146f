"""`tilewright compile` and `tilewright tune`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import tilewright as tw
from tilewright.cli import options
from tilewright.cli.builds import build_fields, show_build
from tilewright.cli.compile_flags import compile_flags
from tilewright.cli.printing import first_few, latency_change, show, show_json, spelled_sizes, table, tell, warn
from tilewright.driver.compile_options import CompileOptions
from tilewright.files import claim_output, default_log, note_input
from tilewright.reports.units import counted, duration

MAX_CAUSES = 4
INTERRUPTED = 130  # What shells report for a program that SIGINT ended.


@compile_flags(without=["target"])
def compile_model(
    model: options.SourceFile,
    output: Annotated[
        Path | None, options.output("The .twm file to write. By default, the model's name, in the current folder.")
    ] = None,
    target: options.Targets = None,
    *,
    flags: CompileOptions,
    as_json: options.Json = False,
) -> None:
    """Compile a model to a .twm file, with the best schedules in the tuning log."""
    output = output or Path(f"{model.stem}.twm")
    claim_output(output)
    start = time.perf_counter()
    compiled = tw.compile(model, target or flags.target, **flags.keywords)
    compiled.save(output)
    seconds = time.perf_counter() - start
    if as_json:
        show_json({"output": output, "seconds": seconds, **build_fields(compiled)})
    else:
        show_build(compiled)
        show(f"wrote {output} in {seconds:.1f} s")


@compile_flags(without=["require_tuned"])
def tune_model(
    model: options.SourceFile,
    output: Annotated[Path | None, options.output("The .twm file to write. By default, none.")] = None,
    seconds: Annotated[
        float | None, options.seconds("How long to tune for. By default, 60, or no limit with --trials.")
    ] = None,
    trials: Annotated[int | None, Option(help="Measurements for the whole job.")] = None,
    calibration: options.Calibration = None,
    seed: options.Seed = 0,
    strategy: Annotated[str, Option(help="guided, or random as a baseline.")] = "guided",
    no_transfer: Annotated[bool, Option("--no-transfer", help="Learn nothing from other tasks' records.")] = False,
    no_defaults: Annotated[bool, Option("--no-defaults", help="Start from random schedules.")] = False,
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="Measure on this Dask scheduler's workers.")] = None,
    kernel: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Tune only this kernel, named as by profile or by a node. Repeatable."),
    ] = None,
    *,
    flags: CompileOptions,
    as_json: options.Json = False,
) -> None:
    """Search for a faster graph and faster schedules by measuring, and keep every trial in the tuning log."""
    log = None if flags.log is False else flags.log or default_log()
    if calibration:
        note_input(calibration, "the calibration data")
    if output:
        from tilewright.driver.tune import check_savable

        claim_output(output)
        check_savable(model, flags)
    elif log is None:
        warn("with --no-log and no -o, nothing that is found will be kept")
    try:
        result = tw.tune(
            model,
            **{"target": flags.target, **flags.keywords},
            seconds=seconds,
            trials=trials,
            calibration=calibration,
            seed=seed,
            strategy=strategy,
            transfer=not no_transfer,
            defaults=not no_defaults,
            cluster=cluster,
            kernels=kernel or None,
        )
    except KeyboardInterrupt:
        kept = f"every finished trial is in the log {log}, and the same command resumes from there"
        tell(f"\ninterrupted; {kept if log else 'no log was kept'}")
        raise typer.Exit(INTERRUPTED) from None
    if output:
        result.model.save(output)
    cycles, sizes = _simulated_cycles(result, flags.target), [] if calibration else _timed_sizes(result)
    if as_json:
        names = "trials", "graph_trials", "seconds", "before", "after", "failures", "stopped", "changes"
        job = {name: getattr(result, name) for name in names}
        timing = {"sizes": sizes, "simulated": bool(cycles), **cycles}
        show_json({"output": output, "log": log, **job, **timing, **build_fields(result.model)})
        return
    graphs = f" and {result.graph_trials} of the graph" * bool(result.graph_trials)
    show(f"{counted(result.trials, 'trial')}{graphs} in {result.seconds:.1f} s" + f", logged in {log}" * bool(log))
    if result.stopped:
        show(f"stopped early: {result.stopped}")
    if result.changes:
        show("\n".join(_table_of_changes(result)))
    if result.failures:
        show("failed: " + ", ".join(f"{count} {cause}" for cause, count in result.failures.items()))
    show("simulated " * bool(cycles) + latency_change(result.before, result.after))
    if sizes and result.before:
        show(f"  summed over calls with {'; '.join(map(spelled_sizes, sizes))}")
    if cycles:
        show("simulated cycles: {cycles_before:,} before tuning, {cycles_after:,} after".format(**cycles))
    show_build(result.model)
    if output:
        show(f"wrote {output}")


def _table_of_changes(result: tw.TuneResult) -> list[str]:
    rows = [["kernel", "before", "after", "to roofline", "decisions"]]
    for change in result.changes:
        left = duration(max(change.after - change.floor, 0) if change.floor else None)
        causes = "; ".join(change.decisions[:MAX_CAUSES]) + "; ..." * (len(change.decisions) > MAX_CAUSES)
        rows.append([first_few(change.kernels), duration(change.before), duration(change.after), left, causes])
    return table(rows, numbers=range(1, 4))


def _simulated_cycles(result: tw.TuneResult, target: str) -> dict[str, int]:
    """Empty for real hardware."""
    from tilewright.targets import parse_target

    if (simulation := parse_target(target).simulation) is None:
        return {}
    times = {"cycles_before": result.before, "cycles_after": result.after}
    return {key: round((seconds or 0) * simulation.hertz) for key, seconds in times.items()}


def _timed_sizes(result: tw.TuneResult) -> list[dict[str, int]]:
    """Of the dynamic dimensions, in each of the calls that the latencies are the sum of."""
    from tilewright.runtime.model import first_program

    program = first_program(result.model)
    return [dict(sizes) for sizes in program.sizing.samples if sizes] if program and program.sizing else []
