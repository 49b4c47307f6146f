"""Making small ONNX models, and running them."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

import tilewright as tw


def run_model(source, feeds):
    """The model's outputs. Every test runs its models through here."""
    return tw.compile(source, threads=2, log=False).run(feeds)


def run_reference(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def floats(*shape):
    return np.asarray(np.random.default_rng(shape).standard_normal(shape), "float32")


def node(op, inputs, outputs="y", **attributes):
    """Values are named by the words of a string, and `-` leaves one out."""
    inputs, outputs = ([name.strip("-") for name in names.split()] for names in (inputs, outputs))
    return helper.make_node(op, inputs, outputs, **attributes)


def make_model(nodes, feeds, weights=None, *, outputs="y", opset=20):
    """A model whose inputs are typed like `feeds`. The types of its outputs are left to be inferred."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def one_node(op, x, *constants, opset=20, outputs="y", **attributes):
    """A model that applies `op` to the input `x` and some constants, of which None is left out; and its feeds."""
    names = ["-" if array is None else f"c{n}" for n, array in enumerate(constants)]
    weights = {name: array for name, array in zip(names, constants) if array is not None}
    nodes = [node(op, " ".join(["x", *names]), outputs, name="the node", **attributes)]
    return make_model(nodes, {"x": x}, weights, outputs=outputs, opset=opset), {"x": x}


def run_node(*arguments, **options):
    [result] = run_model(*one_node(*arguments, **options))
    return result


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if "float" in expected.dtype.name:
        np.testing.assert_allclose(actual.astype("float64"), expected.astype("float64"), rtol, atol)
    else:
        np.testing.assert_array_equal(actual, expected)


def parse(text, opsets='"": 20, "local": 1'):
    """A model from ONNX's textual syntax: its graph, and then its functions."""
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]>\n{text}")


def assert_matches_reference(model, *calls):
    compiled = tw.compile(model, threads=2, log=False)
    for feeds in calls:
        for found, wanted in zip(compiled.run(feeds), run_reference(model, feeds), strict=True):
            assert_close(found, wanted, 1e-4, 1e-5)
    return compiled


def foreign(op, inputs, outputs=1, domain="com.microsoft", constants=(), **attributes):
    """A model of one node, and its feeds. None leaves an input out, and `constants` are the weights' positions."""
    arrays = {f"x{n}": np.asarray(x) for n, x in enumerate(inputs) if x is not None}
    weights = {name: x for name, x in arrays.items() if int(name[1:]) in constants}
    feeds, results = {k: x for k, x in arrays.items() if k not in weights}, " ".join(f"y{n}" for n in range(outputs))
    names = " ".join("-" if x is None else f"x{n}" for n, x in enumerate(inputs))
    model = make_model([node(op, names, results, domain=domain, **attributes)], feeds, weights, outputs=results)
    model.opset_import.append(helper.make_opsetid(domain, 1 if "micro" in domain else 5 if op == "TreeEnsemble" else 3))
    return model, feeds


def seeds(count, quick=1):
    return pytest.mark.parametrize(
        "seed", [pytest.param(n, marks=[pytest.mark.full] * (n >= quick)) for n in range(count)]
    )
