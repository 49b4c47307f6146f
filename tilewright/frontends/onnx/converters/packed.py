"""DequantizePacked, for the GGUF formats that need no large codebook. Each is a function of a tensor of blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.onnx.tensors import to_dtype
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_integers

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
# Both kinds of scale are halved, to go with those.
_POWERS = tuple(2.0 ** (code - 128) for code in range(256))
_FLOAT8 = tuple(0 if n == 127 else math.ldexp(n % 8 + 8 * (n % 128 > 7), max(n % 128 // 8, 1) - 11) for n in range(256))


@dataclass(frozen=True)
class _Blocks:
    """Every tensor here has one row for each block."""

    b: FoldingBuilder
    data: Value

    def rows(self, x: Value, *shape: int) -> Any:
        return self.b.reshape(x, shape=(x.shape[0], *shape))

    def bytes(self, start: int, count: int, dtype: str = "uint8") -> Any:
        part = self.b.slice(self.data, starts=(0, start), sizes=(self.data.shape[0], count))
        return self.b.convert(self.b.convert(part, dtype), "int32")

    def fields(self, start: int, count: int, bits: int, run: int) -> Any:
        """Of each `run` bytes, first the lowest field of each, then the next of each, and so on."""
        b, shifts = self.b, np.arange(0, 8, bits, dtype="int32").reshape(-1, 1)
        shifted = b.shift_right(self.rows(self.bytes(start, count), count // run, 1, run), b.constant(shifts))
        return self.rows(b.bit_and(shifted, (1 << bits) - 1), count * 8 // bits)

    def joined(self, low: Value, high: Value, shift: int, offset: int = 0) -> Any:
        return self.b.sub(self.b.bit_or(low, self.b.shift_left(high, shift)), offset)

    def number(self, start: int, dtype: str = "float16") -> Any:
        b, parts = self.b, [self.bytes(start + n, 1) for n in range(dtypes.itemsize(dtype))]
        word = reduce(b.bit_or, [b.shift_left(part, 8 * n) for n, part in enumerate(parts)])
        return b.convert(b.bit_cast(b.convert(word, f"int{dtypes.BITS[dtype]}"), dtype=dtype), "float32")

    def look_up(self, table: Sequence[float], codes: Value) -> Any:
        return self.b.gather(self.b.constant(table, "float32"), codes)

    def scaled(self, codes: Value, scales: Value, minimums: Value | None = None) -> Any:
        """The codes are in equal runs, one for each scale."""
        b, runs = self.b, shape_of(scales)[1]
        values = self.rows(b.convert(codes, "float32"), runs, shape_of(codes)[1] // runs)
        values = b.mul(values, self.rows(scales, runs, 1))
        return self.rows(b.sub(values, self.rows(minimums, runs, 1)) if minimums else values, shape_of(codes)[1])


def _short(x: _Blocks, *, bits: int, affine: bool) -> Any:
    start = 2 + 2 * affine
    codes = x.fields(start + 4 * (bits == 5), 16, 4, 16)
    codes = x.joined(codes, x.fields(start, 4, 1, 1), 4) if bits == 5 else codes
    if affine:
        return x.b.add(x.scaled(codes, x.number(0)), x.number(2))
    return x.scaled(x.b.sub(codes, 1 << bits - 1), x.number(0))


def _q2_k(x: _Blocks) -> Any:
    packed = x.bytes(0, 16)
    scales, minimums = x.b.bit_and(packed, 15), x.b.shift_right(packed, 4)
    return x.scaled(x.fields(16, 64, 2, 32), x.scaled(scales, x.number(80)), x.scaled(minimums, x.number(82)))


def _q3_k(x: _Blocks) -> Any:
    scales = x.joined(x.fields(96, 8, 4, 8), x.fields(104, 4, 2, 4), 4, 32)
    return x.scaled(x.joined(x.fields(32, 64, 2, 32), x.fields(0, 32, 1, 32), 2, 4), x.scaled(scales, x.number(108)))


def _with_six_bit_scales(x: _Blocks, codes: Value) -> Any:
    b = x.b

    def factors(which: int) -> Any:
        first, low = x.bytes(4 + 4 * which, 4), b.bit_and(b.shift_right(x.bytes(12, 4), 4 * which), 15)
        whole = b.concat(b.bit_and(first, 63), x.joined(low, b.shift_right(first, 6), 4), axis=1)
        return x.scaled(whole, x.number(2 * which))

    return x.scaled(codes, factors(0), factors(1))


def _q6_k(x: _Blocks) -> Any:
    codes = x.joined(x.fields(0, 128, 4, 64), x.fields(128, 64, 2, 32), 4, 32)
    return x.scaled(codes, x.scaled(x.bytes(192, 16, "int8"), x.number(208)))


def _iq4_xs(x: _Blocks) -> Any:
    scales = x.joined(x.fields(4, 4, 4, 1), x.fields(2, 2, 2, 1), 4, 32)
    return x.scaled(x.look_up(_NONLINEAR, x.fields(8, 128, 4, 16)), x.scaled(scales, x.number(0)))


def _tq1_0(x: _Blocks) -> Any:
    """A byte is a fraction of 256, and its digits in base 3 are the codes."""
    b, parts = x.b, []
    for start, count, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4)):
        moved = b.mul(x.rows(x.bytes(start, count), 1, count), b.constant(3 ** np.arange(digits)[:, None], "int32"))
        parts.append(x.rows(b.shift_right(b.mul(b.bit_and(moved, 255), 3), 8), digits * count))
    return x.scaled(b.sub(b.concat(*parts, axis=1), 1), x.number(52))


# The elements and the bytes of a block, and how it is decoded.
_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Any]]] = {
    "q1_0": (128, 18, lambda x: x.scaled(x.look_up((-1, 1), x.fields(2, 16, 1, 1)), x.number(0))),
    "q2_0": (64, 18, lambda x: x.scaled(x.b.sub(x.fields(2, 16, 2, 1), 1), x.number(0))),
    "q4_0": (32, 18, lambda x: _short(x, bits=4, affine=False)),
    "q4_1": (32, 20, lambda x: _short(x, bits=4, affine=True)),
    "q5_0": (32, 22, lambda x: _short(x, bits=5, affine=False)),
    "q5_1": (32, 24, lambda x: _short(x, bits=5, affine=True)),
    "q8_0": (32, 34, lambda x: x.scaled(x.bytes(2, 32, "int8"), x.number(0))),
    "q8_1": (32, 36, lambda x: x.scaled(x.bytes(4, 32, "int8"), x.number(0))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda x: _with_six_bit_scales(x, x.fields(16, 128, 4, 32))),
    "q5_k": (
        256,
        176,
        lambda x: _with_six_bit_scales(x, x.joined(x.fields(48, 128, 4, 32), x.fields(16, 32, 1, 32), 4)),
    ),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda x: x.scaled(x.bytes(4, 256, "int8"), x.number(0, "float32"))),
    "iq4_nl": (32, 18, lambda x: x.scaled(x.look_up(_NONLINEAR, x.fields(2, 16, 4, 16)), x.number(0))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda x: x.scaled(x.b.sub(x.fields(0, 64, 2, 32), 1), x.number(64))),
    "mxfp4": (
        32,
        17,
        lambda x: x.scaled(x.look_up(_DOUBLED_FLOAT4, x.fields(1, 16, 4, 16)), x.look_up(_POWERS, x.bytes(0, 1))),
    ),
    "nvfp4": (
        64,
        36,
        lambda x: x.scaled(x.look_up(_DOUBLED_FLOAT4, x.fields(4, 32, 4, 8)), x.look_up(_FLOAT8, x.bytes(0, 4))),
    ),
}


@converter("DequantizePacked")
def dequantize_packed(b: FoldingBuilder, x: Value, *, format: str, shape: tuple[int, ...], output_dtype: int) -> Any:
    family, _, name = format.partition(":")
    if family != "gguf" or name not in _FORMATS:
        raise UnsupportedError(f'the format "{format}" is not gguf: and one of {", ".join(_FORMATS)}')
    (elements, size, decode), dtype = _FORMATS[name], to_dtype(output_dtype)
    if not to_integers("shape", shape, least=0) or shape[-1] % elements or not dtypes.is_float(dtype):
        raise ModelError(f"the result must be floats in rows of whole blocks of {elements}, not {dtype}{list(shape)}")
    count = math.prod(shape) // elements
    if (x.dtype, x.shape) != ("uint8", (count * size,)):
        raise ModelError(f"the shape {list(shape)} takes {count * size} bytes, and the input is {x.type}")
    return b.convert(b.reshape(decode(_Blocks(b, b.reshape(x, shape=(count, size)))), shape=shape), dtype)
