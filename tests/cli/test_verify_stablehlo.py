import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tilewright.cli.verifying import MISMATCH
from tilewright.frontends.folding import FoldingBuilder

X = np.ones((2, 3), np.float32)
TWO_FUNCTIONS = """
func.func @main(%x: tensor<3xi64>) -> tensor<3xi64> {
  %y = call @square(%x) : (tensor<3xi64>) -> tensor<3xi64>
  %z = stablehlo.negate %y : tensor<3xi64>
  return %z : tensor<3xi64>
}
func.func private @square(%x: tensor<3xi64>) -> tensor<3xi64> {
  %y = stablehlo.multiply %x, %x : tensor<3xi64>
  return %y : tensor<3xi64>
}
"""


@jax.jit
def function(x, unused):
    return {"a": jnp.tanh(x).sum(0) / x.shape[0], "b": jax.scipy.special.erf(x)}


def verdict(command, line, status=0):
    return json.loads(command(f"verify {line} --json", status).out)


@pytest.mark.parametrize("form", ["text", "bytecode", "export", "open export"])
def test_each_form_is_compared_with_xla(command, folder, form):
    open_x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), X.dtype)
    content = {
        "text": lambda: function.lower(X, X).as_text().encode(),
        "bytecode": lambda: jax.export.export(function)(X, X).mlir_module_serialized,
        "export": lambda: jax.export.export(function, platforms=("tpu", "cpu"))(X, X).serialize(),
        "open export": lambda: jax.export.export(function)(open_x, X).serialize(),
    }
    (folder / "m").write_bytes(content[form]())
    found = verdict(command, "m --input 5x3xf32=0.5" if form == "open export" else "m")
    assert found["matches"] and found["reference"].startswith("XLA") and len(found["outputs"]) == 2


@pytest.mark.parametrize("entry", ["", "--entry square"])
def test_xla_runs_the_same_entry(command, folder, entry):
    (folder / "m").write_text(TWO_FUNCTIONS)
    assert verdict(command, f"m {entry}")["matches"]


def test_a_wrong_result_is_a_mismatch(command, folder, monkeypatch):
    call = FoldingBuilder.call
    monkeypatch.setattr(FoldingBuilder, "call", lambda b, op, *xs, **kw: call(b, op.replace("neg", "abs"), *xs, **kw))
    (folder / "m").write_text(TWO_FUNCTIONS)
    found = verdict(command, "m", status=MISMATCH)
    assert not found["matches"] and found["divergence"] is None
