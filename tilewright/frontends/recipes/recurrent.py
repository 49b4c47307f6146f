"""Recurrent layers, one direction at a time. Sequences are [steps, batch, features], and states [batch, hidden].

The inputs of all steps are projected by one matmul before the loop. A step is then a matmul with the state's weights
and a little arithmetic, and all steps share those kernels and one packed copy of the weights. Unrolled like that, every
pass and target sees plain matmuls. A sequence of dynamic or great length is one operator instead, which is a scan.

A row of the batch that is shorter than the sequence, by `lengths`, keeps its state through the steps that it lacks,
and its outputs there are zero. A state that is left out starts as zero. 16-bit floats are rounded once, at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.converter import at_least_float32
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.loops import Iteration, Loop, repeat
from tilewright.frontends.recipes.formulas import unary
from tilewright.frontends.recipes.indexing import flipped
from tilewright.frontends.recipes.selection import checked_lengths
from tilewright.frontends.symbolic.integers import is_symbolic
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_same
from tilewright.relay_like.ops.recurrent import ACTIVATIONS
from tilewright.te.index import as_index

MAX_UNROLLED_STEPS = 256  # Each takes some milliseconds to compile.
# A thousand steps of an LSTM. A longer sequence that is no scan is a loop.
MAX_UNROLLED_NODES = 24_000

Activation: TypeAlias = Callable[[FoldingBuilder, Value], Any]
# The next states, from the builder, the step's projected input, the states and the layer's own constants.
_Cell: TypeAlias = Callable[[FoldingBuilder, Value, Sequence[Value], Sequence[Value]], Sequence[Value]]
_Scan: TypeAlias = Callable[..., Sequence[Value]]


class Weights(NamedTuple):
    """As ONNX and PyTorch both store them: the gates one after another along the first axis."""

    input: Value  # [gates * hidden, features]
    state: Value  # [gates * hidden, hidden]
    input_bias: Value | None = None  # [gates * hidden]
    state_bias: Value | None = None


class Layer(NamedTuple):
    """One direction of a layer, and the sequence that it reads."""

    x: Value
    weights: Weights
    reverse: bool = False
    lengths: Value | None = None


class Projection(NamedTuple):
    """What makes an LSTM's state narrower than its cell. The result is clipped to `limit` each way."""

    weights: Value  # [hidden, cells]
    bias: Value | None = None
    limit: float | None = None


class Normalization(NamedTuple):
    """A layer normalisation of each gate's sum. The input's bias is added after it."""

    scales: Value  # [gates * cells]
    epsilon: float


sigmoid, tanh, relu = unary("sigmoid"), unary("tanh"), unary("relu")


def rnn(b: FoldingBuilder, layer: Layer, hidden: Value | None = None, *, activation: Activation = tanh) -> list[Value]:
    """The output of every step, and the last state."""
    w = _prepared(b, layer, gates=1)

    def step(b: FoldingBuilder, row: Value, states: Sequence[Value], own: Sequence[Value]) -> list[Value]:
        return [activation(b, b.add(b.matmul(states[0], own[0]), row))]

    rows = _project(b, layer.x, w.input, w.input_bias, w.state_bias)
    return _run(b, step, layer, rows, [hidden], [w.state], _scanning(b.rnn, [activation]))


def gru(
    b: FoldingBuilder,
    layer: Layer,
    hidden: Value | None = None,
    *,
    order: str = "zrh",
    activations: Sequence[Activation] = (sigmoid, tanh),
    linear_before_reset: bool = False,
) -> list[Value]:
    """The output of every step, and the last state. PyTorch has the `order` "rzh", and `linear_before_reset`."""
    assert order in ("zrh", "rzh")
    w, (gate, candidate) = _prepared(b, layer, gates=3), activations
    size = shape_of(w.state)[0]

    def blend(b: FoldingBuilder, update: Value, old: Value, new: Value) -> list[Value]:
        return [b.add(new, b.mul(update, b.sub(old, new)))]

    def reset_after(b: FoldingBuilder, row: Value, states: Sequence[Value], own: Sequence[Value]) -> list[Value]:
        product = b.matmul(states[0], own[0])
        given, found = _gates(b, row, order), _gates(b, b.add(product, own[1]) if own[1:] else product, order)
        update, reset = (gate(b, b.add(given[name], found[name])) for name in "zr")
        return blend(b, update, states[0], candidate(b, b.add(given["h"], b.mul(reset, found["h"]))))

    def reset_before(b: FoldingBuilder, row: Value, states: Sequence[Value], own: Sequence[Value]) -> list[Value]:
        gates = _gates(b, gate(b, b.add(b.matmul(states[0], own[0]), _columns(b, row, 0, 2 * size))), order[:2])
        total = b.add(b.matmul(b.mul(gates["r"], states[0]), own[1]), _columns(b, row, 2 * size, size))
        return blend(b, gates["z"], states[0], candidate(b, total))

    if linear_before_reset:
        # The reset gate scales the state's bias too, so that cannot join the input's.
        own = [w.state] if w.state_bias is None else [w.state, w.state_bias]
        rows, bias = _project(b, layer.x, w.input, w.input_bias), w.state_bias or b.zeros((3 * size,), w.state.dtype)
        return _run(b, reset_after, layer, rows, [hidden], own, _scanning(b.gru, activations, bias, order=order))
    rows = _project(b, layer.x, w.input, w.input_bias, w.state_bias)
    own = [_columns(b, w.state, 0, 2 * size), _columns(b, w.state, 2 * size, size)]
    return _run(b, reset_before, layer, rows, [hidden], own)


