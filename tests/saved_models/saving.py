import numpy as np
import tensorflow as tf

import tilewright as tw


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def traced(function, **inputs):
    """Each input is an array, or a TensorSpec."""
    specs = {name: tf.TensorSpec(x.shape, x.dtype, name) for name, x in inputs.items()}
    return tf.function(function, autograph=False).get_concrete_function(**specs)


def save(folder, signatures, *variables):
    module = tf.Module()
    module.kept = list(variables)
    tf.saved_model.save(module, folder, signatures)
    return folder


def run_tensorflow(folder, feeds):
    loaded = tf.saved_model.load(folder)
    results = loaded.signatures["serving_default"](**{name: tf.constant(x) for name, x in feeds.items()})
    return {name: x.numpy() for name, x in results.items()}


def assert_matches(folder, feeds, model=None):
    model, expected = model or tw.compile(folder, log=False), run_tensorflow(folder, feeds)
    actual = dict(zip((port.name for port in model.outputs), model.run(feeds), strict=True))
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f":
            tolerance = 1e-12 if wanted.dtype == np.float64 else 1e-5
            np.testing.assert_allclose(actual[name], wanted, tolerance, tolerance, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(actual[name], wanted, err_msg=name, strict=True)
