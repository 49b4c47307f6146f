"""Bringing a program to operators that have converters, and change no tensor in place."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from tilewright.errors import UnsupportedError
from tilewright.frontends.pytorch.converters.training import TRAINING
from tilewright.frontends.pytorch.exporting import torch_failures
from tilewright.frontends.pytorch.table import CONVERTERS, Converter, operator_name, subgraphs

# A composite operator may hand back its operand although its schema does not say so, as dropout does. These never do.
_COMPOSITES_THAT_COMPUTE = frozenset(
    {"batch_norm", "conv1d", "conv2d", "conv3d", "group_norm", "instance_norm", "layer_norm", "linear", "matmul"}
    | {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "max_pool1d", "max_pool2d", "max_pool3d"}
    | {"rms_norm", "scaled_dot_product_attention", "softmax", "relu6"}
)
# In place, these write 0 and 1 in the tensor's own dtype, where their twins give bools.
_TESTS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor", "logical_not"})
_MUTATED = {"BUFFER_MUTATION": "buffer", "PARAMETER_MUTATION": "parameter", "USER_INPUT_MUTATION": "input"}


def decomposed(program: Any) -> Any:
    """The program itself if it will do, since tracing it again takes longer than compiling it."""
    nodes = list(_calls(program.graph))
    refused = {operator_name(node.target) for node in nodes if _objects(node)}
    if refused or any(find_converter(node) is None for node in nodes):
        writes = any(map(_is_in_place, nodes))
        kept = CONVERTERS.keys() - refused - {operator_name(x.target) for x in nodes if writes and _may_be_view(x)}
        with torch_failures("PyTorch cannot decompose its operators"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch warns of its own use of it.
            program = _without_dropout(program) if writes else program
            table: Any = torch.export.default_decompositions()
            program = program.run_decompositions({op: rule for op, rule in table.items() if str(op) not in kept})
    specs = program.graph_signature.output_specs
    if changed := [f'the {_MUTATED[s.kind.name]} "{s.target}"' for s in specs if s.kind.name in _MUTATED]:
        raise UnsupportedError(
            f"it changes {', '.join(changed)} in place, and a compiled model keeps no state and writes to no input.\n"
            "  Work on a clone, and return the new value as an output."
        )
    return program


def find_converter(node: Any) -> Converter | None:
    """An operator that works in place is taken for its pure twin where nothing could tell them apart."""
    if not _is_in_place(node):
        return CONVERTERS.get(operator_name(node.target))
    return _twin(node) if _is_unobserved(node) else None


def _calls(graph: Any) -> Iterator[Any]:
    for node in graph.nodes:
        if node.op == "call_function":
            yield node
            for module in subgraphs(node):
                yield from _calls(module.graph)


def _without_dropout(program: Any) -> Any:
    """In inference, dropout hands back its operand. Its decomposition clones it, which would hide writes to either."""
    module = copy.deepcopy(program.graph_module)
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
    found = CONVERTERS.get(operator_name(node.target)) or (_twin(node) if _is_in_place(node) else None)
    try:
        if found:
            found.bind(node)
    except UnsupportedError as error:
        # A batch norm in training also changes its buffers, which would be the less helpful thing to hear.
        if str(error) == TRAINING:
            raise UnsupportedError(f'node "{node.name}", {operator_name(node.target)}: {TRAINING}') from None
        return True
    return False


def _is_in_place(node: Any) -> bool:
    return hasattr(node.target, "_schema") and bool(node.target._schema.is_mutable)


def _twin(node: Any) -> Converter | None:
    namespace, name, overload = operator_name(node.target).split(".")
    if name[:-1] in _TESTS and node.meta["val"].dtype != torch.bool:
        return None
    is_regular = namespace == "aten" and name.endswith("_") and torch.Tag.inplace_view not in node.target.tags
    return CONVERTERS.get(f"aten.{name[:-1]}.{overload}") if is_regular or name == "detach_" else None


def _is_unobserved(node: Any) -> bool:
    """Whether what `node` overwrites is an intermediate result that has no views and no later readers."""
    if not node.args or not isinstance(written := node.args[0], torch.fx.Node):
        return False
    examples = [each.meta.get("val") for each in node.all_input_nodes]
    # With mixed dtypes, the twin would compute in another one than the result has.
    if len({x.dtype for x in examples if isinstance(x, torch.Tensor)} - {torch.bool}) > 1:
        return False
    # A chain of such nodes needs no walk: if an earlier one is observed, the whole program is traced again.
    is_own = _makes_new_tensor(written) or _is_in_place(written)
    return is_own and all(user is node or (user < node and _makes_new_tensor(user)) for user in written.users)


def _makes_new_tensor(node: Any) -> bool:
    if node.op != "call_function" or (schema := getattr(node.target, "_schema", None)) is None:
        return False
    name = schema.name.partition("::")[2]
    if "unsafe" in name or any(result.alias_info for result in schema.returns):
        return False
    return name in _COMPOSITES_THAT_COMPUTE or not schema.returns or not node.target._can_decompose()
