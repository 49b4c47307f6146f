"""Building, checking and timing kernels. This runs in a worker process, where a crash harms nothing."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tilewright import dtypes
from tilewright.autotune import wire
from tilewright.autotune.devices import Outcome, Request, Workload
from tilewright.autotune.samples import (
    Arguments,
    Levels,
    aligned_like,
    first_levels,
    made_up_indices,
    made_up_inputs,
)
from tilewright.autotune.saturation import Run, unsaturated_levels
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError
from tilewright.relay_like.ops.quantized import BYTES
from tilewright.relay_like.planning.kernels import Task
from tilewright.relay_like.planning.precision import allowed_precision
from tilewright.runtime import abi
from tilewright.runtime.devices import open_device
from tilewright.runtime.memory import address, allocate
from tilewright.runtime.vm.lone import LoneFrame, LoneKernel
from tilewright.runtime.vm.native import load_support
from tilewright.runtime.vm.support import support_for
from tilewright.schedule.constants import is_constant, kernel_inputs
from tilewright.targets.lowered import lower_task, new_schedule
from tilewright.targets.programs.code_cache import compile_kernel, support_code
from tilewright.te.intrinsic import INTRINSICS
from tilewright.te.nodes import Reduce, walk
from tilewright.te.tensor import ComputeOp, Tensor, operations

HOPELESS = 2.0  # Times the baseline's time. A candidate beyond it is cut short.
# While its ratio to the baseline is under the first number, a candidate gets this many seconds and pairs of runs.
SCREENING = ((HOPELESS, 0.002, 2), (1.15, 0.003, 3), (1.02, 0.008, 5))
THOROUGH = ((HOPELESS, 0.01, 3), (1.0, 0.04, 8), (0.995, 0.1, 16))
TOGETHER_SECONDS = 0.05  # For the kernels of two ways to plan a region.
MAX_PAIRS = 400
MAX_SECONDS = 0.5  # A kernel so slow that this passes needs no more pairs.
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-4, "float64": 1e-9}  # Of the largest magnitude.
# A kernel that is allowed a narrow arithmetic is compared with one that may not use it.
ROUNDS_LIKE = {"int16": ["float16"], "bfloat16": ["bfloat16"], "int8": ["bfloat16"]}
TIPPED = 1e-4  # The share of bytes that may round the other way because a sum of floats was added in another order.

_OUT_OF_RANGE = "an index is out of range on the tuner's made-up inputs"


@dataclass(frozen=True)
class Built:
    """A compiled candidate."""

    symbol: str
    code: bytes
    # For each input: its position among the task's (None if it is packed), its bytes, and whether it is float weights.
    inputs: tuple[tuple[int | None, int, bool], ...]
    scratch: int
    thread_scratch: int
    sizes: tuple[int, ...] = ()  # What its symbolic integers are timed at.


def build(workload: Workload, trace: str) -> Built:
    task, target = _task(workload), workload.target
    schedule = new_schedule(task).replay(trace)
    kernel = lower_task(task, schedule, target)
    inputs = tuple(
        (
            task.inputs.index(t) if t in task.inputs else None,
            t.nbytes,
            is_constant(schedule[t]) and dtypes.is_float(t.dtype),
        )
        for t in kernel.inputs
    )
    compiled = compile_kernel(kernel)  # Into the cache, where the job's builds of the whole model find it.
    scratch, thread_scratch = (size.typical for size in compiled.memory(task.symbols))
    sizes = tuple(n.typical for n in kernel.function.sizes)
    return Built(compiled.symbol, compiled.code, inputs, scratch, thread_scratch, sizes)


def prepare(workload: Workload) -> Outcome:
    """Make what all of a task's candidates need, so that none of them is charged with the time that takes."""
    _bench(workload).cold_weights(0)
    load_support(support_for(support_code(workload.target)))
    open_device(workload.target.device)
    return Outcome("ok")


def measure(request: Request, candidate: Built, other: Built | None, default: Built | None) -> Outcome:
    """`other` is the baseline, and `default` is given if the output is to be checked."""
    bench = _bench(request.workload)
    runner = _Runner(bench, candidate)
    if default is not None and candidate != default and (error := bench.compare(runner, request.trace, default)):
        return Outcome("wrong", error=error)
    first = runner.time()
    if other is None:
        return Outcome("ok", _alone(runner))
    baseline = bench.baseline(other)
    baseline.time()
    ratios: list[float] = []
    start = time.perf_counter()
    budgets = THOROUGH if request.thorough else SCREENING
    while True:
        # Which of the two goes first alternates, since the second finds the caches as the first left them.
        times = {each: each.time() for each in ((runner, baseline) if len(ratios) % 2 else (baseline, runner))}
        ratios.append(times[runner] / times[baseline])
        ratio, spent = statistics.median(ratios), time.perf_counter() - start
        if min(*ratios, first / times[baseline]) > HOPELESS and spent > budgets[0][1]:
            return Outcome("cut", ratio * request.baseline_seconds)
        _, seconds, pairs = next((each for each in reversed(budgets) if ratio < each[0]), budgets[0])
        if (spent >= seconds and len(ratios) >= pairs) or len(ratios) >= MAX_PAIRS or spent > MAX_SECONDS:
            return Outcome("ok", ratio * request.baseline_seconds)


