"""The node tests that ship with the `onnx` package. Each passes or is refused as unsupported; none is wrong."""

import random
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.frontends.onnx_models import assert_close, run_model
from tilewright import dtypes
from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.table import CONVERTERS

SUPPORTED = {op for _, op, _ in CONVERTERS}
SHARDS = 8
# The positions of the inputs whose values decide a shape or a mode.
DECIDING = {
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Expand", "Tile", "Split", "OneHot"), (1,)),
    **{op: (1,) for op in SUPPORTED if op.startswith("Reduce")},
    "ConstantOfShape": (0,),
    "Dropout": (1, 2),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "Upsample": (1,),
}
# Cases of one supported operator on supported dtypes that are refused, by a part of their name.
REFUSED = ("training", "with_argmax", "dilations_large_count_include_pad_is_1_ceil_mode_is_True")


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = collect_testcases(None)
    return [case for case in every if {node.op_type for node in case.model.graph.node} <= SUPPORTED]


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def check(case):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, expected = ([as_array(value) for value in values] for values in case.data_sets[0])
    feeds = {port.name: array for port, array in zip(model.graph.input, inputs)}
    for node in model.graph.node:
        for position, name in enumerate(node.input):
            if position in DECIDING.get(node.op_type, ()) and name in feeds:
                model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
    plain = all(isinstance(x, np.ndarray) and x.dtype.name in dtypes.BITS for x in inputs + expected)
    try:
        results = run_model(model, {name: x for name, x in feeds.items() if isinstance(x, np.ndarray)})
    except UnsupportedError:
        in_scope = plain and len(model.graph.node) == 1 and model.opset_import[0].version >= 7
        if in_scope and not any(part in case.name for part in REFUSED):
            raise
        return
    for result, wanted in zip(results, expected, strict=True):
        # The expected values were rounded at every step, and ours once, which shows in 16 bits.
        rounding = {"float16": 2**-9, "bfloat16": 2**-6}.get(wanted.dtype.name, 0)
        assert_close(result, wanted, max(case.rtol, rounding), max(case.atol, rounding, 1e-6))


def check_all(cases):
    failures = []
    for case in cases:
        try:
            check(case)
        except Exception as error:
            failures.append(f"{case.name}: {type(error).__name__}: {error}")
    assert not failures, "\n".join(failures)


def test_a_sample_of_the_node_tests(cases):
    check_all(random.Random(0).sample(cases, 150))


def test_the_node_tests_of_resizing(cases):
    chosen = [case for case in cases if case.model.graph.node[0].op_type in ("Resize", "Upsample")]
    assert len(chosen) >= 30
    check_all(chosen)


@pytest.mark.full
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_node_test(cases, shard):
    check_all(cases[shard::SHARDS])
