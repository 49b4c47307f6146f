"""Operators whose result is known once the shapes are."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.onnx.tensors import to_dtype
from tilewright.frontends.recipes.indexing import diagonal_numbers
from tilewright.frontends.recipes.ranges import stepped
from tilewright.relay_like import Value


@converter("Constant")
def constant(
    b: FoldingBuilder,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
) -> Any:
    forms = [(value, None), (sparse_value, None), (value_float, "float32"), (value_floats, "float32")]
    forms += [(value_int, "int64"), (value_ints, "int64")]
    given = [b.constant(data, dtype) for data, dtype in forms if data is not None]
    if len(given) != 1:
        raise ModelError(f"it has {len(given)} values, and needs exactly one")
    return given


@converter("ConstantOfShape")
def constant_of_shape(b: FoldingBuilder, shape: Value, *, value: Array | None = None) -> Any:
    if value is not None and value.size != 1:
        raise ModelError(f"the value has {value.size} elements, and needs exactly one")
    fill = np.float32(0) if value is None else value.reshape(())
    return b.broadcast_to(b.constant(fill), shape=b.integers(shape, "the shape"))


converter("Shape")(lambda b, x, *, start=0, end=None: b.constant(x.shape[start:end], "int64"))
converter("Size")(lambda b, x: b.constant(size_of(x), "int64"))


@converter("Range", in_float32=True)
def range_(b: FoldingBuilder, start: Value, limit: Value, delta: Value, *, stash_type: Literal[1] = 1) -> Any:
    return stepped(b, start, limit, delta)


@converter("EyeLike")
def eye_like(b: FoldingBuilder, x: Value, *, k: int, dtype: int | None = None) -> Any:
    if x.type.rank != 2:
        raise ModelError(f"{x.type} is not a matrix")
    return b.convert(b.equal(diagonal_numbers(b, *shape_of(x)), k), x.dtype if dtype is None else to_dtype(dtype))
