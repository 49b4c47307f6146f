"""Recurrent layers as scans, for any number of steps.

Each takes the inputs of all steps, already projected, as `rows[step, batch, gates * hidden]`, then the state's
`weights[hidden, gates * hidden]`, and the states before the first step. It returns the hidden state of every step, and
then the last states. `order` has a letter for each gate, and `activations` are the names of unary operators.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import check_choice, check_dtypes, check_flag, check_same
from tilewright.relay_like.ops.stages import stage
from tilewright.relay_like.registry import operator

ACTIVATIONS: dict[str, Callable[[te.Expr], Any]] = {
    "sigmoid": te.sigmoid,
    "tanh": te.tanh,
    "relu": lambda x: te.max(x, 0),
}


@operator
def rnn(
    rows: te.Tensor, weights: te.Tensor, hidden: te.Tensor, *, activations: tuple[str, ...], reverse: bool = False
) -> tuple[te.Tensor, ...]:
    """`hidden = f(row + hidden @ weights)`."""
    layer = _Layer(rows, weights, [hidden], "h", "h", reverse)
    [h], [f] = layer.states, _functions(activations, 1)
    return layer.results([layer.step("hidden", lambda t, b, j: f(layer.product(h, t, b, j) + layer.row(t, b, j)))])


@operator
def gru(
    rows: te.Tensor,
    weights: te.Tensor,
    hidden: te.Tensor,
    bias: te.Tensor,
    *,
    order: str,
    activations: tuple[str, ...],
    reverse: bool = False,
) -> tuple[te.Tensor, ...]:
    """The gates are z, r and h. The reset gate r scales the state's product with its `bias`, as in PyTorch."""
    layer = _Layer(rows, weights, [hidden], order, "zrh", reverse)
    check_same(bias.dims, weights.dims[1:], "the bias needs an element for each column of the weights")
    [h], [gate, candidate], at = layer.states, _functions(activations, 2), layer.column
    found = layer.step("products", lambda t, b, j: layer.product(h, t, b, j) + bias[j], gates=3)

    def new(t: te.Expr, b: te.Expr, j: te.Expr) -> Any:
        update, reset = (gate(layer.row(t, b, at(name, j)) + found[t, b, at(name, j)]) for name in "zr")
        value = candidate(layer.row(t, b, at("h", j)) + reset * found[t, b, at("h", j)])
        return value + update * (h[t - 1, b, j] - value)

    return layer.results([layer.step("hidden", new)])


@operator
def lstm(
    rows: te.Tensor,
    weights: te.Tensor,
    hidden: te.Tensor,
    cell: te.Tensor,
    *,
    order: str,
    activations: tuple[str, ...],
    reverse: bool = False,
) -> tuple[te.Tensor, ...]:
    """The gates are i, o, f and c. The activations are those of the gates, of the candidate and of the cell."""
    layer = _Layer(rows, weights, [hidden, cell], order, "iofc", reverse)
    [h, c], [gate, candidate, squash] = layer.states, _functions(activations, 3)
    totals = layer.step("gates", lambda t, b, j: layer.product(h, t, b, j) + layer.row(t, b, j), gates=4)

    def new_cell(t: te.Expr, b: te.Expr, j: te.Expr) -> Any:
        admit, keep, value = (totals[t, b, layer.column(name, j)] for name in "ifc")
        return gate(keep) * c[t - 1, b, j] + gate(admit) * candidate(value)

    new = layer.step("cell", new_cell)
    output = layer.step("hidden", lambda t, b, j: gate(totals[t, b, layer.column("o", j)]) * squash(new[t, b, j]))
    return layer.results([output, new])


def _functions(names: Sequence[str], count: int) -> list[Callable[[te.Expr], Any]]:
    if not isinstance(names, tuple) or len(names) != count:
        raise ModelError(f"it takes {count} activations")
    for name in names:
        check_choice("an activation", name, tuple(ACTIVATIONS))
    return [ACTIVATIONS[name] for name in names]


class _Layer:
    """Step 0 of each state is its value before the sequence, so that a sequence may be empty."""

    def __init__(
        self, rows: te.Tensor, weights: te.Tensor, initial: Sequence[te.Tensor], order: str, gates: str, reverse: bool
    ) -> None:
        check_dtypes("floats", rows, weights, *initial)
        check_flag("reverse", reverse)
        if rows.ndim != 3 or weights.ndim != 2 or not isinstance(order, str) or sorted(order) != sorted(gates):
            raise ModelError(f"it takes rows of 3 dimensions, a matrix of weights, and an order of the gates {gates}")
        self._rows, self._weights, self._initial, self._order, self._reverse = rows, weights, initial, order, reverse
        (self._steps, self._batch, columns), self._size = rows.dims, weights.dims[0]
        check_same(
            [columns, weights.dims[1]], [self._size * len(gates)] * 2, f"it needs columns for {len(gates)} gates"
        )
        for state in initial:
            check_same(state.dims, (self._batch, self._size), "a state needs a row for each of the batch")
        self.states = [te.placeholder((self._steps + 1, *state.dims), state.dtype, "state") for state in initial]

    def column(self, gate: str, j: te.Expr) -> te.Expr:
        return j + self._size * self._order.index(gate)

    def row(self, t: te.Expr, b: te.Expr, j: te.Expr) -> Any:
        return self._rows[self._turned(t - 1), b, j]

    def product(self, state: te.Tensor, t: te.Expr, b: te.Expr, j: te.Expr) -> Any:
        k = te.reduce_axis((0, self._size))
        return te.sum(state[t - 1, b, k] * self._weights[k, j], axis=k)

    def step(self, name: str, element: Callable[..., Any], gates: int = 1) -> te.Tensor:
        return stage(name, (self._steps + 1, self._batch, self._size * gates), element)

    def results(self, updates: Sequence[te.Tensor]) -> tuple[te.Tensor, ...]:
        inits = [stage("initial", (1, *x.dims), lambda _, b, j, x=x: x[b, j]) for x in self._initial]
        states, shape = te.scan(inits, updates, self.states), (self._batch, self._size)
        every = stage("sequence", (self._steps, *shape), lambda t, b, j: states[0][self._turned(t) + 1, b, j])
        return every, *(stage("last", shape, lambda b, j, x=x: x[self._steps, b, j]) for x in states)

    def _turned(self, step: te.Expr) -> te.Expr:
        return -step + self._steps - 1 if self._reverse else step
