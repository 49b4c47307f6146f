"""Partitioning a model where the importer needs a value that exists only at run time.

An importer is a function that builds a graph. When it asks for such a value, the import stops, and what has been built
becomes a partition. Once the answer is known, the function runs again from its start, and is given the answers so far.
`runtime/partitions.py` has the other half.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.symbolic.integers import NeedsFixedSizes
from tilewright.relay_like import Graph, Value
from tilewright.relay_like.graph import CHECK, INTERNAL, Node
from tilewright.runtime.partitions import Question
from tilewright.runtime.ports import Port
from tilewright.runtime.sizing import Dimension
from tilewright.runtime.state import StateSlot

if TYPE_CHECKING:
    from tilewright.frontends.folding import FoldingBuilder


@dataclass(frozen=True)
class Function:
    """A model or a loop's body: what builds its outputs from inputs of any shapes that the ports allow."""

    inputs: tuple[Port, ...]
    build: Callable[[FoldingBuilder, Sequence[Value]], Sequence[Value]]
    output_names: tuple[str, ...]
    state: tuple[StateSlot, ...] = ()  # The last inputs and outputs are its own.
    ranges: Mapping[str, Dimension] = field(default_factory=dict)
    draws: bool = False  # Whether its builder must be given a generator of random numbers.


@dataclass(frozen=True)
class Partition:
    """One partition, not yet compiled."""

    graph: Graph | None  # None if the question is about slots that exist already.
    reads: tuple[int, ...] | None = None  # The slots that the graph takes. None is the model's inputs.
    question: Question | None = None
    body: Function | None = None

    def whole_graph(self) -> Graph:
        if self.question is not None or self.graph is None:
            raise UnsupportedError(
                f"the model is not one graph, but is partitioned: {self.question and self.question.origin}"
            )
        return self.graph


class Unanswered(Exception):
    """Ends an import at the first question that has no answer yet."""

    def __init__(self, partition: Partition) -> None:
        self.partition = partition


class WouldPartition(Exception):
    """Ends a block of `Partitioner.without_questions` at its first question, which is then not asked."""


class Partitioner:
    """Keeps track of which of a builder's values have a slot."""

    def __init__(self, builder: FoldingBuilder, answers: Sequence[Hashable]) -> None:
        self._builder, self._answers, self.asked = builder, answers, 0
        self.slots: dict[Value, int] = {}
        # The importer's tables of the values that later nodes may read. A partition returns those that it computes.
        self.scopes: list[dict[str, Any]] = []
        self.checks: list[Value] = []  # The results of the checks, which run though nothing reads them.
        self._users: defaultdict[Value, list[Node]] = defaultdict(list)
        self._positions: dict[Node, int] = {}
        self._may_ask = True

    @contextmanager
    def without_questions(self) -> Iterator[None]:
        before, self._may_ask = self._may_ask, False
        try:
            yield
        finally:
            self._may_ask = before

    def note(self, node: Node) -> None:
        self._positions[node] = len(self._positions)
        if node.op == CHECK:
            self.checks += node.outputs
        for value in node.inputs:
            self._users[value].append(node)

    def give_slots(self, values: Iterable[Value]) -> None:
        for value in values:
            self.slots[value] = len(self.slots)

    def ask(self, about: Sequence[Value], question: Callable[[], Question], body: Function | None = None) -> Any:
        """The answer, if it is known. By the time that `question` is called, `about` have their slots."""
        if not self._may_ask:
            raise WouldPartition
        if self._builder.facts:
            raise NeedsFixedSizes("what it does depends on values, so the model is partitioned")
        about = [*about, *self.checks]  # One that fails must do so before the next partition is compiled.
        nodes = self._needed(about)
        inside, named = set(nodes), {x for scope in self.scopes for x in scope.values() if isinstance(x, Value)}

        def outlives(node: Node, value: Value) -> bool:
            # To miss one would cost time but no correctness, since a later partition computes whatever it lacks.
            later = len(node.outputs) > 1 or value in named or not inside.issuperset(self._users[value])
            return later and not self._builder.is_constant(value)

        kept = [value for node in nodes for value in node.outputs if outlives(node, value)]
        outputs = [value for value in dict.fromkeys([*about, *kept]) if value not in self.slots]
        partition = (
            None if self.asked < len(self._answers) else self._partition(nodes, outputs, map(str, range(len(outputs))))
        )
        self.give_slots(outputs)
        if partition is not None:
            raise Unanswered(replace(partition, question=question(), body=body))
        self.asked += 1
        return self._answers[self.asked - 1]

    def finish(self, outputs: Sequence[Value], names: Sequence[str]) -> Partition:
        """The last partition, less the nodes that served only to work out constants. A value may be an output twice."""
        nodes = self._needed([*outputs, *self.checks])
        if not self.asked:
            return Partition(Graph(tuple(self._builder.inputs), tuple(nodes), tuple(outputs), tuple(names)))
        return self._partition(nodes, outputs, names)

    def _needed(self, values: Iterable[Value]) -> list[Node]:
        producers, pending = self._builder.producers, list(values)
        found: set[Node] = set()
        while pending:
            value = pending.pop()
            if value not in self.slots and (node := producers.get(value)) and node not in found:
                found.add(node)
                pending += node.inputs
        return sorted(found, key=self._positions.__getitem__)

    def _partition(self, nodes: Sequence[Node], outputs: Sequence[Value], names: Iterable[str]) -> Partition:
        if not outputs:
            return Partition(None, ())
        read = [value for value in (*(x for node in nodes for x in node.inputs), *outputs) if value in self.slots]
        given = {value: value.name for value in self._builder.inputs}
        inputs = {x: Value(given.get(x) or f"{INTERNAL}slot {self.slots[x]}>", x.type) for x in read}
        graph = Graph(
            tuple(inputs.values()),
            tuple(replace(node, inputs=tuple(inputs.get(x, x) for x in node.inputs)) for node in nodes),
            tuple(inputs.get(value, value) for value in outputs),
            tuple(names),
        )
        return Partition(graph, tuple(self.slots[value] for value in inputs))
