"""A PyTorch program that has been read and checked, and can become a graph for any shapes of its inputs."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.problems import Refusals, blame
from tilewright.frontends.pytorch import calls
from tilewright.frontends.pytorch.archive import read_archive
from tilewright.frontends.pytorch.assignments import assignments_as_writes
from tilewright.frontends.pytorch.decomposing import decomposed
from tilewright.frontends.pytorch.dimensions import Dimensions
from tilewright.frontends.pytorch.expectations import Expected, expected_of
from tilewright.frontends.pytorch.exporting import export_module
from tilewright.frontends.pytorch.graphs import read_graph
from tilewright.frontends.pytorch.guards import check_guards
from tilewright.frontends.pytorch.table import check_tensors
from tilewright.frontends.pytorch.weights import Weights
from tilewright.frontends.staging import Function
from tilewright.relay_like import Value
from tilewright.runtime.ports import Port
from tilewright.runtime.state import StateSlot
from tilewright.runtime.tensors import from_tensor

_WEIGHTS = ("PARAMETER", "BUFFER", "CONSTANT_TENSOR")
_CHANGED = "BUFFER_MUTATION"


class TorchModel:
    """It refuses whatever can be refused without knowing the shapes, and keeps no tensor of the program's."""

    def __init__(self, name: str, program: Any, module: Any = None) -> None:
        self.name = name  # What messages call the model.
        self._guards: Sequence[str] = getattr(program, "_guards_code", ())
        signature, weights, refusals = program.module_call_graph[0].signature, Weights(), Refusals()
        stored = {**program.state_dict, **program.constants}
        with blame(name):
            program = decomposed(program)
            self._graph = read_graph(program.graph, weights, refusals)
        refusals.raise_if_any(name)
        with blame(name):
            changed = [spec.target for spec in program.graph_signature.output_specs if spec.kind.name == _CHANGED]
            self._weights, self._state, examples = self._read_inputs(program, weights, changed)
            specs = program.graph_signature.input_specs
            _refuse_overlaps(changed, [specs[n].target for n, x in self._weights.items() if x is not None], stored)
            trees, positions = calls.parameter_trees(signature)
            paths = [path for each, tree in trees.items() for path in calls.leaf_paths(tree, (each,))]
            arguments, inputs = _leaves(paths, examples)
            results, self._outputs = _leaves(calls.leaf_paths(signature.out_spec), _returned(program))
            if not self._outputs:
                raise ModelError("it returns no tensor")
        positions, defaults = (positions, {}) if module is None else calls.widened_by_forward(module, positions)
        self.call = calls.ModuleCall(trees, positions, defaults, arguments, signature.out_spec, results)
        self._dimensions = Dimensions(inputs, program.range_constraints)
        kept = [port for port, _ in self._state.values()]
        self.inputs = (*(self._dimensions.port(*each) for each in inputs.items()), *kept)
        self.outputs = (*(self._dimensions.port(*each) for each in self._outputs.items()), *kept)

    @classmethod
    def load(cls, source: Any, example_inputs: Any = None, example_kwargs: Any = None) -> TorchModel:
        """`source` is a module, which needs examples, an `ExportedProgram`, or the path of a .pt2 file."""
        if isinstance(source, torch.export.ExportedProgram):
            return cls("the program", source)
        if isinstance(source, torch.nn.Module):
            with assignments_as_writes(source):
                program = export_module(source, example_inputs, example_kwargs)
            return cls(type(source).__name__, program, source)
        with blame(name := os.fspath(source)):
            program = read_archive(source)
        return cls(name, program)

    @property
    def function(self) -> Function:
        names, state = tuple(port.name for port in self.outputs), tuple(slot for _, slot in self._state.values())
        return Function(self.inputs, self._build, names, state, self._dimensions.ranges)

    def _read_inputs(
        self, program: Any, weights: Weights, changed: Sequence[str]
    ) -> tuple[dict[int, Value | None], dict[int, tuple[Port, StateSlot]], list[Any]]:
        """The weights and the `changed` buffers by their position among the graph's inputs, and the other inputs."""
        stored, examples = {**program.state_dict, **program.constants}, []
        constants: dict[int, Value | None] = {}
        positions: dict[str, int] = {}
        placeholders = program.graph.find_nodes(op="placeholder")
        for position, (node, spec) in enumerate(zip(placeholders, program.graph_signature.input_specs)):
            if spec.kind.name == "USER_INPUT":
                examples.append(spec.arg.value if hasattr(spec.arg, "value") else node.meta["val"])
            elif spec.target in changed:
                positions[spec.target] = position
            elif node.name not in self._graph.reads:
                constants[position] = None
            elif spec.kind.name in _WEIGHTS:
                constants[position] = weights.constant(stored[spec.target], spec.target)
            else:
                raise UnsupportedError(f'it takes "{node.name}", a {spec.kind.name.lower()}, which is not a tensor')
        return constants, {positions[name]: _kept(name, stored[name]) for name in changed}, examples

    def _build(self, b: FoldingBuilder, inputs: Sequence[Value]) -> list[Value]:
        varying = [leaf for leaf in self.call.arguments if not leaf.is_constant]
        values = {x.name: b.number(value, x.name) if x.number else value for x, value in zip(varying, inputs)}
        if self._dimensions.is_open:
            self._dimensions.check(list(values.values()))
            with blame(self.name):
                check_guards(self._guards, _by_path(self.call.arguments, values))
        arguments = (values.get(leaf.name, leaf.constant) for leaf in self.call.arguments)
        held = self._weights | dict(zip(self._state, inputs[len(varying) :]))
        operands = [held[n] if n in held else next(arguments) for n in range(len(self._graph.inputs))]
        built = self._graph.build(b, operands, self.name)
        results = [(leaf, x) for leaf, x in zip(self.call.results, built[len(self._state) :]) if not leaf.is_constant]
        return [b.constant(x, leaf.number) if leaf.number else x for leaf, x in results] + built[: len(self._state)]


