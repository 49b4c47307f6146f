"""Sparse weights. They are stored as a tree with a level for each axis, and then one for each axis of a block."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tflite

from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import LARGEST
from tilewright.frontends.tflite.schema import member, names_of, numbers, tables, vector

MAX_LEVELS = 32


def densify(values: Array, shape: tuple[int, ...], sparsity: Any) -> Array:
    if math.prod(filter(None, shape)) > LARGEST:
        raise UnsupportedError(f"a sparse tensor has {math.prod(shape)} elements; the limit is {LARGEST}")
    order, blocked = numbers(sparsity, "TraversalOrder"), numbers(sparsity, "BlockMap")
    levels, rank = tables(sparsity, "DimMetadata", MAX_LEVELS), len(shape)
    if sorted(order) != list(range(rank + len(blocked))) or len(levels) != len(order):
        raise ModelError(f"its {len(levels)} sparse levels, in the order {list(order)}, do not fit its shape")

    # For each axis of the tree: how many steps it has, and how far one step moves in the dense tensor.
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for number, axis in enumerate(blocked, rank):
        block = levels[order.index(number)].DenseSize()
        if not 0 <= axis < rank or block < 1 or sizes[axis] % block:
            raise ModelError(f"blocks of {block} do not divide axis {axis} of its shape {list(shape)}")
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis] //= block
        strides[axis] *= block

    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels):
        if level.Format() == tflite.DimensionType.DENSE:
            places = (places[:, None] + np.arange(sizes[axis]) * strides[axis]).reshape(-1)
            continue
        counts, indices = np.diff(_indices(level, "ArraySegments")), _indices(level, "ArrayIndices")
        fits = counts.size == places.size and counts.sum() == indices.size <= places.size * sizes[axis]
        if not fits or (counts < 0).any() or ((indices < 0) | (indices >= sizes[axis])).any():
            raise ModelError(f"the sparse indices of its axis {axis} are inconsistent")
        places = np.repeat(places, counts) + indices * strides[axis]
    if places.size != values.size:
        raise ModelError(f"it has {values.size} values for {places.size} sparse indices")
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[places] = values
    return dense.reshape(shape)


def _indices(level: Any, field: str) -> Array:
    number = getattr(level, f"{field}Type")()
    if not number or number not in names_of(tflite.SparseIndexVector):
        raise ModelError("a sparse level has no indices")
    return vector(member(getattr(level, field)(), names_of(tflite.SparseIndexVector)[number]), "Values").astype(int)
