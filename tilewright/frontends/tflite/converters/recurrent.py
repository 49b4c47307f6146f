"""The fused LSTMs that Keras layers convert to, over a sequence or for one step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.recipes import recurrent
from tilewright.frontends.tflite.integer_lstm import IntegerLstm
from tilewright.frontends.tflite.lstm_operands import LstmOperands
from tilewright.frontends.tflite.operands import Grid, Operand, activated
from tilewright.frontends.tflite.table import WITH_INT16, converter, quantized_converter
from tilewright.frontends.tflite.tensors import Tensor
from tilewright.relay_like import Value

LSTMS, STATES = ("UNIDIRECTIONAL_SEQUENCE_LSTM", "LSTM"), (18, 19)
EPSILON = 1e-8  # Of the layer normalisation.


@converter(*LSTMS, quantized="weights", updates=STATES)
def lstm(
    b: FoldingBuilder,
    x: Value,
    *operands: Value | None,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    time_major: bool = True,
) -> Any:
    given = LstmOperands.of(operands)

    def activation(b: FoldingBuilder, x: Value) -> Any:
        return activated(b, x, fused_activation_function)

    def joined(parts: dict[str, Value], order: str = "ifco", *, is_term: bool = True) -> Any:
        # A missing input gate is one less the forget gate, which is the sigmoid of the negated sum.
        admit = parts.get("i") or (b.neg(parts["f"]) if is_term else parts["f"])
        return b.concat(admit, *[parts[gate] for gate in order[1:]], axis=0)

    weights = recurrent.Weights(joined(given.inputs), joined(given.recurrent), joined(given.biases))
    limit = proj_clip if proj_clip > 0 else None
    projection = recurrent.Projection(given.projection, given.projection_bias, limit) if given.projection else None
    scales = joined(given.norms, is_term=False) if given.norms else None

    def run(steps: Value, hidden: Value, cell: Value) -> list[Value]:
        return recurrent.lstm(
            b,
            recurrent.Layer(steps, weights),
            hidden,
            cell,
            order="ifco",
            activations=(recurrent.sigmoid, activation, activation),
            peepholes=joined(given.peepholes, "iof") if given.peepholes else None,
            cell_limit=cell_clip if cell_clip > 0 else None,
            projection=projection,
            normalization=recurrent.Normalization(scales, EPSILON) if scales else None,
        )

    return _over_time(b, run, x, given.recurrent["f"], (given.hidden, given.cell), time_major)


@quantized_converter(*LSTMS, dtypes=WITH_INT16, updates=STATES)
def quantized_lstm(
    b: FoldingBuilder,
    x: Operand,
    *operands: Operand | None,
    output: Grid,
    intermediates: Sequence[Tensor],
    fused_activation_function: str,  # This kernel uses tanh, whatever it says.
    cell_clip: float,
    proj_clip: float,
    time_major: bool = True,
) -> Any:
    given = LstmOperands.of(operands)
    kinds = [each.value.dtype for each in (x, given.hidden, given.cell)]
    if kinds != ["int8", "int8", "int16"] or len(intermediates) != 5:
        raise UnsupportedError("in integers it must have int8 activations, an int16 cell and 5 intermediate tensors")
    layer = IntegerLstm(b, given, x.grid, output, intermediates, cell_clip, proj_clip)
    states = given.hidden.value, given.cell.value
    return _over_time(b, layer.run, x.value, given.recurrent["f"].value, states, time_major)


def _over_time(
    b: FoldingBuilder,
    run: Callable[[Value, Value, Value], list[Value]],
    x: Value,
    weights: Value,
    states: Sequence[Value],
    time_major: bool,
) -> list[Value]:
    """`run` takes a sequence with its steps first. `weights` are one gate's for the state. A matrix is one step."""
    if x.type.rank not in (2, 3) or weights.type.rank != 2:
        raise ModelError(f"{x.type} is not a batch of sequences, or {weights.type} is not a matrix")
    perm = (0, 1, 2) if time_major or x.type.rank == 2 else (1, 0, 2)
    steps = b.transposed(b.unsqueeze(x, 0) if x.type.rank == 2 else x, perm)
    # LiteRT asks only that a state has the right number of elements.
    y, *last = run(
        steps, *[b.reshape(old, shape=(steps.shape[1], n)) for old, n in zip(states, shape_of(weights)[::-1])]
    )
    y = b.reshape(y, shape=y.shape[1:]) if x.type.rank == 2 else b.transposed(y, perm)
    return [y, *[b.reshape(new, shape=old.shape) for old, new in zip(states, last)]]
