"""A graph as Dynamo hands it over: what its arguments are, and when a call of it must stay in PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import Node

from tilewright.frontends.pytorch.expectations import is_static
from tilewright.integrations.dynamo.sizes import OpenSizes
from tilewright.integrations.dynamo.streaming import streamed
from tilewright.runtime.cuda.kernels import ORDINAL

_GPU = torch.device("cuda", ORDINAL)
NEEDS_GRADIENTS = (
    "an input or a parameter requires gradients, and Tilewright computes none; "
    "for inference, call the model under torch.no_grad() or torch.inference_mode()"
)


class Capture:
    """The *arguments* are those of Dynamo's call, and then the tensors that the graph holds as attributes."""

    def __init__(self, module: Any, examples: Sequence[Any]) -> None:
        self.module = module
        nodes = list(module.graph.nodes)
        held = [node.target for node in nodes if node.op == "get_attr"]
        self.attributes = [name for name in dict.fromkeys(held) if torch.is_tensor(operator.attrgetter(name)(module))]
        placeholders = [node for node in nodes if node.op == "placeholder"]
        self.weights = [n for n, (node, x) in enumerate(zip(placeholders, examples)) if _is_weight(node, x)]
        # Dynamo's guards fix everything about a weight but its contents.
        self._others = sorted(set(range(len(placeholders))) - set(self.weights))
        self.streamed = streamed(placeholders, self.weights)
        self.weights += range(len(placeholders), len(placeholders) + len(self.attributes))
        self.floats = {n for n, node in enumerate(placeholders) if _is_boxed_float(node)}
        self.sizes = OpenSizes(placeholders)
        tensors = [x for n, x in enumerate(self.arguments(examples)) if torch.is_tensor(x) and n not in self.floats]
        made = [node.meta.get("example_value") for node in nodes if node.op.startswith("call_")]
        devices = {x.device for x in (*tensors, *made) if isinstance(x, torch.Tensor)}
        self.device = _GPU if _GPU in devices else torch.device("cpu")
        self.objection = _objection(module.graph, self.arguments(examples), self.device)
        if others := sorted(map(str, devices - {self.device})):
            self.objection = f'it has a tensor on the device "{others[0]}", and all must be on the CPU or on "{_GPU}"'

    def arguments(self, given: Sequence[Any]) -> Sequence[Any]:
        return (*given, *(operator.attrgetter(name)(self.module) for name in self.attributes))

    def constants(self, arguments: Sequence[Any]) -> Hashable:
        """The Python numbers that even code for dynamic shapes is specialised on."""
        given = ((n, arguments[n]) for n in self._others if n not in self.sizes.integers)
        return tuple(
            repr(x.item() if n in self.floats else x) for n, x in given if n in self.floats or not torch.is_tensor(x)
        )

    def signature(self, arguments: Sequence[Any]) -> tuple[Hashable, Hashable]:
        """What code for fixed shapes is specialised on: the tensors' shapes and strides, and the Python numbers."""
        tensors, numbers = [], []
        for n in self._others:
            if n in self.floats or not isinstance(value := arguments[n], torch.Tensor):
                numbers.append(repr(arguments[n].item() if n in self.floats else arguments[n]))
            else:
                tensors.append((value.shape, value.stride()))
        return tuple(tensors), tuple(numbers)


def passing_objection() -> str | None:
    """Why this call must stay in PyTorch, although the next may not."""
    if torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return "it is called under forward-mode differentiation or a torch.func transform"
    return None


def _is_weight(node: Node, example: Any) -> bool:
    """Dynamo marks parameters, buffers and the other tensors of modules as having a static address."""
    is_marked = isinstance(example, torch.nn.Parameter) or getattr(example, "_dynamo_static_input_type", None)
    return bool(is_marked) and is_static(node.meta.get("example_value"))


def _is_boxed_float(node: Node) -> bool:
    """A float that may vary arrives as a tensor, which the graph does nothing with but unpack."""
    is_boxed = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return is_boxed and all(user.op == "call_method" and user.target == "item" for user in node.users)


def _objection(graph: Any, examples: Sequence[Any], device: torch.device) -> str | None:
    """Why no call can be taken. Dynamo makes another graph when any of this changes."""
    calls = [node for node in graph.nodes if node.op.startswith("call_")]
    if _needs_gradients(graph, calls, examples):
        return NEEDS_GRADIENTS
    if torch.is_autocast_enabled(device.type):
        return "it is called under autocast; convert the module's dtype instead"
    for example in examples:
        if not isinstance(example, torch.Tensor):
            if not isinstance(example, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
                return f"it takes a {type(example).__name__}, which is neither a tensor nor a number"
        elif type(example) not in (torch.Tensor, torch.nn.Parameter):
            return f"it takes a {type(example).__name__}, and only plain tensors are supported"
        elif example.layout != torch.strided or example.is_nested or example.is_quantized:
            return "it takes a sparse, nested or quantised tensor"
    modes = [node.args[0] for node in calls if _name(node) == "_set_grad_enabled"]
    if modes and modes[-1] != torch.is_grad_enabled():
        return "it switches gradients on or off for the code that follows it"
    for node in calls:
        if node.op == "call_module":
            return f'it calls the module "{node.target}", whose weights Dynamo does not pass to the graph'
        if _name(node).startswith(("set_", "_set_")) and _name(node) != "_set_grad_enabled":
            return f"it changes PyTorch's state, with {_name(node)}"
    return None


def _needs_gradients(graph: Any, calls: Sequence[Node], examples: Sequence[Any]) -> bool:
    results = [node.meta.get("example_value") for node in graph.output_node().all_input_nodes]
    enabled = torch.is_grad_enabled()
    if any(torch.is_tensor(x) and (x.grad_fn is not None or (enabled and x.requires_grad)) for x in results):
        return True
    # A forward that is decorated with no_grad or inference_mode begins by switching to that.
    first = (_name(calls[0]), *calls[0].args) if calls else ()
    switches_off = first in (("_set_grad_enabled", False), ("_enter_inference_mode", True))
    return enabled and not switches_off and any(torch.is_tensor(x) and x.requires_grad for x in examples)


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "")
