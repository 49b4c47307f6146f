"""What the rules of every target need: the stage's reads in terms of its loops, and a way to decide."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

from tilewright.schedule import Schedule, Stage
from tilewright.schedule.constants import is_constant
from tilewright.schedule.lowering.nest import Nest
from tilewright.schedule.lowering.nests import outline_nests
from tilewright.schedule.lowering.ragged import data_ranges
from tilewright.schedule.sampling import nearest
from tilewright.te import loops, nodes
from tilewright.te.expr import Axis
from tilewright.te.index import Compound, Index, Var, as_index, product
from tilewright.te.nodes import Load, Storage
from tilewright.te.recurrence import ScanOp
from tilewright.te.tensor import ComputeOp, Tensor

P = TypeVar("P", bound=NamedTuple)


@dataclass(frozen=True)
class Access:
    """A read or a write, with its offset in terms of the stage's loops."""

    tensor: Tensor
    original: Load  # In terms of the computation's axes.
    indices: tuple[Index, ...]
    offset: Index

    def moves_with(self, axis: Axis) -> bool:
        return axis.var in self.offset.free

    def stride(self, axis: Axis) -> float:
        """In elements, and infinite where it is not a constant, or runs backwards."""
        stride = self.offset.stride(axis.var)
        return math.inf if stride is None or estimate(stride) < 0 else estimate(stride)


def estimate(size: Index) -> int:
    """A size, or a guess at it if it is symbolic."""
    return max(size.typical, 1) if size.terms and size.hi > 0 else size.typical


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(estimate(axis.extent) for axis in axes)


def is_dynamic(axes: Iterable[Axis]) -> bool:
    return any(axis.extent.terms for axis in axes)


def sure_factor(axes: Iterable[Axis]) -> int:
    """The largest number that divides their volume, whatever the symbolic sizes are."""
    size = product(axis.extent for axis in axes)
    return math.gcd(size.step, size.const)


