"""Tracing a module so that it stays as it was, and so that no change that `forward` makes to it is lost.

`torch.export` follows writes to buffers. It forgets most assignments without a word, and takes any other tensor for a
constant, which it may even write to. So each tensor that turns out to change is made a buffer of a wrapper, the module
is traced again, and an assignment becomes a write at the end of the call.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.pytorch.expectations import is_static
from tilewright.frontends.pytorch.exporting import export_module
from tilewright.frontends.pytorch.snapshots import Snapshot, contents_kept, place_of
from tilewright.frontends.pytorch.writes import inputs_of, may_be_written


@dataclass(frozen=True, eq=False)
class Traced:
    """One call. That of a module returns a pair: its results, and the tensors that it has `created`."""

    program: Any
    names: Mapping[str, str] = field(default_factory=dict)  # The module's, for the tensors that the program stores.
    created: Sequence[str] = ()  # Where it leaves a tensor, and found none of that shape and dtype.
    changes: Sequence[str] = ()  # Those, and whatever else it changes that state cannot hold.
    first: Traced | None = None  # The first call, if that has changes. This then is any later one.


def trace_module(module: Any, example_inputs: Any, example_kwargs: Any) -> Traced:
    if isinstance(module, torch.jit.ScriptModule):
        raise ModelError("torch.export cannot trace TorchScript; compile the module that it was made from")
    before = Snapshot(module)
    if lazy := [name for name, x in before.tensors.items() if torch.nn.parameter.is_lazy(x)]:
        raise ModelError(f'{type(module).__name__}: "{lazy[0]}" has no values yet; call the module before compiling it')
    try:
        first, call = _trace(module, before, (example_inputs, example_kwargs), ())
        if not first.changes:
            return first
        # Such changes are harmless if they only prepare the later calls, or if nothing reads them.
        state = call.go_on()
        try:
            later, _ = _trace(module, Snapshot(module), (example_inputs, example_kwargs), state)
        except ModelError as error:
            raise unsettled(type(module).__name__, first) from error
        if later.changes:
            raise unsettled(type(module).__name__, later)
        return replace(later, first=first)
    finally:
        before.restore()


def unsettled(name: str, call: Traced) -> UnsupportedError:
    if call.created:
        return UnsupportedError(
            f'{name} puts a tensor in "{call.created[0]}", which held none of that shape and dtype, as state must.\n'
            "  Give it its starting value before compiling. Give a cache its full length, and write into it."
        )
    return UnsupportedError(
        f'{name} changes "{call.changes[0]}", which is no tensor, so a compiled model cannot carry it from call to '
        "call.\n  Keep it in a tensor. If it changes only once, call the module before compiling it."
    )


def _trace(module: Any, before: Snapshot, examples: tuple[Any, Any], state: Collection[str]) -> tuple[Traced, _Call]:
    """`state` names tensors that are known to be no constants."""
    sharing, copies = _sharing(before.tensors), dict[str, Any]()
    while True:
        before.restore(copies.get)
        call = _Call(module, held := before.tensors | copies, state)
        try:
            with contents_kept([x for x in held.values() if id(x) not in call.registered]):
                program = export_module(call.wrapper, *examples, name=type(module).__name__)
        finally:
            before.restore()
        written = call.written(program)
        for name in call.assigned + call.created:
            if written.intersection(group := [*sharing.get(name, ()), *call.sharing.get(name, ())]):
                raise UnsupportedError(
                    f'{type(module).__name__} assigns to "{name}", which shares memory with '
                    f'"{next(x for x in group if x != name)}", and also changes one of them in place.\n'
                    "  Give each a tensor of its own, with clone()."
                )
        # An assignment parts a name from the others that its tensor has.
        parted = {name: _copy(held[name]) for name in call.assigned if name in sharing and name not in copies}
        state = call.state = {*state, *written, *call.assigned}
        if not parted and all(id(held[name]) in call.registered for name in state):
            break
        copies |= parted
    if not call.changes:
        call.drop_unread(program)
    constants = {
        target: call.first_names[id(x)] for target, x in program.constants.items() if id(x) in call.first_names
    }
    return Traced(program, constants | call.names, call.created, call.changes), call


class _Call:
    """The wrapper that is traced, and what it sees the module do."""

    def __init__(self, module: Any, held: Mapping[str, Any], state: Collection[str]) -> None:
        self._module, self._held, self.wrapper = module, held, torch.nn.Module()
        self.wrapper.add_module("root", module)
        self.wrapper.forward = functools.wraps(module.forward)(lambda *args, **kwargs: self._run(args, kwargs))
        first_names = self.first_names = {id(x): name for name, x in reversed(list(held.items()))}
        tensors = self._tensors()
        self.names = {target: target.removeprefix("root.") for target in tensors}
        self.names |= {x: first_names.get(id(tensors[x]), name) for x, name in self.names.items() if name not in held}
        self.registered = {id(x): target for target, x in tensors.items()}
        for name in sorted(state):
            if id(held[name]) not in self.registered:
                self.wrapper.register_buffer(target := f"held{len(self.names)}", held[name].detach())
                self.registered[id(held[name])], self.names[target] = target, first_names[id(held[name])]
        self.state = state
        self.assigned: list[str] = []
        self.created: list[str] = []
        self.changes: list[str] = []
        self.sharing: Mapping[str, Sequence[str]] = {}
        self._write_count = 0
        self._after: Snapshot | None = None

    def written(self, program: Any) -> set[str]:
        """The names of the tensors that the module may write in place, and of those that share their memory."""
        stored, own = {**program.state_dict, **program.constants}, self._own_writes(program)
        tensors = [stored.get(spec.target) for node, spec in inputs_of(program) if may_be_written(node, own)]
        blocks = {place_of(x)[0]: x for x in tensors if isinstance(x, torch.Tensor)}
        known = {place_of(x)[0] for x in self._held.values()}
        if any(x._version for block, x in blocks.items() if block not in known):
            raise UnsupportedError(
                f"{type(self._module).__name__} writes in place to a tensor that it does not hold, such as one inside "
                "a library.\n  Make that tensor a buffer of the module."
            )
        return {name for name, x in self._held.items() if place_of(x)[0] in blocks}

    def drop_unread(self, program: Any) -> None:
        """A plain tensor that is only assigned to, such as a layer's last result, need not be state."""
        own = self._own_writes(program)
        for node, spec in inputs_of(program):
            if spec.target in self.wrapper._buffers and len(node.users) == 1 and next(iter(node.users)) in own:
                program.graph.erase_node(next(iter(node.users)))
                program.graph_module.recompile()

    def _own_writes(self, program: Any) -> Sequence[Any]:
        """Those that stand for assignments."""
        writes: Sequence[Any] = program.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        return writes[len(writes) - self._write_count :]

    def go_on(self) -> Sequence[str]:
        """Leave the module as the call did, but for its tensors' contents. Returns the names of those that it set."""

        def real(name: str, x: Any) -> Any:
            return torch.zeros(tuple(x.shape), dtype=x.dtype) if name in self.created else self._held.get(name, x)

        assert self._after is not None
        self._after.restore(real)
        return [name for name in (*self.state, *self.created) if name in self._after.tensors]

    def _tensors(self) -> dict[str, Any]:
        wrapper = self.wrapper
        return dict([*wrapper.named_parameters(remove_duplicate=False), *wrapper.named_buffers(remove_duplicate=False)])

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        stand_ins, start = self._tensors(), Snapshot(self._module)
        old = {name: stand_ins.get(self.registered.get(id(x), ""), x) for name, x in start.tensors.items()}
        places = {name: place_of(x) for name, x in old.items()}
        start.restore(lambda name, tensor: old[name], guarded=True)
        try:
            results = self._module(*args, **kwargs)
            self._after = after = Snapshot(self._module)
        finally:
            start.restore()
        if moved := [name for name, x in old.items() if place_of(x) != places[name]]:
            raise UnsupportedError(
                f'{type(self._module).__name__} replaces the data or the shape of "{moved[0]}" in place, which '
                "tracing cannot follow.\n  Write to it with copy_(), or assign to the attribute itself."
            )
        new = {name: x for name, x in after.tensors.items() if place_of(x) != places.get(name)}
        self.assigned = [name for name, x in new.items() if name in old and _is_like(old[name], x)]
        self.created = [name for name in new if name not in self.assigned]
        self.changes = [*self.created, *start.differences(after)]
        self.sharing = _sharing(after.tensors)
        if not all(is_static(new[name]) for name in self.created):
            raise unsettled(type(self._module).__name__, Traced(None, created=self.created))
        outputs = results, [new[name] for name in self.created]
        if not (kept := [name for name in self.assigned if id(self._held.get(name)) in self.registered]):
            return outputs
        # Any of these may be an old value that is about to be overwritten.
        outputs, values = pytree.tree_map_only(torch.Tensor, torch.clone, (outputs, [new[name] for name in kept]))
        for name, value in zip(kept, values):
            (old[name].detach() if old[name].requires_grad else old[name]).copy_(value)
        self._write_count = len(kept)
        return outputs


def _sharing(tensors: Mapping[str, Any]) -> dict[str, Sequence[str]]:
    """For each name whose block of memory has several: all of those."""
    groups = defaultdict[Any, list[str]](list)
    for name, tensor in tensors.items():
        groups[place_of(tensor)[0]].append(name)
    return {name: group for group in groups.values() if len(group) > 1 for name in group}


def _copy(tensor: Any) -> Any:
    copy = tensor.detach().clone()
    return torch.nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else copy


def _is_like(old: Any, new: Any) -> bool:
    return is_static(new) and (old.shape, old.dtype) == (new.shape, new.dtype)
