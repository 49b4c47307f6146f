"""Tilewright's latency and accuracy beside ONNX Runtime's, at batch size 1 and equal threads.

A machine's speed drifts from minute to minute, so the engines take turns in short blocks within one run, and are
compared by medians.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import tilewright as tw
from benchmarks.models import CASES, Case
from benchmarks.reference import onnxruntime_session, relative_error, run_reloaded
from tilewright.runtime.host import host_cpu

ROUNDS = 8
PAUSE_SECONDS = 0.1  # Long enough for one engine's spinning threads to fall asleep before the next is timed.
MIN_RUNS_PER_BLOCK = 3


@dataclass(frozen=True)
class Row:
    model: str
    milliseconds: dict[str, float]  # By engine: onnxruntime, untuned, and perhaps tuned.
    speedups: dict[str, float]  # ONNX Runtime's time over ours.
    errors: dict[str, float]  # Against ONNX Runtime, relative to the largest output magnitude.


def compare_latencies(engines: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """The median seconds of each engine, from about `seconds` of timing in all."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    order = list(engines)
    for _ in range(ROUNDS):
        for name in order:
            time.sleep(PAUSE_SECONDS)
            times[name] += _time_block(engines[name], seconds / ROUNDS / len(engines))
        order.reverse()
    return {name: statistics.median(each) for name, each in times.items()}


def _time_block(run: Callable[[], object], seconds: float) -> list[float]:
    run()  # Wakes the engine's threads, and brings its weights back into the caches.
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < MIN_RUNS_PER_BLOCK:
        run()
        times.append(time.perf_counter() - start)
    return times


def measure(case: Case, threads: int, tune_seconds: float | None, log: Path | None, seconds: float) -> Row:
    path, inputs = case.path(), case.inputs()
    shapes = {name: array.shape for name, array in inputs.items()}
    models = {"untuned": tw.compile(path, shapes=shapes, threads=threads, log=False)}
    if tune_seconds:
        with tempfile.TemporaryDirectory() as folder:
            job_log = log or Path(folder, "tuning.db")
            models["tuned"] = tw.tune(path, shapes=shapes, threads=threads, seconds=tune_seconds, log=job_log).model
    elif log:
        models["tuned"] = tw.compile(path, shapes=shapes, threads=threads, log=log)

    session = onnxruntime_session(path, threads)
    expected = session.run(None, inputs)
    errors = {name: relative_error(model.run(inputs), expected) for name, model in models.items()}
    errors["reloaded"] = relative_error(run_reloaded(models.get("tuned", models["untuned"]), inputs), expected)

    ours = {name: partial(model.run, inputs) for name, model in models.items()}
    medians = compare_latencies({"onnxruntime": partial(session.run, None, inputs), **ours}, seconds)
    speedups = {name: medians["onnxruntime"] / medians[name] for name in models}
    return Row(case.name, {name: median * 1e3 for name, median in medians.items()}, speedups, errors)


def _cells(row: Row) -> dict[str, str]:
    return {
        "model": row.model,
        **{f"{name} ms": f"{value:.2f}" for name, value in row.milliseconds.items()},
        **{f"{name} speed": f"{value:.2f}x" for name, value in row.speedups.items()},
        **{f"{name} error": f"{value:.1e}" for name, value in row.errors.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default, all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="tune each model for this long first")
    parser.add_argument("--log", type=Path, help="the tuning log to tune into, or to take schedules from")
    parser.add_argument("--seconds", type=float, default=5.0, help="of timing for each model")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; the cases are {', '.join(CASES)}")

    print(f"{host_cpu().name}, {arguments.threads} threads; speed is ONNX Runtime's time over ours", file=sys.stderr)
    rows: list[Row] = []
    for name in arguments.cases or CASES:
        rows.append(measure(CASES[name], arguments.threads, arguments.tune, arguments.log, arguments.seconds))
        if not arguments.json:
            cells = _cells(rows[-1])
            if len(rows) == 1:
                print(" ".join(f"{heading:>14}" for heading in cells))
            print(" ".join(f"{cell:>14}" for cell in cells.values()), flush=True)
    if arguments.json:
        results = {"cpu": host_cpu().name, "threads": arguments.threads, "models": [asdict(row) for row in rows]}
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
