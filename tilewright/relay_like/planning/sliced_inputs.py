"""Finding where a fused node slices its inputs. The steps of an unrolled loop differ in nothing else."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.relay_like.graph import Node
from tilewright.te.index import as_index


class SlicedInput(NamedTuple):
    position: int  # Among the fused node's inputs.
    axis: int  # The first that has several elements.
    offset: int  # In bytes, of the slice's start along that axis.


def sliced_inputs(node: Node) -> dict[Node, SlicedInput]:
    """By the member that slices it, each row-major input that no other member reads."""
    if node.body is None:
        return {}
    found = {}
    for member in node.body.nodes:
        if member.op != "slice" or (inner := member.inputs[0]) not in node.body.inputs:
            continue
        position = node.body.inputs.index(inner)
        whole, axis = node.inputs[position], next((n for n, size in enumerate(inner.shape) if size != 1), None)
        if axis is None or whole.data is not None or whole.type.layout or not whole.type.is_static:
            continue
        start, size = member.attrs["starts"][axis], as_index(whole.shape[axis]).const
        if isinstance(start, int) and size and sum(inner in each.inputs for each in node.body.nodes) == 1:
            found[member] = SlicedInput(position, axis, start * whole.type.nbytes // size)
    return found
