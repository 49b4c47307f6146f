"""`torch.compile(model, backend="tilewright")`. PyTorch finds `backend` by its entry point."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tilewright.driver.compile import Compiler
from tilewright.driver.dump import Dump
from tilewright.errors import OptionError, UnsupportedError
from tilewright.integrations.dynamo.capture import Capture, passing_objection
from tilewright.integrations.dynamo.plans import REFUSALS, Plan
from tilewright.integrations.dynamo.sizes import Values
from tilewright.integrations.dynamo.tracing import Trace, trace
from tilewright.integrations.dynamo.weights import WeightWatch
from tilewright.relay_like.planning.precision import EXACT
from tilewright.runtime.model import MAX_SPECIALISATIONS, MAX_SPECIALISED_BYTES
from tilewright.runtime.program import CPU
from tilewright.targets import parse_target
from tilewright.targets.programs.sharing import WeightPool

DEFAULTS: Mapping[str, Any] = {
    "target": None,
    "threads": None,
    "opt_level": 2,
    "precision": EXACT,
    "log": None,
    "require_tuned": False,
    "check_weights": True,
}
MAX_NUMBERS = 8  # Values of the Python numbers for one set of shapes. A counter would have every call compile.


def backend(
    module: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Nothing is compiled before the first call, which has the real shapes.

    A mistake in the options is raised there too, where Dynamo neither wraps nor suppresses it.
    """
    return CompiledGraph(Capture(module, examples), dict(options or {}), mode, _shared()).call


@dataclass(frozen=True)
class _Shared:
    """By all graphs of one call of torch.compile, whose graph breaks and new shapes make many."""

    warned: set[str] = field(default_factory=set)
    pool: WeightPool = field(default_factory=WeightPool)


