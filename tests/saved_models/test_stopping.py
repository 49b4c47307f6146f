"""What TensorFlow stops on stops the compiled model too."""

import numpy as np
import pytest
import tensorflow as tf

import tilewright as tw
from tests.saved_models.saving import assert_matches, normal, run_tensorflow, save, traced

pytestmark = pytest.mark.usefixtures("in_process")

X = normal(6, 4)
GOOD, BAD = ({"x": X, "i": np.int32([1, last])} for last in (2, -1))
STRAY = r"index -1 is out of range for .* in node .*; it comes from input 'i'"


def asserting(x, i):
    tf.debugging.assert_positive(tf.cast(i, tf.float32), message="counts")
    return x + 1


def unused(result, x):
    return x * 2


def looping(x, i):
    return tf.while_loop(lambda n, y: n < i[0] + 2, lambda n, y: (n + 1, asserting(y, i)), (0, x))[1]


def listed(x):
    return tf.TensorArray(tf.float32, 6, clear_after_read=False).unstack(x)


def reading(x, i):
    rows = listed(x)
    return tf.while_loop(lambda n, y: n < 2, lambda n, y: (n + 1, y + rows.read(i[n])), (0, x[0]))[1]


def writing(x, i):
    def step(n, rows):
        return n + 1, rows.write(i[n] - 1, x[n])

    return tf.while_loop(lambda n, rows: n < 2, step, (0, tf.TensorArray(tf.float32, 2)))[1].stack()


def root(i):
    return tf.sqrt(tf.cast(i, tf.float32))


CASES = {
    "assert": (lambda x, i: unused(tf.Assert(i[1] > 0, ["not %s", i]), x), 'the assertion "not %s" fails'),
    "in a function": (lambda x, i: unused(tf.function(asserting)(x, i), x), 'the assertion "counts'),
    "in a branch": (lambda x, i: unused(tf.cond(i[0] > 0, lambda: asserting(x, i), lambda: x), x), "counts"),
    "in a loop": (lambda x, i: unused(looping(x, i), x), "counts"),
    "numerics": (lambda x, i: unused(tf.debugging.check_numerics(root(i), "root"), x), '"root" finds NaN'),
    "gather": (lambda x, i: tf.gather(x, i, axis=1), STRAY),
    "batched gather": (lambda x, i: tf.gather(tf.reshape(x, [2, 3, 4]), i[:, None], axis=2, batch_dims=1), STRAY),
    "gather_nd": (lambda x, i: tf.gather_nd(x, i[None]), STRAY),
    "scatter": (lambda x, i: tf.tensor_scatter_nd_sub(x, i[:, None], x[:2]), STRAY),
    "division": (lambda x, i: 7 // (i + 1), "integer division by zero"),
    "power": (lambda x, i: i**i, "negative power"),
    "slice": (lambda x, i: tf.slice(x, i, [2, 2]), "does not lie inside"),
    "segments": (lambda x, i: tf.math.segment_sum(x[:2], i + 1), "not sorted"),
    "padding": (lambda x, i: tf.pad(x, [i, i]), "negative"),
    "reading a list": (reading, "negative"),
    "writing a list": (writing, "negative"),
    "permutation": (lambda x, i: tf.math.invert_permutation(tf.concat([i, [0]], 0)), "not a permutation"),
}


def assert_stops(folder, model, text):
    assert_matches(folder, GOOD, model)
    with pytest.raises(tf.errors.InvalidArgumentError):
        run_tensorflow(folder, BAD)
    with pytest.raises(tw.ExecutionError, match=text):
        model.run(BAD)


@pytest.mark.parametrize("name", CASES)
def test_it_stops_where_tensorflow_does(tmp_path, name):
    function, text = CASES[name]
    save(tmp_path, traced(lambda x, i: {"y": function(x, i)}, **GOOD))
    assert_stops(tmp_path, tw.compile(tmp_path, log=False), text)


def test_an_assertion_leaves_the_model_one_build_for_all_sizes(tmp_path):
    def function(x, i):
        tf.debugging.assert_greater(tf.shape(x)[0], 2, message="rows")
        return {"y": asserting(x, i)}

    save(tmp_path, traced(function, x=tf.TensorSpec([None, 4]), i=GOOD["i"]))
    tw.compile(tmp_path, log=False).save(tmp_path / "m.twm")
    model = tw.load(tmp_path / "m.twm")
    assert_stops(tmp_path, model, r"\"counts. Condition x > 0 .*\" fails in node .*; that depends on input 'i'")
    with pytest.raises(tw.ExecutionError, match="rows"):
        model.run(GOOD | {"x": X[:2]})


def test_an_assertion_of_tensorflow_1(tmp_path):
    tf1 = tf.compat.v1
    tf1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), tf1.Session() as session:
            inputs = {name: tf1.placeholder(x.dtype, x.shape) for name, x in GOOD.items()}
            with tf.control_dependencies([tf1.assert_positive(tf.cast(inputs["i"], tf.float32), message="counts")]):
                tf1.saved_model.simple_save(session, str(tmp_path / "m"), inputs, {"y": inputs["x"] + 1})
    finally:
        tf1.enable_control_flow_v2()
    assert_stops(tmp_path / "m", tw.compile(tmp_path / "m", log=False), "counts")
