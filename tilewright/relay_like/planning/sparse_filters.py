"""Finding convolutions in which a filter ignores a channel or a tap that others use, as masked and pruned ones do.

Winograd's method judges a tile once for all filters, by its largest values. A huge value where a filter does not look
would hide what that filter does see, so such a convolution keeps to the direct method.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.dtypes import Array
from tilewright.schedule.convolutions import Convolution, find_convolution
from tilewright.te.evaluate import evaluate
from tilewright.te.expr import Axis
from tilewright.te.index import as_index
from tilewright.te.sizes import size_symbols
from tilewright.te.tensor import ComputeOp, Tensor, operations

IGNORED = 2.0**-13  # Of what a weight would be by its filter's and its channel's size. Trained ones stay above it.


def has_sparse_filters(outputs: Sequence[Tensor], constants: Mapping[Tensor, Array]) -> bool:
    for op in operations(tensor.op for tensor in outputs):
        conv = find_convolution(op) if isinstance(op, ComputeOp) else None
        if conv and conv.tile_sizes and not conv.in_integers and (sizes := _magnitudes(conv, constants)) is not None:
            by_channel, by_tap = sizes.max(axis=0), sizes.max(axis=2).T
            filters, channels = by_channel.max(axis=1, keepdims=True), by_channel.max(axis=0).astype("float64")
            if (by_channel * channels.max() < IGNORED * filters * channels).any() or (by_tap < IGNORED * filters).any():
                return True
    return False


def _magnitudes(conv: Convolution, constants: Mapping[Tensor, Array]) -> Array | None:
    """Of the weights, by tap, filter and channel. None if they are not constant."""
    groups = [tap for _, tap in conv.windows], conv.filters, conv.channels
    axes = {old.var: Axis(old.name, old.extent) for group in groups for old in group}
    element = conv.weights.substitute({var: as_index(axis.var) for var, axis in axes.items()})
    [weights] = ComputeOp("weights", list(axes.values()), [element]).outputs
    sources = [op.outputs[0] for op in operations([weights.op]) if not isinstance(op, ComputeOp)]
    if size_symbols([weights]) or any(source not in constants for source in sources):
        return None
    shape = [int(np.prod([axis.extent.const for axis in group])) for group in groups]
    return np.abs(evaluate([weights], constants)[0]).reshape(shape)
