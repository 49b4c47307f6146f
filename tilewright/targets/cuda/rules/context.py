"""What the GPU's rules know beside the stage."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright import dtypes, te
from tilewright.dtypes import HALVES
from tilewright.relay_like.planning.shape_buckets import SHARES_WEIGHTS
from tilewright.targets.context import StageContext, sure_factor
from tilewright.targets.cuda.hardware import VECTOR_BYTES, Gpu
from tilewright.te import nodes
from tilewright.te.expr import Axis


@dataclass(frozen=True)
class Context(StageContext):
    gpu: Gpu
    tf32: bool

    @property
    def busy_threads(self) -> int:
        """So many keep every multiprocessor at work."""
        return self.gpu.multiprocessors * 256

    @property
    def is_rounded(self) -> bool:
        """Whether its sum is rounded to 16 bits, at once or after an epilogue."""
        if self.is_added:  # It has partial sums.
            return all(self.of(reader).is_rounded for reader in self.schedule.readers(self.stage))
        wide = nodes.rewrite(self.op.body, lambda x: nodes.const(0, x.dtype) if x.dtype in HALVES else x)
        return not any(x.reduces for x in wide)

    @property
    def shares_weights(self) -> bool:
        """With the kernels of other shape buckets. They then read a matrix as it lies, so that one copy serves all."""
        return SHARES_WEIGHTS in self.schedule.notes

    def bind(self, axis: Axis, tag: str) -> None:
        self.stage.bind(axis, te.thread_axis(tag))

    def vector_width(self, axis: Axis) -> int:
        """The most lanes that divide the loop and fit one load or store of each access that moves along it."""
        moving = [access for access in (self.output(), *self.accesses(self.op.reads)) if access.stride(axis) == 1]
        width = VECTOR_BYTES // max((dtypes.itemsize(access.tensor.dtype) for access in moving), default=VECTOR_BYTES)
        return math.gcd(width, sure_factor([axis]))
