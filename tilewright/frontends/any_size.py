"""Importing a model once for all the sizes of its dynamic dimensions."""

from __future__ import annotations

from dataclasses import replace

from tilewright.errors import SizeMismatch, TilewrightError
from tilewright.frontends.folding import import_partition
from tilewright.frontends.partitioning import Function
from tilewright.frontends.symbolic.integers import NeedsFixedSizes
from tilewright.frontends.symbolic.size_facts import SizeFacts
from tilewright.relay_like.graph import Graph
from tilewright.te.index import as_index

MAX_STARTS = 64  # Each has learnt something new about the dimensions.


def import_for_any_size(function: Function, facts: SizeFacts) -> Graph:
    """Raises `NeedsFixedSizes`, which names the node, if that cannot be done.

    A fault of the model ends that way too. It is reported for what it is once the model is imported for some shapes.
    """
    mismatch = ""  # The first that could not be mended, which is the one at the typical sizes.
    for _ in range(MAX_STARTS):
        try:
            partition = import_partition(function, {port.name: facts.shape(port) for port in facts.ports}, (), facts)
            return replace(partition.whole_graph(), sizes=facts.result(), state=function.state)
        except SizeMismatch as error:
            first, second = map(as_index, error.sizes)
            if not facts.learn(first, second):
                mismatch = mismatch or str(error)
                if not facts.reconsider(first.free | second.free):
                    raise NeedsFixedSizes(mismatch) from None
        except TilewrightError as error:
            raise NeedsFixedSizes(str(error)) from None
    raise NeedsFixedSizes(f"{facts.place}: the dimensions depend on each other in more than {MAX_STARTS} ways")
