"""Checking that state can take its next value, and adding the guards that keep what grows inside its range."""

from __future__ import annotations

from dataclasses import replace

from tilewright.errors import ModelError
from tilewright.relay_like.graph import Graph
from tilewright.runtime.sizing import MAX_SIZE
from tilewright.te.index import Index, as_index


def guard_state(graph: Graph) -> Graph:
    if (sizes := graph.sizes) is None:
        return graph
    full: dict[Index, str] = {}
    symbols = {dimension.name: symbol for symbol, dimension in sizes.dimensions.items()}
    for taken, given in graph.state_pairs:
        port, new = sizes.ports[taken], graph.outputs[given]
        dims = port.shape or ()
        fits = len(dims) == new.type.rank and all(
            isinstance(dim, str) or dim == n or as_index(n).free - sizes.dimensions.keys()
            for dim, n in zip(dims, new.shape)
        )
        if not fits or port.dtype != new.dtype:
            raise ModelError(f"the state {port} cannot take its next value, which is {new.type}")
        for dim, size in zip(dims, map(as_index, new.shape)):
            # A size that values decide is checked once they have.
            if not isinstance(dim, str) or (growth := size - symbols[dim]) == 0 or size.free - sizes.dimensions.keys():
                continue
            allowed, state = sizes.dimensions[symbols[dim]], f"the state {port.name!r}"
            if (most := allowed.most) < MAX_SIZE:
                full.setdefault(
                    most - size, f"{state} is full: {size} must fit its dimension {dim}, which holds {most}"
                )
            if (least := allowed.least) and growth.lo < 0:
                full.setdefault(size - least, f"{state} needs that {size}, its next {dim}, is at least {least}")
    return replace(graph, sizes=replace(sizes, guards={**full, **sizes.guards}))
