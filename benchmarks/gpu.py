"""On a machine with an NVIDIA GPU and PyTorch: the GPU tests, and tuned models against cuBLAS, cuDNN and torch.compile.

    python -m benchmarks.gpu [tests] [float32] [float16] [resnet50]

It takes under 10 minutes and needs no network. Each part runs in a process of its own, so one that fails, hangs or
ruins the CUDA context does not stop the others. TF32 is off on both sides. A "call" is timed by the wall clock until
its result is ready on the GPU; time "on the device" is between events.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks import gpu_resnet
from tilewright.relay_like import Graph, GraphBuilder
from tilewright.runtime.cuda.driver import describe_device
from tilewright.tools.profile.bench import measure_latency

ROOT = Path(__file__).parents[1]
TOTAL_SECONDS = 570
LIMITS = {"tests": 150, "float32": 90, "float16": 90, "resnet50": 330}  # The last gets what the others have left.
TUNING_SECONDS = {"float32": 35, "float16": 35, "resnet50": 90}
TOLERANCES = {"float32": 1e-4, "float16": 4e-3}  # Of the largest magnitude.
SIZE = 4096
ROUNDS, ROUND_SECONDS = 7, 0.1
PACKAGES = ("cuda-bindings", "llvmlite", "numpy", "torch", "platformdirs", "sqlite-utils", "xgboost", "xgboost-cpu")


def matmul(dtype: str) -> None:
    torch, b = _torch(), GraphBuilder()
    graph = b.finish({"c": b.matmul(*(b.input(name, (SIZE, SIZE), dtype) for name in "ab"))})
    arrays = dict(zip("ab", np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32).astype(dtype)))
    left, right = (torch.from_numpy(array).cuda() for array in arrays.values())
    expected = left.double() @ right.double()

    def report(name: str, model: tw.Model) -> None:
        _check(name, model(left, right), expected, TOLERANCES[dtype])
        rounds = [
            (measure_latency(model, arrays, 0, runs=20).median, _on_device(lambda: left @ right)) for _ in range(ROUNDS)
        ]
        ours, theirs = map(statistics.median, zip(*rounds))
        rates = [f"{seconds * 1e3:.3f} ms, {2 * SIZE**3 / seconds / 1e12:.1f} TFLOP/s" for seconds in (ours, theirs)]
        print(f"{name}, on the device: {rates[0]}; cuBLAS {rates[1]}; {theirs / ours:.2f}x of cuBLAS's speed")
        _race({name: lambda: model(left, right), "cuBLAS": lambda: left @ right})

    report("default", tw.compile(graph, "cuda", log=False))
    report("tuned", _tune(graph, TUNING_SECONDS[dtype]))


def resnet50() -> None:
    torch, rng = _torch(), np.random.default_rng(0)
    network, array = gpu_resnet.seeded(rng), rng.standard_normal(gpu_resnet.IMAGE_SHAPE, np.float32)
    graph, eager, image = gpu_resnet.to_graph(network), gpu_resnet.to_torch(network, "cuda"), torch.tensor(array).cuda()
    engines: dict[str, Callable[[], Any]] = {"eager": lambda: eager(image)}

    def enter(name: str, run: Callable[[Any], Any]) -> None:
        _check(name, run(image), eager(image), TOLERANCES["float32"])
        if isinstance(run, tw.Model):
            print(f"{name}, on the device: {measure_latency(run, {'image': array}, 0.3).median * 1e3:.3f} ms")
        engines[name] = lambda: run(image)
        _race(engines)

    entrants = {
        "default": lambda: tw.compile(graph, "cuda", log=False),
        "tuned": lambda: _tune(graph, TUNING_SECONDS["resnet50"]),
        "torch.compile with CUDA graphs": lambda: torch.compile(eager, mode="reduce-overhead"),
    }
    failures = []
    for name, make in entrants.items():
        try:
            enter(name, make())
        except Exception as error:
            print(f"{name} failed: {type(error).__name__}: {error}")
            failures.append(error)
    if failures:
        raise failures[0]


def _torch() -> Any:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    return torch


def _tune(graph: Graph, seconds: float) -> tw.Model:
    print(f"tuning for {seconds} s")
    result = tw.tune(graph, "cuda", seconds=seconds, log=False, progress=False)
    print(f"{result.trials} trials in {result.seconds:.0f} s; failed trials: {dict(result.failures) or 'none'}")
    return result.model


def _check(name: str, found: Any, expected: Any, tolerance: float) -> None:
    error = float((found.double() - expected.double()).abs().max() / expected.abs().max())
    print(f"{name}: the largest error is {error:.1e} of the largest value")
    if found.shape != expected.shape or not error <= tolerance:
        raise AssertionError(f"{name} gives a wrong result")


def _on_device(run: Callable[[], Any], runs: int = 20) -> float:
    """The runs are long enough that the host stays ahead of the GPU."""
    start, end = (_torch().cuda.Event(enable_timing=True) for _ in range(2))
    run()
    start.record()
    for _ in range(runs):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e-3 / runs


def _race(engines: Mapping[str, Callable[[], Any]]) -> None:
    """In alternating blocks, so that a change in the GPU's clock touches all alike. The first round warms up."""
    wait, times = _torch().cuda.synchronize, {name: [] for name in engines}
    for warm in range(ROUNDS + 1):
        for name, run in engines.items():
            end = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < end:
                run()
                wait()
                times[name] += [time.perf_counter() - start] * bool(warm)
    print("a call:", "; ".join(f"{name} {statistics.median(each) * 1e3:.3f} ms" for name, each in times.items()))


def _run_apart(part: str, seconds: float, home: str) -> str:
    tests = ["pytest", "-m", "gpu", "-v", "-rs", "--tb=short", "-p", "no:cacheprovider", "tests/runtime/cuda"]
    command = [sys.executable, "-m", *(tests if part == "tests" else ["benchmarks.gpu", "--here", part])]
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "TILEWRIGHT_HOME": home}
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return "failed" if process.wait(max(seconds, 0)) else "passed"
        except subprocess.TimeoutExpired:
            return f"stopped after {max(seconds, 0):.0f} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(LIMITS)}; by default all")
    parser.add_argument("--here", choices=TUNING_SECONDS, help="run one benchmark in this process, with no time limit")
    options = parser.parse_args()
    if unknown := set(options.parts) - LIMITS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    if options.here:
        return resnet50() if options.here == "resnet50" else matmul(options.here)

    deadline, outcomes = time.monotonic() + TOTAL_SECONDS, {}
    print(", ".join(f"{package} {_version(package)}" for package in PACKAGES), flush=True)
    try:
        print(describe_device())
    except tw.TargetError as error:
        sys.exit(str(error))
    with tempfile.TemporaryDirectory() as home:
        for part in options.parts or LIMITS:
            print(f"\n== {part}", flush=True)
            outcomes[part] = _run_apart(part, min(LIMITS[part], deadline - time.monotonic()), home)
    print("", *(f"{part}: {outcome}" for part, outcome in outcomes.items()), sep="\n")
    sys.exit(any(outcome != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
