"""Int8 models on the default NPU: simulated cycles by machine and level, and the wall time that simulating takes.

Models are quantised by `tw.quantize`, or by ONNX Runtime; a name that ends in .tflite is a file in the folder that
`--tiny` names. At O2, tuned or not, the model is also saved and loaded, run on the simulator, and compared with the CPU
target.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks.models import CASES, models_folder
from benchmarks.quantized import CALIBRATION_SAMPLES, TINY, quantized_path, tflite_inputs

MACHINES = ["cores=1", "cores=4", "cores=4,pipeline=true", "chips=2,cores=4,pipeline=true"]
FIGURES = "cycles", "host_cycles", "mac_utilization", "offloaded_macs", "dram_bytes", "dram_activation_bytes"


class Samples:
    """A reader of calibration data for ONNX Runtime's quantiser."""

    def __init__(self, name: str) -> None:
        self.get_next = partial(next, map(CASES[name].inputs, range(1, 1 + CALIBRATION_SAMPLES)), None)


def quantized_by_onnxruntime(name: str, activations: str) -> Path:
    from onnxruntime.quantization import QuantType, quantize_static

    if not (path := models_folder() / f"{name}_quantize_static_{activations}.onnx").exists():
        dtype = QuantType.QInt8 if activations == "int8" else QuantType.QUInt8
        quantize_static(CASES[name].path(), path, Samples(name), per_channel=True, activation_type=dtype)
    return path


def figures(model: tw.Model) -> dict:
    profile = tw.profile(model)
    return {key: getattr(profile.total, key) for key in FIGURES} | {
        "interval": profile.interval,
        "limit": profile.limit,
    }


def simulate(model: tw.Model, inputs: dict, expected: list) -> dict:
    """Each timing starts from the file, and so includes decoding the instructions and the simulator's checks."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.twm"))
        start = time.perf_counter()
        row = figures(tw.load(path))
        counted = time.perf_counter()
        outputs = tw.load(path).run(inputs)
        row |= {"wall_s_cycles_alone": counted - start, "wall_s_inference": time.perf_counter() - counted}
    return row | {"equals_cpu": all(map(np.array_equal, outputs, expected))}


def measure(name: str, options: argparse.Namespace) -> Iterator[dict]:
    if name.endswith(".tflite"):
        path = options.tiny / name
        inputs = tflite_inputs(path)
    else:
        quantized = quantized_by_onnxruntime if options.onnxruntime else quantized_path
        path, inputs = quantized(name, options.activations), CASES[name].inputs()
    shapes = {key: array.shape for key, array in inputs.items()}
    expected = tw.compile(path, shapes=shapes, log=False).run(inputs)
    for machine in options.machines:
        target, activation_bytes = f"npu:{machine}", {}
        for level in sorted(options.levels):
            model = tw.compile(path, target, shapes=shapes, opt_level=level, log=False)
            row = simulate(model, inputs, expected) if level == 2 else figures(model)
            activation_bytes[level] = row["dram_activation_bytes"]
            if level == 2 and activation_bytes.get(1):
                row["activation_bytes_over_O1"] = activation_bytes[2] / activation_bytes[1]
            yield {"machine": machine, "level": f"O{level}", **row}
        if options.tune:
            job = tw.tune(path, target, shapes=shapes, seconds=options.tune, log=False, progress=False)
            row = {"trials": job.trials, "wall_s_tuning": job.seconds, **simulate(job.model, inputs, expected)}
            yield {"machine": machine, "level": "tuned", **row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="models of the benchmark, or .tflite files; by default resnet50")
    parser.add_argument("--tiny", type=Path, default=TINY, help="the folder of the MLPerf Tiny models")
    parser.add_argument("--activations", choices=["int8", "uint8"], default="int8")
    parser.add_argument("--onnxruntime", action="store_true", help="quantise with its quantize_static, per channel")
    parser.add_argument("--machines", nargs="+", default=MACHINES, help="what follows npu: in each target")
    parser.add_argument("--levels", type=int, nargs="*", choices=[0, 1, 2], default=[2])
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="also tune at O2, from an empty log")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    for name in options.cases or ["resnet50"]:
        for row in measure(name, options):
            cells = [
                f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {value}" for key, value in row.items()
            ]
            line = f"{name} (simulated): {', '.join(cells)}"
            print(json.dumps({"model": name, "simulated": True, **row}) if options.json else line, flush=True)


if __name__ == "__main__":
    main()
