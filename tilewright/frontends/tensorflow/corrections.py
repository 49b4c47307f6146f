"""Keeping tf2onnx from the nodes and the patterns that it would turn into something else."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import onnx
from tf2onnx import handler, optimizer, rewriter, tfonnx

from tilewright.frontends.onnx.table import find_converter
from tilewright.frontends.tensorflow.converters import DOMAIN

# These only fuse operators, which our own passes do as well.
_NEEDLESS = ("biasadd_with_conv2d", "flatten", "gemm", "leakyrelu", "thresholded_relu")
_SIGNED = (onnx.TensorProto.INT8, onnx.TensorProto.INT16, onnx.TensorProto.INT32, onnx.TensorProto.INT64)


class TransposeOptimizer(optimizer.TransposeOptimizer):  # type: ignore[misc]
    """It leaves the folding of constants to our passes. The original takes one along any axis for a bias."""

    def _add_handler(self, transpose: Any, node: Any) -> bool:
        rank = len(transpose.get_attr_value("perm"))
        if any((self._g.get_rank(name) or 0) > rank for name in node.input):
            return False
        return bool(self._handle_node_having_branches(transpose, node))

    def _mul_handler(self, transpose: Any, node: Any) -> bool:
        has_constant = any(each.is_const() for each in node.inputs)
        return self._add_handler(transpose, node) if has_constant else bool(super()._mul_handler(transpose, node))


@contextmanager
def sound_rewriters() -> Iterator[None]:
    """Some of tf2onnx's patterns match more than they should. It has no option for them, but looks them up by name."""
    unchanging: dict[str, Any] = {f"rewrite_{name}": lambda graph, nodes: nodes for name in _NEEDLESS}
    with mock.patch.multiple(
        tfonnx,
        rewrite_eye=partial(_only_at, _is_matrix, rewriter.rewrite_eye),
        rewrite_conv2d_with_pad=partial(_only_at, _has_no_padding, rewriter.rewrite_conv2d_with_pad),
        rewrite_conv_dilations=partial(_only_at, _follows_no_stride, rewriter.rewrite_conv_dilations),
        **unchanging,
    ):
        yield


def _only_at(is_sound: Callable[[Any], bool], rewrite: Callable[..., Any], graph: Any, nodes: list[Any]) -> list[Any]:
    """`is_sound` is asked about the node at which a pattern would end."""
    rewrite(graph, list(filter(is_sound, nodes)))
    return list(graph.get_nodes())


def _is_matrix(node: Any) -> bool:
    return all(node.graph.get_rank(name) == 2 for name in node.output)


def _has_no_padding(node: Any) -> bool:
    return bool(node.get_attr_value("padding") == b"VALID")


def _follows_no_stride(node: Any) -> bool:
    return all(max(each.get_attr_value("strides", [1])) == 1 for each in node.inputs if each)


def set_aside(opset: int, graph: Any, nodes: list[Any]) -> list[Any]:
    """Keep from tf2onnx what we convert ourselves and what nobody does. The ONNX importer will list the latter."""
    known = handler.tf_op.create_mapping(opset, [])
    for node in [each for each in nodes if not (each.need_skip() or _is_plain(graph, each))]:
        ours = find_converter(DOMAIN, node.type, 1)
        if node.type == "TopKV2":  # tf2onnx has dropped this attribute.
            node.set_attr("index_type", graph.get_dtype(node.output[1]))
        if node.type == "ResizeBicubic":  # The attribute is left out where it has its default.
            node.set_attr("half_pixel_centers", node.get_attr_value("half_pixel_centers", 0))
        if node.type == "EnsureShape":
            node.set_attr("sizes", graph.get_shape(node.output[0]))
        if ours or node.type not in known or _is_misconverted(graph, node):
            node.type, node.skip_conversion = f"{DOMAIN}.{node.type}", True
            for name in set(node.attr).difference(ours.keywords if ours else ()):
                del node.attr[name]
    return nodes


