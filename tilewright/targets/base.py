"""What every target provides. Nothing outside `targets` and `runtime` asks which one it has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.relay_like.passes.assign_layouts import ImageKernel, Layout
from tilewright.relay_like.types import TensorType
from tilewright.runtime.program import Machine
from tilewright.schedule import Schedule
from tilewright.te.index import ZERO, Index
from tilewright.te.loops import Function


@dataclass(frozen=True)
class KernelSource:
    """A kernel as text for the target's back end, with the bytes of scratch memory that it needs."""

    symbol: str
    text: str
    libraries: tuple[str, ...] = ()  # Further modules: the code of tensor intrinsics.
    scratch: Index = ZERO
    thread_scratch: Index = ZERO
    is_parallel: bool = False


class Target(ABC):
    threads: int
    rule: str  # The name and version of the schedule rules, which tuning records carry.

    @property
    @abstractmethod
    def machine(self) -> Machine:
        """What a machine must have to run the code."""

    @property
    @abstractmethod
    def key(self) -> str:
        """The hardware as tuning logs know it. A record applies only where this is equal."""

    @property
    @abstractmethod
    def compiler(self) -> str:
        """Everything besides the source that decides the object code."""

    @property
    @abstractmethod
    def cache_bytes(self) -> int:
        """How much must be read to push everything else out of the caches."""

    @abstractmethod
    def check_measurable(self) -> None:
        """Raise a `TargetError` unless timings on this machine are timings of this target."""

    @abstractmethod
    def features(self, schedule: Schedule) -> tuple[float, ...]:
        """Numbers from which a cost model can learn how fast a schedule is. They need no lowering."""

    @abstractmethod
    def layouts(self, image: TensorType) -> Sequence[Layout]:
        """With `layout_cost`, what `assign_layouts` asks of a target."""

    @abstractmethod
    def layout_cost(self, kernel: ImageKernel) -> float: ...

    @property
    @abstractmethod
    def dot_depth(self) -> int:
        """With `byte_operand`, what `fit_integer_products` asks of a target."""

    @abstractmethod
    def byte_operand(self, dtype: str, *, channelwise: bool) -> str | None: ...

    @abstractmethod
    def schedule(self, schedule: Schedule) -> None:
        """Apply the rules. They sample their decisions, with defaults that are fast."""

    @abstractmethod
    def generate(self, function: Function) -> KernelSource: ...

    @abstractmethod
    def support(self) -> KernelSource:
        """The code that runs kernels, which every compiled model carries."""

    @abstractmethod
    def compile(self, source: KernelSource) -> bytes: ...

    @abstractmethod
    def assembly(self, source: KernelSource) -> str: ...
