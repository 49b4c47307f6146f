"""Recurrent layers: stacks of the recipes, each in one direction or both."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.pytorch.converters.operands import aten
from tilewright.frontends.pytorch.converters.training import drops_out
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes import recurrent
from tilewright.relay_like import Value

_RECIPES: dict[str, Callable[..., list[Value]]] = {
    "lstm": partial(recurrent.lstm, order="ifco"),
    "gru": partial(recurrent.gru, order="rzh", linear_before_reset=True),
    "rnn_tanh": recurrent.rnn,
    "rnn_relu": partial(recurrent.rnn, activation=recurrent.relu),
}


def _objection(given: Mapping[str, Any]) -> str | None:
    has_projections = len(given["params"]) > given["num_layers"] * (1 + given["bidirectional"]) * (
        2 + 2 * given["has_biases"]
    )
    return (drops_out(given) if given["num_layers"] > 1 else None) or ("it has proj_size" if has_projections else None)


def _layers(
    recipe: Callable[..., list[Value]],
    b: FoldingBuilder,
    x: Value,
    initial: Value | Sequence[Value],
    parameters: Sequence[Value],
    *,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    directions, each = 1 + bidirectional, 2 + 2 * has_biases
    if len(parameters) != num_layers * directions * each:
        raise ModelError(f"{len(parameters)} weights do not make {num_layers} layers")
    x, finals = b.transpose(x, perm=(1, 0, 2)) if batch_first else x, []
    starts = [initial] if isinstance(initial, Value) else initial
    for layer in range(num_layers):
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            weights = recurrent.Weights(*parameters[number * each : (number + 1) * each])
            states = [b.take(state, b.constant(number)) for state in starts]
            output, *last = recipe(b, recurrent.Layer(x, weights, reverse=bool(number % directions)), *states)
            outputs.append(output)
            finals.append(last)
        x = b.concat(*outputs, axis=2) if bidirectional else outputs[0]
    return b.transpose(x, perm=(1, 0, 2)) if batch_first else x, *[b.stack(column) for column in zip(*finals)]


for _name, _recipe in _RECIPES.items():
    converter(*aten(f"{_name}.input"), unless=_objection)(partial(_layers, _recipe))
