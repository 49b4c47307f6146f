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
    made_up_calls,
    made_up_inputs,
    sample,
)
from tilewright.autotune.saturation import Run, unsaturated_levels
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, TargetError
from tilewright.relay_like.ops.quantized import BYTES
from tilewright.relay_like.planning.kernels import Task
from tilewright.runtime import abi
from tilewright.runtime.arrays import to_native
from tilewright.runtime.cuda.driver import open_gpu
from tilewright.runtime.cuda.launcher import Launcher
from tilewright.runtime.linking import Library
from tilewright.runtime.memory import address, allocate
from tilewright.runtime.model import link
from tilewright.runtime.program import Program, Step
from tilewright.runtime.vm.executable import Linked
from tilewright.runtime.vm.frames import Code, Frame
from tilewright.runtime.vm.native import Support, load_support
from tilewright.runtime.vm.translation import translate_calls
from tilewright.schedule.constants import is_constant, kernel_inputs
from tilewright.targets import Target
from tilewright.targets.lowered import lower_task, new_schedule
from tilewright.te.intrinsic import INTRINSICS
from tilewright.te.nodes import Reduce, walk
from tilewright.te.tensor import ComputeOp, Tensor, operations

HOPELESS = 2.0  # Times the baseline's time. A candidate beyond it is cut short.
# While its ratio to the baseline is under the first number, a candidate gets this many seconds and pairs of runs.
SCREENING = ((HOPELESS, 0.004, 3), (1.25, 0.012, 4), (1.04, 0.025, 6))
THOROUGH = ((HOPELESS, 0.01, 3), (1.0, 0.04, 8), (0.995, 0.1, 16))
MAX_PAIRS = 400
MAX_SECONDS = 0.5  # A kernel so slow that this passes needs no more pairs.
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-4, "float64": 1e-9}  # Of the largest magnitude.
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
    sizes: tuple[int, ...] = ()  # What its size symbols are timed at.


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
    source = kernel.source
    memory, sizes = (source.scratch.typical, source.thread_scratch.typical), [n.typical for n in kernel.function.sizes]
    return Built(source.symbol, target.compile(source), inputs, *memory, tuple(sizes))


def prepare(workload: Workload) -> Outcome:
    """Make what all of a task's candidates need, so that none of them is charged with the time that takes."""
    bench = _bench(workload)
    if workload.target.device == "cuda":
        open_gpu()
    else:
        _support(workload.target)
        bench.cold_weights(0)
    return Outcome("ok")


def measure(request: Request, candidate: Built, other: Built | None, default: Built | None) -> Outcome:
    """`other` is the baseline, and `default` is given if the output is to be checked."""
    bench = _bench(request.workload)
    runner = bench.runner(candidate)
    if default is not None and (error := bench.compare(runner, request.trace, default)):
        return Outcome("wrong", error=error)
    first = runner.time()
    if other is None:
        return Outcome("ok", _alone(runner))
    baseline = bench.baseline(other)
    baseline.time()
    ratios: list[float] = []
    start = time.perf_counter()
    stages = THOROUGH if request.thorough else SCREENING
    while True:
        # Which of the two goes first alternates, since the second finds the caches as the first left them.
        times = {each: each.time() for each in ((runner, baseline) if len(ratios) % 2 else (baseline, runner))}
        ratios.append(times[runner] / times[baseline])
        ratio, spent = statistics.median(ratios), time.perf_counter() - start
        if min(*ratios, first / times[baseline]) > HOPELESS and spent > stages[0][1]:
            return Outcome("cut", ratio * request.baseline_seconds)
        _, seconds, pairs = next((stage for stage in reversed(stages) if ratio < stage[0]), stages[0])
        if (spent >= seconds and len(ratios) >= pairs) or len(ratios) >= MAX_PAIRS or spent > MAX_SECONDS:
            return Outcome("ok", ratio * request.baseline_seconds)


