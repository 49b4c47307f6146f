"""Operators that work in place, and the buffers and inputs that they change.

Where nothing could tell the difference, such an operator is taken for its pure twin. PyTorch can remove the others, but
traces the whole program again to do so, which for a language model takes longer than compiling it.
"""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument
from torch.utils import _pytree as pytree

from tilewright.errors import UnsupportedError
from tilewright.frontends.pytorch.table import CONVERTERS, Converter, operator_name, subgraphs
from tilewright.frontends.pytorch.weights import identity

# A composite operator may hand back its operand although its schema does not say so, as dropout does. These never do.
_COMPOSITES_THAT_COMPUTE = frozenset(
    {"batch_norm", "conv1d", "conv2d", "conv3d", "group_norm", "instance_norm", "layer_norm", "linear", "matmul"}
    | {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "max_pool1d", "max_pool2d", "max_pool3d"}
    | {"rms_norm", "scaled_dot_product_attention", "softmax", "relu6"}
)
# In place, these write 0 and 1 in the tensor's own dtype, where their twins give bools.
_TESTS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor", "logical_not"})
CHANGES = ("BUFFER_MUTATION", "PARAMETER_MUTATION")


def is_in_place(node: Any) -> bool:
    return hasattr(node.target, "_schema") and bool(node.target._schema.is_mutable)


def twin(node: Any) -> Converter | None:
    namespace, name, overload = operator_name(node.target).split(".")
    if name[:-1] in _TESTS and node.meta["val"].dtype != torch.bool:
        return None
    is_regular = namespace == "aten" and name.endswith("_") and torch.Tag.inplace_view not in node.target.tags
    return CONVERTERS.get(f"aten.{name[:-1]}.{overload}") if is_regular or name == "detach_" else None


def is_unobserved(node: Any) -> bool:
    """Whether what `node` overwrites is an intermediate result that has no views and no later readers."""
    if not node.args or not isinstance(written := node.args[0], torch.fx.Node):
        return False
    # With mixed dtypes, the twin would compute in another one than the result has.
    if len(_dtypes(node) - {torch.bool}) > 1:
        return False
    # A chain of such nodes needs no walk: if an earlier one is observed, the whole program is traced again.
    is_own = _makes_new_tensor(written) or is_in_place(written)
    return is_own and all(user is node or (user < node and _makes_new_tensor(user)) for user in written.users)


def may_be_written(tensor: Any, ignored: Collection[Any] = ()) -> bool:
    """Whether any node but the `ignored` may write to the tensor, or to a view of it."""
    views, seen = [tensor], {tensor}
    for view in views:
        for user in view.users:
            if (view in _written_by(user) and user not in ignored) or _is_written_inside(user, view):
                return True
            if _may_hand_back(user) and user not in seen:
                views.append(user)
                seen.add(user)
    return False


def _is_written_inside(node: Any, operand: Any) -> bool:
    """The bodies of a higher-order operator take its last operands."""
    if not (bodies := subgraphs(node)):
        return False
    given = [x for x in pytree.tree_leaves(node.args) if isinstance(x, torch.fx.Node) and x.op != "get_attr"]
    pairs = [zip(reversed(given), reversed(body.graph.find_nodes(op="placeholder"))) for body in bodies]
    return any(may_be_written(inner) for each in pairs for outer, inner in each if outer is operand)


def _written_by(node: Any) -> list[Any]:
    if not is_in_place(node):
        return []
    parameters = node.target._schema.arguments
    given = dict(zip([each.name for each in parameters], node.args)) | dict(node.kwargs)
    written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    return [x for each in written for x in (each if isinstance(each, list | tuple) else [each])]


def inputs_of(program: Any) -> Iterator[tuple[Any, Any]]:
    """Each placeholder, and what the signature says of it."""
    return zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)


def changed_buffers(program: Any, names: Mapping[str, str]) -> list[str]:
    """Those whose new values are the program's first outputs. `names` has other names for some."""
    return [names.get(x.target, x.target) for x in program.graph_signature.output_specs if x.kind.name in CHANGES]


def copied_module(program: Any) -> Any:
    """Copying renames nodes such as `input`, which the program's signature knows by name."""
    module = copy.deepcopy(program.graph_module)
    for old, new in zip(program.graph.nodes, module.graph.nodes):
        new.name = old.name
    return module


def with_buffers_returned(program: Any) -> Any:
    """The program with its plain writes to buffers made pure, and each such buffer's last value as an output.

    A parameter that is written counts as a buffer too, as does a tensor that a module holds without registering it.
    """
    if not any(map(_has_observed_write, program.graph.nodes)):
        return program
    module, signature = copied_module(program), program.graph_signature
    specs = []
    placeholders = list(zip(module.graph.find_nodes(op="placeholder"), signature.input_specs))
    for node, spec in placeholders:
        if spec.kind is InputKind.CONSTANT_TENSOR:
            spec, node.meta["val"] = replace(spec, kind=InputKind.BUFFER, persistent=False), node.meta["val"].detach()
        elif spec.kind is InputKind.PARAMETER and may_be_written(node):
            spec, node.meta["val"] = replace(spec, kind=InputKind.BUFFER, persistent=True), node.meta["val"].detach()
        specs.append(spec)
    stored = {**program.state_dict, **program.constants}
    held = {node: spec.target for (node, _), spec in zip(placeholders, specs) if spec.kind is InputKind.BUFFER}
    first_names: dict[Any, Any] = {}
    for node, name in held.items():
        if node.users and stored[name].numel():
            node.replace_all_uses_with(first_names.setdefault(identity(stored[name]), node))
    returned = {name: last for node, name in held.items() if (last := _made_pure(node)) is not node}
    output = module.graph.output_node()
    output.args = ((*returned.values(), *output.args[0]),)
    changes = [OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(""), name) for name in returned]
    outputs = [
        replace(spec, arg=replace(spec.arg, name=x.name)) if isinstance(x, torch.fx.Node) else spec
        for spec, x in zip([*changes, *signature.output_specs], output.args[0])
    ]
    module.recompile()
    # PyTorch cannot follow writes to tensors that share memory. Those that truly overlap are refused later.
    blocks = Counter(x.untyped_storage()._cdata for x in stored.values() if isinstance(x, torch.Tensor))
    own = {name: stored[name].clone() for name in held.values() if blocks[stored[name].untyped_storage()._cdata] > 1}
    own = {name: own.get(name, stored[name]).detach() for name in held.values()}
    constants = {name: own.get(name, x) for name, x in program.constants.items()}
    return program._update(
        module,
        replace(signature, input_specs=specs, output_specs=outputs),
        state_dict={name: own.get(name, x) for name, x in program.state_dict.items()},
        constants={name: x.detach() if isinstance(x, torch.Tensor) else x for name, x in constants.items()},
    )


