"""A .pt2 file under verification, against PyTorch running its operators one by one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tilewright.driver.sources import Source
from tilewright.driver.torch_graphs import bind_inputs, calls_of, part_source, without_writes
from tilewright.driver.verify_search import Arrays, Step, Subject, cause_of
from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.frontends.pytorch.archive import read_archive
from tilewright.frontends.pytorch.decomposing import decomposed
from tilewright.frontends.pytorch.table import operator_name
from tilewright.runtime.tensors import from_tensor, to_tensor

_VARYING = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)  # Any other input or output is compiled in.


class TorchSubject(Subject):
    """The outputs are checked against the program as it is stored. Nodes are those that the importer sees."""

    def __init__(self, path: Path, source: Source) -> None:
        self.source, self._path, self._stored = source, path, read_archive(path)
        self.framework = f"PyTorch {torch.__version__}, eager"

    @cached_property
    def _program(self) -> Any:
        return without_writes(decomposed(self._stored))

    def results(self) -> list[str]:
        return [node.name for node in _returned(self._program)]

    def steps(self) -> list[Step]:
        # The items of a result with several are taken out by nodes of their own, which stand for it here.
        steps: dict[Node, Step] = {}
        for node in calls_of(self._program):
            if (operator := operator_name(node.target)) == "operator.getitem" and node.args[0] in steps:
                step = steps[parent := node.all_input_nodes[0]]
                steps[parent] = Step(step.name, step.operator, step.reads, (*step.writes, node.name))
            else:
                steps[node] = Step(node.name, operator, tuple(x.name for x in node.all_input_nodes), (node.name,))
        return list(steps.values())

    def outputs(self, inputs: Arrays) -> list[Array]:
        names = [node.name for node in _returned(self._stored)]
        found = self._run(self._stored, inputs, names)
        return [from_tensor(x) if isinstance(x := found[name], torch.Tensor) else np.asarray(x) for name in names]

    def values(self, inputs: Arrays, names: Sequence[str]) -> dict[str, Array]:
        found = self._run(self._program, inputs, names)
        return {name: from_tensor(x) for name, x in found.items() if isinstance(x, torch.Tensor)}

    def exposing(self, inputs: Arrays, names: Sequence[str]) -> tuple[Source, Arrays]:
        program = self._program
        bound, nodes = self._bound(program, inputs), {node.name: node for node in program.graph.nodes}
        varying = [node for node in _user_inputs(program) if isinstance(bound[node], torch.Tensor)]
        constants = {node: value for node, value in bound.items() if node not in varying}
        source = part_source(calls_of(program), [nodes[name] for name in names], constants)
        return source, {port.name: from_tensor(bound[nodes[port.name]]) for port in source.inputs}

    def _bound(self, program: Any, inputs: Arrays) -> dict[Node, Any]:
        arrays = (inputs[port.name] for port in self.source.inputs)

        def argument(example: Any) -> Any:
            if isinstance(example, torch.Tensor):
                array = next(arrays)
                return to_tensor(np.array(array, array.dtype.newbyteorder("="), order="C"))
            return next(arrays).item() if isinstance(example, _VARYING) else example

        return bind_inputs(program, [argument(node.meta.get("val")) for node in _user_inputs(program)])

    def _run(self, program: Any, inputs: Arrays, names: Collection[str]) -> dict[str, Any]:
        recorder = _Recorder(program.graph_module, names)
        try:
            with torch.no_grad():
                recorder.run(*self._bound(program, inputs).values(), enable_io_processing=False)
        except Exception as error:  # An operator can raise anything.
            raise ModelError(f"PyTorch cannot run {self._path}: {cause_of(error)}") from None
        return recorder.found


class _Recorder(torch.fx.Interpreter):
    def __init__(self, module: Any, names: Collection[str]) -> None:
        super().__init__(module)
        self._names = frozenset(names)
        self.found: dict[str, Any] = {}

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        if n.name in self._names:
            self.found[n.name] = result
        return result


def _user_inputs(program: Any) -> list[Node]:
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    return [node for node, spec in specs if spec.kind.name == "USER_INPUT"]


def _returned(program: Any) -> list[Node]:
    returned = program.graph.output_node().args[0]
    return [x for x in returned if isinstance(x, Node) and isinstance(x.meta.get("val"), _VARYING)]
