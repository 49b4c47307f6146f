"""Tilewright's latency and accuracy beside those of ONNX Runtime, OpenVINO and PyTorch, at equal threads.

A machine's speed drifts from minute to minute, so the engines take turns in short blocks, and every ratio is the
median over the rounds of a ratio within one round. Speed is the time of the faster of ONNX Runtime and OpenVINO over
ours, and "vs ORT" that of ONNX Runtime alone. A busy host slows those two more than us, so "quiet" is the speed in the
one round in which they were fastest. Floor is the time that the direct multiply-adds of the convolutions and matrix
products would take at the host's FMA peak, over ours. Untuned and tuned are compiled from the ONNX file. Direct is
untuned too, but compiled from the PyTorch module; "vs ONNX" is its time over untuned's, so there less is better.
Errors are against ONNX Runtime, relative to each output's largest magnitude, or with --precision or --error-budget
by norm. --precision also adds OpenVINO at its default precision, and "vs OV" is its time over ours.

To compare AVX2 code on a host with AVX-512, set ONEDNN_MAX_CPU_ISA=AVX2, which holds OpenVINO to it, and pass
`--target cpu:x86-64-v3 --without onnxruntime`.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import tilewright as tw
from benchmarks.models import Case, add_case_arguments, chosen_cases, positive
from benchmarks.reference import (
    REFERENCES,
    direct_engine,
    error_by_norm,
    onnxruntime_engine,
    relative_error,
    run_reloaded,
)
from tilewright.driver.roofline import Peak
from tilewright.frontends.onnx import OnnxModel
from tilewright.runtime.host import host_cpu

RIVALS = ("onnxruntime", "openvino")
EXTRAS = ("direct", "reloaded")  # Our model from the PyTorch module, and from its saved file in a new process.
CALIBRATION_SAMPLES = 8  # Errors are measured on another.
BLOCK_SECONDS = 0.06
MIN_RUNS_PER_BLOCK = 3
IDLE_WINDOW_SECONDS = 0.025  # Several of the scheduler's ticks, at which a running thread's time is counted.
MAX_IDLE_WINDOWS = 80
RATIO_COLUMNS = {
    "speedups": ("speed", "{:.2f}x"),
    "quiet_speedups": ("quiet", "{:.2f}x"),
    "speedups_over_onnxruntime": ("vs ORT", "{:.2f}x"),
    "speedups_over_openvino_default": ("vs OV", "{:.2f}x"),
    "time_over_onnx": ("vs ONNX", "{:.2f}"),
    "floor_shares": ("floor", "{:.0%}"),
}

Ratios = dict[str, dict[str, float]]  # By kind, and then by which of our engines.


@dataclass(frozen=True)
class Options:
    threads: int
    batch: int
    target: str
    seconds: float
    rounds: int
    without: Sequence[str]
    precision: str = "float32"
    tune: float | None = None
    log: Path | None = None
    error_budget: float | None = None


@dataclass(frozen=True)
class Row:
    model: str
    rounds: int
    gflop: float
    peak_gflops: float
    milliseconds: dict[str, float]  # By engine. Ours are untuned, and perhaps tuned and direct.
    speedups: dict[str, float]  # Of each of ours, over the faster rival.
    quiet_speedups: dict[str, float]  # The same, in the round in which a rival took the least time.
    speedups_over: dict[str, dict[str, float]]  # Of each of ours, over each reference.
    floor_shares: dict[str, float]
    direct_over_onnx: float | None
    errors: dict[str, float]


def take_turns(timers: Mapping[str, Callable[[], float]], seconds: float, rounds: int) -> dict[str, list[float]]:
    """What each timer reads in each round. There are at least `rounds`, and more until `seconds` have passed."""
    readings: dict[str, list[float]] = {name: [] for name in timers}
    order, deadline = list(timers), time.perf_counter() + seconds
    while len(readings[order[0]]) < rounds or time.perf_counter() < deadline:
        for name in order:
            wait_until_idle()
            readings[name].append(timers[name]())
        order.reverse()
    return readings


def wait_until_idle() -> None:
    """Wait for the threads of the last engine to stop spinning."""
    for _ in range(MAX_IDLE_WINDOWS):
        start = time.process_time()
        time.sleep(IDLE_WINDOW_SECONDS)
        if time.process_time() - start < IDLE_WINDOW_SECONDS / 10:
            return
    raise RuntimeError("some thread spins without end, and would slow the other engines; is OMP_WAIT_POLICY set?")


def time_block(run: Callable[[], object], seconds: float = BLOCK_SECONDS) -> float:
    """The median seconds of a short block of runs."""
    run()  # Wakes the engine's threads, and brings its weights back into the caches.
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < MIN_RUNS_PER_BLOCK:
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def affinities() -> set[frozenset[int]]:
    """The sets of cores to which this process's threads are confined. Empty where the system does not tell."""
    found = set()
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(ProcessLookupError):
            found.add(frozenset(os.sched_getaffinity(int(thread.name))))
    return found


