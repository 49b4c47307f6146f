"""What bounds inference finds out about a stage."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewright.schedule.lowering.regions import Region
from tilewright.schedule.relations import Guard
from tilewright.schedule.stage import Stage
from tilewright.te.expr import Axis
from tilewright.te.index import ZERO, Index, Var
from tilewright.te.loops import THREADS, LoopKind
from tilewright.te.nodes import Node
from tilewright.te.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Loop:
    axis: Axis
    var: Var
    extent: Index
    kind: LoopKind
    start: Index = ZERO  # With `stop`, the part of the extent that it runs over.
    stop: Index | None = None

    @property
    def reduces(self) -> bool:
        return self.axis.is_reduction and self.extent != 1 and self.kind not in THREADS

    @property
    def is_private(self) -> bool:
        """Whether its iterations belong to different threads of one block, real or virtual."""
        return self.kind in (*THREADS, "vthread")

    @property
    def bounds(self) -> tuple[Index, Index]:
        return self.start, self.extent if self.stop is None else self.stop


@dataclass(frozen=True, eq=False)
class Nest:
    """One stage with its region known. `element` and `body` are in terms of its loops and the `outer` ones."""

    stage: Stage
    outer: tuple[Loop, ...]
    region: Region
    loops: tuple[Loop, ...] = ()
    guards: tuple[Guard, ...] = ()
    element: tuple[Index, ...] = ()
    body: tuple[Node, ...] = ()
    hoisted: int = 0  # Its memory is allocated outside this many of the `outer` loops.
    storage: Mapping[Tensor, Region] = field(default_factory=dict)  # What that holds, if not the region.

    @property
    def around_storage(self) -> tuple[Loop, ...]:
        return self.outer[: len(self.outer) - self.hoisted]

    def held(self, tensor: Tensor) -> Region:
        return self.storage.get(tensor, self.region)

    def down_to(self, axis: Axis) -> tuple[Loop, ...]:
        """The loops that enclose the body of the loop `axis`."""
        return self.outer + self.loops[: [loop.axis for loop in self.loops].index(axis) + 1]
