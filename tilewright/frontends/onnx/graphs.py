"""An ONNX graph that has been read and checked: the model's own, an attribute of a node, or a function's body.

These hold nothing of the protobuf, which would keep all of that in memory.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.onnx.table import Converter
from tilewright.frontends.problems import Refusals, blame
from tilewright.relay_like import Value


@dataclass(frozen=True)
class SourceNode:
    name: str
    operator: str  # As messages show it.
    converter: Converter
    inputs: tuple[str, ...]  # An empty name is an optional input or output that is left out.
    outputs: tuple[str, ...]
    keywords: Mapping[str, Any]
    captures: tuple[str, ...] = ()  # The outer values that its graphs read.

    @property
    def reads(self) -> list[str]:
        return [name for name in (*self.inputs, *self.captures) if name]


@dataclass(frozen=True, eq=False)
class SourceGraph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    captures: tuple[str, ...]  # What it reads of the enclosing graphs.
    # Of a node's graph: each output's shape, with 0 for a dynamic size, and its dtype.
    declared: tuple[tuple[tuple[int, ...], str], ...]
    inlined: bool  # Whether it is, or lies in, a function's body, whose nodes go by the name of the calling node.
    nodes: tuple[SourceNode, ...] = field(repr=False)
    weights: Mapping[str, Value] = field(repr=False)
    reads: Mapping[str, int] = field(repr=False)  # How often nodes and outputs use each value.

    @cached_property
    def draws(self) -> bool:
        bodies = [x for node in self.nodes for x in node.keywords.values() if isinstance(x, SourceGraph)]
        return any(node.converter.draws for node in self.nodes) or any(body.draws for body in bodies)

    def build(self, b: FoldingBuilder, inputs: Sequence[Any], captured: Mapping[str, Any], name: str = "") -> list[Any]:
        """Add the graph's nodes to `b`, and return its outputs. `name` is the model's, if this is its own graph."""
        if len(inputs) != len(self.inputs):
            raise ModelError(f"its graph takes {len(self.inputs)} inputs, and is given {len(inputs)}")
        values = {**{each: captured[each] for each in self.captures}, **self.weights, **dict(zip(self.inputs, inputs))}
        refusals, caller = Refusals(), b.sources
        try:
            for node in self.nodes:
                # Nothing is known about what follows a refused node, so that is passed over.
                if all(each in values for each in node.reads):
                    b.sources = caller if self.inlined else (*caller[:1], node.name)
                    with blame(name), refusals.watch(node.name, node.operator):
                        self._convert(node, b, values)
        finally:
            b.sources = caller
            # Also if the import stops at a question, so that the user need not run the model to hear of these.
            if name:
                refusals.raise_if_any(name)
            refusals.pass_up(self.inlined)
        return [values[each] for each in self.outputs]

    def _convert(self, node: SourceNode, b: FoldingBuilder, values: dict[str, Any]) -> None:
        keywords = dict(node.keywords)
        if "captured" in node.converter.keywords:
            keywords["captured"] = {name: values[name] for name in node.captures}
        results = node.converter.run(b, [values[name] if name else None for name in node.inputs], keywords)
        for position, name in enumerate(node.outputs):
            if name in self.reads:
                if position >= len(results) or results[position] is None:
                    raise UnsupportedError(f"its output number {position + 1} is used, but not supported")
                values[name] = results[position]