def tile_counts(total: int) -> list[int]:
    """Sizes for blocks of `total` things: those that cut it into nearly equal parts, and some small ones."""
    parts = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
    return sorted({-(-total // count) for count in parts} | {size for size in (1, 2, 3, 4, 8, 16) if size <= total})


def stages_to_schedule(schedule: Schedule) -> Iterator[Stage]:
    """Those that have loops to run, also the ones that the rules add meanwhile.

    Readers come first, because a rule may place the stages that feed it in its own loops.
    """
    done = set()
    while pending := [s for s in schedule.stages if isinstance(s.op, ComputeOp | ScanOp) and s not in done]:
        done.add(stage := pending[-1])
        if not (stage.inlined or is_constant(stage) or any(axis.extent == 0 for axis in stage.leaves)):
            yield stage


@dataclass(frozen=True)
class StageContext:
    schedule: Schedule
    stage: Stage

    def of(self, stage: Stage | Tensor) -> Self:
        return replace(self, stage=self.schedule[stage])

    @property
    def op(self) -> ComputeOp:
        op: ComputeOp = self.stage.op
        return op

    @property
    def spatial(self) -> list[Axis]:
        return [axis for axis in self.stage.leaves if not axis.is_reduction and axis.extent != 1]

    @property
    def reducing(self) -> list[Axis]:
        return [axis for axis in self.stage.leaves if axis.is_reduction and axis.extent != 1]

    @property
    def is_added(self) -> bool:
        """Whether a rule made this stage, as that of partial results."""
        return self.stage not in self.schedule.written

    @property
    def has_data_range(self) -> bool:
        """Whether the range of its reduction is read from memory."""
        return bool(data_ranges(self.op))

    @property
    def ragged_rows(self) -> list[Axis]:
        """The loops on which that range depends."""
        at = self.stage.in_loops()[0]
        return [axis for axis in self.spatial if any(axis.var in x.substitute(at).free for x in data_ranges(self.op))]

    def accesses(self, reads: Iterable[Load]) -> list[Access]:
        reads = list(reads)
        return [
            Access(read.source, read, moved.indices, loops.offset(moved))
            for read, moved in zip(reads, self.stage.moved_to_loops(reads))
            if isinstance(moved, Load) and isinstance(read.source, Tensor)
        ]

    def output(self) -> Access:
        return self.accesses([nodes.load(self.op.outputs[0], [as_index(axis.var) for axis in self.op.axis])])[0]

    def operands(self) -> list[Access]:
        """The reads that move as the reduction advances, or all reads if there is none."""
        if self.op.reduction is None:
            return self.accesses(self.op.reads)
        reads = self.accesses(nodes.loads(self.op.reduction.sources))
        return [read for read in reads if any(map(read.moves_with, self.reducing))]

    def reads_once(self, source: Storage) -> bool:
        return sum(read.source is source for read in self.op.reads) == 1

    def nest(self) -> Nest:
        """The part of the stage that is computed where it is attached, and the loops that this leaves."""
        return next(nest for nest in outline_nests(self.schedule) if nest.stage is self.stage)

    def extent_of(self, axis: Axis) -> int:
        """Of a loop, in that part."""
        if not self.stage.attachment:
            return volume([axis])
        return estimate(next(loop.extent for loop in self.nest().loops if loop.axis is axis))

    def choose(self, name: str, options: Sequence[Any], default: Any) -> Any:
        """Sample a decision. The default is the option nearest to the one that is asked for."""
        # Counted back from the result, a stage has the same label in similar tasks, whatever their inputs.
        written = [stage for stage in reversed(self.schedule.written) if isinstance(stage.op, ComputeOp | ScanOp)]
        added = self.schedule.created.index(self.stage) - len(self.schedule.written)
        label = f"{written.index(self.stage) if added < 0 else f'+{added}'}.{name}"
        return self.schedule.sample_choice(options, nearest(tuple(options), default), label)

    def choose_among(self, estimates: Mapping[P, float], promising: float) -> P:
        """One of some named tuples, a field at a time, from those whose estimate is within this factor of the least.

        Each decision is among the plans that agree with those before it, so every outcome is one of them.
        """
        limit = promising * min(estimates.values())
        left = sorted((plan for plan in estimates if estimates[plan] <= limit), key=estimates.__getitem__)
        for position, name in enumerate(left[0]._fields):
            if len(options := sorted({plan[position] for plan in left})) > 1:
                chosen = self.choose(name, options, left[0][position])
                left = [plan for plan in left if plan[position] == chosen]
        return left[0]

    def split_at_divisions(self) -> None:
        """Split each loop where a read divides it, as blocked layouts and groups do, so that offsets are linear."""
        for _ in range(len(self.stage.leaves) + 2):
            loops_by_var = {axis.var: axis for axis in self.stage.leaves}
            atoms = [atom for read in self.accesses(self.op.reads) for atom in read.offset.atoms()]
            for atom in atoms:
                if isinstance(atom, Compound) and atom.op in ("//", "%") and isinstance(var := atom.left.atom, Var):
                    axis, divisor = loops_by_var.get(var), atom.right.value
                    if axis is not None and divisor and axis.extent % divisor == 0:
                        self.stage.split(axis, divisor)
                        break
            else:
                return

    def order(self, *axes: Axis) -> None:
        """Put the loops in this order, inside those that are not named."""
        wanted = [*(axis for axis in self.stage.leaves if axis not in axes), *axes]
        if self.stage.order_matters:  # The reduction's loops take those places in the order that they have.
            written = (axis for axis in self.stage.leaves if axis.is_reduction)
            wanted = [next(written) if axis.is_reduction else axis for axis in wanted]
        self.stage.reorder(*wanted)

    def fuse(self, axes: Sequence[Axis]) -> Axis | None:
        """Make one loop of `axes`, and move it to the front."""
        if not axes:
            return None
        if self.stage.leaves[: len(axes)] != list(axes):
            self.stage.reorder(*axes, *[axis for axis in self.stage.leaves if axis not in axes])
        return self.stage.fuse(*axes) if len(axes) > 1 else axes[0]
