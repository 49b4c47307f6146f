"""A subgraph that has been read and checked, and how it is built."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.problems import Refusals, blame
from tilewright.frontends.tflite.operands import Operand
from tilewright.frontends.tflite.resources import Resources
from tilewright.frontends.tflite.table import Converter
from tilewright.frontends.tflite.tensors import Tensor
from tilewright.relay_like import Value

LEFT_OUT = -1


@dataclass(frozen=True)
class SourceNode:
    name: str  # An operator has none of its own, so it goes by that of its first output.
    operator: str
    converter: Converter
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any]
    updates: Mapping[int, int]  # The variables that it overwrites, by their position among its inputs.

    @property
    def subgraphs(self) -> list[Subgraph]:
        return [x for x in self.options.values() if isinstance(x, Subgraph)]

    @cached_property
    def assigns(self) -> bool:
        """Whether it may change a resource variable. CALL_ONCE has done so before the first call."""
        inner = (node for graph in self.subgraphs for node in graph.nodes if self.operator != "CALL_ONCE")
        return self.operator == "ASSIGN_VARIABLE" or any(node.assigns for node in inner)


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Tensors go by their numbers. Inputs and outputs are in the subgraph's order, under the signature's names."""

    signature: str | None
    number: int
    inputs: tuple[tuple[str, int], ...]
    outputs: tuple[tuple[str, int], ...]
    nodes: tuple[SourceNode, ...] = field(repr=False)
    tensors: Mapping[int, Tensor] = field(repr=False)

    @cached_property
    def variables(self) -> tuple[tuple[str, int], ...]:
        """The tensors that keep their values from one call to the next."""
        ports, given = {name for name, _ in (*self.inputs, *self.outputs)}, {index for _, index in self.inputs}
        kept = [(x.name, index) for index, x in self.tensors.items() if x.is_state and index not in given]
        return tuple((f"{name}#{index}" if name in ports else name, index) for name, index in kept)

    @cached_property
    def draws(self) -> bool:
        inner = (x for node in self.nodes for x in node.subgraphs)
        return any(node.converter.draws for node in self.nodes) or any(graph.draws for graph in inner)

    def call(self, b: FoldingBuilder, inputs: Sequence[Value], resources: Resources) -> list[Value]:
        """As a branch, a part of a loop, or a decomposition."""
        wanted = [self.tensors[index].dtype for _, index in self.inputs]
        if (found := [x.dtype for x in inputs]) != wanted:
            raise ModelError(f"subgraph {self.number} takes {', '.join(wanted)}, and is given {', '.join(found)}")
        return self.build(b, inputs, [index for _, index in self.outputs], f"subgraph {self.number}", resources)

    def build(
        self, b: FoldingBuilder, inputs: Sequence[Value], outputs: Sequence[int], name: str, resources: Resources
    ) -> list[Value]:
        """These tensors and then the resources that are changing, from the inputs and then the variables.

        `name` is what messages call the subgraph.
        """
        tensors, refusals, sources = self.tensors, Refusals(), b.sources
        known: dict[int, Operand | None] = {LEFT_OUT: None}
        known |= {index: Operand(x, b.constant(x.data)) for index, x in tensors.items() if x.data is not None}
        given = zip([*self.inputs, *self.variables], inputs)
        known |= {index: Operand(tensors[index], value) for (_, index), value in given}
        try:
            for node in self.nodes:
                # Nothing is known about what follows a refused node, so that is passed over.
                if not all(index in known for index in node.inputs):
                    continue
                b.sources = (node.name,)
                # Scales may be extreme, and what overflows with them is caught where it is used.
                with blame(name), refusals.watch(node.name, node.operator), np.errstate(all="ignore"):
                    read, written = [known[index] for index in node.inputs], [tensors[index] for index in node.outputs]
                    if node.assigns:
                        results, resources = node.converter.run_with(b, read, written, node.options, resources)
                    elif node.converter.takes_resources:
                        results, _ = node.converter.run_with(b, read, written, node.options, resources.frozen())
                    else:
                        results, updated = node.converter.run(b, read, written, node.options)
                        known |= {index: updated[position] for position, index in node.updates.items()}
                    known.update(zip(node.outputs, results))
        finally:
            # Also if the import stops at a question, so that the user need not run the model to hear of these.
            refusals.raise_if_any(name)
        b.sources = sources
        return [operand.value for index in outputs if (operand := known[index])] + resources.values
