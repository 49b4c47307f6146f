"""Bringing a kernel's stages on chip, with a transfer for each tensor that lies outside."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright import dtypes
from tilewright.errors import ScheduleError
from tilewright.runtime.npu.hardware import Npu
from tilewright.schedule import Schedule, Stage
from tilewright.schedule.constants import is_constant, kernel_inputs
from tilewright.schedule.lowering.nest import Nest
from tilewright.schedule.lowering.nests import infer_nests
from tilewright.targets.context import StageContext, volume
from tilewright.targets.npu.memory import aligned, temporary_bytes
from tilewright.targets.npu.notes import Notes
from tilewright.te import nodes
from tilewright.te.expr import Axis
from tilewright.te.nodes import Call, Load
from tilewright.te.tensor import ComputeOp, Tensor

SCRATCHPAD = "scratchpad"
HELD_SHARE = 64  # A constant is loaded once if it takes no more than this part of the scratchpad.


@dataclass(frozen=True)
class Context(StageContext):
    npu: Npu
    notes: Notes

    def place(self, stage: Stage, loop: Axis) -> None:
        """Compute a stage on chip, in a loop of this one."""
        stage.set_scope(SCRATCHPAD)
        stage.compute_at(self.stage, loop)
        if self.notes.pipelined and (is_transfer(stage) or self.schedule.readers(stage) == [self.stage]):
            stage.double_buffer()

    def is_held(self, tensor: Tensor) -> bool:
        return is_constant(self.schedule[tensor]) and tensor.nbytes * HELD_SHARE <= self.npu.scratchpad_bytes


def computed(schedule: Schedule) -> list[Stage]:
    """The stages that are computed as the kernel runs."""
    return [stage for stage in schedule.stages if isinstance(stage.op, ComputeOp) and not is_constant(stage)]


def is_transfer(stage: Stage) -> bool:
    """Whether it only moves elements, and perhaps pads them."""
    moves = ("select", "and", "or", "not")
    everything = list(nodes.walk(stage.op.body))
    chosen = not any(isinstance(node, Call) and node.op == "select" and node.args[0].reads for node in everything)
    plain = all(node.op in moves if isinstance(node, Call) else not node.children for node in everything)
    return chosen and plain and stage.op.body[0].dtype != "bool"


def is_number(schedule: Schedule, tensor: Tensor) -> bool:
    """A constant of one element is an immediate."""
    return all(dim == 1 for dim in tensor.dims) and is_constant(schedule[tensor])


def fetch_operands(c: Context, stages: Sequence[Stage], core: Axis, tile: Axis, apart: Sequence[Tensor] = ()) -> None:
    """Load what the stages read from outside: small constants once for each core, and the rest for each tile."""
    s = c.schedule
    outside = {t: None for stage in stages for t in stage.op.inputs if s[t] not in stages and t not in apart}
    for tensor in outside:
        # A stage that only moves elements is a transfer itself, though its padding must be a number.
        readers = [stage for stage in stages if tensor in stage.op.inputs]
        readers = [stage for stage in readers if not is_transfer(stage) or all(dim == 1 for dim in tensor.dims)]
        if readers and not is_number(s, tensor):
            c.place(s[s.cache_read(tensor, SCRATCHPAD, readers)], core if c.is_held(tensor) else tile)


def tile_shapes(axes: Sequence[Axis], elements: int) -> list[int]:
    """Extents for a tile of up to so many elements that takes inner axes whole first, in nearly equal parts."""
    shape: list[int] = []
    for axis in reversed(axes):
        whole = volume([axis])
        shape.insert(0, -(-whole // -(-whole // max(elements, 1))))
        elements //= whole
    return shape


def split_tiles(c: Context, axes: Sequence[Axis], shape: Sequence[int]) -> tuple[list[Axis], list[Axis]]:
    parts = [c.stage.split(axis, size) for axis, size in zip(axes, shape)]
    return [outer for outer, _ in parts], [inner for _, inner in parts]


def footprint(read: Load, extents: dict[Axis, int]) -> int:
    """The bytes of the box that `read` touches while each axis takes so many values, and the others stand still."""
    sizes = [
        min(1 + sum(abs(index.terms.get((axis.var,), 0)) * (n - 1) for axis, n in extents.items()), dim.const)
        if all(index.stride(axis.var) is not None for axis in extents)
        else dim.const
        for index, dim in zip(read.indices, read.source.dims)
    ]
    return aligned(math.prod(sizes) * dtypes.itemsize(read.dtype))


def kernel_nests(schedule: Schedule) -> list[Nest]:
    return infer_nests(schedule, kernel_inputs(schedule))


def tile_bytes(nest: Nest) -> int:
    if any(part.extent.value is None for part in nest.region):
        raise ScheduleError(f"the tiles of {nest.stage} vary in size")
    return aligned(math.prod(part.extent.const for part in nest.region) * dtypes.itemsize(nest.body[0].dtype))


def scratchpad_bytes(schedule: Schedule, npu: Npu) -> int:
    """No less than code generation will take."""
    total, partial = temporary_bytes(npu), 0
    for nest in kernel_nests(schedule):
        if nest.stage.scope == SCRATCHPAD:
            repeats = any(loop.extent != 1 for loop in nest.outer if loop.kind != "core")
            total += tile_bytes(nest) * (nest.stage.copies if repeats else 1)
            if (reduction := nest.stage.op.reduction) and not nest.stage.tensorized:
                # The sums before their epilogue, and the two buffers of a sum in blocks.
                buffers = (nest.stage.op.body != (reduction,)) + 2 * bool(nest.stage.block_terms)
                elements = math.prod(part.extent.const for part in nest.region)
                partial = max(partial, buffers * aligned(elements * dtypes.itemsize(reduction.dtype)))
    return total + partial
