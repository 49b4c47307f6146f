"""Elements of tensors as decimals that read back bit for bit."""

from __future__ import annotations

import math

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.relay_like.text.tokens import Line

# What a plain `nan` stands for. NumPy's own differs in sign from one processor to another.
_QUIET_NAN = {"float16": 0x7E00, "bfloat16": 0x7FC0, "float32": 0x7FC0_0000, "float64": 0x7FF8 << 48}


def format_elements(array: Array, dtype: str) -> list[str]:
    if not dtypes.is_float(dtype):
        return [str(element).lower() for element in array.ravel().tolist()]
    return [_format_float(bits, dtype) for bits in array.ravel().view(_unsigned(dtype)).tolist()]


def parse_elements(line: Line, dtype: str) -> Array:
    """One element, or a list of them in square brackets."""

    def element() -> int:
        return parse_bits(line, dtype, negative=line.accept("-"))

    return from_bits(line.enclosed("[]", element) if line.next.text == "[" else [element()], dtype)


def parse_bits(line: Line, dtype: str, *, negative: bool) -> int:
    """The bit pattern of a number whose sign has been read."""
    if dtypes.is_float(dtype):
        return _parse_magnitude(line, dtype) ^ (negative << dtypes.BITS[dtype] - 1)
    if dtype == "bool" and not negative and line.next.text in ("true", "false"):
        return int(line.advance() == "true")
    value = line.integer(f"an element of {dtype}") * (-1 if negative else 1)
    lo, hi = dtypes.integer_range(dtype)
    if not lo <= value <= hi:
        raise ModelError(f"{value} is not a value of {dtype}")
    return value % (1 << dtypes.BITS[dtype])


def from_bits(bits: list[int], dtype: str) -> Array:
    """Floats travel as integers, because converting a NaN can change it."""
    return np.array(bits, _unsigned(dtype)).view(dtypes.to_numpy(dtype))


def _unsigned(dtype: str) -> str:
    return f"uint{dtypes.BITS[dtype]}"


def _rounded(value: float, dtype: str) -> int:
    with np.errstate(all="ignore"):
        return int(np.array(value).astype(dtypes.to_numpy(dtype)).view(_unsigned(dtype)))


def _is_nan(bits: int, dtype: str) -> bool:
    return _rounded(math.inf, dtype) < bits % (1 << dtypes.BITS[dtype] - 1)


def _format_float(bits: int, dtype: str) -> str:
    if _is_nan(bits, dtype):
        return "nan" if bits == _QUIET_NAN[dtype] else f"nan({bits:#x})"
    value = float(from_bits([bits], dtype)[0])
    shortened = (float(f"{value:.{digits}g}") for digits in range(1, 10) if dtype != "float64")
    return repr(next((short for short in shortened if _rounded(short, dtype) == bits), value))


def _parse_magnitude(line: Line, dtype: str) -> int:
    if line.accept("nan"):
        if not line.accept("("):
            return _QUIET_NAN[dtype]
        bits = int(line.take("hex", "the bits of a NaN, such as 0x7fc00001"), 16)
        line.expect(")")
        if bits >> dtypes.BITS[dtype] or not _is_nan(bits, dtype):
            raise ModelError(f"these are not the bits of a NaN of {dtype}")
        return bits
    if line.accept("inf"):
        return _rounded(math.inf, dtype)
    if line.next.kind not in ("float", "integer"):
        raise line.unexpected(f"an element of {dtype}")
    text = line.advance()
    bits = _rounded(float(text), dtype)
    if bits == _rounded(math.inf, dtype):
        raise ModelError(f"{text[:40]} is too large for {dtype}; infinity is written inf")
    return bits
