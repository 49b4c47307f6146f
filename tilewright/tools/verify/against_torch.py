"""A .pt2 file under verification, against PyTorch running its operators one by one."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tilewright.driver.sources import Source
from tilewright.driver.torch_graphs import bind_inputs, calls_of, part_source, without_writes
from tilewright.dtypes import Array
from tilewright.frontends.pytorch.archive import read_archive
from tilewright.frontends.pytorch.decomposing import decomposed
from tilewright.frontends.pytorch.table import operator_name
from tilewright.frontends.pytorch.writes import CHANGES, inputs_of
from tilewright.runtime.tensors import from_tensor, to_tensor
from tilewright.tools.verify.search import Arrays, Step, Subject, running

_VARYING = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)  # Any other input or output is compiled in.


class TorchSubject(Subject):
    """The outputs are checked against the program as it is stored. Nodes are those that the importer sees.

    The buffers that it changes are its last inputs and outputs, as they are the source's.
    """

    def __init__(self, path: Path, source: Source) -> None:
        self.source, self._path, self._stored = source, path, read_archive(path)
        self.framework = f"PyTorch {torch.__version__}, eager"
        self._state = [port.name for port in source.inputs[len(source.inputs) - len(source.state) :]]

    @cached_property
    def _program(self) -> Any:
        return without_writes(decomposed(self._stored))

    def results(self) -> list[str]:
        return [node.name for node in (*_returned(self._program), *_new_buffers(self._program).values())]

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
        program, bound = self._stored, self._bound(self._stored, inputs)
        # A buffer whose new value the program does not return is written in place.
        buffers = _buffers(program) | _new_buffers(program)
        nodes = [*_returned(program), *(buffers[name] for name in self._state)]
        found = self._run(program, bound, [node.name for node in nodes])
        return [from_tensor(x) if isinstance(x := found[n.name], torch.Tensor) else np.asarray(x) for n in nodes]

    def values(self, inputs: Arrays, names: Sequence[str]) -> dict[str, Array]:
        found = self._run(self._program, self._bound(self._program, inputs), names)
        return {name: from_tensor(x) for name, x in found.items() if isinstance(x, torch.Tensor) and not x.is_complex()}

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
                return _copied(next(arrays))
            return next(arrays).item() if isinstance(example, _VARYING) else example

        bound = bind_inputs(program, [argument(node.meta.get("val")) for node in _user_inputs(program)])
        return bound | {node: _copied(inputs[name]) for name, node in _buffers(program).items() if name in self._state}

    def _run(self, program: Any, bound: Mapping[Node, Any], names: Collection[str]) -> dict[str, Any]:
        recorder = _Recorder(program.graph_module, names)
        with running("PyTorch", self._path, Exception), torch.no_grad():  # An operator can raise anything.
            recorder.run(*bound.values(), enable_io_processing=False)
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


def _copied(array: Array) -> torch.Tensor:
    """The program may write to it."""
    tensor: torch.Tensor = to_tensor(np.array(array, array.dtype.newbyteorder("="), order="C"))
    return tensor


def _outputs(program: Any) -> Iterator[tuple[Any, Any]]:
    return zip(program.graph.output_node().args[0], program.graph_signature.output_specs)


def _user_inputs(program: Any) -> list[Node]:
    return [node for node, spec in inputs_of(program) if spec.kind.name == "USER_INPUT"]


def _buffers(program: Any) -> dict[str, Node]:
    return {spec.target: node for node, spec in inputs_of(program) if spec.kind.name != "USER_INPUT"}


def _new_buffers(program: Any) -> dict[str, Node]:
    return {spec.target: node for node, spec in _outputs(program) if spec.kind.name in CHANGES}


def _returned(program: Any) -> list[Node]:
    returned = [x for x, spec in _outputs(program) if spec.kind.name == "USER_OUTPUT"]
    return [x for x in returned if isinstance(x, Node) and isinstance(x.meta.get("val"), _VARYING)]
