"""Steps on rows of features: matrix products, attention, norms and recurrences."""

import math

import numpy as np

from tests.random_onnx.images import epilogue
from tests.random_onnx.maker import CHANNELS, require
from tests.random_onnx.pointwise import binary, commuted, spelled_gelu


def _require_rows(x, rank=1):
    require(x.is_real and x.rank >= rank and x.array.size and x.shape[-1] <= 128)


def _weights(m, x, *shape):
    return m.operand(m.random(shape, x.dtype, x.shape[-1] ** -0.5), 0.1)


def project(m, x, columns=None, biased=0.6):
    _require_rows(x)
    columns = columns or m.pick(CHANNELS)
    y = m.op("MatMul", x, _weights(m, x, x.shape[-1], columns))
    return commuted(m, "Add", y, m.random(columns, x.dtype, 0.3)) if m.chance(biased) else y


def dense(m, x):
    _require_rows(x, 2)
    y = project(m, m.op("Mul", x, 0.7) if m.chance(0.2) else x)
    return spelled_gelu(m, y) if m.chance(0.15) else epilogue(m, y)


def gemm(m, x):
    _require_rows(x, 2)
    rows = x if x.rank == 2 else m.op("Reshape", x, [-1, x.shape[-1]])
    flip_rows, flip_weights, columns = x.rank == 2 and m.chance(0.2), m.chance(0.5), m.pick(CHANNELS)
    height, depth = rows.shape[:: -1 if flip_rows else 1]
    weights = m.random((columns, depth) if flip_weights else (depth, columns), x.dtype, depth**-0.5)
    bias = m.maybe(m.operand(m.random(m.stretchable((height, columns)), x.dtype)), 0.8)
    options = {"alpha": m.maybe(0.7, 0.3), "beta": m.maybe(-0.5, 0.3)}
    y = m.op("Gemm", rows, weights, bias, transA=int(flip_rows), transB=int(flip_weights), **options)
    return epilogue(m, y if x.rank == 2 else m.op("Reshape", y, [*x.shape[:-1], columns]))


def odd_product(m, x):
    """With a vector, with weights on the left, with batches that broadcast, or of integers."""
    require(x.rank and x.array.size and x.dtype != "float16")
    depth, batch = x.shape[-1], m.stretchable(x.shape[:-2])
    if x.rank > 1 and m.chance(0.4):
        y = m.op("MatMul", m.operand(m.random((*batch, m.pick(CHANNELS), x.shape[-2]), x.dtype, 0.3)), x)
    else:
        y = m.op("MatMul", x, _weights(m, x, *m.pick([(depth,), (*batch, depth, m.pick(CHANNELS))])))
    return binary(m, y) if m.chance(0.5) else y


def einsum(m, x):
    _require_rows(x, 2)
    require(x.rank <= 4)
    axes = "abcd"[: x.rank]
    result = "".join(m.rng.permutation([*axes[:-1], "z"]))
    if m.chance(0.5):
        return m.op("Einsum", x, _weights(m, x, 5, x.shape[-1]), equation=f"{axes},z{axes[-1]}->{result}")
    return m.op("Einsum", x, m.peer(x), equation="...ik,...jk->...ij")


def gated(m, x):
    """Two projections of one value, which can be merged."""
    columns = m.pick(CHANNELS)
    return commuted(m, "Mul", m.op("Sigmoid", project(m, x, columns)), project(m, x, columns))


def _attend(m, queries, flipped_keys, values):
    scale, early = queries.shape[-1] ** -0.5, m.chance(0.3)
    scores = m.op("MatMul", m.op("Mul", queries, scale) if early else queries, flipped_keys)
    if not early:
        scores = m.op("Div", scores, 1 / scale) if m.chance(0.5) else commuted(m, "Mul", scores, scale)
    if m.chance(0.3):
        scores = commuted(m, "Add", scores, m.operand(m.random(m.stretchable(scores.shape), scores.dtype), 0.6))
    elif m.chance(0.3):
        scores = m.op("Where", np.tri(*scores.shape[-2:], dtype=bool), scores, np.asarray(-30, scores.dtype))
    return m.op("MatMul", m.op("Softmax", scores, axis=scores.rank - 1), values)


