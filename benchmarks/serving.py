"""What a server cares about: growth of memory, the cost of a call, sharing cores, and the time to a first result.

Everything is measured in new processes that import only NumPy and their engine, on two cores. It needs Linux.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import tilewright as tw
from benchmarks.memory import LOADERS
from benchmarks.models import CASES, positive
from tilewright.dtypes import Array

CORES = 2
CALLS, CYCLES = 100_000, 500
ENGINES = ("onnxruntime", "tilewright")
BLOCK_SECONDS = 0.5

# After its first result, a server evaluates each line that it is sent, and answers with the number.
_SERVER = """
import sys, time
import numpy
model, threads, *pairs = sys.argv[1:]
inputs = {{name: numpy.load(path) for name, path in zip(pairs[::2], pairs[1::2])}}
{load}
run(inputs)
print(0, flush=True)

def resident_bytes():
    with open("/proc/self/status") as status:
        return 1024 * int(next(line.split()[1] for line in status if line.startswith("VmRSS:")))

def growth(action, count):
    action()
    before = resident_bytes()
    for _ in range(count):
        action()
    return resident_bytes() - before

def seconds_per_call(seconds):
    calls, start = 0, time.perf_counter()
    while (passed := time.perf_counter() - start) < seconds:
        run(inputs)
        calls += 1
    return passed / calls

for line in sys.stdin:
    print(eval(line), flush=True)
"""


@dataclass(frozen=True)
class Served:
    files: Mapping[str, Path]  # By engine.
    inputs: Mapping[str, Path]


class Server:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def send(self, expression: str) -> None:
        print(expression, file=self._process.stdin, flush=True)

    def receive(self) -> float:
        return float(self._process.stdout.readline())

    def ask(self, expression: str) -> float:
        self.send(expression)
        return self.receive()


@contextmanager
def serving(model: Served, engine: str = "tilewright") -> Iterator[Server]:
    """Starts once the server has its first result."""
    arguments = [model.files[engine], CORES, *(each for pair in model.inputs.items() for each in pair)]
    command = [sys.executable, "-c", _SERVER.format(load=LOADERS[engine]), *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        (server := Server(process)).receive()
        yield server


def prepare(source: Path, inputs: Mapping[str, Array], folder: Path) -> Served:
    compiled, shapes = folder / f"{source.stem}.twm", {name: array.shape for name, array in inputs.items()}
    tw.compile(source, shapes=shapes, threads=CORES, log=False).save(compiled)
    paths = {name: folder / f"{source.stem}.{number}.npy" for number, name in enumerate(inputs)}
    for name, path in paths.items():
        np.save(path, inputs[name])
    return Served({"onnxruntime": source, "tilewright": compiled}, paths)


def one_operator(folder: Path) -> Served:
    text = '<ir_version: 9, opset_import: ["": 17]> relu (float[16] x) => (float[16] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), folder / "relu.onnx")
    return prepare(folder / "relu.onnx", {"x": np.ones(16, np.float32)}, folder)


def named(name: str, folder: Path) -> Served:
    return prepare(CASES[name].path(), CASES[name].inputs(), folder)


def growth(model: Served, action: str, count: int) -> float:
    with serving(model) as server:
        return server.ask(f"growth(lambda: {action}, {count})")


def call_seconds(model: Served, rounds: int) -> dict[str, float]:
    with ExitStack() as stack:
        servers = {engine: stack.enter_context(serving(model, engine)) for engine in ENGINES}
        times = [[server.ask("seconds_per_call(0.1)") for server in servers.values()] for _ in range(rounds)]
    return dict(zip(servers, map(statistics.median, zip(*times))))


def shared_throughput(model: Served, rounds: int) -> float:
    """Of two processes together, over that of one alone. Each has a thread for each core."""
    block, ratios = f"1 / seconds_per_call({BLOCK_SECONDS})", []
    with serving(model) as first, serving(model) as second:
        for _ in range(rounds):
            alone = first.ask(block)
            second.send(block)
            ratios.append((first.ask(block) + second.receive()) / alone)
    return statistics.median(ratios)


def first_result_seconds(model: Served, rounds: int) -> dict[str, float]:
    def once(engine: str) -> float:
        start = time.perf_counter()
        with serving(model, engine):
            return time.perf_counter() - start

    # The first round brings the files into the page cache.
    _, *times = ([once(engine) for engine in ENGINES] for _ in range(rounds + 1))
    return dict(zip(ENGINES, map(statistics.median, zip(*times))))


def measure(part: str, rounds: int, folder: Path) -> Iterator[tuple[str, float, str]]:
    """Figures with their names and units."""
    match part:
        case "memory":
            small, cycle = one_operator(folder), "tilewright.load(model, int(threads)).run(inputs)"
            yield f"growth over {CALLS:,} calls of one operator", growth(small, "run(inputs)", CALLS) / 1e6, "MB"
            for name, model in (("one operator", small), ("mobilenetv2", named("mobilenetv2", folder))):
                yield f"growth over {CYCLES} times load, run, drop of {name}", growth(model, cycle, CYCLES) / 1e6, "MB"
        case "call":
            for engine, seconds in call_seconds(one_operator(folder), rounds).items():
                yield f"a call of one operator, {engine}", seconds * 1e6, "us"
        case "sharing":
            for name in ("resnet50", "mobilenetv2", "minilm16"):
                yield f"two processes over one, {name}", 100 * shared_throughput(named(name, folder), rounds), "%"
        case "start":
            for engine, seconds in first_result_seconds(named("resnet50", folder), rounds).items():
                yield f"start to first result of resnet50, {engine}", seconds * 1e3, "ms"


def main() -> None:
    parts = ["memory", "call", "sharing", "start"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=positive, default=7, help="alternating blocks, of which the median counts")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < CORES:
        parser.error(f"this needs Linux and {CORES} cores")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    figures = []
    with tempfile.TemporaryDirectory() as folder:
        for part in arguments.parts:
            for name, value, unit in measure(part, arguments.rounds, Path(folder)):
                figures.append({"name": name, "value": value, "unit": unit})
                if not arguments.json:
                    print(f"{name:<58}{value:>8.1f} {unit}", flush=True)
    if arguments.json:
        print(json.dumps({"figures": figures}, indent=2))


if __name__ == "__main__":
    main()
