"""The tensor intrinsics that come with the targets.

s[C].tensorize(ki, tw.intrinsics.outer_product(6, 16))
"""

from tilewright.errors import ScheduleError
from tilewright.targets.cpu.intrinsics import bfloat16_dot, int7_dot, int8_dot, outer_product, packed_dot
from tilewright.targets.cuda.intrinsics import mma
from tilewright.targets.npu.intrinsics import array_matmul
from tilewright.te.intrinsic import INTRINSICS, TensorIntrin

__all__ = ["array_matmul", "bfloat16_dot", "declared", "int7_dot", "int8_dot", "mma", "outer_product", "packed_dot"]


def declared(name: str) -> TensorIntrin:
    """The one that `te.decl_tensor_intrin` has declared under this name, as a plugin may."""
    if (found := INTRINSICS.find(str(name))) is None:
        raise ScheduleError(f"the intrinsic {name!r} has not been declared in this process")
    return found
