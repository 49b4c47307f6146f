"""Turning what a caller passes into arrays that native code can read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import InputError
from tilewright.runtime.ports import Port
from tilewright.runtime.sizing import Dimension, UnmetRequirement
from tilewright.runtime.tensors import from_tensor, is_tensor

LEAST_MISALIGNED = 1 << 20  # Bytes. Smaller arrays are copied to where they load faster.


def to_array(value: Any, name: str, dtype: str) -> Array:
    """A NumPy view of `value`, which must have the given dtype: converting silently would hide mistakes."""
    if isinstance(value, np.ndarray):
        array = value
    elif isinstance(value, np.generic):
        array = np.asarray(value)
    elif hasattr(value, "__dlpack__"):
        try:
            array = from_tensor(value) if is_tensor(value) else np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{name} cannot be read as an array on the CPU: {error}") from None
    else:
        raise InputError(f"{name} must be a NumPy array or a DLPack tensor, not a {type(value).__name__}")
    wanted = dtypes.to_numpy(dtype)
    if array.dtype != wanted and array.dtype.newbyteorder("=") != wanted:
        how = f".to(torch.{dtype})" if is_tensor(value) else f".astype('{dtype}')"
        raise InputError(f"{name} has dtype {array.dtype}, but must be {dtype}; convert it with {how}")
    return array


def is_native(array: Array) -> bool:
    """Kernels load elements from any address. That spares a copy of weights that are mapped from a checkpoint."""
    flags = array.flags
    return flags.c_contiguous and (flags.aligned or array.nbytes >= LEAST_MISALIGNED) and array.dtype.isnative


def to_native(array: Array) -> Array:
    """The array itself if its elements lie as native code expects, and otherwise a copy where they do."""
    return array if is_native(array) else np.array(array, array.dtype.newbyteorder("="), order="C")


def check_shapes(
    ports: Sequence[Port],
    shapes: Mapping[str, tuple[int | None, ...]],
    ranges: Sequence[Dimension] = (),
    *,
    names_bind: bool = True,
) -> dict[str, int]:
    """The size of each dynamic dimension. Refuses shapes that the ports or the ranges do not allow.

    With `names_bind`, inputs that share a dimension must agree on it. A size of None fits anything.
    """
    seen: dict[str, tuple[int, str]] = {}
    limits = {dimension.name: dimension for dimension in ranges}
    for port in ports:
        shape = shapes.get(port.name)
        if shape is None or port.shape is None:
            continue
        if len(shape) != len(port.shape) or any(
            isinstance(d, int) and n not in (d, None) for d, n in zip(port.shape, shape)
        ):
            raise InputError(f"input {port.name!r} has shape {shape}, but the model takes {port}")
        for dim, size in zip(port.shape, shape):
            if not isinstance(dim, str) or size is None:
                continue
            if dim in limits:
                limits[dim].check(size)
            if seen.setdefault(dim, (size, port.name))[0] != size and names_bind:
                first, where = seen[dim]
                raise UnmetRequirement(
                    f"the dimension {dim} is {first} in input {where!r}, but {size} in {port.name!r}"
                )
    return {name: size for name, (size, _) in seen.items()}


def check_names(ports: Sequence[Port], names: Sequence[Any], *, complete: bool = True) -> None:
    known = [port.name for port in ports]
    problems = [f"there is no input {name!r}" for name in names if name not in known]
    problems += [f"input {name!r} is missing" for name in known if complete and name not in names]
    if problems:
        raise InputError(f"{', and '.join(problems)}; the model takes {', '.join(map(str, ports)) or 'no inputs'}")
