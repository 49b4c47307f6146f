"""Opsets before 7, which ONNX Runtime no longer runs, against what their specification says in NumPy."""

import numpy as np
import pytest

from tests.frontends.onnx_models import assert_close, floats, run_node

X, V = floats(2, 3, 4, 4), floats(3)
COLUMN = V[:, None, None]


@pytest.mark.parametrize(
    ("op", "opset", "constants", "attributes", "expected"),
    [
        ("Add", 6, [V], {"broadcast": 1, "axis": 1}, X + COLUMN),
        ("Div", 1, [floats(4)], {"broadcast": 1, "consumed_inputs": [0, 0]}, X / floats(4)),
        ("Greater", 1, [X[:, :, 0, 0]], {"broadcast": 1, "axis": 0}, X[:, :, :1, :1] < X),
        ("PRelu", 6, [V], {}, np.where(X < 0, X * COLUMN, X)),
        ("Relu", 1, [], {"consumed_inputs": [0]}, np.maximum(X, 0)),
        ("Clip", 1, [], {"min": 0.5}, np.maximum(X, 0.5)),
        ("Concat", 1, [X], {}, np.concatenate([X, X], 1)),
        ("Reshape", 4, [], {"shape": [0, -1]}, X.reshape(2, -1)),
        ("Reshape", 5, [np.int64([-1])], {}, X.ravel()),
        ("Tile", 1, [np.float32(2), np.float32(1)], {}, np.tile(X, (1, 2, 1, 1))),
        ("Cast", 1, [], {"to": "INT32"}, X.astype("int32")),
        ("Pad", 1, [], {"paddings": [0, 0, 1, 0, 0, 0, 0, 2]}, np.pad(X, [(0, 0), (0, 0), (1, 0), (0, 2)])),
        ("Upsample", 1, [], {"height_scale": 2.0, "width_scale": 1.0}, X.repeat(2, 2)),
        ("Dropout", 6, [], {"is_test": 1, "ratio": 0.3}, X),
        ("AveragePool", 1, [], {"kernel_shape": [4, 4]}, X.mean((2, 3), keepdims=True)),
        (
            "BatchNormalization",
            6,
            [V, V, V, V * 0 + 4],
            {"is_test": 1, "epsilon": 0.0},
            (X - COLUMN) / 2 * COLUMN + COLUMN,
        ),
    ],
)
def test_an_old_operator(op, opset, constants, attributes, expected):
    assert_close(run_node(op, X, *constants, opset=opset, **attributes), expected)


def test_gemm_had_a_flag_for_broadcasting():
    assert_close(run_node("Gemm", X[0, 0], X[1, 0], floats(4), opset=6, broadcast=1), X[0, 0] @ X[1, 0] + floats(4))
