"""Sending tasks to workers. Pickle is used between our own processes only, and never for anything that is stored."""

from __future__ import annotations

import io
import os
import pickle
import select
import struct
import time
from typing import Any

import cloudpickle

from tilewright.te import nodes
from tilewright.te.expr import AxisVar
from tilewright.te.index import Compound, Index, Opaque, Var
from tilewright.te.nodes import Call, Const, Holds, IndexValue, Load, Node, Reduce
from tilewright.te.tensor import Tensor

_LENGTH = struct.Struct("<Q")


def dump_expressions(value: Any) -> bytes:
    """Pickle something that holds tensor expressions, and perhaps the functions of a user's intrinsics."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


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
                return _variable, (type(thing), thing.name, thing.extent, thing.order), (None, links)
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


def _variable(kind: type[Var], name: str, extent: Index | None, order: tuple[int, int]) -> Var:
    var = kind(name, extent)
    var.order = (0, order[1] - (1 << 62))  # As among themselves, and before any that are made here.
    return var


def send(fd: int, message: Any) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    with open(fd, "wb", closefd=False) as pipe:
        pipe.write(_LENGTH.pack(len(data)))
        pipe.write(data)


def receive(fd: int, deadline: float | None = None) -> Any:
    """The next message. Raises `EOFError` if the other side is gone, and `TimeoutError` at the deadline."""
    [size] = _LENGTH.unpack(_read(fd, _LENGTH.size, deadline))
    return pickle.loads(_read(fd, size, None))


def _read(fd: int, size: int, deadline: float | None) -> bytearray:
    data, done = bytearray(size), 0
    waiting = select.poll()
    waiting.register(fd, select.POLLIN)
    while done < size:
        if deadline is not None and not waiting.poll(min(max(deadline - time.monotonic(), 0), 1e6) * 1000):
            raise TimeoutError
        if (count := os.readv(fd, [memoryview(data)[done:]])) == 0:
            raise EOFError
        done += count
    return data
