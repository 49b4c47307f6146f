"""Building a kernel and running it between guard pages."""

import numpy as np

import tilewright as tw
from tests import fences
from tilewright import dtypes
from tilewright.targets.cpu.hardware import KNOWN_CPUS, host

# This machine, and the older ones whose code it runs.
RUNNABLE_TARGETS = ["cpu"] + [
    f"cpu:{cpu.name}" for cpu in KNOWN_CPUS.values() if cpu.is_arm == host().is_arm and cpu.features <= host().features
]


def whole_numbers(*shape, dtype="float32", seed=0):
    """Small ones, whose sums are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-5, 6, shape).astype(dtype)


def run(inputs, outputs, schedule=None, target="cpu"):
    """The arrays of `outputs`, whose shapes are constant, given an array for each tensor in `inputs`."""
    kernel = tw.build(schedule or tw.create_schedule(outputs), [*inputs, *outputs], target, threads=2)
    results = [fences.fenced(tensor.shape, dtypes.to_numpy(tensor.dtype), at_end=True) for tensor in outputs]
    kernel(*[fences.fenced_copy(np.asarray(array), at_end=True) for array in inputs.values()], *results)
    return results


def assert_equal(actual, expected, what=""):
    np.testing.assert_array_equal(actual, expected, err_msg=what, strict=True)
