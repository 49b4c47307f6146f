"""The fast Fourier transform, as a few matrix products with constant tables.

A transform of `radix * rest` points is `rest` transforms of `radix` points, a twiddle factor for each result, and then
`radix` transforms of `rest` points (Cooley and Tukey). A short transform is one product. The radices are near 16,
which takes more multiplications than radix 2, but far fewer passes over memory, and runs at the speed of a matmul.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, check_table, shape_of
from tilewright.frontends.symbolic.integers import least
from tilewright.relay_like import Value

Parts: TypeAlias = Sequence[Value]  # The real parts, and then any imaginary ones.

LONGEST_TABLE, LARGEST_RADIX = 32, 20  # In points, where the factors of the length allow.
LONGEST_PRIME = 400  # Beyond it, the two longer transforms of Bluestein's method cost less than one table.


def fft(
    b: FoldingBuilder, x: Parts, axis: int, length: int, *, inverse: bool = False, onesided: bool = False
) -> list[Value]:
    """The signal is cut to `length` points, or filled up with zeros. Neither direction divides by the length.

    A one-sided transform takes real numbers to the first half of their spectrum, and its inverse takes that back.
    """
    if (length := operator.index(length)) < 1:
        raise ModelError(f"a transform cannot have {length} points")
    check_table(length, "twiddle factors")
    if onesided and len(x) != 1 + inverse:
        raise ModelError(f"a one-sided transform in this direction takes {'complex' if inverse else 'real'} numbers")
    shape, half, to_real = shape_of(x[0]), length // 2 + 1, inverse and onesided
    used, count = least(shape[axis], half if to_real else length), half if onesided and not inverse else length
    order = [*range(axis), *range(axis + 1, len(shape)), axis]
    batch = [shape[other] for other in order[:-1]]
    rows = [b.reshaped(b.transposed(b.slice_along(part, axis, 0, used), order), (math.prod(batch), used)) for part in x]
    if not isinstance(used, int) or used == 0:
        rows = [b.pad(part, pads=((0, 0), (0, length - used))) for part in rows]
    if to_real:
        points = np.arange(shape_of(rows[0])[1])
        is_paired = 2 * points % length != 0  # Such a point stands for its conjugate too. The others are real.
        rows = [
            b.mul(part, b.constant(weights, part.dtype)) for part, weights in zip(rows, (1 + is_paired, 2 * is_paired))
        ]
    method = _by_factors if max(_primes(length), default=1) <= LONGEST_PRIME else _by_convolution
    result = method(b, rows, length, 1 if inverse else -1, count, 2 - to_real)
    return [b.reordered(b.reshaped(part, (*batch, count)), order) for part in result]


def times(b: FoldingBuilder, x: Parts, y: Parts, multiply: Any = None) -> list[Value]:
    """The product of complex numbers, or of one and a real number. `multiply` may be any bilinear function."""
    products = [[(multiply or b.mul)(left, right) for right in y] for left in x]
    if len(x) == len(y) == 2:
        return [b.sub(products[0][0], products[1][1]), b.add(products[0][1], products[1][0])]
    return [each for row in products for each in row]


def _by_factors(b: FoldingBuilder, x: Parts, length: int, sign: int, count: int, parts: int) -> list[Value]:
    """The first `count` points of the transform of each row, in so many `parts`. Rows may lack their last zeros."""
    (rows, used), dtype, radix = shape_of(x[0]), x[0].dtype, _radix(length)
    if radix == length:
        table = _table(length, sign, used, len(x), count, parts)
        return b.split(b.matmul(b.concat(*x, axis=1), b.constant(table, dtype)), 1, [count] * parts)
    rest = length // radix
    blocks, kept = -(-used // rest), -(-count // radix)
    padded = [b.pad(part, pads=((0, 0), (0, -used % rest))) if used % rest else part for part in x]
    columns = b.reshape(b.concat(*padded, axis=1), shape=(rows, len(x) * blocks, rest))
    mixed = b.matmul(b.constant(_table(radix, sign, blocks, len(x), radix, 2).T, dtype), columns)
    twiddles = _roots(np.outer(np.arange(radix), np.arange(rest)), length, sign)
    turned = times(b, b.split(mixed, 1, [radix] * 2), _constants(b, twiddles, dtype))
    inner = _by_factors(b, [b.reshape(part, shape=(rows * radix, rest)) for part in turned], rest, sign, kept, parts)
    ordered = [b.regroup(part, (rows, radix, kept), (0, 2, 1), (rows, kept * radix)) for part in inner]
    return [b.slice_along(part, 1, 0, count) for part in ordered]


def _by_convolution(b: FoldingBuilder, x: Parts, length: int, sign: int, count: int, parts: int) -> list[Value]:
    """Bluestein's method: since 2nk = n² + k² - (k - n)², a transform is a convolution, which can be made longer."""
    used, dtype = shape_of(x[0])[1], x[0].dtype
    step = 1 << (used + count).bit_length() - 3 if used + count > 8 else 1
    longer = -(-(used + count - 1) // step) * step  # It has no prime factor above 7.
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    wrapped = np.concatenate([chirp[:count], np.zeros(longer - count - used + 1), chirp[used - 1 : 0 : -1]]).conj()
    spectrum = _by_factors(b, times(b, x, _constants(b, chirp[:used], dtype)), longer, -1, longer, 2)
    filtered = times(b, spectrum, _constants(b, np.fft.fft(wrapped) / longer, dtype))
    return times(b, _by_factors(b, filtered, longer, 1, count, 2), _constants(b, chirp[:count], dtype))[:parts]


def _radix(length: int) -> int:
    """The divisor that makes the fewest products most alike in size."""
    if length <= LONGEST_TABLE:
        return length
    ideal = math.log(length) / math.ceil(math.log(length, LARGEST_RADIX) - 1e-9)
    divisors = [n for n in range(2, min(length, LONGEST_PRIME + 1)) if length % n == 0]
    return min(divisors, key=lambda n: abs(math.log(n) - ideal), default=length)


def _primes(length: int) -> list[int]:
    """Its prime factors. Those above `LONGEST_PRIME` are left as one."""
    found = []
    for n in range(2, LONGEST_PRIME + 1):
        while length % n == 0:
            found.append(n)
            length //= n
    return [*found, length]


def _roots(turns: Array, length: int, sign: int) -> Array:
    """Powers of a root of unity. Those on the axes are exact."""
    roots: Array = np.exp(sign * 2j * np.pi * (turns % length) / length)
    return np.where(4 * (turns % length) % length == 0, roots.round(), roots)


def _table(length: int, sign: int, used: int, parts: int, count: int, result_parts: int) -> Array:
    """What each part of each point adds to each part of each point of the result."""
    roots = _roots(np.outer(np.arange(used), np.arange(count)), length, sign)
    table: Array = np.block([[roots.real, roots.imag][:result_parts], [-roots.imag, roots.real][:result_parts]][:parts])
    return table


def _constants(b: FoldingBuilder, numbers: Array, dtype: str) -> list[Value]:
    return [b.constant(numbers.real, dtype), b.constant(numbers.imag, dtype)]
