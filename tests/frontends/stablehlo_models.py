"""Exporting JAX functions and writing StableHLO by hand, with the references for both."""

import re

import jax
import numpy as np
from jax.interpreters.mlir import ir, make_ir_context
from jaxlib.mlir.dialects import stablehlo

import tilewright as tw
from tilewright.frontends.specialising import import_for_values
from tilewright.frontends.stablehlo.model import StablehloModel

jax.config.update("jax_platforms", "cpu")


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, seed=0, dtype="int32"):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype)


def export(function, *arguments, **options):
    return jax.export.export(jax.jit(function), **options)(*arguments)


def compiled(source, **options):
    return tw.compile(source, log=False, threads=1, **options)


def imported(source):
    model = StablehloModel.load(source)
    return import_for_values(model.function, {port.name: port.shape for port in model.inputs}, ()).whole_graph()


def assert_same(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(actual), map(np.asarray, jax.tree.leaves(expected))):
        where = jax.tree_util.keystr(path)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), where
        if "float" in ours.dtype.name:
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, err_msg=where)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=where)


def check(function, *arguments, tolerance=1e-5, **options):
    """The function's export, compiled, gives what XLA gives."""
    model = compiled(export(function, *arguments), **options)
    assert_same(model(*arguments), jax.jit(function)(*arguments), tolerance)
    return model


def type_of(array):
    element = re.sub(r"loat|nt", "", array.dtype.name).replace("bool", "i1")
    return f"tensor<{''.join(f'{size}x' for size in array.shape)}{element}>"


def module(body, results, **inputs):
    """`@main`, whose body defines `results`, a dict of types by name. `$x` stands for the type of the input `x`."""
    body = re.sub(r"\$(\w+)", lambda found: type_of(inputs[found[1]]), body)
    parameters = ", ".join(f"%{name}: {type_of(array)}" for name, array in inputs.items())
    names, types = ", ".join(f"%{name}" for name in results), ", ".join(results.values())
    return f"func.func @main({parameters}) -> ({types}) {{\n{body}\nreturn {names} : {types}\n}}\n"


def interpreted(text, arrays):
    """By the reference interpreter of StableHLO's specification."""
    with make_ir_context(), ir.Location.unknown():
        arguments = [ir.DenseElementsAttr.get(np.array(x, order="C"), signless=x.dtype.kind != "u") for x in arrays]
        return [np.array(ir.DenseElementsAttr(x)) for x in stablehlo.eval_module(ir.Module.parse(text), arguments)]


def check_text(folder, text, arrays, **options):
    (path := folder / "model.mlir").write_text(text)
    model = compiled(path, **options)
    assert_same(model.run({port.name: x for port, x in zip(model.inputs, arrays)}), interpreted(text, arrays))


def check_by_hand(folder, body, results, **inputs):
    check_text(folder, module(body, results, **inputs), list(inputs.values()))


def check_by_specification(folder, function, *arguments):
    """For what XLA does not compute as the specification says."""
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    check_text(folder, lowered.as_text(), arguments)
