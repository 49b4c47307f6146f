"""The constants that `packed_matmul` and `packed_gather` read, and how whole numbers become them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.relay_like.builder import GraphBuilder
from tilewright.relay_like.graph import Value
from tilewright.te.fields import WIDTHS


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """A matrix [K, N], of which K is `depth`."""

    operands: tuple[Value, ...]  # The weights, the scales, and any zero points.
    depth: int
    bits: int
    group: int | None

    def multiply(self, b: GraphBuilder, x: Value) -> Any:
        return b.packed_matmul(x, *self.operands, bits=self.bits, group=self.group)

    def look_up(self, b: GraphBuilder, indices: Value) -> Any:
        """Columns, each of which lies together in memory. `use_packed` undoes that where it saves a copy."""
        turned = [_constant(np.asarray(x.data).T, x.name) for x in self.operands]
        return b.packed_gather(indices, *turned, length=self.depth, bits=self.bits, group=self.group, axis=0)


def pack_matrix(steps: Array, scales: Array, zeros: Array, group: int | None, name: str = "") -> PackedMatrix:
    """The smallest exact form of `(steps - zeros) * scales`.

    `steps` are bytes [K, N], and the other two broadcast to [groups, N]. The width follows from the values, so it does
    not matter how a format stored them.
    """
    depth, columns = steps.shape
    group = group if group and group < depth else None
    shape = -(-depth // group) if group else 1, columns
    low, high = (int(steps.min()), int(steps.max())) if steps.size else (0, 0)
    bits = _width(low, high, signed=steps.dtype == np.int8) or 8
    parameters = {"scales": _narrowest(scales) if group else scales.astype(np.float32, copy=False), "zeros": zeros}
    # One zero point for all is taken off here, and not by every run.
    zero = zeros.flat[0].item() if zeros.size else 0
    if (zeros == zero).all() and float(zero).is_integer():
        centred = _width(low - int(zero), high - int(zero), signed=True)
        if centred and centred <= bits:
            steps = steps.view(np.uint8) - np.uint8(int(zero) % 256) if zero else steps
            steps, bits, zero = steps.view(np.int8), centred, 0
        if zero == 0:
            del parameters["zeros"]
    others = [_constant(np.broadcast_to(x, shape), name and f"{name}.{role}") for role, x in parameters.items()]
    fills_words = bits < 8 and all(length % (32 // bits) == 0 for length in (depth, group or depth))
    packed = _in_words(steps, bits) if fills_words else pack_fields(steps, bits)
    return PackedMatrix((_constant(packed, name), *others), depth, bits, group)


def _in_words(steps: Array, bits: int) -> Array:
    per_word, columns = 32 // bits, steps.shape[1]
    fields = steps.reshape(len(steps) // per_word, per_word // 4, 4, columns)
    [packed] = pack_fields(fields.swapaxes(0, 1), bits)
    words = np.stack(packed.swapaxes(0, 1), axis=-1)
    return words.view("<i4" if steps.dtype == np.int8 else "<u4")[..., 0]


def _narrowest(scales: Array) -> Array:
    """In the first dtype that holds them all exactly."""
    with np.errstate(over="ignore"):
        forms = (scales.astype(dtypes.to_numpy(dtype)) for dtype in ("bfloat16", "float16"))
        return next((x for x in forms if np.array_equal(x.astype(np.float32), scales)), scales.astype(np.float32))


def pack_fields(steps: Array, bits: int) -> Array:
    """`8 // bits` consecutive bytes along the first axis in each byte, the first in its lowest bits."""
    if bits == 8:
        return steps
    per_byte, mask, fields = 8 // bits, (1 << bits) - 1, steps.view(np.uint8)
    packed = fields[::per_byte] & mask
    for place in range(1, per_byte):
        part = fields[place::per_byte]
        packed[: len(part)] |= (part & mask) << place * bits
    return packed.view(steps.dtype)


def unpack_fields(packed: Array, bits: int) -> Array:
    """A byte for each field along the last axis. Fields are signed if the bytes are."""
    if bits == 8:
        return packed
    fields = np.empty((*packed.shape, 8 // bits), packed.dtype)
    for place in range(8 // bits):
        fields[..., place] = (packed << 8 - bits * (place + 1)) >> 8 - bits
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def _width(low: int, high: int, *, signed: bool) -> int | None:
    def holds(bits: int) -> bool:
        least = -(1 << bits - 1) if signed else 0
        return least <= low and high < least + (1 << bits)

    return next(filter(holds, WIDTHS), None)


def _constant(array: Array, name: str) -> Value:
    view = array.view()
    view.flags.writeable = False
    return GraphBuilder().constant(view, name=name)
