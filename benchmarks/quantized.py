"""Int8 models beside ONNX Runtime or LiteRT with their default kernels, and beside the machine's exact int8 peak.

The engines take turns as in `benchmarks.latency`. Speed is the peer's time over ours. Peak is the share of the int8
peak that the model's own multiply-adds reach. ResNet-50 is quantised by `tw.quantize`, MiniLM is the published
dynamically quantised file (and "int8" is the float file with `precision="int8"`), and
the others are the MLPerf Tiny models in the folder that `--tiny` names.
"""

import argparse
import hashlib
import inspect
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks.latency import median_ratio, multiply_adds, take_turns, time_block
from benchmarks.models import CASES, Case, models_folder, positive, sentences
from benchmarks.reference import error_by_norm, onnxruntime_session
from tilewright import te
from tilewright.targets.cpu.hardware import host

MINILM = Case("minilm_int8", sentences, published=("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
CALIBRATION_SAMPLES = 8
TINY = Path(__file__).parents[2] / "shared/models/mlperf-tiny"


def quantized_path(name: str, activations: str = "int8") -> Path:
    """The QDQ form of one of the benchmark's models, which is made now if it is not in the cache."""
    sources = sorted(Path(inspect.getfile(tw.quantize)).parent.rglob("*.py"))  # Another quantiser makes another file.
    version = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:8]
    path, case = models_folder() / f"{name}_qdq_{activations}_{version}.onnx", CASES[name]
    if not path.exists():
        samples = [case.inputs(seed) for seed in range(1, 1 + CALIBRATION_SAMPLES)]
        tw.quantize(case.path(), samples, activations=activations).save(path)
    return path


class IntegerPeak:
    """This CPU's exact dot product on operands that stay in registers: a loop loads them once for many steps."""

    def __init__(self, threads: int) -> None:
        cpu = host()
        lanes, depth, rows, steps = cpu.integer_lanes, cpu.dot_depth, cpu.registers // 4, 16
        left, columns, tasks = "int16" if depth == 2 else "int8" if cpu.is_arm else "uint8", 2 * lanes, 8 * threads
        a, b = te.placeholder((rows, depth), left), te.placeholder((columns, depth), "int8")
        again, k, pair = (te.reduce_axis((0, extent)) for extent in (4000, steps, depth))
        c = te.compute(
            (tasks, rows, columns),
            lambda _, i, j: te.sum(a[i, pair].astype("int32") * b[j, pair].astype("int32"), [again, k, pair]),
        )
        s, (task, i, j) = tw.create_schedule(c), c.op.axis
        s[c].reorder(task, again, k, i, j, pair)
        s[c].parallel(task)
        s[c].unroll(k)
        s[c].tensorize(i, tw.intrinsics.int8_dot(rows, columns, left, "int8", lanes, depth))
        self._kernel = tw.build(s, [a, b, c], threads=threads)
        self._arrays = [np.ones(tensor.shape, tensor.dtype) for tensor in (a, b, c)]
        self._operations = 2 * tasks * rows * columns * 4000 * steps * depth

    def gops(self) -> float:
        return self._operations / self._kernel.time(*self._arrays, seconds=0.05) / 1e9


def litert_engine(path: Path, inputs: dict, threads: int):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    [given], [result] = interpreter.get_input_details(), interpreter.get_output_details()
    [array] = inputs.values()

    def run():
        interpreter.set_tensor(given["index"], array)
        interpreter.invoke()
        return interpreter.get_tensor(result["index"])

    return run


def tflite_inputs(path: Path) -> dict:
    [port] = tw.compile(path).inputs
    shape = [size if isinstance(size, int) else 1 for size in port.shape]
    return {port.name: np.random.default_rng(0).integers(-128, 128, shape).astype(port.dtype)}


def measure(name: str, options: argparse.Namespace) -> dict:
    threads, gop = options.threads, None
    if name.endswith(".tflite"):
        path = options.tiny / name
        inputs = tflite_inputs(path)
        peer = litert_engine(path, inputs, threads)
    else:
        # ONNX Runtime's fast kernels on x86-64 are those for uint8 activations.
        path = MINILM.path() if name == "minilm" else quantized_path(name, "uint8")
        inputs, gop = CASES[name].inputs(), 2e-9 * multiply_adds(CASES[name], 1)
        peer = partial(onnxruntime_session(path, threads).run, None, inputs)
    shapes = {key: array.shape for key, array in inputs.items()}
    models = {"untuned": tw.compile(path, shapes=shapes, threads=threads, log=False)}
    errors = {}
    if name == "minilm":
        exact = CASES[name].path()
        models["int8"] = tw.compile(exact, shapes=shapes, threads=threads, precision="int8", log=False)
        expected = onnxruntime_session(exact, threads).run(None, inputs)
        errors = {
            "peer error": error_by_norm(peer(), expected),
            "int8 error": error_by_norm(models["int8"].run(inputs), expected),
        }
    if options.tune:
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "tuning.db")
            models["tuned"] = tw.tune(path, shapes=shapes, threads=threads, seconds=options.tune, log=log).model
    timers = {ours: partial(time_block, partial(model.run, inputs)) for ours, model in models.items()}
    timers = {"peer": partial(time_block, peer), **timers} | ({"peak": IntegerPeak(threads).gops} if gop else {})
    times = take_turns(timers, options.seconds, 11)
    peaks = times.pop("peak", [])
    row = {"model": name, **{f"{engine} ms": statistics.median(each) * 1e3 for engine, each in times.items()}}
    row |= {f"{ours} speed": median_ratio(times["peer"], times[ours]) for ours in models}
    if gop:
        row["peak GOP/s"] = statistics.median(peaks)
        row |= {f"{engine} of peak": median_ratio([gop / each for each in peaks], times[engine]) for engine in times}
    return row | errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="models of the benchmark, or names of .tflite files; by default all")
    parser.add_argument("--tiny", type=Path, default=TINY, help="the folder of the MLPerf Tiny models")
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="tune each model for this long first")
    parser.add_argument("--seconds", type=float, default=10.0, help="time each model for at least this long")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    for name in options.cases or ["resnet50", "minilm", *sorted(path.name for path in options.tiny.glob("*.tflite"))]:
        row = measure(name, options)
        cells = [f"{key} {value:.3g}" for key, value in row.items() if key != "model"]
        print(json.dumps(row) if options.json else f"{name}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
