"""What the CPU's rules know beside the stage: its vectors, and whether threads repay waking them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilewright import dtypes
from tilewright.targets.context import StageContext, volume
from tilewright.targets.cpu.hardware import Cpu
from tilewright.te import nodes
from tilewright.te.expr import Axis
from tilewright.te.nodes import Node

# Waking the other threads takes about as long as this many vector operations.
MIN_PARALLEL_WORK = 4096


@dataclass(frozen=True)
class Context(StageContext):
    cpu: Cpu
    threads: int

    @property
    def itemsize(self) -> int:
        """Of the values that the stage computes with. Narrow ones are widened to 32 bits in registers."""
        return max(dtypes.itemsize((self.op.reduction or self.op.outputs[0]).dtype), 4)

    @property
    def lanes(self) -> int:
        return self.cpu.vector_bytes // self.itemsize

    def share(self, axes: Sequence[Axis], work: float) -> Axis | None:
        """Fuse `axes` into the outermost loop, and run that on all threads if `work` vector operations repay it."""
        loop = self.fuse(axes)
        if loop is None or loop.extent == 1:
            return loop
        worthwhile = work >= MIN_PARALLEL_WORK
        if self.threads > 1 and work <= 16 * MIN_PARALLEL_WORK:
            worthwhile = self.choose("parallel", (False, True), worthwhile)
        # Code for one thread has the loop too, since it may be loaded with more.
        if worthwhile:
            self.stage.parallel(loop)
        return loop

    def cost(self) -> float:
        """Roughly the vector operations of the whole stage."""

        def operations(roots: Iterable[Node | None]) -> int:
            return sum(_COSTS.get(getattr(node, "op", ""), 1) for node in nodes.walk(filter(None, roots)))

        per_step = operations([self.op.reduction])
        per_result = operations(self.op.body) - per_step
        return volume(self.spatial) * (volume(self.reducing) * per_step + per_result) / self.lanes


_COSTS = {
    "exp": 16,
    "log": 24,
    "tanh": 20,
    "erf": 20,
    "div": 6,
    "sqrt": 8,
    "pow": 80,
    "sin": 30,
    "cos": 30,
    "truncmod": 24,
    "floormod": 30,
}
