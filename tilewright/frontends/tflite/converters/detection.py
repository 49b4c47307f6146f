"""The custom operator at the end of SSD, which decodes boxes and suppresses those that overlap."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.converter import AttributeGroup
from tilewright.frontends.folding import FoldingBuilder, check_table, shape_of
from tilewright.frontends.recipes.stopping import require
from tilewright.frontends.tflite.operands import Operand, dequantized
from tilewright.frontends.tflite.table import converter, quantized_converter
from tilewright.relay_like import Value


@dataclass(frozen=True)
class _Settings(AttributeGroup):
    max_detections: int
    max_classes_per_detection: int
    num_classes: int
    nms_score_threshold: float
    nms_iou_threshold: float
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float
    detections_per_class: int = 100
    use_regular_nms: bool = False

    def check(self) -> None:
        counts = self.max_detections, self.max_classes_per_detection, self.num_classes
        if min(*counts, self.detections_per_class if self.use_regular_nms else 1) < 1:
            raise ModelError("its numbers of detections and classes must be positive")
        if not 0 < self.nms_iou_threshold <= 1:
            raise ModelError(f"nms_iou_threshold is {self.nms_iou_threshold}, and must be above 0 and at most 1")
        check_table(self.max_detections * max(self.max_classes_per_detection, self.num_classes), "detections")


@converter("TFLite_Detection_PostProcess")
def detect(b: FoldingBuilder, codes: Value, scores: Value, anchors: Value, *, settings: _Settings) -> Any:
    """The boxes, their classes, their scores and their number. Rows past that number are zero."""
    settings.check()
    classes = settings.num_classes
    is_whole = (codes.type.rank, scores.type.rank) == (3, 3) and codes.shape[:2] == scores.shape[:2]
    if not is_whole or shape_of(codes)[0] != 1 or shape_of(codes)[2] < 4 or anchors.shape != (codes.shape[1], 4):
        raise ModelError(
            f"{codes.type}, {scores.type} and {anchors.type} are not one image's boxes, scores and anchors"
        )
    if (background := shape_of(scores)[2] - classes) not in (0, 1):
        raise ModelError(f"{scores.type} does not have {classes} classes, with or without a background")
    corners = _decoded(b, codes, anchors, settings)
    scores = b.reshape(b.slice_along(scores, 2, background, classes), shape=(codes.shape[1], classes))
    numbers, kinds, best = (_by_class if settings.use_regular_nms else _by_box)(b, corners, scores, settings)

    is_found = b.less_equal(0, numbers)
    count = b.reduce_sum(b.convert(b.slice_along(is_found, 1, 0, 1), "float32"), axes=(0,))
    boxes = b.gather(b.reshape(b.concat(*corners, axis=2), shape=(codes.shape[1], 4)), b.maximum(numbers, 0))
    room = settings.max_detections * settings.max_classes_per_detection

    def listed(x: Value, mask: Value) -> Any:
        rows, rest = shape_of(x)[0] * shape_of(x)[1], x.shape[2:]
        x = b.reshape(b.where(mask, x, 0.0), shape=(1, rows, *rest))
        return b.pad(x, pads=[(0, 0), (0, room - rows), *[(0, 0)] * len(rest)])

    others = [listed(x, is_found) for x in (b.convert(kinds, "float32"), best)]
    return listed(boxes, b.unsqueeze(is_found, 2)), *others, count


@quantized_converter("TFLite_Detection_PostProcess")
def quantized_detect(
    b: FoldingBuilder, codes: Operand, scores: Operand, anchors: Operand, *, settings: _Settings
) -> Any:
    reals = [dequantized(b, x) if x.tensor.is_quantized else x.value for x in (codes, scores, anchors)]
    return detect(b, *reals, settings=settings)


def _decoded(b: FoldingBuilder, codes: Value, anchors: Value, settings: _Settings) -> list[Value]:
    """The low and the high corners. LiteRT works in float64 here, and what is suppressed may rest on the last bit."""
    scales = np.array([settings.y_scale, settings.x_scale, settings.h_scale, settings.w_scale], np.float32)
    shifts, growths = b.split(
        b.div(b.convert(b.slice_along(codes, 2, 0, 4), "float64"), scales.astype(np.float64)), 2, (2, 2)
    )
    centres, sizes = b.split(b.convert(anchors, "float64"), 1, (2, 2))
    require(b, b.logical_not(b.less(sizes, 0.0)), "an anchor has a negative size")
    middles = b.convert(b.add(b.mul(shifts, sizes), centres), "float32")
    halves = b.convert(b.mul(b.mul(b.exp(growths), 0.5), sizes), "float32")
    return [b.sub(middles, halves), b.add(middles, halves)]


def _kept(b: FoldingBuilder, corners: list[Value], scores: Value, limit: int, settings: _Settings) -> Any:
    """For each row of scores, the numbers of its boxes and then -1. A score that equals the threshold counts."""
    bar = np.nextafter(np.float32(settings.nms_score_threshold), np.float32(-np.inf))
    scalars = np.int64(limit), np.float32(settings.nms_iou_threshold), bar
    kept = b.suppress_boxes(*corners, b.unsqueeze(scores, 0), *map(b.constant, scalars), capacity=limit)
    return b.reshape(kept, shape=(scores.shape[0], limit))


def _by_box(b: FoldingBuilder, corners: list[Value], scores: Value, settings: _Settings) -> list[Value]:
    """Boxes compete by their best class. The results have a row for each box, and a column for each of its classes."""
    limit, wanted = settings.max_detections, settings.max_classes_per_detection
    kept = b.reshape(
        _kept(b, corners, b.unsqueeze(b.reduce_max(scores, axes=(1,)), 0), limit, settings), shape=(limit,)
    )
    found = min(wanted, settings.num_classes)
    best, kinds = b.top_k(b.gather(scores, b.maximum(kept, 0)), k=found)
    numbers, margins = b.broadcast_to(b.unsqueeze(kept, 1), shape=(limit, found)), [(0, 0), (0, wanted - found)]
    return [b.pad(x, pads=margins, value=-1) for x in (numbers, kinds, best)]


def _by_class(b: FoldingBuilder, corners: list[Value], scores: Value, settings: _Settings) -> list[Value]:
    """Boxes compete within each class, and then the best of all are taken. The results have one column."""
    limit, scores = min(settings.detections_per_class, settings.max_detections), b.transpose(scores, perm=(1, 0))
    kept, total = _kept(b, corners, scores, limit, settings), settings.num_classes * limit
    own = b.where(b.less(kept, 0), -np.inf, b.gather_elements(scores, b.maximum(kept, 0), axis=1))
    best, places = b.top_k(b.reshape(own, shape=(total,)), k=min(settings.max_detections, total))
    numbers = b.gather(b.reshape(kept, shape=(total,)), places)
    return [b.unsqueeze(x, 1) for x in (numbers, b.div(places, limit), best)]