def _alone(runner: _Runner | _GpuRunner) -> float:
    times, start = [runner.time()], time.perf_counter()
    while (spent := time.perf_counter() - start) < 0.02 or (len(times) < 7 and spent < MAX_SECONDS):
        times.append(runner.time())
    return statistics.median(times)


def time_models(programs: Sequence[Program], threads: int, seconds: float) -> list[Array]:
    rng, models = np.random.default_rng(0), [link(program, threads) for program in programs]
    calls = made_up_calls(programs[0], rng)

    def time_steps(model: Linked) -> Array:
        return np.asarray(sum(model.time_steps(inputs) for inputs in calls))

    rounds: list[list[Array]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < end:
        rounds.append([np.empty(0)] * len(models))
        for position in rng.permutation(len(models)):
            # The first run brings the model's weights as near as they will be in use. A long one gains nothing by that.
            first = time_steps(models[position])
            rounds[-1][position] = first if first.sum() > 0.03 and len(rounds) > 1 else time_steps(models[position])
    return [np.array(times) for times in zip(*rounds)]


_unpickle = lru_cache(maxsize=256)(wire.load_expressions)


def _task(workload: Workload) -> Task:
    # On a cluster, another job may have given the same names to other intrinsics since the last call.
    if workload.intrinsics:
        INTRINSICS.update(_unpickle(workload.intrinsics))
    task: Task = _unpickle(workload.pickled)
    return task


@lru_cache(maxsize=4)
def _support(target: Target) -> Support:
    return load_support(target.compile(target.support()))


class _StandIns:
    """Memory that stands in for weights while kernels are timed. Outgrown blocks stay, as a run may point into them."""

    def __init__(self) -> None:
        self._blocks: list[Array] = []

    def at_least(self, nbytes: int) -> Array:
        if not self._blocks or self._blocks[-1].nbytes < nbytes:
            self._blocks.append(allocate(abi.aligned(nbytes + nbytes // 4 + 1)))
            self._blocks[-1].view(np.float32)[:] = 0.01
        return self._blocks[-1]


_STAND_INS = _StandIns()


@lru_cache(maxsize=1)
def _bench(workload: Workload) -> _Bench:
    return _Bench(workload)


@lru_cache(maxsize=256)
def _levels(workload: Workload, default: Built) -> Levels:
    """They outlast the bench, which is dropped whenever another task has a turn."""
    bench = _bench(workload)
    return unsaturated_levels(bench.task, bench.computing(bench.runner(default), workload.default_trace, poison=0x55))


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
        self._baseline: tuple[str, _Runner | _GpuRunner] | None = None
        self._check: tuple[list[Array], Sequence[Array]] | None = None  # Inputs, and the default's results for them.
        self._cursor = 0

    def cold_weights(self, nbytes: int) -> int:
        """An address for weights that were last read as long ago as they would have been in the real model."""
        period = min(self.workload.weight_bytes, self.workload.target.cache_bytes)
        start = self._cursor if self._cursor + nbytes <= period else 0
        self._cursor = start + abi.aligned(nbytes)
        return address(_STAND_INS.at_least(max(period, nbytes))) + start

    def runner(self, built: Built) -> _Runner | _GpuRunner:
        return (_GpuRunner if self.workload.target.device == "cuda" else _Runner)(self, built)

    def baseline(self, built: Built) -> _Runner | _GpuRunner:
        if self._baseline is None or self._baseline[0] != built.symbol:
            self._baseline = built.symbol, self.runner(built)
        return self._baseline[1]

    def compare(self, runner: _Runner | _GpuRunner, trace: str, default: Built) -> str:
        """How the candidate's output differs from that of the default schedule, if it does."""
        if self._check is None:
            levels = _levels(self.workload, default)
            inputs = self.inputs if levels == first_levels(self.task) else made_up_inputs(self.task, levels)
            self._check = inputs, self.computing(self.runner(default), self.workload.default_trace, poison=0x55)(inputs)
        inputs, expected = self._check
        found = self.computing(runner, trace, poison=0xAA)(inputs)
        rounding = runner.rounding(default) if isinstance(runner, _GpuRunner) else 0
        return difference(self.task.outputs, found, expected, rounding)

    def computing(self, runner: _Runner | _GpuRunner, trace: str, poison: int) -> Run:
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
        self._bench, self._built, target = bench, built, bench.workload.target
        count = len(built.inputs) + len(bench.outputs)
        arguments = [(abi.FIRST_PORT + n, 0) for n in range(count)] + [(abi.NOTHING, size) for size in built.sizes]
        step = Step(built.symbol, tuple(arguments), built.symbol, ())
        bytecode = translate_calls([step], count, built.scratch, built.thread_scratch)
        self._frame = Frame.sized(
            Code(bytecode, _support(target), Library([built.code], [built.symbol]), target.threads)
        )
        self._outputs = [address(array) for array in bench.outputs]
        # Packed integers are zeros here. A kernel's time does not depend on its data.
        self._held = [
            None if cold else allocate(size) if at is None else bench.inputs[at] for at, size, cold in built.inputs
        ]
        self._warm = [0 if array is None else address(array) for array in self._held]
        self._clock = np.zeros(1, np.int64)
        self._frame.time_into(self._clock)

    def compute(self, inputs: Sequence[Array]) -> None:
        self._run([address(array) for array in inputs])

    def _run(self, inputs: list[int]) -> float:
        self._frame.bind([*inputs, *self._outputs])
        if self._frame.run() is not None:
            raise ExecutionError(_OUT_OF_RANGE)
        return int(self._clock[0]) * 1e-9

    def time(self) -> float:
        cold = self._bench.cold_weights
        return self._run([warm or cold(size) for warm, (_, size, _) in zip(self._warm, self._built.inputs)])


class _GpuRunner:
    def __init__(self, bench: _Bench, built: Built) -> None:
        self._bench, self._built = bench, built
        sizes = [*(size for _, size, _ in built.inputs), *(output.nbytes for output in bench.outputs)]
        self._launcher = Launcher.of_kernel(built.code, sizes, threads=1, scratch_bytes=built.scratch)
        if self._launcher.emulated:
            raise TargetError("the emulator's timings say nothing of a GPU, so it cannot be tuned on")
        self._ports: list[Array] | None = None

    def compute(self, inputs: Sequence[Array]) -> None:
        self._run([to_native(array) for array in inputs], download=True)

    def time(self) -> float:
        if self._ports is None:
            self._run([self._made_up(*each) for each in self._built.inputs], download=False)
        return self._launcher.time(self._ports or (), read=())

    def rounding(self, default: Built) -> float:
        """Tensor cores round their operands, and TF32 has the precision of float16."""
        narrow = [tensor.dtype for tensor in self._bench.task.inputs if tensor.dtype in ("float16", "bfloat16")]
        narrow += ["float16" for built in (self._built, default) if b".tf32" in built.code]
        return max((TOLERANCES[dtype] for dtype in narrow), default=0)

    def _made_up(self, position: int | None, nbytes: int, is_float: bool) -> Array:
        if position is not None:
            return self._bench.inputs[position]
        if not is_float:
            return np.zeros(nbytes, np.uint8)
        # A GPU that multiplies zeros draws less power, and so runs at a higher clock than it will in use.
        return sample(np.random.default_rng(0), (nbytes // 2,), "float16", 1)

    def _run(self, inputs: list[Array], *, download: bool) -> None:
        self._ports = [*inputs, *self._bench.outputs]
        # Outputs go to the device too, since they hold the poison that shows what a candidate leaves unwritten.
        outputs = range(len(inputs), len(self._ports)) if download else ()
        if self._launcher.run(self._ports, [*range(len(inputs)), *outputs], outputs) is not None:
            raise ExecutionError(_OUT_OF_RANGE)
