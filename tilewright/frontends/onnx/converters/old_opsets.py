"""The operators whose form changed between the first opset and the seventh. Others differ only in idle attributes."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

from onnx import TensorProto

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.onnx.converters import shapes
from tilewright.frontends.onnx.schemas import BEFORE_7, OLDEST_OPSET
from tilewright.frontends.onnx.table import Integers, converter, find_converter
from tilewright.frontends.recipes.axes import read_axis
from tilewright.frontends.recipes.formulas import prelu
from tilewright.frontends.recipes.repeating import repeated
from tilewright.frontends.recipes.reshaping import reshape_with_gaps
from tilewright.frontends.recipes.resizing import resize
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axis

old = partial(converter, domain=BEFORE_7)


def _as_in_7(op: str, b: FoldingBuilder, *inputs: Value, **attributes: Any) -> Any:
    found = find_converter("", op, OLDEST_OPSET)
    assert found is not None
    return found.run(b, inputs, attributes)


def _from_axis(b: FoldingBuilder, y: Value, axis: int, rank: int) -> Value:
    return b.reshaped(y, (*y.shape, *[1] * (rank - axis - y.type.rank)))


def _binary(op: str, b: FoldingBuilder, x: Value, y: Value, *, axis: int | None = None) -> Any:
    """The second operand lines up with the first from `axis` on."""
    return _as_in_7(op, b, x, y if axis is None else _from_axis(b, y, to_axis(axis, x.type.rank), x.type.rank))


for _op in ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less"):
    old(_op)(partial(_binary, _op))

old("PRelu")(lambda b, x, slope: prelu(b, x, _from_axis(b, slope, 1, x.type.rank) if slope.type.rank == 1 else slope))
old("Concat")(lambda b, *inputs, axis=1: shapes.concat(b, *inputs, axis=axis))
old("Reshape")(lambda b, x, *, shape: reshape_with_gaps(b, x, shape, zero_copies=True))
old("Reshape", since=5)(shapes.reshape)
old("Tile", since=6)(shapes.tile)


@old("Tile")
def tile(b: FoldingBuilder, x: Value, count: Value, axis: Value) -> Any:
    along, times = read_axis(b, b.convert(axis, "int64"), x.type.rank), b.convert(count, "int64")
    return repeated(b, x, along, b.number(times, "the count"), as_a_whole=True)


@old("Cast")
def cast(b: FoldingBuilder, x: Value, *, to: int | str) -> Any:
    if isinstance(to, str) and to not in TensorProto.DataType.keys():  # noqa: SIM118
        raise ModelError(f'"{to}" is no element type')
    return _as_in_7("Cast", b, x, to=TensorProto.DataType.Value(to) if isinstance(to, str) else to)


@old("Pad")
def pad(
    b: FoldingBuilder,
    x: Value,
    *,
    mode: Literal["constant", "edge", "reflect"],
    value: float,
    paddings: Integers = (),
    pads: Integers = (),
) -> Any:
    return shapes.pad_by_attributes(b, x, pads=pads or paddings, mode=mode, value=value)


@old("Upsample")
def upsample(
    b: FoldingBuilder, x: Value, *, height_scale: float, width_scale: float, mode: Literal["nearest", "bilinear"]
) -> Any:
    method: Any = mode.removeprefix("bi")
    return resize(
        b,
        x,
        mode=method,
        transformation="asymmetric",
        axes=(2, 3),
        scales=(height_scale, width_scale),
        rounding="floor",
    )
