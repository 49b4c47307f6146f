"""Bringing a program to operators that have converters, and change no tensor in place."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from tilewright.errors import UnsupportedError
from tilewright.frontends.pytorch.converters.training import TRAINING
from tilewright.frontends.pytorch.exporting import torch_failures
from tilewright.frontends.pytorch.table import (
    COMPLEX_CONVERTERS,
    CONVERTERS,
    Converter,
    converter_of,
    operator_name,
    subgraphs,
    touches_complex,
)
from tilewright.frontends.pytorch.writes import copied_module, is_in_place, is_unobserved, twin, with_buffers_returned


def decomposed(program: Any) -> Any:
    """The program itself if it will do, since tracing it again takes longer than compiling it."""
    with torch_failures("its writes to buffers cannot be followed"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch warns of its own use of it.
        program = with_buffers_returned(program)
    nodes = list(_calls(program.graph))
    refused = {operator_name(node.target) for node in nodes if _objects(node)}
    if refused or any(find_converter(node) is None for node in nodes):
        writes = any(map(is_in_place, nodes))
        refused |= {operator_name(x.target) for x in nodes if (writes and _may_be_view(x)) or not converter_of(x)}
        kept = {*CONVERTERS, *(COMPLEX_CONVERTERS if any(map(touches_complex, nodes)) else ())} - refused
        with torch_failures("PyTorch cannot decompose its operators"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            program = _without_dropout(program) if writes else program
            table: Any = torch.export.default_decompositions()
            program = program.run_decompositions({op: rule for op, rule in table.items() if str(op) not in kept})
    specs = program.graph_signature.output_specs
    if changed := [f'the input "{s.target}"' for s in specs if s.kind.name == "USER_INPUT_MUTATION"]:
        raise UnsupportedError(
            f"it changes {', '.join(changed)} in place, and a compiled model changes only its own state.\n"
            "  Register it as a buffer, or work on a clone and return the new value as an output."
        )
    return program


def find_converter(node: Any) -> Converter | None:
    """An operator that works in place is taken for its pure twin where nothing could tell them apart."""
    if not is_in_place(node):
        return converter_of(node)
    return twin(node) if is_unobserved(node) and not touches_complex(node) else None


def _calls(graph: Any) -> Iterator[Any]:
    for node in graph.nodes:
        if node.op == "call_function":
            yield node
            for module in subgraphs(node):
                yield from _calls(module.graph)


def _without_dropout(program: Any) -> Any:
    """In inference, dropout hands back its operand. Its decomposition clones it, which would hide writes to either."""
    module = copied_module(program)
    for node in _calls(module.graph):
        if operator_name(node.target) == "aten.dropout.default":
            node.target, node.args, node.kwargs = torch.ops.aten.alias.default, node.args[:1], {}
    for each in module.modules():
        each.recompile()
    return program._update(module, program.graph_signature)


def _may_be_view(node: Any) -> bool:
    """An einsum of one operand may be a view that its schema does not declare, and kept whole it would hide writes."""
    return operator_name(node.target) == "aten.einsum.default" and len(node.args[1]) == 1


def _objects(node: Any) -> bool:
    """Whether a converter refuses the node's arguments. PyTorch may then have a decomposition that takes them."""
    found = converter_of(node) or (twin(node) if is_in_place(node) else None)
    try:
        if found:
            found.bind(node)
    except UnsupportedError as error:
        # A batch norm in training also changes its buffers, which would be the less helpful thing to hear.
        if str(error) == TRAINING:
            raise UnsupportedError(f'node "{node.name}", {operator_name(node.target)}: {TRAINING}') from None
        return True
    return False