def multiply_adds(case: Case, batch: int) -> int:
    """Those of the convolutions and matrix products that depend on an input, each computed directly."""
    graph = OnnxModel.load(case.path(batch)).to_graph(case.shapes(batch))
    varying, total = set(graph.inputs), 0
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            if node.op == "conv":
                total += math.prod(node.output.shape) * math.prod(node.inputs[1].shape[1:])
            elif node.op == "conv_transpose":
                total += math.prod(node.inputs[0].shape) * math.prod(node.inputs[1].shape[1:])
            elif node.op == "matmul":
                total += math.prod(node.output.shape) * node.inputs[0].shape[-1]
    return total


def our_models(case: Case, options: Options) -> dict[str, tw.Model]:
    path = case.path(options.batch)
    common = {"target": options.target, "shapes": case.shapes(options.batch), "threads": options.threads}
    common["precision"] = options.precision
    models = {"untuned": tw.compile(path, log=False, **common)}
    if options.tune:
        with tempfile.TemporaryDirectory() as folder:
            log = options.log or Path(folder, "tuning.db")
            samples = [case.inputs(seed, batch=options.batch) for seed in range(1, 1 + CALIBRATION_SAMPLES)]
            budget = {"error_budget": options.error_budget, "calibration": samples} if options.error_budget else {}
            result = tw.tune(path, seconds=options.tune, log=log, progress=False, **common, **budget)
            models["tuned"], error = result.model, f", error {result.error:.1e}" if budget else ""
            print(f"{case.name}: {result.trials} trials in {result.seconds:.0f} s{error}", file=sys.stderr)
    elif options.log:
        models["tuned"] = tw.compile(path, log=options.log, **common)
    return models


def measure(case: Case, options: Options) -> Row:
    allowed = affinities()
    inputs, models = case.inputs(batch=options.batch), our_models(case, options)
    has_default = options.precision != "float32" and "openvino" not in options.without
    references = [name for name in REFERENCES if name not in options.without and (name != "ov-default" or has_default)]
    engines = {name: REFERENCES[name](case, options.batch, options.threads) for name in references}
    expected = (engines.get("onnxruntime") or onnxruntime_engine(case, options.batch, options.threads))()
    own = {name: partial(model.run, inputs) for name, model in models.items()}
    if "direct" not in options.without and options.precision == "float32":
        own = {"direct": direct_engine(case, options.batch, options.threads, options.target), **own}
    engines |= own
    error = relative_error if options.precision == "float32" and not options.error_budget else error_by_norm
    errors = {name: error(run(), expected) for name, run in engines.items() if name != "onnxruntime"}
    if "reloaded" not in options.without:
        errors["reloaded"] = error(run_reloaded(models.get("tuned", models["untuned"]), inputs), expected)
    if not affinities() <= allowed:
        raise RuntimeError("an engine has pinned threads to cores, which would skew the comparison")

    gflop, peak = 2e-9 * multiply_adds(case, options.batch), Peak(options.threads)
    timers = {name: partial(time_block, run) for name, run in engines.items()} | {"peak": peak.gflops}
    # Ours run between the rivals, so that the least time passes between the blocks that are compared.
    order = [name for name in ("onnxruntime", *own, "openvino", "ov-default", "peak", "torch") if name in timers]
    times = take_turns({name: timers[name] for name in order}, options.seconds, options.rounds)
    peaks = times.pop("peak")
    over = {ours: {name: median_ratio(times[name], times[ours]) for name in references} for ours in own}
    rivals = [name for name in RIVALS if name in references]
    fastest = min(((seconds, n) for name in rivals for n, seconds in enumerate(times[name])), default=None)
    return Row(
        case.name,
        len(peaks),
        gflop,
        statistics.median(peaks),
        milliseconds={name: statistics.median(times[name]) * 1e3 for name in engines},
        speedups={ours: min(over[ours][name] for name in rivals) for ours in own if rivals},
        quiet_speedups={ours: fastest[0] / times[ours][fastest[1]] for ours in own if fastest},
        speedups_over=over,
        floor_shares={ours: median_ratio([gflop / each for each in peaks], times[ours]) for ours in own},
        direct_over_onnx=median_ratio(times["direct"], times["untuned"]) if "direct" in own else None,
        errors=errors,
    )


