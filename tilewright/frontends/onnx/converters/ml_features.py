"""The operators of `ai.onnx.ml` that prepare features. Their strings have become numbers: see `onnx/labels.py`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.onnx.table import Flag, Integers, converter
from tilewright.frontends.recipes.stopping import require, unsigned
from tilewright.relay_like import Value

Floats: TypeAlias = tuple[float, ...]

ml = partial(converter, domain="ai.onnx.ml")

ml("Binarizer")(lambda b, x, *, threshold=0.0: b.convert(b.less(threshold, x), x.dtype))


@ml("Scaler")
def scaler(b: FoldingBuilder, x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Any:
    wide = b.convert(x, "float64" if x.dtype == "float64" else "float32")
    return b.convert(b.mul(b.sub(wide, b.constant(offset, wide.dtype)), b.constant(scale, wide.dtype)), "float32")


@ml("Normalizer")
def normalizer(b: FoldingBuilder, x: Value, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Any:
    x, rows = b.convert(x, "float32"), {"axes": (-1,), "keepdims": True}
    total = (
        b.reduce_max(x, **rows) if norm == "MAX" else b.reduce_sum(b.abs(x) if norm == "L1" else b.mul(x, x), **rows)
    )
    return b.where(b.equal(total, 0.0), x, b.div(x, b.sqrt(total) if norm == "L2" else total))


@ml("Imputer")
def imputer(
    b: FoldingBuilder,
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Integers = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Any:
    old, new = (
        (replaced_value_float, imputed_value_floats)
        if dtypes.is_float(x.dtype)
        else (replaced_value_int64, imputed_value_int64s)
    )
    return b.where(b.is_nan(x) if math.isnan(old) else b.equal(x, old), b.constant(new, x.dtype), x)


@ml("ArrayFeatureExtractor")
def extract(b: FoldingBuilder, x: Value, indices: Value) -> Any:
    """A vector gives one row."""
    rows = b.unsqueeze(x, 0) if x.type.rank == 1 else x
    return b.gather(rows, unsigned(b, b.reshape(indices, shape=(size_of(indices),))), axis=-1)


@ml("FeatureVectorizer")
def vectorizer(b: FoldingBuilder, *inputs: Value, inputdimensions: Integers) -> Any:
    """Each input is cut or padded to its width."""
    if len(inputs) != len(inputdimensions):
        raise ModelError(f"it has {len(inputs)} inputs, and {len(inputdimensions)} widths")
    parts = []
    for x, width in zip(inputs, inputdimensions):
        rows = as_rows(b, b.convert(x, "float32"))
        parts.append(b.slice_along(b.pad(rows, pads=((0, 0), (0, width))), 1, 0, width))
    return b.concat(*parts, axis=1)


def as_rows(b: FoldingBuilder, x: Value) -> Value:
    """A vector is one row."""
    first = min(x.type.rank - 1, 1)
    return b.reshaped(x, (math.prod(shape_of(x)[:first]), math.prod(shape_of(x)[first:])))


@ml("OneHotEncoder")
def one_hot(b: FoldingBuilder, x: Value, *, cats_int64s: Integers, zeros: Flag = 1) -> Any:
    matches = b.equal(b.unsqueeze(b.convert(x, "int64"), x.type.rank), b.constant(cats_int64s, "int64"))
    if not zeros:
        require(b, b.reduce_max(matches, axes=(-1,)), "a category is unknown")
    return b.convert(matches, "float32")


@ml("LabelEncoder", since=2)
def label_encoder(
    b: FoldingBuilder,
    x: Value,
    *,
    keys_int64s: Integers = (),
    keys_floats: Floats = (),
    keys_tensor: Array | None = None,
    values_int64s: Integers = (),
    values_floats: Floats = (),
    values_tensor: Array | None = None,
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: Array | None = None,
    default_string: str = "",
) -> Any:
    """Of two equal keys the later counts, and NaN is a key like any other."""
    keys = np.array(keys_int64s or keys_floats, x.dtype) if keys_tensor is None else keys_tensor
    values = np.array(values_int64s or values_floats, "int64" if values_int64s else "float32")
    values = values if values_tensor is None else values_tensor
    if keys.shape != values.shape or keys.ndim != 1:
        raise ModelError(f"it has {keys.size} keys, and {values.size} values")
    default = (
        default_tensor if default_tensor is not None else default_float if values.dtype.kind == "f" else default_int64
    )
    column = b.unsqueeze(x, x.type.rank)
    matches = b.equal(column, keys)
    if keys.dtype.kind == "f":
        matches = b.logical_or(matches, b.logical_and(b.is_nan(column), np.isnan(keys)))
    found = b.reduce_max(b.where(matches, b.add(b.positions(len(keys)), 1), 0), axes=(-1,))
    return b.gather(np.append(np.asarray(default, values.dtype), values), found)
