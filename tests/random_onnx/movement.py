"""Steps that move, choose or reduce elements, of any dtype."""

import math

import numpy as np

from tests.random_onnx.maker import require
from tests.random_onnx.pointwise import activation, binary


def reshape(m, x):
    require(x.rank and x.array.size)
    shape, axis = list(x.shape), m.pick(range(x.rank))
    if m.chance(0.5):
        shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
    else:
        factor = m.pick([n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0])
        shape[axis : axis + 1] = [factor, shape[axis] // factor]
    if m.chance(0.3):
        shape[:axis] = [0] * axis
    if m.chance(0.5):
        shape[m.pick(range(len(shape)))] = -1
    return m.op("Reshape", x, m.operand(shape, 0.05))


def computed_shape(m, x):
    """`x.view(x.size(0), -1)`, as exporters write it."""
    require(x.rank and x.array.size)
    first = m.op("Unsqueeze", m.op("Gather", m.op("Shape", x), np.int64(0)), axes=[0])
    return m.op("Reshape", x, m.op("Concat", first, [-1], axis=0))


def regroup(m, x):
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    choices = [
        lambda: m.op("Flatten", x, axis=m.maybe(m.axis(x), 0.8)),
        lambda: m.op("Unsqueeze", x, axes=[m.pick(range(x.rank + 1))]),
        lambda: m.op("Squeeze", x, axes=m.maybe([m.pick(ones)]) if ones else None),
        lambda: m.op("Trilu", x, k=m.maybe(np.int64(m.pick(range(-2, 3)))), upper=m.maybe(0)),
    ]
    if x.rank == 4 and x.shape[1] % 4 == 0:
        choices += [lambda: m.op("DepthToSpace", x, blocksize=2, mode=m.maybe("CRD"))] * 2
    if x.rank == 4 and x.shape[2] % 2 == x.shape[3] % 2 == 0:
        choices += [lambda: m.op("SpaceToDepth", x, blocksize=2)] * 4
    return m.pick(choices)()


def transpose(m, x):
    require(x.rank > 1)
    return m.op("Transpose", x, perm=m.maybe(m.rng.permutation(x.rank), 0.85))


def sandwich(m, x):
    """Pointwise operators between two transposes or two reshapes, which mostly undo each other."""
    require(x.rank > 1 and x.array.size)
    inside, perm = m.pick((activation, binary)), m.rng.permutation(x.rank)
    if m.chance(0.3):
        return m.op("Reshape", inside(m, reshape(m, x)), list(x.shape))
    back = np.argsort(perm) if m.chance(0.7) else m.rng.permutation(x.rank)
    return m.op("Transpose", inside(m, m.op("Transpose", x, perm=perm)), perm=back)


def slice_(m, x, axis=None):
    axis = m.axis(x) if axis is None else axis
    size, step = x.shape[axis], m.pick((None, None, None, 1, 2, 3, -1, -2))
    start, end = (m.pick(range(-size, size + 1)) for _ in range(2))
    start, end = (0 if m.chance(0.3) else start), (2**40 * (step or 1) if m.chance(0.4) else end)
    y = m.op("Slice", x, starts=[start], ends=[end], axes=[axis], steps=step and [step])
    require(y.array.size or m.chance(0.05))
    return y


def split(m, x, axis=None):
    axis = m.axis(x) if axis is None else axis
    size, parts = x.shape[axis], m.pick((2, 2, 3))
    require(size >= parts)
    if m.chance(0.5):
        cuts = np.sort(m.rng.choice(np.arange(1, size), parts - 1, replace=False))
        return m.op("Split", x, axis=axis, split=np.diff([0, *cuts, size]), results=parts)
    return m.op("Split", x, axis=axis, num_outputs=parts if m.opset >= 18 else None, results=parts)


def split_and_join(m, x):
    axis = m.axis(x)
    parts = split(m, x, axis)
    if m.chance(0.4):
        return m.pick(parts)
    parts[0] = binary(m, parts[0])
    return m.op("Concat", *(parts[n] for n in m.rng.permutation(len(parts))), axis=axis)


def concat(m, x):
    axis, shape = m.axis(x), list(x.shape)
    shape[axis] = m.pick((0, 1, 2, 3, 8))
    others = [lambda: x, lambda: m.peer(x), lambda: binary(m, x), lambda: m.operand(m.random(shape, x.dtype))]
    parts = [x, *(m.pick(others)() for _ in range(m.pick((0, 1, 1, 1, 2, 3))))]
    return m.op("Concat", *(parts[n] for n in m.rng.permutation(len(parts))), axis=axis)


def pad(m, x, first=0):
    require(x.rank and x.array.size)
    mode = m.pick((None, None, None, "constant", "edge", "reflect", *["wrap"] * (m.opset >= 19)))
    filled = mode in (None, "constant")
    least = -1 if filled and m.chance(0.15) else 0
    pads = [m.pick(range(least, min(3, size))) * (n >= first) for _ in range(2) for n, size in enumerate(x.shape)]
    value = m.maybe(m.random((), x.dtype), 0.3) if filled else None
    require(all(size + pads[n] + pads[n + x.rank] > 0 for n, size in enumerate(x.shape)))
    return m.op("Pad", x, pads=pads, mode=mode, **{"value" if m.opset < 11 else "constant_value": value})


def repeat(m, x):
    require(x.rank)
    if m.chance(0.4):
        return m.op("Tile", x, [m.pick((1, 1, 2, 3)) for _ in x.shape])
    shape = [m.pick((1, 3)) if size == 1 else m.pick((1, size)) for size in x.shape]
    return m.op("Expand", x, [2] * m.chance(0.3) + shape)


def _indices(m, size, shape):
    return m.rng.integers(-size if m.opset >= 11 else 0, size, shape)


def gather(m, x):
    require(x.array.size)
    axis, dtype, shape = m.axis(x), m.pick(("int64", "int32")), list(x.shape)
    if m.chance(0.5):
        indices = _indices(m, x.shape[axis], m.pick([(), (1,), (3,), (8,), (2, 2)]))
        return m.op("Gather", x, m.operand(indices.astype(dtype), 0.5), axis=axis)
    if m.chance(0.5):
        shape[axis] = m.pick((1, 4))
        return m.op("GatherElements", x, m.operand(_indices(m, x.shape[axis], shape).astype(dtype), 0.5), axis=axis)
    columns = [_indices(m, size, 3) for size in x.shape[: m.pick((1, 2))]]
    return m.op("GatherND", x, m.operand(np.stack(columns, -1), 0.5))


def scatter(m, x):
    """Without a reduction no index is repeated, since the result would be undefined."""
    require(x.array.size and x.dtype not in ("float16", "bool"))
    reduction = m.maybe(m.pick(("add", "mul", "max", "min")[: 4 if m.opset >= 18 else 2]))
    if m.chance(0.5):
        axis = m.axis(x)
        indices = np.argsort(m.rng.random(x.shape), axis).take(range(min(2, x.shape[axis])), axis)
        indices = indices // 2 if reduction else indices
        updates = m.operand(m.random(indices.shape, x.dtype))
        return m.op("ScatterElements", x, m.operand(indices, 0.5), updates, axis=axis, reduction=reduction)
    require(x.rank)
    rows = m.rng.choice(x.shape[0], (min(2, x.shape[0]), 1), replace=bool(reduction))
    updates = m.operand(m.random((len(rows), *x.shape[1:]), x.dtype))
    return m.op("ScatterND", x, m.operand(rows, 0.5), updates, reduction=reduction)


def reduce(m, x):
    require(x.array.size)
    ops = ["ReduceMax", "ReduceMin"] + ["ReduceSum", "ReduceSum", "ReduceL1"] * (x.dtype != "float16")
    ops += ["ReduceMean"] * 3 * x.is_real + ["ReduceL2", "ReduceSumSquare", "ReduceLogSumExp"] * x.is_real
    axes = list({axis % x.rank: axis for axis in (m.axis(x) for _ in range(m.pick((1, 1, 2))))}.values())
    if x.is_real and m.chance(0.1):
        return m.op("ReduceProd", m.op("Cos", x), axes=axes)
    y = m.op(m.pick(ops), x, axes=m.maybe(axes, 0.9), keepdims=m.maybe(0, 0.4))
    return m.op("Sub", x, y) if y.rank == x.rank and x.is_real and m.chance(0.5) else y


def accumulate(m, x):
    require(x.dtype != "float16")
    return m.op("CumSum", x, np.int64(m.axis(x)), exclusive=m.maybe(1), reverse=m.maybe(1))


def rank(m, x):
    axis = m.axis(x)
    require(x.array.size and x.dtype != bool and x.is_clear(np.diff(np.sort(x.array, axis), axis=axis)))
    if m.chance(0.5):
        last = m.maybe(1, 0.3)
        return m.op(m.pick(("ArgMax", "ArgMin")), x, axis=axis, keepdims=m.maybe(0), select_last_index=last)
    k = m.pick(range(1, x.shape[axis] + 1))
    return m.pick(m.op("TopK", x, k=k if m.opset < 10 else [k], axis=axis, largest=m.maybe(0), results=2))


def filter_(m, x):
    """The result's shape depends on values."""
    require(x.rank and x.array.size)
    if m.chance(0.5):
        require(x.is_clear(x.array.astype(float)))
        return m.op("NonZero", x)
    axis = m.axis(x)
    return m.op("Compress", x, m.operand(m.random(x.shape[axis], bool), 0.7), axis=axis)


STEPS = [reshape, transpose, sandwich, slice_, concat, gather, reduce, regroup] * 2
STEPS += [computed_shape, split_and_join, pad, repeat, scatter, accumulate, rank, filter_]
