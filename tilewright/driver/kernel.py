"""`tw.build`: one scheduled kernel as a Python callable."""

from __future__ import annotations

import math
import operator
import statistics
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.driver.intrinsic_trial import IntrinsicTrial
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, InputError, OptionError, ScheduleError
from tilewright.relay_like.planning.provenance import expression_checks
from tilewright.runtime.arrays import to_array, to_native
from tilewright.runtime.device import EMULATED, AnyArray, DeviceArray
from tilewright.runtime.failures import Stray, explain
from tilewright.runtime.host import repeat_for
from tilewright.runtime.program import CPU
from tilewright.runtime.vm.lone import LoneFrame, LoneKernel
from tilewright.schedule import Schedule, lower
from tilewright.targets import Target, parse_target
from tilewright.targets.programs.code_cache import support_code
from tilewright.te.expr import Expr
from tilewright.te.index import ZERO, Var, as_index
from tilewright.te.intrinsic import INTRINSICS, TensorIntrin
from tilewright.te.loops import Function
from tilewright.te.sizes import evaluate_size, solve_sizes
from tilewright.te.tensor import PlaceholderOp, Tensor

MAX_IDLE_FRAMES = 8


def build(
    schedule: Schedule,
    args: Sequence[Tensor | Expr],
    target: str = "cpu",
    name: str = "main",
    *,
    threads: int | None = None,
) -> Kernel:
    """Compile a schedule. The result is called with an array for each of `args`, and writes the computed ones."""
    machine = parse_target(target, threads)
    kind = SimulatedKernel if machine.simulation else Kernel
    kernel = kind(lower(schedule, args, name), schedule, args, machine)
    try_intrinsics(schedule, machine)
    return kernel


def try_intrinsics(schedule: Schedule, target: Target) -> None:
    """Refuse a user's intrinsic that does not compute what it declares."""
    used = dict.fromkeys(stage.tensorized[1] for stage in schedule.stages if stage.tensorized)
    for intrinsic in (each for each in used if each.name in INTRINSICS.declared_by_users()):
        _try_intrinsic(
            intrinsic,
            target if target.device == CPU and target.takes_sizes and not target.machine.objection() else None,
        )


@lru_cache(maxsize=256)
def _try_intrinsic(intrinsic: TensorIntrin, target: Target | None) -> None:
    """Without a `target` that this machine runs, plain loops are still tried on its CPU."""
    trial = IntrinsicTrial(intrinsic)
    if target or not trial.has_llvm_ir:
        trial.check(Kernel(trial.function, trial.schedule, trial.tensors, target or parse_target("cpu", 1)))


