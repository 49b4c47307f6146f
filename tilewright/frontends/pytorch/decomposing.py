"""Bringing a program to operators that have converters, and change no tensor in place."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tilewright.errors import UnsupportedError
from tilewright.frontends.pytorch.converters.training import TRAINING
from tilewright.frontends.pytorch.exporting import torch_failures
from tilewright.frontends.pytorch.foreach import without_foreach
from tilewright.frontends.pytorch.table import (
    COMPLEX_CONVERTERS,
    CONVERTERS,
    Converter,
    converter_of,
    operator_name,
    subgraphs,
    touches_complex,
)
from tilewright.frontends.pytorch.writes import (
    copied_module,
    is_in_place,
    is_unobserved,
    refuse_reshaped_inputs,
    twin,
    with_buffers_returned,
    without_new_inputs,
)


def decomposed(program: Any, *, keep_input_writes: bool = False) -> Any:
    """The program itself if it will do, since tracing it again takes longer than compiling it.

    With `keep_input_writes`, the last value of each input that it writes to is an output, before its own.
    """
    refuse_reshaped_inputs(program)
    with _rewriting("its writes in place cannot be followed"):
        program = with_buffers_returned(without_foreach(program))
    nodes = list(_calls(program.graph))
    refused = {operator_name(node.target) for node in nodes if _objects(node)}
    if refused or any(find_converter(node) is None for node in nodes):
        writes = any(map(is_in_place, nodes))
        refused |= {operator_name(x.target) for x in nodes if (writes and _may_be_view(x)) or not converter_of(x)}
        kept = {*CONVERTERS, *(COMPLEX_CONVERTERS if any(map(touches_complex, nodes)) else ())} - refused
        with _rewriting("PyTorch cannot decompose its operators"):
            program = _without_dropout(program) if writes else program
            table: Any = torch.export.default_decompositions()
            program = program.run_decompositions({op: rule for op, rule in table.items() if str(op) not in kept})
    with _rewriting("its writes to inputs cannot be followed"):
        return program if keep_input_writes else without_new_inputs(program)


@contextmanager
def _rewriting(failure: str) -> Iterator[None]:
    with torch_failures(failure), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch warns of its own use of it.
        yield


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
