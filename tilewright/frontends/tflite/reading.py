"""From the flatbuffer to a checked list of nodes. What can be refused without the shapes is refused here."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import tflite
from flatbuffers.number_types import Int32Flags

import tilewright.frontends.tflite.converters  # noqa: F401  # Importing them registers them.
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.problems import Refusals, blame, choose_signature
from tilewright.frontends.tflite.custom_options import CUSTOM_OPTIONS
from tilewright.frontends.tflite.schema import (
    MAX_LIST,
    entry,
    names_of,
    numbers,
    read_options,
    reading,
    tables,
    text,
    vector,
)
from tilewright.frontends.tflite.subgraphs import LEFT_OUT, SourceNode, Subgraph
from tilewright.frontends.tflite.table import CONVERTERS, QUANTIZED_CONVERTERS, find_converter
from tilewright.frontends.tflite.tensors import Tensor, read_tensor

SCHEMA_VERSION = 3
MAX_OPERATORS = 100_000
MAX_OPERANDS = 1_000_000  # Of all operators together.
MAX_NESTING = 32  # Of branches and loops.
_NEW_CODE_FIELD = 10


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
        reader = _Reader(file := _File(model, content), (chosen.SubgraphIndex() if chosen else 0,))
        nodes = reader.nodes()
    file.refusals.raise_if_any(name)
    with blame(name), reading():
        return reader.subgraph(nodes, key, chosen)


@dataclass
class _File:
    """What the readers of its subgraphs share."""

    model: Any
    content: bytes
    refusals: Refusals = field(default_factory=Refusals)
    subgraphs: dict[int, Subgraph | None] = field(default_factory=dict)  # None if a node of it has been refused.
    resources: dict[tuple[str, str], int] = field(default_factory=dict)  # Their numbers, by container and name.
    operands: int = 0


class _Reader:
    """Reads only the tensors that are used."""

    def __init__(self, file: _File, path: tuple[int, ...]) -> None:
        """`path` has the numbers of the subgraphs that lead to this one, and then its own."""
        self._file, self._model, self._path = file, file.model, path
        self._graph = entry(file.model, "Subgraphs", path[-1])
        self.tensors: dict[int, Tensor] = {}
        self._names: dict[int, str] = {}
        self._taken: set[str] = set()

    def nodes(self) -> tuple[SourceNode, ...]:
        found, file = [], self._file
        for position, table in enumerate(tables(self._graph, "Operators", MAX_OPERATORS)):
            with blame(f"operator number {position}"):
                operator, problem = _operator(entry(self._model, "OperatorCodes", table.OpcodeIndex()))
                inputs, outputs = numbers(table, "Inputs"), numbers(table, "Outputs")
                name = self._name(outputs[0]) if outputs else f"operator{position}"
            file.operands += len(inputs) + len(outputs)
            if file.operands > MAX_OPERANDS:
                raise ModelError(f"its operators have more than {MAX_OPERANDS} operands")
            with file.refusals.watch(name, operator):
                if problem is not None:
                    raise UnsupportedError(problem)
                while inputs and inputs[-1] == LEFT_OUT:
                    inputs = inputs[:-1]
                read = [None if index == LEFT_OUT else self._tensor(index) for index in inputs]
                converter = find_converter(operator, read, list(map(self._tensor, outputs)))
                options, changed = self._options(operator, table)
                if "intermediates" in converter.keywords:
                    options["intermediates"] = tuple(map(self._tensor, numbers(table, "Intermediates")))
                converter.check(read, options, changed)
                for option in [option for option in options if option.endswith("_subgraph_index")]:
                    options[option] = self._inner(options[option])
                # A state that is no variable is only read.
                kept = {n: inputs[n] for n in converter.updates if n < len(read) and (x := read[n]) and x.is_state}
                found.append(SourceNode(name, operator, converter, inputs, outputs, options, kept))
        return tuple(found)

    def subgraph(self, nodes: tuple[SourceNode, ...], key: str | None = None, signature: Any = None) -> Subgraph:
        inputs, outputs = (self._ports(side, signature) for side in ("Inputs", "Outputs"))
        if not outputs and len(self._path) == 1:
            raise ModelError("the graph has no outputs")
        _check_order(subgraph := Subgraph(key, self._path[-1], inputs, outputs, nodes, self.tensors))
        return subgraph

    def _options(self, operator: str, table: Any) -> tuple[dict[str, Any], list[str]]:
        if operator in CUSTOM_OPTIONS:
            return CUSTOM_OPTIONS[operator](vector(table, "CustomOptions").tobytes()), []
        options, changed = read_options(table)
        if operator != "VAR_HANDLE":
            return options, changed
        key, known = (text(options.get("container")), text(options.get("shared_name"))), self._file.resources
        return {"resource": known.setdefault(key, len(known)), "name": "/".join(filter(None, key))}, []

    def _inner(self, number: int) -> Subgraph | None:
        if number in self._path or len(self._path) > MAX_NESTING:
            raise ModelError(f"subgraph {number} runs itself, or lies more than {MAX_NESTING} deep")
        if number not in (known := self._file.subgraphs):
            with blame(f"subgraph {number}"):
                reader = _Reader(self._file, (*self._path, number))
                is_whole = len(nodes := reader.nodes()) == reader._graph.OperatorsLength()
                known[number] = graph = reader.subgraph(nodes) if is_whole else None
            if graph and graph.variables:
                raise UnsupportedError(f"subgraph {number} has variable tensors, which only the main one may")
        return known[number]

    def _ports(self, side: str, signature: Any) -> tuple[tuple[str, int], ...]:
        indices = numbers(self._graph, side)
        named = [(self._tensor(index).name, index) for index in indices]
        for name, index in named if len(self._path) == 1 else ():
            if self._graph.Tensors(index).Type() == tflite.TensorType.RESOURCE:
                raise UnsupportedError(f'"{name}" is a resource, and inputs and outputs must be tensors')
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
                    self.tensors[index] = read_tensor(self._graph, index, name, self._model, self._file.content)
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
        return name, None if name in CUSTOM_OPTIONS else "a custom operator"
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
