"""A module whose first call prepares the later ones: it makes a table, say, or fills a cache of cross-attention.

One program serves both if a later call, given what the first one leaves, computes just what the first one does.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tilewright.frontends.pytorch.table import attribute, operator_name
from tilewright.frontends.pytorch.tracing import Traced, unsettled
from tilewright.frontends.pytorch.writes import changed_buffers, inputs_of
from tilewright.runtime.tensors import from_tensor

_COPIES = ("aten.clone.default", "aten.alias.default", "aten.detach.default")


def prepared_tensors(name: str, first: Traced, later: Traced) -> dict[str, bool]:
    """Those that only the first call sets and later ones read, each with whether it depends on the inputs.

    Both programs must have been decomposed.
    """
    numbering = _Numbering()
    returned, left, _ = numbering.outputs(first, {})
    changed = changed_buffers(later.program, later.names)
    prepared = {label: number for label, number in left.items() if label not in changed}
    results, updates, read = numbering.outputs(later, prepared)
    if results != returned or any(left.get(label) != number for label, number in updates.items()):
        raise unsettled(name, first)
    return {label: number in numbering.varying for label, number in prepared.items() if label in read}


class _Numbering:
    """Gives one number to the values that are computed alike, in any of several programs."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self.varying: set[int] = set()

    def outputs(self, call: Traced, given: Mapping[str, int]) -> tuple[Any, dict[str, int], set[str]]:
        """The results, the tensors that the call leaves in the module, and the names of those that it reads."""
        program, known, read = call.program, {}, set()
        stored = {**program.state_dict, **program.constants}
        for node, spec in inputs_of(program):
            if spec.kind.name == "USER_INPUT":
                known[node] = self._number(("input", node.name))
                self.varying.add(known[node])
            elif node.users and isinstance(tensor := stored[spec.target], torch.Tensor):
                read.add(name := call.names.get(spec.target, ""))
                key = name or from_tensor(tensor).tobytes(), tensor.shape, tensor.dtype
                known[node] = given[name] if name in given else self._number(key)
        outputs, changed = self._graph(program.graph, known), changed_buffers(program, call.names)
        end = len(outputs) - len(call.created)
        left = dict(zip([*changed, *call.created], [*outputs[: len(changed)], *outputs[end:]]))
        tree = program.module_call_graph[0].signature.out_spec.child(0)
        return (tree, outputs[len(changed) : end]), left, read

    def _graph(self, graph: Any, known: dict[Node, int]) -> list[int]:
        for position, node in enumerate(graph.nodes):
            if node.op == "placeholder":
                known.setdefault(node, self._number(("operand", position)))
            elif node.op == "get_attr":
                held = attribute(node)
                key = tuple(self._graph(held.graph, {})) if hasattr(held, "graph") else from_tensor(held).tobytes()
                known[node] = self._number(key)
            elif node.op == "call_function" and operator_name(node.target) in _COPIES:
                known[node] = known[node.args[0]]
            elif node.op == "call_function":
                operands = map_arg((node.args, node.kwargs), lambda x: f"%{known[x]}")
                known[node] = self._number((operator_name(node.target), repr(operands)))
                if any(known[x] in self.varying for x in node.all_input_nodes):
                    self.varying.add(known[node])
        returned = graph.output_node().args[0]
        returned = returned if isinstance(returned, tuple | list) else [returned]
        return [known[x] if isinstance(x, Node) else self._number(repr(x)) for x in returned]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))
