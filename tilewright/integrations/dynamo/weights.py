"""Keeping compiled-in weights true: noticing when they change, and giving up on those that keep changing."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from tilewright.integrations.dynamo.checksums import Checksums
from tilewright.integrations.dynamo.layouts import run_of_memory
from tilewright.runtime.cuda.dlpack import is_capturing
from tilewright.targets import Target

MAX_RECOMPILATIONS = 2  # In a row, for new weights. The next change turns the tensors that changed into inputs.
SETTLED_CALLS = 200  # Weights that lasted this many calls have repaid their compilation, and end the row.
MAX_DEMOTIONS = 3  # At this one, all weights become inputs.
MAX_INSTANCES = 64  # Of modules that share a graph, as the layers of one model may.


class Snapshot:
    """The weights of one module at one time, and the code that has them compiled in."""

    def __init__(self, positions: Sequence[int], arguments: Sequence[Any], checker: Target | None, age: int) -> None:
        self.positions, self.age, self.calls = positions, age, 0
        plans: dict[Hashable, Any] = {}
        self.plans, tensors = plans, [arguments[n] for n in positions]
        # Dynamo keeps a graph for good, and the packed weights should not outlive their module. A weak reference to a
        # tensor itself would make `swap_tensors` fail.
        self._blocks = [(id(x), weakref.ref(x.untyped_storage(), lambda _: plans.clear())) for x in tensors]
        self._stamps = list(map(_stamp, tensors))
        self._sums = Checksums(list(map(run_of_memory, tensors)), checker) if checker and tensors else None

    def changed(self, arguments: Sequence[Any]) -> list[int]:
        """The positions of some weights that are not what they were, unless all are."""
        if found := self.replaced(arguments):
            return found
        if found := [n for n, stamp in zip(self.positions, self._stamps) if _stamp(arguments[n]) != stamp]:
            return found
        # Only now is it certain that the memory is still there.
        return [self.positions[n] for n in self._sums.changed()] if self._sums and not is_capturing() else []

    def replaced(self, arguments: Sequence[Any]) -> list[int]:
        known = zip(self.positions, self._blocks)
        return [n for n, (name, block) in known if id(x := arguments[n]) != name or x.untyped_storage() is not block()]

    def is_succeeded_by(self, arguments: Sequence[Any]) -> bool:
        """Whether these weights take the place of ours, and are not those of another module beside it."""
        is_gone = any(block() is None for _, block in self._blocks)
        return is_gone or 2 * len(self.replaced(arguments)) <= len(self.positions)


class WeightWatch:
    def __init__(self, positions: Sequence[int], checker: Target | None, notify: Callable[[], None]) -> None:
        """`checker` is the target that sums the weights, if any does. `notify` is called when some become inputs."""
        self._positions, self._checker, self._notify = tuple(positions), checker, notify
        self._snapshots: dict[tuple[int, ...], Snapshot] = {}
        self._demotions = 0

    def current(self, arguments: Sequence[Any]) -> Snapshot:
        snapshot = self._snapshots.get(self._key(arguments))
        if snapshot is None:
            snapshot = self._add(arguments)
        elif changed := snapshot.changed(arguments):
            snapshot = self._renew(self._key(arguments), changed, arguments)
        snapshot.calls += 1
        return snapshot

    def leave_out(self, positions: Collection[int]) -> None:
        """They become inputs."""
        if positions and len(kept := tuple(n for n in self._positions if n not in positions)) < len(self._positions):
            self._positions = kept
            self._snapshots.clear()

    def _key(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        return tuple([id(arguments[n]) for n in self._positions])

    def _add(self, arguments: Sequence[Any]) -> Snapshot:
        for key, old in self._snapshots.items():
            if old.is_succeeded_by(arguments):
                return self._renew(key, old.replaced(arguments), arguments)
        if len(self._snapshots) == MAX_INSTANCES:
            self._demote(self._positions)
        return self._take(arguments, age=0)

    def _renew(self, key: tuple[int, ...], changed: Sequence[int], arguments: Sequence[Any]) -> Snapshot:
        old = self._snapshots.pop(key)
        age = 1 if old.calls >= SETTLED_CALLS else old.age + 1
        if age > MAX_RECOMPILATIONS:
            self._demote(changed)
        return self._take(arguments, age)

    def _demote(self, changed: Sequence[int]) -> None:
        self._demotions += 1
        self.leave_out(set(changed if self._demotions < MAX_DEMOTIONS else self._positions))
        self._notify()

    def _take(self, arguments: Sequence[Any], age: int) -> Snapshot:
        self._snapshots[self._key(arguments)] = snapshot = Snapshot(self._positions, arguments, self._checker, age)
        return snapshot


def _stamp(tensor: Any) -> tuple[int, int]:
    """A tensor that was made under inference_mode has no version."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
