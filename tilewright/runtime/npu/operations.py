"""What the vector unit computes. Each result is that of the CPU target, but for the last bits of transcendentals.

An operation's place in its table is its number in the encoding, so new ones go at the end.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.runtime.npu.isa import ITEMSIZES, InstructionError

TABLE_ENTRIES = 256
_ONES = np.float32(1.5 * 2**23)  # Around this float32, the last bit is worth 1.
_ADD_HEADROOM = 20

ANY = tuple(ITEMSIZES)
BOOL, FLOAT32, FLOAT64 = ("bool",), ("float32",), ("float64",)
FLOATS = FLOAT32 + FLOAT64
INTEGERS = tuple(filter(dtypes.is_integer, ANY))
WORDS = tuple(dtype for dtype in INTEGERS if ITEMSIZES[dtype] <= 4)  # A fused operation reads these as int32.
QUANTIZED = tuple(dtype for dtype in INTEGERS if ITEMSIZES[dtype] <= 2)


@dataclass(frozen=True)
class VectorOp:
    compute: Callable[..., Any]
    types: tuple[tuple[str, ...], ...]  # The dtypes that the target may have, and then each operand.
    alike: tuple[int, ...] = ()  # The places in `types` that must have one dtype.
    cycles: int = 1  # For one row of lanes.
    fused: bool = False

    @property
    def arity(self) -> int:
        return len(self.types) - 1


def evaluate(name: str, operands: list[Array], dtype: str) -> Any:
    """The result of an operation. Assigning it to an array of `dtype` wraps it."""
    op = VECTOR_OPS[name]
    if op.fused:
        operands = [x if x.dtype.kind == "f" else x.astype(np.int32, copy=False) for x in operands]
    return op.compute(*operands, dtype) if name in ("copy", "bitcast") else op.compute(*operands)


def reduce(name: str, target: Array, source: Array) -> Any:
    """Combines `source` into `target`, whose extent is 1 along the reduced axes."""
    combine = REDUCE_OPS[name]
    axes = tuple(axis for axis in range(source.ndim) if target.shape[axis] != source.shape[axis])
    if target.dtype.kind != "f" or name in ("min", "max"):
        return combine(target, combine.reduce(source, axes, target.dtype, keepdims=True))
    # The order decides how floats round, and NumPy's `reduce` picks its own.
    terms = np.moveaxis(source, axes, range(len(axes))).reshape(-1, *target.shape)
    return combine.accumulate(np.concatenate([target[None], terms]))[-1]


@lru_cache(maxsize=4096)
def check_types(name: str, types: tuple[str, ...]) -> None:
    """`types` are the dtypes of the target and of each operand."""
    op = VECTOR_OPS[name]
    if len(types) != len(op.types):
        raise InstructionError(f"{name} takes {op.arity} operands, not {len(types) - 1}")
    roles = ["the target", *(f"operand {n + 1}" for n in range(op.arity))]
    for role, dtype, allowed in zip(roles, types, op.types):
        if dtype not in allowed:
            raise InstructionError(f"{role} of {name} is {dtype}, not one of {', '.join(allowed)}")
    if len({types[n] for n in op.alike}) > 1:
        found = ", ".join(f"{roles[n]} is {types[n]}" for n in op.alike)
        raise InstructionError(f"{name} needs one dtype where {found}; copy converts")
    if name == "bitcast" and ITEMSIZES[types[0]] != ITEMSIZES[types[1]]:
        raise InstructionError(f"bitcast needs dtypes of one size, not {types[1]} and {types[0]}")


def _rounded(x: Array, least: Array, most: Array, zero: Array, *, away: bool = False) -> Any:
    x = np.where(x > least, x, least)
    x = np.where(x < most, x, most)
    if away:
        almost_half = np.nextafter(*np.array([0.5, 0], x.dtype))
        x = np.trunc(x + np.where(x < 0, -almost_half, almost_half))
    # The addition rounds halves to even, and leaves the integer in the low 16 bits.
    return (x.astype(np.float32) + _ONES).view(np.int32) + zero


def _requantize(x: Array, bias: Array, scale: Array, *ends: Array, away: bool = False) -> Any:
    return _rounded((x + bias).astype(scale.dtype) * scale, *ends, away=away)


def _scaled(x: Array, multiplier: Array, right: Array, mask: Array) -> Any:
    x = ((x.astype(np.int64) * multiplier + (1 << 30)) >> 31).astype(np.int32)
    return (x >> right) + ((x & mask) > (mask >> 1) - (x >> 31))


def _rescale(x: Array, left: Array, *scale: Array) -> Any:
    return _scaled(x * left, *scale)


def _requantize_twice(x: Array, bias: Array, *rest: Array) -> Any:
    *scale, zero, low, high = rest
    return np.minimum(np.maximum(_rescale(x + bias, *scale) + zero, low), high)


def _add_float32(*operands: Array) -> Any:
    a, b = ((x - zero).astype(np.float32) * scale for x, zero, scale in (operands[:3], operands[3:6]))
    return _rounded(a + b, *operands[6:])


def _add_fixed(*operands: Array) -> Any:
    a, b = (_scaled((x - zero) << _ADD_HEADROOM, *scale) for x, zero, *scale in (operands[:5], operands[5:10]))
    return _requantize_twice(a, b, *operands[10:])


def _plain(compute: Callable[..., Any], arity: int, types: tuple[str, ...], cycles: int = 1) -> VectorOp:
    return VectorOp(compute, (types,) * (arity + 1), tuple(range(arity + 1)), cycles)


def _comparison(compute: Callable[..., Any]) -> VectorOp:
    return VectorOp(compute, (BOOL, ANY, ANY), (1, 2))


def _transcendental(compute: Callable[..., Any], arity: int = 1) -> VectorOp:
    """By way of float64, so that a float32 result hardly depends on which kernels the host's NumPy has."""
    return _plain(lambda *operands: compute(*(x.astype(np.float64) for x in operands)), arity, FLOATS, 4)


