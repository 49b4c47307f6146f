"""Spelling out the `_foreach_` operators as one ordinary operator for each tensor of their lists.

This comes before writes in place are removed. On the CPU PyTorch works through a list in order, so an item sees what
the earlier ones wrote, which the pure form of the whole operator would lose.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx.node import map_arg

from tilewright.frontends.pytorch.table import operator_name
from tilewright.frontends.pytorch.writes import copied_module, is_in_place

_PREFIX = "aten._foreach_"
# The clamps, unlike `maximum` and `minimum`, take a number too and work in place.
_RENAMED = {"maximum": "clamp_min", "minimum": "clamp_max"}


def without_foreach(program: Any) -> Any:
    if not _foreach_nodes(program.graph_module):
        return program
    module = copied_module(program)
    for node in _foreach_nodes(module):
        with node.graph.inserting_before(node), torch.no_grad():
            _spell_out(node)
        node.graph.erase_node(node)
    for each in module.modules():
        each.recompile()
    return program._update(module, program.graph_signature)


def _foreach_nodes(module: Any) -> list[Any]:
    nodes = [node for each in module.modules() if hasattr(each, "graph") for node in each.graph.nodes]
    return [x for x in nodes if operator_name(x.target).startswith(_PREFIX) and "out" not in x.kwargs]


def _spell_out(node: Any) -> None:
    name = operator_name(node.target).removeprefix(_PREFIX).partition(".")[0].removesuffix("_")
    call, results = partial(_call, node), []
    for n in range(len(next(x for x in node.args if isinstance(x, list)))):
        args = [x[n] if isinstance(x, list) else x for x in node.args]
        results.append(_item(call, _RENAMED.get(name, name), "_" * is_in_place(node), *args, **node.kwargs))
    for taken in list(node.users):
        # The program's signature knows its outputs by name, so the node that takes an item stays.
        taken.target, taken.args = torch.ops.aten.alias.default, (results[taken.args[1]],)


def _item(call: Callable[..., Any], name: str, suffix: str, *args: Any, **keywords: Any) -> Any:
    """`suffix` marks the operator that works in place."""
    match name, args:
        case "norm" | "powsum", (x, *rest):
            given = {"ord": 2, "dtype": None} | dict(zip(("ord", "dtype"), rest)) | keywords
            if name == "norm":
                return call("linalg_vector_norm", x, given["ord"], dtype=given["dtype"])
            x = call("_to_copy", x, dtype=given["dtype"]) if given["dtype"] else x
            return call("sum", call("pow", call("abs", x), given["ord"]))
        case "addcmul" | "addcdiv", (x, first, second, factor):
            return call(name + suffix, x, first, second, value=factor)
    return call(name + suffix, *args, **keywords)


def _call(origin: Any, name: str, *args: Any, **keywords: Any) -> Any:
    """A new node, with the overload that takes these arguments."""
    examples, named = map_arg((args, keywords), lambda x: x.meta["val"])
    overload = torch._C._jit_resolve_packet(f"aten::{name}", *examples, **named)
    target = getattr(getattr(torch.ops.aten, name), overload)
    node = origin.graph.create_node("call_function", target, args, keywords, name=f"{origin.name}_{name}")
    node.meta = origin.meta | {"val": target(*examples, **named)}
    return node
