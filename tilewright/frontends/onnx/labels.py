"""Strings and maps at a classifier's outputs. The graph gets numbers for them, and Python puts them back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tilewright.runtime.ports import Labels

# These pass the elements of their first input on.
_MOVING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Gather", "ArrayFeatureExtractor")
# The attribute in which each has its strings, and that for numbers.
_SOURCES = {
    "TreeEnsembleClassifier": ("classlabels_strings", "classlabels_int64s"),
    "LinearClassifier": ("classlabels_strings", "classlabels_ints"),
    "SVMClassifier": ("classlabels_strings", "classlabels_ints"),
    "LabelEncoder": ("values_strings", "values_int64s"),
}


def in_numbers(proto: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, Labels]]:
    """The model, or a copy whose outputs are numbers, and what those stand for. What does not fit is left as it is."""
    if not any(_is_text(x) or x.type.HasField("sequence_type") for x in proto.graph.output):
        return proto, {}
    (copy := onnx.ModelProto()).CopyFrom(proto)
    graph, found = copy.graph, {}
    producers = {name: node for node in graph.node for name in node.output}
    reads = Counter([name for node in graph.node for name in node.input] + [x.name for x in graph.output])
    del graph.value_info[:]
    for output in graph.output:
        node = producers.get(output.name)
        if node and node.op_type == "ZipMap" and reads[output.name] == 1 and len(node.attribute) == 1:
            [keys] = node.attribute
            found[output.name] = Labels(_texts(keys.strings) or tuple(keys.ints), are_keys=True)
            node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
            output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, None))
        elif _is_text(output) and (names := _numbered(graph, output.name, producers, reads)):
            found[output.name], output.type.tensor_type.elem_type = Labels(names), TensorProto.INT64
    if not any(entry.domain in ("", "ai.onnx") for entry in copy.opset_import):
        copy.opset_import.append(helper.make_opsetid("", 13))
    return copy, found


def _numbered(graph: onnx.GraphProto, name: str, producers: Any, reads: Counter[str]) -> tuple[str, ...]:
    """The strings that the value is made of, if nothing else sees them. They become their positions."""
    casts: list[onnx.AttributeProto] = []
    while (node := producers.get(name)) and node.op_type in _MOVING and reads[name] == 1 and node.input:
        name, casts = node.input[0], casts + [x for x in node.attribute if x.name == "to"]
    if reads[name] != 1 or any(cast.i != TensorProto.STRING for cast in casts):
        return ()
    names: tuple[str, ...] = ()
    if node and node.op_type in _SOURCES and name == node.output[0]:
        (old, new), given = _SOURCES[node.op_type], {x.name: x for x in node.attribute}
        if old in given and new not in given:
            names = _texts(given[old].strings)
            given[old].CopyFrom(helper.make_attribute(new, list(range(len(names))), attr_type=onnx.AttributeProto.INTS))
            if node.op_type == "LabelEncoder":
                default = given["default_string"].s if "default_string" in given else b"_Unused"
                for attribute in [x for x in node.attribute if x.name.startswith("default")]:
                    node.attribute.remove(attribute)
                node.attribute.append(helper.make_attribute("default_int64", len(names)))
                names += _texts([default])
    for tensor in graph.initializer:
        if (
            tensor.name == name
            and tensor.data_type == TensorProto.STRING
            and np.prod(tensor.dims) == len(tensor.string_data)
        ):
            names = _texts(tensor.string_data)
            tensor.CopyFrom(numpy_helper.from_array(np.arange(len(names)).reshape(tensor.dims), name))
    for cast in casts if names else ():
        cast.i = TensorProto.INT64
    return names


def _is_text(value: onnx.ValueInfoProto) -> bool:
    return bool(value.type.tensor_type.elem_type == TensorProto.STRING)


def _texts(strings: Sequence[bytes]) -> tuple[str, ...]:
    return tuple(each.decode(errors="replace") for each in strings)
