"""From a seed to a model, and from a model to a verdict."""

from dataclasses import dataclass

import numpy as np

import tilewright as tw
from tests.frontends.onnx_models import run_reference
from tests.random_graphs import assert_same_results
from tests.random_onnx import images, movement, pointwise, sequences
from tests.random_onnx.maker import CHANNELS, Maker, assemble

OPSETS = (7, 9, 10, 11, 12, 13, 13, 14, 16, 17, 18, 18, 19, 20, 21, 22, 23, 24)
MIN_NODES, MAX_NODES = 3, 15
MAX_ATTEMPTS = 200
GENERAL = pointwise.STEPS + movement.STEPS


@dataclass(frozen=True)
class Sample:
    opset: int
    threads: int
    nodes: list
    inputs: list
    constants: list
    computed: list
    outputs: list

    @property
    def model(self):
        return assemble(self.opset, self.nodes, self.inputs, self.constants, [y.info() for y in self.outputs])

    @property
    def feeds(self):
        return {x.name: x.array for x in self.inputs}

    def check(self):
        """ONNX Runtime, O0 and O2 agree: on floats to 1e-4 of the largest magnitude, and on all else exactly."""
        model, results = self.model, {}
        results["ONNX Runtime"] = run_reference(model, self.feeds)
        for level in (0, 2):
            results[f"O{level}"] = tw.compile(model, opt_level=level, threads=self.threads, log=False).run(self.feeds)
        for ours, other in (("O0", "ONNX Runtime"), ("O2", "ONNX Runtime"), ("O2", "O0")):
            try:
                assert len(results[ours]) == len(results[other])
                for actual, expected in zip(results[ours], results[other]):
                    assert_same_results([actual], [expected], 1e-4 if expected.dtype.kind == "f" else 0)
            except AssertionError as error:
                raise AssertionError(f"{ours} differs from {other}: {error}") from None


def random_sample(seed):
    """Every node of it has run in ONNX Runtime."""
    rng = np.random.default_rng(seed)
    while True:
        m = Maker(rng, int(rng.choice(OPSETS)))
        if _grow(m):
            break
    read = {name for node in m.nodes for name in node.input}
    loose = [y for y in m.computed[:-1] if y.name not in read and m.chance(0.85)]
    outputs = [m.computed[-1], *loose, *(y for y in (*m.inputs, *m.computed) if m.chance(0.05))]
    outputs += [m.pick(outputs)] * m.chance(0.1)
    return Sample(m.opset, 1 + seed % 3, m.nodes, m.inputs, m.constants, m.computed, outputs)


def _start(m):
    """The first input's shape and dtype, the steps that may come first, and those to favour later."""
    batch = m.pick((1, 1, 2))
    match m.pick(("image",) * 6 + ("wide image",) * 2 + ("rows",) * 4 + ("tokens",) + ("any",) * 6):
        case "image":
            axes, sizes = m.pick(((2, range(3, 15)),) * 6 + ((1, range(3, 40)), (3, range(2, 6))))
            shape = (batch, m.pick(CHANNELS), *(m.pick(sizes) for _ in range(axes)))
            return shape, "float32", images.STEPS, images.STEPS * 4 + sequences.STEPS
        case "wide image":
            shape = (batch, m.pick((8, 16, 32, 32, 64)), m.pick(range(6, 20)), m.pick(range(6, 20)))
            return shape, "float32", [images.wide_3x3], images.STEPS * 3 + [images.wide_3x3] * 20
        case "rows":
            batches = m.pick(((), (1,), (2,), (3,), (1, 2), (2, 3)))
            shape = (*batches, m.pick((1, 4, 7, 16, 19)), m.pick(CHANNELS))
            return shape, "float64" if m.chance(0.12) else "float32", sequences.STEPS, sequences.STEPS * 5
        case "tokens":
            shape = (m.pick((1, 2, 3)), m.pick((1, 4, 7, 16, 19)), m.pick(CHANNELS))
            return shape, "float32", [sequences.attention_with_heads] * 3 + [sequences.recurrent], sequences.STEPS * 5
    shape = tuple(m.pick((1, 2, 3, 4, 5, 8, 17)) for _ in range(m.pick((0, 1, 2, 2, 3, 3, 4, 4))))
    return shape, m.pick(pointwise.DTYPES), GENERAL, GENERAL * 2 + sequences.STEPS


def _grow(m):
    shape, dtype, first, favoured = _start(m)
    latest, wanted = m.input(m.random(shape, dtype)), m.pick(range(MIN_NODES, MAX_NODES - 2))
    for _ in range(MAX_ATTEMPTS):
        x = latest if m.chance(0.85) else m.pick([m.inputs[0], *m.computed])
        latest = m.attempt(m.pick(favoured + GENERAL if m.nodes else first), x, MAX_NODES) or latest
        if len(m.nodes) >= wanted:
            return True
    return False
