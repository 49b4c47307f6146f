"""The NPU's own graph passes, and its pipeline.

Every level folds quantisation and fuses epilogues, since a layer is what the hardware runs.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.passes.fit_integer_products import ByteProducts
from tilewright.relay_like.passes.fuse_operators import fuse_operators
from tilewright.relay_like.passes.pipeline import SIMPLIFICATION, Pass
from tilewright.runtime.npu.hardware import Npu
from tilewright.targets.npu.byte_products import fit_to_array

PIPELINE = (*SIMPLIFICATION, "fit_to_array", "copy_at_ends", "fuse_layers", "assign_layouts")
ON_GROWING_STATE = ("guard_state", "append_to_state", "widen_scatters")


def own_passes(npu: Npu, target: ByteProducts) -> dict[str, Pass]:
    return {
        "fit_to_array": partial(fit_to_array, npu=npu, target=target),
        "copy_at_ends": copy_at_ends,
        "fuse_layers": partial(fuse_operators, bare=True),
    }


def copy_at_ends(graph: Graph) -> Graph:
    """The caller's images are row-major. With a copy at each end, every layer can have its channels last.

    A copy that changes no layout takes no kernel.
    """

    def copy(x: Value) -> Node:
        return Node("reshape", (x,), {"shape": x.shape}, (Value(x.name, x.type),))

    state = {x for taken, given in graph.state_pairs for x in (graph.inputs[taken], graph.outputs[given])}
    first = {x: copy(x) for x in graph.inputs if x.type.rank >= 3 and x not in state}
    inside = {x: node.output for x, node in first.items()}
    nodes = [node.substitute(inside) for node in graph.nodes]
    last = {x: copy(x) for x in graph.outputs if x.type.rank >= 3 and x in graph.producers and x not in state}
    outputs = tuple(last[x].output if x in last else x for x in graph.outputs)
    return replace(graph, nodes=(*first.values(), *nodes, *last.values()), outputs=outputs)
