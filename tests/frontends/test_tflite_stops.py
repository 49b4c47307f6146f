"""Arithmetic that stops LiteRT stops a compiled model too."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.tflite_models import Net, interpreter, invoke, options


@pytest.mark.parametrize(
    ("operator", "dtype", "operands"),
    [
        ("SQRT", "int8", [-4]),
        ("RSQRT", "int8", [-4]),
        ("DIV", "int8", [4, 0]),
        ("FLOOR_DIV", "float32", [4, 0]),
        ("POW", "int32", [4, -1]),
    ],
)
def test_an_operand_outside_the_domain(operator, dtype, operands, tmp_path):
    net = Net()
    inputs = [net.input(np.array([2, x], dtype), q=(0.5, 0) if dtype == "int8" else None) for x in operands]
    net.op(operator, inputs, options("Div") if operator == "DIV" else None)
    with pytest.raises(RuntimeError):
        invoke(interpreter(path := net.save(tmp_path)), list(net.feeds.values()))
    with pytest.raises(tw.ExecutionError):
        tw.compile(path).run(net.feeds)
