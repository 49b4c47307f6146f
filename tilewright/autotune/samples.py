"""The made-up inputs on which candidates are timed, and compared with the default schedule."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.relay_like.ops.quantized import BYTES, QUANTIZED
from tilewright.relay_like.planning.kernels import Task
from tilewright.runtime.memory import allocate
from tilewright.runtime.ports import Port
from tilewright.runtime.program import Program
from tilewright.schedule.lowering.ragged import data_ranges
from tilewright.te import nodes
from tilewright.te.evaluate import evaluate
from tilewright.te.lookups import find_lookups
from tilewright.te.nodes import Call, Const, Load, Node, Reduce
from tilewright.te.tensor import ComputeOp, PlaceholderOp, Tensor, operations

# For each input of a task: how far its bytes lie from the middle of their range, or else the power of two by which its
# numbers are multiplied. None is for plain numbers.
Levels: TypeAlias = tuple[int | None, ...]

_PERIOD = 65521  # A prime keeps a pattern from lining up with any axis.
_SPREAD = 40  # Of bytes around their centre.


def aligned_like(tensor: Tensor) -> Array:
    return np.ndarray(
        [max(dim.typical, 0) for dim in tensor.dims], dtypes.to_numpy(tensor.dtype), allocate(tensor.nbytes)
    )


def sample(rng: np.random.Generator, shape: tuple[int, ...], dtype: str, integers_below: int) -> Array:
    """Floats are eighths, whose sums are exact in any order."""
    pattern = rng.integers(-8, 9, _PERIOD) / 8 if dtypes.is_float(dtype) else rng.integers(0, integers_below, _PERIOD)
    return np.resize(pattern.astype(dtypes.to_numpy(dtype)), shape)


def made_up_calls(program: Program, rng: np.random.Generator) -> list[list[Array]]:
    """Inputs for a whole model. With dynamic shapes, there are some for each of several sizes across their ranges."""

    def array(port: Port, sizes: Mapping[str, int]) -> Array:
        return sample(rng, tuple(sizes[d] if isinstance(d, str) else d for d in port.shape or ()), port.dtype, 1)

    samples = program.sizing.samples if program.sizing else ({},)
    return [[array(port, sizes) for port in program.inputs] for sizes in samples]


def made_up_inputs(task: Task, levels: Levels) -> list[Array]:
    return [made_up_input(task, position, level) for position, level in enumerate(levels)]


def made_up_input(task: Task, position: int, level: int | None, nudge: int = 0) -> Array:
    """`nudge` moves each element by up to that many steps, or that many 32nds of the largest float."""
    tensor, rng = task.inputs[position], np.random.default_rng(position)
    array = aligned_like(tensor)
    count = min(array.size, _PERIOD)
    values: Array
    if dtypes.is_float(tensor.dtype):
        values = rng.integers(-8, 9, count) / 8
        # A scale is positive, and never near zero.
        if level is not None and (tensor.dtype == "float64" or array.size == 1 or tensor in _scales_of_sums(task)):
            values = np.abs(values) / 2 + 0.5
        values = (values + rng.integers(-nudge, nudge + 1, count) / 32) * 2.0 ** (level or 0)
    elif level is None:
        # An integer may be an index, and 0 is the one that is nearly always in range.
        values = rng.integers(0, 2 if tensor.dtype == "bool" else 1 if "require(" in task.text else 100, count)
    elif tensor.dtype in BYTES:
        least, most = dtypes.integer_range(tensor.dtype)
        spread = _SPREAD if array.size > 1 else 0  # A single byte is a zero point.
        centre = np.clip(least + 128 + level, least + spread, most - spread)
        values = centre + rng.integers(-spread, spread + 1, count) + rng.integers(-nudge, nudge + 1, count)
        values = values.clip(least, most)
    else:
        values = (rng.integers(-_SPREAD, _SPREAD + 1, count) + rng.integers(-nudge, nudge + 1, count)) * 2.0**level
        values = values.clip(*dtypes.integer_range(tensor.dtype))
    array[...] = np.resize(values.astype(array.dtype), array.shape)
    return array


def made_up_indices(task: Task) -> dict[int, Array]:
    """By position, for the inputs that are indices. With zeros, all ranges would be empty and all look-ups cached.

    These spread over the sizes that they are checked against. A kernel that computes with them may still refuse them.
    """
    tests = [nodes.holds(test) for op in operations(x.op for x in task.outputs) for test in data_ranges(op)]
    bounds, lookups, found = [read.source for read in nodes.loads(tests)], find_lookups(task.outputs), {}
    for position, tensor in enumerate(task.inputs):
        own = [x for x in lookups if tensor in x.origins and (tensor not in bounds or set(x.origins) <= set(bounds))]
        if dtypes.is_integer(tensor.dtype) and (own or tensor in bounds):
            sizes = [x.size.typical for x in own or lookups] or [_SPREAD]
            array = found[position] = aligned_like(tensor)
            limit = min(max(min(sizes), 1), dtypes.integer_range(tensor.dtype)[1])
            values = np.random.default_rng(position).integers(0, limit, array.size)
            # Where a range runs from one element to the next, they are offsets.
            array[...] = (np.sort(values) if bounds.count(tensor) > 1 else values).reshape(array.shape)
    return found


def first_levels(task: Task) -> Levels:
    """A guess. For a quantised kernel, bytes are centred, and scales bring sums into their range."""
    if not any(tensor.dtype in QUANTIZED for tensor in (*task.inputs, *task.outputs)):
        return (None,) * len(task.inputs)
    body = list(_nodes(task))
    shrink, small = min((_scale_for(x) for x in body if isinstance(x, Reduce)), default=0), _scales_of_sums(task)

    def level(tensor: Tensor) -> int | None:
        is_single = math.prod(dim.typical for dim in tensor.dims) == 1
        if dtypes.is_float(tensor.dtype):
            return shrink if tensor.dtype == "float64" or tensor in small else -5 if is_single else 0
        if tensor.dtype in BYTES:
            return _between_limits(tensor, body) if is_single else 0
        return 0 if tensor.dtype in QUANTIZED else None

    return tuple(map(level, task.inputs))


def _nodes(task: Task) -> Iterator[Node]:
    stages = [op for op in operations([tensor.op for tensor in task.outputs]) if isinstance(op, ComputeOp)]
    return nodes.walk([body for op in stages for body in op.body])


def _between_limits(zero: Tensor, body: Sequence[Node]) -> int:
    """A result is clamped between two numbers less its zero point. Halfway between them, it has the most room."""
    limits = []
    for node in body:
        match node:
            case Call("sub", [Const(limit), Call("cast", [Load(source)])]) if source is zero:
                limits.append(limit - dtypes.integer_range(zero.dtype)[0] - 128)
    return round((min(limits) + max(limits)) / 2) if limits else 0


def _scale_for(total: Reduce) -> int:
    """The exponent of a scale that spreads the results over a byte's range."""
    terms = max(math.prod(axis.extent.typical for axis in total.axes if axis.extent), 1)
    if not (isinstance(source := total.sources[0], Call) and source.op == "mul"):
        return -round(math.log2(terms))
    # An unsigned factor whose zero point went into the bias is several times as large as a centred one.
    unsigned = sum(isinstance(x, Call) and x.op == "cast" and x.args[0].dtype == "uint8" for x in source.args)
    return -round(math.log2(math.sqrt(terms) * _SPREAD / 8 * 6**unsigned))


