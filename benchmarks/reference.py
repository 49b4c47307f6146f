"""What results are compared with: ONNX Runtime, OpenVINO, PyTorch, and the same model loaded in a new process."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.models import Case
from tilewright.dtypes import Array
from tilewright.files.arrays import write_arrays

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Engine = Callable[[], Sequence[Array]]  # Runs one model on the inputs that it was made with.


def onnxruntime_session(path: Path | bytes, threads: int) -> Any:
    """With its default options, which switch on all its graph optimisations."""
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnxruntime_engine(case: Case, batch: int, threads: int) -> Engine:
    return partial(onnxruntime_session(case.path(batch), threads).run, None, case.inputs(batch=batch))


def openvino_engine(case: Case, batch: int, threads: int, *, exact: bool = True) -> Engine:
    """For static shapes. It copies neither inputs nor outputs, so each run overwrites the last one's.

    It is in float32 if `exact`. Its own default is bfloat16 on a CPU that has that.
    """
    sys.modules["openvino_telemetry"] = None  # Even if it is installed, OpenVINO now falls back on its silent stub.
    import openvino

    core = openvino.Core()
    model = core.read_model(case.path(batch))
    model.reshape({name: list(shape) for name, shape in case.shapes(batch).items()})
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # Or it would take no more threads than there are physical cores.
        "ENABLE_CPU_PINNING": False,  # By default it pins threads to cores, which no other engine here does.
    }
    compiled = core.compile_model(model, "CPU", options | ({"INFERENCE_PRECISION_HINT": "f32"} if exact else {}))
    if (granted := compiled.get_property("INFERENCE_NUM_THREADS")) != threads:
        print(f"OpenVINO takes {granted} threads, not {threads}", file=sys.stderr)
    request, inputs = compiled.create_infer_request(), case.inputs(batch=batch)
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


def torch_engine(case: Case, batch: int, threads: int) -> Engine:
    """Eager, in inference mode."""
    import torch
    from torch.utils._pytree import tree_leaves

    torch.set_num_threads(threads)
    network = case.network()
    inputs = {name: torch.from_numpy(array) for name, array in case.inputs(batch=batch).items()}

    def run() -> list[Array]:
        with torch.inference_mode():
            result = network(**inputs)
        return [each.numpy() for each in tree_leaves(result)]

    return run


def direct_engine(case: Case, batch: int, threads: int, target: str = "cpu") -> Engine:
    """Tilewright, untuned, from the PyTorch module and not from its ONNX file."""
    model = tw.compile(case.network(), target, example_inputs=case.tensors(batch), threads=threads, log=False)
    arrays = case.inputs(batch=batch).values()
    return partial(model.run, {port.name: array for port, array in zip(model.inputs, arrays, strict=True)})


REFERENCES = {
    "onnxruntime": onnxruntime_engine,
    "openvino": openvino_engine,
    "ov-default": partial(openvino_engine, exact=False),
    "torch": torch_engine,
}


def relative_error(outputs: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest difference in any output, relative to that output's largest magnitude. NaN if one holds a NaN."""
    errors = []
    for actual, wanted in zip(outputs, expected, strict=True):
        if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
            raise ValueError(f"an output is {actual.dtype}{actual.shape}, and not {wanted.dtype}{wanted.shape}")
        errors.append(np.abs(actual.astype(np.float64) - wanted).max() / np.abs(wanted).max())
    return float(np.max(errors))


def error_by_norm(outputs: Sequence[Array], expected: Sequence[Array]) -> float:
    """That of the worst output: the norm of its difference over its own."""
    pairs = [(a.astype(np.float64), b.astype(np.float64)) for a, b in zip(outputs, expected, strict=True)]
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def run_reloaded(model: tw.Model, inputs: Mapping[str, Array]) -> list[Array]:
    """Save the model, and run the file with `tilewright run`."""
    with tempfile.TemporaryDirectory() as folder:
        saved, given, results = (Path(folder, name) for name in ("model.twm", "inputs.npz", "outputs.npz"))
        model.save(saved)
        write_arrays(given, inputs)
        arguments = ["run", saved, "--input", given, "-o", results, "--threads", model.threads]
        subprocess.run([sys.executable, "-m", "tilewright", *map(str, arguments)], check=True, stdout=subprocess.PIPE)
        with np.load(results) as arrays:
            return [arrays[port.name] for port in model.outputs]
