"""A node's attributes, as the keyword arguments of its converter."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import AttributeProto

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.storage import ExternalData
from tilewright.frontends.onnx.tensors import to_array, to_dense


def check_attributes(node: onnx.NodeProto) -> None:
    """What holds for any operator. A function's references have been resolved by now."""
    seen = set()
    for attribute in node.attribute:
        if attribute.name in seen:
            raise ModelError(f'the attribute "{attribute.name}" is given twice')
        if attribute.ref_attr_name:
            raise ModelError(f'the attribute "{attribute.name}" refers to "{attribute.ref_attr_name}" of no function')
        seen.add(attribute.name)


def attribute_value(attribute: AttributeProto, files: ExternalData) -> Any:
    match attribute.type:
        case AttributeProto.INT | AttributeProto.FLOAT:
            return onnx.helper.get_attribute_value(attribute)
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.INTS | AttributeProto.FLOATS:
            return tuple(onnx.helper.get_attribute_value(attribute))
        case AttributeProto.STRINGS:
            return tuple(text.decode(errors="replace") for text in attribute.strings)
        case AttributeProto.TENSOR:
            return to_array(attribute.t, files)
        case AttributeProto.TENSORS:
            return tuple(to_array(tensor, files) for tensor in attribute.tensors)
        case AttributeProto.SPARSE_TENSOR:
            return to_dense(attribute.sparse_tensor, files)
        case AttributeProto.TYPE_PROTO:
            return onnx.TypeProto.FromString(attribute.tp.SerializeToString())  # A part would keep the whole alive.
    raise UnsupportedError(f"its type {AttributeProto.AttributeType.Name(attribute.type)} is not supported")
