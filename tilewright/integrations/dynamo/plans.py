"""Dividing a traced program between Tilewright and PyTorch, and running the parts in order."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeAlias

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tilewright.driver.compile import Compiler
from tilewright.driver.sources import Source, static_shapes
from tilewright.driver.torch_graphs import bind_inputs, calls_of, part_source
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.pytorch.expectations import is_static
from tilewright.frontends.pytorch.table import attribute, is_supported, operator_name
from tilewright.integrations.dynamo.layouts import check_own_memory, with_strides
from tilewright.integrations.dynamo.sizes import Values
from tilewright.integrations.dynamo.tracing import Trace
from tilewright.runtime.model import Model, first_program
from tilewright.runtime.tensors import from_tensor, to_tensor

REFUSALS = (UnsupportedError, ModelError)

# A node, and those that take its results out of a list. They always stay together, so only tensors cross over.
Group: TypeAlias = Sequence[Node]


@dataclass(frozen=True, eq=False)
class _Compiled:
    model: Model
    reads: Sequence[Node]
    writes: Sequence[Node]

    def run(self, values: dict[Node, Any]) -> None:
        results = self.model.run({node.name: _as_input(values[node]) for node in self.reads})
        values.update(zip(self.writes, [x if torch.is_tensor(x) else to_tensor(x) for x in results]))


def _as_input(tensor: Any) -> Any:
    """On the CPU, a call with arrays is the quickest."""
    return tensor if tensor.is_cuda else from_tensor(tensor)


@dataclass(frozen=True, eq=False)
class _Eager:
    node: Any
    reads: Sequence[Node]

    def run(self, values: dict[Node, Any]) -> None:
        def operand(x: Node) -> Any:
            if x.op == "get_attr":
                return attribute(x)
            # The program was traced for these strides, and may take views that need them.
            return with_strides(values[x], x.meta["val"].stride()) if is_static(x.meta.get("val")) else values[x]

        args, kwargs = map_arg(self.node.args, operand), map_arg(self.node.kwargs, operand)
        values[self.node] = self.node.target(*args, **kwargs)


class Plan:
    _inputs: dict[Node, int]  # The position of each among the arguments.
    _literals: dict[Node, Any]  # Tensors that are written out in the code.
    _outputs: list[Node]

    def __init__(self, trace: Trace, arguments: Sequence[Any], weights: Collection[int], compiler: Compiler) -> None:
        """The arguments at the positions `weights` are compiled in."""
        self._trace, self.left_out = trace, dict[str, str]()  # Why each operator that runs in PyTorch does.
        try:
            builder = self._builder(trace.program, arguments, weights, compiler)
            self._steps = builder.compiled(calls_of(trace.program))
        except REFUSALS:
            if trace.guards or trace.device.type != "cpu":  # Only a trace for fixed shapes on the CPU is divided.
                raise
            builder = self._builder(trace.divisible, arguments, weights, compiler)
            self._steps = list(builder.divided(_groups(calls_of(trace.divisible)), self.left_out))
        last_read = {node: position for position, step in enumerate(self._steps) for node in step.reads}
        self._dropped: list[list[Node]] = [[] for _ in self._steps]
        for node in last_read.keys() - set(self._outputs):
            self._dropped[last_read[node]].append(node)
        # Most weights are read by nothing at run time.
        self._inputs = {node: n for node, n in self._inputs.items() if node in last_read or node in self._outputs}
        programs = [first_program(step.model) for step in self._steps if isinstance(step, _Compiled)]
        self.nbytes = sum(program.weights.nbytes + program.arena_bytes for program in programs if program)

    def run(self, arguments: Sequence[Any], sizes: Values) -> tuple[Any, ...]:
        trace = self._trace
        if trace.written:
            check_own_memory(arguments, trace.written)
        values = {node: arguments[n] for node, n in self._inputs.items()} | self._literals
        for step, dropped in zip(self._steps, self._dropped):
            step.run(values)
            for node in dropped:
                values.pop(node, None)
        outputs = [values[node] for node in self._outputs]
        if trace.device.type != "cpu":  # One that is made of constants alone is not there yet.
            outputs = [x.to(trace.device) for x in outputs]
        for n, new in zip(trace.written, outputs):
            arguments[n].copy_(new)
        tensors = iter(trace.layouts.apply(outputs[len(trace.written) :], arguments, sizes))
        return tuple([next(tensors) if x is ... else sizes[x] if isinstance(x, str) else x for x in trace.results])

    def _builder(
        self, program: Any, arguments: Sequence[Any], weights: Collection[int], compiler: Compiler
    ) -> _Builder:
        bound = bind_inputs(program, self._trace.positions)
        self._inputs = {node: n for node, n in bound.items() if isinstance(n, int)}
        self._literals = {node: x for node, x in bound.items() if node not in self._inputs}
        self._outputs = list(program.graph.output_node().args[0])
        constants = {node: arguments[n].cpu() for node, n in self._inputs.items() if n in weights}
        return _Builder(constants | self._literals, compiler, is_dynamic=bool(self._trace.guards))


@dataclass(frozen=True)
class _Builder:
    constants: Mapping[Node, Any]
    compiler: Compiler
    is_dynamic: bool

    def compiled(self, nodes: Sequence[Node]) -> list[_Compiled | _Eager]:
        if (source := self._source(nodes)) is None:
            return _eager(nodes)
        by_name = {x.name: x for node in nodes for x in node.all_input_nodes}
        reads = [by_name[port.name] for port in source.inputs]
        return [_Compiled(self.compiler.model(source, source.inputs), reads, _used_outside(nodes))]

    def divided(self, groups: Sequence[Group], left_out: dict[str, str]) -> Iterator[_Compiled | _Eager]:
        """Nodes keep their order, so random numbers are drawn as in eager mode, and weights stay by their readers."""
        objections = {group[0]: self._objection(group) for group in groups}
        for is_ours, run in groupby(groups, lambda group: objections[group[0]] is None):
            nodes = [node for group in run for node in group]
            if is_ours:
                try:
                    yield from self.compiled(nodes)
                    continue
                except REFUSALS as error:
                    left_out.setdefault(f"{len(nodes)} operators from {operator_name(nodes[0].target)} on", str(error))
            for node in nodes:
                if reason := objections.get(node):
                    left_out.setdefault(operator_name(node.target), reason)
            yield from _eager(nodes)

    def _objection(self, group: Group) -> str | None:
        """None if the nodes can be compiled. It is empty if they stay in PyTorch for the sake of others."""
        head = group[0]
        if reason := is_supported(head):
            is_random = torch.Tag.nondeterministic_seeded in getattr(head.target, "tags", ())
            return "it draws random numbers" if is_random else reason
        crossing = [x for x in head.all_input_nodes if x.op != "get_attr"] + _used_outside(group)
        if not all(is_static(x.meta.get("val")) for x in crossing):
            return ""
        try:
            # Some converters refuse only once they see the shapes.
            if source := self._source(group):
                source.for_values(static_shapes(source.inputs) or {})
        except REFUSALS as error:
            return str(error).rpartition('": ')[2]
        return None

    def _source(self, nodes: Sequence[Node]) -> Source | None:
        outputs = _used_outside(nodes)
        return part_source(nodes, outputs, self.constants, is_dynamic=self.is_dynamic) if outputs else None


def _groups(nodes: Sequence[Node]) -> list[Group]:
    groups: dict[Node, list[Node]] = {}
    for node in nodes:
        head = node.all_input_nodes[0] if node.target is operator.getitem else node
        groups.setdefault(head if head in groups else node, []).append(node)
    return list(groups.values())


def _used_outside(nodes: Sequence[Node]) -> list[Node]:
    inside = set(nodes)
    return [node for node in nodes if not inside.issuperset(node.users)]


def _eager(nodes: Sequence[Node]) -> list[_Compiled | _Eager]:
    return [_Eager(node, node.all_input_nodes) for node in nodes]
