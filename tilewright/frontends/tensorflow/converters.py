"""TensorFlow operators that tf2onnx lacks or gets wrong. They reach the ONNX importer unchanged, in our own domain."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, Literal

import ml_dtypes
import onnx

from tilewright import dtypes
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.onnx import table
from tilewright.frontends.onnx.converters import activations, shapes
from tilewright.frontends.recipes import formulas
from tilewright.frontends.recipes.axes import read_axis
from tilewright.frontends.recipes.formulas import UNARY, binary, unary
from tilewright.frontends.recipes.indexing import diagonal_numbers, one_hot, select_rows
from tilewright.frontends.recipes.selection import checked_lengths, never_negative
from tilewright.frontends.recipes.slicing import pieces
from tilewright.frontends.recipes.stopping import divisor, require
from tilewright.frontends.symbolic.integers import most
from tilewright.relay_like import Value

DOMAIN = "tensorflow"

_BEYOND_ALL = (1 << 63) - 1
_CUBIC_STEPS = 1024

converter = partial(table.converter, domain=DOMAIN)

# tf2onnx has none of these, and Keras's GELU is an Erfc.
converter("Erfc", in_float32=True)(formulas.erfc)
converter("Expm1", in_float32=True)(formulas.expm1)
converter("Log1p", in_float32=True)(formulas.log1p)


@converter("Selu", in_float32=True)
def selu(b: FoldingBuilder, x: Value) -> Any:
    """The constants of ONNX's operator are attributes, which are float32."""
    return b.mul(activations.elu(b, x, alpha=formulas.SELU_ALPHA), formulas.SELU_SCALE)


# It computes these in float32, whatever their type.
converter("Log")(unary("log"))


@converter("Less")
def less(b: FoldingBuilder, x: Value, y: Value) -> Any:
    """The types differ only where tf2onnx has replaced a loop's counter by ONNX's, which is int64."""
    return b.less(x, y) if x.dtype == y.dtype else b.less(b.convert(x, "int64"), b.convert(y, "int64"))


converter("Greater")(lambda b, x, y: less(b, y, x))


@converter("TopKV2")
def top_k(b: FoldingBuilder, x: Value, k: Value, *, index_type: int) -> Any:
    values, positions = b.top_k(x, k=b.number(k, "k"))
    return values, b.convert(positions, onnx.helper.tensor_dtype_to_np_dtype(index_type).name)


# It takes -0 for 0, which puts the angle on the other side of the cut.
converter("Atan2")(binary("atan2"))


