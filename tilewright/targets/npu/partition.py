"""Which kernels the NPU takes, and why each of the others stays on the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewright import dtypes
from tilewright.errors import ScheduleError, UnsupportedError
from tilewright.relay_like.graph import Graph, Node
from tilewright.relay_like.ops.quantized import BYTES
from tilewright.relay_like.planning.kernels import KernelCall, KernelGraph, Task
from tilewright.runtime.npu.hardware import Npu
from tilewright.schedule import Schedule, lower
from tilewright.schedule.constants import kernel_inputs
from tilewright.targets.lowered import new_schedule, sample_schedule
from tilewright.targets.npu import codegen, rules
from tilewright.targets.npu.byte_products import ZERO_POINTS
from tilewright.targets.npu.notes import Notes
from tilewright.te.index import as_index

_CONVOLUTIONS = ("conv", "integer_conv", "byte_conv", "merged_byte_conv")
_MATMULS = ("matmul", "integer_matmul", "byte_matmul")


def multiply_adds(node: Node) -> int:
    """The model's own, in its convolutions and matrix products."""

    def of(each: Node) -> int:
        if each.op in _CONVOLUTIONS and each.inputs[1].name == ZERO_POINTS:
            return 0
        if each.op in (*_CONVOLUTIONS, "conv_transpose"):
            sizes = (each.outputs[0] if each.op in _CONVOLUTIONS else each.inputs[0]).shape + each.inputs[1].shape[1:]
        else:
            sizes = each.outputs[0].shape + each.inputs[0].shape[-1:] if each.op in _MATMULS else (0,)
        return math.prod(as_index(size).const for size in sizes)

    return sum(map(of, node.members()))


def check_quantized(graph: Graph) -> None:
    products = [each for node in graph.nodes for each in node.members() if multiply_adds(each)]
    if products and all(dtypes.is_float(node.inputs[0].dtype) for node in products):
        raise UnsupportedError(
            f"the NPU multiplies int8 and uint8, and none of the model's {len(products)} products is quantised.\n"
            "  Quantise it first: tilewright quantize MODEL --calibration data.npz -o int8.onnx\n"
            "  In Python: tw.quantize(model, calibration).model"
        )


@dataclass(frozen=True)
class Placement:
    reason: str  # Why the kernel stays on the CPU. It is empty if the NPU takes it.
    scratchpad: int  # What it wants there for its tiles. A kernel on the CPU leaves nothing for tensors to stay in.
    single_buffers: bool = False  # It fits only with one buffer for each tile, which is still far faster than the CPU.


class Partition:
    def __init__(self, npu: Npu, pipelined: bool) -> None:
        self._npu, self._whole = npu, Notes(npu.scratchpad_bytes, pipelined)
        self._placements: dict[str, Placement] = {}
        self._refusals: dict[str, str] = {}

    def place(self, call: KernelCall, kernels: KernelGraph) -> Placement:
        """As far as the rules can tell."""
        sources = [kernels.locate(x)[0] for x in call.inputs]
        if not all(x.type.is_static for x in sources):
            return Placement("it reads a result of a loop whose size values decide", self._npu.scratchpad_bytes)
        given = any(dtypes.is_float(x.dtype) and x in kernels.inputs for x in sources)
        if given and call.outputs[0].dtype in BYTES:
            reason = "it quantises an input of the model, which leaves a quarter of the bytes to transfer"
            return Placement(reason, self._npu.scratchpad_bytes)
        if call.task.key not in self._placements:
            self._placements[call.task.key] = self._place(replace(call.task, notes=self._whole.items()))
        return self._placements[call.task.key]

    def refusal(self, task: Task) -> str:
        """Why the task cannot be compiled within its notes, or nothing if it can."""
        if task.key not in self._refusals:
            self._refusals[task.key] = _failure(lambda: self._generate(task))
        return self._refusals[task.key]

    def demoted(self, placement: Placement, reason: str) -> Placement:
        """A kernel that failed gets the whole scratchpad, then loses its double buffers, and then goes to the CPU."""
        whole = self._npu.scratchpad_bytes
        if placement.scratchpad < whole:
            return Placement("", whole)
        return Placement(
            reason if placement.single_buffers or not self._whole.pipelined else "", whole, single_buffers=True
        )

    def _place(self, task: Task) -> Placement:
        whole = self._npu.scratchpad_bytes
        if reason := _failure(lambda: self._schedule(task)):
            if self._whole.pipelined:
                reason = _failure(lambda: self._schedule(replace(task, notes=Notes(whole, pipelined=False).items())))
            return Placement(reason, whole, single_buffers=True)
        wanted = rules.scratchpad_wanted(new_schedule(task), self._npu)
        wanted = min(-(-wanted // share_bytes(self._npu)) * share_bytes(self._npu), whole)
        squeezed = replace(task, notes=replace(self._whole, scratchpad=wanted).items())
        return Placement("", whole if _failure(lambda: self._schedule(squeezed)) else wanted)

    def _schedule(self, task: Task) -> Schedule:
        return sample_schedule(task, lambda s: rules.apply_rules(s, self._npu))

    def _generate(self, task: Task) -> None:
        schedule = self._schedule(task)
        inputs, room = kernel_inputs(schedule), Notes.of(schedule, self._npu).scratchpad
        codegen.generate(lower(schedule, [*inputs, *task.outputs], given=inputs), self._npu, room)


def _failure(attempt: Callable[[], object]) -> str:
    try:
        attempt()
    except ScheduleError as error:
        return str(error).splitlines()[0].rstrip(".")
    return ""


def share_bytes(npu: Npu) -> int:
    """A kernel's part of the scratchpad is counted in these, so that similar layers stay one task."""
    return max(npu.scratchpad_bytes // 16, 1)