def attention(m, x):
    _require_rows(x, 2)
    width, flip = m.pick(CHANNELS), [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    if m.chance(0.4):
        shape = (*x.shape[:-2], m.pick((1, 7, 16, 33)), x.shape[-1])
        queries, keys, values = x, m.operand(m.random(shape, x.dtype), 0.8), m.operand(m.random(shape, x.dtype), 0.8)
    else:
        queries, keys, values = (project(m, x, width, biased=0.3) for _ in range(3))
    if x.rank == 4 and m.opset >= 23 and m.chance(0.7):
        return m.op("Attention", queries, keys, values, is_causal=m.maybe(1), scale=m.maybe(0.2))
    return _attend(m, queries, m.op("Transpose", keys, perm=flip), values)


def attention_with_heads(m, x):
    _require_rows(x, 3)
    require(x.rank == 3)
    heads, width = m.pick((2, 3)), m.pick((4, 8, 16))
    parts = [m.op("Reshape", project(m, x, heads * width, biased=0), [0, 0, heads, width]) for _ in range(3)]
    perms = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    y = _attend(m, *(m.op("Transpose", part, perm=perm) for part, perm in zip(parts, perms)))
    return m.op("Transpose", y, perm=perms[0]) if m.chance(0.5) else y


def _epsilon(x, axes):
    """The usual one, unless a row of nearly equal values would magnify their rounding errors."""
    return 1e-5 if x.array.var(tuple(axes)).min() > 0.05 else 0.1


def norm(m, x):
    _require_rows(x)
    axis = m.pick((-1, -1, m.axis(x)))
    scale, epsilon = m.positive(x.shape[axis:], x.dtype), _epsilon(x, range(axis % x.rank, x.rank))
    bias = m.maybe(m.random(scale.shape, x.dtype))
    choices = [
        lambda: m.op("LayerNormalization", x, scale, bias, axis=axis, epsilon=epsilon),
        lambda: m.op("RMSNormalization", x, scale, axis=axis, epsilon=epsilon),
        lambda: m.op(m.pick(("Softmax", "LogSoftmax")), x, axis=m.maybe(m.axis(x), 0.7)),
    ]
    return m.pick(choices)()


def spelled_norm(m, x):
    """A layer norm or an RMS norm. Some are over other axes than the last, and must not be taken for one."""
    _require_rows(x)
    axes = m.pick([[x.rank - 1]] * 3 + [[m.axis(x)], list(range(x.rank))[-2:]])
    y = m.op("Sub", x, m.op("ReduceMean", x, axes=axes)) if m.chance(0.6) else x
    square = m.op("Pow", y, 2.0) if m.chance(0.6) else m.op("Mul", y, y)
    root = m.op("Sqrt", commuted(m, "Add", m.op("ReduceMean", square, axes=axes), _epsilon(x, axes)))
    y = m.op("Div", y, root) if m.chance(0.6) else commuted(m, "Mul", y, m.op("Reciprocal", root))
    for op in ("Mul", "Add"):
        if m.chance(0.7):
            shape = x.shape[-1:] if m.chance(0.7) else m.stretchable(x.shape)
            y = commuted(m, op, y, m.operand(m.random(shape, x.dtype), 0.15))
    return y


def spelled_softmax(m, x):
    """The peak is sometimes taken along another axis than the sum."""
    _require_rows(x)
    axis = m.axis(x)
    if m.chance(0.6):
        x = m.op("Sub", x, m.op("ReduceMax", x, axes=[axis if m.chance(0.7) else m.axis(x)]))
    weights = m.op("Exp", x)
    return m.op("Div", weights, m.op("ReduceSum", weights, axes=[axis]))


def recurrent(m, x):
    _require_rows(x, 3)
    require(x.rank == 3 and x.shape[0] <= 3)
    op, gates = m.pick((("RNN", 1), ("GRU", 3), ("LSTM", 4)))
    direction, hidden = m.pick(("forward", "reverse", "bidirectional")), m.pick((3, 8))
    rows = (1 + (direction == "bidirectional"), gates * hidden)
    weights = [m.random((*rows, depth), x.dtype, 1 / math.sqrt(depth)) for depth in (x.shape[2], hidden)]
    bias = m.maybe(m.random((rows[0], 2 * rows[1]), x.dtype, 0.3))
    state = m.maybe(m.operand(m.random((rows[0], x.shape[1], hidden), x.dtype)))
    options = {"linear_before_reset": m.maybe(1)} if op == "GRU" else {}
    return m.pick(
        m.op(op, x, *weights, bias, initial_h=state, hidden_size=hidden, direction=direction, results=2, **options)
    )


STEPS = [dense, gemm, attention, attention_with_heads, norm, spelled_norm] * 2
STEPS += [dense, odd_product, einsum, gated, spelled_softmax, recurrent]
