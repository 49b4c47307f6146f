"""How long a model takes to compile, cold and warm, beside ONNX Runtime's session creation.

Every figure comes from a new process. Cold is with an empty code cache, and warm is the run after it.
"""

import argparse
import json
import multiprocessing
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import tilewright as tw
from benchmarks.models import CASES
from benchmarks.reference import onnxruntime_session

LOG_SIZES = (1_000, 1_000_000)
LOG_REPEATS = 3
OTHER_TASKS = 500

Result = TypeVar("Result")

# Half of the trials copy the model's own winners as ordinary trials, and half belong to other tasks.
_FILL = """
WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < :count)
INSERT INTO trials (uid, task, target, rule, status, seconds, created, trace)
SELECT printf('%032x', n), iif(n % 2, task, printf('%064x', n / 2 % :others)), target, rule, 'ok', 1 + n, n, trace
FROM numbers CROSS JOIN trials ON trials.id = 1 + n / 2 % :winners
"""


@dataclass(frozen=True)
class Job:
    path: Path
    shapes: dict[str, tuple[int, ...]]
    threads: int


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """This also keeps our own process small, as it must be: a child's peak memory starts at its parent's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def model_path(name: str) -> Path:
    return CASES[name].path()


def time_command(job: Job, home: Path) -> dict[str, float]:
    """The whole of `tilewright compile`, from starting Python to the saved file."""
    flags = [f"--shape={name}={'x'.join(map(str, shape))}" for name, shape in job.shapes.items()]
    arguments = ["compile", job.path, *flags, "--threads", job.threads, "-o", home.with_suffix(".twm"), "--json"]
    command = [sys.executable, "-m", "tilewright", *map(str, arguments)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, "TILEWRIGHT_HOME": str(home)}) as child:
        printed = child.stdout.read() if child.stdout else b""
        _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"command_seconds": seconds, "peak_bytes": peak, "arena_bytes": json.loads(printed)["arena_bytes"]}


def time_call(job: Job, home: Path, log: Path | None = None) -> float:
    """`tw.compile` alone, once the compiler is imported."""
    os.environ["TILEWRIGHT_HOME"] = str(home)
    for module in ("tilewright.driver.compile", "tilewright.frontends.onnx"):
        import_module(module)
    start = time.perf_counter()
    model = tw.compile(job.path, shapes=job.shapes, threads=job.threads, log=log)
    seconds = time.perf_counter() - start
    if log and model.report and model.report.misses:
        raise RuntimeError(f"the log should match every kernel, but misses {model.report.misses}")
    return seconds


def time_onnxruntime(job: Job) -> float:
    import_module("onnxruntime")
    start = time.perf_counter()
    onnxruntime_session(job.path, job.threads)
    return time.perf_counter() - start


def fill_log(job: Job, path: Path, trials: int) -> None:
    """A log in which each of the model's tasks has its default schedule as the winner, among made-up trials."""
    from tilewright.driver.dump import Dump
    from tilewright.driver.opening import open_source
    from tilewright.schedule.trace import to_json
    from tilewright.targets import parse_target
    from tilewright.targets.lowered import sample_schedule
    from tilewright.tuning_logs import Trial, TuningLog

    target = parse_target("cpu", job.threads)
    source = open_source(job.path)
    tasks = source.kernels(source.for_values(job.shapes), target, 2, Dump())[0].tasks
    traces = {key: to_json(sample_schedule(task, target.schedule)) for key, task in tasks.items()}
    with TuningLog.open(path, write=True) as log:
        log.add_all(Trial(key, target.key, "default@1", trace, "ok", 0.5, winner=True) for key, trace in traces.items())
    with closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -300000")
        with db:
            db.execute(_FILL, {"count": trials - len(tasks), "winners": len(tasks), "others": OTHER_TASKS})


def time_with_logs(job: Job, home: Path) -> dict[int, float]:
    """The median warm `tw.compile` with each size of log, taken in turns."""
    logs = {size: home.parent / f"{size}.db" for size in LOG_SIZES}
    for size, log in logs.items():
        in_new_process(fill_log, job, log, size)
    rounds = [[in_new_process(time_call, job, home, log) for log in logs.values()] for _ in range(LOG_REPEATS)]
    return dict(zip(logs, map(statistics.median, zip(*rounds))))


def measure(job: Job, big_log: bool) -> dict[str, Any]:
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        command_home, call_home = Path(folder, "command"), Path(folder, "call")
        for state in ("cold", "warm"):
            results[state] = time_command(job, command_home)
            results[state]["call_seconds"] = in_new_process(time_call, job, call_home)
        results["onnxruntime_seconds"] = in_new_process(time_onnxruntime, job)
        results["warm_call_seconds_by_trials"] = time_with_logs(job, call_home) if big_log else {}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", default="resnet50", choices=list(CASES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--big-log", action="store_true", help="also compile with logs of 1,000 and 1,000,000 trials")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    shapes = CASES[arguments.case].shapes()
    results = measure(Job(in_new_process(model_path, arguments.case), shapes, arguments.threads), arguments.big_log)
    if arguments.json:
        print(json.dumps({"model": arguments.case, "threads": arguments.threads, **results}, indent=2))
        return
    print(f"{arguments.case}, {arguments.threads} threads: arena {results['warm']['arena_bytes'] / 1e6:.2f} MB")
    for state in ("cold", "warm"):
        run = results[state]
        print(
            f"{state}: tilewright compile {run['command_seconds']:.2f} s, peak memory {run['peak_bytes'] / 1e6:.0f} MB;"
            f" tw.compile alone {run['call_seconds']:.2f} s"
        )
    print(f"ONNX Runtime creates its session in {results['onnxruntime_seconds']:.2f} s")
    for trials, seconds in results["warm_call_seconds_by_trials"].items():
        print(f"warm tw.compile with {trials:,} trials in the log: {seconds:.2f} s")


if __name__ == "__main__":
    main()