class Kernel:
    """A compiled schedule. `loops`, `llvm_ir` and `assembly` show it at each level."""

    def __init__(self, function: Function, schedule: Schedule, args: Sequence[Tensor | Expr], target: Target) -> None:
        self._function = function
        self.name, self.args, self._target = function.name, list(args), target
        self._tensors = [arg for arg in args if isinstance(arg, Tensor)]
        self._written = [buffer in function.outputs for buffer in function.params]
        # Each argument's sizes, in which the symbols are found, and every size that must not turn out negative.
        self._dims = [arg.dims if isinstance(arg, Tensor) else (arg.node.as_index(),) for arg in args]
        self._extents = {
            (stage.name, axis.extent) for stage in schedule.stages for axis in stage.roots if axis.extent.lo < 0
        }
        found = solve_sizes([(dim, ZERO) for dims in self._dims for dim in dims])
        if unknown := [size.name for size in function.sizes if size not in found]:
            raise ScheduleError(
                f"the size {unknown[0]} cannot be read off the arguments' shapes; add it to the arguments"
            )
        self._source = target.generate(function)
        self._code = target.compile(self._source)
        # A deque's append and pop are atomic, so calls from several threads never share a frame.
        self._idle: deque[tuple[list[tuple[int, ...]], LoneFrame]] = deque(maxlen=MAX_IDLE_FRAMES)

    def __repr__(self) -> str:
        return f"the kernel {self.name}({', '.join(map(repr, self.args))})"

    @property
    def loops(self) -> str:
        return str(self._function)

    @property
    def llvm_ir(self) -> str:
        return "\n\n".join([self._source.text, *self._source.libraries])

    @cached_property
    def assembly(self) -> str:
        return self._target.assembly(self._source)

    def __call__(self, *arguments: Any) -> None:
        arrays, shapes = self._check(arguments)
        native = _native(arrays)
        self._execute(shapes, native)
        for array, copy, written in zip(arrays, native, self._written):
            if written and copy is not array:
                array[...] = copy

    def time(self, *arguments: Any, seconds: float = 0.2) -> float:
        """The median seconds of one call with these arguments, over calls that take about `seconds` in all.

        A GPU's are by its own clock, without any copies.
        """
        if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
            raise OptionError(f"seconds must be a positive number, not {seconds!r}")
        self(*arguments)
        if self._loaded.clock == EMULATED:
            warnings.warn(f"{self.name} is timed on the emulator, which says nothing of a GPU's speed", stacklevel=2)
        arrays, shapes = self._check(arguments)
        native = _native(arrays)
        with self._loaded.turn:
            frame = self._frame(shapes, native)
            return statistics.median(repeat_for(seconds, lambda: frame.time() or 0))

    @cached_property
    def _loaded(self) -> LoneKernel:
        target, counts = self._target, (len(self._tensors), len(self._function.sizes))
        target.machine.check_host()
        threads = target.threads if self._source.is_parallel else 1
        return LoneKernel(self._source.symbol, self._code, *counts, target.device, support_code(target), threads)

    def _execute(self, shapes: list[tuple[int, ...]], arrays: Sequence[Any]) -> None:
        with self._loaded.turn:
            frame = self._frame(shapes, arrays)
            if stop := frame.run():
                raise self._out_of_range(stop.stray)
            self._idle.append((shapes, frame))

    def _out_of_range(self, stray: Stray) -> ExecutionError:
        checks = expression_checks([tensor for tensor, written in zip(self._tensors, self._written) if written])
        return ExecutionError(f"{self.name}: {explain(checks, self.name, stray, {})}. The outputs are incomplete")

    def _to_array(self, value: Any, tensor: Tensor, written: bool) -> Any:
        return self._loaded.argument(value, f"argument {tensor.name}", tensor.dtype, written=written)

    def _check(self, arguments: Sequence[Any]) -> tuple[list[Any], list[tuple[int, ...]]]:
        if len(arguments) != len(self.args):
            wanted = ", ".join(map(repr, self.args))
            raise InputError(f"{self.name} takes {len(self.args)} arguments ({wanted}), but got {len(arguments)}")
        arrays: list[Any] = []
        shapes = []
        for arg, value in zip(self.args, arguments):
            if isinstance(arg, Tensor):
                if isinstance(value, np.generic) and not isinstance(arg.op, PlaceholderOp):
                    raise InputError(f"argument {arg.name} is an output, so it is an array of shape (), not a number")
                if not arg.dims and type(value) in (bool, int, float) and isinstance(arg.op, PlaceholderOp):
                    value = _scalar(value, arg)
                arrays.append(self._to_array(value, arg, self._written[len(arrays)]))
                shapes.append(arrays[-1].shape)
            elif isinstance(value, int | np.integer) and 0 <= value < 1 << 48:
                shapes.append((operator.index(value),))
            else:
                raise InputError(f"argument {arg} is a size, so it is a whole number from 0, not {value!r}")
        for position, (tensor, array) in enumerate(zip(self._tensors, arrays)):
            if self._written[position]:
                if isinstance(array, np.ndarray) and (not array.flags.writeable or _overlaps_itself(array)):
                    raise InputError(
                        f"argument {tensor.name} is an output, but its array is read-only or overlaps itself"
                    )
                for other, (second, against) in enumerate(zip(self._tensors, arrays)):
                    if other != position and _overlap(array, against):
                        raise InputError(
                            f"the output {tensor.name} overlaps {second.name} in memory; give it an array of its own"
                        )
        return arrays, shapes

    def _frame(self, shapes: list[tuple[int, ...]], arrays: Sequence[AnyArray]) -> LoneFrame:
        try:
            previous, frame = self._idle.pop()
        except IndexError:
            previous = None
        if previous != shapes:
            frame = self._new_frame(self._sizes(shapes), [array.nbytes for array in arrays])
        frame.bind(arrays)
        return frame

    def _sizes(self, shapes: Sequence[tuple[int, ...]]) -> dict[Var, int]:
        equations = [(dim, as_index(n)) for dims, shape in zip(self._dims, shapes) for dim, n in zip(dims, shape)]
        sizes = {symbol: size.const for symbol, size in solve_sizes(equations).items()}
        for arg, dims, shape in zip(self.args, self._dims, shapes):
            if len(dims) != len(shape):
                raise InputError(f"argument {arg!r} has {len(dims)} dimensions, but its array has shape {shape}")
        for arg, dims, shape in zip(self.args, self._dims, shapes):
            symbols = {var: size for var, size in sizes.items() if any(var in dim.free for dim in dims)}
            if any(size < 0 for size in symbols.values()) or tuple(evaluate_size(dim, sizes) for dim in dims) != shape:
                known = ", ".join(f"{var.name} = {size}" for var, size in symbols.items())
                raise InputError(
                    f"argument {arg!r} cannot have shape {shape}{f', given that {known}' if known else ''}"
                )
        for stage, extent in self._extents:
            if extent.free <= sizes.keys() and evaluate_size(extent, sizes) < 0:
                raise InputError(
                    f"with these shapes, {stage} has a loop of {extent} = {evaluate_size(extent, sizes)} iterations"
                )
        return sizes

    def _new_frame(self, sizes: Mapping[Var, int], nbytes: Sequence[int]) -> LoneFrame:
        written = [position for position, is_written in enumerate(self._written) if is_written]
        memory = evaluate_size(self._source.scratch, sizes), evaluate_size(self._source.thread_scratch, sizes)
        return LoneFrame(self._loaded, nbytes, written, [sizes[size] for size in self._function.sizes], *memory)


