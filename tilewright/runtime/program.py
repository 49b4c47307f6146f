"""A compiled model as plain data: what a `.twm` file holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.dtypes import Array
from tilewright.errors import TargetError
from tilewright.runtime.host import host_cpu
from tilewright.runtime.ports import Port

# Features that generated code can come to use. A host has many more, for cryptography or for its operating system.
_USED_FEATURES = (
    *("sse", "ssse", "avx", "fma", "f16c", "bmi", "lzcnt", "popcnt", "movbe", "gfni", "xop", "tbm", "egpr", "ndd"),
    *("neon", "dotprod", "lse", "rcpc", "fullfp16", "fp16fml", "bf16", "i8mm", "sve", "rdm"),
)


@dataclass(frozen=True)
class Machine:
    """The CPU that code was compiled for, or the architecture of a GPU."""

    name: str
    triple: str
    features: frozenset[str]

    def check_host(self) -> None:
        """Refuse to run where an instruction would be illegal."""
        if self.triple.startswith("nvptx"):
            return  # Any host can launch PTX. The GPU is checked when the code is loaded onto it.
        host = host_cpu()
        if _platform(self.triple) != _platform(host.triple):
            raise TargetError(f"this code is for {self.name} ({self.triple}), but this machine is {host.triple}")
        if lacking := sorted(name for name in self.features & host.missing if name.startswith(_USED_FEATURES)):
            raise TargetError(f"this code is for {self.name}, and this CPU ({host.name}) lacks {', '.join(lacking)}")


def _platform(triple: str) -> tuple[str, bool]:
    return triple.partition("-")[0].replace("arm64", "aarch64"), "linux" in triple


@dataclass(frozen=True)
class Step:
    """One call of a kernel. Each argument is a base, as `abi` numbers them, and an offset in bytes."""

    kernel: str
    arguments: tuple[tuple[int, int], ...]
    name: str
    sources: tuple[str, ...]  # The nodes of the source model that it computes.
    # What a profile divides by the time. A file need not have them.
    flops: int | None = None
    nbytes: int | None = None  # Read and written.
    weight_bytes: int | None = None  # The part of `nbytes` that is weights.
    device: str = "cpu"  # On the "npu", `kernel` is a whole program of layers, and takes the bases as they are.
    reason: str = ""  # In a model for an accelerator: why this step stays on the CPU.
    macs: int = 0  # In such a model: the multiply-adds of its convolutions and matrix products.
    sizes: tuple[int, ...] = ()  # On "cuda": the bytes of each argument.


@dataclass(frozen=True, eq=False)
class Program:
    machine: Machine
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: tuple[Step, ...]
    kernels: Mapping[str, bytes]  # Object code, by the symbol that it defines.
    support: bytes
    weights: Array
    arena_bytes: int
    scratch_bytes: int
    thread_scratch_bytes: int

    @property
    def is_for_gpu(self) -> bool:
        """One whose outputs are all empty has no steps to say so, but it lacks the CPU's support code."""
        return any(step.device == "cuda" for step in self.steps) or not (self.steps or self.support)
