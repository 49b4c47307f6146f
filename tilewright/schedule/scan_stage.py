"""The stage of a `te.scan`. Its loops are time and the lanes.

The cell runs inside the innermost loop of time, on the tile of lanes that the loops further in would cover.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilewright.errors import ScheduleError
from tilewright.schedule.relations import Split
from tilewright.schedule.stage import Stage, names
from tilewright.schedule.trace import primitive
from tilewright.te.expr import Axis
from tilewright.te.intrinsic import TensorIntrin
from tilewright.te.loops import LoopKind
from tilewright.te.recurrence import ScanOp

if TYPE_CHECKING:
    from tilewright.schedule.schedule import Schedule


class ScanStage(Stage):
    def __init__(self, schedule: Schedule, op: ScanOp) -> None:
        super().__init__(schedule, op)
        self.roots, self.axes, self.leaves = list(op.axis), list(op.axis), list(op.axis)

    @property
    def times(self) -> list[Axis]:
        """The loops that count the steps, in the order that they must keep."""
        found = [self.op.scan_axis]
        for relation in self.relations:
            if isinstance(relation, Split) and relation.parent in found:
                position = found.index(relation.parent)
                found[position : position + 1] = relation.outer, relation.inner
        return found

    @primitive
    def fuse(self, *args: Axis) -> Axis:
        for axis in args if len(args) > 1 else ():
            self._check_is_lane(axis, "be fused")
        return super().fuse(*args)

    @primitive
    def tile(self, x_parent: Axis, y_parent: Axis, x_factor: int, y_factor: int) -> tuple[Axis, Axis, Axis, Axis]:
        if x_parent in self.times:
            self._check_is_lane(y_parent, "be tiled with another such loop")
        return super().tile(x_parent, y_parent, x_factor, y_factor)

    @primitive
    def reorder(self, *args: Axis) -> None:
        before = self.leaves
        super().reorder(*args)
        if [axis for axis in self.leaves if axis in self.times] != self.times:
            self.leaves = before
            raise ScheduleError(f"each step follows from those before it, so {names(self.times)} keep that order")

    @primitive
    def vectorize(self, var: Axis) -> None:
        self._check_is_lane(var, "be vectorized")
        super().vectorize(var)

    @primitive
    def tensorize(self, var: Axis, tensor_intrin: TensorIntrin) -> None:
        raise ScheduleError(f"{self} is a scan. Tensorize a stage of its cell: {names(self._cell)}")

    def check_computed(self) -> None:
        raise ScheduleError(f"{self} is a scan, whose arithmetic is in the stages of its cell: {names(self._cell)}")

    def check_has_loops(self) -> None:
        """It has, unlike any other stage that is no te.compute."""

    @property
    def _cell(self) -> list[Stage]:
        return [stage for stage in self.schedule.stages if stage.scan is self and stage.leaves]

    def _share(self, var: Axis, kind: LoopKind) -> None:
        self._check_is_lane(var, "run in parallel")
        super()._share(var, kind)

    def _check_is_lane(self, axis: Axis, what: str) -> None:
        self._check_loop(axis)
        if axis in self.times:
            lanes = names(each for each in self.leaves if each not in self.times)
            raise ScheduleError(
                f"{axis} counts the steps of {self}, which follow one from another, so it cannot {what}.\n"
                f"  Its other loops: {lanes}."
            )
