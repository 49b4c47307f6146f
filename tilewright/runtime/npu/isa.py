"""The NPU's instructions. Each works on one tile, and carries all that it needs: there are no registers or branches.

A tile is a box of `extents`. Each operand has a stride for each of them, so a stride of 0 repeats an element.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tilewright.errors import ExecutionError
from tilewright.runtime.npu.hardware import Npu

DRAM, SCRATCHPAD, ACCUMULATOR, SHARED = "dram", "scratchpad", "accumulator", "shared"
MAX_RANK = 4  # Of a transfer, and of the vector unit's tiles.
MAX_INSTRUCTIONS = 2_000_000  # In a program.
MAX_TILE_ELEMENTS = 1 << 24
SPACES = (DRAM, SCRATCHPAD, ACCUMULATOR, SHARED)
# The bytes of each element type. A type's place here is its number in the encoding.
ITEMSIZES = {
    "bool": 1,
    **{f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)},
    "float32": 4,
    "float64": 8,
}


class InstructionError(ExecutionError):
    """An NPU program is damaged or ill-formed, or breaks a rule of the machine."""


class View(NamedTuple):
    """Elements in memory. The offset and the strides count bytes.

    DRAM is a list of regions, of which `base` picks one, and `stripe` is the chip that has these bytes of it. A shared
    tensor is spread over the program's scratchpads: its byte `n` lies in core `n // stripe`, at `base + n % stripe`.
    """

    space: str
    dtype: str
    offset: int
    strides: tuple[int, ...]
    base: int = 0
    stripe: int = 0


class Immediate(NamedTuple):
    dtype: str
    value: int | float


Operand: TypeAlias = View | Immediate


class Load(NamedTuple):
    """From DRAM or a shared tensor into the scratchpad.

    With `pads`, a pair (before, after) for each extent, that much of the target's edges is `fill`, and the source
    starts at the first element that is not.
    """

    target: View
    source: View
    extents: tuple[int, ...]
    pads: tuple[tuple[int, int], ...] = ()
    fill: Operand | None = None


class Store(NamedTuple):
    """From the scratchpad or the accumulator into DRAM or a shared tensor."""

    target: View
    source: View
    extents: tuple[int, ...]


class Matmul(NamedTuple):
    """`target[y, x, n] (+)= sum(rows[y, x, t, k] * weights[t, k, n] for t, k)`, from bytes to int32.

    The extents are those of y, x, t, k and n. The array has a column for each n, and a row for each k of a pass. The
    target lies in the accumulator and is contiguous along n. In the scratchpad, `rows` is contiguous along k.
    """

    target: View  # With strides for y, x and n.
    rows: View  # For y, x, t and k.
    weights: View  # For t, k and n.
    extents: tuple[int, ...]
    accumulate: bool


class Vector(NamedTuple):
    """`target = op(*operands)` for each element, in scratchpad or accumulator. Lanes run along the last axis."""

    op: str
    target: View
    operands: tuple[Operand, ...]
    extents: tuple[int, ...]


class Reduce(NamedTuple):
    """`target = op(target, source)` for each element in turn. The target's strides are 0 along the reduced axes."""

    op: str
    target: View
    source: View
    extents: tuple[int, ...]


class Barrier(NamedTuple):
    """No core starts a later instruction before every core has finished all its earlier ones."""

    number: int = 0  # The cores' barriers meet in order, and must agree in this.


class Mark(NamedTuple):
    """The instructions from here on count for this entry of the program's layers. It takes no time."""

    layer: int


Instruction: TypeAlias = Load | Store | Matmul | Vector | Reduce | Barrier | Mark


class Layer(NamedTuple):
    """A label for a profile. The simulator reads no meaning into it."""

    name: str
    sources: tuple[str, ...] = ()
    macs: int = 0  # The model's own multiply-adds, without any that padding or overlapping tiles add.


@dataclass(frozen=True)
class NpuProgram:
    hardware: Npu
    streams: tuple[tuple[Instruction, ...], ...]  # One for each core that it runs on.
    layers: tuple[Layer, ...] = ()
    # The parts of DRAM that hold something at the start, each as a region, an offset and a number of bytes.
    given: tuple[tuple[int, int, int], ...] = ()
    constant_regions: tuple[int, ...] = ()  # Weights: all given, never written, and not counted as activations.
    first_core: int = 0  # Its core 0 is this one of the machine, whose cores are numbered chip by chip.

    def chip_of(self, core: int) -> int:
        return (self.first_core + core) // self.hardware.cores
