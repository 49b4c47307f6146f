"""Steps on images: convolutions and poolings, in the company in which the passes rewrite them."""

import math

import numpy as np

from tests.random_onnx.maker import CHANNELS, require
from tests.random_onnx.movement import pad, slice_, split
from tests.random_onnx.pointwise import activation, commuted


def _require_image(x):
    require(x.dtype == "float32" and 3 <= x.rank <= 5 and x.array.size and x.shape[1] <= 64)


def _window(m, spatial, dilated=True):
    """Attributes under which every window holds some of the image, and some window fits."""
    usual, stride = m.pick((1, 2, 3, 3, None, None)), m.pick((1, 1, 2, None))
    kernel = [usual or m.pick((1, 2, 3, 5)) for _ in spatial]
    strides = [stride or m.pick((1, 2, 3)) for _ in spatial]
    attributes = {"kernel_shape": kernel, "strides": strides}
    if m.chance(0.15) and all(s <= k for s, k in zip(strides, kernel)):
        return attributes | {"auto_pad": m.pick(("SAME_UPPER", "SAME_LOWER"))}
    dilation = 2 if dilated and min(spatial) > 2 and m.chance(0.15) else 1
    pads = m.pick([[k // 2 for k in kernel * 2]] * 2 + [[0] * 2 * len(kernel), [m.pick(range(k)) for k in kernel * 2]])
    require(all((k - 1) * dilation < n + a + b for k, n, a, b in zip(kernel, spatial, pads, pads[len(kernel) :])))
    return attributes | {"pads": pads, "dilations": [dilation] * len(kernel) if dilation > 1 else None}


def _conv(m, x, filters, group=1, **window):
    shape = (filters, x.shape[1] // group, *window["kernel_shape"])
    weights = m.operand(m.random(shape, x.dtype, math.prod(shape[1:]) ** -0.5), 0.05)
    return m.op("Conv", x, weights, m.maybe(m.random(filters, x.dtype, 0.3), 0.6), group=group, **window)


def same_size(m, x, filters=None, size=None):
    _require_image(x)
    size, axes = size or m.pick((1, 3)), x.rank - 2
    return _conv(m, x, filters or m.pick(CHANNELS), kernel_shape=[size] * axes, pads=[size // 2] * 2 * axes)


def batch_norm(m, x):
    require(x.is_real and x.rank > 1 and x.array.size)
    size, dtype = x.shape[1], x.dtype
    statistics = m.random(size, dtype), m.random(size, dtype), m.random(size, dtype), m.positive(size, dtype)
    return m.op("BatchNormalization", x, *statistics, epsilon=m.maybe(0.1))


def epilogue(m, y):
    """Some of: a batch norm, scales and shifts that may or may not be by channel, a residual, an activation."""
    if m.chance(0.3):
        y = batch_norm(m, y)
    for _ in range(m.pick((0, 0, 0, 1, 2))):
        shape = (y.shape[1], *[1] * (y.rank - 2)) if m.chance(0.6) else m.stretchable(y.shape)
        op, factor = m.pick(("Mul", "Mul", "Add", "Sub", "Div")), m.positive(shape, y.dtype)
        y = m.op(op, y, factor) if op == "Div" else commuted(m, op, y, factor)
    if m.chance(0.2):
        y = commuted(m, "Add", y, m.peer(y))
    return activation(m, y) if m.chance(0.5) else y


def conv(m, x):
    _require_image(x)
    channels = x.shape[1]
    group = m.pick([1, 1, 1, channels, *[g for g in (2, 3) if channels % g == 0]])
    filters = m.pick(CHANNELS) if group == 1 else group * m.pick((1, 1, 2, 8) if group < 4 else (1, 1, 2))
    return epilogue(m, _conv(m, x, filters, group, **_window(m, x.shape[2:])))


def wide_3x3(m, x):
    """What Winograd's algorithm can take."""
    require(x.rank == 4 and x.shape[1] >= 8)
    _require_image(x)
    pads = m.pick(([1] * 4, [1] * 4, [0] * 4, [0, 1, 2, 0]))
    require(min(x.shape[2:]) >= 3)
    return epilogue(m, _conv(m, x, m.pick((8, 16, 24, 32, 64)), kernel_shape=[3, 3], pads=pads))


def residual(m, x):
    inner = epilogue(m, same_size(m, x))
    return activation(m, commuted(m, "Add", same_size(m, inner, x.shape[1]), x))


def separable(m, x):
    y = epilogue(m, same_size(m, x, m.pick((8, 16, 24, 32, 48))))
    y = epilogue(m, _conv(m, y, y.shape[1], y.shape[1], **_window(m, y.shape[2:])))
    return same_size(m, y, size=1) if m.chance(0.4) else y


def pool(m, x):
    _require_image(x)
    if m.chance(0.15):
        return m.op(m.pick(("GlobalAveragePool", "GlobalMaxPool")), x)
    op = m.pick(("MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool"))
    window = _window(m, x.shape[2:], dilated=op == "MaxPool")
    # Before opset 22 it is open whether a last window may start in the padding.
    inside = "pads" in window and (m.opset >= 22 or not any(window["pads"])) and not window["dilations"]
    inside = inside and all(s <= k for s, k in zip(window["strides"], window["kernel_shape"]))
    counted = m.maybe(1) if op == "AveragePool" else None
    return m.op(op, x, ceil_mode=m.maybe(1) if inside else None, count_include_pad=counted, **window)


def conv_and_pool(m, x):
    return pool(m, conv(m, x))


def padded_window(m, x):
    _require_image(x)
    return m.pick((conv, pool))(m, pad(m, x, first=m.pick((2, 2, 2, 1))))


def branches(m, x):
    parts = [same_size(m, x) for _ in range(2)]
    parts = [activation(m, y) if m.chance(0.4) else y for y in parts] + [x] * m.pick((0, 1))
    y = m.op("Concat", *(parts[n] for n in m.rng.permutation(len(parts))), axis=1)
    return m.pick((conv, same_size, pool, batch_norm))(m, y)


def divided(m, x):
    """Channels are cut apart between convolutions, and perhaps joined and shuffled."""
    y = same_size(m, x, m.pick((9, 16, 24, 32)))
    if m.chance(0.4):
        return conv(m, slice_(m, y, m.pick((1, 1, 2))))
    *kept, last = split(m, y, 1)
    y = m.op("Concat", *kept, same_size(m, last, last.shape[1]), axis=1)
    if y.shape[1] % 2 == 0 and m.chance(0.4):
        pairs = m.op("Reshape", y, [y.shape[0], 2, -1, *y.shape[2:]])
        y = m.op("Reshape", m.op("Transpose", pairs, perm=[0, 2, 1, *range(3, pairs.rank)]), list(y.shape))
    return same_size(m, y)


def excitation(m, x):
    _require_image(x)
    gate = same_size(m, m.op("Relu", same_size(m, m.op("GlobalAveragePool", x), size=1)), x.shape[1], 1)
    return commuted(m, "Mul", x, m.op("Sigmoid", gate))


def channels_last(m, x):
    _require_image(x)
    y = conv(m, m.op("Transpose", x, perm=[0, x.rank - 1, *range(1, x.rank - 1)]))
    return m.op("Transpose", y, perm=[0, *range(2, x.rank), 1])


def conv_transpose(m, x):
    _require_image(x)
    channels, window = x.shape[1], _window(m, x.shape[2:])
    require("pads" in window)
    group, each = m.pick([1, 1, *[g for g in (2, channels) if channels % g == 0]]), m.pick((1, 3, 8))
    weights = m.random((channels, each, *window["kernel_shape"]), x.dtype, (2 * channels / group) ** -0.5)
    extra = m.maybe([m.pick(range(stride)) for stride in window["strides"]])
    bias = m.maybe(m.random(group * each, x.dtype))
    return epilogue(m, m.op("ConvTranspose", x, weights, bias, group=group, output_padding=extra, **window))


def resize(m, x):
    """The scales are exact in binary, so that no position is rounded to either side of a tie."""
    _require_image(x)
    require(m.opset >= 13 and x.rank == 4 and min(x.shape[2:]) > 1)
    scales = np.array([1, 1, *(m.pick((2, 2, 1, 4, *[0.5] * (n % 2 == 0 and n > 2))) for n in x.shape[2:])], "float32")
    mode = m.pick(("nearest", "nearest", "linear", "linear", "cubic"))
    positions = m.pick((None, "asymmetric", "pytorch_half_pixel", *["align_corners"] * (mode != "nearest")))
    target = {"scales": scales} if m.chance(0.6) else {"sizes": (scales * x.shape).astype("int64")}
    nearest = m.maybe(m.pick(("floor", "ceil", "round_prefer_ceil"))) if mode == "nearest" else None
    return m.op("Resize", x, mode=mode, coordinate_transformation_mode=positions, nearest_mode=nearest, **target)


def image_norm(m, x):
    """A large epsilon keeps nearly equal values from magnifying their rounding errors."""
    _require_image(x)
    size = x.shape[1]
    parameters = m.positive(size, x.dtype), m.random(size, x.dtype)
    if x.rank == 4 and m.chance(0.2):
        return m.op("LRN", x, size=3, alpha=0.5)
    if m.opset >= 21 and m.chance(0.6):
        groups = m.pick([n for n in (1, 2, 3, 4, 8) if size % n == 0])
        return m.op("GroupNormalization", x, *parameters, num_groups=groups, epsilon=0.1)
    return m.op("InstanceNormalization", x, *parameters, epsilon=0.1)


STEPS = [conv, conv, wide_3x3, separable, padded_window, branches, divided] * 2
STEPS += [residual, pool, conv_and_pool, excitation, channels_last, conv_transpose, resize, image_norm, batch_norm]
