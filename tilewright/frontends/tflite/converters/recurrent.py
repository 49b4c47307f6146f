"""The fused LSTM that Keras layers convert to."""

from __future__ import annotations

from typing import Any

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.recipes import recurrent
from tilewright.frontends.tflite.operands import ACTIVATIONS, clipped
from tilewright.frontends.tflite.table import converter
from tilewright.relay_like import Value

OPERANDS = 23  # After the sequence.


@converter("UNIDIRECTIONAL_SEQUENCE_LSTM", quantized="weights", updates=(18, 19))
def sequence_lstm(
    b: FoldingBuilder,
    x: Value,
    *operands: Value | None,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,  # It has no effect without a projection.
    time_major: bool,
) -> Any:
    """The operands are four matrices for the input, four for the state, three peepholes and four biases, each in the
    order input, forget, cell, output. The projection, the states and the layer normalisation follow.
    """
    given = [*operands, *[None] * (OPERANDS - len(operands))]
    if any(given[15:17]) or any(given[19:]):
        raise UnsupportedError("a projection or a layer normalisation is not supported")
    if fused_activation_function not in ("TANH", *ACTIVATIONS):
        raise UnsupportedError(f"the activation {fused_activation_function} is not supported")
    if x.type.rank != 3:
        raise ModelError(f"{x.type} is not a batch of sequences")

    def activation(b: FoldingBuilder, x: Value) -> Any:
        ends = ACTIVATIONS.get(fused_activation_function)
        return b.tanh(x) if ends is None else clipped(b, x, ends)

    def joined(admit: Value | None, *others: Value | None, forget: int = 0) -> Any:
        if not all(others) or (admit is None) != (given[0] is None):
            raise ModelError("some of its weights are missing")
        # A missing input gate is one less the forget gate, which is the sigmoid of the negated sum.
        return b.concat(admit or b.neg(others[forget]), *others, axis=0)

    steps = x if time_major else b.transpose(x, perm=(1, 0, 2))
    weights = recurrent.Weights(joined(*given[0:4]), joined(*given[4:8]), joined(*given[11:15]))
    # LiteRT asks only that a state has the right number of elements.
    states = [old and b.reshape(old, shape=(steps.shape[1], weights.state.shape[-1])) for old in given[17:19]]
    y, *last = recurrent.lstm(
        b,
        recurrent.Layer(steps, weights),
        *states,
        order="ifco",
        activations=(recurrent.sigmoid, activation, activation),
        peepholes=joined(given[8], given[10], given[9], forget=1) if any(given[8:11]) else None,
        cell_limit=cell_clip if cell_clip > 0 else None,
    )
    kept = [old and b.reshape(new, shape=old.shape) for old, new in zip(given[17:19], last)]
    return y if time_major else b.transpose(y, perm=(1, 0, 2)), *kept
