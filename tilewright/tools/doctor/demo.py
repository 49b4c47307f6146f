"""The whole job on a model that needs no download: build, tune, check, save, load, and check again."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilewright.driver.tune import tune
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError
from tilewright.runtime import load
from tilewright.tools.doctor import resnet

TOLERANCE = 1e-4


@dataclass(frozen=True)
class DemoResult:
    threads: int
    trials: int
    seconds: float
    before: float | None  # Latency, in seconds.
    after: float | None
    error: float  # The largest difference from NumPy, relative to the largest output.
    reloaded_error: float


def run_demo(seconds: float, threads: int | None, announce: Callable[[str], None]) -> DemoResult:
    announce("Building a ResNet-18 with seeded weights, and running it in plain NumPy")
    rng = np.random.default_rng(0)
    network, image = resnet.seeded_resnet18(rng), rng.standard_normal(resnet.IMAGE_SHAPE, np.float32)
    expected = resnet.forward(network, image)
    with tempfile.TemporaryDirectory(prefix="tilewright-demo-") as folder:
        announce(f"Compiling it, and tuning for {seconds:g} s")
        job = tune(resnet.to_graph(network), threads=threads, seconds=seconds, log=Path(folder, "tuning.db"))
        error = _checked_error("tuned", job.model(image), expected)
        announce("Saving it as a .twm file, and loading that")
        path = Path(folder, "resnet18.twm")
        job.model.save(path)
        reloaded_error = _checked_error("reloaded", load(path, threads)(image), expected)
    return DemoResult(job.model.threads, job.trials, job.seconds, job.before, job.after, error, reloaded_error)


def _checked_error(which: str, actual: Array, expected: Array) -> float:
    error = float(np.abs(actual - expected).max() / np.abs(expected).max())
    if not error <= TOLERANCE:  # Written so that NaN fails too.
        raise ExecutionError(f"the {which} model differs from NumPy by {error:.1e}, where {TOLERANCE:.0e} is allowed")
    return error
