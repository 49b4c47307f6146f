"""Small models with dynamic dimensions or state, and the tools that build their exports."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper, parser

import tilewright as tw
from tilewright.export import export

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
LIBRARIES = ["-lm", "-lpthread"]
AWKWARD = 'x */ #error "no" /* ??/ \\ %s $NAME é\n'
WEIGHTS = np.random.default_rng(0).standard_normal((24, 40), np.float32)


def needs(*tools):
    return pytest.mark.skipif(not all(map(shutil.which, tools)), reason=f"needs {' and '.join(tools)}")


def call(*command, status=0):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def compiled_and_exported(source, name, target="cpu", form="c", **options):
    tw.compile(source, target, threads=2, log=False, **options).save(f"{name}.twm")
    export(Path(f"{name}.twm"), Path(name), form)
    return Path(f"{name}.twm").absolute()


def onnx_model(text, **constants):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> model {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model


def dense():
    """The first dimension has a name that would break C, or printf, if it were taken for either."""
    text = """(float[batch, length, 24] x, float[batch, length, 1] scale) => (float[batch, length, 40] y) {
        product = MatMul(x, w)
        y = Mul(product, scale)
    }"""
    model = onnx_model(text, w=WEIGHTS)
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = AWKWARD
    return model, {"dims": {AWKWARD: (1, 4), "length": (0, 300)}}


def history(most=6):
    """Appends to a cache along its second axis, and returns the whole of it doubled, and a square from a table."""
    text = """(float[batch, length, 2] new, int64[1] index, float[batch, past_length, 2] past)
        => (float[batch, total, 2] twice, float[1] square, float[batch, total, 2] present) {
        present = Concat<axis = 1>(past, new)
        twice = Add(present, present)
        square = Gather(squares, index)
    }"""
    model = onnx_model(text, squares=np.arange(10, dtype=np.float32) ** 2)
    return model, {"state": {"past": "present"}, "dims": {"past_length": (0, most)} if most else None}
