"""Dynamo's graph as an exported program by the road that `tw.compile(module)` takes.

The same road gives the same kernels, and so the same tuning records. Weights are inputs of the program, so that it
need not be traced again when they change.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_aggregate

from tilewright.driver.torch_graphs import bind_inputs, calls_of, without_writes
from tilewright.errors import UnsupportedError
from tilewright.frontends.pytorch.decomposing import decomposed
from tilewright.frontends.pytorch.exporting import torch_failures
from tilewright.frontends.pytorch.table import is_supported, operator_name, subgraphs
from tilewright.integrations.dynamo.capture import Capture
from tilewright.integrations.dynamo.layouts import OutputLayouts
from tilewright.integrations.dynamo.sizes import Guards, Values, formula, is_known
from tilewright.integrations.dynamo.substitutes import SUBSTITUTES

_EXPORTING = threading.RLock()  # torch.export patches global state.


@dataclass(frozen=True, eq=False)
class Trace:
    program: Any
    positions: tuple[int, ...]  # Of the program's inputs among the arguments.
    results: tuple[Any, ...]  # Those that are not tensors, with `...` for each that is. A string is a formula.
    layouts: OutputLayouts
    written: tuple[int, ...]  # The arguments whose new values are the program's first outputs.
    guards: Guards | None  # Only with dynamic shapes.
    device: torch.device  # Of the tensors in its calls.

    def sizes_in(self, arguments: Sequence[Any]) -> Values | None:
        """None unless it has dynamic shapes, and holds for the arguments."""
        return self.guards.values(arguments) if self.guards else None

    @cached_property
    def divisible(self) -> Any:
        with _EXPORTING, torch.inference_mode(False), torch.no_grad():
            return without_writes(self.program)


def trace(capture: Capture, arguments: Sequence[Any], *, is_dynamic: bool = False) -> Trace:
    """For dynamic shapes, the arguments come with their carriers."""
    positions = tuple(n for n, x in enumerate(arguments) if isinstance(x, torch.Tensor) and n not in capture.floats)
    count, results = len(arguments) - len(capture.attributes), list[Any]()
    # As an array and no tensor, a number still has `item()`, and is compiled in.
    fixed = [np.array(x.item()) if n in capture.floats else x for n, x in enumerate(arguments)]

    def forward(*tensors: Any) -> tuple[Any, ...]:
        traced = dict(zip(positions, tensors))
        traced |= capture.sizes.traced_integers(traced) if is_dynamic else {}
        values = [traced.get(n, x) for n, x in enumerate(fixed)]
        outputs = _Interpreter(capture.module, dict(zip(capture.attributes, values[count:]))).run(*values[:count])
        results[:] = [... if isinstance(x, torch.Tensor) else x for x in outputs]
        return tuple(x for x in outputs if isinstance(x, torch.Tensor))

    given, module = [arguments[n] for n in positions], torch.nn.Module()
    module.forward = forward
    with _EXPORTING, torch.inference_mode(False), torch.no_grad():
        # Nothing reads these, so they cost addresses and no memory.
        examples = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu") for x in given]
        with torch_failures("torch.export cannot trace it"):
            shapes = capture.sizes.dynamic_shapes(positions) if is_dynamic else None
            exported = torch.export.export(module, tuple(examples), dynamic_shapes=shapes, strict=False)
        results[:] = [formula(x) if isinstance(x, torch.SymInt) and is_known(x) else x for x in results]
        if not all(x is ... or isinstance(x, int | float | str | None) for x in results):
            raise UnsupportedError("it returns a Python value that depends on the contents of a tensor")
        if any("as_strided" in operator_name(node.target) for node in calls_of(exported)):
            raise UnsupportedError("it calls as_strided, which depends on how tensors lie in memory")
        if _draws_in_vain(exported.graph):
            raise UnsupportedError(
                "it draws random numbers that nothing uses, and without them later ones would differ"
            )
        layouts = OutputLayouts(exported, positions)
        program = decomposed(exported, keep_input_writes=True)
    written = _written(program, positions)
    with torch_failures("PyTorch cannot state its guards"):
        guards = _guards(exported, program, positions, capture.weights) if is_dynamic else None
    layouts.computes |= bool(written)
    return Trace(program, positions, tuple(results), layouts, written, guards, capture.device)


def _draws_in_vain(graph: Any, *, is_used: bool = True) -> bool:
    used = {graph.output_node()} if is_used else set()
    for node in reversed(graph.nodes):
        if node in used:
            used.update(node.all_input_nodes)
        # An operator that has a converter, such as dropout, is random only with arguments that that refuses.
        elif torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and is_supported(node):
            return True
        if any(_draws_in_vain(body.graph, is_used=node in used) for body in subgraphs(node)):
            return True
    return False


def _guards(exported: Any, program: Any, positions: Sequence[int], weights: Sequence[int]) -> Guards:
    """Decomposing may add to them, which shows since both programs have one environment of symbols."""
    before, after = (
        {n: x.meta["val"] for x, n in bind_inputs(each, positions).items() if isinstance(n, int) and n not in weights}
        for each in (exported, program)
    )
    if len({x.fake_mode.shape_env for x in (*before.values(), *after.values())}) > 1:
        raise UnsupportedError("decomposing it has made new symbols")
    return Guards(before)


def _written(program: Any, positions: Sequence[int]) -> tuple[int, ...]:
    specs = [spec for spec in program.graph_signature.output_specs if spec.kind.name != "USER_OUTPUT"]
    if any(spec.kind.name != "USER_INPUT_MUTATION" for spec in specs):
        raise UnsupportedError("it has side effects")
    by_name = dict(zip(program.graph_signature.user_inputs, positions, strict=True))
    return tuple(by_name[spec.target] for spec in specs)


def _on_cpu(argument: Any) -> Any:
    is_gpu = isinstance(argument, torch.device | str) and str(argument) in ("cuda", "cuda:0")
    return torch.device("cpu") if is_gpu else argument


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, module: Any, attributes: dict[str, Any]) -> None:
        super().__init__(module)
        self._attributes, self.extra_traceback = attributes, False

    def fetch_args_kwargs_from_env(self, n: Any) -> Any:
        """A GPU's graph is traced on the CPU."""
        args, kwargs = super().fetch_args_kwargs_from_env(n)
        return map_aggregate(args, _on_cpu), map_aggregate(kwargs, _on_cpu)

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        return args[0] if target == "cuda" else super().call_method(target, args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(target, "__name__", "")
        return SUBSTITUTES[name](*args) if name in SUBSTITUTES and not kwargs else target(*args, **kwargs)

    def fetch_attr(self, target: str) -> Any:
        return self._attributes[target] if target in self._attributes else super().fetch_attr(target)
