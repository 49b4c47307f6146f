"""From the flatbuffer to a checked list of nodes. What can be refused without the shapes is refused here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import tflite
from flatbuffers.number_types import Int32Flags

import tilewright.frontends.tflite.converters  # noqa: F401  # Importing them registers them.
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.problems import Refusals, blame, choose_signature
from tilewright.frontends.tflite.schema import MAX_LIST, entry, names_of, numbers, read_options, reading, tables, text
from tilewright.frontends.tflite.table import CONVERTERS, QUANTIZED_CONVERTERS, Converter, find_converter
from tilewright.frontends.tflite.tensors import Tensor, read_tensor

SCHEMA_VERSION = 3
MAX_OPERATORS = 100_000
MAX_OPERANDS = 1_000_000  # Of all operators together.
LEFT_OUT = -1
_NEW_CODE_FIELD = 10


@dataclass(frozen=True)
class SourceNode:
    name: str  # An operator has none of its own, so it goes by that of its first output.
    operator: str
    converter: Converter
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any]
    updates: Mapping[int, int]  # The variables that it overwrites, by their position among its inputs.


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


def read_subgraph(content: bytes, signature: str | None, name: str) -> Subgraph:
    """The subgraph of this signature. `name` is what messages call the model."""
    with blame(name), reading():
        if not tflite.Model.ModelBufferHasIdentifier(content, 0):
            raise ModelError("this is not a TFLite model, or it is damaged: it lacks the identifier TFL3")
        model = tflite.Model.GetRootAs(content)
        if model.Version() != SCHEMA_VERSION:
            raise ModelError(f"its schema has the version {model.Version()}, and only {SCHEMA_VERSION} exists")
        signatures: dict[Any, Any] = {text(x.SignatureKey()): x for x in tables(model, "SignatureDefs", MAX_LIST)}
        chosen = signatures.get(key := choose_signature(list(signatures), signature, name))
        reader = _Reader(model, content, chosen.SubgraphIndex() if chosen else 0)
        nodes = reader.nodes()
    reader.refusals.raise_if_any(name)
    with blame(name), reading():
        inputs, outputs = (reader.ports(side, chosen) for side in ("Inputs", "Outputs"))
        if not outputs:
            raise ModelError("the graph has no outputs")
        subgraph = Subgraph(key, reader.number, inputs, outputs, nodes, reader.tensors)
        _check_order(subgraph)
    return subgraph


class _Reader:
    """Reads only the tensors that are used."""

    def __init__(self, model: Any, content: bytes, number: int) -> None:
        self._model, self._content, self.number = model, content, number
        self._graph = entry(model, "Subgraphs", number)
        self.tensors: dict[int, Tensor] = {}
        self.refusals = Refusals()
        self._names: dict[int, str] = {}
        self._taken: set[str] = set()

    def nodes(self) -> tuple[SourceNode, ...]:
        found, operands = [], 0
        for position, table in enumerate(tables(self._graph, "Operators", MAX_OPERATORS)):
            with blame(f"operator number {position}"):
                operator, problem = _operator(entry(self._model, "OperatorCodes", table.OpcodeIndex()))
                inputs, outputs = numbers(table, "Inputs"), numbers(table, "Outputs")
                name = self._name(outputs[0]) if outputs else f"operator{position}"
            if (operands := operands + len(inputs) + len(outputs)) > MAX_OPERANDS:
                raise ModelError(f"its operators have more than {MAX_OPERANDS} operands")
            with self.refusals.watch(name, operator):
                if problem is not None:
                    raise UnsupportedError(problem)
                if not outputs:
                    raise UnsupportedError("it has no outputs")
                while inputs and inputs[-1] == LEFT_OUT:
                    inputs = inputs[:-1]
                read = [None if index == LEFT_OUT else self._tensor(index) for index in inputs]
                converter = find_converter(operator, read, list(map(self._tensor, outputs)))
                options, changed = read_options(table)
                converter.check(read, options, changed)
                # A state that is no variable is only read.
                kept = {n: inputs[n] for n in converter.updates if n < len(read) and (x := read[n]) and x.is_state}
                found.append(SourceNode(name, operator, converter, inputs, outputs, options, kept))
        return tuple(found)

    def ports(self, side: str, signature: Any) -> tuple[tuple[str, int], ...]:
        indices = numbers(self._graph, side)
        named = [(self._tensor(index).name, index) for index in indices]
        if signature is not None:
            named = [(text(each.Name()), each.TensorIndex()) for each in tables(signature, side, MAX_LIST)]
            if {index for _, index in named} != set(indices) or len({name for name, _ in named if name}) < len(named):
                raise ModelError(f"the signature does not give each of the graph's {side.lower()} a name of its own")
        return tuple(sorted(named, key=lambda port: indices.index(port[1])) if signature else named)

    def _name(self, index: int) -> str:
        """Names need not be there or differ, so the number tells such tensors apart."""
        if index not in self._names:
            name = text(entry(self._graph, "Tensors", index).Name()) or f"tensor{index}"
            while name in self._taken:
                name += f"#{index}"
            self._names[index] = name
            self._taken.add(name)
        return self._names[index]

    def _tensor(self, index: int) -> Tensor:
        if index not in self.tensors:
            name = self._name(index)
            try:
                with reading():
                    self.tensors[index] = read_tensor(self._graph.Tensors(index), name, self._model, self._content)
            except ModelError as error:
                raise ModelError(f'the tensor "{name}": {error}') from None
        return self.tensors[index]


def _operator(code: Any) -> tuple[str, str | None]:
    """The operator's name, and why it is refused if that is known."""
    # The code is in an old field of one byte, in a new one, or in both. The package's accessor reads only the old one
    # for small codes.
    number = max(code.DeprecatedBuiltinCode(), code._tab.GetSlot(_NEW_CODE_FIELD, 0, Int32Flags))
    if number == tflite.BuiltinOperator.CUSTOM:
        name = text(code.CustomCode()) or "CUSTOM"
        if name.startswith("Flex"):
            return name, "a TensorFlow operator; convert the model without SELECT_TF_OPS"
        return name, "a custom operator"
    name = names_of(tflite.BuiltinOperator).get(number, f"builtin operator {number}")
    return name, None if name in CONVERTERS or name in QUANTIZED_CONVERTERS else ""


def _check_order(graph: Subgraph) -> None:
    known = {index for index, tensor in graph.tensors.items() if tensor.data is not None and tensor.data.size}
    variables = {index for _, index in graph.variables}

    def define(index: int) -> None:
        if index in known and index not in variables:
            raise ModelError(f'the tensor "{graph.tensors[index].name}" gets its value twice')
        known.add(index)

    def use(index: int) -> None:
        if index != LEFT_OUT and index not in known and index not in variables and graph.tensors[index].data is None:
            raise ModelError(f'the tensor "{graph.tensors[index].name}" is read, but has no data and is not computed')

    for _, index in graph.inputs:
        known.discard(index)  # Some converters leave an example in an input.
    for _, index in graph.inputs:
        define(index)
    for node in graph.nodes:
        for index in node.inputs:
            use(index)
        for index in node.outputs:
            define(index)
    for _, index in graph.outputs:
        use(index)