class SimulatedKernel(Kernel):
    """A kernel that runs on a simulator. After a call, `cycles` says how many it took there."""

    cycles: int | None = None

    def time(self, *arguments: Any, seconds: float = 0.2) -> float:
        """The simulated seconds of one call."""
        self(*arguments)
        assert self._target.simulation and self.cycles is not None
        return self.cycles / self._target.simulation.hertz

    def _to_array(self, value: Any, tensor: Tensor, written: bool) -> Any:
        return to_array(value, f"argument {tensor.name}", tensor.dtype)

    def _execute(self, shapes: list[tuple[int, ...]], arrays: Sequence[Array]) -> None:
        assert self._target.simulation
        self._sizes(shapes)
        self.cycles = self._target.simulation.run(self._function, arrays)


def _native(arrays: Sequence[AnyArray]) -> list[AnyArray]:
    return [array if isinstance(array, DeviceArray) else to_native(array) for array in arrays]


def _scalar(value: bool | int | float, tensor: Tensor) -> Array:
    if not dtypes.is_float(tensor.dtype):
        lo, hi = dtypes.integer_range(tensor.dtype)
        if isinstance(value, float) or not lo <= value <= hi:
            raise InputError(f"argument {tensor.name} is a {tensor.dtype}, which cannot hold {value}")
    return np.array(value, dtypes.to_numpy(tensor.dtype))


def _overlaps_itself(array: Array) -> bool:
    """Whether some dimension steps by less than the dimensions with smaller steps cover."""
    if array.flags.c_contiguous:
        return False
    covered = array.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(array.strides, array.shape) if size > 1):
        if stride < covered:
            return True
        covered += stride * (size - 1)
    return False


def _overlap(a: AnyArray, b: AnyArray) -> bool:
    if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
        return max(a.address, b.address) < min(a.address + a.nbytes, b.address + b.nbytes)
    if isinstance(a, DeviceArray) or isinstance(b, DeviceArray):
        return False
    try:
        return bool(np.shares_memory(a, b, max_work=1000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
