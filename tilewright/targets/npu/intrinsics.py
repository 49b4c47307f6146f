"""The NPU's array, as a tensor intrinsic."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from tilewright import te
from tilewright.errors import OptionError
from tilewright.relay_like.ops.quantized import BYTES
from tilewright.te.intrinsic import INTRINSICS, TensorIntrin
from tilewright.te.tensor import MAX_RANK


def array_matmul(
    rows: int | Sequence[int], columns: int, steps: int | Sequence[int], left: str = "int8", right: str = "int8"
) -> TensorIntrin:
    """`c[i, j] += sum(a[i, k] * b[k, j] for k)` on the NPU's array, exactly: from int8 or uint8 to int32.

    `rows` and `steps` may each be several extents, as a convolution's are. The tile may have any size that fits the
    accumulator, and a last one may be cut short. It is fastest with `a` contiguous along `k`, and `b` along `j`.
    """
    shapes = [[each] if isinstance(each, int) else list(each) for each in (rows, columns, steps)]
    if not all(type(n) is int and n > 0 for shape in shapes for n in shape) or sum(map(len, shapes)) > MAX_RANK:
        raise OptionError(f"the extents of a tile are a few positive integers, not {rows}, {columns} and {steps}")
    if left not in BYTES or right not in BYTES:
        raise OptionError(f"the array multiplies int8 and uint8, not {left} and {right}")
    return _declare(*["x".join(map(str, shape)) or "1" for shape in shapes], left, right)


@cache
def _declare(rows: str | int, columns: str | int, steps: str | int, left: str, right: str) -> TensorIntrin:
    outer, [width], depth = ([int(n) for n in str(shape).split("x")] for shape in (rows, columns, steps))
    a, b = te.placeholder((*outer, *depth), left, "a"), te.placeholder((*depth, width), right, "b")
    k = [te.reduce_axis((0, extent)) for extent in depth]
    c = te.compute(
        (*outer, width), lambda *i: te.sum(a[(*i[:-1], *k)].astype("int32") * b[(*k, i[-1])].astype("int32"), k), "c"
    )
    name = f"npu.array_matmul/{rows}/{columns}/{steps}/{left}/{right}"
    any_strides = {tensor: (None,) * tensor.ndim for tensor in (a, b, c)}
    INTRINSICS[name] = TensorIntrin(name, c.op, (a, b), None, None, None, any_strides)
    return INTRINSICS[name]


INTRINSICS.families["npu.array_matmul"] = _declare
