"""Going through a source graph's nodes in order, with the values that later ones will read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tilewright.frontends.folding import FoldingBuilder


@contextmanager
def walk(b: FoldingBuilder, nodes: Iterable[Any], values: dict[str, Any], reads: Mapping[str, int]) -> Iterator[Any]:
    """Gives the nodes whose `reads` are all among `values`, to which the caller adds their results.

    A value is dropped once it has been read as often as `reads` says, so that no partition returns it in vain.
    """

    def ready() -> Iterator[Any]:
        unread = Counter(reads)
        for node in nodes:
            # Nothing is known about what follows a refused node, so that is passed over.
            if all(each in values for each in node.reads):
                yield node
            unread.subtract(node.reads)
            for each in node.reads:
                if not unread[each]:
                    values.pop(each, None)

    caller = b.sources
    b.partitioner.scopes.append(values)
    try:
        yield ready()
    finally:
        b.partitioner.scopes.pop()
        b.sources = caller
