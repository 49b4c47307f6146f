"""LiteRT's LSTM in integers, to the bit: int8 activations and weights, and int16 gates and cell.

A gate's sum has 12 bits after the point, and its activation 15. Scales are combined in float32, as they are there.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.loops import Iteration, Loop, repeat
from tilewright.frontends.recipes.recurrent import MAX_UNROLLED_NODES
from tilewright.frontends.tflite.fixed_point import gate_sigmoid, gate_tanh, power_of_two
from tilewright.frontends.tflite.fixed_point_graph import halved, high_product, inverse_root
from tilewright.frontends.tflite.lstm_operands import LstmOperands
from tilewright.frontends.tflite.operands import Grid, Operand, all_values, looked_up, ratio, requantized, saturated
from tilewright.frontends.tflite.tensors import Tensor
from tilewright.relay_like import Value

SHORT = -(2**15), 2**15 - 1
GATE_BITS = 3  # Before the point.
NORM_BITS = 10  # After the point, of a normalised sum.


@dataclass(frozen=True)
class IntegerLstm:
    """`intermediates` hold the scales of the four gates' sums, and of the state before its projection."""

    b: FoldingBuilder
    given: LstmOperands[Operand]
    input: Grid
    output: Grid
    intermediates: Sequence[Tensor]
    cell_clip: float
    projection_clip: float

    def run(self, x: Value, hidden: Value, cell: Value) -> list[Value]:
        """The output of every step, the last state and the last cell."""
        b, given, state = self.b, self.given, self.given.hidden.grid
        steps, size, bits = shape_of(x)[0], shape_of(cell)[1], self._cell_bits()
        self._check(x, shape_of(hidden)[1], size)
        sums = b.integer_matmul(x, self._matrix(given.inputs.values()), self.input.zero_point)
        if not given.norms:
            sums = b.add(sums, b.concat(*[bias.value for bias in given.biases.values()], axis=0))
        rows = b.clamp(b.rescale(sums, self._ratios(given.inputs, self.input, size)), *SHORT)
        matrix, ratios = self._matrix(given.recurrent.values()), self._ratios(given.recurrent, state, size)
        shorts = all_values("int16")
        sigmoid, tanh = (b.constant(each) for each in (gate_sigmoid(shorts, GATE_BITS), gate_tanh(shorts, GATE_BITS)))
        squash = tanh if bits == GATE_BITS else b.constant(gate_tanh(shorts, bits))
        limit = _limit(self.cell_clip, given.cell.grid)

        def through(table: Value, x: Value) -> Any:
            return b.convert(looked_up(b, b.convert(x, "int16"), table), "int32")

        def step(number: Value, states: Sequence[Value]) -> Iteration:
            product = b.rescale(b.integer_matmul(states[0], matrix, state.zero_point), ratios)
            total = b.clamp(b.add(b.take(rows, number), product), *SHORT)
            totals = dict(zip(given.inputs, b.split(total, 1, [size] * len(given.inputs))))
            old = b.convert(states[1], "int32")

            def gate(name: str, seen: Value) -> Any:
                return through(tanh if name == "c" else sigmoid, self._finished(name, totals[name], seen))

            keep = gate("f", old)
            admit = gate("i", old) if "i" in totals else b.sub(SHORT[1], keep)
            # Only the sum saturates. A term that does not fit wraps.
            added = b.convert(b.convert(halved(b, b.mul(admit, gate("c", old)), 15 + bits), "int16"), "int32")
            new = b.clamp(b.add(halved(b, b.mul(keep, old), 15), added), *((-limit, limit) if limit else SHORT))
            shown = self._shown(b.mul(gate("o", new), through(squash, new)))
            return Iteration([shown, b.convert(new, "int16")], [shown])

        loop = Loop(step, b.constant(steps, "int64"), None, [hidden, cell], [(shape_of(hidden), "int8")])
        *last, y = repeat(b, loop, MAX_UNROLLED_NODES)
        return [y, *last]

    def _check(self, x: Value, outputs: int, size: int) -> None:
        given = self.given
        wanted: list[tuple[Iterable[Operand | None], str, tuple[int, ...]]] = [
            (given.inputs.values(), "int8", (size, shape_of(x)[2])),
            (given.recurrent.values(), "int8", (size, outputs if given.projection else size)),
            ([*given.peepholes.values(), *given.norms.values()], "int16", (size,)),
            (given.biases.values(), "int32", (size,)),
            ([given.projection], "int8", (outputs, size)),
            ([given.projection_bias], "int32", (outputs,)),
        ]
        for operands, dtype, shape in wanted:
            for each in filter(None, operands):
                if (each.value.dtype, each.value.shape) != (dtype, shape):
                    raise ModelError(f'"{each.tensor.name}" must be {dtype}{list(shape)}, not {each.value.type}')
        if given.peepholes and outputs != size:
            # LiteRT takes the state's length for the cell's, and so applies them to the wrong elements.
            raise UnsupportedError("in integers, peepholes need a state as long as the cell")

    def _cell_bits(self) -> int:
        """How many are before the point."""
        exponent = power_of_two(scale := self.given.cell.grid.scale)
        if exponent is None or not -15 <= exponent <= -9:
            raise ModelError(f"the scale of its cell is {scale}, and must be a power of two from 2**-15 to 2**-9")
        return 15 + exponent

    def _matrix(self, weights: Iterable[Operand]) -> Any:
        return self.b.transpose(self.b.concat(*[each.value for each in weights], axis=0), perm=(1, 0))

    def _gate_scale(self, gate: str) -> np.float32:
        if self.given.norms:
            return Grid.of(self.intermediates["ifco".index(gate)]).scale
        return np.float32(2.0 ** (GATE_BITS - 15))

    def _ratios(self, weights: dict[str, Operand], source: Grid, size: int) -> Any:
        scales = [each.grid.scale * source.scale / self._gate_scale(gate) for gate, each in weights.items()]
        return ratio([np.repeat(scales, size)])

    def _finished(self, gate: str, total: Value, cell: Value) -> Any:
        """A gate's sum with its peephole, and normalised."""
        b, given = self.b, self.given
        if hole := given.peepholes.get(gate):
            scale = np.float32(2.0 ** (self._cell_bits() - 15) * float(hole.grid.scale) / float(self._gate_scale(gate)))
            seen = b.rescale(b.mul(b.convert(hole.value, "int32"), cell), ratio([scale]))
            total = b.clamp(b.add(total, seen), *SHORT)
        return _normalized(b, total, given.norms[gate], given.biases[gate].value) if given.norms else total

    def _shown(self, product: Value) -> Any:
        """The state, from the product of the output gate and the squashed cell."""
        b, given, inner, state = self.b, self.given, Grid.of(self.intermediates[4]), self.given.hidden.grid
        steps = b.rescale(product, ratio([np.float32(2.0**-30 / float(inner.scale))]))
        if given.projection is None:
            return saturated(b, steps, inner)
        # Before a projection, the zero point has the opposite sign.
        steps = b.add(b.clamp(b.sub(steps, inner.zero), -128, 127), inner.zero)
        sums = b.matmul(steps, b.convert(self._matrix([given.projection]), "int32"))
        sums = b.add(sums, given.projection_bias.value) if given.projection_bias else sums
        limit = _limit(self.projection_clip, self.output)
        grid = Grid("int8", np.float32(1), state.zero, -limit or -128, limit or 127)
        return requantized(b, sums, [given.projection.grid.scale * inner.scale / state.scale], grid)


