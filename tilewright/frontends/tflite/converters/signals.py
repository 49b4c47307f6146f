"""The Fourier transform, and the ways back from its complex numbers to real ones."""

from __future__ import annotations

from typing import Any

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.recipes.formulas import hypot
from tilewright.frontends.recipes.fourier import fft
from tilewright.frontends.tflite.operands import Operand
from tilewright.frontends.tflite.table import converter
from tilewright.relay_like import Value


@converter("RFFT2D", takes_operands=True)
def rfft2d(b: FoldingBuilder, x: Operand, lengths: Operand) -> Any:
    sizes = b.integers(lengths.value, "the lengths")
    if len(sizes) != 2 or x.value.type.rank < 2 or x.tensor.dtype != "float32":
        raise ModelError(f"it needs matrices of float32 and two lengths, not {x.value.type} and {list(sizes)}")
    last = x.value.type.rank - 1
    parts = fft(b, [x.value], last, sizes[1], onesided=True)
    return parts if (sizes[0], x.value.shape[-2]) == (1, 1) else fft(b, parts, last - 1, sizes[0])


def _parts(x: Operand) -> tuple[Value, Value]:
    if x.imaginary is None:
        raise ModelError(f"it takes complex numbers, not {x.value.type}")
    return x.value, x.imaginary


converter("COMPLEX_ABS", takes_operands=True)(lambda b, x: hypot(b, *_parts(x)))
converter("REAL", takes_operands=True)(lambda b, x: _parts(x)[0])
converter("IMAG", takes_operands=True)(lambda b, x: _parts(x)[1])
