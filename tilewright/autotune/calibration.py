"""Calibration data, in any of the ways that people keep it, as a stream of checked inputs for the model."""

from __future__ import annotations

import math
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import InputError
from tilewright.files.arrays import StoredArray, open_arrays
from tilewright.runtime.arrays import check_names, check_shapes
from tilewright.runtime.ports import Port
from tilewright.runtime.tensors import from_tensor, is_tensor

Batch: TypeAlias = dict[str, Array]  # The inputs of one call of the model.

MAX_KEPT, MAX_KEPT_BYTES = 32, 64 << 20


class Calibration:
    """`first` must be read to its end before anything else is used."""

    def __init__(self, data: Any, ports: Sequence[Port]) -> None:
        if not (_is_whole(data) or isinstance(data, Iterable)) or isinstance(data, bytes):
            raise InputError(
                "the calibration data must be the path of an .npz or .npy file, an array, a dict of arrays by "
                f"input name, or an iterable of those, not a {type(data).__name__}"
            )
        self._data, self._ports = data, ports
        self.count = 0
        self.kept: list[Batch] = []  # A bounded random sample of the batches, in random order.

    def first(self) -> Iterator[Batch]:
        chance = random.Random(0)
        for batch in self._read():
            self.count += 1
            if (place := chance.randrange(self.count)) <= len(self.kept):
                # A generator may fill the same buffer again.
                self.kept.insert(place, {name: array.copy() for name, array in batch.items()})
                while len(self.kept) > MAX_KEPT or (len(self.kept) > 1 and _nbytes(self.kept) > MAX_KEPT_BYTES):
                    self.kept.pop()
            yield batch
        if not self.count:
            raise InputError(f"the calibration data is empty; the model takes {', '.join(map(str, self._ports))}")

    def again(self) -> Iterator[Batch]:
        """All the batches or, if they could be read only once, those that were kept."""
        is_spent = True
        for batch in () if isinstance(self._data, Iterator) else self._read():
            is_spent = False
            yield batch
        if is_spent:
            yield from self.kept

    def _read(self) -> Iterator[Batch]:
        if _is_whole(self._data):
            yield from _batches(self._data, self._ports, "the calibration data", is_batch=False)
        else:
            for n, item in enumerate(self._data):
                yield from _batches(item, self._ports, f"item {n} of the calibration data", is_batch=not _is_path(item))


@dataclass(frozen=True)
class _Stack:
    """The data for one input, and how it is cut up."""

    port: Port
    array: StoredArray | Array
    rows: int  # Along the array's first axis, for each batch.
    shape: tuple[int, ...]  # Of a batch.

    @property
    def batches(self) -> Fraction:
        return Fraction(self.array.shape[0], self.rows)

    def take(self, n: int) -> Array:
        """A last batch that is short is filled up with repeats of its own samples."""
        part = self.array[n * self.rows : (n + 1) * self.rows]
        part = part.reshape(self.shape) if len(part) == self.rows else np.resize(part, self.shape)
        with np.errstate(over="ignore"):
            converted = np.asarray(part, dtypes.to_numpy(self.port.dtype))
        if dtypes.is_float(self.port.dtype):
            problem = "" if np.isfinite(converted).all() else f"NaN, infinity or a number beyond {self.port.dtype}"
        else:
            problem = "" if np.array_equal(converted, part) else f"a number beyond {self.port.dtype}"
        if problem:
            where = f"row {n}" if self.rows == 1 else f"the {len(part)} rows from {n * self.rows}"
            raise InputError(f"input {self.port.name!r} has {problem} in {where}")
        return converted


def _batches(data: Any, ports: Sequence[Port], where: str, *, is_batch: bool) -> Iterator[Batch]:
    if _is_path(data):
        with open_arrays(data, "the calibration data") as arrays:
            yield from _batches(arrays, ports, os.fspath(data), is_batch=False)
        return
    try:
        stacks = [_stack(port, value, is_batch) for port, value in zip(ports, _by_input(data, ports))]
        check_shapes(ports, {stack.port.name: stack.shape for stack in stacks})
        if len({stack.batches for stack in stacks}) > 1:
            counts = ", ".join(f"{stack.array.shape[0]} for {stack.port.name!r}" for stack in stacks)
            raise InputError(f"the inputs have different numbers of samples: {counts}")
        if not any(math.prod(stack.shape) for stack in stacks):
            raise InputError(f"every sample of {', '.join(repr(port.name) for port in ports)} is empty")
        for n in range(math.ceil(stacks[0].batches)):
            yield {stack.port.name: stack.take(n) for stack in stacks}
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _by_input(data: Any, ports: Sequence[Port]) -> Sequence[Any]:
    """Arrays beside the inputs' own, such as labels, are passed over."""
    if isinstance(data, Mapping):
        if all(port.name in data for port in ports):
            return [data[port.name] for port in ports]
        if len(data) == len(ports) == 1 or list(data) == [f"arr_{n}" for n in range(len(ports))]:
            return list(data.values())
        check_names(ports, list(data))
    values = data if isinstance(data, tuple | list) else [data]
    if len(values) != len(ports):
        raise InputError(f"it has {len(values)} arrays, but the model takes {', '.join(map(str, ports))}")
    return values


def _stack(port: Port, value: Any, is_batch: bool) -> _Stack:
    """`is_batch` says that the user has chosen the size of a dynamic first dimension."""
    array = _as_array(port, value)
    rank = len(array.shape if port.shape is None else port.shape)
    if not array.shape or len(array.shape) == rank - 1:  # One sample, without the axis that counts them.
        array = array[:][None] if array.shape else np.reshape(array, 1)  # type: ignore[arg-type]
    if not array.shape[0]:
        raise InputError(f"input {port.name!r} is empty: its shape is {array.shape}")
    if len(array.shape) == rank + 1:
        stack = _Stack(port, array, 1, array.shape[1:])
    else:
        first = port.shape[0] if port.shape else None
        rows = first if isinstance(first, int) and first else array.shape[0] if is_batch else 1
        stack = _Stack(port, array, rows, (rows, *array.shape[1:]))
    try:
        check_shapes([port], {port.name: stack.shape})
    except InputError:
        raise InputError(
            f"input {port.name!r} has shape {tuple(np.shape(value))}, but the model takes {port}; "
            "stack the samples along the first axis"
        ) from None
    return stack


def _as_array(port: Port, value: Any) -> StoredArray | Array:
    if not (isinstance(value, StoredArray) or _is_array(value)):
        raise InputError(f"input {port.name!r} must be an array, not a {type(value).__name__}")
    array = value if isinstance(value, StoredArray) else np.asarray(from_tensor(value) if is_tensor(value) else value)
    # Integers for a float input are most often images that have not been normalised.
    if _family(array.dtype) != _family(dtypes.to_numpy(port.dtype)):
        raise InputError(
            f"input {port.name!r} has dtype {array.dtype}, but the model takes {port.dtype}; "
            "prepare the data as you would to run the model"
        )
    return array


def _family(dtype: np.dtype[Any]) -> str:
    return "f" if dtype.name == "bfloat16" else dtype.kind.replace("u", "i")


def _nbytes(batches: Iterable[Batch]) -> int:
    return sum(array.nbytes for batch in batches for array in batch.values())


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def _is_array(data: Any) -> bool:
    return hasattr(data, "__array__")


def _is_whole(data: Any) -> bool:
    return _is_path(data) or _is_array(data) or isinstance(data, Mapping)
