"""Running a graph without compiling it, as a reference for what the compiler does."""

import numpy as np

from tilewright.relay_like.registry import find_operator
from tilewright.te.evaluate import evaluate


def run_graph(graph, feeds):
    """The graph's outputs for arrays given by input name, computed node by node. Layouts play no part."""
    return _run(graph, [np.asarray(feeds[value.name]) for value in graph.inputs])


def _run(graph, inputs):
    arrays = {value: value.data for value in graph.constants}
    for value, array in zip(graph.inputs, inputs, strict=True):
        assert (array.shape, array.dtype.name) == (value.shape, value.dtype), f"{value.name} is {value.type}"
        arrays[value] = array
    for node in graph.nodes:
        operands = [arrays[value] for value in node.inputs]
        if node.body is not None:
            results = _run(node.body, operands)
        else:
            placeholders, tensors = find_operator(node.op).sample([value.type for value in node.inputs], node.attrs)
            results = evaluate(tensors, dict(zip(placeholders, operands)))
        arrays.update(zip(node.outputs, results, strict=True))
    return [arrays[value] for value in graph.outputs]