@converter("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(b: FoldingBuilder, logits: Value, labels: Value) -> Any:
    """The loss and its gradient. tf2onnx takes the logarithm of a probability, which may have underflowed."""
    classes = shape_of(logits)[1]
    labels = b.reshape(never_negative(b, b.convert(labels, "int64"), classes), shape=(*labels.shape, 1))
    shifted = b.sub(logits, b.reduce_max(logits, axes=(1,), keepdims=True))
    surprises = b.sub(formulas.log_sum_exp(b, shifted, axes=(1,), keepdims=True), shifted)
    loss = b.reshape(b.gather_elements(surprises, labels, axis=1), shape=logits.shape[:1])
    return loss, b.sub(b.exp(b.neg(surprises)), b.convert(b.equal(labels, b.positions(classes)), logits.dtype))


# It selects by multiplying, which lets a NaN through from the side that was not chosen.
converter("SelectV2")(lambda b, condition, x, y: b.where(condition, x, y))
converter("Select")(select_rows)


@converter("MatrixBandPart")
def band_part(b: FoldingBuilder, x: Value, below: Value, above: Value) -> Any:
    """A negative number of diagonals means all."""
    diagonals, below, above = (
        diagonal_numbers(b, *shape_of(x)[-2:]),
        b.convert(below, "int64"),
        b.convert(above, "int64"),
    )
    lower = b.logical_or(b.less(below, 0), b.less_equal(b.neg(below), diagonals))
    upper = b.logical_or(b.less(above, 0), b.less_equal(diagonals, above))
    return b.where(b.logical_and(lower, upper), x, b.constant(0, x.dtype))


# It rounds every quotient of integers towards zero, and that of floats not at all for TruncateDiv.
converter("FloorMod")(lambda b, x, y: b.mod(x, divisor(b, y)))
converter("FloorDiv")(lambda b, x, y: formulas.floor_div(b, x, divisor(b, y)))
converter("TruncateDiv")(lambda b, x, y: UNARY["trunc"](b, b.div(x, divisor(b, y))))


# It counts a negative index from the back.
converter("OneHot")(one_hot)


@converter("ScatterNd")
def scatter_nd(b: FoldingBuilder, indices: Value, updates: Value, shape: Value) -> Any:
    """Updates of one element add up, where tf2onnx keeps the last."""
    sizes = b.integers(shape, "the shape")
    zeros = b.zeros(sizes, updates.dtype)
    beyond_all = reduce(most, sizes, 0)
    return b.scatter_nd(zeros, never_negative(b, indices, beyond_all), updates, reduction="add")


@converter("DynamicStitch")
def dynamic_stitch(b: FoldingBuilder, *operands: Value) -> Any:
    """The operands are the indices, and then their rows. Of two rows for one index the later stays."""
    indices, pieces = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    inner = pieces[0].shape[indices[0].type.rank :]
    places = b.concat(*[b.reshape(at, shape=(size_of(at), 1)) for at in indices], axis=0)
    rows = b.concat(*[b.reshape(x, shape=(size_of(at), *inner)) for at, x in zip(indices, pieces)], axis=0)
    count = b.number(b.maximum(b.reduce_max(places, axes=(0, 1)), -1), "the number of rows") + 1
    zeros = b.zeros((count, *inner), rows.dtype)
    return b.scatter_nd(zeros, never_negative(b, places, count), rows, reduction="none")


def _unsorted_segments(reduction: str, b: FoldingBuilder, x: Value, segments: Value, count: Value) -> Any:
    """Negative segments are dropped, here by way of a spare first row. An empty one holds the finite identity."""
    rows, inner = b.number(count, "the number of segments"), x.shape[segments.type.rank :]
    limits: Any = (ml_dtypes.finfo if dtypes.is_float(x.dtype) else ml_dtypes.iinfo)(dtypes.to_numpy(x.dtype))
    identity = b.constant({"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[reduction], x.dtype)
    indices = b.reshape(b.maximum(b.add(b.convert(segments, "int64"), 1), 0), shape=(*segments.shape, 1))
    reduced = b.scatter_nd(b.broadcast_to(identity, shape=(rows + 1, *inner)), indices, x, reduction=reduction)
    return b.slice_along(reduced, 0, 1, rows)


for _name, _reduction in {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}.items():
    converter(f"UnsortedSegment{_name}")(partial(_unsorted_segments, _reduction))


@converter("InvertPermutation")
def invert_permutation(b: FoldingBuilder, x: Value) -> Any:
    """tf2onnx returns int64 for any type."""
    rising, positions = b.top_k(x, k=shape_of(x)[0], largest=False)
    require(b, b.equal(b.convert(rising, "int64"), b.positions(shape_of(x)[0])), "the input is not a permutation")
    return b.convert(positions, x.dtype)


@converter("ReverseSequence")
def reverse_sequence(b: FoldingBuilder, x: Value, lengths: Value, *, seq_dim: int, batch_dim: int = 0) -> Any:
    """ONNX's operator works only on the first two axes."""
    sizes, last = shape_of(x), x.type.rank - 1
    lengths = checked_lengths(b, lengths, sizes[batch_dim], sizes[seq_dim])
    lengths = b.reshape(lengths, shape=(sizes[batch_dim], *[1] * (last - batch_dim)))
    at = b.positions(sizes[seq_dim], last - seq_dim)
    sources = b.where(b.less(at, lengths), b.sub(b.sub(lengths, 1), at), at)
    return b.gather_elements(x, b.broadcast_to(sources, shape=x.shape), axis=seq_dim)


@converter("Slice")
def slice_(b: FoldingBuilder, x: Value, starts: Value, sizes: Value) -> Any:
    """A size of -1 means the rest. Unless the start is constant, tf2onnx gets its end wrong."""
    starts, sizes = b.convert(starts, "int64"), b.convert(sizes, "int64")
    ends, limits = b.add(starts, b.relu(sizes)), b.constant(shape_of(x), "int64")
    inside = b.logical_and(b.logical_and(b.less_equal(0, starts), b.less_equal(-1, sizes)), b.less_equal(ends, limits))
    require(b, inside, "the slice does not lie inside the tensor")
    return shapes.slice_(b, x, starts, b.where(b.less(sizes, 0), _BEYOND_ALL, b.add(starts, sizes)))


@converter("SplitV")
def split(b: FoldingBuilder, x: Value, sizes: Value, axis: Value) -> Any:
    """A size of -1 means the rest, which tf2onnx works out only for fixed shapes."""
    return pieces(b, x, read_axis(b, axis, x.type.rank), b.integers(sizes, "the sizes"))


@converter("ResizeBicubic")
def resize_bicubic(b: FoldingBuilder, x: Value, size: Value, *, half_pixel_centers: Literal[1]) -> Any:
    x = b.convert(x, "float32")
    for axis, length in zip((1, 2), b.integers(size, "the size")):
        x = _cubic_along(b, x, axis, length)
    return x


def _cubic_along(b: FoldingBuilder, x: Value, axis: int, length: int) -> Any:
    """Keys's kernel. TensorFlow looks it up in a table, and so rounds each position to one of the table's steps."""
    size, trailing = shape_of(x)[axis], x.type.rank - 1 - axis
    scale = b.div(b.constant(size, "float32"), b.constant(length, "float32"))
    centres = b.sub(b.mul(b.add(b.convert(b.positions(length), "float32"), 0.5), scale), 0.5)
    offset = b.div(b.round(b.mul(b.sub(centres, b.floor(centres)), _CUBIC_STEPS)), _CUBIC_STEPS)
    taps, weights = [], []
    for step in (-1, 0, 1, 2):
        at, d = b.add(b.convert(b.floor(centres), "int64"), step), b.abs(b.sub(offset, step))
        weight: Any = b.constant(0, "float32")
        for coefficient in (1.5, -2.5, 0.0, 1.0) if step in (0, 1) else (-0.5, 2.5, -4.0, 2.0):
            weight = b.add(b.mul(weight, d), coefficient)
        taps.append(b.minimum(b.relu(at), size - 1))
        weights.append(b.where(b.equal(at, taps[-1]), weight, 0.0))
    total = reduce(b.add, weights)
    shares = [b.reshape(b.div(weight, total), shape=(length, *[1] * trailing)) for weight in weights]
    return reduce(b.add, [b.mul(b.gather(x, at, axis=axis), share) for at, share in zip(taps, shares)])


@converter("Conv2DBackpropInput")
@converter("Conv3DBackpropInputV2")
def conv_transpose(
    b: FoldingBuilder,
    shape: Value,
    weights: Value,
    x: Value,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    data_format: str,
    explicit_paddings: Sequence[int] = (),
) -> Any:
    """tf2onnx ignores explicit padding, and cannot make a result that is longer than the windows reach."""
    rank, channels = x.type.rank - 2, data_format.index("C")
    spatial = [axis for axis in range(1, x.type.rank) if axis != channels]
    order, wanted = [0, channels, *spatial], b.integers(shape, "the shape")
    x, weights = b.transpose(x, perm=order), b.transpose(weights, perm=(rank + 1, rank, *range(rank)))
    if len(wanted) == rank:  # The batch and the channels may be left out.
        lengths, groups = list(wanted), 1
    else:
        lengths, groups = [wanted[axis] for axis in spatial], wanted[channels] // shape_of(weights)[1]
    pads = []
    for axis, size, taps, length in zip(spatial, shape_of(x)[2:], shape_of(weights)[2:], lengths):
        excess = (size - 1) * strides[axis] + (taps - 1) * dilations[axis] + 1 - length
        before = explicit_paddings[2 * axis] if padding == "EXPLICIT" else most(excess, 0) // 2 * (padding == "SAME")
        pads.append((before, excess - before))
    steps, spacings = ([each[axis] for axis in spatial] for each in (strides, dilations))
    y = b.conv_transpose(x, weights, strides=steps, pads=pads, dilations=spacings, groups=groups)
    return b.transpose(y, perm=[order.index(axis) for axis in range(len(order))])
