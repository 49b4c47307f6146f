"""How long each interface takes on a small and a large model, beside ONNX Runtime's equivalent where it has one.

Each model has a new process and an empty code cache, which the later interfaces find filled. Imports are not timed.
Loading includes the first run, since weights are mapped. ONNX Runtime loads the model that it has optimised and saved.
"""

import argparse
import json
import logging
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import tilewright as tw
from benchmarks.compile_time import Job, in_new_process, time_call, time_onnxruntime
from benchmarks.models import CASES, SETS, add_case_arguments, chosen_cases, positive
from tilewright.driver.compile_options import CompileOptions
from tilewright.export import export
from tilewright.quantizer import quantize
from tilewright.tools.verify.verdict import verify

CALIBRATION_BATCHES = 8
CHOICES = {**SETS, "small-and-large": (CASES["mobilenetv2"], CASES["resnet50"])}


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def onnxruntime_loading(job, inputs, folder):
    import onnxruntime

    saving, loading = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    saving.optimized_model_filepath, saving.log_severity_level = str(folder / "optimised.onnx"), 3
    onnxruntime.InferenceSession(job.path, saving)
    loading.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    loading.intra_op_num_threads = job.threads
    return seconds(lambda: onnxruntime.InferenceSession(saving.optimized_model_filepath, loading).run(None, inputs))


def onnxruntime_quantizing(job, batches, folder):
    """It only calibrates and writes, where we also measure each layer's error."""
    from onnxruntime.quantization import quantize_static

    logging.disable(logging.WARNING)
    reader = SimpleNamespace(get_next=partial(next, iter(batches), None))
    with redirect_stdout(sys.stderr):
        return seconds(quantize_static, job.path, folder / "theirs.onnx", reader, per_channel=True)


def measure(case, batch, threads):
    """Our seconds and ONNX Runtime's, by interface."""
    job = Job(case.path(batch), case.shapes(batch), threads)
    batches = [case.inputs(seed, batch) for seed in range(CALIBRATION_BATCHES)]
    options = {"shapes": job.shapes, "threads": threads, "log": False}
    with tempfile.TemporaryDirectory() as name:
        folder, saved = Path(name), Path(name, "model.twm")
        return {
            "compile": (time_call(job, folder / "home"), time_onnxruntime(job)),
            "save": (seconds(tw.compile(job.path, **options).save, saved), None),
            "load": (
                seconds(lambda: tw.load(saved, threads).run(batches[0])),
                onnxruntime_loading(job, batches[0], folder),
            ),
            "quantize": (
                seconds(
                    lambda: quantize(job.path, batches, threads=threads, progress=False).save(folder / "ours.onnx")
                ),
                onnxruntime_quantizing(job, batches, folder),
            ),
            "verify": (seconds(verify, job.path, lambda _: batches[0], CompileOptions(**options)), None),
            "export": (seconds(export, saved, folder / "library"), None),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_arguments(parser, default="small-and-large", sets=CHOICES)
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    results = {}
    for case in chosen_cases(arguments.cases, CHOICES):
        results[case.name] = in_new_process(measure, case, arguments.batch, arguments.threads)
        for interface, (ours, theirs) in () if arguments.json else results[case.name].items():
            peer = f"   ONNX Runtime {theirs:7.3f} s, speed {theirs / ours:.2f}x" if theirs else ""
            print(f"{case.name:<16}{interface:<10}{ours:7.3f} s{peer}", flush=True)
    if arguments.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
