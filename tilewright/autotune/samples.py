"""The made-up inputs on which candidates are timed, and compared with the default schedule."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.relay_like.kernels import Task
from tilewright.runtime.memory import allocate
from tilewright.runtime.ports import Port
from tilewright.runtime.program import Program
from tilewright.te import nodes
from tilewright.te.nodes import Call, Reduce
from tilewright.te.tensor import ComputeOp, Tensor, operations

_CENTRES = {"int8": 0, "uint8": 128}
_SPREAD = 40  # Of bytes around their centre.


def aligned_like(tensor: Tensor) -> Array:
    return np.ndarray(
        [max(dim.typical, 0) for dim in tensor.dims], dtypes.to_numpy(tensor.dtype), allocate(tensor.nbytes)
    )


def sample(rng: np.random.Generator, shape: tuple[int, ...], dtype: str, integers_below: int) -> Array:
    """Floats are eighths, whose sums are exact in any order. A prime period keeps the pattern from lining up."""
    pattern = rng.integers(-8, 9, 65521) / 8 if dtypes.is_float(dtype) else rng.integers(0, integers_below, 65521)
    return np.resize(pattern.astype(dtypes.to_numpy(dtype)), shape)


def made_up_calls(program: Program, rng: np.random.Generator) -> list[list[Array]]:
    """Inputs for a whole model. With open dimensions, there are some for each of several sizes across their ranges."""

    def array(port: Port, sizes: Mapping[str, int]) -> Array:
        return sample(rng, tuple(sizes[d] if isinstance(d, str) else d for d in port.shape or ()), port.dtype, 1)

    samples = program.sizing.samples if program.sizing else ({},)
    return [[array(port, sizes) for port in program.inputs] for sizes in samples]


def made_up_inputs(task: Task) -> list[Array]:
    # An integer may be an index, and 0 is the one that is nearly always in range.
    rng, limit = np.random.default_rng(0), 1 if "require(" in task.text else 100
    inputs = [aligned_like(tensor) for tensor in task.inputs]
    for array in inputs:
        array[...] = sample(rng, array.shape, array.dtype.name, 2 if array.dtype == bool else limit)
    if limit > 1 and any(tensor.dtype in _CENTRES for tensor in (*task.inputs, *task.outputs)):
        _make_like_quantised(task, inputs, rng)
    return inputs


def _make_like_quantised(task: Task, inputs: list[Array], rng: np.random.Generator) -> None:
    """Results that saturate would hide a wrong sum. So bytes are centred, and scales bring sums into their range."""
    stages = [op for op in operations([tensor.op for tensor in task.outputs]) if isinstance(op, ComputeOp)]
    sums = [node for op in stages for node in nodes.walk(op.body) if isinstance(node, Reduce)]
    shrink = min(map(_scale_for, sums), default=1)
    small = _scales_of_sums(stages)
    for tensor, array in zip(task.inputs, inputs):
        if tensor.dtype in _CENTRES:
            # A single byte is a zero point.
            spread = _SPREAD if array.size > 1 else 1
            array[...] = sample(rng, array.shape, "int32", 2 * spread + 1) - spread + _CENTRES[tensor.dtype]
        elif dtypes.is_float(tensor.dtype) and (tensor.dtype == "float64" or tensor in small):
            array[...] = (np.abs(array) / 2 + 0.5) * shrink
        elif dtypes.is_float(tensor.dtype) and array.size == 1:
            array[...] = (np.abs(array) / 2 + 0.5) / 32


def _scale_for(total: Reduce) -> float:
    """A power of two that spreads the results over a byte's whole range, since a clamp may keep only one end of it."""
    terms = max(math.prod(axis.extent.typical for axis in total.axes if axis.extent), 1)
    if not (isinstance(source := total.sources[0], Call) and source.op == "mul"):
        return 2.0 ** -round(math.log2(terms))
    # An unsigned factor whose zero point went into the bias is several times as large as a centred one.
    unsigned = sum(isinstance(x, Call) and x.op == "cast" and x.args[0].dtype == "uint8" for x in source.args)
    return 2.0 ** -round(math.log2(math.sqrt(terms) * _SPREAD / 8 * 6**unsigned))


def _scales_of_sums(stages: list[ComputeOp]) -> set[object]:
    """The tensors by which a sum in int32 is multiplied."""
    found: set[object] = set()
    for node in nodes.walk([body for op in stages for body in op.body]):
        match node:
            case Call("mul", [Call("cast", [total]), scale]) if total.dtype == "int32":
                if any(isinstance(each, Reduce) for each in nodes.walk([total])):
                    found.update(scale.reads)
    return found
