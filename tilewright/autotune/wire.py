"""Sending tasks to workers. Pickle is used between our own processes only, and never for anything that is stored."""

from __future__ import annotations

import io
import os
import pickle
import select
import struct
import time
from collections.abc import Sequence
from typing import Any

import cloudpickle

from tilewright.runtime.memory import allocate
from tilewright.te import nodes
from tilewright.te.expr import AxisVar
from tilewright.te.index import Compound, Index, Opaque, Var
from tilewright.te.nodes import Call, Const, Holds, IndexValue, Load, Node, Reduce
from tilewright.te.tensor import Tensor, operations

_LENGTH = struct.Struct("<Q")


def dump_expressions(value: Any, outputs: Sequence[Tensor] = ()) -> bytes:
    """Pickle something that holds tensor expressions, and perhaps the functions of a user's intrinsics.

    The stages behind `outputs` go first, producers before readers, so that a long chain of them does not recurse.
    """
    buffer = io.BytesIO()
    _Pickler(buffer).dump((operations(tensor.op for tensor in outputs), value))
    return buffer.getvalue()


def load_expressions(data: bytes) -> Any:
    return pickle.loads(data)[1]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Interned objects are made again by their constructors, so that they are interned where they arrive."""

    def reducer_override(self, thing: Any) -> Any:
        match thing:
            case Const(value):
                return nodes.const, (value, thing.dtype)
            case IndexValue(index):
                return nodes.index_value, (index,)
            case Holds(index):
                return nodes.holds, (index,)
            case Load(source, indices):
                return nodes.load, (source, indices)
            case Call(op, args):
                return _call, (op, args, thing.dtype)
            case Reduce(combiner, sources, axes, position):
                return nodes.reduction, (combiner, sources, axes, position)
            case Index():
                return Index, (dict(thing.terms), thing.const)
            case Compound():
                return _compound, (thing.op, thing.left, thing.right, thing.lo, thing.hi)
            case Opaque():
                return _opaque, (thing.value,)
            case Var():
                links = {"axis": thing.axis} if isinstance(thing, AxisVar) else {}
                return _variable, (type(thing), thing.name, thing.extent, thing.typical, thing.order), (None, links)
            case Tensor():
                # The operation comes afterwards, because its body may read this very tensor.
                return Tensor, (None, thing.position, thing.name, thing.dims, thing.dtype), {"op": thing.op}
        return super().reducer_override(thing)


def _call(op: str, args: tuple[Node, ...], dtype: str) -> Node:
    return nodes.call(op, *args, dtype=dtype)


def _compound(op: str, left: Index, right: Index, lo: float, hi: float) -> Any:
    return Compound.make(op, left, right, lo, hi).atom


def _opaque(value: Node) -> Any:
    return value.as_index().atom


def _variable(kind: type[Var], name: str, extent: Index | None, typical: int, order: tuple[int, int]) -> Var:
    var = kind(name, extent, typical)
    var.order = (0, order[1] - (1 << 62))  # As among themselves, and before any that are made here.
    return var


def send(fd: int, message: Any) -> None:
    """Arrays travel beside the pickle, so that a model's weights are copied on neither side.

    A plugin's target may be of a class that the other side cannot import, which then travels too.
    """
    arrays: list[pickle.PickleBuffer] = []
    parts = [memoryview(cloudpickle.dumps(message, 5, arrays.append)), *(array.raw() for array in arrays)]
    with open(fd, "wb", closefd=False) as pipe:
        pipe.write(_LENGTH.pack(len(parts)))
        for part in parts:
            pipe.write(_LENGTH.pack(part.nbytes))
            pipe.write(part)


def receive(fd: int, deadline: float | None = None) -> Any:
    """The next message. Raises `EOFError` if the other side is gone, and `TimeoutError` at the deadline."""
    if deadline is not None:
        waiting = select.poll()
        waiting.register(fd, select.POLLIN)
        if not waiting.poll(min(max(deadline - time.monotonic(), 0), 1e6) * 1000):
            raise TimeoutError

    def number() -> int:
        return int(_LENGTH.unpack(_read(fd, _LENGTH.size))[0])

    data, *arrays = [_read(fd, number()) for _ in range(number())]
    return pickle.loads(data, buffers=arrays)


def _read(fd: int, size: int) -> memoryview:
    """Into memory as the runtime allocates it, where weights can be used as they lie."""
    data, done = allocate(size).data[:size], 0
    while done < size:
        if (count := os.readv(fd, [data[done:]])) == 0:
            raise EOFError
        done += count
    return data
