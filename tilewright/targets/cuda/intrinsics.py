"""The tensor cores, as a tensor intrinsic."""

from __future__ import annotations

from functools import cache

from tilewright import te
from tilewright.errors import OptionError
from tilewright.te.intrinsic import INTRINSICS, TensorIntrin

# For each dtype: the steps that `mma.sync` takes at once, which are always 32 bytes, and the dtype of the sum.
FORMS = {
    "float16": (16, "float32"),
    "bfloat16": (16, "float32"),
    "float32": (8, "float32"),
    "int8": (32, "int32"),
    "uint8": (32, "int32"),
}
MAX_TILE = 64 * 64  # A warp's lanes hold it in their registers.


def mma(rows: int, columns: int, steps: int, left: str = "float16", right: str | None = None) -> TensorIntrin:
    """`c[i, j] += sum(a[i, k] * b[k, j] for k)` by one warp, whose lanes are `threadIdx.x`.

    Floats are summed in float32, and bytes in int32. Factors in float32 are rounded to TF32. The tile is a multiple of
    16 rows, 8 columns and 32 bytes of steps. It is fastest from shared memory whose rows are aligned to 16 bytes.
    """
    return _declare(rows, columns, steps, left, right or left)


@cache
def _declare(rows: int, columns: int, steps: int, left: str, right: str) -> TensorIntrin:
    if left not in FORMS or not (left == right or {left, right} == {"int8", "uint8"}):
        raise OptionError(f"the tensor cores multiply two of {', '.join(FORMS)}, not {left} and {right}")
    depth, dtype = FORMS[left]
    sizes = (rows, 16), (columns, 8), (steps, depth)
    if not all(type(n) is int and n > 0 and n % unit == 0 for n, unit in sizes) or rows * columns > MAX_TILE:
        raise OptionError(
            f"a warp's tile is a multiple of 16 by 8 by {depth}, with at most {MAX_TILE} results, "
            f"not {rows} by {columns} by {steps}"
        )
    a, b, k = (
        te.placeholder((rows, steps), left, "a"),
        te.placeholder((steps, columns), right, "b"),
        te.reduce_axis((0, steps)),
    )
    c = te.compute((rows, columns), lambda i, j: te.sum(a[i, k].astype(dtype) * b[k, j].astype(dtype), k), "c")
    name = f"cuda.mma/{rows}/{columns}/{steps}/{left}/{right}"
    INTRINSICS[name] = TensorIntrin(name, c.op, (a, b), None, None, None, dict.fromkeys((a, b, c), (None, None)))
    return INTRINSICS[name]


INTRINSICS.families["cuda.mma"] = _declare
