"""Running a user's intrinsic on one made-up tile, to see that its code does what its declaration means."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ScheduleError
from tilewright.runtime.memory import allocate
from tilewright.schedule import Schedule, lower
from tilewright.schedule.tensorize import write_in_windows
from tilewright.te import loops
from tilewright.te.builder import ExternOp
from tilewright.te.evaluate import evaluate
from tilewright.te.grid import Grid, combine
from tilewright.te.index import Index, as_index
from tilewright.te.intrinsic import TensorIntrin
from tilewright.te.loops import Buffer
from tilewright.te.nodes import Storage
from tilewright.te.tensor import Tensor, placeholder

ALIGNMENT = 64  # Of a stride that is not declared, in elements.
TOLERANCE = 0.02  # Of the largest float result. An intrinsic may round in its own way.


class IntrinsicTrial:
    """`function` holds the calls, one for each function of the intrinsic, and `tensors` are its arguments."""

    def __init__(self, intrinsic: TensorIntrin) -> None:
        self._intrinsic, meaning = intrinsic, intrinsic.op
        emitters = {"body": intrinsic.body, "reset": intrinsic.reset, "update": intrinsic.update}
        self._roles = [role for role, emitter in emitters.items() if emitter]
        self._layouts = {x: _layout(x, intrinsic.strides[x]) for x in (*intrinsic.inputs, *meaning.outputs)}
        inputs = [placeholder((self._layouts[x].size,), x.dtype) for x in intrinsic.inputs]
        results = [([as_index(self._layouts[x].size)], x.dtype) for x in meaning.outputs] * len(self._roles)
        op = ExternOp(intrinsic.name, inputs, results)
        self.tensors, op.body, outputs = [*inputs, *op.outputs], (), iter(op.outputs)
        for role, emitter in emitters.items():
            if emitter:
                pairs = [*zip(meaning.outputs, outputs), *(zip(intrinsic.inputs, inputs) if role != "reset" else ())]
                windows: dict[Storage, tuple[Storage, Index]] = {
                    self._window(x): (flat, as_index(self._layouts[x].start)) for x, flat in pairs
                }
                op.body += write_in_windows(emitter, intrinsic.name, windows, len(meaning.outputs))
        self.schedule = Schedule([op])
        self.function = lower(self.schedule, self.tensors)

    @property
    def has_llvm_ir(self) -> bool:
        return any(isinstance(stmt, loops.Native) for stmt in loops.statements(self.function.body))

    def check(self, kernel: Callable[..., None]) -> None:
        """`kernel` is `function`, compiled."""
        meaning, rng = self._intrinsic.op, np.random.default_rng(0)
        earlier, given = ({x: self._made_up(x, rng) for x in self._intrinsic.inputs} for _ in range(2))
        old, new = (evaluate(meaning.outputs, {x: self._tile(x, a[x]) for x in a}) for a in (earlier, given))
        expected = {"body": new}
        if meaning.reduction:
            combiner = meaning.reduction.combiner
            expected["reset"] = [Grid([], {}).value(node) for node in combiner.identity]
            expected["update"] = combine(combiner, old, new)
        results = {role: [self._made_up(x, rng) for x in meaning.outputs] for role in self._roles}
        for arrays in results.values():
            for x, array, before in zip(meaning.outputs, arrays, old):
                self._tile(x, array)[...] = before
        kernel(*given.values(), *(array for arrays in results.values() for array in arrays))
        for role, arrays in results.items():
            for x, array, wanted in zip(meaning.outputs, arrays, expected[role]):
                self._compare(role, x, self._tile(x, array), np.broadcast_to(wanted, x.shape))

    def _compare(self, role: str, x: Tensor, found: Array, wanted: Array) -> None:
        wrong = found != wanted
        if dtypes.is_float(x.dtype):
            ours, theirs = found.astype(np.float64), wanted.astype(np.float64)
            with np.errstate(invalid="ignore"):
                close = np.abs(ours - theirs) <= TOLERANCE * np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            wrong &= ~close & (np.isfinite(theirs) | (role == "reset"))
        if wrong.any():
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            strides = ", ".join(f"{each.name} {tuple(layout.strides)}" for each, layout in self._layouts.items())
            raise ScheduleError(
                f"the intrinsic {self._intrinsic.name} does not compute what it declares: on a made-up tile, its "
                f"{role} leaves {found[at]} in {x.name}[{', '.join(map(str, at))}], where {wanted[at]} is right.\n"
                f"  The strides were {strides}. If the code needs others, declare them with strides=."
            )

    def _window(self, x: Tensor) -> Buffer:
        return Buffer(x.name, x.dtype, x.dims, strides=list(map(as_index, self._layouts[x].strides)))

    def _made_up(self, x: Tensor, rng: np.random.Generator) -> Array:
        """Memory for a tile and the gaps in it, with small whole numbers, on which most arithmetic is exact."""
        dtype, size = dtypes.to_numpy(x.dtype), self._layouts[x].size
        numbers = rng.integers(0, 2, size) if x.dtype == "bool" else rng.integers(1, 8, size)
        if not x.dtype.startswith(("uint", "bool")):
            numbers *= rng.choice((-1, 1), size)
        array: Array = allocate(size * dtype.itemsize).view(dtype)
        array[...] = numbers
        return array

    def _tile(self, x: Tensor, memory: Array) -> Array:
        (strides, start, _), size = self._layouts[x], memory.itemsize
        return np.ndarray(x.shape, memory.dtype, memory.view(np.uint8), start * size, [n * size for n in strides])


class _Layout(NamedTuple):
    strides: list[int]
    start: int
    size: int


def _layout(x: Tensor, wanted: Sequence[int | None]) -> _Layout:
    """A stride that is not declared gets a gap, which the code must not assume away."""
    strides: list[Any] = list(wanted)
    reaches = [stride * (size - 1) for stride, size in zip(wanted, x.shape) if stride]
    span = 1 + sum(map(abs, reaches))
    for axis in reversed(range(x.ndim)):
        if strides[axis] is None:
            strides[axis] = (span // ALIGNMENT + 1) * ALIGNMENT
            span += strides[axis] * (x.shape[axis] - 1)
    return _Layout(strides, -sum(reach for reach in reaches if reach < 0), span + ALIGNMENT)