def refuse_reshaped_inputs(program: Any) -> None:
    """PyTorch cannot make such a change pure, and writing new values to the input would not repeat it."""
    names = [node for node, spec in inputs_of(program) if spec.kind is InputKind.USER_INPUT]
    for node in names:
        for user in node.users:
            name = operator_name(user.target)
            if node in _written_by(user) and torch.Tag.inplace_view in user.target.tags and "detach" not in name:
                raise UnsupportedError(
                    f"it changes the shape or the strides of an input in place, with {name}.\n"
                    "  Use the operator that returns a view."
                )
            if node in _written_by(user) or (name.startswith("aten.to.") and _is_same_tensor(user, node)):
                names.append(user)


def without_new_inputs(program: Any) -> Any:
    """A pure program, less the outputs that stand for its writes to inputs. Its own later reads still see those."""
    signature = program.graph_signature
    kept = [n for n, spec in enumerate(signature.output_specs) if spec.kind is not OutputKind.USER_INPUT_MUTATION]
    if len(kept) == len(signature.output_specs):
        return program
    module = copied_module(program)
    output = module.graph.output_node()
    output.args = (tuple(output.args[0][n] for n in kept),)
    module.recompile()
    return program._update(module, replace(signature, output_specs=[signature.output_specs[n] for n in kept]))


def _has_observed_write(node: Any) -> bool:
    inner = [each for module in subgraphs(node) for each in module.graph.nodes]
    return (is_in_place(node) and not is_unobserved(node)) or any(map(_has_observed_write, inner))


def _made_pure(buffer: Any) -> Any:
    """The buffer's last value. It is left alone if it is written through a view, or a view of it outlasts a write."""
    names, views, writes = [buffer], [], []
    for node in names:
        for user in node.users:
            if is_in_place(user) and user.args[0] is node:
                writes.append(user)
                names.append(user)
            elif _is_same_tensor(user, node):
                names.append(user)
            elif _may_hand_back(user):
                views.append(user)
    if not writes or not all(twin(x) and _twin_keeps_dtype(x) for x in writes):
        return buffer
    for view in views:
        views += [user for user in view.users if _may_hand_back(user) and user not in views]
        for user in view.users:
            if (is_in_place(user) and user.args[0] is view) or any(_source(view, names) < x < user for x in writes):
                return buffer
    for write in sorted(writes):
        for user, old in [(user, name) for name in names for user in name.users if name < write < user]:
            user.replace_input_with(old, write)
        _, name, overload = operator_name(write.target).split(".")
        write.target = getattr(getattr(torch.ops.aten, name[:-1]), overload)
    return max(writes)


def _twin_keeps_dtype(write: Any) -> bool:
    kinds = _dtypes(write)
    widens = functools.reduce(torch.promote_types, kinds) != write.meta["val"].dtype
    return sum(kind.is_floating_point for kind in kinds) <= 1 and not (
        widens and torch.Tag.pointwise in write.target.tags
    )


def _source(view: Any, names: list[Any]) -> Any:
    """The first of the chain of views that leads from the buffer to this one."""
    while view.all_input_nodes and view.all_input_nodes[0] not in names:
        view = view.all_input_nodes[0]
    return view


def _is_same_tensor(node: Any, operand: Any) -> bool:
    name = operator_name(node.target)
    if name in ("aten.detach.default", "aten.alias.default"):
        return True
    if not name.startswith("aten.to.") or node.args[0] is not operand:
        return False
    may_copy = any(x is True or isinstance(x, torch.memory_format) for x in (*node.args, *node.kwargs.values()))
    return node.meta["val"].dtype == operand.meta["val"].dtype and not may_copy


def _may_hand_back(node: Any) -> bool:
    """Whether the result may share the memory of an operand that it does not write."""
    gives_tensors = isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
    return node.op == "call_function" and gives_tensors and not is_in_place(node) and not _makes_new_tensor(node)


def _dtypes(node: Any) -> set[Any]:
    examples = [each.meta.get("val") for each in node.all_input_nodes]
    return {x.dtype for x in examples if isinstance(x, torch.Tensor)}


def _makes_new_tensor(node: Any) -> bool:
    if node.op != "call_function" or (schema := getattr(node.target, "_schema", None)) is None:
        return False
    name = schema.name.partition("::")[2]
    if "unsafe" in name or any(result.alias_info for result in schema.returns):
        return False
    return name in _COMPOSITES_THAT_COMPUTE or not schema.returns or not node.target._can_decompose()