def check(workload: Workload, trace: str, candidate: Built, default: Built) -> str:
    """How the candidate's output differs from the default's, if it does. Nothing is timed."""
    bench = _bench(workload)
    return bench.compare(_Runner(bench, candidate), trace, default)


def _alone(runner: _Runner) -> float:
    times, start = [runner.time()], time.perf_counter()
    while (spent := time.perf_counter() - start) < 0.01 or (len(times) < 5 and spent < MAX_SECONDS):
        times.append(runner.time())
    return statistics.median(times)


def time_kernels(kernels: Sequence[tuple[Workload, Built]]) -> list[float]:
    runners = [_Runner(_bench(workload), built) for workload, built in kernels]
    rounds, start = [[runner.time() for runner in runners]], time.perf_counter()
    while len(rounds) < 4 or (time.perf_counter() - start < TOGETHER_SECONDS and len(rounds) < MAX_PAIRS):
        rounds.append([runner.time() for runner in runners])
    # Within a round the machine has one speed, so each kernel's share of a round is steadier than its time.
    totals = np.sum(rounds[1:], axis=1, keepdims=True)
    return list(np.median(np.array(rounds[1:]) / totals, axis=0) * np.median(totals))


_unpickle = lru_cache(maxsize=256)(wire.load_expressions)


def _task(workload: Workload) -> Task:
    # On a cluster, another job may have given the same names to other intrinsics since the last call.
    if workload.intrinsics:
        INTRINSICS.update(_unpickle(workload.intrinsics))
    task: Task = _unpickle(workload.pickled)
    return task


