"""From a signature to an ONNX model, by tf2onnx."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx

from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.ordering import with_inner
from tilewright.frontends.problems import Refusals, blame
from tilewright.frontends.tensorflow.assertions import checks_kept
from tilewright.frontends.tensorflow.converters import DOMAIN
from tilewright.frontends.tensorflow.corrections import TransposeOptimizer, resize_in_float, set_aside, sound_rewriters
from tilewright.frontends.tensorflow.model import Converted
from tilewright.frontends.tensorflow.signatures import failures, load_signature

OPSET = 17

# tf2onnx wraps every convolution in transposes, and these remove them again. Its other rewrites are ours to do.
_OPTIMIZERS = {
    "transposes": TransposeOptimizer,
    "constants": optimizer.ConstFoldOptimizer,
    "duplicates": optimizer.MergeDuplicatedNodesOptimizer,
    "identities": optimizer.IdentityOptimizer,
}

# Freezing the variables would drop the first kind without a word, and tf2onnx does that to a dropout.
_STATEFUL = {
    r"Assign\w*|Resource(Scatter|Apply|SparseApply|StridedSlice)\w*": "it writes a variable; a model keeps no state",
    r"Random\w+|Multinomial|TruncatedNormal": "it draws random numbers; was the model saved with training=True?",
    r"LookupTable\w+": "lookup tables are not supported",
}


def convert(file: Path, name: str | None) -> Converted:
    signature = load_signature(file, name)
    function = signature.function
    _refuse_state(function.graph.as_graph_def(), str(file.parent))
    # TensorFlow flattens a dictionary in the order of its keys, and puts the variables after the arguments.
    fed = dict(zip(sorted(port.name for port in signature.inputs), (tensor.name for tensor in function.inputs)))
    fetched = dict(zip(sorted(port.name for port in signature.outputs), (tensor.name for tensor in function.outputs)))
    inputs, outputs = list(fed.values()), list(dict.fromkeys(fetched.values()))
    with blame(str(file.parent)), failures("tf2onnx cannot convert it", UnsupportedError), checks_kept():
        frozen = tf_loader.from_function(function, inputs, outputs)
        with tf.Graph().as_default() as graph, sound_rewriters(), _naming_the_node():
            tf.import_graph_def(frozen, name="")
            converted = tfonnx.process_tf_graph(
                graph,
                input_names=inputs,
                output_names=outputs,
                opset=OPSET,
                extra_opset=[onnx.helper.make_opsetid(DOMAIN, 1)],
                custom_rewriter=[partial(set_aside, OPSET), resize_in_float],
            )
        proto = optimizer.optimize_graph(converted, catch_errors=False, optimizers=_OPTIMIZERS).make_model("")
    _mark_domain(proto.graph)
    return Converted(proto, signature.inputs, signature.outputs, fed, fetched)


def _refuse_state(graph: Any, model: str) -> None:
    refusals = Refusals()
    for node in (*graph.node, *(node for function in graph.library.function for node in function.node_def)):
        for pattern, reason in _STATEFUL.items():
            if re.fullmatch(pattern, node.op):
                with refusals.watch(node.name, node.op):
                    raise UnsupportedError(reason)
    refusals.raise_if_any(model)


def _mark_domain(graph: onnx.GraphProto) -> None:
    """Until now it was part of the type, since tf2onnx forgets the domain when it copies a node into a subgraph."""
    for node in with_inner(graph.node):
        if node.op_type.startswith(f"{DOMAIN}."):
            node.domain, node.op_type = node.op_type.split(".", 1)


@contextmanager
def _naming_the_node() -> Iterator[None]:
    """When tf2onnx fails at a node, only its log says at which."""
    failed: list[logging.LogRecord] = []

    def note(record: logging.LogRecord) -> bool:
        if record.exc_info and record.args:
            failed.append(record)
        return False

    log = logging.getLogger(tfonnx.__name__)
    log.addFilter(note)
    try:
        yield
    except Exception:
        if not failed:
            raise
        with failures(f'tf2onnx cannot convert the node "{next(iter(failed[0].args or ()))}"', UnsupportedError):
            raise
    finally:
        log.removeFilter(note)
