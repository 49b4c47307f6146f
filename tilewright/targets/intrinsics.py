"""The tensor intrinsics that come with the targets.

s[C].tensorize(ki, tw.intrinsics.outer_product(6, 16))
"""

from tilewright.targets.cpu.intrinsics import int8_dot, outer_product
from tilewright.targets.cuda.intrinsics import mma
from tilewright.targets.npu.intrinsics import array_matmul

__all__ = ["array_matmul", "int8_dot", "mma", "outer_product"]
