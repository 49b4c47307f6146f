"""Carrying TensorFlow's checks through tf2onnx, which knows no control edges and drops what no output reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

from tf2onnx import tfonnx
from tf2onnx.graph import Graph

from tilewright.frontends.onnx.table import CONVERTERS
from tilewright.frontends.tensorflow.converters import DOMAIN

MAX_MESSAGE = 300
# The operands that TensorFlow refuses if they are negative, by position. ONNX would count from the back, or crop.
_COUNTS = {
    **dict.fromkeys(("Bincount", "DenseBincount", "SparseToDense"), (0,)),
    **dict.fromkeys(("DynamicPartition", "SegmentSum", "SegmentProd", "Pad", "PadV2", "MirrorPad"), (1,)),
    **dict.fromkeys(("SparseSegmentSum", "SparseSegmentSumWithNumSegments"), (1, 2)),
    **dict.fromkeys(("TensorListGetItem", "TensorListSetItem"), (1,)),
    "CropAndResize": (2,),
}
_CALLEES = ("then_branch", "else_branch", "cond", "body")


@contextmanager
def checks_kept() -> Iterator[None]:
    """tf2onnx has no option for this, but looks both functions up by name."""
    read, prune = tfonnx.graphs_from_tf, Graph.delete_unused_nodes
    functions: dict[str, Any] = {}
    guards: set[Any] = set()
    checks = {op for (domain, op, _), each in CONVERTERS.items() if domain == DOMAIN and each.stops}

    def stops(node: Any) -> bool:
        inner = (node.get_body_graphs() or {}).values() or [functions[name] for name in _callees(node)]
        holds_one = node not in guards and any(stops(each) for graph in inner for each in graph.get_nodes())
        return holds_one or node.type.removeprefix(f"{DOMAIN}.") in checks

    def read_with_checks(*arguments: Any) -> Any:
        main, others = read(*arguments)
        functions.update({graph.graph_name: graph for graph in others})
        for graph in (main, *others):
            for node in list(graph.get_nodes()):
                if guarded := _guarded_assertion(node, functions):
                    guards.add(node)
                    _assert(graph, f"{node.name}/Assert", node.input[0], guarded)
        loops = [node for graph in (main, *others) for node in graph.get_nodes() if node.type.endswith("While")]
        counters = {counter for loop in loops for counter in _counters(loop, functions[_callees(loop)[1]])}
        for graph in (main, *others):
            for node in [each for each in graph.get_nodes() if each.type == "Assert"]:
                condition, texts = _unswitched(node.inputs[0], node.input[0]), node.inputs[1:]
                graph.remove_node(node.name)
                _assert(graph, node.name, condition, texts)
            for node in list(graph.get_nodes()):
                _check_counts(graph, node, counters)
        return main, others

    def prune_but_checks(graph: Any, outputs: Sequence[str]) -> None:
        kept = [name for node in graph.get_nodes() if stops(node) for name in node.output]
        prune(graph, outputs and [*outputs, *kept])

    with (
        mock.patch.object(tfonnx, "graphs_from_tf", read_with_checks),
        mock.patch.object(Graph, "delete_unused_nodes", prune_but_checks),
    ):
        yield


def _callees(node: Any) -> list[str]:
    names = [node.get_attr(key) for key in _CALLEES if node.type in ("If", "StatelessIf", "While", "StatelessWhile")]
    return [name.s.decode() for name in names if name is not None and name.s]


def _guarded_assertion(node: Any, functions: dict[str, Any]) -> list[Any] | None:
    """`tf.debugging` puts its Assert in a branch that runs only to fail. As a branch, it would cut the model in two.

    For such an If, this is the nodes of the Assert's data.
    """
    if node.type != "If":
        return None
    passing, failing = (functions[name] for name in _callees(node))
    idle = {"Placeholder", "Const", "Identity", "NoOp"}
    match [each for graph in (passing, failing) for each in graph.get_nodes() if each.type not in idle]:
        case [check] if check.type == "Assert" and check.graph is failing:
            given = dict(zip(failing.input_names, node.input[1:]))
            if given.get(check.input[0]) == node.input[0]:
                outer = dict(zip(failing.input_names, node.inputs[1:]))
                return [outer.get(name, each) for name, each in zip(check.input, check.inputs)]
    return None


def _counters(loop: Any, body: Any) -> Iterator[Any]:
    """The body's inputs that only count up. A check on one would keep a loop alive that tf2onnx has made an LSTM."""
    for start, name, result in zip(loop.inputs, body.input_names, body.outputs):
        own, following = body.get_node_by_output(name), _source(body.get_node_by_output(result))
        if following.type == "AddV2" and _source(following.inputs[0]) is own and _is_count(start, following.inputs[1]):
            yield own


def _is_count(*nodes: Any) -> bool:
    return all(x.is_const() and x.get_tensor_value(as_list=False).min(initial=0) >= 0 for x in map(_source, nodes))


def _check_counts(graph: Any, node: Any, counters: set[Any]) -> None:
    for position in _COUNTS.get(node.type, ()):
        if not _is_count(operand := node.inputs[position]) and _source(operand) not in counters:
            limits = {"below": node.get_attr_value("num_partitions")} if node.type == "DynamicPartition" else {}
            limits |= {"rising": 1} if "Segment" in node.type and position == _COUNTS[node.type][-1] else {}
            _add_check(graph, "Counts", f"{node.name}/operand_{position}", node.input[position], limits)


def _add_check(graph: Any, op: str, name: str, operand: str, attributes: dict[str, Any]) -> None:
    """Its result, which nothing reads, is its operand."""
    shapes, dtypes = [graph.get_shape(operand)], [graph.get_dtype(operand)]
    graph.make_node(f"{DOMAIN}.{op}", [operand], attributes, name=name, shapes=shapes, dtypes=dtypes)


def _unswitched(producer: Any, condition: str) -> str:
    """TensorFlow 1 guards its Assert by a Switch of the condition on itself."""
    is_guard = producer.type == "Switch" and condition == producer.output[0]
    if is_guard and _source(producer.inputs[0]) is _source(producer.inputs[1]):
        return str(producer.input[0])
    return condition


def _source(node: Any) -> Any:
    return _source(node.inputs[0]) if node.type == "Identity" else node


def _assert(graph: Any, name: str, condition: str, data: Sequence[Any]) -> None:
    """The constant texts among its data become the message."""
    tensors = [each.get_attr("value").t for each in map(_source, data) if each.is_const()]
    texts = [text.decode(errors="replace").strip() for tensor in tensors for text in tensor.string_data]
    # A text such as "x (input:0) = " only labels a tensor that would be printed after it.
    message = " ".join(text for text in texts if text and not text.endswith("="))[:MAX_MESSAGE].rstrip(":")
    _add_check(graph, "Assert", name, condition, {"message": message} if message else {})