def _fused(compute: Callable[..., Any], *types: tuple[str, ...], alike: tuple[int, ...] = ()) -> VectorOp:
    return VectorOp(compute, types, alike, fused=True)


_NUMBERS, _BITS = INTEGERS + FLOATS, BOOL + INTEGERS
VECTOR_OPS = {
    "copy": VectorOp(dtypes.cast, (ANY, ANY)),
    "bitcast": VectorOp(lambda x, dtype: x.copy().view(dtype), (_NUMBERS, _NUMBERS)),
    "select": VectorOp(np.where, (ANY, BOOL, ANY, ANY), (0, 2, 3)),
    "add": _plain(np.add, 2, _NUMBERS),
    "sub": _plain(np.subtract, 2, _NUMBERS),
    "mul": _plain(np.multiply, 2, _NUMBERS),
    "div": _plain(np.divide, 2, FLOATS, 4),
    "floordiv": _plain(np.floor_divide, 2, _NUMBERS, 4),
    "floormod": _plain(np.mod, 2, _NUMBERS, 4),
    "truncdiv": _plain(lambda a, b: np.floor_divide(a - np.fmod(a, b), b), 2, INTEGERS, 4),
    "truncmod": _plain(np.fmod, 2, _NUMBERS, 4),
    "pow": _transcendental(np.power, 2),
    "min": _plain(np.minimum, 2, ANY),
    "max": _plain(np.maximum, 2, ANY),
    "neg": _plain(np.negative, 1, _NUMBERS),
    "abs": _plain(np.abs, 1, _NUMBERS),
    "bit_and": _plain(np.bitwise_and, 2, _BITS),
    "bit_or": _plain(np.bitwise_or, 2, _BITS),
    "bit_xor": _plain(np.bitwise_xor, 2, _BITS),
    "shl": _plain(np.left_shift, 2, INTEGERS),
    "shr": _plain(np.right_shift, 2, INTEGERS),
    "lt": _comparison(np.less),
    "le": _comparison(np.less_equal),
    "eq": _comparison(np.equal),
    "ne": _comparison(np.not_equal),
    "and": _plain(np.logical_and, 2, BOOL),
    "or": _plain(np.logical_or, 2, BOOL),
    "not": _plain(np.logical_not, 1, BOOL),
    "exp": _transcendental(np.exp),
    "log": _transcendental(np.log),
    "sqrt": _plain(np.sqrt, 1, FLOATS, 4),
    "tanh": _transcendental(np.tanh),
    "erf": _transcendental(np.vectorize(math.erf, otypes=[np.float64])),
    "sin": _transcendental(np.sin),
    "cos": _transcendental(np.cos),
    "floor": _plain(np.floor, 1, FLOATS),
    "ceil": _plain(np.ceil, 1, FLOATS),
    "trunc": _plain(np.trunc, 1, FLOATS),
    "round": _plain(np.rint, 1, FLOATS),
    "lookup": VectorOp(np.take, (ANY, ANY, ("uint8",)), (0, 1)),
    "round_even": _fused(_rounded, QUANTIZED, *[FLOATS] * 3, WORDS, alike=(1, 2, 3)),
    "round_away": _fused(partial(_rounded, away=True), QUANTIZED, *[FLOATS] * 3, WORDS, alike=(1, 2, 3)),
    "requantize_float32": _fused(_requantize, QUANTIZED, WORDS, WORDS, *[FLOAT32] * 3, WORDS),
    "requantize_once": _fused(partial(_requantize, away=True), QUANTIZED, WORDS, WORDS, *[FLOAT64] * 3, WORDS),
    "rescale": _fused(_rescale, INTEGERS, *[WORDS] * 5),
    "requantize_twice": _fused(_requantize_twice, INTEGERS, *[WORDS] * 9),
    "add_float32": _fused(_add_float32, QUANTIZED, *[WORDS, WORDS, FLOAT32] * 2, FLOAT32, FLOAT32, WORDS),
    "add_fixed": _fused(_add_fixed, INTEGERS, *[WORDS] * 17),
}
REDUCE_OPS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
