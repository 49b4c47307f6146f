"""The layouts of the images that pass between kernels, and what each costs, in cycles of one core.

With channels innermost, a vector holds channels of one pixel, whatever the window and the stride. All channels as one
block make a 1x1 convolution a plain matmul. Smaller blocks let a concatenation be written in place. Row-major order
needs no conversion at the model's ends, and fills the vectors when channels are few.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.relay_like.passes.assign_layouts import ImageKernel, Layout, Operand, Use
from tilewright.relay_like.types import Blocked, TensorType
from tilewright.targets.context import estimate
from tilewright.targets.cpu.cycles import multiply_add_cycles
from tilewright.targets.cpu.hardware import Cpu
from tilewright.te.index import as_index

LANE_CYCLES = 1.0  # To load or store one lane of a vector by itself.
GATHER_CYCLES = 4.0  # To find a lane's pixel by division first.
NARROW_GROUPS = 4.0
DOT_PRODUCTS = 1.4  # The slowdown of a product that sums in the lanes of its vectors.
VECTOR_CYCLES = 2.0  # To move a vector through the outer caches.
UNPACKED_WEIGHTS = 1.25  # The slowdown of a product whose weights are its rows, and are neither packed nor prefetched.
BLOCK_STEPS = 0.5  # A reduction over blocks of channels loses this many steps at the end of each block.


def candidates(image: TensorType, cpu: Cpu) -> list[Layout]:
    channels, lanes = image.shape[1], cpu.vector_bytes // 4
    if not isinstance(channels, int) or channels < 2:
        return [None]
    sizes = [size for size in (8 * lanes, 4 * lanes, 2 * lanes, lanes) if size < channels and channels % size == 0]
    return [*(Blocked(1, size) for size in (channels, *sizes)), None]


def cycles(kernel: ImageKernel, cpu: Cpu) -> float:
    result, lanes = kernel.result, cpu.vector_bytes // 4
    size, images = _size(result), [operand.type for operand in kernel.operands]

    def vectors(run: int) -> float:
        """That hold the result, if it is cut into runs of this length."""
        return size / run * -(-run // lanes)

    def apart(operands: Sequence[Operand], by_channels: bool) -> int:
        return sum(not _is_contiguous(operand, by_channels, lanes) for operand in operands)

    moved = sum(_size(each) / lanes * (1 + BLOCK_STEPS / _run(each)) for each in (*images, result)) * VECTOR_CYCLES
    if kernel.use is Use.READS:
        # Whatever order it wants, it must take smaller blocks apart by division.
        cut = [image for image in images if image.layout and image.layout.size != image.shape[1]]
        return moved + (sum(map(_size, cut)) + size * apart(kernel.operands, False)) * LANE_CYCLES
    # Along a row of pixels, each lane meets the border and the stride for itself.
    loads = vectors(_run(result)) * kernel.taps
    windows = loads * (1 if result.layout or kernel.taps == 1 else lanes / 2)
    if kernel.use is Use.KEEPS:
        scattered = apart(kernel.operands, bool(result.layout)) + (kernel.picks_columns and not result.layout)
        return moved + windows + loads * scattered * lanes * LANE_CYCLES

    # Vectors run along the filters, and the image is broadcast from anywhere. The epilogue loads vectors.
    first = images[0] if images else result
    work, filters = multiply_add_cycles(cpu, kernel.steps), max(estimate(as_index(result.shape[1])) // kernel.groups, 1)
    # Groups that fill no register also store, and pad, in parts of vectors. Half of 16 lanes is a register too.
    narrow = NARROW_GROUPS if filters < lanes and filters != 8 and kernel.groups > 1 else 1
    by_filters = vectors(filters) * work * narrow * (1 + BLOCK_STEPS / _run(first) + (not first.layout) / 8)
    if first.layout and filters < lanes // 2 and kernel.groups == 1:  # Or along the channels, as dot products.
        by_filters = min(
            by_filters, size / lanes * work * DOT_PRODUCTS * -(-_run(first) // lanes) * lanes / _run(first)
        )
    by_filters += size * LANE_CYCLES * (apart(kernel.operands[1:], True) + (not result.layout))
    # Or they run along the pixels, and the image's windows are packed first.
    packing = size / filters * kernel.steps * (GATHER_CYCLES if first.layout else VECTOR_CYCLES / lanes)
    by_pixels = math.inf if result.layout else size / lanes * work * UNPACKED_WEIGHTS + packing
    return moved + windows + min(by_filters, by_pixels)


def _is_contiguous(operand: Operand, by_channels: bool, lanes: int) -> bool:
    """Whether a vector along the result's channels, or along its rows, is one load of the operand."""
    along, shape, layout = (
        operand.with_channels if by_channels else operand.with_rows,
        operand.type.shape,
        operand.type.layout,
    )
    if along is None:
        return True
    if layout:
        return along == layout.axis and (layout.size == shape[along] or layout.size % lanes == 0)
    return all(size == 1 for size in shape[along + 1 :])


def _run(image: TensorType) -> int:
    return max(math.prod(estimate(as_index(dim)) for dim in image.physical_shape[-1:]), 1)


def _size(image: TensorType) -> int:
    return math.prod(estimate(as_index(dim)) for dim in image.shape)
