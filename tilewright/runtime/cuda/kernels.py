"""A compiled GPU kernel, as a `.twm` file holds it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

Dim3: TypeAlias = tuple[int, int, int]

ORDINAL = 0  # Of the GPU that is used: the first that CUDA_VISIBLE_DEVICES leaves visible.
ALIGNMENT = 16  # Of every pointer that a kernel is given: its widest loads need that.


class Launch(NamedTuple):
    """One entry of the code, and its geometry.

    Its parameters are pointers: to where it reports a check that fails, as `abi` says, to scratch memory, and then
    to each of the kernel's tensors.
    """

    entry: str
    grid: Dim3
    block: Dim3
    shared_bytes: int  # All shared memory is dynamic.


@dataclass(frozen=True)
class GpuKernel:
    """A kernel is one launch for each stage that it computes whole. They run in order."""

    architecture: int  # 80 for sm_80.
    emulated: bool
    launches: tuple[Launch, ...]
    code: bytes  # PTX, or for the emulator an object file for the host.

    @property
    def may_fail(self) -> bool:
        """Whether it has a check. PTX loads only the parameters that it uses, and checks report to the first."""
        return self.emulated or b"_param_0]" in self.code

    def to_bytes(self) -> bytes:
        return json.dumps([self.architecture, self.emulated, self.launches]).encode() + b"\n" + self.code

    @classmethod
    def from_bytes(cls, data: bytes) -> GpuKernel:
        header, _, code = data.partition(b"\n")
        architecture, emulated, launches = json.loads(header)
        launches = tuple(Launch(entry, tuple(grid), tuple(block), shared) for entry, grid, block, shared in launches)
        return cls(architecture, emulated, launches, code)
