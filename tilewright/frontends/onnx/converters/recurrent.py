"""RNN, GRU and LSTM: their directions, layouts and activations. The steps themselves are a recipe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.converter import AttributeGroup
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.converters.activations import elu, leaky_relu, softsign
from tilewright.frontends.onnx.table import Flag, converter
from tilewright.frontends.recipes import recurrent
from tilewright.frontends.recipes.formulas import Formula, hard_sigmoid, softplus
from tilewright.frontends.recipes.recurrent import Activation, Weights
from tilewright.relay_like import Value

# Each activation, and the parameters that it takes with their defaults.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], dict[str, float | None]]] = {
    "Relu": (recurrent.relu, {}),
    "Tanh": (recurrent.tanh, {}),
    "Sigmoid": (recurrent.sigmoid, {}),
    "Affine": (lambda b, x, alpha, beta: b.add(b.mul(x, alpha), beta), {"alpha": 1.0, "beta": 0.0}),
    "LeakyRelu": (leaky_relu, {"alpha": 0.01}),
    "ThresholdedRelu": (lambda b, x, alpha: b.where(b.less(x, alpha), 0.0, x), {"alpha": 1.0}),
    "ScaledTanh": (lambda b, x, alpha, beta: b.mul(b.tanh(b.mul(x, beta)), alpha), {"alpha": None, "beta": None}),
    "HardSigmoid": (hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "Elu": (elu, {"alpha": 1.0}),
    "Softsign": (softsign, {}),
    "Softplus": (softplus, {}),
}


@dataclass(frozen=True)
class Layer(AttributeGroup):
    direction: Literal["forward", "reverse", "bidirectional"]
    layout: Flag = 0
    hidden_size: int | None = None
    activations: tuple[str, ...] = ()
    activation_alpha: tuple[float, ...] = ()
    activation_beta: tuple[float, ...] = ()
    clip: float | None = None

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1


@converter("RNN")
def rnn(b: FoldingBuilder, *inputs: Value | None, layer: Layer) -> Any:
    # The standard's default names two activations, even for one direction.
    if layer.directions == 1 and len(set(layer.activations)) == 1:
        layer = replace(layer, activations=layer.activations[:1])
    recipes = [partial(recurrent.rnn, activation=_clipped(f, layer.clip)) for [f] in activations_of(layer, "Tanh")]
    return _directions(b, layer, recipes, inputs)


@converter("GRU")
def gru(b: FoldingBuilder, *inputs: Value | None, layer: Layer, linear_before_reset: int) -> Any:
    recipe = partial(recurrent.gru, linear_before_reset=bool(linear_before_reset))
    chosen = [[_clipped(f, layer.clip) for f in functions] for functions in activations_of(layer, "Sigmoid", "Tanh")]
    return _directions(b, layer, [partial(recipe, activations=functions) for functions in chosen], inputs)


@converter("LSTM")
def lstm(b: FoldingBuilder, *inputs: Value | None, layer: Layer, input_forget: Flag) -> Any:
    """`clip` bounds the four gates before their activations, and not the cell before its own."""
    functions, recipes = activations_of(layer, "Sigmoid", "Tanh", "Tanh"), []
    peepholes = _per_direction(b, "P", inputs[7] if len(inputs) > 7 else None, 2, layer.directions)
    for (gate, candidate, squash), holes in zip(functions, peepholes):
        chosen = _clipped(gate, layer.clip), _clipped(candidate, layer.clip), squash
        recipes.append(partial(recurrent.lstm, activations=chosen, peepholes=holes, coupled=bool(input_forget)))
    return _directions(b, layer, recipes, inputs[:7])


def _directions(b: FoldingBuilder, layer: Layer, recipes: Sequence[Formula], operands: Sequence[Any]) -> list[Value]:
    """Y and the last states, by one recipe for each direction."""
    x, w, r, bias, lengths, *initial = list(operands) + [None] * (5 - len(operands))
    count, layout, hidden_size = layer.directions, layer.layout, layer.hidden_size
    if x.type.rank != 3:
        raise ModelError(f"X must have 3 dimensions, not {x.type}")
    inputs, matrices = _per_direction(b, "W", w, 3, count), _per_direction(b, "R", r, 3, count)
    if hidden_size not in (None, r.shape[2]):
        raise ModelError(f"hidden_size is {hidden_size}, but R is {r.type}")
    if bias is not None and bias.shape != (count, 2 * shape_of(r)[1]):
        raise ModelError(f"B must have the shape {[count, 2 * shape_of(r)[1]]}, not {bias.type}")
    biases = _per_direction(b, "B", bias and b.reshape(bias, shape=(2 * count, r.shape[1])), 2, 2 * count)
    states = [_per_direction(b, "an initial state", state, 3, count, axis=layout) for state in initial]
    x = b.transpose(x, perm=(1, 0, 2)) if layout else x

    results = []
    for n, recipe in enumerate(recipes):
        weights = Weights(inputs[n], matrices[n], *biases[2 * n : 2 * n + 2])
        reverse = layer.direction == "reverse" or n == 1
        y, *last = recipe(b, recurrent.Layer(x, weights, reverse, lengths), *[state[n] for state in states])
        if lengths is not None and any(initial):
            # The standard does not say what the last state of an empty sequence is. ONNX Runtime makes it zero.
            empty = b.equal(b.reshape(lengths, shape=(x.shape[1], 1)), 0)
            last = [b.where(empty, 0.0, state) for state in last]
        results.append([b.transpose(y, perm=(1, 0, 2)) if layout else y, *last])
    columns = [(column, layout + (n == 0)) for n, column in enumerate(zip(*results))]
    return [b.stack(column, axis) if count > 1 else b.unsqueeze(column[0], axis) for column, axis in columns]


def _per_direction(b: FoldingBuilder, name: str, x: Value | None, rank: int, count: int, axis: int = 0) -> list[Any]:
    if x is not None and (x.type.rank != rank or x.shape[axis] != count):
        raise ModelError(f"{name} must have {rank} dimensions, and {count} entries along axis {axis}, not {x.type}")
    return [x and b.take(x, b.constant(n), axis) for n in range(count)]


def activations_of(layer: Layer, *defaults: str) -> list[list[Activation]]:
    """Those of each direction. An activation that has an alpha or a beta takes the next one that is given."""
    names, count = layer.activations, len(defaults) * layer.directions
    known = {name.lower(): name for name in _ACTIVATIONS}
    if len(names) not in (0, count):
        raise ModelError(f"it has {len(names)} activations, and needs {count}")
    given = {"alpha": list(layer.activation_alpha), "beta": list(layer.activation_beta)}
    functions: list[Activation] = []
    for name in names or [*defaults, *defaults][:count]:
        if name.lower() not in known:
            raise UnsupportedError(f'the activation "{name}" is not one of {", ".join(_ACTIVATIONS)}')
        function, parameters = _ACTIVATIONS[known[name.lower()]]
        values = {key: given[key].pop(0) if given[key] else default for key, default in parameters.items()}
        if None in values.values():
            raise ModelError(f"the activation {name} has no defaults, and needs an alpha and a beta")
        functions.append(partial(function, **values))
    for key, unused in given.items():
        if unused:
            raise ModelError(f"activation_{key} has {len(unused)} more values than the activations take")
    return [functions[start : start + len(defaults)] for start in range(0, count, len(defaults))]


def _clipped(function: Activation, clip: float | None) -> Activation:
    if clip is None:
        return function
    if not clip >= 0:
        raise ModelError(f"clip is {clip}, and must be 0 or more")
    return lambda b, x: function(b, b.clamp(x, -clip, clip))
