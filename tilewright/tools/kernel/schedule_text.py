"""A trace as the body of a function that calls the primitives."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilewright.relay_like.planning.kernels import Task
from tilewright.schedule import Stage, trace
from tilewright.targets.lowered import new_schedule
from tilewright.te.expr import Axis
from tilewright.te.intrinsic import INTRINSICS, TensorIntrin
from tilewright.te.tensor import Tensor
from tilewright.tools.kernel.identifiers import Identifiers


class ScheduleText:
    """A tensor or an axis gets its variable from the primitive that returns it, or else where it is first used."""

    def __init__(self, task: Task, text: str, tensors: Mapping[Tensor, str]) -> None:
        self._schedule = new_schedule(task)
        self._results = trace.replay(self._schedule, text)
        self._identifiers = Identifiers(tensors.values())
        self._names: dict[Tensor | Axis, str] = dict(tensors.items())
        self._fields: dict[Tensor | Axis, str] = {}  # Where a named tuple holds them.
        self._lines = [f"{_targets(list(tensors.values()))} = (x for stage in s.stages for x in stage.op.outputs)"]

    def lines(self) -> list[str]:
        previous = None
        for (primitive, stage, args, keywords), result in zip(self._schedule.steps, self._results):
            if primitive == "decided":
                continue
            self._lines += [""] * (stage is not None and stage is not previous)
            previous = stage or previous
            receiver = self._spell(stage) if stage else "s"
            arguments = [*map(self._spell, args), *(f"{key}={self._spell(x)}" for key, x in keywords.items())]
            self._lines.append(f"{self._assignment(result, primitive)}{receiver}.{primitive}({', '.join(arguments)})")
        return self._lines

    def _assignment(self, result: Any, primitive: str) -> str:
        if result is None:
            return ""
        if hasattr(result, "_fields"):
            self._fields |= _parts(result, name := self._identifiers.new(primitive))
            return f"{name} = "
        return f"{_targets(list(map(self._new, result))) if isinstance(result, list | tuple) else self._new(result)} = "

    def _new(self, thing: Tensor | Axis) -> str:
        if thing not in self._names:
            head, fused, rest = thing.name.rpartition(".fused")
            self._names[thing] = self._identifiers.new(fused + rest if head.count(".") > 1 else thing.name)
        return self._names[thing]

    def _spell(self, value: Any) -> str:
        match value:
            case Stage():
                return f"s[{self._spell(value.op.outputs[0])}]"
            case Tensor() | Axis():
                if value not in self._names:
                    self._introduce(value)
                return self._names[value]
            case TensorIntrin():
                return _intrinsic(value.name)
            case list() | tuple():
                return f"[{', '.join(map(self._spell, value))}]"
        return json.dumps(value) if isinstance(value, str) else repr(value)

    def _introduce(self, thing: Tensor | Axis) -> None:
        """By an expression that means the same whatever primitives have been called since it came to be."""
        created, group = self._schedule.created, None
        if thing in self._fields:
            source = self._fields[thing]
        elif isinstance(thing, Tensor):
            source = f"s.created[{created.index(self._schedule[thing])}].op.output({thing.position})"
        else:
            stage = next(each for each in created if thing in each.axes)
            tensor = stage.op.outputs[0]
            source = f"s[{self._spell(tensor)}].axes[{stage.axes.index(thing)}]"
            for kind in ("axis", "reduce_axis"):
                if thing in (axes := getattr(tensor.op, kind)):
                    source, group = f"{self._spell(tensor)}.op.{kind}", axes
        self._lines.append(f"{_targets(list(map(self._new, group))) if group else self._new(thing)} = {source}")


def _targets(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) > 1 else f"[{names[0]}]"


def _parts(value: Any, path: str) -> Iterator[tuple[Tensor | Axis, str]]:
    if isinstance(value, Tensor | Axis):
        yield value, path
    elif isinstance(value, tuple):
        steps = [f".{field}" for field in getattr(value, "_fields", ())] or [f"[{n}]" for n in range(len(value))]
        for step, part in zip(steps, value):
            yield from _parts(part, path + step)


def _intrinsic(name: str) -> str:
    family, *words = name.split("/")
    if family not in INTRINSICS.families:
        return f"tw.intrinsics.declared({name!a})"
    arguments = [w if w.isdigit() else f"({w.replace('x', ', ')})" if w[0].isdigit() else f'"{w}"' for w in words]
    return f"tw.intrinsics.{family.partition('.')[2]}({', '.join(arguments)})"
