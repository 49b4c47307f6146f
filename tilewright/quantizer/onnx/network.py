"""An ONNX model in a form that is easy to rewrite: sorted nodes, and constants as arrays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx
from onnx import NodeProto, helper, numpy_helper

from tilewright.dtypes import Array
from tilewright.frontends.onnx.ordering import defined_names, read_by_subgraphs, subgraphs, with_inner
from tilewright.frontends.onnx.schemas import domain_name


@dataclass(frozen=True, eq=False)
class Network:
    shell: onnx.ModelProto  # The opsets, metadata, inputs and outputs, with no nodes and none of `constants`.
    nodes: tuple[NodeProto, ...]  # Producers first. Each has a name of its own, but see `absorb`.
    constants: Mapping[str, Array]
    types: Mapping[str, onnx.TypeProto.Tensor]  # Those that ONNX can infer.

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(value.name for value in self.shell.graph.input)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(value.name for value in self.shell.graph.output)

    @cached_property
    def readers(self) -> Mapping[str, list[NodeProto]]:
        found = defaultdict(list)
        for node in self.nodes:
            for name in reads(node):
                found[name].append(node)
        return found

    def sole_reader(self, name: str) -> NodeProto | None:
        """The node that reads a tensor, if nothing else can see it."""
        return self.readers[name][0] if len(self.readers[name]) == 1 and name not in self.outputs else None

    def element_type(self, name: str) -> int:
        """Of a tensor that a node computes. One of which nothing is known is taken for float32."""
        return (name in self.types and self.types[name].elem_type) or onnx.TensorProto.FLOAT

    def to_proto(self, outputs: Sequence[str] | None = None) -> onnx.ModelProto:
        """The model, or one that returns other tensors. What the outputs do not need is left out."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.shell)
        if outputs is not None:
            own = {value.name: value for value in self.shell.graph.output}
            del proto.graph.output[:]
            proto.graph.output.extend(
                own.get(name) or helper.make_tensor_value_info(name, self.element_type(name), None) for name in outputs
            )
        needed, nodes = {value.name for value in proto.graph.output}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(reads(node))
                nodes.append(node)
        proto.graph.node.extend(reversed(nodes))
        for name, array in self.constants.items():
            if name in needed:
                proto.graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))
        return proto


class Names:
    """Hands out names that nothing has yet."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    @classmethod
    def beside(cls, network: Network) -> Names:
        inner = (name for graph in subgraphs(with_inner(network.nodes)) for name in defined_names(graph))
        outer = (name for node in network.nodes for name in (node.name, *node.output))
        return cls([*network.inputs, *network.constants, *outer, *inner])

    def fresh(self, stem: str) -> str:
        name, count = stem, 1
        while name in self._taken:
            name, count = f"{stem}_{count}", count + 1
        self._taken.add(name)
        return name


def kind(node: NodeProto) -> str:
    """The operator. One of another domain never passes for the standard's."""
    return f"{node.domain}.{node.op_type}" if domain_name(node.domain) else str(node.op_type)


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def operand(node: NodeProto, position: int) -> str:
    """Empty if it is left out."""
    return str(node.input[position]) if position < len(node.input) else ""


def reads(node: NodeProto) -> list[str]:
    return [name for name in (*node.input, *read_by_subgraphs(node)) if name]


def rewired(node: NodeProto, inputs: Iterable[str], outputs: Iterable[str], without: Sequence[str] = ()) -> NodeProto:
    """A copy that reads and writes other tensors, less some attributes."""
    kept = [each for each in node.attribute if each.name not in without]
    return NodeProto(
        name=node.name, op_type=node.op_type, domain=node.domain, attribute=kept, input=inputs, output=outputs
    )
