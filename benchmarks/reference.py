"""What results are compared with: ONNX Runtime, and the same model loaded in a new process."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.driver.array_files import write_arrays
from tilewright.dtypes import Array

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def onnxruntime_session(path: Path, threads: int) -> Any:
    """With its default options, which switch on all its graph optimisations."""
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def relative_error(outputs: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest difference in any output, relative to that output's largest magnitude. NaN if one holds a NaN."""
    errors = []
    for actual, wanted in zip(outputs, expected, strict=True):
        if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
            raise ValueError(f"an output is {actual.dtype}{actual.shape}, and not {wanted.dtype}{wanted.shape}")
        errors.append(np.abs(actual.astype(np.float64) - wanted).max() / np.abs(wanted).max())
    return float(np.max(errors))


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
