"""The values of `--input`: `[NAME=]@file.npy`, `file.npz`, or a filled tensor `[NAME=]1x3x224x224xf32=0`."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import InputError
from tilewright.files import note_input
from tilewright.files.arrays import read_arrays
from tilewright.runtime.arrays import check_names
from tilewright.runtime.ports import Port

_SHORT_DTYPES = {
    "i1": "bool",
    "bool": "bool",
    "bf16": "bfloat16",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{short}{bits}": f"int{bits}" for short in ("i", "si") for bits in (8, 16, 32, 64)},
    **{f"{short}{bits}": f"uint{bits}" for short in ("u", "ui") for bits in (8, 16, 32, 64)},
}
_FILLED = re.compile(r"(?P<dims>([0-9]{1,18}x)*)(?P<dtype>[a-z]+[0-9]+|bool)(=(?P<values>[^=@]*))?")


def parse_inputs(flags: Sequence[str], ports: Sequence[Port]) -> dict[str, Array]:
    """Arrays by input name. Those without a name go, in order, to the inputs that no flag names."""
    names = [port.name for port in ports]
    entries = [entry for flag in flags for entry in _parse(flag, names)]
    arrays: dict[str, Array] = {}
    for name, array in entries:
        if name in arrays:
            raise InputError(f"input {name!r} is given twice")
        if name is not None:
            arrays[name] = array
    check_names(ports, list(arrays), complete=False)
    if len(entries) > len(ports):
        raise InputError(f"{len(entries)} inputs are given, but the model takes {', '.join(map(str, ports)) or 'none'}")
    unnamed = [array for name, array in entries if name is None]
    arrays.update(zip([name for name in names if name not in arrays], unnamed))
    return {port.name: _restore_bfloat16(arrays[port.name], port) for port in ports if port.name in arrays}


def note_input_files(flags: Sequence[str]) -> None:
    """They are read only once the model has been compiled, which is late to find that an output would replace one."""
    for _, value in (_split(flag, ()) for flag in flags):
        if _is_file(value):
            note_input(_path(value), "an input")


def _parse(flag: str, names: Sequence[str]) -> list[tuple[str | None, Array]]:
    name, value = _split(flag, names)
    if not _is_file(value):
        return [(name, _fill(value))]
    found = read_arrays(_path(value), "an input")
    if not isinstance(found, dict):
        return [(name, found)]
    if name is None:
        # np.savez calls the arrays that it is given by position arr_0, arr_1 and so on.
        return [(None if key.startswith("arr_") and key not in names else key, array) for key, array in found.items()]
    if name not in found and len(found) != 1:
        raise InputError(f"{value} has no array {name!r}; it has {', '.join(map(repr, found)) or 'none'}")
    return [(name, found[name] if name in found else next(iter(found.values())))]


def _split(flag: str, names: Sequence[str]) -> tuple[str | None, str]:
    """The name, if there is one, and the value. Both may hold `=`, so the model's own names are tried first."""
    cuts = [(flag[:at], flag[at + 1 :]) for at, character in enumerate(flag) if character == "="]
    cuts = [(name, value) for name, value in cuts if _is_file(value) or _FILLED.fullmatch(value)]
    if known := [cut for cut in cuts if cut[0] in names]:
        return known[-1]
    if cuts and not flag.startswith("@") and not os.path.exists(flag):
        return cuts[0]
    return None, flag


def _is_file(value: str) -> bool:
    return value.startswith("@") or value.lower().endswith((".npy", ".npz"))


def _path(value: str) -> Path:
    return Path(os.path.expanduser(value.removeprefix("@")))


def _fill(text: str) -> Array:
    if not (match := _FILLED.fullmatch(text)):
        raise InputError(f"--input takes NAME=@file.npy, file.npz or NAME=1x3x224x224xf32=0, not {text!r}")
    dtype = _SHORT_DTYPES.get(match["dtype"], match["dtype"])
    if dtype not in dtypes.BITS:
        raise InputError(f"--input {text}: the dtype {dtype} is not one of {', '.join(_SHORT_DTYPES)}")
    shape = tuple(map(int, match["dims"].split("x")[:-1]))
    words = re.findall(r"[^\s,\[\]]+", match["values"] or "") or ["0"]
    if len(words) not in (1, math.prod(shape)):
        raise InputError(f"--input {text}: give 1 value or all {math.prod(shape)}, not {len(words)}")
    try:
        with np.errstate(over="ignore"):
            values = np.array([_number(word, dtype) for word in words], dtypes.to_numpy(dtype))
        for word, value in zip(words, values):
            if math.isinf(value) and "inf" not in word.lower():
                raise ValueError(f"{word} is too large for {dtype}")
        return np.full(shape, values[0], values.dtype) if len(words) == 1 else values.reshape(shape)
    except (ValueError, MemoryError) as error:
        raise InputError(f"--input {text}: {error}") from None


def _number(word: str, dtype: str) -> float | int:
    if dtypes.is_float(dtype):
        return float(word)
    low, high = dtypes.integer_range(dtype)
    digits = {"false": "0", "true": "1"}.get(word.lower(), word)
    if not re.fullmatch("[-+]?[0-9]+", digits) or not low <= int(digits) <= high:
        raise ValueError(f"{word} is not a whole number from {low} to {high}, as {dtype} needs")
    return int(digits)


def _restore_bfloat16(array: Array, port: Port) -> Array:
    """The `.npy` format has no name for bfloat16, and stores it as pairs of raw bytes."""
    is_raw = port.dtype == "bfloat16" and array.dtype == np.dtype("V2")
    return array.view(dtypes.to_numpy("bfloat16")) if is_raw else array