class _StandIns:
    """Memory that stands in for weights while kernels are timed. Outgrown blocks stay, as a run may point into them."""

    def __init__(self) -> None:
        self._blocks: list[Array] = []
        self.cursor = 0

    def at_least(self, nbytes: int) -> Array:
        if not self._blocks or self._blocks[-1].nbytes < nbytes:
            self._blocks.append(allocate(abi.aligned(nbytes + nbytes // 4 + 1)))
            # These bits are ordinary numbers in every type of float. A GPU that multiplied equal ones would draw less
            # power, and so run at a higher clock than it will in use.
            pattern = np.random.default_rng(0).integers(0x3800, 0x3C00, abi.ALIGNMENT // 2, np.uint16)
            self._blocks[-1].view(np.uint16).reshape(-1, pattern.size)[:] = pattern
        return self._blocks[-1]


_STAND_INS = _StandIns()


@lru_cache(maxsize=4)
def _bench(workload: Workload) -> _Bench:
    bench = _Bench(workload)
    for position, data in workload.inputs:
        bench.inputs[position].reshape(-1).view(np.uint8)[:] = np.frombuffer(data, np.uint8)
    if not workload.inputs and (indices := made_up_indices(bench.task)):
        zeros, bench.inputs = bench.inputs, [indices.get(n, array) for n, array in enumerate(bench.inputs)]
        try:
            _Runner(bench, _default(workload)).time()
        except ExecutionError:
            bench.inputs = zeros
    return bench


@lru_cache(maxsize=64)
def _default(workload: Workload) -> Built:
    return build(workload, workload.default_trace)


@lru_cache(maxsize=256)
def _levels(workload: Workload, default: Built) -> Levels:
    """They outlast the bench, which is dropped when other tasks have their turns."""
    bench = _bench(workload)
    return unsaturated_levels(bench.task, bench.computing(_Runner(bench, default), workload.default_trace, poison=0x55))


def difference(
    tensors: Sequence[Tensor], results: Sequence[Array], expected: Sequence[Array], rounding: float = 0
) -> str:
    """How a candidate's outputs differ from those of the default schedule, if they do.

    `rounding` is the tolerance of the narrowest floats that the work passes through.
    """
    for tensor, found, wanted in zip(tensors, results, expected):
        if tensor.dtype in TOLERANCES:
            found, wanted = found.astype(np.float64), wanted.astype(np.float64)
            limit = max(TOLERANCES[tensor.dtype], rounding) * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            wrong = ~np.isclose(found, wanted, rtol=0, atol=limit, equal_nan=True)
        else:
            wrong = found != wanted
            if tensor.dtype in BYTES and _sums_floats(tensor) and wrong.sum() <= 1 + TIPPED * wrong.size:
                wrong = np.abs(found.astype(np.int16) - wanted) > 1
        if wrong.any():
            at = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
            return f"{tensor.name}{list(at)} is {found[at]}, where the default schedule gives {wanted[at]}"
    return ""


def _sums_floats(tensor: Tensor) -> bool:
    body = [node for op in operations([tensor.op]) if isinstance(op, ComputeOp) for node in op.body]
    return any(isinstance(x, Reduce) and x.combiner.name == "sum" and dtypes.is_float(x.dtype) for x in walk(body))


class _Bench:
    """The arrays on which one task's candidates run."""

    def __init__(self, workload: Workload) -> None:
        self.workload, self.task = workload, _task(workload)
        self.inputs = made_up_inputs(self.task, first_levels(self.task))
        self.outputs = [aligned_like(tensor) for tensor in self.task.outputs]
        self._baseline: tuple[str, _Runner] | None = None
        self._check: tuple[list[Array], Sequence[Array]] | None = None  # Inputs, and the default's results for them.

    def cold_weights(self, nbytes: int) -> int:
        """An address for weights that were last read as long ago as they would have been in the real model."""
        period = min(self.workload.weight_bytes, self.workload.target.cache_bytes)
        start = _STAND_INS.cursor if _STAND_INS.cursor + nbytes <= period else 0
        _STAND_INS.cursor = start + abi.aligned(nbytes)
        return address(_STAND_INS.at_least(max(period, nbytes))) + start

    def baseline(self, built: Built) -> _Runner:
        if self._baseline is None or self._baseline[0] != built.symbol:
            self._baseline = built.symbol, _Runner(self, built)
        return self._baseline[1]

    def compare(self, runner: _Runner, trace: str, default: Built) -> str:
        """How the candidate's output differs from that of the default schedule, if it does."""
        if self._check is None:
            levels = _levels(self.workload, default)
            inputs = self.inputs if levels == first_levels(self.task) else made_up_inputs(self.task, levels)
            self._check = (
                inputs,
                self.computing(_Runner(self, default), self.workload.default_trace, poison=0x55)(inputs),
            )
        inputs, expected = self._check
        found = self.computing(runner, trace, poison=0xAA)(inputs)
        narrow = [each for x in (runner.built, default) for each in self.workload.target.rounds_to(self.task, x.code)]
        narrow += ROUNDS_LIKE.get(allowed_precision(dict(self.task.notes)), ())
        return difference(self.task.outputs, found, expected, max(map(TOLERANCES.__getitem__, narrow), default=0))

    def computing(self, runner: _Runner, trace: str, poison: int) -> Run:
        arguments = Arguments(self.task, kernel_inputs(new_schedule(self.task).replay(trace)))

        def run(inputs: Sequence[Array]) -> list[Array]:
            arrays = arguments(inputs)
            for output in self.outputs:
                output.reshape(-1).view(np.uint8)[:] = poison
            runner.compute(arrays)
            return [output.copy() for output in self.outputs]

        return run


class _Runner:
    def __init__(self, bench: _Bench, built: Built) -> None:
        self._bench, self.built, target = bench, built, bench.workload.target
        nbytes = [*(size for _, size, _ in built.inputs), *(output.nbytes for output in bench.outputs)]
        counts = len(nbytes), len(built.sizes)
        kernel = LoneKernel(built.symbol, built.code, *counts, target.device, support_code(target), target.threads)
        written = range(len(built.inputs), len(nbytes))
        self._frame = LoneFrame(kernel, nbytes, written, built.sizes, built.scratch, built.thread_scratch)
        self._frame.bind(bench.outputs, len(built.inputs))
        # Packed integers are zeros here, since a kernel's time does not depend on them.
        self._warm = [
            None if cold else allocate(size) if at is None else bench.inputs[at] for at, size, cold in built.inputs
        ]

    def compute(self, inputs: Sequence[Array]) -> None:
        self._frame.bind(inputs)
        if self._frame.run():
            raise ExecutionError(_OUT_OF_RANGE)

    def time(self) -> float:
        cold = self._bench.cold_weights
        self._frame.bind([cold(size) if x is None else x for x, (_, size, _) in zip(self._warm, self.built.inputs)])
        if (seconds := self._frame.time()) is None:
            raise ExecutionError(_OUT_OF_RANGE)
        return seconds