class CompiledGraph:
    def __init__(self, capture: Capture, options: Mapping[str, Any], mode: str | None, shared: _Shared) -> None:
        self._capture, self._options, self._mode, self._shared = capture, options, mode, shared
        self._ready: tuple[Compiler, WeightWatch] | None = None
        self._objection = capture.objection
        self._traces: dict[tuple[Hashable, Hashable], Trace] = {}
        self._dynamic_traces: list[tuple[Hashable, Trace]] = []  # With the constants that each was made for.
        self._stays_dynamic = True
        self._lock = threading.Lock()  # Held to find or make a plan, and never to run one.

    def call(self, *given: Any) -> Any:
        with self._lock:
            run = self._prepare(self._capture.arguments(given))
        if run is not None:
            try:
                with torch.no_grad():
                    return run()
            except REFUSALS as error:  # From a part that is compiled only as the model runs.
                self._give_up(str(error))
        return self._capture.module(*given)

    def _prepare(self, arguments: Sequence[Any]) -> Callable[[], Any] | None:
        self._ready = self._ready or self._set_up()
        if objection := self._objection or passing_objection():
            self._warn(f"a graph runs in PyTorch: {objection}")
            return None
        if self._stays_dynamic and (carried := self._capture.sizes.with_carriers(arguments)):
            try:
                if found := self._dynamic_trace(carried):
                    return self._planned(found[0], carried, found[1])
            except REFUSALS:
                self._stays_dynamic = False
                self._dynamic_traces.clear()
        try:
            traced = self._fixed_trace(arguments)
            return self._planned(traced, arguments, Values({})) if traced else None
        except REFUSALS as error:
            self._give_up(str(error))
            return None

    def _planned(self, traced: Trace, arguments: Sequence[Any], sizes: Values) -> Callable[[], Any] | None:
        if not traced.layouts.computes:
            return None
        assert self._ready is not None
        compiler, watch = self._ready
        watch.leave_out(traced.written)
        snapshot = watch.current(arguments)
        plan: Plan = snapshot.plans.pop(traced, None) or Plan(traced, arguments, set(snapshot.positions), compiler)
        _keep(snapshot.plans, traced, plan, lambda each: each.nbytes)
        if plan.left_out:
            lines = "".join(f"\n  {name}: {why}" for name, why in plan.left_out.items())
            self._warn(f"these run in PyTorch, and the rest of their graph in Tilewright:{lines}")
        return partial(plan.run, arguments, sizes)

    def _dynamic_trace(self, arguments: Sequence[Any]) -> tuple[Trace, Values] | None:
        constants = self._capture.constants(arguments)
        for known, traced in self._dynamic_traces:
            if known == constants and (sizes := traced.sizes_in(arguments)) is not None:
                return traced, sizes
        if len(self._dynamic_traces) >= MAX_NUMBERS:
            return None
        traced = trace(self._capture, arguments, is_dynamic=True)
        if (sizes := traced.sizes_in(arguments)) is None:
            raise UnsupportedError("its guards fail for the very call that was traced")
        self._dynamic_traces.append((constants, traced))
        return traced, sizes

    def _fixed_trace(self, arguments: Sequence[Any]) -> Trace | None:
        key = self._capture.signature(arguments)
        if (traced := self._traces.pop(key, None)) is None:
            constants = {known for known, _ in self._dynamic_traces}
            if sum(shapes == key[0] for shapes, _ in self._traces) >= MAX_NUMBERS or (
                len(constants) >= MAX_NUMBERS and self._capture.constants(arguments) not in constants
            ):
                self._warn(
                    "a graph runs in PyTorch: it takes a Python number that keeps changing, "
                    "and each value would be compiled anew; pass it as a tensor"
                )
                return None
            traced = trace(self._capture, arguments)
        _keep(self._traces, key, traced, lambda each: 0)
        return traced

    def _set_up(self) -> tuple[Compiler, WeightWatch]:
        if self._mode is not None:
            raise OptionError(f"the tilewright backend has no mode {self._mode!r}; to search for speed, use tw.tune")
        if unknown := [name for name in self._options if name not in DEFAULTS]:
            raise OptionError(f"the tilewright backend has no option {unknown[0]!r}; it has {', '.join(DEFAULTS)}")
        options = {**DEFAULTS, **self._options}
        for name in ("require_tuned", "check_weights"):
            if not isinstance(options[name], bool):
                raise OptionError(f"{name} is True or False, not {options[name]!r}")
        device = self._capture.device.type
        target = parse_target(options["target"] or device, options["threads"])
        if device != CPU and (target.device != device or not target.machine.is_gpu):
            self._objection = f"its tensors are on a GPU, and the target is {options['target']}"
        target.machine.check_host()
        level, log, required = options["opt_level"], options["log"], options["require_tuned"]
        compiler = Compiler(target, level, log, required, Dump(None), precision=options["precision"])
        compiler.pool = self._shared.pool if target.device == CPU else None
        message = "weights that keep changing are now passed as inputs, which needs no compiling but runs slower"
        checker = parse_target(device, options["threads"]) if options["check_weights"] else None
        watch = WeightWatch(self._capture.weights, checker, lambda: self._warn(message))
        if checker and options["precision"] == EXACT and not required:
            watch.leave_out(self._capture.streamed)
        return compiler, watch

    def _give_up(self, reason: str) -> None:
        self._objection = reason
        self._warn(f"a graph runs in PyTorch: {reason}")

    def _warn(self, message: str) -> None:
        if message not in self._shared.warned:
            self._shared.warned.add(message)
            warnings.warn(f"tilewright: {message}", stacklevel=2)


def _keep(cache: dict[Any, Any], key: Hashable, value: Any, nbytes: Callable[[Any], int]) -> None:
    """Add the newest entry, and drop the oldest while there is too much."""
    cache[key] = value
    while len(cache) > MAX_SPECIALISATIONS or (
        len(cache) > 1 and sum(map(nbytes, list(cache.values()))) > MAX_SPECIALISED_BYTES
    ):
        cache.pop(next(iter(cache)), None)


def _shared() -> _Shared:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    shared = _Shared()
    with suppress(AttributeError, TypeError):  # Dynamo's insides may change, and then each graph is by itself.
        shared = vars(InstructionTranslator.current_tx().output.compiler_fn).setdefault("_tilewright", shared)
    return shared