def _is_plain(graph: Any, node: Any) -> bool:
    """The forms of our own operators that tf2onnx gets right. It can move transposes through what it converts."""
    match node.type:
        case "Selu":
            return bool(graph.get_dtype(node.output[0]) != onnx.TensorProto.DOUBLE)
        case "Pow":
            return bool(graph.get_dtype(node.output[0]) not in _SIGNED)
        case "EnsureShape":
            return bool(graph.get_shape(node.output[0]) in (None, [], graph.get_shape(node.input[0])))
        case "Gather" | "GatherV2" | "GatherNd":
            return bool(
                node.inputs[1].is_const() and node.inputs[1].get_tensor_value(as_list=False).min(initial=0) >= 0
            )
        case "Slice":
            return all(each.is_const() for each in node.inputs[1:]) and _is_known_to_fit(graph, node)
        case "SplitV":
            return bool(node.inputs[1].is_const() and -1 not in node.inputs[1].get_tensor_value())
        case "Conv2DBackpropInput" | "Conv3DBackpropInputV2":
            return node.get_attr_value("padding") != b"EXPLICIT" and not _outgrows_its_windows(graph, node)
    return False


def _is_known_to_fit(graph: Any, node: Any) -> bool:
    """Whether a constant slice stays inside its tensor, of which an unknown size is -1."""
    shape, (starts, sizes) = graph.get_shape(node.input[0]), (each.get_tensor_value() for each in node.inputs[1:])
    return shape is not None and all(at + max(n, 0) <= max(size, 0) for at, n, size in zip(starts, sizes, shape))


def _outgrows_its_windows(graph: Any, node: Any) -> bool:
    """Whether no window reaches the end of a transposed convolution's result. An unknown size is -1."""
    kernel, given, result = (graph.get_shape(name) for name in (*node.input[1:3], node.output[0]))
    if None in (kernel, given, result):
        return True
    spatial = [axis for axis, letter in enumerate(node.get_attr_value("data_format").decode()) if letter not in "NC"]
    for axis, taps in zip(spatial, kernel):
        stride, reach = node.get_attr_value("strides")[axis], (taps - 1) * node.get_attr_value("dilations")[axis] + 1
        if stride > reach or (given[axis] > 0 and result[axis] > (given[axis] - 1) * stride + reach):
            return True
    return False


def _is_misconverted(graph: Any, node: Any) -> bool:
    """Whether what tf2onnx writes for the node is known to compute something else."""
    match node.type:
        case "ResizeArea" | "AdjustSaturation":
            return True
        case "SegmentMean" | "SegmentMax" | "SegmentMin" | "SparseSegmentMean" | "SparseSegmentSqrtN":
            return True  # An empty segment is not zero.
        case "SparseSegmentMeanWithNumSegments" | "SparseSegmentSqrtNWithNumSegments":
            return True
        case "NonMaxSuppressionV5":
            sigma = node.inputs[5]
            return not (sigma.is_const() and sigma.get_tensor_value() == 0)
        case "MaxPool" | "MaxPoolV2":
            return _pools_channels(node)
        case "MatrixSetDiagV3":
            return True  # It uses an operator of ONNX Runtime's own.
        case "RightShift":
            return bool(graph.get_dtype(node.input[0]) == onnx.TensorProto.INT8)
    return False


def _pools_channels(node: Any) -> bool:
    window = node.inputs[1].get_tensor_value() if node.type == "MaxPoolV2" else node.get_attr_value("ksize")
    return bool(window[-1 if node.is_nhwc() else 1] != 1)


def resize_in_float(graph: Any, nodes: list[Any]) -> list[Any]:
    """TensorFlow interpolates any image to float32, where ONNX keeps its type."""
    for node in [each for each in nodes if each.type == "ResizeBilinear"]:
        if graph.get_dtype(node.input[0]) != onnx.TensorProto.FLOAT:
            graph.insert_new_node_on_input(node, "Cast", node.input[0], to=onnx.TensorProto.FLOAT)
    return list(graph.get_nodes())
