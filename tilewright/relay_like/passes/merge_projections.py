"""Merging the matmuls that project one value with different weights, such as attention's Q, K and V, into one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.relay_like.builder import GraphBuilder
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.passes.eliminate_dead_code import eliminate_dead_code
from tilewright.relay_like.passes.fold_batch_norm import is_per_channel
from tilewright.relay_like.passes.rewrite import VIEWS, is_plain
from tilewright.relay_like.patterns import widens_halves
from tilewright.relay_like.registry import attribute_key
from tilewright.relay_like.sampling import DEFAULTS, GraphSampler


@dataclass(frozen=True, eq=False)
class _Projection:
    nodes: tuple[Node, ...]  # The matmul, and the addition of its bias if it has one.
    constants: tuple[Array, ...]  # The weights, and if they are quantised their scales and zero points.
    bias: Array | None

    @property
    def result(self) -> Value:
        return self.nodes[-1].output


def merge_projections(graph: Graph, sampler: GraphSampler = DEFAULTS) -> Graph:
    """Each result becomes a slice of one wider product.

    By default only results that matmuls read through views are merged, because those readers absorb a slice. An
    activation behind a slice would turn from an epilogue into a kernel.
    """
    graph = eliminate_dead_code(graph)
    outputs = set(graph.outputs)
    absorbed = _read_only_by_matmuls(graph, outputs)
    alike: defaultdict[Hashable, list[_Projection]] = defaultdict(list)
    for node in graph.nodes:
        if node.op in ("matmul", "packed_matmul") and (found := _projection(graph, node, outputs)):
            forms = tuple((len(x), x.dtype) for x in found.constants)
            alike[node.inputs[0], attribute_key(node.attrs), forms].append(found)
    replacements: dict[Node, Sequence[Node]] = {}
    for everyone in alike.values():
        default = [member for member in everyone if member.result in absorbed]
        sets = {"none": [], "all": everyone} | ({"absorbed": default} if 1 < len(default) < len(everyone) else {})
        usual = "none" if len(default) < 2 else "absorbed" if "absorbed" in sets else "all"
        concerned = [node for member in everyone for node in (*member.nodes, *graph.users[member.result])]
        if members := sets[sampler.choose("merged", concerned, sets if len(everyone) > 1 else (), usual)]:
            replacements |= {node: () for member in members for node in member.nodes}
            replacements[members[0].nodes[0]] = _merged(graph, members)
    nodes = tuple(new for node in graph.nodes for new in replacements.get(node, (node,)))
    return eliminate_dead_code(replace(graph, nodes=nodes))


def _read_only_by_matmuls(graph: Graph, outputs: set[Value]) -> set[Value]:
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        for value in node.outputs:
            others = [user for user in graph.users[value] if user.op != "matmul"]
            if value not in outputs and all((x.op in VIEWS or widens_halves(x)) and x.output in found for x in others):
                found.add(value)
    return found


def _projection(graph: Graph, matmul: Node, outputs: set[Value]) -> _Projection | None:
    def has_one_reader(value: Value) -> bool:
        return len(graph.users[value]) == 1 and value not in outputs

    # Weights that something else reads would have to be stored twice.
    weights, order = matmul.inputs[1], (0, 1)
    if not is_plain(matmul) or weights.type.rank != 2 or not has_one_reader(weights):
        return None
    if (transpose := graph.producers.get(weights)) and transpose.op == "transpose":
        weights, order = transpose.inputs[0], transpose.attrs["perm"]
    if not all(x.data is not None and has_one_reader(x) for x in (weights, *matmul.inputs[2:])):
        return None
    constants = np.asarray(weights.data).transpose(order), *(np.asarray(x.data) for x in matmul.inputs[2:])
    if has_one_reader(matmul.output) and (addition := graph.users[matmul.output][0]).op == "add" and is_plain(addition):
        for bias in addition.inputs:
            if bias.data is not None and is_per_channel(matmul, bias.data):
                return _Projection((matmul, addition), constants, bias.data)
    return _Projection((matmul,), constants, None)


def _merged(graph: Graph, members: Sequence[_Projection]) -> list[Node]:
    """The nodes that compute all the members' results. Those stay the same values, so their readers need no change."""
    b, first = GraphBuilder(), members[0].nodes[0]
    b.inputs.append(first.inputs[0])
    b.sources = _sources(member.nodes[0] for member in members)
    constants = [np.concatenate(parts, axis=1) for parts in zip(*(member.constants for member in members))]
    for array in constants:
        array.flags.writeable = False  # Saves the builder a copy.
    whole = b.call(first.op, first.inputs[0], *map(b.constant, constants), **first.attrs)
    if additions := [node for member in members for node in member.nodes[1:]]:
        b.sources = _sources(additions)
        whole = b.add(whole, np.concatenate([_bias_row(member) for member in members]))
    nodes, start = list(b.nodes), 0
    for member in members:
        b.slice(whole, starts=(*[0] * (whole.type.rank - 1), start), sizes=member.result.shape)
        # A slice ends up in its reader's kernel, which does none of the projection's work.
        reader = next(iter(graph.users[member.result]), member.nodes[-1])
        nodes.append(replace(b.nodes[-1], outputs=(member.result,), sources=reader.sources))
        start += member.constants[0].shape[1]
    return nodes


def _bias_row(member: _Projection) -> Array:
    # Adding -0.0 changes nothing, not even the sign of a zero.
    bias = np.array(-0.0).astype(dtypes.to_numpy(member.result.dtype)) if member.bias is None else member.bias
    return np.broadcast_to(bias.ravel(), member.constants[0].shape[1:])


def _sources(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for node in nodes for name in node.sources))