def _scales_of_sums(task: Task) -> set[object]:
    """The tensors by which a sum in int32 is multiplied."""
    found: set[object] = set()
    for node in _nodes(task):
        match node:
            case Call("mul", [Call("cast", [total]), scale]) if total.dtype == "int32":
                if any(isinstance(each, Reduce) for each in nodes.walk([total])):
                    found.update(scale.reads)
    return found


class Arguments:
    """What a kernel is given for a task's inputs. Weights are packed again only if they are other arrays."""

    def __init__(self, task: Task, tensors: Sequence[Tensor]) -> None:
        self._inputs = task.inputs
        self._tensors = tensors
        self._recent: dict[Tensor, list[tuple[list[Array], Array]]] = {tensor: [] for tensor in tensors}

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        known = dict(zip(self._inputs, inputs))
        return [known[tensor] if tensor in known else self._computed(tensor, known) for tensor in self._tensors]

    def _computed(self, tensor: Tensor, known: Mapping[Tensor, Array]) -> Array:
        sources = [known[op.outputs[0]] for op in operations([tensor.op]) if isinstance(op, PlaceholderOp)]
        recent = self._recent[tensor]
        for arrays, value in recent:
            if all(a is b for a, b in zip(arrays, sources)):
                return value
        recent[:] = [*recent[-3:], (sources, evaluate([tensor], known)[0])]
        return recent[-1][1]
