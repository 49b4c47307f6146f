"""Random bits, as a pure function of a key and a counter. The state that advances is the graph's own."""

from __future__ import annotations

from typing import Any

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import to_sizes
from tilewright.relay_like.ops.stages import stage
from tilewright.relay_like.registry import operator
from tilewright.te.expr import Size

# Of Threefry-2x32, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


@operator
def random_bits(generator: te.Tensor, *, shape: tuple[Size, ...]) -> te.Tensor:
    """Element `n`, in row-major order, is the uint64 that 20 rounds of Threefry-2x32 make of `counter + n`.

    `generator` is the key and the counter. The low half of each number is the cipher's first word.
    """
    if generator.dtype != "int64" or list(generator.shape) != [2]:
        raise ModelError("the generator must be two int64")
    dims = to_sizes("shape", shape)

    def element(*index: te.Expr) -> Any:
        number: Any = te.const(0, "int64")
        for at, size in zip(index, dims):
            number = number * size + at
        low, high = _threefry(*_words(generator[0]), *_words(generator[1] + number))
        return low.astype("uint64") | (high.astype("uint64") << 32)

    return stage("random_bits", dims, element)


def _words(x: te.Expr) -> tuple[te.Expr, te.Expr]:
    return x.astype("uint32"), (x >> 32).astype("uint32")


def _threefry(first: te.Expr, second: te.Expr, x: te.Expr, y: te.Expr) -> tuple[te.Expr, te.Expr]:
    keys = first, second, first ^ second ^ _PARITY
    x, y = x + first, y + second
    for turn in range(1, 6):
        for bits in _ROTATIONS[1 - turn % 2]:
            x = x + y
            y = ((y << bits) | (y >> (32 - bits))) ^ x
        x, y = x + keys[turn % 3], y + (keys[(turn + 1) % 3] + turn)
    return x, y
