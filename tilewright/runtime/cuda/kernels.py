"""A compiled GPU kernel, as a `.twm` file holds it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tilewright.runtime.libraries import MatrixProduct
from tilewright.runtime.sizing import OPERATIONS

Dim3: TypeAlias = tuple[int, int, int]
# A number; or `["size", n]`, the kernel's size at that position; or `[op, left, right]`, with an op as in `sizing`.
Size: TypeAlias = Any
T = TypeVar("T")

ORDINAL = 0  # Of the GPU that is used: the first that CUDA_VISIBLE_DEVICES leaves visible.
ALIGNMENT = 16  # Of every pointer that a kernel is given: its widest loads need that.


class Launch(NamedTuple):
    """One entry of the code, and its geometry.

    Its parameters have 8 bytes each. They point to where it reports a check that fails, as `abi` says, to scratch
    memory, and to each of the kernel's tensors. Then come the kernel's symbolic sizes.
    """

    entry: str
    grid: tuple[Size, Size, Size]
    block: Dim3
    shared_bytes: int  # All shared memory is dynamic.
    # For a call of cuBLAS in its place, whose grid is its batch, rows and columns: the dtypes of its result and of its
    # factors; for each of the three, its parameter and its offset in bytes; and the rest of its `MatrixProduct`.
    product: tuple[Size, ...] = ()

    def at(self, sizes: Sequence[int]) -> Launch:
        x, y, z = evaluate(self.grid, sizes)
        return Launch(self.entry, (x, y, z), *self[2:4], self.product[:2] + evaluate(self.product[2:], sizes))


class Call(NamedTuple):
    function: Any  # From `CudaDevice.functions`.
    launch: Launch  # Its grid is in numbers.
    pointers: tuple[int, ...]  # And then the kernel's sizes.
    # The bytes that the kernel may touch from each pointer on. Only the emulator can hold it to that.
    sizes: tuple[int, ...]

    def matrices(self) -> tuple[list[int], Sequence[str], MatrixProduct[int]]:
        """Of a call of cuBLAS: the addresses of its result and its factors, their two dtypes, and their sizes."""
        product = self.launch.product
        addresses = [self.pointers[parameter] + offset for parameter, offset in zip(product[2:8:2], product[3:8:2])]
        return addresses, product[:2], MatrixProduct(*self.launch.grid, *product[8:])


@dataclass(frozen=True)
class GpuKernel:
    """A kernel is one launch for each stage that it computes whole. They run in order."""

    architecture: int  # 80 for sm_80.
    emulated: bool
    launches: tuple[Launch, ...]
    code: bytes  # PTX, or for the emulator an object file for the host.
    nbytes: Sequence[Size] = ()  # Of its scratch memory, and of each tensor. A file need not have them.

    @property
    def may_fail(self) -> bool:
        """Whether it has a check. PTX loads only the parameters that it uses, and checks report to the first."""
        return self.emulated or b"_param_0]" in self.code

    def to_bytes(self) -> bytes:
        return json.dumps([self.architecture, self.emulated, self.launches, self.nbytes]).encode() + b"\n" + self.code

    @classmethod
    def from_bytes(cls, data: bytes) -> GpuKernel:
        header, _, code = data.partition(b"\n")
        architecture, emulated, launches, *nbytes = json.loads(header)
        launches = tuple(
            Launch._make((*(tuple(x) if type(x) is list else x for x in each), ())[:5]) for each in launches
        )
        return cls(architecture, emulated, launches, code, *nbytes)


def fold(
    size: Size, sizes: Sequence[T], number: Callable[[int], T], operations: Mapping[str, Callable[[T, T], T]]
) -> T:
    if isinstance(size, int):
        return number(size)
    op, *operands = size
    if op == "size":
        return sizes[int(operands[0])]
    return operations[op](*[fold(each, sizes, number, operations) for each in operands])


def evaluate(formulas: Sequence[Size], sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple([max(fold(size, sizes, int, OPERATIONS), 0) for size in formulas])