def lstm(
    b: FoldingBuilder,
    layer: Layer,
    hidden: Value | None = None,
    cell: Value | None = None,
    *,
    order: str = "iofc",
    activations: Sequence[Activation] = (sigmoid, tanh, tanh),
    peepholes: Value | None = None,
    coupled: bool = False,
    cell_limit: float | None = None,
    projection: Projection | None = None,
    normalization: Normalization | None = None,
) -> list[Value]:
    """The output of every step, the last state and the last cell. PyTorch has the `order` "ifco".

    The activations are those of the gates, of the candidate and of the cell. `peepholes` are for the gates i, o and f.
    If `coupled`, the forget gate is one less the input gate. The cell is clipped to `cell_limit` each way.
    """
    w, (gate, candidate, squash) = _prepared(b, layer, gates=4, projection=projection), activations
    size, holes = shape_of(w.state)[1] // 4, {}
    if peepholes is not None:
        _check(layer.x, "the peepholes", peepholes, (3 * size,))
        holes = _gates(b, at_least_float32(b, peepholes), "iof")
    if normalization is not None:
        _check(layer.x, "the scales of the normalisation", normalization.scales, (4 * size,))
        scales = _gates(b, at_least_float32(b, normalization.scales), order)
        shifts = _gates(b, w.input_bias or b.zeros((4 * size,), w.state.dtype), order)
    if projection is not None:
        narrowing = b.transpose(at_least_float32(b, projection.weights), perm=(1, 0))

    def step(b: FoldingBuilder, row: Value, states: Sequence[Value], own: Sequence[Value]) -> list[Value]:
        hidden, old = states
        totals = _gates(b, b.add(b.matmul(hidden, own[0]), row), order)

        def total(name: str, seen: Value) -> Any:
            x = b.add(totals[name], b.mul(holes[name], seen)) if name in holes else totals[name]
            return b.layer_norm(x, scales[name], shifts[name], epsilon=normalization.epsilon) if normalization else x

        admit = gate(b, total("i", old))
        keep = b.sub(1.0, admit) if coupled else gate(b, total("f", old))
        new = _limited(b, b.add(b.mul(keep, old), b.mul(admit, candidate(b, total("c", old)))), cell_limit)
        shown = b.mul(gate(b, total("o", new)), squash(b, new))
        if projection is not None:
            bias = projection.bias and at_least_float32(b, projection.bias)
            shown = _limited(b, _project(b, shown, narrowing, bias), projection.limit)
        return [shown, new]

    rows = _project(b, layer.x, w.input, None if normalization else w.input_bias, w.state_bias)
    is_plain = not coupled and all(x is None for x in (peepholes, cell_limit, projection, normalization))
    scan = _scanning(b.lstm, activations, order=order) if is_plain else None
    return _run(b, step, layer, rows, [hidden, cell], [w.state], scan, cell_size=size)


def _limited(b: FoldingBuilder, x: Value, limit: float | None) -> Any:
    return x if limit is None else b.clamp(x, -limit, limit)


def _scanning(op: _Scan, activations: Sequence[Activation], *more: Value, **attributes: Any) -> _Scan | None:
    """The operator with its attributes, unless it lacks one of the activations."""
    trial = FoldingBuilder()
    x = trial.input("x", (2,))
    nodes = [trial.producers.get(activation(trial, x)) for activation in activations]
    names = tuple(node.op for node in nodes if node and node.op in ACTIVATIONS and node.inputs == (x,))
    if len(names) < len(activations):
        return None
    return lambda *inputs, **own: op(*inputs, *more, activations=names, **own, **attributes)


