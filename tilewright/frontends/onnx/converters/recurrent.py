"""RNN, GRU and LSTM: their directions, layouts and activations. The steps themselves are a recipe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.converters.activations import elu, hard_sigmoid, leaky_relu, softsign
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.recipes import recurrent
from tilewright.frontends.recipes.formulas import softplus
from tilewright.frontends.recipes.recurrent import Activation, Weights
from tilewright.relay_like import Value

Direction = Literal["forward", "reverse", "bidirectional"]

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


@converter("RNN")
def rnn(
    b: FoldingBuilder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    direction: Direction,
    layout: Literal[0, 1] = 0,
    hidden_size: int | None = None,
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    clip: float | None = None,
) -> Any:
    # The standard's default names two activations, even for one direction.
    names = activations[:1] if direction != "bidirectional" and len(set(activations)) == 1 else activations
    functions = _activations(names, ("Tanh",), direction, activation_alpha, activation_beta)

    def layer(n: int, *operands: Any, **options: Any) -> list[Value]:
        return recurrent.rnn(b, *operands, activation=_clipped(functions[n][0], clip), **options)

    return _directions(b, layer, x, w, r, bias, lengths, [hidden], direction, layout, hidden_size)


@converter("GRU")
def gru(
    b: FoldingBuilder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    direction: Direction,
    layout: Literal[0, 1] = 0,
    hidden_size: int | None = None,
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    clip: float | None = None,
    linear_before_reset: int,
) -> Any:
    functions = _activations(activations, ("Sigmoid", "Tanh"), direction, activation_alpha, activation_beta)

    def layer(n: int, *operands: Any, **options: Any) -> list[Value]:
        chosen = [_clipped(function, clip) for function in functions[n]]
        return recurrent.gru(b, *operands, activations=chosen, linear_before_reset=bool(linear_before_reset), **options)

    return _directions(b, layer, x, w, r, bias, lengths, [hidden], direction, layout, hidden_size)


@converter("LSTM")
def lstm(
    b: FoldingBuilder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: Direction,
    layout: Literal[0, 1] = 0,
    hidden_size: int | None = None,
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    clip: float | None = None,
    input_forget: Literal[0, 1],
) -> Any:
    """`clip` bounds the four gates before their activations, and not the cell before its own."""
    functions = _activations(activations, ("Sigmoid", "Tanh", "Tanh"), direction, activation_alpha, activation_beta)
    holes = _per_direction(b, "P", peepholes, 2, len(functions))

    def layer(n: int, *operands: Any, **options: Any) -> list[Value]:
        gate, candidate, squash = functions[n]
        chosen = _clipped(gate, clip), _clipped(candidate, clip), squash
        return recurrent.lstm(
            b, *operands, activations=chosen, peepholes=holes[n], coupled=bool(input_forget), **options
        )

    return _directions(b, layer, x, w, r, bias, lengths, [hidden, cell], direction, layout, hidden_size)


def _directions(
    b: FoldingBuilder,
    layer: Callable[..., list[Value]],
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    direction: Direction,
    layout: int,
    hidden_size: int | None,
) -> list[Value]:
    """Y and the last states. `layer` takes the number of a direction, and then the arguments of its recipe."""
    count = 2 if direction == "bidirectional" else 1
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
    for n in range(count):
        weights = Weights(inputs[n], matrices[n], *biases[2 * n : 2 * n + 2])
        reverse = direction == "reverse" or n == 1
        y, *last = layer(n, x, weights, *[state[n] for state in states], reverse=reverse, lengths=lengths)
        if lengths is not None and any(initial):
            # The standard does not say what the last state of an empty sequence is. ONNX Runtime makes it zero.
            empty = b.equal(b.reshape(lengths, shape=(x.shape[1], 1)), 0)
            last = [b.where(empty, 0.0, state) for state in last]
        results.append([b.transpose(y, perm=(1, 0, 2)) if layout else y, *last])
    return [_stack(b, column, layout + (n == 0)) for n, column in enumerate(zip(*results))]


def _per_direction(b: FoldingBuilder, name: str, x: Value | None, rank: int, count: int, axis: int = 0) -> list[Any]:
    if x is not None and (x.type.rank != rank or x.shape[axis] != count):
        raise ModelError(f"{name} must have {rank} dimensions, and {count} entries along axis {axis}, not {x.type}")
    return [x and b.take(x, b.constant(n), axis) for n in range(count)]


def _stack(b: FoldingBuilder, values: Sequence[Value], axis: int) -> Value:
    parts = [b.reshape(x, shape=(*x.shape[:axis], 1, *x.shape[axis:])) for x in values]
    result: Value = b.concat(*parts, axis=axis) if parts[1:] else parts[0]
    return result


def _activations(
    names: Sequence[str], defaults: Sequence[str], direction: Direction, alphas: Sequence[float], betas: Sequence[float]
) -> list[list[Activation]]:
    """Those of each direction. An activation that has an alpha or a beta takes the next one that is given."""
    count, known = len(defaults) * (1 + (direction == "bidirectional")), {name.lower(): name for name in _ACTIVATIONS}
    if len(names) not in (0, count):
        raise ModelError(f"it has {len(names)} activations, and needs {count}")
    given = {"alpha": list(alphas), "beta": list(betas)}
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
    return lambda b, x: function(b, b.minimum(b.maximum(x, -clip), clip))