def _kept(name: str, buffer: Any) -> tuple[Port, StateSlot]:
    """A buffer starts with what it holds now."""
    value = Weights().constant(buffer, name)
    initial = value.data if value.data is not None and value.data.reshape(-1).view(np.uint8).any() else None
    return Port(name, shape_of(value), value.dtype), StateSlot(initial)


def _refuse_overlaps(changed: Sequence[str], read: Sequence[str], stored: Mapping[str, Any]) -> None:
    """State has memory of its own, so a write to it would not show through the other name."""
    blocks = {name: stored[name].untyped_storage().data_ptr() for name in (*changed, *read) if name in stored}
    for name, other in itertools.product(changed, blocks):
        is_near = other != name and blocks.get(name) == blocks[other]
        if is_near and np.shares_memory(from_tensor(stored[name]), from_tensor(stored[other])):
            raise UnsupportedError(
                f'it changes "{name}", which shares memory with "{other}".\n'
                "  Hold only one of them, and take the other from it in forward."
            )


def _returned(program: Any) -> list[Any]:
    kinds = [spec.kind.name for spec in program.graph_signature.output_specs]
    if other := [kind for kind in kinds if kind not in ("USER_OUTPUT", _CHANGED)]:
        raise UnsupportedError(f"it has an output of the kind {other[0].lower()}; only inference is supported")
    # The new values of buffers come first.
    returned = program.graph.output_node().args[0][kinds.count(_CHANGED) :]
    return [x.meta.get("val") if isinstance(x, torch.fx.Node) else x for x in returned]


def _leaves(paths: Sequence[Any], examples: Sequence[Any]) -> tuple[tuple[calls.Leaf, ...], dict[str, Expected]]:
    """All the arguments or results, and by name those that are not constants."""
    if len(paths) != len(examples):
        raise ModelError(f"its signature has {len(paths)} values where its graph has {len(examples)}")
    leaves, varying = [], {}
    for path, name, example in zip(paths, calls.distinct_names(paths), examples):
        with blame(f'"{name}"'):
            check_tensors(example)
        if isinstance(example, int | float) or (expected := expected_of(example)) is None:
            leaves.append(calls.Leaf(path, name, is_constant=True, constant=example))
        else:
            leaves.append(calls.Leaf(path, name, number=expected.dtype if expected.shape is None else None))
            varying[name] = expected
    return tuple(leaves), varying


def _by_path(leaves: Sequence[calls.Leaf], values: Mapping[str, Any]) -> dict[tuple[Any, ...], Any]:
    """Each input's shape or value, under every name that a guard may have for it."""
    found: dict[tuple[Any, ...], Any] = {}
    for position, leaf in enumerate(leaves):
        value, (first, *rest) = values.get(leaf.name, leaf.constant), leaf.path
        paths = [("flat_args", position), ("kwargs", *leaf.path)]
        if starred := re.fullmatch(r"(.+)_(\d+)", first):
            paths.append((starred[1], int(starred[2]), *rest))
        found |= dict.fromkeys([*paths, leaf.path], shape_of(value) if isinstance(value, Value) else value)
    return found
