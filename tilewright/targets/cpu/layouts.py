"""The layouts of the images that pass between kernels, and what each costs, in cycles of one core.

With channels innermost, a vector holds channels of one pixel, whatever the window and the stride. All channels as one
block make a 1x1 convolution a plain matmul. Smaller blocks let a concatenation be written in place. Row-major order
needs no conversion at the model's ends, and fills the vectors when channels are few.
"""

from __future__ import annotations

import math

from tilewright.relay_like.passes.assign_layouts import ImageKernel, Layout, Use
from tilewright.relay_like.types import Blocked, Dim, TensorType
from tilewright.schedule.schedule import SYMBOLIC_EXTENT
from tilewright.targets.cpu.hardware import Cpu

LANE_CYCLES = 1.0  # To load or store one lane of a vector by itself.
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
    size = _size(result)

    def vectors(run: int) -> float:
        """That hold the result, if it is cut into runs of this length."""
        return size / run * -(-run // lanes)

    moved = sum(_size(each) / lanes * (1 + BLOCK_STEPS / _run(each)) for each in (*kernel.images, result))
    if kernel.use is Use.READS:
        # Whatever order it wants, it must take smaller blocks apart by division.
        cut = [image for image in kernel.images if image.layout and image.layout.size != image.shape[1]]
        return moved * VECTOR_CYCLES + sum(map(_size, cut)) * LANE_CYCLES
    # Along a row of pixels, each lane meets the border and the stride for itself.
    windows = vectors(_run(result)) * kernel.taps * (1 if result.layout or kernel.taps == 1 else lanes / 2)
    if kernel.use is Use.KEEPS:
        apart = [image for image in kernel.images if not _share_vectors(image, result, lanes)]
        return moved * VECTOR_CYCLES + windows + vectors(_run(result)) * kernel.taps * len(apart) * lanes * LANE_CYCLES

    first, *others = kernel.images or [result]
    work = kernel.steps / cpu.fma_ports
    # Vectors run along the filters, and the operand is broadcast from anywhere. The epilogue's are loaded as they lie.
    apart = [image for image in others if image.shape == result.shape and not _share_vectors(image, result, lanes)]
    by_filters = vectors(_extent(result.shape[1])) * work * (1 + BLOCK_STEPS / _run(first) + (not first.layout) / 8)
    by_filters += size * LANE_CYCLES * (len(apart) + (not result.layout))
    # Or they run along the pixels, and the operand's windows are packed first.
    packing = size / _extent(result.shape[1]) * kernel.steps * (LANE_CYCLES if first.layout else VECTOR_CYCLES / lanes)
    by_pixels = math.inf if result.layout else size / lanes * work * UNPACKED_WEIGHTS + packing
    return moved * VECTOR_CYCLES + windows + min(by_filters, by_pixels)


def _share_vectors(a: TensorType, b: TensorType, lanes: int) -> bool:
    """Whether what one vector holds of `a` lies together in `b` too. What is broadcast does."""
    if a.layout and b.layout:
        return a.layout.size % lanes == b.layout.size % lanes == 0 or all(
            t.layout and t.layout.size == t.shape[1] for t in (a, b)
        )
    return a.layout == b.layout or any(
        t.shape[1] == 1 or _size(t) == _extent(t.shape[0]) * _extent(t.shape[1]) for t in (a, b)
    )


def _run(image: TensorType) -> int:
    return max(_extent(image.physical_shape[-1]), 1)


def _size(image: TensorType) -> int:
    return math.prod(map(_extent, image.shape))


def _extent(dim: Dim) -> int:
    return dim if isinstance(dim, int) else SYMBOLIC_EXTENT
