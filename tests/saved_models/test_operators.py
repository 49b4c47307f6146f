"""Operators against TensorFlow, above all those whose conversion by tf2onnx is missing or wrong."""

import re

import numpy as np
import pytest
import tensorflow as tf

import tilewright as tw
from tests.saved_models.saving import assert_matches, normal, save, traced

pytestmark = pytest.mark.usefixtures("in_process")

X, IMAGE = normal(6, 4), normal(2, 9, 8, 3)
INTEGERS, DIVISORS = np.int32([-7, -6, -1, 0, 5, 7]), np.int32([2, -3, 4, -5, -2, 2])
SEGMENTS = np.int32([3, 0, -1, 1, 0, 3])
FILTERS = normal(3, 2, 3, 3)
ROWS = np.int32([[3], [0], [3], [1], [0], [3]])

CASES = {
    "formulas": (lambda x: [tf.math.erfc(x), tf.math.expm1(x), tf.math.log1p(x), tf.nn.gelu(x)], X),
    "float64": (lambda x: [tf.math.log(tf.abs(x)), tf.nn.selu(x)], X.astype(np.float64)),
    "integer division": (lambda x, y: [x // y, x % y, tf.truncatediv(x, y)], INTEGERS, DIVISORS),
    "float division": (lambda x, y: [x // y, x % y, tf.truncatediv(x, y)], X * 5, normal(4)),
    "large integers": (lambda x: [x > 2**30, x < 2**30, tf.sort(x), *tf.math.top_k(x, 3)], INTEGERS + 2**30),
    "selection": (lambda x: [tf.where(x > 0, tf.sqrt(x), x), tf.compat.v1.where(x[:, 0] > 0, x, 1 / (x - x))], X),
    "one_hot": (lambda i: [tf.one_hot(i, 6), tf.one_hot(i, 8, 5, -1, axis=0)], INTEGERS),
    "scatter_nd": (lambda i, x: [tf.scatter_nd(i, x, [5, 4])], ROWS, X),
    "segments": (
        lambda x, n, i: [
            getattr(tf.math, f"unsorted_segment_{name}")(values, i, 5)
            for name in ("sum", "prod", "min", "max")
            for values in (x, n)
        ],
        X,
        INTEGERS,
        SEGMENTS,
    ),
    "resizing bytes": (lambda x: [tf.image.resize(x, [4, 5])], (np.abs(IMAGE) * 50).astype(np.uint8)),
    "bicubic": (lambda x: [tf.image.resize(x, size, "bicubic") for size in ([13, 70], [4, 5])], IMAGE),
    "edges of floats": (
        lambda x, i: [
            tf.atan2(x * 0, x[::-1]),
            tf.linalg.band_part(1 / (x - x), 1, i[2]),
            tf.nn.sparse_softmax_cross_entropy_with_logits(i % 4, x * 90),
        ],
        X,
        SEGMENTS,
    ),
    "rearranging": (
        lambda x, i: [
            tf.dynamic_stitch([[0, 4], [1, 4, 2, 3]], [x[:2], x[2:]]),
            tf.math.invert_permutation(tf.argsort(x[:, 0])),
            tf.reverse_sequence(x[:, None], i + 1, seq_axis=2),
            tf.math.top_k(x, 2, index_type=tf.int64).indices,
        ],
        X,
        SEGMENTS,
    ),
    "convolutions": (
        lambda x: [
            tf.nn.conv2d(tf.pad(x, [[0, 0], [1, 2], [1, 0], [0, 0]]), FILTERS, 2, [[0, 0], [1, 1], [1, 1], [0, 0]]),
            tf.nn.conv2d_transpose(x, FILTERS, [2, 17, 16, 3], 2, [[0, 0], [2, 0], [0, 1], [0, 0]]),
            tf.nn.conv2d_transpose(x, FILTERS, [2, 34, 32, 3], 4, "SAME"),
            tf.nn.conv3d_transpose(x[None], FILTERS[None], [1, 4, 20, 16, 3], 2, "VALID"),
            tf.batch_to_space(
                tf.nn.conv2d(tf.space_to_batch(x, [2, 2], [[1, 2], [2, 2]]), FILTERS, 2, "VALID"), [2, 2], [[0, 0]] * 2
            ),
        ],
        IMAGE,
    ),
    "patterns that tf2onnx would fuse": (
        lambda x, y: [
            tf.nn.conv2d(x, FILTERS, 1, "SAME") * 3 - tf.nn.conv2d(x + 1, FILTERS, 1, "SAME"),
            tf.nn.conv2d(x, FILTERS, 3, "SAME") + normal(3, 1),
            tf.nn.conv2d(x, FILTERS, 2, "SAME") + normal(2, 1, 1, 1, 3),
            tf.nn.bias_add(tf.nn.bias_add(tf.nn.conv2d(x, FILTERS, 1, "VALID"), normal(3)), normal(3)),
            tf.matmul(y, X.T) + normal(2, 1, 6),
            tf.maximum(y * normal(4), y),
            y * tf.cast(y > normal(4), tf.float32),
        ],
        IMAGE,
        X,
    ),
    "cond": (lambda x: [tf.cond(x[0, 0] > 0, lambda: x + 1, lambda: x * 2)], X),
    "while": (lambda x: tf.while_loop(lambda n, y: tf.reduce_max(y) < 99, lambda n, y: (n + 1, y * 2), (0, x)), X),
    "map_fn": (lambda x: [tf.map_fn(lambda row: row * row[0], x)], X),
    "marked for XLA": (lambda x: [tf.function(lambda y: y * y, jit_compile=True)(x)], X),
}


def saved(folder, function, *arrays):
    def by_name(**tensors):
        return {f"y{n}": y for n, y in enumerate(function(*(tensors[name] for name in feeds)))}

    feeds = {f"x{n}": x for n, x in enumerate(arrays)}
    return save(folder, traced(by_name, **feeds)), feeds


@pytest.mark.parametrize("name", CASES)
def test_it_computes_what_tensorflow_does(tmp_path, name):
    assert_matches(*saved(tmp_path, *CASES[name]))


def test_shapes_that_are_computed_from_dynamic_sizes(tmp_path):
    def function(x, y):
        return {
            "rest": tf.slice(x, [tf.shape(y)[0], 1], [-1, tf.shape(y)[0]]),
            "eyes": tf.eye(tf.shape(y)[0], batch_shape=[2]),
            "bicubic": tf.image.resize(x[None, :, :, None], [tf.shape(y)[0] * 3, 7], "bicubic"),
            "split": tf.split(x, [2, -1])[1],
            "rows": tf.reshape(x, [tf.shape(y)[0], -1]),
        }

    save(tmp_path, traced(function, x=tf.TensorSpec([None, 4]), y=tf.TensorSpec([None])))
    assert_matches(tmp_path, {"x": X, "y": normal(3)})


def test_an_output_must_have_the_signatures_shape(tmp_path):
    def function(x):
        y = tf.boolean_mask(x, x[:, 0] < 9)
        y.set_shape([5, 4])
        return [y]

    folder, feeds = saved(tmp_path, function, X)
    with pytest.raises(tw.InputError, match=r"does not have the shape of y0: float32\[5, 4\], but .* is 6"):
        tw.compile(folder, log=False).run(feeds)


@pytest.mark.parametrize(
    ("function", "updates"),
    [(lambda i, x: [tf.scatter_nd(i - 1, x, [5, 4])], X), (lambda i, x: [tf.math.unsorted_segment_sum(x, i, 3)], ROWS)],
)
def test_an_index_out_of_range_is_an_error(tmp_path, function, updates):
    folder, feeds = saved(tmp_path, function, ROWS, updates)
    with pytest.raises(tw.ExecutionError):
        tw.compile(folder, log=False).run(feeds)


def test_every_operator_without_a_right_conversion_is_named(tmp_path):
    def function(x, image, ids):
        return [
            tf.math.lgamma(x),
            tf.cond(x[0, 0] > 0, lambda: tf.math.digamma(x), lambda: x),
            tf.image.resize(image, [4, 5], "area"),
            tf.compat.v1.image.resize_bicubic(image, [4, 5]),
            tf.math.segment_max(x, ids),
            tf.nn.max_pool2d(image, [1, 1, 1, 3], [1, 1, 1, 3], "VALID"),
            tf.image.non_max_suppression_with_scores(x, x[:, 0], 3, soft_nms_sigma=0.5)[0],
        ]

    with pytest.raises(tw.UnsupportedError, match="7 operators") as error:
        tw.compile(saved(tmp_path, function, X, IMAGE, SEGMENTS)[0])
    named = set(re.findall(r"^  tensorflow\.(\w+)", str(error.value), re.M))
    assert named == {"Lgamma", "Digamma", "ResizeArea", "ResizeBicubic", "SegmentMax", "MaxPool", "NonMaxSuppressionV5"}


def test_the_node_at_which_tf2onnx_fails_is_named(tmp_path):
    folder, _ = saved(tmp_path, lambda x: [tf.quantization.fake_quant_with_min_max_args(x, narrow_range=True)], X)
    with pytest.raises(tw.UnsupportedError, match=r'the node ".*FakeQuantWithMinMaxArgs": .*narrow_range'):
        tw.compile(folder)


def test_state_is_refused_and_not_dropped(tmp_path):
    total = tf.Variable(X)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2]), 0)
    signatures = {
        "AssignAddVariableOp": traced(lambda x: {"y": total.assign_add(x) + 1}, x=X),
        "RandomUniform": traced(lambda x: {"y": tf.nn.dropout(x, 0.5)}, x=X),
        "LookupTableFindV2": traced(lambda x: {"y": table[x]}, x=INTEGERS),
        "read": traced(lambda x: {"y": total + x}, x=X),
    }
    save(tmp_path, signatures, total, table)
    for operator in list(signatures)[:-1]:
        with pytest.raises(tw.UnsupportedError, match=f"cannot be imported:\n  {operator} "):
            tw.compile(tmp_path, signature=operator)
    np.testing.assert_array_equal(tw.compile(tmp_path, signature="read", log=False)(X), X + X)
