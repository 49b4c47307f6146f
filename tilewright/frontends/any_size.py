"""Importing a model once for all sizes: those of its dynamic dimensions, and those that values decide."""

from __future__ import annotations

from dataclasses import replace

from tilewright.errors import ModelError, SizeMismatch, TilewrightError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.function import Function
from tilewright.frontends.symbolic.integers import NeedsFixedSizes
from tilewright.frontends.symbolic.size_facts import SizeFacts
from tilewright.relay_like.graph import Graph
from tilewright.te.index import as_index

MAX_STARTS = 64  # Each has learnt something new about the dimensions.


def import_for_any_size(function: Function, facts: SizeFacts) -> Graph:
    """Raises `NeedsFixedSizes`, which names the node, if that cannot be done.

    A fault of the model ends that way too. It is reported for what it is once the model is imported for some shapes.
    """
    first_error = ""  # That could not be mended, which is the one at the typical sizes.
    for _ in range(MAX_STARTS):
        b = FoldingBuilder(facts)
        try:
            inputs = [b.input(port.name, facts.shape(port), port.dtype) for port in facts.ports]
            graph = b.graph(function.build(b, inputs), function.output_names)
            return replace(graph, sizes=facts.result(), state=function.state)
        except ModelError as error:
            sizes = list(map(as_index, error.sizes)) if isinstance(error, SizeMismatch) else []
            if sizes and facts.learn(*sizes):
                continue
            first_error = first_error or str(error)
            if not ((sizes and facts.reconsider(sizes[0].free | sizes[1].free)) or facts.turn_back()):
                raise NeedsFixedSizes(first_error) from None
        except TilewrightError as error:
            raise NeedsFixedSizes(str(error)) from None
    raise NeedsFixedSizes(f"{facts.place}: the dimensions depend on each other in more than {MAX_STARTS} ways")
