"""A PyTorch program that has been read and checked, and can become a graph for any shapes of its inputs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.problems import Refusals, blame
from tilewright.frontends.pytorch import calls
from tilewright.frontends.pytorch.archive import read_archive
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

_WEIGHTS = ("PARAMETER", "BUFFER", "CONSTANT_TENSOR")


class TorchModel:
    """It refuses whatever can be refused without knowing the shapes, and keeps no tensor of the program's."""

    def __init__(self, name: str, program: Any, module: Any = None) -> None:
        self.name = name  # What messages call the model.
        self._guards: Sequence[str] = getattr(program, "_guards_code", ())
        signature, weights, refusals = program.module_call_graph[0].signature, Weights(), Refusals()
        with blame(name):
            program = decomposed(program)
            self._graph = read_graph(program.graph, weights, refusals)
        refusals.raise_if_any(name)
        with blame(name):
            self._weights, examples = self._read_inputs(program, weights)
            trees, positions = calls.parameter_trees(signature)
            paths = [path for each, tree in trees.items() for path in calls.leaf_paths(tree, (each,))]
            arguments, inputs = _leaves(paths, examples)
            results, self._outputs = _leaves(calls.leaf_paths(signature.out_spec), _returned(program))
            if not self._outputs:
                raise ModelError("it returns no tensor")
        positions, defaults = (positions, {}) if module is None else calls.widened_by_forward(module, positions)
        self.call = calls.ModuleCall(trees, positions, defaults, arguments, signature.out_spec, results)
        self._dimensions = Dimensions(inputs, program.range_constraints)
        self.inputs = tuple(self._dimensions.port(*each) for each in inputs.items())
        self.outputs = tuple(self._dimensions.port(*each) for each in self._outputs.items())

    @classmethod
    def load(cls, source: Any, example_inputs: Any = None, example_kwargs: Any = None) -> TorchModel:
        """`source` is a module, which needs examples, an `ExportedProgram`, or the path of a .pt2 file."""
        if isinstance(source, torch.export.ExportedProgram):
            return cls("the program", source)
        if isinstance(source, torch.nn.Module):
            return cls(type(source).__name__, export_module(source, example_inputs, example_kwargs), source)
        with blame(name := os.fspath(source)):
            program = read_archive(source)
        return cls(name, program)

    @property
    def function(self) -> Function:
        return Function(self.inputs, self._build, tuple(self._outputs))

    def _read_inputs(self, program: Any, weights: Weights) -> tuple[dict[int, Value | None], list[Any]]:
        """The weights by their position among the graph's inputs, and an example of each of the others."""
        stored, examples = {**program.state_dict, **program.constants}, []
        constants: dict[int, Value | None] = {}
        placeholders = program.graph.find_nodes(op="placeholder")
        for position, (node, spec) in enumerate(zip(placeholders, program.graph_signature.input_specs)):
            if spec.kind.name == "USER_INPUT":
                examples.append(spec.arg.value if hasattr(spec.arg, "value") else node.meta["val"])
            elif node.name not in self._graph.reads:
                constants[position] = None
            elif spec.kind.name in _WEIGHTS:
                constants[position] = weights.constant(stored[spec.target], spec.target)
            else:
                raise UnsupportedError(f'it takes "{node.name}", a {spec.kind.name.lower()}, which is not a tensor')
        return constants, examples

    def _build(self, b: FoldingBuilder, inputs: Sequence[Value]) -> list[Value]:
        varying = [leaf for leaf in self.call.arguments if not leaf.is_constant]
        values = {x.name: b.number(value, x.name) if x.number else value for x, value in zip(varying, inputs)}
        if self._dimensions.is_open:
            self._dimensions.check(list(values.values()))
            with blame(self.name):
                check_guards(self._guards, _by_path(self.call.arguments, values))
        arguments = (values.get(leaf.name, leaf.constant) for leaf in self.call.arguments)
        operands = [self._weights[n] if n in self._weights else next(arguments) for n in range(len(self._graph.inputs))]
        results = zip(self.call.results, self._graph.build(b, operands, self.name))
        return [b.constant(x, leaf.number) if leaf.number else x for leaf, x in results if not leaf.is_constant]


def _returned(program: Any) -> list[Any]:
    if other := [spec.kind.name for spec in program.graph_signature.output_specs if spec.kind.name != "USER_OUTPUT"]:
        raise UnsupportedError(f"it has an output of the kind {other[0].lower()}; only inference is supported")
    return [x.meta.get("val") if isinstance(x, torch.fx.Node) else x for x in program.graph.output_node().args[0]]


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
        found |= dict.fromkeys([*paths, leaf.path], value.shape if isinstance(value, Value) else value)
    return found
