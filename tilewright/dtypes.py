"""Element types. Everywhere in Tilewright a dtype is one of the names in `BITS`."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tilewright.errors import UnsupportedError

Array: TypeAlias = npt.NDArray[Any]

BITS = {
    "bool": 8,
    **{f"{sign}int{bits}": bits for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float16": 16,
    "bfloat16": 16,
    "float32": 32,
    "float64": 64,
}
HALVES = ("float16", "bfloat16")


def dtype_name(dtype: Any) -> str:
    """The name of a dtype that is given as a name, a NumPy dtype or a NumPy scalar type."""
    name = dtype
    if not isinstance(dtype, str):
        try:
            name = np.dtype(dtype).name if dtype is not None else None
        except TypeError:
            name = None
    if name not in BITS:
        raise UnsupportedError(f"dtype {name or dtype!r} is not one of {', '.join(BITS)}")
    return str(name)


@cache
def to_numpy(dtype: str) -> np.dtype[Any]:
    if dtype == "bfloat16":
        import ml_dtypes

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(dtype)


def convert(values: Any, dtype: str) -> Array:
    """As NumPy's `astype`, but a double is rounded to bfloat16 once, which older releases of ml_dtypes do twice."""
    array = np.asarray(values)
    if dtype == "bfloat16" and array.dtype == np.float64:
        # Two roundings agree with one if the first goes to the neighbour whose last bit is odd.
        single = array.astype(np.float32)
        odd = (single.view(np.uint32) - (np.abs(single) > np.abs(array)).astype(np.uint32)) | np.uint32(1)
        array = np.where((single < array) | (single > array), odd.view(np.float32), single)
    return array.astype(to_numpy(dtype))


def cast(array: Array, dtype: str) -> Array:
    """As kernels convert: floats saturate at the ends of an integer dtype, and NaN becomes 0."""
    if not (is_float(array.dtype.name) and is_integer(dtype)):
        return convert(array, dtype)
    lo, hi = integer_range(dtype)
    wide = array.astype(np.float64)
    inside = np.where((wide > lo) & (wide < hi), wide, 0).astype(dtype)
    return np.where(wide >= hi, np.array(hi, dtype), np.where(wide <= lo, np.array(lo, dtype), inside))


def itemsize(dtype: str) -> int:
    return BITS[dtype] // 8


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_integer(dtype: str) -> bool:
    return "int" in dtype


def is_signed(dtype: str) -> bool:
    """Whether `dtype` is a signed integer."""
    return dtype.startswith("int")


def integer_range(dtype: str) -> tuple[int, int]:
    """The lowest and highest value of an integer or bool dtype."""
    if dtype == "bool":
        return 0, 1
    bits = BITS[dtype]
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if is_signed(dtype) else (0, (1 << bits) - 1)