def _limit(clip: float, grid: Grid) -> int:
    """In whole steps. 0 is no limit."""
    return int(np.minimum(np.float32(clip) / grid.scale, grid.high)) if clip > 0 else 0


def _normalized(b: FoldingBuilder, x: Value, weights: Operand, bias: Value) -> Any:
    wide, size, unit = b.convert(x, "int64"), shape_of(x)[1], 1 << NORM_BITS
    mean = b.div(b.mul(b.reduce_sum(wide, axes=(1,), keepdims=True), unit), size)
    squares = b.mul(b.reduce_sum(b.mul(wide, wide), axes=(1,), keepdims=True), unit**2 // size)
    variance = b.div(b.sub(squares, b.mul(mean, mean)), unit**2)
    guard = int(np.clip(10000 * weights.grid.scale, 1, 2**30))
    factor, shift = inverse_root(b, b.where(b.less(variance, 1), guard, variance))
    standard = b.convert(halved(b, high_product(b, b.sub(b.mul(wide, unit), mean), factor), shift), "int32")
    total = halved(b, b.add(b.mul(standard, b.convert(weights.value, "int32")), bias), NORM_BITS)
    return b.clamp(b.rescale(total, ratio([weights.grid.scale, 2 ** (15 - GATE_BITS)])), *SHORT)