def _ratios(row: Row) -> Ratios:
    def over(peer: str) -> dict[str, float]:
        return {ours: ratios[peer] for ours, ratios in row.speedups_over.items() if peer in ratios}

    return {
        "speedups": row.speedups,
        "quiet_speedups": row.quiet_speedups,
        "speedups_over_onnxruntime": over("onnxruntime"),
        "speedups_over_openvino_default": over("ov-default"),
        "time_over_onnx": {} if row.direct_over_onnx is None else {"direct": row.direct_over_onnx},
        "floor_shares": row.floor_shares,
    }


def summarise(rows: Sequence[Row], combine: Callable[[Iterable[float]], float]) -> Ratios:
    tables = [_ratios(row) for row in rows]
    return {
        kind: {ours: combine(table[kind][ours] for table in tables) for ours in ratios}
        for kind, ratios in tables[0].items()
    }


def _ratio_cells(ratios: Ratios) -> dict[tuple[str, str], str]:
    return {
        (name, heading): form.format(value)
        for kind, (heading, form) in RATIO_COLUMNS.items()
        for name, value in ratios[kind].items()
    }


def _cells(row: Row) -> dict[tuple[str, str], str]:
    """By the two lines of each column's heading."""
    return {
        **{(name, "ms"): f"{value:.2f}" for name, value in row.milliseconds.items()},
        **_ratio_cells(_ratios(row)),
        ("peak", "GFLOP/s"): f"{row.peak_gflops:.0f}",
        **{(name, "error"): f"{value:.1e}" for name, value in row.errors.items()},
    }


def _print_line(title: str, columns: Iterable[tuple[str, str]], cells: Mapping[tuple[str, str], str]) -> None:
    line = "".join(cells.get(column, "").rjust(max(len(column[0]), 7) + 2) for column in columns)
    print(f"{title:<16}{line}".rstrip(), flush=True)


def print_row(row: Row, with_heading: bool) -> None:
    cells = _cells(row)
    for line in (0, 1) if with_heading else ():
        _print_line("", cells, {column: column[line] for column in cells})
    _print_line(row.model, cells, cells)


def print_summary(rows: Sequence[Row], options: Options, as_json: bool) -> None:
    """The last lines of the table, or everything as JSON."""
    summary = {"geometric_mean": summarise(rows, statistics.geometric_mean), "minimum": summarise(rows, min)}
    if as_json:
        setting = {"cpu": host_cpu().name, "target": options.target, "threads": options.threads, "batch": options.batch}
        print(json.dumps({**setting, "models": [asdict(row) for row in rows], **summary}, indent=2))
        return
    for title, ratios in summary.items():
        _print_line(title.replace("_", " "), _cells(rows[0]), _ratio_cells(ratios))


def describe(options: Options) -> str:
    return f"{host_cpu().name}, target {options.target}, {options.threads} threads, batch {options.batch}"


def add_timing_arguments(parser: argparse.ArgumentParser, seconds: float, rounds: int) -> None:
    parser.add_argument("--target", default="cpu", help="what we compile for, such as cpu:x86-64-v3")
    parser.add_argument("--precision", default="float32", help="the arithmetic that our products may use")
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--seconds", type=float, default=seconds, help="time each model for at least this long")
    parser.add_argument("--rounds", type=positive, default=rounds, help="and for at least this many rounds")
    parser.add_argument("--without", action="append", default=[], choices=[*REFERENCES, *EXTRAS], help="repeatable")
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="tune each model for this long first")
    parser.add_argument("--log", type=Path, help="the tuning log to tune into, or to take schedules from")
    parser.add_argument("--error-budget", type=float, help="let the tuner narrow the arithmetic as far as this allows")
    parser.add_argument("--json", action="store_true")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_arguments(parser)
    add_timing_arguments(parser, seconds=15.0, rounds=11)
    arguments = vars(parser.parse_args())
    cases, as_json = chosen_cases(arguments.pop("cases")), arguments.pop("json")
    options = Options(**arguments)
    if options.log and not options.tune and not options.log.exists():
        parser.error(f"there is no log {options.log}; add --tune to make it")

    print(describe(options), file=sys.stderr)
    rows: list[Row] = []
    for case in cases:
        rows.append(measure(case, options))
        if not as_json:
            print_row(rows[-1], with_heading=len(rows) == 1)
    print_summary(rows, options, as_json)


if __name__ == "__main__":
    main()