def _prepared(b: FoldingBuilder, layer: Layer, gates: int, projection: Projection | None = None) -> Weights:
    """The weights checked, widened, and with the gates along their last axis."""
    x, weights, _, _ = layer
    if x.type.rank != 3 or not dtypes.is_float(x.dtype) or weights.state.type.rank != 2:
        raise ModelError(f"it needs a batch of sequences of floats and a matrix, not {x.type} and {weights.state.type}")
    size = hidden = shape_of(weights.state)[1]
    if projection is not None:
        size = shape_of(weights.state)[0] // gates
        _check(x, "the projection", projection.weights, (hidden, size))
        if projection.bias is not None:
            _check(x, "the projection's bias", projection.bias, (hidden,))
    _check(x, "the state's weights", weights.state, (gates * size, hidden))
    _check(x, "the input's weights", weights.input, (gates * size, shape_of(x)[2]))
    for bias in filter(None, weights[2:]):
        _check(x, "a bias", bias, (gates * size,))
    first, second = (b.transpose(at_least_float32(b, each), perm=(1, 0)) for each in (weights.input, weights.state))
    return Weights(first, second, *[bias and at_least_float32(b, bias) for bias in weights[2:]])


def _check(x: Value, what: str, value: Value, shape: tuple[int, ...]) -> None:
    complaint = f"for each direction, {what} must be {x.dtype}{list(shape)}, not {value.type}"
    if value.dtype != x.dtype:
        raise ModelError(complaint)
    check_same(value.shape, list(map(as_index, shape)), complaint)


def _project(b: FoldingBuilder, x: Value, matrix: Value, *biases: Value | None) -> Any:
    product, given = b.matmul(at_least_float32(b, x), matrix), list(filter(None, biases))
    if not given:
        return product
    return b.add(product, b.add(*given) if given[1:] else given[0])


def _columns(b: FoldingBuilder, x: Value, start: int, count: int) -> Any:
    return b.slice_along(x, x.type.rank - 1, start, count)


def _gates(b: FoldingBuilder, x: Value, names: str) -> dict[str, Value]:
    size = shape_of(x)[-1] // len(names)
    return {name: _columns(b, x, n * size, size) for n, name in enumerate(names)}


def _run(
    b: FoldingBuilder,
    cell: _Cell,
    layer: Layer,
    rows: Value,
    initial: Sequence[Value | None],
    own: Sequence[Value],
    scan: _Scan | None = None,
    cell_size: int = 0,
) -> list[Value]:
    """`rows` are the projected inputs, and `own[0]` has a row for each element of the state."""
    (x, _, reverse, lengths), (steps, batch, _) = layer, shape_of(layer.x)
    shape = (batch, shape_of(own[0])[0])
    shapes, states = [shape, (batch, cell_size)], []
    for state, dims in zip(initial, shapes):
        if state is not None:
            _check(x, "an initial state", state, dims)
            states.append(at_least_float32(b, state))
        else:
            states.append(b.zeros(dims, rows.dtype) if is_symbolic(dims) else b.constant(np.zeros(dims), rows.dtype))
    if scan and lengths is None and (is_symbolic(steps) or steps > MAX_UNROLLED_STEPS):
        results = scan(rows, own[0], *states, reverse=reverse)
        return [b.convert(result, x.dtype) for result in results]
    # With a leading axis a state is a run of the output, so its kernel writes it there and nothing is copied.
    states = [b.reshape(state, shape=(1, *dims)) for state, dims in zip(states, shapes)]
    masks = _masks(b, lengths, steps, batch)

    def step(number: Value, old: Sequence[Value]) -> Iteration:
        at = b.reshape(b.sub(steps - 1, number) if reverse else number, shape=(1,))
        row, *mask = (b.take(each, at) for each in (rows, *masks))
        new = cell(b, row, old, own)
        if mask:
            new = [b.where(mask[0], after, before) for after, before in zip(new, old)]
        return Iteration(new, [b.reshape(new[0], shape=shape)])

    loop = Loop(step, b.constant(steps, "int64"), None, states, [(shape, rows.dtype)])
    *states, y = repeat(b, loop, MAX_UNROLLED_NODES)
    if reverse:
        y = flipped(b, y, [0])
    if masks:
        y = b.where(masks[0], y, 0.0)
    states = [b.reshape(state, shape=dims) for state, dims in zip(states, shapes)]
    return [b.convert(result, x.dtype) for result in (y, *states)]


def _masks(b: FoldingBuilder, lengths: Value | None, steps: int, batch: int) -> list[Value]:
    """Whether each row has each step, as bool[steps, batch, 1]; or nothing, if all are known to have all."""
    if lengths is None:
        return []
    lengths = checked_lengths(b, lengths, batch, steps)
    if b.is_constant(lengths) and not is_symbolic(steps) and (b.array(lengths, "the lengths") == steps).all():
        return []
    return [b.less(b.positions(steps, trailing_axes=2), b.reshape(lengths, shape=(batch, 1)))]
