"""MLIR's types and attributes as plain Python values."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import MAX_ELEMENTS
from tilewright.frontends.stablehlo.blocks import Declared

MAX_RANK = 16

_DTYPES = {
    "i1": "bool",
    "bf16": "bfloat16",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{sign}i{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
# The fields of these count as attributes of the operation.
_RECORDS: tuple[Any, ...] = (
    stablehlo.ConvDimensionNumbers,
    stablehlo.DotDimensionNumbers,
    stablehlo.GatherDimensionNumbers,
    stablehlo.ScatterDimensionNumbers,
)
_CHOICES: tuple[Any, ...] = (stablehlo.ComparisonDirectionAttr, stablehlo.ComparisonTypeAttr)
_NESTED = ("composite_attributes", "mhlo.attributes")
_HEX_STRING = re.compile(r'"0x([0-9A-F]*)"')


def read_type(type_: Any) -> Declared:
    if not isinstance(type_, ir.RankedTensorType) or str(type_.element_type) not in _DTYPES:
        raise UnsupportedError(f"the type {type_} is not supported")
    if type_.rank > MAX_RANK:
        raise UnsupportedError(f"a tensor has {type_.rank} dimensions; the limit is {MAX_RANK}")
    if math.prod(max(size, 1) for size in type_.shape) > MAX_ELEMENTS:
        raise ModelError(f"the type {type_} is too large; the limit is {MAX_ELEMENTS} elements")
    return Declared(tuple(None if size < 0 else size for size in type_.shape), _DTYPES[str(type_.element_type)])


def read_attributes(attributes: Any) -> dict[str, Any]:
    """Those with a dialect's prefix are left out. In MLIR they are notes, which do not change what is computed."""
    found: dict[str, Any] = {}
    for name, attribute in named(attributes).items():
        if record := next((each for each in _RECORDS if each.isinstance(attribute)), None):
            fields = [field for field, kind in vars(record).items() if isinstance(kind, property)]
            found |= {field: _plain(getattr(record(attribute), field)) for field in fields}
        elif name in _NESTED and isinstance(attribute, ir.DictAttr):
            found |= {inner: _read(each) for inner, each in named(attribute).items()}
        elif "." not in name and not _is_default_accuracy(attribute):
            found[name] = _read(attribute)
    return found


def named(attributes: Any) -> dict[str, Any]:
    return {(each := attributes[n]).name: each.attr for n in range(len(attributes))}


def read_resource(constant: Any) -> Array:
    """The value of a constant that is stored apart. The bindings show such data only to the printer."""
    copy, declared = constant.clone(ip=False), read_type(constant.result.type)
    found = _HEX_STRING.search(copy.get_asm().partition("dialect_resources")[2])
    copy.erase()
    if found is None:
        raise ModelError(f"the data of {constant.attributes['value']} is not in the file")
    return _from_bytes(bytes.fromhex(found[1])[4:], declared)  # The first four bytes are its alignment.


def _is_default_accuracy(attribute: Any) -> bool:
    accuracy: Any = stablehlo.ResultAccuracyAttr
    return bool(accuracy.isinstance(attribute) and accuracy(attribute).mode == "DEFAULT")


def _plain(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _read(attribute: Any) -> Any:
    """What has no plain form is its text."""
    match attribute:
        case ir.BoolAttr() | ir.IntegerAttr() | ir.FloatAttr() | ir.FlatSymbolRefAttr():
            return attribute.value
        case ir.StringAttr():
            return attribute.value_bytes.decode(errors="replace")
        case ir.DenseI64ArrayAttr() | ir.DenseBoolArrayAttr():
            return tuple(attribute)
        case ir.ArrayAttr():
            return tuple(map(_read, attribute))
        case ir.DenseElementsAttr():
            return _read_elements(attribute)
    choice = next((each for each in _CHOICES if each.isinstance(attribute)), None)
    return choice(attribute).value if choice else str(attribute)


def _read_elements(attribute: Any) -> Array:
    """One number that fills a tensor is stored once, with strides of zero."""
    declared = read_type(attribute.type)
    if declared.dtype != "bfloat16":
        view = np.asarray(memoryview(attribute))
        stored = np.array(view[(0,) * view.ndim] if attribute.is_splat else view, dtypes.to_numpy(declared.dtype))
    elif attribute.is_splat:
        stored = dtypes.convert(attribute.get_splat_value().value, "bfloat16")
    else:
        stored = _from_bytes(_printed_bfloat16(str(attribute)), declared)
    stored.flags.writeable = False
    return np.broadcast_to(stored, declared.sizes)


def _printed_bfloat16(text: str) -> bytes:
    """Python's buffers have no bfloat16. MLIR prints many numbers as their bytes, and a NaN or infinity as its bits."""
    if found := _HEX_STRING.search(text):
        return bytes.fromhex(found[1])
    words = re.findall(r"[-+.\w]+", text[text.index("<") : text.index(">")])
    return b"".join(
        (np.array(int(word, 16), np.uint16) if "x" in word else dtypes.convert(float(word), "bfloat16")).tobytes()
        for word in words
    )


def _from_bytes(content: bytes, declared: Declared) -> Array:
    if len(content) != math.prod(declared.sizes) * dtypes.itemsize(declared.dtype):
        raise ModelError(f"{len(content)} bytes are not the data of a {declared}")
    if declared.dtype == "bool":
        return np.frombuffer(content, np.uint8).reshape(declared.sizes).astype(bool)
    return np.frombuffer(content, dtypes.to_numpy(declared.dtype)).reshape(declared.sizes)
