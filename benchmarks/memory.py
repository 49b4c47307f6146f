"""The peak resident memory of a new process that loads a model and runs it: a .twm file, beside ONNX Runtime.

Each process imports only NumPy and its engine, and reports its own high-water mark, which counts the pages of
mapped files too. The ratio is ours over ONNX Runtime's. It needs Linux.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks.models import Case, add_case_arguments, chosen_cases, positive

RUNS = 5

# VmHWM starts afresh with each program, whereas ru_maxrss is inherited from the parent.
_CHILD = """
import sys
import numpy
model, threads, *pairs = sys.argv[1:]
inputs = {{name: numpy.load(path) for name, path in zip(pairs[::2], pairs[1::2])}}
{load}
for _ in range({runs}):
    run(inputs)
with open("/proc/self/status") as status:
    print(next(line.split()[1] for line in status if line.startswith("VmHWM:")))
"""
LOADERS = {
    "numpy": "run = len",
    "onnxruntime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)
options.log_severity_level = 3
session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
run = lambda inputs: session.run(None, inputs)
""",
    "tilewright": """
import tilewright
run = tilewright.load(model, threads=int(threads)).run
""",
}


def peak_bytes(engine: str, model: Path, threads: int, inputs: dict[str, Path]) -> int:
    script = _CHILD.format(load=LOADERS[engine], runs=RUNS)
    arguments = [model, threads, *(each for pair in inputs.items() for each in pair)]
    command, environment = [sys.executable, "-c", script, *map(str, arguments)], {"ORT_DISABLE_TELEMETRY": "1"}
    return 1024 * int(subprocess.check_output(command, env=os.environ | environment))


def measure(case: Case, batch: int, threads: int, log: Path | None) -> dict[str, int]:
    """By engine. `numpy` is a process that only reads the inputs."""
    source = case.path(batch)
    with tempfile.TemporaryDirectory() as folder:
        compiled, inputs = Path(folder, "model.twm"), {}
        tw.compile(source, shapes=case.shapes(batch), threads=threads, log=log or False).save(compiled)
        for name, array in case.inputs(batch=batch).items():
            inputs[name] = Path(folder, f"{len(inputs)}.npy")
            np.save(inputs[name], array)
        return {
            name: peak_bytes(name, compiled if name == "tilewright" else source, threads, inputs) for name in LOADERS
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_arguments(parser)
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--log", type=Path, help="the tuning log to take schedules from; by default, none")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if not Path("/proc/self/status").exists():
        parser.error("this system has no /proc/self/status to read the peak from")
    if arguments.log and not arguments.log.exists():
        parser.error(f"there is no log {arguments.log}")

    def print_line(title: str, cells: list[str]) -> None:
        if not arguments.json:
            print(f"{title:<14}" + "".join(f"{cell:>16}" for cell in cells), flush=True)

    print_line("", [*(f"{name} MB" for name in LOADERS), "ratio"])
    rows, ratios = [], []
    for case in chosen_cases(arguments.cases):
        peaks = measure(case, arguments.batch, arguments.threads, arguments.log)
        ratios.append(peaks["tilewright"] / peaks["onnxruntime"])
        rows.append({"model": case.name, "peak_bytes": peaks, "ratio": ratios[-1]})
        print_line(case.name, [*(f"{peak / 1e6:.0f}" for peak in peaks.values()), f"{ratios[-1]:.2f}"])
    summary = {"geometric_mean": statistics.geometric_mean(ratios), "maximum": max(ratios)}
    for title, ratio in summary.items():
        print_line(title.replace("_", " "), [*[""] * len(LOADERS), f"{ratio:.2f}"])
    if arguments.json:
        print(json.dumps({"threads": arguments.threads, "batch": arguments.batch, "models": rows, **summary}, indent=2))


if __name__ == "__main__":
    main()
