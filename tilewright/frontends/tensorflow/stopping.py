"""TensorFlow operators that stop on what their counterparts in ONNX let pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.errors import ExecutionError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.converters import indexing
from tilewright.frontends.recipes.axes import read_axis
from tilewright.frontends.recipes.indexing import gather_in_batches
from tilewright.frontends.recipes.stopping import checked_power, require, unsigned
from tilewright.frontends.symbolic.integers import assume, most
from tilewright.frontends.tensorflow.converters import converter
from tilewright.relay_like import Value

check = partial(converter, stops=True)


@check("Assert")
def assertion(b: FoldingBuilder, condition: Value, *, message: str = "") -> Any:
    require(b, condition, f'the assertion "{message}" fails' if message else "an assertion fails")
    return condition


@check("CheckNumerics")
@check("CheckNumericsV2")
def check_numerics(b: FoldingBuilder, x: Value, *, message: str = "") -> Any:
    require(b, b.less(b.abs(x), math.inf), f'the check "{message}" finds NaN or infinity')
    return x


@check("Counts")
def counts(b: FoldingBuilder, x: Value, *, below: int | None = None, rising: int = 0) -> Any:
    """No operator of TensorFlow's, but what several demand of an operand."""
    require(b, b.less_equal(0, x), "a value is negative")
    if below is not None:
        require(b, b.less(x, below), f"a value is not below {below}")
    if rising:
        pairs = most(shape_of(x)[0] - 1, 0)
        earlier, later = (b.slice(x, starts=(start,), sizes=(pairs,)) for start in (0, shape_of(x)[0] - pairs))
        require(b, b.less_equal(earlier, later), "the segments are not sorted")
    return x


@converter("EnsureShape")
def ensure_shape(b: FoldingBuilder, x: Value, *, sizes: Sequence[int] = ()) -> Any:
    """A size of -1 may be any."""
    if len(sizes) != x.type.rank or not all(assume(size == n) for size, n in zip(shape_of(x), sizes) if n >= 0):
        raise ExecutionError(f"{x.type} does not have the shape {[None if n < 0 else n for n in sizes]}")
    return x


converter("Pow")(checked_power)
converter("GatherNd")(lambda b, x, indices: indexing.gather_nd(b, x, unsigned(b, indices)))


@converter("Gather")
@converter("GatherV2")
def gather(b: FoldingBuilder, x: Value, indices: Value, axis: Value | None = None, *, batch_dims: int = 0) -> Any:
    along = 0 if axis is None else read_axis(b, axis, x.type.rank)
    shared = batch_dims + indices.type.rank * (batch_dims < 0)
    return gather_in_batches(b, x, unsigned(b, indices), max(along, shared), shared)


def _tensor_scatter(reduction: str, b: FoldingBuilder, x: Value, indices: Value, updates: Value) -> Any:
    return b.scatter_nd(x, unsigned(b, indices), updates, reduction=reduction)


for _name, _reduction in {"Update": "none", "Add": "add", "Max": "max", "Min": "min"}.items():
    converter(f"TensorScatter{_name}")(partial(_tensor_scatter, _reduction))
converter("TensorScatterSub")(lambda b, x, indices, updates: _tensor_scatter("add", b, x, indices, b.neg(updates)))
