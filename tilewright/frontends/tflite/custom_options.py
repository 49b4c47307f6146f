"""The options of the custom operators that import. Each operator has an encoding of its own."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

from flatbuffers import flexbuffers

from tilewright.errors import ModelError

_DETECTION = {
    "AsInt": ("max_detections", "max_classes_per_detection", "detections_per_class", "num_classes"),
    "AsFloat": ("nms_score_threshold", "nms_iou_threshold", "y_scale", "x_scale", "h_scale", "w_scale"),
    "AsBool": ("use_regular_nms",),
}
_PADDINGS = {1: "SAME", 2: "VALID"}  # As in LiteRT's C interface, which numbers them unlike the schema.


def _detection(raw: bytes) -> dict[str, Any]:
    """A FlexBuffers map. Its other keys are notes for the converter that wrote the file."""
    try:
        found = flexbuffers.GetRoot(raw).AsMap
        keys = {key.AsKey for key in found.Keys}
        return {key: getattr(found[key], kind) for kind, names in _DETECTION.items() for key in names if key in keys}
    except (struct.error, TypeError, ValueError, LookupError, OverflowError):
        raise ModelError("its options are missing or damaged") from None


def _transposed_convolution(raw: bytes) -> dict[str, Any]:
    """A C structure."""
    if len(raw) < 12:
        raise ModelError("its options are missing or damaged")
    padding, stride_w, stride_h = struct.unpack_from("<3i", raw)
    if padding not in _PADDINGS:
        raise ModelError(f"its padding has the unknown value {padding}")
    return {"padding": _PADDINGS[padding], "stride_h": stride_h, "stride_w": stride_w}


CUSTOM_OPTIONS: dict[str, Callable[[bytes], dict[str, Any]]] = {
    "TFLite_Detection_PostProcess": _detection,
    "Convolution2DTransposeBias": _transposed_convolution,
}
